//! Clients on other nodes, whose bytes come and go through their node's relay.

use std::collections::BTreeMap;
use std::mem::take;

use bytes::Bytes;

use super::Reactor;
use crate::store::request::Collective;
use crate::store::server::connection::{Connection, RelayId, Route};
use crate::store::state::{Batch, BatchedArrival, ClientId};
use crate::store::wire::native::Session;
use crate::store::wire::streams::{Arrival, Entry, Stream, Streams};
use crate::sys::clock::Instant;

/// What is unsent when a connection is closed still goes, as into a socket, up to this much.
const LAST_BYTES: usize = 256 << 10;
/// A stream is held while this much of it waits to be served.
const UNSERVED_LIMIT: usize = 256 << 10;

pub(super) struct Relay {
    streams: Streams,
    clients: BTreeMap<Stream, ClientId>,
    /// It is on the reactor's list of relays to send to.
    dirty: bool,
}

impl Reactor {
    /// Serves a relay's packet. With none, the relay has gone.
    pub fn hear_relay(&mut self, id: RelayId, packet: Option<&Bytes>) {
        let streams = Streams::new(self.options.generation);
        let new = || Box::new(Relay { streams, clients: BTreeMap::new(), dirty: false });
        self.relays.entry(id).or_insert_with(new);
        match packet.zip(self.relay(id)).map(|(packet, relay)| relay.streams.receive(packet)) {
            Some(Ok(entries)) => entries.into_iter().for_each(|entry| self.act_on(id, entry)),
            end => {
                if let Some(Err(why)) = end {
                    self.warn(format!("the store drops a node's ranks: {why}"), Instant::now());
                }
                self.close_streams(id);
                if packet.is_none() {
                    self.relays.remove(&id);
                }
            }
        }
    }

    pub(super) fn close_streams(&mut self, id: RelayId) {
        self.relays[&id].clients.clone().into_values().for_each(|client| self.close(client));
    }

    /// Whatever is done to it may leave something to send.
    fn relay(&mut self, id: RelayId) -> Option<&mut Relay> {
        let relay = self.relays.get_mut(&id)?;
        if !std::mem::replace(&mut relay.dirty, true) {
            self.dirty_relays.push(id);
        }
        Some(relay)
    }

    fn act_on(&mut self, id: RelayId, entry: Entry) {
        let client_of = |this: &Self, stream| this.relays[&id].clients.get(&stream).copied();
        match entry {
            Entry::Open(stream) if client_of(self, stream).is_none() => {
                // Nothing may be left for an old connection whose id this one takes.
                self.settle();
                let route =
                    Route::Relayed { relay: id, stream, is_admitted: false, is_held: false };
                let client = self.adopt(Connection::new(route, false), Instant::now());
                self.relay(id)
                    .into_iter()
                    .for_each(|it| it.clients.extend(Some(stream).zip(client)));
            }
            Entry::Challenged(stream, nonce) => {
                let session = Session::new(self.options.token.clone(), Some(nonce));
                if let Some(connection) = client_of(self, stream).and_then(|it| self.connection(it))
                {
                    connection.protocol.get_or_insert(Box::new(session));
                }
            }
            Entry::Data(streams, bytes) => {
                for stream in streams {
                    if let Some(client) = client_of(self, stream) {
                        self.digest(client, &bytes);
                        self.report_on(client);
                    }
                }
            }
            Entry::Close(stream) => {
                let Some(client) = client_of(self, stream) else { return };
                self.connection(client).into_iter().for_each(|it| it.hung_up = true);
                self.flush(client);
                self.attend(client);
            }
            Entry::Silent(stream) => {
                if let Some(client) = client_of(self, stream) {
                    self.state.fell_silent(client, self.clock.now());
                    self.carry_out_actions();
                }
            }
            Entry::Arrivals(name, collective, all) => {
                self.arrive_together(id, &name, collective, all)
            }
            _ => {}
        }
    }

    fn arrive_together(
        &mut self,
        relay: RelayId,
        name: &Bytes,
        collective: Collective,
        arrivals: Vec<Arrival>,
    ) {
        let clients = &self.relays[&relay].clients;
        let known = arrivals.into_iter().filter_map(|Arrival { stream, id, timeout }| {
            Some(BatchedArrival { client: *clients.get(&stream)?, id, stream, timeout })
        });
        let batch = Batch { relay, arrivals: known.collect(), at: self.clock.now() };
        let is_next = |it: &BatchedArrival| {
            self.connections[it.client]
                .as_ref()
                .is_some_and(|it| it.input.is_empty() && !it.scanning)
        };
        let rest = match batch.arrivals.iter().all(is_next) {
            true => self.state.arrive_together(name, collective, batch),
            false => Some(batch),
        };
        self.carry_out_actions();
        for BatchedArrival { client, id, stream, timeout } in
            rest.into_iter().flat_map(|it| it.arrivals)
        {
            self.digest(client, &Arrival { stream, id, timeout }.frame(name, collective));
            self.report_on(client);
        }
    }

    pub(super) fn tell_of_passing(&mut self, Batch { relay, arrivals, .. }: &Batch) {
        let entry = Entry::Passed(arrivals.iter().map(|it| (it.stream, it.id)).collect());
        self.relay(*relay).into_iter().for_each(|it| it.streams.send(&entry));
    }

    /// Tells a client's relay what serving its bytes has changed.
    pub(super) fn report_on(&mut self, client: ClientId) {
        let Some(Some(Connection { route, input, stalled, .. })) = self.connections.get_mut(client)
        else {
            return;
        };
        let &mut Route::Relayed { relay, stream, ref mut is_admitted, ref mut is_held } = route
        else {
            return;
        };
        let mut news = None;
        if !*is_admitted && let Some((job, timeout)) = self.state.leave_heartbeat_to_relay(client) {
            *is_admitted = true;
            news = Some(Entry::Admitted { stream, job, heartbeat_timeout: timeout });
        } else if *is_held != (*stalled && input.len() >= UNSERVED_LIMIT) {
            *is_held = !*is_held;
            news = Some(Entry::Hold(stream, *is_held));
        }
        if let Some(news) = news {
            self.relay(relay).into_iter().for_each(|it| it.streams.send(&news));
        }
    }

    pub(super) fn queue_for_relay(&mut self, id: RelayId, stream: Stream) {
        self.relay(id).into_iter().for_each(|it| it.streams.note_ready(stream));
    }

    pub(super) fn close_stream(&mut self, id: RelayId, stream: Stream, mut gone: Connection) {
        let Some(relay) = self.relay(id) else { return };
        relay.clients.remove(&stream);
        if (1..=LAST_BYTES).contains(&gone.output.len()) {
            relay.streams.send(&Entry::Data(vec![stream], gone.output.take().into()));
        }
        relay.streams.send(&Entry::Close(stream));
    }

    /// Comes last in a turn, so that all of a node's replies go in one packet.
    pub(super) fn send_to_relays(&mut self) {
        let mut packets = Vec::new();
        while !self.dirty_relays.is_empty() {
            for id in take(&mut self.dirty_relays) {
                let Some(Relay { streams, clients, .. }) =
                    self.relays.get_mut(&id).map(|it| &mut **it)
                else {
                    continue;
                };
                let served = streams.take_turns(&mut self.connections, |connections, stream| {
                    Some(&mut connections[*clients.get(&stream)?].as_mut()?.output)
                });
                let served: Vec<_> =
                    served.iter().filter_map(|it| clients.get(it).copied()).collect();
                served.into_iter().for_each(|client| self.after_sending(client));
                if let Some(relay) = self.relays.get_mut(&id) {
                    packets.extend(relay.streams.take_packets().into_iter().map(|it| (id, it)));
                    relay.dirty = false;
                }
            }
            self.settle();
        }
        if let Some(send) = self.options.to_relays.as_ref().filter(|_| !packets.is_empty()) {
            send(packets);
        }
    }
}
