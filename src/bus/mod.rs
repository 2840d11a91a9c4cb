//! Named events between the ranks of a job, or between nodes that attach to each other.
//!
//! A link is a socket and a ring of bytes for each direction. On one host the rings are shared
//! memory; over TCP the socket mirrors them. `emit` writes to the rings (`outbox`) and `recv` reads
//! them (`inbox`), each on its caller's thread. One thread for each node (`reactor`) looks after
//! the sockets, so that subscriptions and departures are seen whatever the caller is doing. A
//! TCP link outlives its socket (`mend`).

pub(crate) mod address;
mod batch;
mod dial;
mod event;
pub mod format;
mod handlers;
mod inbox;
mod link;
mod members;
mod mend;
#[cfg(test)]
mod model;
mod node;
mod options;
mod outbox;
pub(crate) mod pattern;
mod ranks;
mod reactor;
mod redial;
pub(crate) mod ring;
#[cfg(test)]
mod tests;
mod waker;
mod wire;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::address::{BusAddress, Listeners};
use self::dial::ROUND_TRIP;
use self::event::RESERVED_PREFIX;
pub use self::event::{Event, EventKind, Spare};
use self::format::frame::Frame;
use self::format::greeting::{Call, Greeting};
pub use self::handlers::Callback;
use self::handlers::Handlers;
use self::members::{Holder, Members};
use self::node::Node;
use self::options::DEFAULT_MAX_EVENT;
pub use self::options::{Options, Standalone, Topology, Transport};
use self::ranks::Membership;
use self::reactor::RunningNode;
use crate::net::{Token, random_bytes};
use crate::store::EndListener;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::text::{numbered, quoted};
use crate::{Deadline, Result, bail, sys};

/// How long dropping a bus goes on delivering.
const LINGER_ON_DROP: Duration = Duration::from_secs(5);

/// A node's links and counters at one moment.
#[derive(Debug)]
pub struct Stats {
    pub peers: Vec<Peer>,
    pub missed: u64,
    pub unhandled: u64,
}

#[derive(Debug)]
pub struct Peer {
    pub id: u32,
    pub transport: Transport,
    pub labels: Vec<Vec<u8>>,
    pub queued: usize,
}

/// That of a node with no job and no listener.
fn greeting(options: &Options, id: u32, neighbours: usize) -> Result<Greeting> {
    Ok(Greeting {
        bus: options.name.clone(),
        id,
        instance: u64::from_le_bytes(random_bytes()?),
        generation: None,
        topology: options.topology,
        transport: options.transport,
        max_event: if options.max_event == 0 { DEFAULT_MAX_EVENT } else { options.max_event },
        queue: options.queue_size(neighbours),
        queue_is_chosen: options.max_queued_bytes != 0,
        local_name: String::new(),
        labels: options.labels.clone(),
        call: Some(Call::default()),
    })
}

/// Keep it in a `ProcessLocal`, since a fork has none of its threads but shares its rings.
pub struct Bus {
    node: Arc<Node>,
    /// Empty if the node does not listen.
    pub address: String,
    handlers: Arc<Handlers>,
    running: RunningNode,
    membership: Mutex<Option<Membership>>,
    /// In a job: closes the node when its rank rejoins.
    on_rejoin: Option<Arc<EndListener>>,
    dispatcher: Mutex<Option<Thread>>,
    is_dispatching: AtomicBool,
}

impl Bus {
    /// Opens a node with no job. Returns once it is linked to all that it attaches to.
    pub fn standalone(options: &Options, own: &Standalone, deadline: Deadline) -> Result<Self> {
        options.check()?;
        let transport = options.transport;
        let listen = own.listen.as_ref().map(|address| BusAddress::parse(address, transport));
        let listen = listen.transpose().map_err(|why| why.context("listen"))?;
        for address in &own.attach {
            BusAddress::parse_peer(address, transport).map_err(|why| why.context("attach"))?;
        }
        let listeners =
            listen.map(|address| Listeners::open(&address, transport, deadline)).transpose()?;
        let me = greeting(options, own.id, own.attach.len())?;
        let bus = Self::start(options, me, own.token.clone(), listeners.unwrap_or_default())?;
        own.attach.iter().try_for_each(|address| bus.attach(address, deadline))?;
        Ok(bus)
    }

    fn start(options: &Options, me: Greeting, token: Option<Token>, at: Listeners) -> Result<Self> {
        let Listeners { sockets, local_name, address } = at;
        let running = RunningNode::start(Greeting { local_name, ..me }, token, options, sockets)?;
        Ok(Self {
            node: running.node.clone(),
            handlers: Arc::new(Handlers::new(running.node.clone())),
            running,
            address,
            membership: Mutex::new(None),
            on_rejoin: None,
            dispatcher: Mutex::new(None),
            is_dispatching: AtomicBool::new(false),
        })
    }

    pub fn attach(&self, address: &str, deadline: Deadline) -> Result<()> {
        let me = &self.node.me;
        if me.generation.is_some() {
            bail!(Invalid, "the peers of this bus are its job's ranks");
        }
        if me.topology == Topology::Alone {
            bail!(Invalid, "PCOORD_BUS_ALONE links nobody");
        }
        let target = BusAddress::parse_peer(address, me.transport)?;
        dial::attach(&self.running, &target, deadline)
            .map_err(|why| why.context(format_args!("attaching to {}", quoted(address))))
    }

    /// To every subscriber, or to the one node `to` whether it subscribes or not.
    #[inline(always)]
    pub fn emit(
        &self,
        to: Option<u32>,
        name: &[u8],
        data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        pattern::check_length("name", name)?;
        if name.is_empty() || name.first_chunk() == Some(RESERVED_PREFIX) {
            bail!(Invalid, "name {} is empty, or begins with \"pcoord.\"", quoted(name));
        }
        let (len, limit) = (data.len(), self.node.me.max_event);
        if len > limit {
            let name = quoted(name);
            bail!(Limit, "event {name}: it has {len} bytes; the limit is {limit} (max_event)");
        }
        let outcome = self.node.emit(to, &Frame::new(name, data), timeout);
        outcome.map_err(|why| why.context(format_args!("event {}", quoted(name))))
    }

    #[inline(always)]
    fn check_not_dispatching(&self) -> Result<()> {
        if self.is_dispatching.load(Relaxed) {
            self.node.check_open()?;
            bail!(Invalid, "the dispatch thread takes every event of this bus");
        }
        Ok(())
    }

    #[inline(always)]
    pub fn recv(&self, timeout: Option<Duration>) -> Result<Event> {
        self.check_not_dispatching()?;
        self.node.recv(timeout)
    }

    /// Readable while there is something to receive, and after a shutdown.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.node.descriptor().map(AsFd::as_fd)
    }

    fn wait_until_in_force(&self, pattern: &[u8], version: u64, deadline: Deadline) -> Result<()> {
        // No peer sends the library's own events.
        if pattern.starts_with(RESERVED_PREFIX) {
            return Ok(());
        }
        let is_in_force = |members: &Members| members.behind(version).is_empty();
        let behind =
            self.node.members_when(deadline.at_least(ROUND_TRIP), is_in_force)?.behind(version);
        if !behind.is_empty() {
            let (peers, pattern) = (numbered(self.node.noun, behind), quoted(pattern));
            bail!(Timeout, "{peers} did not confirm the subscription to {pattern}");
        }
        Ok(())
    }

    pub fn subscribe(&self, pattern: &[u8], deadline: Deadline) -> Result<()> {
        self.node.check_open()?;
        pattern::check(pattern)?;
        let version = self.node.resubscribe(|patterns| patterns.add(pattern, Holder::Caller))?;
        self.wait_until_in_force(pattern, version, deadline)
    }

    pub fn unsubscribe(&self, pattern: &[u8]) -> Result<()> {
        pattern::check(pattern)?;
        self.node.check_open()?;
        let outcome = self.node.resubscribe(|patterns| patterns.remove(pattern, Holder::Caller));
        outcome.map(drop).map_err(|why| why.context(format_args!("pattern {}", quoted(pattern))))
    }

    /// Adds a handler and subscribes for it. Returns its id.
    pub fn on(
        &self,
        pattern: &[u8],
        once: bool,
        callback: Callback,
        deadline: Deadline,
    ) -> Result<u64> {
        self.node.check_open()?;
        pattern::check(pattern)?;
        // The handler must be there before a peer hears of it, and its subscription before it runs.
        let mut id = 0;
        let version = self.node.resubscribe(|subscriptions| {
            subscriptions.add(pattern, Holder::Handler)?;
            id = self.handlers.add(pattern, once, callback);
            Ok(())
        })?;
        self.wait_until_in_force(pattern, version, deadline).inspect_err(|_| _ = self.off(id))?;
        Ok(id)
    }

    pub fn off(&self, id: u64) -> Result<()> {
        self.handlers.remove(id)
    }

    /// Runs handlers on this thread. Returns the number of events taken.
    pub fn poll(&self, deadline: Deadline) -> Result<usize> {
        self.check_not_dispatching()?;
        // A destroy on another thread frees the bus as soon as this poll's turn is over.
        self.handlers.clone().poll(deadline)
    }

    /// Runs handlers on a thread of their own from now on.
    pub fn start_dispatch(&self) -> Result<()> {
        self.node.check_open()?;
        let mut dispatcher = self.dispatcher.lock();
        if dispatcher.is_none() {
            let handlers = self.handlers.clone();
            let dispatch = move || while handlers.poll(Deadline::Never).is_ok() {};
            *dispatcher = Some(sys::thread::spawn("pcoord-dispatch", dispatch)?);
            self.is_dispatching.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn wait_for_peers(&self, count: usize, deadline: Deadline) -> Result<()> {
        let members =
            self.node.members_when(deadline, |members| members.settled_count() >= count)?;
        let linked = members.settled_count();
        if linked < count {
            let peers = numbered(self.node.noun, members.by_id.keys().copied());
            bail!(Timeout, "{linked} of {count} peers are linked: {peers}");
        }
        Ok(())
    }

    pub fn stats(&self) -> Stats {
        let unhandled = self.handlers.unhandled() + self.node.inbox.lock().forgotten;
        let (members, mut outbox) = (self.node.members.lock(), self.node.outbox.lock());
        let peers = members.by_id.iter().filter_map(|(&id, wire)| {
            let transport = wire.mirrored.as_ref().map_or(Transport::Local, |_| Transport::Tcp);
            let (labels, queued) = (wire.peer.labels.clone(), outbox.to(id)?.queued());
            Some(Peer { id, transport, labels, queued })
        });
        Stats { peers: peers.collect(), missed: outbox.missed, unhandled }
    }

    /// Delivers what was emitted, until `linger` at most. `Timeout` names who may lack some.
    pub fn shutdown(&self, linger: Deadline) -> Result<()> {
        // The next generation must not wait for a peer that it has left out.
        let is_outdated = self.node.is_outdated();
        let linger = if is_outdated { Deadline::EXPIRED } else { linger }.at_least(ROUND_TRIP);
        self.node.close();
        self.handlers.wake();
        let outcome = self.running.leave(linger, || {
            if let Some(membership) = self.membership.lock().take() {
                membership.resign(&self.node.me);
            }
        });
        if is_outdated { Ok(()) } else { outcome }
    }

    /// Shuts down as dropping does, and waits for a handler that another thread is running.
    pub fn finish(&self) {
        if let Err(why) = self.shutdown(Deadline::after(LINGER_ON_DROP)) {
            log::debug!("closing the bus: {why}");
        }
        let dispatcher = self.dispatcher.lock().take();
        if let Some(thread) = dispatcher {
            thread.join();
        }
        self.handlers.await_poll();
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        self.finish();
    }
}
