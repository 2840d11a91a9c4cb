//! The store: keys, queues and collectives on one server, which also knows who is in the job.

pub mod census;
pub mod change;
pub mod client;
pub mod describe;
mod exact_sum;
pub mod input;
pub mod limits;
pub mod reduce;
mod relay;
pub mod request;
mod server;
pub mod state;
mod status;
pub mod vote;
pub mod wire;
mod wording;

pub use client::{EndListener, Leaving, Store, StoreOptions, Watch};
pub use limits::Limits;
pub use relay::Relay;
pub use server::{Notice, Observer, RelayId, Server, ServerInlet, ServerOptions};
pub use status::{AFTERSHOCK, RoundStatus, Verdict};
pub use status::{Abort, Event, EventKind, Interest, JobStatus, MemberState, MemberStatus};
