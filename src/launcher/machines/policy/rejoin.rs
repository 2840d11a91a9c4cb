//! From one generation to the next while the survivors keep running.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Accusation, Action, Phase, Policy, sizes};
use crate::job::agent::{Answer, Request};
use crate::job::generation::{Entrant, Lineage};
use crate::launcher::machines::Moment;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::settings::Restart;
use crate::launcher::machines::timers::{Countdown, Reminder};
use crate::launcher::report::{CauseKind, cut};
use crate::text::{counted, numbered};
use crate::units::show_duration;

/// A rejoin that takes longer than this is explained.
pub const SLOW_REJOIN: Duration = Duration::from_secs(3);
/// Each rank is told of them all, in one message.
const MOST_RUNS: usize = 4096;
const CAUSE_BYTES: usize = 512;

/// Training is held up: a member has gone, or has asked to rejoin.
#[derive(Serialize, Deserialize)]
pub struct Change {
    /// By rank, what each survivor that waits has brought.
    #[serde(skip)]
    pub brought: BTreeMap<u32, Option<u64>>,
    /// The rank that revoked the generation, or else the first to ask.
    pub asked_by: Option<u32>,
    /// It begins anew with the first rejoin, and again with the last.
    pub patience: Countdown,
    pub reminder: Reminder,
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
            _ if self.is_ending => self.outsiders.killed_at,
            Some(it) => Some(it.patience.next_timer().min(it.reminder.next_timer())),
            None => self.outsiders.gathered_at.into_iter().chain(self.outsiders.overdue_at).min(),
        }
    }

    /// A process is in `pcoord_job_rejoin`, or is a newcomer in `pcoord_job_join`.
    pub(super) fn rank_waits(&mut self, slot: u32, request: Request, now: Moment) {
        self.newcomer_waits(slot, now);
        if let Some(&rank) = self.ranks.get(&slot)
            && self.evidence.members[&rank].accusation.is_none()
            && request.after == Some(self.generation.lineage.generation)
        {
            let change = self.hold_up(now, now);
            change.brought.insert(rank, request.step);
            if change.asked_by.is_none() {
                change.patience.restart(now);
            }
            change.asked_by = change.asked_by.filter(|_| !request.has_revoked).or(Some(rank));
        }
    }

    /// Whether a failure in this generation has cost a restart already.
    pub(super) fn has_replaced_members(&self) -> bool {
        self.change.as_ref().is_some_and(|it| it.restarts > 0)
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
            self.end_outsiders(now);
        }
        // Ranks that were asked to stop may need one more generation, to commit and save.
        if self.is_ending || !is_running && self.evidence.interrupted.is_none() {
            return self.dismiss_members();
        }
        let Some(change) = &mut self.change else {
            self.explain_slow_newcomers(now);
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
                false if self.must_hand_over() => return self.hand_over(),
                false => self.form_generation(now),
            }
            // A new generation may have a drain to finish, and a stop has ranks to answer.
            if self.change.is_none() || is_running && self.phase != Phase::Running {
                self.advance_rejoin(now);
            }
        } else if is_running {
            self.await_survivors(now);
        }
    }

    /// Has the next commit come with a call to rejoin, if that would change the job.
    fn call_for_rejoin(&mut self, now: Moment) {
        let can_grow = self.outsiders.gathered(now) >= self.rules.rank_multiple as usize;
        // A rank that drains needs another to leave the state with.
        let can_drain = || (1..self.ranks.len()).contains(&self.draining_ranks().len());
        if !self.has_called_for_rejoin && self.goes_on_after_losses() && (can_grow || can_drain()) {
            self.has_called_for_rejoin = true;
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
        let slots = self.nodes.draining.iter().map(|node| self.layout().slots(*node));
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
            self.outsiders.leaving.insert(slot, true);
            self.evidence.members.entry(rank).and_modify(|it| {
                let (pid, code) = (it.pid.unwrap_or_default(), Some(0));
                it.ending = Some(Box::new(Ending { pid, code, ..Ending::unstarted(slot) }))
            });
            self.change.iter_mut().for_each(|change| _ = change.drained.insert(text.clone()));
            self.actions.push_back(Action::Dismiss { slot, answer: Answer::Done });
        }
    }

    /// The ranks that failed cost one restart in all.
    fn restart_as_a_whole(&mut self, now: Moment) {
        let Some(Change { restarts, drained, .. }) = &self.change else { return };
        self.budget.spent -= restarts;
        match drained.first().or(self.takeover.as_ref()).filter(|_| self.evidence.cause().is_none())
        {
            Some(why) => self.resize(why.clone(), now),
            None => self.stop(libc::SIGTERM, None, now),
        }
    }

    /// Once every survivor waits.
    fn form_generation(&mut self, now: Moment) {
        let present = (self.ranks.len() + self.outsiders.waiting.len()) as u32;
        if !sizes::is_enough(&self.rules, self.layout(), &self.nodes.active, present) {
            return self.await_newcomers(present, now);
        }
        let waiting: Vec<_> = self.outsiders.waiting.keys().copied().collect();
        let (before, multiple) = (self.survivors(&BTreeSet::new()), self.rules.rank_multiple);
        let slots = sizes::next_slots(&before, &waiting, multiple);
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
        let is_same =
            entrants.iter().all(|it| it.previous_rank.is_some()) && slots.len() == before.len();
        let mut why = self.explain_change(&slots, &entrants);
        let step = lineage.donor.map(|_| lineage.step);
        if self.rejoined_at_step.replace(step).is_some_and(|last| is_same && step <= last) {
            why += ", with no step made since the last";
            if self.phase != Phase::Running {
                return self.dismiss_members();
            } else if self.budget.is_spent() {
                return self.fail(format!("{why}, and no restart is left"), now);
            }
            self.budget.spent += 1;
            why = format!("{why} {}", self.budget.tally());
        }
        self.move_members(&slots);
        self.begin(lineage, slots, why, now);
    }

    fn explain_change(&self, slots: &[u32], entrants: &[Entrant]) -> String {
        let Some(Change { drained, asked_by, .. }) = &self.change else { return String::new() };
        let loss = self.evidence.cause().map(|cause| cut(&cause.headline(), CAUSE_BYTES));
        let new = slots.iter().zip(entrants).filter(|(_, it)| it.previous_rank.is_none());
        let nodes: Vec<_> = new.map(|(slot, _)| self.layout().node_of(*slot)).collect();
        let came = (!nodes.is_empty()).then(|| {
            let ranks = counted(nodes.len(), "rank");
            format!(
                "{ranks} came in, on {}",
                numbered("node", BTreeSet::from_iter(&nodes).into_iter().copied())
            )
        });
        let gone = self.evidence.members.len() + nodes.len() - slots.len();
        let gone = (gone > 1).then(|| format!("{gone} ranks went out"));
        let handover = self
            .draining_ranks()
            .first()
            .map(|rank| format!("rank {rank} drains once another has its state"));
        let drains = drained.first().map(|first| match drained.len() - 1 {
            0 => first.clone(),
            more => format!("{first}, with {}", counted(more, "other")),
        });
        let causes: Vec<_> = [loss, drains, handover, gone, came].into_iter().flatten().collect();
        match asked_by {
            Some(rank) if causes.is_empty() && self.takeover.is_none() => {
                format!("rank {rank} asked for a rejoin")
            }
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

    fn await_newcomers(&mut self, present: u32, now: Moment) {
        let shortage = self.shortage(present);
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

    pub(super) fn lateness(&self, call: &str, now: Moment) -> Accusation {
        Accusation {
            kind: CauseKind::Stalled,
            summary: format!("did not {call} within {}", show_duration(self.rules.rejoin_timeout)),
            message: format!("it is hung, or its program does not call pcoord_job_{call}"),
            code: None,
            at: now,
            hang: Default::default(),
        }
    }
}

/// Whether the rank's whole block is among the survivors.
fn is_kept(survivors: &[(u32, bool)], rank: u32, multiple: u32) -> bool {
    let first = (rank - rank % multiple) as usize;
    survivors[first..first + multiple as usize].iter().all(|(_, is_there)| *is_there)
}
