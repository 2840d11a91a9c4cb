//! Nodes that come, drain and are lost.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::blame::LostNode;
use super::{Action, Loss, Phase, Policy, sizes};
use crate::job::agent::SIGNAL_SPREAD;
use crate::launcher::layout::LayoutNode;
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::machines::settings::Restart;
use crate::launcher::report::{JobResult, Report};
use crate::units::show_duration;

#[derive(Default)]
pub struct Nodes {
    /// Those whose ranks may run.
    pub active: BTreeSet<u32>,
    pub spares: VecDeque<u32>,
    /// Nodes that have had SIGTERM, with when they begin to leave. By then all may have had it.
    pub signalled: BTreeMap<u32, Moment>,
    /// Those that are leaving, with when their ranks are killed.
    pub draining: BTreeMap<u32, Option<Moment>>,
}

impl Nodes {
    pub fn next_timer(&self) -> Option<Moment> {
        self.signalled.values().chain(self.draining.values().flatten()).min().copied()
    }

    pub fn is_leaving(&self, node: u32) -> bool {
        self.signalled.contains_key(&node) || self.draining.contains_key(&node)
    }

    pub fn has(&self, node: u32) -> bool {
        self.active.contains(&node)
            || self.draining.contains_key(&node)
            || self.spares.contains(&node)
    }

    fn remove(&mut self, node: u32) {
        self.active.remove(&node);
        self.spares.retain(|spare| *spare != node);
        self.signalled.remove(&node);
        self.draining.remove(&node);
    }
}

impl Policy {
    pub(super) fn node_title(&self, node: u32) -> String {
        format!("node {node} (host {})", self.layout().host(node))
    }

    pub(super) fn node_came(&mut self, node: LayoutNode, now: Moment) {
        let number = node.number;
        self.evidence.layout.insert(node);
        self.nodes.spares.push_back(number);
        self.call_up_spares(now);
        if self.spares().any(|spare| spare == number) {
            self.actions.push_back(Action::Announce(format!(
                "{} waits as a spare",
                self.node_title(number)
            )));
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
        while self.nodes.active.len() < self.rules.most_nodes as usize
            && let Some(node) = self.nodes.spares.pop_front()
        {
            self.nodes.active.insert(node);
            if may_grow && self.rules.restart == Restart::Rejoin {
                self.start_nodes(vec![node]);
            } else if may_grow && self.first_slots().is_some_and(|it| it.len() > self.ranks.len()) {
                self.resize(format!("{} has come", self.node_title(node)), now);
            }
        }
    }

    /// Restarts all ranks, at no cost to the budget.
    pub(super) fn resize(&mut self, why: String, now: Moment) {
        self.resizing.get_or_insert(why);
        if self.phase == Phase::Running {
            self.stop(libc::SIGTERM, None, now);
        }
    }

    fn has_members(&self, node: u32) -> bool {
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
        self.nodes.signalled.insert(node, now + SIGNAL_SPREAD);
        let rest = self.nodes.active.iter().chain(&self.nodes.spares).copied();
        let rest =
            rest.filter(|it| !self.nodes.is_leaving(*it)).take(self.rules.most_nodes as usize);
        let is_enough = sizes::first_slots(&self.rules, self.layout(), &rest.collect()).is_some();
        if !is_enough && self.has_members(node) {
            let text = format!(
                "without {} the job is below its minimum, so it stops",
                self.node_title(node)
            );
            self.actions.push_back(Action::Announce(text));
            self.interrupt(libc::SIGTERM, now);
        }
    }

    pub(super) fn drain_text(&self, node: u32) -> String {
        format!("{} is drained", self.node_title(node))
    }

    pub(super) fn advance_drains(&mut self, now: Moment) {
        let due = self.nodes.signalled.iter().filter(|(_, at)| **at <= now);
        for node in due.map(|(node, _)| *node).collect::<Vec<_>>() {
            self.begin_drain(node, now);
        }
        for (node, kill_at) in self.nodes.draining.clone() {
            if self.running_in(self.layout().slots(node)) == 0 {
                self.nodes.remove(node);
                self.stacks.give_up_on(self.layout().slots(node));
                let code = self.rules.stopped_exit_code.unwrap_or(0);
                let report = Report::new(JobResult::Interrupted, code, None);
                let report = Box::new(Report { interrupted_by: Some(libc::SIGTERM), ..report });
                self.actions.push_back(Action::Release { node, report });
            } else if kill_at.is_some_and(|at| at <= now) {
                self.nodes.draining.insert(node, None);
                let (title, grace) = (self.node_title(node), show_duration(self.rules.grace));
                let text = format!(
                    "{title} has not left within the grace of {grace}, so its ranks are killed"
                );
                self.actions.push_back(Action::Announce(text));
                let order =
                    RankOrder::Stop { signal: libc::SIGKILL, interrupted: true, spared: None };
                self.actions.push_back(Action::OnNodes(vec![node], order));
            }
        }
    }

    fn begin_drain(&mut self, node: u32, now: Moment) {
        let slots = self.layout().slots(node);
        self.nodes.remove(node);
        self.nodes.draining.insert(node, Some(now.saturating_add(self.rules.grace)));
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
        self.actions.push_back(Action::Announce(format!("{} leaves{when}", self.node_title(node))));
        self.call_up_spares(now);
    }

    pub(super) fn node_lost(&mut self, loss: Loss, now: Moment) {
        let (node, slots) = (loss.node, self.layout().slots(loss.node));
        if !self.nodes.has(node) {
            return;
        }
        let was_leaving = self.nodes.is_leaving(node);
        let mut orphans: Vec<_> = self.ranks.range(slots.clone()).map(|(_, rank)| *rank).collect();
        orphans
            .extend(self.due.iter().filter(|it| slots.contains(&it.slot)).filter_map(|it| it.rank));
        orphans.sort_unstable();
        slots.clone().for_each(|slot| self.forget(slot));
        self.due.retain(|due| !slots.contains(&due.slot));
        self.stacks.give_up_on(slots);
        self.nodes.remove(node);

        let first_orphan = orphans.first().map(|rank| if loss.culprit == node { *rank } else { 0 });
        let (summary, is_elastic) = (loss.summary(self.layout()), self.rules.is_elastic());
        let is_running = self.phase == Phase::Running;
        // The report may be about something else, and this is why there is no restart.
        if is_elastic || self.evidence.lost_nodes.is_empty() && (orphans.is_empty() || !is_running)
        {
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
                self.resizing.get_or_insert(summary.clone());
            }
            self.stop(libc::SIGTERM, None, now);
        }
        let settle = |rank| Action::Settle { rank, lost: Some(format!("its {summary}")) };
        self.actions.extend(orphans.into_iter().map(settle));
        self.call_up_spares(now);
    }
}
