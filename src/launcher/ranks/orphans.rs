//! Ends what the ranks left behind, in a process that is the subreaper of all of them.

use std::time::Duration;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::Deadline;
use crate::sys::procfs::{self, Process};

/// A process in uninterruptible sleep dies when it wakes; nothing is gained by waiting for ever.
const PATIENCE: Duration = Duration::from_secs(10);

/// Makes this process the subreaper of its descendants, unless the kernel has none, as older gVisor.
pub fn adopt() {
    if let Err(errno) = prctl::set_child_subreaper(true) {
        log::info!("processes that leave a rank's group will not be ended: no subreaper ({errno})");
    }
}

/// Whether `adopt` has worked in this process.
pub fn are_adopted() -> bool {
    prctl::get_child_subreaper() == Ok(true)
}

/// Kills and reaps our children. Each death hands us the next generation, until there is none.
pub fn kill_all_but(spared: &[Pid]) {
    let deadline = Deadline::after(PATIENCE);
    let mut pause = Duration::from_micros(100);
    while !deadline.expired() {
        let mut orphans = existing();
        orphans.retain(|child| !spared.contains(child));
        if orphans.is_empty() {
            return;
        }
        for orphan in orphans {
            let _ = kill(orphan, Signal::SIGKILL);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}

/// Reaps the dead, and says whether a child is left. With none, it is one system call.
pub fn any() -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::__WALL)) {
            Ok(WaitStatus::StillAlive) => return true,
            Err(Errno::ECHILD) => return false,
            Ok(_) | Err(_) => {}
        }
    }
}

/// Reaps the dead, and lists the children that are left.
pub fn existing() -> Vec<Pid> {
    if !any() {
        return Vec::new();
    }
    let is_child = |process: &Process| process.parent == std::process::id() as i32;
    let children = procfs::pids().filter_map(Process::read).filter(is_child);
    children.map(|child| Pid::from_raw(child.pid)).collect()
}
