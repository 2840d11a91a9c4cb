//! A registered worker run once in a child, and the memory that carries its input and output.
//!
//! The layout is the input's length, the output's capacity and the output's length, each in 8
//! bytes; then the input and the output, each at a multiple of 64.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::failure::{as_own_worker, report_failure};
use super::worker::Task;
use super::{Assignment, registry};
use crate::error::Doing;
use crate::sys::memory::{self, Mapping};
use crate::sys::process::startup::own_page;
use crate::{Kind, Result, bail};

const DEFAULT_MAX_OUTPUT: usize = 64 << 20;
const MOST_BYTES: usize = 1 << 40;

const INPUT_LEN_AT: usize = 0;
const CAPACITY_AT: usize = 8;
const OUTPUT_LEN_AT: usize = 16;
const INPUT_AT: usize = 64;

fn output_at(input_len: usize) -> usize {
    INPUT_AT + input_len.next_multiple_of(64)
}

/// The parent's side.
pub(super) struct Exchange {
    memory: File,
    output_at: usize,
    capacity: usize,
}

impl Exchange {
    pub(super) fn new(input: &[u8], max_output: usize) -> Result<Self> {
        for (name, len) in [("input_len", input.len()), ("max_output", max_output)] {
            if len > MOST_BYTES {
                bail!(Limit, "{name} is {len}; the limit is {MOST_BYTES}");
            }
        }
        let capacity = if max_output == 0 { DEFAULT_MAX_OUTPUT } else { max_output };
        let output_at = output_at(input.len());
        let memory = File::from(memory::create("pcoord-exchange", output_at + capacity)?);
        let lengths = [input.len() as u64, capacity as u64].map(u64::to_ne_bytes);
        memory
            .write_all_at(lengths.as_flattened(), INPUT_LEN_AT as u64)
            .and_then(|()| memory.write_all_at(input, INPUT_AT as u64))
            .doing(format_args!("copying {} bytes of input", input.len()))?;
        Ok(Self { memory, output_at, capacity })
    }

    pub(super) fn for_child(&self) -> Result<OwnedFd> {
        self.memory.try_clone().map(Into::into).doing("copying a descriptor")
    }

    /// For a child that has ended.
    pub(super) fn output(&self) -> Result<Vec<u8>> {
        let mut len = [0; 8];
        self.memory.read_exact_at(&mut len, OUTPUT_LEN_AT as u64).doing("reading the output")?;
        let len = (u64::from_ne_bytes(len) as usize).min(self.capacity);
        let mut output = Vec::new();
        if output.try_reserve_exact(len).is_err() {
            bail!(Limit, "there is no memory for the child's {len} bytes of output");
        }
        output.resize(len, 0);
        self.memory
            .read_exact_at(&mut output, self.output_at as u64)
            .doing("reading the output")?;
        Ok(output)
    }
}

/// The child's side: runs `init`, `run` and `fini`, and returns the exit code.
pub fn run_once(mut assignment: Assignment) -> Result<i32> {
    let worker = registry::find(&assignment.worker)?;
    let memfd = assignment.descriptors.pop();
    let memory = Mapping::new(memfd.ok_or_else(|| Kind::Protocol.error("no input was passed"))?)?;
    let input_len = memory.u64_at(INPUT_LEN_AT).load(Acquire) as usize;
    // A zero byte follows, as in a pool, so that one worker can serve both.
    let mut terminated = crate::sys::allocate::zeroed(input_len + 1)?;
    memory.read(INPUT_AT, &mut terminated[..input_len]);
    let input = terminated[..input_len].into();
    let capacity = memory.u64_at(CAPACITY_AT).load(Relaxed) as usize;
    let output = memory.bytes(output_at(input_len), capacity);

    let live_while = own_page().map(|page| (&page.stopping, 0));
    let init = Task { input: b""[..].into(), live_while, ..Task::default() };
    let task = Task { input, output, ..init };
    let (outcome, returned) = as_own_worker(|| worker.start(&init)?.run(&task));
    match outcome {
        Ok(len) => {
            memory.u64_at(OUTPUT_LEN_AT).store(len as u64, Release);
            Ok(0)
        }
        Err(error) if error.kind == Kind::Failed && returned != 0 => Ok(exit_code_for(returned)),
        Err(error) => Err(error),
    }
}

/// Only the low byte of a code survives, so 256 becomes 1. The worker's own message is kept.
fn exit_code_for(returned: i32) -> i32 {
    let code = (returned & 0xff).max(1);
    if code != returned && own_page().is_some_and(|page| page.message.load().is_empty()) {
        report_failure(&format!("it returned {returned}, and an exit code is from 0 to 255"));
    }
    code
}
