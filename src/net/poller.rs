//! Waiting for many sockets, at a cost that follows those that are ready.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::error::Doing;
use crate::{Deadline, Result, sys};

/// The most that one wait returns.
pub const MOST_EVENTS: usize = 256;

/// It has a descriptor itself, so one can be watched by another.
pub struct Poller(Epoll);

impl Poller {
    pub fn new() -> Result<Self> {
        let create = || sys::fd::above_stdio(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0);
        Ok(Self(Epoll(create().doing("creating an epoll")?)))
    }

    pub fn add(&self, fd: impl AsFd, key: u64, interest: EpollFlags) -> Result<()> {
        self.0.add(fd, EpollEvent::new(interest, key)).doing("watching a descriptor")
    }

    pub fn change(&self, fd: impl AsFd, key: u64, interest: EpollFlags) {
        let _ = self.0.modify(fd, &mut EpollEvent::new(interest, key));
    }

    /// Closing is not enough while a child that is being started has a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = self.0.delete(fd);
    }

    /// The keys of those that are ready, and for what. It may return early with none.
    pub fn wait(&self, until: Deadline) -> Vec<(u64, EpollFlags)> {
        let millis = until.remaining().map(|time| time.as_nanos().div_ceil(1_000_000));
        let timeout =
            millis.map_or(EpollTimeout::NONE, |it| it.try_into().unwrap_or(EpollTimeout::MAX));
        let mut events = [EpollEvent::empty(); MOST_EVENTS];
        let count = self.0.wait(&mut events, timeout).unwrap_or(0);
        events[..count].iter().map(|event| (event.data(), event.events())).collect()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
