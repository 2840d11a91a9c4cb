//! The caller's two ways to choose samples, a source and a sampler, each read a step at a time.

use super::shard::{Remainder, Shard};
use crate::pool::items::Items;
use crate::pool::seed::derive;
use crate::sys::allocate;
use crate::{Result, bail};

pub trait Source: Send {
    /// Goes to the start of an epoch.
    fn reset(&mut self, epoch: u64) -> Result<()>;
    /// `None` at the epoch's end.
    fn next(&mut self) -> Result<Option<&[u8]>>;
}

pub trait Sampler: Send {
    /// Writes a step's indices, for all ranks, and returns how many. 0 ends the epoch.
    fn choose(&mut self, epoch: u64, step: u64, seed: u64, indices: &mut [u64]) -> Result<usize>;
}

/// What was read of one step.
pub struct Step {
    /// Over all ranks; 0 if there is nothing to deliver.
    pub samples: u64,
    /// How the epoch ended, if no step follows.
    pub end: Option<Result<()>>,
}

pub trait Steps: Send {
    /// Returns the step to read first: `wanted`, or an earlier one.
    fn begin(&mut self, epoch: u64, wanted: u64) -> Result<u64>;

    /// Adds this rank's share to `items`. May return early once the step is `unwanted`.
    fn read(
        &mut self,
        at: (u64, u64),
        shard: &Shard,
        items: &mut Items,
        unwanted: &dyn Fn() -> bool,
    ) -> Step;
}

pub struct SourceSteps {
    source: Box<dyn Source>,
    /// The first item of the latest round, which ranks repeat if the source ends before theirs.
    stand_in: Vec<u8>,
}

impl SourceSteps {
    pub fn new(source: Box<dyn Source>) -> Self {
        Self { source, stand_in: Vec::new() }
    }

    /// Reads the item at `index`, which is `owner`'s. False at the source's end.
    fn read_item(
        &mut self,
        index: u64,
        owner: u64,
        shard: &Shard,
        items: &mut Items,
    ) -> Result<bool> {
        let repeats = shard.remainder == Remainder::Repeat;
        let next = self.source.next();
        match next.map_err(|error| error.context(format!("the source's item {index}")))? {
            Some(item) if owner == shard.rank => items.push(index, item)?,
            Some(item) if owner == 0 && repeats => item.clone_into(&mut self.stand_in),
            Some(_) => {}
            None => {
                if (1..=shard.rank).contains(&owner) && repeats {
                    items.push(index - owner, &self.stand_in)?;
                }
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Steps for SourceSteps {
    fn begin(&mut self, epoch: u64, _: u64) -> Result<u64> {
        let reset = self.source.reset(epoch);
        reset.map_err(|error| error.context(format!("the source's reset for epoch {epoch}")))?;
        Ok(0)
    }

    fn read(
        &mut self,
        (_, step): (u64, u64),
        shard: &Shard,
        items: &mut Items,
        unwanted: &dyn Fn() -> bool,
    ) -> Step {
        for (read, owner) in (0..shard.step_size).zip((0..shard.world_size).cycle()) {
            if unwanted() {
                return Step { samples: 0, end: Some(Ok(())) };
            }
            match self.read_item(step * shard.step_size + read, owner, shard, items) {
                Ok(true) => {}
                Ok(false) => return Step { samples: shard.step_samples(read), end: Some(Ok(())) },
                Err(error) => {
                    // A global step is delivered whole or not at all.
                    let is_kept =
                        !shard.is_global && !items.is_empty() && shard.remainder != Remainder::Drop;
                    return Step { samples: if is_kept { read } else { 0 }, end: Some(Err(error)) };
                }
            }
        }
        Step { samples: shard.step_size, end: None }
    }
}

pub struct SamplerSteps {
    sampler: Box<dyn Sampler>,
    /// Every index must be below it.
    samples: u64,
    seed: u64,
    indices: Vec<u64>,
}

impl SamplerSteps {
    pub fn new(sampler: Box<dyn Sampler>, samples: u64, seed: u64, step_size: u64) -> Result<Self> {
        let mut indices = allocate::reserved(step_size as usize)?;
        indices.resize(step_size as usize, 0);
        // Apart from the seeds of the samples and of the workers.
        Ok(Self { sampler, samples, seed: derive(seed, u64::MAX), indices })
    }

    fn choose(&mut self, epoch: u64, step: u64, shard: &Shard, items: &mut Items) -> Result<u64> {
        let seed = [epoch, step].into_iter().fold(self.seed, derive);
        let count = self.sampler.choose(epoch, step, seed, &mut self.indices)?;
        let Some(chosen) = self.indices.get(..count) else {
            bail!(Failed, "it gave {count} indices; global_batch_size is {}", shard.step_size);
        };
        if let Some(index) = chosen.iter().find(|&&index| index >= self.samples) {
            bail!(Failed, "it gave the index {index}; there are {} samples", self.samples);
        }
        for &index in chosen.iter().skip(shard.rank as usize).step_by(shard.world_size as usize) {
            items.push(index, &index.to_ne_bytes())?;
        }
        Ok(count as u64)
    }
}

impl Steps for SamplerSteps {
    fn begin(&mut self, _: u64, wanted: u64) -> Result<u64> {
        Ok(wanted)
    }

    fn read(
        &mut self,
        (epoch, step): (u64, u64),
        shard: &Shard,
        items: &mut Items,
        _: &dyn Fn() -> bool,
    ) -> Step {
        match self.choose(epoch, step, shard, items) {
            Ok(samples) => Step { samples, end: (samples == 0).then_some(Ok(())) },
            Err(error) => {
                let error = error.context(format!("the sampler, at step {step} of epoch {epoch}"));
                Step { samples: 0, end: Some(Err(error)) }
            }
        }
    }
}
