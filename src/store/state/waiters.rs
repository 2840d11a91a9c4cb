//! Parked requests: how they are filed, found, and finished.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::job::{Job, Waiters};
use super::roster::{Member, Obstacle};
use super::round::RoundKey;
use super::{Action, Caller, ClientId, ENTRY_COST, State, Timer, WaiterId};
use crate::store::describe::keys_text;
use crate::store::limits::MAX_PARKED;
use crate::store::request::Reply;
use crate::store::status::{AFTERSHOCK, Interest};
use crate::store::wording::{self, named};
use crate::{Error, Kind, Result, bail};

pub(super) enum Awaited {
    Value(Bytes),
    /// A foreign wait is also satisfied by a queue of that name.
    Keys {
        missing: BTreeSet<Bytes>,
        foreign: bool,
    },
    /// The next write to a key that may exist already.
    Write(Bytes),
    Item(Bytes),
    Changes {
        watch: u64,
        prefix: Bytes,
    },
    Round {
        key: RoundKey,
        place: u32,
    },
    Members,
    Events {
        from: u64,
        interest: Interest,
    },
    Count,
}

impl Awaited {
    /// A library thread waits for it, so it does not show that the program is blocked.
    pub fn is_in_background(&self) -> bool {
        matches!(self, Self::Events { .. } | Self::Changes { .. })
    }

    /// The keys, queues and prefixes under which it is filed.
    fn names(&self) -> impl Iterator<Item = &Bytes> {
        let (one, many) = match self {
            Self::Value(name)
            | Self::Write(name)
            | Self::Item(name)
            | Self::Changes { prefix: name, .. } => (Some(name), None),
            Self::Keys { missing, .. } => (None, Some(missing)),
            _ => (None, None),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    /// The set of the job's that also holds it.
    fn index<'a>(&self, job: &'a mut Job, is_member: bool) -> Option<&'a mut Waiters> {
        match self {
            Self::Value(_)
            | Self::Keys { .. }
            | Self::Write(_)
            | Self::Item(_)
            | Self::Changes { .. } => is_member.then_some(&mut job.member_waits),
            Self::Round { .. } => None,
            Self::Members => Some(&mut job.waiting_for_members),
            Self::Events { interest: Interest::Losses, .. } => Some(&mut job.watching_losses),
            Self::Events { interest: Interest::All, .. } => Some(&mut job.watching_all),
            Self::Count => Some(&mut job.counted),
        }
    }
}

pub(super) struct Waiter {
    pub caller: Caller,
    cost: usize,
    pub awaited: Awaited,
}

impl State {
    /// `held` is the size of the data that is kept for as long as the request is parked.
    pub(super) fn park(
        &mut self,
        caller: Caller,
        awaited: Awaited,
        held: usize,
    ) -> Result<WaiterId> {
        let Caller { client, job, rank, due, .. } = caller;
        if self.clients[client].parked.len() >= MAX_PARKED {
            bail!(Limit, "{MAX_PARKED} calls are blocked on one connection, the limit");
        }
        let names: usize = awaited.names().map(|name| ENTRY_COST + name.len()).sum();
        // A full store must still report losses, and a watch has paid already.
        let free = awaited.is_in_background();
        let cost = if free { 0 } else { ENTRY_COST + names + held };
        self.with_room(|this| this.memory.take(cost))?;

        let waiter = self.next_waiter;
        self.next_waiter += 1;
        for name in awaited.names() {
            self.jobs[job].waiting_on.entry(name.clone()).or_default().insert(waiter);
        }
        if let Some(index) = awaited.index(&mut self.jobs[job], rank.is_some()) {
            index.insert(waiter);
        }
        self.timers.extend(due.map(|due| (due, Timer::Waiter(waiter))));
        self.clients[client].parked.push(waiter);
        self.waiters.insert(waiter, Waiter { caller, cost, awaited });
        Ok(waiter)
    }

    /// Removes every trace of a waiter, its arrival in a round included.
    pub(super) fn unpark(&mut self, id: WaiterId) -> Option<Caller> {
        let waiter = self.waiters.remove(&id)?;
        let job = &mut self.jobs[waiter.caller.job];
        for name in waiter.awaited.names() {
            job.stop_waiting_on(name, id);
        }
        if let Some(index) = waiter.awaited.index(job, waiter.caller.rank.is_some()) {
            index.remove(&id);
        }
        if let Awaited::Round { key, place } = &waiter.awaited {
            job.withdraw(key, *place);
        }
        if let Some(due) = waiter.caller.due {
            self.timers.remove(&(due, Timer::Waiter(id)));
        }
        self.clients[waiter.caller.client].parked.retain(|&parked| parked != id);
        self.memory.give_back(waiter.cost);
        Some(waiter.caller)
    }

    pub(super) fn unpark_all(&mut self, client: ClientId) {
        for waiter in std::mem::take(&mut self.clients[client].parked) {
            self.unpark(waiter);
        }
    }

    pub(super) fn finish(&mut self, waiter: WaiterId, outcome: Result<Reply>) {
        if let Some(Caller { client, id, .. }) = self.unpark(waiter) {
            self.actions.push_back(Action::Answer { client, id, outcome });
        }
    }

    /// Ends waits with `PEER_LOST`.
    pub(super) fn obstruct(&mut self, waiters: impl IntoIterator<Item = WaiterId>, by: &Obstacle) {
        for waiter in waiters {
            if let Some(&Waiter { caller, .. }) = self.waiters.get(&waiter) {
                let error = self.blame(caller, by);
                self.finish(waiter, Err(error));
            }
        }
    }

    /// The error for a rank that has met an obstacle; notes that it was told.
    pub(super) fn blame(&mut self, caller: Caller, obstacle: &Obstacle) -> Error {
        self.note_told(caller, obstacle.rank);
        Kind::PeerLost.error(obstacle.why.clone())
    }

    pub(super) fn note_told(&mut self, Caller { job, rank, .. }: Caller, of: Option<u32>) {
        let members = &mut self.jobs[job].roster.members;
        let told = rank.filter(|_| of.is_some() && rank != of);
        if let Some(Member { status, .. }) = told.and_then(|rank| members.get_mut(&rank)) {
            status.told_of = status.told_of.or(of);
            let run = status.told.take().filter(|told| self.now - told.end < AFTERSHOCK);
            status.told = Some(run.map_or(self.now, |run| run.start)..self.now);
        }
    }

    /// Times a parked request out now, at its client's wish.
    pub fn cancel(&mut self, client: ClientId, id: u32) {
        self.unbatch_job_of(client);
        let parked = &self.clients[client].parked;
        if let Some(&waiter) = parked.iter().find(|waiter| self.waiters[waiter].caller.id == id) {
            self.time_out(waiter);
        }
    }

    pub(super) fn time_out(&mut self, id: WaiterId) {
        if let Waiter { caller, awaited: Awaited::Round { .. }, .. } = self.waiters[&id] {
            self.unbatch(caller.job);
        }
        let waiter = &self.waiters[&id];
        let job = &mut self.jobs[waiter.caller.job];
        let awaited = match &waiter.awaited {
            Awaited::Round { key, place } => job.awaited_in_round(key, *place),
            Awaited::Members => {
                let size = job.roster.world_size;
                wording::ranks_to_join(&job.roster.ever_joined.gaps_text(size), size)
            }
            Awaited::Item(name) => wording::item_in(name),
            _ => self.describe(waiter),
        };
        self.finish(id, Err(wording::timed_out(awaited)));
    }

    pub(super) fn describe(&self, waiter: &Waiter) -> String {
        match &waiter.awaited {
            Awaited::Value(key) | Awaited::Write(key) => named("key", key),
            Awaited::Keys { missing, .. } => keys_text(missing.iter()),
            Awaited::Item(name) => named("queue", name),
            Awaited::Round { key, .. } => self.jobs[waiter.caller.job].rounds[key].title(key),
            Awaited::Changes { prefix, .. } => wording::change_under(prefix),
            Awaited::Members => wording::ALL_RANKS.to_owned(),
            Awaited::Events { .. } => "an event".to_owned(),
            Awaited::Count => "the barrier".to_owned(),
        }
    }
}
