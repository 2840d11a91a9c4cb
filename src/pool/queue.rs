//! Where each of a pool's tasks is: in the backlog, in a slot, ready, or with the caller.
//!
//! Slots are given out in submission order, so ordered delivery can never wait for room.

use std::collections::VecDeque;

use super::engine::Buffer;
use super::in_flight::{Finished, InFlight, NewTask};
use super::items::Items;
use super::options::Options;
use super::seed;
use super::shm::Memory;
use super::shm::sleep::ANY_TASK;
use crate::sys::allocate;
use crate::sys::view::Writable;
use crate::{Result, bail};

/// A task's result.
#[derive(Debug)]
pub struct Delivery<'a> {
    pub buffer: Buffer,
    /// All of the buffer. The outcome says how much of it the task has filled.
    pub output: Writable<'a>,
    pub tag: u64,
    pub outcome: Result<usize>,
}

#[derive(Default)]
struct Entry {
    tag: u64,
    outcome: Option<Result<usize>>,
}

#[derive(Default)]
pub struct TaskQueue {
    entries: Vec<Entry>,
    /// A stack, so that the warmest buffer is used next.
    free: Vec<usize>,
    /// Tasks that wait for a slot.
    backlog: Items,
    /// Slots in the order of delivery: if ordered, from their launch; otherwise once ended.
    to_deliver: VecDeque<usize>,
    /// How many at the front of `to_deliver` have ended.
    pub ready: usize,
    /// Tasks that have been submitted, and neither delivered nor cleared.
    pub outstanding: usize,
    pub held: usize,
    /// Zero has no limit.
    max_queued: usize,
    ordered: bool,
    seed: u64,
    pub release_elsewhere: bool,
}

impl TaskQueue {
    pub fn new(depth: usize, options: &Options<'_>) -> Result<Self> {
        Ok(Self {
            entries: allocate::collect((0..depth).map(|_| Entry::default()))?,
            free: allocate::collect((0..depth).rev())?,
            to_deliver: allocate::reserved(depth)?.into(),
            max_queued: options.max_queued,
            ordered: options.ordered,
            seed: options.seed,
            release_elsewhere: options.release_elsewhere,
            ..Self::default()
        })
    }

    /// Tasks that had not started at the last `collect`.
    #[inline]
    pub fn queued(&self, in_flight: &InFlight) -> usize {
        self.backlog.len() + in_flight.queued()
    }

    #[inline(always)]
    pub fn can_accept(&mut self, in_flight: &mut InFlight) -> bool {
        self.max_queued == 0 || self.queued(in_flight) < self.max_queued || {
            self.collect(in_flight);
            self.queued(in_flight) < self.max_queued
        }
    }

    /// The most results that can become ready without a release.
    pub fn room(&self) -> usize {
        self.entries.len() - self.held
    }

    #[inline(always)]
    pub fn submit(&mut self, in_flight: &mut InFlight, tag: u64, input: &[u8]) -> Result<()> {
        // A free slot means an empty backlog, so this overtakes nothing.
        match self.free.pop() {
            Some(slot) => self.launch(in_flight, slot, tag, input),
            None => self.backlog.push(tag, input)?,
        }
        self.outstanding += 1;
        Ok(())
    }

    #[inline(always)]
    fn launch(&mut self, in_flight: &mut InFlight, slot: usize, tag: u64, input: &[u8]) {
        self.entries[slot].tag = tag;
        if self.ordered {
            self.to_deliver.push_back(slot);
        }
        in_flight.launch(slot, NewTask { tag, seed: seed::derive(self.seed, tag), input });
    }

    #[inline]
    fn refill(&mut self, in_flight: &mut InFlight) {
        while !self.backlog.is_empty()
            && let Some(slot) = self.free.pop()
        {
            let mut backlog = std::mem::take(&mut self.backlog);
            backlog.pop(|tag, input| self.launch(in_flight, slot, tag, input));
            self.backlog = backlog;
        }
    }

    /// Catches up with the workers.
    #[inline]
    pub fn collect(&mut self, in_flight: &mut InFlight) {
        in_flight.collect(|slot, finished| match finished {
            Finished::Abandoned => self.free.push(slot),
            Finished::Ended(outcome) => {
                self.entries[slot].outcome = Some(outcome);
                if !self.ordered {
                    self.to_deliver.push_back(slot);
                }
            }
        });
        while let Some(&slot) = self.to_deliver.get(self.ready)
            && self.entries[slot].outcome.is_some()
        {
            self.ready += 1;
        }
        self.refill(in_flight);
    }

    /// Refuses a wait that could never end.
    pub fn check_reachable(&self, wanted: usize) -> Result<()> {
        let (held, depth) = (self.held, self.entries.len());
        if wanted > depth {
            bail!(Limit, "{wanted} results cannot be ready at once; the depth is {depth}");
        }
        if wanted > self.room() && !self.release_elsewhere {
            bail!(
                Limit,
                "the caller holds {held} results and the depth is {depth}: release some, or raise depth"
            );
        }
        Ok(())
    }

    /// The ticket to await for one more result.
    pub fn next_ticket(&self, in_flight: &InFlight) -> u64 {
        self.to_deliver.get(self.ready).map_or(ANY_TASK, |&slot| in_flight.ticket(slot))
    }

    #[inline(always)]
    pub fn take<'a>(&mut self, memory: &'a Memory) -> Option<Delivery<'a>> {
        let slot = *self.to_deliver.front().filter(|_| self.ready > 0)?;
        let outcome = self.entries[slot].outcome.take()?;
        self.to_deliver.pop_front();
        self.ready -= 1;
        self.outstanding -= 1;
        self.held += 1;
        let tag = self.entries[slot].tag;
        Some(Delivery { buffer: Buffer(slot), output: memory.output(slot), tag, outcome })
    }

    #[inline(always)]
    pub fn release(&mut self, in_flight: &mut InFlight, slot: usize) {
        self.held -= 1;
        self.free.push(slot);
        self.refill(in_flight);
    }

    pub fn clear(&mut self, in_flight: &mut InFlight) {
        self.backlog.clear();
        for slot in self.to_deliver.drain(..) {
            if self.entries[slot].outcome.take().is_some() {
                self.free.push(slot);
            }
        }
        in_flight.abandon_all(|slot, _| self.free.push(slot));
        (self.ready, self.outstanding) = (0, 0);
    }
}
