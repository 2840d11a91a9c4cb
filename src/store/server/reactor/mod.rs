//! The server's thread: sockets in, state machine, sockets out.

mod relayed;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::take;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use bytes::Bytes;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};

use self::relayed::Relay;
use super::clock::RunningTime;
use super::connection::{Connection, RelayId, Route};
use super::{Notice, ServerOptions};
use crate::error::{Doing, describe};
use crate::net::{Listener, Origin, Spare, stream};
use crate::store::request::Reply;
use crate::store::state::{Action, ClientId, State};
use crate::store::wire::native::{NO_ID, SERVICE};
use crate::store::wire::{self, Context, Flow};
use crate::sys::clock::Instant;
use crate::sys::event::Event;
use crate::sys::hang_ups;
use crate::sys::spin::Spinner;
use crate::{Deadline, Error, Kind, Result};

const WAKER: usize = usize::MAX - 1;
/// The token of the first listener; the second's follows it.
const FIRST_LISTENER: usize = usize::MAX - 3;

const SCRATCH_LEN: usize = 256 << 10;
/// Work done for one connection or one listener before the others get their turn.
const READS_IN_A_TURN: usize = 8;
const SENT_IN_A_TURN: usize = 2 << 20;
const ACCEPTS_IN_A_TURN: usize = 256;
/// An unfinished request this small is never refused for want of memory.
const SMALL_INPUT: usize = 64 << 10;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// How long a stopping server goes on sending replies that it has already made.
const DRAIN_TIME: Duration = Duration::from_secs(1);

pub(super) type Command = Box<dyn FnOnce(&mut Reactor) + Send>;

pub(super) struct Reactor {
    pub state: State,
    pub clock: RunningTime,
    options: ServerOptions,
    poll: Poll,
    /// The first byte picks the protocol, so the handshake is left to the sessions in `wire`.
    listeners: Vec<Listener>,
    spare: Spare,
    warned_at: Option<Instant>,
    commands: Receiver<Command>,
    waker: Arc<Event>,
    /// By client id.
    connections: Vec<Option<Connection>>,
    connection_count: usize,
    /// The total of the connections' unserved input.
    buffered: usize,
    scratch: Vec<u8>,
    hears_of_hang_ups: bool,
    /// Connections to flush.
    dirty: VecDeque<ClientId>,
    /// These are flushed last. A reply may make this process exit, and take the server with it.
    dirty_in_this_process: VecDeque<ClientId>,
    /// Connections with more to serve, for which no event will come.
    unfinished: Vec<ClientId>,
    relays: BTreeMap<RelayId, Box<Relay>>,
    dirty_relays: Vec<RelayId>,
    stop_by: Option<Deadline>,
}

fn register(poll: &Poll, fd: BorrowedFd<'_>, token: usize) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&fd.as_raw_fd()), mio::Token(token), Interest::READABLE)
}

/// Makes room in a large request's buffer, but none beyond its end if that is known. False if there
/// is no memory for it.
fn make_room(input: &mut Vec<u8>, fresh: usize, missing: Option<usize>) -> bool {
    let missing = missing.unwrap_or(usize::MAX);
    let is_roomy = input.capacity() - input.len() >= fresh.min(missing);
    is_roomy || input.try_reserve_exact(input.len().max(fresh).min(missing)).is_ok()
}

/// Why a client could not be accepted.
fn explain(cause: &io::Error, clients: usize, state: &State) -> Error {
    if !Spare::is_needed_after(cause) {
        return Kind::System.error(format!("the store cannot accept: {}", describe(cause)));
    }
    let limit = crate::error::descriptor_limit().unwrap_or(0);
    let needed = limit + state.expected_clients().max(1) as u64;
    Kind::Limit.error(format!(
        "the store is out of file descriptors with {clients} clients: its limit is {limit} \
         (ulimit -n), and it needs at least {needed}"
    ))
}

impl Reactor {
    pub fn new(
        state: State,
        listeners: Vec<Listener>,
        options: ServerOptions,
        commands: Receiver<Command>,
        waker: Arc<Event>,
    ) -> Result<Self> {
        let poll =
            crate::sys::fd::making_above_stdio(Poll::new).doing("creating an epoll instance")?;
        let listening = (FIRST_LISTENER..).zip(listeners.iter().map(AsFd::as_fd));
        for (token, fd) in listening.chain([(WAKER, waker.as_fd())]) {
            register(&poll, fd, token).doing("watching a listener")?;
        }
        Ok(Self {
            clock: RunningTime::new(state.settings().limits.handshake_timeout),
            state,
            options,
            poll,
            listeners,
            spare: Spare::new()?,
            warned_at: None,
            commands,
            waker,
            connections: Vec::new(),
            connection_count: 0,
            buffered: 0,
            scratch: Vec::new(),
            hears_of_hang_ups: hang_ups::are_reported(),
            dirty: VecDeque::new(),
            dirty_in_this_process: VecDeque::new(),
            unfinished: Vec::new(),
            relays: BTreeMap::new(),
            dirty_relays: Vec::new(),
            stop_by: None,
        })
    }

    pub fn run(mut self) {
        self.scratch = vec![0; SCRATCH_LEN];
        let mut events = Events::with_capacity(1024);
        let spinner = Spinner::default();
        while !self.should_stop() {
            let wake_at = self.next_wake();
            // Only a client on a socket sends its next request soon enough to be worth a spin.
            let may_spin = events.iter().any(|event| event.token().0 != WAKER);
            let mut look = |timeout| match self.poll.poll(&mut events, timeout) {
                Ok(()) => !events.is_empty(),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => false,
                Err(cause) => panic!("epoll failed: {cause}"),
            };
            let glance = || look(Some(Duration::ZERO)).then_some(());
            if !may_spin || wake_at.expired() || spinner.spin(wire::SPIN, glance).is_none() {
                look(wake_at.remaining());
            }
            self.turn(&events);
        }
        for client in 0..self.connections.len() {
            if self.connection(client).is_some() {
                self.say_farewell(client, &self.state.parting_words(client));
            }
        }
        let relays: Vec<_> = self.relays.keys().copied().collect();
        relays.into_iter().for_each(|relay| self.close_streams(relay));
        self.send_to_relays();
    }

    fn should_stop(&self) -> bool {
        self.stop_by.is_some_and(|stop_by| {
            let drained = || self.connections.iter().flatten().all(|c| c.output.is_empty());
            self.connection_count == 0
                || stop_by.extended(DRAIN_TIME).expired()
                || (stop_by.expired() && drained())
        })
    }

    fn next_wake(&mut self) -> Deadline {
        let more_work = (!self.unfinished.is_empty()).then(Instant::now);
        let callers = self.listeners.iter().filter_map(Listener::next_timer).min();
        let instants = [more_work, self.clock.next_look(self.state.next_timer()), callers];
        let stop = self.stop_by.map(|by| if by.expired() { by.extended(DRAIN_TIME) } else { by });
        let timer = instants.into_iter().flatten().min().map(Deadline::At);
        timer.into_iter().chain(stop).min().unwrap_or(Deadline::Never)
    }

    fn turn(&mut self, events: &Events) {
        let mut woken = false;
        for event in events {
            match event.token().0 {
                WAKER => woken = true,
                token @ FIRST_LISTENER.. => self.listeners[token - FIRST_LISTENER].note_readable(),
                client => {
                    let Some(connection) = self.connection(client) else { continue };
                    connection.hung_up |= event.is_read_closed() || event.is_error();
                    connection.readable |= event.is_readable() || connection.hung_up;
                    self.attend(client);
                }
            }
        }
        take(&mut self.unfinished).into_iter().for_each(|client| self.attend(client));
        self.state.advance(self.clock.now());
        self.settle();
        // Only now, with no event or action left for an old connection, may its id be reused.
        for index in 0..self.listeners.len() {
            if self.listeners[index].next_timer().is_some() {
                self.accept(index, Instant::now());
            }
        }
        if woken {
            self.obey();
        }
        self.send_to_relays();
    }

    fn obey(&mut self) {
        self.waker.clear();
        while let Ok(command) = self.commands.try_recv() {
            command(self);
            self.settle();
        }
    }

    pub fn stop(&mut self, by: Deadline) {
        // An old deadline must not use up the time for draining.
        let by = by.at_least(Duration::ZERO);
        self.stop_by = Some(self.stop_by.map_or(by, |earlier| earlier.min(by)));
    }

    fn connection(&mut self, client: ClientId) -> Option<&mut Connection> {
        self.connections.get_mut(client)?.as_mut()
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        let Self { listeners, spare, state, connection_count, .. } = self;
        let explain = |cause, taken| explain(&cause, *connection_count + taken, state);
        for accepted in listeners[listener].accept(now, ACCEPTS_IN_A_TURN, spare, &SERVICE, explain)
        {
            match accepted {
                Ok((socket, origin)) => {
                    let is_ours = matches!(origin, Origin::Local(peer) if peer.pid == nix::unistd::getpid().as_raw());
                    self.adopt(Connection::new(Route::Socket(socket), is_ours), now);
                }
                Err(why) => self.warn(why.to_string(), now),
            }
        }
    }

    fn warn(&mut self, warning: String, now: Instant) {
        if self.warned_at.is_none_or(|last| now >= last + WARNING_INTERVAL) {
            self.warned_at = Some(now);
            log::warn!("{warning}");
            self.notify(&Notice::Warning(warning));
        }
    }

    fn notify(&self, notice: &Notice) {
        if let Some(observer) = &self.options.observer {
            observer(notice);
        }
    }

    fn adopt(&mut self, connection: Connection, now: Instant) -> Option<ClientId> {
        let client = self.state.connect(self.clock.now());
        if let Route::Socket(socket) = &connection.route
            && let Err(cause) = register(&self.poll, socket.as_fd(), client)
        {
            self.state.disconnect(client, self.clock.now());
            self.warn(format!("the store cannot watch a client: {}", describe(&cause)), now);
            return None;
        }
        if client >= self.connections.len() {
            self.connections.resize_with(client + 1, || None);
        }
        self.connections[client] = Some(connection);
        self.connection_count += 1;
        Some(client)
    }

    /// Serves a connection that another listener has accepted, and has read `start` from.
    pub fn take_over(&mut self, socket: OwnedFd, start: &[u8]) {
        if let Some(client) =
            self.adopt(Connection::new(Route::Socket(socket), false), Instant::now())
        {
            self.digest(client, start);
        }
    }

    /// Does what a connection is ready for.
    fn attend(&mut self, client: ClientId) {
        if self.connection(client).is_some_and(|connection| connection.awaits_writable) {
            self.flush(client);
        }
        let mut scratch = take(&mut self.scratch);
        let open = self.read(client, &mut scratch);
        self.scratch = scratch;
        if !open {
            self.flush(client);
            self.close(client);
        }
        self.settle();
    }

    /// False once the peer has gone.
    fn read(&mut self, client: ClientId, scratch: &mut [u8]) -> bool {
        if self.connection(client).is_some_and(|connection| connection.stalled) {
            self.digest(client, &[]);
            self.report_on(client);
        }
        let must_ask = !self.hears_of_hang_ups;
        for _ in 0..READS_IN_A_TURN {
            let Some(connection) = self.connection(client) else { return true };
            if let Route::Relayed { .. } = connection.route {
                return !connection.hung_up || connection.stalled;
            }
            let may_read = connection.readable && connection.takes_requests();
            let (Route::Socket(socket), true) = (&connection.route, may_read) else { return true };
            match stream::recv(socket, scratch) {
                Ok(0) => return false,
                Ok(len) => {
                    connection.hung_up |=
                        must_ask && hang_ups::wait(socket.as_fd(), Deadline::EXPIRED);
                    connection.readable = len == scratch.len() || connection.hung_up;
                    self.state.heard(client);
                    self.digest(client, &scratch[..len]);
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    connection.readable = false
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return false,
            }
        }
        self.unfinished.push(client);
        true
    }

    /// Serves what was kept from before and `fresh` behind it, and keeps what is left.
    fn digest(&mut self, client: ClientId, mut fresh: &[u8]) {
        let Some(connection) = self.connection(client) else { return };
        let mut kept = take(&mut connection.input);
        let whole = connection.protocol.as_ref().and_then(|protocol| protocol.request_len(&kept));
        self.buffered -= kept.len();
        if kept.len() > SMALL_INPUT {
            let missing = whole.and_then(|whole| whole.checked_sub(kept.len()));
            if !make_room(&mut kept, fresh.len(), missing) {
                self.serve(client, &take(&mut kept), true);
            } else if let Some(end) = missing.and_then(|missing| fresh.split_off(..missing)) {
                kept.extend_from_slice(end);
                let frame = Bytes::from(take(&mut kept));
                self.state.lend(frame.clone());
                let served = self.serve(client, &frame, false);
                self.state.lend(Bytes::new());
                if served == 0 {
                    kept = frame.into();
                }
            }
        }
        if kept.is_empty() {
            kept = fresh[self.serve(client, fresh, false)..].to_vec();
        } else {
            kept.extend_from_slice(fresh);
            let served = self.serve(client, &kept, false);
            if served > 0 {
                kept = kept[served..].to_vec();
            }
        }
        if let Some(connection) = &mut self.connections[client] {
            self.buffered += kept.len();
            connection.input = kept;
        }
    }

    /// Returns how many bytes are dealt with.
    fn serve(&mut self, client: ClientId, input: &[u8], out_of_memory: bool) -> usize {
        let now = self.clock.now();
        let mut rest = input;
        while let Some(connection) = &mut self.connections[client]
            && connection.takes_requests()
            && let Some(&first_byte) = rest.first()
        {
            let Connection { protocol, output, scanning, hung_up, .. } = connection;
            if protocol.is_none() {
                *protocol = wire::detect(first_byte, self.options.token.as_ref());
            }
            let is_full = self.buffered + rest.len() > self.state.settings().limits.max_memory;
            let (crowded, hung_up) =
                (out_of_memory || is_full && rest.len() > SMALL_INPUT, *hung_up);
            let mut context =
                Context { state: &mut self.state, client, output, now, crowded, hung_up };
            match protocol.as_mut().map(|protocol| protocol.receive(rest, &mut context)) {
                Some(Flow::Consumed(len)) => rest = &rest[len..],
                Some(Flow::Incomplete) if !crowded => break,
                _ => {
                    output.finish();
                    rest = &[];
                }
            }
            *scanning = self.state.is_scanning(client);
            self.mark_dirty(client);
            self.carry_out_actions();
        }
        input.len() - rest.len()
    }

    fn mark_dirty(&mut self, client: ClientId) {
        let Some(connection) = self.connection(client).filter(|c| !c.dirty) else { return };
        connection.dirty = true;
        if connection.in_this_process {
            self.dirty_in_this_process.push_back(client);
        } else {
            self.dirty.push_back(client);
        }
    }

    fn answer(&mut self, client: ClientId, id: u32, outcome: Result<Reply>) {
        if let Some(Some(Connection { protocol: Some(protocol), output, scanning, .. })) =
            self.connections.get_mut(client)
        {
            protocol.answer(id, outcome, output);
            *scanning = self.state.is_scanning(client);
            self.mark_dirty(client);
        }
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.state.next_action() {
            match action {
                Action::Answer { client, id, outcome } => self.answer(client, id, outcome),
                Action::Passed(batch) => self.tell_of_passing(&batch),
                Action::Alert { client, why } => self.answer(client, NO_ID, Err(why)),
                Action::Close { client, why } => {
                    self.say_farewell(client, &why);
                    self.close(client);
                }
                Action::Event { job, event } => {
                    log::debug!("{}", event.why);
                    self.notify(&Notice::Event { job, event });
                }
            }
        }
    }

    /// Carries out actions and sends replies. A send that fails closes, which makes more actions.
    fn settle(&mut self) {
        self.carry_out_actions();
        while let Some(client) =
            self.dirty.pop_front().or_else(|| self.dirty_in_this_process.pop_front())
        {
            self.flush(client);
            self.carry_out_actions();
        }
    }

    fn flush(&mut self, client: ClientId) {
        let Some(Some(connection)) = self.connections.get_mut(client) else { return };
        connection.dirty = false;
        let sent = match connection.route {
            Route::Socket(ref socket) => connection.output.flush_about(SENT_IN_A_TURN, socket),
            Route::Relayed { .. } if connection.hung_up => Err(io::ErrorKind::BrokenPipe.into()),
            Route::Relayed { relay, stream, .. } => return self.queue_for_relay(relay, stream),
        };
        if sent.as_ref().is_ok_and(|sent| *sent >= SENT_IN_A_TURN) {
            self.unfinished.push(client);
        }
        match sent {
            // A client that is taking a long reply is alive, though its heartbeats go unread.
            Ok(sent) if sent > 0 && connection.awaits_writable => self.state.heard(client),
            Ok(_) => {}
            // Its last requests may be a set and a goodbye, so it closes only once they are read.
            Err(_) => {
                let finished = connection.output.is_finished();
                connection.output = Default::default();
                if finished {
                    return self.close(client);
                }
                (connection.hung_up, connection.readable) = (true, true);
                self.unfinished.push(client);
            }
        }
        self.after_sending(client);
    }

    fn after_sending(&mut self, client: ClientId) {
        let Some(Some(connection)) = self.connections.get_mut(client) else { return };
        let waiting = !connection.output.is_empty();
        if !waiting && connection.output.is_finished() {
            return self.close(client);
        }
        if connection.stalled && !connection.must_wait() {
            self.unfinished.push(client);
        }
        if let Route::Socket(socket) = &connection.route
            && waiting != connection.awaits_writable
        {
            connection.awaits_writable = waiting;
            let interest =
                if waiting { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            let fd = socket.as_raw_fd();
            let source = &mut SourceFd(&fd);
            if self.poll.registry().reregister(source, mio::Token(client), interest).is_err() {
                self.close(client);
            }
        }
    }

    fn say_farewell(&mut self, client: ClientId, why: &Error) {
        if let Some(Connection { protocol: Some(protocol), output, route, .. }) =
            self.connection(client)
        {
            protocol.farewell(why, output);
            if let Route::Socket(socket) = route {
                let _ = output.flush(&*socket);
            }
        }
    }

    fn close(&mut self, client: ClientId) {
        let Some(connection) = self.connections.get_mut(client).and_then(Option::take) else {
            return;
        };
        self.buffered -= connection.input.len();
        match connection.route {
            Route::Relayed { relay, stream, .. } => self.close_stream(relay, stream, connection),
            // A child that the host has forked may share the socket, and closing would not end it.
            Route::Socket(socket) => {
                let _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
                let _ = socket2::SockRef::from(&socket).shutdown(std::net::Shutdown::Write);
            }
        }
        self.connection_count -= 1;
        self.state.disconnect(client, self.clock.now());
    }
}
