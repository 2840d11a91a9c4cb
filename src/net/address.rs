//! `HOST:PORT`, where the host is an IPv4 address, a bracketed IPv6 address or a name.
//!
//! An IPv6 address may have a zone, as in `[fe80::1%eth0]:80`. A zone means something only on its own
//! host, so an address for another host is sent without it, and is then tried on each link.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::time::Duration;

use crate::error::Doing;
use crate::text::quoted;
use crate::{Deadline, Kind, Result, bail, sys};

const LONGEST_NAME: usize = 253;
/// Lets a call that does not wait still use a name from `/etc/hosts`.
const LEAST_LOOKUP_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Numeric(SocketAddr),
    Named { host: String, port: u16 },
}

impl Address {
    /// Never asks the resolver.
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = |why: &str| Kind::Invalid.error(format!("address {} {why}", quoted(text)));
        let trimmed = text.trim();
        if let Ok(numeric) = trimmed.parse() {
            return Ok(Self::Numeric(numeric));
        }
        if let Some((scheme, _)) = trimmed.split_once("://") {
            // The rest may hold a password.
            bail!(Invalid, "address has the scheme {}, which cannot be used here", quoted(scheme));
        }
        let Some((host, port)) = trimmed.rsplit_once(':').filter(|_| !trimmed.ends_with(']'))
        else {
            return Err(malformed("has no port: write HOST:PORT"));
        };
        let Some(port) = port.parse().ok().filter(|_| !port.starts_with('+')) else {
            return Err(malformed("needs a port from 0 to 65535"));
        };
        if host.starts_with('[') && host.contains('%') {
            return Self::new(host, port);
        }
        if host.contains([':', '[', ']']) {
            return Err(malformed("is malformed: write an IPv6 address as [::1]:PORT"));
        }
        Self::new(host, port).map_err(|_| match host {
            "" => {
                malformed("has no host: write 127.0.0.1:PORT, or 0.0.0.0:PORT for all interfaces")
            }
            _ => malformed("has a host that is neither an IP address nor a name"),
        })
    }

    /// From a separate host and port, as launchers give them. IPv6 needs no brackets here.
    pub fn new(host: &str, port: u16) -> Result<Self> {
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Ok(Self::Numeric((ip, port).into()));
        }
        if let Some((ip, zone)) = bare.split_once('%')
            && let Ok(ip) = ip.parse()
        {
            let Ok(zone) = zone.parse().or_else(|_| nix::net::if_::if_nametoindex(zone)) else {
                bail!(Invalid, "the zone of {} is not an interface of this host", quoted(host));
            };
            return Ok(Self::Numeric(SocketAddrV6::new(ip, port, 0, zone).into()));
        }
        let is_name = host.len() <= LONGEST_NAME
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
            && !host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if !is_name {
            bail!(Invalid, "host {} is neither an IP address nor a name", quoted(host));
        }
        Ok(Self::Named { host: host.to_owned(), port })
    }

    /// Without brackets, and with the zone.
    pub fn host(&self) -> String {
        match (self, self.zone()) {
            (Self::Numeric(address), Some(zone)) => format!("{}%{zone}", address.ip()),
            (Self::Numeric(address), None) => address.ip().to_string(),
            (Self::Named { host, .. }, _) => host.clone(),
        }
    }

    pub fn zone(&self) -> Option<u32> {
        let Self::Numeric(SocketAddr::V6(address)) = self else { return None };
        Some(address.scope_id()).filter(|&zone| zone != 0)
    }

    /// Whether it is link-local and does not say on which link.
    pub fn lacks_zone(&self) -> bool {
        matches!(self, Self::Numeric(SocketAddr::V6(it)) if it.ip().is_unicast_link_local())
            && self.zone().is_none()
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Numeric(address) => address.port(),
            Self::Named { port, .. } => *port,
        }
    }

    /// What a listener on this address reports. It has a zone only if the user gave one.
    pub fn as_reported(&self, bound: SocketAddr) -> SocketAddr {
        match self.zone() {
            Some(_) => bound,
            None => SocketAddr::new(bound.ip(), bound.port()),
        }
    }

    /// Every address of the host; at least one. A failure is `Unreachable`.
    pub fn resolve(&self, deadline: Deadline) -> Result<Vec<SocketAddr>> {
        let (host, port) = match self {
            Self::Numeric(address) => return with_zones(vec![*address]),
            Self::Named { host, port } => (host, *port),
        };
        // getaddrinfo takes no deadline, so a thread that we can abandon waits for it.
        let (sender, receiver) = std::sync::mpsc::channel();
        let name = host.clone();
        sys::thread::spawn("pcoord-resolve", move || {
            let _ = sender.send((name, port).to_socket_addrs().map(Vec::from_iter));
        })?;
        let answer = match deadline.at_least(LEAST_LOOKUP_TIME).remaining() {
            Some(left) => receiver.recv_timeout(left).ok(),
            None => receiver.recv().ok(),
        };
        match answer {
            Some(Ok(addresses)) if !addresses.is_empty() => with_zones(addresses),
            Some(Ok(_)) => bail!(Unreachable, "the name {host} has no address"),
            Some(Err(cause)) => bail!(Unreachable, "the name {host} is not known ({cause})"),
            None => bail!(Unreachable, "the look-up of the name {host} got no answer in time"),
        }
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Replaces each link-local address that has no zone by one for each of this host's links.
fn with_zones(addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>> {
    let mut complete = Vec::new();
    for address in addresses {
        match address {
            SocketAddr::V6(it) if Address::from(address).lacks_zone() => {
                let on_link = |zone| SocketAddrV6::new(*it.ip(), it.port(), 0, zone).into();
                complete.extend(zones()?.into_iter().map::<SocketAddr, _>(on_link));
            }
            _ => complete.push(address),
        }
    }
    if complete.is_empty() {
        bail!(Unreachable, "the address is link-local, and this host has no link with IPv6");
    }
    Ok(complete)
}

fn zones() -> Result<BTreeSet<u32>> {
    let entries = nix::ifaddrs::getifaddrs().doing("listing the network interfaces")?;
    let ipv6 = entries.filter_map(|entry| entry.address?.as_sockaddr_in6().copied());
    Ok(ipv6.filter(|it| it.ip().is_unicast_link_local()).map(|it| it.scope_id()).collect())
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Numeric(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numeric(address) => address.fmt(out),
            Self::Named { host, port } => write!(out, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_and_names_round_trip() {
        for text in ["127.0.0.1:0", "[::1]:29500", "[fe80::1%2]:1", "job-0.my_svc.local:65535"] {
            assert_eq!(Address::parse(text).unwrap().to_string(), text);
        }
        assert_eq!(Address::new("::1", 5).unwrap(), Address::parse(" [::1]:5\r\n").unwrap());
    }

    #[test]
    fn a_zone_is_an_interfaces_name_or_number() {
        let by_name = Address::parse("[fe80::1%lo]:5").unwrap();
        assert_eq!(by_name.host(), "fe80::1%1");
        assert_eq!(Address::new("fe80::1%lo", 5).unwrap(), by_name);
        assert_eq!(Address::new(&by_name.host(), 5).unwrap(), by_name);
    }

    #[test]
    fn a_malformed_address_says_what_is_wrong() {
        for (text, why) in [
            ("", "no port"),
            ("host", "no port"),
            ("[::1]", "no port"),
            ("host:", "0 to 65535"),
            ("host:65536", "0 to 65535"),
            (":80", "no host"),
            ("::1:80", "[::1]:PORT"),
            ("[nonsense]:80", "[::1]:PORT"),
            ("[fe80::1%absent0]:80", "not an interface"),
            ("fe80::1%lo:80", "[::1]:PORT"),
            ("300.1.1.1:80", "neither"),
            ("a b:80", "neither"),
            ("http://user:secret@host:80", "scheme \"http\""),
        ] {
            let error = Address::parse(text).unwrap_err();
            assert_eq!(error.kind, Kind::Invalid);
            assert!(error.message.contains(why) && !error.message.contains("secret"), "{error}");
        }
    }

    #[test]
    fn localhost_resolves_to_loopback() {
        let addresses = Address::parse("localhost:7").unwrap().resolve(Deadline::Never).unwrap();
        assert!(addresses.iter().all(|address| address.ip().is_loopback() && address.port() == 7));
    }
}
