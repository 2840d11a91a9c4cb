//! Membership: claims, heartbeats, departures, verdicts and aborts.

use std::mem::take;
use std::time::Duration;

use super::roster::{Member, Obstacle, Roster};
use super::waiters::Awaited;
use super::{Action, Caller, ClientId, JobId, Settings, State, Timer};
use super::{CHECKS_PER_TIMEOUT, SILENT_CHECKS_BORNE};
use crate::store::limits::{Limits, checked_heartbeat_timeout, kept_reason};
use crate::store::request::{Claim, REVOKED, Reply, WHOLE_JOB, Welcome};
use crate::store::status::{Abort, EventKind, MemberState, MemberStatus, Verdict};
use crate::store::wording;
use crate::sys::clock::Instant;
use crate::text::printable;
use crate::units::show_duration;
use crate::{Kind, Result};

/// How long a supervised rank may live on without its connection before it is lost all the same.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(5);

impl State {
    /// Ends a native client's handshake.
    pub fn admit(&mut self, client: ClientId, claim: &Claim, now: Instant) -> Result<Welcome> {
        self.now = now;
        claim.check()?;
        let limits = self.settings.limits;
        let heartbeat_timeout =
            checked_heartbeat_timeout(claim.heartbeat_timeout.unwrap_or(limits.heartbeat_timeout))?;
        let job = self.job_named(&claim.job);
        let mut restarts = 0;
        let mut next_check = None;
        if claim.world_size > 0 {
            restarts = self.claim_rank(job, client, claim)?;
            next_check = Some(now + heartbeat_timeout / CHECKS_PER_TIMEOUT);
        }
        self.jobs[job].clients += 1;
        self.clients[client].job = Some(job);
        self.clients[client].heartbeat_timeout = heartbeat_timeout;
        self.set_client_timer(client, next_check);
        let Settings { attempt, limits: Limits { max_key, max_value, .. }, .. } = self.settings;
        Ok(Welcome { attempt, restarts, heartbeat_timeout, max_key, max_value })
    }

    /// Whether this claim opens another run of a job whose last run is over.
    fn starts_a_run(&self, roster: &Roster, claim: &Claim) -> bool {
        let restarting = |member: &Member| {
            self.settings.restart_ranks && member.status.state == MemberState::Lost
        };
        let reclaims = roster.members.get(&claim.rank).is_some_and(|member| !restarting(member));
        let differs = roster.world_size != claim.world_size || reclaims;
        roster.world_size == 0 || (!self.settings.supervised && roster.connected == 0 && differs)
    }

    /// Returns the number of earlier claims of the rank.
    fn claim_rank(&mut self, job: JobId, client: ClientId, claim: &Claim) -> Result<u32> {
        let rank = claim.rank;
        if self.starts_a_run(&self.jobs[job].roster, claim) {
            let roster = &mut self.jobs[job].roster;
            let log_start = roster.log_end();
            *roster = Roster::new(claim.world_size);
            roster.log_start = log_start;
        }
        let roster = &self.jobs[job].roster;
        if let Some(why) = roster.refusal(claim) {
            return Err(Kind::Refused.error(why));
        }
        if roster.members.get(&rank).is_some_and(|member| member.verdict_due.is_some()) {
            // Its process went on to connect again, so it had not crashed.
            self.stop_awaiting_verdict(job, rank);
            self.leave_groups(job, rank);
        }

        let roster = &mut self.jobs[job].roster;
        roster.unmark_gone(rank);
        let earlier = roster.members.get(&rank).map(|member| member.claims);
        let restarts = earlier.unwrap_or(0);
        let (state, host, pid) = (MemberState::Connected, claim.printable_host(), claim.pid);
        let member = Member {
            status: MemberStatus { state, host, pid, ..MemberStatus::default() },
            client: Some(client),
            claims: restarts.saturating_add(1),
            transient: claim.transient,
            ..Member::unclaimed(self.now)
        };
        let why = format!("{} has joined", member.title(rank));
        roster.members.insert(rank, member);
        roster.connected += 1;
        roster.ever_joined.insert(rank);
        let complete = roster.ever_joined.gaps(roster.world_size).next().is_none();
        self.clients[client].rank = Some(rank);
        self.announce(job, EventKind::Joined, Some(rank), why, earlier.is_some());
        if complete {
            for waiter in take(&mut self.jobs[job].waiting_for_members) {
                self.finish(waiter, Ok(Reply::Done));
            }
        }
        Ok(restarts)
    }

    pub(super) fn wait_for_members(&mut self, caller: Caller) -> Result<Option<Reply>> {
        let roster = &self.jobs[caller.job].roster;
        if roster.world_size > 0 && roster.ever_joined.gaps(roster.world_size).next().is_none() {
            return Ok(Some(Reply::Done));
        }
        let never_coming = roster.left.values().find(|rank| roster.members[rank].claims == 0);
        let obstacle = roster.obstacle_to_waits(self.settings.restart_ranks);
        match obstacle.or_else(|| never_coming.map(|&rank| roster.obstacle(rank))) {
            Some(obstacle) => Err(self.blame(caller, &obstacle)),
            None => self.park(caller, Awaited::Members, 0).map(|_| None),
        }
    }

    /// Parts a client from its waits and its rank, and returns that rank.
    fn detach(&mut self, client: ClientId) -> Option<(JobId, u32)> {
        self.unbatch_job_of(client);
        self.unpark_all(client);
        self.set_client_timer(client, None);
        let rank = self.clients[client].rank.take()?;
        let job = self.clients[client].job?;
        let roster = &mut self.jobs[job].roster;
        roster.connected -= 1;
        roster.members.get_mut(&rank)?.client = None;
        Some((job, rank))
    }

    /// The client says goodbye.
    pub fn leave(&mut self, client: ClientId, now: Instant) {
        self.now = now;
        if let Some((job, rank)) = self.detach(client) {
            self.depart(job, rank, &Verdict::Left);
        }
    }

    pub(super) fn connection_closed(&mut self, client: ClientId) {
        let Some((job, rank)) = self.detach(client) else { return };
        if !self.settings.supervised {
            return self.depart(job, rank, &Verdict::Lost(wording::connection_closed()));
        }
        let Some(member) = self.jobs[job].roster.mark_gone(rank, MemberState::Closed) else {
            return;
        };
        let due = *member.verdict_due.insert(self.now + VERDICT_TIMEOUT);
        let why = format!("{} closed its connection", member.title(rank));
        self.timers.insert((due, Timer::Verdict(job, rank)));
        self.announce(job, EventKind::Closed, Some(rank), why, false);
    }

    pub(super) fn verdict_overdue(&mut self, job: JobId, rank: u32) {
        self.depart(job, rank, &Verdict::Lost(wording::connection_closed()));
    }

    fn stop_awaiting_verdict(&mut self, job: JobId, rank: u32) {
        let member = self.jobs[job].roster.members.get_mut(&rank);
        if let Some(due) = member.and_then(|member| member.verdict_due.take()) {
            self.timers.remove(&(due, Timer::Verdict(job, rank)));
        }
    }

    pub(super) fn check_client(&mut self, id: ClientId, now: Instant) {
        let client = &mut self.clients[id];
        client.timer = None;
        if client.job.is_none() {
            let limit = self.settings.limits.handshake_timeout;
            let why = Kind::Timeout
                .error(format!("the handshake took more than {}", show_duration(limit)));
            return self.actions.push_back(Action::Close { client: id, why });
        }
        client.silent_checks += 1;
        let timeout = client.heartbeat_timeout;
        if client.silent_checks <= SILENT_CHECKS_BORNE {
            return self.set_client_timer(id, Some(now + timeout / CHECKS_PER_TIMEOUT));
        }
        self.fell_silent(id, now);
    }

    /// Once the client is admitted: its job's number, and its heartbeat timeout if it is a member.
    pub fn leave_heartbeat_to_relay(&mut self, id: ClientId) -> Option<(u32, Option<Duration>)> {
        let job = self.clients[id].job? as u32;
        self.set_client_timer(id, None);
        Some((job, self.clients[id].rank.map(|_| self.clients[id].heartbeat_timeout)))
    }

    pub fn fell_silent(&mut self, id: ClientId, now: Instant) {
        self.now = now;
        let timeout = show_duration(self.clients[id].heartbeat_timeout);
        self.evict(id, &Verdict::Lost(wording::no_heartbeat(timeout)));
    }

    fn evict(&mut self, client: ClientId, verdict: &Verdict) {
        let Some((job, rank)) = self.detach(client) else { return };
        let why = Kind::PeerLost.error(match verdict {
            Verdict::Left => wording::dropped(rank, wording::process_ended()),
            Verdict::Lost(why) => wording::dropped(rank, why),
        });
        self.actions.push_back(Action::Close { client, why });
        self.depart(job, rank, verdict);
    }

    pub(super) fn settle(&mut self, job: JobId, rank: u32, verdict: &Verdict) -> Result<()> {
        let roster = &mut self.jobs[job].roster;
        if rank >= roster.world_size {
            return Err(Kind::Invalid.error(wording::no_such_rank(rank, roster.world_size)));
        }
        let verdict = match verdict {
            Verdict::Left => Verdict::Left,
            Verdict::Lost(why) => Verdict::Lost(printable(kept_reason(why))),
        };
        let member = roster.members.entry(rank).or_insert_with(|| Member::unclaimed(self.now));
        match (member.client, member.status.state, &verdict) {
            (Some(client), ..) => self.evict(client, &verdict),
            // Its replacement may have ended well without ever connecting.
            (_, MemberState::Lost, Verdict::Left) if self.settings.restart_ranks => {
                self.depart(job, rank, &verdict);
            }
            (_, MemberState::Lost, _) | (_, MemberState::Left, Verdict::Left) => {}
            _ => self.depart(job, rank, &verdict),
        }
        Ok(())
    }

    fn leave_groups(&mut self, job: JobId, rank: u32) {
        let roster = &mut self.jobs[job].roster;
        let obstacle = roster.obstacle(rank);
        let groups = roster.members.get_mut(&rank).map(|member| take(&mut member.groups));
        for group in groups.unwrap_or_default() {
            self.leave_group(job, group, rank, &obstacle);
        }
    }

    /// Records that a rank with no client has gone, and fails whatever needed it.
    fn depart(&mut self, job: JobId, rank: u32, verdict: &Verdict) {
        self.stop_awaiting_verdict(job, rank);
        let (state, kind, why) = match verdict {
            Verdict::Left => (MemberState::Left, EventKind::Left, ""),
            Verdict::Lost(why) => (MemberState::Lost, EventKind::Lost, why.as_str()),
        };
        let lost = state == MemberState::Lost;
        let Some(member) = self.jobs[job].roster.mark_gone(rank, state) else { return };
        why.clone_into(&mut member.status.why);
        let (transient, never_joined) = (member.transient, member.claims == 0);
        let obstacle = self.jobs[job].roster.obstacle(rank);

        if lost && !self.settings.restart_ranks {
            self.fail_waits(job, &obstacle);
        } else if !lost && never_joined {
            let waiters = take(&mut self.jobs[job].waiting_for_members);
            self.obstruct(waiters, &obstacle);
        }
        self.leave_groups(job, rank);
        if lost || !transient {
            self.fail_rounds(job, &obstacle, WHOLE_JOB..=WHOLE_JOB);
            self.announce(job, kind, Some(rank), obstacle.why.clone(), true);
        }
        if transient {
            self.jobs[job].roster.unmark_gone(rank);
            self.jobs[job].roster.members.remove(&rank);
        }
    }

    fn fail_waits(&mut self, job: JobId, by: &Obstacle) {
        let job = &mut self.jobs[job];
        // A rank that hosts the store may exit at this news, and take the store with it. Members
        // that are not in a call just now must still be able to name the first cause.
        if !std::mem::replace(&mut job.roster.alerted, true) {
            let clients = job.roster.members.values().filter_map(|member| member.client);
            let why = Kind::PeerLost.error(&by.why);
            self.actions.extend(clients.map(|client| Action::Alert { client, why: why.clone() }));
        }
        let waiters =
            take(&mut job.member_waits).into_iter().chain(take(&mut job.waiting_for_members));
        self.obstruct(waiters, by);
    }

    /// The next commit in this client's job comes with a call to rejoin.
    pub fn call_for_rejoin(&mut self, client: ClientId) {
        if let Some(job) = self.clients[client].job {
            self.jobs[job].roster.wants_rejoin = true;
        }
    }

    pub(super) fn abort(&mut self, caller: Caller, code: i32, message: &str) {
        let Caller { job, rank, .. } = caller;
        let roster = &mut self.jobs[job].roster;
        if roster.abort.as_ref().is_some_and(|(first, _)| first.code != REVOKED || code == REVOKED)
        {
            return;
        }
        let message = kept_reason(message).to_owned();
        let who = rank.map_or_else(wording::launcher, |rank| roster.members[&rank].title(rank));
        let why = match code {
            REVOKED => format!("{who}: {}", wording::revocation()),
            _ => wording::aborted(who, printable(&message)),
        };
        let obstacle = Obstacle { rank, why };
        roster.abort = Some((Abort { rank, code, message }, obstacle.clone()));
        self.fail_waits(job, &obstacle);
        self.fail_rounds(job, &obstacle, WHOLE_JOB..=u32::MAX);
        self.announce(job, EventKind::Aborted, rank, obstacle.why, true);
    }
}
