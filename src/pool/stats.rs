//! Counts and times that show what limits a pool.

use std::time::Duration;

/// What a queue counts as it goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub submitted: u64,
    pub delivered: u64,
    pub failed: u64,
    pub consumer_wait: Duration,
    /// The part of `consumer_wait` in which a loader's source had not yet given the batch.
    pub source_wait: Duration,
}

/// The discriminants are the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bottleneck {
    Unknown,
    Workers,
    Consumer,
    Source,
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub workers: usize,
    pub depth: usize,
    pub tally: Tally,
    pub retried: u64,
    pub deaths: u64,
    pub latest_death: String,
    pub queued: usize,
    pub running: usize,
    pub ready: usize,
    pub held: usize,
    pub elapsed: Duration,
    /// Summed over the workers.
    pub worker_busy: Duration,
}

impl Stats {
    pub fn worker_idle(&self) -> Duration {
        (self.elapsed * self.workers as u32).saturating_sub(self.worker_busy)
    }

    /// The side that the other has spent more of its time waiting for.
    pub fn bottleneck(&self) -> Bottleneck {
        let Tally { delivered, consumer_wait, source_wait, .. } = self.tally;
        let idle_each = self.worker_idle() / self.workers as u32;
        if delivered == 0 {
            Bottleneck::Unknown
        } else if source_wait * 2 > consumer_wait && source_wait * 4 > self.elapsed {
            Bottleneck::Source
        } else if consumer_wait > idle_each
            || consumer_wait * 2 > self.elapsed
            || idle_each * 10 < self.elapsed
        {
            Bottleneck::Workers
        } else {
            Bottleneck::Consumer
        }
    }
}
