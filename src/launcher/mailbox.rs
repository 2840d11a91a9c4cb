//! How other threads reach the supervisor.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::ending::Moment;
use super::message::Note;
use super::status::Snapshot;
use crate::Result;
use crate::process::Exit;
use crate::store::Notice;
use crate::sys::event::Event;
use crate::sys::sync::Mutex;

pub enum Input {
    /// A rank's own process has ended.
    Exited {
        rank: u32,
        exit: Arc<Exit>,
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
pub struct Mailbox(Arc<(Mutex<VecDeque<Input>>, Event)>);

impl Mailbox {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new((Mutex::default(), Event::new()?))))
    }

    pub fn post(&self, input: Input) {
        let (inputs, has_mail) = &*self.0;
        inputs.lock().push_back(input);
        has_mail.set();
    }

    pub fn take(&self) -> Option<Input> {
        let (inputs, has_mail) = &*self.0;
        let mut inputs = inputs.lock();
        if inputs.is_empty() {
            has_mail.clear();
        }
        inputs.pop_front()
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
