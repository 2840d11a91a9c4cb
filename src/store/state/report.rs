//! What a job says about itself: events, progress and status.

use std::time::Duration;

use super::roster::Member;
use super::waiters::{Awaited, Waiter};
use super::{Action, Caller, ClientId, JobId, State, WaiterId};
use crate::store::limits::{MAX_EVENTS_IN_REPLY, MAX_WORLD_SIZE};
use crate::store::request::Reply;
use crate::store::status::{Abort, Event, EventKind, Interest, JobStatus, MemberStatus};
use crate::store::status::{RoundStatus, STATUS_VERSION};
use crate::sys::clock::Instant;
use crate::{Error, Kind, Result};

/// The log keeps this many events beyond two for each rank.
const SPARE_LOG: usize = 4096;

impl State {
    /// Tells the server's owner. With `logged`, also tells the clients that watch, now or later.
    pub(super) fn announce(
        &mut self,
        job: JobId,
        kind: EventKind,
        rank: Option<u32>,
        why: String,
        logged: bool,
    ) {
        let event = Event { kind, rank, why };
        if logged {
            self.log(job, event.clone());
        }
        self.actions.push_back(Action::Event { job: self.jobs[job].name.clone(), event });
    }

    fn log(&mut self, job: JobId, event: Event) {
        let job = &mut self.jobs[job];
        let roster = &mut job.roster;
        let mut woken: Vec<WaiterId> = job.watching_all.iter().copied().collect();
        if event.kind.is_loss() {
            woken.extend(&job.watching_losses);
            roster.losses_end = roster.log_end() + 1;
        }
        roster.log.push_back(event);
        if roster.log.len() > SPARE_LOG + 2 * roster.world_size as usize {
            roster.log.pop_front();
            roster.log_start += 1;
        }
        for waiter in woken {
            if let Waiter { caller, awaited: Awaited::Events { from, interest }, .. } =
                self.waiters[&waiter]
                && let Some(reply) = self.events_from(caller, from, interest)
            {
                self.finish(waiter, Ok(reply));
            }
        }
    }

    fn events_from(&mut self, caller: Caller, from: u64, interest: Interest) -> Option<Reply> {
        let roster = &self.jobs[caller.job].roster;
        if interest == Interest::Losses && from >= roster.losses_end {
            return None;
        }
        let skipped = from.saturating_sub(roster.log_start) as usize;
        let numbered = (roster.log_start..).zip(&roster.log).skip(skipped);
        let wanted = numbered.filter(|(_, event)| interest.covers(event.kind));
        let (numbers, events): (Vec<u64>, Vec<Event>) =
            wanted.take(MAX_EVENTS_IN_REPLY).map(|(number, event)| (number, event.clone())).unzip();
        let next = numbers.last()? + 1;
        // Where ranks restart singly, the others are meant to outlive the news of a loss.
        let fatal = |event: &&Event| match event.kind {
            EventKind::Lost => !self.settings.restart_ranks,
            kind => kind == EventKind::Aborted,
        };
        let cause = events.iter().find(fatal).and_then(|event| event.rank);
        self.note_told(caller, cause);
        Some(Reply::Events { events, next })
    }

    pub(super) fn events(
        &mut self,
        caller: Caller,
        from: u64,
        interest: Interest,
    ) -> Result<Option<Reply>> {
        match self.events_from(caller, from, interest) {
            Some(reply) => Ok(Some(reply)),
            None => self.park(caller, Awaited::Events { from, interest }, 0).map(|_| None),
        }
    }

    /// What to tell a client when the server stops. A loss in its job is the likely reason.
    pub fn parting_words(&self, client: ClientId) -> Error {
        let roster = self.clients[client].job.map(|job| &self.jobs[job].roster);
        let loss = roster.and_then(|roster| roster.obstacle_to_waits(self.settings.restart_ranks));
        let after = loss.map(|loss| format!(" after {}", loss.why)).unwrap_or_default();
        Kind::PeerLost.error(format!("it was shut down{after}"))
    }

    fn member_of(&mut self, client: ClientId) -> Option<&mut Member> {
        let client = &self.clients[client];
        self.jobs[client.job?].roster.members.get_mut(&client.rank?)
    }

    pub fn progress(&mut self, client: ClientId, step: u64, now: Instant) {
        if let Some(member) = self.member_of(client) {
            member.status.step = Some(step);
            member.idle_from = Some(now);
        }
    }

    /// With no `length`, the pause lasts until the next progress.
    pub fn pause(&mut self, client: ClientId, length: Option<Duration>, now: Instant) {
        if let Some(member) = self.member_of(client) {
            member.idle_from = length.and_then(|length| now.checked_add(length));
        }
    }

    /// All at once, for the server's owner.
    pub fn status(&mut self, client: ClientId, now: Instant) -> Option<JobStatus> {
        let job = self.clients[client].job?;
        self.unbatch(job);
        let outline = self.outline(job);
        let members = (0..outline.world_size).map(|rank| self.member_status(job, rank, now));
        Some(JobStatus { members: members.collect(), ..outline })
    }

    /// One rank, and the abort if there was one, for the server's owner.
    pub fn member(&self, client: ClientId, rank: u32) -> Option<(MemberStatus, Option<Abort>)> {
        let job = self.clients[client].job?;
        let abort = self.jobs[job].roster.abort.as_ref().map(|(abort, _)| abort.clone());
        Some((self.member_status(job, rank, self.now), abort))
    }

    /// The status without its members.
    pub(super) fn outline(&self, job: JobId) -> JobStatus {
        let job = &self.jobs[job];
        let roster = &job.roster;
        // Each round lists the ranks that it lacks.
        let rounds_shown = (MAX_WORLD_SIZE / roster.world_size.max(1)) as usize;
        let rounds = job.rounds.iter().take(rounds_shown).map(|(key, round)| RoundStatus {
            what: round.title(key),
            absent: job.absent_ranks(key, round),
        });
        JobStatus {
            version: STATUS_VERSION,
            world_size: roster.world_size,
            attempt: self.settings.attempt,
            members: Vec::new(),
            rounds: rounds.collect(),
            abort: roster.abort.as_ref().map(|(abort, _)| abort.clone()),
            stop_step: roster.stop_step,
            keys: job.values.len() as u64,
            memory: self.memory.used as u64,
        }
    }

    pub(super) fn member_status(&self, job: JobId, rank: u32, now: Instant) -> MemberStatus {
        let Some(member) = self.jobs[job].roster.members.get(&rank) else {
            return MemberStatus { rank, ..MemberStatus::default() };
        };
        let parked = member.client.iter().flat_map(|&client| &self.clients[client].parked);
        let waits = parked
            .map(|waiter| &self.waiters[waiter])
            .filter(|waiter| !waiter.awaited.is_in_background())
            .map(|waiter| self.describe(waiter));
        MemberStatus {
            rank,
            restarts: member.claims.saturating_sub(1),
            idle_ms: member.idle_from.map_or(0, |from| (now - from).as_millis() as u64),
            paused: member.idle_from.is_none_or(|from| now < from),
            waits: waits.collect(),
            ..member.status.clone()
        }
    }
}
