//! Node 0's second machine. It brings the nodes together, decides for the whole job, and sees the
//! report delivered.

mod job;
mod members;
mod stall;
mod stores;
mod unwatched;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub use stores::{StoreCommand, StoreEvent, Told};

use super::greeting::Greeting;
use super::message::{Incoming, Note, Order, Plan, RankEvent, Welcome};
use super::peer::Peer;
use super::policy::{self, Event::NodeLost, Loss};
use super::settings::Settings;
use super::timers::{Countdown, JoinWait, Pace, Reminder};
use super::{LOCAL, Moment};
use crate::launcher::report::Report;
use crate::launcher::status::Snapshot;
use crate::text::{counted, numbered};
use crate::units::show_duration;
use crate::{Error, Kind};
use job::{Job, Output};
use members::{Member, Members, node_range_text};

/// A delivery of the report that takes longer than this is explained.
const SLOW_DELIVERY: Duration = Duration::from_secs(3);
/// How much longer it may take after a signal.
const HURRIED_DELIVERY: Duration = Duration::from_secs(2);

/// With more launchers than this that write a report, node 0 says what that costs.
const MANY_REPORTS: usize = 256;

/// Never used twice. A link has that of its first connection.
pub type ConnectionId = u64;

#[derive(Debug)]
pub enum Event {
    /// A launcher has proved the token. The answer is `Welcome` or `Refuse`.
    Greeted(ConnectionId, Greeting),
    Arrived(ConnectionId, Incoming<Note>),
    Store(StoreEvent),
    /// Why the other nodes may be unable to reach the meeting point.
    Hint(&'static str),
    CannotAccept(String),
    Warning(String),
    /// This process was asked to end. While the job runs, its agent says so as any other does.
    Interrupt {
        signal: i32,
    },
}

#[derive(Debug)]
pub enum Action {
    /// The call becomes the connection of this link, which may be new.
    Welcome {
        call: ConnectionId,
        link: ConnectionId,
        welcome: Welcome,
    },
    Refuse(ConnectionId, Error),
    Send(Vec<ConnectionId>, Order),
    Close(ConnectionId),
    /// The first follows this node's `Plan`.
    Store(StoreCommand),
    /// For this process's user.
    Announce(String),
}

enum Phase {
    /// With the last call, once enough nodes are here.
    Meeting(JoinWait, Option<Countdown>),
    Running(Box<Job>),
    /// Each node hangs up once it has the report, and gets as long for that as for any message.
    Delivering {
        reminder: Reminder,
        until: Option<Moment>,
    },
}

pub struct Coordinator {
    settings: Settings,
    members: Members,
    phase: Phase,
    /// Ends a message about missing nodes.
    hint: String,
    next_heartbeat: Option<Moment>,
    /// When to look at nodes whose connection was closed.
    returns: BTreeSet<(Moment, ConnectionId)>,
    has_failed_to_accept: bool,
    actions: VecDeque<Action>,
}

impl Coordinator {
    pub fn new(settings: Settings, now: Moment) -> Self {
        let own = Greeting { node: Some(0), ..settings.greeting.clone() };
        let mut coordinator = Self {
            members: Members { first: own.clone(), ..Members::default() },
            phase: Phase::Meeting(JoinWait::new(settings.join_timeout, now), None),
            next_heartbeat: settings.node_timeout.map(|_| now),
            settings,
            hint: String::new(),
            returns: BTreeSet::new(),
            has_failed_to_accept: false,
            actions: VecDeque::new(),
        };
        coordinator.handle(Event::Greeted(LOCAL, own), now);
        coordinator
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Delivering { .. }) && self.members.connected.is_empty()
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let timers = match &self.phase {
            _ if self.is_done() => return None,
            Phase::Meeting(wait, last_call) => {
                let last_call = last_call.filter(|it| it.spent() < it.length);
                [Some(wait.next_timer()), last_call.map(|it| it.next_timer())]
            }
            Phase::Running(job) => [job.next_timer(), None],
            Phase::Delivering { reminder, until } => [Some(reminder.next_timer()), *until],
        };
        let links = [self.next_heartbeat, self.returns.first().map(|(due, _)| *due)];
        timers.into_iter().chain(links).flatten().min()
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.phase) {
            (Event::Greeted(connection, greeting), _) => self.admit(connection, greeting, now),
            (Event::Arrived(connection, incoming), _) => self.receive(connection, incoming, now),
            (Event::Store(event), Phase::Running(job)) => job.hear_stores(event, now),
            (Event::Hint(why), _) => self.hint = format!("; {why}"),
            (Event::Warning(text), _) => self.actions.push_back(Action::Announce(text)),
            (Event::CannotAccept(why), _) if !self.has_failed_to_accept => {
                self.has_failed_to_accept = true;
                self.actions.push_back(Action::Announce(why));
            }
            (Event::Interrupt { signal }, Phase::Meeting(..)) => {
                self.finish(Report::of_early_signal(signal), now);
                return self.handle(Event::Interrupt { signal }, now);
            }
            (Event::Interrupt { .. }, Phase::Delivering { until, .. }) => {
                until.get_or_insert(now + HURRIED_DELIVERY);
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Serves the timers that are due.
    pub fn advance(&mut self, now: Moment) {
        if self.next_heartbeat.is_some_and(|due| due <= now) {
            self.next_heartbeat = self.pace().map(|pace| now + pace.heartbeat);
            self.exchange_heartbeats(now);
        }
        while let Some(&(_, link)) = self.returns.first().filter(|(due, _)| *due <= now) {
            self.returns.pop_first();
            if let Some(Err(why)) =
                self.members.connected.get_mut(&link).map(|it| it.peer.check(now))
            {
                self.lose(link, why);
            }
        }
        if let Phase::Meeting(wait, last_call) = &mut self.phase {
            let begun = last_call.unwrap_or(Countdown::new(self.settings.last_call, now));
            *last_call = self.members.are_enough_here().then_some(begun);
            let is_over = last_call
                .as_mut()
                .is_some_and(|it| it.has_expired(now) || wait.limit.has_expired(now));
            if (is_over || self.members.are_all_here()) && self.members.broken.is_empty() {
                self.begin(now);
            }
        }
        match &mut self.phase {
            Phase::Meeting(JoinWait { limit, reminder }, _) => {
                if limit.has_expired(now) {
                    let missing = self.missing();
                    let waited = show_duration(self.settings.join_timeout);
                    let text = format!("{missing} did not join within {waited}{}", self.hint());
                    self.finish(Report::of_launcher(text), now);
                } else if reminder.is_due(now) {
                    self.send_to_all(Order::Announce(self.awaited()));
                }
            }
            Phase::Running(_) => self.run_job(now),
            Phase::Delivering { reminder, until } => {
                if until.is_some_and(|until| until <= now) {
                    let left: Vec<_> = self.members.connected.keys().copied().collect();
                    left.into_iter().for_each(|connection| _ = self.close(connection));
                } else if !self.members.connected.is_empty() && reminder.is_due(now) {
                    let nodes = numbered("node", self.members.numbered.keys().copied());
                    let text = format!("the job has ended; waiting for {nodes} to take the report");
                    self.actions.push_back(Action::Announce(text));
                }
            }
        }
    }

    fn pace(&self) -> Option<Pace> {
        self.settings.node_timeout.map(|timeout| Pace::new(timeout, self.settings.greeting.nodes.1))
    }

    fn missing(&self) -> String {
        let (here, (least, most)) = (self.members.connected.len(), self.settings.greeting.nodes);
        match least == most {
            true => numbered("node", self.members.missing()),
            false => counted((least as usize).saturating_sub(here), "more node"),
        }
    }

    fn awaited(&self) -> String {
        let (all, point) =
            (node_range_text(self.settings.greeting.nodes), &self.settings.meeting_point);
        match self.phase {
            Phase::Meeting(_, Some(last_call)) if self.settings.rules.has_range() => format!(
                "the job has {} of {all}, and starts once --last-call of {} is over",
                counted(self.members.connected.len(), "node"),
                show_duration(last_call.length)
            ),
            _ => {
                format!("waiting for {} of {all} to join at {point}{}", self.missing(), self.hint())
            }
        }
    }

    /// It ends once any other node has come.
    fn hint(&self) -> &str {
        if self.members.connected.len() > 1 { "" } else { &self.hint }
    }

    fn admit(&mut self, connection: ConnectionId, mut greeting: Greeting, now: Moment) {
        let pace = self.pace().filter(|_| connection != LOCAL);
        let welcome = |link| Action::Welcome { call: connection, link, welcome: Welcome { pace } };
        if let Some(&link) = self.members.identities.get(&greeting.identity) {
            return self.actions.push_back(welcome(link));
        }
        if matches!(self.phase, Phase::Meeting(..)) {
            // A launcher that was started again need not wait for the end of the one that it replaces.
            self.members.replaced_by(&greeting).into_iter().for_each(|old| _ = self.close(old));
        }
        let (rules, is_meeting) = (&self.settings.rules, matches!(self.phase, Phase::Meeting(..)));
        let is_taken = |node: u32| self.members.connection_of(node).is_some();
        greeting.node.take_if(|node| match rules.is_elastic() {
            true if !is_meeting => true,
            _ if rules.has_range() => is_taken(*node) || *node >= rules.most_nodes,
            _ => greeting.may_be_renumbered && is_taken(*node),
        });
        // Worth retrying: the engine will start a new node 0 too.
        let ending = |how| Err(Kind::Unreachable.error(format!("an earlier job there {how}")));
        let verdict = match self.phase {
            _ if greeting.is_returning => {
                Err(Kind::Refused.error("this node is not in the job there"))
            }
            _ if greeting.former_run_id.as_ref().is_some_and(|it| *it != self.settings.run_id) => {
                Err(Kind::Refused.error("another job runs there now"))
            }
            Phase::Delivering { .. } => ending("has ended"),
            _ => self.members.check(&greeting).and_then(|()| match self.members.are_all_here() {
                _ if rules.is_elastic() && !is_meeting => Ok(()),
                true if rules.is_elastic() => {
                    Err(Kind::Unreachable.error("the job is about to begin"))
                }
                true => Err(Kind::Refused.error(format!(
                    "the job has its {} nodes already, and no room for {greeting}",
                    rules.most_nodes
                ))),
                false if is_meeting => Ok(()),
                false => ending("is ending, having lost a node"),
            }),
        };
        if let Err(why) = verdict {
            return self.actions.push_back(Action::Refuse(connection, why));
        }
        self.members.add(connection, Member { greeting, peer: Peer::new(pace, now), slots: 0..0 });
        self.actions.push_back(welcome(connection));
        if let Phase::Running(job) = &mut self.phase
            && let Some(node) = self.members.place(connection)
        {
            let (number, Members { layout, numbered, .. }) = (node.number, &mut self.members);
            job.from_nodes.push_back((number, policy::Event::NodeCame(node)));
            layout.retain(|node| numbered.contains_key(&node));
            self.send_plan(number, true);
        }
    }

    /// Any other node gets nothing that grows with the job.
    fn needs_all(&self, link: ConnectionId) -> bool {
        link == LOCAL || self.members.connected[&link].greeting.writes_report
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
        self.phase = Phase::Running(Box::new(Job::new(self.settings.clone(), layout, now)));
    }

    fn send_plan(&mut self, node: u32, is_late: bool) {
        let Settings { run_id, seed, master_addr, rules, .. } = &self.settings;
        let plan = Plan {
            layout: self.members.layout.part_for(node),
            node,
            is_late,
            restart: rules.restart,
            max_restarts: rules.max_restarts,
            rejoin_timeout: rules.rejoin_timeout,
            run_id: run_id.clone(),
            seed: seed.clone(),
            master_addr: master_addr.clone(),
        };
        self.send(node, Order::Plan(Box::new(plan)));
    }

    fn receive(&mut self, connection: ConnectionId, incoming: Incoming<Note>, now: Moment) {
        let Some(member) = self.members.connected.get_mut(&connection) else { return };
        let mut note = match member.peer.receive(incoming, now) {
            Ok(Some(note)) => note,
            Ok(None) => {
                self.returns.extend(member.peer.lost_at.map(|due| (due, connection)));
                match member.peer.broken {
                    Some(_) => self.members.broken.insert(connection),
                    None => self.members.broken.remove(&connection),
                };
                return;
            }
            Err(why) => return self.lose(connection, why),
        };
        if let Note::Rank(RankEvent::Ended(ending)) = &mut note {
            ending.at = member.peer.to_our_clock(ending.at);
        }
        match (&mut self.phase, member.greeting.node.unwrap_or(0), note) {
            (_, _, Note::Heartbeat) => {}
            (Phase::Running(_), _, Note::Rank(it)) if !member.slots.contains(&it.slot()) => {
                self.lose(connection, "it spoke of another node's rank".to_owned())
            }
            (Phase::Running(job), node, Note::GivingUp) => {
                let (timeout, patience) =
                    member.peer.pace.map(|it| (it.timeout, it.patience())).unwrap_or_default();
                let why =
                    format!("node {node} heard nothing from it for {}", show_duration(timeout));
                let last_heard = member.peer.last_sent().saturating_sub(patience);
                job.from_nodes
                    .push_back((node, NodeLost(Loss { node, culprit: 0, why, last_heard })));
                self.close(connection);
            }
            (Phase::Running(job), node, Note::Draining) => {
                job.from_nodes.push_back((node, policy::Event::NodeSignalled(node)))
            }
            (Phase::Running(job), node, note) => {
                job.from_nodes.push_back((node, policy::Event::Note(note)))
            }
            (Phase::Meeting(..), _, Note::StatusWanted) => {
                let order = Order::Status(Snapshot::bare(&self.awaited()));
                self.actions.push_back(Action::Send(vec![connection], order));
            }
            _ => {}
        }
    }

    fn exchange_heartbeats(&mut self, now: Moment) {
        let members = self.members.connected.iter_mut();
        let silent = members.filter_map(|(id, member)| Some((*id, member.peer.check(now).err()?)));
        for (connection, why) in silent.collect::<Vec<_>>() {
            // If it was only frozen, it will read this and not blame us.
            self.actions.push_back(Action::Send(vec![connection], Order::Excluded(why.clone())));
            self.lose(connection, why);
        }
        self.send_to_all(Order::Heartbeat);
        self.explain_outages();
        if let Phase::Running(job) = &mut self.phase {
            job.has_overdue_node = self.members.connected.values().any(|it| it.peer.is_overdue());
        }
    }

    fn explain_outages(&mut self) {
        let mut nodes_by_news = BTreeMap::<_, BTreeSet<_>>::new();
        for Member { greeting, peer, .. } in self.members.connected.values_mut() {
            if let Some((news, node)) = peer.news_of_outage().zip(greeting.node) {
                nodes_by_news.entry(news).or_default().insert(node);
            }
        }
        let line = |(news, nodes)| Action::Announce(format!("{}: {news}", numbered("node", nodes)));
        self.actions.extend(nodes_by_news.into_iter().map(line));
    }

    fn close(&mut self, connection: ConnectionId) -> Option<Member> {
        self.actions.push_back(Action::Close(connection));
        self.members.remove(connection)
    }

    fn lose(&mut self, connection: ConnectionId, why: String) {
        let Some(Member { greeting, peer, .. }) = self.close(connection) else { return };
        if let (Phase::Running(job), Some(node)) = (&mut self.phase, greeting.node) {
            // A node that is still there was suspended with us.
            let mut others = self.members.connected.values().filter(|it| it.peer.pace.is_some());
            let own_fault = peer.own_fault().filter(|_| others.all(|it| it.peer.broken.is_some()));
            let (culprit, why) = own_fault.map_or((node, why), |why| (0, why));
            let loss = Loss { node, culprit, why, last_heard: peer.last_heard };
            job.from_nodes.push_back((node, NodeLost(loss)));
        }
    }

    fn run_job(&mut self, now: Moment) {
        while let Phase::Running(job) = &mut self.phase {
            job.advance(now);
            match job.outputs.pop_front() {
                Some(Output::To(node, order)) => self.send(node, order),
                Some(Output::ToEach(nodes, order)) => {
                    let links = nodes.into_iter().filter_map(|it| self.members.connection_of(it));
                    self.actions.push_back(Action::Send(links.collect(), order))
                }
                Some(Output::ToAll(order)) => self.send_to_all(order),
                Some(Output::Store(command)) => self.actions.push_back(Action::Store(command)),
                Some(Output::Finish(report)) => self.finish(*report, now),
                None => break,
            }
        }
    }

    fn finish(&mut self, report: Report, now: Moment) {
        let (whole, rest) = self.members.connected.keys().partition(|link| self.needs_all(**link));
        self.actions.push_back(Action::Send(rest, Order::Finish(Box::new(report.summary()))));
        self.actions.push_back(Action::Send(whole, Order::Finish(Box::new(report))));
        self.phase = Phase::Delivering { reminder: Reminder::new(SLOW_DELIVERY, now), until: None };
    }

    fn send(&mut self, node: u32, order: Order) {
        let connection = self.members.connection_of(node);
        self.actions.extend(connection.map(|connection| Action::Send(vec![connection], order)));
    }

    fn send_to_all(&mut self, order: Order) {
        let all = self.members.connected.keys().copied().collect();
        self.actions.push_back(Action::Send(all, order));
    }
}
