//! The servers of one attempt: the job's own store, and PyTorch's. They share nothing, so the one
//! that has no authentication exposes none of the job's keys.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use super::attempt::Attempt;
use super::config::Config;
use super::ending::{Moment, now};
use super::mailbox::{Input, Mailbox};
use super::policy::Restart;
use super::variables::Place;
use crate::Result;
use crate::error::Doing;
use crate::net::{Address, tcp};
use crate::store::{
    EventKind, JobStatus, MemberState, MemberStatus, Notice, Server, ServerOptions, Verdict,
};
use crate::sys::sync::Mutex;

/// The ranks are in the unnamed job.
const JOB: &str = "";

/// Where the servers listen.
#[derive(Clone, Copy)]
pub struct Binding {
    pub store: IpAddr,
    pub torch: SocketAddr,
}

pub struct Stores {
    native: Server,
    _torch: Option<Server>,
    pub attempt: Attempt,
    /// The rank that aborted the job, and when.
    abort: Arc<OnceLock<(u32, Moment)>>,
    /// For each replaced rank, the pid and claim number of the last member before the replacement.
    replaced: HashMap<u32, (u32, u32)>,
}

impl Stores {
    pub fn start(
        config: &Config,
        place: &Place,
        binding: Binding,
        number: u32,
        mailbox: &Mailbox,
    ) -> Result<Self> {
        let abort = Arc::new(OnceLock::new());
        let mut options = ServerOptions {
            token: Some(place.token.clone()),
            world_size: place.layout.world_size(),
            supervised: true,
            restart_ranks: config.rules.restart == Restart::Failed,
            attempt: number,
            observer: Some(Arc::new(observer(mailbox.clone(), abort.clone()))),
            ..ServerOptions::default()
        };
        if let Some(timeout) = config.heartbeat_timeout {
            options.limits.heartbeat_timeout = timeout;
        }
        let torch_options = ServerOptions {
            world_size: options.world_size,
            attempt: number,
            ..ServerOptions::default()
        };
        let torch =
            config.torch_store.then(|| Server::start(&binding.torch.to_string(), torch_options));
        let torch = torch.transpose().map_err(|error| error.context("serving PyTorch's store"))?;
        let native = Server::start(&SocketAddr::new(binding.store, 0).to_string(), options)?;
        let attempt = Attempt {
            number,
            store_port: native.local_addr().port(),
            master_port: match &torch {
                Some(server) => server.local_addr().port(),
                None => port_for_rank_zero(binding.torch)?,
            },
            torch_store: torch.is_some(),
            max_restarts: config.rules.max_restarts,
        };
        Ok(Self { native, _torch: torch, attempt, abort, replaced: HashMap::new() })
    }

    pub fn status(&self) -> Option<JobStatus> {
        self.native.status(JOB).ok()
    }

    pub fn aborted_at(&self, rank: u32) -> Option<Moment> {
        self.abort.get().filter(|(aborter, _)| *aborter == rank).map(|(_, at)| *at)
    }

    fn member(&self, rank: u32) -> Option<MemberStatus> {
        self.status()?.members.into_iter().nth(rank as usize)
    }

    /// The store announces a loss that we settled too, and may do so after the replacement began.
    pub fn expect_replacement(&mut self, rank: u32) {
        if let Some(member) = self.member(rank) {
            self.replaced.insert(rank, (member.pid, member.restarts));
        }
    }

    /// Why the store gave up on the rank's present process, if it did.
    pub fn why_lost(&self, rank: u32) -> Option<String> {
        let member = self.member(rank).filter(|member| member.state == MemberState::Lost)?;
        (self.replaced.get(&rank) != Some(&(member.pid, member.restarts))).then_some(member.why)
    }

    pub fn settle(&self, rank: u32, lost: Option<String>) {
        if let Err(error) = self.native.settle(JOB, rank, lost.map_or(Verdict::Left, Verdict::Lost))
        {
            log::warn!("the store was not told of rank {rank}'s end: {error}");
        }
    }
}

/// Passes on aborts, warnings, and ranks that fell silent. A rank that merely closed its connection
/// may be a script whose next command is running, so its exit is left to speak for it.
fn observer(
    mailbox: Mailbox,
    abort: Arc<OnceLock<(u32, Moment)>>,
) -> impl Fn(&Notice) + Send + Sync {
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
                EventKind::Aborted => {
                    event.rank.is_some_and(|rank| abort.set((rank, now())).is_ok())
                }
                _ => false,
            },
            Notice::Warning(_) => true,
        };
        if matters {
            mailbox.post(Input::Store { notice: notice.clone(), at: now() });
        }
    }
}

fn port_for_rank_zero(address: SocketAddr) -> Result<u16> {
    if address.port() != 0 {
        return Ok(address.port());
    }
    Ok(tcp::listen(&Address::from(address))?.local_addr().doing("finding a free port")?.port())
}
