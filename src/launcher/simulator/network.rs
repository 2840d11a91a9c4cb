//! Connections as TCP gives them: in order, late, and held up for as long as a partition lasts.

use std::time::Duration;

use super::scenario::{SECOND, up_to};
use super::world::{Step, World};
use crate::launcher::machines::message::{Greeting, Incoming, Note, Order, Welcome};
use crate::launcher::machines::{Event, agent, coordinator};
use crate::{Error, Kind};

#[derive(Debug)]
pub enum Packet {
    Greeting(Greeting),
    Welcome(Welcome),
    Refusal(Error),
    Note(Incoming<Note>),
    Order(Incoming<Order>),
}

impl Packet {
    pub fn is_a_farewell(&self) -> bool {
        matches!(
            self,
            Self::Note(Incoming::Message(Note::GivingUp, _))
                | Self::Order(Incoming::Message(Order::Excluded(_), _))
        )
    }

    fn is_the_end(&self) -> bool {
        matches!(self, Self::Note(Incoming::Closed(_)) | Self::Order(Incoming::Closed(_)))
    }
}

/// One direction of a connection.
#[derive(Default)]
pub struct Direction {
    last_arrival: Duration,
    /// The sender has closed its end.
    pub is_closed: bool,
}

/// Between node 0 and `node`. Its index is its id.
#[derive(Default)]
pub struct Connection {
    pub node: usize,
    pub is_welcomed: bool,
    /// To node 0, and from it.
    pub directions: [Direction; 2],
}

pub const UP: usize = 0;
pub const DOWN: usize = 1;

#[derive(Debug)]
pub struct InFlight {
    pub connection: usize,
    pub direction: usize,
    /// A partition has held it in the sender's kernel, which drops it if the sender closes.
    pub was_held: bool,
    pub packet: Packet,
}

impl Direction {
    pub fn arrival(&mut self, now: Duration, delay: Duration, blocked_until: Duration) -> Duration {
        self.last_arrival = self.last_arrival.max(now.max(blocked_until) + delay);
        self.last_arrival
    }
}

impl World {
    pub fn connections_of(&self, node: usize) -> Vec<usize> {
        let all = 1..self.connections.len();
        all.filter(|id| node == 0 || self.connections[*id].node == node).collect()
    }

    pub fn call(&mut self, node: usize) {
        let id = self.connections.len();
        self.connections.push(Connection { node, ..Connection::default() });
        self.hosts[node].connection = Some(id);
        self.send(id, UP, Packet::Greeting(self.greeting(node)));
    }

    pub fn send(&mut self, connection: usize, direction: usize, packet: Packet) {
        let delay = up_to(&mut self.rng, self.scenario.longest_delay);
        let Connection { node, directions, .. } = &mut self.connections[connection];
        let blocked_until = [0, *node].map(|end| self.hosts[end].blocked_until[direction]);
        let blocked_until = blocked_until[0].max(blocked_until[1]);
        if !directions[direction].is_closed {
            let time = directions[direction].arrival(self.now, delay, blocked_until) - self.now;
            let to = if direction == UP { 0 } else { *node };
            let was_held = blocked_until > self.now && !packet.is_the_end();
            self.after(
                time,
                to,
                Step::Arrives(InFlight { connection, direction, was_held, packet }),
            );
        }
    }

    pub fn close(&mut self, connection: usize, direction: usize) {
        let why = "the connection closed".to_owned();
        let end = match direction {
            UP => Packet::Note(Incoming::Closed(why)),
            _ => Packet::Order(Incoming::Closed(why)),
        };
        self.send(connection, direction, end);
        self.connections[connection].directions[direction].is_closed = true;
    }

    pub fn is_dropped(&self, it: &InFlight) -> bool {
        it.was_held && self.connections[it.connection].directions[it.direction].is_closed
    }

    pub fn receive(&mut self, node: usize, InFlight { connection, packet, .. }: InFlight) {
        use {agent::Event as A, coordinator::Event as C};
        let id = connection as coordinator::ConnectionId;
        let is_current = self.hosts[node].connection == Some(connection);
        let is_welcomed = &mut self.connections[connection].is_welcomed;
        let event = match packet {
            Packet::Greeting(greeting) => Event::Coordinator(C::Greeted(id, greeting)),
            Packet::Note(note) => Event::Coordinator(C::Arrived(id, note)),
            _ if !is_current => return,
            Packet::Welcome(welcome) => {
                *is_welcomed = true;
                Event::Agent(A::Welcomed(welcome))
            }
            Packet::Order(order) if *is_welcomed => Event::Agent(A::Arrived(order)),
            Packet::Order(_) | Packet::Refusal(_) => {
                let is_final =
                    matches!(packet, Packet::Refusal(it) if it.kind != Kind::Unreachable);
                self.hosts[node].connection = None;
                self.after(SECOND / 2, node, Step::Call);
                Event::Agent(A::CallFailed { why: "refused".to_owned(), is_final })
            }
        };
        self.drive(node, Some(event));
    }
}
