//! One batch, from its launch until it is released.

use crate::Error;
use crate::pool::shm::Memory;

/// What takes a bad sample's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBad {
    /// Zeroes.
    Report,
    /// Nothing: the batch is shorter.
    Skip,
    /// A good sample.
    Replace,
}

#[derive(Debug)]
pub struct BadSample {
    pub index: u64,
    pub error: Error,
    /// Its place in the delivered batch; `None` if that place was closed up.
    pub position: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub epoch: u64,
    pub number: u64,
    pub indices: Vec<u64>,
    pub lens: Vec<usize>,
    pub bad: Vec<BadSample>,
    /// Positions that hold no good sample and will not be tried again.
    pub(super) holes: Vec<usize>,
    /// Samples whose slots a worker may still write to.
    pub(super) in_flight: usize,
    /// The slot and ticket of the sample launched last, until it finishes. Samples start in order, so
    /// the batch is most likely complete when this one ends.
    pub(super) last: Option<(usize, u64)>,
}

impl Batch {
    pub(super) fn reset(&mut self, epoch: u64, number: u64) {
        (self.epoch, self.number) = (epoch, number);
        self.indices.clear();
        self.lens.clear();
        self.bad.clear();
        self.holes.clear();
        self.last = None;
    }

    /// Deals with the holes, the same way whatever order the samples ended in.
    pub(super) fn mend(&mut self, memory: &Memory, first_slot: usize, on_bad: OnBad) {
        self.bad.sort_by_key(|bad| bad.position);
        if self.holes.is_empty() {
            return;
        }
        self.holes.sort_unstable();
        let holes = std::mem::take(&mut self.holes);
        let good: Vec<_> =
            (0..self.indices.len()).filter(|at| holes.binary_search(at).is_err()).collect();
        let output = |at| memory.output(first_slot + at);
        let mut copy = |from: usize, to: usize| {
            output(to).write(0, output(from).readable());
            (self.indices[to], self.lens[to]) = (self.indices[from], self.lens[from]);
        };
        match on_bad {
            OnBad::Report => holes.iter().for_each(|&hole| output(hole).zero_from(0)),
            OnBad::Replace if !good.is_empty() => {
                holes.iter().zip(good.iter().cycle()).for_each(|(&hole, &from)| copy(from, hole));
            }
            OnBad::Skip | OnBad::Replace => {
                good.iter().enumerate().skip(holes[0]).for_each(|(to, &from)| copy(from, to));
                self.indices.truncate(good.len());
                self.lens.truncate(good.len());
                self.bad.iter_mut().for_each(|bad| bad.position = None);
            }
        }
    }
}
