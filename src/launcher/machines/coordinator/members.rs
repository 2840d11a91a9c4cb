//! The nodes that have joined: who may, and which number each gets.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::ConnectionId;
use crate::launcher::layout::{Layout, MOST_RANKS_ON_A_NODE};
use crate::launcher::machines::message::Greeting;
use crate::launcher::machines::peer::Peer;
use crate::store::limits::MAX_WORLD_SIZE;
use crate::text::quoted;
use crate::{Result, bail};

pub struct Member {
    pub greeting: Greeting,
    pub peer: Peer,
}

#[derive(Default)]
pub struct Members {
    /// Node 0's, which the others must agree with.
    pub first: Greeting,
    pub connected: BTreeMap<ConnectionId, Member>,
    /// By node. Until all are here, only of those that came with a number.
    pub numbered: BTreeMap<u32, ConnectionId>,
    pub identities: HashMap<String, ConnectionId>,
    /// The links that have no connection just now.
    pub broken: BTreeSet<ConnectionId>,
    pub ranks: u32,
}

impl Members {
    fn are_all_here(&self) -> bool {
        self.connected.len() >= self.first.nodes as usize
    }

    pub fn can_begin(&self) -> bool {
        self.are_all_here() && self.broken.is_empty()
    }

    /// A member with no connection that is in the way of this launcher.
    pub fn replaced_by(&self, new: &Greeting) -> Option<ConnectionId> {
        let rival = new.node.and_then(|node| self.connection_of(node));
        let rival = rival
            .filter(|_| !new.may_be_renumbered)
            .or_else(|| self.broken.first().copied().filter(|_| self.are_all_here()));
        rival.filter(|link| self.broken.contains(link) && !new.is_returning)
    }

    pub fn connection_of(&self, node: u32) -> Option<ConnectionId> {
        self.numbered.get(&node).copied()
    }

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
            bail!(
                Refused,
                "{first} expects {} nodes, but {new} expects {}",
                first.nodes,
                new.nodes
            );
        }
        if new.node.is_some_and(|node| node >= first.nodes)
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
        if self.are_all_here() {
            bail!(Refused, "the job has its {} nodes already, and no room for {new}", first.nodes);
        }
        if self.ranks + new.ranks > MAX_WORLD_SIZE {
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
        self.ranks += member.greeting.ranks;
        self.connected.insert(connection, member);
    }

    pub fn remove(&mut self, connection: ConnectionId) -> Option<Member> {
        let member = self.connected.remove(&connection)?;
        member.greeting.node.and_then(|node| self.numbered.remove(&node));
        self.identities.remove(&member.greeting.identity);
        self.broken.remove(&connection);
        self.ranks -= member.greeting.ranks;
        Some(member)
    }

    fn unclaimed(&self) -> impl Iterator<Item = u32> {
        (0..self.first.nodes).filter(|node| !self.numbered.contains_key(node))
    }

    /// Nodes that came without a number will fill the lowest.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        self.unclaimed().skip(self.connected.len() - self.numbered.len())
    }

    /// Fixes every node's number, once all are here.
    pub fn number_nodes(&mut self) -> Layout {
        let unclaimed: Vec<_> = self.unclaimed().collect();
        let unnumbered = self.connected.iter_mut().filter(|(_, it)| it.greeting.node.is_none());
        let mut unnumbered: Vec<_> = unnumbered.collect();
        unnumbered.sort_by(|(_, a), (_, b)| a.greeting.host.cmp(&b.greeting.host));
        for (node, (connection, member)) in unclaimed.into_iter().zip(unnumbered) {
            member.greeting.node = Some(node);
            self.numbered.insert(node, *connection);
        }
        Layout::new(self.in_order().map(|it| (it.host.clone(), it.ranks)))
    }

    fn in_order(&self) -> impl Iterator<Item = &Greeting> {
        self.numbered.values().map(|connection| &self.connected[connection].greeting)
    }

    /// For each node, how many ranks have its role: on the nodes before it, and in all.
    pub fn ranks_in_roles(&self) -> Vec<(u32, u32)> {
        let mut totals = HashMap::<&str, u32>::new();
        let mut count = |it| {
            let Greeting { role, ranks, .. }: &Greeting = it;
            let total = totals.entry(role).or_default();
            (std::mem::replace(total, *total + ranks), role)
        };
        let counted: Vec<_> = self.in_order().map(&mut count).collect();
        counted.into_iter().map(|(before, role)| (before, totals[role.as_str()])).collect()
    }
}
