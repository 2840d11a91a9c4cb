//! The bounded queue between a source's or a sampler's thread and the `BatchQueue`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::sync::Unparker;

use super::shard::{Place, Shard};
use crate::Result;
use crate::pool::items::Items;

/// Where reading is to begin, and for whom.
#[derive(Clone, Copy)]
pub struct Start {
    pub epoch: u64,
    pub first_batch: u64,
    pub shard: Shard,
}

/// The items of whole batches, then how the epoch ended.
pub struct ReadAhead {
    pub batches: VecDeque<(Place, Items)>,
    pub capacity: usize,
    pub spare: Vec<Items>,
    pub end: Option<Result<()>>,
    /// Until the producer takes it.
    pub request: Option<Start>,
    /// Changes when the producer is to drop what it is doing.
    turn: Arc<AtomicU64>,
    producer: Unparker,
}

impl ReadAhead {
    pub fn new(capacity: usize, turn: Arc<AtomicU64>, producer: Unparker) -> Self {
        let (batches, spare) = Default::default();
        Self { batches, capacity, spare, end: None, request: None, turn, producer }
    }

    pub fn take_batch(&mut self, mut each: impl FnMut(u64, &[u8])) {
        if let Some((_, mut items)) = self.batches.pop_front() {
            while !items.is_empty() {
                items.pop(&mut each);
            }
            self.spare.push(items);
            self.producer.unpark();
        }
    }

    pub fn restart(&mut self, start: Start) {
        self.spare.extend(self.batches.drain(..).map(|(_, items)| items));
        (self.request, self.end) = (Some(start), None);
        self.interrupt();
    }

    pub fn interrupt(&self) {
        self.turn.fetch_add(1, Relaxed);
        self.producer.unpark();
    }
}
