//! Which ranks run on which node.

use std::ops::Range;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::store::limits::MAX_WORLD_SIZE;
use crate::text::{numbered, printable};

pub const MOST_RANKS_ON_A_NODE: u32 = 4096;
const NODES_LISTED: u32 = 16;

/// Ranks are numbered node by node, and nodes may have different counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    #[serde(deserialize_with = "consecutive")]
    nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Node {
    host: String,
    role: String,
    ranks: Range<u32>,
}

/// A rank on no node would be awaited for ever.
fn consecutive<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Node>, D::Error> {
    let nodes = Vec::<Node>::deserialize(input)?;
    let follow = |next, Node { ranks, .. }: &Node| {
        (ranks.start == next && (next..=MAX_WORLD_SIZE).contains(&ranks.end)).then_some(ranks.end)
    };
    match nodes.iter().try_fold(0, follow) {
        Some(_) => Ok(nodes),
        None => Err(D::Error::custom("the nodes' ranks are not consecutive, or are too many")),
    }
}

impl Layout {
    /// From each node's host, role and number of ranks.
    pub fn new(nodes: impl IntoIterator<Item = (String, String, u32)>) -> Self {
        let mut layout = Self::default();
        for (host, role, count) in nodes {
            let first = layout.world_size();
            layout.nodes.push(Node { host, role, ranks: first..first + count });
        }
        layout
    }

    pub fn world_size(&self) -> u32 {
        self.nodes.last().map_or(0, |node| node.ranks.end)
    }

    pub fn node_count(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub fn ranks(&self, node: u32) -> Range<u32> {
        self.nodes.get(node as usize).map_or(0..0, |node| node.ranks.clone())
    }

    pub fn host(&self, node: u32) -> &str {
        self.nodes.get(node as usize).map_or("", |node| &node.host)
    }

    /// How many ranks have this node's role: on the nodes before it, and in all.
    pub fn ranks_in_role(&self, node: u32) -> (u32, u32) {
        let role = self.nodes.get(node as usize).map(|node| &node.role);
        let count = |nodes: usize| {
            let alike = self.nodes.iter().take(nodes).filter(|other| Some(&other.role) == role);
            alike.map(|other| other.ranks.len() as u32).sum()
        };
        (count(node as usize), count(self.nodes.len()))
    }

    pub fn node_of(&self, rank: u32) -> u32 {
        self.nodes.partition_point(|node| node.ranks.end <= rank) as u32
    }

    /// Node 0 lists every node. In a large job the others list only themselves.
    pub fn listing_for(&self, own_node: u32) -> String {
        let (nodes, ranks) = (self.node_count(), self.world_size());
        let listed =
            if own_node == 0 || nodes <= NODES_LISTED { 0..nodes } else { own_node..own_node + 1 };
        let lines = listed.map(|node| {
            let (host, ranks) = (printable(self.host(node)), numbered("rank", self.ranks(node)));
            format!("\n  node {node} (host {host}): {ranks}")
        });
        format!("all {nodes} nodes have joined, with {ranks} ranks{}", lines.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_nodes_get_consecutive_ranks() {
        let nodes = [("a", "learner", 3), ("b", "actor", 1), ("c", "learner", 2)];
        let layout =
            Layout::new(nodes.map(|(host, role, ranks)| (host.into(), role.into(), ranks)));
        assert_eq!([0, 1, 2].map(|node| layout.ranks_in_role(node)), [(0, 5), (0, 1), (3, 5)]);
        assert_eq!((layout.world_size(), layout.ranks(2)), (6, 4..6));
        assert_eq!([0, 2, 3, 4, 5].map(|rank| layout.node_of(rank)), [0, 0, 1, 2, 2]);
    }
}
