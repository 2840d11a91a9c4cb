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
    /// The threads that are in the listener. One that unregisters itself outlives its watch.
    callers: Arc<(Mutex<Vec<ThreadId>>, Condvar)>,
}

impl PeerLostListener {
    pub fn set(&self, store: &Store, listener: impl Fn(u32, &str) + Send + 'static) -> Result<()> {
        let callers = self.callers.clone();
        let watch = store.watch(Interest::Losses, move |event| {
            let ((threads, returned), me) = (&*callers, thread::current().id());
            threads.lock().push(me);
            listener(event.rank.unwrap_or(THE_STORE), &event.why);
            threads.lock().retain(|thread| *thread != me);
            returned.notify_all();
        })?;
        let raced = self.watch.lock().replace(watch);
        drop(raced);
        Ok(())
    }

    /// Waits for a running listener, unless this is called from one.
    pub fn clear(&self) {
        // Dropping a watch waits for its callback, which may call us, so the lock is released first.
        let watch = self.watch.lock().take();
        drop(watch);
        let ((threads, returned), me) = (&*self.callers, thread::current().id());
        let mut threads = threads.lock();
        while !threads.is_empty() && !threads.contains(&me) {
            returned.wait(&mut threads);
        }
    }
}
