//! Starts ranks with their variables, on threads of their own: a spawn waits for its exec, which can
//! wait for ever on a file system.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::error_file::ErrorFile;
use super::rank::Rank;
use crate::Result;
use crate::job::detect::pcoord as names;
use crate::launcher::machines::message::{Attempt, Plan};
use crate::launcher::output::{LogFolder, Source};
use crate::launcher::{Shared, Target, hardware};
use crate::net::Token;
use crate::process::{Command, Stdio};
use crate::sys::{cpu, sync::Mutex, thread::Thread};
use crate::text::quoted_path;

/// Pseudo-terminals are scarce: a system has about 4,000 for all its users.
const MOST_RANKS_WITH_TERMINALS: u32 = 256;
const MOST_THREADS: usize = 4;

pub type Outcome = (u32, Result<Rank>);

struct Batch {
    ranks: Mutex<VecDeque<(u32, u32)>>,
    attempt: Attempt,
    sender: Sender<Outcome>,
}

/// It holds for all attempts.
pub struct Starter {
    pub shared: Arc<Shared>,
    pub plan: Plan,
    /// This node's address, zone and all. The port means nothing.
    store: SocketAddr,
    /// What `MASTER_ADDR` says.
    master_addr: String,
    pub token: Token,
    defaults: Vec<(&'static str, String)>,
    cpu_shares: Vec<Vec<usize>>,
    logs: LogFolder,
}

impl Starter {
    pub fn new(
        shared: Arc<Shared>,
        plan: Plan,
        store: SocketAddr,
        master_addr: String,
        token: Token,
    ) -> Result<Self> {
        let config = &shared.config;
        let defaults = if config.owns_process { defaults(config.ranks) } else { Vec::new() };
        let cpu_shares =
            if config.bind_cpus { hardware::cpu_shares(config.ranks)? } else { Vec::new() };
        let logs = LogFolder::create(config, &plan.run_id)?;
        if let (LogFolder::Torchrun(path), None) = (&logs, &config.log_dir) {
            shared.announce(&format!("the logs are in {}", quoted_path(path)));
        }
        Ok(Self { shared, plan, store, master_addr, token, defaults, cpu_shares, logs })
    }

    /// Starts these ranks, with their restarts, until one fails. Once the receiver is dropped, those
    /// that are being started are killed and no other follows.
    pub fn start(
        self: &Arc<Self>,
        ranks: VecDeque<(u32, u32)>,
        attempt: Attempt,
    ) -> Receiver<Outcome> {
        let ((sender, outcomes), first) = (mpsc::channel(), ranks[0].0);
        let batch = Arc::new(Batch { ranks: Mutex::new(ranks), attempt, sender });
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
            for (turn, (rank, restarts)) in ranks.enumerate() {
                if turn == 1 && !batch.ranks.lock().is_empty() && count < MOST_THREADS {
                    let _ = starter.add_thread(batch.clone(), count + 1);
                }
                let outcome = starter.spawn(rank, restarts, &batch.attempt);
                if outcome.is_err() | batch.sender.send((rank, outcome)).is_err() {
                    batch.ranks.lock().clear();
                }
            }
        })
    }

    fn spawn(&self, rank: u32, restarts: u32, attempt: &Attempt) -> Result<Rank> {
        let config = &self.shared.config;
        let (local_rank, world_size) =
            (rank - self.plan.ranks().start, self.plan.layout.world_size());
        let source = Source { rank, local_rank, world_size, attempt: attempt.number, restarts };
        let Some(output) = self.shared.output.get() else {
            return Ok(Rank::new(self.command(source, attempt, None)?.spawn()?, None, None));
        };
        let routes = self.logs.routes(config, source)?;
        let error_file = match config.gives_error_files() {
            true => ErrorFile::new(self.logs.error_file(source))?,
            false => None,
        };
        let spawn = |with_terminals| {
            let mut command = self.command(source, attempt, error_file.as_ref())?;
            (command.stdio[1], command.stdio[2]) = output.stdio(with_terminals);
            command.spawn().map(|child| (child, with_terminals))
        };
        let (child, has_terminal) = match config.pty && config.ranks <= MOST_RANKS_WITH_TERMINALS {
            true => spawn(true).or_else(|_| spawn(false))?,
            false => spawn(false)?,
        };
        let streams = output.attach(&child, source, routes, has_terminal)?;
        Ok(Rank::new(child, Some(streams), error_file))
    }

    fn command(
        &self,
        source: Source,
        attempt: &Attempt,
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
        command.name = format!("rank {rank}");
        command.surroundings = Some(config.surroundings.clone());
        for (name, value) in &self.defaults {
            command.env(name, value);
        }
        self.set_variables(&mut command, attempt, source);
        names::pass_on(&mut command, &config.variables, error_file.map(|file| &*file.path));
        command.env_entries(&config.env)?;
        command.cwd = config.cwd.clone();
        command.cpus = self.cpu_shares.get(local_rank as usize).cloned().unwrap_or_default();
        if rank == 0 && config.owns_process {
            (command.stdio[0], command.shares_terminal) = (Stdio::Inherit, true);
        }
        Ok(command)
    }

    /// pcoord's own, and those that torchrun sets.
    fn set_variables(&self, command: &mut Command, attempt: &Attempt, source: Source) {
        let Source { rank, local_rank, world_size, restarts, .. } = source;
        let Plan { layout, node, run_id, .. } = &self.plan;
        let (config, (before_in_role, all_in_role)) =
            (&self.shared.config, self.plan.ranks_in_role);
        let numbers: [(&[&str], u32); 12] = [
            (&[names::RANK, "RANK"], rank),
            (&[names::WORLD_SIZE, "WORLD_SIZE"], world_size),
            (&["ROLE_RANK"], before_in_role + local_rank),
            (&["ROLE_WORLD_SIZE"], all_in_role),
            (&[names::LOCAL_RANK, "LOCAL_RANK"], local_rank),
            (&[names::LOCAL_SIZE, "LOCAL_WORLD_SIZE"], config.ranks),
            (&[names::NODE_RANK, "GROUP_RANK"], *node),
            (&[names::NODE_COUNT, "GROUP_WORLD_SIZE"], layout.node_count()),
            (&[names::ATTEMPT, "TORCHELASTIC_RESTART_COUNT"], attempt.number),
            (&[names::RESTARTS], restarts),
            (&["TORCHELASTIC_MAX_RESTARTS"], attempt.max_restarts),
            (&["MASTER_PORT"], attempt.master_port.into()),
        ];
        for (names, number) in numbers {
            for name in names {
                command.env(name, number.to_string());
            }
        }
        if let Some(device) = config.devices.get(local_rank as usize) {
            command.env("LOCAL_RANK", "0").env("CUDA_VISIBLE_DEVICES", device);
        }
        let mut store = self.store;
        store.set_port(attempt.store_port);
        let store = store.to_string();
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
            .env("TORCHELASTIC_USE_AGENT_STORE", if attempt.torch_store { "True" } else { "False" })
            // An outer launcher's channels are not the ranks'.
            .env_remove("PMI_FD")
            .env_remove("PMI_RANK")
            .env("ROLE_NAME", &config.role)
            .env("MASTER_ADDR", &self.master_addr);
    }
}

/// Settings that suit a launched trainer, where the user has made no choice.
fn defaults(local_ranks: u32) -> Vec<(&'static str, String)> {
    let mut defaults = vec![
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".to_owned()),
    ];
    if local_ranks > 1 {
        let share = cpu::usable() / local_ranks as usize;
        defaults.push(("OMP_NUM_THREADS", share.max(1).to_string()));
    }
    defaults.retain(|(name, _)| std::env::var_os(name).is_none());
    defaults
}
