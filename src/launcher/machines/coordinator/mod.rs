//! One node's second machine. It brings the nodes together, decides for the whole job, and sees the
//! report delivered.

mod admission;
mod election;
mod founding;
mod hang;
mod job;
mod members;
mod observer;
mod record;
mod stall;
mod stores;
mod surveys;
mod unwatched;

use core::net::SocketAddr;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub use stores::{StoreCommand, StoreEvent, Told};

use super::consensus::Replica;
use super::greeting::{Greeting, Welcome};
use super::message::{Incoming, Note, Order, RankEvent};
use super::policy::{self, Event::NodeLost, Loss};
use super::settings::Settings;
use super::timers::{Pace, Reminder};
use super::voters::Voters;
use super::{LOCAL, Moment};
use crate::Error;
use crate::launcher::report::Report;
use crate::launcher::status::Snapshot;
use crate::launcher::survey::spans;
use crate::text::numbered;
use crate::units::show_duration;
use election::{Candidacy, Gathering};
use founding::Meeting;
use job::{Job, Output};
use members::{Member, Members};

/// A delivery of the report that takes longer than this is explained.
const SLOW_DELIVERY: Duration = Duration::from_secs(3);
/// How much longer it may take after a signal.
const HURRIED_DELIVERY: Duration = Duration::from_secs(2);
/// Each takes a thread. Nodes that are found dead make room for the next.
const MOST_UNLINKED_CALLED: usize = 8;

/// Never used twice. A link has that of its first connection.
pub type ConnectionId = u64;

#[derive(Debug)]
pub enum Event {
    /// From a launcher that this coordinator `answers`, with `Welcome`, `Refuse` or `LeaveOut`.
    Greeted(ConnectionId, Box<Greeting>),
    Arrived(ConnectionId, Incoming<Note>),
    Store(StoreEvent),
    /// The launcher with this identity has answered at that meeting point.
    Found(usize, String),
    /// The host at this address has refused a connection.
    NothingListens(SocketAddr),
    /// By identity, the launchers that are not worth waiting for.
    Absent(BTreeMap<String, Loss>),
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
    /// The answer to a former node of this job.
    LeaveOut(ConnectionId),
    Send(Vec<ConnectionId>, Order),
    Close(ConnectionId),
    /// The first follows this node's `Plan`.
    Store(StoreCommand),
    /// For this process's user.
    Announce(String),
}

enum Phase {
    /// A job's first coordinator begins here, and any later one with the next two.
    Meeting(Meeting),
    Electing(Candidacy),
    Gathering(Box<Gathering>),
    Running(Box<Job>),
    /// Each node hangs up once it has the report, and gets as long for that as for any message.
    Delivering {
        reminder: Reminder,
        until: Option<Moment>,
    },
    /// With the reason.
    GivenWay(String),
}

pub struct Coordinator {
    settings: Settings,
    members: Members,
    phase: Phase,
    node: u32,
    /// Only in an elastic job of several nodes, once it has begun.
    pub(super) replica: Option<Replica>,
    /// Those that the nodes have been told of.
    known_voters: Voters,
    /// By which the other nodes reach this one.
    address: Option<SocketAddr>,
    absent: BTreeMap<String, Loss>,
    next_heartbeat: Option<Moment>,
    /// When to look at nodes whose connection was closed.
    returns: BTreeSet<(Moment, ConnectionId)>,
    has_failed_to_accept: bool,
    actions: VecDeque<Action>,
}

impl Coordinator {
    fn new(settings: Settings, node: u32, phase: Phase, now: Moment) -> Self {
        let own = Greeting { node: Some(node), ..settings.greeting.clone() };
        Self {
            members: Members { first: own, ..Members::default() },
            phase,
            node,
            next_heartbeat: settings.node_timeout.map(|_| now),
            settings,
            replica: None,
            known_voters: Voters::default(),
            address: None,
            absent: BTreeMap::new(),
            returns: BTreeSet::new(),
            has_failed_to_accept: false,
            actions: VecDeque::new(),
        }
    }

    pub fn has_local_agent(&self) -> bool {
        self.members.connected.contains_key(&LOCAL)
    }

    /// Where the nodes listen whose connection was reset. Only a call tells a death from an outage.
    pub fn unlinked(&self) -> impl Iterator<Item = (ConnectionId, SocketAddr)> {
        let unexplained = |link: &ConnectionId| {
            let member = self.members.connected.get(link).filter(|it| it.peer.lost_at.is_none())?;
            Some((*link, member.address?))
        };
        self.members.broken.iter().filter_map(unexplained).take(MOST_UNLINKED_CALLED)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn is_delivering(&self) -> bool {
        matches!(self.phase, Phase::Delivering { .. })
    }

    pub fn is_done(&self) -> bool {
        self.is_delivering() && self.members.connected.is_empty()
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let timers = match &self.phase {
            _ if self.is_done() => return None,
            Phase::GivenWay(_) => return None,
            Phase::Meeting(meeting) => [Some(meeting.next_timer()), None],
            Phase::Electing(candidacy) => [candidacy.next_timer(), None],
            Phase::Gathering(gathering) => [Some(gathering.next_timer()), None],
            Phase::Running(job) => [job.next_timer(), None],
            Phase::Delivering { reminder, until } => [Some(reminder.next_timer()), *until],
        };
        let links = [self.next_heartbeat, self.returns.first().map(|(due, _)| *due)];
        timers.into_iter().chain(links).flatten().min()
    }

    pub fn handle(&mut self, event: Event, now: Moment) {
        match (event, &mut self.phase) {
            (Event::Greeted(connection, greeting), _) => self.admit(connection, *greeting, now),
            (Event::Arrived(connection, incoming), _) => self.receive(connection, incoming, now),
            (Event::Store(event), Phase::Running(job)) => job.hear_stores(event, now),
            (Event::Found(point, identity), Phase::Meeting(meeting)) => {
                meeting.holders.insert(point, identity);
            }
            (Event::NothingListens(address), Phase::Running(_)) => {
                let link = self.unlinked().find(|(_, it)| *it == address);
                if let Some((link, _)) = link {
                    let why = "its connection was reset, and nothing listens there".to_owned();
                    self.receive(link, Incoming::Broken { why, was_closed: true }, now)
                }
            }
            (Event::Absent(absent), _) => self.absent = absent,
            (Event::Hint(why), Phase::Meeting(meeting)) => meeting.hint = format!("; {why}"),
            (Event::Warning(text), _) => self.actions.push_back(Action::Announce(text)),
            (Event::CannotAccept(why), _) if !self.has_failed_to_accept => {
                self.has_failed_to_accept = true;
                self.actions.push_back(Action::Announce(why));
            }
            // That takes only this node out, and the others look for another founder.
            (Event::Interrupt { signal: libc::SIGTERM }, Phase::Meeting(_))
                if self.settings.may_lose_coordinator() => {}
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
        self.advance_meeting(now);
        self.advance_election(now);
        self.advance_gathering(now);
        // Without one it must propose nothing, or the majority may be handed to it.
        self.check_majority();
        self.run_job(now);
        self.advance_delivery(now);
    }

    fn advance_delivery(&mut self, now: Moment) {
        let Phase::Delivering { reminder, until } = &mut self.phase else { return };
        if until.is_some_and(|until| until <= now) {
            let left: Vec<_> = self.members.connected.keys().copied().collect();
            left.into_iter().for_each(|connection| _ = self.close(connection));
        } else if !self.members.connected.is_empty() && reminder.is_due(now) {
            let nodes = numbered("node", self.members.numbered.keys().copied());
            let text = format!("the job has ended; waiting for {nodes} to take the report");
            self.actions.push_back(Action::Announce(text));
        }
    }

    fn pace(&self) -> Option<Pace> {
        self.settings.node_timeout.map(|timeout| Pace::new(timeout, self.settings.greeting.nodes.1))
    }

    /// Any other node gets nothing that grows with the job.
    fn needs_all(&self, link: ConnectionId) -> bool {
        link == LOCAL || self.members.connected[&link].greeting.writes_report
    }

    fn receive(&mut self, connection: ConnectionId, incoming: Incoming<Note>, now: Moment) {
        let is_elastic = self.is_elastic();
        let Some(member) = self.members.connected.get_mut(&connection) else { return };
        if matches!(incoming, Incoming::Message(..))
            && !std::mem::replace(&mut member.has_spoken, true)
        {
            self.confirm(connection);
        }
        let Some(member) = self.members.connected.get_mut(&connection) else { return };
        let mut note = match member.peer.receive(incoming, now) {
            Ok(Some(note)) => note,
            Ok(None) if is_elastic && !member.has_spoken && member.peer.broken.is_some() => {
                return drop(self.close(connection));
            }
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
        let to_our_clock = |at| member.peer.nanos_to_our_clock(at);
        match &mut note {
            Note::Rank(RankEvent::Ended(ending)) => ending.at = member.peer.to_our_clock(ending.at),
            Note::Surveyed { findings, .. } => {
                let timings = findings.readings.iter_mut().filter_map(|it| it.timing.as_mut());
                timings.for_each(|timing| timing.shift(to_our_clock))
            }
            Note::Spans(all) => spans::shift(all, to_our_clock),
            _ => {}
        }
        match (&mut self.phase, member.greeting.node.unwrap_or(0), note) {
            (_, _, Note::Heartbeat) => {}
            (_, _, Note::Listening { own, coordinator }) => {
                self.note_address(connection, own, coordinator)
            }
            (_, _, Note::Consensus(message)) => self.hear_voter(connection, *message, now),
            (_, _, Note::Spans(all)) => {
                let tracers = self.members.first_tracers().collect();
                self.actions.push_back(Action::Send(tracers, Order::Spans(all)))
            }
            (
                Phase::Electing(_) | Phase::Gathering(_) | Phase::Delivering { .. },
                _,
                Note::StacksWanted,
            ) => self.actions.push_back(Action::Send(vec![connection], Order::Stacks(None))),
            (Phase::Electing(_) | Phase::Gathering(_), _, note) => match note {
                Note::Returned(state) => member.state = Some(state),
                Note::GivingUp => _ = self.close(connection),
                Note::StatusWanted => self.tell_status(connection, "electing a coordinator"),
                note => member.notes.push(note),
            },
            (Phase::Running(_), _, Note::Rank(it)) if !member.slots.contains(&it.slot()) => {
                self.lose(connection, "it spoke of another node's rank".to_owned())
            }
            (Phase::Running(job), node, Note::GivingUp) => {
                let (timeout, patience) =
                    member.peer.pace.map(|it| (it.timeout, it.patience())).unwrap_or_default();
                let (timeout, last_heard) =
                    (show_duration(timeout), member.peer.last_sent().saturating_sub(patience));
                // An elastic job goes on without that node, whichever end is at fault.
                let (culprit, why) = match self.replica {
                    Some(_) => {
                        (node, format!("it heard nothing from the coordinator for {timeout}"))
                    }
                    None => (self.node, format!("node {node} heard nothing from it for {timeout}")),
                };
                let host = job.policy.layout().host(culprit).to_owned();
                job.from_nodes
                    .push_back((node, NodeLost(Loss { node, culprit, why, host, last_heard })));
                self.close(connection);
            }
            (Phase::Running(job), node, note) => {
                job.from_nodes.push_back((node, policy::Event::Note(note)))
            }
            (Phase::Meeting(..), _, Note::StatusWanted) => {
                self.tell_status(connection, &self.awaited())
            }
            _ => {}
        }
    }

    fn tell_status(&mut self, link: ConnectionId, state: &str) {
        self.actions
            .push_back(Action::Send(vec![link], Order::Status(Snapshot::bare(state).into())));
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
            let own_fault = own_fault.filter(|_| self.replica.is_none());
            let (culprit, why) = own_fault.map_or((node, why), |why| (self.node, why));
            let host = job.policy.layout().host(culprit).to_owned();
            let loss = Loss { node, culprit, why, host, last_heard: peer.last_heard };
            job.from_nodes.push_back((node, NodeLost(loss)));
        }
    }

    fn run_job(&mut self, now: Moment) {
        while let Phase::Running(job) = &mut self.phase {
            if job.outputs.is_empty() {
                job.advance(now);
            }
            match job.outputs.pop_front() {
                Some(Output::To(node, mut order)) => {
                    if let (Order::Status(snapshot), Some(replica)) = (&mut order, &self.replica) {
                        snapshot.voters = replica.voters().nodes().collect();
                    }
                    self.send(node, order)
                }
                Some(Output::Record) => self.record(now),
                Some(Output::HandOver) => self.hand_over(now),
                Some(Output::ToEach(nodes, order)) => {
                    let links = nodes.into_iter().filter_map(|it| self.members.connection_of(it));
                    self.actions.push_back(Action::Send(links.collect(), order))
                }
                Some(Output::ToAll(order)) => self.send_to_nodes(order),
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

    /// To those that have their plans.
    fn send_to_nodes(&mut self, order: Order) {
        let all = self.members.numbered.values().copied().collect();
        self.actions.push_back(Action::Send(all, order));
    }

    fn send_to_all(&mut self, order: Order) {
        let all = self.members.connected.keys().copied().collect();
        self.actions.push_back(Action::Send(all, order));
    }
}
