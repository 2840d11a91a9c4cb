//! The one listener that a job tells of lost ranks, in whichever generation.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::THE_STORE;
use crate::store::{Interest, Store, Watch};
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Result, bail};

type Listener = Arc<dyn Fn(u32, &str) + Send + Sync>;

#[derive(Default)]
pub struct PeerLostListener(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    listener: Option<Listener>,
    /// `None` between generations.
    store: Option<Store>,
    /// Dropping it waits for its callback, which takes the lock. So it is taken out first.
    watch: Option<Watch>,
    /// The threads that are in the listener. One that unregisters itself outlives its watch.
    callers: Vec<ThreadId>,
}

impl PeerLostListener {
    pub fn set(&self, listener: Listener) -> Result<()> {
        self.watch(|state| state.listener = Some(listener))
    }

    pub fn resume(&self, store: &Store) -> Result<()> {
        self.watch(|state| state.store = Some(store.clone()))
    }

    fn watch(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = self.0.0.lock();
        change(&mut state);
        let (Some(listener), Some(store)) = (state.listener.clone(), &state.store) else {
            return Ok(());
        };
        let shared = Arc::downgrade(&self.0);
        let watch = store.watch(Interest::Losses, move |event| {
            let Some(shared) = shared.upgrade() else { return };
            let ((state, returned), me) = (&*shared, thread::current().id());
            let mut before = state.lock();
            if before.listener.as_ref().is_some_and(|it| Arc::ptr_eq(it, &listener)) {
                before.callers.push(me);
                drop(before);
                listener(event.rank.unwrap_or(THE_STORE), &event.why);
                state.lock().callers.retain(|thread| *thread != me);
                returned.notify_all();
            }
        })?;
        let raced = state.watch.replace(watch);
        drop((state, raced));
        Ok(())
    }

    fn take_watch(&self, change: impl FnOnce(&mut State)) -> Option<Watch> {
        let mut state = self.0.0.lock();
        change(&mut state);
        state.watch.take()
    }

    /// Lets the listener hear of the losses so far, and of no more until `resume`.
    pub fn pause(&self, deadline: Deadline) -> Result<()> {
        if self.0.0.lock().callers.contains(&thread::current().id()) {
            bail!(Invalid, "a rank cannot rejoin from its peer-lost callback");
        }
        let watch = self.take_watch(|state| state.store = None);
        if let Some(unfinished) = watch.filter(|watch| !watch.finish(deadline)) {
            self.0.0.lock().watch = Some(unfinished);
            bail!(Timeout, "this rank's peer-lost callback has not returned");
        }
        Ok(())
    }

    /// Waits for a running listener, unless this is called from one.
    pub fn clear(&self) {
        drop(self.take_watch(|state| state.listener = None));
        let ((state, returned), me) = (&*self.0, thread::current().id());
        let mut state = state.lock();
        while !state.callers.is_empty() && !state.callers.contains(&me) {
            returned.wait(&mut state);
        }
    }
}
