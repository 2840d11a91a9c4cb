//! The nodes that have joined: who may, and which number each gets.

use core::net::SocketAddr;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use super::ConnectionId;
use crate::launcher::layout::{Layout, LayoutNode, MOST_RANKS_ON_A_NODE};
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::{NodeState, Note};
use crate::launcher::machines::peer::Peer;
use crate::store::limits::MAX_WORLD_SIZE;
use crate::text::quoted;
use crate::{Result, bail};

/// The same command line may run on every node, and they cannot all be sent everything.
const MOST_TRACERS: usize = 4;

pub struct Member {
    pub greeting: Greeting,
    pub peer: Peer,
    /// Once it has its plan.
    pub slots: Range<u32>,
    /// It may have taken the welcome of another launcher instead, until it has.
    pub has_spoken: bool,
    /// Where it listens, once it has said.
    pub address: Option<SocketAddr>,
    /// These two are what a node that returns has said, until the job is taken over.
    pub notes: Vec<Note>,
    pub state: Option<NodeState>,
}

impl Member {
    pub fn new(greeting: Greeting, peer: Peer) -> Self {
        Self {
            greeting,
            peer,
            slots: 0..0,
            has_spoken: false,
            address: None,
            notes: Vec::new(),
            state: None,
        }
    }
}

#[derive(Default)]
pub struct Members {
    /// The coordinator's own, which the others must agree with.
    pub first: Greeting,
    pub connected: BTreeMap<ConnectionId, Member>,
    /// By node. Until all are here, only of those that came with a number.
    pub numbered: BTreeMap<u32, ConnectionId>,
    pub identities: HashMap<String, ConnectionId>,
    /// The links that have no connection just now.
    pub broken: BTreeSet<ConnectionId>,
    /// Those that write a trace.
    pub tracers: BTreeSet<ConnectionId>,
    pub ranks: u32,
    /// Of those that have their plans, and of some that have gone.
    pub layout: Layout,
}

impl Members {
    pub fn are_all_here(&self) -> bool {
        self.connected.len() >= self.first.nodes.1 as usize
    }

    pub fn are_enough_here(&self) -> bool {
        self.connected.len() >= self.first.nodes.0 as usize
    }

    /// A member with no connection that is in the way of this launcher.
    pub fn replaced_by(&self, new: &Greeting) -> Option<ConnectionId> {
        let rival = new.node.and_then(|node| self.connection_of(node));
        let rival = rival
            .filter(|_| !new.may_be_renumbered)
            .or_else(|| self.broken.first().copied().filter(|_| self.are_all_here()));
        rival.filter(|link| self.broken.contains(link))
    }

    pub fn connection_of(&self, node: u32) -> Option<ConnectionId> {
        self.numbered.get(&node).copied()
    }

    pub fn with_identity(&self, identity: &str) -> Option<&Member> {
        self.connected.get(self.identities.get(identity)?)
    }

    /// Whether it is of this job, and has no number that another has.
    pub fn check(&self, new: &Greeting) -> Result<()> {
        let first = &self.first;
        if new.run_id != first.run_id {
            let name = |it: &Greeting| it.run_id.as_ref().map_or("none".to_owned(), quoted);
            bail!(
                Refused,
                "--rdzv-id differs: the job there has {}, and this one has {}",
                name(first),
                name(new)
            );
        }
        if new.nodes != first.nodes {
            let [ours, theirs] = [first, new].map(|it| node_range_text(it.nodes));
            bail!(Refused, "{first} expects {ours} nodes, but {new} expects {theirs}");
        }
        if new.node.is_some_and(|node| node >= first.nodes.1)
            || !(1..=MOST_RANKS_ON_A_NODE).contains(&new.ranks)
        {
            bail!(Invalid, "{new} has a node rank or a number of ranks that is out of range");
        }
        if let Some(node) = new.node
            && let Some(earlier) = self.connection_of(node)
        {
            let earlier = &self.connected[&earlier].greeting;
            bail!(Refused, "node {node} is claimed twice: by {earlier}, and by {new}");
        }
        if self.ranks + new.ranks > MAX_WORLD_SIZE || self.layout.slot_count() > u32::MAX / 2 {
            bail!(
                Refused,
                "with {new} the job would have more than {MAX_WORLD_SIZE} ranks, the limit"
            );
        }
        Ok(())
    }

    pub fn add(&mut self, connection: ConnectionId, member: Member) {
        self.numbered.extend(member.greeting.node.map(|node| (node, connection)));
        self.identities.insert(member.greeting.identity.clone(), connection);
        self.tracers.extend(member.greeting.writes_trace.then_some(connection));
        self.ranks += member.greeting.ranks;
        self.connected.insert(connection, member);
    }

    pub fn remove(&mut self, connection: ConnectionId) -> Option<Member> {
        let member = self.connected.remove(&connection)?;
        member.greeting.node.and_then(|node| self.numbered.remove(&node));
        self.identities.remove(&member.greeting.identity);
        self.broken.remove(&connection);
        self.tracers.remove(&connection);
        self.ranks -= member.greeting.ranks;
        Some(member)
    }

    /// Those that are sent the ranks' spans.
    pub fn first_tracers(&self) -> impl Iterator<Item = ConnectionId> {
        self.tracers.iter().copied().take(MOST_TRACERS)
    }

    fn unclaimed(&self) -> impl Iterator<Item = u32> {
        (0..self.first.nodes.1.max(self.connected.len() as u32))
            .filter(|node| !self.numbered.contains_key(node))
    }

    /// Nodes that came without a number will fill the lowest.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        self.unclaimed().skip(self.connected.len() - self.numbered.len())
    }

    /// Fixes every node's number, as the job begins.
    pub fn number_nodes(&mut self) {
        let unclaimed: Vec<_> = self.unclaimed().collect();
        let unnumbered = self.connected.iter().filter(|(_, it)| it.greeting.node.is_none());
        let mut unnumbered: Vec<_> = unnumbered.collect();
        unnumbered.sort_by(|(_, a), (_, b)| a.greeting.host.cmp(&b.greeting.host));
        self.numbered.extend(unclaimed.into_iter().zip(unnumbered.into_iter().map(|(id, _)| *id)));
        // A job with a range may begin with gaps in the numbers.
        for connection in std::mem::take(&mut self.numbered).into_values() {
            self.place(connection);
        }
    }

    /// Gives a member the next number and the next slots.
    pub fn place(&mut self, connection: ConnectionId) -> Option<LayoutNode> {
        let Member { greeting, slots, .. } = self.connected.get_mut(&connection)?;
        let node = self.layout.add(greeting.host.clone(), greeting.role.clone(), greeting.ranks);
        (greeting.node, *slots) = (Some(node.number), node.slots.clone());
        self.numbered.insert(node.number, connection);
        Some(node)
    }
}

pub fn node_range_text((least, most): (u32, u32)) -> String {
    if least == most { most.to_string() } else { format!("{least} to {most}") }
}
