//! The state that a node's callers and its thread share, and the two hot paths through it.
//!
//! `members` is locked before `outbox` or `inbox`, those two are never held together, and a wire's
//! own lock comes last.

use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::batch::Batcher;
use super::event::Event;
use super::format::frame::Frame;
use super::format::greeting::{Call, Greeting, Purpose};
use super::inbox::EventInbox;
use super::members::{Holder, Members, Subscriptions};
use super::options::{DEFAULT_LINK_TIMEOUT, Options, Transport};
use super::outbox::{Emitted, Outbox, Outlet};
use super::ring::{Reader, Rings};
use super::waker::{Awaited, Wakers};
use super::wire::{Alarm, OtherEnd};
use crate::net::{Token, stream};
use crate::sys::clock::Instant;
use crate::sys::event::Event as Flag;
use crate::sys::spin::{Pause, Policy, Spinner, Traffic};
use crate::sys::sync::{Condvar, Mutex, MutexGuard, QuickMutex};
use crate::text::{numbered, quoted};
use crate::{Deadline, Error, Kind, Result, bail, sys};

/// Readers announce room only in eighths of a ring, so a blocked emit also looks by itself, at
/// intervals that grow from the first of these to the second.
const RECHECKS: (Duration, Duration) = (Duration::from_millis(4), Duration::from_secs(1));
/// About what a sleep and its wake-up cost.
const SPIN_TIME: Duration = Duration::from_micros(30);
/// Between two looks of a spin. Each look takes a cache line from the peer, and one whose queue is
/// full is in no hurry for more.
const PAUSES_FOR_AN_EVENT: u32 = 8;
const PAUSES_FOR_ROOM: u32 = 256;
const WAIT_WORTH_A_WARNING: Duration = Duration::from_secs(10);

pub struct Node {
    pub me: Greeting,
    /// What ids are called in messages: "rank" or "node".
    pub noun: &'static str,
    pub token: Option<Token>,
    pub link_timeout: Duration,
    greetings: AtomicU64,
    pub alarm: Arc<Alarm>,
    /// Runs on the node's thread when a link becomes missed.
    pub on_outage: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub wakers: Wakers,
    pub wakers_memfd: OwnedFd,
    pub outbox: CachePadded<QuickMutex<Outbox>>,
    pub inbox: CachePadded<QuickMutex<EventInbox>>,
    pub members: Mutex<Members>,
    /// Notified when `members` changes, a link ends, or the node is shut down.
    pub changed: Condvar,
    reactor: Arc<mio::Waker>,
    spinner: Spinner,
    cpus: usize,
    pub local_links: AtomicUsize,
    pub batcher: Batcher,
    why_closed: OnceLock<Error>,
    is_outdated: AtomicBool,
    /// Set with `why_closed`, for waits on sockets.
    pub closed: Flag,
    descriptor: OnceLock<Flag>,
}

impl Node {
    pub fn new(
        me: Greeting,
        token: Option<Token>,
        options: &Options,
        reactor: mio::Waker,
    ) -> Result<Self> {
        let noun = if me.generation.is_some() { "rank" } else { "node" };
        let ((wakers, wakers_memfd), reactor) = (Wakers::create()?, Arc::new(reactor));
        let (mut outbox, mut inbox) = (Outbox::new(noun), EventInbox::new(noun));
        let mut members = Members::default();
        for pattern in &options.subscribe {
            members.subscriptions.add(pattern, Holder::Caller)?;
        }
        if options.hear_self {
            let ring = Rings::create(me.queue)?.0.outgoing;
            let other_end = OtherEnd::Own(reactor.clone(), wakers.clone());
            let reader = Reader::new(ring.clone(), me.id, me.max_event);
            inbox.add_stream(me.id, reader, other_end.clone());
            outbox.add(Outlet::new(&me, ring, other_end, members.subscriptions.patterns()));
        }
        Ok(Self {
            me,
            noun,
            token,
            link_timeout: options.link_timeout.unwrap_or(DEFAULT_LINK_TIMEOUT),
            greetings: AtomicU64::new(0),
            alarm: Arc::new(Alarm::new(reactor.clone())),
            on_outage: OnceLock::new(),
            wakers,
            wakers_memfd,
            outbox: QuickMutex::new(outbox).into(),
            inbox: QuickMutex::new(inbox).into(),
            members: Mutex::new(members),
            changed: Condvar::default(),
            reactor,
            spinner: Spinner::new(),
            cpus: sys::cpu::usable(),
            local_links: AtomicUsize::new(0),
            batcher: Batcher::new()?,
            why_closed: OnceLock::new(),
            is_outdated: AtomicBool::new(false),
            closed: Flag::new()?,
            descriptor: OnceLock::new(),
        })
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.why_closed.get().map_or(Ok(()), |why| Err(why.clone()))
    }

    /// Fails every call from now on, and wakes those that wait.
    pub fn close(&self) {
        self.why_closed.get_or_init(stream::cancelled);
        self.closed.set();
        self.announce_change();
    }

    /// Closes because its rank has left the generation. The thread says goodbye unasked, after what
    /// was emitted: a peer may need that before it rejoins too.
    pub fn close_as_outdated(&self, why: &Error) {
        self.is_outdated.store(true, SeqCst);
        self.why_closed.get_or_init(|| why.clone());
        self.close();
        self.wake_reactor();
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(SeqCst)
    }

    /// Wakes every kind of waiter, after a change in who is linked.
    pub fn announce_change(&self) {
        drop(self.members.lock());
        self.changed.notify_all();
        self.wakers.wake_all();
        self.update_descriptor(&mut self.inbox.lock());
    }

    pub fn wake_reactor(&self) {
        let _ = self.reactor.wake();
    }

    /// What to say in a handshake, at either end.
    pub fn greeting(&self, purpose: Purpose) -> Vec<u8> {
        let serial = self.greetings.fetch_add(1, Relaxed);
        let call = self.me.call.map(|call| Call { serial, purpose, ..call });
        Greeting { call, ..self.me.clone() }.encode()
    }

    /// Whether the two may be linked at all, by the given transport if it is settled.
    pub fn check_peer(&self, peer: &Greeting, transport: Option<Transport>) -> Result<()> {
        let (me, noun) = (&self.me, self.noun);
        let both = format!("{noun} {} and {noun} {}", me.id, peer.id);
        let allow = |transport| me.transport.allows(transport) && peer.transport.allows(transport);
        if peer.bus != me.bus || peer.generation.is_some() != me.generation.is_some() {
            let (ours, theirs) = (quoted(&me.bus), quoted(&peer.bus));
            bail!(Refused, "{both} are on different buses, {ours} and {theirs}");
        } else if peer.instance == me.instance {
            bail!(Invalid, "{noun} {} cannot attach to itself", me.id);
        } else if peer.id == me.id {
            bail!(Refused, "two {noun}s have the id {}", me.id);
        } else if peer.topology != me.topology {
            let (ours, theirs) = (me.topology.name(), peer.topology.name());
            bail!(Invalid, "{both} differ in topology: PCOORD_BUS_{ours} and PCOORD_BUS_{theirs}");
        } else if !me.topology.links(me.id, peer.id) {
            bail!(Invalid, "PCOORD_BUS_{} does not link {both}", me.topology.name());
        } else if !allow(Transport::Local) && !allow(Transport::Tcp) {
            bail!(Invalid, "{both} force different transports");
        } else if transport.is_some_and(|transport| !allow(transport)) {
            bail!(Invalid, "the local transport is forced, but {both} differ in host or user");
        }
        Ok(())
    }

    /// Changes our subscriptions and tells every peer. Returns the version to wait for.
    pub fn resubscribe(
        &self,
        change: impl FnOnce(&mut Subscriptions) -> Result<()>,
    ) -> Result<u64> {
        let Members { subscriptions, by_id, .. } = &mut *self.members.lock();
        let before = subscriptions.version();
        change(subscriptions)?;
        if subscriptions.version() != before {
            by_id.values().for_each(|wire| wire.send(subscriptions.message()));
            self.outbox.lock().set_filter(self.me.id, subscriptions.patterns());
        }
        Ok(subscriptions.version())
    }

    /// The members once they are `ready`, or else as they are at the deadline.
    pub fn members_when(
        &self,
        deadline: Deadline,
        mut ready: impl FnMut(&Members) -> bool,
    ) -> Result<MutexGuard<'_, Members>> {
        let mut members = self.members.lock();
        while self.check_open().is_ok() && !ready(&members) && !deadline.expired() {
            deadline.wait(&self.changed, &mut members);
        }
        self.check_open().map(|()| members)
    }

    #[inline(always)]
    pub fn emit(
        &self,
        to: Option<u32>,
        frame: &Frame<'_>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut outbox = self.outbox.lock();
        if self.why_closed.get().is_none() && outbox.choose(to, frame) {
            let unsent = outbox.deliver(to, frame);
            self.send_or_hold(&outbox, unsent);
            return Ok(());
        }
        drop(outbox);
        self.emit_with_all_checks(to, *frame, timeout)
    }

    #[inline(never)]
    fn emit_with_all_checks(
        &self,
        to: Option<u32>,
        frame: Frame<'_>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        if self.try_emit(&mut self.outbox.lock(), to, &frame)? {
            return Ok(());
        }
        self.emit_when_there_is_room(to, &frame, Deadline::within(timeout))
    }

    fn try_emit(&self, outbox: &mut Outbox, to: Option<u32>, frame: &Frame<'_>) -> Result<bool> {
        self.check_open()?;
        let Some(Emitted { unsent, unfinished }) = outbox.emit(to, frame)? else {
            return Ok(false);
        };
        if unfinished {
            self.pass_pieces(outbox);
        }
        self.send_or_hold(outbox, unsent);
        Ok(true)
    }

    #[inline(always)]
    fn send_or_hold(&self, outbox: &Outbox, unsent: usize) {
        if unsent > 0 && !self.batcher.hold(unsent) {
            self.send_held(outbox);
        }
    }

    #[cold]
    fn emit_when_there_is_room(
        &self,
        to: Option<u32>,
        frame: &Frame<'_>,
        deadline: Deadline,
    ) -> Result<()> {
        self.before_waiting();
        let attempt = || Ok(self.try_emit(&mut self.outbox.lock(), to, frame)?.then_some(()));
        if !deadline.expired() && self.spin(PAUSES_FOR_ROOM, attempt)?.is_some() {
            return Ok(());
        }
        let (mut interval, start) = (RECHECKS.0, Instant::now());
        let (mut recheck, mut has_warned) = (Deadline::after(interval), false);
        let mut look = || {
            let mut outbox = self.outbox.lock();
            self.pass_pieces(&mut outbox);
            match self.try_emit(&mut outbox, to, frame) {
                Ok(false) => {}
                outcome => return Break(outcome.map(drop)),
            }
            let is_late = deadline.expired();
            if is_late || recheck.expired() {
                let laggards = numbered(self.noun, outbox.press_laggards(frame.size()));
                drop(outbox);
                if is_late {
                    let why = format!("the queue to {laggards} is full; the event went to nobody");
                    return Break(Err(Kind::Timeout.error(why)));
                }
                if !has_warned && start.elapsed() >= WAIT_WORTH_A_WARNING {
                    log::warn!("event {} waits for {laggards} to receive", quoted(frame.name));
                    has_warned = true;
                }
                interval = RECHECKS.1.min(interval * 2);
                recheck = Deadline::after(interval);
            }
            Continue(deadline.min(recheck))
        };
        loop {
            if let Some(outcome) = self.wakers.of(Awaited::Room).look_or_sleep(&mut look) {
                return outcome;
            }
        }
    }

    /// Moves large events on, and has the node's thread told when they can move further.
    pub fn pass_pieces(&self, outbox: &mut Outbox) {
        if outbox.has_pieces() {
            self.wakers.of(Awaited::Room).request_nudge();
            if outbox.pass_pieces() {
                // Another large event may be waiting, and so may a shutdown.
                self.wakers.of(Awaited::Room).wake(|| self.wake_reactor());
            }
        }
    }

    pub fn send_held(&self, outbox: &Outbox) {
        outbox.flush();
        self.batcher.note_sent();
    }

    fn spin<T>(
        &self,
        pauses: u32,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        // Over TCP, spinning would take the processor from the thread that it waits for.
        if !(1..self.cpus).contains(&self.local_links.load(Relaxed)) {
            return Ok(None);
        }
        let policy =
            Policy { traffic: Traffic::Stream, pause: Pause::Hints(pauses), window: SPIN_TIME };
        self.spinner.spin(policy, || attempt().transpose()).transpose()
    }

    fn before_waiting(&self) {
        if self.batcher.is_holding() {
            self.send_held(&self.outbox.lock());
        }
        self.batcher.note_pause();
    }

    pub fn try_recv(&self) -> Result<Option<Event>> {
        let mut inbox = self.inbox.lock();
        self.check_open()?;
        let event = inbox.take();
        self.update_descriptor(&mut inbox);
        Ok(event)
    }

    /// The usual event is taken with no call, since each costs about as much as reading it.
    #[inline(always)]
    pub fn recv(&self, timeout: Option<Duration>) -> Result<Event> {
        let mut inbox = self.inbox.lock();
        if self.why_closed.get().is_none()
            && let Some(event) = inbox.take_known()
        {
            if self.descriptor.get().is_some() {
                self.update_descriptor(&mut inbox);
            }
            return Ok(event);
        }
        drop(inbox);
        self.recv_from_any(timeout)
    }

    #[inline(never)]
    fn recv_from_any(&self, timeout: Option<Duration>) -> Result<Event> {
        self.try_recv()?.map_or_else(|| self.recv_by(Deadline::within(timeout)), Ok)
    }

    fn recv_by(&self, deadline: Deadline) -> Result<Event> {
        if !deadline.expired() {
            self.before_waiting();
            if let Some(event) = self.spin(PAUSES_FOR_AN_EVENT, || self.try_recv())? {
                return Ok(event);
            }
        }
        while !deadline.expired() {
            let look = || self.try_recv().transpose().map_or(Continue(deadline), Break);
            if let Some(outcome) = self.wakers.of(Awaited::Events).look_or_sleep(look) {
                return outcome;
            }
            if let Some(event) = self.try_recv()? {
                return Ok(event);
            }
        }
        let members = self.members.lock();
        let peers = numbered(self.noun, members.by_id.keys().copied());
        let hint = if members.subscriptions.is_empty() { " and subscribed to nothing" } else { "" };
        bail!(Timeout, "no event came; {} {} is linked to {peers}{hint}", self.noun, self.me.id)
    }

    /// Made on demand, since keeping it true costs the senders a system call now and then.
    pub fn descriptor(&self) -> Result<&Flag> {
        let mut inbox = self.inbox.lock();
        let flag = match self.descriptor.get() {
            Some(flag) => flag,
            None => Flag::new().map(|flag| self.descriptor.get_or_init(|| flag))?,
        };
        self.update_descriptor(&mut inbox);
        Ok(flag)
    }

    pub fn update_descriptor(&self, inbox: &mut EventInbox) {
        let Some(flag) = self.descriptor.get() else { return };
        let is_ready = inbox.is_ready() || {
            self.wakers.of(Awaited::Events).request_nudge();
            inbox.is_ready() || self.check_open().is_err()
        };
        match (std::mem::replace(&mut inbox.is_signalled, is_ready), is_ready) {
            (false, true) => flag.set(),
            (true, false) => _ = flag.clear(),
            _ => {}
        }
    }

    /// Does what a nudge may have been for.
    pub fn heed_nudge(&self) {
        self.pass_pieces(&mut self.outbox.lock());
        self.update_descriptor(&mut self.inbox.lock());
    }
}
