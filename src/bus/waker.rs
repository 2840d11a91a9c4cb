//! How a node sleeps until a peer has written to one of its rings, or has read from one.
//!
//! Each node has one page of wakers, which its local peers map. A waiter asks, fences, and looks
//! at the rings once more; a peer changes a ring, fences, and looks for a request. One of the two
//! must see the other, as `model` checks.

use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sys::atomics::Futex;
use crate::sys::memory::{self, Mapping};
use crate::{Deadline, Result, bail};

const PAGE: usize = 4096;

/// A thread sleeps on the word.
const SLEEPER: u32 = 1;
/// The node's own thread waits in `epoll`, so it must be reached through a descriptor.
const NUDGE: u32 = 2;
/// The rest of the word counts every request and every wake-up.
const STEP: u32 = 4;

/// What a node waits for, and the offset of its word in the page.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// There is something to receive.
    Events = 0,
    /// There is room to emit.
    Room = 128,
}

#[derive(Clone, Debug)]
pub struct Wakers(Arc<Mapping>);

impl Wakers {
    pub fn create() -> Result<(Self, OwnedFd)> {
        let memfd = memory::create("pcoord-bus-bells", PAGE)?;
        Ok((Self::open(&memfd)?, memfd))
    }

    pub fn open(memfd: impl AsFd) -> Result<Self> {
        let page = Mapping::new(memfd)?;
        if page.size() != PAGE {
            bail!(Protocol, "the page of wakers has {} bytes", page.size());
        }
        Ok(Self(Arc::new(page)))
    }

    #[inline]
    pub fn of(&self, awaited: Awaited) -> Waker<'_, AtomicU32> {
        Waker(self.0.u32_at(awaited as usize))
    }

    pub fn wake_all(&self) {
        self.of(Awaited::Events).force();
        self.of(Awaited::Room).force();
    }
}

pub struct Waker<'a, F>(pub &'a F);

impl<F: Futex> Waker<'_, F> {
    fn request(&self, how: u32) -> u32 {
        let next = |word: u32| word.wrapping_add(STEP) | how;
        let mut word = self.0.load(Relaxed);
        while let Err(changed) = self.0.compare_exchange(word, next(word), SeqCst, Relaxed) {
            word = changed;
        }
        F::fence();
        next(word)
    }

    /// Looks at the rings once. Unless that finds something, sleeps until a wake-up or the deadline
    /// that it gives.
    #[inline]
    pub fn look_or_sleep<T>(&self, look: impl FnOnce() -> ControlFlow<T, Deadline>) -> Option<T> {
        let requested = self.request(SLEEPER);
        look().map_continue(|deadline| self.0.wait(requested, deadline)).break_value()
    }

    /// Look at the rings once more after this.
    pub fn request_nudge(&self) {
        self.request(NUDGE);
    }

    /// Call after changing a ring. Costs one fence if nobody waits.
    #[inline(always)]
    pub fn wake(&self, nudge: impl FnOnce()) {
        F::fence();
        if !self.0.load(Relaxed).is_multiple_of(STEP) {
            self.answer_request(nudge);
        }
    }

    #[cold]
    fn answer_request(&self, nudge: impl FnOnce()) {
        let word = self.0.fetch_add(STEP, SeqCst).wrapping_add(STEP);
        if word & SLEEPER != 0 {
            self.0.wake_all();
        }
        if word & NUDGE != 0 {
            nudge();
        }
        // Last, so that a peer that is killed or stopped here keeps no other from waking us.
        let _ = self.0.compare_exchange(word, word - word % STEP, SeqCst, Relaxed);
    }

    /// Wakes every sleeper, whatever a failed peer has left in the word.
    pub fn force(&self) {
        self.0.fetch_add(STEP, SeqCst);
        self.0.wake_all();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn no_wake_up_is_lost_between_two_threads_that_take_turns() {
        let (wakers, _memfd) = Wakers::create().unwrap();
        let turn = AtomicU32::new(0);
        let play = |first, mine, theirs| {
            for round in (first..20_000).step_by(2) {
                let deadline = Deadline::after(Duration::from_secs(60));
                let look = || {
                    let is_mine = turn.load(Relaxed) == round;
                    if is_mine { ControlFlow::Break(()) } else { ControlFlow::Continue(deadline) }
                };
                while wakers.of(mine).look_or_sleep(look).is_none() {
                    assert!(!deadline.expired(), "round {round} was never woken");
                }
                turn.store(round + 1, Relaxed);
                wakers.of(theirs).wake(|| panic!("no nudge was requested"));
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(0, Awaited::Events, Awaited::Room));
            play(1, Awaited::Room, Awaited::Events);
        });
    }
}
