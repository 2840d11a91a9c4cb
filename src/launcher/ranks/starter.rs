//! Starts ranks with their variables, on threads of their own: a spawn waits for its exec, which can
//! wait for ever on a file system.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::error_file::ErrorFile;
use super::rank::Rank;
use crate::Result;
use crate::job::detect::pcoord as names;
use crate::launcher::hardware::{self, Binding};
use crate::launcher::machines::generation::Part;
use crate::launcher::machines::message::Plan;
use crate::launcher::machines::policy::title;
use crate::launcher::mailbox::Place;
use crate::launcher::output::{LogFolder, Source};
use crate::launcher::{Config, Restart, Shared, Target};
use crate::net::{Address, Token};
use crate::process::{Command, Stdio};
use crate::sys::{cpu, sync::Mutex, thread::Thread};
use crate::text::quoted_path;

/// Pseudo-terminals are scarce: a system has about 4,000 for all its users.
const MOST_RANKS_WITH_TERMINALS: u32 = 256;
const MOST_THREADS: usize = 4;

/// With its slot.
pub type Outcome = (u32, Result<Rank>);

/// A process to start. A newcomer has no rank.
#[derive(Clone, Copy)]
pub struct Start {
    pub slot: u32,
    pub restarts: u32,
    pub rank: Option<u32>,
}

struct Batch {
    ranks: Mutex<VecDeque<Start>>,
    place: Arc<Place>,
    sender: Sender<Outcome>,
}

/// It holds for all generations.
pub struct Starter {
    pub shared: Arc<Shared>,
    pub plan: Plan,
    /// What `MASTER_ADDR` says in a job of one node.
    master_addr: Option<String>,
    pub token: Token,
    defaults: Vec<(&'static str, String)>,
    /// By local rank, which a slot keeps whatever process or rank it has.
    bindings: Vec<Binding>,
    logs: LogFolder,
}

impl Starter {
    pub fn new(
        shared: Arc<Shared>,
        plan: Plan,
        master_addr: Option<String>,
        token: Token,
    ) -> Result<Self> {
        let config = &shared.config;
        let bindings = match config.bind_cpus && config.bindings.is_empty() {
            true => hardware::cpu_shares(config.ranks)?,
            false => config.bindings.clone(),
        };
        let defaults = if config.owns_process { defaults(config) } else { Vec::new() };
        let logs = LogFolder::create(config, &plan.run_id)?;
        if let (LogFolder::Torchrun(path), None) = (&logs, &config.log_dir) {
            shared.announce(&format!("the logs are in {}", quoted_path(path)));
        }
        Ok(Self { shared, plan, master_addr, token, defaults, bindings, logs })
    }

    /// Starts these ranks, until one fails. Once the receiver is dropped, those
    /// that are being started are killed and no other follows.
    pub fn start(self: &Arc<Self>, ranks: VecDeque<Start>, place: Arc<Place>) -> Receiver<Outcome> {
        let ((sender, outcomes), first) = (mpsc::channel(), ranks[0].slot);
        let batch = Arc::new(Batch { ranks: Mutex::new(ranks), place, sender });
        if let Err(error) = self.add_thread(batch.clone(), 1) {
            let _ = batch.sender.send((first, Err(error)));
        }
        outcomes
    }

    /// Each thread adds the next after its first rank, so a missing program fails only once.
    fn add_thread(self: &Arc<Self>, batch: Arc<Batch>, count: usize) -> Result<Thread> {
        let starter = self.clone();
        self.shared.mailbox.spawn("pcoord-start", move |_| {
            let ranks = std::iter::from_fn(|| batch.ranks.lock().pop_front());
            for (turn, start) in ranks.enumerate() {
                if turn == 1 && !batch.ranks.lock().is_empty() && count < MOST_THREADS {
                    let _ = starter.add_thread(batch.clone(), count + 1);
                }
                let outcome = starter.spawn(start, &batch.place);
                if outcome.is_err() | batch.sender.send((start.slot, outcome)).is_err() {
                    batch.ranks.lock().clear();
                }
            }
        })
    }

    pub fn source(&self, Start { slot, restarts, rank }: Start, part: &Part) -> Source {
        let Part { world_size, attempt, .. } = *part;
        Source { rank, local_rank: slot - self.plan.slots().start, world_size, attempt, restarts }
    }

    /// Has a rank's output go by its new number.
    pub fn relabel(&self, rank: &Rank, source: Source) -> Result<()> {
        let Some((output, streams)) = self.shared.output.get().zip(rank.streams) else {
            return Ok(());
        };
        output.relabel(
            streams,
            rank.child.pid(),
            source,
            self.logs.routes(&self.shared.config, source)?,
        );
        Ok(())
    }

    fn spawn(&self, start: Start, place: &Place) -> Result<Rank> {
        let (config, source) = (&self.shared.config, self.source(start, &place.part));
        let Some(output) = self.shared.output.get() else {
            return Ok(Rank::new(self.command(source, place, None)?.spawn()?, source, None, None));
        };
        let routes = self.logs.routes(config, source)?;
        let error_file = match config.gives_error_files() {
            true => ErrorFile::new(self.logs.error_file(source))?,
            false => None,
        };
        let spawn = |with_terminals| {
            let mut command = self.command(source, place, error_file.as_ref())?;
            (command.stdio[1], command.stdio[2]) = output.stdio(with_terminals);
            command.spawn().map(|child| (child, with_terminals))
        };
        let (child, has_terminal) = match config.pty && config.ranks <= MOST_RANKS_WITH_TERMINALS {
            true => spawn(true).or_else(|_| spawn(false))?,
            false => spawn(false)?,
        };
        let streams = output.attach(&child, source, routes, has_terminal)?;
        Ok(Rank::new(child, source, Some(streams), error_file))
    }

    fn command(
        &self,
        source: Source,
        place: &Place,
        error_file: Option<&ErrorFile>,
    ) -> Result<Command> {
        let (config, Source { rank, local_rank, .. }) = (&self.shared.config, source);
        let with_local_rank = |word: &OsString| match word.to_str() {
            Some(text) => text.replace("${local_rank}", &local_rank.to_string()).into(),
            None => word.clone(),
        };
        let mut command = match &config.target {
            Target::Program(argv) => Command::program(argv)?,
            Target::Python(argv) | Target::NoPython(argv) => {
                Command::program(argv.iter().map(with_local_rank))?
            }
            Target::Worker { name, input } => Command::worker(name, input, 0)?,
        };
        (command.name, command.is_rank) = (title(rank), true);
        command.surroundings = Some(config.surroundings.clone());
        for (name, value) in &self.defaults {
            command.env(name, value);
        }
        self.set_variables(&mut command, place, source);
        names::pass_on(&mut command, &config.variables, error_file.map(|file| &*file.path));
        command.env_entries(&config.env)?;
        command.cwd = config.cwd.clone();
        let binding = self.bindings.get(local_rank as usize).cloned().unwrap_or_default();
        (command.cpus, command.memory_node) = (binding.cpus, binding.memory_node);
        if rank == Some(0) && config.owns_process {
            (command.stdio[0], command.shares_terminal) = (Stdio::Inherit, true);
        }
        Ok(command)
    }

    /// pcoord's own, and those that torchrun sets.
    fn set_variables(&self, command: &mut Command, place: &Place, source: Source) {
        let (Source { local_rank, restarts, .. }, part) = (source, &place.part);
        let (config, Plan { run_id, restart, max_restarts, .. }) =
            (&self.shared.config, &self.plan);
        let (own, (before_in_role, all_in_role)) = match source.rank {
            Some(rank) => (part.placement(rank, local_rank, restarts), part.ranks_in_role),
            // Only pcoord_job_join will know. These are as if its node were added at the end.
            None => {
                let (before, ranks) = (part.world_size, vec![Some(0); config.ranks as usize]);
                let (world_size, node_rank) = (before + config.ranks, part.node_count);
                let part = Part {
                    world_size,
                    node_rank,
                    node_count: node_rank + 1,
                    ranks,
                    ..part.clone()
                };
                (part.placement(before + local_rank, local_rank, restarts), (before, world_size))
            }
        };
        let ports = part.ports.unwrap_or_default();
        let numbers: [(&[&str], u32); 13] = [
            (&[names::RANK, "RANK"], own.rank),
            (&[names::WORLD_SIZE, "WORLD_SIZE"], own.world_size),
            (&["ROLE_RANK"], before_in_role + local_rank),
            (&["ROLE_WORLD_SIZE"], all_in_role),
            (&[names::LOCAL_RANK, "LOCAL_RANK"], local_rank),
            (&[names::LOCAL_SIZE, "LOCAL_WORLD_SIZE"], own.local_size),
            (&[names::NODE_RANK, "GROUP_RANK"], own.node_rank),
            (&[names::NODE_COUNT, "GROUP_WORLD_SIZE"], own.node_count),
            (&[names::ATTEMPT], own.attempt),
            (&[names::RESTARTS], restarts),
            (&["TORCHELASTIC_RESTART_COUNT"], part.restarts),
            (&["TORCHELASTIC_MAX_RESTARTS"], *max_restarts),
            (&["MASTER_PORT"], ports.master.into()),
        ];
        command.env(names::GENERATION, part.lineage.generation.to_string());
        command.env(names::HOLDER, &place.holder);
        match &place.agent {
            Some(socket) => command.env(names::AGENT, socket),
            None => command.env_remove(names::AGENT),
        };
        match restart {
            Restart::Rejoin => command.env(names::REJOIN, "1"),
            _ => command.env_remove(names::REJOIN),
        };
        for (names, number) in numbers {
            for name in names {
                command.env(name, number.to_string());
            }
        }
        if let Some(device) = config.devices.get(local_rank as usize) {
            command.env("LOCAL_RANK", "0").env("CUDA_VISIBLE_DEVICES", device);
        }
        let store = place.store.to_string();
        let master_addr = self.master_addr.clone().or(part.master_addr.clone());
        let master_addr = master_addr.unwrap_or_else(|| Address::from(place.coordinator).host());
        // Any other inherited value is an outer job's, but a Redis server is the user's choice.
        if !config
            .variables
            .get(names::STORE)
            .is_some_and(|address| address.starts_with("redis://"))
        {
            command.env(names::STORE, &store);
        }
        command
            .env(names::LAUNCHER_STORE, store)
            .env(names::TOKEN, self.token.secret())
            .env(names::RUN_ID, run_id)
            .env("TORCHELASTIC_RUN_ID", run_id)
            .env(
                "TORCHELASTIC_USE_AGENT_STORE",
                if ports.has_torch_store { "True" } else { "False" },
            )
            // An outer launcher's channels are not the ranks'.
            .env_remove("PMI_FD")
            .env_remove("PMI_RANK")
            .env("ROLE_NAME", &config.role)
            .env("MASTER_ADDR", master_addr);
    }
}

/// Settings that suit a launched trainer, where the user has made no choice.
fn defaults(Config { ranks, bindings, .. }: &Config) -> Vec<(&'static str, String)> {
    let mut defaults = vec![
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".to_owned()),
    ];
    if *ranks > 1 {
        let sharers = |own| bindings.iter().filter(|other| *other == own).count();
        let bound = bindings.iter().map(|own| own.cpus.len() / sharers(own));
        let share = bound.fold(cpu::usable() / *ranks as usize, usize::min);
        defaults.push(("OMP_NUM_THREADS", share.max(1).to_string()));
    }
    defaults.retain(|(name, _)| std::env::var_os(name).is_none());
    defaults
}
