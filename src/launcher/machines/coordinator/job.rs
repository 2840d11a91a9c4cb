//! The running job: joins what the nodes and the stores say into events for the policy, and turns
//! the policy's actions into orders.
//!
//! While a question to the stores is open everything else waits, so nothing overtakes anything.

use std::collections::VecDeque;

use super::stall::Watchdog;
use super::stores::{StoreCommand, StoreEvent, Told};
use super::unwatched::Unwatched;
use crate::launcher::layout::Layout;
use crate::launcher::machines::Moment;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::{Note, Order, RankEvent, RankOrder};
use crate::launcher::machines::policy::{Accusation, Action, Event, Policy};
use crate::launcher::machines::settings::{Restart, Settings};
use crate::launcher::report::{CauseKind, JobResult, Report};
use crate::launcher::status::Snapshot;
use crate::store::{AFTERSHOCK, JobStatus};

/// After so many, a line about a rank goes only to that rank's node.
const REMARKS_FOR_ALL: u32 = 16;

pub enum Output {
    To(u32, Order),
    ToAll(Order),
    Store(StoreCommand),
    Finish(Box<Report>),
}

/// What an answer from the stores is needed for.
enum Question {
    StartAll,
    Restart { rank: u32, restarts: u32 },
    Ended(Vec<Ending>),
    Status { node: u32 },
    Stall,
    Unwatched(Unwatched),
    Finish(Box<Report>),
}

#[derive(Clone, Copy)]
struct RankProcess {
    /// What the store said before this was about an earlier process.
    ordered_at: Moment,
    /// While it runs.
    pid: Option<i32>,
}

pub struct Job {
    settings: Settings,
    pub layout: Layout,
    policy: Policy,
    watchdog: Option<Watchdog>,
    unwatched: Option<Unwatched>,
    /// The warning signal that this attempt has had.
    warning: Option<i32>,
    /// Its ranks' progress may only be held up on the way.
    pub has_overdue_node: bool,
    remarks: u32,
    processes: Vec<RankProcess>,
    question: Option<Question>,
    /// These go first, since a node's news of an exit can overtake the store's news of the abort.
    from_stores: VecDeque<Event>,
    pub from_nodes: VecDeque<(u32, Event)>,
    pub outputs: VecDeque<Output>,
}

impl Job {
    pub fn new(settings: Settings, layout: Layout, now: Moment) -> Self {
        Self {
            policy: Policy::new(settings.rules.clone(), layout.clone()),
            watchdog: settings.rules.progress_timeout.map(|timeout| Watchdog::new(timeout, now)),
            unwatched: Unwatched::new(&settings.rules, now),
            settings,
            layout,
            warning: None,
            has_overdue_node: false,
            remarks: 0,
            processes: Vec::new(),
            question: None,
            from_stores: VecDeque::new(),
            from_nodes: VecDeque::new(),
            outputs: VecDeque::new(),
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let look = self.watchdog.as_ref().map(Watchdog::next_look);
        let unwatched = self.unwatched.as_ref().map(|it| it.countdown.next_timer());
        let timers = [self.policy.next_timer(), look, unwatched];
        timers.into_iter().flatten().min().filter(|_| self.question.is_none())
    }

    pub fn advance(&mut self, now: Moment) {
        while self.question.is_none() {
            if let Some(action) = self.policy.next_action() {
                self.perform(action);
            } else if let Some(event) = self.from_stores.pop_front() {
                if !self.is_stale(&event) {
                    self.policy.handle(event, now);
                }
            } else if let Some((node, event)) = self.from_nodes.pop_front() {
                self.hear(node, event, now);
            } else if self.policy.next_timer().is_some_and(|due| due <= now) {
                self.policy.advance(now);
            } else if let Some(due) = self.unwatched.take_if(|it| it.countdown.has_expired(now)) {
                self.ask(StoreCommand::Status, Question::Unwatched(due));
            } else if self.watchdog.as_ref().is_some_and(|it| it.next_look() <= now) {
                self.ask(StoreCommand::Status, Question::Stall);
            } else {
                break;
            }
        }
    }

    fn is_stale(&self, event: &Event) -> bool {
        let Event::Accused { rank, accusation } = event else { return false };
        self.processes.get(*rank as usize).is_none_or(|process| process.ordered_at > accusation.at)
    }

    fn ask(&mut self, command: StoreCommand, question: Question) {
        self.outputs.push_back(Output::Store(command));
        self.question = Some(question);
    }

    fn announce_here(&mut self, text: Option<String>) {
        self.outputs.extend(text.map(|text| Output::To(0, Order::Announce(text))));
    }

    fn order(&mut self, order: RankOrder) {
        self.outputs.push_back(match order.rank() {
            Some(rank) => Output::To(self.layout.node_of(rank), Order::Ranks(order)),
            None => Output::ToAll(Order::Ranks(order)),
        });
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::StartAll { attempt } => {
                self.ask(StoreCommand::Start { attempt }, Question::StartAll)
            }
            Action::Ranks(RankOrder::Restart { rank, restarts }) => {
                self.ask(StoreCommand::Replace { rank }, Question::Restart { rank, restarts })
            }
            Action::Ranks(order) => self.order(order),
            Action::Settle { rank, lost } => {
                self.outputs.push_back(Output::Store(StoreCommand::Settle { rank, lost }))
            }
            Action::Announce(text) => self.outputs.push_back(Output::ToAll(Order::Announce(text))),
            Action::Remark { rank, text } => {
                self.remarks += 1;
                self.outputs.push_back(match self.remarks <= REMARKS_FOR_ALL {
                    true => Output::ToAll(Order::Announce(text)),
                    false => Output::To(self.layout.node_of(rank), Order::Announce(text)),
                });
            }
            Action::Finish(report) => {
                let is_open =
                    self.settings.rules.stopped_exit_code.is_some() || self.unwatched.is_some();
                match report.exit_code == 0 && is_open {
                    true => self.ask(StoreCommand::Status, Question::Finish(report)),
                    false => self.outputs.push_back(Output::Finish(report)),
                }
            }
        }
    }

    fn hear(&mut self, node: u32, event: Event, now: Moment) {
        match event {
            Event::Note(Note::Rank(RankEvent::Started { .. } | RankEvent::Ended(_))) => {
                self.from_nodes.push_front((node, event));
                self.hear_of_processes();
            }
            Event::Note(Note::Warned { signal }) => self.warning = Some(signal),
            Event::Note(Note::StatusWanted) => {
                self.ask(StoreCommand::Status, Question::Status { node })
            }
            event => self.policy.handle(event, now),
        }
    }

    /// Takes all such news that is waiting, since a question for each rank would take too long.
    fn hear_of_processes(&mut self) {
        let mut endings = Vec::new();
        while let Some((node, event)) = self.from_nodes.pop_front() {
            match event {
                Event::Note(Note::Rank(RankEvent::Started { rank, pid })) => {
                    self.set_pid(rank, Some(pid))
                }
                Event::Note(Note::Rank(RankEvent::Ended(ending))) => {
                    self.set_pid(ending.rank, None);
                    endings.push(ending);
                }
                other => {
                    self.from_nodes.push_front((node, other));
                    break;
                }
            }
        }
        if !endings.is_empty() {
            let failed = endings.iter().filter(|it| !it.succeeded() && !it.obeyed());
            let failed = failed.map(|it| it.rank).collect();
            self.ask(StoreCommand::Examine { failed }, Question::Ended(endings));
        }
    }

    fn set_pid(&mut self, rank: u32, pid: Option<i32>) {
        self.processes.get_mut(rank as usize).into_iter().for_each(|process| process.pid = pid);
    }

    pub fn hear_stores(&mut self, event: StoreEvent, now: Moment) {
        let answer = match event {
            StoreEvent::Warning(text) => return self.announce_here(Some(text)),
            StoreEvent::Accused { rank, accusation } => {
                return self.from_stores.push_back(Event::Accused { rank, accusation });
            }
            answer => answer,
        };
        match (self.question.take().expect("the stores answer only when asked"), answer) {
            (_, StoreEvent::Started(Err(why))) => {
                self.outputs.push_back(Output::Finish(Box::new(Report::of_launcher(why))))
            }
            (Question::StartAll, StoreEvent::Started(Ok(attempt))) => {
                self.processes = vec![self.new_process(now); self.layout.world_size() as usize];
                self.warning = None;
                self.order(RankOrder::StartAll(attempt));
            }
            (Question::Restart { rank, restarts }, StoreEvent::Replaced) => {
                self.processes[rank as usize] = self.new_process(now);
                self.order(RankOrder::Restart { rank, restarts });
            }
            (Question::Ended(endings), StoreEvent::Told(told)) => {
                endings.into_iter().for_each(|ending| self.pass_on(told.get(&ending.rank), ending))
            }
            (Question::Status { node }, StoreEvent::Status(status)) => {
                let pids = self.processes.iter().map(|process| process.pid);
                let (state, run_id) = (self.policy.phase_name(), &self.settings.run_id);
                let snapshot = Snapshot::of_job(state, run_id, &self.layout, pids, status);
                self.outputs.push_back(Output::To(node, Order::Status(snapshot)));
            }
            (Question::Stall, StoreEvent::Status(status)) => self.look_for_stall(status, now),
            (Question::Unwatched(unwatched), StoreEvent::Status(status)) => {
                self.announce_here(status.and_then(|status| unwatched.while_running(&status)))
            }
            (Question::Finish(report), StoreEvent::Status(status)) => self.finish(report, status),
            (_, answer) => unreachable!("{answer:?} answers another question"),
        }
    }

    fn pass_on(&mut self, told: Option<&Told>, mut ending: Ending) {
        // News that came after its failure, or long before, explains nothing.
        let had_just_heard = told
            .is_some_and(|it| (it.during.start..it.during.end + AFTERSHOCK).contains(&ending.at));
        // Where ranks restart singly, a loss is something that the others live through.
        ending.lost_peer |= had_just_heard && self.settings.rules.restart == Restart::All;
        ending.told_of = told.map(|it| it.of);
        self.from_stores.push_back(Event::Note(Note::Rank(RankEvent::Ended(ending))));
    }

    fn new_process(&mut self, now: Moment) -> RankProcess {
        self.watchdog.iter_mut().for_each(|watchdog| watchdog.excuse(now));
        RankProcess { ordered_at: now, pid: None }
    }

    fn look_for_stall(&mut self, status: Option<JobStatus>, now: Moment) {
        let Some(watchdog) = &mut self.watchdog else { return };
        let is_fair = self.policy.is_undisturbed() && !self.has_overdue_node;
        let status = status.filter(|_| is_fair && !watchdog.is_late(now));
        let Some(status) = status else { return watchdog.excuse(now) };
        if let Some(stall) = watchdog.look(&status, now) {
            let (kind, summary, message) = (CauseKind::Stalled, stall.summary, stall.message);
            let accusation = Accusation { kind, summary, message, code: None, at: now };
            self.from_stores.push_back(Event::Accused { rank: stall.rank, accusation });
        }
    }

    /// For a job whose ranks all exited with 0.
    fn finish(&mut self, mut report: Box<Report>, status: Option<JobStatus>) {
        if let Some(status) = status {
            let signal = report.interrupted_by.or(self.warning).filter(|it| *it != libc::SIGPIPE);
            let was_stopped = signal.is_some() || status.stop_step.is_some();
            if let Some(code) = self.settings.rules.stopped_exit_code.filter(|_| was_stopped) {
                (report.result, report.exit_code) = (JobResult::Interrupted, code);
                report.interrupted_by = signal;
            }
            let text = self.unwatched.take().and_then(|unwatched| unwatched.at_the_end(&status));
            self.announce_here(text);
        }
        self.outputs.push_back(Output::Finish(report));
    }
}
