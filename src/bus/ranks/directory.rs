//! The keys by which the ranks of one bus find each other. Their first byte, zero, hides them.
//!
//! Each rank appends where it listens to a roster, and calls the neighbours that came before it. A
//! restarted rank comes last, so it calls everybody. A star's leaves need one record of that roster,
//! so its centre keeps a copy under a key of its own.

use std::collections::HashMap;
use std::time::Duration;

use crate::bus::dial::ROUND_TRIP;
use crate::bus::format::greeting::Greeting;
use crate::bus::format::roster::{self, Record};
use crate::bus::options::Topology;
use crate::net::codec::{Reader, Writer};
use crate::store::Store;
use crate::text::quoted;
use crate::{Deadline, Result};

const MOST_RANKS_ASKED: usize = 64;

fn key(kind: &str, number: impl std::fmt::Display, name: &[u8]) -> Vec<u8> {
    [format!("\0bus/{kind}/{number}/").as_bytes(), name].concat()
}

/// Holds the instance of the rank's latest node that has left this bus. A peer whose link is down
/// looks here, since the roster grows with the job.
fn departure_key(node: &Greeting) -> Vec<u8> {
    key("left", node.id, &node.bus)
}

/// For each of these nodes, whether it has shut down.
pub fn have_left(store: &Store, nodes: &[&Greeting], deadline: Deadline) -> Result<Vec<bool>> {
    let keys: Vec<_> = nodes.iter().map(|node| departure_key(node)).collect();
    let latest = nodes.iter().zip(store.get_many(&keys, deadline)?);
    Ok(latest.map(|(node, held)| held.as_deref() == Some(&node.instance.to_le_bytes())).collect())
}

pub struct Directory {
    store: Store,
    rank: u32,
    world_size: u32,
    topology: Topology,
    name: Vec<u8>,
    /// The ranks' nth buses of a name belong together.
    pub nth: u64,
    /// When a leaf may next search the roster, and how long it waits after that.
    next_search: Deadline,
    pause: Duration,
    /// The count of all leaves' searches when this one began to wait.
    searches: Option<Option<Vec<u8>>>,
}

impl Directory {
    pub fn new(
        store: &Store,
        (rank, world_size): (u32, u32),
        (name, topology): (&[u8], Topology),
        deadline: Deadline,
    ) -> Result<Self> {
        // All of a rank's lives share one counter, so that restarts do not fill the store.
        let mut nth = 1;
        if let Some(count) = store.try_get(key("opened", rank, name), soon(deadline))? {
            let mut reader = Reader(&count);
            let (opened, counted_at) = (reader.u64()?, reader.u32()?);
            nth += if counted_at == store.restarts() { opened } else { 0 };
        }
        let (store, name, next_search) = (store.view("")?, name.to_vec(), Deadline::Never);
        let pause = deadline.remaining().map_or(ROUND_TRIP, |left| ROUND_TRIP.min(left / 2));
        Ok(Self {
            store,
            rank,
            world_size,
            topology,
            name,
            nth,
            next_search,
            pause,
            searches: None,
        })
    }

    fn key(&self, kind: &str) -> Vec<u8> {
        key(kind, self.nth, &self.name)
    }

    /// Left until an open has succeeded, so that one that failed can be repeated.
    pub fn count_as_opened(&self, deadline: Deadline) -> Result<()> {
        let mut count = Vec::new();
        count.u64(self.nth).u32(self.store.restarts());
        self.store.set(key("opened", self.rank, &self.name), &count, soon(deadline))
    }

    pub fn leave(&self, me: &Greeting, deadline: Deadline) -> Result<()> {
        self.publish(
            &Record { rank: me.id, instance: me.instance, ..Record::default() },
            deadline,
        )?;
        self.store.set(departure_key(me), &me.instance.to_le_bytes(), soon(deadline))
    }

    fn publish(&self, record: &Record, deadline: Deadline) -> Result<()> {
        self.store.append(self.key("roster"), &record.encode(), soon(deadline))?;
        if self.topology == Topology::Star && self.rank == 0 {
            self.store.set(self.key("centre"), &record.encode(), soon(deadline))?;
        }
        Ok(())
    }

    /// Publishes where this rank listens. A restarted one drops the records that have been replaced.
    pub fn enter(&self, listening: &Record, deadline: Deadline) -> Result<()> {
        let (store, roster) = (&self.store, self.key("roster"));
        store.set(key("opening", self.rank, b""), &self.name, soon(deadline))?;
        self.publish(listening, deadline)?;
        // Leaves share the cost: the one that may have doubled the roster reads it.
        let is_due = || -> Result<bool> {
            Ok(!self.topology.is_leaf(self.rank)
                || store.add(self.key("restarts"), 1, soon(deadline))? % i64::from(self.world_size)
                    == 0)
        };
        if store.restarts() > 0
            && is_due()?
            && let Some(all) = store.try_get(&roster, soon(deadline))?
        {
            // If another rank writes in between, this is left to a later restart.
            store.compare_set(&roster, Some(&all), &roster::latest_only(&all)?, soon(deadline))?;
        }
        Ok(())
    }

    /// By rank, the latest records of those that have left or are to be called by the node `instance`.
    pub fn look_up(&mut self, instance: u64, deadline: Deadline) -> Result<HashMap<u32, Record>> {
        if self.topology.is_leaf(self.rank) {
            return Ok(self.look_up_centre(deadline)?.into_iter().map(|it| (0, it)).collect());
        }
        let (mut latest, mut is_earlier) = (HashMap::new(), true);
        for record in self.whole_roster(deadline)? {
            is_earlier &= record.instance != instance;
            // A later leaf may have looked for the centre's copy before it was there.
            if is_earlier || record.has_left() || self.topology == Topology::Star {
                latest.insert(record.rank, record);
            } else {
                latest.remove(&record.rank);
            }
        }
        Ok(latest)
    }

    fn whole_roster(&self, deadline: Deadline) -> Result<Vec<Record>> {
        roster::parse(&self.store.try_get(self.key("roster"), soon(deadline))?.unwrap_or_default())
    }

    /// When to look up again even if nothing has happened.
    pub fn next_look(&self) -> Deadline {
        self.next_search
    }

    /// A centre of the first release makes no copy, and cannot be told from one that is late. So a
    /// leaf that waits searches the roster and makes the copy, unless another has searched meanwhile.
    fn look_up_centre(&mut self, deadline: Deadline) -> Result<Option<Record>> {
        let keys = [self.key("centre"), self.key("searches")];
        let mut values = self.store.get_many(&keys, soon(deadline))?;
        let (searches, copy) = (values.pop().flatten().map(Vec::from), values.pop().flatten());
        let known = copy.as_deref().map(roster::parse).transpose()?.and_then(|mut it| it.pop());
        if self.searches.is_some() && !self.next_search.expired() {
            return Ok(known);
        }
        self.next_search = Deadline::after(self.pause);
        self.pause = self.pause.saturating_mul(2);
        if self.searches.replace(searches.clone()).as_ref() != Some(&searches) {
            return Ok(known);
        }
        let count = searches.as_deref().map_or(Ok(0), |count| Reader(count).u64())?;
        let count = count.wrapping_add(1).to_le_bytes();
        if !self.store.compare_set(&keys[1], searches.as_deref(), &count, soon(deadline))?.0 {
            return Ok(known);
        }
        let found = self.whole_roster(deadline)?.into_iter().rfind(|record| record.rank == 0);
        // Such a centre would not replace the copy of its departure if it came back.
        if let Some(record) = found.as_ref().filter(|record| !record.has_left()) {
            self.store.compare_set(&keys[0], copy.as_deref(), &record.encode(), soon(deadline))?;
        }
        Ok(found)
    }

    /// Names a bus that a missing rank is opening and this one never has, as after a mistyped name.
    pub fn hint_of_other_bus(&self, missing: &[u32]) -> Option<String> {
        let deadline = Deadline::after(ROUND_TRIP);
        let asked = missing.iter().take(MOST_RANKS_ASKED);
        let keys: Vec<_> = asked.map(|rank| key("opening", rank, b"")).collect();
        let names = self.store.get_many(&keys, deadline).ok()?;
        let others = missing.iter().zip(names).filter_map(|(rank, name)| Some((rank, name?)));
        let others: Vec<_> = others.filter(|(_, name)| *name != self.name).collect();
        let keys: Vec<_> = others.iter().map(|(_, name)| key("opened", self.rank, name)).collect();
        let opened = self.store.get_many(&keys, deadline).ok()?;
        let ((rank, theirs), _) = others.iter().zip(opened).find(|(_, count)| count.is_none())?;
        let (ours, theirs) = (quoted(&self.name), quoted(theirs));
        Some(format!("; this bus is named {ours}, but rank {rank} opened one named {theirs}"))
    }
}

fn soon(deadline: Deadline) -> Deadline {
    deadline.at_least(ROUND_TRIP)
}
