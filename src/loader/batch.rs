//! One batch, from its launch until it is released.

use std::sync::atomic::Ordering::Relaxed;

use super::shard::Place;
use crate::pool::shm::Memory;
use crate::pool::shm::fields::Field;
use crate::sys::allocate;
use crate::{Error, Result};

/// What takes a bad sample's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBad {
    /// Zeroes. With token files, its error ends the epoch.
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

/// One field of every sample.
#[derive(Debug)]
pub struct Column {
    pub field: Field,
    /// The bytes that each sample's task asked for.
    pub lens: Vec<usize>,
    /// If the field is ragged: where each sample starts, and where the last ends.
    pub offsets: Vec<usize>,
}

impl Column {
    /// The bytes of all samples.
    pub fn size(&self) -> usize {
        self.offsets.last().copied().unwrap_or(self.lens.len() * self.field.size)
    }
}

#[derive(Debug, Default)]
pub struct Batch {
    pub epoch: u64,
    pub place: Place,
    pub indices: Vec<u64>,
    /// Which data set each sample is from.
    pub datasets: Vec<u32>,
    pub columns: Vec<Column>,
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
    /// At least the memory that `reserve` takes.
    pub(super) fn bytes_needed(samples: usize, fields: &[Field]) -> usize {
        (256 + 16 * samples) * (1 + fields.len())
    }

    pub(super) fn reserve(&mut self, samples: usize, fields: &[Field]) -> Result<()> {
        allocate::grow(&mut self.indices, samples)?;
        allocate::grow(&mut self.datasets, samples)?;
        allocate::grow(&mut self.columns, fields.len())?;
        for &field in fields {
            let offsets = allocate::reserved(if field.ragged { samples + 1 } else { 0 })?;
            self.columns.push(Column { field, lens: allocate::reserved(samples)?, offsets });
        }
        Ok(())
    }

    pub(super) fn reset(&mut self, epoch: u64, place: Place) {
        (self.epoch, self.place) = (epoch, place);
        self.indices.clear();
        self.datasets.clear();
        self.bad.clear();
        self.holes.clear();
        for column in &mut self.columns {
            column.lens.clear();
            column.offsets.clear();
        }
        self.last = None;
    }

    /// Makes the buffer fit to deliver, the same way whatever order the samples ended in.
    pub(super) fn finish(&mut self, memory: &Memory, buffer: usize, on_bad: OnBad) {
        self.bad.sort_by_key(|bad| bad.position);
        self.holes.sort_unstable();
        let first_slot = buffer * memory.control.shape.group;
        for (index, Column { field, lens, .. }) in self.columns[1..].iter_mut().enumerate() {
            let asked = |at| memory.control.field_lens(first_slot + at)[index].load(Relaxed);
            lens.extend((0..self.indices.len()).map(|at| field.size.min(asked(at) as usize)));
        }
        if !self.holes.is_empty() {
            self.mend(memory, buffer, on_bad);
        }
        for (index, Column { field, lens, offsets }) in self.columns.iter_mut().enumerate() {
            if field.ragged {
                let (bytes, mut end) = (memory.field(buffer, index), 0);
                for (at, &len) in lens.iter().enumerate() {
                    bytes.write(end, bytes.part(at * field.size, len).readable());
                    offsets.push(end);
                    end += len;
                }
                offsets.push(end);
            }
        }
    }

    fn mend(&mut self, memory: &Memory, buffer: usize, on_bad: OnBad) {
        let holes = std::mem::take(&mut self.holes);
        let good: Vec<_> =
            (0..self.indices.len()).filter(|at| holes.binary_search(at).is_err()).collect();
        let output = |index, size, at| memory.field(buffer, index).part(at * size, size);
        let mut copy = |from: usize, to: usize| {
            self.indices[to] = self.indices[from];
            for (index, Column { field, lens, .. }) in self.columns.iter_mut().enumerate() {
                output(index, field.size, to).write(0, output(index, field.size, from).readable());
                lens[to] = lens[from];
            }
        };
        match on_bad {
            OnBad::Report => {
                for (index, Column { field, lens, .. }) in self.columns.iter_mut().enumerate() {
                    for &hole in &holes {
                        output(index, field.size, hole).zero_from(0);
                        lens[hole] = 0;
                    }
                }
            }
            OnBad::Replace if !good.is_empty() => {
                holes.iter().zip(good.iter().cycle()).for_each(|(&hole, &from)| copy(from, hole));
            }
            OnBad::Skip | OnBad::Replace => {
                good.iter().enumerate().skip(holes[0]).for_each(|(to, &from)| copy(from, to));
                self.indices.truncate(good.len());
                self.columns.iter_mut().for_each(|column| column.lens.truncate(good.len()));
                for bad in &mut self.bad {
                    bad.position = bad.position.and_then(|at| good.binary_search(&at).ok());
                }
            }
        }
    }
}
