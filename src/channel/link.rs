//! What a transport must do to carry a channel.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytes::Bytes;

use crate::net::framing::ALIGNMENT;
use crate::sys::spin::Pause;
use crate::{Deadline, Error, Kind, Result, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Trainer,
    Simulator,
}

impl Role {
    pub fn peer(self) -> &'static str {
        match self {
            Self::Trainer => "simulator",
            Self::Simulator => "trainer",
        }
    }
}

/// A received message, which stays in place until this side's next send.
pub struct Message {
    /// In shared memory a faulty peer can change the bytes, so they are not a Rust slice.
    pub data: *const u8,
    pub len: usize,
    /// The same bytes, from a transport that counts references to them.
    #[cfg_attr(not(feature = "unity"), allow(dead_code))]
    pub bytes: Option<Bytes>,
}

/// What a peer did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incoming {
    Message(usize),
    /// The peer had a message of this size, which is over the limit. It is still its turn.
    Oversize(u64),
    Goodbye,
}

pub fn hung_up() -> Error {
    Kind::PeerLost.error("the connection closed")
}

/// One connection. Only `say_goodbye` and `linger` may block.
pub trait ChannelLink: Send {
    /// What to poll while asleep. A link without one sets its admission's `wake` event.
    fn socket(&self) -> Option<Arc<OwnedFd>>;

    /// Whether a message is seen only after `pump`.
    fn needs_pumping(&self) -> bool {
        false
    }

    /// Does whatever socket I/O can be done now.
    fn pump(&mut self) {}

    /// The next thing that the peer did. Makes no system call. `Goodbye` repeats, and so does an
    /// error: `PeerLost`, `Protocol`, or `System` if there was no memory for a message.
    fn next(&mut self) -> Result<Option<Incoming>>;

    /// The message that `next` announced last.
    fn message(&self, len: usize) -> Message;

    /// Room for `len` bytes, which is within the limit.
    fn reserve(&mut self, len: usize) -> Result<*mut u8>;

    /// Takes a whole message, which is within the limit. A broken connection shows in `next`.
    fn send(&mut self, data: &[u8]) -> Result<()>;

    fn announce_oversize(&mut self, len: usize);

    /// How many of the bytes sent are still waiting for room in the socket.
    fn unsent(&self) -> usize {
        0
    }

    /// While we are asleep, the peer wakes us for whatever a later `next` has not seen.
    fn set_asleep(&mut self, _asleep: bool) {}

    /// What to do between the looks of a spin. `None` if spinning is of no use.
    fn pause(&self) -> Option<Pause> {
        Some(Pause::Hints(1))
    }

    /// Spins for a microsecond or two, if the link can do so more tightly than by calls of `next`.
    /// True if a message seems to have come.
    fn spin_briefly(&self) -> bool {
        false
    }

    fn say_goodbye(&mut self, deadline: Deadline);

    /// Before the link is freed, waits for a goodbye that could not be delivered yet.
    fn linger(&mut self, _deadline: Deadline) {}

    /// Ends the connection with no goodbye. The memory stays.
    fn hang_up(&mut self);
}

/// Lets any thread ask whether a simulator has left, so that its replacement may come in.
pub trait Presence: Send + Sync {
    fn is_gone(&self) -> bool;
}

impl Presence for OwnedFd {
    fn is_gone(&self) -> bool {
        sys::hang_ups::wait(self.as_fd(), Deadline::EXPIRED)
    }
}

/// A link, with what was agreed when it was made.
pub struct Session {
    pub link: Box<dyn ChannelLink>,
    pub presence: Arc<dyn Presence>,
    /// The largest message, in either direction.
    pub limit: usize,
    /// For messages: "pid 42" or "10.0.0.7:40112".
    pub peer: String,
    /// Monotonic nanoseconds, comparable with the time of a process's exit.
    pub connected_at: u64,
}

impl Session {
    pub fn new(
        link: impl ChannelLink + 'static,
        presence: Arc<dyn Presence>,
        limit: usize,
        peer: String,
    ) -> Self {
        let connected_at = crate::process::monotonic_ns();
        Self { link: Box::new(link), presence, limit, peer, connected_at }
    }
}

/// Private memory for one message, aligned as shared memory is. Untouched pages cost nothing.
#[derive(Default)]
pub struct Draft(Vec<u8>);

impl Draft {
    pub fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        if self.0.len() < len + ALIGNMENT {
            self.0 = sys::allocate::zeroed(len + ALIGNMENT)?;
        }
        let start = self.0.as_mut_ptr();
        Ok(start.wrapping_add(start.align_offset(ALIGNMENT)))
    }
}
