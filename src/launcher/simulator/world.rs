//! The simulated hosts, and the one queue of all that is to happen to them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::elastic::{Store, Trainers, Wake};
use super::network::{Barrier, Calling, Connection, DOWN, InFlight, LinkEnd, Packet, Payload, UP};
use super::ranks::{Executor, Process};
use super::scenario::{Fault, Hit, JOIN_TIMEOUT, Occasion, Planned, SECOND, Scenario, When, up_to};
use crate::launcher::Rules;
use crate::launcher::layout::Layout;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::greeting::{Call, Greeting};
use crate::launcher::machines::message::{Incoming, Order};
use crate::launcher::machines::settings::{LeftOut, Settings};
use crate::launcher::machines::{Action, Event, Moment, Node, agent, coordinator};
use crate::launcher::report::Report;

/// Far beyond the last fault and every timeout.
const END_OF_TIME: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub enum Step {
    Boot,
    Call(Call),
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
    pub node: Option<Node>,
    /// Counts its launchers. What was due for an earlier one does not happen.
    life: u32,
    /// How long after its launcher's end another starts.
    pub away: Option<Duration>,
    left_out: Option<LeftOut>,
    pub slots: Range<u32>,
    clock_offset: Duration,
    timer: Option<Duration>,
    /// Those of its plan. A later coordinator may give them away again, until a rank is started.
    pub planned_slots: Range<u32>,
    pub calls: Vec<Calling>,
    pub is_listening: bool,
    pub is_powered_off: bool,
    pub linked_to: usize,
    pub was_welcomed: bool,
    pub has_welcomed: bool,
    /// The generation whose store its ranks reach through the link.
    pub relay: Option<u64>,
    pub store: Store,
    pub store_busy_until: Duration,
    pub blocked_until: [Duration; 2],
    pub cut_off_since: Option<Duration>,
    /// The latest.
    pub pause: Range<Duration>,
    /// What has come due during a pause.
    pub backlog: Vec<Step>,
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
    pub barriers: Vec<Barrier>,
    /// The host of the latest to be elected, or to start a store.
    pub coordinator: usize,
    /// How often each has come.
    pub occasions: BTreeMap<Occasion, u32>,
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
            barriers: Vec::new(),
            coordinator: 0,
            occasions: BTreeMap::new(),
            harms: Vec::new(),
            hits: BTreeMap::new(),
            told: BTreeMap::new(),
            is_doomed: false,
            is_over: false,
            farewells_unread: 0,
            was_hurried: false,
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

    pub fn take(&mut self, node: usize, step: Step) {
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
                if (is_gone || !self.hosts[node].is_listening)
                    && !self.hosts[node].is_powered_off =>
            {
                self.transmit(connection, DOWN, Packet::NothingListens)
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
            Step::Call(call) => self.call(node, call),
            Step::GiveUpCall(call) => _ = self.give_up_call(node, call),
            Step::Timer if self.hosts[node].timer.is_some_and(|due| due <= self.now) => {
                self.drive(node, None)
            }
            Step::Timer => {}
            Step::Arrives(in_flight) => self.receive(node, in_flight),
            Step::Agent(event) => self.tell_agent(node, event),
            Step::Coordinator(event) => self.drive(node, Some(Event::Coordinator(event))),
            Step::Command(command) => self.execute(node, command),
            Step::StoreTimer => self.serve_store(node),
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
            meeting_points: vec![String::new(); self.scenario.meeting_points],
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
        self.take(node, Step::Boot);
    }

    fn boot(&mut self, node: usize) {
        let ((least_nodes, most_nodes), left_out) =
            (self.node_range(), self.hosts[node].left_out.take());
        // A host that comes back must outlast an election that a long fault holds up.
        let is_back = self.scenario.has_trainers && self.hosts[node].life > 0;
        let join_timeout = JOIN_TIMEOUT * if is_back { 4 } else { 1 };
        let greeting = Greeting {
            meeting_point: Some(node).filter(|it| {
                *it < self.scenario.meeting_points
                    && left_out.as_ref().is_none_or(|it| it.keeps_meeting_point)
            }),
            former_run_id: left_out.as_ref().map(|it| it.run_id.clone()),
            ..self.greeting(node)
        };
        self.hosts[node].is_listening = greeting.meeting_point.is_some();
        let settings = Settings {
            rules: Rules { least_nodes, most_nodes, ..self.scenario.rules.clone() },
            greeting,
            run_id: format!("{node}.{}", self.hosts[node].life),
            join_timeout: left_out.as_ref().map_or(join_timeout, |it| it.time_to_return),
            left_out,
            last_call: SECOND,
            // So that some coordinators send surveys throughout.
            is_command: node.is_multiple_of(2),
            node_timeout: Some(self.scenario.node_timeout),
            ..Settings::default()
        };
        self.hosts[node].node = Some(Node::new(settings, self.clock(node)));
        self.drive(node, None);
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
        if self.scenario.has_trainers && !self.check_agreement(node, &actions) {
            self.hosts[node].has_crashed = true;
            return self.vanish(node, true);
        }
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
            Action::Refer(id, it) => self.transmit(id as usize, DOWN, Packet::Referral(it)),
            Action::Refuse(id, it) => self.transmit(id as usize, DOWN, Packet::Refusal(it)),
            Action::Coordinator(C::LeaveOut(id)) => {
                self.transmit(id as usize, DOWN, Packet::LeftOut)
            }
            Action::Agent(A::Call { greeting, .. }) => self.add_call(node, *greeting),
            Action::Agent(A::StopCalling) => self.stop_calls(node),
            Action::Agent(A::Close { .. }) => self.end_link(node, UP, true),
            Action::Agent(A::Prepare(plan)) => {
                let place = (plan.node as usize, plan.slots());
                assert!(
                    self.scenario.has_trainers || place == (node, self.layout.slots(node as u32))
                );
                (self.hosts[node].has_plan, self.hosts[node].planned_slots) = (true, place.1);
            }
            Action::Agent(A::Ranks(command)) => {
                self.after(Duration::ZERO, node, Step::Command(command))
            }
            Action::Agent(A::Status(_) | A::Stacks(_) | A::Spans(_)) => {}
            Action::Agent(A::LoseStore(_)) => self.lose_store(node),
            Action::Agent(A::Answer(pid, it)) => {
                self.after(Duration::ZERO, node, Step::Trainer(pid as i32, Wake::Answer(it)))
            }
            Action::Agent(A::Begin(part)) => {
                let is_relayed = part.ports.is_some() && self.links.contains_key(&(UP, node));
                self.hosts[node].relay = is_relayed.then_some(part.lineage.generation);
                self.hosts[node].ranks.attempt = part.attempt
            }
            Action::Agent(A::Announce(text)) | Action::Coordinator(C::Announce(text)) => {
                if self.is_traced {
                    eprintln!("{:10.6} node {node} says: {text}", self.now.as_secs_f64());
                }
                self.trainers.record.note_line(&text);
                self.hosts[node].announced.push(text)
            }
            Action::Coordinator(C::Welcome { call, link, welcome }) => {
                self.welcome(call as usize, link as usize, welcome)
            }
            Action::Coordinator(C::Refuse(id, it)) => {
                self.transmit(id as usize, DOWN, Packet::Refusal(it))
            }
            Action::Coordinator(C::Send(ids, order)) => {
                self.note_order(node, &order);
                if matches!(order, Order::Finish(_)) && !self.scenario.has_trainers && !self.is_over
                {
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
                self.store_loses(node, id as usize);
            }
            Action::Coordinator(C::Store(command)) => self.command_store(node, command),
        }
    }
}
