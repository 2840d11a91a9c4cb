//! Stands in for the server on another node. Clients cannot tell the two apart.
//!
//! It watches their heartbeats, and passes the rest on in packets, which its owner carries to the
//! server and back. The owner's loop watches one descriptor and one timer. Nothing here waits.

pub(crate) mod client;
mod cutter;
pub(crate) mod rounds;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use nix::sys::epoll::EpollFlags;

use self::client::Client;
use self::rounds::{Released, Rounds};
use super::request::Collective;
use super::server::{ServerOptions, listen};
use super::state::{CHECKS_PER_TIMEOUT, SILENT_CHECKS_BORNE};
use super::wire::native::SERVICE;
use super::wire::streams::{Arrival, Entry, Packet, Stream, Streams};
use crate::net::{Listener, Poller, Spare, stream};
use crate::sys::clock::Instant;
use crate::{Deadline, Error, Result};

/// The poller's key for the first listener. Those below it are streams.
const LISTENERS: u64 = 1 << 32;
const READ_LEN: usize = 128 << 10;
const SENT_IN_A_TURN: usize = 1 << 20;
const ACCEPTS_IN_A_TURN: usize = 256;

struct Connection {
    client: Client,
    /// `None` once the client has gone, while its last bytes wait for the link.
    socket: Option<OwnedFd>,
    interest: EpollFlags,
    is_held: bool,
    /// The next look at its heartbeat.
    check_at: Option<Instant>,
}

pub struct Relay {
    pub address: SocketAddr,
    poller: Poller,
    listeners: Vec<Listener>,
    spare: Spare,
    connections: BTreeMap<Stream, Connection>,
    last_stream: Stream,
    /// Connections whose buffers have changed in this turn.
    touched: BTreeSet<Stream>,
    checks: BTreeSet<(Instant, Stream)>,
    rounds: Rounds,
    streams: Streams,
    scratch: Vec<u8>,
}

impl Relay {
    /// For the `ranks` of one node, in one generation. The server must have a token.
    pub fn start(address: SocketAddr, node: u32, ranks: u32, generation: u64) -> Result<Self> {
        let (listeners, address) = listen(&address.into(), &ServerOptions::default())?;
        let poller = Poller::new()?;
        for (key, listener) in (LISTENERS..).zip(&listeners) {
            poller.add(listener, key, EpollFlags::EPOLLIN | EpollFlags::EPOLLET)?;
        }
        Ok(Self {
            address,
            poller,
            listeners,
            spare: Spare::new()?,
            connections: BTreeMap::new(),
            last_stream: 0,
            touched: BTreeSet::new(),
            checks: BTreeSet::new(),
            rounds: Rounds::new(node, ranks),
            streams: Streams::new(generation),
            scratch: Vec::new(),
        })
    }

    pub fn next_timer(&self) -> Deadline {
        let own = [self.checks.first().map(|(due, _)| *due), self.rounds.next_timer()];
        let timers = own.into_iter().chain(self.listeners.iter().map(Listener::next_timer));
        timers.flatten().min().map_or(Deadline::Never, Deadline::At)
    }

    /// Serves the sockets and the timers. Returns why a client could not be accepted.
    pub fn advance(&mut self) -> Option<Error> {
        let now = Instant::now();
        for (key, events) in self.poller.wait(Deadline::EXPIRED) {
            match key.checked_sub(LISTENERS) {
                Some(index) => self.listeners[index as usize].note_readable(),
                None => self.read(key as Stream, events, now),
            }
        }
        self.rounds.advance(now);
        self.check_heartbeats(now);
        (0..self.listeners.len()).fold(None, |failure, index| self.accept(index).or(failure))
    }

    fn accept(&mut self, index: usize) -> Option<Error> {
        let explain = |cause, _| Error::system("the launcher cannot accept a store client", cause);
        let (now, spare, mut failure) = (Instant::now(), &mut self.spare, None);
        for taken in self.listeners[index].accept(now, ACCEPTS_IN_A_TURN, spare, &SERVICE, explain)
        {
            failure = taken.and_then(|(socket, _)| self.adopt(socket, now)).err().or(failure);
        }
        failure
    }

    fn adopt(&mut self, socket: OwnedFd, now: Instant) -> Result<()> {
        // The numbers wrap around, and a connection can outlast that.
        let mut numbers = (1..).map(|step| self.last_stream.wrapping_add(step));
        let stream = numbers.find(|it| !self.connections.contains_key(it)).unwrap_or_default();
        self.last_stream = stream;
        let (client, interest) = (Client::new(stream), EpollFlags::EPOLLIN);
        self.poller.add(&socket, stream.into(), interest)?;
        let socket = Some(socket);
        let connection = Connection { client, socket, interest, is_held: false, check_at: None };
        self.connections.insert(stream, connection);
        self.streams.send(&Entry::Open(stream));
        self.read(stream, interest, now);
        Ok(())
    }

    fn read(&mut self, stream: Stream, events: EpollFlags, now: Instant) {
        let Some(Connection { client, socket: slot, .. }) = self.connections.get_mut(&stream)
        else {
            return;
        };
        self.touched.insert(stream);
        self.scratch.resize(READ_LEN, 0);
        // What a client leaves behind is read at once, to come before the news of its exit.
        let has_gone = events.intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
        while let Some(socket) = slot.as_ref().filter(|_| has_gone || client.takes_requests()) {
            match stream::recv(socket, &mut self.scratch) {
                Ok(len @ 1..) => {
                    let bytes = Bytes::copy_from_slice(&self.scratch[..len]);
                    client.hear_client(bytes, &mut self.rounds, now);
                }
                Err(it) if matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    break;
                }
                _ => {
                    self.poller.remove(socket);
                    *slot = None;
                    // Its array stays in the node's part for as long as the server counts it in.
                    self.rounds.release_for(stream);
                }
            }
            if !has_gone {
                break;
            }
        }
    }

    /// As the server does, it counts looks and not time, and so spares a job that was suspended.
    fn check_heartbeats(&mut self, now: Instant) {
        while let Some(&(_, stream)) = self.checks.first().filter(|(due, _)| *due <= now) {
            self.checks.pop_first();
            let Some(Connection { client, .. }) = self.connections.get_mut(&stream) else {
                continue;
            };
            // While it is not read from, its heartbeats and pings are not either. Then only
            // replies that it leaves unread count against it.
            if client.takes_requests() || !client.to_client.is_empty() {
                client.silent_checks += 1;
            } else {
                client.show_life();
                self.touched.insert(stream);
            }
            match client.silent_checks > SILENT_CHECKS_BORNE {
                true => self.streams.send(&Entry::Silent(stream)),
                false => self.plan_check(stream, now),
            }
        }
    }

    fn plan_check(&mut self, stream: Stream, now: Instant) {
        if let Some(Connection { client, check_at, .. }) = self.connections.get_mut(&stream) {
            let interval = client.heartbeat_timeout.map(|timeout| timeout / CHECKS_PER_TIMEOUT);
            *check_at = interval.and_then(|interval| now.checked_add(interval));
            self.checks.extend(check_at.map(|due| (due, stream)));
        }
    }

    /// Takes a packet from the server.
    pub fn receive(&mut self, packet: &Bytes) -> Result<()> {
        for entry in self.streams.receive(packet)? {
            match entry {
                Entry::Data(streams, bytes) => {
                    for stream in streams {
                        if let Some(Connection { client, .. }) = self.connections.get_mut(&stream) {
                            client.hear_server(bytes.clone(), &mut self.rounds);
                            self.touched.insert(stream);
                        }
                    }
                }
                Entry::Passed(calls) => {
                    for (stream, id) in calls {
                        if let Some(Connection { client, .. }) = self.connections.get_mut(&stream) {
                            client.pass_barrier(id, &mut self.rounds);
                            self.touched.insert(stream);
                        }
                    }
                }
                Entry::Admitted { stream, job, heartbeat_timeout } => {
                    if let Some(Connection { client, .. }) = self.connections.get_mut(&stream) {
                        (client.job, client.heartbeat_timeout) = (Some(job), heartbeat_timeout);
                        self.plan_check(stream, Instant::now());
                    }
                }
                Entry::Close(stream) => {
                    if let Some(Connection { client, .. }) = self.connections.get_mut(&stream) {
                        client.to_client.finish();
                        self.rounds.forget(stream);
                        self.touched.insert(stream);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Ends a turn: writes to the clients, and returns the packets for the server.
    pub fn flush(&mut self) -> Vec<Packet> {
        for released in std::mem::take(&mut self.rounds.released) {
            match released {
                Released::Bytes(stream, bytes) => self.queue(stream, &bytes),
                Released::Challenge(stream, it) => {
                    self.streams.send(&Entry::Challenged(stream, it))
                }
                Released::Arrivals(name, collective, all) => {
                    self.send_arrivals(name, collective, all)
                }
            }
        }
        self.take_turns();
        std::mem::take(&mut self.touched).into_iter().for_each(|stream| self.write(stream));
        self.streams.take_packets()
    }

    fn queue(&mut self, stream: Stream, bytes: &Bytes) {
        if let Some(Connection { client, .. }) = self.connections.get_mut(&stream) {
            client.to_server.shared(bytes);
            self.streams.note_ready(stream);
        }
    }

    fn take_turns(&mut self) {
        self.touched.extend(
            self.streams.take_turns(&mut self.connections, |connections, stream| {
                Some(&mut connections.get_mut(&stream)?.client.to_server)
            }),
        );
    }

    fn send_arrivals(&mut self, name: Bytes, collective: Collective, arrivals: Vec<Arrival>) {
        self.take_turns();
        let is_next = |it: &Arrival| {
            self.connections.get(&it.stream).is_some_and(|it| it.client.to_server.is_empty())
        };
        match arrivals.iter().all(is_next) {
            true => self.streams.send(&Entry::Arrivals(name, collective, arrivals)),
            false => arrivals
                .into_iter()
                .for_each(|it| self.queue(it.stream, &it.frame(&name, collective).into())),
        }
    }

    fn write(&mut self, stream: Stream) {
        let Some(Connection { client, socket, interest, is_held, check_at }) =
            self.connections.get_mut(&stream)
        else {
            return;
        };
        let is_closed = client.to_client.is_finished();
        match socket.as_ref().map(|it| client.to_client.flush_about(SENT_IN_A_TURN, it)) {
            // It has made room, so it is alive.
            Some(Ok(1..)) if interest.contains(EpollFlags::EPOLLOUT) => client.silent_checks = 0,
            Some(Ok(_)) => {}
            // Reading finds out about a failure too, after it has taken in the last requests.
            _ => client.to_client.clear(),
        }
        let has_gone = socket.is_none() && client.to_server.is_empty();
        if has_gone || is_closed && client.to_client.is_empty() {
            socket.iter().for_each(|socket| self.poller.remove(socket));
            check_at.map(|due| self.checks.remove(&(due, stream)));
            self.connections.remove(&stream);
            self.rounds.forget(stream);
            return self.streams.send(&Entry::Close(stream));
        }
        if *is_held != client.is_far_behind() {
            *is_held = !*is_held;
            self.streams.send(&Entry::Hold(stream, *is_held));
        }
        let mut wanted = EpollFlags::empty();
        wanted.set(EpollFlags::EPOLLIN, client.takes_requests());
        wanted.set(EpollFlags::EPOLLOUT, !client.to_client.is_empty());
        if let Some(socket) = socket.as_ref().filter(|_| wanted != *interest) {
            *interest = wanted;
            self.poller.change(socket, stream.into(), wanted);
        }
    }

    /// Tells the clients why the server is out of reach for good.
    pub fn end(mut self, why: &Error) {
        for Connection { client, socket, .. } in self.connections.values_mut() {
            client.say_farewell(why);
            let _ = socket.as_ref().map(|socket| client.to_client.flush(socket));
        }
    }
}

/// Readable when there is work for `advance`.
impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
