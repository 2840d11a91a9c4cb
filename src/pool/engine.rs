//! What a pool and a loader have in common: workers, a queue under one lock, and waiting.
//!
//! No thread stands between the caller and the workers. Each call does the bookkeeping that is due.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::in_flight::InFlight;
use super::options::Options;
use super::pace;
use super::shm::Memory;
use super::shm::control::Shape;
use super::stats::{Stats, Tally};
use super::workers::Workers;
use crate::process::activity::{self, BuiltIn};
use crate::sys::clock::Instant;
use crate::sys::event::Event;
use crate::sys::fork::ProcessLocal;
use crate::sys::spin::Spinner;
use crate::sys::sync::{Mutex, MutexGuard, QuickMutex};
use crate::sys::view::Writable;
use crate::units::show_duration;
use crate::{Deadline, Error, Kind, Result};

/// How often a waiting rank tells its launcher which task holds it up.
const LONG_WAIT: Duration = Duration::from_millis(100);

/// What a wait for a queue is called, and each of its tasks.
pub trait Awaited {
    const SECTION: BuiltIn;
    const TASK: &str;
}

/// Everything under the lock.
pub struct Locked<Q> {
    pub queue: Q,
    pub in_flight: InFlight,
    pub tally: Tally,
    pub closed: bool,
    /// Set by a change that other blocked threads must look at.
    pub wake_waiters: bool,
    /// The descriptor for `poll`, once it is asked for, and whether it is readable.
    pub readiness: Option<(Event, bool)>,
}

impl<Q> Locked<Q> {
    pub fn set_readable(&mut self, readable: bool) {
        if let Some((event, was_readable)) = &mut self.readiness
            && std::mem::replace(was_readable, readable) != readable
        {
            match readable {
                true => event.set(),
                false => _ = event.clear(),
            }
        }
    }
}

/// One of the arena's buffers, which is the caller's until it is released to where it came from.
#[derive(Debug)]
#[must_use]
pub struct Buffer(pub(crate) usize);

impl Buffer {
    /// Below the depth. No two buffers that are held have the same.
    #[inline]
    pub fn index(&self) -> usize {
        self.0
    }
}

pub enum Step<T> {
    Ready(T),
    /// Nothing will change before a task at or beyond this ticket ends.
    Await(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    /// Wants results: worth spinning for, and runs inline tasks.
    Consumer,
    /// Wants room. Rather than block, it runs inline tasks, which nobody else might.
    Submitter,
    Watcher,
}

pub struct Engine<Q> {
    pub workers: Workers,
    locked: QuickMutex<Locked<Q>>,
    /// Locked, so that only one consumer spins.
    spinner: Mutex<Spinner>,
    started: Instant,
}

/// The owner of an engine, which closes it when dropped. In a fork, `close` and releases do
/// nothing, and the rest is an error.
pub struct Handle<Q> {
    pub(crate) engine: ProcessLocal<Arc<Engine<Q>>>,
    /// Runs under the lock.
    on_close: fn(&Q),
    close_called: AtomicBool,
}

impl<Q> Handle<Q> {
    pub(crate) fn new(
        options: &Options<'_>,
        shape: Shape,
        queue: Q,
        on_close: fn(&Q),
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let workers = Workers::start(options, shape, timeout)?;
        let in_flight = InFlight::new(workers.shared.clone(), options.retries)
            .inspect_err(|_| workers.close())?;
        let (tally, closed, wake_waiters, readiness) = Default::default();
        let locked = Locked { queue, in_flight, tally, closed, wake_waiters, readiness };
        let (locked, spinner) = (QuickMutex::new(locked), Mutex::default());
        let engine = Arc::new(Engine { workers, locked, spinner, started: Instant::now() });
        Ok(Self { engine: ProcessLocal::new(engine), on_close, close_called: false.into() })
    }

    /// The numbers of workers and of buffers, and their size, with the defaults filled in.
    pub fn shape(&self) -> Result<&Shape> {
        Ok(&self.engine.get()?.memory().control.shape)
    }

    /// The one region that holds all buffers.
    pub fn arena(&self) -> Result<Writable<'_>> {
        Ok(self.engine.get()?.memory().arena())
    }

    /// Cancels what is outstanding, and wakes blocked calls with CLOSED. Processes are killed when
    /// the grace ends; for a callback in a thread that outlasts it, this is TIMEOUT.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.mark_closed(self.engine.get()?).shutdown(grace)
    }

    /// The first call shuts down and waits for every callback. Held buffers stay valid.
    pub fn close(&self) {
        if let Some(engine) = self.engine.here().filter(|_| !self.close_called.swap(true, Relaxed))
        {
            self.mark_closed(engine).close();
        }
    }

    fn mark_closed<'a>(&self, engine: &'a Engine<Q>) -> &'a Workers {
        engine.with(|locked| {
            locked.closed = true;
            locked.set_readable(true);
            (self.on_close)(&locked.queue);
        });
        &engine.workers
    }
}

impl<Q> Drop for Handle<Q> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<Q> Engine<Q> {
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.workers.shared.memory
    }

    /// Runs `change` under the lock, then wakes whoever it concerns.
    #[inline(always)]
    pub fn with<T>(&self, change: impl FnOnce(&mut Locked<Q>) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked);
        let launched = std::mem::take(&mut locked.in_flight.unannounced);
        let wake_waiters = std::mem::take(&mut locked.wake_waiters);
        drop(locked);
        if launched > 0 {
            self.workers.announce(launched);
        }
        let waker = self.memory().control.owner_waker();
        if wake_waiters && waker.has_listener() {
            waker.wake_all();
        }
        outcome
    }

    /// As `with`, but CLOSED after shutdown.
    #[inline(always)]
    pub fn with_open<T>(&self, change: impl FnOnce(&mut Locked<Q>) -> Result<T>) -> Result<T> {
        self.with(|locked| if locked.closed { Err(self.closed()) } else { change(locked) })
    }

    #[cold]
    fn closed(&self) -> Error {
        Kind::Closed.error(format!("the pool of {} has been shut down", self.workers.shared.shown))
    }

    /// The error that has ended the pool, if one has.
    #[inline]
    pub fn check_health(&self) -> Result<()> {
        self.workers.shared.failure().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Repeats `attempt` until it is ready. `None` if the timeout passed first.
    #[inline(always)]
    pub fn block<T>(
        &self,
        waiter: Waiter,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Locked<Q>) -> Result<Step<T>>,
    ) -> Result<Option<T>>
    where
        Q: Awaited,
    {
        let ticket = match self.look(&mut attempt)? {
            Step::Ready(value) => return Ok(Some(value)),
            Step::Await(ticket) => ticket,
        };
        let began = Instant::now();
        let outcome = self.keep_looking(waiter, timeout, ticket, &mut || self.look(&mut attempt));
        if waiter == Waiter::Consumer {
            self.locked.lock().tally.consumer_wait += began.elapsed();
        }
        outcome
    }

    #[inline(always)]
    fn look<T>(&self, attempt: impl FnOnce(&mut Locked<Q>) -> Result<Step<T>>) -> Result<Step<T>> {
        self.with_open(|locked| {
            // Read first, so that results from before a failure are seen before it is.
            let failure = self.workers.shared.failure();
            match (attempt(locked)?, failure) {
                (Step::Await(_), Some(error)) => Err(error.clone()),
                (step, _) => Ok(step),
            }
        })
    }

    #[inline(never)]
    fn keep_looking<T>(
        &self,
        waiter: Waiter,
        timeout: Option<Duration>,
        mut ticket: u64,
        look: &mut impl FnMut() -> Result<Step<T>>,
    ) -> Result<Option<T>>
    where
        Q: Awaited,
    {
        let waiting = activity::waiting(Q::SECTION);
        let (control, deadline) = (&self.memory().control, Deadline::within(timeout));
        let consumer = waiter == Waiter::Consumer;
        let eager = consumer && !self.workers.is_inline();
        let helps = consumer || (waiter == Waiter::Submitter && timeout != Some(Duration::ZERO));
        let run_inline = || helps && self.workers.run_inline();
        pace::end_naps(control);
        if eager && timeout != Some(Duration::ZERO) && pace::cpus_suffice(control) {
            let ready = || match look() {
                Ok(Step::Await(_)) => None,
                Ok(Step::Ready(value)) => Some(Ok(Some(value))),
                Err(error) => Some(Err(error)),
            };
            let spin = |spinner: MutexGuard<_>| pace::spin(&spinner, control, ready);
            if let Some(outcome) = self.spinner.try_lock().and_then(spin) {
                return outcome;
            }
        }
        let newest = || self.locked.lock().in_flight.newest_ticket();
        let nap = if eager { pace::consumer_nap(control, ticket, newest) } else { None };
        let mut describe_at = Deadline::within(waiting.as_ref().map(|_| LONG_WAIT));
        loop {
            if let Some(waiting) = waiting.as_ref().filter(|_| describe_at.expired()) {
                waiting.describe(&self.locked.lock().in_flight.describe_running(Q::TASK));
                describe_at = Deadline::after(LONG_WAIT);
            }
            if !run_inline() {
                if deadline.expired() {
                    return Ok(None);
                }
                let (wanted, until) = match nap {
                    Some((later, ends)) if !ends.expired() => (later, deadline.min(ends)),
                    _ => (ticket, deadline),
                };
                let seen = control.owner_waker().listen(wanted);
                match look()? {
                    Step::Ready(value) => return Ok(Some(value)),
                    Step::Await(now) if now < ticket || run_inline() => {}
                    Step::Await(_) => pace::owner_sleeps(control, seen, until.min(describe_at)),
                }
            }
            match look()? {
                Step::Ready(value) => return Ok(Some(value)),
                Step::Await(_) if deadline.expired() => return Ok(None),
                Step::Await(now) => ticket = now,
            }
        }
    }

    /// The figures that do not depend on the queue.
    pub fn stats(&self, locked: &Locked<Q>) -> Stats {
        let (shared, elapsed) = (&self.workers.shared, self.started.elapsed());
        let (control, deaths) = (shared.control(), shared.deaths.lock());
        Stats {
            workers: control.shape.workers,
            depth: control.shape.buffers,
            tally: locked.tally,
            retried: locked.in_flight.retried,
            deaths: deaths.count,
            latest_death: deaths.latest.clone(),
            queued: locked.in_flight.queued(),
            running: locked.in_flight.running(),
            elapsed,
            worker_busy: control.statuses.iter().map(|it| it.busy_time().min(elapsed)).sum(),
            ..Stats::default()
        }
    }

    /// "in the pool of "decode", `what` 2 s: `why`"
    pub fn timed_out(&self, noun: &str, what: &str, timeout: Option<Duration>, why: &str) -> Error {
        let name = &self.workers.shared.shown;
        let waited = show_duration(timeout.unwrap_or_default());
        Kind::Timeout.error(format!("in the {noun} of {name}, {what} {waited}: {why}"))
    }
}
