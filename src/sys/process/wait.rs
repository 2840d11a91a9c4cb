//! Waiting for, reaping and signalling one child, whatever the host does about SIGCHLD.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

/// How a process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    Code(i32),
    Signal(i32),
    /// The host reaped it, and the kernel kept no record.
    #[default]
    Unknown,
}

/// What happened to a child, as `waitid` tells it.
struct Change {
    pid: i32,
    code: c_int,
    status: c_int,
}

fn any_change(kind: libc::idtype_t, id: i32, flags: c_int) -> nix::Result<Option<Change>> {
    loop {
        // SAFETY: `siginfo_t` is plain data, and `waitid` fills the fields that are read.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            match Errno::result(libc::waitid(kind, id as _, &mut info, flags)) {
                Err(Errno::EINTR) => continue,
                other => other?,
            };
            let change =
                Change { pid: info.si_pid(), code: info.si_code, status: info.si_status() };
            return Ok((change.pid != 0).then_some(change));
        }
    }
}

/// Skips the pauses of [`trace`](super::trace), which every thread is told of whatever its flags.
fn change(kind: libc::idtype_t, id: i32, flags: c_int) -> nix::Result<Option<Change>> {
    loop {
        match any_change(kind, id, flags)? {
            Some(Change { pid, code: libc::CLD_TRAPPED, .. }) => {
                // Takes the pause off the list. These flags cannot take an exit or a stop instead.
                let _ = any_change(libc::P_PID, pid, libc::WCONTINUED | libc::WNOHANG);
            }
            other => return Ok(other),
        }
    }
}

fn waitid(kind: libc::idtype_t, id: i32, flags: c_int) -> nix::Result<Option<(i32, Ending)>> {
    Ok(change(kind, id, libc::WEXITED | flags)?.map(|Change { pid, code, status }| match code {
        libc::CLD_EXITED => (pid, Ending::Code(status)),
        _ => (pid, Ending::Signal(status)),
    }))
}

/// Blocks until the child has ended, and leaves it unreaped.
pub fn until_ended(pid: i32) {
    let _ = waitid(libc::P_PID, pid, libc::WNOWAIT);
}

/// For a child that has ended: whether a debugger has yet to let its parent reap it.
pub fn is_withheld(pidfd: BorrowedFd) -> bool {
    waitid(libc::P_PIDFD, pidfd.as_raw_fd(), libc::WNOWAIT | libc::WNOHANG) == Ok(None)
}

/// Some child of this process that has ended and is not yet reaped.
pub fn any_ended() -> Option<(i32, Ending)> {
    waitid(libc::P_ALL, 0, libc::WNOWAIT | libc::WNOHANG).ok().flatten()
}

/// A child of this process that has stopped since it was last asked about, and the signal.
pub fn next_stopped() -> Option<(i32, i32)> {
    let stop = change(libc::P_ALL, 0, libc::WSTOPPED | libc::WNOHANG).ok()??;
    Some((stop.pid, stop.status))
}

/// Reaps a child that has ended or is ending.
pub fn reap(pid: i32, pidfd: Option<BorrowedFd>) -> Ending {
    let reaped = match pidfd.map(|fd| waitid(libc::P_PIDFD, fd.as_raw_fd(), 0)) {
        Some(known @ (Ok(_) | Err(Errno::ECHILD))) => known,
        _ => waitid(libc::P_PID, pid, 0),
    };
    match reaped {
        Ok(Some((_, ending))) => ending,
        _ => pidfd.and_then(remembered).unwrap_or(Ending::Unknown),
    }
}

/// Since Linux 6.15 a pidfd remembers the status of a process that someone else has reaped.
fn remembered(pidfd: BorrowedFd) -> Option<Ending> {
    const PIDFD_GET_INFO: u32 = 0xC040_FF0B;
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    #[repr(C)]
    struct Info {
        mask: u64,
        unused: [u32; 13],
        status: c_int,
    }
    let ask = || {
        let mut info = Info { mask: PIDFD_INFO_EXIT, unused: [0; 13], status: 0 };
        // SAFETY: `Info` has the 64 bytes that the request's number announces.
        Errno::result(unsafe { libc::ioctl(pidfd.as_raw_fd(), PIDFD_GET_INFO as _, &mut info) })?;
        Ok((info.mask & PIDFD_INFO_EXIT != 0).then_some(info.status))
    };
    let status = match ask() {
        Ok(Some(status)) => status,
        // The other reaper is still at work; the pidfd hangs up when it is done.
        Ok(None) | Err(Errno::ESRCH) => {
            let _ = poll(&mut [PollFd::new(pidfd, PollFlags::empty())], 1000u16);
            ask().ok()??
        }
        Err(_) => return None,
    };
    Some(match libc::WIFEXITED(status) {
        true => Ending::Code(libc::WEXITSTATUS(status)),
        false => Ending::Signal(libc::WTERMSIG(status)),
    })
}

/// A process that is already gone counts as success.
pub fn signal_process(pid: i32, pidfd: Option<BorrowedFd>, signal: i32) -> io::Result<()> {
    if let Some(fd) = pidfd {
        let no_info = ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer is null, which the call allows.
        let sent = unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, fd.as_raw_fd(), signal, no_info, 0)
        };
        if let Ok(_) | Err(Errno::ESRCH) = Errno::result(sent) {
            return Ok(());
        }
    }
    kill(pid, signal).map(drop)
}

/// Whether the group has a member, dead or alive. Signal 0 only asks that.
pub fn signal_group(group: i32, signal: i32) -> io::Result<bool> {
    kill(-group, signal)
}

fn kill(target: i32, signal: i32) -> io::Result<bool> {
    // SAFETY: the call takes only integers.
    match Errno::result(unsafe { libc::kill(target, signal) }) {
        Ok(_) => Ok(true),
        Err(Errno::ESRCH) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
