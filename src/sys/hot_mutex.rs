//! A mutex for a lock that one thread takes millions of times a second. It unlocks with a plain store,
//! and so costs one atomic instruction where `sync::Mutex` costs two.
//!
//! In return an unlock can miss a thread that is just going to sleep, so every sleep has a timer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use super::atomics::{self, Futex};
use crate::Deadline;

pub type HotMutex<T> = lock_api::Mutex<RawHotMutex, T>;

const SPINS: u32 = 100;
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

pub struct RawHotMutex {
    is_held: AtomicBool,
    /// 1 if a thread may be asleep. They sleep on this word, so none does once an unlock has cleared it.
    is_awaited: AtomicU32,
}

impl RawHotMutex {
    #[cold]
    fn contend(&self) {
        let take = || !self.is_held.load(Relaxed) && lock_api::RawMutex::try_lock(self);
        for _ in 0..SPINS {
            if take() {
                return;
            }
            std::hint::spin_loop();
        }
        loop {
            // Also by a thread that was woken and now takes the lock, since others may sleep on.
            self.is_awaited.store(1, SeqCst);
            if take() {
                return;
            }
            self.is_awaited.wait(1, Deadline::after(LONGEST_SLEEP));
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.is_awaited.store(0, SeqCst);
        atomics::wake(&self.is_awaited, 1);
    }
}

// SAFETY: only the thread that sets `is_held` holds the lock, until it clears that.
unsafe impl lock_api::RawMutex for RawHotMutex {
    const INIT: Self = Self { is_held: AtomicBool::new(false), is_awaited: AtomicU32::new(0) };
    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.is_held.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.is_held.store(false, Release);
        if self.is_awaited.load(Relaxed) != 0 {
            self.wake_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_lose_their_cpu_while_they_hold_it_lose_no_update() {
        let count = HotMutex::new(0);
        let add = || {
            for _ in 0..2000 {
                let mut count = count.lock();
                let seen = *count;
                if seen % 50 == 0 {
                    std::thread::yield_now();
                }
                *count = seen + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
        assert_eq!(*count.lock(), 8000);
    }
}
