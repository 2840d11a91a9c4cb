//! A user's functions, as pools and child processes see them.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::sys::view::{Readable, Writable};

/// How a child runs its worker. The discriminants pass between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Role {
    RunOnce = 1,
    PoolWorker = 2,
}

/// One call of a worker's `init` or `run`.
#[derive(Default)]
pub struct Task<'a> {
    pub input: Readable<'a>,
    pub tag: u64,
    pub seed: u64,
    pub worker: u32,
    pub epoch: u64,
    /// The room for the result.
    pub output: Writable<'a>,
    /// In a loader, the sample's fields after its first, which is `output`.
    pub more_fields: &'a [FieldOutput<'a>],
    /// The task is cancelled once this word no longer holds the value beside it.
    pub live_while: Option<(&'a AtomicU32, u32)>,
}

#[derive(Default)]
pub struct FieldOutput<'a> {
    pub room: Writable<'a>,
    /// The task sets it to the bytes that it has written.
    pub len: Cell<usize>,
}

impl Task<'_> {
    pub fn cancelled(&self) -> bool {
        self.live_while.is_some_and(|(word, value)| word.load(Ordering::Relaxed) != value)
    }
}

pub trait Worker: Send + Sync {
    fn name(&self) -> &str;

    /// Runs `init`. Dropping the instance runs `fini`.
    fn start(&self, init: &Task<'_>) -> crate::Result<Box<dyn Instance>>;
}

/// A worker with its state, used by one thread at a time.
pub trait Instance: Send {
    /// Returns the length of the output. Errors are `Failed`, or `Limit` for too large an output.
    fn run(&mut self, task: &Task<'_>) -> crate::Result<usize>;
}
