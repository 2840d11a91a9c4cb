//! This node's ranks: starts them, signals them, and says how they ended.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use super::Input;
use super::leftovers::{Leftovers, Schedule};
use super::rank::Rank;
use super::variables::{self, JobFacts};
use super::wrappers::is_warning;
use crate::launcher::clock::now;
use crate::launcher::config::{Config, Target};
use crate::launcher::machines::agent::{Event, RankCommand};
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::{Attempt, RankEvent, RankOrder};
use crate::launcher::output::{Output, Source};
use crate::launcher::{Shared, hardware};
use crate::process::{Command, Stack, Stdio, misformatted_script, signal_name};
use crate::store::AFTERSHOCK;
use crate::sys::clock::Instant;
use crate::sys::procfs::Table;
use crate::{Kind, Result, sys};

/// How long a rank that is failing already is left to finish, so that its own exit code is seen.
const SPARED_FOR: Duration = Duration::from_secs(2);
/// How long a stuck rank gets to write its stack.
const STACK_GRACE: Duration = Duration::from_secs(5);
/// Pseudo-terminals are scarce: a system has about 4,000 for all its users.
const MOST_RANKS_WITH_TERMINALS: u32 = 256;

pub struct Processes<'a> {
    shared: &'a Shared,
    config: &'a Config,
    output: Option<&'a Output>,
    facts: JobFacts,
    attempt: Attempt,
    defaults: Vec<(&'static str, String)>,
    cpu_shares: Vec<Vec<usize>>,
    /// Ranks, with their restarts, that start once what their last processes left has gone.
    due: VecDeque<(u32, u32)>,
    running: BTreeMap<u32, Rank>,
    leftovers: Leftovers,
    /// When the ranks of this attempt were first told to stop.
    stopped_at: Option<Instant>,
    /// The latest of each rank that crashed.
    stacks: HashMap<u32, Stack>,
    grace: Duration,
}

impl<'a> Processes<'a> {
    pub fn new(shared: &'a Shared, facts: JobFacts) -> Result<Self> {
        let config = &shared.config;
        let cpu_shares = config.bind_cpus.then(|| hardware::cpu_shares(config.ranks));
        let defaults = config.owns_process.then(|| variables::defaults(config.ranks));
        Ok(Self {
            shared,
            config,
            output: shared.output.get(),
            facts,
            attempt: Attempt::default(),
            defaults: defaults.unwrap_or_default(),
            cpu_shares: cpu_shares.transpose()?.unwrap_or_default(),
            due: VecDeque::new(),
            running: BTreeMap::new(),
            leftovers: Leftovers::new(config.owns_process),
            stopped_at: None,
            stacks: HashMap::new(),
            grace: config.rules.grace,
        })
    }

    /// Call `advance` next.
    pub fn execute(&mut self, command: RankCommand) {
        match command {
            RankCommand::Order(RankOrder::StartAll(attempt)) => {
                self.end_attempt();
                (self.attempt, self.stopped_at) = (attempt, None);
                self.due = self.facts.plan.ranks().map(|rank| (rank, 0)).collect();
                self.advance();
                let _ = self.shared.started.set(Ok(()));
            }
            RankCommand::Order(RankOrder::Restart { rank, restarts }) => {
                self.leftovers.end(rank, Schedule::new(self.grace, None));
                self.due.push_back((rank, restarts));
            }
            RankCommand::Order(RankOrder::Stop { signal, interrupted, spared }) => {
                self.stop(signal, interrupted, spared)
            }
            RankCommand::Order(RankOrder::KillWithStack { rank }) => {
                if let Some(rank) = self.running.get_mut(&rank) {
                    let grace = STACK_GRACE.min(self.grace);
                    rank.begin_stop(libc::SIGABRT, false, Instant::now(), grace);
                }
            }
            RankCommand::Order(RankOrder::FetchStack { rank, pid }) => self.fetch_stack(rank, pid),
            RankCommand::Signal(signal) => self.signal(signal),
            RankCommand::SetGrace(grace) => self.grace = grace,
            RankCommand::Finish => self.end_attempt(),
        }
    }

    fn report(&self, event: RankEvent) {
        self.shared.mailbox.tell_agent(Event::Rank(event));
    }

    fn start_due(&mut self) {
        while let Some(index) = self.due.iter().position(|(rank, _)| !self.leftovers.hold_up(*rank))
            && let Some((rank, restarts)) = self.due.remove(index)
        {
            match self.spawn(rank, restarts) {
                Ok(process) => {
                    let inputs = self.shared.ranks.clone();
                    process.child.on_exit(move |exit| {
                        let _ = inputs.send(Input::Exited { rank, exit: exit.clone() });
                    });
                    self.report(RankEvent::Started { rank, pid: process.child.pid() });
                    self.running.insert(rank, process);
                }
                Err(error) => {
                    let _ = self.shared.started.set(Err(error.clone()));
                    self.report(RankEvent::Ended(Ending {
                        rank,
                        // As a shell has them.
                        code: Some(if error.kind == Kind::NotFound { 127 } else { 126 }),
                        summary: "could not be started".to_owned(),
                        message: error.to_string(),
                        at: now(),
                        ..Ending::default()
                    }));
                    self.skip_due(None);
                }
            }
        }
    }

    /// Reports the ranks that will not start after all, because of `signal` if there was one.
    fn skip_due(&mut self, signal: Option<i32>) {
        let stopped_with = signal.or(Some(libc::SIGTERM));
        while let Some((rank, _)) = self.due.pop_front() {
            let ending = Ending { rank, at: now(), signal, stopped_with, ..Ending::default() };
            self.report(RankEvent::Ended(ending));
        }
    }

    fn spawn(&self, rank: u32, restarts: u32) -> Result<Rank> {
        let Some(output) = self.output else {
            return Ok(Rank::new(self.command(rank, restarts)?.spawn()?, None));
        };
        let spawn = |with_terminals| {
            let mut command = self.command(rank, restarts)?;
            let (stdout, stderr) = output.stdio(with_terminals);
            command.stdout(stdout).stderr(stderr);
            command.spawn().map(|child| (child, with_terminals))
        };
        let (child, has_terminal) =
            match self.config.pty && self.config.ranks <= MOST_RANKS_WITH_TERMINALS {
                true => spawn(true).or_else(|_| spawn(false))?,
                false => spawn(false)?,
            };
        let (world_size, attempt) = (self.facts.plan.layout.world_size(), self.attempt.number);
        let source = Source { rank, world_size, attempt, restarts, has_terminal };
        let streams = output.attach(&child, source)?;
        Ok(Rank::new(child, Some(streams)))
    }

    fn command(&self, rank: u32, restarts: u32) -> Result<Command> {
        let mut command = match &self.config.target {
            Target::Program(argv) => Command::program(argv)?,
            Target::Worker { name, input } => Command::worker(name, input, 0)?,
        };
        command.name(format!("rank {rank}")).surroundings(&self.config.surroundings);
        for (name, value) in &self.defaults {
            command.env(name, value);
        }
        self.facts.set_variables(
            &mut command,
            &self.config.variables,
            &self.attempt,
            rank,
            restarts,
        );
        for entry in &self.config.env {
            command.env_entry(entry)?;
        }
        if let Some(cwd) = &self.config.cwd {
            command.cwd(cwd);
        }
        let local_rank = rank - self.facts.plan.ranks().start;
        if let Some(cpus) = self.cpu_shares.get(local_rank as usize) {
            command.cpus(cpus);
        }
        if rank == 0 && self.config.owns_process {
            command.stdin(Stdio::Inherit).share_terminal();
        }
        Ok(command)
    }

    /// `pcoord run` looks behind wrappers. A host that runs a group is promised the rank alone.
    fn signal(&self, signal: i32) {
        let table = Table::default();
        for rank in self.running.values() {
            match self.config.owns_process {
                true => drop(rank.signal(signal, &table)),
                false => drop(rank.child.signal(signal)),
            }
        }
    }

    pub fn signal_groups(&self, signal: i32) {
        self.running.values().for_each(|rank| drop(rank.child.signal_group(signal)));
    }

    /// A rank gets one such signal. Later calls can only bring its SIGKILL forward.
    fn stop(&mut self, signal: i32, orderly: bool, spared: Option<u32>) {
        let instant = Instant::now();
        let signal = if signal == libc::SIGPIPE { libc::SIGTERM } else { signal };
        for (number, rank) in &mut self.running {
            let traceback_at = self
                .output
                .zip(rank.streams)
                .and_then(|(output, streams)| output.traceback_at(streams));
            let failing = spared == Some(*number)
                || rank.child.timeline().failed_at.is_some()
                || traceback_at.is_some_and(|at| now().saturating_sub(at) < AFTERSHOCK);
            let delay =
                if failing && !orderly { SPARED_FOR.min(self.grace) } else { Duration::ZERO };
            rank.begin_stop(signal, orderly, instant + delay, self.grace);
        }
        self.send_due_signals();
        self.skip_due(Some(signal));
        self.stopped_at.get_or_insert(instant);
        self.leftovers.kill_by(instant + self.grace);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.running.values().filter_map(Rank::next_timer).chain(self.leftovers.next_timer()).min()
    }

    fn send_due_signals(&mut self) {
        let table = Table::default();
        self.running.values_mut().for_each(|rank| rank.send_due_signals(&table));
    }

    pub fn advance(&mut self) {
        self.send_due_signals();
        let ending = self.running.iter().filter(|(_, rank)| rank.is_ending());
        for rank in ending.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.look_at(rank);
        }
        self.leftovers.advance().inspect(|text| self.shared.announce(text));
        self.start_due();
    }

    /// Reports the rank's end, if there is no more to wait for.
    pub fn look_at(&mut self, number: u32) {
        let Some(rank) = self.running.get_mut(&number) else { return };
        let signal = rank.follow_programs(self.config.owns_process, &Table::default());
        if let Some(signal) = signal.filter(|signal| is_warning(*signal)) {
            let signal = signal_name(signal);
            self.shared.announce(&format!(
                "{signal} killed the wrapper of rank {number}; its program goes on"
            ));
        }
        if rank.is_over(self.config.owns_process)
            && let Some(rank) = self.running.remove(&number)
        {
            self.report_end(number, rank);
        }
    }

    fn report_end(&mut self, number: u32, rank: Rank) {
        let Some(exit) = rank.exit(self.config.rules.stopped_exit_code.is_some()) else {
            let summary = "is stuck in the kernel, and outlived SIGKILL";
            let ending = Ending::unkillable(number, rank.child.pid(), summary, now());
            self.report(RankEvent::Ended(ending));
            // Dropping it would wait for it.
            return std::mem::forget(rank.child);
        };
        if !exit.stack.is_empty() {
            self.stacks.insert(number, exit.stack.clone());
        }
        let tail = self.output.zip(rank.streams).map(|(output, streams)| output.collect(streams));
        let mut ending = rank.ending(number, exit, tail);
        // Behind `#!/usr/bin/env`, such a script does start, and env finds no "bash\r".
        if ending.code == Some(127) && ending.message.is_empty() {
            ending.message = self.script_fault().unwrap_or_default();
        }
        // What a rank that succeeded has left may serve the others, so it lives as long as they do.
        let schedule = (!ending.succeeded()).then(|| Schedule::new(self.grace, self.stopped_at));
        self.leftovers.add(number, rank.child, schedule);
        self.report(RankEvent::Ended(ending));
    }

    fn script_fault(&self) -> Option<String> {
        let Target::Program(argv) = &self.config.target else { return None };
        let script = self.config.cwd.clone().unwrap_or_default().join(argv.first()?);
        misformatted_script(&script).map(|fault| fault.to_string())
    }

    /// That reads the rank's program files, so it is done on a thread.
    fn fetch_stack(&mut self, rank: u32, pid: i32) {
        let stack = self.stacks.remove(&rank).unwrap_or_default();
        let mailbox = self.shared.mailbox.clone();
        let work = move || {
            let stack = sys::thread::catch_panic(|| stack.text().to_owned()).unwrap_or_default();
            mailbox.tell_agent(Event::Rank(RankEvent::Stack { rank, pid, stack }));
        };
        if sys::thread::spawn("pcoord-symbols", work).is_err() {
            self.report(RankEvent::Stack { rank, pid, stack: String::new() });
        }
    }

    /// Kills any rank that is still running, and begins to end what the ranks have left.
    fn end_attempt(&mut self) {
        self.running.values().for_each(|rank| rank.child.kill());
        self.running.clear();
        self.due.clear();
        self.leftovers.end_all(Schedule::new(self.grace, self.stopped_at));
    }

    pub fn are_gone(&self) -> bool {
        self.leftovers.are_gone()
    }
}

impl Drop for Processes<'_> {
    fn drop(&mut self) {
        self.end_attempt();
        self.leftovers.kill();
    }
}
