//! One socket, shared by every thread's calls.
//!
//! A call does its own I/O. When several are waiting, one of them reads for all, and hands that
//! duty on when its own reply has come.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nix::poll::PollFlags;
use once_cell::sync::OnceCell;
use socket2::SockRef;

use crate::net::Output;
use crate::net::codec::Writer;
use crate::net::framing::Input;
use crate::net::stream::{allow_waiting, cancelled, hang_up, recv_waiting, wait_ready};
use crate::store::client::backend::{Call, GRACE, unanswered};
use crate::store::client::unconfirmed::{self, Pending};
use crate::store::request::{Reply, Request};
use crate::store::state::BEATS_PER_TIMEOUT;
use crate::store::wire::SPIN;
use crate::store::wire::native::requests::Message;
use crate::store::wire::native::{NO_ID, replies};
use crate::sys::event::Event;
use crate::sys::spin::Spinner;
use crate::sys::sync::{Condvar, Mutex, MutexGuard};
use crate::units::show_duration;
use crate::{Deadline, Error, Kind, Result, sys};

/// A request is not queued behind more than this, so a frozen server cannot make the queue grow.
const QUEUE_LIMIT: usize = 64 << 10;
const LARGEST_COPY_UNDER_LOCK: usize = 20 << 10;
/// Each time this much has moved, a call whose time is up gets another grace: it is a long
/// transfer, not a wait.
const HEADWAY: u64 = 64 << 10;
/// How often a sender that is not also the reader looks up from the socket.
const SEND_SLICE: Duration = Duration::from_millis(20);
/// How often a shutdown looks whether the thread that is reading has settled the pops.
const SETTLE_SLICE: Duration = Duration::from_micros(200);
/// How long a reader may wait inside `recv`, whose timer is coarse, before it turns to `poll`.
const WAIT_IN_RECV: Duration = Duration::from_millis(200);
const CLOSED: &str = "it closed the connection";

struct Slot {
    id: u32,
    /// It is a pop, and has been sent.
    popping: bool,
    outcome: Option<Result<Reply>>,
    /// Made when the call first has to sleep while another reads.
    waker: Option<Arc<Condvar>>,
}

impl Slot {
    fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.notify_all();
        }
    }
}

enum Abandoned {
    /// An item that comes is put back in this queue.
    Pop(Vec<u8>),
    Round(Pending),
}

#[derive(Default)]
struct Shared {
    output: Output,
    /// `None` while a thread is reading.
    input: Option<Input>,
    calls: Vec<Slot>,
    last_id: u32,
    /// By id, the calls that were given up and whose replies still matter.
    abandoned: HashMap<u32, Abandoned>,
    /// No more requests are sent.
    leaving: bool,
    /// Set once, for good.
    ended: Option<Error>,
    /// The first news of a lost rank. It is often why the rank that hosts the store went too.
    first_loss: Option<String>,
    moved: u64,
    /// When to ask a silent server whether it is there, and how often it has been asked.
    next_ping: Deadline,
    unanswered_pings: u32,
}

pub(super) struct Connection {
    socket: OwnedFd,
    /// Only over TCP. On a Unix socket, the server's reading of the request would wake the reader.
    can_wait_in_recv: bool,
    /// "the store at ...", for messages.
    title: String,
    /// How long the server may be silent while a call waits.
    patience: Duration,
    shared: Mutex<Shared>,
    /// Wakes the reader when a view is shut down. Made by the first call through one.
    interrupt: OnceCell<Event>,
    spinner: Spinner,
}

type Guard<'a> = MutexGuard<'a, Shared>;

impl Connection {
    pub fn new(socket: OwnedFd, title: String, patience: Duration) -> Self {
        let shared = Shared { input: Some(replies::input()), ..Shared::default() };
        let (interrupt, spinner) = (OnceCell::new(), Spinner::new());
        let is_tcp = SockRef::from(&socket).local_addr().is_ok_and(|it| !it.is_unix());
        let can_wait_in_recv = is_tcp && allow_waiting(&socket, WAIT_IN_RECV).is_ok();
        let shared = Mutex::new(shared);
        Self { socket, can_wait_in_recv, title, patience, shared, interrupt, spinner }
    }

    pub fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        if call.closed.is_some() {
            self.interrupt.get_or_try_init(Event::new)?;
        }
        let mut shared = self.shared.lock();
        if !shared.awaits_replies() {
            shared.next_ping = Deadline::after(self.patience / BEATS_PER_TIMEOUT);
        }
        let id = shared.open_slot();
        let had_loss = shared.first_loss.is_some();
        let outcome = self.exchange(&mut shared, id, request, call);
        if had_loss && outcome.is_ok() && matches!(request, Request::Arrive { group: 0, .. }) {
            // The lost rank is back, and explains nothing that happens from now on.
            shared.first_loss = None;
        }
        shared.calls.retain(|slot| slot.id != id);
        shared.hand_on();
        outcome
    }

    fn exchange(
        &self,
        shared: &mut Guard<'_>,
        id: u32,
        request: &Request<'_>,
        call: Call<'_>,
    ) -> Result<Reply> {
        // The server's own timer starts only when it has read the request, which may be late. So
        // at the deadline it is asked to decide, and the grace starts then.
        let mut must_ask = request.waits() && !call.deadline.expired();
        let mut limit = if must_ask { call.deadline } else { call.deadline.at_least(GRACE) };
        // Ranks seldom reach a collective within microseconds of each other.
        let spin = !matches!(
            request,
            Request::Arrive { .. } | Request::Events { .. } | Request::Changes { .. }
        );
        let mut sent = false;
        let mut headway_at = shared.moved + HEADWAY;
        // The socket gets one more look after the time is up, in case this thread was the slow one.
        let mut overdue = false;
        loop {
            if let Some(outcome) = shared.slot(id).and_then(|slot| slot.outcome.take()) {
                let cut_short = |why: &Error| shared.leaving && why.kind == Kind::Timeout;
                return outcome.map_err(|why| if cut_short(&why) { cancelled() } else { why });
            }
            if let Some(why) = &shared.ended {
                return Err(why.clone());
            }
            if must_ask && sent && limit.expired() {
                self.cancel(shared, id);
                (limit, must_ask, overdue) = (Deadline::after(GRACE), false, false);
            }
            if shared.moved >= headway_at && !(must_ask && sent) {
                headway_at = shared.moved + HEADWAY;
                (limit, overdue) = (limit.at_least(GRACE), false);
            }
            if call.is_closed() || overdue || (shared.leaving && !sent) {
                let silence =
                    || Kind::Timeout.error(format!("{} did not answer in time", self.title));
                let why = if overdue { unanswered(silence(), request) } else { cancelled() };
                return Err(if sent { self.abandon(shared, id, request, call, why) } else { why });
            }
            if !sent && shared.output.len() < QUEUE_LIMIT {
                self.send(shared, id, request, call.deadline)?;
                sent = true;
                continue;
            }
            overdue = limit.expired();
            if shared.input.is_some() {
                while self.read(shared, limit, spin && !overdue) > 0
                    && overdue
                    && shared.slot(id).is_some_and(|slot| slot.outcome.is_none())
                    && !call.is_closed()
                {}
            } else if !shared.output.is_empty() || (overdue && !must_ask) {
                let until = Deadline::after(SEND_SLICE);
                let events =
                    if shared.output.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
                let _ =
                    MutexGuard::unlocked(shared, || wait_ready(&self.socket, events, until, None));
                self.flush(shared);
            } else if let Some(slot) = shared.slot(id) {
                let waker = Arc::clone(slot.waker.get_or_insert_default());
                limit.wait(&waker, shared);
            }
        }
    }

    fn send(
        &self,
        shared: &mut Guard<'_>,
        id: u32,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<()> {
        if let (Request::QueuePop { .. }, Some(slot)) = (request, shared.slot(id)) {
            slot.popping = true;
        }
        let message = Message::Call(request.clone(), deadline.remaining());
        if request.encoded_len() <= LARGEST_COPY_UNDER_LOCK {
            message.encode_into(shared.output.tail(), id);
        } else {
            let mut frame = sys::allocate::with_capacity(request.encoded_len())?;
            MutexGuard::unlocked(shared, || message.encode_into(&mut frame, id));
            shared.output.shared(&Bytes::from(frame));
        }
        self.flush(shared);
        Ok(())
    }

    /// Gives up on a request that the server has, and returns the call's error.
    fn abandon(
        &self,
        shared: &mut Guard<'_>,
        id: u32,
        request: &Request<'_>,
        call: Call<'_>,
        mut why: Error,
    ) -> Error {
        match *request {
            Request::Arrive { group, name, collective, .. } if why.kind == Kind::Timeout => {
                // Of two threads in one round, the server refuses the second.
                let round = call.unconfirmed.add((group, name.to_vec()), collective, false);
                shared.abandoned.extend(round.map(|round| (id, Abandoned::Round(round))));
                why = unconfirmed::no_answer(&self.title);
            }
            Request::QueuePop { name } => {
                shared.abandoned.insert(id, Abandoned::Pop(name.to_vec()));
            }
            _ => {}
        }
        if request.waits() {
            self.cancel(shared, id);
        }
        why
    }

    fn cancel(&self, shared: &mut Shared, id: u32) {
        shared.output.raw(&Message::Cancel.encode(id));
        self.flush(shared);
    }

    /// Never waits. A failure is left for the reader, which may find the server's reason first.
    fn flush(&self, shared: &mut Shared) {
        match shared.output.flush(&self.socket) {
            Ok(sent) => shared.moved += sent as u64,
            Err(_) => shared.output = Output::default(),
        }
    }

    /// Takes the duty of reading until something comes or `limit` passes. Returns the bytes read.
    fn read(&self, shared: &mut Guard<'_>, limit: Deadline, spin: bool) -> usize {
        let Some(mut input) = shared.input.take() else { return 0 };
        let (until, sending) = (limit.min(shared.next_ping), !shared.output.is_empty());
        let received = MutexGuard::unlocked(shared, || {
            let look = || Some(self.receive(&mut input)).filter(|it| !matches!(it, Ok(0)));
            let spun = if spin && !sending { self.spinner.spin(SPIN, look) } else { None };
            spun.unwrap_or_else(|| self.await_bytes(&mut input, sending, until))
        });
        while let Some(reply) = replies::next(&mut input) {
            match reply {
                Ok((id, outcome)) => shared.deliver(id, outcome),
                Err(why) => {
                    self.lose(shared, why);
                    break;
                }
            }
        }
        shared.input = Some(input);
        let received = received.unwrap_or_else(|why| {
            self.lose(shared, why);
            0
        });
        let moved = shared.moved;
        self.flush(shared);
        let heard = received > 0 || shared.moved > moved;
        self.check_silence(shared, heard);
        shared.moved += received as u64;
        received
    }

    fn await_bytes(&self, input: &mut Input, sending: bool, until: Deadline) -> Result<usize> {
        let events =
            if sending { PollFlags::POLLIN | PollFlags::POLLOUT } else { PollFlags::POLLIN };
        let interrupt = self.interrupt.get();
        let has_time = || until.remaining().is_none_or(|left| left > 2 * WAIT_IN_RECV);
        if self.can_wait_in_recv && !sending && interrupt.is_none() && has_time() {
            match input.receive_by(|space| recv_waiting(&self.socket, space))? {
                Some(0) => {}
                received => return received.ok_or_else(|| Kind::PeerLost.error(CLOSED)),
            }
        }
        let ready = wait_ready(&self.socket, events, until, interrupt.map(Event::as_fd));
        if ready.is_err()
            && let Some(interrupt) = interrupt
        {
            interrupt.clear();
        }
        self.receive(input)
    }

    fn receive(&self, input: &mut Input) -> Result<usize> {
        input.receive(&self.socket, CLOSED)
    }

    fn check_silence(&self, shared: &mut Shared, heard: bool) {
        if heard {
            shared.unanswered_pings = 0;
        } else if !shared.awaits_replies() || !shared.next_ping.expired() {
            return;
        } else if shared.unanswered_pings < BEATS_PER_TIMEOUT {
            shared.unanswered_pings += 1;
            shared.output.raw(&Message::Ping.encode(NO_ID));
            self.flush(shared);
        } else {
            let silence = show_duration(self.patience);
            let why = format!("it has been silent for {silence}, so it is frozen or cut off");
            self.lose(shared, Kind::PeerLost.error(why));
        }
        shared.next_ping = Deadline::after(self.patience / BEATS_PER_TIMEOUT);
    }

    /// Ends the connection for good, with what every call will say from then on.
    fn lose(&self, shared: &mut Shared, why: Error) {
        if shared.ended.is_some() {
            return;
        }
        let mut why = why.context(format_args!("{} was lost", self.title));
        if let Some(first) =
            shared.first_loss.as_ref().filter(|first| !why.message.contains(*first))
        {
            why.message = format!("{first}; then {why}");
        }
        shared.end(why);
        hang_up(&self.socket);
    }

    /// Sends a message that gets no reply, without waiting. False once the connection has ended.
    pub fn post(&self, message: &Message<'_>) -> bool {
        let mut shared = self.shared.lock();
        if shared.ended.is_none() {
            // Whatever is still unsent will tell the server as much as a heartbeat does.
            if *message != Message::Beat || shared.output.is_empty() {
                shared.output.raw(&message.encode(NO_ID));
            }
            self.flush(&mut shared);
        }
        shared.ended.is_none()
    }

    /// Reads the replies to calls that gave up, which would otherwise hold up the server's end.
    pub fn drain(&self) {
        let mut shared = self.shared.lock();
        while shared.calls.is_empty()
            && shared.ended.is_none()
            && self.read(&mut shared, Deadline::after(Duration::ZERO), false) > 0
        {}
        shared.hand_on();
    }

    /// True while the reply to a call that was given up is due, or an item is going back to its queue.
    pub fn has_abandoned_calls(&self) -> bool {
        let shared = self.shared.lock();
        shared.ended.is_none() && !(shared.abandoned.is_empty() && shared.output.is_empty())
    }

    pub fn wake(&self) {
        self.shared.lock().calls.iter().for_each(Slot::wake);
        if let Some(interrupt) = self.interrupt.get() {
            interrupt.set();
        }
    }

    /// Ends the pops that the server has, so that an item on its way is received or put back.
    fn settle_pops(&self, shared: &mut Guard<'_>, limit: Deadline) {
        shared.leaving = true;
        let open = |slot: &Slot| slot.popping && slot.outcome.is_none();
        let is_pop = |call: &Abandoned| matches!(call, Abandoned::Pop(_));
        let ids: Vec<u32> =
            shared.calls.iter().filter(|slot| open(slot)).map(|slot| slot.id).collect();
        ids.into_iter().for_each(|id| self.cancel(shared, id));
        while shared.ended.is_none()
            && (shared.calls.iter().any(open) || shared.abandoned.values().any(is_pop))
            && !limit.expired()
        {
            if shared.input.is_some() {
                self.read(shared, limit, false);
            } else {
                MutexGuard::unlocked(shared, || std::thread::sleep(SETTLE_SLICE));
            }
        }
    }

    /// Says goodbye, and gives the server a moment to show that it heard by closing.
    pub fn leave(&self) {
        let mut shared = self.shared.lock();
        let limit = Deadline::after(GRACE);
        self.settle_pops(&mut shared, limit);
        let was_open = shared.ended.is_none();
        shared.end(cancelled());
        if !was_open {
            return;
        }
        shared.output.raw(&Message::Leave.encode(NO_ID));
        loop {
            self.flush(&mut shared);
            if shared.output.is_empty() {
                let await_close = || sys::hang_ups::wait(self.socket.as_fd(), limit);
                MutexGuard::unlocked(&mut shared, await_close);
                break;
            }
            let has_room = || wait_ready(&self.socket, PollFlags::POLLOUT, limit, None).is_ok();
            if !MutexGuard::unlocked(&mut shared, has_room) {
                break;
            }
        }
        hang_up(&self.socket);
    }
}

impl Shared {
    fn awaits_replies(&self) -> bool {
        !(self.calls.is_empty() && self.abandoned.is_empty())
    }

    fn slot(&mut self, id: u32) -> Option<&mut Slot> {
        self.calls.iter_mut().find(|slot| slot.id == id)
    }

    fn open_slot(&mut self) -> u32 {
        loop {
            // The ids wrap around, and a wait can outlast that.
            let id = self.last_id.wrapping_add(1);
            self.last_id = id;
            if id != NO_ID && self.slot(id).is_none() && !self.abandoned.contains_key(&id) {
                self.calls.push(Slot { id, popping: false, outcome: None, waker: None });
                return id;
            }
        }
    }

    fn deliver(&mut self, id: u32, outcome: Result<Reply>) {
        if self.first_loss.is_none() {
            self.first_loss = match &outcome {
                Err(error) if error.kind == Kind::PeerLost => Some(error.message.clone()),
                Ok(Reply::Events { events, .. }) => {
                    events.iter().find(|event| event.kind.is_loss()).map(|event| event.why.clone())
                }
                _ => None,
            };
        }
        if let Some(slot) = self.slot(id) {
            slot.outcome = Some(outcome);
            return slot.wake();
        }
        match (self.abandoned.remove(&id), outcome) {
            (Some(Abandoned::Round(round)), outcome) => round.settle(outcome),
            (Some(Abandoned::Pop(name)), Ok(Reply::Value(item))) => {
                let push = Request::QueuePush { name: &name, value: &item, front: true };
                self.output.raw(&Message::Call(push, None).encode(NO_ID));
            }
            _ => {}
        }
    }

    /// If nobody is reading, wakes a call that can.
    fn hand_on(&self) {
        let sleeper = |slot: &&Slot| slot.outcome.is_none() && slot.waker.is_some();
        if let Some(slot) = self.calls.iter().find(sleeper).filter(|_| self.input.is_some()) {
            slot.wake();
        }
    }

    fn end(&mut self, why: Error) {
        self.ended = Some(why);
        self.abandoned.clear();
        self.calls.iter().for_each(Slot::wake);
    }
}
