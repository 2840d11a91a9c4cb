//! The data of one job. Different jobs share nothing but the memory limit.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;

use super::ClientId;
use super::groups::Group;
use super::keys::Value;
use super::rank_set::RankSet;
use super::rounds::{Round, RoundKey};
use super::waiters::WaiterId;
use crate::store::status::{Abort, Event, MemberState};
use crate::store::wording;
use crate::sys::clock::Instant;

/// Waiters in the order in which they came.
pub(super) type Waiters = BTreeSet<WaiterId>;

#[derive(Default)]
pub(super) struct Job {
    pub name: String,
    pub clients: usize,
    pub values: BTreeMap<Bytes, Value>,
    /// Never holds an empty queue.
    pub queues: BTreeMap<Bytes, VecDeque<Bytes>>,
    /// By the name of the key or queue.
    pub waiting_on: HashMap<Bytes, Waiters>,
    /// Members' waits for keys and queues, which a loss ends.
    pub member_waits: Waiters,
    pub waiting_for_members: Waiters,
    pub watching_losses: Waiters,
    pub watching_all: Waiters,
    /// Foreign clients in the barrier that counts heads.
    pub counted: Waiters,
    pub rounds: BTreeMap<RoundKey, Round>,
    pub groups: HashMap<u32, Group>,
    pub last_group: u32,
    pub roster: Roster,
}

impl Job {
    pub fn new(name: &str, world_size: u32) -> Self {
        Self { name: name.to_owned(), roster: Roster::new(world_size), ..Self::default() }
    }

    pub fn queue_len(&self, name: &[u8]) -> usize {
        self.queues.get(name).map_or(0, VecDeque::len)
    }

    /// Whether no later client could tell this job from a new one.
    pub fn is_unused(&self) -> bool {
        let seats = self.roster.seats.len();
        self.clients == 0
            && self.values.is_empty()
            && self.queues.is_empty()
            && (seats == 0 || seats == self.roster.world_size as usize)
    }
}

/// A rank that has been claimed or settled.
pub(super) struct Seat {
    pub state: MemberState,
    pub client: Option<ClientId>,
    pub host: String,
    pub pid: u32,
    pub claims: u32,
    pub transient: bool,
    pub step: Option<u64>,
    pub active_at: Instant,
    pub pause: Pause,
    pub gone_order: Option<u32>,
    pub told_of: Option<u32>,
    /// From the first to the last of the latest run of such news.
    pub told: Option<Range<Instant>>,
    pub why: String,
    pub verdict_due: Option<Instant>,
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) enum Pause {
    None,
    Until(Instant),
    UntilProgress,
}

impl Seat {
    pub fn unclaimed(now: Instant) -> Self {
        Self {
            state: MemberState::Absent,
            client: None,
            host: String::new(),
            pid: 0,
            claims: 0,
            transient: false,
            step: None,
            active_at: now,
            pause: Pause::None,
            gone_order: None,
            told_of: None,
            told: None,
            why: String::new(),
            verdict_due: None,
            groups: Vec::new(),
        }
    }

    /// "rank 2 (host a, pid 7)".
    pub fn title(&self, rank: u32) -> String {
        match self.claims {
            0 => wording::unjoined_rank(rank),
            _ => wording::joined_rank(rank, wording::process(&self.host, self.pid)),
        }
    }

    /// The sentence for a rank that has left or been lost.
    pub fn fate(&self, rank: u32) -> String {
        match self.state {
            MemberState::Lost => wording::was_lost(self.title(rank), &self.why),
            _ => wording::has_left(self.title(rank)),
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
    pub seats: HashMap<u32, Seat>,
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
    /// One more than the highest step at which a rank was told to go on.
    first_uncleared_step: u64,
}

impl Roster {
    pub fn new(world_size: u32) -> Self {
        Self { world_size, ..Self::default() }
    }

    pub fn unseated(&self) -> usize {
        self.world_size as usize - self.seats.len()
    }

    pub fn log_end(&self) -> u64 {
        self.log_start + self.log.len() as u64
    }

    pub fn obstacle(&self, rank: u32) -> Obstacle {
        Obstacle { rank: Some(rank), why: self.seats[&rank].fate(rank) }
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
}
