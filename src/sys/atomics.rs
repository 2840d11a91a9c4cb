//! What a lock-free protocol is written against, so that loom can stand in: see `sys::model`.

use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nix::sys::time::TimeSpec;

use crate::Deadline;

/// An atomic `T`. The methods are those of the standard library.
pub trait Atomic<T> {
    fn load(&self, order: Ordering) -> T;
    fn store(&self, value: T, order: Ordering);
    fn swap(&self, value: T, order: Ordering) -> T;
    fn fetch_add(&self, value: T, order: Ordering) -> T;
    fn fetch_or(&self, value: T, order: Ordering) -> T;
    fn fetch_and(&self, value: T, order: Ordering) -> T;
    fn fetch_max(&self, value: T, order: Ordering) -> T;
    fn compare_exchange(&self, old: T, new: T, set: Ordering, get: Ordering) -> Result<T, T>;
    /// A sequentially consistent fence.
    fn fence();
}

/// A word to sleep on, which may lie in memory shared with another process.
pub trait Futex: Atomic<u32> {
    /// Sleeps while the word holds `expected`. May return early.
    fn wait(&self, expected: u32, deadline: Deadline);
    fn wake_all(&self);
}

/// Always inlined, since an ordering that is not a constant is matched at run time.
macro_rules! real {
    ($atomic:ty, $int:ty) => {
        real!($atomic, $int, swap fetch_add fetch_or fetch_and fetch_max);
    };
    ($atomic:ty, $int:ty, $($update:ident)*) => {
        impl Atomic<$int> for $atomic {
            #[inline(always)]
            fn load(&self, order: Ordering) -> $int {
                self.load(order)
            }
            #[inline(always)]
            fn store(&self, value: $int, order: Ordering) {
                self.store(value, order);
            }
            $(#[inline(always)]
            fn $update(&self, value: $int, order: Ordering) -> $int {
                self.$update(value, order)
            })*
            #[inline(always)]
            fn compare_exchange(
                &self, old: $int, new: $int, set: Ordering, get: Ordering,
            ) -> Result<$int, $int> {
                self.compare_exchange(old, new, set, get)
            }
            #[inline(always)]
            fn fence() {
                std::sync::atomic::fence(Ordering::SeqCst);
            }
        }
    };
}
real!(AtomicU32, u32);
real!(AtomicU64, u64);

impl Futex for AtomicU32 {
    fn wait(&self, expected: u32, deadline: Deadline) {
        let timeout = deadline.remaining().map(TimeSpec::from);
        let timeout = timeout.as_ref().map_or(ptr::null(), |left| ptr::from_ref(left.as_ref()));
        // SAFETY: the word and the timeout outlive the call, which only reads them.
        unsafe {
            libc::syscall(libc::SYS_futex, self.as_ptr(), libc::FUTEX_WAIT, expected, timeout)
        };
    }

    #[inline]
    fn wake_all(&self) {
        wake(self, i32::MAX);
    }
}

pub(super) fn wake(futex: &AtomicU32, sleepers: i32) {
    // SAFETY: the kernel uses the word's address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, futex.as_ptr(), libc::FUTEX_WAKE, sleepers) };
}
