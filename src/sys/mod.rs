//! Safe wrappers over Linux. With `ffi`, the only home of `unsafe`.

pub mod allocate;
pub mod atomics;
pub mod block;
pub mod bus;
pub mod clock;
pub mod cpu;
pub mod deadline;
pub mod event;
pub mod fd;
pub mod fork;
pub mod glob;
pub mod global;
pub mod hang_ups;
pub mod job_clock;
pub mod library;
mod load;
pub mod logging;
pub mod mailbox;
pub mod memory;
pub mod memory_policy;
#[cfg(test)]
pub mod model;
pub mod mpi_libraries;
pub mod probes;
pub mod process;
pub mod procfs;
pub mod resources;
pub mod spin;
pub mod sync;
pub mod sysfs;
pub mod this_process;
pub mod thread;
pub mod view;
