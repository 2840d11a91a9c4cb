//! The thread that carries out the coordinator's commands for the stores.
//!
//! Each attempt has two servers: the job's own store, and PyTorch's. They share nothing, so the one
//! that has no authentication exposes none of the job's keys.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::Result;
use crate::error::Doing;
use crate::launcher::clock::{moment_of, now};
use crate::launcher::machines::Moment;
use crate::launcher::machines::coordinator::{StoreCommand, StoreEvent};
use crate::launcher::machines::message::Attempt;
use crate::launcher::machines::policy::Accusation;
use crate::launcher::report::CauseKind;
use crate::launcher::{Config, Restart, Shared, mailbox};
use crate::net::{Address, Token, tcp};
use crate::store::{
    EventKind, JobStatus, MemberState, MemberStatus, Notice, Server, ServerOptions, Verdict,
};
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;

/// The ranks are in the unnamed job.
const JOB: &str = "";
/// The ranks' thread may be held up in an exec.
const RANKS_PATIENCE: Duration = Duration::from_millis(500);

pub struct Setup {
    pub token: Token,
    pub world_size: u32,
    pub store_ip: IpAddr,
    pub torch: SocketAddr,
}

pub enum Input {
    Command(StoreCommand),
    Notice(Notice, Moment),
    /// Later commands wait until the sender is dropped.
    AwaitRanks(Receiver<()>),
    Quit,
}

pub fn spawn(shared: Arc<Shared>, setup: Setup) -> Result<(Sender<Input>, Thread)> {
    let (sender, inputs) = mpsc::channel();
    let notices = sender.clone();
    let thread = shared.mailbox.clone().spawn("pcoord-stores", move |mailbox| {
        let mut stores: Option<Stores> = None;
        for input in inputs {
            let event = match input {
                Input::Command(StoreCommand::Start { attempt }) => {
                    // The old servers go first, since PyTorch's may have a fixed port.
                    stores = None;
                    let started = Stores::start(&shared.config, &setup, attempt, notices.clone());
                    let started = started.inspect_err(|it| _ = shared.started.set(Err(it.clone())));
                    let attempt = started.map(|started| stores.insert(started).attempt);
                    Some(StoreEvent::Ready(attempt.map_err(|error| error.to_string())))
                }
                Input::Command(command) => stores.as_mut().and_then(|it| it.execute(command)),
                Input::Notice(notice, at) => stores.as_ref().and_then(|it| it.explain(notice, at)),
                Input::AwaitRanks(done) => done.recv_timeout(RANKS_PATIENCE).ok().and(None),
                Input::Quit => break,
            };
            event.into_iter().for_each(|event| mailbox.post(mailbox::Input::Store(event)));
        }
        Ok(())
    })?;
    Ok((sender, thread))
}

struct Stores {
    native: Server,
    _torch: Option<Server>,
    attempt: Attempt,
    /// For each replaced rank, the pid and claim number of the last member before the replacement.
    replaced: HashMap<u32, (u32, u32)>,
}

impl Stores {
    fn start(config: &Config, setup: &Setup, number: u32, notices: Sender<Input>) -> Result<Self> {
        let common = || ServerOptions {
            world_size: setup.world_size,
            attempt: number,
            ..Default::default()
        };
        let mut options = ServerOptions {
            token: Some(setup.token.clone()),
            supervised: true,
            restart_ranks: config.rules.restart == Restart::Failed,
            observer: Some(Arc::new(observer(notices))),
            ..common()
        };
        if let Some(timeout) = config.rules.heartbeat_timeout {
            options.limits.heartbeat_timeout = timeout;
        }
        let torch = config.torch_store.then(|| Server::start(&setup.torch.to_string(), common()));
        let torch = torch.transpose().map_err(|error| error.context("serving PyTorch's store"))?;
        let native = Server::start(&SocketAddr::new(setup.store_ip, 0).to_string(), options)?;
        let attempt = Attempt {
            number,
            store_port: native.local_addr().port(),
            master_port: match &torch {
                Some(server) => server.local_addr().port(),
                None => port_for_rank_zero(setup.torch)?,
            },
            torch_store: torch.is_some(),
            max_restarts: config.rules.max_restarts,
        };
        Ok(Self { native, _torch: torch, attempt, replaced: HashMap::new() })
    }

    fn status(&self) -> Option<JobStatus> {
        self.native.status(JOB).ok()
    }

    fn member(&self, rank: u32) -> Option<MemberStatus> {
        self.status()?.members.into_iter().nth(rank as usize)
    }

    fn execute(&mut self, command: StoreCommand) -> Option<StoreEvent> {
        Some(match command {
            StoreCommand::Start { .. } => return None,
            StoreCommand::Replace { rank } => {
                // The store announces a loss that we settled too, perhaps after the replacement began.
                self.replaced.extend(self.member(rank).map(|it| (rank, (it.pid, it.restarts))));
                StoreEvent::Ready(Ok(self.attempt))
            }
            StoreCommand::Settle { rank, lost } => {
                let verdict = lost.map_or(Verdict::Left, Verdict::Lost);
                if let Err(error) = self.native.settle(JOB, rank, verdict) {
                    log::warn!("the store was not told of rank {rank}'s end: {error}");
                }
                return None;
            }
            StoreCommand::Examine { rank, failed } => {
                let member = failed.then(|| self.member(rank)).flatten().unwrap_or_default();
                let during = member.told.map(|told| moment_of(told.start)..moment_of(told.end));
                StoreEvent::Told { of: member.told_of, during }
            }
            StoreCommand::Status => StoreEvent::Status(self.status()),
        })
    }

    fn explain(&self, notice: Notice, at: Moment) -> Option<StoreEvent> {
        let event = match notice {
            Notice::Warning(text) => return Some(StoreEvent::Warning(text)),
            Notice::Event { job, event } => Some(event).filter(|_| job == JOB)?,
        };
        let rank = event.rank?;
        let (kind, summary, message, code) = if event.kind == EventKind::Aborted {
            let abort = self.status()?.abort?;
            (CauseKind::Aborted, "aborted the job", abort.message, Some(abort.code))
        } else {
            let is_present =
                |it: &MemberStatus| self.replaced.get(&rank) != Some(&(it.pid, it.restarts));
            let member =
                self.member(rank).filter(|it| it.state == MemberState::Lost && is_present(it))?;
            (CauseKind::Unresponsive, "stopped responding", member.why, None)
        };
        let accusation = Accusation { kind, summary: summary.to_owned(), message, code, at };
        Some(StoreEvent::Accused { rank, accusation })
    }
}

/// Passes on aborts, warnings, and ranks that fell silent. A rank that merely closed its connection
/// may be a script whose next command is running, so its exit is left to speak for it.
fn observer(notices: Sender<Input>) -> impl Fn(&Notice) + Send + Sync {
    let closed = Mutex::new(HashSet::new());
    move |notice| {
        let matters = match notice {
            Notice::Event { event, .. } => match event.kind {
                EventKind::Closed => {
                    closed.lock().insert(event.rank);
                    false
                }
                EventKind::Joined => {
                    closed.lock().remove(&event.rank);
                    false
                }
                EventKind::Lost => !closed.lock().contains(&event.rank),
                kind => kind == EventKind::Aborted,
            },
            Notice::Warning(_) => true,
        };
        if matters {
            let _ = notices.send(Input::Notice(notice.clone(), now()));
        }
    }
}

fn port_for_rank_zero(address: SocketAddr) -> Result<u16> {
    if address.port() != 0 {
        return Ok(address.port());
    }
    Ok(tcp::listen(&Address::from(address))?.local_addr().doing("finding a free port")?.port())
}
