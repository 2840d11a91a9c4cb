//! What a loader is asked to be, and the arena that it needs for that.

use super::batch::OnBad;
use super::order::{Dataset, MAX_SAMPLES};
use super::shard::{Batching, Remainder, Shard, Split};
use super::steps::{Sampler, Source};
use crate::pool::shm::control::Shape;
use crate::pool::shm::fields::{Field, MAX_FIELDS, MoreFields};
use crate::pool::shm::ring::MAX_SLOTS;
use crate::tokens::{Layout, Reader};
use crate::{Result, bail, pool};

const DEFAULT_DEPTH: usize = 4;
/// An arena of this size is cheap enough to keep for a share that may grow.
const CHEAP_ARENA: usize = 128 << 20;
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

    pub(super) fn shard(&self) -> Result<Shard> {
        let split = match &self.samples {
            Samples::Stream(_) | Samples::Indices { choice: Choice::Sampler(_), .. } => {
                Split::InTurn
            }
            Samples::Indices { datasets, .. } if datasets.len() > 1 => Split::InRuns,
            Samples::Indices { .. } => Split::InTurn,
        };
        self.batching.shard(split, self.rank, self.world_size)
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
        // A seek to fewer ranks makes a share of a step larger.
        let (step, given) = (shard.step_size as usize, self.batching.batch_size as usize);
        let group = if given == 0 { shard.batch_size as usize } else { given.min(step) };
        let mut shape = self.pool.grouped_shape(group, size, more, DEFAULT_DEPTH)?;
        if given == 0 && shard.is_global {
            shape.group = self.affordable_group(&shape).clamp(group, step);
        }
        if let Some(layout) = self.tokens {
            layout.check_batch_size(shape.group)?;
        }
        Ok(Shape { pad_outputs: !first.ragged, ..shape })
    }

    /// The samples that each buffer could hold without much waste, and within the limits.
    fn affordable_group(&self, shape: &Shape) -> usize {
        let for_one = Shape { group: 1, ..*shape }.buffer_bytes();
        let cheap = CHEAP_ARENA / shape.buffers / for_one.saturating_add(BYTES_PER_SLOT);
        cheap
            .max(2 * shape.group)
            .min(self.pool.budget() / shape.buffers / for_one)
            .min(MAX_SLOTS / shape.buffers)
    }
}
