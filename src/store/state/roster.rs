//! Who is in one run of a job, and who has gone.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::ClientId;
use super::rank_set::RankSet;
use crate::Result;
use crate::store::request::{Claim, Reply};
use crate::store::status::{Abort, Event, MemberState, MemberStatus};
use crate::store::vote::{Ballot, Decision};
use crate::store::wording;
use crate::sys::clock::Instant;

/// A rank that has been claimed or settled.
#[derive(Default)]
pub(super) struct Member {
    /// Without what changes by itself, or is kept elsewhere: `member_status` fills that in.
    pub status: MemberStatus,
    pub client: Option<ClientId>,
    pub claims: u32,
    pub transient: bool,
    /// Its latest progress, or the end of its pause. `None` in a pause that only progress ends.
    pub idle_from: Option<Instant>,
    pub verdict_due: Option<Instant>,
    pub groups: Vec<u32>,
}

impl Member {
    pub fn unclaimed(now: Instant) -> Self {
        Self { idle_from: Some(now), ..Self::default() }
    }

    fn process(&self) -> String {
        wording::process(&self.status.host, self.status.pid)
    }

    /// "rank 2 (host a, pid 7)".
    pub fn title(&self, rank: u32) -> String {
        match self.claims {
            0 => wording::unjoined_rank(rank),
            _ => wording::joined_rank(rank, self.process()),
        }
    }
}

/// Why a call cannot go on, and the rank to blame.
#[derive(Clone)]
pub(super) struct Obstacle {
    pub rank: Option<u32>,
    pub why: String,
}

/// Who is in one run of a job.
#[derive(Default)]
pub(super) struct Roster {
    pub world_size: u32,
    pub members: HashMap<u32, Member>,
    pub connected: u32,
    pub ever_joined: RankSet,
    /// Ranks by the order in which they went.
    pub lost: BTreeMap<u32, u32>,
    pub left: BTreeMap<u32, u32>,
    pub departures: u32,
    pub log: VecDeque<Event>,
    /// The number of the log's first event.
    pub log_start: u64,
    /// The number after the latest loss's, so that most looks at the log need no search.
    pub losses_end: u64,
    pub abort: Option<(Abort, Obstacle)>,
    /// The members have been told of the first loss or abort.
    pub alerted: bool,
    pub stop_step: Option<u64>,
    /// The launcher has a rank to let in or out at the next commit.
    pub wants_rejoin: bool,
    /// One more than the highest step at which a rank was told to go on.
    first_uncleared_step: u64,
}

impl Roster {
    pub fn new(world_size: u32) -> Self {
        Self { world_size, ..Self::default() }
    }

    pub fn unclaimed_ranks(&self) -> usize {
        self.world_size as usize - self.members.len()
    }

    pub fn log_end(&self) -> u64 {
        self.log_start + self.log.len() as u64
    }

    /// For a rank that has left or been lost.
    pub fn obstacle(&self, rank: u32) -> Obstacle {
        let member = &self.members[&rank];
        let why = match member.status.state {
            MemberState::Lost => wording::was_lost(member.title(rank), &member.status.why),
            _ => wording::has_left(member.title(rank)),
        };
        Obstacle { rank: Some(rank), why }
    }

    pub fn aborted(&self) -> Option<Obstacle> {
        self.abort.as_ref().map(|(_, obstacle)| obstacle.clone())
    }

    /// What ends a member's wait for a key.
    pub fn obstacle_to_waits(&self, restart_ranks: bool) -> Option<Obstacle> {
        let lost = self.lost.values().next().filter(|_| !restart_ranks);
        self.aborted().or_else(|| lost.map(|&rank| self.obstacle(rank)))
    }

    /// What keeps a round of the whole job from finishing. A loss explains more than a departure.
    pub fn obstacle_to_rounds(&self) -> Option<Obstacle> {
        let gone = self.lost.values().chain(self.left.values()).next();
        self.aborted().or_else(|| gone.map(|&rank| self.obstacle(rank)))
    }

    /// No rank can be past the stop step when it is chosen, so all of them reach it.
    pub fn should_stop(&mut self, step: Option<u64>, request: bool) -> bool {
        if request {
            self.stop_step.get_or_insert(self.first_uncleared_step);
        }
        let Some(step) = step else { return false };
        let stop = self.stop_step.is_some_and(|stop_step| step >= stop_step);
        if !stop {
            self.first_uncleared_step = self.first_uncleared_step.max(step.saturating_add(1));
        }
        stop
    }

    /// Whether a commit would come with no other news.
    pub fn is_quiet(&self) -> bool {
        !self.wants_rejoin && self.stop_step.is_none()
    }

    pub fn count_votes(
        &mut self,
        mut ballots: impl Iterator<Item = Ballot> + Clone,
    ) -> Result<Reply> {
        let mut decision = Decision::count(ballots.clone())?;
        if decision.stop {
            self.stop_step = self.stop_step.or(ballots.find_map(|ballot| ballot.step));
        }
        if decision.commit {
            (decision.rejoin, decision.stop) = (self.wants_rejoin, self.stop_step.is_some());
        }
        Ok(if decision == Decision::COMMIT {
            Reply::Done
        } else {
            Reply::Number(decision.bits().into())
        })
    }

    pub fn refusal(&self, claim: &Claim) -> Option<String> {
        let Claim { rank, world_size, pid, .. } = *claim;
        let claimant = || wording::process(claim.printable_host(), pid);
        if world_size != self.world_size {
            let connected = self.members.iter().filter(|(_, member)| member.client.is_some());
            let witness = connected.min_by_key(|&(rank, _)| rank);
            let witness =
                witness.map_or("its launcher".to_owned(), |(&rank, member)| member.title(rank));
            let claimant = wording::joined_rank(rank, claimant());
            return Some(wording::other_world_size(claimant, world_size, witness, self.world_size));
        }
        let holder = self.members.get(&rank).filter(|member| member.client.is_some())?;
        Some(wording::rank_taken(rank, holder.process(), claimant()))
    }

    /// Takes a rank off the lists of those that have gone.
    pub fn unmark_gone(&mut self, rank: u32) {
        if let Some(order) = self.members.get(&rank).and_then(|member| member.status.gone_order) {
            self.lost.remove(&order);
            self.left.remove(&order);
        }
    }

    /// Gives a rank its place in the order of going, unless it has one.
    pub fn mark_gone(&mut self, rank: u32, state: MemberState) -> Option<&mut Member> {
        self.unmark_gone(rank);
        let member = self.members.get_mut(&rank)?;
        let order = *member.status.gone_order.get_or_insert_with(|| {
            self.departures += 1;
            self.departures - 1
        });
        member.status.state = state;
        match state {
            MemberState::Lost => self.lost.insert(order, rank),
            MemberState::Left => self.left.insert(order, rank),
            _ => None,
        };
        Some(member)
    }
}
