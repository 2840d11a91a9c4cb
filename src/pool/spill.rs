//! Room in the spill file for inputs that do not fit in a slot.

use super::shm::{Memory, SpillView};
use crate::Result;

/// Small blocks are added this many bytes at a time, since each growth makes workers map anew.
const LEAST_GROWTH: usize = 64 << 10;

pub struct Block {
    pub offset: usize,
    size_class: usize,
}

/// Blocks come in powers of two and are kept for reuse, so steady work makes no system call.
#[derive(Default)]
pub struct Spill {
    /// Offsets, by the logarithm of the block's size.
    unused: Vec<Vec<usize>>,
    end: usize,
    view: SpillView,
}

impl Spill {
    pub fn store(&mut self, memory: &Memory, bytes: &[u8]) -> Result<Block> {
        // The terminator comes on top, or inputs of a round size would take twice their room.
        let size_class = bytes.len().next_power_of_two().trailing_zeros() as usize;
        let size = (1 << size_class) + 64;
        if self.unused.len() <= size_class {
            self.unused.resize_with(size_class + 1, Vec::new);
        }
        let offset = match self.unused[size_class].pop() {
            Some(offset) => offset,
            None => {
                let (first, len) = (self.end, LEAST_GROWTH.next_multiple_of(size));
                memory.grow_spill(first, len)?;
                self.end += len;
                self.unused[size_class].extend((first + size..self.end).step_by(size));
                first
            }
        };
        let room = self.view.input(memory, offset, bytes.len());
        room.inspect_err(|_| self.unused[size_class].push(offset))?.write_terminated(bytes);
        Ok(Block { offset, size_class })
    }

    pub fn free(&mut self, block: Block) {
        self.unused[block.size_class].push(block.offset);
    }
}
