//! The layout of a pool's control region. All of it is atomics or bytes, valid whatever it holds.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::ring::{MAX_SLOTS, Ring};
use super::sleep::{Bell, Sleepers};
use crate::sys::clock;
use crate::sys::memory::Mapping;
use crate::{Result, bail};

/// "pcpool" and the layout's version. The `pcoord` command may be of another release than its pool.
const FORMAT: u64 = u64::from_be_bytes(*b"pcpool\x00\x01");
pub const MAX_WORKERS: usize = 1024;
/// An input shorter than this travels in its slot.
pub const INLINE_INPUT: usize = 208;
pub const LINE: usize = 64;

/// What fixes the layout of the control region and the arena, and how workers behave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub workers: usize,
    /// The arena's buffers. Each holds the outputs of `group` slots, back to back.
    pub buffers: usize,
    pub group: usize,
    pub max_output: usize,
    pub config_len: usize,
    /// The CPUs that the owner and its workers share.
    pub cpus: usize,
    pub seed: u64,
    /// Zero the part of an output that its task did not ask for.
    pub pad_outputs: bool,
    /// Record when each task starts.
    pub timed: bool,
    /// Announce each claim, for submitters that wait for the queue to shorten.
    pub announce_claims: bool,
}

impl Shape {
    pub fn slots(&self) -> usize {
        self.buffers * self.group
    }

    /// Saturates, for sizes that are about to be refused.
    pub fn buffer_bytes(&self) -> usize {
        self.group.saturating_mul(self.max_output).saturating_add(LINE - 1) / LINE * LINE
    }

    #[inline]
    pub fn output_offset(&self, slot: usize) -> usize {
        match self.group {
            1 => slot * self.buffer_bytes(),
            group => slot / group * self.buffer_bytes() + slot % group * self.max_output,
        }
    }

    /// The room for one error message.
    fn message_bytes(&self) -> usize {
        ((4 << 20) / self.slots().next_power_of_two()).clamp(256, 4096)
    }

    fn to_words(self) -> [u64; 10] {
        let Self { workers, buffers, group, max_output, config_len, cpus, .. } = self;
        let seed = self.seed as usize;
        let [pad, timed, claims] =
            [self.pad_outputs, self.timed, self.announce_claims].map(usize::from);
        [workers, buffers, group, max_output, config_len, cpus, seed, pad, timed, claims]
            .map(|word| word as u64)
    }

    fn from_words(words: [u64; 10]) -> Self {
        let [workers, buffers, group, max_output, config_len, cpus, seed, pad, timed, claims] =
            words.map(|word| word as usize);
        let [pad_outputs, timed, announce_claims] = [pad, timed, claims].map(|word| word != 0);
        Self {
            workers,
            buffers,
            group,
            max_output,
            config_len,
            cpus,
            seed: seed as u64,
            pad_outputs,
            timed,
            announce_claims,
        }
    }
}

/// Keeps words that different cores write off each other's cache lines.
#[repr(C, align(128))]
struct Apart<T>(T);

/// Words that are read for every task and seldom written.
#[repr(C)]
pub struct Notices {
    /// Non-zero once workers are to end.
    pub stop: AtomicU32,
    /// A task launched in an earlier generation is cancelled.
    pub generation: AtomicU32,
    /// Non-zero while tasks take less time than a wake-up does.
    pub brief: AtomicU32,
    /// Non-zero while the consumer is so far behind that a new task is not urgent.
    pub unhurried: AtomicU32,
    /// Non-zero if the owner's clock stands still while the job is suspended. An owner linked with
    /// another release may read `CLOCK_MONOTONIC`.
    pub job_clock: AtomicU32,
}

#[repr(C)]
struct Header {
    format: AtomicU64,
    shape: [AtomicU64; 10],
    notices: Apart<Notices>,
    head: Apart<AtomicU64>,
    wanted: Apart<AtomicU64>,
    bell: AtomicU32,
    asleep: Apart<[AtomicU64; MAX_WORKERS / 64]>,
    napping: Apart<[AtomicU64; MAX_WORKERS / 64]>,
    gates: [AtomicU32; MAX_WORKERS],
}

/// What one worker says about itself. Times are from [`Board::owner_time`].
#[repr(C, align(128))]
pub struct Desk {
    /// Zero until init has returned; then `READY`, or the kind of its error.
    pub init: AtomicU32,
    pub task_started: AtomicU64,
    /// Zero while idle.
    pub busy_since: AtomicU64,
    pub busy_before: AtomicU64,
}

impl Desk {
    pub const READY: u32 = 1;
}

/// One task. A short input shares the first cache line with the rest.
#[repr(C, align(128))]
pub struct Slot {
    pub state: AtomicU64,
    pub tag: AtomicU64,
    pub seed: AtomicU64,
    /// The input's length on the way out, and the output's on the way back.
    pub len: AtomicU64,
    /// Where a long input lies in the spill file.
    pub spill_offset: AtomicU64,
    pub generation: AtomicU32,
    reserved: AtomicU32,
    input: UnsafeCell<[u8; INLINE_INPUT]>,
}

impl Slot {
    /// For the owner, before it publishes the slot. A zero byte follows the input.
    #[inline]
    pub fn write_input(&self, bytes: &[u8]) {
        assert!(bytes.len() < INLINE_INPUT);
        let input = self.input.get().cast::<u8>();
        // SAFETY: the bytes and their terminator fit, and no worker reads an unpublished slot.
        unsafe {
            input.copy_from(bytes.as_ptr(), bytes.len());
            input.add(bytes.len()).write(0);
        }
    }

    /// For the worker that has claimed the slot. `None` if an input that long is spilled.
    #[inline]
    pub fn input(&self, len: usize) -> Option<&[u8]> {
        // SAFETY: in bounds, and the owner does not write to a claimed slot.
        (len < INLINE_INPUT)
            .then(|| unsafe { std::slice::from_raw_parts(self.input.get().cast(), len) })
    }
}

/// Whose message: a slot's task, or a worker's init.
#[derive(Clone, Copy)]
pub enum Author {
    Slot(usize),
    Init(usize),
}

/// Where each array starts.
struct Offsets {
    desks: usize,
    slots: usize,
    entries: usize,
    messages: usize,
    end: usize,
}

impl Offsets {
    fn new(shape: &Shape) -> Self {
        let desks = size_of::<Header>();
        let slots = desks + shape.workers * size_of::<Desk>();
        let entries = slots + shape.slots() * size_of::<Slot>();
        let messages = entries + ring_len(shape) * size_of::<AtomicU64>();
        let end = messages + (shape.slots() + shape.workers) * shape.message_bytes();
        Self { desks, slots, entries, messages, end }
    }
}

fn ring_len(shape: &Shape) -> usize {
    shape.slots().next_power_of_two()
}

/// A mapped control region. Its shape is a private copy, which no stray write can change.
pub struct Board {
    mapping: Mapping,
    shape: Shape,
    offsets: Offsets,
}

impl Board {
    pub fn bytes_needed(shape: &Shape) -> usize {
        Offsets::new(shape).end
    }

    /// Lays out a zeroed mapping of `bytes_needed`.
    pub fn format(mapping: Mapping, shape: Shape) -> Self {
        assert!(mapping.size() >= Self::bytes_needed(&shape));
        let board = Self { mapping, offsets: Offsets::new(&shape), shape };
        board.header().format.store(FORMAT, Relaxed);
        board.notices().job_clock.store(1, Relaxed);
        for (word, value) in board.header().shape.iter().zip(shape.to_words()) {
            word.store(value, Relaxed);
        }
        board
    }

    /// Opens what another process has formatted.
    pub fn open(mapping: Mapping) -> Result<Self> {
        if mapping.size() < size_of::<Header>() || mapping.u64_at(0).load(Relaxed) != FORMAT {
            bail!(
                Refused,
                "the pool is not of a release that pcoord {} can serve",
                env!("CARGO_PKG_VERSION")
            );
        }
        let word =
            |index| mapping.u64_at(std::mem::offset_of!(Header, shape) + 8 * index).load(Relaxed);
        let shape = Shape::from_words(std::array::from_fn(word));
        if shape.workers > MAX_WORKERS
            || !(1..=MAX_SLOTS).contains(&shape.buffers.saturating_mul(shape.group))
            || mapping.size() < Self::bytes_needed(&shape)
        {
            bail!(Protocol, "the pool's shared memory has been overwritten");
        }
        Ok(Self { mapping, offsets: Offsets::new(&shape), shape })
    }

    /// Only for this file's types, at their own offsets.
    #[inline]
    fn array<T>(&self, offset: usize, count: usize) -> &[T] {
        // SAFETY: both constructors checked that every array fits, the offsets are multiples of
        // each type's alignment, and the types are atomics and cells, valid for any bytes.
        unsafe { std::slice::from_raw_parts(self.mapping.pointer(0, 0).add(offset).cast(), count) }
    }

    #[inline]
    fn header(&self) -> &Header {
        &self.array(0, 1)[0]
    }

    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    #[inline]
    pub fn notices(&self) -> &Notices {
        &self.header().notices.0
    }

    /// Nanoseconds on the owner's clock.
    #[inline]
    pub fn owner_time(&self) -> u64 {
        match self.notices().job_clock.load(Relaxed) {
            0 => clock::monotonic_ns(),
            _ => clock::Instant::now().as_nanos(),
        }
    }

    #[inline]
    pub fn desks(&self) -> &[Desk] {
        self.array(self.offsets.desks, self.shape.workers)
    }

    #[inline]
    pub fn slots(&self) -> &[Slot] {
        self.array(self.offsets.slots, self.shape.slots())
    }

    #[inline]
    pub fn ring(&self) -> Ring<'_, AtomicU64> {
        let count = (self.offsets.messages - self.offsets.entries) / size_of::<AtomicU64>();
        Ring { entries: self.array(self.offsets.entries, count), head: &self.header().head.0 }
    }

    #[inline]
    pub fn bell(&self) -> Bell<'_, AtomicU64, AtomicU32> {
        Bell { wanted: &self.header().wanted.0, gate: &self.header().bell }
    }

    /// Workers that sleep until they are woken.
    #[inline]
    pub fn asleep(&self) -> Sleepers<'_, AtomicU64, AtomicU32> {
        self.sleepers(&self.header().asleep.0)
    }

    /// Workers that will soon look for tasks by themselves.
    #[inline]
    pub fn napping(&self) -> Sleepers<'_, AtomicU64, AtomicU32> {
        self.sleepers(&self.header().napping.0)
    }

    #[inline]
    fn sleepers<'a>(&'a self, bits: &'a [AtomicU64]) -> Sleepers<'a, AtomicU64, AtomicU32> {
        let workers = self.shape.workers;
        Sleepers { bits: &bits[..workers.div_ceil(64)], gates: &self.header().gates[..workers] }
    }

    fn message_offset(&self, author: Author) -> usize {
        let index = match author {
            Author::Slot(slot) => slot,
            Author::Init(worker) => self.shape.slots() + worker,
        };
        self.offsets.messages + index * self.shape.message_bytes()
    }

    /// Keeps the start of a message that is too long.
    pub fn write_message(&self, author: Author, message: &str) {
        let room = self.shape.message_bytes() - 1;
        let kept =
            (0..=room.min(message.len())).rev().find_map(|len| message.get(..len)).unwrap_or("");
        let offset = self.message_offset(author);
        self.mapping.write(offset, kept.as_bytes());
        self.mapping.write(offset + kept.len(), &[0]);
    }

    pub fn read_message(&self, author: Author) -> String {
        let mut bytes = vec![0; self.shape.message_bytes()];
        self.mapping.read(self.message_offset(author), &mut bytes);
        let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }
}
