//! Calling another node, on the caller's own thread.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::address::{BusAddress, PATIENCE_WITH_A_HOST, socket_name};
use super::format::SERVICE;
use super::format::greeting::{Greeting, Purpose};
use super::link::PeerLink;
use super::members::Members;
use super::node::Node;
use super::options::Transport;
use super::reactor::RunningNode;
use crate::error::Doing;
use crate::net::handshake::Client;
use crate::net::stream::Blocking;
use crate::net::{Backoff, local, names, tcp};
use crate::text::quoted;
use crate::{Deadline, Kind, Result, bail};

/// What a call that does not wait is given for an exchange with a peer.
pub const ROUND_TRIP: Duration = Duration::from_millis(250);

/// Retries until the deadline, since a node may start before the one that it attaches to.
pub fn attach(running: &RunningNode, target: &BusAddress, deadline: Deadline) -> Result<()> {
    let (node, mut backoff) = (&running.node, Backoff::default());
    if let BusAddress::Tcp(address) = target {
        names::await_name(address, deadline, Some(node.closed.as_fd()))?;
    }
    loop {
        let why = match call(running, target, deadline.at_least(ROUND_TRIP)) {
            Err(why) if matches!(why.kind, Kind::Unreachable | Kind::PeerLost) => why,
            outcome => return outcome,
        };
        if !backoff.pause(deadline, Some(node.closed.as_fd())) {
            node.check_open()?;
            return Err(Kind::Unreachable.error(why.to_string()));
        }
    }
}

/// One attempt to link. When it succeeds, each side has the other's subscriptions in force.
pub fn call(running: &RunningNode, target: &BusAddress, deadline: Deadline) -> Result<()> {
    let node = &running.node;
    node.check_open()?;
    let (socket, address, peer) = connect(node, target, deadline)?;
    let transport = address.map_or(Transport::Local, |_| Transport::Tcp);
    node.check_peer(&peer, Some(transport))?;
    let (noun, id, instance) = (node.noun, peer.id, peer.instance);
    // The peer may call us meanwhile, and that link serves as well as ours.
    let is_settled = |members: &Members| {
        let wire = members.by_id.get(&id).filter(|wire| wire.peer.instance == instance);
        wire.map(|wire| wire.is_settled())
    };
    if is_settled(&node.members.lock()) == Some(true) {
        return Ok(());
    }
    let mut link = PeerLink::new(node, socket, transport, peer, None)?;
    link.address = address;
    let wire = link.wire.clone();
    running.add(link);
    let outcome = |members: &Members| match is_settled(members) {
        Some(true) => Some(Ok(())),
        _ if wire.is_settled() => Some(Ok(())),
        None if wire.has_ended.load(Acquire) => {
            Some(Err(wire.fault.get().cloned().unwrap_or_else(|| Kind::PeerLost.error("it left"))))
        }
        _ => None,
    };
    let is_over = |members: &Members| {
        outcome(members).is_some_and(|outcome| outcome.is_err() || !wire.awaits_lifeline())
    };
    let members = node.members_when(deadline, is_over)?;
    outcome(&members).unwrap_or_else(|| {
        let why = Kind::Timeout.error(format!("{noun} {id} did not finish linking in time"));
        // A rank calls again. It may only have been suspended, and its peer must not lose it.
        if node.me.generation.is_none() {
            wire.sever(why.clone());
        }
        Err(why)
    })
}

/// Also returns the address that answered, unless the connection is local.
fn connect(
    node: &Node,
    target: &BusAddress,
    deadline: Deadline,
) -> Result<(OwnedFd, Option<SocketAddr>, Greeting)> {
    let address = match target {
        BusAddress::Tcp(address) => address,
        BusAddress::Local(name) => {
            let stream = local::connect_once(&socket_name(name))?;
            if !local::peer(&stream)?.is_same_user() {
                bail!(Refused, "the listener {} belongs to another user", quoted(name));
            }
            let peer = greet(node, &stream, deadline)?;
            return Ok((stream.into(), None, peer));
        }
    };
    let stream = tcp::connect_once(address, deadline, Some(node.closed.as_fd()))?;
    // A socket forgets this when it is reset.
    let Ok(address) = stream.peer_addr() else { bail!(Unreachable, "{address} hung up") };
    tcp::detect_dead_host(&stream, PATIENCE_WITH_A_HOST).doing("setting keep-alive")?;
    let peer = greet(node, &stream, deadline)?;
    if node.me.transport.allows(Transport::Local) && !peer.local_name.is_empty() {
        // The name is random, so it answers only on the peer's host.
        match connect(node, &BusAddress::Local(peer.local_name.clone()), deadline) {
            Err(why) if matches!(why.kind, Kind::Unreachable | Kind::Refused) => {}
            outcome => return outcome,
        }
    }
    Ok((stream.into(), Some(address), peer))
}

fn greet(node: &Node, socket: impl AsFd, deadline: Deadline) -> Result<Greeting> {
    let link = Blocking { socket: socket.as_fd(), deadline, cancel: Some(node.closed.as_fd()) };
    let handshake = Client::new(&SERVICE, node.token.clone(), &node.greeting(Purpose::Link))?;
    Greeting::parse(&handshake.run(&link)?)
}
