//! Taking connections from a listening socket: a few at a time, never waiting, and with an answer
//! for callers even when no descriptor is left.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{fmt, io};

use socket2::Socket;

use super::handshake::Service;
use super::{local, stream};
use crate::sys::clock::Instant;
use crate::sys::event::Event;
use crate::sys::fd::own_socket;
use crate::{Error, Result};

const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_millis(50);

/// Where a connection comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Local(local::Peer),
    Tcp(SocketAddr),
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(peer) => write!(out, "pid {}", peer.pid),
            Self::Tcp(address) => address.fmt(out),
        }
    }
}

/// A descriptor held in reserve, to accept a caller with and tell it that none is left.
pub struct Spare(Option<Event>);

impl Spare {
    pub fn new() -> Result<Self> {
        Ok(Self(Some(Event::new()?)))
    }

    /// `accept` fails so even when nobody is waiting.
    pub fn is_needed_after(cause: &io::Error) -> bool {
        matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
    }

    fn turn_away(&mut self, listener: &Socket, refusal: &[u8]) -> io::Result<()> {
        self.0 = None;
        let accepted = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let outcome = accepted.map(|(socket, _)| _ = stream::send(&socket, refusal));
        self.restore();
        outcome
    }

    /// Another thread of the host may have taken its number meanwhile.
    fn restore(&mut self) {
        self.0 = self.0.take().or_else(|| Event::new().ok());
    }
}

/// A TCP or Unix listener. It remembers that callers may be waiting, so edge-triggered events do.
pub struct Listener {
    socket: Socket,
    due: Option<Instant>,
}

impl<S: Into<Socket>> From<S> for Listener {
    fn from(listener: S) -> Self {
        Self { socket: listener.into(), due: None }
    }
}

impl Listener {
    pub fn note_readable(&mut self) {
        self.due.get_or_insert_with(Instant::now);
    }

    /// When to call `accept`, if callers may be waiting.
    #[inline]
    pub fn next_timer(&self) -> Option<Instant> {
        self.due
    }

    /// Takes up to `most` connections, if that is due. `explain` words a failure, given how many
    /// were taken before it. If it is for want of descriptors, the caller is told too.
    pub fn accept(
        &mut self,
        now: Instant,
        most: usize,
        spare: &mut Spare,
        service: &Service,
        explain: impl Fn(io::Error, usize) -> Error,
    ) -> Vec<Result<(OwnedFd, Origin)>> {
        let mut taken = Vec::new();
        let explain = |cause, taken: &[Result<_>]| explain(cause, taken.iter().flatten().count());
        while taken.len() < most && self.due.is_some_and(|due| due <= now) {
            spare.restore();
            let outcome = match self.accept_one() {
                Err(cause) if Spare::is_needed_after(&cause) => {
                    let why = explain(cause, &taken);
                    spare.turn_away(&self.socket, &service.refusal(&why)).map(|()| Err(why))
                }
                accepted => accepted.map(Ok),
            };
            match outcome {
                Ok(outcome) => taken.push(outcome),
                Err(cause) => match cause.kind() {
                    io::ErrorKind::WouldBlock => self.due = None,
                    io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted => {}
                    _ => {
                        self.due = Some(now + PAUSE_AFTER_A_FAILURE);
                        taken.push(Err(explain(cause, &taken)));
                    }
                },
            }
        }
        taken
    }

    fn accept_one(&self) -> io::Result<(OwnedFd, Origin)> {
        let (socket, address) = self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        let origin = match address.as_socket() {
            Some(address) => Origin::Tcp(address),
            None => Origin::Local(local::peer(&socket).or(Err(io::ErrorKind::ConnectionAborted))?),
        };
        Ok((own_socket(socket.into())?, origin))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        stream::hang_up(&self.socket);
    }
}
