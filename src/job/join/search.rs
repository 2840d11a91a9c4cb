//! Finding the job's store among the addresses and ports where it may be.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::host::{HostRecord, RECORD_KEY, RECORD_VERSION, Site};
use crate::net::{Address, Backoff, tcp};
use crate::store::{MemberState, Store, StoreOptions};
use crate::text::{printable, quoted};
use crate::{Deadline, Error, Kind, Result, bail};

/// How long a silent address holds up the next. It doubles after each round that had one.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const MOST_PATIENCE: Duration = Duration::from_secs(8);
const TIME_FOR_A_LOOKUP: Duration = Duration::from_secs(15);

/// What the latest try at each address came to. A port of `None` stands for the whole host.
type Findings = BTreeMap<(String, Option<u16>), Error>;

/// The last try is often cut short, and must not hide what a store said before.
fn note(findings: &mut Findings, host: &str, address: SocketAddr, error: Error) {
    let key = (Address::from(address).host(), Some(address.port()));
    let is_name = matches!(Address::new(host, 0), Ok(Address::Named { .. }));
    let error = if is_name { error.context(host) } else { error };
    if error.kind != Kind::Timeout || findings.get(&key).is_none_or(|it| it.kind != Kind::Refused) {
        findings.insert(key, error);
    }
}

enum Probe {
    Ours(HostRecord),
    NotOurs(Error),
}

impl Site {
    /// Returns this rank's membership, and the address by which it reached the store.
    /// `hosts` are names or addresses, the likeliest first.
    pub fn search(&self, hosts: &[String], deadline: Deadline) -> Result<(Store, SocketAddr)> {
        let mut findings = Findings::new();
        let (mut patience, mut backoff) = (FIRST_PATIENCE, Backoff::default());
        let is_only_address = hosts.len() == 1 && self.ports.len() == 1;
        loop {
            let mut met_silence = false;
            for host in hosts {
                // In every round, since a name may appear or move. Only the last holds up no other.
                let time = if Some(host) == hosts.last() { TIME_FOR_A_LOOKUP } else { patience };
                let limit = deadline.min(Deadline::after(time));
                let addresses = Address::new(host, 0).and_then(|address| address.resolve(limit));
                met_silence |= limit.expired();
                match &addresses {
                    Ok(_) => findings.remove(&(host.clone(), None)),
                    Err(error) => findings.insert((host.clone(), None), error.clone()),
                };
                for mut address in addresses.unwrap_or_default() {
                    for &port in &self.ports {
                        address.set_port(port);
                        let limit = deadline.min(Deadline::after(patience));
                        let error = match self.probe(address, is_only_address, limit)? {
                            Probe::Ours(record) => return self.enter(address, record, deadline),
                            Probe::NotOurs(error) => error,
                        };
                        met_silence |= limit.expired();
                        let is_unrouted = error.kind == Kind::Unreachable && limit.expired();
                        note(&mut findings, host, address, error);
                        if is_unrouted {
                            break;
                        }
                    }
                }
            }
            if met_silence {
                patience = (patience * 2).min(MOST_PATIENCE);
            }
            if !backoff.pause(deadline, None) {
                return Err(self.summarise(&findings));
            }
        }
    }

    /// Looks before it claims a rank, which another job's store would hold against that job.
    fn probe(&self, address: SocketAddr, is_only_address: bool, limit: Deadline) -> Result<Probe> {
        let token = self.member.token.clone();
        let observer = StoreOptions { token, ..StoreOptions::default() };
        // A store's client would wait out its deadline on a closed port.
        let outcome = tcp::connect_once(&address.into(), limit, None).map(drop).and_then(|()| {
            let store = Store::connect(&address.to_string(), &observer, limit)?;
            Ok((store.try_get(RECORD_KEY, limit)?, store))
        });
        let (record, store) = match outcome {
            Ok(found) => found,
            Err(error) if error.kind == Kind::System => return Err(error),
            Err(error) if error.kind == Kind::Refused && is_only_address => return Err(error),
            Err(error) => return Ok(Probe::NotOurs(error)),
        };
        let record = record.and_then(|record| serde_json::from_slice::<HostRecord>(&record).ok());
        let whose = match record.filter(|record| record.version == RECORD_VERSION) {
            None => "is not one that a rank serves (PCOORD_STORE can name such a store)".to_owned(),
            Some(record) if record.identity != self.identity => {
                let (theirs, ours) = (quoted(record.identity), quoted(&self.identity));
                format!("is that of the job {theirs}, not {ours}")
            }
            Some(record) if record.open => return Ok(Probe::Ours(record)),
            Some(record) => {
                self.refuse_if_rank_is_held(&store, address, limit)?;
                format!("is that of an earlier run, served by {}", printable(record.hosted_by))
            }
        };
        Ok(Probe::NotOurs(Kind::Refused.error(format!("the store at {address} {whose}"))))
    }

    fn refuse_if_rank_is_held(
        &self,
        store: &Store,
        address: SocketAddr,
        limit: Deadline,
    ) -> Result<()> {
        let own = self.member.claim();
        match store.member(own.rank, limit) {
            Ok(holder) if holder.state == MemberState::Connected => bail!(
                Refused,
                "the job at {address} has formed with host {}, pid {} as rank {}, so host {}, pid {} \
                 cannot be that rank",
                printable(&holder.host),
                holder.pid,
                own.rank,
                printable(&own.host),
                own.pid
            ),
            _ => Ok(()),
        }
    }

    fn enter(
        &self,
        mut address: SocketAddr,
        record: HostRecord,
        deadline: Deadline,
    ) -> Result<(Store, SocketAddr)> {
        if let Some(preferred) = record.preferred.filter(|&ip| ip != address.ip()) {
            // Without the zone, since it may be on another link.
            address = SocketAddr::new(preferred, address.port());
        }
        let hosted_by = Some(printable(record.hosted_by));
        let member = StoreOptions { hosted_by, ..self.member.clone() };
        // The store was there a moment ago, so it is not worth waiting for without end.
        let limit = deadline.min(Deadline::after(super::TIME_TO_REACH_A_LIVE_STORE));
        Ok((Store::connect(&address.to_string(), &member, limit)?, address))
    }

    /// Every listener that was not ours, and one closed port for each address.
    fn summarise(&self, findings: &Findings) -> Error {
        let is_listener = |error: &Error| error.kind != Kind::Unreachable;
        let told = findings.iter().filter(|((_, port), error)| {
            is_listener(error) || port.is_none_or(|port| port == self.ports[0])
        });
        let mut reasons: Vec<_> = told.map(|(_, error)| error.message.clone()).collect();
        if self.ports.len() > 1 {
            reasons.push(format!("the ports to try were {:?}", self.ports));
        }
        let listener = findings.values().find(|error| is_listener(error));
        listener.map_or(Kind::Unreachable, |error| error.kind).error(reasons.join("; "))
    }
}
