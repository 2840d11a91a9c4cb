//! The changes under one prefix that some watch has yet to fetch. Its watches share it, so a change
//! is kept once however many ranks watch.

use std::collections::{BTreeMap, VecDeque};

use super::ENTRY_COST;
use super::memory::Memory;
use crate::store::change::Change;

/// A reply stops at the first change that takes it past this.
const BATCH_BYTES: usize = 1 << 20;

fn cost(change: &Change) -> usize {
    ENTRY_COST + change.key.len() + change.value.len()
}

/// Changes are numbered, and a watch's place is the number of the next one that it will fetch.
#[derive(Default)]
pub(super) struct Feed {
    changes: VecDeque<Change>,
    /// The number of the first of them. A watch whose place is lower has fallen behind.
    start: u64,
    bytes: usize,
    /// How many watches are at each place.
    places: BTreeMap<u64, usize>,
}

impl Feed {
    fn end(&self) -> u64 {
        self.start + self.changes.len() as u64
    }

    pub fn is_watched(&self) -> bool {
        !self.places.is_empty()
    }

    /// Returns the new watch's place.
    pub fn enter(&mut self) -> u64 {
        self.enter_at(self.end())
    }

    fn enter_at(&mut self, place: u64) -> u64 {
        *self.places.entry(place).or_default() += 1;
        place
    }

    pub fn leave(&mut self, place: u64, memory: &mut Memory) {
        match self.places.get_mut(&place) {
            Some(watches @ 2..) => *watches -= 1,
            _ => _ = self.places.remove(&place),
        }
        self.drop_unwanted(memory);
    }

    /// Never fails the write behind it. `None` is a change that there was no memory to make.
    /// The oldest changes go until the rest are within `limit`, though the newest may exceed it alone.
    pub fn push(&mut self, change: Option<Change>, limit: usize, memory: &mut Memory) {
        let needed = change.as_ref().map_or(0, cost);
        while self.bytes + needed > limit && self.drop_oldest(memory) {}
        match change {
            Some(change) if self.changes.try_reserve(1).is_ok() && memory.take(needed).is_ok() => {
                self.bytes += needed;
                self.changes.push_back(change);
            }
            _ => {
                self.clear(memory);
                self.start += 1;
            }
        }
        self.drop_unwanted(memory);
    }

    /// Its watches that had changes to fetch fall behind. False if there were none.
    pub fn clear(&mut self, memory: &mut Memory) -> bool {
        let changes = std::mem::take(&mut self.changes);
        self.start += changes.len() as u64;
        memory.give_back(std::mem::take(&mut self.bytes));
        !changes.is_empty()
    }

    /// What a watch has not had yet, if there is anything. Moves its place.
    pub fn fetch(&mut self, place: &mut u64, memory: &mut Memory) -> Option<Vec<Change>> {
        let (batch, next) = match place.checked_sub(self.start) {
            None => (vec![Change::MISSED], self.end()),
            Some(_) if *place == self.end() => return None,
            Some(had) => {
                let mut bytes = 0;
                let has_room = |change: &&Change| {
                    let before = bytes;
                    bytes += cost(change);
                    before < BATCH_BYTES
                };
                let batch = self.changes.range(had as usize..).take_while(has_room).cloned();
                let batch: Vec<Change> = batch.collect();
                let next = *place + batch.len() as u64;
                (batch, next)
            }
        };
        let old = std::mem::replace(place, self.enter_at(next));
        self.leave(old, memory);
        Some(batch)
    }

    /// A watch that has fallen behind wants nothing until it has been told so.
    fn drop_unwanted(&mut self, memory: &mut Memory) {
        let wanted = self.places.range(self.start..).next().map_or(u64::MAX, |(&place, _)| place);
        while self.start < wanted && self.drop_oldest(memory) {}
        if self.changes.capacity() > 4 * self.changes.len() + 4 {
            self.changes.shrink_to(2 * self.changes.len());
        }
    }

    fn drop_oldest(&mut self, memory: &mut Memory) -> bool {
        let Some(change) = self.changes.pop_front() else { return false };
        self.start += 1;
        self.bytes -= cost(&change);
        memory.give_back(cost(&change));
        true
    }
}
