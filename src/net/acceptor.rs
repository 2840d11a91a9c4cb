//! Listeners, and the handshake with all their callers at once, so that strangers delay nobody.
//!
//! The owner's loop, of whatever kind, watches one descriptor and one timer, and calls
//! [`Acceptor::advance`] when either fires. Nothing here waits.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::sys::epoll::EpollFlags;
use slab::Slab;

use super::handshake::{Server, Service, Step};
use super::poller::{MOST_EVENTS, Poller};
use super::{Listener, Origin, Spare, Token, stream};
use crate::sys::clock::Instant;
use crate::{Deadline, Error, Result, bail};

/// How one listener treats its callers. One on a Unix socket must also be of our own user.
#[derive(Clone)]
pub struct Terms {
    pub service: &'static Service,
    pub token: Option<Token>,
    /// Bounds the memory that a stranger can make us keep.
    pub largest_message: usize,
    /// Beyond this many unfinished handshakes the oldest is dropped; a real peer calls again.
    pub most_pending: usize,
    pub handshake_time: Duration,
    /// Begins the error when accepting fails: "the trainer cannot accept a simulator".
    pub failure: String,
}

pub enum Arrival {
    /// A handshake has ended, with a greeting or with the reason to refuse the caller: `PeerLost` if
    /// it hung up. The caller has not been answered.
    Caller(Box<Caller>, Result<Vec<u8>>),
    /// Accepting failed. It will be tried again.
    Failure(Error),
}

/// Each listener has a tag, which comes back with its arrivals.
pub struct Acceptor<T = ()> {
    poller: Poller,
    spare: Spare,
    listeners: Slab<Entry<T>>,
}

struct Entry<T> {
    listener: Listener,
    terms: Terms,
    tag: T,
    /// Oldest first.
    pending: VecDeque<Box<Caller>>,
}

fn watch(poller: &Poller, fd: BorrowedFd<'_>) -> Result<()> {
    poller.add(fd, fd.as_raw_fd() as u64, EpollFlags::EPOLLIN | EpollFlags::EPOLLET)
}

impl<T: Clone> Acceptor<T> {
    pub fn new() -> Result<Self> {
        Ok(Self { poller: Poller::new()?, spare: Spare::new()?, listeners: Slab::new() })
    }

    /// Returns the key for `remove`.
    pub fn add(&mut self, listener: impl Into<Listener>, terms: Terms, tag: T) -> Result<usize> {
        let listener = listener.into();
        watch(&self.poller, listener.as_fd())?;
        Ok(self.listeners.insert(Entry { listener, terms, tag, pending: VecDeque::new() }))
    }

    /// Closes a listener and its pending connections.
    pub fn remove(&mut self, key: usize) {
        self.listeners.try_remove(key);
    }

    pub fn clear(&mut self) {
        self.listeners.clear();
    }

    /// `Never` while nobody is calling. Reads no clock.
    #[inline]
    pub fn next_timer(&self) -> Deadline {
        let timers = self.listeners.iter().flat_map(|(_, Entry { listener, pending, .. })| {
            listener.next_timer().into_iter().chain(pending.front().map(|oldest| oldest.expiry))
        });
        timers.min().map_or(Deadline::Never, Deadline::At)
    }

    /// Accepts, and takes each handshake as far as it goes.
    pub fn advance(&mut self) -> Vec<(T, Arrival)> {
        let (ready, mut arrivals) = (self.readable(), Vec::new());
        for (_, Entry { listener, terms, tag, pending }) in &mut self.listeners {
            if ready.contains(&listener.as_fd().as_raw_fd()) {
                listener.note_readable();
            }
            let now = Instant::now();
            let mut report = |arrival| arrivals.push((tag.clone(), arrival));
            for mut caller in std::mem::take(pending) {
                let is_late = caller.expiry <= now;
                let may_have_spoken = is_late || ready.contains(&caller.socket.as_raw_fd());
                match may_have_spoken.then(|| caller.shake_hands(terms).transpose()).flatten() {
                    Some(greeting) => {
                        self.poller.remove(&caller.socket);
                        report(Arrival::Caller(caller, greeting));
                    }
                    None if is_late => {}
                    None => pending.push_back(caller),
                }
            }
            // Few enough that those already in get to speak before they can be pushed out.
            let most = terms.most_pending.div_ceil(4);
            let explain = |cause, _| Error::system(&terms.failure, cause);
            for accepted in listener.accept(now, most, &mut self.spare, terms.service, explain) {
                let mut caller = match accepted {
                    Ok((socket, origin)) => Caller::new(socket, origin, terms, now),
                    Err(why) => {
                        report(Arrival::Failure(why));
                        continue;
                    }
                };
                if let Some(greeting) = caller.shake_hands(terms).transpose() {
                    report(Arrival::Caller(caller, greeting));
                } else if watch(&self.poller, caller.socket.as_fd()).is_ok() {
                    pending.push_back(caller);
                }
            }
            pending.drain(..pending.len().saturating_sub(terms.most_pending));
        }
        arrivals
    }

    /// An event may be for an earlier holder of the number, which costs one attempt in vain.
    fn readable(&self) -> BTreeSet<RawFd> {
        let mut ready = BTreeSet::new();
        loop {
            let events = self.poller.wait(Deadline::EXPIRED);
            ready.extend(events.iter().map(|(fd, _)| *fd as RawFd));
            if events.len() < MOST_EVENTS {
                return ready;
            }
        }
    }
}

/// Readable when there is work for `advance`.
impl<T> AsFd for Acceptor<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// A connection that has not been answered. Nothing behind its greeting has been read.
pub struct Caller {
    pub socket: OwnedFd,
    pub origin: Origin,
    pub handshake: Server,
    service: &'static Service,
    input: Vec<u8>,
    expiry: Instant,
}

impl Caller {
    fn new(socket: OwnedFd, origin: Origin, terms: &Terms, now: Instant) -> Box<Self> {
        let (service, expiry) = (terms.service, now + terms.handshake_time);
        let handshake = Server::new(service, terms.token.clone());
        Box::new(Self { socket, origin, handshake, service, input: Vec::new(), expiry })
    }

    /// Returns the greeting once the caller has proved the token.
    fn shake_hands(&mut self, terms: &Terms) -> Result<Option<Vec<u8>>> {
        if let Origin::Local(peer) = self.origin {
            peer.check_user()?;
        }
        let mut chunk = [0; 4096];
        loop {
            let needed = self.service.greeting_len(&self.input, terms.largest_message)?;
            let missing = (needed - self.input.len()).min(chunk.len());
            if missing == 0 {
                match self.handshake.receive(&std::mem::take(&mut self.input))? {
                    Step::Send(challenge) => self.say(&challenge)?,
                    Step::Done(greeting) => return Ok(Some(greeting)),
                }
                continue;
            }
            match stream::recv(&self.socket, &mut chunk[..missing]) {
                Ok(len @ 1..) => self.input.extend_from_slice(&chunk[..len]),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                _ => bail!(PeerLost, "the connection closed"),
            }
        }
    }

    /// A short message always fits in a new socket.
    fn say(&self, message: &[u8]) -> Result<()> {
        if stream::send(&self.socket, message).ok() != Some(message.len()) {
            bail!(PeerLost, "the connection closed");
        }
        Ok(())
    }

    /// What has been read, if the caller began with something other than this service's handshake.
    pub fn foreign_start(&self) -> Option<&[u8]> {
        let differs = self.input.iter().zip(self.service.magic).any(|(read, magic)| *read != magic);
        differs.then_some(&self.input)
    }

    /// For a short answer. Queue a long one's `handshake.welcome` with the connection's output.
    pub fn welcome(&self, answer: &[u8]) -> Result<()> {
        self.say(&self.handshake.welcome(answer))
    }

    pub fn refuse(&self, why: &Error) {
        let _ = self.say(&self.service.refusal(why));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpStream};

    use nix::poll::PollFlags;

    use super::*;
    use crate::Kind;
    use crate::net::handshake::Client;
    use crate::net::stream::Blocking;
    use crate::net::{Address, tcp};

    static SERVICE: Service = Service { magic: *b"TEST", version: 1, name: "test" };
    const LONG: Duration = Duration::from_secs(60);

    fn listening(handshake_time: Duration) -> (Acceptor, SocketAddr) {
        let listener = tcp::listen(&Address::parse("127.0.0.1:0").unwrap()).unwrap();
        let (mut acceptor, address) = (Acceptor::new().unwrap(), listener.local_addr().unwrap());
        let (service, token, failure) = (&SERVICE, Token::new("secret"), String::new());
        let terms =
            Terms { service, token, largest_message: 99, most_pending: 4, handshake_time, failure };
        acceptor.add(listener, terms, ()).unwrap();
        (acceptor, address)
    }

    fn turn(acceptor: &mut Acceptor) -> Option<Arrival> {
        let until = acceptor.next_timer().min(Deadline::after(LONG));
        let _ = stream::wait_ready(&*acceptor, PollFlags::POLLIN, until, None);
        acceptor.advance().pop().map(|((), arrival)| arrival)
    }

    fn next_caller(acceptor: &mut Acceptor) -> (Box<Caller>, Result<Vec<u8>>) {
        loop {
            if let Some(Arrival::Caller(caller, greeting)) = turn(acceptor) {
                return (caller, greeting);
            }
        }
    }

    #[test]
    fn silent_strangers_are_pushed_out_and_delay_nobody() {
        let (mut acceptor, address) = listening(LONG);
        let mut strangers: Vec<_> = (0..9).map(|_| TcpStream::connect(address).unwrap()).collect();
        let client = std::thread::spawn(move || {
            let socket = TcpStream::connect(address).unwrap();
            let link = Blocking { socket: socket.as_fd(), deadline: Deadline::Never, cancel: None };
            Client::new(&SERVICE, Token::new("secret"), b"ping")?.run(&link)
        });
        let (caller, greeting) = next_caller(&mut acceptor);
        assert_eq!(greeting.unwrap(), b"ping");
        caller.welcome(b"pong").unwrap();
        assert_eq!(client.join().unwrap().unwrap(), b"pong");
        assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn a_long_greeting_is_refused_by_its_header() {
        let (mut acceptor, address) = listening(LONG);
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(b"TEST\x01\xff\0\0\0").unwrap();
        assert_eq!(next_caller(&mut acceptor).1.unwrap_err().kind, Kind::Protocol);
    }

    #[test]
    fn a_silent_caller_expires_and_leaves_no_timer() {
        let (mut acceptor, address) = listening(Duration::from_millis(10));
        let mut stranger = TcpStream::connect(address).unwrap();
        while turn(&mut acceptor).is_none() && acceptor.next_timer() != Deadline::Never {}
        assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    }
}
