//! Connections as TCP gives them: in order, late, and held up by a partition for up to twice its
//! length. And the links over them, as the driver keeps them.

use core::net::{Ipv4Addr, SocketAddr};
use std::convert::Infallible;
use std::time::Duration;

use super::elastic::{FromRank, Wake};
use super::scenario::{SECOND, up_to};
use super::world::{Step, World};
use crate::launcher::machines::agent::Failure;
use crate::launcher::machines::greeting::{Call, Greeting, Purpose, Referral, Target, Welcome};
use crate::launcher::machines::message::{Incoming, Note, Order};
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
    Greeting(Box<Greeting>),
    Welcome(Welcome),
    Referral(Referral),
    Refusal(Error),
    LeftOut,
    NothingListens,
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

/// From `node`, which has called, to `callee`. Its index is its id.
#[derive(Default)]
pub struct Connection {
    pub node: usize,
    callee: usize,
    /// The link that the callee has taken it for.
    link: usize,
    /// To the callee, and from it.
    directions: [Direction; 2],
}

/// One end of a link.
#[derive(Default)]
pub struct LinkEnd {
    connection: Option<usize>,
    sequence: Sequence<Payload>,
}

/// A call that is being repeated, with the connection of its present try.
pub struct Calling {
    greeting: Greeting,
    connection: Option<usize>,
    tries: u32,
}

/// Nothing gets from the one set of hosts to the other. Each is a mask.
pub struct Barrier {
    pub from: u8,
    pub to: u8,
    pub until: Duration,
}

fn address_of(node: usize) -> SocketAddr {
    (Ipv4Addr::BROADCAST, node as u16).into()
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
    /// An agent's end sends up, and is known by its node. A coordinator's send down.
    fn end_of(&mut self, link: usize, direction: usize) -> Option<&mut LinkEnd> {
        self.links.get_mut(&(direction, link))
    }

    /// Each with its direction.
    pub fn links_of(&self, node: usize) -> Vec<(usize, usize)> {
        let own = self.links.range((UP, node)..=(UP, node));
        let others = self.hosts[node].has_welcomed.then(|| self.links.range((DOWN, 0)..));
        let others = others
            .into_iter()
            .flatten()
            .filter(|((_, id), _)| self.connections[*id].callee == node);
        own.chain(others).map(|(key, _)| *key).collect()
    }

    fn blocked_until(&self, from: usize, to: usize) -> Duration {
        let between = self.barriers.iter().filter(|it| (it.from >> from) & (it.to >> to) & 1 == 1);
        let at_the_ends =
            self.hosts[from].blocked_until[UP].max(self.hosts[to].blocked_until[DOWN]);
        between.map(|it| it.until).fold(at_the_ends, Duration::max)
    }

    pub fn is_cut_off(&self, node: usize, other: usize) -> bool {
        node != other
            && self.blocked_until(node, other).max(self.blocked_until(other, node)) > self.now
    }

    pub fn add_call(&mut self, node: usize, greeting: Greeting) {
        self.after(Duration::ZERO, node, Step::Call(greeting.call));
        self.hosts[node].calls.push(Calling { greeting, connection: None, tries: 0 });
    }

    pub fn stop_calls(&mut self, node: usize) {
        let open =
            std::mem::take(&mut self.hosts[node].calls).into_iter().filter_map(|it| it.connection);
        open.for_each(|connection| self.close(connection, UP, false));
    }

    pub fn call(&mut self, node: usize, call: Call) {
        let (timeout, id) = (self.scenario.node_timeout, self.connections.len());
        let Some(index) = self.hosts[node].calls.iter().position(|it| it.greeting.call == call)
        else {
            return;
        };
        let callee = match call.target {
            Target::Link => self.hosts[node].linked_to,
            Target::MeetingPoint(point) => point,
            Target::Voter(address) => address.port().into(),
        };
        if self.is_cut_off(node, callee) || self.hosts[callee].is_powered_off {
            let is_invitation = self.hosts[node].calls[index].greeting.purpose == Purpose::Invite;
            let time = if is_invitation { SECOND * 3 / 10 } else { interval_for(timeout) };
            return self.after(time, node, Step::Call(call));
        }
        self.connections.push(Connection { node, callee, ..Connection::default() });
        let calling = &mut self.hosts[node].calls[index];
        let greeting = Box::new(calling.greeting.clone());
        calling.connection = Some(id);
        self.transmit(id, UP, Packet::Greeting(greeting));
        self.after(handshake_time(timeout), node, Step::GiveUpCall(id));
    }

    /// Returns the call, if that connection is its present try.
    pub fn give_up_call(&mut self, node: usize, connection: usize) -> Option<Call> {
        let calling =
            self.hosts[node].calls.iter_mut().find(|it| it.connection == Some(connection))?;
        (calling.connection, calling.tries) = (None, calling.tries + 1);
        let pause = match calling.greeting.purpose {
            Purpose::Invite => SECOND * 3 / 10,
            _ => (SECOND / 200 * (1 << calling.tries.min(6))).min(SECOND / 5),
        };
        let (call, pause) = (calling.greeting.call, pause / 2 + up_to(&mut self.rng, pause / 2));
        self.close(connection, UP, false);
        self.after(pause, node, Step::Call(call));
        Some(call)
    }

    pub fn transmit(&mut self, connection: usize, direction: usize, packet: Packet) {
        let Connection { node, callee, .. } = self.connections[connection];
        let (from, to) = if direction == UP { (node, callee) } else { (callee, node) };
        let blocked_for = [(from, to), (to, from)].map(|(from, to)| self.blocked_until(from, to));
        let blocked_for = blocked_for.map(|until| until.saturating_sub(self.now));
        let back_off = up_to(&mut self.rng, blocked_for[0].min(blocked_for[1]));
        let time = blocked_for[0] + back_off + up_to(&mut self.rng, self.scenario.longest_delay);
        let way = &mut self.connections[connection].directions[direction];
        if !way.is_closed {
            way.last_arrival = way.last_arrival.max(self.now + time);
            let time = way.last_arrival - self.now;
            let was_held = !blocked_for[0].is_zero() && !matches!(packet, Packet::End { .. });
            self.after(
                time,
                to,
                Step::Arrives(InFlight { connection, direction, was_held, packet }),
            );
        }
    }

    /// A process that dies may not have sent all that it had to.
    pub fn lose_unsent(&mut self, link: usize, direction: usize) {
        if let Some(id) = self.end_of(link, direction).and_then(|end| end.connection) {
            self.connections[id].directions[direction].is_cut |= self.rng.bool();
        }
    }

    /// The host has lost its power, and says nothing.
    pub fn forget_link(&mut self, link: usize, direction: usize) {
        self.links.remove(&(direction, link));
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

    pub fn welcome(&mut self, call: usize, link: usize, welcome: Welcome) {
        if call == link || !self.connections[call].directions[UP].is_closed {
            self.connections[call].link = link;
            self.hosts[self.connections[call].callee].has_welcomed = true;
            self.transmit(call, DOWN, Packet::Welcome(welcome));
            self.connect(link, DOWN, call);
            let connected = coordinator::Event::Arrived(link as u64, Incoming::Connected);
            self.after(Duration::ZERO, self.connections[call].callee, Step::Coordinator(connected));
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
        let is_open = |it: &Calling| direction == DOWN && it.connection == Some(connection);
        let call = self.hosts[node].calls.iter().position(is_open);
        let end = self.end_of(link, 1 - direction).filter(|end| end.connection == Some(connection));
        match (packet, end) {
            (Packet::Greeting(greeting), _) => {
                self.drive(node, Some(Event::Greeted(connection as u64, greeting)))
            }
            (Packet::Welcome(welcome), _) if call.is_some() => {
                let calling = self.hosts[node].calls.remove(call.unwrap());
                self.take_link(node, connection, calling.greeting.call, welcome)
            }
            (packet, _) if call.is_some() => {
                let (call, why) = (self.give_up_call(node, connection).unwrap(), "no".to_owned());
                let failure = match packet {
                    Packet::Refusal(it) if it.kind != Kind::Unreachable => {
                        Failure::Refused(it.to_string())
                    }
                    Packet::Referral(referral) => Failure::Referred(referral),
                    Packet::LeftOut => Failure::LeftOut,
                    Packet::NothingListens => Failure::NothingListens(why),
                    _ => Failure::Unanswered(why),
                };
                self.tell_agent(node, agent::Event::CallFailed(call, failure))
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

    fn take_link(&mut self, node: usize, connection: usize, call: Call, welcome: Welcome) {
        self.hosts[node].is_listening |= welcome.is_elastic;
        if !self.hosts[node].node.as_ref().is_some_and(|it| it.awaits(call)) {
            return self.close(connection, UP, true);
        }
        let (callee, is_new) =
            (self.connections[connection].callee, !self.links.contains_key(&(UP, node)));
        (self.hosts[node].linked_to, self.hosts[node].was_welcomed) = (callee, true);
        self.connect(node, UP, connection);
        if is_new && welcome.is_elastic {
            let note = Note::Listening { own: address_of(node), coordinator: address_of(callee) };
            self.send(node, UP, Payload::Note(Incoming::Message(note, self.clock(node))));
        }
        self.tell_agent(node, agent::Event::Welcomed(welcome));
        self.deliver(node, Payload::of(DOWN, Incoming::Connected));
    }

    fn deliver(&mut self, link: usize, payload: Payload) {
        match payload {
            Payload::Order(order) => self.tell_agent(link, agent::Event::Arrived(order)),
            Payload::FromRank(pid, generation, it) => {
                self.store_hears(self.connections[link].callee, Some(link), pid, generation, it)
            }
            Payload::ToRank(pid, wake) => self.wake_trainer(link, pid, wake),
            Payload::Note(note) => {
                let event = coordinator::Event::Arrived(link as u64, note);
                self.drive(self.connections[link].callee, Some(Event::Coordinator(event)))
            }
        }
    }
}
