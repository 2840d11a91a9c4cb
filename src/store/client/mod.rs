//! The client: a [`Store`] in front of the back end that its address names.

mod allreduce;
pub mod backend;
mod collectives;
mod control;
pub(crate) mod cupy;
mod ended;
mod handle;
pub(crate) mod interrupt;
mod key_watch;
mod keys;
pub(crate) mod native;
mod redact;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod scheme;
pub(crate) mod torch;
mod unconfirmed;
mod voting;

pub use backend::StoreOptions;
pub use control::Watch;
pub use handle::{EndListener, Leaving, Store};
pub use key_watch::KeyWatch;
pub use redact::redact;
