//! Which slot holds which rank, from one start or rejoin to the next.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::job::detect::Placement;
use crate::job::generation::Lineage;
use crate::launcher::layout::Layout;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub lineage: Lineage,
    /// How often all ranks have been started before, and how much of the budget is spent.
    pub attempt: u32,
    pub restarts: u32,
    /// By rank.
    pub slots: Vec<u32>,
}

/// Where a generation's stores listen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ports {
    /// On the coordinator's node. The other nodes' ranks get their relay's.
    #[serde(skip)]
    pub store: u16,
    pub master: u16,
    pub has_torch_store: bool,
}

/// What one node knows of a generation. It grows with the changes, and not with the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub lineage: Lineage,
    pub attempt: u32,
    pub restarts: u32,
    /// `None` if the stores were lost with their coordinator.
    pub ports: Option<Ports>,
    /// Otherwise each node's `MASTER_ADDR` is the address by which it reached the coordinator.
    pub master_addr: Option<String>,
    pub world_size: u32,
    /// Among the nodes that have ranks, in the order of their lowest.
    pub node_rank: u32,
    pub node_count: u32,
    /// By local rank. Those that are not in the generation have none, or are missing at the end.
    pub ranks: Vec<Option<u32>>,
    /// How many ranks have this node's role: on the nodes before it, and in all.
    pub ranks_in_role: (u32, u32),
}

impl Generation {
    /// For each node that has ranks in it, and for any other node.
    pub fn parts(
        &self,
        layout: &Layout,
        ports: Option<Ports>,
        master_addr: Option<String>,
    ) -> (BTreeMap<u32, Part>, Part) {
        let Self { ref lineage, attempt, restarts, ref slots } = *self;
        let (lineage, world_size) = (lineage.clone(), slots.len() as u32);
        let mut outside =
            Part { lineage, attempt, restarts, ports, master_addr, world_size, ..Part::default() };
        let (mut parts, mut in_role) = (BTreeMap::new(), HashMap::<&str, u32>::new());
        for (rank, &slot) in (0..).zip(slots) {
            let (node, node_rank) = (layout.node_of(slot), parts.len() as u32);
            let in_role = in_role.entry(layout.role(node)).or_default();
            let part = parts.entry(node).or_insert_with(|| Part {
                node_rank,
                ranks: vec![None; layout.slots(node).len()],
                ranks_in_role: (*in_role, 0),
                ..outside.clone()
            });
            part.ranks[(slot - layout.slots(node).start) as usize] = Some(rank);
            *in_role += 1;
        }
        outside.node_count = parts.len() as u32;
        for (node, part) in &mut parts {
            (part.node_count, part.ranks_in_role.1) =
                (outside.node_count, in_role[layout.role(*node)]);
        }
        (parts, outside)
    }
}

impl Part {
    pub fn rank(&self, local_rank: u32) -> Option<u32> {
        self.ranks.get(local_rank as usize).copied().flatten()
    }

    pub fn local_size(&self) -> u32 {
        self.ranks.iter().flatten().count() as u32
    }

    pub fn placement(&self, rank: u32, local_rank: u32, restarts: u32) -> Placement<u32> {
        let Self { world_size, node_rank, node_count, attempt, .. } = *self;
        let local_size = self.local_size();
        Placement {
            rank,
            world_size,
            local_rank,
            local_size,
            node_rank,
            node_count,
            attempt,
            restarts,
        }
    }
}
