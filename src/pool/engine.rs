//! What a pool and a loader have in common: workers, a ledger under one lock, and waiting.
//!
//! No thread stands between the caller and the workers. Each call does the bookkeeping that is due.

use std::time::Duration;

use super::crew::Crew;
use super::flights::Flights;
use super::options::Options;
use super::pace::{self, Spinner};
use super::stats::{Stats, Tally};
use crate::sys::clock::Instant;
use crate::sys::pool::board::Shape;
use crate::sys::pool::memory::Memory;
use crate::sys::pool::sleep::WORKER_IDLE;
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result, text};

/// Everything under the lock.
pub struct Books<L> {
    pub ledger: L,
    pub flights: Flights,
    pub tally: Tally,
    pub closed: bool,
    /// Set by a change that other blocked threads must look at.
    pub stirred: bool,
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

pub struct Engine<L> {
    pub crew: Crew,
    books: Mutex<Books<L>>,
    spinner: Mutex<Spinner>,
    started: Instant,
}

impl<L> Engine<L> {
    pub fn start(
        options: &Options<'_>,
        shape: Shape,
        ledger: L,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let crew = Crew::start(options, shape, timeout)?;
        let flights =
            Flights::new(crew.shared.clone(), options.retries).inspect_err(|_| crew.close())?;
        let books =
            Books { ledger, flights, tally: Tally::default(), closed: false, stirred: false };
        Ok(Self {
            crew,
            books: Mutex::new(books),
            spinner: Mutex::default(),
            started: Instant::now(),
        })
    }

    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.crew.shared.memory
    }

    /// Runs `change` under the lock, then wakes whoever it concerns.
    #[inline(always)]
    pub fn with<T>(&self, change: impl FnOnce(&mut Books<L>) -> T) -> T {
        let mut books = self.books.lock();
        let outcome = change(&mut books);
        let launched = std::mem::take(&mut books.flights.unannounced);
        let stirred = std::mem::take(&mut books.stirred);
        drop(books);
        if launched > 0 {
            self.crew.announce(launched);
        }
        let bell = self.memory().board.bell();
        if stirred && bell.has_listener() {
            bell.ring();
        }
        outcome
    }

    /// As `with`, but CLOSED after shutdown.
    #[inline(always)]
    pub fn with_open<T>(&self, change: impl FnOnce(&mut Books<L>) -> Result<T>) -> Result<T> {
        self.with(|books| if books.closed { Err(self.closed()) } else { change(books) })
    }

    #[cold]
    fn closed(&self) -> Error {
        Kind::Closed.error(format!(
            "the pool of {} has been shut down",
            text::quoted(&self.crew.shared.name)
        ))
    }

    /// The error that has ended the pool, if one has.
    #[inline]
    pub fn check_health(&self) -> Result<()> {
        self.crew.shared.failure().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Repeats `attempt` until it is ready. `None` if the timeout passed first.
    #[inline(always)]
    pub fn block<T>(
        &self,
        waiter: Waiter,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Books<L>) -> Result<Step<T>>,
    ) -> Result<Option<T>> {
        let ticket = match self.look(&mut attempt)? {
            Step::Ready(value) => return Ok(Some(value)),
            Step::Await(ticket) => ticket,
        };
        let began = Instant::now();
        let outcome = self.keep_looking(waiter, timeout, ticket, &mut || self.look(&mut attempt));
        if waiter == Waiter::Consumer {
            self.books.lock().tally.consumer_wait += began.elapsed();
        }
        outcome
    }

    #[inline(always)]
    fn look<T>(&self, attempt: impl FnOnce(&mut Books<L>) -> Result<Step<T>>) -> Result<Step<T>> {
        self.with_open(|books| {
            // Read first, so that results from before a failure are seen before it is.
            let failure = self.crew.shared.failure();
            match (attempt(books)?, failure) {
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
    ) -> Result<Option<T>> {
        let (board, deadline) = (&self.memory().board, Deadline::within(timeout));
        let consumer = waiter == Waiter::Consumer;
        let eager = consumer && !self.crew.is_inline();
        let helps = consumer || (waiter == Waiter::Submitter && timeout != Some(Duration::ZERO));
        let run_inline = || helps && self.crew.run_inline();
        pace::rouse_nappers(board);
        if eager && timeout != Some(Duration::ZERO) && pace::cpus_suffice(board) {
            let mut ready = || look().map(Step::ready).transpose();
            if let Some(outcome) =
                self.spinner.try_lock().and_then(|mut spinner| spinner.spin(board, &mut ready))
            {
                return outcome.map(Some);
            }
        }
        let nap_ends = Deadline::after(if eager && pace::tasks_are_brief(board) {
            pace::NAP
        } else {
            Duration::ZERO
        });
        loop {
            if !run_inline() {
                if deadline.expired() {
                    return Ok(None);
                }
                let (wanted, until) = if nap_ends.expired() {
                    (ticket, deadline)
                } else {
                    (WORKER_IDLE, deadline.min(nap_ends))
                };
                let seen = board.bell().listen(wanted);
                match look()? {
                    Step::Ready(value) => return Ok(Some(value)),
                    Step::Await(now) if now < ticket || run_inline() => {}
                    Step::Await(_) => pace::await_bell(board, seen, until),
                }
            }
            match look()? {
                Step::Ready(value) => return Ok(Some(value)),
                Step::Await(_) if deadline.expired() => return Ok(None),
                Step::Await(now) => ticket = now,
            }
        }
    }

    /// The figures that do not depend on the ledger.
    pub fn stats(&self, books: &Books<L>) -> Stats {
        Stats::gather(&self.crew.shared, &books.flights, &books.tally, self.started.elapsed())
    }

    /// Wakes blocked calls with CLOSED, and stops the workers.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.with(|books| books.closed = true);
        self.crew.shutdown(grace)
    }

    /// Shuts down, and waits for threads however long they take.
    pub fn close(&self) {
        self.with(|books| books.closed = true);
        self.crew.close();
    }
}

impl<T> Step<T> {
    fn ready(self) -> Option<T> {
        match self {
            Self::Ready(value) => Some(value),
            Self::Await(_) => None,
        }
    }
}
