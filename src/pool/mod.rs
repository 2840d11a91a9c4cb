//! Worker pools: threads, processes or inline, writing results in place in one shared arena.

mod crew;
pub(crate) mod engine;
pub(crate) mod flights;
mod host;
pub(crate) mod items;
mod ledger;
mod options;
mod pace;
mod runner;
pub(crate) mod seed;
mod shared;
mod spill;
mod stats;
mod supervisor;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use host::serve;
pub use ledger::Delivery;
pub use options::{Host, Mode, Options, suggest_workers};
pub use stats::{Bottleneck, Stats};

use self::engine::{Books, Engine, Step, Waiter};
use self::ledger::Ledger;
use crate::sys::event::Event;
use crate::sys::pool::memory::Memory;
use crate::sys::pool::sleep::{ANY_TASK, WORKER_IDLE};
use crate::sys::sync::Mutex;
use crate::units::show_duration;
use crate::{Deadline, Error, Kind, Result, bail, text};

/// The descriptor for `poll`, and whether it is readable now. Changed only under the pool's lock.
struct Signal {
    event: Event,
    raised: Mutex<bool>,
}

/// Call [`Pool::close`] before dropping the last reference.
pub struct Pool {
    engine: Engine<Ledger>,
    max_queued: Option<usize>,
    release_elsewhere: bool,
    signal: OnceLock<Signal>,
}

impl Pool {
    /// Returns once every worker's init has succeeded.
    pub fn create(options: &Options<'_>, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let shape = options.shape()?;
        let ledger = Ledger::new(shape.buffers, options.ordered, options.seed)?;
        Ok(Arc::new(Self {
            engine: Engine::start(options, shape, ledger, timeout)?,
            max_queued: Some(options.max_queued).filter(|limit| *limit != 0),
            release_elsewhere: options.release_elsewhere,
            signal: OnceLock::new(),
        }))
    }

    #[inline]
    pub fn memory(&self) -> &Memory {
        self.engine.memory()
    }

    /// Submits the tasks `*submitted..count`, advancing `submitted` past each that is accepted.
    #[inline(always)]
    pub fn submit<'a>(
        &self,
        count: usize,
        task: impl Fn(usize) -> Result<(u64, &'a [u8])>,
        submitted: &mut usize,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let accepted = self.engine.block(Waiter::Submitter, timeout, |books| {
            self.engine.check_health()?;
            while *submitted < count && self.has_room(books) {
                let (tag, input) = task(*submitted)?;
                books.ledger.submit(&mut books.flights, tag, input)?;
                books.tally.submitted += 1;
                *submitted += 1;
            }
            self.update_signal(books);
            Ok(if *submitted == count { Step::Ready(()) } else { Step::Await(ANY_TASK) })
        })?;
        accepted.ok_or_else(|| self.timed_out("the queue stayed at max_queued for", timeout))
    }

    #[inline(always)]
    fn has_room(&self, Books { ledger, flights, .. }: &mut Books<Ledger>) -> bool {
        self.max_queued.is_none_or(|limit| {
            if ledger.backlog() + flights.queued() >= limit {
                ledger.harvest(flights);
            }
            ledger.backlog() + flights.queued() < limit
        })
    }

    /// Waits for `least` results, or all that are outstanding, and delivers up to `most`.
    /// Returns how many; zero if no task is outstanding.
    #[inline(always)]
    pub fn wait(
        &self,
        least: usize,
        most: usize,
        timeout: Option<Duration>,
        mut deliver: impl FnMut(Delivery),
    ) -> Result<usize> {
        let delivered = self.engine.block(Waiter::Consumer, timeout, |books| {
            let failure = self.engine.crew.shared.failure();
            let Books { ledger, flights, tally, .. } = books;
            if ledger.ready() < most {
                ledger.harvest(flights);
                pace::note_results_found(&self.memory().board, ledger.ready() / most);
            }
            let wanted = match failure {
                Some(error) if ledger.ready() == 0 => return Err(error.clone()),
                Some(_) => 1,
                None => least.min(ledger.outstanding()),
            };
            if ledger.ready() < wanted {
                self.check_reachable(ledger, wanted)?;
                return Ok(Step::Await(ledger.next_ticket(flights)));
            }
            let count = ledger.ready().min(most);
            for delivery in std::iter::from_fn(|| ledger.take()).take(count) {
                tally.failed += u64::from(delivery.outcome.is_err());
                deliver(delivery);
            }
            tally.delivered += count as u64;
            books.stirred = count > 0;
            self.update_signal(books);
            Ok(Step::Ready(count))
        })?;
        delivered.ok_or_else(|| self.timed_out("too few results were ready after", timeout))
    }

    fn check_reachable(&self, ledger: &Ledger, wanted: usize) -> Result<()> {
        let (held, depth) = (ledger.held(), ledger.held() + ledger.room());
        if wanted > depth {
            bail!(Limit, "{wanted} results cannot be ready at once; the depth is {depth}");
        }
        if wanted > ledger.room() && !self.release_elsewhere {
            bail!(
                Limit,
                "the caller holds {held} results and the depth is {depth}: release some, or raise depth"
            );
        }
        Ok(())
    }

    #[cold]
    fn timed_out(&self, what: &str, timeout: Option<Duration>) -> Error {
        let counts = self.engine.with(|Books { ledger, flights, .. }| {
            let (queued, running) =
                (ledger.backlog() + flights.queued(), flights.describe_running("task"));
            format!(
                "{queued} tasks queued, {} ready, {} held, {running}",
                ledger.ready(),
                ledger.held()
            )
        });
        let (name, waited) = (
            text::quoted(&self.engine.crew.shared.name),
            show_duration(timeout.unwrap_or_default()),
        );
        Kind::Timeout.error(format!("in the pool of {name}, {what} {waited}: {counts}"))
    }

    /// Gives back the slot of a delivered result.
    #[inline]
    pub fn release(&self, slot: usize) {
        self.engine.with(|books| {
            if !books.closed {
                books.ledger.release(&mut books.flights, slot);
                self.update_signal(books);
            }
        });
    }

    /// Forgets every outstanding task.
    pub fn clear(&self) -> Result<()> {
        self.engine.with_open(|books| {
            books.ledger.clear(&mut books.flights);
            books.stirred = true;
            self.update_signal(books);
            Ok(())
        })
    }

    pub fn outstanding(&self) -> usize {
        self.engine.with(|books| if books.closed { 0 } else { books.ledger.outstanding() })
    }

    pub fn stats(&self) -> Stats {
        self.engine.with(|books| {
            if !books.closed {
                books.ledger.harvest(&mut books.flights);
            }
            let (stats, ledger) = (self.engine.stats(books), &books.ledger);
            let queued = stats.queued + ledger.backlog();
            let ready = ledger.outstanding().saturating_sub(queued + stats.running);
            Stats { queued, ready, held: ledger.held(), ..stats }
        })
    }

    /// Readable while a `wait` for one result would neither block nor find the pool idle.
    pub fn descriptor(self: &Arc<Self>) -> Result<BorrowedFd<'_>> {
        let signal = self.engine.with_open(|books| {
            if let Some(signal) = self.signal.get() {
                return Ok(signal);
            }
            let (event, pool) = (Event::new()?, self.clone());
            self.engine.crew.spawn("pcoord-poll", move || pool.keep_signal_current())?;
            let signal = self.signal.get_or_init(|| Signal { event, raised: false.into() });
            self.update_signal(books);
            Ok(signal)
        })?;
        Ok(signal.event.as_fd())
    }

    /// Stands in for a waiting consumer, so that workers need know nothing of the descriptor.
    fn keep_signal_current(&self) {
        let _ = self.engine.block::<()>(Waiter::Watcher, None, |books| {
            books.ledger.harvest(&mut books.flights);
            self.update_signal(books);
            let raised = books.ledger.ready() > 0;
            Ok(Step::Await(if raised {
                WORKER_IDLE
            } else {
                books.ledger.next_ticket(&books.flights)
            }))
        });
        self.engine.with(|books| self.update_signal(books));
    }

    #[inline(always)]
    fn update_signal(&self, books: &Books<Ledger>) {
        if let Some(signal) = self.signal.get() {
            self.raise_or_lower(signal, books);
        }
    }

    fn raise_or_lower(
        &self,
        signal: &Signal,
        Books { ledger, flights, closed, .. }: &Books<Ledger>,
    ) {
        let readable = *closed
            || ledger.ready() > 0
            || self.engine.crew.shared.failure().is_some()
            || (self.engine.crew.is_inline() && flights.queued() > 0)
            || (ledger.outstanding() > 0 && ledger.room() == 0 && !self.release_elsewhere);
        match (std::mem::replace(&mut *signal.raised.lock(), readable), readable) {
            (false, true) => signal.event.set(),
            (true, false) => drop(signal.event.clear()),
            _ => {}
        }
    }

    /// Cancels what is outstanding. Processes are killed when the grace ends; for a thread that
    /// outlasts it, this is TIMEOUT.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.engine.shutdown(grace)
    }

    /// Shuts down and waits for every worker. Held results stay valid.
    pub fn close(&self) {
        self.engine.close();
    }
}
