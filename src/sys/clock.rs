//! The clock of all deadlines. It is monotonic, and stands still while the job is suspended, so that
//! no timeout fires because of a Ctrl-Z.
//!
//! The launcher keeps the total time spent suspended in shared memory, and adds to it while all of
//! the job's processes are stopped. Each of them finds that memory through `VARIABLE`.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::{Add, AddAssign, Sub};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::time::Duration;

use super::memory::{self, Mapping};
use crate::Result;
use crate::error::Doing;

/// "VERSION:PID:DESCRIPTOR:INODE", for a memfd that holds nanoseconds in a native u64.
pub const VARIABLE: &str = "PCOORD_CLOCK";
const VERSION: &str = "1";

static NEVER_SUSPENDED: AtomicU64 = AtomicU64::new(0);
static SUSPENDED_NS: AtomicPtr<AtomicU64> = AtomicPtr::new((&raw const NEVER_SUSPENDED).cast_mut());

#[inline]
fn suspended_ns() -> &'static AtomicU64 {
    // SAFETY: it points to a static, or into a mapping that is never unmapped.
    unsafe { &*SUSPENDED_NS.load(Acquire) }
}

/// `CLOCK_MONOTONIC`, which goes on during a suspension, and is the same for every process.
#[inline]
pub fn monotonic_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A reading of the clock. The processes of one job on one host can compare theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

fn follow(memory: Mapping) -> &'static AtomicU64 {
    // Not `Box::leak`, which a host's leak checker would report.
    SUSPENDED_NS.store(std::ptr::from_ref(ManuallyDrop::new(memory).u64_at(0)).cast_mut(), Release);
    suspended_ns()
}

/// Follows the launcher's clock. The variable may have been carried to another host, so it is checked.
pub(super) fn follow_launcher() -> Option<()> {
    let value = std::env::var(VARIABLE).ok()?;
    let [VERSION, pid, descriptor, inode] = value.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let path = format!("/proc/{pid}/fd/{descriptor}");
    std::fs::metadata(&path)
        .ok()
        .filter(|file| file.is_file() && inode.parse() == Ok(file.ino()))?;
    let memfd = File::options().read(true).write(true).open(path).ok()?;
    follow(Mapping::new(memfd).ok().filter(|memory| memory.size() >= size_of::<u64>())?);
    Some(())
}

/// The launcher's hold on its job's clock.
pub struct JobClock {
    suspended_ns: &'static AtomicU64,
    _memfd: File,
    /// What `VARIABLE` must be in the job's processes.
    pub address: String,
}

impl JobClock {
    /// This process and its forks follow it from now on.
    pub fn start() -> Result<Self> {
        let memfd = File::from(memory::create("pcoord-clock", size_of::<u64>())?);
        let inode = memfd.metadata().doing("inspecting a descriptor")?.ino();
        let address = format!("{VERSION}:{}:{}:{inode}", std::process::id(), memfd.as_raw_fd());
        Ok(Self { suspended_ns: follow(Mapping::new(&memfd)?), _memfd: memfd, address })
    }

    /// Takes the time that `suspend` lasts off the clock. The job must be stopped throughout.
    pub fn stand_still_during(&self, suspend: impl FnOnce()) {
        let start = monotonic_ns();
        suspend();
        self.suspended_ns.fetch_add(monotonic_ns() - start, Release);
    }
}
