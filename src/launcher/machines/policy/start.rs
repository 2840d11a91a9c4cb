//! Starts all ranks or single ones, and begins each generation.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::blame::Process;
use super::{Action, Due, Phase, Policy, sizes};
use crate::job::generation::Lineage;
use crate::launcher::machines::Moment;
use crate::launcher::machines::generation::Generation;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::machines::settings::Restart;
use crate::launcher::machines::timers::JoinWait;
use crate::launcher::report::{Cause, GenerationReport};
use crate::text::counted;
use crate::units::show_duration;

const GENERATIONS_KEPT: usize = 10_000;
/// The voters are sent the whole record before each decision, so every recovery pays for its size.
const GENERATIONS_RECORDED: usize = 100;

pub(super) fn latest_generations<S: serde::Serializer>(
    history: &VecDeque<GenerationReport>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(history.range(history.len().saturating_sub(GENERATIONS_RECORDED)..))
}

impl Policy {
    pub(super) fn first_slots(&self) -> Option<Vec<u32>> {
        sizes::first_slots(
            &self.rules,
            self.layout(),
            &self.nodes.in_rank_order(&self.nodes.active),
        )
    }

    /// Says what the job has and what it needs.
    pub(super) fn shortage(&self, ranks: u32) -> String {
        let nodes = counted(self.nodes.active.len(), "node");
        let needed = match sizes::minimum(&self.rules, self.layout(), &self.nodes.active) {
            Some(minimum) => counted(minimum as usize, "rank"),
            None => counted(self.rules.least_nodes as usize, "node"),
        };
        let multiple = match self.rules.rank_multiple {
            1 => String::new(),
            multiple => format!(", with ranks in a multiple of {multiple}"),
        };
        format!(
            "the job has {} and {nodes}, but needs at least {needed}{multiple}",
            counted(ranks as usize, "rank")
        )
    }

    pub(super) fn restart_all_or_finish(&mut self, now: Moment) {
        let cause = self.evidence.cause();
        // Ranks fail when a peer obeys the signal first.
        let is_free =
            self.resizing.is_some() && !cause.as_ref().is_some_and(|it| self.is_fatal(it));
        let at = match cause {
            _ if is_free && self.may_start_again() => now,
            Some(cause) if self.rules.restart != Restart::Failed && self.may_retry(&cause) => {
                self.actions.extend(self.missing_rejoin().map(Action::Announce));
                self.retried = Some(cause.clone());
                let who =
                    if self.has_replaced_members() { "all ranks instead" } else { "all ranks" };
                self.spend_restart(cause, who, now)
            }
            _ => return self.conclude(now),
        };
        self.phase = Phase::BackingOff(at);
        self.advance(now);
    }

    pub(super) fn restart_member(&mut self, rank: u32, cause: Cause, now: Moment) {
        let at = self.spend_restart(cause, &format!("rank {rank}"), now);
        let process = self.evidence.members.entry(rank).or_default();
        process.forgiven = true;
        self.due.push(Due {
            at,
            slot: process.slot,
            restarts: process.restarts + 1,
            rank: Some(rank),
        });
    }

    /// Returns when the restart is due.
    fn spend_restart(&mut self, cause: Cause, who: &str, now: Moment) -> Moment {
        let (at, when) = self.budget.spend(self.has_replaced_members(), now);
        let text = format!("{}\n  restarting {who}{when}", cause.with_hang(cause.headline()));
        self.actions.push_back(Action::Announce(text));
        let ending = self.evidence.reachable_ending(&cause);
        self.stacks.outlive(cause, ending);
        at
    }

    pub(super) fn start_due(&mut self, now: Moment) {
        for Due { slot, restarts, rank, .. } in
            self.due.extract_if(.., |due| due.at <= now).collect::<Vec<_>>()
        {
            match rank {
                Some(rank) => {
                    self.evidence.members.insert(rank, Process::started(slot, restarts));
                    self.ranks.insert(slot, rank);
                }
                None => self.start_newcomer(slot, restarts, now),
            }
            self.actions.push_back(Action::Ranks(RankOrder::Restart { slot, restarts, rank }));
        }
    }

    /// Their slots that are not members start as newcomers.
    pub(super) fn start_nodes(&mut self, nodes: Vec<u32>, now: Moment) {
        let slots = nodes.iter().flat_map(|node| self.evidence.layout.slots(*node));
        let newcomers: Vec<_> = slots.filter(|slot| !self.ranks.contains_key(slot)).collect();
        newcomers.into_iter().for_each(|slot| self.start_newcomer(slot, 0, now));
        self.actions.push_back(Action::OnNodes(nodes, RankOrder::StartAll));
    }

    pub(super) fn start_all(&mut self, now: Moment) {
        let Some(slots) = self.first_slots() else { return self.await_nodes(now) };
        let used: BTreeSet<_> = slots.iter().map(|slot| self.layout().node_of(*slot)).collect();
        let is_used = |node: &u32| self.rules.restart == Restart::Rejoin || used.contains(node);
        let nodes = self.nodes.active.iter().copied().filter(is_used).collect();
        let retried = self.retried.take().map(|cause| cause.summary);
        let why = self.resizing.take().or(retried).unwrap_or_default();
        (self.phase, self.is_ending, self.rejoined_at_step) = (Phase::Running, false, None);
        self.evidence.members =
            (0..).zip(slots.iter().map(|slot| Process::started(*slot, 0))).collect();
        self.attempts_begun += 1;
        self.begin(Lineage::of_a_start(self.generations_begun), slots, why, now);
        self.start_nodes(nodes, now);
    }

    fn await_nodes(&mut self, now: Moment) {
        let ranks = self.nodes.active.iter().map(|node| self.layout().slots(*node).len() as u32);
        let (shortage, timeout) = (self.shortage(ranks.sum()), self.rules.rejoin_timeout);
        let mut wait = match self.phase {
            Phase::AwaitingNodes(wait) => wait,
            _ => JoinWait::new(timeout, now),
        };
        let (is_late, is_slow) = (wait.limit.has_expired(now), wait.reminder.is_due(now));
        self.phase = Phase::AwaitingNodes(wait);
        if self.nodes.active.len() == self.rules.most_nodes as usize {
            self.fail(format!("{shortage}, and no more can come"), now);
        } else if is_late {
            self.fail(
                format!("{shortage}, and no more came within {}", show_duration(timeout)),
                now,
            );
        } else if is_slow {
            self.actions.push_back(Action::Announce(format!("{shortage}; waiting for more")));
        }
    }

    /// The members are in place.
    pub(super) fn begin(&mut self, lineage: Lineage, slots: Vec<u32>, cause: String, now: Moment) {
        self.ranks = slots.iter().copied().zip(0..).collect();
        self.evidence.members.values_mut().for_each(|process| process.has_been_member = true);
        self.evidence.world_size = slots.len() as u32;
        self.evidence.lost_nodes.clear();
        self.evidence.layout.retain(|node| self.nodes.has(node));
        (self.change, self.has_called_for_rejoin, self.stacks.recent) = (None, false, 0);
        self.generations_begun += 1;

        let pause =
            self.disturbed_since.take().map(|since| now.saturating_sub(since)).unwrap_or_default();
        let (attempt, restarts) = (self.attempts_begun - 1, self.budget.spent);
        let (generation, step, world_size) = (lineage.generation, lineage.step, slots.len() as u32);
        self.generation = Generation { lineage, attempt, restarts, slots };
        if generation > 0 {
            let takeover = self.takeover.take().filter(|takeover| *takeover != cause);
            let causes: Vec<_> =
                [cause].into_iter().chain(takeover).filter(|it| !it.is_empty()).collect();
            let (cause, seconds) = (causes.join("; "), pause.as_micros() as f64 / 1e6);
            if self.history.len() == GENERATIONS_KEPT {
                self.history.pop_front();
            }
            self.history.push_back(GenerationReport {
                generation,
                world_size,
                step,
                cause,
                seconds,
            });
        }
        self.actions.extend(self.generation_line().map(Action::Announce));
        self.actions.push_back(Action::Begin(Box::new(self.generation.clone())));
    }

    /// What every launcher says of the present generation.
    pub fn generation_line(&self) -> Option<String> {
        let is_rejoin = self.generation.lineage.is_rejoin();
        let GenerationReport { generation, world_size, step, cause, seconds } =
            self.history.back().filter(|_| self.rules.is_elastic() || is_rejoin)?;
        let from = if is_rejoin { format!("at step {step}") } else { "started anew".into() };
        let size = counted(*world_size as usize, "rank");
        let pause = show_duration(Duration::from_micros((seconds * 1e6).round() as u64));
        Some(format!("generation {generation} has {size}, {from} after {pause}: {cause}"))
    }
}
