//! Where a node listens or calls: `shm://NAME` or `HOST:PORT`.

use std::time::Duration;

use super::options::Transport;
use crate::error::Doing;
use crate::net::{Address, Listener, local, names, random_hex, tcp};
use crate::text::quoted;
use crate::{Deadline, Result, bail};

const LOCAL_SCHEME: &str = "shm://";
const LONGEST_LOCAL_NAME: usize = 80;
/// How long a peer's host may be silent on an idle link that cannot be resumed.
pub const PATIENCE_WITH_A_HOST: Duration = Duration::from_secs(60);

pub fn socket_name(local_name: &str) -> String {
    format!("pcoord-bus/{local_name}")
}

#[derive(Clone, Debug)]
pub enum BusAddress {
    Local(String),
    Tcp(Address),
}

impl BusAddress {
    pub fn parse(text: &str, transport: Transport) -> Result<Self> {
        let Some(name) = text.trim().strip_prefix(LOCAL_SCHEME) else {
            return Address::parse(text).map(Self::Tcp);
        };
        if name.len() > LONGEST_LOCAL_NAME {
            let (shown, len) = (quoted(name), name.len());
            bail!(Limit, "the name {shown} has {len} bytes; the limit is {LONGEST_LOCAL_NAME}");
        }
        if transport == Transport::Tcp {
            bail!(Invalid, "address {} is local, but the transport is TCP", quoted(text));
        }
        Ok(Self::Local(name.to_owned()))
    }

    pub fn parse_peer(text: &str, transport: Transport) -> Result<Self> {
        match Self::parse(text, transport)? {
            Self::Local(name) if name.is_empty() => {
                bail!(Invalid, "address {} has no name", quoted(text))
            }
            Self::Tcp(address) if address.port() == 0 => {
                bail!(Invalid, "address {} has port 0, where nobody listens", quoted(text))
            }
            address => Ok(address),
        }
    }
}

#[derive(Default)]
pub struct Listeners {
    pub sockets: Vec<Listener>,
    /// Empty if there is no local listener.
    pub local_name: String,
    /// What to give a peer; empty if there is no listener.
    pub address: String,
}

impl Listeners {
    /// A TCP listener has a local one beside it, to which the handshake leads callers on this host.
    pub fn open(listen: &BusAddress, transport: Transport, deadline: Deadline) -> Result<Self> {
        let mut this = Self::default();
        if transport.allows(Transport::Local) {
            this.local_name = match listen {
                BusAddress::Local(name) if !name.is_empty() => name.clone(),
                _ => random_hex()?,
            };
            this.sockets.push(local::listen(&socket_name(&this.local_name))?.into());
            this.address = format!("{LOCAL_SCHEME}{}", this.local_name);
        }
        if let BusAddress::Tcp(address) = listen {
            let listener = names::listen(address, deadline, |text| log::warn!("{text}"))?;
            let bound =
                address.as_reported(listener.local_addr().doing("reading the bound address")?);
            this.address = bound.to_string();
            this.sockets.push(listener.into());
            if address.lacks_zone() {
                // VLANs share a link-local address, and a job does not know which one its ranks are on.
                let links = Address::from(bound).resolve(deadline)?;
                let others = links.into_iter().filter_map(|link| tcp::listen(&link.into()).ok());
                this.sockets.extend(others.map(Listener::from));
            }
        }
        Ok(this)
    }
}
