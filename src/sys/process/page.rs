//! The memory through which a child says why it failed. It is bounded and needs no reader, so
//! nothing that the child reports can block it.
//!
//! Parent and child may link different releases: fields may only be appended.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use crate::sys::clock::monotonic_ns;
use crate::sys::memory::Mapping;
use crate::sys::view::{Mapped, atomic_structs};
use crate::{Kind, Result};

pub const MESSAGE_BYTES: usize = 64 << 10;
pub const NAME_BYTES: usize = 256;
pub const WORKER_BYTES: usize = 4096;
pub const MOST_DESCRIPTORS: usize = 16;
pub const MOST_FRAMES: usize = 128;
/// For a frame that lies in no file.
pub const NO_MODULE: u32 = u32::MAX;

atomic_structs! {
    pub struct Text[const CAPACITY] {
        len: AtomicU32,
        bytes: [AtomicU8; CAPACITY],
    }

    pub struct Frame {
        pub address: AtomicU64,
        pub module: AtomicU32,
    }

    /// An executable or shared library that some frame lies in.
    pub struct Module {
        /// Tells modules apart in the child; zero for a free entry.
        pub key: AtomicU64,
        pub base: AtomicU64,
        pub build_id: Text<32>,
        pub path: Text<1024>,
    }

    pub struct Descriptor {
        pub inode: AtomicU64,
        pub number: AtomicI32,
    }

    /// Whatever a child that ends well touches lies in the first 4 KiB.
    pub struct Page {
        /// Times are `CLOCK_MONOTONIC` nanoseconds, or zero.
        pub failed_at: AtomicU64,
        pub peer_lost_at: AtomicU64,
        /// One more than the code given to `exit`, or zero.
        pub exit_code: AtomicU32,
        pub signal: AtomicI32,
        /// Set by the parent when it shuts the child down.
        pub stopping: AtomicU32,
        pub frame_count: AtomicU32,
        pub descriptor_count: AtomicU32,
        pub descriptors: [Descriptor; MOST_DESCRIPTORS],
        pub name: Text<NAME_BYTES>,
        pub frames: [Frame; MOST_FRAMES],
        pub message: Text<MESSAGE_BYTES>,
        pub worker: Text<WORKER_BYTES>,
        pub modules: [Module; 24],
    }
}

impl<const CAPACITY: usize> Text<CAPACITY> {
    /// Joins the parts, and keeps what fits. Safe in a signal handler.
    pub fn store(&self, parts: &[&[u8]]) {
        self.len.store(0, Release);
        let mut len = 0;
        for (cell, byte) in self.bytes.iter().zip(parts.iter().copied().flatten()) {
            cell.store(*byte, Relaxed);
            len += 1;
        }
        self.len.store(len, Release);
    }

    pub fn load(&self) -> Vec<u8> {
        let len = self.len.load(Acquire) as usize;
        self.bytes.iter().take(len).map(|cell| cell.load(Relaxed)).collect()
    }

    pub fn string(&self) -> String {
        String::from_utf8_lossy(&self.load()).into_owned()
    }
}

impl Page {
    pub fn note_failure(&self) {
        let _ = self.failed_at.compare_exchange(0, monotonic_ns(), Relaxed, Relaxed);
    }

    /// Keeps the latest loss that came before the failure.
    pub fn note_peer_lost(&self) {
        let now = monotonic_ns();
        if self.failed_at.load(Relaxed) == 0 {
            self.peer_lost_at.fetch_max(now, Relaxed);
        }
    }
}

pub type SharedPage = Mapped<Page>;

impl SharedPage {
    pub fn map(memfd: impl AsFd) -> Result<Self> {
        let mapping = Arc::new(Mapping::new(memfd)?);
        Self::one(&mapping, 0).ok_or_else(|| {
            Kind::Protocol.error(format!("the report page has only {} bytes", mapping.size()))
        })
    }
}
