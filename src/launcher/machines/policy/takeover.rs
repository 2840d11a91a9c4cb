//! From one coordinator to the next. The voters' copy says what was decided, and the nodes say what
//! has become of it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::newcomers::farewell;
use super::rejoin::SLOW_REJOIN;
use super::stop::SLOW_STOP;
use super::{Accusation, Action, Due, Loss, Phase, Policy};
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::{NodeState, Note, RankEvent, RankOrder};
use crate::launcher::machines::timers::{JoinWait, Reminder};
use crate::launcher::report::CauseKind;
use crate::units::show_duration;

/// A node that has found the new coordinator.
pub struct Returned {
    pub state: NodeState,
    /// All that it has to say of its present processes, some of which may be known.
    pub notes: Vec<Note>,
}

impl Policy {
    pub(super) fn must_hand_over(&self) -> bool {
        let own = self.nodes.coordinator;
        self.nodes.draining.contains(&own) && !self.has_members(own)
    }

    pub(super) fn hand_over(&mut self) {
        if !std::mem::replace(&mut self.has_handed_over, true) {
            self.actions.push_back(Action::HandOver);
        }
    }

    /// The answer to `HandOver`, if no node can follow this one.
    pub fn stop_instead(&mut self, now: Moment) {
        self.nodes.retire(self.nodes.coordinator);
        self.has_handed_over = false;
        self.interrupt(libc::SIGTERM, now);
        self.advance(now);
    }

    /// `shift` turns a moment of the last coordinator's into ours.
    pub fn move_to_our_clock(&mut self, shift: impl Fn(Moment) -> Moment) {
        let move_one = |at: &mut Moment| *at = shift(*at);
        for process in self.evidence.members.values_mut() {
            process.ending.iter_mut().for_each(|it| move_one(&mut it.at));
            process.accusation.iter_mut().for_each(|it| move_one(&mut it.at));
        }
        self.evidence.lost_nodes.iter_mut().for_each(|it| move_one(&mut it.loss.last_heard));
        self.due.iter_mut().for_each(|due| move_one(&mut due.at));
        let outsiders = [&mut self.outsiders.gathered_at, &mut self.outsiders.overdue_at];
        outsiders.into_iter().chain([&mut self.disturbed_since]).flatten().for_each(move_one);
        move_one(&mut self.evidence.interrupted_at);
        move_one(&mut self.budget.streak.1);
        self.nodes.timers = self.nodes.timers.iter().map(|&(at, node)| (shift(at), node)).collect();
        if let Phase::BackingOff(until) = &mut self.phase {
            move_one(until);
        }
    }

    /// Goes on as the coordinator on node `own`. Leaves in `returned` the notes that are to be heard.
    pub fn take_over(
        &mut self,
        own: u32,
        returned: &mut BTreeMap<u32, Returned>,
        lost: Vec<Loss>,
        now: Moment,
    ) {
        let text = format!("{} has taken over as the coordinator", self.node_title(own));
        self.actions.push_back(Action::Announce(text.clone()));
        (self.nodes.coordinator, self.takeover) = (own, Some(text.clone()));
        self.has_news_for_voters = true;
        self.restart_waits(now);
        // The store is gone, and with it the generation. That is no rank's fault.
        self.rejoined_at_step = None;
        if self.goes_on_after_losses() {
            self.hold_up(lost.iter().map(|it| it.last_heard).min().unwrap_or(now), now);
        }
        let mut has_all_members = true;
        for (node, returned) in returned {
            has_all_members &= self.compare_processes(*node, returned, now);
        }
        if !has_all_members && self.is_ending {
            self.fail(format!("{text}, too late to start all ranks"), now);
        }
        self.repeat_orders();
        lost.into_iter().for_each(|loss| self.node_lost(loss, now));
        if self.phase == Phase::Running && !self.is_ending && !self.goes_on_after_losses() {
            self.resize(text, now);
        }
        self.nodes.emptier.extend(&self.nodes.draining);
        self.advance(now);
    }

    /// Stands in for the store's timeouts. Call it at this interval until the next generation.
    pub fn watch_without_store(&mut self, interval: Duration, now: Moment) {
        self.actions.push_back(Action::Ranks(RankOrder::LookForFrozen));
        self.time_without_store += interval;
        // A job that is ending has no rejoin that a stuck rank would miss.
        let limit = self.rules.progress_timeout.map(|it| it.max(self.rules.rejoin_timeout));
        if let Some(limit) = limit.filter(|it| self.is_ending && self.time_without_store > *it) {
            let accusation = Accusation {
                summary: format!("did not exit within {}", show_duration(limit)),
                message: "the job is ending, and has lost the store that watched its progress"
                    .to_owned(),
                ..self.lateness("rejoin", now)
            };
            for rank in self.ranks.values().copied().collect::<Vec<_>>() {
                self.rank_accused(rank, accusation.clone(), now);
            }
        }
    }

    /// Otherwise only `--rejoin-timeout` would end the wait for it.
    pub(super) fn rank_is_frozen(&mut self, slot: u32, now: Moment) {
        if let Some(rank) = self.rank_of(slot).filter(|_| self.takeover.is_some()) {
            let why =
                "its process is stopped, and its generation has lost the coordinator".to_owned();
            self.rank_accused(rank, Accusation::of_silence(why, now), now);
        }
    }

    /// Nobody has had a chance to come while there was no coordinator.
    fn restart_waits(&mut self, now: Moment) {
        self.phase = match self.phase {
            Phase::Stopping(_) => Phase::Stopping(Some(now + SLOW_STOP)),
            Phase::AwaitingNodes(_) => {
                Phase::AwaitingNodes(JoinWait::new(self.rules.rejoin_timeout, now))
            }
            Phase::AwaitingStacks(_) | Phase::Finished => Phase::AwaitingStacks(now),
            phase => phase,
        };
        if let Some(change) = &mut self.change {
            change.patience.restart(now);
            change.reminder = Reminder::new(SLOW_REJOIN, now);
        }
        self.outsiders.killed_at = None;
        // Those that still wait will say so.
        let waiting = std::mem::take(&mut self.outsiders.waiting);
        self.outsiders.starting.extend(waiting);
    }

    /// Finds the starts that never reached the node. False if one was a member's.
    fn compare_processes(&mut self, node: u32, returned: &mut Returned, now: Moment) -> bool {
        let Returned { state, notes } = returned;
        let (mut has_all_members, attempt) = (true, self.generation.attempt);
        for slot in self.layout().slots(node) {
            let member = self.ranks.get(&slot).map(|rank| &self.evidence.members[rank]);
            let expected = member.or(self.outsiders.starting.get(&slot)).map(|it| it.restarts);
            let has_ended =
                |it: &Note| matches!(it, Note::Rank(RankEvent::Ended(it)) if it.slot == slot);
            match (expected, state.starts.get(&slot)) {
                (Some(restarts), start) if start != Some(&(attempt, restarts)) => {
                    has_all_members &= member.is_none();
                    self.forget(slot);
                    let is_wanted = self.goes_on_after_losses() && self.keeps(node);
                    self.due.extend(is_wanted.then_some(Due {
                        at: now,
                        slot,
                        restarts,
                        rank: None,
                    }));
                }
                (None, start) if start.is_none() || notes.iter().any(has_ended) => {
                    self.forget(slot)
                }
                _ => {}
            }
        }
        let is_expected = |slot| self.ranks.contains_key(&slot) || self.outsiders.has(slot);
        notes.retain(|note| !matches!(note, Note::Rank(event) if !is_expected(event.slot())));
        has_all_members
    }

    /// Those that end processes, since they too may not have arrived.
    fn repeat_orders(&mut self) {
        let leaving = self.outsiders.leaving.iter();
        self.actions.extend(leaving.map(|(slot, was_member)| farewell(*slot, *was_member)));
        let processes = self.evidence.members.values().chain(self.outsiders.starting.values());
        let is_stuck = |it: &&super::Process| {
            it.is_running && it.accusation.as_ref().is_some_and(|it| it.kind != CauseKind::Aborted)
        };
        let kill = |it: &super::Process| Action::Ranks(RankOrder::KillWithStack { slot: it.slot });
        self.actions.extend(processes.filter(is_stuck).map(kill));
        if matches!(self.phase, Phase::Stopping(_)) {
            let kill = Some(libc::SIGKILL).filter(|it| self.signals.contains(it));
            self.order_stop(kill.or(self.evidence.interrupted).unwrap_or(libc::SIGTERM), None);
        }
    }
}
