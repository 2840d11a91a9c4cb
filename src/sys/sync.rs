//! A mutex and a condition variable that are bare futexes.
//!
//! parking_lot's keep their waiters in one table for the whole process, which a fork of the host can
//! inherit locked. The standard ones cannot time out, or be unlocked for a moment through a guard.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::atomics::{self, Futex};
use crate::Deadline;

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;
#[cfg(feature = "unity")]
pub type MappedMutexGuard<'a, T> = lock_api::MappedMutexGuard<'a, RawMutex, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and a thread may be asleep.
const CONTENDED: u32 = 2;
const SPINS: u32 = 100;
const LONGEST_MISSED_WAKE_UP: Duration = Duration::from_millis(1);

pub struct RawMutex(AtomicU32);

impl RawMutex {
    #[cold]
    fn contend(&self, deadline: Deadline) -> bool {
        for _ in 0..SPINS {
            match self.0.load(Relaxed) {
                FREE if lock_api::RawMutex::try_lock(self) => return true,
                CONTENDED => break,
                _ => std::hint::spin_loop(),
            }
        }
        while self.0.swap(CONTENDED, Acquire) != FREE {
            if deadline.expired() {
                return false;
            }
            self.0.wait(CONTENDED, deadline);
        }
        true
    }
}

// SAFETY: only the thread that takes the word from FREE holds the lock, until it stores FREE.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend(Deadline::Never);
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(FREE, Release) == CONTENDED {
            atomics::wake(&self.0, 1);
        }
    }
}

// SAFETY: these take the word just as `lock` does.
unsafe impl lock_api::RawMutexTimed for RawMutex {
    type Duration = Duration;
    type Instant = Deadline;

    fn try_lock_for(&self, timeout: Duration) -> bool {
        self.contend(Deadline::after(timeout))
    }

    fn try_lock_until(&self, deadline: Deadline) -> bool {
        self.contend(deadline)
    }
}

/// A mutex with half the atomic updates of the other, for a path where they are much of the cost.
///
/// Its unlock is a load and a plain store. A thread that goes to sleep between the two is not woken,
/// which takes the holder being preempted just there, so sleepers also look again by themselves.
pub type QuickMutex<T> = lock_api::Mutex<RawQuickMutex, T>;

pub struct RawQuickMutex(RawMutex);

impl RawQuickMutex {
    #[cold]
    fn contend(&self) {
        while !self.0.contend(Deadline::after(LONGEST_MISSED_WAKE_UP)) {}
    }
}

// SAFETY: it is taken as `RawMutex` is, and only its holder stores FREE.
unsafe impl lock_api::RawMutex for RawQuickMutex {
    const INIT: Self = Self(RawMutex::INIT);
    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.0.try_lock()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        let RawMutex(word) = &self.0;
        let was = word.load(Relaxed);
        word.store(FREE, Release);
        if was == CONTENDED {
            atomics::wake(word, 1);
        }
    }
}

/// Notifying it costs no system call while nobody waits.
#[derive(Default)]
pub struct Condvar {
    notifications: AtomicU32,
    /// Counted under the mutex, which a notifier has taken since, to change what they wait for.
    waiters: AtomicU32,
}

impl Condvar {
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        Deadline::Never.wait(self, guard);
    }

    fn sleep(&self, seen: u32, deadline: Deadline) -> bool {
        while self.notifications.load(Relaxed) == seen {
            if deadline.expired() {
                return false;
            }
            self.notifications.wait(seen, deadline);
        }
        true
    }

    #[inline]
    pub fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.notifications.fetch_add(1, Relaxed);
            self.notifications.wake_all();
        }
    }
}

impl Deadline {
    /// Waits for one notification. False if the deadline passed instead.
    pub fn wait<T>(self, condvar: &Condvar, guard: &mut MutexGuard<'_, T>) -> bool {
        let seen = condvar.notifications.load(Relaxed);
        condvar.waiters.fetch_add(1, Relaxed);
        let notified = MutexGuard::unlocked(guard, || condvar.sleep(seen, self));
        condvar.waiters.fetch_sub(1, Relaxed);
        notified
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_take_turns_lose_no_update_and_no_notification() {
        let (count, changed) = (Mutex::new(0), Condvar::default());
        let take_turns = |me| {
            for _ in 0..2000 {
                let mut count = count.lock();
                while *count % 4 != me {
                    let patience = Deadline::after(Duration::from_secs(60));
                    assert!(patience.wait(&changed, &mut count));
                }
                *count += 1;
                drop(count);
                changed.notify_all();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|me| _ = scope.spawn(move || take_turns(me))));
        assert_eq!(*count.lock(), 8000);
    }

    #[test]
    fn threads_lose_no_update_under_a_quick_mutex() {
        let count = QuickMutex::new(0);
        let add = || (0..100_000).for_each(|_| *count.lock() += 1);
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
        assert_eq!(*count.lock(), 400_000);
    }

    #[test]
    fn a_sleeper_that_a_quick_unlock_missed_still_gets_the_lock() {
        static MUTEX: RawQuickMutex = RawQuickMutex(RawMutex(AtomicU32::new(HELD)));
        let (locked, has_locked) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            lock_api::RawMutex::lock(&MUTEX);
            locked.send(())
        });
        let RawQuickMutex(RawMutex(word)) = &MUTEX;
        while word.load(Relaxed) != CONTENDED {
            std::thread::yield_now();
        }
        word.store(FREE, Release);
        has_locked.recv_timeout(Duration::from_secs(60)).unwrap();
    }

    #[test]
    fn a_wait_and_a_lock_end_at_their_deadlines() {
        let (mutex, soon) = (Mutex::new(()), || Deadline::after(Duration::from_millis(5)));
        let mut guard = mutex.lock();
        assert!(!soon().wait(&Condvar::default(), &mut guard));
        assert!(mutex.try_lock_until(soon()).is_none());
        drop(guard);
        assert!(mutex.try_lock_until(soon()).is_some());
    }
}
