//! A flag that `poll` can wait for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::fd;
use crate::error::Doing;
use crate::{Deadline, Result};

/// Readable from `set` until `clear`.
#[derive(Debug)]
pub struct Event(OwnedFd);

impl Event {
    pub fn new() -> Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(Into::into)
            .and_then(|event| fd::above_stdio(OwnedFd::from(event)))
            .map(Self)
            .doing("creating an eventfd")
    }

    pub fn set(&self) {
        // Fails only when the counter is full, and then it is readable already.
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    /// True if it was set.
    pub fn clear(&self) -> bool {
        nix::unistd::read(&self.0, &mut [0; 8]).is_ok()
    }

    /// False if the deadline passed first. Leaves the event set.
    pub fn wait(&self, deadline: Deadline) -> bool {
        fd::poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], deadline).unwrap_or(false)
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
