//! A client's session with its job in Redis, which outlasts any one connection.

use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;
use redis::Value;

use super::connection::{Connection, Terms, is_full, is_refusal, refusal};
use super::items::Items;
use super::script::{self, Answer, CallId, Operation};
use super::slots::CallSlots;
use super::url::Url;
use crate::net::{Backoff, random_hex};
use crate::store::client::backend::{GRACE, StoreOptions};
use crate::store::client::interrupt::{Caller, Interrupts};
use crate::store::limits::{Limits, checked_heartbeat_timeout};
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result};

/// How late the progress of a rank in a small job may be seen.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// A larger job beats less often.
const BEATS_IN_AN_INTERVAL: u32 = 1000;
const BEATS_IN_A_LEASE: u32 = 4;
const SHORTEST_STALL: Duration = Duration::from_secs(1);
const LONGEST_STALL: Duration = Duration::from_secs(10);

pub struct RedisSession {
    pub url: Url,
    /// How long this client and Redis bear each other's silence.
    pub lease: Duration,
    /// The time between heartbeats.
    pub interval: Duration,
    pub interrupts: Interrupts,
    pub slots: Arc<CallSlots>,
    /// Names the job and the run that this client joined, to show when Redis has lost them.
    pub ticket: OnceCell<String>,
    /// Where this client listens, which is also its name.
    channel: String,
    rank: Option<u32>,
    keys: Vec<String>,
    script_hash: OnceCell<String>,
    idle: Mutex<Vec<Connection>>,
    failure: Mutex<Option<Error>>,
}

impl RedisSession {
    pub fn new(url: Url, options: &StoreOptions) -> Result<Self> {
        let lease = options.heartbeat_timeout.unwrap_or(Limits::default().heartbeat_timeout);
        let lease = checked_heartbeat_timeout(lease)?;
        let usual = LONGEST_INTERVAL.min(url.reconnect_time / BEATS_IN_A_LEASE);
        let stretch = options.world_size.div_ceil(BEATS_IN_AN_INTERVAL).max(1);
        Ok(Self {
            url,
            lease,
            interval: (usual * stretch).min(lease / BEATS_IN_A_LEASE),
            interrupts: Interrupts::default(),
            slots: Arc::default(),
            ticket: OnceCell::new(),
            channel: format!("{}{}", script::PREFIX, random_hex()?),
            rank: (options.world_size > 0).then_some(options.rank),
            keys: script::keys_of(&options.job),
            script_hash: OnceCell::new(),
            idle: Mutex::default(),
            failure: Mutex::default(),
        })
    }

    pub fn terms<'a>(&self, caller: &'a Caller<'a>, deadline: Deadline) -> Terms<'a> {
        Terms { caller, deadline, stall: (self.lease / 3).clamp(SHORTEST_STALL, LONGEST_STALL) }
    }

    pub fn name_server(&self, error: Error) -> Error {
        error.context(format_args!("Redis at {}", self.url.address))
    }

    /// Why this client is out of the job for good, if it is.
    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Ends every call, now and later, with `PeerLost`. The heartbeat stops, so the others learn of it.
    pub fn fail(&self, why: Error) -> Error {
        let why = Kind::PeerLost.error(why.to_string());
        let mut failure = self.failure.lock();
        if self.interrupts.shut_down() {
            *failure = Some(why.clone());
        }
        self.slots.wake();
        why
    }

    /// Ends every call, now and later, with `Closed`. True if this client was still in the job.
    pub fn close(&self) -> bool {
        let mut failure = self.failure.lock();
        *failure = None;
        let first = self.interrupts.shut_down();
        self.slots.wake();
        first
    }

    pub fn close_idle_connections(&self) {
        self.idle.lock().clear();
    }

    fn open(&self, terms: Terms<'_>) -> Result<Connection> {
        let socket = terms.caller.connect_once(&self.url.address, terms.limit())?;
        Connection::log_in(socket, &self.url, terms)
    }

    /// Makes `connection` the one that listens for this client's news.
    pub fn subscribe(&self, mut connection: Connection, terms: Terms<'_>) -> Result<Connection> {
        match connection.ask(redis::cmd("SUBSCRIBE").arg(&self.channel), terms)? {
            Value::Array(items) if items.len() == 3 => Ok(connection),
            _ => Err(Kind::Protocol.error("it does not answer as Redis does")),
        }
    }

    pub fn subscribe_again(&self, terms: Terms<'_>) -> Result<Connection> {
        self.persist(terms, || self.subscribe(self.open(terms)?, terms))
    }

    /// Repeats an attempt while Redis is out of reach. `Timeout` once the deadline has passed.
    /// A full Redis renews leases, and so may stay full for ever: it gets one lease, and then `Limit`.
    fn persist<T>(&self, terms: Terms<'_>, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut backoff = Backoff::default();
        let give_up = terms.deadline.at_least(GRACE);
        let give_up_if_full = give_up.min(Deadline::after(self.lease));
        let mut refused = None;
        loop {
            let error = match attempt() {
                Err(error) if error.kind != Kind::Closed => self.name_server(error),
                outcome => return outcome,
            };
            // A Redis that is loading is slow too, and its words say more than its silence.
            let error = refused.filter(|_| error.kind == Kind::Timeout).unwrap_or(error);
            let (give_up, kind) = match error.kind {
                Kind::Unreachable | Kind::PeerLost | Kind::Timeout => (give_up, Kind::Timeout),
                _ if is_full(&error) => (give_up_if_full, Kind::Limit),
                _ => return Err(error),
            };
            log::debug!("{error}");
            // Whatever broke one connection has probably broken the others.
            self.close_idle_connections();
            if !terms.caller.pause(&mut backoff, give_up)? || give_up.expired() {
                return Err(kind.error(error.to_string()));
            }
            refused = Some(error).filter(|it| it.kind == Kind::Unreachable && is_refusal(it));
        }
    }

    fn load_script(&self, connection: &mut Connection, terms: Terms<'_>) -> Result<String> {
        let hash = connection.ask(redis::cmd("SCRIPT").arg("LOAD").arg(script::source()), terms)?;
        Items::from(vec![hash]).text()
    }

    fn attempt(&self, operation: &Operation, call_id: CallId, terms: Terms<'_>) -> Result<Value> {
        let idle = self.idle.lock().pop();
        let mut connection = idle.map_or_else(|| self.open(terms), Ok)?;
        let hash = self.script_hash.get_or_try_init(|| self.load_script(&mut connection, terms))?;
        let mut command = redis::cmd("EVALSHA");
        command.arg(hash).arg(self.keys.len()).arg(&self.keys);
        command.arg(operation.name).arg(&self.channel);
        command.arg(self.rank.map(|rank| rank.to_string()).unwrap_or_default());
        command.arg(self.ticket.get().map_or("", String::as_str));
        command.arg(call_id.slot).arg(call_id.serial).arg(call_id.may_wait);
        command.arg(self.slots.receipts()).arg(&operation.arguments);

        connection.send(&command, terms)?;
        let value = match connection.receive(terms.caller, || terms.limit())? {
            // Redis forgets scripts when it restarts.
            Value::ServerError(error) if error.code() == "NOSCRIPT" => {
                self.load_script(&mut connection, terms)?;
                connection.ask(&command, terms)?
            }
            Value::ServerError(error) => return Err(refusal(&error)),
            value => value,
        };
        self.idle.lock().push(connection);
        Ok(value)
    }

    /// Runs the operation once, however often the request has to be sent.
    pub fn invoke(
        &self,
        operation: &Operation,
        call_id: CallId,
        terms: Terms<'_>,
    ) -> Result<Answer> {
        match Answer::parse(self.persist(terms, || self.attempt(operation, call_id, terms))?)? {
            Answer::Gone(why) => Err(self.fail(self.name_server(Kind::PeerLost.error(why)))),
            answer => Ok(answer),
        }
    }
}
