//! What a node's event loop needs from the leader or from its link to it.

use std::collections::HashSet;
use std::os::fd::RawFd;

use nix::poll::PollFd;

use super::ending::Moment;
use super::message::{Note, Order};
use crate::Result;
use crate::store::Notice;

/// The descriptors that `Context::wait` found ready.
pub type Ready = HashSet<RawFd>;

/// Where a node's orders come from: its own policy, or the leader's.
pub trait Authority {
    fn take_note(&mut self, note: Note);
    fn take_notice(&mut self, _notice: Notice, _at: Moment) {}
    /// Serves the sockets that are ready and the timers that are due.
    fn advance(&mut self, ready: &Ready);
    fn next_order(&mut self) -> Result<Option<Order>>;
    fn next_timer(&self) -> Option<Moment>;
    fn sockets(&self) -> Vec<PollFd<'_>>;
    /// Sees the last order delivered.
    fn take_leave(&mut self) {}
}
