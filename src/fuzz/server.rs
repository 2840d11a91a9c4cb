//! A store with three clients and no sockets, for the targets that feed a server.

use std::time::Duration;

use super::{WHOLE, parts, piece_len};
use crate::net::Output;
use crate::net::Token;
use crate::store::Limits;
use crate::store::state::{Action, ClientId, Settings, State};
use crate::store::wire::native::NO_ID;
use crate::store::wire::{self, Context, Flow, Protocol};
use crate::sys::clock::Instant;

pub const CLIENTS: usize = 3;

/// Small enough for a short input to reach.
pub fn limits() -> Limits {
    Limits { max_key: 32, max_value: 256, max_memory: 4096, ..Limits::default() }
}

struct Connection {
    client: ClientId,
    protocol: Option<Box<dyn Protocol>>,
    input: Vec<u8>,
    output: Output,
}

pub struct Server {
    state: State,
    token: Option<Token>,
    now: Instant,
    connections: [Option<Connection>; CLIENTS],
    /// All that was sent on each connection that has ended.
    sent: Vec<Vec<u8>>,
}

impl Server {
    pub fn new(settings: Settings, token: Option<Token>) -> Self {
        let state = State::new(Settings { limits: limits(), ..settings });
        Self { state, token, now: Instant::now(), connections: Default::default(), sent: vec![] }
    }

    pub fn connect(&mut self, slot: usize) {
        let client = self.state.connect(self.now);
        self.connections[slot] =
            Some(Connection { client, protocol: None, input: vec![], output: Output::default() });
    }

    pub fn send(&mut self, slot: usize, bytes: &[u8]) {
        let Some(connection) = &mut self.connections[slot] else { return };
        self.state.heard(connection.client);
        connection.input.extend_from_slice(bytes);
        while let Some(Connection { client, protocol, input, output }) = &mut self.connections[slot]
            && let Some(&first_byte) = input.first()
        {
            *protocol = protocol.take().or_else(|| wire::detect(first_byte, self.token.as_ref()));
            let (state, client, now) = (&mut self.state, *client, self.now);
            let mut context =
                Context { state, client, output, now, crowded: false, hung_up: false };
            match protocol.as_mut().map(|protocol| protocol.receive(input, &mut context)) {
                Some(Flow::Consumed(len)) => {
                    assert!((1..=input.len()).contains(&len));
                    input.drain(..len);
                }
                Some(Flow::Incomplete) => break,
                Some(Flow::Close) | None => output.finish(),
            }
            self.settle();
        }
    }

    fn close(&mut self, slot: usize) {
        if let Some(mut connection) = self.connections[slot].take() {
            self.sent.push(connection.output.take());
            self.state.disconnect(connection.client, self.now);
        }
    }

    fn settle(&mut self) {
        loop {
            while let Some(action) = self.state.next_action() {
                self.carry_out(action);
            }
            let is_over = |connection: &Connection| connection.output.is_finished();
            match self.connections.iter().position(|slot| slot.as_ref().is_some_and(is_over)) {
                Some(slot) => self.close(slot),
                None => return,
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        let (client, id, outcome) = match action {
            Action::Answer { client, id, outcome } => (client, Some(id), outcome),
            Action::Alert { client, why } => (client, Some(NO_ID), Err(why)),
            Action::Close { client, why } => (client, None, Err(why)),
            Action::Passed(_) => unreachable!("no relay is connected"),
            Action::Event { event, .. } => return super::assert_printable(&event.why),
        };
        let found = self.connections.iter_mut().flatten().find(|each| each.client == client);
        let Some(Connection { protocol, output, .. }) = found else { return };
        match (protocol, id, outcome) {
            (Some(protocol), Some(id), outcome) => protocol.answer(id, outcome, output),
            (Some(protocol), None, Err(why)) => protocol.farewell(&why, output),
            _ => {}
        }
        if id.is_none() {
            output.finish();
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.state.advance(self.now);
        self.settle();
    }

    /// Closes every connection, checks that nothing is left to do, and returns what each was sent.
    pub fn finish(mut self) -> Vec<Vec<u8>> {
        for slot in 0..CLIENTS {
            self.close(slot);
            self.settle();
        }
        self.wait(60);
        assert_eq!(self.state.next_timer(), None);
        self.sent
    }
}

/// The first byte gives the settings. Then come turns, parted by `@@`: a byte that says who does
/// what, and the bytes that this client sends. A client that has no connection makes one, and opens
/// with its `greeting`. Returns what each connection was sent, which must not depend on how its
/// bytes were cut.
pub fn play(input: &[u8], greeting: impl Fn(usize) -> Vec<u8>) -> Vec<Vec<u8>> {
    let Some((flags, turns)) = input.split_first() else { return Vec::new() };
    let [supervised, restart_ranks] = [1, 2].map(|flag| flags & flag != 0);
    let settings =
        Settings { world_size: CLIENTS as u32, supervised, restart_ranks, ..Settings::default() };
    let [whole, cut] = [WHOLE, piece_len(input)].map(|piece_len| {
        let mut server = Server::new(settings, None);
        for (who, bytes) in parts(turns).filter_map(<[u8]>::split_first) {
            let slot = usize::from(who & 3) % CLIENTS;
            match who >> 2 & 3 {
                1 => server.close(slot),
                2 => server.wait(6),
                3 => server.wait(100),
                _ => {}
            }
            server.settle();
            if server.connections[slot].is_none() {
                server.connect(slot);
                server.send(slot, &greeting(slot));
            }
            bytes.chunks(piece_len).for_each(|piece| server.send(slot, piece));
        }
        server.finish()
    });
    assert_eq!(whole, cut);
    whole
}
