//! The stacks of live processes, taken without disturbing them.
//!
//! A blocked thread is read through /proc as it lies. Only one that computes, or whose frame pointer
//! is needed, is paused, for as long as it takes to copy its stack.

mod capture;
mod image;
mod jobs;
mod machine;
mod memory;
mod names;
mod python;
mod sampler;
mod snapshot;
mod task;
#[cfg(test)]
mod tests;
mod types;
mod unwind;

pub use python::read_python_frames;
pub use sampler::Sampler;
pub use types::{Frame, ProcessStacks, State, ThreadStack, Threads};
