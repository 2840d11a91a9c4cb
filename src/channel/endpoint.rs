//! The three kinds of address, and listening on each.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use super::accept;
use super::admission::Admission;
use super::{DEFAULT_MAX_MESSAGE, EDITOR_PORT, Options};
use crate::error::Doing;
use crate::net::{self, Address};
use crate::text::quoted;
use crate::{Deadline, Kind, Result, bail};

const LONGEST_NAME: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Shm(String),
    Tcp(Address),
    Unity(Address),
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Some(name) = text.strip_prefix("shm://") {
            if name.len() > LONGEST_NAME || name.contains(char::is_control) {
                let name = quoted(name);
                bail!(
                    Invalid,
                    "address has the name {name}; use up to {LONGEST_NAME} printable bytes"
                );
            }
            return Ok(Self::Shm(name.to_owned()));
        }
        let Some(rest) = text.strip_prefix("unity://") else {
            return Address::parse(text).map(Self::Tcp).map_err(|error| {
                error.kind.error(format!(
                    "{error} (a channel is at shm://NAME, HOST:PORT or unity://HOST:PORT)"
                ))
            });
        };
        let port = rest.strip_prefix(':').unwrap_or(rest);
        Ok(Self::Unity(match rest {
            "" => Address::new("127.0.0.1", EDITOR_PORT)?,
            _ if port.bytes().all(|b| b.is_ascii_digit()) => {
                Address::parse(&format!("127.0.0.1:{port}"))?
            }
            _ => Address::parse(rest)?,
        }))
    }

    /// Adds the id to the port, or to the end of the name. An address that is left to us stays so.
    pub fn for_worker(&self, id: u32) -> Result<Self> {
        let shifted = |address: &Address| {
            let base = address.port();
            let Ok(port) = u16::try_from(u64::from(base) + if base == 0 { 0 } else { id.into() })
            else {
                bail!(Invalid, "base port {base} + worker_id {id} is over 65535");
            };
            let mut address = address.clone();
            match &mut address {
                Address::Numeric(numeric) => numeric.set_port(port),
                Address::Named { port: place, .. } => *place = port,
            }
            Ok(address)
        };
        Ok(match self {
            Self::Shm(name) if id != 0 && !name.is_empty() => {
                Self::parse(&format!("shm://{name}-{id}"))?
            }
            Self::Shm(_) => self.clone(),
            Self::Tcp(address) => Self::Tcp(shifted(address)?),
            Self::Unity(address) => Self::Unity(shifted(address)?),
        })
    }

    /// What to try when nobody connects to it.
    pub fn advice(&self) -> Option<String> {
        match self {
            #[cfg(feature = "unity")]
            Self::Unity(_) => Some(super::unity::proxy::advice()),
            _ => None,
        }
    }

    /// Returns the address that was bound, and what keeps it open.
    pub fn listen(
        &self,
        options: &Options,
        admission: &Arc<Admission>,
    ) -> Result<(String, Box<dyn Send>)> {
        let limit = options.max_message.unwrap_or(DEFAULT_MAX_MESSAGE);
        let open =
            |listener| accept::serve(listener, options.token.clone(), admission.clone(), limit);
        let (bound, listener) = match self.for_worker(options.worker_id)? {
            Self::Shm(name) => {
                let name = if name.is_empty() { net::random_hex()? } else { name };
                let listener = match net::local::listen(&socket_name(&name)) {
                    Err(error) if error.kind == Kind::AddressInUse => bail!(
                        AddressInUse,
                        "shm://{name} is in use by another trainer; shm:// alone picks a free name"
                    ),
                    listener => listener?,
                };
                (Self::Shm(name), open(listener.into())?)
            }
            Self::Tcp(address) => {
                let (listener, bound) = bind(&address, options.worker_id)?;
                (Self::Tcp(bound.into()), open(listener.into())?)
            }
            Self::Unity(_) if options.token.is_some() => {
                bail!(Unsupported, "ML-Agents has no authentication, so unity:// takes no token")
            }
            #[cfg(feature = "unity")]
            Self::Unity(address) => {
                let (listener, bound) = bind(&address, options.worker_id)?;
                (
                    Self::Unity(bound.into()),
                    super::unity::serve(listener, admission.clone(), limit)?,
                )
            }
            #[cfg(not(feature = "unity"))]
            Self::Unity(_) => {
                bail!(Unsupported, "pcoord was built without the cargo feature unity")
            }
        };
        Ok((bound.to_string(), listener))
    }
}

fn bind(address: &Address, worker_id: u32) -> Result<(TcpListener, SocketAddr)> {
    let listener = net::names::listen(address, Deadline::Never, |text| log::warn!("{text}"));
    let listener = listener.map_err(|error| match error.kind {
        Kind::AddressInUse => error.kind.error(format!(
            "{error} (base port {} + worker id {worker_id}); end the other run, or choose another \
             base port or worker id",
            u32::from(address.port()).saturating_sub(worker_id)
        )),
        _ => error,
    })?;
    let bound = listener.local_addr().doing("reading a listener's address")?;
    Ok((listener, address.as_reported(bound)))
}

/// The abstract socket behind `shm://NAME`.
pub fn socket_name(name: &str) -> String {
    format!("pcoord/channel/{name}")
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shm(name) => write!(out, "shm://{name}"),
            Self::Tcp(address) => address.fmt(out),
            Self::Unity(address) => write!(out, "unity://{address}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(text: &str, worker_id: u32) -> Result<String, Kind> {
        let endpoint = Endpoint::parse(text).and_then(|base| base.for_worker(worker_id));
        endpoint.map(|endpoint| endpoint.to_string()).map_err(|error| error.kind)
    }

    #[test]
    fn a_worker_id_moves_the_port_or_the_name() {
        for (text, id, expected) in [
            ("node7:5005", 3, "node7:5008"),
            ("[::1]:0", 3, "[::1]:0"),
            ("shm://run", 0, "shm://run"),
            ("shm://run", 3, "shm://run-3"),
            ("shm://", 3, "shm://"),
            ("unity://0.0.0.0:5005", 1, "unity://0.0.0.0:5006"),
        ] {
            assert_eq!(resolved(text, id).as_deref(), Ok(expected));
        }
        assert_eq!(resolved("node7:65535", 1), Err(Kind::Invalid));
        assert_eq!(resolved("node7:2", u32::MAX), Err(Kind::Invalid));
    }

    #[test]
    fn unity_is_on_loopback_unless_told_otherwise() {
        for (text, port) in [("unity://", 5004), ("unity://:7", 7), ("unity://7", 7)] {
            assert_eq!(resolved(text, 0), Ok(format!("unity://127.0.0.1:{port}")));
        }
    }

    #[test]
    fn other_addresses_are_invalid() {
        let long = format!("shm://{}", "x".repeat(65));
        for text in ["", "shm:/a", "shm://a\nb", &long, "unity://:", "unity://host", "zmq://a:1"] {
            assert_eq!(resolved(text, 0), Err(Kind::Invalid), "{text}");
        }
    }
}
