//! Where a node listens, and the handshake with each stranger who calls.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;

use super::address::{BusAddress, LOCAL_SCHEME, PATIENCE_WITH_A_HOST, socket_name};
use super::format::SERVICE;
use super::format::greeting::Greeting;
use super::link::{PeerLink, TIME_TO_START};
use super::node::Node;
use super::options::Transport;
use crate::error::Doing;
use crate::net::handshake::{Server, ServerStep};
use crate::net::{local, random_hex, stream, tcp};
use crate::{Deadline, Kind, Result};

pub enum Door {
    Local(UnixListener),
    Tcp(TcpListener),
}

#[derive(Default)]
pub struct Doors {
    pub doors: Vec<Door>,
    /// Empty if there is no local door.
    pub local_name: String,
    /// What to give a peer; empty if there is no door.
    pub address: String,
}

impl Doors {
    /// A TCP door has a local one beside it, to which the handshake leads callers on this host.
    pub fn open(place: &BusAddress, transport: Transport) -> Result<Self> {
        let mut this = Self::default();
        if transport.allows(Transport::Local) {
            this.local_name = match place {
                BusAddress::Local(name) if !name.is_empty() => name.clone(),
                _ => random_hex()?,
            };
            this.doors.push(Door::Local(local::listen(&socket_name(&this.local_name))?));
            this.address = format!("{LOCAL_SCHEME}{}", this.local_name);
        }
        if let BusAddress::Tcp(address) = place {
            let listener = tcp::listen(address)?;
            this.address = listener.local_addr().doing("reading the bound address")?.to_string();
            this.doors.push(Door::Tcp(listener));
        }
        Ok(this)
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

impl Door {
    pub fn accept(&self, node: &Node) -> io::Result<Stranger> {
        let (socket, transport) = match self {
            Self::Local(listener) => {
                let stream = local::accept(listener)?;
                if !local::peer(&stream).is_ok_and(local::Peer::is_same_user) {
                    return Err(ErrorKind::ConnectionAborted.into());
                }
                (stream.into(), Transport::Local)
            }
            Self::Tcp(listener) => {
                let (stream, _) = tcp::accept(listener)?;
                tcp::detect_dead_host(&stream, PATIENCE_WITH_A_HOST)?;
                (stream.into(), Transport::Tcp)
            }
        };
        Ok(Stranger {
            socket,
            transport,
            handshake: Server::new(&SERVICE, node.token.clone()),
            message: Vec::new(),
            greet_by: Deadline::after(TIME_TO_START),
        })
    }
}

pub struct Stranger {
    pub socket: OwnedFd,
    transport: Transport,
    handshake: Server,
    message: Vec<u8>,
    pub greet_by: Deadline,
}

impl Stranger {
    /// Goes on with the handshake; `Some` once it has passed.
    pub fn receive(&mut self, node: &Node, scratch: &mut [u8]) -> Result<Option<Greeting>> {
        self.read_greeting(node, scratch).inspect_err(|why| {
            log::debug!("the bus turned a caller away: {why}");
            let _ = stream::send(&self.socket, &SERVICE.refusal(why));
            if why.kind == Kind::Invalid {
                node.members.lock().mismatch = Some(why.clone());
                node.changed.notify_all();
            }
        })
    }

    fn read_greeting(&mut self, node: &Node, scratch: &mut [u8]) -> Result<Option<Greeting>> {
        loop {
            let missing = SERVICE.message_len(&self.message)? - self.message.len();
            if missing > 0 {
                let wanted = missing.min(scratch.len());
                match stream::recv(&self.socket, &mut scratch[..wanted]) {
                    Ok(len @ 1..) => self.message.extend_from_slice(&scratch[..len]),
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                    _ => return Err(Kind::PeerLost.error("it hung up")),
                }
                continue;
            }
            match self.handshake.receive(&std::mem::take(&mut self.message))? {
                ServerStep::Send(challenge) => {
                    stream::send(&self.socket, &challenge).doing("answering a caller")?;
                }
                ServerStep::Greeted { greeting, .. } => {
                    let peer = Greeting::parse(&greeting)?;
                    return node.check_peer(&peer, None).map(|()| Some(peer));
                }
            }
        }
    }

    pub fn welcome(self, node: &Node, peer: Greeting) -> Result<PeerLink> {
        let welcome = self.handshake.welcome(&node.me.encode());
        PeerLink::new(node, self.socket, self.transport, peer, Some(welcome))
    }
}
