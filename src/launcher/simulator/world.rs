//! The simulated hosts, and the one queue of all that is to happen to them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::elastic::{Store, Trainers, Wake};
use super::network::{Connection, DOWN, InFlight, LinkEnd, Packet, Payload, UP};
use super::ranks::{Executor, Process};
use super::scenario::{Fault, Hit, JOIN_TIMEOUT, Planned, SECOND, Scenario, When, up_to};
use crate::Kind;
use crate::launcher::Rules;
use crate::launcher::layout::Layout;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::{Incoming, Order};
use crate::launcher::machines::settings::{LeftOut, Settings};
use crate::launcher::machines::{Action, Event, Moment, Node, agent, coordinator};
use crate::launcher::report::Report;

/// Far beyond the last fault and every timeout.
const END_OF_TIME: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub enum Step {
    Boot,
    Call,
    GiveUpCall(usize),
    Timer,
    Resume,
    Fault(Planned),
    Arrives(InFlight),
    Agent(agent::Event),
    Coordinator(coordinator::Event),
    Command(agent::RankCommand),
    Spawned(u32),
    Ends(Ending),
    Exits(Ending),
    StoreNotices { rank: u32, pid: i32, hit: Hit },
    StoreTimer,
    Trainer(i32, Wake),
}

#[derive(Default)]
pub struct Host {
    node: Option<Node>,
    /// Counts its launchers. What was due for an earlier one does not happen.
    life: u32,
    /// How long after its launcher's end another starts.
    away: Option<Duration>,
    left_out: Option<LeftOut>,
    pub slots: Range<u32>,
    clock_offset: Duration,
    timer: Option<Duration>,
    /// To node 0, and not answered yet.
    pub call: Option<usize>,
    pub was_welcomed: bool,
    pub has_hung_up: bool,
    pub blocked_until: [Duration; 2],
    pub cut_off_since: Option<Duration>,
    /// The latest.
    pub pause: Range<Duration>,
    /// What has come due during a pause.
    backlog: Vec<Step>,
    pub ranks: Executor,
    pub has_plan: bool,
    pub has_crashed: bool,
    pub harms: Vec<Fault>,
    pub report: Option<Report>,
    pub ended_at: Duration,
    pub announced: Vec<String>,
    /// The length of each order that it was sent, but for heartbeats. Only if the scenario asks.
    pub order_lens: Vec<usize>,
}

pub struct World {
    pub scenario: Scenario,
    pub layout: Layout,
    pub rng: Rng,
    pub now: Duration,
    queue: BTreeMap<(Duration, u64), (usize, u32, Step)>,
    pub steps: u64,
    pub hosts: Vec<Host>,
    /// The first stands for the one inside node 0.
    pub connections: Vec<Connection>,
    /// By the direction in which they send, and then by node or by id.
    pub links: BTreeMap<(usize, usize), LinkEnd>,
    /// By rank, those that are alive.
    pub processes: BTreeMap<u32, Process>,
    pub last_pid: i32,
    pub store_busy_until: Duration,
    /// The faults that have happened and are not harmless.
    pub harms: Vec<Fault>,
    /// The pids of the ranks that were hit, with their nodes.
    pub hits: BTreeMap<i32, usize>,
    /// The ranks that the store has told of a loss: whose, and when.
    pub told: BTreeMap<u32, (u32, Moment)>,
    /// A fault has met a running rank, so the job cannot succeed.
    pub is_doomed: bool,
    pub is_over: bool,
    /// A partition, however brief, can keep a frozen node from learning why its peer left.
    pub farewells_unread: i32,
    /// Node 0 was told to end before the job began, or while the report was on its way.
    pub was_hurried: bool,
    pub store: Store,
    pub trainers: Trainers,
    is_traced: bool,
}

impl World {
    pub fn new(scenario: Scenario, is_traced: bool) -> Self {
        let names = (0..).map(|node| format!("host{node:05}"));
        let mut world = Self {
            layout: Layout::new(names.zip(&scenario.ranks).map(|(host, ranks)| (host, *ranks))),
            rng: Rng::with_seed(scenario.seed.rotate_left(32)),
            now: Duration::ZERO,
            queue: BTreeMap::new(),
            steps: 0,
            hosts: scenario.ranks.iter().map(|_| Host::default()).collect(),
            connections: vec![Connection::default()],
            links: BTreeMap::new(),
            processes: BTreeMap::new(),
            last_pid: 0,
            store_busy_until: Duration::ZERO,
            harms: Vec::new(),
            hits: BTreeMap::new(),
            told: BTreeMap::new(),
            is_doomed: false,
            is_over: false,
            farewells_unread: 0,
            was_hurried: false,
            store: Store::default(),
            trainers: Trainers::default(),
            is_traced,
            scenario,
        };
        for node in 0..world.hosts.len() {
            world.hosts[node].clock_offset = SECOND + up_to(&mut world.rng, SECOND * 100_000);
            world.hosts[node].ranks.grace = world.scenario.rules.grace;
            if !world.scenario.has_trainers {
                world.hosts[node].slots = world.layout.slots(node as u32);
            }
            let is_late = world.scenario.late.contains(&node);
            let time =
                up_to(&mut world.rng, if is_late { world.scenario.work } else { SECOND * 2 });
            world.after(time, node, Step::Boot);
        }
        for planned in world.scenario.faults.clone() {
            if let When::At(time) = planned.when {
                world.after(time, planned.node, Step::Fault(planned));
            }
        }
        world
    }

    pub fn run(mut self) -> Self {
        while let Some(((time, _), (node, life, step))) = self.queue.pop_first()
            && time < END_OF_TIME
        {
            self.now = time;
            if life == self.hosts[node].life
                || matches!(step, Step::Fault(_) | Step::Arrives(_) | Step::Resume)
            {
                self.take(node, step);
            }
        }
        self.check_the_end();
        self
    }

    pub fn clock(&self, node: usize) -> Moment {
        self.now + self.hosts[node].clock_offset
    }

    pub fn after(&mut self, time: Duration, node: usize, step: Step) {
        self.steps += 1;
        self.queue.insert((self.now + time, self.steps), (node, self.hosts[node].life, step));
    }

    fn take(&mut self, node: usize, step: Step) {
        if matches!(&step, Step::Arrives(it) if self.is_dropped(it)) {
            return;
        }
        let host = &mut self.hosts[node];
        let is_gone = host.has_crashed || host.report.is_some();
        let is_paused = self.now < host.pause.end;
        if self.is_traced && !is_paused && !matches!(step, Step::Timer) {
            eprintln!("{:10.6} node {node}: {step:?}", self.now.as_secs_f64());
        }
        match step {
            Step::Arrives(InFlight { connection, packet: Packet::Greeting(_), .. })
                if is_gone || self.hosts[node].node.is_none() =>
            {
                self.transmit(connection, DOWN, Packet::Refusal(Kind::Unreachable.error("refused")))
            }
            Step::StoreNotices { rank, pid, hit } if is_gone => {
                self.release_aborter(rank, pid, hit)
            }
            Step::Boot if is_gone => self.reboot(node),
            _ if is_gone => {}
            Step::Fault(planned) if !is_paused || !planned.fault.needs_a_running_host() => {
                self.inflict(planned)
            }
            // The kernel has taken it, whatever the sender does next.
            Step::Arrives(it) if is_paused => {
                self.hosts[node].backlog.push(Step::Arrives(InFlight { was_held: false, ..it }))
            }
            step if is_paused => self.hosts[node].backlog.push(step),
            Step::Resume => {
                // The worst order: timers fire before the waiting messages are read.
                self.drive(node, None);
                std::mem::take(&mut self.hosts[node].backlog)
                    .into_iter()
                    .for_each(|it| self.take(node, it));
            }
            Step::Fault(_) => unreachable!(),
            Step::Boot => self.boot(node),
            Step::Call => self.call(node),
            Step::GiveUpCall(call) => self.give_up_call(node, call),
            Step::Timer if self.hosts[node].timer.is_some_and(|due| due <= self.now) => {
                self.drive(node, None)
            }
            Step::Timer => {}
            Step::Arrives(in_flight) => self.receive(node, in_flight),
            Step::Agent(event) => self.tell_agent(node, event),
            Step::Coordinator(event) => self.drive(node, Some(Event::Coordinator(event))),
            Step::Command(command) => self.execute(node, command),
            Step::StoreTimer => self.serve_store(),
            Step::Trainer(pid, wake) => self.wake_trainer(node, pid, wake),
            Step::Spawned(exec) => self.spawned(node, exec),
            Step::Ends(ending) => self.end(node, ending),
            Step::Exits(ending) => self.exit(node, ending),
            Step::StoreNotices { rank, pid, hit } => self.store_notices(rank, pid, hit),
        }
    }

    pub fn greeting(&self, node: usize) -> Greeting {
        Greeting {
            identity: format!("{node}.{}", self.hosts[node].life),
            writes_report: self.scenario.report_writers.contains(&node),
            // The others are numbered by their hosts' names.
            node: (node.is_multiple_of(3) && !self.scenario.has_trainers).then_some(node as u32),
            nodes: self.node_range(),
            ranks: self.scenario.ranks[node],
            host: self.layout.host(node as u32).to_owned(),
            ..Greeting::default()
        }
    }

    fn node_range(&self) -> (u32, u32) {
        match self.scenario.has_trainers {
            true => (self.scenario.rules.least_nodes, self.scenario.rules.most_nodes),
            false => (self.layout.node_count(), self.layout.node_count()),
        }
    }

    /// A new launcher, or the same one under a new identity.
    fn reboot(&mut self, node: usize) {
        let Host { life, left_out, clock_offset, blocked_until, pause, harms, .. } =
            std::mem::take(&mut self.hosts[node]);
        self.hosts[node] = Host {
            life: life + 1,
            left_out,
            clock_offset,
            blocked_until,
            pause,
            harms,
            ..Host::default()
        };
        self.hosts[node].ranks.grace = self.scenario.rules.grace;
        self.links.remove(&(UP, node));
        self.take(node, Step::Boot);
    }

    fn boot(&mut self, node: usize) {
        let ((least_nodes, most_nodes), left_out) =
            (self.node_range(), self.hosts[node].left_out.take());
        let settings = Settings {
            rules: Rules { least_nodes, most_nodes, ..self.scenario.rules.clone() },
            greeting: self.greeting(node),
            join_timeout: left_out.as_ref().map_or(JOIN_TIMEOUT, |it| it.time_to_return),
            left_out,
            last_call: SECOND,
            node_timeout: Some(self.scenario.node_timeout),
            ..Settings::default()
        };
        self.hosts[node].node = Some(Node::new(settings, node == 0, self.clock(node)));
        self.drive(node, None);
        if node > 0 {
            self.call(node);
        }
    }

    pub fn tell_agent(&mut self, node: usize, event: agent::Event) {
        self.drive(node, Some(Event::Agent(event)));
    }

    /// What the driver does: an event or the timers, and then all the actions.
    pub fn drive(&mut self, node: usize, event: Option<Event>) {
        let now = self.clock(node);
        let Some(machines) = &mut self.hosts[node].node else { return };
        match event {
            Some(event) => machines.handle(event, now),
            None => machines.advance(now),
        }
        let actions: Vec<_> = std::iter::from_fn(|| machines.next_action(now)).collect();
        let (report, timer) = (machines.report().cloned(), machines.next_timer());
        let left_out = machines.left_out();
        let timer = timer.map(|due| self.now + due.saturating_sub(now));
        if std::mem::replace(&mut self.hosts[node].timer, timer) != timer {
            timer.inspect(|due| self.after(*due - self.now, node, Step::Timer));
        }
        assert!(timer != Some(self.now), "node {node} has a timer that it does not serve");
        actions.into_iter().for_each(|action| self.perform(node, action));
        if let Some(report) = report {
            self.check_no_rank_is_left(node);
            if self.scenario.has_trainers {
                self.check_report_of(node, &report, left_out.is_some());
            }
            let host = &mut self.hosts[node];
            host.away = host.away.or(left_out.as_ref().map(|_| Duration::ZERO));
            host.left_out = left_out;
            (host.report, host.ended_at) = (Some(report), self.now);
            self.vanish(node, true);
        }
    }

    fn perform(&mut self, node: usize, action: Action) {
        use {agent::Action as A, coordinator::Action as C};
        let now = self.clock(node);
        match action {
            Action::Agent(A::Send(note)) => {
                self.send(node, UP, Payload::Note(Incoming::Message(note, now)))
            }
            Action::Agent(A::Redial(_)) => self.after(Duration::ZERO, node, Step::Call),
            Action::Agent(A::Close { .. }) => self.hang_up(node, true),
            Action::Agent(A::Prepare(plan)) => {
                let place = (plan.node as usize, plan.slots());
                assert!(
                    self.scenario.has_trainers || place == (node, self.layout.slots(node as u32))
                );
                (self.hosts[node].has_plan, self.hosts[node].slots) = (true, place.1);
            }
            Action::Agent(A::Ranks(command)) => {
                self.after(Duration::ZERO, node, Step::Command(command))
            }
            Action::Agent(A::Status(_) | A::LoseStore(_)) => {}
            Action::Agent(A::Answer(pid, it)) => {
                self.after(Duration::ZERO, node, Step::Trainer(pid as i32, Wake::Answer(it)))
            }
            Action::Agent(A::Begin(part)) => self.hosts[node].ranks.attempt = part.attempt,
            Action::Agent(A::Announce(text)) | Action::Coordinator(C::Announce(text)) => {
                self.hosts[node].announced.push(text)
            }
            Action::Coordinator(C::Welcome { call, link, welcome }) => {
                self.welcome(call as usize, link as usize, welcome)
            }
            Action::Coordinator(C::Refuse(id, it)) => {
                self.transmit(id as usize, DOWN, Packet::Refusal(it))
            }
            Action::Coordinator(C::Send(ids, order)) => {
                let is_signalled = |id: &u64| {
                    let harms = &self.hosts[self.connections[*id as usize].node].harms;
                    harms.iter().any(|it| matches!(it, Fault::Drain { .. } | Fault::Interrupt(_)))
                };
                let is_drain = self.scenario.has_trainers && ids.iter().all(is_signalled);
                if matches!(order, Order::Finish(_)) && !is_drain && !self.is_over {
                    self.check_the_job_is_over();
                    self.is_over = true;
                    let faults = self.scenario.faults.clone().into_iter();
                    faults
                        .filter(|it| it.when == When::AtTheEnd)
                        .for_each(|it| self.inflict_at_the_end(it));
                }
                let is_measured = self.scenario.is_measured && !matches!(order, Order::Heartbeat);
                let len = is_measured.then(|| serde_json::to_vec(&order).unwrap().len());
                for id in ids.into_iter().map(|id| id as usize) {
                    self.hosts[self.connections[id].node].order_lens.extend(len);
                    self.send(id, DOWN, Payload::Order(Incoming::Message(order.clone(), now)));
                }
            }
            Action::Coordinator(C::Close(id)) => {
                self.end_link(id as usize, DOWN, true);
                self.store_loses(id as usize);
            }
            Action::Coordinator(C::Store(command)) => self.command_store(command),
        }
    }

    /// A partition catches the report itself. Any other fault comes right behind it.
    fn inflict_at_the_end(&mut self, planned: Planned) {
        match planned.fault {
            Fault::Partition { .. } => self.inflict(planned),
            _ => self.after(Duration::ZERO, planned.node, Step::Fault(planned)),
        }
    }

    fn inflict(&mut self, planned: Planned) {
        let Planned { node, fault, is_harmless, .. } = planned;
        let harm = Some(fault).filter(|_| !is_harmless);
        self.harms.extend(harm);
        self.hosts[node].harms.extend(harm);
        let is_running =
            self.processes.range(self.hosts[node].slots.clone()).any(|(_, it)| !it.is_ending);
        self.is_doomed |= is_running && matches!(fault, Fault::Crash { .. } | Fault::Interrupt(_));
        let (now, host) = (self.now, &mut self.hosts[node]);
        match fault {
            Fault::SlowExec(time) => host.ranks.slow_exec = Some(time),
            Fault::Pause(length) => {
                let start = if now < host.pause.end { host.pause.start } else { now };
                host.pause = start..host.pause.end.max(now + length);
                self.after(length, node, Step::Resume);
            }
            Fault::Partition { length, up, down } => {
                host.cut_off_since = Some(now);
                for (until, _) in host.blocked_until.iter_mut().zip([up, down]).filter(|it| it.1) {
                    *until = (*until).max(now + length);
                }
            }
            Fault::Cut { was_closed } => self
                .links_of(node)
                .into_iter()
                .for_each(|(way, link)| self.cut(link, way, was_closed)),
            Fault::Crash { closes_sockets } => {
                host.has_crashed = true;
                self.vanish(node, closes_sockets);
            }
            Fault::Reboot { closes_sockets, away } => {
                (host.has_crashed, host.away) = (true, away);
                self.vanish(node, closes_sockets);
            }
            Fault::Drain { hits_ranks, away } => {
                host.away = away;
                host.slots
                    .clone()
                    .filter(|_| hits_ranks)
                    .for_each(|slot| self.terminate(node, slot));
                let (signal, time) = (libc::SIGTERM, up_to(&mut self.rng, SECOND / 5));
                self.after(time, node, Step::Agent(agent::Event::Interrupt { signal, grace: None }))
            }
            Fault::Interrupt(signal) => {
                self.was_hurried |= node == 0 && (self.is_over || !host.has_plan);
                self.tell_agent(node, agent::Event::Interrupt { signal, grace: None })
            }
            Fault::Rank(local, hit) => {
                let slot = host.slots.clone().nth(local as usize);
                slot.into_iter().for_each(|slot| self.hit(node, slot, hit))
            }
            Fault::StoreFails => {}
            Fault::StatusRequest => self.tell_agent(node, agent::Event::StatusWanted),
        }
    }

    /// The launcher has ended, and its ranks die with it.
    fn vanish(&mut self, node: usize, closes_sockets: bool) {
        self.hosts[node].slots.clone().for_each(|slot| _ = self.processes.remove(&slot));
        self.hosts[node]
            .away
            .take()
            .into_iter()
            .for_each(|time| self.after(time, node, Step::Boot));
        if closes_sockets {
            self.links_of(node).into_iter().for_each(|(way, link)| self.end_link(link, way, false));
            self.hang_up(node, false);
        }
        // An aborting rank waits no longer for this store.
        std::mem::take(&mut self.hosts[node].backlog)
            .into_iter()
            .for_each(|it| self.take(node, it));
    }
}
