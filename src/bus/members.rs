//! Who is linked, and which of our subscriptions each of them has in force.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::format::control::Control;
use super::format::greeting::Greeting;
use super::pattern::MOST_PATTERNS;
use super::wire::Wire;
use crate::{Error, Result, bail};

#[derive(Default)]
pub struct Members {
    /// Peers to which we have sent our subscriptions.
    pub by_id: BTreeMap<u32, Arc<Wire>>,
    /// Peers that were linked once.
    pub departed: HashSet<u32>,
    /// A caller whose options rule out a link, so that waiting for it would be in vain.
    pub mismatch: Option<Error>,
    pub subscriptions: Subscriptions,
    /// While a job tells of its ranks: the number of the event in which each neighbour last went.
    pub goings: Option<HashMap<u32, u64>>,
}

impl Members {
    /// `None` if no job would say so.
    pub fn has_left_its_job(&self, peer: &Greeting) -> Option<bool> {
        let (latest, call) = (self.goings.as_ref()?.get(&peer.id), peer.call?);
        Some(latest.is_some_and(|&number| number >= call.first_news))
    }

    pub fn settled_count(&self) -> usize {
        self.by_id.values().filter(|wire| wire.is_settled()).count()
    }

    pub fn behind(&self, version: u64) -> Vec<u32> {
        let behind =
            self.by_id.iter().filter(|(_, wire)| wire.acknowledged.load(Relaxed) < version);
        behind.map(|(id, _)| *id).collect()
    }
}

/// Why a pattern is subscribed to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Caller,
    Handler,
}

#[derive(Default)]
pub struct Subscriptions {
    patterns: BTreeMap<Vec<u8>, Vec<Holder>>,
    changes: u64,
}

impl Subscriptions {
    pub fn version(&self) -> u64 {
        self.changes + 1
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub fn patterns(&self) -> Vec<Vec<u8>> {
        self.patterns.keys().cloned().collect()
    }

    pub fn message(&self) -> Control {
        Control::Subscriptions { version: self.version(), patterns: self.patterns() }
    }

    /// The caller holds a pattern once, however often it subscribes.
    pub fn add(&mut self, pattern: &[u8], holder: Holder) -> Result<()> {
        if !self.patterns.contains_key(pattern) {
            let needed = self.patterns.len() + 1;
            if needed > MOST_PATTERNS {
                bail!(Limit, "{needed} patterns are needed; the limit is {MOST_PATTERNS}");
            }
            self.changes += 1;
        }
        let holders = self.patterns.entry(pattern.to_vec()).or_default();
        if holder == Holder::Handler || !holders.contains(&holder) {
            holders.push(holder);
        }
        Ok(())
    }

    pub fn remove(&mut self, pattern: &[u8], holder: Holder) -> Result<()> {
        let found = self
            .patterns
            .get_mut(pattern)
            .and_then(|holders| Some((holders.iter().position(|each| *each == holder)?, holders)));
        let Some((index, holders)) = found else { bail!(NotFound, "it is not subscribed to") };
        holders.swap_remove(index);
        if holders.is_empty() {
            self.patterns.remove(pattern);
            self.changes += 1;
        }
        Ok(())
    }
}
