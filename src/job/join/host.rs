//! The store that one rank serves: where it is, and the record by which the others know it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::plan::{PORT, Plan};
use super::published::PublishedAddress;
use crate::job::detect::KnownAddress;
use crate::net::Token;
use crate::store::{Notice, Server, ServerOptions, Store, StoreOptions};
use crate::text::printable;
use crate::{Deadline, Error, Kind, Result};

/// The zero byte hides it from the job's listings.
pub const RECORD_KEY: &[u8] = b"\0pcoord/sign";
pub const RECORD_VERSION: u32 = 1;
pub const OUT_OF_TIME: &str = "it ran out of time to join";
/// Below the ephemeral ports, and clear of those of torchrun and of `pcoord run`.
const DERIVED_PORTS: Range<u16> = 10_300..20_000;
const DERIVED_PORT_COUNT: usize = 8;
const TIME_TO_REACH_OURSELVES: Duration = Duration::from_secs(30);
const TIME_TO_SAY_WHY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct HostRecord {
    pub version: u32,
    pub identity: String,
    /// False once every rank has joined.
    pub open: bool,
    pub hosted_by: String,
    /// Where the host wants its members, if it listens on more than that.
    pub preferred: Option<IpAddr>,
}

/// The host takes the first that is free, and the others try them all.
fn derived_ports(identity: &str) -> Vec<u16> {
    let digest = Sha256::digest(identity);
    let numbers =
        digest.chunks(4).map(|bytes| bytes.iter().fold(0, |n, &b| n << 8 | usize::from(b)));
    let ports = numbers.map(|number| DERIVED_PORTS.start + (number % DERIVED_PORTS.len()) as u16);
    ports.take(DERIVED_PORT_COUNT).collect()
}

/// What the rank that serves the store and those that search for it agree on.
pub struct Site {
    pub identity: String,
    pub ports: Vec<u16>,
    pub member: StoreOptions,
}

impl Site {
    pub fn known(plan: &Plan, known: &KnownAddress) -> Self {
        let fixed = plan.chosen_port.or(known.port);
        let ports = fixed.map_or_else(|| derived_ports(&plan.identity), |port| vec![port]);
        Self { identity: plan.identity.clone(), ports, member: plan.member(plan.token.clone()) }
    }

    pub fn published(plan: &Plan, published: &PublishedAddress) -> Self {
        let PublishedAddress { identity, secret, port, .. } = published;
        let ports = match plan.chosen_port {
            Some(chosen) => vec![chosen],
            // The others are for a later join, by when that port may be taken.
            None => [vec![*port], derived_ports(identity)].concat(),
        };
        let member = plan.member(plan.token.clone().or(Token::new(secret)));
        Self { identity: identity.clone(), ports, member }
    }
}

pub struct Host {
    pub server: Server,
    /// This rank's own membership.
    pub store: Store,
    record: HostRecord,
}

impl Host {
    pub fn start(plan: &Plan, site: Site, at: SocketAddr) -> Result<Self> {
        let (Site { identity, ports, member }, ip) = (site, at.ip());
        let warn = |notice: &Notice| {
            if let Notice::Warning(warning) = notice {
                log::warn!("{warning}");
            }
        };
        let options = ServerOptions {
            token: member.token.clone(),
            attempt: plan.placement.attempt,
            observer: Some(std::sync::Arc::new(warn)),
            ..ServerOptions::default()
        };
        let server = serve_on_first_free(at, &ports, &options)?;
        let mut own = server.local_addr();
        match own.ip() {
            ip if !ip.is_unspecified() => {}
            IpAddr::V4(_) => own.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => own.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        let store =
            Store::connect(&own.to_string(), &member, Deadline::after(TIME_TO_REACH_OURSELVES))?;
        let claim = member.claim();
        let name = printable(claim.host);
        let record = HostRecord {
            version: RECORD_VERSION,
            identity,
            open: true,
            hosted_by: format!("rank {} (host {name}, pid {})", claim.rank, claim.pid),
            preferred: plan
                .chosen_ip
                .filter(|chosen| ip.is_unspecified() && (ip.is_ipv6() || chosen.is_ipv4())),
        };
        log::info!("{} serves the job's store at {}", record.hosted_by, server.address());
        let host = Self { server, store, record };
        host.write_record()?;
        Ok(host)
    }

    fn write_record(&self) -> Result<()> {
        let record = serde_json::to_vec(&self.record).unwrap_or_default();
        self.store.set(RECORD_KEY, &record, Deadline::after(TIME_TO_REACH_OURSELVES))
    }

    /// Keeps the ranks of a later run, or of a later join, from claiming the ranks of those who go.
    pub fn mark_formed(&mut self) -> Result<()> {
        self.record.open = false;
        self.write_record()
    }

    /// Tells the ranks that have come why the job did not form, before the store goes.
    pub fn give_up(&self, why: &Error) {
        let soon = Deadline::after(TIME_TO_SAY_WHY);
        if why.kind == Kind::Timeout {
            let _ = self.store.abort(1, &format!("{OUT_OF_TIME}: {why}"), soon);
        }
        self.store.shutdown();
        self.server.shutdown(soon);
    }
}

fn serve_on_first_free(
    mut at: SocketAddr,
    ports: &[u16],
    options: &ServerOptions,
) -> Result<Server> {
    let mut taken = Vec::new();
    for &port in ports {
        at.set_port(port);
        let address = at.to_string();
        match Server::start(&address, options.clone()) {
            Err(error) if error.kind == Kind::AddressInUse => taken.push(address),
            outcome => return outcome,
        }
    }
    Err(Kind::AddressInUse.error(format!(
        "this rank must serve the job's store, but another listener has {}: \
         give all ranks a free port in {PORT}",
        taken.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_ports_never_change_between_releases() {
        let ports = [15447, 14164, 11339, 12188, 16317, 11009, 13853, 19603];
        assert_eq!(derived_ports("slurm/test/7.0/0"), ports);
        assert_ne!(derived_ports("slurm/test/7.0/0"), derived_ports("slurm/test/7.1/0"));
    }
}
