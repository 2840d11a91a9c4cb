//! One open round of a collective: who has arrived, and with what.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::WaiterId;
use super::rank_set::RankSet;
use crate::store::limits::{MOST_RUNS_SEARCHED, max_payload, within};
use crate::store::reduce::{Partial, Reduction};
use crate::store::request::Collective;
use crate::store::vote::Ballot;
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
    /// In a subgroup, how many of its ranks are lower in the job.
    pub order: Option<u32>,
    pub collective: Collective,
    pub data: Bytes,
}

/// Every rank of a large round may time out, so what its message needs is kept up to date here.
pub(super) struct Round {
    pub size: u32,
    /// What the first rank asked for, and whether any has asked for something else since.
    opened_as: Collective,
    disputed: bool,
    /// All have asked for exactly that.
    is_uniform: bool,
    /// The places whose calls disagree with that of the next lower arrival.
    dissenters: BTreeSet<u32>,
    /// By place in the group.
    pub arrivals: BTreeMap<u32, Arrival>,
    /// Includes those that have withdrawn, so that the first to time out is not blamed by the rest.
    pub came: RankSet,
    pub gave_up: RankSet,
    /// In a subgroup, the `order` of each arrival.
    pub present: RankSet,
    /// An absent rank that timed out in another round.
    pub gave_up_elsewhere: Option<Elsewhere>,
}

impl Round {
    pub fn new(size: u32, opened_as: Collective) -> Self {
        let (disputed, dissenters, arrivals, came, gave_up, present, gave_up_elsewhere) =
            Default::default();
        Self {
            size,
            opened_as,
            disputed,
            is_uniform: true,
            dissenters,
            arrivals,
            came,
            gave_up,
            present,
            gave_up_elsewhere,
        }
    }

    pub fn add(&mut self, place: u32, arrival: Arrival) {
        self.disputed |= !arrival.collective.agrees_with(self.opened_as);
        self.is_uniform &= arrival.collective == self.opened_as;
        if let Some(order) = arrival.order {
            self.present.insert(order);
        }
        self.arrivals.insert(place, arrival);
        self.came.insert(place);
        self.gave_up.remove(place);
        self.compare_near(place);
    }

    pub fn remove(&mut self, place: u32) {
        if let Some(order) = self.arrivals.remove(&place).and_then(|arrival| arrival.order) {
            self.present.remove(order);
        }
        self.gave_up.insert(place);
        self.dissenters.remove(&place);
        self.compare_near(place);
    }

    /// Brings `dissenters` up to date after a change at `place`.
    fn compare_near(&mut self, place: u32) {
        if !self.disputed {
            return;
        }
        let mut lower = self.arrivals.range(..place).next_back().map(|(_, it)| it.collective);
        for (&place, &Arrival { collective, .. }) in self.arrivals.range(place..).take(2) {
            match lower.replace(collective).is_none_or(|lower| lower.agrees_with(collective)) {
                true => self.dissenters.remove(&place),
                false => self.dissenters.insert(place),
            };
        }
    }

    pub fn holds_only(&self, collective: Collective) -> bool {
        self.opened_as == collective && self.is_uniform
    }

    pub fn ballots(&self) -> impl Iterator<Item = Ballot> + Clone {
        self.arrivals.values().filter_map(|arrival| match arrival.collective {
            Collective::Vote(ballot) => Some(ballot),
            _ => None,
        })
    }

    pub fn title(&self, key: &RoundKey) -> String {
        wording::named(self.opened_as.name(), &key.name)
    }

    pub fn absent_places(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|place| !self.arrivals.contains_key(place))
    }

    pub fn mismatch(&self) -> Option<String> {
        let (place, (first_place, first)) =
            (self.dissenters.first()?, self.arrivals.first_key_value()?);
        Some(wording::mismatch(
            first_place,
            first.collective,
            place,
            self.arrivals[place].collective,
        ))
    }

    /// The lowest place that waits in `other` and never came here, if it is soon found.
    pub fn stray_in(&self, other: &Self) -> Option<u32> {
        let mut from = 0;
        for _ in 0..MOST_RUNS_SEARCHED {
            let (&place, _) = other.arrivals.range(from..).next()?;
            let Some((_, last)) = self.came.run_of(place) else { return Some(place) };
            from = last + 1;
        }
        None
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
