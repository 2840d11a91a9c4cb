//! Noticing that a socket's peer has hung up, without reading what it sent before.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{MsgFlags, recv};
use once_cell::race::OnceBool;

use super::fd::poll;
use crate::Deadline;

const POLLRDHUP: PollFlags = PollFlags::from_bits_retain(libc::POLLRDHUP);
const TCP_ESTABLISHED: u8 = 1;

/// Whether the kernel has `POLLRDHUP`, which older gVisor lacks. Without it, a hang-up that comes
/// with data makes no event of its own, so a short read does not show that a socket is drained.
#[inline]
pub fn are_reported() -> bool {
    static ARE_REPORTED: OnceBool = OnceBool::new();
    ARE_REPORTED.get_or_try_init(try_it).unwrap_or(false)
}

#[cold]
fn try_it() -> std::io::Result<bool> {
    let (ours, theirs) = UnixStream::pair()?;
    theirs.shutdown(std::net::Shutdown::Write)?;
    poll(&mut [PollFd::new(ours.as_fd(), POLLRDHUP)], Deadline::EXPIRED)
}

/// False if the peer is still there at the deadline. Where hang-ups are not reported, that of a Unix
/// socket is hidden by unread data.
pub fn wait(socket: BorrowedFd<'_>, deadline: Deadline) -> bool {
    if are_reported() {
        return poll(&mut [PollFd::new(socket, POLLRDHUP)], deadline).unwrap_or(false);
    }
    while !has_ended(socket) {
        if deadline.expired() {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

fn has_ended(socket: BorrowedFd<'_>) -> bool {
    let (fd, mut state, mut len) = (socket.as_raw_fd(), 0u8, 1);
    let place = (&raw mut state).cast();
    // SAFETY: the place has `len` bytes, for the first field of `struct tcp_info`.
    match unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) } {
        0 => state != TCP_ESTABLISHED,
        _ => matches!(
            recv(fd, &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT),
            Ok(0) | Err(Errno::ECONNRESET)
        ),
    }
}
