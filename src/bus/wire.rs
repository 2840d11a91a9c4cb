//! What all threads share of a link: its peer, and its socket's sending half, which none waits for.
//!
//! Over TCP the wire mirrors a ring: it sends the bytes that were written to ours, the peer's
//! thread puts them in a ring of the same size, and its reader's counters come back as credit.

use std::io::ErrorKind;
use std::mem::discriminant;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use socket2::SockRef;

use super::format::control::Control;
use super::format::greeting::Greeting;
use super::ring::Rings;
use super::waker::{Awaited, Wakers};
use crate::net::stream;
use crate::sys::sync::Mutex;
use crate::{Error, sys};

/// Other messages wait behind no more event bytes than this.
const LARGEST_CHUNK: u64 = 256 << 10;

#[derive(Debug)]
pub struct Wire {
    pub peer: Greeting,
    pub socket: OwnedFd,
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
}

#[derive(Debug, Default)]
struct Sending {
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
    pub fn new(peer: Greeting, socket: OwnedFd, mirrored: Option<Rings>, first: Vec<u8>) -> Self {
        Self {
            peer,
            socket,
            mirrored,
            sending: Mutex::new(Sending { encoded: first, ..Sending::default() }),
            sent: AtomicU64::new(0),
            fault: OnceLock::new(),
            acknowledged: AtomicU64::new(0),
            has_ended: AtomicBool::new(false),
        }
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
    pub fn resume(&self) {
        let mut sending = self.sending.lock();
        if !sending.is_idle() {
            self.drain(&mut sending);
        }
    }

    fn drain(&self, sending: &mut Sending) -> bool {
        loop {
            if sending.is_idle() {
                self.refill(sending);
                if sending.encoded.is_empty() {
                    return true;
                }
            }
            let (socket, sent) = (self.socket.as_fd(), self.sent.load(Relaxed));
            let outcome = match &self.mirrored {
                Some(Rings { outgoing: ring, .. }) => sys::bus::send(
                    socket,
                    &sending.encoded,
                    &ring.region,
                    ring.spans(sent, sending.chunk),
                ),
                None => stream::send(socket, &sending.encoded),
            };
            match outcome {
                Ok(len) => {
                    let of_ring = len.saturating_sub(sending.encoded.len());
                    sending.encoded.drain(..len - of_ring);
                    sending.chunk -= of_ring;
                    self.sent.store(sent + of_ring as u64, Release);
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                // The reading side reports a broken link, after the peer's last words.
                Err(_) => return false,
            }
        }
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
        let _ = SockRef::from(&self.socket).shutdown(Shutdown::Both);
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
    #[inline]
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
