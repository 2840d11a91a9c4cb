//! Keyed permutations of a range: a Feistel network, applied again while it lands outside.
//!
//! Each round waits for the one before, so several indices go through the rounds side by side.

use crate::Result;
use crate::pool::seed::derive;
use crate::sys::allocate;

const ROUNDS: u64 = 8;
const SIDE_BY_SIDE: usize = 64;

/// An index that is being permuted.
struct Pending {
    /// Its place in the list.
    at: usize,
    first: u64,
    len: u64,
    key: u64,
    half_bits: u32,
    left: u64,
    right: u64,
}

pub struct Shuffler(Vec<Pending>);

impl Shuffler {
    pub fn new() -> Result<Self> {
        allocate::reserved(SIDE_BY_SIDE).map(Self)
    }

    /// Permutes the last of `indices` within `first..first + len`. It is done after `finish`.
    #[inline]
    pub fn permute_last(&mut self, indices: &mut [u64], first: u64, len: u64, key: u64) {
        // Narrower halves would favour some orders of a very small set.
        let half_bits = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(3);
        let at = indices.len() - 1;
        let value = indices[at] - first;
        let (left, right) = (value >> half_bits, value & ((1 << half_bits) - 1));
        self.0.push(Pending { at, first, len, key, half_bits, left, right });
        if self.0.len() == SIDE_BY_SIDE {
            self.finish(indices);
        }
    }

    pub fn finish(&mut self, indices: &mut [u64]) {
        while !self.0.is_empty() {
            for round in 0..ROUNDS {
                for Pending { key, half_bits, left, right, .. } in &mut self.0 {
                    let mask = (1 << *half_bits) - 1;
                    (*left, *right) =
                        (*right, *left ^ derive(*key, *right * ROUNDS + round) & mask);
                }
            }
            self.0.retain(|it| {
                let value = it.left << it.half_bits | it.right;
                indices[it.at] = it.first + value;
                value >= it.len
            });
        }
    }
}
