//! Carries out the coordinator's commands for the stores.
//!
//! There are two servers: the job's own store, and PyTorch's. They share nothing, so the one
//! that has no authentication exposes none of the job's keys.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::network::LOOPBACK;
use crate::error::Doing;
use crate::launcher::clock::{moment_of, now};
use crate::launcher::machines::coordinator::{self, StoreCommand, StoreEvent, Told};
use crate::launcher::machines::generation::Ports;
use crate::launcher::machines::policy::Accusation;
use crate::launcher::machines::{Event, Moment};
use crate::launcher::mailbox::{Input, Task};
use crate::launcher::ranks::Starter;
use crate::launcher::{Restart, Rules, hardware};
use crate::net::{Address, tcp};
use crate::store::request::REVOKED;
use crate::store::{
    EventKind, JobStatus, MemberState, MemberStatus, Notice, Server, ServerInlet, ServerOptions,
    Verdict,
};
use crate::sys::sync::Mutex;
use crate::{Kind, Result};

/// The ranks are in the unnamed job.
const JOB: &str = "";

pub struct Stores {
    starter: Arc<Starter>,
    /// On several nodes. The job's store listens beside it, and it takes PyTorch's clients too.
    meeting_point: Option<SocketAddr>,
    /// Where PyTorch's store listens itself.
    torch_address: SocketAddr,
    /// The job's and PyTorch's. Only a coordinator starts them.
    server: Option<Server>,
    /// The generation before's. It has been told to stop, and a rejoin does not wait for that.
    old_server: Option<Server>,
    torch_server: Option<Server>,
    ports: Ports,
    /// For each replaced rank, the pid and claim number of the last member before the replacement.
    replaced: HashMap<u32, (u32, u32)>,
}

impl Stores {
    pub fn new(
        starter: Arc<Starter>,
        meeting_point: Option<SocketAddr>,
        torch_address: SocketAddr,
    ) -> Self {
        let (server, old_server, torch_server, ports, replaced) = Default::default();
        Self {
            starter,
            meeting_point,
            torch_address,
            server,
            old_server,
            torch_server,
            ports,
            replaced,
        }
    }

    fn start(
        &mut self,
        generation: u64,
        attempt: u32,
        world_size: u32,
        is_rejoin: bool,
        rules: &Rules,
    ) -> Result<Ports> {
        self.inlet().iter().for_each(ServerInlet::stop);
        self.old_server = self.server.take().filter(|_| is_rejoin);
        self.replaced.clear();
        let Starter { shared, token, .. } = &*self.starter;
        let config = &shared.config;
        if config.owns_process {
            // Each rank may call PyTorch's store.
            hardware::make_room_for(config.ranks, world_size);
        }
        let common = || ServerOptions { world_size, attempt, ..Default::default() };
        let mailbox = shared.mailbox.clone();
        let mut options = ServerOptions {
            token: Some(token.clone()),
            supervised: true,
            generation,
            restart_ranks: rules.restart == Restart::Failed,
            observer: Some(Arc::new(observer(shared.tasks.clone()))),
            to_relays: Some(Arc::new(move |packets| mailbox.post(Input::ForRelays(packets)))),
            ..common()
        };
        if let Some(timeout) = rules.heartbeat_timeout {
            options.limits.heartbeat_timeout = timeout;
        }
        let mut any_port = self.meeting_point.unwrap_or(LOOPBACK);
        any_port.set_port(0);
        let native = Server::start(&any_port.to_string(), options)?;
        shared.mailbox.post(Input::Server(native.inlet()?));
        self.ports.store = self.server.insert(native).local_addr().port();
        if is_rejoin && self.ports.master != 0 {
            return Ok(self.ports);
        }
        // The old one goes first, since it may have a fixed port.
        self.torch_server = None;
        let serve_torch = |address: SocketAddr| match rules.torch_store {
            true => Server::start(&address.to_string(), common())
                .map(|server| (server.local_addr().port(), Some(server)))
                .map_err(|error| error.context("serving PyTorch's store")),
            false => rules
                .torch_port
                .filter(|port| *port != 0)
                .map_or_else(|| port_for_rank_zero(address, config.may_move_master_port), Ok)
                .map(|it| (it, None)),
        };
        let is_rank_zeros = self.meeting_point.is_some() && !rules.torch_store;
        let (port, torch) =
            match serve_torch(if is_rank_zeros { any_port } else { self.torch_address }) {
                Err(error) if error.kind == Kind::AddressInUse && config.may_move_master_port => {
                    shared.announce(&format!(
                        "MASTER_PORT is a free port, since {} is in use",
                        self.torch_address
                    ));
                    self.torch_address.set_port(0);
                    serve_torch(self.torch_address)?
                }
                outcome => outcome?,
            };
        self.ports.master =
            self.meeting_point.filter(|_| torch.is_some()).map_or(port, |it| it.port());
        (self.ports.has_torch_store, self.torch_server) = (torch.is_some(), torch);
        Ok(self.ports)
    }

    pub fn serve_torch_client(&self, socket: OwnedFd, start: Vec<u8>) {
        if let Some(server) = &self.torch_server {
            server.take_over(socket, start);
        }
    }

    fn inlet(&self) -> Option<ServerInlet> {
        self.server.as_ref()?.inlet().ok()
    }

    fn status(&self) -> Option<JobStatus> {
        self.server.as_ref()?.status(JOB).ok()
    }

    fn member(&self, rank: u32) -> Option<MemberStatus> {
        Some(self.server.as_ref()?.member(JOB, rank).ok()?.0)
    }

    fn tell(&self, event: StoreEvent) {
        self.starter
            .shared
            .mailbox
            .post(Input::Event(Event::Coordinator(coordinator::Event::Store(event))));
    }

    pub fn execute(&mut self, command: StoreCommand) {
        let answer = match command {
            StoreCommand::Start { generation, attempt, world_size, is_rejoin, rules } => {
                StoreEvent::Started(
                    self.start(generation, attempt, world_size, is_rejoin, &rules).map_err(
                        |error| {
                            let _ = self.starter.shared.started.set(Err(error.clone()));
                            error.to_string()
                        },
                    ),
                )
            }
            StoreCommand::Stop => {
                (self.server, self.old_server, self.torch_server, self.ports) = Default::default();
                StoreEvent::Stopped
            }
            StoreCommand::Replace { rank } => {
                // The store announces a loss that we settled too, perhaps after the replacement began.
                self.replaced.extend(self.member(rank).map(|it| (rank, (it.pid, it.restarts))));
                StoreEvent::Replaced
            }
            StoreCommand::Settle { rank, lost } => {
                let verdict = lost.map_or(Verdict::Left, Verdict::Lost);
                return self
                    .inlet()
                    .into_iter()
                    .for_each(|it| it.settle(JOB, rank, verdict.clone()));
            }
            StoreCommand::CallForRejoin => {
                return self.inlet().iter().for_each(|it| it.call_for_rejoin(JOB));
            }
            StoreCommand::Examine { failed } => {
                let told = |member: MemberStatus| {
                    let (of, told) = member.told_of.zip(member.told)?;
                    Some((
                        member.rank,
                        Told { of, during: moment_of(told.start)..moment_of(told.end) },
                    ))
                };
                StoreEvent::Told(
                    failed.into_iter().filter_map(|rank| told(self.member(rank)?)).collect(),
                )
            }
            StoreCommand::Status => StoreEvent::Status(self.status()),
        };
        self.tell(answer);
    }

    pub fn pass_on(&self, notice: Notice, at: Moment) {
        match notice {
            Notice::Warning(text) => self.tell(StoreEvent::Warning(text)),
            Notice::Event { job, event } => {
                let rank = event.rank.filter(|_| job == JOB);
                rank.and_then(|rank| self.accuse(rank, event.kind, at))
                    .into_iter()
                    .for_each(|it| self.tell(it))
            }
        }
    }

    fn accuse(&self, rank: u32, kind: EventKind, at: Moment) -> Option<StoreEvent> {
        let accusation = if kind == EventKind::Aborted {
            let abort =
                self.server.as_ref()?.member(JOB, rank).ok()?.1.filter(|it| it.code != REVOKED)?;
            Accusation::of_abort(abort.code, abort.message, at)
        } else {
            let lost = self.member(rank).filter(|member| member.state == MemberState::Lost)?;
            if self.replaced.get(&rank) == Some(&(lost.pid, lost.restarts)) {
                return None;
            }
            Accusation::of_silence(lost.why, at)
        };
        Some(StoreEvent::Accused { rank, accusation })
    }
}

/// Both stop at once, and each server's drop then waits for its own.
impl Drop for Stores {
    fn drop(&mut self) {
        let servers = self.server.iter().chain(&self.torch_server);
        servers.flat_map(Server::inlet).for_each(|inlet| inlet.stop());
    }
}

/// Passes on aborts, warnings, and ranks that fell silent. A rank that merely closed its connection
/// may be a script whose next command is running, so its exit is left to speak for it.
fn observer(tasks: Sender<Task>) -> impl Fn(&Notice) + Send + Sync {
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
            let _ = tasks.send(Task::Notice(notice.clone(), now()));
        }
    }
}

fn port_for_rank_zero(address: SocketAddr, must_be_free: bool) -> Result<u16> {
    if address.port() != 0 && !must_be_free {
        return Ok(address.port());
    }
    Ok(tcp::listen(&Address::from(address))?.local_addr().doing("finding a free port")?.port())
}
