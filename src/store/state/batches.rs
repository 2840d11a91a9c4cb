//! A node's arrivals at a barrier or a vote of the whole job, which are only counted while all goes well.
//!
//! Whatever needs to know who waits, such as a timeout, a loss or a status, first turns them into
//! ordinary arrivals.

use std::time::Duration;

use bytes::Bytes;

use super::round::RoundKey;
use super::{Action, Caller, ClientId, JobId, State, Timer};
use crate::store::request::{Collective, Reply, Request, WHOLE_JOB};
use crate::sys::clock::Instant;

#[derive(Clone, Copy, Debug)]
pub struct BatchedArrival {
    pub client: ClientId,
    /// The request's, and the relay's for the client.
    pub id: u32,
    pub stream: u32,
    pub timeout: Option<Duration>,
}

#[derive(Debug)]
pub struct Batch {
    pub relay: u64,
    pub arrivals: Vec<BatchedArrival>,
    pub at: Instant,
}

/// A job has one such round at a time.
pub(super) struct Batched {
    /// Its clients are marked with this.
    serial: u64,
    key: RoundKey,
    collective: Collective,
    batches: Vec<Batch>,
    count: usize,
    due: Option<Instant>,
}

impl State {
    /// Gives the batch back if its arrivals must be served one by one. Otherwise the answer is
    /// [`Action::Passed`], or an [`Action::Answer`] for each.
    pub fn arrive_together(
        &mut self,
        name: &Bytes,
        collective: Collective,
        batch: Batch,
    ) -> Option<Batch> {
        self.now = batch.at;
        let job_id = batch.arrivals.first().and_then(|first| self.clients[first.client].job);
        let Some(job_id) = job_id.filter(|job| self.may_batch(*job, name, collective)) else {
            return Some(batch);
        };
        let job = &mut self.jobs[job_id];
        let batched = job.batched.get_or_insert_with(|| {
            self.next_waiter += 1;
            let key = RoundKey { group: WHOLE_JOB, name: Bytes::copy_from_slice(name) };
            Batched {
                serial: self.next_waiter,
                key,
                collective,
                batches: Vec::new(),
                count: 0,
                due: None,
            }
        });
        let round = job.rounds.get(&batched.key);
        let is_new = |arrival: &BatchedArrival| {
            let client = &mut self.clients[arrival.client];
            let is_in_round = |rank| round.is_some_and(|round| round.arrivals.contains_key(&rank));
            client.job == Some(job_id)
                && client.rank.is_some_and(|rank| !is_in_round(rank))
                && std::mem::replace(&mut client.batch_serial, batched.serial) != batched.serial
        };
        if !batch.arrivals.iter().all(is_new) {
            self.unbatch(job_id);
            return Some(batch);
        }
        let timeout = batch.arrivals.iter().filter_map(|arrival| arrival.timeout).min();
        let due = timeout.and_then(|timeout| batch.at.checked_add(timeout));
        if let Some(due) = due.filter(|due| batched.due.is_none_or(|earlier| *due < earlier)) {
            batched.due.replace(due).map(|old| self.timers.remove(&(old, Timer::Batches(job_id))));
            self.timers.insert((due, Timer::Batches(job_id)));
        }
        batched.count += batch.arrivals.len();
        batched.batches.push(batch);
        self.pass_if_all_are_here(job_id);
        None
    }

    fn may_batch(&self, job: JobId, name: &Bytes, collective: Collective) -> bool {
        let job = &self.jobs[job];
        let round = job.rounds.get(&RoundKey { group: WHOLE_JOB, name: name.clone() });
        job.roster.connected == job.roster.world_size
            && job.roster.abort.is_none()
            && name.len() <= self.settings.limits.max_key
            && job
                .batched
                .as_ref()
                .is_none_or(|it| it.key.name == name && it.collective == collective)
            && round.is_none_or(|round| round.holds_only(collective))
    }

    /// Comes before each request.
    #[inline]
    pub(super) fn unbatch_for(&mut self, caller: Caller, request: &Request<'_>) {
        let Some(batched) = &self.jobs[caller.job].batched else { return };
        let is_odd = match *request {
            Request::Arrive { group: WHOLE_JOB, name, collective, .. }
                if batched.key.name == name =>
            {
                collective != batched.collective
                    || self.clients[caller.client].batch_serial == batched.serial
            }
            Request::Status | Request::Member { .. } | Request::Abort { .. } => true,
            _ => false,
        };
        if is_odd {
            self.unbatch(caller.job);
        }
    }

    /// Comes after each arrival.
    pub(super) fn pass_if_all_are_here(&mut self, job_id: JobId) {
        let job = &self.jobs[job_id];
        let Some(Batched { key, collective, count, .. }) = &job.batched else { return };
        let others = job.rounds.get(key).map(|round| &round.arrivals);
        if count + others.map_or(0, |it| it.len()) < job.roster.world_size as usize {
            return;
        }
        if *collective != Collective::Barrier && !job.roster.is_quiet() {
            return self.unbatch(job_id);
        }
        let waiters: Vec<_> =
            others.iter().flat_map(|it| it.values().map(|it| it.waiter)).collect();
        let batches = self.take_batches(job_id).into_iter().flat_map(|batched| batched.batches);
        self.actions.extend(batches.map(Action::Passed));
        waiters.into_iter().for_each(|waiter| self.finish(waiter, Ok(Reply::Done)));
    }

    fn take_batches(&mut self, job: JobId) -> Option<Batched> {
        let batched = self.jobs[job].batched.take()?;
        batched.due.map(|due| self.timers.remove(&(due, Timer::Batches(job))));
        Some(batched)
    }

    pub(super) fn unbatch(&mut self, job: JobId) {
        let Some(Batched { key, collective, batches, .. }) = self.take_batches(job) else { return };
        for Batch { arrivals, at, .. } in batches {
            for BatchedArrival { client, id, timeout, .. } in arrivals {
                let due = timeout.and_then(|timeout| at.checked_add(timeout));
                let caller = Caller { client, id, job, rank: self.clients[client].rank, due };
                if let Err(why) = self.arrive(caller, WHOLE_JOB, &key.name, collective, &[]) {
                    self.actions.push_back(Action::Answer { client, id, outcome: Err(why) });
                }
            }
        }
    }

    pub(super) fn unbatch_job_of(&mut self, client: ClientId) {
        if let (Some(job), Some(_)) = (self.clients[client].job, self.clients[client].rank) {
            self.unbatch(job);
        }
    }
}
