//! The worker that makes samples of token files.

use std::ops::Range;
use std::sync::Arc;

use super::dataset::Spec;
use super::documents::Lengths;
use super::file::{Descriptors, little_endian};
use super::packing::{self, Block};
use super::shard::{OpenShard, Shard};
use crate::process::worker::{Instance, Task, Worker};
use crate::sys::view::Writable;
use crate::{Deadline, Kind, Result, bail};

/// A sample's tokens are `i32`.
pub const TOKEN: usize = size_of::<i32>();
/// Entries of a data set's indices that are compared with their data if no sample depends on them:
/// a few hundredths of a second's worth.
const MOST_CHECKED: u64 = 1 << 21;

/// How samples are cut.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// A sample has one token more, the target of the last.
    pub sequence_length: u32,
    /// A sample has a second field, from which [`super::Boundaries`] are made.
    pub documents: bool,
    /// A sample is whole documents, and not a window of its shard.
    pub pack: bool,
}

impl Layout {
    pub(super) fn tokens(&self) -> u64 {
        u64::from(self.sequence_length) + 1
    }

    pub fn sample_size(&self) -> usize {
        self.tokens() as usize * TOKEN
    }

    /// Attention kernels take boundaries as `i32`.
    pub fn check_batch_size(&self, samples: usize) -> Result<()> {
        let tokens = samples as u64 * u64::from(self.sequence_length);
        if self.documents && tokens > i32::MAX as u64 {
            bail!(Limit, "a batch has {tokens} tokens; with documents the limit is {}", i32::MAX);
        }
        Ok(())
    }
}

/// Tokens that give consecutive samples: a shard, or a block of one that is packed.
struct Span {
    first_sample: u64,
    shard: usize,
    tokens: Range<u64>,
}

#[derive(Default)]
struct Table {
    shards: Vec<Shard>,
    spans: Vec<Span>,
    samples: u64,
}

impl Table {
    fn add_span(&mut self, tokens: Range<u64>, samples: u64) {
        self.spans.push(Span { first_sample: self.samples, shard: self.shards.len(), tokens });
        self.samples += samples;
    }

    fn add_blocks(
        &mut self,
        shard: &Shard,
        size: u64,
        capacity: u64,
        deadline: Deadline,
    ) -> Result<()> {
        let (open, mut block, mut scratch) = (shard.open()?, Block::default(), Vec::new());
        let mut start = 0;
        while start < shard.tokens {
            if !self.spans.is_empty() && deadline.expired() {
                bail!(Timeout, "only {start} tokens of {} were packed in time", shard.file);
            }
            let end = shard.tokens.min(start + size);
            block.cut(&open, start..end, capacity, &mut scratch)?;
            // The last piece may go on, so it begins the next block.
            let end = block.pieces.pop_if(|_| end < shard.tokens).map_or(end, |it| it.tokens.start);
            self.add_span(start..end, block.pack(capacity));
            start = end;
        }
        Ok(())
    }
}

/// Data sets, whose samples are numbered one after another.
pub struct Reader {
    pub layout: Layout,
    /// With the samples of each.
    specs: Vec<(Spec, u64)>,
    table: Arc<Table>,
}

impl Reader {
    pub fn open(specs: Vec<Spec>, layout: Layout, deadline: Deadline) -> Result<Self> {
        if layout.sequence_length == 0 {
            bail!(Invalid, "sequence_length is 0");
        }
        let (mut table, mut descriptors) = (Table::default(), Descriptors::share_of_limit());
        let add = |spec: Spec| {
            let needs_documents = layout.documents || layout.pack;
            let uses_index = needs_documents && spec.delimiter.is_none();
            let most_checked = if uses_index { u64::MAX } else { MOST_CHECKED };
            let shards = spec.open(most_checked, &mut descriptors, deadline)?;
            let (name, before) = (spec.name(), table.samples);
            if needs_documents && !shards[0].marks_documents() {
                bail!(Invalid, "{name} has no index of its documents: give their delimiter");
            }
            let tokens = shards.iter().fold(0, |sum, shard| shard.tokens.saturating_add(sum));
            for shard in shards {
                if layout.pack {
                    let size = packing::block_size(tokens, layout.tokens());
                    table.add_blocks(&shard, size, layout.tokens(), deadline)?;
                } else {
                    let windows = shard.tokens.saturating_sub(1) / (layout.tokens() - 1);
                    table.add_span(0..shard.tokens, windows);
                }
                table.shards.push(shard);
            }
            if table.samples == before {
                let needed = layout.tokens();
                bail!(Invalid, "no shard of {name} has the {needed} tokens that a sample takes");
            }
            Ok((spec, table.samples - before))
        };
        let specs = specs.into_iter().map(add).collect::<Result<_>>()?;
        Ok(Self { layout, specs, table: Arc::new(table) })
    }

    /// The name, the samples and the weight of each.
    pub fn datasets(&self) -> impl Iterator<Item = (String, u64, f64)> {
        self.specs.iter().map(|(spec, samples)| (spec.name(), *samples, spec.weight))
    }
}

impl Worker for Reader {
    fn name(&self) -> &str {
        "tokens"
    }

    fn start(&self, _: &Task<'_>) -> Result<Box<dyn Instance>> {
        let (scratch, starts, block, packed) = Default::default();
        let (layout, table) = (self.layout, self.table.clone());
        Ok(Box::new(Cutter { layout, table, scratch, starts, block, packed }))
    }
}

/// One worker's state.
struct Cutter {
    layout: Layout,
    table: Arc<Table>,
    scratch: Vec<u8>,
    starts: Vec<u64>,
    block: Block,
    /// The span that `block` is of.
    packed: Option<usize>,
}

impl Instance for Cutter {
    fn run(&mut self, task: &Task<'_>) -> Result<usize> {
        // So that `retries` applies to a file system's errors.
        self.cut(task).map_err(|error| Kind::Failed.error(&error.message))
    }
}

impl Cutter {
    fn cut(&mut self, task: &Task<'_>) -> Result<usize> {
        let Self { layout, table, scratch, starts, block, packed } = self;
        let number = table.spans.partition_point(|span| span.first_sample <= task.tag) - 1;
        let span = &table.spans[number];
        let (shard, sample) = (table.shards[span.shard].open()?, task.tag - span.first_sample);
        let inputs = u64::from(layout.sequence_length);
        let mut lengths = Lengths::new(task.more_fields.first(), inputs);
        if !layout.pack {
            let first = sample * inputs;
            let len = copy(&shard, first..first + layout.tokens(), scratch, task.output)?;
            if layout.documents {
                shard.document_starts(first..first + inputs, scratch, starts)?;
                starts.iter().for_each(|start| lengths.end_at(start - first));
                lengths.end_at(inputs);
            }
            return Ok(len);
        }
        if packed.take() != Some(number) {
            block.cut(&shard, span.tokens.clone(), layout.tokens(), scratch)?;
            block.pack(layout.tokens());
        }
        *packed = Some(number);
        let mut len = 0;
        for piece in block.pieces.iter().filter(|piece| piece.sample == sample) {
            let room = task.output.part(len, task.output.size() - len);
            len += copy(&shard, piece.tokens.clone(), scratch, room)?;
            lengths.end_at((len / TOKEN) as u64);
        }
        if len == 0 {
            bail!(Failed, "{} has changed since it was opened", shard.shard.file);
        }
        lengths.end_at(inputs);
        Ok(len)
    }
}

/// Writes tokens as `i32`, and returns their bytes.
#[inline]
fn copy(
    shard: &OpenShard<'_>,
    tokens: Range<u64>,
    scratch: &mut Vec<u8>,
    into: Writable<'_>,
) -> Result<usize> {
    let (size, bytes) = (shard.shard.header.token_size, shard.read(tokens, scratch)?);
    match size {
        2 => into.write_widened(bytes.as_chunks().0),
        4 => into.write(0, bytes),
        _ => {
            for (at, token) in bytes.chunks_exact(size).enumerate() {
                let token = little_endian(token) as i64;
                let Ok(token) = i32::try_from(token) else {
                    bail!(Failed, "{} holds {token}, too large for a token", shard.shard.file);
                };
                into.write(at * TOKEN, &token.to_ne_bytes()[..]);
            }
        }
    }
    Ok(bytes.len() / size * TOKEN)
}
