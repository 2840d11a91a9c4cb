//! The clock of all deadlines. It is monotonic, and stands still while the job is suspended, so that
//! no timeout fires because of a Ctrl-Z.

use std::ops::{Add, AddAssign, Sub};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::time::Duration;

static NEVER_SUSPENDED: AtomicU64 = AtomicU64::new(0);
static SUSPENDED_NS: AtomicPtr<AtomicU64> = AtomicPtr::new((&raw const NEVER_SUSPENDED).cast_mut());

#[inline]
fn suspended_ns() -> &'static AtomicU64 {
    // SAFETY: it comes from a `'static` reference.
    unsafe { &*SUSPENDED_NS.load(Acquire) }
}

/// `CLOCK_MONOTONIC`, which goes on during a suspension, and is the same for every process.
#[inline]
pub fn monotonic_ns() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

#[inline(always)]
fn read(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A reading of the clock. The processes of one job on one host can compare theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(u64);

impl Instant {
    /// Before every reading.
    pub const ORIGIN: Self = Self(0);

    #[inline]
    pub fn now() -> Self {
        let suspended = suspended_ns();
        loop {
            let (before, now) = (suspended.load(Acquire), monotonic_ns());
            // A suspension may fall between any two of these steps.
            if suspended.load(Acquire) == before {
                return Self(now.saturating_sub(before));
            }
        }
    }

    /// As `now` at the kernel's last tick, a few milliseconds ago at most, for a fraction of the cost.
    #[inline]
    pub fn lately() -> Self {
        let now = read(libc::CLOCK_MONOTONIC_COARSE);
        Self(now.saturating_sub(suspended_ns().load(Acquire)))
    }

    pub fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    #[inline]
    pub fn as_nanos(self) -> u64 {
        self.0
    }

    /// What `monotonic_ns` reads at this instant, unless a suspension lies between it and now.
    pub fn as_monotonic_ns(self) -> u64 {
        self.0.saturating_add(suspended_ns().load(Acquire))
    }

    #[inline]
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    #[inline]
    pub fn checked_add(self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration.as_nanos().try_into().ok()?).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        self.checked_add(duration).unwrap_or(Self(u64::MAX))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

/// Zero if `earlier` is not.
impl Sub for Instant {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Takes the time spent suspended from this word.
pub(super) fn follow(suspended_ns: &'static AtomicU64) {
    SUSPENDED_NS.store(std::ptr::from_ref(suspended_ns).cast_mut(), Release);
}
