//! Looks for the next coordinator. This node's ranks wait meanwhile, unless it finds no majority.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::calls::Failure;
use super::{Action, Agent, Phase, RankCommand};
use crate::launcher::machines::Moment;
use crate::launcher::machines::consensus::{Message, Replica};
use crate::launcher::machines::greeting::{Bid, Call, Purpose, Referral, Target};
use crate::launcher::machines::message::{NodeState, Note, RankOrder};
use crate::launcher::machines::policy::Loss;
use crate::launcher::machines::settings::Restart;
use crate::launcher::machines::timers::{Countdown, JoinWait, handshake_time};
use crate::launcher::report::Report;
use crate::text::numbered;
use crate::units::show_duration;

/// How long a node that has been told to end looks for a coordinator to pass that on to.
const HURRIED_SEARCH: Duration = Duration::from_secs(2);

/// From the loss of a coordinator until another is elected.
pub struct Search {
    loss: Loss,
    /// Until the ranks are stopped. `None` once they are.
    patience: Option<Countdown>,
    wait: JoinWait,
    hurried_until: Option<Moment>,
    /// Of this launcher's own bids.
    failures: u32,
    /// The identities of voters at whose addresses there is nothing, or another launcher.
    dead: BTreeSet<String>,
    /// Of those that have answered since the last of these was found. Any other may know of newer voters.
    heard: BTreeSet<String>,
}

impl Search {
    pub fn next_timer(&self) -> Moment {
        let timers = [self.patience.map(|it| it.next_timer()), self.hurried_until];
        timers.into_iter().flatten().fold(self.wait.next_timer(), Moment::min)
    }
}

impl Agent {
    /// `is_gone` unless it has ended the link in good order.
    pub(super) fn seek(&mut self, loss: Loss, is_gone: bool, now: Moment) {
        let (Some(plan), Some(timeout)) = (&self.plan, self.settings.node_timeout) else { return };
        if self.search.is_none() {
            // The others may take a whole timeout longer to notice. But ranks that do not vote go
            // on without a coordinator, and must be gone before their successors start.
            let patience = match plan.restart {
                Restart::Rejoin => timeout.saturating_mul(2),
                _ => handshake_time(timeout) * 2,
            };
            self.absent.clear();
            self.actions.push_back(Action::LoseStore(loss.summary()));
            self.search = Some(Search {
                loss: loss.clone(),
                patience: Some(Countdown::new(patience, now)),
                wait: JoinWait::new(plan.rejoin_timeout, now),
                hurried_until: None,
                failures: 0,
                dead: BTreeSet::new(),
                heard: BTreeSet::new(),
            });
        }
        if is_gone {
            let culprit = self.welcome.node;
            let loss = Loss { node: culprit, culprit, host: self.welcome.host.clone(), ..loss };
            self.absent.insert(self.welcome.identity.clone(), loss);
        }
        self.actions.push_back(Action::Close { is_coordinator_there: false });
        self.phase = Phase::Seeking;
        self.begin_calling(Purpose::Return(self.bid()));
    }

    /// If this launcher should ask for the votes.
    pub fn bid(&self) -> Option<Bid> {
        let (replica, search) = self.replica.as_ref().zip(self.search.as_ref())?;
        let (epoch, node) = (replica.voters().epoch, Reverse(self.plan.as_ref()?.node));
        // A log that is two behind has no part in any decision.
        let is_needed = self.is_seeking() && self.voters.as_ref()?.epoch <= epoch + 1;
        let (is_voter, failures) = (replica.is_voter(), Reverse(search.failures));
        is_needed.then_some(Bid { epoch, is_voter, failures, node })
    }

    pub fn is_seeking(&self) -> bool {
        matches!(self.phase, Phase::Seeking)
    }

    /// This launcher's own coordinator has ended, or its bid has.
    pub fn take_back(&mut self, replica: Option<Replica>) {
        self.learn_voters(replica.as_ref().map(Replica::voters));
        self.replica = replica;
        if let (Phase::Seeking, Some(search)) = (&self.phase, &mut self.search) {
            search.failures += 1;
            self.begin_calling(Purpose::Return(self.bid()));
        }
    }

    /// To a coordinator that did not begin this node's part.
    pub(super) fn tell_of_this_node(&mut self, now: Moment) {
        let Some(node) = self.node() else { return };
        let signals = [
            self.interrupted.map(|signal| Note::Interrupted { signal }),
            self.warned.map(|signal| Note::Warned { signal }),
            self.is_draining.then_some(Note::Draining),
        ];
        let generation = self.questions.part.as_ref().map(|part| part.lineage.generation);
        let state = Note::Returned(NodeState { node, generation, starts: self.journal.starts() });
        let events: Vec<_> = self.journal.events().map(Note::Rank).collect();
        for note in signals.into_iter().flatten().chain(events).chain([state]) {
            self.tell(note, now);
        }
    }

    pub(super) fn vote(&mut self, message: Message, now: Moment) {
        let replica = match (&mut self.replica, message) {
            (Some(replica), message) => {
                replica.receive(message, now);
                replica
            }
            (None, Message::Record(record)) => self.replica.insert(Replica::new(
                self.settings.greeting.identity.clone(),
                record,
                now,
            )),
            (None, _) => return,
        };
        let answers = replica.take_messages().into_iter();
        self.actions.extend(answers.map(|(_, it)| Action::Send(Note::Consensus(Box::new(it)))));
        let voters = replica.voters().clone();
        self.learn_voters(Some(&voters));
    }

    pub(super) fn return_failed(&mut self, call: Call, failure: Failure, now: Moment) {
        let (why, answered_by) = match failure {
            Failure::Unanswered(_) => return,
            Failure::LeftOut if self.is_seeking() => {
                return self.give_up("the job goes on without it".to_owned(), now);
            }
            Failure::LeftOut => return,
            Failure::Refused(_) => ("another launcher is in its place".to_owned(), None),
            Failure::NothingListens(_) => ("its launcher has gone".to_owned(), None),
            Failure::Referred(Referral { identity, voters, has_new_job }) => {
                self.learn_voters(voters.as_ref());
                if has_new_job && self.search.as_ref().is_some_and(|it| it.patience.is_none()) {
                    return self.give_up("its job has been started anew".to_owned(), now);
                }
                ("another launcher is in its place".to_owned(), Some(identity))
            }
        };
        let mut voters = self.voters.iter().flat_map(|voters| &voters.list);
        let Some(voter) = voters.find(|it| call.target == Target::Voter(it.address)) else {
            return;
        };
        let (identity, node) = (voter.identity.clone(), voter.node);
        if answered_by.as_ref() == Some(&identity) {
            return self
                .search
                .iter_mut()
                .for_each(|search| _ = search.heard.insert(identity.clone()));
        }
        if let Some(search) = &mut self.search
            && search.dead.insert(identity.clone())
        {
            search.heard.clear();
        }
        let loss = Loss { node, culprit: node, why, host: String::new(), last_heard: now };
        self.absent.entry(identity).or_insert(loss);
    }

    pub(super) fn advance_search(&mut self, now: Moment) {
        let (Some(search), Some(voters)) = (&mut self.search, &self.voters) else { return };
        if self.interrupted.is_some() || self.is_draining {
            let time = search.patience.map_or(Duration::ZERO, |_| HURRIED_SEARCH);
            if *search.hurried_until.get_or_insert(now + time) <= now {
                return self.give_up("it was told to end meanwhile".to_owned(), now);
            }
        }
        let listed = numbered("node", voters.nodes());
        let is_expired = search.wait.limit.has_expired(now);
        let (waited, is_slow) =
            (show_duration(search.wait.limit.length), search.wait.reminder.is_due(now));
        let is_known = |identity: &String| {
            *identity == self.settings.greeting.identity
                || search.dead.contains(identity)
                || search.heard.contains(identity)
        };
        if !voters.are_most(|it| !search.dead.contains(&it.identity))
            && voters.list.iter().all(|it| is_known(&it.identity))
        {
            let why = match voters.list.len() {
                1 => {
                    format!("the only voter, {listed}, has gone, so no coordinator can be elected")
                }
                _ => format!("too few of the voters, {listed}, are left to elect a coordinator"),
            };
            // It has no use for their addresses.
            self.voters = None;
            return self.give_up(why, now);
        }
        let may_be_elected = voters.are_most(|it| !self.absent.contains_key(&it.identity));
        if search.patience.take_if(|it| it.has_expired(now) || !may_be_elected).is_some() {
            self.actions.push_back(Action::Announce(format!(
                "{}; this node reaches no majority of the voters, {listed}, so it stops its ranks, \
                 and tries to come back for {waited}",
                search.loss.summary()
            )));
            for slot in self.journal.fence() {
                self.actions.push_back(Action::Ranks(RankCommand::Order(RankOrder::Kill { slot })));
            }
        } else if is_slow && !is_expired {
            let text =
                format!("waiting for a majority of the voters, {listed}, to elect a coordinator");
            self.actions.push_back(Action::Announce(text));
        }
        if is_expired {
            self.give_up(
                format!("it reached no majority of the voters, {listed}, within {waited}"),
                now,
            );
            self.may_return = false;
        }
    }

    /// This launcher's part in the job is over.
    fn give_up(&mut self, why: String, now: Moment) {
        let Some(Search { loss, .. }) = self.search.take() else { return };
        if self.is_draining && self.idle.len() == self.settings.greeting.ranks as usize {
            return self.finish(Report::of_drain(self.settings.rules.stopped_exit_code));
        }
        self.last_word = Some(format!("this node has left the job: {why}"));
        self.go_alone(loss, now);
    }
}
