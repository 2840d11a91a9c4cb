//! Handlers, and running them one at a time in the order of the events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::event::Event;
use super::members::Holder;
use super::node::Node;
use super::pattern;
use crate::sys::sync::{Condvar, Mutex};
use crate::text::quoted;
use crate::{Deadline, Result, bail};

/// A poll returns after this many events, however fast more come.
const MOST_IN_A_POLL: usize = 1024;

pub type Callback = Arc<dyn Fn(&Event) + Send + Sync>;

struct Handler {
    pattern: Vec<u8>,
    once: bool,
    callback: Callback,
}

#[derive(Default)]
struct Table {
    by_id: BTreeMap<u64, Handler>,
    last_id: u64,
    /// The one thread that may take events for handlers.
    poller: Option<ThreadId>,
    running: Option<u64>,
    unhandled: u64,
}

pub struct Handlers {
    node: Arc<Node>,
    table: Mutex<Table>,
    /// Notified when a handler or a poll returns.
    returned: Condvar,
}

/// The right to run handlers.
struct Turn<'a>(&'a Handlers);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut table = self.0.table.lock();
        (table.poller, table.running) = (None, None);
        self.0.returned.notify_all();
    }
}

impl Handlers {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, table: Mutex::default(), returned: Condvar::default() }
    }

    pub fn add(&self, pattern: &[u8], once: bool, callback: Callback) -> u64 {
        let Table { by_id, last_id, .. } = &mut *self.table.lock();
        *last_id += 1;
        by_id.insert(*last_id, Handler { pattern: pattern.to_vec(), once, callback });
        *last_id
    }

    /// Waits for a call of it on another thread, even if it is gone already.
    pub fn remove(&self, id: u64) -> Result<()> {
        let mut table = self.table.lock();
        let handler = table.by_id.remove(&id);
        while table.running == Some(id) && table.poller != Some(thread::current().id()) {
            self.returned.wait(&mut table);
        }
        drop(table);
        match handler {
            Some(handler) => self.unsubscribe(&handler),
            None => {
                bail!(NotFound, "handler {id} was never added, is off already, or has run once")
            }
        }
        Ok(())
    }

    fn unsubscribe(&self, Handler { pattern, .. }: &Handler) {
        let _ = self.node.resubscribe(|patterns| patterns.remove(pattern, Holder::Handler));
    }

    /// Waits until no other thread is polling.
    pub fn await_poll(&self) {
        let mut table = self.table.lock();
        while table.poller.is_some_and(|poller| poller != thread::current().id()) {
            self.returned.wait(&mut table);
        }
    }

    pub fn unhandled(&self) -> u64 {
        self.table.lock().unhandled
    }

    /// Wakes polls that wait for their turn, so that they see the shutdown.
    pub fn wake(&self) {
        drop(self.table.lock());
        self.returned.notify_all();
    }

    fn take_turn(&self, deadline: Deadline) -> Result<Turn<'_>> {
        let (mut table, me) = (self.table.lock(), thread::current().id());
        while let Some(poller) = table.poller {
            self.node.check_open()?;
            if poller == me {
                bail!(Invalid, "a handler cannot poll");
            }
            if !deadline.wait(&self.returned, &mut table) {
                bail!(Timeout, "another thread is polling");
            }
        }
        table.poller = Some(me);
        Ok(Turn(self))
    }

    /// Waits for one event, and handles it and those that are ready behind it. Returns how many.
    pub fn poll(&self, deadline: Deadline) -> Result<usize> {
        let _turn = self.take_turn(deadline)?;
        self.handle(&self.node.recv(deadline.remaining())?);
        for count in 1..MOST_IN_A_POLL {
            match self.node.try_recv() {
                Ok(Some(event)) => self.handle(&event),
                _ => return Ok(count),
            }
        }
        Ok(MOST_IN_A_POLL)
    }

    fn handle(&self, event: &Event) {
        let mut table = self.table.lock();
        // A handler that is added meanwhile begins with the next event.
        let (mut next_id, end_id) = (0, table.last_id + 1);
        while let Some((&id, handler)) = (table.by_id.range(next_id..end_id))
            .find(|(_, handler)| pattern::matches(&handler.pattern, event.name()))
        {
            let callback = handler.callback.clone();
            let spent = if handler.once { table.by_id.remove(&id) } else { None };
            table.running = Some(id);
            drop(table);
            callback(event);
            // Only now, so that a handler that adds itself again leaves no gap.
            if let Some(spent) = spent {
                self.unsubscribe(&spent);
            }
            table = self.table.lock();
            table.running = None;
            self.returned.notify_all();
            next_id = id + 1;
        }
        if next_id == 0 && event.kind == super::EventKind::Message {
            table.unhandled += 1;
            drop(table);
            log::info!("event {} had no handler", quoted(event.name()));
        }
    }
}
