//! Moves bytes between a shared mapping and a socket, with no copy in between, and asks TCP
//! whether they are being answered.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use super::memory::Mapping;

/// An offset in a mapping, and a length.
pub type Span = (usize, usize);

fn part(mapping: &Mapping, (offset, len): Span) -> libc::iovec {
    libc::iovec { iov_base: mapping.pointer(offset, len).cast(), iov_len: len }
}

fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: zero is valid for every field, and means no address and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr();
    message.msg_iovlen = parts.len() as _;
    message
}

fn count(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

/// One `sendmsg` of `prefix` and then the spans, with no SIGPIPE.
pub fn send(
    socket: BorrowedFd<'_>,
    prefix: &[u8],
    mapping: &Mapping,
    spans: [Span; 2],
) -> io::Result<usize> {
    let prefix = libc::iovec { iov_base: prefix.as_ptr().cast_mut().cast(), iov_len: prefix.len() };
    let mut parts = [prefix, part(mapping, spans[0]), part(mapping, spans[1])];
    // SAFETY: every part is readable for its length during the call.
    count(unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut parts), libc::MSG_NOSIGNAL) })
}

/// One `recvmsg` into the spans, and then into `overflow`.
pub fn recv(
    socket: BorrowedFd<'_>,
    mapping: &Mapping,
    spans: [Span; 2],
    overflow: &mut [u8],
) -> io::Result<usize> {
    let overflow = libc::iovec { iov_base: overflow.as_mut_ptr().cast(), iov_len: overflow.len() };
    let mut parts = [part(mapping, spans[0]), part(mapping, spans[1]), overflow];
    // SAFETY: every part is writable for its length, and nothing borrows a mapping's bytes.
    count(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut parts), 0) })
}

/// For how long a TCP peer has acknowledged nothing although it was asked again; zero if it answers,
/// even with no room. `None` if it has acknowledged everything, or the kernel does not say.
pub fn unanswered_for(socket: BorrowedFd<'_>) -> Option<Duration> {
    let (fd, mut outstanding) = (socket.as_raw_fd(), 0 as libc::c_int);
    // SAFETY: the request writes one `int`.
    if unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &mut outstanding) } != 0 || outstanding == 0 {
        return None;
    }
    // SAFETY: zero is valid for every field.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (place, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the place has `len` bytes.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) };
    // One probe of a full window may be on its way, long after the answer to the last.
    let is_ignored = info.tcpi_probes > 1
        || (info.tcpi_retransmits > 0 && info.tcpi_last_ack_recv > info.tcpi_last_data_sent);
    Some(Duration::from_millis(if is_ignored { info.tcpi_last_ack_recv.into() } else { 0 }))
}
