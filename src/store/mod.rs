//! The store: keys, queues and collectives on one server, which also knows who is in the job.

pub mod census;
pub mod change;
pub mod client;
pub mod describe;
mod exact_sum;
pub mod input;
pub mod limits;
pub mod reduce;
pub(crate) mod relay;
pub mod request;
mod server;
pub mod state;
mod status;
#[cfg(test)]
mod tests;
pub mod vote;
pub mod wire;
mod wording;

pub use client::{EndListener, Leaving, Store, StoreOptions, Watch};
pub use limits::Limits;
pub use relay::Relay;
pub use server::{Notice, RelayId, Server, ServerInlet, ServerOptions};
#[cfg(test)]
pub use status::RoundStatus;
pub use status::{AFTERSHOCK, Verdict};
pub use status::{Event, EventKind, Interest, JobStatus, MemberState, MemberStatus};
