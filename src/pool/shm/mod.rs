//! The memory that a pool shares with its workers, and the lock-free protocols that run in it.
//!
//! There are four regions: control, results, config, and inputs too long for a slot.

pub mod control;
pub mod fields;
#[cfg(test)]
mod model;
pub mod ring;
pub mod sleep;

use std::os::fd::OwnedFd;
use std::time::Duration;

use self::control::{Control, Shape};
use crate::error::Doing;
use crate::sys::memory::{self, HUGE_PAGE, Mapping};
use crate::sys::resources;
use crate::sys::view::{ReadOnly, Readable, Writable};
use crate::{Deadline, Result, bail};

/// A smaller arena stays in the cache and the TLB anyway.
const LEAST_FOR_HUGE_PAGES: usize = 16 << 20;
/// On a fragmented machine the kernel may take long to find each one.
const TIME_FOR_HUGE_PAGES: Duration = Duration::from_millis(500);

/// What a worker process needs to map a pool, in the order that [`Memory::open`] takes.
pub type Descriptors = [OwnedFd; 4];

pub struct Memory {
    pub control: Control,
    arena: Mapping,
    /// From the shape, since every task needs it.
    buffer_bytes: usize,
    config: ReadOnly,
    spill: OwnedFd,
}

impl Memory {
    /// Every page is allocated here, so that touching one later cannot raise SIGBUS.
    pub fn create(shape: Shape, config: &[u8]) -> Result<(Self, Descriptors)> {
        let arena_bytes = shape.buffers.saturating_mul(shape.buffer_bytes());
        let sizes = [Control::bytes_needed(&shape), arena_bytes, config.len() + 1];
        let total = sizes.into_iter().fold(0, usize::saturating_add);
        let purpose = format!("{arena_bytes} bytes of results and {} of config", config.len());
        resources::check_memory(total).map_err(|error| error.context(&purpose))?;
        let region = |label, len: usize| {
            let len = len.next_multiple_of(memory::page_size());
            memory::create(label, len)
                .and_then(|file| memory::allocate(&file, 0, len).map(|()| file))
        };
        let files = [
            region("pcoord-pool", sizes[0])?,
            region("pcoord-arena", sizes[1])?,
            region("pcoord-config", sizes[2])?,
            memory::create_growing("pcoord-inputs")?,
        ];
        let [control_file, _, config_file, _] = &files;
        Control::format(Mapping::new(control_file)?, shape);
        Mapping::new(config_file)?.write(0, config);
        Ok((Self::open(&files)?, files))
    }

    pub fn open([control, arena, config, spill]: &Descriptors) -> Result<Self> {
        let control = Control::open(Mapping::new(control)?)?;
        Ok(Self {
            buffer_bytes: control.shape.buffer_bytes(),
            control,
            arena: Mapping::for_huge_pages(arena)?,
            config: ReadOnly::new(Mapping::new(config)?)?,
            spill: spill.try_clone().doing("copying a descriptor")?,
        })
    }

    /// Large results are written and read about a fifth faster in huge pages. Where the kernel has
    /// none to give, small ones do.
    pub fn prefer_huge_pages(&self, deadline: Deadline) {
        if self.arena.size() >= LEAST_FOR_HUGE_PAGES {
            let deadline = deadline.min(Deadline::after(TIME_FOR_HUGE_PAGES));
            (0..self.arena.size() / HUGE_PAGE)
                .all(|page| !deadline.expired() && self.arena.use_huge_page(page * HUGE_PAGE));
        }
    }

    pub fn config(&self) -> Readable<'_> {
        self.config.bytes(0, self.control.shape.config_len)
    }

    /// All results.
    pub fn arena(&self) -> Writable<'_> {
        self.arena.bytes(0, self.arena.size())
    }

    /// Where a slot's result is written.
    #[inline]
    pub fn output(&self, slot: usize) -> Writable<'_> {
        let shape = &self.control.shape;
        let offset = match shape.group {
            1 => slot * self.buffer_bytes,
            group => slot / group * self.buffer_bytes + slot % group * shape.max_output,
        };
        self.arena.bytes(offset, shape.max_output)
    }

    /// One field of every slot of a buffer. Field 0 is their `output`.
    pub fn field(&self, buffer: usize, field: usize) -> Writable<'_> {
        let shape = &self.control.shape;
        let (start, size) = match field.checked_sub(1) {
            None => (0, shape.max_output),
            Some(index) => (shape.field_start(index), shape.more_fields[index].size),
        };
        self.arena.bytes(buffer * self.buffer_bytes + start, shape.group * size)
    }

    /// Adds `len` bytes to the spill file, which ends at `end`.
    pub fn grow_spill(&self, end: usize, len: usize) -> Result<()> {
        resources::check_memory(len)?;
        memory::allocate(&self.spill, end, len)
    }
}

/// One thread's view of the spill file, mapped anew when the file has grown.
#[derive(Default)]
pub struct SpillView(Option<Mapping>);

impl SpillView {
    /// The room for an input of `len` bytes, and for the zero byte that follows it.
    pub fn input(&mut self, memory: &Memory, offset: usize, len: usize) -> Result<Writable<'_>> {
        let covers = |mapping: &Mapping| offset.saturating_add(len) < mapping.size();
        let mapping =
            self.0.take().filter(covers).map_or_else(|| Mapping::new(&memory.spill), Ok)?;
        if !covers(&mapping) {
            bail!(Protocol, "the pool's shared memory has been overwritten");
        }
        Ok(self.0.insert(mapping).bytes(offset, len + 1))
    }
}
