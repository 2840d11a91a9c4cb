//! Packs whole documents into samples.
//!
//! A shard is cut into blocks between documents, and each block is packed by itself. So only the
//! blocks need a table, and reading a sample packs its block again.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use super::shard::OpenShard;
use crate::Result;

/// A block's last sample is half empty on average, which at this size costs under 1%.
const LEAST_SAMPLES_IN_BLOCK: u64 = 64;
/// Blocks grow in a larger data set, which keeps their table within 32 MiB.
const MOST_BLOCKS: u64 = 1 << 20;

/// The tokens in a block of a data set that has `tokens`, with `capacity` in a sample.
pub fn block_size(tokens: u64, capacity: u64) -> u64 {
    (tokens.div_ceil(MOST_BLOCKS) + capacity).max(LEAST_SAMPLES_IN_BLOCK * capacity)
}

/// A document, or as much of a longer one as a sample holds.
pub struct Piece {
    pub tokens: Range<u64>,
    /// Counts from the block's first.
    pub sample: u64,
}

#[derive(Default)]
pub struct Block {
    /// In the file's order.
    pub pieces: Vec<Piece>,
    starts: Vec<u64>,
}

impl Block {
    /// Makes it of `tokens`, which must begin where a piece does.
    pub fn cut(
        &mut self,
        shard: &OpenShard<'_>,
        tokens: Range<u64>,
        capacity: u64,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        shard.document_starts(tokens.clone(), scratch, &mut self.starts)?;
        self.pieces.clear();
        let mut start = tokens.start;
        for &end in self.starts.iter().chain([&tokens.end]) {
            let piece = |first: u64| Piece { tokens: first..end.min(first + capacity), sample: 0 };
            self.pieces.extend((start..end).step_by(capacity as usize).map(piece));
            start = end;
        }
        Ok(())
    }

    /// Puts each piece, the longest first, in the fullest sample that has room for it. Returns the
    /// number of samples.
    pub fn pack(&mut self, capacity: u64) -> u64 {
        let len = |piece: &Piece| piece.tokens.end - piece.tokens.start;
        let mut longest_first: Vec<_> = self.pieces.iter_mut().collect();
        longest_first.sort_by_key(|piece| Reverse(len(piece)));
        let mut rooms = BTreeSet::new();
        for piece in longest_first {
            let fullest = rooms.range((len(piece), 0)..).next().copied();
            let (room, sample) = fullest.unwrap_or((capacity, rooms.len() as u64));
            rooms.remove(&(room, sample));
            rooms.insert((room - len(piece), sample));
            piece.sample = sample;
        }
        rooms.len() as u64
    }
}
