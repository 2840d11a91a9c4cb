//! Stops all ranks, and makes the report of a job that does not start again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Action, Phase, Policy, Process};
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::machines::settings::Restart;
use crate::launcher::report::{Cause, CauseKind, Report, signal_name};
use crate::text::numbered;

/// A stop that takes longer than this is explained.
pub const SLOW_STOP: Duration = Duration::from_secs(3);
/// The report does not wait longer than this for stacks.
const STACK_PATIENCE: Duration = Duration::from_secs(30);

impl Policy {
    pub(super) fn interrupt(&mut self, signal: i32, now: Moment) {
        if !self.signals.contains(&signal) {
            self.signals.push(signal);
            if self.evidence.interrupted.is_none() {
                (self.evidence.interrupted, self.evidence.interrupted_at) = (Some(signal), now);
            }
            self.nodes.signalled.clear();
            let endings = self.evidence.members.values_mut().filter_map(|it| it.ending.as_mut());
            endings.for_each(|ending| ending.credit_to_interruption(signal, now));
            self.stop(signal, None, now);
        }
        if matches!(self.phase, Phase::AwaitingStacks(_)) {
            self.phase = Phase::AwaitingStacks(now);
        }
    }

    /// Ends the job, for a reason that no rank's exit gives.
    pub(super) fn fail(&mut self, why: String, now: Moment) {
        self.last_word = Some(why);
        self.stop(libc::SIGTERM, None, now);
    }

    pub(super) fn stop(&mut self, signal: i32, spared: Option<u32>, now: Moment) {
        match self.phase {
            Phase::Running => self.phase = Phase::Stopping(Some(now + SLOW_STOP)),
            Phase::BackingOff(_) | Phase::AwaitingNodes(_) => {
                self.budget.spent -= u32::from(self.retried.is_some());
                self.last_cause = self.retried.take();
                return self.conclude(now);
            }
            Phase::Stopping(_) if signal == libc::SIGKILL => {}
            _ => return,
        }
        self.due.clear();
        self.disturbed_since.get_or_insert(now);
        self.order_stop(signal, spared);
    }

    pub(super) fn order_stop(&mut self, signal: i32, spared: Option<u32>) {
        let interrupted = self.evidence.interrupted.is_some() || self.resizing.is_some();
        let spared = spared.and_then(|rank| self.evidence.members.get(&rank)).map(|it| it.slot);
        self.actions.push_back(Action::Ranks(RankOrder::Stop { signal, interrupted, spared }));
    }

    pub(super) fn explain_slow_stop(&mut self) {
        self.phase = Phase::Stopping(None);
        let mut slow: Vec<_> = self.ranks.values().copied().collect();
        slow.sort_unstable();
        let slow =
            if slow.is_empty() { "the waiting ranks".to_owned() } else { numbered("rank", slow) };
        let reason =
            self.resizing.clone().or_else(|| self.evidence.cause().map(|it| it.headline()));
        let reason = reason.map(|reason| format!("{reason}; ")).unwrap_or_default();
        let hint = if self.evidence.interrupted == Some(libc::SIGINT) {
            "; a second Ctrl-C kills"
        } else {
            ""
        };
        self.actions
            .push_back(Action::Announce(format!("{reason}waiting for {slow} to stop{hint}")));
    }

    /// For the user, if ranks were lost and the program did nothing about it.
    pub(super) fn missing_rejoin(&self) -> Option<String> {
        let change = self
            .change
            .as_ref()
            .filter(|_| self.rules.restart == Restart::Rejoin && self.takeover.is_none())?;
        let endings = self.evidence.members.values().filter_map(|it| it.ending.as_ref());
        let own_errors: BTreeSet<_> = endings
            .filter(|it| !it.lost_peer && !it.message.is_empty())
            .map(|it| &it.message)
            .collect();
        let saw_the_loss = |it: &Process| {
            // It had no chance to rejoin if it was killed, or met the same error as the lost rank.
            let ending = it
                .ending
                .as_ref()
                .filter(|it| !it.died_of(libc::SIGKILL) && !own_errors.contains(&it.message));
            it.accusation.is_some() || ending.is_some_and(|it| it.lost_peer || it.succeeded())
        };
        let is_ignored =
            change.asked_by.is_none() && self.evidence.members.values().any(saw_the_loss);
        (is_ignored && self.rejoined_at_step.is_none() && self.evidence.world_size > 1).then(|| {
            "no rank called pcoord_job_rejoin after the loss; --restart all suits a program that \
             does not"
                .to_owned()
        })
    }

    /// In a job that could have gone on without that node.
    fn why_a_loss_ends_the_job(&self) -> Option<String> {
        match self.evidence.interrupted {
            Some(signal) => Some(format!("the job was being stopped by {}", signal_name(signal))),
            None => (self.rules.restart == Restart::All && self.budget.is_spent()).then(|| {
                format!("no restart is left: --max-restarts is {}", self.rules.max_restarts)
            }),
        }
    }

    pub(super) fn conclude(&mut self, now: Moment) {
        let mut last_word = self.last_word.take();
        let cause = self.last_cause.take().or_else(|| self.evidence.cause());
        let cause = match cause.as_ref().and_then(|cause| self.stacks.take_back(cause)) {
            Some(with_stack) => Some(with_stack),
            None => {
                self.stacks
                    .want(cause.as_ref().and_then(|cause| self.evidence.reachable_ending(cause)));
                cause.or_else(|| {
                    last_word.take().map(|summary| Cause { summary, ..Cause::default() })
                })
            }
        };
        let mut report = self.evidence.report(cause);
        let is_news = report.cause.is_some() && report.interrupted_by.is_none();
        report.consequences.extend(last_word.or(self.missing_rejoin().filter(|_| is_news)));
        let has_lost_node = report.cause.as_ref().is_some_and(|it| it.kind == CauseKind::NodeLost);
        if has_lost_node && self.rules.is_elastic() {
            report.consequences.extend(self.why_a_loss_ends_the_job());
        }
        self.report = Some(report);
        self.phase = Phase::AwaitingStacks(now + STACK_PATIENCE);
    }

    pub(super) fn finish(&mut self) {
        self.phase = Phase::Finished;
        let Some(report) = self.report.clone() else { return };
        self.actions.push_back(Action::Finish(Box::new(Report {
            restarts: self.budget.spent,
            retried: self.stacks.outlived.clone().into(),
            generations: self.history.clone().into(),
            ..report
        })));
    }
}
