//! One open round of a collective: who has arrived, and with what.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::WaiterId;
use super::rank_set::RankSet;
use crate::store::limits::{max_payload, within};
use crate::store::reduce::{Partial, Reduction};
use crate::store::request::Collective;
use crate::store::wording::{self, Elsewhere};
use crate::sys::allocate;
use crate::{Result, bail};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RoundKey {
    pub group: u32,
    pub name: Bytes,
}

pub(super) struct Arrival {
    pub waiter: WaiterId,
    pub rank: u32,
    pub collective: Collective,
    pub data: Bytes,
}

pub(super) struct Round {
    pub size: u32,
    /// What the first rank asked for, and whether any has asked for something else since.
    opened_as: Collective,
    disputed: bool,
    /// By place in the group.
    pub arrivals: BTreeMap<u32, Arrival>,
    /// Includes those that have withdrawn, so that the first to time out is not blamed by the rest.
    pub came: RankSet,
    /// An absent rank that timed out in another round.
    pub gave_up_elsewhere: Option<Elsewhere>,
}

impl Round {
    pub fn new(size: u32, opened_as: Collective) -> Self {
        let (arrivals, came) = Default::default();
        Self { size, opened_as, disputed: false, arrivals, came, gave_up_elsewhere: None }
    }

    pub fn add(&mut self, place: u32, arrival: Arrival) {
        self.disputed |= !arrival.collective.agrees_with(self.opened_as);
        self.arrivals.insert(place, arrival);
        self.came.insert(place);
    }

    pub fn is_a_barrier(&self) -> bool {
        self.opened_as == Collective::Barrier && !self.disputed
    }

    pub fn title(&self, key: &RoundKey) -> String {
        wording::named(self.opened_as.name(), &key.name)
    }

    pub fn absent_places(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|place| !self.arrivals.contains_key(place))
    }

    pub fn mismatch(&self) -> Option<String> {
        let mut arrivals = self.arrivals.iter().filter(|_| self.disputed);
        let (first_place, first) = arrivals.next()?;
        let (place, other) =
            arrivals.find(|(_, other)| !other.collective.agrees_with(first.collective))?;
        Some(wording::mismatch(first_place, first.collective, place, other.collective))
    }

    pub fn joined_data(&self, max_value: usize) -> Result<Bytes> {
        let total = self.arrivals.values().map(|arrival| arrival.data.len()).sum();
        within("the gathered data", total, max_payload(max_value))?;
        let mut all = allocate::with_capacity(total)?;
        self.arrivals.values().for_each(|arrival| all.extend_from_slice(&arrival.data));
        Ok(all.into())
    }

    /// A relay sends a new partial result when one of its ranks has withdrawn and come again, and
    /// its other ranks' arrivals may still carry the old one.
    pub fn reduced_data(&self, reduction: Reduction) -> Result<Bytes> {
        let mut all = Partial::new(reduction)?;
        let mut latest: BTreeMap<u32, (u64, &Bytes)> = BTreeMap::new();
        for arrival in self.arrivals.values() {
            match arrival.collective {
                Collective::AllreducePart { .. } if arrival.data.is_empty() => {}
                Collective::AllreducePart { source, serial, .. } => {
                    let held = latest.entry(source).or_insert((serial, &arrival.data));
                    *held = (serial, &arrival.data).max(*held);
                }
                _ => all = all.with_raw(&arrival.data)?,
            }
        }
        let all = latest.values().try_fold(all, |all, (_, part)| all.with_encoded(part))?;
        if all.ranks() != self.size {
            bail!(
                Protocol,
                "the arrays that came are those of {} ranks, not {}",
                all.ranks(),
                self.size
            );
        }
        all.finish().map(Bytes::from)
    }
}
