//! All of the launcher's decisions, as state machines with no socket, thread or clock. Events and
//! the time go in; actions and the next timer come out. The driver and the simulator both run them.

pub mod agent;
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

use std::time::Duration;

use super::report::Report;
use agent::Agent;
use coordinator::{ConnectionId, Coordinator};
use message::Incoming;
use settings::{LeftOut, Settings};

/// A reading of a node's monotonic clock. The coordinator shifts other nodes' readings to its own.
pub type Moment = Duration;

/// The connection of the agent in the coordinator's own process.
pub const LOCAL: ConnectionId = 0;

#[derive(Debug)]
pub enum Event {
    Agent(agent::Event),
    Coordinator(coordinator::Event),
}

#[derive(Debug)]
pub enum Action {
    Agent(agent::Action),
    Coordinator(coordinator::Action),
}

/// The machines of one process: an agent, and on node 0 the coordinator too. Those two exchange the
/// same messages as any other pair, but here and not through a socket.
pub struct Node {
    agent: Agent,
    coordinator: Option<Coordinator>,
}

impl Node {
    pub fn new(settings: Settings, is_node_zero: bool, now: Moment) -> Self {
        let coordinator = is_node_zero.then(|| Coordinator::new(settings.clone(), now));
        Self { agent: Agent::new(settings, now), coordinator }
    }

    /// For a node that is still calling node 0, and has turned out to be that.
    pub fn begin_hosting(&mut self, now: Moment) {
        let settings = self.agent.settings_while_calling();
        self.coordinator = settings.map(|settings| Coordinator::new(settings.clone(), now));
    }

    /// Take all actions before the next event.
    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.coordinator) {
            (Event::Agent(event), coordinator) => {
                if let (agent::Event::Interrupt { signal, .. }, Some(it)) = (&event, coordinator) {
                    it.handle(coordinator::Event::Interrupt { signal: *signal }, now);
                }
                self.agent.handle(event, now)
            }
            (Event::Coordinator(event), Some(coordinator)) => coordinator.handle(event, now),
            (Event::Coordinator(_), None) => {}
        }
    }

    /// Serves the timers that are due.
    pub fn advance(&mut self, now: Moment) {
        self.agent.advance(now);
        self.coordinator.iter_mut().for_each(|coordinator| coordinator.advance(now));
    }

    pub fn next_action(&mut self, now: Moment) -> Option<Action> {
        let Some(coordinator) = &mut self.coordinator else {
            return self.agent.next_action().map(Action::Agent);
        };
        let arrived = |incoming| coordinator::Event::Arrived(LOCAL, incoming);
        loop {
            match self.agent.next_action() {
                Some(agent::Action::Send(note)) => {
                    coordinator.handle(arrived(Incoming::Message(note, now)), now)
                }
                Some(agent::Action::Close { .. }) => {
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
                    action => return Some(Action::Coordinator(action)),
                },
            }
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let coordinator = self.coordinator.as_ref().and_then(Coordinator::next_timer);
        self.agent.next_timer().into_iter().chain(coordinator).min()
    }

    pub fn left_out(&self) -> Option<LeftOut> {
        self.agent.left_out()
    }

    /// Once the process may end.
    pub fn report(&self) -> Option<&Report> {
        self.agent.report().filter(|_| self.coordinator.as_ref().is_none_or(Coordinator::is_done))
    }
}
