//! One link to a peer, from the end of its first handshake, as the node's thread sees it.
//!
//! ```text
//! caller: Offer  ->  callee: Offer  ->  lower id: Subscriptions
//!                ->  higher id: Subscriptions, Acknowledgement  ->  lower id: Acknowledgement
//! ```
//!
//! The lower id speaks first so that, when two nodes call each other at once, one of them chooses.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::address::PATIENCE_WITH_A_HOST;
use super::event::{Event, EventKind};
use super::format::control::{self, Control};
use super::format::greeting::{Greeting, Purpose};
use super::format::{SERVICE, region};
use super::node::Node;
use super::options::Transport;
use super::outbox::Outlet;
use super::ring::{Reader, Rings};
use super::waker::{Awaited, Wakers};
use super::wire::{OtherEnd, Wire};
use crate::error::{Doing, describe};
use crate::net::{Caller, Origin, local, stream, tcp};
use crate::{Error, Kind, Result, bail, sys};

/// Counts peers that have gone while their events are still to be received.
const MOST_LINKS: usize = 4096;
/// Reads from one socket before the others have their turn.
const READS_IN_A_TURN: usize = 16;
/// Enough for the messages between two chunks, so that the next chunk is not copied twice.
const BETWEEN_CHUNKS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Greeted,
    Offered,
    /// The peer is a member, and has been sent our subscriptions.
    Enlisted,
    Active,
}

/// Why `PeerLink::receive` stopped.
pub enum Pause {
    Drained,
    TurnIsOver,
    /// Answer with `enlist`, which needs a look at the other links.
    WantsToEnlist,
    /// The connection has gone, but the link can be resumed on another.
    Broken(Break, Error),
    Ended(Ending),
}

/// How a connection went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Break {
    Closed,
    Reset,
    Silence,
}

pub enum Ending {
    Left,
    Lost(Error),
    /// The peer has had our goodbye.
    Released,
}

pub struct PeerLink {
    pub wire: Arc<Wire>,
    /// The wire's, to read without its lock.
    pub socket: Option<Arc<OwnedFd>>,
    /// The ticks of the node's thread that have passed before it was active, or since a goodbye.
    pub ticks_waited: u32,
    stage: Stage,
    pub is_caller: bool,
    /// Where to call again. Only at the end that called, over TCP.
    pub address: Option<SocketAddr>,
    rings: Option<Rings>,
    other_end: Option<OtherEnd>,
    /// Received and not yet acted on.
    input: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    /// Over TCP: the incoming ring's head, and what is still to come of the current chunk.
    pub head: u64,
    chunk: usize,
    pub peer_is_leaving: bool,
    pub has_said_goodbye: bool,
    /// The peer is reported to have left. The link is kept only to repeat our answer to its goodbye.
    pub has_parted: bool,
}

impl PeerLink {
    pub fn accepted(node: &Node, caller: Caller, peer: Greeting) -> Result<Self> {
        let (socket, transport) = match caller.origin {
            Origin::Local(_) => (caller.socket, Transport::Local),
            Origin::Tcp(_) => {
                tcp::detect_dead_host(&caller.socket, PATIENCE_WITH_A_HOST)
                    .doing("setting keep-alive")?;
                (caller.socket, Transport::Tcp)
            }
        };
        let welcome = caller.handshake.welcome(&node.greeting(Purpose::Link));
        Self::new(node, socket, transport, peer, Some(welcome))
    }

    /// `welcome` is the callee's last handshake message; the caller has none.
    pub fn new(
        node: &Node,
        socket: OwnedFd,
        transport: Transport,
        peer: Greeting,
        welcome: Option<Vec<u8>>,
    ) -> Result<Self> {
        let (is_caller, is_tcp) = (welcome.is_none(), transport == Transport::Tcp);
        let created = (is_caller || is_tcp).then(|| Rings::create(node.me.queue_with(&peer)));
        if let (Some(Err(why)), false) = (&created, is_caller) {
            let why = why.clone().context(format_args!("{} {}", node.noun, node.me.id));
            let _ = stream::send(&socket, &SERVICE.refusal(&why));
        }
        let (rings, memfd) = created.transpose()?.unzip();
        let (mirrored, socket) = (rings.clone().filter(|_| is_tcp), Arc::new(socket));
        let link = Self {
            wire: Arc::new(Wire::new(peer, socket.clone(), mirrored, welcome.unwrap_or_default())),
            socket: Some(socket),
            ticks_waited: 0,
            stage: Stage::Greeted,
            is_caller,
            address: None,
            rings,
            other_end: None,
            input: Vec::new(),
            descriptors: Vec::new(),
            head: 0,
            chunk: 0,
            peer_is_leaving: false,
            has_said_goodbye: false,
            has_parted: false,
        };
        if is_caller {
            let needs_lifeline = link.can_resume() && node.me.generation.is_none();
            link.wire.lifeline_is_due.store(needs_lifeline, Release);
            link.offer(node, memfd.as_ref().map(AsFd::as_fd))?;
        }
        Ok(link)
    }

    pub fn is_enlisted(&self) -> bool {
        self.stage >= Stage::Enlisted
    }

    pub fn is_active(&self) -> bool {
        self.stage == Stage::Active
    }

    fn is_local(&self) -> bool {
        self.wire.mirrored.is_none()
    }

    pub fn can_resume(&self) -> bool {
        !self.is_local() && self.wire.peer.call.is_some()
    }

    /// Whether the peer stays, and is not known to have all our events.
    pub fn may_lack_events(&self, node: &Node) -> bool {
        let is_unfinished = || node.outbox.lock().is_unfinished(self.wire.peer.id);
        !self.peer_is_leaving && (is_unfinished() || !self.wire.is_confirmed())
    }

    /// The bytes that the peer has taken, and those that it has sent.
    pub fn progress(&self) -> (u64, u64) {
        (self.wire.mirrored.as_ref().map_or(0, |it| it.outgoing.tail().load(Relaxed)), self.head)
    }

    /// Lets an attach that waits for the lifeline return.
    pub fn note_lifeline_tried(&self, node: &Node) {
        let _members = node.members.lock();
        self.wire.lifeline_is_due.store(false, Release);
        node.changed.notify_all();
    }

    /// Gives up the socket, and any part of a message. Events stay in the rings, whole or not.
    pub fn disconnect(&mut self) -> Option<Arc<OwnedFd>> {
        self.wire.disconnect();
        self.input.clear();
        self.chunk = 0;
        self.socket.take()
    }

    /// Goes on with a new socket, and says again whatever the old one may have swallowed.
    pub fn reconnect(
        &mut self,
        node: &Node,
        socket: OwnedFd,
        received: u64,
        welcome: Vec<u8>,
    ) -> Result<()> {
        let socket = Arc::new(socket);
        self.wire.reconnect(socket.clone(), received, welcome)?;
        (self.socket, self.has_said_goodbye) = (Some(socket), false);
        if self.wire.fault.get().is_some() {
            self.wire.hang_up();
        }
        let members = node.members.lock();
        self.wire.send(members.subscriptions.message());
        if node.check_open().is_err() {
            self.wire.send(Control::Leaving);
        }
        Ok(())
    }

    fn offer(&self, node: &Node, region: Option<BorrowedFd<'_>>) -> Result<()> {
        let Some(socket) = self.socket.as_deref().filter(|_| self.is_local()) else {
            self.wire.send(Control::Offer);
            return Ok(());
        };
        let mut message = Vec::new();
        Control::Offer.encode(&mut message);
        let memory: Vec<_> = [node.wakers_memfd.as_fd()].into_iter().chain(region).collect();
        // The socket is empty, so this cannot block.
        match local::send_with_fds(socket, &message, &memory) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Err(broken(&cause)),
            outcome => outcome.map(drop).doing("passing shared memory"),
        }
    }

    fn accept_offer(&mut self, node: &Node) -> Result<()> {
        let transport = if self.is_local() { Transport::Local } else { Transport::Tcp };
        node.check_peer(&self.wire.peer, Some(transport))?;
        let wire = self.wire.clone();
        self.other_end = Some(match (&std::mem::take(&mut self.descriptors)[..], &self.rings) {
            ([], _) if !self.is_local() => OtherEnd::Tcp(wire),
            ([wakers], Some(_)) => OtherEnd::Local(wire, Wakers::open(wakers)?),
            ([wakers, region], None) => {
                self.rings = Some(Rings::open(region, node.me.queue_with(&self.wire.peer))?);
                OtherEnd::Local(wire, Wakers::open(wakers)?)
            }
            _ => bail!(Protocol, "its offer came without its shared memory"),
        });
        self.stage = Stage::Offered;
        if self.is_caller { Ok(()) } else { self.offer(node, None) }
    }

    /// No other link to this id may be enlisted.
    pub fn enlist(&mut self, node: &Node) -> Result<()> {
        if node.inbox.lock().stream_count() >= MOST_LINKS {
            let (noun, id) = (node.noun, node.me.id);
            bail!(Limit, "{noun} {id} has its limit of {MOST_LINKS} live or unread links");
        }
        let mut members = node.members.lock();
        self.wire.send(members.subscriptions.message());
        members.by_id.insert(self.wire.peer.id, self.wire.clone());
        self.stage = Stage::Enlisted;
        Ok(())
    }

    fn activate(&mut self, node: &Node, patterns: Vec<Vec<u8>>) {
        let (Some(rings), Some(other_end)) = (self.rings.take(), self.other_end.take()) else {
            return;
        };
        let (id, members) = (self.wire.peer.id, node.members.lock());
        let outlet = Outlet::new(&self.wire.peer, rings.outgoing, other_end.clone(), patterns);
        let missed = node.outbox.lock().add(outlet);
        let text = format!("{} {id} joined", node.noun);
        log::debug!("{text} by {}", if self.is_local() { "shared memory" } else { "TCP" });
        let mut inbox = node.inbox.lock();
        inbox.add_notice(Event::notice(EventKind::Joined, id, &text, missed));
        inbox.add_stream(id, Reader::new(rings.incoming, id, node.me.max_event), other_end);
        drop((inbox, members));
        node.local_links.fetch_add(self.is_local().into(), Relaxed);
        self.stage = Stage::Active;
        node.announce_change();
    }

    /// Reads and acts until there is a reason to stop. If the socket `is_healthy`, its end will come
    /// as a new event, so a short read shows that it is drained and saves one more.
    pub fn receive(&mut self, node: &Node, scratch: &mut [u8], is_healthy: bool) -> Pause {
        let mut is_drained = false;
        for _ in 0..READS_IN_A_TURN {
            match self.act_on_input(node) {
                Ok(None) if is_drained => return Pause::Drained,
                Ok(None) => {}
                Ok(Some(Pause::Ended(Ending::Left))) if self.can_resume() => {
                    // A break may have swallowed its first acknowledgement, for which `attach` waits.
                    self.wire.acknowledged.fetch_max(self.is_active().into(), Release);
                    self.report(node, Ending::Left);
                    (self.has_parted, self.peer_is_leaving, self.ticks_waited) = (true, true, 0);
                    self.wire.send(Control::Farewell);
                    return Pause::TurnIsOver;
                }
                Ok(Some(pause)) => return pause,
                Err(why) => return self.refuse(why),
            }
            let least_asked = if self.chunk > 0 { self.chunk } else { scratch.len() };
            match self.read(scratch) {
                Ok(0) => return self.after_the_end(None),
                Ok(len) => is_drained = is_healthy && self.is_active() && len < least_asked,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Pause::Drained,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                    return self.refuse(Error::system("receiving shared memory", cause));
                }
                Err(cause) => return self.after_the_end(Some(cause)),
            }
        }
        Pause::TurnIsOver
    }

    /// What follows from the end of the connection, which a read may have found to be a `failure`.
    fn after_the_end(&self, failure: Option<io::Error>) -> Pause {
        let is_wanted = self.wire.fault.get().is_none();
        let resumes = self.can_resume() && self.is_active() && is_wanted;
        if failure.is_none() && self.has_said_goodbye && is_wanted && !resumes {
            return Pause::Ended(Ending::Released);
        }
        let failure = failure.or_else(|| self.wire.take_failure().filter(|_| resumes));
        let how = match failure.as_ref().map(io::Error::kind) {
            None | Some(ErrorKind::BrokenPipe) => Break::Closed,
            Some(ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted) => Break::Reset,
            Some(_) => Break::Silence,
        };
        if self.has_parted && how == Break::Closed {
            return Pause::Ended(Ending::Released);
        }
        let why = match failure.filter(|_| how != Break::Closed) {
            Some(cause) => broken(&cause),
            None if self.peer_is_leaving => {
                Kind::PeerLost.error("it shut down before all that it had emitted was delivered")
            }
            None => Kind::PeerLost.error("its connection closed with no goodbye"),
        };
        if resumes { Pause::Broken(how, why) } else { Pause::Ended(Ending::Lost(why)) }
    }

    /// Tells the peer why its link ends.
    pub fn refuse(&self, why: Error) -> Pause {
        self.wire.send(Control::Refusal(why.clone()));
        Pause::Ended(Ending::Lost(why))
    }

    fn read(&mut self, scratch: &mut [u8]) -> io::Result<usize> {
        let socket = self.socket.as_deref().ok_or(ErrorKind::WouldBlock)?.as_fd();
        let (len, into_ring) = match &self.wire.mirrored {
            Some(Rings { incoming, .. }) if self.chunk > 0 => {
                let spans = incoming.spans(self.head, self.chunk);
                let overflow = &mut scratch[..BETWEEN_CHUNKS];
                let len = sys::bus::recv(socket, &incoming.region, spans, overflow)?;
                (len, len.min(self.chunk))
            }
            None if self.stage == Stage::Greeted => {
                let offer = &mut scratch[..control::HEADER_LEN];
                (local::recv_with_fds(socket, offer, &mut self.descriptors)?, 0)
            }
            _ => (stream::recv(socket, scratch)?, 0),
        };
        self.head += into_ring as u64;
        self.chunk -= into_ring;
        self.input.extend_from_slice(&scratch[..len - into_ring]);
        Ok(len)
    }

    fn act_on_input(&mut self, node: &Node) -> Result<Option<Pause>> {
        let mut input = std::mem::take(&mut self.input);
        let mut rest = &input[..];
        let outcome = self.act_on(node, &mut rest);
        input.drain(..input.len() - rest.len());
        self.input = input;
        if let Some(Rings { incoming, .. }) = &self.wire.mirrored
            && incoming.head().swap(self.head, Release) != self.head
        {
            node.wakers.of(Awaited::Events).wake(|| node.update_descriptor(&mut node.inbox.lock()));
        }
        outcome
    }

    fn act_on(&mut self, node: &Node, input: &mut &[u8]) -> Result<Option<Pause>> {
        loop {
            if let Some(Rings { incoming, .. }) = &self.wire.mirrored {
                let (data, rest) = input.split_at(self.chunk.min(input.len()));
                incoming.write(self.head, data);
                self.head += data.len() as u64;
                self.chunk -= data.len();
                *input = rest;
            }
            if self.stage == Stage::Offered && node.me.id < self.wire.peer.id {
                return Ok(Some(Pause::WantsToEnlist));
            }
            let Some((control, len)) = control::parse(input)? else { return Ok(None) };
            if self.stage == Stage::Offered && matches!(control, Control::Subscriptions { .. }) {
                return Ok(Some(Pause::WantsToEnlist));
            }
            *input = &input[len..];
            if let Some(ending) = self.obey(node, control)? {
                return Ok(Some(Pause::Ended(ending)));
            }
        }
    }

    fn obey(&mut self, node: &Node, control: Control) -> Result<Option<Ending>> {
        let id = self.wire.peer.id;
        match (control, self.stage, &self.wire.mirrored) {
            (Control::Refusal(why), Stage::Active, _) => {
                return Ok(Some(Ending::Lost(why.context("it ended the link"))));
            }
            (Control::Refusal(why), ..) => return Ok(Some(Ending::Lost(why))),
            (Control::Farewell, ..) if self.has_said_goodbye => return Ok(Some(Ending::Released)),
            (Control::Goodbye, Stage::Enlisted | Stage::Active, _) => {
                return Ok(Some(Ending::Left));
            }
            // Its id may be another link's by now.
            (control, ..) if self.has_parted && !matches!(control, Control::Data(_)) => {}
            (Control::Offer, Stage::Greeted, _) => self.accept_offer(node)?,
            (Control::Subscriptions { version, patterns }, Stage::Enlisted | Stage::Active, _) => {
                if self.is_active() {
                    node.outbox.lock().set_filter(id, patterns);
                    // An emit may be waiting for a peer that no longer wants its event.
                    node.wakers.wake_all();
                } else {
                    self.activate(node, patterns);
                }
                self.wire.send(Control::Acknowledgement(version));
            }
            (Control::Acknowledgement(version @ 1..), Stage::Active, _) => {
                let _members = node.members.lock();
                self.wire.acknowledged.store(version, Release);
                node.changed.notify_all();
            }
            (Control::Data(len), Stage::Active, Some(Rings { incoming, .. })) => {
                let (head, tail) = (self.head + u64::from(len), incoming.tail().load(Acquire));
                if region::unread(head, tail, incoming.capacity).is_err() {
                    bail!(Protocol, "{len} bytes were sent with no room for them");
                }
                self.chunk = len as usize;
            }
            (Control::Credit { tail, taken }, Stage::Active, Some(Rings { outgoing, .. })) => {
                if !(outgoing.tail().load(Relaxed)..=outgoing.head().load(Acquire)).contains(&tail)
                {
                    bail!(Protocol, "credit was given for bytes that were never emitted");
                }
                outgoing.taken().store(taken, Relaxed);
                outgoing.tail().store(tail, Release);
                node.wakers.of(Awaited::Room).wake(|| node.pass_pieces(&mut node.outbox.lock()));
            }
            (Control::Nudge, Stage::Active, Some(_)) => _ = self.wire.flush(),
            (Control::Nudge, Stage::Active, None) => node.heed_nudge(),
            (Control::Leaving, Stage::Enlisted | Stage::Active, _) => {
                self.peer_is_leaving = true;
                node.outbox.lock().to(id).map(Outlet::close);
                node.wakers.wake_all();
            }
            _ => bail!(Protocol, "a message came out of order"),
        }
        Ok(None)
    }

    pub fn end(self, node: &Node, ending: Ending) {
        self.wire.hang_up();
        self.report(node, ending);
    }

    /// Takes the peer out of the node, and tells the node's callers.
    fn report(&self, node: &Node, ending: Ending) {
        let (noun, id) = (node.noun, self.wire.peer.id);
        let (kind, text) = match ending {
            _ if self.has_parted => return,
            Ending::Released => return,
            Ending::Left if self.wire.fault.get().is_none_or(|why| why.kind == Kind::PeerLost) => {
                (EventKind::Left, format!("{noun} {id} left"))
            }
            ending => {
                if let Ending::Lost(why) = ending {
                    self.wire.sever(why);
                }
                let why = self.wire.fault.get().map_or("", |why| &why.message);
                (EventKind::Lost, format!("{noun} {id} was lost: {why}"))
            }
        };
        let mut members = node.members.lock();
        if self.is_enlisted() {
            members.by_id.remove(&id);
        }
        if self.is_active() {
            members.departed.insert(id);
            if kind == EventKind::Lost && node.me.generation.is_some() {
                crate::process::note_peer_lost();
            }
            node.local_links.fetch_sub(self.is_local().into(), Relaxed);
            let missed = node.outbox.lock().remove(id, kind == EventKind::Lost);
            node.inbox.lock().add_notice(Event::notice(kind, id, &text, missed));
        }
        self.wire.has_ended.store(true, Release);
        drop(members);
        if self.is_active() {
            log::info!("{text}");
        }
        node.announce_change();
    }
}

fn broken(cause: &io::Error) -> Error {
    Kind::PeerLost.error(format!("its connection broke: {}", describe(cause)))
}
