//! From one generation to the next while the survivors keep running.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::blame::Process;
use super::{Accusation, Action, Due, Phase, Policy, sizes};
use crate::job::agent::{Answer, Request};
use crate::job::generation::{Entrant, Lineage};
use crate::launcher::machines::Moment;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::machines::settings::Restart;
use crate::launcher::machines::timers::{Countdown, Reminder};
use crate::launcher::report::{CauseKind, cut};
use crate::text::{counted, numbered};
use crate::units::show_duration;

/// How long newcomers wait for others that are still starting, so as to come in together.
const GATHERING: Duration = Duration::from_secs(10);
/// Paces a rank whose wait to come in keeps timing out.
const FREE_RESTART_DELAY: Duration = Duration::from_secs(1);
/// A rejoin that takes longer than this is explained.
const SLOW_REJOIN: Duration = Duration::from_secs(3);
/// Each rank is told of them all, in one message.
const MOST_RUNS: usize = 4096;
const CAUSE_BYTES: usize = 512;

/// The processes that are not members of the present generation, by slot.
#[derive(Default)]
pub struct Outsiders {
    pub starting: BTreeMap<u32, Process>,
    /// In `pcoord_job_join`, or in a rejoin since their block was left out.
    pub waiting: BTreeMap<u32, Process>,
    /// Those that have been sent away. How they end does not matter.
    pub leaving: BTreeSet<u32>,
    /// When those that wait are called in, whoever is still starting.
    gathered_at: Option<Moment>,
}

impl Outsiders {
    pub fn count(&self) -> usize {
        self.starting.len() + self.waiting.len() + self.leaving.len()
    }

    pub fn has(&self, slot: u32) -> bool {
        self.starting.contains_key(&slot)
            || self.waiting.contains_key(&slot)
            || self.leaving.contains(&slot)
    }

    /// Returns the process, unless it was leaving.
    pub fn remove(&mut self, slot: u32) -> Option<Process> {
        self.leaving.remove(&slot);
        self.starting.remove(&slot).or(self.waiting.remove(&slot))
    }
}

/// Training is held up: a member has gone, or has asked to rejoin.
pub struct Change {
    /// By rank, what each survivor that waits has brought.
    pub brought: BTreeMap<u32, Option<u64>>,
    /// The rank that revoked the generation, or else the first to ask.
    pub asked_by: Option<u32>,
    /// It begins anew with the first rejoin, and again with the last.
    patience: Countdown,
    reminder: Reminder,
    are_all_here: bool,
    /// What the members that failed have cost.
    pub restarts: u32,
    drained: BTreeSet<String>,
}

impl Policy {
    pub(super) fn goes_on_after_losses(&self) -> bool {
        self.rules.restart == Restart::Rejoin && self.phase == Phase::Running && !self.is_ending
    }

    pub(super) fn hold_up(&mut self, since: Moment, now: Moment) -> &mut Change {
        self.disturbed_since.get_or_insert(since.min(now));
        self.change.get_or_insert_with(|| Change {
            brought: BTreeMap::new(),
            asked_by: None,
            patience: Countdown::new(self.rules.rejoin_timeout, now),
            reminder: Reminder::new(SLOW_REJOIN, now),
            are_all_here: false,
            restarts: 0,
            drained: BTreeSet::new(),
        })
    }

    pub(super) fn next_rejoin_timer(&self) -> Option<Moment> {
        match &self.change {
            _ if self.is_ending => None,
            Some(it) => Some(it.patience.next_timer().min(it.reminder.next_timer())),
            None => self.outsiders.gathered_at,
        }
    }

    /// A process is in `pcoord_job_rejoin`, or is a newcomer in `pcoord_job_join`.
    pub(super) fn rank_waits(&mut self, slot: u32, request: Request, now: Moment) {
        let is_healthy =
            self.outsiders.starting.get(&slot).is_some_and(|it| it.accusation.is_none());
        if is_healthy && let Some(process) = self.outsiders.starting.remove(&slot) {
            self.outsiders.waiting.insert(slot, process);
            self.outsiders.gathered_at.get_or_insert(now + GATHERING);
        } else if let Some(&rank) = self.ranks.get(&slot)
            && self.evidence.members[&rank].accusation.is_none()
        {
            let change = self.hold_up(now, now);
            change.brought.insert(rank, request.step);
            if change.asked_by.is_none() {
                change.patience.restart(now);
            }
            change.asked_by = change.asked_by.filter(|_| !request.has_revoked).or(Some(rank));
        }
    }

    /// For a member that has failed in a job that goes on.
    pub(super) fn replace_member(&mut self, rank: u32, now: Moment) {
        let process = self.evidence.members[&rank].clone();
        let at = process.ending.as_ref().map_or(now, |ending| ending.at);
        let is_with_the_last = self.hold_up(at, now).restarts > 0;
        if self.replace(&process, Some(rank), is_with_the_last, now) {
            self.hold_up(at, now).restarts += 1;
        }
    }

    /// For a member that has ended on a node which is leaving anyway.
    pub(super) fn lose_drained_rank(&mut self, node: u32, now: Moment) {
        let why = self.drain_text(node);
        match self.rules.restart {
            Restart::Rejoin => _ = self.hold_up(now, now).drained.insert(why),
            _ => self.resize(why, now),
        }
    }

    /// True if it is started again.
    fn replace(
        &mut self,
        old: &Process,
        rank: Option<u32>,
        is_with_the_last: bool,
        now: Moment,
    ) -> bool {
        let cause = self.evidence.cause_of(old, rank);
        let is_restarted = !self.budget.is_spent() && old.can_be_restarted();
        let fate = if is_restarted {
            let (at, when) = self.budget.spend(is_with_the_last, now);
            self.due.push(Due { at, slot: old.slot, restarts: old.restarts + 1, rank: None });
            format!("starting another{when}")
        } else if self.budget.is_spent() {
            "no restart is left for it".to_owned()
        } else {
            "no other is started".to_owned()
        };
        let text = format!("{}; {fate}", cause.headline());
        self.actions.push_back(Action::Remark { slot: old.slot, text });
        self.stacks.outlive(cause, old.ending.as_deref());
        is_restarted
    }

    pub(super) fn outsider_ended(&mut self, ending: Ending, now: Moment) {
        let (slot, was_waiting) = (ending.slot, self.outsiders.waiting.contains_key(&ending.slot));
        let Some(process) = self.outsiders.remove(slot) else { return };
        if !self.goes_on_after_losses() || self.nodes.is_leaving(self.layout().node_of(slot)) {
            return;
        }
        let has_succeeded = ending.succeeded() && process.accusation.is_none();
        let process = Process { ending: Some(Box::new(ending)), ..process };
        let cause = self.evidence.cause_of(&process, None);
        if self.is_fatal(&cause) {
            self.last_cause = Some(cause);
            self.stop(libc::SIGTERM, None, now);
        } else if has_succeeded || was_waiting {
            let fate = if has_succeeded { "no other is started" } else { "starting another" };
            let text = format!("{}, before it had come in; {fate}", cause.headline());
            self.actions.push_back(Action::Remark { slot, text });
            let (at, restarts) = (now + FREE_RESTART_DELAY, process.restarts + 1);
            self.due.extend((!has_succeeded).then_some(Due { at, slot, restarts, rank: None }));
        } else {
            self.replace(&process, None, false, now);
        }
    }

    /// Ends the outsiders in these slots. One that has never come in has nothing to save.
    pub(super) fn send_away(&mut self, slots: Range<u32>) {
        let Outsiders { starting, waiting, leaving, .. } = &mut self.outsiders;
        let all = starting
            .extract_if(slots.clone(), |_, _| true)
            .chain(waiting.extract_if(slots, |_, _| true));
        for (slot, process) in all {
            leaving.insert(slot);
            self.actions.push_back(match process.has_been_member {
                true => Action::Dismiss { slot, answer: Answer::Done },
                false => Action::Ranks(RankOrder::Kill { slot }),
            });
        }
    }

    /// Answers the members that wait for a generation which will not come.
    fn dismiss_members(&mut self) {
        let Some(change) = self.change.as_mut().filter(|it| !it.brought.is_empty()) else { return };
        let is_after_loss = self.rules.restart != Restart::Rejoin
            && matches!(self.phase, Phase::Stopping(_))
            && self.resizing.is_none()
            && self.evidence.interrupted.is_none();
        let answer = if is_after_loss { Answer::Unsupported } else { Answer::Done };
        for rank in std::mem::take(&mut change.brought).into_keys() {
            let (slot, answer) = (self.evidence.members[&rank].slot, answer.clone());
            self.actions.push_back(Action::Dismiss { slot, answer });
        }
    }

    pub(super) fn advance_rejoin(&mut self, now: Moment) {
        let is_running = self.phase == Phase::Running;
        if self.is_ending || !is_running {
            self.send_away(0..u32::MAX);
        }
        // Ranks that were asked to stop may need one more generation, to commit and save.
        if self.is_ending || !is_running && self.evidence.interrupted.is_none() {
            return self.dismiss_members();
        }
        let Some(change) = &mut self.change else {
            return self.call_for_rejoin(now);
        };
        if change.brought.len() == self.ranks.len() {
            if !std::mem::replace(&mut change.are_all_here, true) {
                change.patience.restart(now);
            }
            self.release_drained_ranks();
            match self.ranks.is_empty() {
                true if is_running => self.restart_as_a_whole(now),
                true => {}
                false => self.form_generation(now),
            }
        } else if is_running {
            self.await_survivors(now);
        }
    }

    /// Has the next commit come with a call to rejoin, if that would change the job.
    fn call_for_rejoin(&mut self, now: Moment) {
        let Outsiders { starting, waiting, gathered_at, .. } = &mut self.outsiders;
        gathered_at.take_if(|at| *at <= now || starting.is_empty());
        let can_grow = gathered_at.is_none() && waiting.len() >= self.rules.rank_multiple as usize;
        if (can_grow || !self.draining_ranks().is_empty())
            && self.goes_on_after_losses()
            && !std::mem::replace(&mut self.has_called_for_rejoin, true)
        {
            self.actions.push_back(Action::CallForRejoin);
        }
    }

    fn await_survivors(&mut self, now: Moment) {
        let Some(change) = &mut self.change else { return };
        let (is_late, is_slow) = (change.patience.has_expired(now), change.reminder.is_due(now));
        if !is_late && !is_slow {
            return;
        }
        let absent = self.ranks.values().copied().filter(|rank| !change.brought.contains_key(rank));
        let absent: BTreeSet<_> = absent.collect();
        if !is_late {
            let text =
                format!("waiting for {} to call pcoord_job_rejoin", numbered("rank", absent));
            return self.actions.push_back(Action::Announce(text));
        }
        change.patience.restart(now);
        let accusation = self.lateness("rejoin", now);
        absent.into_iter().for_each(|rank| self.rank_accused(rank, accusation.clone(), now));
    }

    fn draining_ranks(&self) -> BTreeSet<u32> {
        let slots = self.nodes.draining.keys().map(|node| self.layout().slots(*node));
        slots.flat_map(|slots| self.ranks.range(slots)).map(|(_, rank)| *rank).collect()
    }

    /// For each rank, its slot and whether it is there and not among `without`.
    fn survivors(&self, without: &BTreeSet<u32>) -> Vec<(u32, bool)> {
        let members = self.evidence.members.iter();
        members.map(|(rank, it)| (it.slot, it.is_running && !without.contains(rank))).collect()
    }

    /// They stay for another generation if only they could hand the latest step on.
    fn release_drained_ranks(&mut self) {
        let leaving = self.draining_ranks();
        let Some(Change { brought, .. }) = self.change.as_ref().filter(|_| !leaving.is_empty())
        else {
            return;
        };
        let (staying, multiple) = (self.survivors(&leaving), self.rules.rank_multiple);
        let highest = brought.values().max();
        if highest.is_some_and(Option::is_some)
            && !brought
                .iter()
                .any(|(rank, step)| Some(step) == highest && is_kept(&staying, *rank, multiple))
        {
            return;
        }
        for rank in leaving {
            let slot = self.evidence.members[&rank].slot;
            let text = self.drain_text(self.layout().node_of(slot));
            self.forget(slot);
            self.outsiders.leaving.insert(slot);
            self.change.iter_mut().for_each(|change| _ = change.drained.insert(text.clone()));
            self.actions.push_back(Action::Dismiss { slot, answer: Answer::Done });
        }
    }

    /// The ranks that failed cost one restart in all.
    fn restart_as_a_whole(&mut self, now: Moment) {
        self.budget.spent -= self.change.as_mut().map_or(0, |it| std::mem::take(&mut it.restarts));
        match self.evidence.cause() {
            Some(_) => self.stop(libc::SIGTERM, None, now),
            None => self.resize("the nodes that had the ranks are drained".to_owned(), now),
        }
    }

    /// Once every survivor waits.
    fn form_generation(&mut self, now: Moment) {
        let (before, multiple) = (self.survivors(&BTreeSet::new()), self.rules.rank_multiple);
        let waiting: Vec<_> = self.outsiders.waiting.keys().copied().collect();
        let slots = sizes::next_slots(&before, &waiting, multiple);
        let minimum = sizes::minimum(&self.rules, self.layout(), &self.nodes.active);
        if minimum.is_none_or(|minimum| slots.len() < minimum as usize) {
            return self.await_newcomers(self.ranks.len() + waiting.len(), now);
        }
        let Some(change) = &self.change else { return };
        let entrant = |slot| {
            let previous_rank =
                self.ranks.get(slot).copied().filter(|it| is_kept(&before, *it, multiple));
            Entrant { previous_rank, step: previous_rank.and_then(|rank| change.brought[&rank]) }
        };
        let entrants: Vec<_> = slots.iter().map(entrant).collect();
        let lineage = Lineage::of_a_rejoin(self.generations_begun, before.len() as u32, &entrants);
        if lineage.runs.len() > MOST_RUNS {
            let why = format!(
                "the survivors are in over {MOST_RUNS} separate runs, too many for a rejoin"
            );
            return self.resize(why, now);
        }
        let newcomers = entrants.iter().filter(|it| it.previous_rank.is_none()).count();
        let is_same = newcomers == 0 && slots.len() == before.len();
        let mut why = self.explain_change(newcomers);
        let step = lineage.donor.map(|_| lineage.step);
        if self.rejoined_at_step.replace(step).is_some_and(|last| is_same && step <= last) {
            why += ", with no step made since the last";
            if self.budget.is_spent() {
                return self.fail(format!("{why}, and no restart is left"), now);
            }
            self.budget.spent += 1;
            why = format!("{why} {}", self.budget.tally());
        }
        self.move_members(&slots);
        self.begin(lineage, slots, why, now);
    }

    fn explain_change(&self, newcomers: usize) -> String {
        let Some(Change { drained, asked_by, .. }) = &self.change else { return String::new() };
        let loss = self.evidence.cause().map(|cause| cut(&cause.headline(), CAUSE_BYTES));
        let came = (newcomers > 0).then(|| format!("{} came in", counted(newcomers, "rank")));
        let causes: Vec<_> = loss.into_iter().chain(drained.iter().cloned()).chain(came).collect();
        match asked_by {
            Some(rank) if causes.is_empty() => format!("rank {rank} asked for a rejoin"),
            _ => causes.join("; "),
        }
    }

    /// Survivors that the next generation has no room for wait with the newcomers.
    fn move_members(&mut self, slots: &[u32]) {
        let members = std::mem::take(&mut self.evidence.members).into_values();
        let survivors = members.filter(|it| it.is_running).map(|it| (it.slot, it));
        self.outsiders.waiting.extend(survivors);
        let processes = slots.iter().filter_map(|slot| self.outsiders.waiting.remove(slot));
        self.evidence.members = (0..).zip(processes).collect();
    }

    fn await_newcomers(&mut self, present: usize, now: Moment) {
        let shortage = self.shortage(present as u32);
        let may_come = !(self.outsiders.starting.is_empty() && self.due.is_empty())
            || self.nodes.active.len() < self.rules.most_nodes as usize
            || !self.nodes.signalled.is_empty();
        let Some(change) = &mut self.change else { return };
        if self.phase != Phase::Running {
            self.dismiss_members();
        } else if !may_come {
            self.fail(format!("{shortage}, and no more can come"), now);
        } else if change.patience.has_expired(now) {
            change.patience.restart(now);
            if !self.replace_hung_newcomers(now) {
                let waited = show_duration(self.rules.rejoin_timeout);
                self.fail(format!("{shortage}, and no more came within {waited}"), now);
            }
        } else if change.reminder.is_due(now) {
            self.actions.push_back(Action::Announce(format!("{shortage}; waiting for more")));
        }
    }

    /// False if there is none, or no restart is left for them.
    fn replace_hung_newcomers(&mut self, now: Moment) -> bool {
        let accusation = self.lateness("join", now);
        let hung = self
            .outsiders
            .starting
            .values_mut()
            .filter(|it| it.pid.is_some() && it.accusation.is_none());
        let kills = hung.map(|process| {
            process.accusation = Some(Box::new(accusation.clone()));
            Action::Ranks(RankOrder::KillWithStack { slot: process.slot })
        });
        let before = self.actions.len();
        self.actions.extend(kills);
        self.actions.len() > before && !self.budget.is_spent()
    }

    fn lateness(&self, call: &str, now: Moment) -> Accusation {
        Accusation {
            kind: CauseKind::Stalled,
            summary: format!("did not {call} within {}", show_duration(self.rules.rejoin_timeout)),
            message: format!("it is hung, or its program does not call pcoord_job_{call}"),
            code: None,
            at: now,
        }
    }
}

/// Whether the rank's whole block is among the survivors.
fn is_kept(survivors: &[(u32, bool)], rank: u32, multiple: u32) -> bool {
    let first = (rank - rank % multiple) as usize;
    survivors[first..first + multiple as usize].iter().all(|(_, is_there)| *is_there)
}
