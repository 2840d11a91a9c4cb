//! How other threads reach a holder's own.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::place::Place;
use crate::checkpoint::messages::{Order, Reasons, Report};
use crate::checkpoint::save::{Key, Part};
use crate::net::Token;
use crate::sys::mailbox::Mailbox;
use crate::sys::thread;
use crate::{Error, Result};

/// What a holder's owner gives it.
pub struct Setup {
    /// The same for all holders of a job, and for no other's.
    pub job: String,
    pub token: Option<Token>,
    pub is_in_a_rank: bool,
    /// For what the user should know, though no call fails of it.
    pub warn: Box<dyn Fn(&str) + Send + Sync>,
}

pub enum Input {
    Enter(Place),
    /// Write what is not yet on disk, of one series or all, without the other holders.
    WriteLast {
        key: Option<Key>,
        is_newest_likely_whole: bool,
        done: Sender<Result<()>>,
    },
    /// For the series with this number.
    Event(u64, Event),
    Quit,
}

/// A number is the generation in which the work began.
pub enum Event {
    /// With the step of the newest checkpoint on disk.
    Opened(Result<Option<u64>>),
    Ordered(u64, Order),
    LinkFailed(u64, Error),
    Explained(u64, Box<Reasons>),
    Report(u64, Report),
    Received(u64, Part, Arc<File>),
    /// Why a buffer cannot be copied, or `None` if it can again.
    Trouble(Option<String>),
    /// A thread has let go of a buffer.
    Released,
    /// The write with this number has ended.
    Wrote(u64, Result<()>),
}

pub type Inbox = Mailbox<Input>;

impl Inbox {
    /// Starts a thread that counts for `await_senders` until it has closed its last descriptor.
    pub fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let counted = self.clone();
        thread::spawn(name, move || {
            body();
            drop(counted);
        })
        .map(drop)
    }
}

/// What the threads that work for one series need of its holder.
#[derive(Clone)]
pub struct Home {
    pub setup: Arc<Setup>,
    pub inbox: Inbox,
    pub series: u64,
}

impl Home {
    pub fn post(&self, event: Event) {
        self.inbox.post(Input::Event(self.series, event));
    }
}
