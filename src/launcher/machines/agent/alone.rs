//! Winds a node up once it has lost the coordinator, and no other can follow.

use super::{Action, Agent, Phase};
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::{Note, Order, RankEvent};
use crate::launcher::machines::policy::{self, Evidence, Loss, Policy, Process};

impl Agent {
    /// `is_gone` unless it has ended the link in good order.
    pub(super) fn lose_coordinator(&mut self, why: String, is_gone: bool, now: Moment) {
        let Phase::Connected { coordinator, .. } = &self.phase else { return };
        match coordinator.own_fault().filter(|_| self.plan.is_some()) {
            Some(why) => {
                self.part_from_coordinator(self.own_loss(why, coordinator.last_heard), true, now)
            }
            None => {
                let (culprit, host) = (self.welcome.node, self.welcome.host.clone());
                let loss =
                    Loss { node: culprit, culprit, why, host, last_heard: coordinator.last_heard };
                self.part_from_coordinator(loss, is_gone, now)
            }
        }
    }

    pub(super) fn own_loss(&self, why: String, last_heard: Moment) -> Loss {
        let (culprit, host) =
            (self.plan.as_ref().map_or(0, |it| it.node), self.settings.greeting.host.clone());
        Loss { node: self.welcome.node, culprit, why, host, last_heard }
    }

    pub(super) fn part_from_coordinator(&mut self, loss: Loss, is_gone: bool, now: Moment) {
        match (&self.plan, self.welcome.is_elastic) {
            (Some(_), true) if self.voters.is_some() => self.seek(loss, is_gone, now),
            (Some(_), _) => self.go_alone(loss, now),
            (None, true) => {
                self.actions.push_back(Action::Close { is_coordinator_there: false });
                self.begin_joining(format!("it was lost before the job began: {}", loss.why), now)
            }
            (None, false) => self.finish_without_plan(format!(
                "{} was lost before the job began: {}",
                self.callee(),
                loss.why
            )),
        }
    }

    /// From here on the node runs a policy of its own, to which every other node is out of reach.
    pub(super) fn go_alone(&mut self, loss: Loss, now: Moment) {
        let Some(plan) = &self.plan else { return };
        let summary = loss.summary();
        self.may_return = self.welcome.is_elastic;
        let mut evidence = Evidence { layout: plan.layout.clone(), ..Evidence::default() };
        let member = |(rank, slot)| (rank, Process::started(slot, 0));
        if self.may_return {
            let own = plan.slots().filter_map(|slot| self.questions.rank(slot).zip(Some(slot)));
            evidence.members = own.map(member).collect();
            evidence.world_size = self.questions.part.as_ref().map_or(0, |part| part.world_size);
        } else {
            evidence.members = plan.layout.known_slots().map(|slot| member((slot, slot))).collect();
            evidence.world_size = plan.layout.slot_count();
        }
        // The job may have gone on, so these ranks must save nothing.
        let is_fenced = self.may_return && self.interrupted.is_none();
        let signal = if is_fenced { libc::SIGKILL } else { libc::SIGTERM };
        let policy = Policy::alone(evidence, plan.slots(), loss, signal, now);
        self.phase = Phase::Alone(Box::new(policy));
        self.stop_calling();
        self.actions.push_back(Action::Close { is_coordinator_there: false });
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
                Some(policy::Action::Finish(mut report)) => {
                    report.consequences.extend(self.last_word.clone());
                    self.finish(*report)
                }
                Some(policy::Action::Dismiss { slot, answer }) => {
                    self.questions.dismiss(slot, answer)
                }
                Some(_) => {}
                None => break,
            }
        }
    }
}
