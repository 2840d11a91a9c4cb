//! Listening and connecting over TCP.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::{Address, stream};
use crate::error::{Doing, describe};
use crate::sys::fd::own_socket;
use crate::{Deadline, Error, Kind, Result, bail, sys};

const LONGEST_LOOKUP_FOR_LISTENING: Duration = Duration::from_secs(30);
/// How long silence may last before another of a host's addresses, or a new one, is worth a retry.
const PATIENCE_WITH_SILENCE: Duration = Duration::from_secs(2);
/// What each address gets before the next is tried beside it, even in a call that does not wait.
const HEAD_START: Duration = Duration::from_millis(100);

const NOTHING_LISTENS: &str = "nothing is listening on";

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    own_socket(socket)
}

/// Binds exactly this address; for a name, the first of its addresses that this host has.
/// Accepted sockets inherit `TCP_NODELAY`.
pub fn listen(address: &Address) -> Result<TcpListener> {
    let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
    let candidates = address.resolve(Deadline::after(LONGEST_LOOKUP_FOR_LISTENING))?;
    for &candidate in &candidates {
        match bind(candidate) {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let message = format!("{address} is in use by another listener");
                return Err(Kind::AddressInUse.error(message));
            }
            Err(error) => cause = error,
        }
    }
    if cause.kind() == io::ErrorKind::AddrNotAvailable {
        let meaning = match address {
            Address::Named { .. } => format!(": the name leads to {}", candidates[0].ip()),
            Address::Numeric(_) => String::new(),
        };
        bail!(Invalid, "address {address} is not one of this host's{meaning}");
    }
    Err(Error::system(format_args!("listening on {address}"), cause))
}

/// Whether a listener on `[::]` serves IPv4 too.
pub fn is_dual_stack() -> bool {
    std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|flag| flag.starts_with(b"0"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(address)?;
    // The last run's connections may still be in TIME_WAIT.
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Tries each of the host's addresses once. `Unreachable` is worth retrying; other errors are not.
/// `Closed` once `cancel` is readable.
pub fn connect_once(
    address: &Address,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<TcpStream> {
    connect_among(address, address.resolve(deadline)?, deadline, cancel)
}

/// As `connect_once`, for a caller that has just resolved the address.
pub fn connect_among(
    address: &Address,
    candidates: Vec<SocketAddr>,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<TcpStream> {
    let mut attempts = Attempts { address, cancel, pending: Vec::new(), reasons: Vec::new() };
    for &candidate in &candidates {
        attempts.start(candidate)?;
        if let Some(stream) = attempts.wait(Deadline::after(HEAD_START))? {
            return Ok(stream);
        }
    }
    // A lone address may be silent for as long as the name leads to it and no other.
    let soon = || deadline.min(Deadline::after(PATIENCE_WITH_SILENCE));
    let has_moved = || address.resolve(soon()).is_ok_and(|now| now != candidates);
    loop {
        if let Some(stream) = attempts.wait(soon())? {
            return Ok(stream);
        }
        if attempts.pending.is_empty() || deadline.expired() || candidates.len() > 1 || has_moved()
        {
            return Err(attempts.give_up());
        }
    }
}

/// Connections under way to one host's addresses.
struct Attempts<'a> {
    address: &'a Address,
    cancel: Option<BorrowedFd<'a>>,
    pending: Vec<(SocketAddr, Socket)>,
    reasons: Vec<String>,
}

impl Attempts<'_> {
    fn start(&mut self, candidate: SocketAddr) -> Result<()> {
        match begin_connecting(candidate) {
            Ok(socket) => self.pending.push((candidate, socket)),
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                return Err(Error::system(format_args!("connecting to {}", self.address), cause));
            }
            Err(cause) => self.reasons.push(reason(candidate, &cause)),
        }
        Ok(())
    }

    /// The first to be answered. `None` at the deadline, or once all have failed.
    fn wait(&mut self, deadline: Deadline) -> Result<Option<TcpStream>> {
        while !self.pending.is_empty() {
            let cancel = self.cancel.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let sockets = self.pending.iter().map(|(_, socket)| socket.as_fd());
            let sockets = sockets.map(|fd| PollFd::new(fd, PollFlags::POLLOUT));
            let mut fds: Vec<_> = cancel.into_iter().chain(sockets).collect();
            sys::fd::poll(&mut fds, deadline).doing("waiting for a connection")?;
            let Some(ready) = fds.iter().position(|fd| fd.any() == Some(true)) else { break };
            let index =
                ready.checked_sub(self.cancel.iter().len()).ok_or_else(stream::cancelled)?;
            let (candidate, socket) = self.pending.remove(index);
            match finish_connecting(socket) {
                Ok(stream) => return Ok(Some(stream)),
                Err(cause) => self.reasons.push(reason(candidate, &cause)),
            }
        }
        Ok(None)
    }

    fn give_up(mut self) -> Error {
        let silence = io::Error::from_raw_os_error(libc::ETIMEDOUT);
        self.reasons.extend(self.pending.iter().map(|(candidate, _)| reason(*candidate, &silence)));
        let reasons = self.reasons.join("; ");
        Kind::Unreachable.error(format!("no connection to {}: {reasons}", self.address))
    }
}

/// For an error of `connect_once` to a numeric address: its host is there, and has no listener.
pub fn is_refusal(error: &Error) -> bool {
    error.message.contains(NOTHING_LISTENS)
}

fn reason(candidate: SocketAddr, cause: &io::Error) -> String {
    match cause.raw_os_error() {
        Some(libc::ECONNREFUSED) => format!("{NOTHING_LISTENS} {candidate}"),
        Some(libc::ETIMEDOUT) => format!("{candidate} did not answer"),
        _ => format!("{candidate}: {}", describe(cause)),
    }
}

/// The socket is writable once the connection is made, or has failed.
pub fn begin_connecting(address: SocketAddr) -> io::Result<Socket> {
    let socket = new_socket(address)?;
    // Or, should it meet itself as below, it would keep the server from binding.
    socket.set_reuse_address(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn finish_connecting(socket: Socket) -> io::Result<TcpStream> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // A client that retries a free local port can be given that port, and connect to itself.
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    Ok(socket.into())
}

/// This host's address on a connection, and the peer's.
pub fn ends(stream: &TcpStream) -> Result<(IpAddr, SocketAddr)> {
    let ends = stream.local_addr().and_then(|ours| Ok((ours.ip(), stream.peer_addr()?)));
    ends.doing("reading a socket's address")
}

/// An orderly close says that a process has gone. A reset says only that the connection has.
pub fn reset_when_closed(socket: &impl AsFd, resets: bool) {
    let _ = SockRef::from(socket).set_linger(resets.then_some(Duration::ZERO));
}

/// Makes the kernel end an idle connection whose peer's host has been silent for about `patience`.
pub fn detect_dead_host(stream: &impl AsFd, patience: Duration) -> io::Result<()> {
    let period = (patience / 4).clamp(Duration::from_secs(1), Duration::from_secs(32767));
    let probes = TcpKeepalive::new().with_time(period).with_interval(period).with_retries(3);
    SockRef::from(stream).set_tcp_keepalive(&probes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn soon() -> Deadline {
        Deadline::after(Duration::from_secs(30))
    }

    /// A port that refuses connections, and that no other test can take.
    fn closed_port() -> (Socket, Address) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap().into();
        (socket, address)
    }

    #[test]
    fn a_taken_port_is_named() {
        let first = listen(&Address::parse("127.0.0.1:0").unwrap()).unwrap();
        let address = Address::from(first.local_addr().unwrap());
        let error = listen(&address).unwrap_err();
        assert_eq!(error.kind, Kind::AddressInUse);
        assert!(error.message.contains(&address.to_string()));
    }

    #[test]
    fn a_name_reaches_a_listener_on_one_of_its_addresses() {
        let listener = listen(&Address::parse("127.0.0.1:0").unwrap()).unwrap();
        let named = Address::new("localhost", listener.local_addr().unwrap().port()).unwrap();
        let client = connect_once(&named, soon(), None).unwrap();
        stream::wait_ready(&listener, PollFlags::POLLIN, soon(), None).unwrap();
        let (accepted, peer) = listener.accept().unwrap();
        assert_eq!(peer, client.local_addr().unwrap());
        assert!(accepted.nodelay().unwrap());
    }

    #[test]
    fn an_absent_server_is_unreachable() {
        let (_held, address) = closed_port();
        let error = connect_once(&address, soon(), None).unwrap_err();
        assert_eq!(error.kind, Kind::Unreachable);
        assert!(error.message.contains("nothing is listening"), "{error}");
    }
}
