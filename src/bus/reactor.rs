//! The node's thread: it accepts callers, reads every socket, and sees the node out.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use super::format::SERVICE;
use super::format::control::Control;
use super::format::greeting::{Call, Greeting, Purpose};
use super::link::{Ending, Pause, PeerLink};
use super::mend::{CHECK, MOMENT, Mender, Site, TOKENS_OF_A_LINK};
use super::node::Node;
use super::options::Options;
use crate::error::Doing;
use crate::net::{self, Acceptor, Arrival, Caller, Listener, Terms};
use crate::sys::fd::making_above_stdio;
use crate::sys::hang_ups;
use crate::sys::sync::Mutex;
use crate::sys::thread::{self, Thread};
use crate::text::numbered;
use crate::{Deadline, Error, Kind, Result, bail};

const WAKER: Token = Token(0);
const TIMER: Token = Token(1);
const ACCEPTOR: Token = Token(2);

const SCRATCH_LEN: usize = 16 << 10;
const MOST_PENDING: usize = 512;
/// How soon after events come over TCP their sender hears which were taken, and how often
/// unfinished work is looked at. Nothing ticks in an idle node.
const TICK: Duration = Duration::from_millis(50);
const TIME_FOR_A_HANDSHAKE: Duration = Duration::from_secs(30);
/// For a link to start after that, or to close after its peer has left. Counted in ticks, so that a
/// suspension of any length costs one.
const TICKS_TO_START: u32 = 600;
/// For the answer to a goodbye, from a peer that has all our events but may be stopped, and for
/// our own answer to arrive.
const TICKS_TO_ANSWER: u32 = (MOMENT.as_millis() / TICK.as_millis()) as u32;

/// What callers ask of the thread.
#[derive(Default)]
struct Requests {
    dialled: Vec<PeerLink>,
    /// Leave, and give up on delivering at this time.
    leave_by: Option<Deadline>,
}

/// A node whose thread has been started.
pub struct RunningNode {
    pub node: Arc<Node>,
    requests: Arc<Mutex<Requests>>,
    thread: Mutex<Option<Thread>>,
    /// How the thread ended.
    outcome: Arc<OnceLock<Result<()>>>,
}

impl RunningNode {
    pub fn start(
        me: Greeting,
        token: Option<net::Token>,
        options: &Options,
        listeners: Vec<Listener>,
    ) -> Result<Self> {
        let (poll, waker) = making_above_stdio(|| {
            let poll = Poll::new().doing("creating an epoll")?;
            let waker = Waker::new(poll.registry(), WAKER).doing("creating an eventfd")?;
            Result::<_>::Ok((poll, waker))
        })?;
        let node = Arc::new(Node::new(me, token, options, waker)?);
        let mut reactor = Reactor::new(node.clone(), poll, listeners)?;
        let (requests, outcome) = (reactor.requests.clone(), Arc::new(OnceLock::new()));
        let ended = outcome.clone();
        let thread = thread::spawn("pcoord-bus", move || {
            ended.get_or_init(|| thread::catch_panic(|| reactor.run())?);
        })?;
        Ok(Self { node, requests, thread: Mutex::new(Some(thread)), outcome })
    }

    /// Gives the thread a link that a caller has dialled.
    pub fn add(&self, link: PeerLink) {
        self.requests.lock().dialled.push(link);
        self.node.wake_reactor();
    }

    /// Ends the thread, and then runs `after`, before any caller of this returns.
    pub fn leave(&self, linger: Deadline, after: impl FnOnce()) -> Result<()> {
        let mut requests = self.requests.lock();
        requests.leave_by = Some(linger.min(requests.leave_by.unwrap_or(linger)));
        drop(requests);
        self.node.wake_reactor();
        let mut running = self.thread.lock();
        if let Some(thread) = running.take() {
            thread.join();
            after();
        }
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }
}

struct Reactor {
    requests: Arc<Mutex<Requests>>,
    node: Arc<Node>,
    poll: Poll,
    acceptor: Acceptor,
    /// Tokens are never reused.
    last_token: usize,
    links: HashMap<Token, PeerLink>,
    /// For the links that can be resumed.
    menders: HashMap<Token, Mender>,
    /// Links whose turn ended before their input did.
    unfinished: Vec<Token>,
    scratch: Vec<u8>,
    hears_of_hang_ups: bool,
    next_tick: Deadline,
    next_check: Deadline,
    leave_by: Option<Deadline>,
    /// Peers whose links were given up during the shutdown, and that may live on without our events.
    cut_off: BTreeSet<u32>,
}

impl Reactor {
    fn new(node: Arc<Node>, poll: Poll, listeners: Vec<Listener>) -> Result<Self> {
        let terms = Terms {
            service: &SERVICE,
            token: node.token.clone(),
            // The handshake has a limit of its own.
            largest_message: usize::MAX,
            most_pending: MOST_PENDING,
            handshake_time: TIME_FOR_A_HANDSHAKE,
            failure: format!("{} {} cannot accept a caller", node.noun, node.me.id),
        };
        let mut acceptor = Acceptor::new()?;
        for listener in listeners {
            acceptor.add(listener, terms.clone(), ())?;
        }
        let this = Self {
            requests: Arc::default(),
            node,
            poll,
            acceptor,
            last_token: 0,
            links: HashMap::new(),
            menders: HashMap::new(),
            unfinished: Vec::new(),
            scratch: vec![0; SCRATCH_LEN],
            hears_of_hang_ups: hang_ups::are_reported(),
            next_tick: Deadline::Never,
            next_check: Deadline::Never,
            leave_by: None,
            cut_off: BTreeSet::new(),
        };
        this.watch(&this.node.batcher.timer, TIMER, Interest::READABLE)
            .doing("watching a timer")?;
        this.watch(&this.acceptor, ACCEPTOR, Interest::READABLE).doing("watching a listener")?;
        Ok(this)
    }

    fn watch(&self, fd: impl AsFd, token: Token, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&fd.as_fd().as_raw_fd()), token, interest)
    }

    /// Returns once the node has left: `Timeout` if that cut off events.
    fn run(&mut self) -> Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let wake_at = self.next_tick.min(self.next_check);
            let wake_at = wake_at.min(self.leave_by.unwrap_or(Deadline::Never));
            let timeout = match self.unfinished[..] {
                [] => wake_at.min(self.acceptor.next_timer()).remaining(),
                _ => Some(Duration::ZERO),
            };
            match self.poll.poll(&mut events, timeout) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome.doing("waiting for the bus's sockets")?,
            }
            for token in std::mem::take(&mut self.unfinished) {
                self.serve(token, false);
            }
            for event in &events {
                match event.token() {
                    WAKER => self.heed_requests(),
                    TIMER => {
                        let outbox = self.node.outbox.lock();
                        self.node.batcher.note_expiry();
                        self.node.send_held(&outbox);
                    }
                    ACCEPTOR => self.accept(),
                    token if token.0 % TOKENS_OF_A_LINK != 0 => {
                        let link = Token(token.0 - token.0 % TOKENS_OF_A_LINK);
                        self.mend(link, |mender, site| mender.serve(site, token));
                    }
                    token => self.serve(token, !event.is_read_closed() && !event.is_error()),
                }
            }
            if self.acceptor.next_timer().expired() {
                self.accept();
            }
            // One look at the clock serves both.
            if self.next_tick.min(self.next_check).expired() {
                if self.next_tick.expired() {
                    self.tick();
                }
                if self.next_check.expired() {
                    self.check_links();
                }
            }
            if let Some(deadline) = self.leave_by {
                self.say_goodbyes();
                if self.links.is_empty() || deadline.expired() {
                    return self.check_delivery();
                }
                self.tick_soon();
            }
        }
    }

    fn tick_soon(&mut self) {
        if self.next_tick == Deadline::Never {
            self.next_tick = Deadline::after(TICK);
        }
    }

    fn check_soon(&mut self) {
        if self.next_check == Deadline::Never {
            self.next_check = Deadline::after(CHECK);
        }
    }

    fn check_links(&mut self) {
        let mut is_busy = false;
        for token in self.menders.keys().copied().collect::<Vec<_>>() {
            self.mend(token, |mender, site| mender.check(site).map(|more| is_busy |= more));
        }
        self.next_check = if is_busy { Deadline::after(CHECK) } else { Deadline::Never };
    }

    /// Runs a step of a link's mender, if it has one, and ends the link if that fails.
    fn mend(&mut self, token: Token, step: impl FnOnce(&mut Mender, &mut Site<'_>) -> Result<()>) {
        let (node, registry, link_count) = (&self.node, self.poll.registry(), self.links.len());
        let Some((link, mender)) = self.links.get_mut(&token).zip(self.menders.get_mut(&token))
        else {
            return;
        };
        let site = &mut Site { node, registry, link, link_count };
        let Err(why) = step(mender, site) else { return self.check_soon() };
        if node.check_open().is_err() && mender.is_cut_off(site) && link.may_lack_events(node) {
            self.cut_off.insert(link.wire.peer.id);
        }
        let ending = if link.has_said_goodbye { Ending::Released } else { Ending::Lost(why) };
        self.end(token, ending);
    }

    fn tick(&mut self) {
        self.next_tick = Deadline::Never;
        if self.leave_by.is_some() {
            // A peer that we have hung up on can still take our request for a nudge, which is lost.
            self.node.heed_nudge();
        }
        for link in self.links.values_mut() {
            link.wire.flush();
            let is_in_passing = !link.is_active() || link.has_parted;
            link.ticks_waited += u32::from(link.has_said_goodbye || is_in_passing);
            if is_in_passing {
                self.next_tick = Deadline::after(TICK);
                if link.ticks_waited >= TICKS_TO_START {
                    link.wire.sever(Kind::PeerLost.error("it did not finish linking in time"));
                }
            }
        }
    }

    fn heed_requests(&mut self) {
        let mut requests = self.requests.lock();
        let (dialled, leave_by) = (std::mem::take(&mut requests.dialled), requests.leave_by);
        drop(requests);
        let leave_by = leave_by.or(self.node.is_outdated().then_some(Deadline::Never));
        dialled.into_iter().for_each(|link| self.add(link));
        self.node.heed_nudge();
        if self.node.alarm.take() {
            self.check_soon();
        }
        if leave_by.is_some() && self.leave_by.is_none() {
            self.links.retain(|_, link| link.is_enlisted());
            // A peer may have to call again for our last events.
            if !self.links.values().any(|link| link.can_resume() && !link.is_caller) {
                self.acceptor.clear();
            }
            self.links.values().for_each(|link| link.wire.send(Control::Leaving));
        }
        self.leave_by = leave_by;
    }

    fn accept(&mut self) {
        for ((), arrival) in self.acceptor.advance() {
            match arrival {
                Arrival::Caller(caller, greeting) => self.answer(*caller, greeting),
                Arrival::Failure(why) => log::warn!("{why}"),
            }
        }
    }

    fn answer(&mut self, caller: Caller, greeting: Result<Vec<u8>>) {
        let node = &self.node;
        let peer = greeting.and_then(|greeting| Greeting::parse(&greeting));
        if let Ok(peer @ Greeting { call: Some(call), .. }) = &peer
            && call.purpose != Purpose::Link
        {
            return self.answer_again(caller, peer, *call);
        }
        match peer.and_then(|peer| node.check_peer(&peer, None).map(|()| peer)) {
            Ok(peer) => match PeerLink::accepted(node, caller, peer) {
                Ok(link) => self.add(link),
                Err(why) => log::warn!("the bus turned a caller away: {why}"),
            },
            Err(why) => {
                log::debug!("the bus turned a caller away: {why}");
                caller.refuse(&why);
                if why.kind == Kind::Invalid {
                    node.members.lock().mismatch = Some(why);
                    node.changed.notify_all();
                }
            }
        }
    }

    /// Gives a call to the link that it is about.
    fn answer_again(&mut self, caller: Caller, peer: &Greeting, call: Call) {
        let is_meant = |link: &PeerLink| {
            let is_ready = link.is_active() || call.purpose == Purpose::Lifeline;
            let is_open = link.is_enlisted() && link.wire.fault.get().is_none();
            let is_theirs = link.wire.peer.instance == peer.instance && !link.is_caller;
            is_theirs && link.can_resume() && is_open && is_ready
        };
        match self.links.iter().find(|(_, link)| is_meant(link)) {
            Some((&token, _)) => self.mend(token, |mender, site| mender.answer(site, caller, call)),
            None => caller.refuse(&Kind::Refused.error("it no longer has the link")),
        }
    }

    fn add(&mut self, link: PeerLink) {
        self.last_token += TOKENS_OF_A_LINK;
        let (token, interest) = (Token(self.last_token), Interest::READABLE | Interest::WRITABLE);
        match link.socket.iter().try_for_each(|socket| self.watch(socket, token, interest)) {
            Ok(()) if self.leave_by.is_none() => {
                self.menders.extend(link.can_resume().then(|| (token, Mender::new(token, &link))));
                self.links.insert(token, link);
            }
            Ok(()) => link.end(&self.node, Ending::Left),
            Err(cause) => {
                link.end(&self.node, Ending::Lost(Error::system("watching a socket", cause)));
            }
        }
        self.tick_soon();
    }

    fn serve(&mut self, token: Token, is_healthy: bool) {
        let Some(link) = self.links.get_mut(&token) else { return };
        let (before, is_healthy) = (link.head, is_healthy && self.hears_of_hang_ups);
        let was_active = link.is_active();
        let mut pause = link.receive(&self.node, &mut self.scratch, is_healthy);
        link.wire.go_on();
        let has_started = link.is_active() && !was_active;
        if link.head != before || link.has_parted {
            self.tick_soon();
        }
        if has_started {
            self.mend(token, |mender, site| {
                mender.tend(site);
                Ok(())
            });
        }
        if let Pause::WantsToEnlist = pause {
            pause = self.enlist(token);
        }
        match pause {
            Pause::Drained => {}
            Pause::Broken(how, why) => {
                self.mend(token, |mender, site| mender.break_off(site, how, why));
            }
            Pause::Ended(ending) => self.end(token, ending),
            _ if self.unfinished.contains(&token) => {}
            _ => self.unfinished.push(token),
        }
    }

    fn end(&mut self, token: Token, ending: Ending) {
        self.menders.remove(&token);
        if let Some(link) = self.links.remove(&token) {
            // Others may hold the socket for a while yet.
            if let Some(socket) = &link.socket {
                let _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
            }
            link.end(&self.node, ending);
        }
    }

    /// Lets a link become the one to its peer's id, unless another has a better claim.
    fn enlist(&mut self, token: Token) -> Pause {
        let (node, wire) = (self.node.clone(), self.links[&token].wire.clone());
        let (noun, me, peer, id) = (node.noun, node.me.id, &wire.peer, wire.peer.id);
        let is_rival =
            |link: &PeerLink| link.is_enlisted() && !link.has_parted && link.wire.peer.id == id;
        if let Some(rival) = self.links.iter().find(|(_, link)| is_rival(link)).map(|(t, _)| *t) {
            // It may have ended already.
            self.serve(rival, false);
            let is_down = |old: &PeerLink| old.socket.is_none();
            let is_superseded = |old: &&PeerLink| old.wire.peer.generation <= peer.generation;
            if self.links.get(&rival).filter(is_superseded).is_some_and(is_down) {
                let why = "its connection ended, and a new link has replaced it";
                self.end(rival, Ending::Lost(Kind::PeerLost.error(why)));
            }
            if let Some(PeerLink { wire: old, .. }) =
                self.links.get(&rival).filter(|it| is_rival(it))
            {
                if old.peer.instance == peer.instance && me < id {
                    let why = Kind::PeerLost.error("it is linked already");
                    return Pause::Ended(Ending::Lost(why));
                }
                if old.peer.instance != peer.instance && old.peer.generation >= peer.generation {
                    if self.unfinished.contains(&rival) {
                        return Pause::TurnIsOver;
                    }
                    let why = format!("{noun} {me} is linked to another {noun} with the id {id}");
                    return self.links[&token].refuse(Kind::Refused.error(why));
                }
                // Its last events come first.
                old.sever(Kind::PeerLost.error("it has been replaced"));
                return Pause::TurnIsOver;
            }
        }
        let Some(link) = self.links.get_mut(&token) else { return Pause::Drained };
        link.enlist(&node).map_or_else(|why| link.refuse(why), |()| Pause::TurnIsOver)
    }

    fn say_goodbyes(&mut self) {
        self.links.retain(|token, link| {
            if !link.has_said_goodbye
                && !link.has_parted
                && !self.node.outbox.lock().is_unfinished(link.wire.peer.id)
                && link.wire.flush()
            {
                link.wire.send(Control::Goodbye);
                (link.has_said_goodbye, link.ticks_waited) = (true, 0);
            }
            // A goodbye that the connection swallows would make a loss of our departure.
            let has_arrived = || {
                link.ticks_waited >= TICKS_TO_ANSWER
                    && link.wire.unanswered_for(&self.node.alarm).is_none()
            };
            // Otherwise the peer confirms.
            let is_done = if link.has_parted {
                link.ticks_waited >= TICKS_TO_ANSWER
            } else {
                link.has_said_goodbye
                    && link.wire.flush()
                    && link.wire.is_confirmed()
                    && (!link.can_resume() || has_arrived())
            };
            if is_done {
                link.wire.hang_up();
                self.menders.remove(token);
            }
            !is_done
        });
    }

    fn check_delivery(&self) -> Result<()> {
        let short = self.links.values().filter(|link| link.may_lack_events(&self.node));
        let mut ids = self.cut_off.clone();
        ids.extend(short.map(|link| link.wire.peer.id));
        if ids.is_empty() {
            return Ok(());
        }
        bail!(Timeout, "some events may not have reached {}", numbered(self.node.noun, ids))
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.node.close();
        self.links.values().for_each(|link| link.wire.hang_up());
        self.node.members.lock().by_id.clear();
        self.node.outbox.lock().clear();
        self.node.inbox.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::bus::{Transport, greeting};

    #[test]
    fn a_link_has_its_ticks_to_start_and_a_suspension_is_only_one() {
        let (options, poll) = (Options::default(), Poll::new().unwrap());
        let [me, peer] = [0, 1].map(|id| greeting(&options, id, 1).unwrap());
        let waker = Waker::new(poll.registry(), WAKER).unwrap();
        let node = Arc::new(Node::new(me, None, &options, waker).unwrap());
        let (socket, _silent_peer) = UnixStream::pair().unwrap();
        let link = PeerLink::new(&node, socket.into(), Transport::Local, peer, None).unwrap();
        let (wire, mut reactor) = (link.wire.clone(), Reactor::new(node, poll, vec![]).unwrap());
        reactor.add(link);
        for _ in 0..TICKS_TO_START {
            assert!(wire.fault.get().is_none());
            reactor.tick();
            assert_ne!(reactor.next_tick, Deadline::Never);
        }
        assert_eq!(wire.fault.get().unwrap().kind, Kind::PeerLost);
    }
}
