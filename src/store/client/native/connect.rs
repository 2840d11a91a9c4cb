//! Reaching a server and being admitted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use crate::error::Doing;
use crate::net::stream::Blocking;
use crate::net::{Address, Backoff, handshake, local, names, tcp};
use crate::store::client::backend::{GRACE, StoreOptions};
use crate::store::request::Welcome;
use crate::store::wire::native::{SERVICE, local_name};
use crate::{Deadline, Kind, Result, bail};

pub(super) struct Route {
    pub socket: OwnedFd,
    pub local_ip: IpAddr,
}

/// Retries whatever a server that is starting, crowded or short of descriptors might do.
pub(super) fn join(
    address: &Address,
    options: &StoreOptions,
    deadline: Deadline,
) -> Result<(Route, Welcome)> {
    if address.port() == 0 {
        bail!(Invalid, "address {address} has port 0: give the port that the server bound");
    }
    names::await_name(address, deadline, None)?;
    let greeting = options.claim().encode();
    let shake_hands = |route: &Route| {
        let (socket, deadline) = (route.socket.as_fd(), deadline.at_least(GRACE));
        let client = handshake::Client::new(&SERVICE, options.token.clone(), &greeting)?;
        Welcome::decode(&client.run(&Blocking { socket, deadline, cancel: None })?)
    };
    let mut backoff = Backoff::default();
    let mut telling = None;
    loop {
        let (error, retry) = match reach(address, options.tcp_only, deadline) {
            Err(error) if error.kind == Kind::Unreachable && options.has_listened => {
                bail!(PeerLost, "the store is lost: {error}")
            }
            Err(error) => (error.clone(), error.kind == Kind::Unreachable),
            Ok(route) => match shake_hands(&route) {
                Ok(welcome) => return Ok((route, welcome)),
                Err(error) => explain(error, address),
            },
        };
        if !retry || !backoff.pause(deadline, None) {
            // The last try has little time, so its silence says less than an earlier answer.
            return Err(telling.filter(|_| error.kind == Kind::Timeout).unwrap_or(error));
        }
        telling = Some(error).filter(|error| error.kind != Kind::Unreachable);
    }
}

/// A failed handshake in the user's terms, and whether another try may do better.
fn explain(error: crate::Error, address: &Address) -> (crate::Error, bool) {
    match error.kind {
        Kind::Timeout => {
            let message = format!(
                "{address} accepts connections but did not answer the handshake: \
                 it is not a pcoord store, or it is frozen"
            );
            (Kind::Timeout.error(message), true)
        }
        Kind::PeerLost => {
            let message = format!(
                "{address} accepts connections but is not a pcoord store: in the handshake, \
                 {error} (for PyTorch's, CuPy's or Redis's server, write torch://, cupy:// or redis://)"
            );
            (Kind::Protocol.error(message), true)
        }
        kind => (error.context(address), kind == Kind::Limit),
    }
}

fn reach(address: &Address, tcp_only: bool, deadline: Deadline) -> Result<Route> {
    let candidates = address.resolve(deadline)?;
    if !tcp_only && let Some(route) = candidates.iter().copied().find_map(reach_locally) {
        return Ok(route);
    }
    let stream = tcp::connect_among(address, candidates, deadline, None)?;
    let local_ip = stream.local_addr().doing("reading a socket's address")?.ip();
    Ok(Route { socket: stream.into(), local_ip })
}

/// The Unix socket of the server that a TCP connection to `target` would reach, if it is on this host.
fn reach_locally(target: SocketAddr) -> Option<Route> {
    let (any, loopback): (IpAddr, IpAddr) = match target {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
    };
    let connect = |bound| local::connect_once(&local_name(bound)).ok();
    let stream = connect(target)
        .or_else(|| is_own(target, any).then(|| connect((any, target.port()).into()))?)?;
    // Anyone can take such a name, so another user's is not believed.
    if !local::peer(&stream).ok()?.is_same_user() {
        return None;
    }
    let local_ip = if target.ip() == any { loopback } else { target.ip() };
    Some(Route { socket: stream.into(), local_ip })
}

/// The route to one of this host's own addresses starts from that address. No packet is sent.
fn is_own(target: SocketAddr, any: IpAddr) -> bool {
    let source = || {
        let probe = UdpSocket::bind((any, 0))?;
        probe.connect(target)?;
        probe.local_addr()
    };
    target.ip().is_loopback() || source().is_ok_and(|source| source.ip() == target.ip())
}
