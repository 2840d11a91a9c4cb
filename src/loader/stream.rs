//! A source that is read in sequence, on a thread of its own, behind a bounded queue.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::sync::Parker;

use super::order::{Remainder, Shard};
use super::queue::{BatchQueue, Feed, Front};
use super::read_ahead::ReadAhead;
use crate::Result;
use crate::pool::engine::Engine;
use crate::pool::items::Items;
use crate::pool::readiness;
use crate::pool::shm::sleep::ANY_TASK;

pub trait Source: Send {
    /// Goes to the start of an epoch.
    fn reset(&mut self, epoch: u64) -> Result<()>;
    /// `None` at the epoch's end.
    fn next(&mut self) -> Result<Option<&[u8]>>;
}

/// How far the source got in one batch.
enum Filled {
    Whole,
    /// The epoch ended. True if some rank has a sample in this batch.
    Part(bool),
    Interrupted,
}

pub struct Producer {
    source: Box<dyn Source>,
    shard: Shard,
    parker: Parker,
    turn: Arc<AtomicU64>,
    own_turn: u64,
    items: Items,
    /// The first item of the latest round, which ranks repeat if the source ends before theirs.
    stand_in: Vec<u8>,
}

/// Makes both ends of a queue that holds `capacity` batches.
pub fn connect(source: Box<dyn Source>, shard: Shard, capacity: usize) -> (Producer, ReadAhead) {
    let (parker, turn) = (Parker::new(), Arc::<AtomicU64>::default());
    let read_ahead = ReadAhead::new(capacity, turn.clone(), parker.unparker().clone());
    let (items, stand_in) = Default::default();
    (Producer { source, shard, parker, turn, own_turn: 0, items, stand_in }, read_ahead)
}

impl Producer {
    /// Reads each epoch that is asked for, until the loader shuts down.
    pub fn run(mut self, engine: &Engine<BatchQueue>) {
        loop {
            let request = engine.with_open(|locked| {
                self.own_turn = self.turn.load(Relaxed);
                let Feed::Stream(read_ahead) = &mut locked.queue.feed else { return Ok(None) };
                Ok(read_ahead.request.take())
            });
            match request {
                Ok(Some((epoch, first_batch))) => {
                    let mut end = Some(self.read_epoch(engine, epoch, first_batch));
                    self.post(engine, |_, read_ahead| {
                        read_ahead.end = end.take();
                        true
                    });
                }
                Ok(None) => self.parker.park(),
                Err(_) => return,
            }
        }
    }

    fn interrupted(&self) -> bool {
        self.turn.load(Relaxed) != self.own_turn
    }

    fn read_epoch(
        &mut self,
        engine: &Engine<BatchQueue>,
        epoch: u64,
        first_batch: u64,
    ) -> Result<()> {
        self.source
            .reset(epoch)
            .map_err(|error| error.context(format!("the source's reset for epoch {epoch}")))?;
        for number in 0.. {
            self.items.clear();
            let filled = self.fill(number);
            let keep_part = self.shard.remainder != Remainder::Drop;
            let keep = match filled {
                Ok(Filled::Whole) => true,
                Ok(Filled::Part(any)) => any && keep_part,
                Ok(Filled::Interrupted) => false,
                Err(_) => !self.items.is_empty() && keep_part,
            };
            if keep && number >= first_batch {
                self.post(engine, |items, read_ahead| {
                    let room = read_ahead.batches.len() < read_ahead.capacity;
                    if room {
                        let spare = read_ahead.spare.pop().unwrap_or_default();
                        read_ahead.batches.push_back(std::mem::replace(items, spare));
                    }
                    room
                });
            }
            if !matches!(filled?, Filled::Whole) {
                break;
            }
        }
        Ok(())
    }

    /// Reads a round of one item for each rank, for each place in the batch, and keeps this rank's.
    fn fill(&mut self, number: u64) -> Result<Filled> {
        let Shard { rank, world_size, batch_size, remainder } = self.shard;
        for place in 0..batch_size {
            let first = (number * batch_size + place) * world_size;
            for owner in 0..world_size {
                if self.interrupted() {
                    return Ok(Filled::Interrupted);
                }
                let index = first + owner;
                let next = self.source.next();
                match next.map_err(|error| error.context(format!("the source's item {index}")))? {
                    Some(item) if owner == rank => self.items.push(index, item)?,
                    Some(item) if owner == 0 && remainder == Remainder::Repeat => {
                        item.clone_into(&mut self.stand_in)
                    }
                    Some(_) => {}
                    None => {
                        if (1..=rank).contains(&owner) && remainder == Remainder::Repeat {
                            self.items.push(first, &self.stand_in)?;
                        }
                        return Ok(Filled::Part(place > 0 || owner > 0));
                    }
                }
            }
        }
        Ok(Filled::Whole)
    }

    /// Repeats `put` until it succeeds, or this epoch is no longer wanted.
    fn post(
        &mut self,
        engine: &Engine<BatchQueue>,
        mut put: impl FnMut(&mut Items, &mut ReadAhead) -> bool,
    ) {
        while !engine.with(|locked| match &mut locked.queue.feed {
            Feed::Stream(read_ahead) if !self.interrupted() => {
                let posted = put(&mut self.items, read_ahead);
                locked.wake_waiters = posted
                    && matches!(
                        locked.queue.front(),
                        Front::AllHeld | Front::AwaitingSource | Front::Filling(ANY_TASK)
                    );
                locked.queue.refill(&mut locked.in_flight);
                readiness::update(engine, locked);
                posted
            }
            _ => true,
        }) {
            self.parker.park();
        }
    }
}
