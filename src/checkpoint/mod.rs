//! Checkpoints that cost a rank one copy, outlive a node, and restore on any number of ranks.
//!
//! A `rank` writes its part into a buffer of its node's `holder`. The holders tell one `leader` what
//! they have, and it says what is complete, what goes to `disk`, and what a restore gets.

pub mod disk;
mod holder;
pub(crate) mod leader;
pub(crate) mod messages;
pub(crate) mod questions;
mod rank;
mod save;

pub use holder::{Holder, Place, Setup, Status};
pub use rank::{Checkpoint, Options, Rank, Restored};
