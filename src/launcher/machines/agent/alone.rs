//! Winds a node up once it has lost the coordinator.

use super::{Action, Agent, Phase};
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::{Note, Order, RankEvent};
use crate::launcher::machines::policy::{self, Evidence, Loss, Policy, Process};

impl Agent {
    pub(super) fn lose_coordinator(&mut self, why: String, now: Moment) {
        match (&self.phase, &self.plan) {
            (Phase::Connected { coordinator, .. }, Some(plan)) => {
                let (culprit, why) = coordinator.own_fault().map_or((0, why), |it| (plan.node, it));
                self.go_alone(culprit, why, coordinator.last_heard, now)
            }
            _ => self.finish_without_plan(format!(
                "node 0 at {} was lost before the job began: {why}",
                self.settings.meeting_point
            )),
        }
    }

    /// From here on the node runs a policy of its own, to which every other node is out of reach.
    pub(super) fn go_alone(&mut self, culprit: u32, why: String, last_heard: Moment, now: Moment) {
        let Some(plan) = &self.plan else { return };
        let loss = Loss { node: 0, culprit, why, last_heard };
        let summary = loss.summary(&plan.layout);
        self.is_left_out = self.is_elastic();
        let mut evidence = Evidence { layout: plan.layout.clone(), ..Evidence::default() };
        let member = |(rank, slot)| (rank, Process::started(slot, 0));
        if self.is_left_out {
            let own = plan.slots().filter_map(|slot| self.questions.rank(slot).zip(Some(slot)));
            evidence.members = own.map(member).collect();
            evidence.world_size = self.questions.part.as_ref().map_or(0, |part| part.world_size);
        } else {
            evidence.members = plan.layout.known_slots().map(|slot| member((slot, slot))).collect();
            evidence.world_size = plan.layout.slot_count();
        }
        // The job may have gone on, so these ranks must save nothing.
        let is_fenced = self.is_left_out && self.interrupted.is_none();
        let signal = if is_fenced { libc::SIGKILL } else { libc::SIGTERM };
        let policy = Policy::alone(evidence, plan.slots(), loss, signal, now);
        self.phase = Phase::Alone(Box::new(policy));
        self.actions.push_back(Action::Close { is_node_zero_there: false });
        self.decide_alone(now);
        self.actions.push_back(Action::LoseStore(summary));
        if let Some(signal) = self.interrupted {
            self.tell(Note::Interrupted { signal }, now);
        }
        for ending in self.idle.clone().into_values() {
            self.tell(Note::Rank(RankEvent::Ended(ending)), now);
        }
    }

    pub(super) fn decide_alone(&mut self, now: Moment) {
        while let Phase::Alone(policy) = &mut self.phase {
            policy.advance(now);
            match policy.next_action() {
                Some(policy::Action::Ranks(order)) => self.command(order),
                Some(policy::Action::Announce(text) | policy::Action::Remark { text, .. }) => {
                    self.obey(Order::Announce(text), now)
                }
                Some(policy::Action::Finish(report)) => self.finish(*report),
                Some(policy::Action::Dismiss { slot, answer }) => {
                    self.questions.dismiss(slot, answer)
                }
                Some(_) => {}
                None => break,
            }
        }
    }
}
