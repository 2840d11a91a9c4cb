//! Keeps the ranks' parts in memory, copies them to the next node, and writes them to disk.
//!
//! Each launcher has one. Without a launcher of ours, each rank has its own.

mod events;
mod link;
mod place;
mod series;
mod server;
mod status;
mod transfer;
mod writer;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use events::Setup;
pub use place::Place;
pub use status::Status;

use super::save::Key;
use crate::net::{self, local};
use crate::sys::sync::Mutex;
use crate::sys::thread::{self, Thread};
use crate::{Deadline, Error, Kind, Result};
use events::{Inbox, Input};
use server::Server;

/// Dropping it frees what it holds, and writes nothing more.
pub struct Holder {
    /// Where its ranks call.
    pub socket: String,
    inbox: Inbox,
    pub status: Arc<Mutex<Vec<Status>>>,
    thread: Option<Thread>,
    /// How long a drop waits for its other threads, which hold descriptors and the folder's lock.
    /// One may be stuck on the disk.
    pub time_to_end: Duration,
}

impl Holder {
    pub fn start(setup: Setup) -> Result<Self> {
        let socket = format!("pcoord/checkpoints/{}", net::random_hex()?);
        let (inbox, status) = (Inbox::new()?, Arc::<Mutex<_>>::default());
        let server = Server::new(setup, local::listen(&socket)?, inbox.clone(), status.clone())?;
        let run = move || drop(server.run().inspect_err(|why| log::error!("{why}")));
        let thread = Some(thread::spawn("pcoord-holder", run)?);
        Ok(Self { socket, inbox, status, thread, time_to_end: Duration::from_secs(1) })
    }

    /// Call it before any rank can know of that generation.
    pub fn enter(&self, place: Place) {
        self.inbox.post(Input::Enter(place));
    }

    /// Writes the newest checkpoints that are not on disk yet, until it `must_end`. Returns the
    /// failures that no rank has heard of.
    pub fn write_last(
        &self,
        key: Option<Key>,
        is_newest_likely_whole: bool,
        mut must_end: impl FnMut() -> bool,
    ) -> Vec<Error> {
        let ((done, outcomes), mut failures) = (mpsc::channel(), Vec::new());
        self.inbox.post(Input::WriteLast { key, is_newest_likely_whole, done });
        loop {
            match outcomes.recv_timeout(Duration::from_millis(100)) {
                Ok(outcome) => failures.extend(outcome.err()),
                Err(RecvTimeoutError::Disconnected) => return failures,
                Err(RecvTimeoutError::Timeout) if must_end() => {
                    failures
                        .push(Kind::Timeout.error("the newest checkpoint is still not on disk"));
                    return failures;
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.inbox.post(Input::Quit);
        self.thread.take().into_iter().for_each(Thread::join);
        self.inbox.await_senders(Deadline::after(self.time_to_end));
    }
}
