//! Follows the coordinator's orders, as far as they fit this node.

use super::questions::Questions;
use super::{Action, Agent, Phase, RankCommand};
use crate::launcher::machines::Moment;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::{Order, Plan, RankOrder};
use crate::launcher::survey::spans;
use crate::text::printable;

impl Agent {
    pub(super) fn obey(&mut self, order: Order, now: Moment) {
        match (order, &self.plan) {
            (Order::Heartbeat, _) => {}
            (Order::Layout(layout), _) => self.whole_layout = Some(layout),
            (Order::Plan(plan), None) => self.take_plan(*plan, now),
            (Order::Generation(part), Some(_)) => {
                self.actions.push_back(Action::Begin(part.clone()));
                self.questions.begin(*part);
            }
            (Order::Dismiss { slot, answer }, _) => self.questions.dismiss(slot, answer),
            (Order::Ranks(order), Some(_)) if self.is_possible(order) => self.command(order),
            (Order::Announce(text), _) => self.actions.push_back(Action::Announce(printable(text))),
            (Order::Status(snapshot), _) => self.actions.push_back(Action::Status(snapshot)),
            (Order::Survey(survey), Some(_)) => {
                self.actions.push_back(Action::Ranks(RankCommand::Survey(survey)))
            }
            (Order::Survey(_), None) => {}
            (Order::Stacks(stacks), _) => self.actions.push_back(Action::Stacks(stacks)),
            (Order::Spans(mut all), _) => {
                if let Phase::Connected { coordinator, .. } = &self.phase {
                    spans::shift(&mut all, |at| coordinator.nanos_to_our_clock(at));
                }
                self.actions.push_back(Action::Spans(all))
            }
            (Order::Excluded(why), None) if !self.welcome.is_elastic => self.finish_without_plan(
                format!("this node was taken for lost before the job began: {why}"),
            ),
            (Order::Excluded(why), _) => {
                self.part_from_coordinator(self.own_loss(why, Moment::ZERO), true, now)
            }
            (Order::Voters(voters), _) => self.hear_of_voters(voters),
            (Order::Consensus(message), _) => self.vote(*message, now),
            (Order::Elected, _) => self.search = None,
            (Order::Finish(report), _) => self.finish(*report),
            (Order::Plan(_) | Order::Generation(_) | Order::Ranks(_), _) => self.lose_coordinator(
                "it sent an order that does not fit this node".into(),
                true,
                now,
            ),
        }
    }

    fn take_plan(&mut self, mut plan: Plan, now: Moment) {
        plan.layout = self.whole_layout.take().unwrap_or(plan.layout);
        if !plan.layout.is_in_order() || plan.slots().len() != self.settings.greeting.ranks as usize
        {
            return self.lose_coordinator(
                "it sent a plan that does not fit this node".into(),
                true,
                now,
            );
        }
        if plan.is_late {
            self.actions.push_back(Action::Announce(format!(
                "joining the running job as node {}",
                plan.node
            )));
        } else if plan.layout.node_count() > 1 {
            self.actions.push_back(Action::Announce(plan.layout.listing_for(plan.node)));
        }
        self.settings.greeting.former_run_id = Some(plan.run_id.clone());
        // What it has heard may be of another job. It is told of this one's.
        self.voters = None;
        if self.has_coordinator_here() {
            self.stop_calling();
        }
        self.idle = plan.slots().map(|slot| (slot, Ending::unstarted(slot))).collect();
        self.questions = Questions::new(plan.slots());
        self.actions.push_back(Action::Prepare(self.plan.insert(plan).clone()));
    }

    /// No rank runs twice, whatever the coordinator says.
    fn is_possible(&self, order: RankOrder) -> bool {
        let has_part = self.questions.part.is_some();
        match order {
            RankOrder::StartAll => {
                has_part && self.idle.len() == self.settings.greeting.ranks as usize
            }
            RankOrder::Restart { slot, .. } => has_part && self.idle.contains_key(&slot),
            _ => true,
        }
    }

    pub(super) fn command(&mut self, order: RankOrder) {
        match order {
            RankOrder::StartAll => {
                for slot in self.idle.keys().copied().collect::<Vec<_>>() {
                    self.note_start(slot, 0, self.questions.rank(slot));
                }
                self.warned = None;
            }
            RankOrder::Restart { slot, restarts, rank } => self.note_start(slot, restarts, rank),
            RankOrder::Stop { .. } => self.is_stopping = true,
            _ => {}
        }
        self.actions.push_back(Action::Ranks(RankCommand::Order(order)));
    }

    fn note_start(&mut self, slot: u32, restarts: u32, rank: Option<u32>) {
        let attempt = self.questions.part.as_ref().map_or(0, |part| part.attempt);
        self.idle.remove(&slot);
        self.questions.start(slot, restarts, rank);
        self.journal.start(slot, attempt, restarts);
        // A restart may cross with this node's own stop.
        (self.is_stopping, self.has_run_ranks) = (self.interrupted.is_some(), true);
    }
}
