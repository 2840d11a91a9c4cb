//! How workers and the pool's owner sleep and wake one another without a shared lock.
//!
//! Each side announces itself, fences, and looks once more; the other side publishes, fences, and
//! looks for an announcement. One of the two must see the other.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::Deadline;
use crate::sys::atomics::{Atomic, Futex};

/// Each futex counts its wake-ups, so that one who read it earlier does not go to sleep.
fn wake(futex: &impl Futex) {
    futex.fetch_add(1, Release);
    futex.wake_all();
}

/// A set of sleeping workers, one bit each. A count could not be repaired after a death.
pub struct Sleepers<'a, W, G> {
    pub bits: &'a [W],
    pub futexes: &'a [G],
}

impl<W: Atomic<u64>, G: Futex> Sleepers<'_, W, G> {
    /// Sleeps until woken, unless `has_news`, which must only look and not claim: a wake-up spent
    /// on a worker that already has a task would leave the next task waiting.
    pub fn sleep(&self, worker: usize, deadline: Deadline, has_news: impl FnOnce() -> bool) {
        let futex = &self.futexes[worker];
        let seen = futex.load(Acquire);
        self.bits[worker / 64].fetch_or(1 << (worker % 64), AcqRel);
        W::fence();
        if !has_news() {
            futex.wait(seen, deadline);
        }
        self.remove(worker);
    }

    /// Returns whether the worker was in the set.
    pub fn remove(&self, worker: usize) -> bool {
        let bit = 1 << (worker % 64);
        self.bits[worker / 64].fetch_and(!bit, AcqRel) & bit != 0
    }

    pub fn count(&self) -> usize {
        self.bits.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    /// Wakes up to `wanted` workers: the lowest first, so that few caches are in use.
    #[inline]
    pub fn wake(&self, mut wanted: usize) {
        W::fence();
        for (index, word) in self.bits.iter().enumerate() {
            let mut bits = word.load(Relaxed);
            while bits != 0 && wanted > 0 {
                let worker = index * 64 + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                if let Some(futex) = self.futexes.get(worker).filter(|_| self.remove(worker)) {
                    wake(futex);
                    wanted -= 1;
                }
            }
        }
    }
}

/// The ticket that every task has reached.
pub const ANY_TASK: u64 = 0;
/// The ticket that a worker announces when it runs out of tasks.
pub const WORKER_IDLE: u64 = u64::MAX - 1;

/// Wakes the owner's waiting threads when a task at or beyond a chosen ticket ends.
pub struct OwnerWaker<'a, W, G> {
    /// The complement of the lowest ticket that anyone waits for, so that zero is nobody.
    pub wanted: &'a W,
    pub futex: &'a G,
}

impl<W: Atomic<u64>, G: Futex> OwnerWaker<'_, W, G> {
    /// Asks to be woken for `ticket`. Look once more, then pass the result to [`OwnerWaker::wait`].
    pub fn listen(&self, ticket: u64) -> u32 {
        let seen = self.futex.load(Acquire);
        self.wanted.fetch_max(!ticket, AcqRel);
        W::fence();
        seen
    }

    pub fn wait(&self, seen: u32, deadline: Deadline) {
        self.futex.wait(seen, deadline);
    }

    /// Call after the state that `ticket` stands for has been written.
    pub fn announce(&self, ticket: u64) {
        W::fence();
        if !self.wanted.load(Relaxed) <= ticket {
            self.wake_all();
        }
    }

    /// Unfenced: exact only about listeners that a lock orders before this call.
    pub fn has_listener(&self) -> bool {
        self.wanted.load(Relaxed) != 0
    }

    /// Wakes every listener. Also makes good an announcement that a death cut short.
    pub fn wake_all(&self) {
        self.wanted.fetch_and(0, AcqRel);
        wake(self.futex);
    }
}
