//! What a loader is asked to be, and the arena that it needs for that.

use super::batch::OnBad;
use super::order::{Dataset, MAX_SAMPLES};
use super::shard::{Batching, Remainder, Shard};
use super::steps::{Sampler, Source};
use crate::pool::shm::control::Shape;
use crate::pool::shm::fields::{Field, MAX_FIELDS, MoreFields};
use crate::tokens::{Layout, Reader};
use crate::{Result, bail, pool};

const DEFAULT_DEPTH: usize = 4;
/// A buffer of this size is cheap enough to keep for a share that may grow.
const SPARE_BYTES: usize = 32 << 20;
/// About what the pool keeps for each sample, beside its output.
const BYTES_PER_SLOT: usize = 1024;

pub enum Samples {
    Indices { datasets: Vec<Dataset>, choice: Choice },
    Stream(Box<dyn Source>),
}

/// Which indices come when.
pub enum Choice {
    InOrder,
    Shuffled,
    Sampler(Box<dyn Sampler>),
}

pub struct Options<'a> {
    /// Its depth counts batches, and its `max_queued` the items of a source or a sampler.
    pub pool: pool::Options<'a>,
    pub samples: Samples,
    pub fields: Vec<Field>,
    /// If the samples are from token files.
    pub tokens: Option<Layout>,
    pub batching: Batching,
    pub rank: u32,
    pub world_size: u32,
    pub on_bad: OnBad,
}

impl<'a> Options<'a> {
    /// The defaults.
    pub fn new(pool: pool::Options<'a>, samples: Samples, fields: Vec<Field>) -> Self {
        let batching =
            Batching { batch_size: 0, global_batch_size: 0, remainder: Remainder::Repeat };
        let on_bad = OnBad::Report;
        Self { pool, samples, fields, tokens: None, batching, rank: 0, world_size: 1, on_bad }
    }

    /// The defaults for token files. `reader` must be the pool's worker.
    pub fn for_tokens(pool: pool::Options<'a>, reader: &Reader, choice: Choice) -> Self {
        let dataset = |(name, samples, weight)| Dataset { name, samples, weight };
        let samples =
            Samples::Indices { datasets: reader.datasets().map(dataset).collect(), choice };
        let layout = reader.layout;
        let mut fields = vec![Field { size: layout.sample_size(), ragged: false }];
        fields.extend(layout.documents.then_some(Field { ragged: true, ..fields[0] }));
        Self { tokens: Some(layout), ..Self::new(pool, samples, fields) }
    }

    /// Where each data set's indices end.
    pub(super) fn dataset_ends(&self) -> Result<Vec<u64>> {
        let Samples::Indices { datasets, choice } = &self.samples else {
            return Ok(Vec::new());
        };
        if let Choice::Sampler(_) = choice {
            if self.batching.global_batch_size == 0 {
                bail!(Invalid, "a sampler needs global_batch_size, the most that it gives a step");
            }
            if self.batching.remainder == Remainder::Drop {
                bail!(Invalid, "a sampler chooses its steps, so no last one can be dropped");
            }
            if let Some(set) = datasets.iter().find(|set| set.weight != 0.0) {
                bail!(Invalid, "a sampler chooses the indices, but {} has a weight", set.name);
            }
        }
        if datasets.is_empty() {
            bail!(Invalid, "the list of data sets is empty");
        }
        let mut total = 0;
        let end = |set: &Dataset| {
            total += u128::from(set.samples);
            if set.samples == 0 {
                bail!(Invalid, "{} has 0 samples", set.name);
            }
            if total > MAX_SAMPLES.into() {
                bail!(Limit, "the number of samples is {total}; the limit is {MAX_SAMPLES}");
            }
            Ok(total as u64)
        };
        datasets.iter().map(end).collect()
    }

    pub(super) fn shape(&self, shard: &Shard) -> Result<Shape> {
        let (first, more) = match &self.fields[..] {
            [] => bail!(Invalid, "the list of fields is empty"),
            [first, more @ ..] if more.len() < MAX_FIELDS => (first, MoreFields::new(more)),
            all => bail!(Limit, "there are {} fields; the limit is {MAX_FIELDS}", all.len()),
        };
        if let Some(index) = self.fields.iter().position(|field| field.size == 0) {
            bail!(Invalid, "the sample_size of field {index} is 0");
        }
        let (size, max_output) = (first.size, self.pool.max_output);
        if max_output != 0 && max_output != size {
            bail!(
                Invalid,
                "pool.max_output is {max_output}, but sample_size is {size}: leave it 0"
            );
        }
        let usual =
            self.pool.grouped_shape(shard.batch_size as usize, size, more, DEFAULT_DEPTH)?;
        let shape = self.pool.grouped_shape(self.room(shard), size, more, usual.buffers)?;
        if let Some(layout) = self.tokens {
            layout.check_batch_size(shape.group)?;
        }
        Ok(Shape { pad_outputs: !first.ragged, ..shape })
    }

    /// The samples that a buffer holds. A seek to fewer ranks makes a share of a step larger.
    fn room(&self, shard: &Shard) -> usize {
        let (step, now) = (shard.step_size as usize, shard.batch_size as usize);
        let sizes = self.fields.iter().map(|field| field.size);
        let each = sizes.fold(BYTES_PER_SLOT, usize::saturating_add);
        match self.batching.batch_size {
            _ if !shard.is_global => now,
            0 => step.min((2 * now).max(SPARE_BYTES / each)),
            given => step.min(given as usize),
        }
    }
}
