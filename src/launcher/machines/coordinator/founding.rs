//! A job's first coordinator waits for the nodes, and begins the job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::Job;
use super::members::{Member, node_range_text};
use super::{Action, Coordinator, Phase};
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::{Order, Plan};
use crate::launcher::machines::policy::Policy;
use crate::launcher::machines::settings::Settings;
use crate::launcher::machines::timers::{Countdown, JoinWait};
use crate::launcher::machines::{LOCAL, Moment};
use crate::launcher::report::Report;
use crate::text::{counted, numbered};
use crate::units::show_duration;

/// With more launchers than this that write a report, node 0 says what that costs.
const MANY_REPORTS: usize = 256;
/// A job that is running calls its meeting points several times in this time.
const TIME_TO_BE_INVITED: Duration = Duration::from_secs(1);

pub struct Meeting {
    wait: JoinWait,
    /// Once enough nodes are here.
    last_call: Option<Countdown>,
    /// Until a job that may be running has had time to call.
    quiet: Option<Countdown>,
    has_been_called: bool,
    /// By meeting point, the identity of the launcher there.
    pub holders: BTreeMap<usize, String>,
    /// Ends a message about missing nodes.
    pub hint: String,
}

impl Meeting {
    pub fn next_timer(&self) -> Moment {
        let timers = self.last_call.iter().chain(&self.quiet).filter(|it| it.spent() < it.length);
        timers.map(Countdown::next_timer).fold(self.wait.next_timer(), Moment::min)
    }
}

impl Coordinator {
    pub fn founder(settings: Settings, now: Moment) -> Self {
        let Greeting { meeting_point, identity, .. } = &settings.greeting;
        let meeting = Meeting {
            wait: JoinWait::new(settings.join_timeout, now),
            last_call: None,
            quiet: settings.may_lose_coordinator().then(|| Countdown::new(TIME_TO_BE_INVITED, now)),
            has_been_called: false,
            holders: meeting_point.map(|point| (point, identity.clone())).into_iter().collect(),
            hint: String::new(),
        };
        let mut coordinator = Self::new(settings, 0, Phase::Meeting(meeting), now);
        coordinator.admit(LOCAL, coordinator.members.first.clone(), now);
        coordinator.advance(now);
        coordinator
    }

    /// A node of a running job has called.
    pub fn put_off_founding(&mut self, now: Moment) {
        if let Phase::Meeting(meeting) = &mut self.phase {
            meeting.quiet.iter_mut().for_each(|quiet| quiet.restart(now));
            meeting.has_been_called = true;
        }
    }

    /// Two founders cannot both have that.
    pub(super) fn has_most_meeting_points(&self) -> bool {
        let (Phase::Meeting(meeting), all) =
            (&self.phase, self.settings.greeting.meeting_points.len())
        else {
            return true;
        };
        let held = meeting.holders.values().filter(|it| self.members.identities.contains_key(*it));
        all <= 1 || held.count() > all / 2
    }

    pub(super) fn advance_meeting(&mut self, now: Moment) {
        let are_enough_here = self.members.are_enough_here() && self.has_most_meeting_points();
        let Phase::Meeting(Meeting { wait, last_call, quiet, has_been_called, .. }) =
            &mut self.phase
        else {
            return;
        };
        let begun = last_call.unwrap_or(Countdown::new(self.settings.last_call, now));
        *last_call = are_enough_here.then_some(begun);
        let (is_late, is_full) = (wait.limit.has_expired(now), self.members.are_all_here());
        let is_quiet = quiet.as_mut().is_none_or(|it| it.has_expired(now));
        let is_first = is_quiet || is_late && !*has_been_called;
        let is_over =
            last_call.as_mut().is_some_and(|it| it.has_expired(now) || is_late || is_full);
        let is_sure = |(link, it): (&_, &Member)| it.has_spoken || *link == LOCAL;
        let are_all_sure = || quiet.is_none() || self.members.connected.iter().all(is_sure);
        if is_over && is_first && self.members.broken.is_empty() && are_all_sure() {
            self.begin(now);
        } else if is_late {
            let waited = show_duration(self.settings.join_timeout);
            let text = match self.obstacle() {
                Some(obstacle) => format!("the job did not begin within {waited}: {obstacle}"),
                None => format!("{} did not join within {waited}{}", self.missing(), self.hint()),
            };
            self.finish(Report::of_launcher(text), now);
        } else if wait.reminder.is_due(now) {
            self.send_to_all(Order::Announce(self.awaited()));
        }
    }

    fn missing(&self) -> String {
        let (here, (least, most)) = (self.members.connected.len(), self.settings.greeting.nodes);
        match least == most {
            true => numbered("node", self.members.missing()),
            false => counted((least as usize).saturating_sub(here), "more node"),
        }
    }

    /// Other than too few nodes.
    fn obstacle(&self) -> Option<String> {
        let Phase::Meeting(Meeting { quiet, has_been_called, .. }) = &self.phase else {
            return None;
        };
        if *has_been_called && quiet.is_some_and(|it| it.spent() < it.length) {
            return Some("nodes of a running job call here, but take no new node yet".to_owned());
        }
        let points = self.settings.greeting.meeting_points.join(", ");
        (self.members.are_enough_here() && !self.has_most_meeting_points()).then(|| {
            format!("a new job needs launchers at a majority of the meeting points {points}")
        })
    }

    pub(super) fn awaited(&self) -> String {
        let (all, points) = (
            node_range_text(self.settings.greeting.nodes),
            self.settings.greeting.meeting_points.join(", "),
        );
        match (self.obstacle(), &self.phase) {
            (Some(obstacle), _) => format!("waiting: {obstacle}"),
            _ if self.members.are_all_here() => "waiting a moment, with all nodes here".to_owned(),
            (_, Phase::Meeting(Meeting { last_call: Some(last_call), .. }))
                if self.settings.rules.has_range() =>
            {
                format!(
                    "the job has {} of {all}, and starts once --last-call of {} is over{}",
                    counted(self.members.connected.len(), "node"),
                    show_duration(last_call.length),
                    self.hint()
                )
            }
            _ => format!(
                "waiting for {} of {all} to join at {points}{}",
                self.missing(),
                self.hint()
            ),
        }
    }

    /// It ends once any other node has come.
    fn hint(&self) -> &str {
        match &self.phase {
            Phase::Meeting(meeting) if self.members.connected.len() == 1 => &meeting.hint,
            _ => "",
        }
    }

    fn begin(&mut self, now: Moment) {
        self.members.number_nodes();
        let layout = self.members.layout.clone();
        let writers: Vec<_> =
            self.members.connected.keys().copied().filter(|it| self.needs_all(*it)).collect();
        if writers.len() > MANY_REPORTS {
            self.actions.push_back(Action::Announce(format!(
                "{} other launchers have --report, and each must be sent every rank: give it to one",
                writers.len() - 1
            )));
        }
        self.actions.push_back(Action::Send(writers, Order::Layout(layout.clone())));
        layout.known_nodes().for_each(|node| self.send_plan(node, false));
        let policy = Policy::new(self.settings.rules.clone(), layout, now);
        self.phase = Phase::Running(Box::new(Job::new(self.settings.clone(), policy, now)));
        if self.settings.may_lose_coordinator() {
            self.begin_record(now);
        }
    }

    pub(super) fn send_plan(&mut self, node: u32, is_late: bool) {
        let Settings { run_id, seed, rules, .. } = &self.settings;
        let plan = Plan {
            layout: self.members.layout.part_for(node),
            node,
            is_late,
            is_traced: !self.members.tracers.is_empty(),
            restart: rules.restart,
            max_restarts: rules.max_restarts,
            rejoin_timeout: rules.rejoin_timeout,
            run_id: run_id.clone(),
            seed: seed.clone(),
        };
        self.send(node, Order::Plan(Box::new(plan)));
        if self.members.first_tracers().any(|it| Some(it) == self.members.connection_of(node)) {
            self.send(node, Order::Spans(Vec::new()));
        }
    }
}
