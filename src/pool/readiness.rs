//! Keeps a pool's or a loader's descriptor readable just while a wait would have something to give.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use super::engine::{Awaited, Engine, Handle, Locked, Step, Waiter};
use super::in_flight::InFlight;
use crate::Result;
use crate::sys::event::Event;

/// A queue that has a descriptor.
pub trait Pollable: Awaited + Send + 'static {
    /// Catches up with the workers. Returns the ticket before which that need not be done again.
    fn catch_up(&mut self, in_flight: &mut InFlight) -> u64;

    /// `is_urgent`: the workers have failed, or a wait would run a task itself.
    fn is_readable(&self, is_urgent: bool) -> bool;
}

impl<Q: Pollable> Handle<Q> {
    /// Made on demand, and open until the handle is dropped. Readable for good after a shutdown.
    pub fn descriptor(&self) -> Result<RawFd> {
        let engine = self.engine.get()?;
        engine.with_open(|locked| {
            if let Some((event, _)) = &locked.readiness {
                return Ok(event.as_fd().as_raw_fd());
            }
            let (event, watched) = (Event::new()?, engine.clone());
            engine.workers.spawn("pcoord-poll", move || keep_current(&watched))?;
            let fd = event.as_fd().as_raw_fd();
            locked.readiness = Some((event, false));
            update(engine, locked);
            Ok(fd)
        })
    }
}

/// Stands in for a waiting consumer, so that workers need know nothing of the descriptor.
fn keep_current<Q: Pollable>(engine: &Engine<Q>) {
    let _ = engine.block::<()>(Waiter::Watcher, None, |locked| {
        let ticket = locked.queue.catch_up(&mut locked.in_flight);
        update(engine, locked);
        Ok(Step::Await(ticket))
    });
    engine.with(|locked| update(engine, locked));
}

#[inline(always)]
pub fn update<Q: Pollable>(engine: &Engine<Q>, locked: &mut Locked<Q>) {
    if locked.readiness.is_some() {
        let is_urgent = engine.workers.shared.failure().is_some()
            || (engine.workers.is_inline() && locked.in_flight.queued() > 0);
        locked.set_readable(locked.closed || locked.queue.is_readable(is_urgent));
    }
}
