//! Every node's machine. It follows the coordinator's orders, and tells it what the node's ranks do.
//! If it loses the coordinator, it looks for the next, or else winds the node up alone.

mod alone;
mod calls;
mod drain;
mod journal;
mod orders;
mod questions;
mod search;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Moment;
use super::consensus::Replica;
use super::ending::Ending;
use super::generation::Part;
use super::greeting::{Call, Greeting, Purpose, Welcome};
use super::message::{Incoming, Note, Order, Plan, RankEvent, RankOrder};
use super::peer::Peer;
use super::policy::{self, Loss, Policy};
use super::settings::{LeftOut, Settings};
use super::timers::JoinWait;
use super::voters::Voters;
use crate::job::agent::{Answer, Asker, Question, SIGNAL_SPREAD};
use crate::launcher::layout::Layout;
use crate::launcher::report::Report;
use crate::launcher::status::Snapshot;
use crate::launcher::survey::Survey;
use crate::launcher::survey::spans::RankSpans;
use crate::launcher::survey::stacks::Stacks;
use crate::units::show_duration;
use calls::Calls;
pub use calls::Failure;
use drain::Held;
use journal::Journal;
pub use questions::CallId;
use questions::Questions;
use search::Search;

/// A signal after which the job goes on.
pub fn is_warning(signal: i32) -> bool {
    matches!(signal, libc::SIGUSR1 | libc::SIGUSR2)
}

#[derive(Debug)]
pub enum Event {
    /// For a call that it `awaits`.
    Welcomed(Welcome),
    CallFailed(Call, Failure),
    /// This launcher listens at the meeting point with this index.
    AtMeetingPoint(usize),
    Arrived(Incoming<Order>),
    Rank(RankEvent),
    /// Each gets one `Answer`, unless the node ends first.
    Asked(CallId, Asker, Question),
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
    StacksWanted,
    /// What the executor has seen of the ranks, for the coordinator.
    Observed(Note),
}

#[derive(Debug)]
pub enum Action {
    Send(Note),
    /// Call its target again and again, beside any other. With the job's timeout for nodes.
    Call {
        greeting: Box<Greeting>,
        timeout: Duration,
    },
    StopCalling,
    /// If the coordinator is there, it hangs up in turn.
    Close {
        is_coordinator_there: bool,
    },
    /// For the ranks' store.
    LoseStore(String),
    /// It comes once, before any command for the ranks.
    Prepare(Plan),
    /// It comes before the commands and answers that belong to it.
    Begin(Box<Part>),
    Ranks(RankCommand),
    Answer(CallId, Answer),
    Announce(String),
    Status(Box<Snapshot>),
    /// `None` if the other nodes cannot be asked.
    Stacks(Option<Box<Stacks>>),
    /// On this node's clock.
    Spans(Vec<RankSpans>),
}

#[derive(Clone, Copy, Debug)]
pub enum RankCommand {
    Order(RankOrder),
    /// The answer is `Observed`.
    Survey(Survey),
    Signal(i32),
    SetGrace(Duration),
    /// End what the ranks have left running.
    Finish,
}

enum Phase {
    Connecting {
        wait: JoinWait,
        last_failure: String,
    },
    Connected {
        coordinator: Peer,
        /// When the next is due, and the interval.
        heartbeat: Option<(Moment, Duration)>,
        is_redialling: bool,
    },
    /// It has a part in a job, but no link.
    Seeking,
    Alone(Box<Policy>),
    Finishing(Box<Report>),
    Finished(Box<Report>),
}

pub struct Agent {
    settings: Settings,
    phase: Phase,
    calls: Calls,
    /// From the other end of the latest link.
    welcome: Welcome,
    voters: Option<Voters>,
    /// If it is or was a voter. A coordinator in this process has it meanwhile.
    pub replica: Option<Replica>,
    search: Option<Search>,
    /// By identity, the launchers that the latest search has found to be gone.
    pub absent: BTreeMap<String, Loss>,
    journal: Journal,
    plan: Option<Plan>,
    whole_layout: Option<Layout>,
    /// The slots where nothing runs, with how their last processes ended.
    idle: BTreeMap<u32, Ending>,
    questions: Questions,
    /// With when each is taken for what it seems.
    held: VecDeque<(Moment, Held)>,
    interrupted: Option<i32>,
    warned: Option<i32>,
    has_run_ranks: bool,
    is_draining: bool,
    /// It has lost a job whose nodes come and go.
    may_return: bool,
    /// Why it has, for the report.
    last_word: Option<String>,
    /// This attempt's ranks have been told to stop.
    is_stopping: bool,
    actions: VecDeque<Action>,
}

impl Agent {
    pub fn new(settings: Settings, now: Moment) -> Self {
        let mut agent = Self {
            phase: Phase::Seeking,
            calls: Calls::default(),
            welcome: Welcome::default(),
            voters: settings.left_out.as_ref().and_then(|it| it.voters.clone()),
            settings,
            replica: None,
            search: None,
            absent: BTreeMap::new(),
            journal: Journal::default(),
            plan: None,
            whole_layout: None,
            idle: BTreeMap::new(),
            questions: Questions::default(),
            held: VecDeque::new(),
            interrupted: None,
            warned: None,
            has_run_ranks: false,
            is_draining: false,
            may_return: false,
            last_word: None,
            is_stopping: false,
            actions: VecDeque::new(),
        };
        agent.begin_joining("no call has been answered".to_owned(), now);
        agent
    }

    pub fn next_action(&mut self) -> Option<Action> {
        let answer = || self.questions.answers.pop().map(|(call, it)| Action::Answer(call, it));
        self.actions.pop_front().or_else(answer)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn node(&self) -> Option<u32> {
        self.plan.as_ref().map(|plan| plan.node)
    }

    /// A launcher that was left out of a job founds no rival to it.
    pub fn may_found(&self) -> bool {
        let Settings { greeting, left_out, .. } = &self.settings;
        let is_free = matches!(self.phase, Phase::Connecting { .. }) && left_out.is_none();
        is_free && (greeting.meeting_point.is_some() || greeting.meeting_points.is_empty())
    }

    pub fn has_coordinator_here(&self) -> bool {
        matches!(self.phase, Phase::Connected { .. })
            && self.welcome.identity == self.settings.greeting.identity
    }

    /// Once this node has nothing left to do.
    pub fn report(&self) -> Option<&Report> {
        let Phase::Finished(report) = &self.phase else { return None };
        Some(report)
    }

    #[cfg(test)]
    pub fn report_so_far(&self) -> Option<&Report> {
        let (Phase::Finishing(report) | Phase::Finished(report)) = &self.phase else { return None };
        Some(report)
    }

    /// Once there is a report, if the node was left out and should try to get back in.
    pub fn left_out(&self) -> Option<LeftOut> {
        let is_wanted = self.may_return && self.interrupted.is_none() && !self.is_draining;
        let plan = self.plan.as_ref().filter(|_| is_wanted)?;
        let (report, run_id, voters) =
            (self.report()?.clone(), plan.run_id.clone(), self.voters.clone());
        let keeps_meeting_point = self.settings.greeting.meeting_point.is_some();
        Some(LeftOut {
            report,
            run_id,
            time_to_return: plan.rejoin_timeout,
            keeps_meeting_point,
            voters,
            why: self.last_word.clone(),
        })
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let own = match &self.phase {
            Phase::Connecting { wait, .. } => Some(wait.next_timer()),
            Phase::Connected { heartbeat, coordinator, .. } => {
                heartbeat.map(|(due, _)| due.min(coordinator.lost_at.unwrap_or(due)))
            }
            Phase::Seeking => None,
            Phase::Alone(policy) => policy.next_timer(),
            Phase::Finishing(_) | Phase::Finished(_) => return None,
        };
        let held = self.held.front().map(|(until, _)| *until);
        [own, held, self.search.as_ref().map(Search::next_timer)].into_iter().flatten().min()
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.phase) {
            (
                Event::Welcomed(welcome),
                Phase::Connecting { .. } | Phase::Connected { .. } | Phase::Seeking,
            ) => self.welcomed(welcome, now),
            (Event::CallFailed(call, failure), _) => self.call_failed(call, failure, now),
            (Event::AtMeetingPoint(point), _) => self.listens_at(point),
            (Event::Arrived(incoming), Phase::Connected { coordinator, is_redialling, .. }) => {
                *is_redialling &= !matches!(incoming, Incoming::Connected);
                match coordinator.receive(incoming, now) {
                    Ok(order) => order.into_iter().for_each(|order| self.obey(order, now)),
                    Err(why) => self.lose_coordinator(why, false, now),
                }
            }
            (Event::Rank(RankEvent::Ended(ending)), _) => self.rank_ended(ending, now),
            // A stack may be for this launcher's earlier part in the job.
            (Event::Rank(event), _)
                if self.plan.as_ref().is_some_and(|it| it.slots().contains(&event.slot())) =>
            {
                self.tell_of_rank(event, now)
            }
            (Event::Asked(call, asker, Question::Enter(request)), _) => {
                let news = self.questions.enter(call, asker, request);
                news.into_iter().for_each(|event| self.tell_of_rank(event, now));
            }
            (Event::Asked(call, asker, Question::Abort { code, message }), _) => {
                let event = self.questions.slot_of(asker).map(|slot| RankEvent::Aborted {
                    slot,
                    code,
                    message,
                });
                self.actions.push_back(Action::Answer(
                    call,
                    event.as_ref().map_or(Answer::Replaced, |_| Answer::Done),
                ));
                event.into_iter().for_each(|event| self.tell_of_rank(event, now));
            }
            (Event::Asked(call, _, Question::Stop), _) => {
                self.held.push_back((now + SIGNAL_SPREAD, Held::StopRequest(call)))
            }
            (Event::RanksGone, Phase::Finishing(report)) => {
                self.phase = Phase::Finished(report.clone())
            }
            (Event::Interrupt { signal, grace }, _) => self.interrupt(signal, grace, now),
            (Event::Signal(signal), _) if self.plan.is_some() => {
                if is_warning(signal) && self.settings.rules.stopped_exit_code.is_some() {
                    self.warned = Some(signal);
                    self.tell(Note::Warned { signal }, now);
                }
                self.actions.push_back(Action::Ranks(RankCommand::Signal(signal)));
            }
            (Event::StatusWanted, Phase::Connected { .. }) => self.tell(Note::StatusWanted, now),
            (Event::StatusWanted, Phase::Connecting { .. }) => {
                self.actions.push_back(Action::Status(Snapshot::bare(&self.awaited()).into()))
            }
            (Event::StatusWanted, Phase::Seeking) => self
                .actions
                .push_back(Action::Status(Snapshot::bare("electing a coordinator").into())),
            (Event::StatusWanted, _) => {
                self.actions.push_back(Action::Status(Snapshot::bare("stopping").into()))
            }
            (Event::StacksWanted, _) if self.plan.is_none() => {
                self.actions.push_back(Action::Stacks(Some(Box::default())))
            }
            (Event::StacksWanted, Phase::Connected { .. }) => self.tell(Note::StacksWanted, now),
            (Event::StacksWanted, _) => self.actions.push_back(Action::Stacks(None)),
            (Event::Observed(note), Phase::Connected { .. }) => self.tell(note, now),
            _ => {}
        }
        self.advance(now);
    }

    /// Serves the timers that are due.
    pub fn advance(&mut self, now: Moment) {
        match &mut self.phase {
            Phase::Connecting { wait, last_failure } => {
                if wait.limit.has_expired(now) {
                    let waited = show_duration(self.settings.join_timeout);
                    let why = format!("no success within {waited}: {last_failure}");
                    self.fail_to_join(&why);
                } else if wait.reminder.is_due(now) {
                    let why = last_failure.clone();
                    self.actions.push_back(Action::Announce(format!("{} ({why})", self.awaited())));
                }
            }
            Phase::Connected { coordinator, heartbeat: Some((due, interval)), is_redialling } => {
                let is_due = (*due).min(coordinator.lost_at.unwrap_or(*due)) <= now;
                let verdict = is_due.then(|| coordinator.check(now));
                if is_due {
                    *due = now + *interval;
                }
                let news = coordinator.news_of_outage();
                let line = |news| Action::Announce(format!("node {}: {news}", self.welcome.node));
                self.actions.extend(news.map(line));
                // TCP would try again too, but at intervals that double.
                if coordinator.is_overdue() && !std::mem::replace(is_redialling, true) {
                    self.begin_calling(Purpose::Reconnect);
                }
                match verdict {
                    Some(Ok(())) => self.tell(Note::Heartbeat, now),
                    Some(Err(why)) => {
                        // If it was only frozen, it will read this and not blame us.
                        self.tell(Note::GivingUp, now);
                        self.lose_coordinator(why, true, now)
                    }
                    None => {}
                }
            }
            _ => {}
        }
        self.advance_search(now);
        self.release_held(now);
        self.decide_alone(now);
    }

    /// For messages.
    fn callee(&self) -> String {
        let is_elastic = self.settings.rules.is_elastic() || self.settings.left_out.is_some();
        let points = self.settings.greeting.meeting_points.join(", ");
        format!("{} at {points}", if is_elastic { "the job" } else { "node 0" })
    }

    fn awaited(&self) -> String {
        format!("waiting for {}", self.callee())
    }

    fn fail_to_join(&mut self, why: &str) {
        let text = format!("joining {}: {why}", self.callee());
        self.finish_without_plan(text);
    }

    fn finish_without_plan(&mut self, why: String) {
        let report = match self.settings.left_out.take() {
            Some(LeftOut { mut report, .. }) => {
                report.consequences.push(format!("this node did not get back in: {why}"));
                report
            }
            None => Report::of_launcher(why),
        };
        self.finish(report);
    }

    /// Tells whoever decides for this node.
    fn tell(&mut self, note: Note, now: Moment) {
        match &mut self.phase {
            Phase::Connected { .. } => self.actions.push_back(Action::Send(note)),
            Phase::Alone(policy) => policy.handle(policy::Event::Note(note), now),
            _ => {}
        }
    }

    fn tell_of_rank(&mut self, event: RankEvent, now: Moment) {
        self.journal.add(event).into_iter().for_each(|event| self.tell(Note::Rank(event), now));
    }

    fn interrupt(&mut self, signal: i32, grace: Option<Duration>, now: Moment) {
        if self.plan.is_none() {
            return self.finish(Report::of_early_signal(signal));
        }
        // Whoever closes a spare's terminal does not mean the job.
        let is_spare = !self.has_run_ranks && !self.has_coordinator_here();
        if (signal == libc::SIGTERM || is_spare) && self.can_drain() {
            self.is_draining = true;
            return self.tell(Note::Draining, now);
        }
        self.interrupted.get_or_insert(signal);
        self.actions.extend(grace.map(RankCommand::SetGrace).map(Action::Ranks));
        self.command(RankOrder::Stop { signal, interrupted: true, spared: None });
        self.tell(Note::Interrupted { signal }, now);
    }

    fn finish(&mut self, report: Report) {
        match self.phase {
            Phase::Finishing(_) | Phase::Finished(_) => return,
            Phase::Connecting { .. } | Phase::Connected { .. } => {
                self.actions.push_back(Action::Close { is_coordinator_there: self.plan.is_some() })
            }
            Phase::Seeking | Phase::Alone(_) => {}
        }
        self.search = None;
        self.stop_calling();
        self.phase = if self.plan.is_some() {
            self.actions.push_back(Action::Ranks(RankCommand::Finish));
            Phase::Finishing(Box::new(report))
        } else {
            Phase::Finished(Box::new(report))
        };
    }
}
