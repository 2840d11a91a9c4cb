//! All of the launcher's decisions, as state machines with no socket, thread or clock. Events and
//! the time go in; actions and the next timer come out. The driver and the simulator both run them.

pub mod agent;
pub mod consensus;
pub mod coordinator;
pub mod ending;
pub mod generation;
pub mod greeting;
pub mod message;
mod peer;
pub mod policy;
pub mod sequence;
pub mod settings;
pub mod timers;
pub mod voters;

use std::time::Duration;

use super::report::Report;
use crate::{Error, Kind};
use agent::Agent;
use coordinator::{ConnectionId, Coordinator, StoreCommand, StoreEvent};
use greeting::{Call, Greeting, Purpose, Referral, Target};
use message::Incoming;
use settings::{LeftOut, Settings};

/// A reading of a node's monotonic clock. The coordinator shifts other nodes' readings to its own.
pub type Moment = Duration;

/// The connection of the agent in the coordinator's own process.
pub const LOCAL: ConnectionId = 0;

#[derive(Debug)]
pub enum Event {
    /// A launcher has proved the token. The answer is `Refer` or `Refuse`, or the coordinator's.
    Greeted(ConnectionId, Box<Greeting>),
    Agent(agent::Event),
    Coordinator(coordinator::Event),
}

#[derive(Debug)]
pub enum Action {
    Refer(ConnectionId, Referral),
    Refuse(ConnectionId, Error),
    Agent(agent::Action),
    Coordinator(coordinator::Action),
}

/// The machines of one process: an agent, and perhaps a coordinator, or a candidate for that. Those
/// two exchange the same messages as any other pair, but here and not through a socket.
pub struct Node {
    agent: Agent,
    coordinator: Option<Coordinator>,
    /// To a caller that is not for the coordinator.
    answer: Option<Action>,
    /// Until so many `Stopped` have come, what the stores say is for an earlier coordinator.
    stores_stopping: u32,
}

impl Node {
    pub fn new(settings: Settings, now: Moment) -> Self {
        Self {
            agent: Agent::new(settings, now),
            coordinator: None,
            answer: None,
            stores_stopping: 0,
        }
    }

    /// Whether the connection of this call, if it is welcomed, is to be the agent's link.
    pub fn awaits(&self, call: Call) -> bool {
        self.agent.awaits(call)
    }

    /// Take all actions before the next event.
    pub fn handle(&mut self, event: Event, now: Moment) {
        use coordinator::Event::Store;
        match (event, &mut self.coordinator) {
            (Event::Greeted(connection, greeting), _) => self.answer(connection, greeting, now),
            // The last words of a link that has been given up.
            (Event::Agent(agent::Event::Arrived(_)), _) if self.agent.has_coordinator_here() => {}
            (Event::Agent(event), None) => self.agent.handle(event, now),
            (Event::Agent(event), Some(coordinator)) => {
                match &event {
                    agent::Event::Interrupt { signal, .. } => {
                        coordinator.handle(coordinator::Event::Interrupt { signal: *signal }, now)
                    }
                    agent::Event::Welcomed(_) => coordinator.give_way(),
                    agent::Event::CallFailed(
                        Call { target: Target::MeetingPoint(point), .. },
                        agent::Failure::Referred(it),
                    ) => coordinator
                        .handle(coordinator::Event::Found(*point, it.identity.clone()), now),
                    agent::Event::CallFailed(
                        Call { target: Target::Voter(address), .. },
                        agent::Failure::NothingListens(_),
                    ) => coordinator.handle(coordinator::Event::NothingListens(*address), now),
                    _ => {}
                }
                let is_a_call = matches!(event, agent::Event::CallFailed(..));
                self.agent.handle(event, now);
                if is_a_call {
                    coordinator.handle(coordinator::Event::Absent(self.agent.absent.clone()), now);
                }
            }
            (Event::Coordinator(Store(event)), _) if self.stores_stopping > 0 => {
                self.stores_stopping -= u32::from(matches!(event, StoreEvent::Stopped))
            }
            (Event::Coordinator(event), Some(coordinator)) => coordinator.handle(event, now),
            (Event::Coordinator(_), None) => {}
        }
    }

    fn answer(&mut self, connection: ConnectionId, greeting: Box<Greeting>, now: Moment) {
        let Settings { greeting: own, .. } = self.agent.settings();
        if !own.is_meant_by(&greeting) {
            let why = Kind::Refused
                .error(format!("that port is held by {own}, whose job meets elsewhere"));
            return self.answer = Some(Action::Refuse(connection, why));
        }
        let is_of_our_kind = (&own.run_id, own.nodes) == (&greeting.run_id, greeting.nodes);
        let identity = own.identity.clone();
        if is_of_our_kind {
            self.agent.learn_voters(greeting.voters.as_ref());
        }
        let mut has_new_job = false;
        if let Some(coordinator) = &mut self.coordinator {
            if is_of_our_kind && greeting.purpose != Purpose::Join {
                coordinator.put_off_founding(now);
                has_new_job = coordinator.succeeds_job_of(&greeting);
            } else if greeting.purpose == Purpose::Invite {
                let hint = "a running job calls here, but its --nnodes or --rdzv-id differs";
                coordinator.handle(coordinator::Event::Hint(hint), now);
            }
            if greeting.identity != identity && coordinator.answers(&greeting) {
                return coordinator.handle(coordinator::Event::Greeted(connection, greeting), now);
            }
        }
        let referral = Referral { identity, voters: self.agent.voters().cloned(), has_new_job };
        self.answer = Some(Action::Refer(connection, referral));
    }

    /// Serves the timers that are due.
    pub fn advance(&mut self, now: Moment) {
        self.agent.advance(now);
        self.coordinator.iter_mut().for_each(|coordinator| coordinator.advance(now));
    }

    pub fn next_action(&mut self, now: Moment) -> Option<Action> {
        loop {
            if let Some(action) = self.answer.take().or_else(|| self.exchange_messages(now)) {
                return Some(action);
            }
            if !self.call_unlinked() && !self.change_role(now) {
                return None;
            }
        }
    }

    /// Returns the next action that leaves the process.
    fn exchange_messages(&mut self, now: Moment) -> Option<Action> {
        let Some(coordinator) = &mut self.coordinator else {
            return self.agent.next_action().map(Action::Agent);
        };
        let arrived = |incoming| coordinator::Event::Arrived(LOCAL, incoming);
        loop {
            match self.agent.next_action() {
                Some(agent::Action::Send(note)) if coordinator.has_local_agent() => {
                    coordinator.handle(arrived(Incoming::Message(note, now)), now)
                }
                Some(agent::Action::Close { .. }) if coordinator.has_local_agent() => {
                    coordinator.handle(arrived(Incoming::Closed("it has ended".into())), now)
                }
                Some(action) => return Some(Action::Agent(action)),
                None => match coordinator.next_action()? {
                    coordinator::Action::Welcome { link: LOCAL, welcome, .. } => {
                        self.agent.handle(agent::Event::Welcomed(welcome), now)
                    }
                    coordinator::Action::Send(mut to, order) => {
                        if to.extract_if(.., |id| *id == LOCAL).count() > 0 {
                            let incoming = Incoming::Message(order.clone(), now);
                            self.agent.handle(agent::Event::Arrived(incoming), now);
                        }
                        if !to.is_empty() {
                            return Some(Action::Coordinator(coordinator::Action::Send(to, order)));
                        }
                    }
                    coordinator::Action::Close(LOCAL) => {}
                    action => {
                        let is_stop =
                            matches!(action, coordinator::Action::Store(StoreCommand::Stop));
                        self.stores_stopping += u32::from(is_stop);
                        return Some(Action::Coordinator(action));
                    }
                },
            }
        }
    }

    /// True if that began new calls.
    fn call_unlinked(&mut self) -> bool {
        self.coordinator.as_ref().is_some_and(|coordinator| {
            self.agent.call_unlinked(coordinator.unlinked().map(|(_, address)| address).collect())
        })
    }

    /// Begins or ends this process's coordinator. False if neither is due.
    fn change_role(&mut self, now: Moment) -> bool {
        let agent = &mut self.agent;
        if let Some(former) = self.coordinator.take_if(|it| it.has_given_way()) {
            let (replica, why) = former.into_remains();
            agent.take_back(replica);
            if agent.has_coordinator_here() {
                agent.handle(agent::Event::Arrived(Incoming::Closed(why)), now);
            }
        } else if let Some(coordinator) = &mut self.coordinator {
            if coordinator.is_wanted(agent.is_seeking()) {
                return false;
            }
            coordinator.give_way();
        } else if agent.may_found() {
            self.coordinator = Some(Coordinator::founder(agent.settings().clone(), now));
        } else if let Some((bid, node)) = agent.bid().zip(agent.node())
            && let Some(replica) = agent.replica.take()
        {
            let (settings, absent) = (agent.settings().clone(), agent.absent.clone());
            self.coordinator =
                Some(Coordinator::candidate(settings, node, replica, bid, absent, now));
        } else {
            return false;
        }
        true
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let coordinator = self.coordinator.as_ref().and_then(Coordinator::next_timer);
        self.agent.next_timer().into_iter().chain(coordinator).min()
    }

    pub fn left_out(&self) -> Option<LeftOut> {
        self.agent.left_out()
    }

    #[cfg(test)]
    pub fn record(&self) -> Option<&consensus::Record> {
        let of_coordinator = self.coordinator.as_ref().and_then(|it| it.replica.as_ref());
        of_coordinator.or(self.agent.replica.as_ref()).map(|replica| &replica.record)
    }

    /// Once this process's coordinator has made it.
    #[cfg(test)]
    pub fn report_of_job(&self) -> Option<&Report> {
        let is_delivering = self.coordinator.as_ref().is_some_and(Coordinator::is_delivering);
        self.agent.report_so_far().filter(|_| is_delivering && self.agent.node().is_some())
    }

    /// Once the process may end.
    pub fn report(&self) -> Option<&Report> {
        self.agent.report().filter(|_| self.coordinator.as_ref().is_none_or(Coordinator::is_done))
    }
}
