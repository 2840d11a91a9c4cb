//! The one listener that a job tells of lost ranks.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::THE_STORE;
use crate::Result;
use crate::store::{Interest, Store, Watch};
use crate::sys::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct PeerLostListener {
    watch: Mutex<Option<Watch>>,
    callers: Arc<Callers>,
}

impl PeerLostListener {
    pub fn set(&self, store: &Store, listener: impl Fn(u32, &str) + Send + 'static) -> Result<()> {
        let callers = self.callers.clone();
        let watch = store.watch(Interest::Losses, move |event| {
            callers.run(|| listener(event.rank.unwrap_or(THE_STORE), &event.why));
        })?;
        let raced = self.watch.lock().replace(watch);
        drop(raced);
        Ok(())
    }

    /// Dropping a watch waits for its callback, which may call us, so the lock is released first.
    pub fn clear(&self) {
        let watch = self.watch.lock().take();
        drop(watch);
        self.callers.wait_until_idle();
    }
}

/// The threads that are in the callback. One that unregisters itself outlives its watch.
#[derive(Default)]
struct Callers {
    threads: Mutex<Vec<ThreadId>>,
    returned: Condvar,
}

impl Callers {
    fn run(&self, callback: impl FnOnce()) {
        let me = thread::current().id();
        self.threads.lock().push(me);
        callback();
        self.threads.lock().retain(|thread| *thread != me);
        self.returned.notify_all();
    }

    /// Returns at once inside the callback.
    fn wait_until_idle(&self) {
        let me = thread::current().id();
        let mut threads = self.threads.lock();
        while !threads.is_empty() && !threads.contains(&me) {
            self.returned.wait(&mut threads);
        }
    }
}
