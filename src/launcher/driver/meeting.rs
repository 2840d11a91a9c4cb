//! How a launcher finds the others: node 0 listens, and the rest call it until it answers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::connection::SERVICE;
use super::network::Network;
use crate::error::Doing;
use crate::launcher::clock::now;
use crate::launcher::config::{Cluster, Config};
use crate::launcher::hardware;
use crate::launcher::machines::message::{Greeting, Plan, Welcome};
use crate::launcher::machines::settings::Settings;
use crate::launcher::machines::{Node, agent};
use crate::launcher::mailbox::{Input, Mailbox};
use crate::net::stream::Blocking;
use crate::net::{self, Address, Backoff, Token, handshake, tcp};
use crate::sys::event::Event;
use crate::text::{malformed, printable};
use crate::{Deadline, Kind, Result};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// For one call, so that a host that was still booting is soon tried again.
const CALL_TIME: Duration = Duration::from_secs(5);

/// Finds out whether this is node 0, and begins to listen or to call.
pub fn begin(config: &Config, mailbox: &Mailbox) -> Result<(Node, Network)> {
    let host = nix::unistd::gethostname().doing("reading the host name")?;
    let cluster = config.cluster.as_ref();
    let greeting = Greeting {
        node: cluster.and_then(|cluster| cluster.node_rank),
        nodes: cluster.map_or(1, |cluster| cluster.nodes),
        ranks: config.ranks,
        host: printable(host.as_encoded_bytes()),
        pid: nix::unistd::getppid().as_raw() as u32,
        run_id: config.run_id.clone(),
    };
    let mut network = Network::default();
    if let Some(cluster) = cluster {
        match try_hosting(cluster)? {
            Some(listener) => {
                hardware::make_room_for(config.ranks, cluster.nodes);
                network.listen(listener, cluster.token.clone())?;
            }
            None => network.cancel = Some(call(cluster.clone(), &greeting, mailbox)?),
        }
    }
    let settings = Settings {
        rules: config.rules.clone(),
        greeting,
        join_timeout: cluster.map_or(Duration::MAX, |cluster| cluster.join_timeout),
        node_timeout: cluster.map(|cluster| cluster.node_timeout),
        meeting_point: cluster.map(|it| it.meeting_point.to_string()).unwrap_or_default(),
        run_id: config.run_id.clone().map_or_else(net::random_hex, Ok)?,
        seed: net::random_hex()?,
    };
    Ok((Node::new(settings, network.is_node_zero(), now()), network))
}

fn try_hosting(Cluster { node_rank, meeting_point, .. }: &Cluster) -> Result<Option<TcpListener>> {
    match node_rank {
        Some(0) => listen(meeting_point)
            .map(Some)
            .map_err(|it| it.context("listening for the other nodes")),
        None if is_ours(meeting_point) => Ok(listen(meeting_point).ok()),
        _ => Ok(None),
    }
}

/// The kernel knows our addresses under any name, where comparing host names would not.
fn is_ours(address: &Address) -> bool {
    Address::new(&address.host(), 0).and_then(|any_port| tcp::listen(&any_port)).is_ok()
}

/// Exactly the address, if it is a number of ours or "localhost". Any other name may mean something
/// else here than on the other nodes, and any other number is being forwarded to us.
fn listen(address: &Address) -> Result<TcpListener> {
    let exact = matches!(address, Address::Numeric(_)) || address.host() == "localhost";
    if exact && is_ours(address) {
        return tcp::listen(address);
    }
    let everywhere = |ip: IpAddr| tcp::listen(&SocketAddr::new(ip, address.port()).into());
    match tcp::is_dual_stack().then(|| everywhere(Ipv6Addr::UNSPECIFIED.into())) {
        Some(Ok(listener)) => Ok(listener),
        _ => everywhere(Ipv4Addr::UNSPECIFIED.into()),
    }
}

/// `MASTER_ADDR` in a job of one node, and where PyTorch's store listens. A name that only other
/// hosts could use is no reason to fail.
pub fn lone_master(config: &Config) -> (String, SocketAddr) {
    let wished = config.master_addr.as_ref().and_then(|name| {
        let listener = tcp::listen(&Address::new(name, 0).ok()?).ok()?;
        Some((name.clone(), listener.local_addr().ok()?.ip()))
    });
    let (name, ip) = wished.unwrap_or((LOOPBACK.to_string(), LOOPBACK));
    (name, SocketAddr::new(ip, config.master_port.unwrap_or(0)))
}

pub fn ranks_token(config: &Config, Plan { seed, .. }: &Plan) -> Result<Token> {
    let launchers = config.cluster.as_ref().and_then(|cluster| cluster.token.as_ref());
    let secret = launchers
        .map_or(seed.clone(), |token| hex::encode(token.prove(&[b"ranks", seed.as_bytes()])));
    Token::new(&secret).ok_or_else(|| Kind::Protocol.error("node 0 sent a plan with no seed"))
}

/// Calls node 0 on a thread, since a name look-up cannot be interrupted, until the event is set.
fn call(cluster: Cluster, greeting: &Greeting, mailbox: &Mailbox) -> Result<Arc<Event>> {
    let greeting = serde_json::to_vec(greeting).unwrap_or_default();
    let cancel = Arc::new(Event::new()?);
    let theirs = cancel.clone();
    mailbox.spawn("pcoord-call", move |mailbox| {
        let mut backoff = Backoff::default();
        loop {
            let error = match call_once(&cluster, &greeting, &theirs) {
                Ok((stream, welcome)) => break mailbox.post(Input::Connected(stream, welcome)),
                Err(error) => error,
            };
            let is_final =
                !matches!(error.kind, Kind::Unreachable | Kind::PeerLost | Kind::Timeout);
            mailbox.tell_agent(agent::Event::CallFailed { why: error.to_string(), is_final });
            if is_final || !backoff.pause(Deadline::Never, Some(theirs.as_fd())) {
                break;
            }
        }
    })?;
    Ok(cancel)
}

fn call_once(cluster: &Cluster, greeting: &[u8], cancel: &Event) -> Result<(TcpStream, Welcome)> {
    let cancel = Some(cancel.as_fd());
    let stream = tcp::connect_once(&cluster.meeting_point, Deadline::after(CALL_TIME), cancel)?;
    let client = handshake::Client::new(&SERVICE, cluster.token.clone(), greeting)?;
    let deadline = Deadline::after(CALL_TIME);
    let answer = client.run(&Blocking { socket: stream.as_fd(), deadline, cancel })?;
    let welcome = serde_json::from_slice(&answer)
        .map_err(|error| Kind::Protocol.error(malformed("welcome", &error)))?;
    Ok((stream, welcome))
}
