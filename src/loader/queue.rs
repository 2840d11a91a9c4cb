//! Which batch each of the arena's buffers holds. A sample is one task, so a crash costs one sample.

use std::collections::VecDeque;

use super::batch::{BadSample, Batch, OnBad};
use super::order::{Order, Shard};
use super::read_ahead::ReadAhead;
use crate::pool::Options;
use crate::pool::in_flight::{Finished, InFlight, NewTask};
use crate::pool::readiness::Pollable;
use crate::pool::shm::Memory;
use crate::pool::shm::sleep::{ANY_TASK, WORKER_IDLE};
use crate::sys::allocate;
use crate::{Error, Result};

/// How many other indices are tried for a bad sample before one of its batch is copied instead.
const MAX_REPLACEMENTS: u32 = 8;

/// Where an epoch's samples come from.
pub enum Feed {
    Range { samples: u64, shuffle: bool },
    Stream(ReadAhead),
}

struct Epoch {
    number: u64,
    next_batch: u64,
    /// For a range.
    order: Option<Order>,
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

pub struct BatchQueue {
    pub feed: Feed,
    shard: Shard,
    seed: u64,
    pub release_elsewhere: bool,
    on_bad: OnBad,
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
        pool: &Options<'_>,
        on_bad: OnBad,
        depth: usize,
    ) -> Result<Self> {
        let mut batches = allocate::collect((0..depth).map(|_| Batch::default()))?;
        // Small allocations may leave no memory even for an error's message.
        allocate::check_room(depth * (128 + 16 * shard.batch_size as usize))?;
        for batch in &mut batches {
            allocate::grow(&mut batch.indices, shard.batch_size as usize)?;
            allocate::grow(&mut batch.lens, shard.batch_size as usize)?;
        }
        Ok(Self {
            feed,
            shard,
            seed: pool.seed,
            release_elsewhere: pool.release_elsewhere,
            on_bad,
            epoch: None,
            batches,
            free: allocate::collect((0..depth).rev())?,
            to_deliver: allocate::reserved(depth)?.into(),
            failures: Vec::new(),
            held: 0,
            launched_samples: 0,
        })
    }

    fn batch_size(&self) -> usize {
        self.shard.batch_size as usize
    }

    /// Batches in an epoch, if that is known beforehand.
    pub fn epoch_len(&self) -> Option<u64> {
        match self.feed {
            Feed::Range { samples, .. } => Some(self.shard.batches(samples)),
            Feed::Stream(_) => None,
        }
    }

    /// Drops what is left of the current epoch, and begins another.
    pub fn start(&mut self, in_flight: &mut InFlight, number: u64, first_batch: u64) {
        let batch_size = self.batch_size();
        // A buffer with a sample still running is freed when that sample finishes.
        self.free.extend(
            self.to_deliver.drain(..).filter(|&buffer| self.batches[buffer].in_flight == 0),
        );
        in_flight
            .abandon_all(|slot, _| forget(&mut self.batches, &mut self.free, slot / batch_size));
        let order = match &mut self.feed {
            Feed::Range { samples, shuffle } => {
                Some(Order::new(self.shard, *samples, shuffle.then_some(self.seed), number))
            }
            Feed::Stream(read_ahead) => {
                read_ahead.restart(number, first_batch);
                None
            }
        };
        self.epoch = Some(Epoch {
            number,
            next_batch: first_batch,
            order,
            end: None,
            is_end_delivered: false,
        });
        self.refill(in_flight);
    }

    /// Launches batches while there are buffers for them.
    pub fn refill(&mut self, in_flight: &mut InFlight) {
        let batch_size = self.batch_size();
        let Some(epoch) = &mut self.epoch else {
            return;
        };
        while epoch.end.is_none() {
            let mut indices = epoch.order.and_then(|order| order.batch(epoch.next_batch));
            match &mut self.feed {
                Feed::Range { .. } if indices.is_none() => return epoch.end = Some(Ok(())),
                Feed::Stream(read_ahead) if read_ahead.batches.is_empty() => {
                    return epoch.end = read_ahead.end.take();
                }
                _ => {}
            }
            let Some(buffer) = self.free.pop() else {
                return;
            };
            let batch = &mut self.batches[buffer];
            batch.reset(epoch.number, epoch.next_batch);
            let mut launch = |index: u64, input: &[u8]| {
                let (at, slot) = (batch.indices.len(), buffer * batch_size + batch.indices.len());
                let position = batch.number * batch_size as u64 + at as u64;
                let seed = self.shard.seed(self.seed, batch.epoch, position, 0);
                in_flight.launch(slot, NewTask { tag: index, seed, input });
                batch.indices.push(index);
                batch.lens.push(0);
                batch.in_flight += 1;
                batch.last = Some((slot, in_flight.ticket(slot)));
            };
            match &mut self.feed {
                Feed::Range { .. } => indices
                    .iter_mut()
                    .flatten()
                    .for_each(|index| launch(index, &index.to_ne_bytes())),
                Feed::Stream(read_ahead) => read_ahead.take_batch(launch),
            }
            self.launched_samples += batch.indices.len() as u64;
            self.to_deliver.push_back(buffer);
            epoch.next_batch += 1;
        }
    }

    /// Catches up with the workers.
    pub fn collect(&mut self, in_flight: &mut InFlight) {
        let batch_size = self.batch_size();
        in_flight.collect(|slot, finished| {
            let batch = &mut self.batches[slot / batch_size];
            batch.last.take_if(|(last, _)| *last == slot);
            match finished {
                Finished::Abandoned => forget(&mut self.batches, &mut self.free, slot / batch_size),
                Finished::Ended(Ok(len)) => {
                    batch.lens[slot % batch_size] = len;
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
        let (buffer, at) = (slot / self.batch_size(), slot % self.batch_size());
        let batch = &mut self.batches[buffer];
        batch.bad.push(BadSample { index: batch.indices[at], error, position: Some(at) });
        let order = self.epoch.as_ref().and_then(|epoch| epoch.order);
        let replacement = order.filter(|_| self.on_bad == OnBad::Replace).and_then(|order| {
            let attempt = batch.bad.iter().filter(|bad| bad.position == Some(at)).count() as u32;
            let position = batch.number * self.shard.batch_size + at as u64;
            let seed = self.shard.seed(self.seed, batch.epoch, position, attempt);
            Some((order.replacement(position, seed).filter(|_| attempt <= MAX_REPLACEMENTS)?, seed))
        });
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
            (Some(batch), _) if batch.in_flight == 0 => Front::Ready,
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
        let first_slot = buffer * self.batch_size();
        self.batches[buffer].mend(memory, first_slot, self.on_bad);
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
            Front::AllHeld => is_urgent || !self.release_elsewhere,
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
