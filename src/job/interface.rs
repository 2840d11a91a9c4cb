//! Which of this host's addresses to offer to the other ranks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

use crate::error::Doing;
use crate::net::tcp;
use crate::text::quoted;
use crate::{Kind, Result};

pub const VARIABLE: &str = "PCOORD_INTERFACE";

/// Bridges for containers and virtual machines, which often have the same address on every host.
const HOST_ONLY_PREFIXES: [&str; 9] =
    ["docker", "br-", "virbr", "veth", "cni", "flannel", "podman", "lxcbr", "kube-"];

#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    prefix_len: u32,
}

impl Interface {
    fn is_host_only(&self) -> bool {
        HOST_ONLY_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
            || matches!(self.ip, IpAddr::V4(ip) if ip.is_link_local())
    }

    /// Nearly every interface has such an address, which reaches no further than its own link.
    fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// Whether it has this address, with or without a zone, or is in this subnet.
    fn is_within(&self, choice: &str) -> bool {
        let (choice, zone) = choice.split_once('%').map_or((choice, None), |(a, b)| (a, Some(b)));
        let is_zone = |zone: &str| {
            zone == self.name || if_nametoindex(&*self.name).is_ok_and(|n| zone.parse() == Ok(n))
        };
        parse_subnet(choice).is_some_and(|(network, len)| in_subnet(self.ip, network, len))
            && zone.is_none_or(is_zone)
    }
}

/// The addresses of this host's interfaces that are up, the most promising first.
#[derive(Clone, Debug)]
pub struct Interfaces(Vec<Interface>);

impl Interfaces {
    pub fn of_this_host() -> Result<Self> {
        let entries = nix::ifaddrs::getifaddrs().doing("listing the network interfaces")?;
        let up = entries.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
        let interfaces = up.filter_map(|entry| {
            let (ip, mask) = (ip_of(&entry.address?)?, ip_of(&entry.netmask?)?);
            Some(Interface { name: entry.interface_name, ip, prefix_len: bits(mask).count_ones() })
        });
        let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
        Ok(Self::ranked(interfaces.collect(), &routes))
    }

    fn ranked(mut interfaces: Vec<Interface>, routes: &str) -> Self {
        let has_default_route = |name: &str| {
            routes.lines().any(|route| route.split_whitespace().take(2).eq([name, "00000000"]))
        };
        interfaces.sort_by_key(|each @ Interface { name, ip, .. }| {
            let reach = (ip.is_loopback(), each.is_host_only(), each.is_link_local());
            (reach, ip.is_ipv6(), !has_default_route(name))
        });
        Self(interfaces)
    }

    /// Those that another host might reach; a link-local one only for want of better.
    pub fn outward(&self) -> impl Iterator<Item = &Interface> {
        let all = || self.0.iter().filter(|each| !each.ip.is_loopback());
        let has_better = move |than: &Interface| {
            all().any(|it| !it.is_link_local() && (it.name == than.name || !it.is_host_only()))
        };
        all().filter(move |each| !each.is_link_local() || !has_better(each))
    }

    /// Whether it is link-local and on several links, as with VLANs. A socket can bind only one.
    pub fn is_ambiguous(&self, ip: IpAddr) -> bool {
        self.0.iter().filter(|each| each.ip == ip && each.is_link_local()).count() > 1
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|each| each.ip == ip)
    }

    pub fn loopback(&self) -> IpAddr {
        let found = self.0.iter().map(|each| each.ip).find(IpAddr::is_loopback);
        found.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The address to bind in order to listen on all that are outward.
    pub fn wildcard(&self, needs_ipv6: bool) -> IpAddr {
        let any = |ipv6| self.outward().any(|each| each.ip.is_ipv6() == ipv6);
        let needs_ipv6 = needs_ipv6 && self.0.iter().any(Interface::is_link_local);
        if (needs_ipv6 || any(true)) && (!any(false) || tcp::is_dual_stack()) {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        }
    }

    /// Puts first those of a peer's addresses that are on one of our own networks.
    pub fn sort_by_nearness(&self, addresses: &mut [IpAddr]) {
        addresses.sort_by_key(|&ip| {
            !self.0.iter().any(|own| own.ip != ip && in_subnet(ip, own.ip, own.prefix_len))
        });
    }

    /// The first match of a comma-separated list of interface names, addresses and subnets.
    pub fn select(&self, choices: &str) -> Result<IpAddr> {
        let find = |matches: fn(&Interface, &str) -> bool| {
            let mut choices = choices.split(',').map(str::trim);
            choices.find_map(|choice| self.0.iter().find(|each| matches(each, choice)))
        };
        // An interface with only a link-local address is often one that nobody has set up.
        let found =
            find(|it, choice| it.is_within(choice) || it.name == choice && !it.is_link_local())
                .or_else(|| find(|it, choice| it.name == choice));
        found.map(|each| each.ip).ok_or_else(|| {
            let all: Vec<_> =
                self.0.iter().map(|each| format!("{} {}", each.name, each.ip)).collect();
            Kind::Invalid.error(format!(
                "{VARIABLE}={} matches no interface of this host, which has {}",
                quoted(choices),
                if all.is_empty() { "none that is up".to_owned() } else { all.join(", ") }
            ))
        })
    }
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
    ipv4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}

/// Aligned to the left, so that a prefix length means the same in both families.
fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

fn in_subnet(ip: IpAddr, network: IpAddr, prefix_len: u32) -> bool {
    ip.is_ipv4() == network.is_ipv4() && (bits(ip) ^ bits(network)).leading_zeros() >= prefix_len
}

fn parse_subnet(text: &str) -> Option<(IpAddr, u32)> {
    let (network, prefix_len) = text.split_once('/').unwrap_or((text, "128"));
    Some((network.parse().ok()?, prefix_len.parse().ok()?))
}

/// The address to give peers: the user's choice, or else one that has been seen to work.
pub fn host_ip(
    chosen: Option<IpAddr>,
    toward_store: IpAddr,
    is_one_node: bool,
    proven: Option<IpAddr>,
) -> Result<IpAddr> {
    match chosen {
        Some(ip) => Ok(ip),
        None if is_one_node && toward_store.is_loopback() => Ok(toward_store),
        None if is_one_node => Ok(Ipv4Addr::LOCALHOST.into()),
        None => {
            let interfaces = Interfaces::of_this_host()?;
            let mut candidates = [proven, Some(toward_store)]
                .into_iter()
                .flatten()
                .chain(interfaces.outward().map(|each| each.ip));
            let usable = candidates.find(|&ip| !ip.is_loopback() && interfaces.has(ip));
            Ok(usable.unwrap_or(interfaces.loopback()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn gpu_node() -> Interfaces {
        host_with([
            ("lo", "127.0.0.1", 8),
            ("docker0", "172.17.0.1", 16),
            ("ib0", "fe80::1", 64),
            ("ib0", "fd00::5", 64),
            ("ib0", "10.1.0.5", 16),
            ("ib1", "fe80::2", 64),
            ("eth0", "192.168.0.5", 24),
        ])
    }

    fn host_with<const N: usize>(interfaces: [(&str, &str, u32); N]) -> Interfaces {
        let interfaces = interfaces.map(|(name, text, prefix_len)| Interface {
            name: name.into(),
            ip: ip(text),
            prefix_len,
        });
        Interfaces::ranked(interfaces.into(), "ib0\t0000010A\t0\neth0\t00000000\t0100A8C0\n")
    }

    #[test]
    fn the_default_route_comes_first_and_container_bridges_last() {
        let offered: Vec<_> = gpu_node().outward().map(|each| each.ip.to_string()).collect();
        assert_eq!(offered, ["192.168.0.5", "10.1.0.5", "fd00::5", "172.17.0.1"]);
    }

    #[test]
    fn a_link_local_address_is_offered_by_a_host_that_has_only_bridges_besides() {
        let host = host_with([
            ("docker0", "172.17.0.1", 16),
            ("docker0", "fe80::d", 64),
            ("eth0", "fe80::1", 64),
        ]);
        let offered: Vec<_> = host.outward().map(|each| each.ip).collect();
        assert_eq!(offered, ["fe80::1", "172.17.0.1"].map(ip));
    }

    #[test]
    fn a_shared_network_is_tried_first_unless_the_address_is_also_ours() {
        let mut addresses = ["172.17.0.1", "198.51.100.1", "10.1.9.9"].map(ip);
        gpu_node().sort_by_nearness(&mut addresses);
        assert_eq!(addresses, ["10.1.9.9", "172.17.0.1", "198.51.100.1"].map(ip));
    }

    #[test]
    fn the_variable_takes_names_addresses_and_subnets() {
        for (choices, expected) in [
            ("ib0", "10.1.0.5"),
            ("bond0, eth0", "192.168.0.5"),
            ("fd00::5", "fd00::5"),
            ("10.0.0.0/8", "10.1.0.5"),
            ("lo", "127.0.0.1"),
            ("ib1", "fe80::2"),
            ("ib1,eth0", "192.168.0.5"),
            ("fe80::/10,eth0", "fe80::1"),
            ("fe80::2%ib0,fe80::1%ib0", "fe80::1"),
        ] {
            assert_eq!(gpu_node().select(choices).unwrap(), ip(expected));
        }
        let error = gpu_node().select("10.1.0.6").unwrap_err();
        assert!(error.message.contains(VARIABLE) && error.message.contains("ib0 10.1.0.5"));
    }
}
