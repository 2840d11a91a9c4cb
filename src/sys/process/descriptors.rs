//! Descriptors for children. All are close-on-exec, and none is 0, 1 or 2.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};

use crate::sys::fd::above_stdio;

/// The reading end, then the writing end.
pub fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    Ok((above_stdio(reader)?, above_stdio(writer)?))
}

/// The master, then the slave, of a terminal that passes output through unchanged.
pub fn terminal(columns: u16, rows: u16) -> io::Result<(OwnedFd, OwnedFd)> {
    let master = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    pty::unlockpt(&master)?;
    let slave = OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(pty::ptsname_r(&master)?)?;
    let mut settings = tcgetattr(&slave)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
    set_terminal_size(slave.as_fd(), (columns, rows))?;
    Ok((above_stdio(master.into())?, above_stdio(slave.into())?))
}

/// Columns and rows, or `None` if this is no terminal.
pub fn terminal_size(fd: BorrowedFd<'_>) -> Option<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one winsize, and `size` is one.
    let is_terminal = unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0;
    is_terminal.then_some((size.ws_col, size.ws_row))
}

pub fn set_terminal_size(fd: BorrowedFd<'_>, (columns, rows): (u16, u16)) -> nix::Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request reads one `winsize`.
    nix::Error::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}

/// The host's descriptor 0, 1 or 2, unless it is closed. One that is close-on-exec is not a
/// standard stream either, but some file or socket that took the vacant number.
pub fn standard_stream(number: RawFd) -> Option<BorrowedFd<'static>> {
    assert!((0..=2).contains(&number), "not a standard stream");
    // SAFETY: F_GETFD only inspects the number; the standard streams stay open once open.
    unsafe { (libc::fcntl(number, libc::F_GETFD) == 0).then(|| BorrowedFd::borrow_raw(number)) }
}

pub fn unread_bytes(pipe: impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) };
    count as usize
}

/// Takes over a descriptor that the parent left open for this process, if it is still the file
/// with that inode: a wrapper script may have closed it and reused the number.
///
/// # Safety
/// The number and the inode must be as the parent gave them, and be adopted only once.
pub(super) unsafe fn adopt(number: RawFd, inode: u64) -> Option<OwnedFd> {
    // SAFETY: `stat` is plain data. The inode shows that this is the descriptor meant for us.
    // Close-on-exec marks it as taken, for another copy of this library in the process.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        let ours = libc::fstat(number, &mut status) == 0
            && status.st_ino == inode
            && libc::fcntl(number, libc::F_GETFD) == 0
            && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0;
        ours.then(|| OwnedFd::from_raw_fd(number))
    }
}
