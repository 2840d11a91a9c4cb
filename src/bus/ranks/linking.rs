//! The work of linking a rank to every live neighbour.

use std::time::Duration;

use super::directory::Directory;
use super::news::{Feed, Going, News};
use crate::bus::address::BusAddress;
use crate::bus::dial::{self, ROUND_TRIP};
use crate::bus::event::{Event, EventKind};
use crate::bus::format::roster::Record;
use crate::bus::members::Members;
use crate::bus::node::Node;
use crate::bus::options::Transport;
use crate::bus::reactor::RunningNode;
use crate::net::{Address, Backoff};
use crate::text::numbered;
use crate::{Deadline, Error, Kind, Result, bail};

/// A neighbour that does not answer holds up the calls to the others for this long at first.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);

pub struct Linking<'a> {
    pub running: &'a RunningNode,
    pub directory: &'a mut Directory,
    pub feed: &'a Feed,
    pub missing: Vec<u32>,
    /// The latest call that failed.
    pub failure: Option<(u32, Error)>,
}

impl Linking<'_> {
    pub fn run(mut self, deadline: Deadline) -> Result<()> {
        let (mut backoff, mut patience) = (Backoff::default(), FIRST_PATIENCE);
        let mut must_call = true;
        loop {
            let read = self.feed.news.lock().next;
            if must_call || self.directory.next_look().expired() {
                must_call = !self.call_neighbours(deadline, &mut patience)?;
            }
            self.report_those_gone(deadline)?;
            let pause = if must_call { Deadline::after(backoff.next_pause()) } else { deadline };
            let pause = pause.min(self.directory.next_look());
            let mut members = self.running.node.members_when(pause.min(deadline), |members| {
                self.missing.retain(|rank| !is_accounted_for(members, *rank));
                let news = self.feed.news.lock();
                let has_news = news.next != read || news.end.is_some();
                self.missing.is_empty() || has_news || members.mismatch.is_some()
            })?;
            if self.missing.is_empty() {
                return Ok(());
            }
            members.mismatch.take().map_or(Ok(()), Err)?;
            drop(members);
            let ranks = numbered("rank", self.missing.iter().copied());
            if let Some(why) = &self.feed.news.lock().end {
                bail!(PeerLost, "{why}, while the bus waited for {ranks}");
            }
            match self.failure.take().filter(|(rank, _)| self.missing.contains(rank)) {
                _ if !deadline.expired() => {}
                Some((rank, why)) => {
                    bail!(Timeout, "no link to {ranks}; calling rank {rank}: {why}")
                }
                None => {
                    let hint = self.directory.hint_of_other_bus(&self.missing).unwrap_or_default();
                    bail!(Timeout, "{ranks} did not open the bus in time{hint}")
                }
            }
        }
    }

    /// False if a call must be repeated.
    fn call_neighbours(&mut self, deadline: Deadline, patience: &mut Duration) -> Result<bool> {
        let (node, mut all_answered) = (&self.running.node, true);
        let latest = self.directory.look_up(node.me.instance, deadline)?;
        for &rank in &self.missing {
            match latest.get(&rank) {
                Some(record) if record.has_left() => {
                    report_gone(node, rank, EventKind::Left, &format!("rank {rank} left"));
                }
                Some(record) => {
                    let limit = deadline.at_least(ROUND_TRIP).min(Deadline::after(*patience));
                    let Err(why) = call(self.running, record, limit) else { continue };
                    match why.kind {
                        Kind::Invalid | Kind::System | Kind::Limit | Kind::Closed => {
                            return Err(why);
                        }
                        _ if limit.expired() => *patience = patience.saturating_mul(2),
                        // The rank may have died, and its port may be somebody else's by now.
                        _ => {}
                    }
                    self.failure = Some((rank, why));
                    all_answered = false;
                    if deadline.expired() {
                        break;
                    }
                }
                None => {}
            }
        }
        Ok(all_answered)
    }

    fn report_those_gone(&mut self, deadline: Deadline) -> Result<()> {
        let node = &self.running.node;
        let members = node.members.lock();
        self.missing.retain(|rank| !is_accounted_for(&members, *rank));
        drop(members);
        let is_any_gone =
            |news: &News| self.missing.iter().any(|rank| news.gone.contains_key(rank));
        if !is_any_gone(&self.feed.news.lock()) {
            return Ok(());
        }
        // The news may be old: a loss, with the restart still to be read.
        self.feed.catch_up(deadline)?;
        for &rank in &self.missing {
            let going = self.feed.news.lock().gone.get(&rank).cloned();
            going.into_iter().for_each(|Going { kind, why }| report_gone(node, rank, kind, &why));
        }
        Ok(())
    }
}

fn is_accounted_for(members: &Members, rank: u32) -> bool {
    members.by_id.get(&rank).map_or(members.departed.contains(&rank), |it| it.is_settled())
}

/// Reports a neighbour that went before it was ever linked.
fn report_gone(node: &Node, rank: u32, kind: EventKind, text: &str) {
    let mut members = node.members.lock();
    if !members.by_id.contains_key(&rank) && members.departed.insert(rank) {
        node.inbox.lock().add_notice(Event::notice(kind, rank, text, 0));
    }
}

fn call(running: &RunningNode, record: &Record, deadline: Deadline) -> Result<()> {
    let (me, Record { rank, local_name, address, .. }) = (&running.node.me, record);
    if me.transport.allows(Transport::Local) && !local_name.is_empty() {
        match dial::call(running, &BusAddress::Local(local_name.clone()), deadline) {
            Err(why) if matches!(why.kind, Kind::Unreachable | Kind::Refused) => {
                if address.is_empty() {
                    return Err(why.context("the local transport is forced"));
                }
            }
            outcome => return outcome,
        }
    }
    if address.is_empty() {
        bail!(Invalid, "rank {rank} and rank {} force different transports", me.id);
    }
    dial::call(running, &BusAddress::Tcp(Address::parse(address)?), deadline)
}
