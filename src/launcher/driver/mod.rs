//! Runs one node's machines: carries events to them, and their actions to sockets and threads.
//!
//! This thread sends the heartbeats, so nothing on it may block. Starting a process, reading /proc,
//! calling a store, looking up a name and writing output each happen on another.

mod askers;
mod calls;
mod checkpoints;
mod executor;
pub mod link;
mod listening;
mod meeting;
mod network;
mod store_traffic;
mod stores;

use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::clock::now;
use super::machines::generation::Part;
use super::machines::greeting::{Call, Reply, Welcome};
use super::machines::message::{Note, Plan};
use super::machines::settings::LeftOut;
use super::machines::{Action, Event, Node, agent, coordinator};
use super::mailbox::{Input, Mailbox, Place, Task};
use super::output::{Output, say};
use super::ranks::Starter;
use super::report::Report;
use super::status::Snapshot;
use super::survey::stacks::Stacks;
use super::{Hosting, Restart, Shared};
use crate::net::Token;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::units::show_duration;
use crate::{Deadline, Kind, Result, sys};
use askers::Askers;
use calls::Calls;
use checkpoints::Checkpoints;
use link::Outgoing;
use listening::Unbound;
use network::{COORDINATOR, LOOPBACK, Network, News};
use store_traffic::StoreTraffic;
use stores::Stores;

/// How long output that nobody reads may delay an end that was asked for.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn run(shared: &Arc<Shared>, task_queue: Receiver<Task>) {
    let mut driver = None;
    let drive = || {
        Output::start(&shared.config, &shared.mailbox, &shared.output)?;
        let (task_queue, mut left_out) = (Arc::new(Mutex::new(task_queue)), None);
        loop {
            let driver = driver.insert(Driver::new(shared, task_queue.clone(), left_out)?);
            let report = driver.run()?;
            left_out = driver.node.left_out().filter(|_| !driver.was_interrupted);
            let Some((cause, it)) = report.cause.as_ref().zip(left_out.as_ref()) else {
                return Ok(report);
            };
            let why = it.why.as_ref().map(|why| format!("\n  {why}")).unwrap_or_default();
            shared.announce(&format!(
                "{}{why}\n  it runs no rank until it has joined afresh, and tries that for {}",
                cause.headline(),
                show_duration(it.time_to_return)
            ));
            // It writes nothing if the job has gone on. A signal is left for the next driver.
            let finish = |it: Checkpoints| it.finish(shared, driver.grace, false, || false);
            driver.checkpoints.take().and_then(finish).inspect(|why| shared.announce(why));
        }
    };
    let report = sys::thread::catch_panic(drive).unwrap_or_else(Err).unwrap_or_else(|error| {
        let _ = shared.started.set(Err(error.clone()));
        Report::of_launcher(error.to_string())
    });
    // Hanging up comes first, so that an abandoned node is not mistaken for failing ranks.
    let (mut was_interrupted, executor, checkpoints, grace) = driver
        .map(|it| (it.was_interrupted, it.executor, it.checkpoints, it.grace))
        .unwrap_or_default();
    let _ = shared.tasks.send(Task::Quit);
    let is_hurried = || {
        let inputs = shared.mailbox.take();
        was_interrupted |= inputs.iter().any(is_an_end);
        inputs.iter().any(is_a_kill)
    };
    let has_succeeded = report.exit_code == 0;
    let failure = checkpoints.and_then(|it| it.finish(shared, grace, has_succeeded, is_hurried));
    let report = match failure {
        Some(why) if has_succeeded => report.failed_at_the_end(why),
        failure => {
            failure.inspect(|why| shared.announce(why));
            report
        }
    };
    let _ = shared.started.set(report.as_result());
    let text = if shared.config.owns_process { report.text() } else { String::new() };
    let is_hurried = was_interrupted || report.interrupted_by.is_some();
    match shared.output.get() {
        Some(output) => await_output(output.close(&text), &shared.mailbox, is_hurried),
        None if !text.is_empty() => say(&text),
        None => {}
    }
    executor.into_iter().for_each(Thread::join);
    let _ = shared.report.set(report);
    shared.ended.set();
}

/// Waits for the output to be written, but not for long once someone wants the job gone.
fn await_output(flushed: &sys::event::Event, mailbox: &Mailbox, mut is_hurried: bool) {
    while !is_hurried && !flushed.wait(Deadline::after(Duration::ZERO)) {
        let mut fds =
            [flushed.as_fd(), mailbox.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        is_hurried = sys::fd::poll(&mut fds, Deadline::Never).is_err()
            || mailbox.take().iter().any(is_an_end);
    }
    flushed.wait(Deadline::after(LAST_OUTPUT_PATIENCE));
}

fn is_an_end(input: &Input) -> bool {
    matches!(input, Input::Event(Event::Agent(agent::Event::Interrupt { .. })) | Input::Abandon)
}

fn is_a_kill(input: &Input) -> bool {
    use agent::Event::Interrupt;
    matches!(
        input,
        Input::Event(Event::Agent(Interrupt { signal: libc::SIGKILL, .. })) | Input::Abandon
    )
}

/// True if this launcher was told to be node 0, and now listens at the meeting point.
fn listen_as_told(shared: &Shared, network: &mut Network) -> Result<bool> {
    let config = &shared.config;
    let Some(cluster) = config.cluster.clone().filter(|it| it.hosting == Hosting::Yes) else {
        return Ok(false);
    };
    match listening::listen_at(&cluster.meeting_points[0], &cluster) {
        // A launcher of its job may have moved in while it was away.
        Err(error) if error.kind == Kind::AddressInUse && config.rules.is_elastic() => {
            shared.announce(&format!("{error}, so this launcher calls there"));
            return Ok(false);
        }
        listener => network
            .listen(listener.map_err(|it| it.context("listening for the other nodes"))?, config)?,
    }
    let explain = move |mailbox: &Mailbox| {
        listening::explain_reach(&cluster.meeting_points[0], &cluster, mailbox)
    };
    shared.mailbox.spawn("pcoord-call", explain).map(|_| true)
}

struct Driver<'a> {
    shared: &'a Arc<Shared>,
    node: Node,
    identity: String,
    /// `None` in a job of one node.
    calls: Option<Calls>,
    network: Network,
    store: StoreTraffic,
    /// From the plan's arrival until `serve_ranks`.
    to_serve: Option<(Plan, Token)>,
    /// Once there is a plan, if the job has generations.
    askers: Option<Askers>,
    /// Once there is a plan.
    checkpoints: Option<Checkpoints>,
    /// For the last write, once the ranks have ended. A node that is abandoned makes none.
    grace: Option<Duration>,
    /// The executor holds it for as long as it runs.
    task_queue: Arc<Mutex<Receiver<Task>>>,
    executor: Option<Thread>,
    inquirers: Vec<Sender<Snapshot>>,
    stack_inquirers: Vec<Sender<Option<Stacks>>>,
    /// Once there is a plan.
    is_elastic: bool,
    was_interrupted: bool,
}

impl<'a> Driver<'a> {
    fn new(
        shared: &'a Arc<Shared>,
        task_queue: Arc<Mutex<Receiver<Task>>>,
        left_out: Option<LeftOut>,
    ) -> Result<Self> {
        let (config, may_found) = (&shared.config, left_out.is_none());
        let may_listen = left_out.as_ref().is_none_or(|it| it.keeps_meeting_point);
        let (mut settings, mut network) =
            (meeting::settings(config, left_out)?, Network::new(&shared.mailbox)?);
        if may_found && listen_as_told(shared, &mut network)? {
            settings.greeting.meeting_point = Some(0);
        }
        let calls = config.cluster.clone().map(|cluster| {
            let unbound =
                network.bound.is_none().then(|| Unbound::new(cluster.clone(), may_listen));
            Calls::new(cluster, unbound)
        });
        Ok(Self {
            shared,
            identity: settings.greeting.identity.clone(),
            calls,
            node: Node::new(settings, now()),
            network,
            store: StoreTraffic::default(),
            to_serve: None,
            askers: None,
            checkpoints: None,
            grace: Some(config.rules.grace),
            task_queue,
            executor: None,
            inquirers: Vec::new(),
            stack_inquirers: Vec::new(),
            is_elastic: false,
            was_interrupted: false,
        })
    }

    fn run(&mut self) -> Result<Report> {
        loop {
            self.node.advance(now());
            self.perform_actions()?;
            if let Some(report) = self.node.report() {
                return Ok(report.clone());
            }
            self.store.flush(&mut self.network);
            let until = Deadline::within(self.node.next_timer().map(|it| it.saturating_sub(now())));
            let (mut has_mail, mut relay_at) = (false, self.store.next_timer());
            let mut askers_at = self.askers.as_ref().map_or(Deadline::Never, Askers::next_timer);
            for news in self.network.wait(until.min(relay_at).min(askers_at)) {
                match news {
                    News::Event(event) => self.handle(event)?,
                    News::Packet(link, packet) => self.store.receive(link, packet)?,
                    News::Mail => has_mail = true,
                    News::Relay => relay_at = Deadline::EXPIRED,
                    News::Askers => askers_at = Deadline::EXPIRED,
                }
            }
            for event in self
                .askers
                .as_mut()
                .filter(|_| askers_at.expired())
                .map_or(Vec::new(), Askers::advance)
            {
                self.handle(Event::Agent(event))?;
            }
            let inputs = if has_mail { self.shared.mailbox.take() } else { Default::default() };
            // A rank's last requests go before the news of its exit.
            if has_mail || relay_at.expired() {
                self.store.advance().inspect(|warning| self.shared.announce(warning));
                self.store.flush(&mut self.network);
            }
            self.was_interrupted |= inputs.iter().any(is_an_end);
            if inputs.iter().any(is_a_kill) {
                self.grace = Some(Duration::ZERO);
            }
            for input in inputs {
                if let Some(report) = self.take(input)? {
                    return Ok(report);
                }
            }
        }
    }

    /// Returns the report if this ends the run at once.
    fn take(&mut self, input: Input) -> Result<Option<Report>> {
        match input {
            Input::Event(event) => self.handle(event)?,
            Input::Called(identity, ..) | Input::Listening(identity, ..)
                if identity != self.identity => {}
            Input::Called(_, call, Ok((stream, welcome))) => {
                self.take_link(call, stream, welcome)?
            }
            Input::Called(_, call, Err(failure)) => {
                self.handle(Event::Agent(agent::Event::CallFailed(call, failure)))?
            }
            Input::Listening(_, listener, Some(point)) => {
                self.network.listen(listener, &self.shared.config)?;
                self.handle(Event::Agent(agent::Event::AtMeetingPoint(point)))?;
            }
            Input::Listening(_, listener, None) => {
                if let Err(why) = self.network.listen(listener, &self.shared.config) {
                    self.network.bound = None;
                    self.shared
                        .announce(&format!("this node cannot become the coordinator: {why}"));
                }
            }
            Input::Server(inlet) => self.store.server = Some(inlet),
            Input::ForRelays(packets) => packets
                .into_iter()
                .for_each(|(link, it)| self.network.send(link, Outgoing::store(it))),
            Input::Status(inquirer) => {
                self.inquirers.push(inquirer);
                self.handle(Event::Agent(agent::Event::StatusWanted))?;
            }
            Input::Stacks(inquirer) => {
                self.stack_inquirers.push(inquirer);
                self.handle(Event::Agent(agent::Event::StacksWanted))?;
            }
            Input::Failed(error) => return Err(error),
            Input::Abandon => {
                self.grace = None;
                return Ok(Some(Report::of_early_signal(libc::SIGKILL)));
            }
        }
        Ok(None)
    }

    fn take_link(&mut self, call: Call, stream: TcpStream, welcome: Welcome) -> Result<()> {
        if !self.node.awaits(call) {
            return Ok(());
        }
        let (is_elastic, is_new) = (welcome.is_elastic, !self.network.is_linked_to_coordinator());
        self.network.connect(COORDINATOR, stream);
        if let Some(own) = self.network.own_address().filter(|_| is_elastic && is_new) {
            let note = Note::Listening { own, coordinator: self.network.ends().1 };
            self.network.send(COORDINATOR, Outgoing::message(&note));
        }
        self.handle(Event::Agent(agent::Event::Welcomed(welcome)))
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        self.node.handle(event, now());
        self.perform_actions()
    }

    fn perform_actions(&mut self) -> Result<()> {
        use {agent::Action as A, coordinator::Action as C};
        while let Some(action) = self.node.next_action(now()) {
            match action {
                Action::Agent(A::Send(note)) => {
                    self.network.send(COORDINATOR, Outgoing::message(&note))
                }
                Action::Refer(call, referral) => {
                    drop(self.network.reply(call, &Reply::Referral(referral)))
                }
                Action::Agent(A::Call { greeting, timeout }) => {
                    let (linked, mailbox) = (self.network.ends().1, &self.shared.mailbox);
                    self.calls
                        .iter_mut()
                        .try_for_each(|it| it.add((*greeting).clone(), linked, timeout, mailbox))?
                }
                Action::Agent(A::StopCalling) => self.calls.iter_mut().for_each(Calls::stop),
                Action::Agent(A::LoseStore(why)) => {
                    self.store.lose_server(&Kind::PeerLost.error(why))
                }
                Action::Agent(A::Close { is_coordinator_there }) => {
                    self.network.hang_up(is_coordinator_there)
                }
                Action::Agent(A::Prepare(plan)) => self.start_executor(plan)?,
                Action::Agent(A::Begin(part)) => self.begin(*part)?,
                Action::Agent(A::Ranks(command)) => {
                    if let agent::RankCommand::SetGrace(grace) = command {
                        self.grace = Some(grace);
                    }
                    self.give(Task::Ranks(command))
                }
                Action::Agent(A::Answer(call, answer)) => {
                    if let Some(caller) = self.askers.as_mut().and_then(|it| it.take(call)) {
                        self.give(Task::Answer(caller, answer));
                    }
                }
                Action::Agent(A::Status(mut snapshot)) => {
                    snapshot.checkpoints = self
                        .checkpoints
                        .iter()
                        .flat_map(|it| it.holder.status.lock().clone())
                        .collect();
                    self.inquirers.drain(..).for_each(|it| drop(it.send(*snapshot.clone())))
                }
                Action::Agent(A::Stacks(stacks)) => {
                    let send = |it: Sender<_>| drop(it.send(stacks.as_deref().cloned()));
                    self.stack_inquirers.drain(..).for_each(send)
                }
                Action::Agent(A::Spans(all)) => {
                    if let Some(trace) = &self.shared.trace {
                        trace.lock().add(all);
                    }
                }
                Action::Agent(A::Announce(text)) | Action::Coordinator(C::Announce(text)) => {
                    self.shared.announce(&text)
                }
                Action::Coordinator(C::Welcome { call, link, welcome }) => {
                    self.network.welcome(call, link, welcome)
                }
                Action::Coordinator(C::LeaveOut(call)) => {
                    drop(self.network.reply(call, &Reply::LeftOut))
                }
                Action::Refuse(id, why) | Action::Coordinator(C::Refuse(id, why)) => {
                    self.network.refuse(id, &why)
                }
                Action::Coordinator(C::Send(ids, order)) => {
                    let frame = Outgoing::message(&order);
                    ids.into_iter().for_each(|id| self.network.send(id, frame.clone()))
                }
                Action::Coordinator(C::Close(id)) => {
                    match self.is_elastic {
                        true => self.network.close_gently(id),
                        false => drop(self.network.close(id)),
                    }
                    self.store.lose_node(id);
                }
                Action::Coordinator(C::Store(command)) => {
                    // What a node sent before its news must reach the server first.
                    self.store.flush(&mut self.network);
                    self.give(Task::Store(command))
                }
            }
        }
        self.serve_ranks()
    }

    /// Opens the sockets that the ranks call. It comes late, so that the stores start meanwhile.
    fn serve_ranks(&mut self) -> Result<()> {
        let Some((plan, token)) = self.to_serve.take() else { return Ok(()) };
        if plan.restart != Restart::Failed {
            let askers = self.askers.insert(Askers::listen(token.clone())?);
            self.network.watch_askers(askers)?;
        }
        self.checkpoints = Some(Checkpoints::start(self.shared, plan.node, token)?);
        Ok(())
    }

    fn start_executor(&mut self, plan: Plan) -> Result<()> {
        let shared = self.shared.clone();
        let token = meeting::ranks_token(&shared.config, &plan)?;
        self.is_elastic = plan.restart == Restart::Rejoin || shared.config.rules.has_range();
        self.to_serve = Some((plan.clone(), token.clone()));
        let (meeting_point, tasks) = (self.network.bound, self.task_queue.clone());
        self.network.torch_clients =
            (shared.config.rules.torch_store || self.is_elastic).then(|| shared.tasks.clone());
        // The set-up looks up a name and reads /sys, so it is the executor's work too.
        let run = move |mailbox: &Mailbox| {
            let (master_addr, master) = match shared.config.cluster {
                Some(_) => (None, LOOPBACK),
                None => {
                    let (name, address) = meeting::lone_master(&shared);
                    (Some(name), address)
                }
            };
            match Starter::new(shared, plan, master_addr, token).map(Arc::new) {
                Ok(it) => executor::run(
                    &it,
                    Stores::new(it.clone(), meeting_point, master),
                    &tasks.lock(),
                ),
                Err(error) => mailbox.post(Input::Failed(error)),
            }
        };
        self.executor = Some(self.shared.mailbox.spawn("pcoord-ranks", run)?);
        Ok(())
    }

    fn begin(&mut self, part: Part) -> Result<()> {
        self.serve_ranks()?;
        let (mut store, coordinator) = self.network.ends();
        store.set_port(match part.ports {
            None => 0,
            Some(_) if self.network.is_linked_to_coordinator() => {
                self.store.start_relay(&part, store, &self.network)?
            }
            Some(ports) => ports.store,
        });
        let agent = self.askers.as_ref().map(|askers| askers.socket.clone());
        let holder = self.checkpoints.iter().map(|it| &*it.holder.socket).collect();
        let place = Place { part, store, coordinator, agent, holder };
        self.checkpoints.iter().for_each(|it| it.enter(self.shared, &place));
        self.give(Task::Begin(Box::new(place)));
        Ok(())
    }

    fn give(&self, task: Task) {
        let _ = self.shared.tasks.send(task);
    }
}
