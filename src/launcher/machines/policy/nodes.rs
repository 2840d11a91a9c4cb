//! Nodes that come, drain and are lost.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::blame::LostNode;
use super::newcomers::Outsiders;
use super::{Action, Loss, Phase, Policy, sizes};
use crate::job::agent::SIGNAL_SPREAD;
use crate::launcher::layout::LayoutNode;
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::machines::settings::Restart;
use crate::launcher::report::Report;
use crate::units::show_duration;

/// Ranks that failed up to this long before a drain was heard of may have lost a peer to its signal.
const DRAIN_FALLOUT: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
pub struct Nodes {
    /// The one that this policy runs on.
    pub coordinator: u32,
    /// Those whose ranks may run.
    pub active: BTreeSet<u32>,
    pub spares: VecDeque<u32>,
    /// Those that have given their places to spares, since none of their ranks is left.
    retired: BTreeSet<u32>,
    /// Those that have had SIGTERM, and whether they had ranks then. All may be about to get it.
    pub signalled: BTreeMap<u32, bool>,
    pub draining: BTreeSet<u32>,
    /// When a signalled node begins to drain, and when a draining one's ranks are killed.
    pub timers: BTreeSet<(Moment, u32)>,
    /// Draining nodes on which a process has just ended.
    pub emptier: Vec<u32>,
}

impl Nodes {
    pub fn new(mut all: impl Iterator<Item = u32>, most: u32) -> Self {
        let active = all.by_ref().take(most as usize).collect();
        Self { active, spares: all.collect(), ..Self::default() }
    }

    /// The coordinator comes first, since rank 0 may serve PyTorch's store at its address.
    pub fn in_rank_order(&self, nodes: &BTreeSet<u32>) -> Vec<u32> {
        let others = nodes.iter().filter(|node| **node != self.coordinator);
        nodes.get(&self.coordinator).into_iter().chain(others).copied().collect()
    }

    pub fn next_timer(&self) -> Option<Moment> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn is_leaving(&self, node: u32) -> bool {
        self.signalled.contains_key(&node) || self.draining.contains(&node)
    }

    pub fn has(&self, node: u32) -> bool {
        [&self.active, &self.draining, &self.retired].iter().any(|nodes| nodes.contains(&node))
            || self.spares.contains(&node)
    }

    pub fn retire(&mut self, node: u32) {
        self.remove(node);
        self.retired.insert(node);
    }

    fn remove(&mut self, node: u32) {
        self.active.remove(&node);
        self.spares.retain(|spare| *spare != node);
        self.signalled.remove(&node);
        self.draining.remove(&node);
        self.retired.remove(&node);
    }
}

impl Policy {
    pub(super) fn node_title(&self, node: u32) -> String {
        format!("node {node} (host {})", self.layout().host(node))
    }

    /// After many such lines, only the coordinator's node shows them.
    fn say_of_a_node(&mut self, text: String) {
        let slot = self.layout().slots(self.nodes.coordinator).start;
        self.actions.push_back(Action::Remark { slot, text });
    }

    pub(super) fn node_came(&mut self, node: LayoutNode, now: Moment) {
        let number = node.number;
        self.evidence.layout.insert(node);
        self.nodes.spares.push_back(number);
        self.call_up_spares(now);
        if self.spares().any(|spare| spare == number) {
            self.say_of_a_node(format!("{} waits as a spare", self.node_title(number)));
        }
    }

    /// Under `--restart all`, also the nodes that would make a size which is not allowed.
    pub(super) fn spares(&self) -> impl Iterator<Item = u32> {
        let is_settled =
            self.rules.restart == Restart::All && self.phase == Phase::Running && !self.is_ending;
        let unused =
            self.nodes.active.iter().filter(move |it| is_settled && !self.has_members(**it));
        unused.chain(&self.nodes.spares).copied()
    }

    pub(super) fn call_up_spares(&mut self, now: Moment) {
        let may_grow = self.phase == Phase::Running && !self.is_ending;
        if self.goes_on_after_losses() && !self.nodes.spares.is_empty() {
            let empty =
                self.nodes.active.iter().copied().filter(|node| self.capacity_of(*node) == 0);
            for node in empty.take(self.nodes.spares.len()).collect::<Vec<_>>() {
                self.nodes.active.remove(&node);
                self.nodes.retired.insert(node);
                self.say_of_a_node(format!(
                    "{} has no rank left, and gives way to a spare",
                    self.node_title(node)
                ));
            }
        }
        while self.nodes.active.len() < self.rules.most_nodes as usize
            && let Some(node) = self.nodes.spares.pop_front()
        {
            self.nodes.active.insert(node);
            if may_grow && self.rules.restart == Restart::Rejoin {
                self.start_nodes(vec![node], now);
            } else if may_grow && self.first_slots().is_some_and(|it| it.len() > self.ranks.len()) {
                self.resize(format!("{} has come", self.node_title(node)), now);
            }
        }
    }

    /// Restarts all ranks, at no cost to the budget.
    pub(super) fn resize(&mut self, why: String, now: Moment) {
        let has_just_failed =
            self.disturbed_since.is_some_and(|at| now.saturating_sub(at) < DRAIN_FALLOUT);
        if self.phase == Phase::Running || has_just_failed {
            self.resizing.get_or_insert(why);
        }
        if self.phase == Phase::Running {
            self.stop(libc::SIGTERM, None, now);
        }
    }

    /// How many ranks it can give to the next generation.
    fn capacity_of(&self, node: u32) -> usize {
        let slots = self.layout().slots(node);
        let Outsiders { starting, waiting, .. } = &self.outsiders;
        let due = self.due.iter().filter(|due| slots.contains(&due.slot)).count();
        let outsiders = starting.range(slots.clone()).chain(waiting.range(slots.clone())).count();
        due + outsiders + self.ranks.range(slots).count()
    }

    fn is_enough_without_drains(&self) -> bool {
        let rest = self.nodes.active.iter().chain(&self.nodes.spares).copied();
        let rest = rest.filter(|it| !self.nodes.is_leaving(*it));
        let rest: BTreeSet<_> = rest.take(self.rules.most_nodes as usize).collect();
        if !self.goes_on_after_losses() {
            let rest = self.nodes.in_rank_order(&rest);
            return sizes::first_slots(&self.rules, self.layout(), &rest).is_some();
        }
        let capacity = |node: &u32| match self.nodes.active.contains(node) {
            true => self.capacity_of(*node) as u32,
            false => self.layout().slots(*node).len() as u32,
        };
        sizes::is_enough(&self.rules, self.layout(), &rest, rest.iter().map(capacity).sum())
    }

    pub(super) fn has_members(&self, node: u32) -> bool {
        self.ranks.range(self.layout().slots(node)).next().is_some()
    }

    /// Its launcher has had SIGTERM.
    pub(super) fn node_signalled(&mut self, node: u32, now: Moment) {
        if self.evidence.interrupted.is_some()
            || self.nodes.is_leaving(node)
            || !self.nodes.has(node)
        {
            return;
        }
        self.nodes.signalled.insert(node, self.has_members(node));
        self.nodes.timers.insert((now + SIGNAL_SPREAD, node));
    }

    pub(super) fn drain_text(&self, node: u32) -> String {
        format!("{} is drained", self.node_title(node))
    }

    pub(super) fn advance_drains(&mut self, now: Moment) {
        let mut is_enough = None;
        while let Some(&(_, node)) = self.nodes.timers.first().filter(|(at, _)| *at <= now) {
            self.nodes.timers.pop_first();
            let title = self.node_title(node);
            let is_last = self.nodes.active.iter().chain(&self.nodes.spares).eq([&node]);
            match self.nodes.signalled.get(&node).map(|had_ranks| *had_ranks || is_last) {
                Some(true)
                    if !*is_enough.get_or_insert_with(|| self.is_enough_without_drains()) =>
                {
                    let text = format!("without {title} the job is below its minimum, so it stops");
                    self.actions.push_back(Action::Announce(text));
                    self.interrupt(libc::SIGTERM, now);
                }
                Some(_) => self.begin_drain(node, now),
                None if self.nodes.draining.contains(&node) => {
                    let grace = show_duration(self.rules.grace);
                    self.say_of_a_node(format!(
                        "{title} has not left within the grace of {grace}, so its ranks are killed"
                    ));
                    let order =
                        RankOrder::Stop { signal: libc::SIGKILL, interrupted: true, spared: None };
                    self.actions.push_back(Action::OnNodes(vec![node], order));
                }
                None => {}
            }
        }
        while let Some(node) = self.nodes.emptier.pop() {
            let slots = self.layout().slots(node);
            let is_running = |slot| self.ranks.contains_key(&slot) || self.outsiders.has(slot);
            if self.nodes.draining.contains(&node) && !slots.clone().any(is_running) {
                if node == self.nodes.coordinator {
                    self.hand_over();
                    continue;
                }
                self.nodes.remove(node);
                self.stacks.give_up_on(slots);
                let report = Box::new(Report::of_drain(self.rules.stopped_exit_code));
                self.actions.push_back(Action::Release { node, report });
            }
        }
    }

    fn begin_drain(&mut self, node: u32, now: Moment) {
        let slots = self.layout().slots(node);
        self.nodes.remove(node);
        self.nodes.draining.insert(node);
        self.nodes.emptier.push(node);
        self.nodes.timers.insert((now.saturating_add(self.rules.grace), node));
        self.due.retain(|due| !slots.contains(&due.slot));
        self.send_away(slots);
        let when = match self.rules.restart {
            _ if !self.has_members(node) => "",
            Restart::Rejoin => " at the next commit",
            _ => {
                if !self.is_ending {
                    self.resize(self.drain_text(node), now);
                }
                " once all ranks have stopped"
            }
        };
        self.say_of_a_node(format!("{} leaves{when}", self.node_title(node)));
        self.call_up_spares(now);
    }

    pub(super) fn node_lost(&mut self, loss: Loss, now: Moment) {
        let (node, slots) = (loss.node, self.layout().slots(loss.node));
        if !self.nodes.has(node) {
            return;
        }
        // One that gets its signal before its plan leaves without a word, and has started nothing.
        let has_started = |(_, rank): (_, &u32)| self.evidence.members[rank].pid.is_some();
        let was_leaving = self.nodes.is_leaving(node)
            || self.rules.has_range()
                && self.takeover.is_none()
                && !self.ranks.range(slots.clone()).any(has_started);
        let mut orphans: Vec<_> = self.ranks.range(slots.clone()).map(|(_, rank)| *rank).collect();
        orphans
            .extend(self.due.iter().filter(|it| slots.contains(&it.slot)).filter_map(|it| it.rank));
        orphans.sort_unstable();
        slots.clone().for_each(|slot| self.forget(slot));
        self.due.retain(|due| !slots.contains(&due.slot));
        self.stacks.give_up_on(slots);
        self.nodes.remove(node);

        let of_culprit =
            self.ranks.range(self.layout().slots(loss.culprit)).map(|(_, it)| *it).min();
        let first_orphan = orphans.first().map(|rank| of_culprit.unwrap_or(*rank));
        let (summary, is_elastic) = (loss.summary(), self.rules.is_elastic());
        let is_running = self.phase == Phase::Running;
        // In a fixed job the report may be about something else, and this is why there is no restart.
        if is_elastic {
            self.say_of_a_node(summary.clone());
        } else if self.evidence.lost_nodes.is_empty() && (orphans.is_empty() || !is_running) {
            self.actions.push_back(Action::Announce(summary.clone()));
        }
        let last_heard = loss.last_heard;
        if !is_elastic || !orphans.is_empty() {
            self.evidence.lost_nodes.push(LostNode { first_orphan, loss });
        }
        if orphans.is_empty() {
            if !is_elastic && !is_running {
                self.stop(libc::SIGTERM, None, now);
            }
        } else if self.goes_on_after_losses() {
            self.hold_up(last_heard, now);
        } else {
            self.disturbed_since.get_or_insert(last_heard);
            if was_leaving && !self.is_ending && self.rules.restart == Restart::All {
                self.resize(summary.clone(), now);
            }
            self.stop(libc::SIGTERM, None, now);
        }
        let settle = |rank| Action::Settle { rank, lost: Some(format!("its {summary}")) };
        self.actions.extend(orphans.into_iter().map(settle));
        self.call_up_spares(now);
    }
}
