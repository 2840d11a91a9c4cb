//! What a launcher needs from Linux beyond the safe crates.

use std::mem::MaybeUninit;

use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid};

pub use super::process::descriptors::{set_terminal_size, terminal_size};
use super::procfs::Process;
use crate::error::Doing;
use crate::{Result, bail};

/// Whether the kernel has begun to take the process down, or has finished: another thread may have
/// reaped it and not yet said so.
pub fn is_exiting(pid: i32) -> bool {
    match Process::read(pid) {
        Some(process) => process.is_exiting(),
        None => nix::sys::signal::kill(Pid::from_raw(pid), None) == Err(nix::Error::ESRCH),
    }
}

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

/// Forks a process that has one thread. Returns the child's pid, and `None` in the child.
pub fn fork_alone() -> Result<Option<Pid>> {
    if let Some(threads @ 2..) = Process::read(std::process::id() as i32).map(|it| it.threads) {
        bail!(Internal, "cannot fork a process that has {threads} threads");
    }
    // SAFETY: there is no other thread, so the child inherits no lock that is held.
    Ok(match unsafe { nix::unistd::fork() }.doing("starting the supervisor")? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}
