//! Which ranks run on which node.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::store::limits::MAX_WORLD_SIZE;
use crate::text::{numbered, printable};

pub const MOST_RANKS_ON_A_NODE: u32 = 4096;
/// In a job of more, a node is told only of itself and of node 0.
const NODES_LISTED: u32 = 16;

/// Ranks are numbered node by node, and nodes may have different counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    node_count: u32,
    world_size: u32,
    /// Those that are known here, in order.
    nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Node {
    number: u32,
    host: String,
    ranks: Range<u32>,
}

impl Layout {
    /// From each node's host and number of ranks.
    pub fn new(nodes: impl IntoIterator<Item = (String, u32)>) -> Self {
        let mut layout = Self::default();
        for (host, count) in nodes {
            let ranks = layout.world_size..layout.world_size + count;
            layout.world_size = ranks.end;
            layout.nodes.push(Node { number: layout.node_count, host, ranks });
            layout.node_count += 1;
        }
        layout
    }

    /// What `node` needs to know, which does not grow with the job.
    pub fn part_for(&self, node: u32) -> Self {
        let known = if self.node_count <= NODES_LISTED {
            (0..self.node_count).collect()
        } else {
            vec![0, node]
        };
        let nodes = known.into_iter().filter_map(|number| self.node(number).cloned()).collect();
        Self { nodes, ..*self }
    }

    /// For one that another node has sent.
    pub fn is_in_order(&self) -> bool {
        let follow = |(number, rank), it: &Node| {
            let fits = (number..self.node_count).contains(&it.number)
                && (rank..it.ranks.end).contains(&it.ranks.start)
                && it.ranks.end <= self.world_size;
            fits.then(|| (it.number + 1, it.ranks.end))
        };
        self.world_size <= MAX_WORLD_SIZE && self.nodes.iter().try_fold((0, 0), follow).is_some()
    }

    pub fn world_size(&self) -> u32 {
        self.world_size
    }

    pub fn node_count(&self) -> u32 {
        self.node_count
    }

    fn node(&self, number: u32) -> Option<&Node> {
        self.nodes.binary_search_by_key(&number, |node| node.number).ok().map(|at| &self.nodes[at])
    }

    pub fn ranks(&self, node: u32) -> Range<u32> {
        self.node(node).map_or(0..0, |node| node.ranks.clone())
    }

    /// Those of the nodes that are known here.
    pub fn known_ranks(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().flat_map(|node| node.ranks.clone())
    }

    pub fn host(&self, node: u32) -> &str {
        self.node(node).map_or("", |node| &node.host)
    }

    pub fn node_of(&self, rank: u32) -> u32 {
        let at = self.nodes.partition_point(|node| node.ranks.end <= rank);
        self.nodes.get(at).map_or(self.node_count, |node| node.number)
    }

    /// Node 0 lists every node. In a large job the others list only themselves.
    pub fn listing_for(&self, own_node: u32) -> String {
        let (nodes, ranks) = (self.node_count, self.world_size);
        let is_listed =
            |node: &&Node| own_node == 0 || nodes <= NODES_LISTED || node.number == own_node;
        let lines = self.nodes.iter().filter(is_listed).map(|Node { number, host, ranks }| {
            let (host, ranks) = (printable(host), numbered("rank", ranks.clone()));
            format!("\n  node {number} (host {host}): {ranks}")
        });
        format!("all {nodes} nodes have joined, with {ranks} ranks{}", lines.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_nodes_get_consecutive_ranks() {
        let layout = Layout::new([3, 1, 2].map(|ranks| (String::new(), ranks)));
        assert_eq!((layout.world_size(), layout.ranks(2)), (6, 4..6));
        assert_eq!([0, 2, 3, 4, 5].map(|rank| layout.node_of(rank)), [0, 0, 1, 2, 2]);
        assert_eq!(layout.part_for(1), layout);
    }

    #[test]
    fn a_node_of_a_large_job_knows_itself_and_node_zero() {
        let part = Layout::new((0..17).map(|node| (format!("n{node}"), 2))).part_for(9);
        assert_eq!(part.known_ranks().collect::<Vec<_>>(), [0, 1, 18, 19]);
        assert_eq!((part.world_size(), part.node_of(19), part.host(9)), (34, 9, "n9"));
        assert!(part.is_in_order() && !Layout { world_size: 19, ..part }.is_in_order());
    }
}
