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

const FREE: u32 = 0;
const HELD: u32 = 1;
const SPINS: u32 = 100;
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

pub struct RawHotMutex {
    word: AtomicU32,
    may_have_sleeper: AtomicBool,
}

impl RawHotMutex {
    #[cold]
    fn contend(&self) {
        let take = || self.word.load(Relaxed) == FREE && lock_api::RawMutex::try_lock(self);
        for _ in 0..SPINS {
            if take() {
                return;
            }
            std::hint::spin_loop();
        }
        loop {
            // Also by a thread that was woken and now takes the lock, since others may sleep on.
            self.may_have_sleeper.store(true, SeqCst);
            if take() {
                return;
            }
            self.word.wait(HELD, Deadline::after(LONGEST_SLEEP));
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.may_have_sleeper.store(false, SeqCst);
        atomics::wake(&self.word, 1);
    }
}

// SAFETY: only the thread that takes the word from FREE holds the lock, until it stores FREE.
unsafe impl lock_api::RawMutex for RawHotMutex {
    const INIT: Self =
        Self { word: AtomicU32::new(FREE), may_have_sleeper: AtomicBool::new(false) };
    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.word.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.word.store(FREE, Release);
        if self.may_have_sleeper.load(Relaxed) {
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
