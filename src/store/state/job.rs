//! The data of one job. Different jobs share nothing but the memory limit.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bytes::Bytes;

use super::WaiterId;
use super::batches::Batched;
use super::feed::Feed;
use super::rank_set::RankSet;
use super::roster::{Obstacle, Roster};
use super::round::{Round, RoundKey};
use crate::store::describe::first_ranges_text;
use crate::store::wording;
use crate::sys::allocate;
use crate::{Kind, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub bytes: Bytes,
    /// A CuPy client set it as an integer, and gets it back as one. The bytes are decimal text.
    pub cupy_integer: bool,
}

impl Value {
    pub fn new(bytes: Bytes) -> Self {
        Self { bytes, cupy_integer: false }
    }

    pub fn copied(bytes: &[u8]) -> Result<Self> {
        allocate::copy(bytes).map(|copy| Self::new(copy.into()))
    }
}

pub(super) struct Group {
    /// The job's rank at each place.
    pub ranks: Vec<u32>,
    /// The same ranks in ascending order, and as runs, for naming those that a round lacks.
    pub sorted: Vec<u32>,
    pub runs: RankSet,
    /// The place of each rank that still holds the group.
    pub holders: HashMap<u32, u32>,
    /// Set for good when the first member goes.
    pub broken: Option<Obstacle>,
}

impl Group {
    pub fn new(ranks: Vec<u32>) -> Self {
        let (mut sorted, mut runs) = (ranks.clone(), RankSet::default());
        sorted.sort_unstable();
        sorted.iter().for_each(|&rank| runs.insert(rank));
        let holders = ranks.iter().copied().zip(0..).collect();
        Self { ranks, sorted, runs, holders, broken: None }
    }

    /// Where a member stands in `sorted`.
    pub fn order_of(&self, rank: u32) -> u32 {
        self.sorted.partition_point(|&lower| lower < rank) as u32
    }

    /// The ranks of the job whose indices in `sorted` are not among `present`.
    pub fn absent_text(&self, present: &RankSet) -> String {
        let (size, rank) = (self.sorted.len() as u32, |order: u32| self.sorted[order as usize]);
        let runs = present.gaps(size).flat_map(|(from, to)| self.runs.within(rank(from), rank(to)));
        first_ranges_text(runs, size - present.count())
    }
}

/// Waiters in the order in which they came.
pub(super) type Waiters = BTreeSet<WaiterId>;

#[derive(Default)]
pub(super) struct Job {
    pub name: String,
    pub clients: usize,
    pub values: BTreeMap<Bytes, Value>,
    /// Never holds an empty queue.
    pub queues: BTreeMap<Bytes, VecDeque<Bytes>>,
    /// By prefix. Never holds one that nobody watches.
    pub feeds: BTreeMap<Bytes, Feed>,
    /// By the name of the key, queue or prefix.
    pub waiting_on: HashMap<Bytes, Waiters>,
    /// Members' waits for keys and queues, which a loss ends.
    pub member_waits: Waiters,
    pub waiting_for_members: Waiters,
    pub watching_losses: Waiters,
    pub watching_all: Waiters,
    /// Foreign clients in the barrier that only counts its callers.
    pub counted: Waiters,
    pub rounds: BTreeMap<RoundKey, Round>,
    pub batched: Option<Batched>,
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

    pub fn place_in(&self, group: u32, rank: u32) -> Result<(&Group, u32)> {
        let found =
            self.groups.get(&group).and_then(|group| Some((group, *group.holders.get(&rank)?)));
        found.ok_or_else(|| Kind::Invalid.error(wording::not_in_subgroup()))
    }

    pub fn stop_waiting_on(&mut self, name: &[u8], waiter: WaiterId) {
        if let Some(waiters) = self.waiting_on.get_mut(name) {
            waiters.remove(&waiter);
            if waiters.is_empty() {
                self.waiting_on.remove(name);
            }
        }
    }

    /// Whether no later client could tell this job from a new one.
    pub fn is_unused(&self) -> bool {
        let claimed = self.roster.members.len();
        self.clients == 0
            && self.values.is_empty()
            && self.queues.is_empty()
            && (claimed == 0 || claimed == self.roster.world_size as usize)
    }
}
