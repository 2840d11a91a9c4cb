//! A client's thread: it renews the lease, and passes on what Redis publishes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use redis::Value;

use super::connection::{Connection, Terms};
use super::script::{Answer, CallId, Operation};
use super::session::RedisSession;
use crate::store::client::interrupt::Caller;
use crate::store::request::Reply;
use crate::sys::clock::Instant;
use crate::units::show_duration;
use crate::{Deadline, Kind, Result};

/// Values of [`Progress::pause_ms`] that are no length.
const NO_PAUSE: u64 = 0;
const ENDLESS: u64 = u64::MAX;
/// The script's numbers hold this much and the time.
const LONGEST_PAUSE_MS: u128 = 1 << 42;

/// What the next heartbeat has to report.
#[derive(Default)]
pub struct Progress {
    step: AtomicU64,
    advanced: AtomicBool,
    pause_ms: AtomicU64,
}

impl Progress {
    pub fn advance(&self, step: u64) {
        self.step.store(step, Ordering::Relaxed);
        self.pause_ms.store(NO_PAUSE, Ordering::Relaxed);
        self.advanced.store(true, Ordering::Release);
    }

    pub fn pause(&self, length: Option<Duration>) {
        let ms = length.map(|length| length.as_millis().clamp(1, LONGEST_PAUSE_MS) as u64);
        self.pause_ms.store(ms.unwrap_or(ENDLESS), Ordering::Release);
    }

    /// Returns whether the Redis that took the heartbeat has this client's subscription.
    pub fn report(&self, session: &RedisSession, terms: Terms<'_>) -> Result<bool> {
        let advanced = self.advanced.swap(false, Ordering::Acquire);
        let step = advanced.then(|| self.step.load(Ordering::Relaxed).to_string());
        let pause = match self.pause_ms.swap(NO_PAUSE, Ordering::Acquire) {
            NO_PAUSE => String::new(),
            ENDLESS => "endless".to_owned(),
            ms => ms.to_string(),
        };
        let beat = Operation::new("beat").with(step.unwrap_or_default()).with(pause);
        match session.invoke(&beat, CallId::default(), terms)? {
            Answer::Done(mut items) => Ok(items.number::<u8>()? != 0),
            _ => Err(Reply::unexpected()),
        }
    }
}

impl RedisSession {
    /// Until the session is closed.
    pub fn run_listener(&self, subscription: Connection, progress: &Progress) {
        let caller = self.interrupts.begin(None);
        match caller.and_then(|caller| self.serve(subscription, progress, &caller)) {
            Err(error) if error.kind == Kind::Timeout => {
                let lease = show_duration(self.lease);
                self.fail(error.context(format_args!("the store was out of reach for {lease}")));
            }
            Err(error) if error.kind != Kind::Closed => _ = self.fail(error),
            _ => {}
        }
    }

    fn serve(&self, mut news: Connection, progress: &Progress, caller: &Caller<'_>) -> Result<()> {
        let within_lease = || self.terms(caller, Deadline::after(self.lease));
        let mut heard = Instant::now();
        let mut is_subscribed = true;
        loop {
            // After a fail-over, the old primary keeps the subscription and answers its pings.
            let listened = match is_subscribed {
                true => self.listen(&mut news, &mut heard, within_lease()),
                false => {
                    Err(Kind::Unreachable.error("it does not have this client's subscription"))
                }
            };
            if let Err(error) = listened {
                caller.check_open()?;
                log::debug!("{}", self.name_server(error));
                news = self.subscribe_again(within_lease())?;
                heard = Instant::now();
                self.slots.ask_all_again();
            }
            // Not twice in a row, so that this cannot spin.
            is_subscribed = progress.report(self, within_lease())? || !is_subscribed;
        }
    }

    /// Until the next heartbeat is due. A ping shows whether messages still get through.
    fn listen(&self, from: &mut Connection, heard: &mut Instant, terms: Terms<'_>) -> Result<()> {
        let next_beat = Deadline::after(self.interval);
        from.send(&redis::cmd("PING"), terms)?;
        while !next_beat.expired() {
            match from.receive(terms.caller, || next_beat) {
                Ok(Value::Array(items)) => {
                    *heard = Instant::now();
                    if let [_, _, Value::BulkString(message)] = &items[..] {
                        self.slots.deliver(message);
                    }
                }
                Ok(_) => *heard = Instant::now(),
                Err(error) if error.kind != Kind::Timeout => return Err(error),
                Err(error) if heard.elapsed() > terms.stall + self.interval => return Err(error),
                Err(_) => break,
            }
        }
        Ok(())
    }
}
