//! Addresses, accepting, handshakes and framing, for the store, the bus, the channel and the launcher.
//!
//! Every socket made here is non-blocking, close-on-exec, clear of the standard streams and withheld
//! from forks.

mod acceptor;
mod address;
pub mod codec;
pub mod framing;
pub mod handshake;
mod listener;
pub mod local;
pub mod names;
mod output;
mod poller;
mod retry;
pub mod stream;
pub mod tcp;
mod token;

pub use acceptor::{Acceptor, Arrival, Caller, Terms};
pub use address::{Address, is_loopback};
pub use listener::{Listener, Origin, Spare};
pub use output::Output;
pub use poller::Poller;
pub use retry::Backoff;
pub use token::{Nonce, Proof, Token, random_bytes, random_hex};
