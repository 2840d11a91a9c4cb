//! Every node's machine. It follows the coordinator's orders, tells it what the node's ranks do,
//! and winds the node up alone if it loses the coordinator.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Moment;
use super::ending::Ending;
use super::message::{Incoming, Note, Order, Plan, RankEvent, RankOrder, Welcome};
use super::peer::Peer;
use super::policy::{self, Loss, Policy};
use super::settings::Settings;
use super::timers::{Countdown, Reminder, interval_for};
use crate::launcher::report::Report;
use crate::launcher::status::Snapshot;
use crate::text::{numbered, printable};
use crate::units::show_duration;

const FIRST_REMINDER: Duration = Duration::from_secs(1);
/// A start that takes longer than this is explained.
const SLOW_START: Duration = Duration::from_secs(5);
/// How long, beyond the grace, a stop waits behind an exec that does not return.
const STUCK_START: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum Event {
    Welcomed(Welcome),
    /// Unless it is final, as a refusal is, another call follows.
    CallFailed {
        why: String,
        is_final: bool,
    },
    Arrived(Incoming<Order>),
    Rank(RankEvent),
    /// The answer to `RankCommand::Finish`.
    RanksGone,
    /// Stop the whole job with this signal, and perhaps with another grace.
    Interrupt {
        signal: i32,
        grace: Option<Duration>,
    },
    /// Pass this on to the ranks of this node, and carry on.
    Signal(i32),
    StatusWanted,
}

#[derive(Debug)]
pub enum Action {
    Send(Note),
    Close,
    /// It comes once, before any command for the ranks.
    Prepare(Plan),
    Ranks(RankCommand),
    Announce(String),
    Status(Snapshot),
}

#[derive(Clone, Copy, Debug)]
pub enum RankCommand {
    Order(RankOrder),
    Signal(i32),
    SetGrace(Duration),
    /// End what the ranks have left running.
    Finish,
}

enum Phase {
    Connecting {
        limit: Countdown,
        reminder: Reminder,
        last_failure: String,
    },
    Connected {
        coordinator: Peer,
        /// When the next is due, and the interval.
        heartbeat: Option<(Moment, Duration)>,
    },
    Alone(Box<Policy>),
    Finishing(Box<Report>),
    Finished(Box<Report>),
}

pub struct Agent {
    settings: Settings,
    phase: Phase,
    plan: Option<Plan>,
    /// The ranks that were ordered to start and have not ended, with their pids once they have one.
    live: BTreeMap<u32, Option<i32>>,
    endings: BTreeMap<u32, Ending>,
    interrupted: Option<i32>,
    /// While a rank has still to start.
    slow_start: Option<Reminder>,
    /// While a stop waits behind a start.
    stuck_start: Option<Countdown>,
    /// The ranks take no more commands, so nothing may wait for them.
    is_stuck: bool,
    actions: VecDeque<Action>,
}

impl Agent {
    pub fn new(settings: Settings, now: Moment) -> Self {
        Self {
            phase: Phase::Connecting {
                limit: Countdown::new(settings.join_timeout, now),
                reminder: Reminder::new(FIRST_REMINDER, now),
                last_failure: "no call has been answered".to_owned(),
            },
            settings,
            plan: None,
            live: BTreeMap::new(),
            endings: BTreeMap::new(),
            interrupted: None,
            slow_start: None,
            stuck_start: None,
            is_stuck: false,
            actions: VecDeque::new(),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Once this node has nothing left to do.
    pub fn report(&self) -> Option<&Report> {
        let Phase::Finished(report) = &self.phase else { return None };
        Some(report)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let phase = match &self.phase {
            Phase::Connecting { limit, reminder, .. } => {
                Some(limit.next_timer().min(reminder.next_timer()))
            }
            Phase::Connected { heartbeat, .. } => heartbeat.map(|(due, _)| due),
            Phase::Alone(policy) => policy.next_timer(),
            Phase::Finishing(_) | Phase::Finished(_) => None,
        };
        let slow = self.slow_start.as_ref().map(Reminder::next_timer);
        let stuck = self.stuck_start.as_ref().map(Countdown::next_timer);
        [phase, slow, stuck].into_iter().flatten().min()
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.phase) {
            (Event::Welcomed(Welcome { timeout }), Phase::Connecting { .. }) => {
                let heartbeat = timeout.map(|timeout| (now, interval_for(timeout)));
                self.phase = Phase::Connected { coordinator: Peer::new(timeout, now), heartbeat };
            }
            (Event::CallFailed { why, is_final }, Phase::Connecting { last_failure, .. }) => {
                match is_final {
                    true => self.fail_to_join(&why),
                    false => *last_failure = why,
                }
            }
            (Event::Arrived(incoming), Phase::Connected { coordinator, .. }) => {
                match coordinator.receive(incoming, now) {
                    Ok(order) => order.into_iter().for_each(|order| self.obey(order, now)),
                    Err(why) => self.lose_coordinator(why, now),
                }
            }
            (Event::Rank(event), _) => self.rank_event(event, now),
            (Event::RanksGone, Phase::Finishing(report)) => {
                self.phase = Phase::Finished(report.clone())
            }
            (Event::Interrupt { signal, grace }, _) => self.interrupt(signal, grace, now),
            (Event::Signal(signal), _) if self.plan.is_some() => {
                let is_warning = matches!(signal, libc::SIGUSR1 | libc::SIGUSR2);
                if is_warning && self.settings.rules.stopped_exit_code.is_some() {
                    self.tell(Note::Warned { signal }, now);
                }
                self.actions.push_back(Action::Ranks(RankCommand::Signal(signal)));
            }
            (Event::StatusWanted, Phase::Connected { .. }) => self.tell(Note::StatusWanted, now),
            (Event::StatusWanted, Phase::Connecting { .. }) => {
                self.actions.push_back(Action::Status(Snapshot::bare(&self.awaited())))
            }
            (Event::StatusWanted, _) => {
                self.actions.push_back(Action::Status(Snapshot::bare("stopping")))
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Serves the timers that are due.
    pub fn advance(&mut self, now: Moment) {
        match &mut self.phase {
            Phase::Connecting { limit, reminder, last_failure } => {
                if limit.has_expired(now) {
                    let waited = show_duration(self.settings.join_timeout);
                    let why = format!("no success within {waited}: {last_failure}");
                    self.fail_to_join(&why);
                } else if reminder.is_due(now) {
                    self.actions.push_back(Action::Announce(self.awaited()));
                }
            }
            Phase::Connected { coordinator, heartbeat: Some((due, interval)) } if *due <= now => {
                *due = now + *interval;
                match coordinator.check(now) {
                    Ok(()) => self.tell(Note::Heartbeat, now),
                    Err(why) => {
                        // If it was only frozen, it will read this and not blame us.
                        self.tell(Note::GivingUp, now);
                        self.lose_coordinator(why, now)
                    }
                }
            }
            _ => {}
        }
        self.watch_starts(now);
        self.decide_alone(now);
    }

    fn awaited(&self) -> String {
        format!("waiting for node 0 at {}", self.settings.meeting_point)
    }

    fn fail_to_join(&mut self, why: &str) {
        let text = format!("joining node 0 at {}: {why}", self.settings.meeting_point);
        self.finish(Report::of_launcher(text));
    }

    /// Tells whoever decides for this node.
    fn tell(&mut self, note: Note, now: Moment) {
        match &mut self.phase {
            Phase::Connected { .. } => self.actions.push_back(Action::Send(note)),
            Phase::Alone(policy) => policy.hear(note, now),
            _ => {}
        }
    }

    fn obey(&mut self, order: Order, now: Moment) {
        match (order, &self.plan) {
            (Order::Heartbeat, _) => {}
            (Order::Plan(plan), None)
                if plan.ranks().len() == self.settings.greeting.ranks as usize =>
            {
                if plan.layout.node_count() > 1 {
                    self.actions.push_back(Action::Announce(plan.layout.listing_for(plan.node)));
                }
                self.endings = plan.ranks().map(|rank| (rank, Ending::unstarted(rank))).collect();
                self.actions.push_back(Action::Prepare(self.plan.insert(plan).clone()));
            }
            (Order::Ranks(order), Some(_)) if self.is_possible(order) => self.command(order, now),
            (Order::Announce(text), _) => self.actions.push_back(Action::Announce(printable(text))),
            (Order::Status(snapshot), _) => self.actions.push_back(Action::Status(snapshot)),
            (Order::Excluded(why), Some(plan)) => self.go_alone(plan.node, why, Moment::ZERO, now),
            (Order::Excluded(why), None) => self.finish(Report::of_launcher(format!(
                "this node was taken for lost before the job began: {why}"
            ))),
            (Order::Finish(report), _) => self.finish(*report),
            (Order::Plan(_) | Order::Ranks(_), _) => {
                self.lose_coordinator("it sent an order that does not fit this node".into(), now)
            }
        }
    }

    /// No rank runs twice, whatever the coordinator says.
    fn is_possible(&self, order: RankOrder) -> bool {
        match order {
            RankOrder::StartAll(_) => self.live.is_empty() && !self.is_stuck,
            RankOrder::Restart { rank, .. } => self.endings.contains_key(&rank) && !self.is_stuck,
            _ => true,
        }
    }

    fn command(&mut self, order: RankOrder, now: Moment) {
        match order {
            RankOrder::StartAll(_) => {
                self.live = self.endings.keys().map(|rank| (*rank, None)).collect();
                self.endings.clear();
                self.start_has_moved(now);
            }
            RankOrder::Restart { rank, .. } => {
                self.endings.remove(&rank);
                self.live.insert(rank, None);
                self.start_has_moved(now);
            }
            RankOrder::Stop { signal, .. } => {
                if signal == libc::SIGKILL {
                    self.set_grace(Duration::ZERO);
                    self.stuck_start = None;
                }
                if self.slow_start.is_some() && self.stuck_start.is_none() {
                    self.stuck_start = Some(self.patience(now));
                }
            }
            _ => {}
        }
        self.actions.push_back(Action::Ranks(RankCommand::Order(order)));
    }

    fn set_grace(&mut self, grace: Duration) {
        self.settings.rules.grace = grace;
        self.actions.push_back(Action::Ranks(RankCommand::SetGrace(grace)));
    }

    fn interrupt(&mut self, signal: i32, grace: Option<Duration>, now: Moment) {
        if self.plan.is_none() {
            return self.finish(Report::of_early_signal(signal));
        }
        self.interrupted.get_or_insert(signal);
        grace.into_iter().for_each(|grace| self.set_grace(grace));
        self.command(RankOrder::Stop { signal, interrupted: true, spared: None }, now);
        self.tell(Note::Interrupted { signal }, now);
    }

    fn rank_event(&mut self, event: RankEvent, now: Moment) {
        let was = match &event {
            RankEvent::Stack { .. } => return self.tell(Note::Rank(event), now),
            _ if !self.live.contains_key(&event.rank()) => return,
            RankEvent::Started { rank, pid } => self.live.insert(*rank, Some(*pid)),
            RankEvent::Ended(ending) => {
                self.endings.insert(ending.rank, ending.clone());
                self.live.remove(&ending.rank)
            }
        };
        if was == Some(None) {
            self.start_has_moved(now);
        }
        self.tell(Note::Rank(event), now);
    }

    /// Ranks start in order, so the search from the end is short.
    fn start_has_moved(&mut self, now: Moment) {
        let is_starting = self.live.values().rev().any(Option::is_none);
        self.slow_start = is_starting.then(|| Reminder::new(SLOW_START, now));
        self.stuck_start = (is_starting && self.stuck_start.is_some()).then(|| self.patience(now));
    }

    fn patience(&self, now: Moment) -> Countdown {
        Countdown::new(self.settings.rules.grace.saturating_add(STUCK_START), now)
    }

    /// An exec can wait for ever on a file system, and holds up every later command.
    fn watch_starts(&mut self, now: Moment) {
        if self.slow_start.as_mut().is_some_and(|reminder| reminder.is_due(now)) {
            let starting = self.live.iter().filter(|(_, pid)| pid.is_none());
            let ranks = numbered("rank", starting.map(|(rank, _)| *rank));
            let text = format!("waiting for {ranks} to start; a slow file system can hold up exec");
            self.actions.push_back(Action::Announce(text));
        }
        if self.stuck_start.as_mut().is_some_and(|countdown| countdown.has_expired(now)) {
            self.is_stuck = true;
            for (rank, pid) in self.live.clone() {
                let summary = "is held up by an exec that does not return";
                let ending = Ending::unkillable(rank, pid.unwrap_or(0), summary, now);
                self.rank_event(RankEvent::Ended(ending), now);
            }
        }
    }

    fn lose_coordinator(&mut self, why: String, now: Moment) {
        match (&self.phase, &self.plan) {
            (Phase::Connected { coordinator, .. }, Some(_)) => {
                self.go_alone(0, why, coordinator.last_heard, now)
            }
            _ => self.finish(Report::of_launcher(format!(
                "node 0 at {} was lost before the job began: {why}",
                self.settings.meeting_point
            ))),
        }
    }

    /// From here on the node runs a policy of its own, to which every other node is out of reach.
    fn go_alone(&mut self, culprit: u32, why: String, last_heard: Moment, now: Moment) {
        let Some(plan) = &self.plan else { return };
        let policy = Policy::alone(
            plan.layout.clone(),
            plan.node,
            Loss { node: 0, culprit, why, last_heard },
            now,
        );
        self.phase = Phase::Alone(Box::new(policy));
        self.actions.push_back(Action::Close);
        if let Some(signal) = self.interrupted {
            self.tell(Note::Interrupted { signal }, now);
        }
        for ending in self.endings.clone().into_values() {
            self.tell(Note::Rank(RankEvent::Ended(ending)), now);
        }
    }

    fn decide_alone(&mut self, now: Moment) {
        while let Phase::Alone(policy) = &mut self.phase {
            policy.advance(now);
            match policy.next_action() {
                Some(policy::Action::Ranks(order)) => self.command(order, now),
                Some(policy::Action::Announce(text)) => self.obey(Order::Announce(text), now),
                Some(policy::Action::Finish(report)) => self.finish(*report),
                Some(policy::Action::StartAll { .. } | policy::Action::Settle { .. }) => {}
                None => break,
            }
        }
    }

    fn finish(&mut self, report: Report) {
        match self.phase {
            Phase::Finishing(_) | Phase::Finished(_) => return,
            Phase::Connecting { .. } | Phase::Connected { .. } => {
                self.actions.push_back(Action::Close)
            }
            Phase::Alone(_) => {}
        }
        self.phase = if self.plan.is_some() && !self.is_stuck {
            self.actions.push_back(Action::Ranks(RankCommand::Finish));
            Phase::Finishing(Box::new(report))
        } else {
            Phase::Finished(Box::new(report))
        };
    }
}
