//! Where a node listens or calls: `shm://NAME` or `HOST:PORT`.

use std::time::Duration;

use super::options::Transport;
use crate::net::Address;
use crate::text::quoted;
use crate::{Result, bail};

pub const LOCAL_SCHEME: &str = "shm://";
const LONGEST_LOCAL_NAME: usize = 80;
/// How long a peer's host may be silent on an idle link before the peer is lost.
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
