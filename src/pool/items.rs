//! A queue of tagged byte strings that allocates nothing once it has reached its working size.

use std::collections::VecDeque;

use crate::{Result, bail};

/// A burst of inputs larger than this gives its memory back once it has drained.
const KEPT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Items {
    tags_and_lens: VecDeque<(u64, usize)>,
    bytes: Vec<u8>,
    /// Where the first item begins.
    start: usize,
}

impl Items {
    pub fn len(&self) -> usize {
        self.tags_and_lens.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tags_and_lens.is_empty()
    }

    pub fn push(&mut self, tag: u64, item: &[u8]) -> Result<()> {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        if self.bytes.try_reserve(item.len()).is_err() || self.tags_and_lens.try_reserve(1).is_err()
        {
            let (len, queued) = (item.len(), self.len());
            bail!(Limit, "no memory for {len} more bytes after {queued} queued inputs");
        }
        self.bytes.extend_from_slice(item);
        self.tags_and_lens.push_back((tag, item.len()));
        Ok(())
    }

    /// Shows the first item to `take`, then removes it.
    pub fn pop(&mut self, take: impl FnOnce(u64, &[u8])) {
        if let Some((tag, len)) = self.tags_and_lens.pop_front() {
            take(tag, &self.bytes[self.start..][..len]);
            self.start += len;
            if self.is_empty() {
                self.clear();
            }
        }
    }

    pub fn clear(&mut self) {
        self.tags_and_lens.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.start = 0;
    }
}
