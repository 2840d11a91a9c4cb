//! Listening and connecting over TCP.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::PollFlags;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::{Address, stream};
use crate::error::describe;
use crate::sys::fd::own_socket;
use crate::{Deadline, Error, Kind, Result};

const LONGEST_LOOKUP_FOR_LISTENING: Duration = Duration::from_secs(30);
/// How long one of a name's addresses may stay silent before the next is tried.
const TIME_FOR_EACH_ADDRESS: Duration = Duration::from_secs(2);
/// Lets a call that does not wait still make one attempt.
const LEAST_ATTEMPT_TIME: Duration = Duration::from_millis(100);

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    own_socket(socket)
}

/// Binds exactly this address; for a name, the first of its addresses that this host has.
/// Accepted sockets inherit `TCP_NODELAY`.
pub fn listen(address: &Address) -> Result<TcpListener> {
    let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for candidate in address.resolve(Deadline::after(LONGEST_LOOKUP_FOR_LISTENING))? {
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
        return Err(Kind::Invalid.error(format!("address {address} is not one of this host's")));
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
    let candidates = address.resolve(deadline)?;
    let mut reasons = Vec::new();
    for candidate in &candidates {
        let limit = match candidates.len() {
            1 => deadline,
            _ => deadline.min(Deadline::after(TIME_FOR_EACH_ADDRESS)),
        };
        let cause = match attempt(*candidate, limit.at_least(LEAST_ATTEMPT_TIME), cancel) {
            Ok(stream) => return Ok(stream),
            Err(cause) => cause,
        };
        reasons.push(match cause.raw_os_error() {
            Some(libc::ECANCELED) => return Err(stream::cancelled()),
            Some(libc::EMFILE) => {
                return Err(Error::system(format_args!("connecting to {address}"), cause));
            }
            Some(libc::ECONNREFUSED) => format!("nothing is listening on {candidate}"),
            Some(libc::ETIMEDOUT) => format!("{candidate} did not answer"),
            _ => format!("{candidate}: {}", describe(&cause)),
        });
    }
    Err(Kind::Unreachable.error(format!("no connection to {address}: {}", reasons.join("; "))))
}

fn attempt(
    address: SocketAddr,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> io::Result<TcpStream> {
    let socket = new_socket(address)?;
    // Or, should it meet itself as below, it would keep the server from binding.
    socket.set_reuse_address(true)?;
    if let Err(error) = socket.connect(&address.into()) {
        if error.raw_os_error() != Some(libc::EINPROGRESS) {
            return Err(error);
        }
        stream::wait_ready(&socket, PollFlags::POLLOUT, deadline, cancel)?;
        socket.take_error()?.map_or(Ok(()), Err)?;
    }
    // A client that retries a free local port can be given that port, and connect to itself.
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    Ok(socket.into())
}

/// Makes the kernel end an idle connection whose peer's host has been silent for about `patience`.
pub fn detect_dead_host(stream: &TcpStream, patience: Duration) -> io::Result<()> {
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
