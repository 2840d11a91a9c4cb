//! Worker pools: threads, processes or inline, writing results in place in one shared arena.

pub(crate) mod engine;
mod host;
pub(crate) mod in_flight;
pub(crate) mod items;
mod options;
mod pace;
mod queue;
mod resources;
mod runner;
pub(crate) mod seed;
mod shared;
pub mod shm;
mod spill;
mod stats;
mod supervisor;
mod workers;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use host::serve;
pub use options::{Host, Mode, Options, suggest_workers};
pub use queue::Delivery;
pub use stats::{Bottleneck, Stats};

use self::engine::{Engine, Locked, Step, Waiter};
use self::queue::TaskQueue;
use self::shm::Memory;
use self::shm::sleep::{ANY_TASK, WORKER_IDLE};
use crate::sys::event::Event;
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
    engine: Engine<TaskQueue>,
    max_queued: Option<usize>,
    release_elsewhere: bool,
    signal: OnceLock<Signal>,
}

impl Pool {
    /// Returns once every worker's init has succeeded.
    pub fn create(options: &Options<'_>, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let shape = options.shape()?;
        let queue = TaskQueue::new(shape.buffers, options.ordered, options.seed)?;
        Ok(Arc::new(Self {
            engine: Engine::start(options, shape, queue, timeout)?,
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
        let accepted = self.engine.block(Waiter::Submitter, timeout, |locked| {
            self.engine.check_health()?;
            while *submitted < count && self.has_room(locked) {
                let (tag, input) = task(*submitted)?;
                locked.queue.submit(&mut locked.in_flight, tag, input)?;
                locked.tally.submitted += 1;
                *submitted += 1;
            }
            self.update_signal(locked);
            Ok(if *submitted == count { Step::Ready(()) } else { Step::Await(ANY_TASK) })
        })?;
        accepted.ok_or_else(|| self.timed_out("the queue stayed at max_queued for", timeout))
    }

    #[inline(always)]
    fn has_room(&self, Locked { queue, in_flight, .. }: &mut Locked<TaskQueue>) -> bool {
        self.max_queued.is_none_or(|limit| {
            if queue.backlog() + in_flight.queued() >= limit {
                queue.collect(in_flight);
            }
            queue.backlog() + in_flight.queued() < limit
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
        let delivered = self.engine.block(Waiter::Consumer, timeout, |locked| {
            let failure = self.engine.workers.shared.failure();
            let Locked { queue, in_flight, tally, .. } = locked;
            if queue.ready() < most {
                queue.collect(in_flight);
                pace::note_results_found(&self.memory().control, queue.ready() / most);
            }
            let wanted = match failure {
                Some(error) if queue.ready() == 0 => return Err(error.clone()),
                Some(_) => 1,
                None => least.min(queue.outstanding()),
            };
            if queue.ready() < wanted {
                self.check_reachable(queue, wanted)?;
                return Ok(Step::Await(queue.next_ticket(in_flight)));
            }
            let count = queue.ready().min(most);
            for delivery in std::iter::from_fn(|| queue.take()).take(count) {
                tally.failed += u64::from(delivery.outcome.is_err());
                deliver(delivery);
            }
            tally.delivered += count as u64;
            locked.wake_waiters = count > 0;
            self.update_signal(locked);
            Ok(Step::Ready(count))
        })?;
        delivered.ok_or_else(|| self.timed_out("too few results were ready after", timeout))
    }

    fn check_reachable(&self, queue: &TaskQueue, wanted: usize) -> Result<()> {
        let (held, depth) = (queue.held(), queue.held() + queue.room());
        if wanted > depth {
            bail!(Limit, "{wanted} results cannot be ready at once; the depth is {depth}");
        }
        if wanted > queue.room() && !self.release_elsewhere {
            bail!(
                Limit,
                "the caller holds {held} results and the depth is {depth}: release some, or raise depth"
            );
        }
        Ok(())
    }

    #[cold]
    fn timed_out(&self, what: &str, timeout: Option<Duration>) -> Error {
        let counts = self.engine.with(|Locked { queue, in_flight, .. }| {
            let (queued, running) =
                (queue.backlog() + in_flight.queued(), in_flight.describe_running("task"));
            format!(
                "{queued} tasks queued, {} ready, {} held, {running}",
                queue.ready(),
                queue.held()
            )
        });
        let (name, waited) = (
            text::quoted(&self.engine.workers.shared.name),
            show_duration(timeout.unwrap_or_default()),
        );
        Kind::Timeout.error(format!("in the pool of {name}, {what} {waited}: {counts}"))
    }

    /// Gives back the slot of a delivered result.
    #[inline]
    pub fn release(&self, slot: usize) {
        self.engine.with(|locked| {
            if !locked.closed {
                locked.queue.release(&mut locked.in_flight, slot);
                self.update_signal(locked);
            }
        });
    }

    /// Forgets every outstanding task.
    pub fn clear(&self) -> Result<()> {
        self.engine.with_open(|locked| {
            locked.queue.clear(&mut locked.in_flight);
            locked.wake_waiters = true;
            self.update_signal(locked);
            Ok(())
        })
    }

    pub fn outstanding(&self) -> usize {
        self.engine.with(|locked| if locked.closed { 0 } else { locked.queue.outstanding() })
    }

    pub fn stats(&self) -> Stats {
        self.engine.with(|locked| {
            if !locked.closed {
                locked.queue.collect(&mut locked.in_flight);
            }
            let (stats, queue) = (self.engine.stats(locked), &locked.queue);
            let queued = stats.queued + queue.backlog();
            let ready = queue.outstanding().saturating_sub(queued + stats.running);
            Stats { queued, ready, held: queue.held(), ..stats }
        })
    }

    /// Readable while a `wait` for one result would neither block nor find the pool idle.
    pub fn descriptor(self: &Arc<Self>) -> Result<BorrowedFd<'_>> {
        let signal = self.engine.with_open(|locked| {
            if let Some(signal) = self.signal.get() {
                return Ok(signal);
            }
            let (event, pool) = (Event::new()?, self.clone());
            self.engine.workers.spawn("pcoord-poll", move || pool.keep_signal_current())?;
            let signal = self.signal.get_or_init(|| Signal { event, raised: false.into() });
            self.update_signal(locked);
            Ok(signal)
        })?;
        Ok(signal.event.as_fd())
    }

    /// Stands in for a waiting consumer, so that workers need know nothing of the descriptor.
    fn keep_signal_current(&self) {
        let _ = self.engine.block::<()>(Waiter::Watcher, None, |locked| {
            locked.queue.collect(&mut locked.in_flight);
            self.update_signal(locked);
            let raised = locked.queue.ready() > 0;
            Ok(Step::Await(if raised {
                WORKER_IDLE
            } else {
                locked.queue.next_ticket(&locked.in_flight)
            }))
        });
        self.engine.with(|locked| self.update_signal(locked));
    }

    #[inline(always)]
    fn update_signal(&self, locked: &Locked<TaskQueue>) {
        if let Some(signal) = self.signal.get() {
            self.raise_or_lower(signal, locked);
        }
    }

    fn raise_or_lower(
        &self,
        signal: &Signal,
        Locked { queue, in_flight, closed, .. }: &Locked<TaskQueue>,
    ) {
        let readable = *closed
            || queue.ready() > 0
            || self.engine.workers.shared.failure().is_some()
            || (self.engine.workers.is_inline() && in_flight.queued() > 0)
            || (queue.outstanding() > 0 && queue.room() == 0 && !self.release_elsewhere);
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
