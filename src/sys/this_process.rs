//! What only a program that owns its process may do: judge and reset signal dispositions, and fork.

use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid};

use super::procfs::Process;
use crate::error::Doing;
use crate::{Result, bail};

pub fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, sigaction only writes the old one; and all zeros is a valid one.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// A process that inherits an ignored SIGCHLD never learns how its children ended.
pub fn keep_exit_statuses() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Without /proc, asks the kernel to leave the thread group, which does nothing to a lone thread and
/// is EINVAL for any other.
fn has_other_threads() -> bool {
    match Process::read(std::process::id() as i32) {
        Some(process) => process.threads > 1,
        None => unshare(CloneFlags::CLONE_THREAD) == Err(Errno::EINVAL),
    }
}

/// Forks a process that has one thread. Returns the child's pid, and `None` in the child.
///
/// Where /proc is absent and a seccomp filter also refuses `unshare`, nothing can count threads, and
/// the caller must have started none.
pub fn fork_alone() -> Result<Option<Pid>> {
    if has_other_threads() {
        bail!(Internal, "cannot fork a process that has other threads");
    }
    // SAFETY: there is no other thread, so the child inherits no lock that is held.
    Ok(match unsafe { nix::unistd::fork() }.doing("starting the supervisor")? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}
