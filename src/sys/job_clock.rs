//! How a job's processes learn for how long it has been suspended.
//!
//! The launcher keeps the total in shared memory, and adds to it while all of the job's processes
//! are stopped. Each of them finds that memory through `VARIABLE`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use super::clock::{self, monotonic_ns};
use super::memory::{self, Mapping};
use crate::Result;
use crate::error::Doing;

/// "VERSION:PID:DESCRIPTOR:INODE", for a memfd that holds nanoseconds in a native u64.
pub const VARIABLE: &str = "PCOORD_CLOCK";
const VERSION: &str = "1";

fn follow(memory: Mapping) -> &'static AtomicU64 {
    // Not `Box::leak`, which a host's leak checker would report.
    let memory = std::mem::ManuallyDrop::new(memory);
    // SAFETY: the word lies in the mapping, which is never unmapped.
    let suspended_ns = unsafe { AtomicU64::from_ptr(memory.u64_at(0).as_ptr()) };
    clock::follow(suspended_ns);
    suspended_ns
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
