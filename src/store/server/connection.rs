//! One client's socket and buffers. An idle connection holds almost no memory.

use std::os::fd::OwnedFd;

use crate::net::Output;
use crate::store::wire::Protocol;
use crate::store::wire::streams::Stream;

/// A client with this much unread is not read from, so one that never reads costs no more.
const BACKLOG_LIMIT: usize = 256 << 10;

/// The owner's number for a relay. It is never used twice.
pub type RelayId = u64;

pub(super) enum Route {
    Socket(OwnedFd),
    /// With what the relay has been told.
    Relayed {
        relay: RelayId,
        stream: Stream,
        is_admitted: bool,
        is_held: bool,
    },
}

pub(super) struct Connection {
    pub route: Route,
    pub in_this_process: bool,
    /// `None` until the first byte.
    pub protocol: Option<Box<dyn Protocol>>,
    /// Received and not yet served.
    pub input: Vec<u8>,
    pub output: Output,
    /// The socket may hold more bytes. Events are edge-triggered, so this must be remembered.
    pub readable: bool,
    /// The peer has closed, so a short read is not the last.
    pub hung_up: bool,
    /// Its latest request is being served in slices.
    pub scanning: bool,
    /// Serving stopped, and resumes when the output has drained and no scan is running.
    pub stalled: bool,
    pub awaits_writable: bool,
    /// It is on the reactor's list of connections to flush.
    pub dirty: bool,
}

impl Connection {
    pub fn new(route: Route, in_this_process: bool) -> Self {
        Self {
            route,
            in_this_process,
            protocol: None,
            input: Vec::new(),
            output: Output::default(),
            readable: false,
            hung_up: false,
            scanning: false,
            stalled: false,
            awaits_writable: false,
            dirty: false,
        }
    }

    pub fn must_wait(&self) -> bool {
        self.scanning || self.output.len() >= BACKLOG_LIMIT
    }

    /// Whether to serve its next request now.
    pub fn takes_requests(&mut self) -> bool {
        self.stalled = self.must_wait();
        !self.stalled && !self.output.is_finished()
    }
}
