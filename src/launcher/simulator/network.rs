//! Connections as TCP gives them: in order, late, and held up by a partition for up to twice its
//! length. And the links over them, as the driver keeps them.

use std::convert::Infallible;
use std::time::Duration;

use super::elastic::{FromRank, Wake};
use super::scenario::{SECOND, up_to};
use super::world::{Step, World};
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::{Incoming, Note, Order, Welcome};
use crate::launcher::machines::sequence::Sequence;
use crate::launcher::machines::timers::{handshake_time, interval_for};
use crate::launcher::machines::{Event, agent, coordinator};
use crate::{Error, Kind};

#[derive(Clone, Debug)]
pub enum Payload {
    Note(Incoming<Note>),
    Order(Incoming<Order>),
    /// With the rank's pid, and its generation.
    FromRank(i32, u64, FromRank),
    ToRank(i32, Wake),
}

impl Payload {
    /// News of the link itself, which is the same in both directions.
    fn of(direction: usize, news: Incoming<Infallible>) -> Self {
        fn of_type<M>(news: Incoming<Infallible>) -> Incoming<M> {
            match news {
                Incoming::Bytes => Incoming::Bytes,
                Incoming::Connected => Incoming::Connected,
                Incoming::Broken { why, was_closed } => Incoming::Broken { why, was_closed },
                Incoming::Closed(why) => Incoming::Closed(why),
            }
        }
        if direction == UP { Self::Note(of_type(news)) } else { Self::Order(of_type(news)) }
    }

    fn is_a_farewell(&self) -> bool {
        matches!(
            self,
            Self::Note(Incoming::Message(Note::GivingUp, _))
                | Self::Order(Incoming::Message(Order::Excluded(_), _))
        )
    }
}

#[derive(Debug)]
pub enum Packet {
    Greeting(Greeting),
    Welcome(Welcome),
    Refusal(Error),
    Frame { number: u64, received: u64, payload: Payload },
    End { was_closed: bool },
}

/// One direction of a connection.
#[derive(Default)]
pub struct Direction {
    last_arrival: Duration,
    /// The sender has closed its end.
    is_closed: bool,
    /// What is on its way is lost.
    is_cut: bool,
}

/// Between node 0 and `node`. Its index is its id.
#[derive(Default)]
pub struct Connection {
    pub node: usize,
    /// The link that node 0 has taken it for.
    link: usize,
    /// To node 0, and from it.
    directions: [Direction; 2],
}

/// One end of a link.
#[derive(Default)]
pub struct LinkEnd {
    connection: Option<usize>,
    sequence: Sequence<Payload>,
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

impl World {
    /// An agent's end sends up, and is known by its node. Node 0's send down.
    fn end_of(&mut self, link: usize, direction: usize) -> Option<&mut LinkEnd> {
        self.links.get_mut(&(direction, link))
    }

    /// Each with its direction.
    pub fn links_of(&self, node: usize) -> Vec<(usize, usize)> {
        let keys = if node == 0 { (DOWN, 0)..=(DOWN, usize::MAX) } else { (UP, node)..=(UP, node) };
        self.links.range(keys).map(|(key, _)| *key).collect()
    }

    fn blocked_until(&self, node: usize, direction: usize) -> Duration {
        self.hosts[0].blocked_until[direction].max(self.hosts[node].blocked_until[direction])
    }

    pub fn is_cut_off(&self, node: usize) -> bool {
        node > 0
            && [UP, DOWN].iter().any(|direction| self.blocked_until(node, *direction) > self.now)
    }

    pub fn call(&mut self, node: usize) {
        let timeout = self.scenario.node_timeout;
        if self.hosts[node].has_hung_up {
            return;
        }
        if self.is_cut_off(node) {
            return self.after(interval_for(timeout), node, Step::Call);
        }
        let id = self.connections.len();
        self.connections.push(Connection { node, ..Connection::default() });
        self.hosts[node].call = Some(id);
        let is_returning = self.hosts[node].was_welcomed;
        self.transmit(id, UP, Packet::Greeting(Greeting { is_returning, ..self.greeting(node) }));
        self.after(handshake_time(timeout), node, Step::GiveUpCall(id));
    }

    pub fn give_up_call(&mut self, node: usize, call: usize) {
        if self.hosts[node].call.take_if(|it| *it == call).is_some() {
            self.close(call, UP, false);
            let pause = up_to(&mut self.rng, SECOND / 5);
            self.after(pause, node, Step::Call);
        }
    }

    pub fn transmit(&mut self, connection: usize, direction: usize, packet: Packet) {
        let node = self.connections[connection].node;
        let blocked_for = [direction, 1 - direction].map(|it| self.blocked_until(node, it));
        let blocked_for = blocked_for.map(|until| until.saturating_sub(self.now));
        let back_off = up_to(&mut self.rng, blocked_for[0].min(blocked_for[1]));
        let time = blocked_for[0] + back_off + up_to(&mut self.rng, self.scenario.longest_delay);
        let way = &mut self.connections[connection].directions[direction];
        if !way.is_closed {
            way.last_arrival = way.last_arrival.max(self.now + time);
            let (time, to) = (way.last_arrival - self.now, if direction == UP { 0 } else { node });
            let was_held = !blocked_for[0].is_zero() && !matches!(packet, Packet::End { .. });
            self.after(
                time,
                to,
                Step::Arrives(InFlight { connection, direction, was_held, packet }),
            );
        }
    }

    fn close(&mut self, connection: usize, direction: usize, was_closed: bool) {
        self.transmit(connection, direction, Packet::End { was_closed });
        self.connections[connection].directions[direction].is_closed = true;
    }

    /// Something on the way ends the connection for both.
    pub fn cut(&mut self, link: usize, direction: usize, was_closed: bool) {
        let Some(id) = self.end_of(link, direction).and_then(|end| end.connection) else { return };
        self.connections[id].directions.iter_mut().for_each(|way| way.is_cut = true);
        [UP, DOWN].into_iter().for_each(|direction| self.close(id, direction, was_closed));
    }

    pub fn send(&mut self, link: usize, direction: usize, payload: Payload) {
        self.farewells_unread += i32::from(payload.is_a_farewell());
        let Some(LinkEnd { connection, sequence }) = self.end_of(link, direction) else { return };
        let (number, received) = (sequence.next_number(), sequence.received);
        sequence.push(payload.clone());
        if let Some(id) = *connection {
            self.transmit(id, direction, Packet::Frame { number, received, payload });
        }
    }

    /// With no goodbye if its process was killed.
    pub fn end_link(&mut self, link: usize, direction: usize, says_goodbye: bool) {
        if says_goodbye {
            self.send(
                link,
                direction,
                Payload::of(direction, Incoming::Closed("it has ended".to_owned())),
            );
        }
        let end = self.links.remove(&(direction, link));
        end.and_then(|end| end.connection).inspect(|id| self.close(*id, direction, true));
    }

    pub fn hang_up(&mut self, node: usize, says_goodbye: bool) {
        self.hosts[node].has_hung_up = true;
        self.hosts[node].call.inspect(|call| self.give_up_call(node, *call));
        self.end_link(node, UP, says_goodbye);
    }

    pub fn welcome(&mut self, call: usize, link: usize, welcome: Welcome) {
        if call == link || !self.connections[call].directions[UP].is_closed {
            self.connections[call].link = link;
            self.transmit(call, DOWN, Packet::Welcome(welcome));
            self.connect(link, DOWN, call);
        }
    }

    fn connect(&mut self, link: usize, direction: usize, id: usize) {
        let end = self.links.entry((direction, link)).or_default();
        let (old, received) = (end.connection.replace(id), end.sequence.received);
        let repeats: Vec<_> =
            end.sequence.to_repeat().map(|(number, it)| (number, it.clone())).collect();
        old.inspect(|old| self.close(*old, direction, false));
        for (number, payload) in repeats {
            self.transmit(id, direction, Packet::Frame { number, received, payload });
        }
        self.deliver(link, Payload::of(1 - direction, Incoming::Connected));
    }

    pub fn is_dropped(&mut self, it: &InFlight) -> bool {
        let way = &mut self.connections[it.connection].directions[it.direction];
        way.is_cut |= it.was_held && way.is_closed;
        way.is_cut && !matches!(it.packet, Packet::End { .. })
    }

    pub fn receive(
        &mut self,
        node: usize,
        InFlight { connection, direction, packet, .. }: InFlight,
    ) {
        let link = if direction == UP { self.connections[connection].link } else { node };
        let is_call = direction == DOWN && self.hosts[node].call == Some(connection);
        let end = self.end_of(link, 1 - direction).filter(|end| end.connection == Some(connection));
        match (packet, end) {
            (Packet::Greeting(greeting), _) => {
                let event = coordinator::Event::Greeted(connection as u64, greeting);
                self.drive(0, Some(Event::Coordinator(event)))
            }
            (Packet::Welcome(welcome), _) if is_call => {
                (self.hosts[node].call, self.hosts[node].was_welcomed) = (None, true);
                self.connect(node, UP, connection);
                self.tell_agent(node, agent::Event::Welcomed(welcome))
            }
            (packet, _) if is_call => {
                self.give_up_call(node, connection);
                let is_final =
                    matches!(packet, Packet::Refusal(it) if it.kind != Kind::Unreachable);
                self.tell_agent(
                    node,
                    agent::Event::CallFailed { why: "refused".to_owned(), is_final },
                )
            }
            (Packet::Frame { number, received, payload }, Some(end)) => {
                let is_new = end.sequence.accept(number, received).expect("no message is lost");
                if is_new {
                    self.farewells_unread -= i32::from(payload.is_a_farewell());
                    self.deliver(link, payload)
                }
            }
            (Packet::End { was_closed }, Some(end)) => {
                end.connection = None;
                self.close(connection, 1 - direction, false);
                let broken = Incoming::Broken { why: "it broke".to_owned(), was_closed };
                self.deliver(link, Payload::of(direction, broken))
            }
            _ => {}
        }
    }

    fn deliver(&mut self, link: usize, payload: Payload) {
        match payload {
            Payload::Order(order) => self.tell_agent(link, agent::Event::Arrived(order)),
            Payload::FromRank(pid, generation, it) => {
                self.store_hears(Some(link), pid, generation, it)
            }
            Payload::ToRank(pid, wake) => self.wake_trainer(link, pid, wake),
            Payload::Note(note) => {
                let event = coordinator::Event::Arrived(link as u64, note);
                self.drive(0, Some(Event::Coordinator(event)))
            }
        }
    }
}
