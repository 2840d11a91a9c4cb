//! Starts ranks with their variables, on threads of their own: a spawn waits for its exec, which can
//! wait for ever on a file system.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::rank::Rank;
use crate::Result;
use crate::job::detect::pcoord as names;
use crate::launcher::machines::message::{Attempt, Plan};
use crate::launcher::output::Source;
use crate::launcher::{Shared, Target, hardware};
use crate::net::Token;
use crate::process::{Command, Stdio};
use crate::sys::{cpu, sync::Mutex, thread::Thread};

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
    /// As this node reaches it.
    coordinator_ip: IpAddr,
    /// What `MASTER_ADDR` says.
    master_addr: String,
    pub token: Token,
    defaults: Vec<(&'static str, String)>,
    cpu_shares: Vec<Vec<usize>>,
}

impl Starter {
    pub fn new(
        shared: Arc<Shared>,
        plan: Plan,
        coordinator_ip: IpAddr,
        master_addr: String,
        token: Token,
    ) -> Result<Self> {
        let config = &shared.config;
        let defaults = if config.owns_process { defaults(config.ranks) } else { Vec::new() };
        let cpu_shares =
            if config.bind_cpus { hardware::cpu_shares(config.ranks)? } else { Vec::new() };
        Ok(Self { shared, plan, coordinator_ip, master_addr, token, defaults, cpu_shares })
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
        let Some(output) = self.shared.output.get() else {
            return Ok(Rank::new(self.command(rank, restarts, attempt)?.spawn()?, None));
        };
        let logs = output.open_logs(rank)?;
        let spawn = |with_terminals| {
            let mut command = self.command(rank, restarts, attempt)?;
            (command.stdio[1], command.stdio[2]) = output.stdio(with_terminals);
            command.spawn().map(|child| (child, with_terminals))
        };
        let (child, has_terminal) = match config.pty && config.ranks <= MOST_RANKS_WITH_TERMINALS {
            true => spawn(true).or_else(|_| spawn(false))?,
            false => spawn(false)?,
        };
        let (world_size, attempt) = (self.plan.layout.world_size(), attempt.number);
        let source = Source { rank, world_size, attempt, restarts, has_terminal };
        let streams = output.attach(&child, source, logs)?;
        Ok(Rank::new(child, Some(streams)))
    }

    fn command(&self, rank: u32, restarts: u32, attempt: &Attempt) -> Result<Command> {
        let config = &self.shared.config;
        let mut command = match &config.target {
            Target::Program(argv) => Command::program(argv)?,
            Target::Worker { name, input } => Command::worker(name, input, 0)?,
        };
        command.name = format!("rank {rank}");
        command.surroundings = Some(config.surroundings.clone());
        for (name, value) in &self.defaults {
            command.env(name, value);
        }
        self.set_variables(&mut command, attempt, rank, restarts);
        command.env_entries(&config.env)?;
        command.cwd = config.cwd.clone();
        let local_rank = rank - self.plan.ranks().start;
        command.cpus = self.cpu_shares.get(local_rank as usize).cloned().unwrap_or_default();
        if rank == 0 && config.owns_process {
            (command.stdio[0], command.shares_terminal) = (Stdio::Inherit, true);
        }
        Ok(command)
    }

    /// pcoord's own, and those that torchrun sets.
    fn set_variables(&self, command: &mut Command, attempt: &Attempt, rank: u32, restarts: u32) {
        let Plan { layout, node, run_id, .. } = &self.plan;
        let inherited = &self.shared.config.variables;
        let local = layout.ranks(*node);
        let world_size = layout.world_size();
        let numbers: [(&[&str], u32); 10] = [
            (&[names::RANK, "RANK", "ROLE_RANK"], rank),
            (&[names::WORLD_SIZE, "WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size),
            (&[names::LOCAL_RANK, "LOCAL_RANK"], rank - local.start),
            (&[names::LOCAL_SIZE, "LOCAL_WORLD_SIZE"], local.end - local.start),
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
        let store = SocketAddr::new(self.coordinator_ip, attempt.store_port).to_string();
        // Any other inherited value is an outer job's, but a Redis server is the user's choice.
        if !inherited.get(names::STORE).is_some_and(|address| address.starts_with("redis://")) {
            command.env(names::STORE, &store);
        }
        names::pass_on(command, inherited);
        command
            .env(names::LAUNCHER_STORE, store)
            .env(names::TOKEN, self.token.secret())
            .env(names::RUN_ID, run_id)
            .env("TORCHELASTIC_RUN_ID", run_id)
            .env("TORCHELASTIC_USE_AGENT_STORE", if attempt.torch_store { "True" } else { "False" })
            // An outer launcher's channels are not the ranks'.
            .env_remove("TORCHELASTIC_ERROR_FILE")
            .env_remove("PMI_FD")
            .env_remove("PMI_RANK")
            .env("ROLE_NAME", "default")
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
