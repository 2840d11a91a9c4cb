//! Any node but the first: follows the leader's orders, and winds up alone if the leader is lost.

use std::collections::{BTreeMap, VecDeque};

use nix::poll::PollFd;

use super::authority::{Authority, Ready};
use super::ending::{Ending, Moment, now};
use super::layout::Layout;
use super::message::{Note, Order};
use super::nodes::Link;
use super::policy::{Action, Event, Policy, Rules};
use crate::Result;

pub struct Follower {
    layout: Layout,
    node: u32,
    source: Source,
    orders: VecDeque<Order>,
    /// This node's ranks that are not running, with their endings once they have run.
    idle: BTreeMap<u32, Ending>,
    interrupted: Option<i32>,
}

enum Source {
    Leader(Link),
    Alone(Box<Policy>),
    Finished,
}

impl Follower {
    pub fn new(link: Link, layout: Layout, node: u32) -> Self {
        let unstarted = |rank| {
            (
                rank,
                Ending {
                    rank,
                    stopped_with: Some(libc::SIGTERM),
                    at: Moment::MAX,
                    ..Ending::default()
                },
            )
        };
        let idle = layout.ranks(node).map(unstarted).collect();
        Self {
            layout,
            node,
            source: Source::Leader(link),
            orders: VecDeque::new(),
            idle,
            interrupted: None,
        }
    }

    /// The policy of a job in which every other node is out of reach, the leader first.
    fn policy_alone(&mut self, why: String, last_heard: Moment) -> Policy {
        let (mut policy, now) = (Policy::new(Rules::default(), self.layout.clone()), now());
        policy.handle(Event::NodeLost { node: 0, why, last_heard }, now);
        for node in (1..self.layout.node_count()).filter(|node| *node != self.node) {
            policy
                .handle(Event::NodeLost { node, why: String::new(), last_heard: Moment::MAX }, now);
        }
        if let Some(signal) = self.interrupted {
            policy.handle(Event::Interrupted { signal }, now);
        }
        for ending in std::mem::take(&mut self.idle).into_values() {
            policy.handle(Event::Ended { ending, told_of: None }, now);
        }
        policy
    }

    fn obey(&mut self, order: Order) -> Order {
        match &order {
            Order::StartAll(_) => self.idle.clear(),
            Order::StartRank { rank, .. } => drop(self.idle.remove(rank)),
            Order::Finish(_) => self.source = Source::Finished,
            _ => {}
        }
        order
    }
}

impl Authority for Follower {
    fn take_note(&mut self, note: Note) {
        match (&mut self.source, note) {
            (Source::Leader(link), note) => {
                link.send(&note);
                match note {
                    Note::Ended(ending) => drop(self.idle.insert(ending.rank, ending)),
                    Note::Interrupted { signal } => _ = self.interrupted.get_or_insert(signal),
                    _ => {}
                }
            }
            (Source::Alone(policy), Note::Ended(ending)) => {
                policy.handle(Event::Ended { ending, told_of: None }, now())
            }
            (Source::Alone(policy), Note::Explained { rank, pid, stack }) => {
                policy.handle(Event::Explained { rank, pid, stack }, now())
            }
            (Source::Alone(policy), Note::Interrupted { signal }) => {
                policy.handle(Event::Interrupted { signal }, now())
            }
            _ => {}
        }
    }

    fn advance(&mut self, ready: &Ready) {
        match &mut self.source {
            Source::Leader(link) => {
                link.exchange(ready);
                self.orders.extend(std::iter::from_fn(|| link.receive()));
            }
            Source::Alone(policy) => policy.advance(now()),
            Source::Finished => {}
        }
    }

    fn next_order(&mut self) -> Result<Option<Order>> {
        if let Some(order) = self.orders.pop_front() {
            return Ok(Some(self.obey(order)));
        }
        if let Source::Leader(link) = &self.source
            && let Some(why) = link.broken()
        {
            let (why, last_heard) = (why.to_owned(), link.last_heard());
            self.source = Source::Alone(Box::new(self.policy_alone(why, last_heard)));
        }
        let Source::Alone(policy) = &mut self.source else { return Ok(None) };
        Ok(std::iter::from_fn(|| policy.next_action()).find_map(|action| match action {
            Action::Stop { signal, interrupted, spared } => {
                Some(Order::Stop { signal, interrupted, spared })
            }
            Action::Explain { rank, pid } => Some(Order::Explain { rank, pid }),
            Action::Announce(text) => Some(Order::Announce(text)),
            Action::Finish(report) => Some(Order::Finish(report)),
            _ => None,
        }))
    }

    fn next_timer(&self) -> Option<Moment> {
        match &self.source {
            Source::Leader(link) => Some(link.next_timer()),
            Source::Alone(policy) => policy.next_timer(),
            Source::Finished => None,
        }
    }

    fn sockets(&self) -> Vec<PollFd<'_>> {
        match &self.source {
            Source::Leader(link) => vec![link.socket()],
            _ => Vec::new(),
        }
    }
}
