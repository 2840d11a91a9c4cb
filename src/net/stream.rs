//! Sending and receiving on non-blocking sockets, by a deadline and with no SIGPIPE.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, MsgFlags};
use socket2::SockRef;

use crate::error::describe;
use crate::{Deadline, Error, Kind, Result, sys};

const NEVER_WAIT: MsgFlags = MsgFlags::MSG_DONTWAIT;
const SENDING: MsgFlags = NEVER_WAIT.union(MsgFlags::MSG_NOSIGNAL);

/// One `send`. Never use `write` or `writev` on a socket: they raise SIGPIPE.
pub fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    Ok(socket::send(socket.as_fd().as_raw_fd(), bytes, SENDING)?)
}

pub fn send_vectored(socket: impl AsFd, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    SockRef::from(&socket).send_vectored_with_flags(parts, SENDING.bits())
}

/// One `recv`; 0 is the end of the stream.
pub fn recv(socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
    Ok(socket::recv(socket.as_fd().as_raw_fd(), into, NEVER_WAIT)?)
}

/// Lets `recv_waiting` wait on this socket for about `longest`. The other functions here still never do.
pub fn allow_waiting(socket: impl AsFd, longest: Duration) -> io::Result<()> {
    let socket = SockRef::from(&socket);
    socket.set_read_timeout(Some(longest))?;
    socket.set_nonblocking(false)
}

/// As `wait_ready` and then `recv`, in one system call and with a cheaper timer.
pub fn recv_waiting(socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
    Ok(socket::recv(socket.as_fd().as_raw_fd(), into, MsgFlags::empty())?)
}

/// Ends a connection, or frees a port, even while a child process holds a copy of the socket.
pub fn hang_up(socket: impl AsFd) {
    let _ = SockRef::from(&socket).shutdown(std::net::Shutdown::Both);
}

/// Waits for `events`. Fails with `ETIMEDOUT`, or with `ECANCELED` once `cancel` is readable.
pub fn wait_ready(
    socket: impl AsFd,
    events: PollFlags,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let socket = socket.as_fd();
    let mut fds =
        [PollFd::new(socket, events), PollFd::new(cancel.unwrap_or(socket), PollFlags::POLLIN)];
    if !sys::fd::poll(&mut fds[..1 + usize::from(cancel.is_some())], deadline)? {
        return Err(Errno::ETIMEDOUT.into());
    }
    if fds[1].any() == Some(true) {
        return Err(Errno::ECANCELED.into());
    }
    Ok(())
}

pub fn cancelled() -> Error {
    Kind::Closed.error("the handle was shut down")
}

/// A socket with the terms on which to wait for it. Errors are `Timeout`, `Closed` (cancelled) or
/// `PeerLost`; after one, part of a message may have passed.
#[derive(Clone, Copy)]
pub struct Blocking<'a> {
    pub socket: BorrowedFd<'a>,
    pub deadline: Deadline,
    pub cancel: Option<BorrowedFd<'a>>,
}

impl Blocking<'_> {
    /// Repeats `attempt` while it would block.
    pub fn retry<T>(
        &self,
        events: PollFlags,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> Result<T> {
        loop {
            let cause = match attempt() {
                Ok(value) => return Ok(value),
                Err(cause) => cause,
            };
            if !matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
                let why = describe(&cause);
                return Err(Kind::PeerLost.error(format!("the connection broke: {why}")));
            }
            wait_ready(self.socket, events, self.deadline, self.cancel).map_err(
                |cause| match cause.raw_os_error() {
                    Some(libc::ETIMEDOUT) => Kind::Timeout.error("the peer did not answer in time"),
                    Some(libc::ECANCELED) => cancelled(),
                    _ => Error::system("waiting for a socket", cause),
                },
            )?;
        }
    }

    pub fn send_all(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.retry(PollFlags::POLLOUT, || send(self.socket, bytes))?..];
        }
        Ok(())
    }

    /// Receives at least one byte.
    pub fn recv_some(&self, into: &mut [u8]) -> Result<usize> {
        match self.retry(PollFlags::POLLIN, || recv(self.socket, into))? {
            0 => Err(Kind::PeerLost.error("the peer closed the connection")),
            received => Ok(received),
        }
    }
}
