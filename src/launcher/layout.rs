//! The nodes and their slots. A slot is the place of one process, and keeps its number for good.
//! In a job that never changes, that number is the rank.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::text::{numbered, printable};

pub const MOST_RANKS_ON_A_NODE: u32 = 4096;
/// In a job of more, a node is told only of itself and of node 0.
const NODES_LISTED: u32 = 16;

/// Slots are numbered node by node, and nodes may have different counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// These two count all that there have been.
    node_count: u32,
    slot_count: u32,
    /// Those that are known here, in order.
    nodes: Vec<LayoutNode>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayoutNode {
    pub number: u32,
    pub host: String,
    pub slots: Range<u32>,
    pub role: String,
}

impl Layout {
    /// From each node's host and number of ranks.
    #[cfg(test)]
    pub fn new(nodes: impl IntoIterator<Item = (String, u32)>) -> Self {
        let mut layout = Self::default();
        nodes.into_iter().for_each(|(host, count)| _ = layout.add(host, String::new(), count));
        layout
    }

    pub fn add(&mut self, host: String, role: String, count: u32) -> LayoutNode {
        let slots = self.slot_count..self.slot_count + count;
        let node = LayoutNode { number: self.node_count, host, slots, role };
        self.insert(node.clone());
        node
    }

    /// For a node that was added to a copy.
    pub fn insert(&mut self, node: LayoutNode) {
        (self.node_count, self.slot_count) = (node.number + 1, node.slots.end);
        self.nodes.push(node);
    }

    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        self.nodes.retain(|node| keep(node.number));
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
        let follow = |(number, slot), it: &LayoutNode| {
            let fits = (number..self.node_count).contains(&it.number)
                && (slot..it.slots.end).contains(&it.slots.start)
                && it.slots.end <= self.slot_count
                && it.slots.len() <= MOST_RANKS_ON_A_NODE as usize;
            fits.then(|| (it.number + 1, it.slots.end))
        };
        self.nodes.iter().try_fold((0, 0), follow).is_some()
    }

    pub fn slot_count(&self) -> u32 {
        self.slot_count
    }

    pub fn node_count(&self) -> u32 {
        self.node_count
    }

    fn node(&self, number: u32) -> Option<&LayoutNode> {
        self.nodes.binary_search_by_key(&number, |node| node.number).ok().map(|at| &self.nodes[at])
    }

    pub fn slots(&self, node: u32) -> Range<u32> {
        self.node(node).map_or(0..0, |node| node.slots.clone())
    }

    pub fn known_nodes(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.number)
    }

    pub fn known_slots(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().flat_map(|node| node.slots.clone())
    }

    pub fn host(&self, node: u32) -> &str {
        self.node(node).map_or("", |node| &node.host)
    }

    pub fn role(&self, node: u32) -> &str {
        self.node(node).map_or("", |node| &node.role)
    }

    /// No node's number, if the slot is not known here.
    pub fn node_of(&self, slot: u32) -> u32 {
        let node = self.nodes.get(self.nodes.partition_point(|node| node.slots.end <= slot));
        node.filter(|node| node.slots.contains(&slot)).map_or(self.node_count, |node| node.number)
    }

    /// Node 0 lists every node. In a large job the others list only themselves.
    pub fn listing_for(&self, own_node: u32) -> String {
        let (nodes, ranks) = (self.node_count, self.slot_count);
        let is_listed =
            |node: &&LayoutNode| own_node == 0 || nodes <= NODES_LISTED || node.number == own_node;
        let lines = self.nodes.iter().filter(is_listed).map(
            |LayoutNode { number, host, slots, .. }| {
                let (host, ranks) = (printable(host), numbered("rank", slots.clone()));
                format!("\n  node {number} (host {host}): {ranks}")
            },
        );
        format!("all {nodes} nodes have joined, with {ranks} ranks{}", lines.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_nodes_get_consecutive_ranks() {
        let layout = Layout::new([3, 1, 2].map(|ranks| (String::new(), ranks)));
        assert_eq!((layout.slot_count(), layout.slots(2)), (6, 4..6));
        assert_eq!([0, 2, 3, 4, 5].map(|rank| layout.node_of(rank)), [0, 0, 1, 2, 2]);
        assert_eq!(layout.part_for(1), layout);
    }

    #[test]
    fn a_node_of_a_large_job_knows_itself_and_node_zero() {
        let part = Layout::new((0..17).map(|node| (format!("n{node}"), 2))).part_for(9);
        assert_eq!(part.known_slots().collect::<Vec<_>>(), [0, 1, 18, 19]);
        assert_eq!((part.slot_count(), part.node_of(19), part.host(9)), (34, 9, "n9"));
        assert!(part.is_in_order() && !Layout { slot_count: 19, ..part }.is_in_order());
    }
}
