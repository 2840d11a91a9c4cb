//! Collectives. A round exists only while some rank is waiting in it.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::job::{Job, Obstacle};
use super::rank_set::RankSet;
use super::waiters::{Awaited, WaiterId};
use super::{Caller, JobId, State};
use crate::store::describe::{quoted, ranges_text, ranks_text};
use crate::store::limits::{max_payload, within};
use crate::store::request::{Collective, Reply, WHOLE_JOB};
use crate::sys::allocate;
use crate::{Kind, Result};

/// A timeout looks for its absent ranks in this many other rounds.
const MOST_ROUNDS_SEARCHED: usize = 8;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RoundKey {
    pub group: u32,
    name: Bytes,
}

pub(super) struct Arrival {
    pub waiter: WaiterId,
    pub rank: u32,
    pub collective: Collective,
    data: Bytes,
}

pub(super) struct Round {
    size: u32,
    /// What the first rank asked for, and whether any has asked for something else since.
    opened_as: Collective,
    disputed: bool,
    /// By place in the group.
    arrivals: BTreeMap<u32, Arrival>,
    /// Includes those that have withdrawn, so that the first to time out is not blamed by the rest.
    came: RankSet,
    /// The place of an absent rank that timed out in another round, and that round's title.
    gave_up_elsewhere: Option<(u32, String)>,
}

impl Round {
    pub fn title(&self, key: &RoundKey) -> String {
        format!("{} {}", self.opened_as.name(), quoted(&key.name))
    }

    pub fn absent_places(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|place| !self.arrivals.contains_key(place))
    }

    fn mismatch(&self) -> Option<String> {
        let mut arrivals = self.arrivals.iter().filter(|_| self.disputed);
        let (first_place, first) = arrivals.next()?;
        let (place, other) =
            arrivals.find(|(_, other)| !other.collective.agrees_with(first.collective))?;
        Some(format!(
            "rank {first_place} called {} but rank {place} called {}",
            first.collective, other.collective
        ))
    }

    fn joined_data(&self, max_value: usize) -> Result<Bytes> {
        let total = self.arrivals.values().map(|arrival| arrival.data.len()).sum();
        within("the gathered data", total, max_payload(max_value))?;
        let mut all = allocate::with_capacity(total)?;
        self.arrivals.values().for_each(|arrival| all.extend_from_slice(&arrival.data));
        Ok(all.into())
    }
}

impl Job {
    pub(super) fn withdraw(&mut self, key: &RoundKey, place: u32) {
        if let Some(round) = self.rounds.get_mut(key) {
            round.arrivals.remove(&place);
            if round.arrivals.is_empty() {
                self.rounds.remove(key);
            }
        }
    }

    /// A rank that never came to this round and waits in another, as after a mistyped name.
    fn waiting_elsewhere(&self, key: &RoundKey) -> Option<(u32, RoundKey)> {
        let round = &self.rounds[key];
        let first = RoundKey { group: key.group, name: Bytes::new() };
        let of_group = self.rounds.range(first..).take_while(|(other, _)| other.group == key.group);
        of_group.take(MOST_ROUNDS_SEARCHED).find_map(|(other_key, other)| {
            let mut gaps = round.came.gaps(round.size);
            let (place, _) = gaps.find_map(|(a, b)| other.arrivals.range(a..=b).next())?;
            Some((*place, other_key.clone()))
        })
    }

    /// The end of the timeout's message for the rank at `place`. The other round is told too, since
    /// this rank will have withdrawn by the time that its ranks give up.
    pub(super) fn hint_of_other_round(&mut self, key: &RoundKey, place: u32) -> String {
        let round = &self.rounds[key];
        let Some((stray, other_key)) = self.waiting_elsewhere(key) else {
            let earlier = round.gave_up_elsewhere.as_ref();
            let absent = earlier.filter(|(stray, _)| !round.came.contains(*stray));
            let hint = absent.map(|(stray, title)| format!("; rank {stray} timed out in {title}"));
            return hint.unwrap_or_default();
        };
        let title = round.title(key);
        let Some(other) = self.rounds.get_mut(&other_key) else { return String::new() };
        other.gave_up_elsewhere = Some((place, title));
        format!("; rank {stray} is waiting in {}", other.title(&other_key))
    }

    /// Ends the sentence "timed out waiting for ...".
    pub(super) fn awaited_in_round(&self, key: &RoundKey) -> String {
        let round = &self.rounds[key];
        let size = round.size;
        let mut text = if round.came.len() < size {
            format!("{} of {size}", ranges_text(round.came.gaps(size)))
        } else {
            format!("{} of {size}, which came but gave up", ranks_text(round.absent_places()))
        };
        if key.group != WHOLE_JOB {
            let mut ranks = self.absent_ranks(key, round);
            ranks.sort_unstable();
            text +=
                &format!(" in the subgroup (absent in the job's numbering: {})", ranks_text(ranks));
        }
        if let Some(mismatch) = round.mismatch() {
            text += &format!("; also, {mismatch}");
        }
        text
    }

    pub(super) fn absent_ranks(&self, key: &RoundKey, round: &Round) -> Vec<u32> {
        let group = self.groups.get(&key.group);
        let rank_at = |place: u32| group.map_or(place, |group| group.ranks[place as usize]);
        round.absent_places().map(rank_at).collect()
    }
}

fn check_contribution(collective: Collective, place: u32, size: u32, data: &[u8]) -> Result<()> {
    let expected = match collective {
        Collective::Broadcast { root, .. } if root >= size => {
            let message = format!("root {root} is not below the world size, {size}");
            return Err(Kind::Invalid.error(message));
        }
        Collective::Broadcast { root, len } if root == place => len,
        Collective::Allgather { len } => len,
        Collective::Allgatherv => return Ok(()),
        _ => 0,
    };
    if data.len() as u64 != expected {
        let message = format!("the request has {} bytes of data, not {expected}", data.len());
        return Err(Kind::Protocol.error(message));
    }
    Ok(())
}

impl State {
    /// Always parks the caller. The last arrival is answered along with the others.
    pub(super) fn arrive(
        &mut self,
        caller: Caller,
        group: u32,
        name: &[u8],
        collective: Collective,
        data: &[u8],
    ) -> Result<()> {
        let job = &self.jobs[caller.job];
        let rank = caller.rank.ok_or_else(|| {
            Kind::Invalid.error("this client has no rank: it connected with world_size 0")
        })?;
        let (place, size, obstacle) = if group == WHOLE_JOB {
            (rank, job.roster.world_size, job.roster.obstacle_to_rounds())
        } else {
            let (group, place) = job.place_in(group, rank)?;
            (place, group.ranks.len() as u32, job.roster.aborted().or_else(|| group.broken.clone()))
        };
        check_contribution(collective, place, size, data)?;
        if let Some(obstacle) = obstacle {
            return Err(self.blame(caller.job, caller.rank, &obstacle));
        }
        let key = RoundKey { group, name: Bytes::copy_from_slice(name) };
        if job.rounds.get(&key).is_some_and(|round| round.arrivals.contains_key(&place)) {
            let message = "another thread of this rank is in a collective of the same name";
            return Err(Kind::Invalid.error(message));
        }

        let data = self.memory.keep(data)?;
        let awaited = Awaited::Round { key: key.clone(), place };
        let waiter = self.park(caller, awaited, name.len() + data.len())?;
        let rounds = &mut self.jobs[caller.job].rounds;
        let round = rounds.entry(key.clone()).or_insert_with(|| Round {
            size,
            opened_as: collective,
            disputed: false,
            arrivals: BTreeMap::new(),
            came: RankSet::default(),
            gave_up_elsewhere: None,
        });
        round.arrivals.insert(place, Arrival { waiter, rank, collective, data });
        round.came.insert(place);
        round.disputed |= !collective.agrees_with(round.opened_as);
        if round.arrivals.len() == size as usize
            && let Some(round) = rounds.remove(&key)
        {
            self.decide(caller.job, &round);
        }
        Ok(())
    }

    fn decide(&mut self, job: JobId, round: &Round) {
        let mut root_place = None;
        let outcome = match (round.mismatch(), round.arrivals[&0].collective) {
            (Some(mismatch), _) => Err(Kind::Invalid.error(mismatch)),
            (None, Collective::Barrier) => Ok(Reply::Done),
            (None, Collective::Broadcast { root, .. }) => {
                root_place = Some(root);
                Ok(Reply::Value(round.arrivals[&root].data.clone()))
            }
            (None, Collective::Allgather { .. } | Collective::Allgatherv) => {
                round.joined_data(self.settings.limits.max_value).map(Reply::Value)
            }
            (None, Collective::Split { .. }) => return self.split(job, round.arrivals.values()),
        };
        for (&place, arrival) in &round.arrivals {
            let outcome = if root_place == Some(place) { Ok(Reply::Done) } else { outcome.clone() };
            self.finish(arrival.waiter, outcome);
        }
    }

    /// Fails the open rounds of the groups that `affected` picks.
    pub(super) fn fail_rounds(
        &mut self,
        job: JobId,
        by: &Obstacle,
        affected: impl Fn(u32) -> bool,
    ) {
        let rounds = &mut self.jobs[job].rounds;
        let keys: Vec<RoundKey> =
            rounds.keys().filter(|key| affected(key.group)).cloned().collect();
        for key in keys {
            let Some(round) = self.jobs[job].rounds.remove(&key) else { continue };
            let mut by = by.clone();
            // A rank that timed out here and then went is not the reason that the round was stuck.
            let came = |rank| round.came.contains(rank);
            if key.group == WHOLE_JOB && round.came.len() < round.size && by.rank.is_some_and(came)
            {
                let absent = ranges_text(round.came.gaps(round.size));
                by.why += &format!("; {absent} had not arrived");
            }
            self.obstruct(round.arrivals.values().map(|arrival| arrival.waiter), &by);
        }
    }
}
