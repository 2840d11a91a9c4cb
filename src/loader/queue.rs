//! Which batch each of the arena's buffers holds. A sample is one task, so a crash costs one sample.

use std::collections::VecDeque;

use super::batch::{BadSample, Batch, OnBad};
use super::order::Order;
use super::read_ahead::{ReadAhead, Start};
use super::shard::{Batching, Shard};
use crate::pool::in_flight::{Finished, InFlight, NewTask};
use crate::pool::readiness::Pollable;
use crate::pool::shm::Memory;
use crate::pool::shm::control::Shape;
use crate::pool::shm::fields::Field;
use crate::pool::shm::sleep::{ANY_TASK, WORKER_IDLE};
use crate::sys::allocate;
use crate::{Error, Result};

/// How many other indices are tried for a bad sample before its place is given up.
const MAX_REPLACEMENTS: u32 = 8;

/// Where an epoch's samples come from.
pub enum Feed {
    Range(Order),
    Stream(ReadAhead),
}

struct Epoch {
    number: u64,
    next_batch: u64,
    /// Set once the last batch has been launched.
    end: Option<Result<()>>,
    is_end_delivered: bool,
}

/// What the consumer would get now.
pub enum Front {
    NotStarted,
    Ready,
    /// Being filled, up to this ticket.
    Filling(u64),
    /// Every buffer is the caller's.
    AllHeld,
    AwaitingSource,
    Over(Result<()>),
}

/// What a queue is made with, and keeps.
pub struct Settings {
    pub batching: Batching,
    pub seed: u64,
    pub release_elsewhere: bool,
    pub on_bad: OnBad,
    /// A bad sample ends the epoch with its error.
    pub stops_at_bad: bool,
    /// Where each data set's indices end.
    pub dataset_ends: Vec<u64>,
}

pub struct BatchQueue {
    pub feed: Feed,
    pub shard: Shard,
    pub settings: Settings,
    /// The slots in a buffer: at least the shard's batch size.
    group: usize,
    epoch: Option<Epoch>,
    batches: Vec<Batch>,
    /// A stack, so that the warmest buffer is used next.
    free: Vec<usize>,
    /// Launched buffers, in the order of delivery.
    to_deliver: VecDeque<usize>,
    failures: Vec<(usize, Error)>,
    pub held: usize,
    pub launched_samples: u64,
}

impl BatchQueue {
    pub fn new(
        feed: Feed,
        shard: Shard,
        settings: Settings,
        shape: &Shape,
        fields: &[Field],
    ) -> Result<Self> {
        let (depth, group) = (shape.buffers, shape.group);
        let mut batches = allocate::collect((0..depth).map(|_| Batch::default()))?;
        // Small allocations may leave no memory even for an error's message.
        allocate::check_room(depth * Batch::bytes_needed(group, fields))?;
        batches.iter_mut().try_for_each(|batch| batch.reserve(group, fields))?;
        Ok(Self {
            feed,
            shard,
            settings,
            group,
            epoch: None,
            batches,
            free: allocate::collect((0..depth).rev())?,
            to_deliver: allocate::reserved(depth)?.into(),
            failures: Vec::new(),
            held: 0,
            launched_samples: 0,
        })
    }

    /// The samples in an epoch, if that is known beforehand.
    pub fn epoch_len(&self) -> Option<u64> {
        match &self.feed {
            Feed::Range(order) => Some(order.len),
            Feed::Stream(_) => None,
        }
    }

    /// Drops what is left of the current epoch, and begins another.
    pub fn start(&mut self, in_flight: &mut InFlight, start: Start) {
        // A buffer with a sample still running is freed when that sample finishes.
        self.free.extend(
            self.to_deliver.drain(..).filter(|&buffer| self.batches[buffer].in_flight == 0),
        );
        in_flight
            .abandon_all(|slot, _| forget(&mut self.batches, &mut self.free, slot / self.group));
        in_flight.set_epoch(start.epoch);
        if let Feed::Stream(read_ahead) = &mut self.feed {
            read_ahead.restart(start);
        }
        self.shard = start.shard;
        self.epoch = Some(Epoch {
            number: start.epoch,
            next_batch: start.first_batch,
            end: None,
            is_end_delivered: false,
        });
        self.refill(in_flight);
    }

    /// Launches batches while there are buffers for them.
    pub fn refill(&mut self, in_flight: &mut InFlight) {
        let Some(epoch) = &mut self.epoch else {
            return;
        };
        while epoch.end.is_none() {
            let next = match &self.feed {
                Feed::Range(order) => self.shard.place_in_epoch(epoch.next_batch, order.len),
                Feed::Stream(read_ahead) => read_ahead.batches.front().map(|(place, _)| *place),
            };
            let Some(place) = next else {
                return epoch.end = match &mut self.feed {
                    Feed::Range(_) => Some(Ok(())),
                    Feed::Stream(read_ahead) => read_ahead.end.take(),
                };
            };
            let Some(buffer) = self.free.pop() else {
                return;
            };
            let batch = &mut self.batches[buffer];
            batch.reset(epoch.number, place);
            let mut positions = self.shard.positions(place);
            let mut launch = |index: u64, input: &[u8]| {
                let slot = buffer * self.group + batch.in_flight;
                let position = positions.next().expect("each sample has a position");
                let seed = self.shard.seed(self.settings.seed, batch.epoch, position, 0);
                in_flight.launch(slot, NewTask { tag: index, seed, input });
                batch.columns[0].lens.push(0);
                batch.in_flight += 1;
                batch.last = Some((slot, in_flight.ticket(slot)));
            };
            let indices = &mut batch.indices;
            match &mut self.feed {
                Feed::Range(order) => {
                    order.indices(&self.shard, epoch.number, self.shard.positions(place), indices);
                    indices.iter().for_each(|&index| launch(index, &index.to_ne_bytes()));
                }
                Feed::Stream(read_ahead) => read_ahead.take_batch(|index, item| {
                    indices.push(index);
                    launch(index, item);
                }),
            }
            self.launched_samples += batch.indices.len() as u64;
            self.to_deliver.push_back(buffer);
            epoch.next_batch = place.number + 1;
        }
    }

    /// Catches up with the workers.
    pub fn collect(&mut self, in_flight: &mut InFlight) {
        let group = self.group;
        in_flight.collect(|slot, finished| {
            let batch = &mut self.batches[slot / group];
            batch.last.take_if(|(last, _)| *last == slot);
            match finished {
                Finished::Abandoned => forget(&mut self.batches, &mut self.free, slot / group),
                Finished::Ended(Ok(len)) => {
                    batch.columns[0].lens[slot % group] = len;
                    batch.in_flight -= 1;
                }
                Finished::Ended(Err(error)) => self.failures.push((slot, error)),
            }
        });
        while let Some((slot, error)) = self.failures.pop() {
            self.note_bad_sample(in_flight, slot, error);
        }
        self.refill(in_flight);
    }

    fn note_bad_sample(&mut self, in_flight: &mut InFlight, slot: usize, error: Error) {
        let (batch, at) = (&mut self.batches[slot / self.group], slot % self.group);
        let index = batch.indices[at];
        batch.bad.push(BadSample { index, error, position: Some(at) });
        let replacement = match (&mut self.feed, self.settings.on_bad) {
            (Feed::Range(order), OnBad::Replace) => {
                let attempt =
                    batch.bad.iter().filter(|bad| bad.position == Some(at)).count() as u32;
                let position = self.shard.positions(batch.place).nth(at).expect("it was launched");
                let seed = self.shard.seed(self.settings.seed, batch.epoch, position, attempt);
                let other = order.replacement(&self.shard, (batch.epoch, position, index), seed);
                other.filter(|_| attempt <= MAX_REPLACEMENTS).map(|other| (other, seed))
            }
            _ => None,
        };
        if let Some((index, seed)) = replacement {
            in_flight.launch(slot, NewTask { tag: index, seed, input: &index.to_ne_bytes() });
            (batch.indices[at], batch.last) = (index, Some((slot, in_flight.ticket(slot))));
        } else {
            batch.holes.push(at);
            batch.in_flight -= 1;
        }
    }

    pub fn front(&self) -> Front {
        let Some(epoch) = &self.epoch else {
            return Front::NotStarted;
        };
        match (self.to_deliver.front().map(|&buffer| &self.batches[buffer]), &epoch.end) {
            (Some(batch), _) if batch.in_flight == 0 => {
                match batch.bad.first().filter(|_| self.settings.stops_at_bad) {
                    Some(bad) => Front::Over(Err(bad.error.clone())),
                    None => Front::Ready,
                }
            }
            (Some(batch), _) => Front::Filling(batch.last.map_or(ANY_TASK, |(_, ticket)| ticket)),
            (None, Some(end)) => Front::Over(end.clone()),
            _ if matches!(&self.feed, Feed::Stream(read_ahead) if read_ahead.batches.is_empty()) => {
                Front::AwaitingSource
            }
            _ if self.held == self.batches.len() => Front::AllHeld,
            _ => Front::Filling(ANY_TASK),
        }
    }

    /// Hands over the batch that `front` has called ready, and its buffer.
    pub fn take(&mut self, memory: &Memory) -> Option<(usize, &Batch)> {
        let buffer = self.to_deliver.pop_front()?;
        let (batch, ends) = (&mut self.batches[buffer], &self.settings.dataset_ends);
        let on_bad = match self.settings.on_bad {
            // Which samples share a batch depends on the world size, so none may be copied.
            OnBad::Replace if self.shard.is_global => OnBad::Skip,
            on_bad => on_bad,
        };
        batch.finish(memory, buffer, on_bad);
        let dataset = |index: &u64| ends.partition_point(|end| end <= index) as u32;
        match ends.len() {
            0 | 1 => batch.datasets.resize(batch.indices.len(), 0),
            _ => batch.datasets.extend(batch.indices.iter().map(dataset)),
        }
        self.held += 1;
        Some((buffer, &self.batches[buffer]))
    }

    /// The consumer has been told what `front` has called over.
    pub fn note_end_delivered(&mut self) {
        self.epoch.iter_mut().for_each(|epoch| epoch.is_end_delivered = true);
    }

    pub fn release(&mut self, in_flight: &mut InFlight, buffer: usize) {
        self.held -= 1;
        self.free.push(buffer);
        self.refill(in_flight);
    }

    pub fn ready_batches(&self) -> usize {
        self.to_deliver.iter().filter(|&&buffer| self.batches[buffer].in_flight == 0).count()
    }
}

/// An epoch's end is news only once, so a loop that waits between epochs does not spin.
impl Pollable for BatchQueue {
    fn catch_up(&mut self, in_flight: &mut InFlight) -> u64 {
        self.collect(in_flight);
        if let Front::Filling(ticket) = self.front() { ticket } else { WORKER_IDLE }
    }

    fn is_readable(&self, is_urgent: bool) -> bool {
        match self.front() {
            Front::NotStarted => false,
            Front::Ready => true,
            Front::Over(_) => self.epoch.as_ref().is_some_and(|epoch| !epoch.is_end_delivered),
            Front::AllHeld => is_urgent || !self.settings.release_elsewhere,
            Front::Filling(_) | Front::AwaitingSource => is_urgent,
        }
    }
}

/// Counts off a sample of an abandoned batch.
fn forget(batches: &mut [Batch], free: &mut Vec<usize>, buffer: usize) {
    batches[buffer].in_flight -= 1;
    if batches[buffer].in_flight == 0 {
        free.push(buffer);
    }
}
