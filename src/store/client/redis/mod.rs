//! The back end for Redis and Valkey.
//!
//! A Lua script does the atomic steps of pcoord's own server. It remembers the last reply in each of
//! a client's slots, so a request can be sent again after a connection breaks. A waiting call holds
//! no connection: its reply is published to the client's listener.

mod connection;
mod items;
mod listener;
pub(crate) mod script;
mod session;
mod slots;
pub(crate) mod translate;
pub(crate) mod url;
mod withdrawal;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use self::connection::{Connection, Terms, is_full, is_refusal};
use self::listener::Progress;
use self::script::{Answer, CallId, Operation};
use self::session::RedisSession;
use self::slots::CallSlot;
use self::url::Url;
use super::backend::{Backend, Call, GRACE, StoreOptions, unanswered};
use super::interrupt::Interrupts;
use crate::error::Doing;
use crate::net::{Backoff, Token};
use crate::store::limits::{Limits, check_sizes, checked_total};
use crate::store::request::{Reply, Request};
use crate::store::wording;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::units::show_duration;
use crate::{Deadline, Kind, Result, sys};

/// How long a shutdown tries to tell Redis. If it cannot, this rank is lost in the end.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Redis {
    session: Arc<RedisSession>,
    progress: Arc<Progress>,
    /// A fork has no such thread, and must not speak for its parent.
    listener: ProcessLocal<Mutex<Option<Thread>>>,
    local_ip: IpAddr,
}

fn claim(session: &RedisSession, options: &StoreOptions) -> Operation {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let (host, pid) = (options.claim().printable_host(), std::process::id().to_string());
    // The member's record, as Redis stores it.
    let member = serde_json::json!({
        "world_size": options.world_size,
        "host": host,
        "pid": pid,
        "process": wording::process(&host, &pid),
        "transient": options.transient,
        // A stall can begin just before a heartbeat is due.
        "lease_ms": millis(session.lease + session.interval),
        "lease_text": show_duration(session.lease),
        "reconnect_ms": millis(session.url.reconnect_time),
    });
    let prove = |token: &Token| token.prove(&[b"redis", options.job.as_bytes()]).to_vec();
    Operation::new("join")
        // The keys must outlast the silence of a client that is not lost yet.
        .with(millis(session.url.expiry.max(session.lease * 2)))
        .with(options.token.as_ref().map(prove).unwrap_or_default())
        .with(member.to_string())
}

/// Returns the connection that listens.
fn join(session: &RedisSession, options: &StoreOptions, deadline: Deadline) -> Result<Connection> {
    let caller = &session.interrupts.begin(None)?;
    let terms = session.terms(caller, deadline);
    let subscription = caller.reach(&session.url.address, "Redis", deadline, |socket| {
        session.subscribe(Connection::log_in(socket, &session.url, terms)?, terms)
    });
    let subscription = match subscription {
        // Redis 8 takes no subscription while it is full.
        Err(error) if is_full(&error) => session.subscribe_again(terms)?,
        outcome => outcome?,
    };
    let (claim, mut backoff) = (claim(session, options), Backoff::default());
    loop {
        match session.invoke(&claim, CallId::default(), terms)? {
            Answer::Done(mut items) => {
                session.ticket.get_or_try_init(|| items.text())?;
                return Ok(subscription);
            }
            Answer::NotYet(_) if caller.pause(&mut backoff, deadline)? => {}
            Answer::NotYet(why) => return Err(session.name_server(Kind::Refused.error(why))),
            Answer::Failed(error) => return Err(session.name_server(error)),
            _ => return Err(Reply::unexpected()),
        }
    }
}

impl Redis {
    pub fn connect(address: &str, options: &StoreOptions, deadline: Deadline) -> Result<Self> {
        let session = Arc::new(RedisSession::new(Url::parse(address)?, options)?);
        let subscription = join(&session, options, deadline)?;
        let local_ip = subscription.socket.local_addr().doing("reading a socket's address")?.ip();
        let progress = Arc::<Progress>::default();
        let shared = (session.clone(), progress.clone());
        let listen = move || shared.0.run_listener(subscription, &shared.1);
        let listener = sys::thread::spawn("pcoord-redis", listen)?;
        let listener = ProcessLocal::new(Mutex::new(Some(listener)));
        Ok(Self { session, progress, listener, local_ip })
    }

    /// For what must be said although the handle is being shut down.
    fn undisturbed(&self, operation: &Operation, id: CallId, time: Duration) -> Result<Answer> {
        let never_woken = Interrupts::default();
        let caller = &never_woken.begin(None)?;
        self.session.invoke(operation, id, self.session.terms(caller, Deadline::after(time)))
    }

    fn converse(&self, operation: &Operation, slot: &CallSlot, terms: Terms<'_>) -> Result<Answer> {
        loop {
            let may_wait = !terms.deadline.expired();
            match self.session.invoke(operation, slot.call_id(may_wait), terms)? {
                Answer::Parked => match slot.wait(terms.caller, terms.deadline)? {
                    Answer::Parked => {}
                    answer => return Ok(answer),
                },
                answer => return Ok(answer),
            }
        }
    }

    fn serve(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        let Limits { max_key, max_value, .. } = Limits::default();
        check_sizes(request, max_key, max_value)?;
        // As arguments, as a command that grows by doubling, and packed.
        sys::allocate::check_room(4 * request.encoded_len())?;
        let session = &self.session;
        let slot = session.slots.enter();
        let caller = &session.interrupts.begin(call.closed)?;
        let terms = session.terms(caller, call.deadline);
        if let Request::Status = request {
            self.progress.report(session, terms)?;
        }
        let operation = translate::operation(request)?;
        let outcome = |answer| {
            if matches!(answer, Answer::Done(_)) && translate::is_write(request) {
                slot.keep_receipt();
            }
            translate::outcome(request, answer)
        };
        let cause = match self.converse(&operation, &slot, terms) {
            Ok(answer) => return outcome(answer),
            Err(cause) => unanswered(cause, request),
        };
        let cut_short = matches!(cause.kind, Kind::Timeout | Kind::Closed);
        if !request.waits() || !cut_short || session.failure().is_some() {
            return Err(cause);
        }
        // The wait is withdrawn. If it had just succeeded, that is its result.
        match self.undisturbed(&operation, slot.call_id(false), GRACE) {
            Ok(Answer::TimedOut(_)) if cause.kind == Kind::Closed => Err(cause),
            Ok(answer) => outcome(answer),
            Err(_) => match session.abandon(operation, slot, request, call) {
                Err(error) if is_refusal(&cause) => {
                    Err(error.kind.error(format!("{error}. {cause}")))
                }
                abandoned => abandoned.and(Err(cause)),
            },
        }
    }

    /// Redis adds only to a number in its own spelling, and otherwise gives back what the key holds.
    fn add(&self, key: &[u8], amount: i64, call: Call<'_>) -> Result<Reply> {
        loop {
            let held = match self.serve(&Request::Add { key, amount }, call)? {
                Reply::Swap { held, .. } => held,
                total => return Ok(total),
            };
            let (expected, total) = (held.as_deref(), checked_total(held.as_deref(), amount)?);
            let desired = total.to_string();
            let swap = Request::CompareSet { key, expected, desired: desired.as_bytes() };
            if let Reply::Swap { swapped: true, .. } = self.serve(&swap, call)? {
                return Ok(Reply::Number(total));
            }
        }
    }

    /// A Redis that is there, but takes no writes for now, gets as long as a reconnection would.
    fn tell(&self, operation: &Operation) {
        let give_up = Deadline::after(self.session.url.reconnect_time.min(self.session.lease));
        while let Err(error) = self.undisturbed(operation, CallId::default(), LEAVE_TIMEOUT) {
            if error.kind != Kind::Timeout || !is_refusal(&error) || give_up.expired() {
                return log::info!("the store may not know of a shutdown: {error}");
            }
        }
    }
}

impl Backend for Redis {
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        self.listener.get()?;
        let outcome = match *request {
            Request::Add { key, amount } => self.add(key, amount, call),
            _ => self.serve(request, call),
        };
        outcome.map_err(|error| match error.kind {
            Kind::Closed if !call.is_closed() => self.session.failure().unwrap_or(error),
            _ => error,
        })
    }

    fn wake(&self) {
        if self.listener.is_here() {
            self.session.interrupts.wake();
            self.session.slots.wake();
        }
    }

    fn shutdown(&self) {
        let Ok(listener) = self.listener.get() else { return };
        // Held throughout, so that no caller returns before the job has been left.
        let mut listener = listener.lock();
        let Some(thread) = listener.take() else { return };
        if self.session.close() {
            let slots = self.session.slots.drain(Deadline::after(GRACE * 2));
            self.tell(&Operation::new("leave").with(slots));
        }
        thread.join();
        self.session.close_idle_connections();
    }

    fn release(&self, group: u32) {
        if self.listener.is_here() && !self.session.interrupts.is_shut_down() {
            self.tell(&Operation::new("release_group").with(group));
        }
    }

    fn progress(&self, step: u64) {
        self.progress.advance(step);
    }

    fn pause(&self, length: Option<Duration>) {
        self.progress.pause(length);
    }

    fn local_ip(&self) -> IpAddr {
        self.local_ip
    }
}
