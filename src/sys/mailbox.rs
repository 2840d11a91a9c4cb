//! Messages from any thread to one that waits in `poll`.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::event::Event;
use super::sync::Mutex;
use crate::{Deadline, Result};

/// Readable while it has mail.
pub struct Mailbox<T>(Arc<(Mutex<VecDeque<T>>, Event)>);

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new((Mutex::default(), Event::new()?))))
    }

    pub fn post(&self, message: T) {
        let (messages, has_mail) = &*self.0;
        messages.lock().push_back(message);
        has_mail.set();
    }

    /// Takes all that has come.
    pub fn take(&self) -> VecDeque<T> {
        let (messages, has_mail) = &*self.0;
        has_mail.clear();
        std::mem::take(&mut messages.lock())
    }

    /// Waits until no other copy exists: for threads that hold one, but may be stuck and so cannot
    /// be joined.
    pub fn await_senders(&self, limit: Deadline) {
        while Arc::strong_count(&self.0) > 1 && !limit.expired() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
