//! Decides, for the whole job, when ranks start, stop and restart. It is fed events and the time,
//! and does no I/O.

mod blame;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use super::Moment;
use super::ending::Ending;
use super::message::{Note, RankEvent, RankOrder};
use super::settings::{Restart, Rules};
use crate::launcher::layout::Layout;
use crate::launcher::report::{Cause, CauseKind, Report};
use crate::text::numbered;
use crate::units::show_duration;
use blame::{Evidence, LostNode, Slot};

const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// After this long without a failure, the back-off starts again from nothing.
const STABLE_AFTER: Duration = Duration::from_secs(600);
/// A stop that takes longer than this is explained.
const SLOW_STOP: Duration = Duration::from_secs(3);
/// The report does not wait longer than this for stacks.
const STACK_PATIENCE: Duration = Duration::from_secs(30);
const RETRIED_KEPT: usize = 32;

/// Trouble with a rank whose process is still there.
#[derive(Clone, Debug, PartialEq)]
pub struct Accusation {
    pub kind: CauseKind,
    /// Such as "aborted the job".
    pub summary: String,
    pub message: String,
    /// The exit code that an abort asked for.
    pub code: Option<i32>,
    pub at: Moment,
}

/// A node that can no longer be reached.
#[derive(Debug)]
pub struct Loss {
    pub node: u32,
    /// The node that fell silent: the same one, or the one at the other end of its connection.
    pub culprit: u32,
    pub why: String,
    /// From the culprit.
    pub last_heard: Moment,
}

impl Loss {
    pub fn summary(&self, layout: &Layout) -> String {
        let Self { culprit, why, .. } = self;
        format!("node {culprit} (host {}) was lost: {why}", layout.host(*culprit))
    }
}

#[derive(Debug)]
pub enum Event {
    Note(Note),
    Accused { rank: u32, accusation: Accusation },
    NodeLost(Loss),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    StartAll {
        attempt: u32,
    },
    Ranks(RankOrder),
    /// Tell the store that a rank has gone: in good order, or else why not.
    Settle {
        rank: u32,
        lost: Option<String>,
    },
    Announce(String),
    /// A line that every rank might give cause for.
    Remark {
        rank: u32,
        text: String,
    },
    Finish(Box<Report>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// With when to explain that it is slow.
    Stopping(Option<Moment>),
    /// These two last until the time given, at the latest.
    BackingOff(Moment),
    AwaitingStacks(Moment),
    Finished,
}

#[derive(Default)]
pub struct Policy {
    rules: Rules,
    phase: Phase,
    evidence: Evidence,
    running: u32,
    /// Single ranks that wait out their back-off.
    due: Vec<(Moment, u32)>,
    attempt: u32,
    restarts: u32,
    /// Restarts since the job was last stable, and the time of the latest.
    streak: (u32, Moment),
    retried: VecDeque<Cause>,
    /// Ranks and pids whose stacks are still to be asked for, and those asked for.
    unasked: Vec<(u32, i32)>,
    awaited: Vec<(u32, i32)>,
    /// Once the last rank has ended.
    report: Option<Report>,
    /// Every node may get the same signal, and say so.
    signals: Vec<i32>,
    actions: VecDeque<Action>,
}

impl Policy {
    pub fn new(rules: Rules, layout: Layout) -> Self {
        let evidence = Evidence { layout, ..Evidence::default() };
        let mut policy = Self { rules, evidence, ..Self::default() };
        policy.start_all();
        policy
    }

    /// For a node that is cut off from the rest. It stops its own ranks, which count as running
    /// until it is told otherwise.
    pub fn alone(layout: Layout, node: u32, loss: Loss, now: Moment) -> Self {
        let (own, first_orphan) = (layout.ranks(node), Some(layout.ranks(loss.culprit).start));
        let (running, slots) =
            (own.len() as u32, own.map(|rank| (rank, Slot::started(0))).collect());
        let lost_nodes = vec![LostNode { loss, first_orphan }];
        let evidence = Evidence { layout, slots, lost_nodes, interrupted: None };
        let mut policy = Self { evidence, running, ..Self::default() };
        policy.stop(libc::SIGTERM, None, now);
        policy
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When `advance` next has something to do.
    pub fn next_timer(&self) -> Option<Moment> {
        match self.phase {
            Phase::Running => self.due.iter().map(|(at, _)| *at).min(),
            Phase::Stopping(explain_at) => explain_at,
            Phase::BackingOff(until) | Phase::AwaitingStacks(until) => Some(until),
            Phase::Finished => None,
        }
    }

    pub fn phase_name(&self) -> &'static str {
        match self.phase {
            Phase::Running => "running",
            Phase::Stopping(_) | Phase::AwaitingStacks(_) | Phase::Finished => "stopping",
            Phase::BackingOff(_) => "restarting",
        }
    }

    /// Whether the ranks are expected to make progress.
    pub fn is_undisturbed(&self) -> bool {
        self.phase == Phase::Running
            && self.due.is_empty()
            && self.evidence.slots.values().all(|slot| slot.accusation.is_none())
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        if self.phase == Phase::Finished {
            return;
        }
        match event {
            Event::Note(Note::Rank(RankEvent::Ended(ending))) => self.rank_ended(ending, now),
            Event::Accused { rank, accusation } => self.rank_accused(rank, accusation, now),
            Event::NodeLost(loss) => self.node_lost(loss, now),
            Event::Note(Note::Interrupted { signal }) if self.signals.contains(&signal) => {
                self.stop_awaiting_stacks(now)
            }
            Event::Note(Note::Interrupted { signal }) => {
                self.signals.push(signal);
                self.evidence.interrupted.get_or_insert(signal);
                let endings =
                    self.evidence.slots.values_mut().filter_map(|slot| slot.ending.as_mut());
                endings.for_each(|ending| ending.credit_to_interruption(signal, now));
                self.stop(signal, None, now);
                self.stop_awaiting_stacks(now);
            }
            Event::Note(Note::Rank(RankEvent::Stack { rank, pid, stack })) => {
                self.add_stack(rank, pid, stack)
            }
            Event::Note(_) => {}
        }
        self.advance(now);
    }

    fn stop_awaiting_stacks(&mut self, now: Moment) {
        if matches!(self.phase, Phase::AwaitingStacks(_)) {
            self.phase = Phase::AwaitingStacks(now);
        }
    }

    pub fn advance(&mut self, now: Moment) {
        match self.phase {
            Phase::Running => {
                for (_, rank) in self.due.extract_if(.., |(at, _)| *at <= now) {
                    let restarts = self.evidence.slots[&rank].restarts + 1;
                    self.evidence.slots.insert(rank, Slot::started(restarts));
                    self.running += 1;
                    self.actions.push_back(Action::Ranks(RankOrder::Restart { rank, restarts }));
                }
                if self.running == 0 && self.due.is_empty() {
                    self.conclude(now);
                }
            }
            Phase::Stopping(_) if self.running == 0 => self.restart_all_or_finish(now),
            Phase::Stopping(Some(at)) if at <= now => self.explain_slow_stop(),
            Phase::BackingOff(until) if until <= now => {
                self.attempt += 1;
                self.start_all();
            }
            _ => {}
        }
        // Only now, so that no restart waits behind a stack.
        let fetch = |&(rank, pid): &_| Action::Ranks(RankOrder::FetchStack { rank, pid });
        self.actions.extend(self.unasked.iter().map(fetch));
        self.awaited.append(&mut self.unasked);
        if matches!(self.phase, Phase::AwaitingStacks(until) if self.awaited.is_empty() || until <= now)
        {
            self.finish();
        }
    }

    fn start_all(&mut self) {
        self.phase = Phase::Running;
        self.running = self.evidence.layout.world_size();
        self.evidence.slots = (0..self.running).map(|rank| (rank, Slot::started(0))).collect();
        self.actions.push_back(Action::StartAll { attempt: self.attempt });
    }

    fn rank_ended(&mut self, mut ending: Ending, now: Moment) {
        if let Some(signal) = self.evidence.interrupted {
            ending.credit_to_interruption(signal, now);
        }
        let rank = ending.rank;
        let Some(slot) = self.evidence.running_slot(rank) else { return };
        let failed = !ending.succeeded() || slot.accusation.is_some();
        let spared = ending.told_of.filter(|_| ending.lost_peer);
        let lost = failed.then(|| blame::loss_text(&ending, slot.accusation.as_deref()));
        if ending.unkillable {
            let text = format!("rank {rank} (pid {}) {}", ending.pid, ending.summary);
            self.actions.push_back(Action::Remark { rank, text });
        }
        if !failed && self.phase == Phase::Running {
            self.actions
                .extend(blame::unheeded_failure(&ending).map(|text| Action::Remark { rank, text }));
        }
        slot.running = false;
        slot.ending = Some(Box::new(ending));
        self.running -= 1;
        let mut retry = None;
        if failed && self.phase == Phase::Running {
            let cause = self.evidence.cause_of_rank(rank);
            if self.rules.restart == Restart::Failed && self.may_retry(&cause) {
                retry = Some(cause);
            } else {
                // The signal goes first, so that the others do not all complain about the loss.
                self.stop(libc::SIGTERM, spared, now);
            }
        }
        self.actions.push_back(Action::Settle { rank, lost });
        if let Some(cause) = retry {
            let at = self.spend_restart(cause, &format!("rank {rank}"), now);
            self.evidence.slots.entry(rank).or_default().forgiven = true;
            self.due.push((at, rank));
        }
    }

    fn rank_accused(&mut self, rank: u32, accusation: Accusation, now: Moment) {
        let aborted = accusation.kind == CauseKind::Aborted;
        let running = self.phase == Phase::Running;
        let Some(slot) = self.evidence.running_slot(rank) else { return };
        if slot.accusation.is_some() || !(running || aborted) {
            return;
        }
        slot.accusation = Some(Box::new(accusation));
        if !aborted {
            self.actions.push_back(Action::Ranks(RankOrder::KillWithStack { rank }));
        }
        let alone =
            self.rules.restart == Restart::Failed && self.restarts < self.rules.max_restarts;
        if aborted || !alone {
            self.stop(libc::SIGTERM, Some(rank), now);
        }
    }

    fn node_lost(&mut self, loss: Loss, now: Moment) {
        let (node, mut orphans) = (loss.node, Vec::new());
        for rank in self.evidence.layout.ranks(node) {
            if let Some(slot) = self.evidence.running_slot(rank) {
                slot.running = false;
                self.running -= 1;
                orphans.push(rank);
            } else if self.due.iter().any(|(_, due)| *due == rank) {
                orphans.push(rank);
            }
        }
        let first_of_culprit = |rank| {
            if loss.culprit == node { rank } else { self.evidence.layout.ranks(loss.culprit).start }
        };
        let lost = LostNode { first_orphan: orphans.first().copied().map(first_of_culprit), loss };
        let why = format!("its {}", lost.loss.summary(&self.evidence.layout));
        // The report may be about something else, and this is why there is no restart.
        if self.evidence.lost_nodes.is_empty()
            && (orphans.is_empty() || self.phase != Phase::Running)
        {
            self.actions.push_back(Action::Announce(lost.loss.summary(&self.evidence.layout)));
        }
        self.evidence.lost_nodes.push(lost);
        self.awaited.retain(|(rank, _)| self.evidence.layout.node_of(*rank) != node);
        if !orphans.is_empty() || self.phase != Phase::Running {
            self.stop(libc::SIGTERM, None, now);
        }
        let settle = |rank| Action::Settle { rank, lost: Some(why.clone()) };
        self.actions.extend(orphans.into_iter().map(settle));
    }

    fn stop(&mut self, signal: i32, spared: Option<u32>, now: Moment) {
        match self.phase {
            Phase::Running => self.phase = Phase::Stopping(Some(now + SLOW_STOP)),
            Phase::BackingOff(_) => {
                self.restarts -= 1;
                // Its stack has been asked for, and may be here already.
                let cause = self.retried.pop_back();
                return self.await_stacks(Report { cause, ..self.evidence.report() }, now);
            }
            Phase::Stopping(_) if signal == libc::SIGKILL => {}
            _ => return,
        }
        self.due.clear();
        let interrupted = self.evidence.interrupted.is_some();
        self.actions.push_back(Action::Ranks(RankOrder::Stop { signal, interrupted, spared }));
    }

    fn may_retry(&self, cause: &Cause) -> bool {
        let aborted =
            |slot: &Slot| slot.accusation.as_ref().is_some_and(|a| a.kind == CauseKind::Aborted);
        let still_holds_its_devices =
            |slot: &Slot| slot.ending.as_ref().is_some_and(|ending| ending.unkillable);
        self.restarts < self.rules.max_restarts
            && self.evidence.interrupted.is_none()
            && self.evidence.lost_nodes.is_empty()
            && !self
                .evidence
                .slots
                .values()
                .any(|slot| aborted(slot) || still_holds_its_devices(slot))
            && cause.kind != CauseKind::NotStarted
            && !cause.code.is_some_and(|code| self.rules.no_retry_codes.contains(&code))
    }

    fn restart_all_or_finish(&mut self, now: Moment) {
        match self.evidence.cause() {
            Some(cause) if self.rules.restart == Restart::All && self.may_retry(&cause) => {
                self.phase = Phase::BackingOff(self.spend_restart(cause, "all ranks", now));
                self.advance(now);
            }
            _ => self.conclude(now),
        }
    }

    /// Returns when the restart is due.
    fn spend_restart(&mut self, cause: Cause, who: &str, now: Moment) -> Moment {
        let (streak, latest) = self.streak;
        let streak = if now.saturating_sub(latest) < STABLE_AFTER { streak } else { 0 };
        let delay = streak.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            let doubled = self.rules.backoff.saturating_mul(2u32.saturating_pow(doublings));
            doubled.min(LONGEST_BACKOFF.max(self.rules.backoff))
        });
        self.streak = (streak + 1, now);
        self.restarts += 1;
        let when =
            if delay.is_zero() { String::new() } else { format!(" in {}", show_duration(delay)) };
        self.actions.push_back(Action::Announce(format!(
            "{}\n  restarting {who}{when} (restart {} of {})",
            cause.headline(),
            self.restarts,
            self.rules.max_restarts
        )));
        if self.retried.len() == RETRIED_KEPT {
            self.retried.pop_front();
        }
        self.want_stack(&cause);
        self.retried.push_back(cause);
        now.saturating_add(delay)
    }

    fn explain_slow_stop(&mut self) {
        self.phase = Phase::Stopping(None);
        let slots = self.evidence.slots.iter();
        let slow = numbered("rank", slots.filter(|(_, slot)| slot.running).map(|(rank, _)| *rank));
        let reason = self.evidence.cause().map(|cause| format!("{}; ", cause.headline()));
        let reason = reason.unwrap_or_default();
        let hint = if self.evidence.interrupted == Some(libc::SIGINT) {
            "; a second Ctrl-C kills"
        } else {
            ""
        };
        self.actions
            .push_back(Action::Announce(format!("{reason}waiting for {slow} to stop{hint}")));
    }

    fn want_stack(&mut self, cause: &Cause) {
        let ending = cause.rank.and_then(|rank| self.evidence.slots.get(&rank)?.ending.as_ref());
        let reachable =
            self.evidence.lost_nodes.iter().all(|lost| Some(lost.loss.node) != cause.node);
        let crash = ending.filter(|ending| ending.has_stack && reachable);
        self.unasked.extend(crash.map(|ending| (ending.rank, ending.pid)));
    }

    fn add_stack(&mut self, rank: u32, pid: i32, stack: String) {
        self.awaited.retain(|awaited| *awaited != (rank, pid));
        let is_it = |cause: &&mut Cause| (cause.rank, cause.pid) == (Some(rank), Some(pid));
        if let Some(cause) =
            self.report.as_mut().and_then(|report| report.cause.as_mut()).filter(is_it)
        {
            cause.stack = stack;
        } else if let Some(cause) =
            self.retried.iter_mut().find(is_it).filter(|_| !stack.is_empty())
        {
            cause.stack = stack;
            let heading = format!("where rank {rank} (pid {pid}) was, before the restart");
            self.actions.push_back(Action::Announce(cause.with_stack(heading)));
        }
    }

    fn conclude(&mut self, now: Moment) {
        let report = self.evidence.report();
        if let Some(cause) = &report.cause {
            self.want_stack(cause);
        }
        self.await_stacks(report, now);
    }

    fn await_stacks(&mut self, report: Report, now: Moment) {
        self.report = Some(report);
        self.phase = Phase::AwaitingStacks(now + STACK_PATIENCE);
    }

    fn finish(&mut self) {
        self.phase = Phase::Finished;
        let retried = std::mem::take(&mut self.retried).into();
        let report =
            self.report.take().map(|report| Report { restarts: self.restarts, retried, ..report });
        self.actions.extend(report.map(|report| Action::Finish(Box::new(report))));
    }
}
