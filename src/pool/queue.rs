//! Where each of a pool's tasks is: in the backlog, in a slot, ready, or with the caller.
//!
//! Slots are given out in submission order, so ordered delivery can never wait for room.

use std::collections::VecDeque;

use super::in_flight::{Finished, InFlight, NewTask, Outcome};
use super::items::Items;
use super::seed;
use super::shm::sleep::ANY_TASK;
use crate::Result;
use crate::sys::allocate;

/// A task's result. Its slot is the caller's until released.
#[derive(Debug)]
pub struct Delivery {
    pub slot: usize,
    pub tag: u64,
    pub outcome: Outcome,
}

#[derive(Default)]
struct Entry {
    tag: u64,
    outcome: Option<Outcome>,
}

pub struct TaskQueue {
    entries: Vec<Entry>,
    /// A stack, so that the warmest buffer is used next.
    free: Vec<usize>,
    /// Tasks that wait for a slot.
    backlog: Items,
    /// Slots in the order of delivery: if ordered, from their launch; otherwise once ended.
    to_deliver: VecDeque<usize>,
    /// How many at the front of `to_deliver` have ended.
    ready: usize,
    outstanding: usize,
    held: usize,
    ordered: bool,
    seed: u64,
}

impl TaskQueue {
    pub fn new(depth: usize, ordered: bool, seed: u64) -> Result<Self> {
        Ok(Self {
            entries: allocate::collect((0..depth).map(|_| Entry::default()))?,
            free: allocate::collect((0..depth).rev())?,
            backlog: Items::default(),
            to_deliver: allocate::reserved(depth)?.into(),
            ready: 0,
            outstanding: 0,
            held: 0,
            ordered,
            seed,
        })
    }

    /// Tasks that have been submitted, and neither delivered nor cleared.
    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub fn ready(&self) -> usize {
        self.ready
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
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
        while self
            .to_deliver
            .get(self.ready)
            .is_some_and(|&slot| self.entries[slot].outcome.is_some())
        {
            self.ready += 1;
        }
        self.refill(in_flight);
    }

    /// The ticket to await for one more result.
    pub fn next_ticket(&self, in_flight: &InFlight) -> u64 {
        self.to_deliver.get(self.ready).map_or(ANY_TASK, |&slot| in_flight.ticket(slot))
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Delivery> {
        let slot = *self.to_deliver.front().filter(|_| self.ready > 0)?;
        let outcome = self.entries[slot].outcome.take()?;
        self.to_deliver.pop_front();
        self.ready -= 1;
        self.outstanding -= 1;
        self.held += 1;
        Some(Delivery { slot, tag: self.entries[slot].tag, outcome })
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
