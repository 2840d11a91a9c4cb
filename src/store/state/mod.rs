//! The server's state machine. It touches no socket and no clock: it is fed connections, requests
//! and the time, and leaves [`Action`]s to be carried out.

mod batches;
mod collectives;
mod feed;
mod foreign;
mod groups;
mod job;
mod keys;
mod members;
mod memory;
#[cfg(test)]
mod model;
mod rank_set;
mod report;
mod roster;
mod round;
mod scans;
#[cfg(test)]
mod tests;
mod waiters;
mod watches;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;

pub use self::batches::{Batch, BatchedArrival};
pub use self::foreign::{Foreign, Wake};
use self::job::Job;
pub use self::job::Value;
use self::memory::Memory;
pub use self::scans::KeyEncoder;
use self::scans::{Scan, Work};
use self::waiters::Waiter;
use self::watches::Watcher;
use super::limits::{Limits, check_sizes};
use super::request::{Reply, Request};
use super::status::{Event, JobStatus, STATUS_VERSION};
use crate::sys::clock::Instant;
use crate::{Error, Kind, Result};

/// Names a connection from [`State::connect`] until [`State::disconnect`]; then it is reused.
pub type ClientId = usize;
type JobId = usize;
/// Never reused, and larger for a later waiter.
type WaiterId = u64;

pub const BEATS_PER_TIMEOUT: u32 = 4;
/// The server counts its looks at a silent member, and not the time, which spares a job that is
/// stopped as a whole and then resumed.
pub const CHECKS_PER_TIMEOUT: u32 = 2 * BEATS_PER_TIMEOUT;
/// A stall can begin just before a heartbeat is due, so that much more silence is borne.
pub const SILENT_CHECKS_BORNE: u32 = CHECKS_PER_TIMEOUT + CHECKS_PER_TIMEOUT / BEATS_PER_TIMEOUT;
/// Roughly what the maps spend on an entry, beside its own bytes.
const ENTRY_COST: usize = 128;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub limits: Limits,
    pub world_size: u32,
    pub supervised: bool,
    pub restart_ranks: bool,
    pub attempt: u32,
}

/// What the state machine asks of its server.
#[derive(Debug)]
pub enum Action {
    /// A parked request has finished.
    Answer {
        client: ClientId,
        id: u32,
        outcome: Result<Reply>,
    },
    /// Each of these arrivals gets `Done`.
    Passed(Batch),
    /// Tell a member, unasked, of the job's first loss.
    Alert {
        client: ClientId,
        why: Error,
    },
    /// Tell the client why, close its connection, and call [`State::disconnect`].
    Close {
        client: ClientId,
        why: Error,
    },
    Event {
        job: String,
        event: Event,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Waiter(WaiterId),
    /// The end of its time to handshake, or the next look at its heartbeat.
    Client(ClientId),
    Verdict(JobId, u32),
    Batches(JobId),
}

#[derive(Default)]
struct Client {
    /// `None` until it is admitted.
    job: Option<JobId>,
    /// `Some` while it holds a rank.
    rank: Option<u32>,
    parked: Vec<WaiterId>,
    watches: BTreeMap<u64, Watcher>,
    timer: Option<Instant>,
    heartbeat_timeout: Duration,
    silent_checks: u32,
    scanning: bool,
    batch_serial: u64,
}

/// The request being served.
#[derive(Clone, Copy)]
struct Caller {
    client: ClientId,
    id: u32,
    job: JobId,
    rank: Option<u32>,
    /// When a wait for it ends.
    due: Option<Instant>,
}

#[derive(Default)]
pub struct State {
    settings: Settings,
    clients: Slab<Client>,
    jobs: Slab<Job>,
    job_names: HashMap<String, JobId>,
    waiters: HashMap<WaiterId, Waiter>,
    next_waiter: WaiterId,
    timers: BTreeSet<(Instant, Timer)>,
    scans: VecDeque<Scan>,
    memory: Memory,
    actions: VecDeque<Action>,
    /// The latest time that it was given.
    now: Instant,
}

impl State {
    pub fn new(settings: Settings) -> Self {
        Self { settings, memory: Memory::new(settings.limits.max_memory), ..Self::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// A new connection, which must be admitted within the handshake timeout.
    pub fn connect(&mut self, now: Instant) -> ClientId {
        let client = self.clients.insert(Client::default());
        self.set_client_timer(client, Some(now + self.settings.limits.handshake_timeout));
        client
    }

    /// The connection has gone. A member that has not left is lost.
    pub fn disconnect(&mut self, client: ClientId, now: Instant) {
        self.now = now;
        self.detach_scan(client);
        self.connection_closed(client);
        self.unwatch_all(client);
        if let Some(job) = self.clients.remove(client).job {
            self.jobs[job].clients -= 1;
            self.forget_job_if_unused(job);
        }
    }

    /// The client is alive.
    pub fn heard(&mut self, client: ClientId) {
        self.clients[client].silent_checks = 0;
    }

    /// Lets the requests in `frame` be stored with no copy, until another frame is lent.
    pub fn lend(&mut self, frame: Bytes) {
        self.memory.frame = frame;
    }

    /// Serves a request. `None` means that it is parked, and an [`Action::Answer`] will carry `id`.
    pub fn request(
        &mut self,
        client: ClientId,
        id: u32,
        request: &Request<'_>,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Option<Result<Reply>> {
        let Client { job: Some(job), rank, .. } = self.clients[client] else {
            return Some(Err(Kind::Protocol.error("a request came before the handshake")));
        };
        self.now = now;
        let due = timeout.and_then(|timeout| now.checked_add(timeout));
        self.serve(Caller { client, id, job, rank, due }, request).transpose()
    }

    fn serve(&mut self, caller: Caller, request: &Request<'_>) -> Result<Option<Reply>> {
        let Limits { max_key, max_value, .. } = self.settings.limits;
        check_sizes(request, max_key, max_value)?;
        self.unbatch_for(caller, request);
        let job = caller.job;
        let done = |()| Reply::Done;
        let reply = match *request {
            Request::Get { key } => return self.get(caller, key),
            Request::Wait { ref keys } => return self.wait(caller, keys),
            Request::QueuePop { name } => return self.queue_pop(caller, name),
            Request::Arrive { group, name, collective, data } => {
                self.arrive(caller, group, name, collective, data)?;
                self.pass_if_all_are_here(job);
                return Ok(None);
            }
            Request::Changes { watch } => return self.changes(caller, watch),
            Request::WaitForMembers => return self.wait_for_members(caller),
            Request::Events { from, interest } => return self.events(caller, from, interest),
            Request::List { prefix } => return self.scan(caller, Work::list(prefix)),
            Request::DeletePrefix { prefix } => return self.scan(caller, Work::delete(prefix)),
            Request::Status => return self.scan(caller, Work::status(&self.outline(job))),
            Request::Set { key, value } => self.set(job, key, value).map(done),
            Request::MultiGet { ref keys } => self.get_many(job, keys),
            Request::MultiSet { ref pairs } => self.set_many(job, pairs).map(done),
            Request::Add { key, amount } => self.add(job, key, amount).map(Reply::Number),
            Request::Append { key, value } => self.append(job, key, value).map(done),
            Request::CompareSet { key, expected, desired } => {
                self.compare_set(job, key, expected, desired)
            }
            Request::Delete { key } => Ok(Reply::Number(self.delete(job, key).into())),
            Request::QueuePush { name, value, front } => {
                self.queue_push(job, name, value, front).map(done)
            }
            Request::QueueLen { name } => Ok(Reply::Number(self.jobs[job].queue_len(name) as i64)),
            Request::Watch { watch, prefix } => self.watch(caller, watch, prefix).map(done),
            Request::Unwatch { watch } => {
                self.unwatch(caller.client, job, watch);
                Ok(Reply::Done)
            }
            Request::Member { rank } => {
                let members = vec![self.member_status(job, rank, self.now)];
                let (version, world_size) = (STATUS_VERSION, self.jobs[job].roster.world_size);
                let status = JobStatus { version, world_size, members, ..JobStatus::default() };
                Ok(Reply::Status(Box::new(status)))
            }
            Request::Settle { rank, ref verdict } => self.settle(job, rank, verdict).map(done),
            Request::Abort { code, message } => {
                self.abort(caller, code, message);
                Ok(Reply::Done)
            }
            Request::Stop { step, request } => {
                Ok(Reply::Number(self.jobs[job].roster.should_stop(step, request).into()))
            }
        };
        reply.map(Some)
    }

    /// When [`State::advance`] next has something to do.
    pub fn next_timer(&self) -> Option<Instant> {
        match self.scans.is_empty() {
            true => self.timers.first().map(|&(due, _)| due),
            false => Some(Instant::ORIGIN),
        }
    }

    /// Runs the timers that are due, and a slice of any long request.
    pub fn advance(&mut self, now: Instant) {
        self.now = now;
        self.advance_scans();
        while let Some(&(due, timer)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            match timer {
                Timer::Waiter(waiter) => self.time_out(waiter),
                Timer::Client(client) => self.check_client(client, now),
                Timer::Batches(job) => self.unbatch(job),
                Timer::Verdict(job, rank) => self.verdict_overdue(job, rank),
            }
        }
    }

    /// Take them all before the next [`State::connect`], which may reuse a client's id.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Ranks that jobs still expect, each of which will need a descriptor.
    pub fn expected_clients(&self) -> usize {
        self.jobs.iter().map(|(_, job)| job.roster.unclaimed_ranks()).sum()
    }

    fn set_client_timer(&mut self, client: ClientId, due: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.clients[client].timer, due) {
            self.timers.remove(&(old, Timer::Client(client)));
        }
        self.timers.extend(due.map(|due| (due, Timer::Client(client))));
    }

    fn job_named(&mut self, name: &str) -> JobId {
        if let Some(&job) = self.job_names.get(name) {
            return job;
        }
        let world_size = if self.settings.supervised { self.settings.world_size } else { 0 };
        let job = self.jobs.insert(Job::new(name, world_size));
        self.job_names.insert(name.to_owned(), job);
        job
    }

    fn forget_job_if_unused(&mut self, job: JobId) {
        if !self.settings.supervised && self.jobs[job].is_unused() && !self.has_scan(job) {
            let gone = self.jobs.remove(job);
            self.job_names.remove(&gone.name);
        }
    }
}
