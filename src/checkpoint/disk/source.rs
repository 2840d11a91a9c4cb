//! A part on its way from memory to a file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::CHUNK;
use crate::Result;
use crate::checkpoint::save::Part;
use crate::error::Doing;
use crate::sys::sync::Mutex;
use crate::sys::{allocate, memory, resources};

pub struct Source {
    pub part: Part,
    /// It is in a rank's buffer, and is no copy from another node.
    pub is_own: bool,
    /// Until the last byte has been read.
    memory: Mutex<Option<Arc<File>>>,
    bytes_read: AtomicU64,
}

impl Source {
    pub fn new(part: Part, is_own: bool, memory: Arc<File>) -> Self {
        Self { part, is_own, memory: Mutex::new(Some(memory)), bytes_read: AtomicU64::new(0) }
    }

    pub fn release(&self) {
        let _freed_after_unlocking = self.memory.lock().take();
    }

    /// Returns the checksum, or `None` if it was released meanwhile or is not `wanted` any more.
    pub fn write_to(
        &self,
        mut file: &File,
        chunk: &mut [u8],
        wanted: impl Fn() -> bool,
    ) -> io::Result<Option<u32>> {
        let mut crc32 = crc32fast::Hasher::new();
        for offset in (0..self.part.len).step_by(chunk.len()) {
            let len = (self.part.len - offset).min(chunk.len() as u64);
            let chunk = &mut chunk[..len as usize];
            let memory = self.memory.lock();
            let Some(source) = &*memory else { return Ok(None) };
            source.read_exact_at(chunk, offset)?;
            self.bytes_read.store(offset + len, Relaxed);
            drop(memory);
            crc32.update(chunk);
            file.write_all(chunk)?;
            if offset % (64 * CHUNK as u64) == 0 && !wanted() {
                return Ok(None);
            }
        }
        Ok(Some(crc32.finalize()))
    }

    /// Moves what is still unread out of the rank's buffer, so that the rank can fill that again.
    ///
    /// A third buffer for the rank would spare this copy, but its pages could never be freed: they
    /// may be registered with a GPU.
    pub fn move_out(&self) -> Result<()> {
        let Some(buffer) = self.memory.lock().clone() else { return Ok(()) };
        let (mut start, mut chunk) = (self.part.len, allocate::zeroed(CHUNK)?);
        resources::check_memory((start - self.bytes_read.load(Relaxed)) as usize)?;
        let copy = File::from(memory::create("pcoord-checkpoint-unwritten", start as usize)?);
        // From the end, so that it stops where it meets the writer.
        while start > self.bytes_read.load(Relaxed) && self.memory.lock().is_some() {
            let chunk = &mut chunk[..start.min(CHUNK as u64) as usize];
            start -= chunk.len() as u64;
            buffer
                .read_exact_at(chunk, start)
                .and_then(|()| copy.write_all_at(chunk, start))
                .doing("copying a part")?;
        }
        if let Some(memory) = &mut *self.memory.lock() {
            *memory = Arc::new(copy);
        }
        Ok(())
    }
}
