//! How other threads reach the supervisor.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::Sender;
use crossbeam::queue::SegQueue;

use super::ending::Moment;
use super::message::Note;
use super::status::Snapshot;
use crate::Result;
use crate::store::Notice;
use crate::sys::event::Event;

pub enum Input {
    Exited {
        rank: u32,
    },
    /// A child of this process was stopped by a signal.
    Stopped {
        pid: i32,
        signal: i32,
    },
    /// The launcher's terminal has a new size.
    Resized,
    Note(Note),
    Store {
        notice: Notice,
        at: Moment,
    },
    /// Pass this on to the ranks of this node, and carry on.
    Signal(i32),
    /// Stop the whole job with this signal, and perhaps with another grace.
    Interrupt {
        signal: i32,
        grace: Option<Duration>,
    },
    Status(Sender<Snapshot>),
    /// The call to the leader has an outcome.
    Answered,
    /// Kill this node's ranks and tell nobody, as if the node had died.
    Abandon,
}

#[derive(Clone)]
pub struct Mailbox(Arc<(SegQueue<Input>, Event)>);

impl Mailbox {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new((SegQueue::new(), Event::new()?))))
    }

    pub fn post(&self, input: Input) {
        self.0.0.push(input);
        self.wake();
    }

    fn wake(&self) {
        self.0.1.set();
    }

    pub fn take(&self) -> Option<Input> {
        self.0.0.pop().or_else(|| {
            self.0.1.clear();
            let input = self.0.0.pop();
            // Its wake-up, and that of any behind it, may just have been cleared.
            input.inspect(|_| self.wake())
        })
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
