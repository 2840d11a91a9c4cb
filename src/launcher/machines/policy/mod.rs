//! Decides, for the whole job, when ranks start, stop and restart. It is fed events and the time,
//! and does no I/O. This file takes the events; its siblings each add one job to `Policy`.

mod blame;
mod budget;
mod newcomers;
mod nodes;
mod overview;
mod rejoin;
mod sizes;
mod stacks;
mod start;
mod stop;
mod takeover;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Moment;
use super::ending::Ending;
use super::generation::Generation;
use super::message::{Note, RankEvent, RankOrder};
use super::settings::{Restart, Rules};
use super::timers::JoinWait;
use crate::job::agent::Answer;
use crate::launcher::layout::{Layout, LayoutNode};
use crate::launcher::report::{Cause, CauseKind, GenerationReport, Report};
use blame::LostNode;
pub use blame::{Evidence, Process, title};
use budget::Budget;
use newcomers::Outsiders;
use nodes::Nodes;
use rejoin::Change;
use stacks::Stacks;
pub use takeover::Returned;

/// Trouble with a rank whose process is still there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accusation {
    pub kind: CauseKind,
    /// Such as "aborted the job".
    pub summary: String,
    pub message: String,
    /// The exit code that an abort asked for.
    pub code: Option<i32>,
    pub at: Moment,
    pub hang: Hang,
}

/// What all ranks were doing when the job stalled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hang {
    /// The accused is no more to blame than any other, and the summary speaks of them all.
    pub is_tie: bool,
    pub stacks: String,
    pub recent: String,
}

impl Accusation {
    pub fn of_abort(code: i32, message: String, at: Moment) -> Self {
        let (kind, summary) = (CauseKind::Aborted, "aborted the job".to_owned());
        Self { kind, summary, message, code: Some(code), at, hang: Hang::default() }
    }

    pub fn of_silence(message: String, at: Moment) -> Self {
        let (kind, summary) = (CauseKind::Unresponsive, "stopped responding".to_owned());
        Self { kind, summary, message, code: None, at, hang: Hang::default() }
    }
}

/// A node that can no longer be reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub node: u32,
    /// The node that fell silent: the same one, or the one at the other end of its connection.
    pub culprit: u32,
    pub why: String,
    /// These two are of the culprit.
    pub host: String,
    pub last_heard: Moment,
}

impl Loss {
    pub fn summary(&self) -> String {
        let Self { culprit, host, why, .. } = self;
        format!("node {culprit} (host {host}) was lost: {why}")
    }
}

#[derive(Debug)]
pub enum Event {
    Note(Note),
    Accused {
        rank: u32,
        accusation: Accusation,
    },
    NodeCame(LayoutNode),
    /// Its launcher has had SIGTERM, and asks to be drained.
    NodeSignalled(u32),
    NodeLost(Loss),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Start its stores, and tell each node its part.
    Begin(Box<Generation>),
    /// For the node that has the slot, or else for all.
    Ranks(RankOrder),
    OnNodes(Vec<u32>, RankOrder),
    /// The last answer to a process that waits for a generation.
    Dismiss {
        slot: u32,
        answer: Answer,
    },
    /// Tell the store that a rank has gone: in good order, or else why not.
    Settle {
        rank: u32,
        lost: Option<String>,
    },
    /// Tell it to have the ranks rejoin after their next commit.
    CallForRejoin,
    Announce(String),
    /// A line that every rank might give cause for.
    Remark {
        slot: u32,
        text: String,
    },
    /// A drained node's end.
    Release {
        node: u32,
        report: Box<Report>,
    },
    /// The coordinator's own node is drained, so another must decide from here on.
    HandOver,
    Finish(Box<Report>),
}

impl Action {
    /// Whether a later coordinator must know of it, so that the voters must before any node does.
    fn is_binding(&self) -> bool {
        matches!(
            self,
            Self::Begin(_)
                | Self::Ranks(
                    RankOrder::Restart { .. } | RankOrder::Stop { .. } | RankOrder::Kill { .. }
                )
                | Self::OnNodes(..)
                | Self::Dismiss { .. }
                | Self::Release { .. }
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Running,
    /// With when to explain that it is slow.
    Stopping(Option<Moment>),
    /// These two last until the time given, at the latest.
    BackingOff(Moment),
    AwaitingStacks(Moment),
    /// No rank runs, since the nodes are too few.
    AwaitingNodes(JoinWait),
    Finished,
}

/// A single process that waits out its back-off.
#[derive(Serialize, Deserialize)]
struct Due {
    at: Moment,
    slot: u32,
    restarts: u32,
    /// `None` for a newcomer.
    rank: Option<u32>,
}

/// The voters keep a copy, from which the next coordinator goes on.
#[derive(Default, Serialize, Deserialize)]
pub struct Policy {
    rules: Rules,
    phase: Phase,
    nodes: Nodes,
    /// About the present generation's members.
    evidence: Evidence,
    /// By slot, the members that run.
    ranks: BTreeMap<u32, u32>,
    outsiders: Outsiders,
    due: Vec<Due>,
    budget: Budget,
    stacks: Stacks,

    attempts_begun: u32,
    generations_begun: u64,
    generation: Generation,
    #[serde(serialize_with = "start::latest_generations")]
    history: VecDeque<GenerationReport>,
    /// Since when the job has not been training.
    disturbed_since: Option<Moment>,
    change: Option<Change>,
    has_called_for_rejoin: bool,
    /// The highest step that was brought to this attempt's last rejoin.
    rejoined_at_step: Option<Option<u64>>,
    /// Why all ranks are to be restarted: at no cost, or after this failure.
    resizing: Option<String>,
    retried: Option<Cause>,
    /// Who has become the coordinator since the generation began.
    takeover: Option<String>,

    /// A member has exited with 0, so the job keeps its size.
    is_ending: bool,
    /// What ends the job, if it is not a member's failure: an outsider's, or the launcher's reason.
    last_cause: Option<Cause>,
    last_word: Option<String>,
    /// Once the last rank has ended.
    report: Option<Report>,
    /// Every node may get the same signal, and say so.
    signals: Vec<i32>,
    #[serde(skip)]
    time_without_store: Duration,
    #[serde(skip)]
    has_handed_over: bool,
    #[serde(skip)]
    actions: VecDeque<Action>,
    /// Something has changed that gave no binding action, and that the voters must know.
    #[serde(skip)]
    has_news_for_voters: bool,
}

impl Policy {
    pub fn new(rules: Rules, layout: Layout, now: Moment) -> Self {
        let nodes = Nodes::new(layout.known_nodes(), rules.most_nodes);
        let (budget, evidence) = (Budget::new(&rules), Evidence { layout, ..Evidence::default() });
        let mut policy = Self { rules, nodes, evidence, budget, ..Self::default() };
        policy.start_all(now);
        policy.advance(now);
        policy
    }

    /// For a node that is cut off from the rest. It stops the processes in its `own` slots with this
    /// signal. They count as running until it is told otherwise.
    pub fn alone(
        mut evidence: Evidence,
        own: Range<u32>,
        loss: Loss,
        signal: i32,
        now: Moment,
    ) -> Self {
        let of_culprit = evidence.layout.slots(loss.culprit);
        let first = evidence.members.iter().find(|(_, it)| of_culprit.contains(&it.slot));
        let first_orphan = Some(first.map_or(0, |(rank, _)| *rank));
        evidence.lost_nodes.push(LostNode { loss, first_orphan });
        let mut policy = Self { evidence, ..Self::default() };
        for (rank, process) in &mut policy.evidence.members {
            process.is_running = own.contains(&process.slot);
            policy.ranks.extend(process.is_running.then_some((process.slot, *rank)));
        }
        policy.outsiders.leaving =
            own.filter(|slot| !policy.ranks.contains_key(slot)).map(|it| (it, false)).collect();
        policy.stop(signal, None, now);
        policy
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Ask it after each event, before taking the actions.
    pub fn must_be_recorded(&mut self) -> bool {
        std::mem::take(&mut self.has_news_for_voters) || self.actions.iter().any(Action::is_binding)
    }

    /// Whether an action is waiting that must be taken before any further event.
    pub fn is_at_a_turn(&self) -> bool {
        self.actions
            .iter()
            .any(|it| matches!(it, Action::Begin(_) | Action::HandOver | Action::Finish(_)))
    }

    /// When `advance` next has something to do.
    pub fn next_timer(&self) -> Option<Moment> {
        let own = match self.phase {
            Phase::Running => {
                self.due.iter().map(|due| due.at).chain(self.next_rejoin_timer()).min()
            }
            Phase::Stopping(explain_at) => explain_at,
            Phase::BackingOff(until) => Some(until),
            Phase::AwaitingNodes(wait) => Some(wait.next_timer()),
            Phase::AwaitingStacks(until) => return Some(until),
            Phase::Finished => return None,
        };
        own.into_iter().chain(self.nodes.next_timer()).min()
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        if self.phase == Phase::Finished {
            return;
        }
        match event {
            Event::Note(Note::Rank(event)) => self.hear_of_rank(event, now),
            Event::Note(Note::Interrupted { signal }) => self.interrupt(signal, now),
            Event::Note(_) => {}
            Event::Accused { rank, accusation } => self.rank_accused(rank, accusation, now),
            Event::NodeCame(node) => {
                self.has_news_for_voters = true;
                self.node_came(node, now)
            }
            Event::NodeSignalled(node) => self.node_signalled(node, now),
            Event::NodeLost(loss) => {
                self.has_news_for_voters = true;
                self.node_lost(loss, now)
            }
        }
        self.advance(now);
    }

    fn hear_of_rank(&mut self, event: RankEvent, now: Moment) {
        match event {
            RankEvent::Started { slot, pid } => self.note_pid(slot, pid),
            RankEvent::Waiting { slot, request } => self.rank_waits(slot, request, now),
            RankEvent::Aborted { slot, code, message } => {
                self.aborted(slot, Accusation::of_abort(code, message, now))
            }
            RankEvent::Frozen { slot } => self.rank_is_frozen(slot, now),
            RankEvent::Ended(mut ending) => {
                if ending.was_fenced && self.phase == Phase::Running {
                    ending.summary = "was stopped while its node had no majority".to_owned();
                    ending.stopped_with = None;
                }
                let node = self.layout().node_of(ending.slot);
                self.nodes.emptier.extend(self.nodes.draining.get(&node));
                match self.ranks.get(&ending.slot) {
                    Some(&rank) => self.member_ended(rank, ending, now),
                    None => self.outsider_ended(ending, now),
                }
            }
            RankEvent::Stack { slot, pid, stack } => {
                let process = (self.layout().node_of(slot), slot, pid);
                let when = match self.rules.restart {
                    Restart::Rejoin => "when it failed",
                    _ => "before the restart",
                };
                let last = self.report.as_mut().and_then(|report| report.cause.as_mut());
                self.actions
                    .extend(self.stacks.add(process, stack, last, when).map(Action::Announce));
            }
        }
    }

    pub fn note_pid(&mut self, slot: u32, pid: i32) {
        let member = self.ranks.get(&slot).and_then(|rank| self.evidence.members.get_mut(rank));
        let Outsiders { starting, waiting, .. } = &mut self.outsiders;
        let process = member.or(starting.get_mut(&slot)).or(waiting.get_mut(&slot));
        process.into_iter().for_each(|process| process.pid = Some(pid));
    }

    pub fn advance(&mut self, now: Moment) {
        if !matches!(self.phase, Phase::AwaitingStacks(_) | Phase::Finished) {
            self.advance_drains(now);
        }
        if matches!(self.phase, Phase::Running | Phase::Stopping(_)) && !self.has_handed_over {
            self.start_due(now);
            self.advance_rejoin(now);
        }
        if self.has_handed_over {
            return;
        }
        let running = self.ranks.len() + self.outsiders.count();
        match self.phase {
            Phase::Running if running == 0 && self.due.is_empty() => self.conclude(now),
            // A drain may explain why the ranks have ended.
            Phase::Stopping(_) if running == 0 && self.nodes.signalled.is_empty() => {
                self.restart_all_or_finish(now)
            }
            Phase::Stopping(Some(at)) if at <= now => self.explain_slow_stop(),
            Phase::BackingOff(until) if until <= now => self.start_all(now),
            Phase::AwaitingNodes(_) => self.start_all(now),
            _ => {}
        }
        // Only now, so that no restart waits behind a stack.
        self.actions.extend(self.stacks.ask());
        if matches!(self.phase, Phase::AwaitingStacks(until) if self.stacks.are_all_here() || until <= now)
        {
            self.finish();
        }
    }

    /// The slot's process is no longer waited for.
    fn forget(&mut self, slot: u32) {
        self.outsiders.remove(slot);
        let Some(rank) = self.ranks.remove(&slot) else { return };
        self.evidence.members.entry(rank).and_modify(|process| process.is_running = false);
        self.change.iter_mut().for_each(|change| _ = change.brought.remove(&rank));
    }

    fn member_ended(&mut self, rank: u32, mut ending: Ending, now: Moment) {
        let (slot, is_running) = (ending.slot, self.phase == Phase::Running);
        let node = self.layout().node_of(slot);
        let is_drained =
            self.nodes.is_leaving(node) && !self.is_ending && self.evidence.interrupted.is_none();
        match self.evidence.interrupted {
            Some(signal) => ending.credit_to_interruption(signal, now),
            // The signal that drains a node may reach its ranks too.
            None if is_drained => ending.stopped_with = Some(libc::SIGTERM),
            None => {}
        }
        let spared = ending.told_of.filter(|_| ending.lost_peer);
        self.forget(slot);
        let process = self.evidence.members.entry(rank).or_default();
        let has_failed = !ending.succeeded() || process.accusation.is_some() || is_drained;
        let lost = has_failed.then(|| blame::loss_text(&ending, process.accusation.as_deref()));
        let remark = match ending.unkillable {
            true => Some(format!("rank {rank} (pid {}) {}", ending.pid, ending.summary)),
            false => blame::unheeded_failure(rank, &ending).filter(|_| !has_failed && is_running),
        };
        self.actions.extend(remark.map(|text| Action::Remark { slot, text }));
        process.ending = Some(Box::new(ending));
        let settle = Action::Settle { rank, lost };

        if is_drained {
            self.lose_drained_rank(node, now);
        } else if is_running && !has_failed {
            self.has_news_for_voters |= !std::mem::replace(&mut self.is_ending, true);
            self.due.retain(|due| due.rank.is_some());
        } else if is_running {
            let cause = self.evidence.cause_of(&self.evidence.members[&rank], Some(rank));
            if self.goes_on_after_losses() && !self.is_fatal(&cause) {
                self.actions.push_back(settle);
                return self.replace_member(rank, now);
            } else if self.rules.restart == Restart::Failed && self.may_retry(&cause) {
                self.actions.push_back(settle);
                return self.restart_member(rank, cause, now);
            }
            // The signal goes first, so that the others do not all complain about the loss.
            self.stop(libc::SIGTERM, spared, now);
        }
        self.actions.push_back(settle);
    }

    fn rank_accused(&mut self, rank: u32, accusation: Accusation, now: Moment) {
        let aborted = accusation.kind == CauseKind::Aborted;
        let Some(process) = self.evidence.members.get_mut(&rank).filter(|it| it.is_running) else {
            return;
        };
        if process.accusation.is_some() || !(self.phase == Phase::Running || aborted) {
            return;
        }
        let silence = match accusation.kind {
            CauseKind::Unresponsive => Some(self.rules.heartbeat_timeout()),
            CauseKind::Stalled => self.rules.progress_timeout,
            _ => None,
        };
        self.disturbed_since.get_or_insert(now.saturating_sub(silence.unwrap_or_default()));
        let is_tie = accusation.hang.is_tie;
        process.accusation = Some(Box::new(accusation));
        self.change.iter_mut().for_each(|change| _ = change.brought.remove(&rank));
        let (slot, alone) =
            (process.slot, self.rules.restart == Restart::Failed && !self.budget.is_spent());
        let goes_on = !aborted && (alone || self.goes_on_after_losses());
        if !aborted && (goes_on || !is_tie) {
            self.actions.push_back(Action::Ranks(RankOrder::KillWithStack { slot }));
        }
        if !goes_on {
            self.stop(libc::SIGTERM, Some(rank).filter(|_| !is_tie), now);
        }
    }

    /// Whether it ends the job under every policy.
    fn is_fatal(&self, cause: &Cause) -> bool {
        cause.kind == CauseKind::Aborted
            || cause.code.is_some_and(|it| self.rules.no_retry_codes.contains(&it))
    }

    fn may_start_again(&self) -> bool {
        let is_in_the_way = |it: &Process| it.has_aborted() || it.still_holds_its_devices();
        self.evidence.interrupted.is_none()
            && (self.last_cause.is_none() && self.last_word.is_none())
            && (self.evidence.lost_nodes.is_empty() || self.rules.is_elastic())
            && !(self.is_ending && self.rules.restart == Restart::Rejoin)
            && !self.evidence.members.values().any(is_in_the_way)
    }

    fn may_retry(&self, cause: &Cause) -> bool {
        !self.budget.is_spent()
            && self.may_start_again()
            && cause.kind != CauseKind::NotStarted
            && !self.is_fatal(cause)
    }
}
