//! What all threads share of a link: its peer, and its socket's sending half, which none waits for.
//!
//! Over TCP the wire mirrors a ring: it sends the bytes that were written to ours, the peer's
//! thread puts them in a ring of the same size, and its reader's counters come back as credit.
//! Until then the bytes stay in our ring, so a new socket can go on where an old one stopped.

use std::io::{self, ErrorKind};
use std::mem::discriminant;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::format::control::Control;
use super::format::greeting::Greeting;
use super::ring::Rings;
use super::waker::{Awaited, Wakers};
use crate::net::stream;
use crate::sys::sync::Mutex;
use crate::{Error, Result, bail, sys};

/// Other messages wait behind no more event bytes than this.
const LARGEST_CHUNK: u64 = 256 << 10;

/// Asks the node's thread to check its links, which it does not do while all are idle.
#[derive(Debug)]
pub struct Alarm {
    reactor: Arc<mio::Waker>,
    has_rung: AtomicBool,
}

impl Alarm {
    pub fn new(reactor: Arc<mio::Waker>) -> Self {
        Self { reactor, has_rung: AtomicBool::new(false) }
    }

    #[cold]
    fn ring(&self) {
        if !self.has_rung.swap(true, AcqRel) {
            let _ = self.reactor.wake();
        }
    }

    pub fn take(&self) -> bool {
        self.has_rung.swap(false, AcqRel)
    }
}

#[derive(Debug)]
pub struct Wire {
    pub peer: Greeting,
    /// `None` for a local link, whose rings are shared.
    pub mirrored: Option<Rings>,
    sending: Mutex<Sending>,
    /// How much of the outgoing ring the socket has taken.
    sent: AtomicU64,
    /// Why this side has ended the link.
    pub fault: OnceLock<Error>,
    /// The version of our subscriptions that the peer has in force; 0 for none yet.
    pub acknowledged: AtomicU64,
    pub has_ended: AtomicBool,
    /// The link has been down for more than a moment, with no sign that its peer has gone.
    pub is_missed: AtomicBool,
    /// Set until this end's first call for a lifeline is over.
    pub lifeline_is_due: AtomicBool,
}

#[derive(Debug, Default)]
struct Sending {
    /// `None` while the link is broken.
    socket: Option<Arc<OwnedFd>>,
    /// A socket reports its failure once, and to a reader it then looks closed in order.
    failure: Option<io::Error>,
    /// To ring at the next send.
    alarm: Option<Arc<Alarm>>,
    /// At most one of each kind, so a frozen peer costs bounded memory.
    waiting: Vec<Control>,
    /// Goes out next, followed by `chunk` bytes of the ring.
    encoded: Vec<u8>,
    chunk: usize,
    credited: u64,
}

impl Sending {
    fn is_idle(&self) -> bool {
        self.encoded.is_empty() && self.chunk == 0
    }
}

impl Wire {
    pub fn new(
        peer: Greeting,
        socket: Arc<OwnedFd>,
        mirrored: Option<Rings>,
        first: Vec<u8>,
    ) -> Self {
        let sending = Sending { socket: Some(socket), encoded: first, ..Sending::default() };
        Self {
            peer,
            mirrored,
            sending: Mutex::new(sending),
            sent: AtomicU64::new(0),
            fault: OnceLock::new(),
            acknowledged: AtomicU64::new(0),
            has_ended: AtomicBool::new(false),
            is_missed: AtomicBool::new(false),
            lifeline_is_due: AtomicBool::new(false),
        }
    }

    pub fn awaits_lifeline(&self) -> bool {
        self.lifeline_is_due.load(Acquire) && self.is_settled() && !self.has_ended.load(Acquire)
    }

    pub fn socket(&self) -> Option<Arc<OwnedFd>> {
        self.sending.lock().socket.clone()
    }

    /// Forgets the socket, and the messages that were waiting for it.
    pub fn disconnect(&self) {
        *self.sending.lock() = Sending::default();
    }

    /// Goes on after the `received` bytes that the peer has, and repeats our credit.
    pub fn reconnect(&self, socket: Arc<OwnedFd>, received: u64, first: Vec<u8>) -> Result<()> {
        let mut sending = self.sending.lock();
        let credited = self.mirrored.as_ref().map_or(0, |it| it.outgoing.tail().load(Relaxed));
        if !(credited..=self.sent.load(Relaxed)).contains(&received) {
            bail!(Protocol, "it asked to resume at bytes that were never sent, or were taken");
        }
        self.sent.store(received, Release);
        self.is_missed.store(false, Release);
        *sending = Sending { socket: Some(socket), encoded: first, ..Sending::default() };
        Ok(())
    }

    /// What a send found wrong with the socket.
    pub fn take_failure(&self) -> Option<io::Error> {
        self.sending.lock().failure.take()
    }

    /// As `sys::bus::unanswered_for`. After `None`, the next send rings the alarm.
    pub fn unanswered_for(&self, alarm: &Arc<Alarm>) -> Option<Duration> {
        let mut sending = self.sending.lock();
        let socket = sending.socket.as_ref().filter(|_| sending.alarm.is_none())?;
        let time = sys::bus::unanswered_for(socket.as_fd());
        sending.alarm = time.is_none().then(|| alarm.clone());
        time
    }

    /// The link is or was complete: each side has had the other's subscriptions.
    pub fn is_settled(&self) -> bool {
        self.acknowledged.load(Acquire) > 0
    }

    /// Replaces any message of the same kind that is still waiting.
    pub fn send(&self, control: Control) {
        let mut sending = self.sending.lock();
        match sending.waiting.iter_mut().find(|old| discriminant(*old) == discriminant(&control)) {
            Some(old) => *old = control,
            None => sending.waiting.push(control),
        }
        self.drain(&mut sending);
    }

    /// Sends what the socket will take. True if that was everything; otherwise the node's thread
    /// goes on when the socket has room.
    pub fn flush(&self) -> bool {
        self.drain(&mut self.sending.lock())
    }

    /// Goes on with a send that the socket had no room for, and leaves a held burst alone.
    pub fn go_on(&self) {
        let mut sending = self.sending.lock();
        if !sending.is_idle() {
            self.drain(&mut sending);
        }
    }

    fn drain(&self, sending: &mut Sending) -> bool {
        while sending.socket.is_some() {
            if sending.is_idle() {
                self.refill(sending);
                if sending.encoded.is_empty() {
                    return true;
                }
            }
            let Some(socket) = sending.socket.as_deref().map(AsFd::as_fd) else { break };
            let sent = self.sent.load(Relaxed);
            let outcome = match &self.mirrored {
                Some(Rings { outgoing: ring, .. }) => sys::bus::send(
                    socket,
                    &sending.encoded,
                    &ring.region,
                    ring.spans(sent, sending.chunk),
                ),
                None => stream::send(socket, &sending.encoded),
            };
            if let Some(alarm) = sending.alarm.take() {
                alarm.ring();
            }
            match outcome {
                Ok(len) => {
                    let of_ring = len.saturating_sub(sending.encoded.len());
                    sending.encoded.drain(..len - of_ring);
                    sending.chunk -= of_ring;
                    self.sent.store(sent + of_ring as u64, Release);
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                // The reading side reports a broken link, after the peer's last words.
                Err(cause) => {
                    sending.failure.get_or_insert(cause);
                    break;
                }
            }
        }
        false
    }

    fn refill(&self, sending: &mut Sending) {
        for control in sending.waiting.drain(..) {
            control.encode(&mut sending.encoded);
        }
        let Some(rings) = &self.mirrored else { return };
        sending.chunk = self.unsent().min(LARGEST_CHUNK) as usize;
        let tail = rings.incoming.tail().load(Acquire);
        if tail != sending.credited {
            sending.credited = tail;
            let taken = rings.incoming.taken().load(Relaxed);
            Control::Credit { tail, taken }.encode(&mut sending.encoded);
        }
        if sending.chunk > 0 {
            Control::Data(sending.chunk as u32).encode(&mut sending.encoded);
        }
    }

    /// Bytes of events that the socket has not taken yet.
    #[inline]
    pub fn unsent(&self) -> u64 {
        let Some(rings) = &self.mirrored else { return 0 };
        let sent = self.sent.load(Acquire);
        rings.outgoing.head().load(Acquire) - sent
    }

    /// Whether the peer is known to hold every byte that was written to the ring.
    pub fn is_confirmed(&self) -> bool {
        self.mirrored.as_ref().is_none_or(|Rings { outgoing, .. }| {
            outgoing.tail().load(Acquire) == outgoing.head().load(Acquire)
        })
    }

    /// Makes the node's thread end the link, once it has read what had already arrived.
    pub fn sever(&self, why: Error) {
        let _ = self.fault.set(why);
        self.hang_up();
    }

    /// Works even if a forked child of the host holds the socket too.
    pub fn hang_up(&self) {
        self.socket().into_iter().for_each(stream::hang_up);
    }
}

/// The other end of a ring, and the way to tell it of a change.
#[derive(Clone, Debug)]
pub enum OtherEnd {
    Local(Arc<Wire>, Wakers),
    Tcp(Arc<Wire>),
    /// A node that hears itself.
    Own(Arc<mio::Waker>, Wakers),
}

impl OtherEnd {
    #[inline(always)]
    pub fn tell(&self, awaited: Awaited) {
        match self {
            Self::Local(wire, wakers) => wakers.of(awaited).wake(|| wire.send(Control::Nudge)),
            Self::Tcp(wire) => _ = wire.flush(),
            Self::Own(reactor, wakers) => wakers.of(awaited).wake(|| _ = reactor.wake()),
        }
    }

    pub fn sever(&self, why: Error) {
        if let Self::Local(wire, _) | Self::Tcp(wire) = self {
            wire.sever(why);
        }
    }
}
