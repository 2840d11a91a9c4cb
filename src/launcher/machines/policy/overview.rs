//! What the policy lets others see of the job.

use std::collections::BTreeSet;

use super::{Phase, Policy};
use crate::launcher::layout::Layout;
use crate::launcher::machines::generation::Generation;
use crate::launcher::machines::settings::Rules;
use crate::launcher::status::{Newcomer, RankStatus, Snapshot, Spare};

impl Policy {
    pub fn layout(&self) -> &Layout {
        &self.evidence.layout
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn coordinator(&self) -> u32 {
        self.nodes.coordinator
    }

    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    pub fn restarts(&self) -> u32 {
        self.budget.spent
    }

    pub fn has_node(&self, node: u32) -> bool {
        self.nodes.has(node)
    }

    /// Whether the node is in the job, and will stay.
    pub fn keeps(&self, node: u32) -> bool {
        self.nodes.has(node) && !self.nodes.draining.contains(&node)
    }

    pub fn is_spare(&self, node: u32) -> bool {
        self.nodes.spares.contains(&node)
    }

    /// Those that the present generation began with.
    pub fn nodes_with_ranks(&self) -> BTreeSet<u32> {
        self.generation.slots.iter().map(|slot| self.layout().node_of(*slot)).collect()
    }

    /// Of the member that runs in this slot.
    pub fn rank_of(&self, slot: u32) -> Option<u32> {
        self.ranks.get(&slot).copied()
    }

    /// Whether the ranks are expected to make progress.
    pub fn is_undisturbed(&self) -> bool {
        self.phase == Phase::Running
            && self.change.is_none()
            && self.due.iter().all(|due| due.rank.is_none())
            && self.evidence.members.values().all(|process| process.accusation.is_none())
    }

    /// Without what only the store knows.
    pub fn snapshot(&self) -> Snapshot {
        let place = |slot| {
            let node = self.layout().node_of(slot);
            (node, self.layout().host(node).to_owned())
        };
        let ranks = self.evidence.members.iter().map(|(&rank, process)| {
            let (node, host) = place(process.slot);
            let pid = process.pid.filter(|_| process.is_running);
            let is_rejoining =
                self.change.as_ref().is_some_and(|it| it.brought.contains_key(&rank));
            let state = if is_rejoining { "rejoining" } else { "" }.to_owned();
            RankStatus {
                rank,
                node,
                host,
                pid,
                state,
                restarts: process.restarts,
                ..RankStatus::default()
            }
        });
        let outsiders =
            [("starting", &self.outsiders.starting), ("waiting", &self.outsiders.waiting)];
        let newcomers = outsiders.into_iter().flat_map(|(state, all)| {
            all.values().map(move |process| {
                let (node, host) = place(process.slot);
                Newcomer { node, host, pid: process.pid, state: state.to_owned() }
            })
        });
        let spare = |node| Spare { node, host: self.layout().host(node).to_owned() };
        let state = match self.phase {
            Phase::Running if self.change.is_some() && !self.is_ending => "rejoining",
            Phase::Running => "running",
            Phase::Stopping(_) | Phase::AwaitingStacks(_) | Phase::Finished => "stopping",
            Phase::BackingOff(_) => "restarting",
            Phase::AwaitingNodes(_) => "waiting for nodes",
        };
        Snapshot {
            attempt: self.attempts_begun.saturating_sub(1),
            generation: self.generations_begun.saturating_sub(1),
            ranks: ranks.collect(),
            coordinator: Some(self.nodes.coordinator),
            newcomers: newcomers.collect(),
            spares: self.spares().map(spare).collect(),
            ..Snapshot::bare(state)
        }
    }
}
