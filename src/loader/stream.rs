//! Reads a source or a sampler on a thread of its own, behind a bounded queue.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::sync::Parker;

use super::queue::{BatchQueue, Feed, Front};
use super::read_ahead::{ReadAhead, Start};
use super::shard::Place;
use super::steps::Steps;
use crate::Result;
use crate::pool::engine::Engine;
use crate::pool::items::Items;
use crate::pool::readiness;
use crate::pool::shm::sleep::ANY_TASK;

pub struct Producer {
    steps: Box<dyn Steps>,
    parker: Parker,
    turn: Arc<AtomicU64>,
    own_turn: u64,
    /// What is left of this rank's share of the step.
    share: Items,
    batch: Items,
}

/// Makes both ends of a queue that holds `capacity` batches.
pub fn connect(steps: Box<dyn Steps>, capacity: usize) -> (Producer, ReadAhead) {
    let (parker, turn) = (Parker::new(), Arc::<AtomicU64>::default());
    let read_ahead = ReadAhead::new(capacity, turn.clone(), parker.unparker().clone());
    let (share, batch) = Default::default();
    (Producer { steps, parker, turn, own_turn: 0, share, batch }, read_ahead)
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
                Ok(Some(start)) => {
                    let mut end = Some(self.read_epoch(engine, start));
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

    fn read_epoch(&mut self, engine: &Engine<BatchQueue>, start: Start) -> Result<()> {
        let Start { epoch, first_batch, shard } = start;
        let per_step = shard.batches_per_step;
        let mut step = self.steps.begin(epoch, first_batch / per_step)?;
        while !self.interrupted() {
            self.share.clear();
            let unwanted = || self.turn.load(Relaxed) != self.own_turn;
            let read = self.steps.read((epoch, step), &shard, &mut self.share, &unwanted);
            let numbers = step * per_step..(step + 1) * per_step;
            for place in numbers.map_while(|number| shard.place(number, read.samples)) {
                self.cut_batch(place, shard.batch_size as usize)?;
                if place.number >= first_batch {
                    self.post_batch(engine, place);
                }
            }
            if let Some(end) = read.end {
                return end;
            }
            step += 1;
        }
        Ok(())
    }

    /// Moves the next items of the share into the batch.
    fn cut_batch(&mut self, place: Place, batch_size: usize) -> Result<()> {
        self.batch.clear();
        if place.is_last_in_step {
            std::mem::swap(&mut self.batch, &mut self.share);
        }
        let mut moved = Ok(());
        while moved.is_ok() && self.batch.len() < batch_size && !self.share.is_empty() {
            self.share.pop(|index, item| moved = self.batch.push(index, item));
        }
        moved
    }

    fn post_batch(&mut self, engine: &Engine<BatchQueue>, place: Place) {
        self.post(engine, |items, read_ahead| {
            let room = read_ahead.batches.len() < read_ahead.capacity;
            if room {
                let spare = read_ahead.spare.pop().unwrap_or_default();
                read_ahead.batches.push_back((place, std::mem::replace(items, spare)));
            }
            room
        });
    }

    /// Repeats `put` until it succeeds, or this epoch is no longer wanted.
    fn post(
        &mut self,
        engine: &Engine<BatchQueue>,
        mut put: impl FnMut(&mut Items, &mut ReadAhead) -> bool,
    ) {
        while !engine.with(|locked| match &mut locked.queue.feed {
            Feed::Stream(read_ahead) if !self.interrupted() => {
                let posted = put(&mut self.batch, read_ahead);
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
