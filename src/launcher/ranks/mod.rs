//! This node's ranks: starts them, signals them, and says how they ended.

mod error_file;
mod leftovers;
mod observe;
pub(super) mod orphans;
mod probe;
mod rank;
pub(crate) mod spans;
mod starter;
pub(super) mod terminal;
pub(super) mod wrappers;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

pub use starter::Starter;

use super::clock::now;
use super::machines::agent::{Event, RankCommand, is_warning};
use super::machines::ending::Ending;
use super::machines::generation::Part;
use super::machines::message::{RankEvent, RankOrder};
use super::machines::policy::title;
use super::mailbox::{Place, Task};
use super::output::{Output, Source};
use super::{Config, Shared};
use crate::process::{Stack, misformatted_script, signal_name};
use crate::store::AFTERSHOCK;
use crate::sys::clock::Instant;
use crate::sys::procfs::{Process, Table};
use crate::text::numbered;
use crate::{Kind, Result, sys};
use leftovers::{Leftovers, Schedule};
use probe::Probe;
use rank::{Rank, next_look};
use starter::{Outcome, Start};

/// How long a rank that is failing already is left to finish, so that its own exit code is seen.
const SPARED_FOR: Duration = Duration::from_secs(2);
/// How long a stuck rank gets to write its stack.
const STACK_GRACE: Duration = Duration::from_secs(5);
/// A rank that is traced for less than this may only be having its stack taken.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// How long commands wait for ranks that are being started, so as to find them running.
const START_PATIENCE: Duration = Duration::from_secs(1);
/// A start that takes longer than this is explained.
const SLOW_START: Duration = Duration::from_secs(4);

/// Ranks that the starter is at work on.
struct Starting {
    /// By slot.
    ranks: BTreeMap<u32, Option<u32>>,
    generation: u64,
    outcomes: Receiver<Outcome>,
    began: Instant,
    /// When the latest outcome came.
    since: Instant,
    is_explained: bool,
}

pub struct Ranks<'a> {
    starter: &'a Arc<Starter>,
    shared: &'a Shared,
    config: &'a Config,
    output: Option<&'a Output>,
    /// The latest generation. It comes before any start.
    pub place: Option<Arc<Place>>,
    /// Ranks that start once what their last processes left has gone.
    due: Vec<Start>,
    starting: Option<Starting>,
    /// By slot, as is `stacks`.
    running: BTreeMap<u32, Rank>,
    is_subreaper: bool,
    leftovers: Leftovers,
    /// When the ranks of this attempt were first told to stop.
    stopped_at: Option<Instant>,
    /// The latest of each rank that crashed.
    stacks: HashMap<u32, Stack>,
    grace: Duration,
    probe: Arc<Probe>,
    spans_sent_at: Instant,
}

impl<'a> Ranks<'a> {
    pub fn new(starter: &'a Arc<Starter>) -> Self {
        let (shared, config) = (&*starter.shared, &starter.shared.config);
        let is_subreaper = config.owns_process && orphans::are_adopted();
        Self {
            starter,
            shared,
            config,
            output: shared.output.get(),
            place: None,
            due: Vec::new(),
            starting: None,
            running: BTreeMap::new(),
            is_subreaper,
            leftovers: Leftovers::new(is_subreaper),
            stopped_at: None,
            stacks: HashMap::new(),
            grace: config.rules.grace,
            probe: Arc::new(Probe::new(
                starter.plan.layout.host(starter.plan.node),
                config.owns_process,
            )),
            spans_sent_at: Instant::now(),
        }
    }

    /// Call `advance` next.
    pub fn execute(&mut self, command: RankCommand) {
        match command {
            RankCommand::Order(RankOrder::StartAll) => {
                self.end_attempt();
                let rank = |local_rank| self.place.as_ref()?.part.rank(local_rank);
                let start =
                    |(local_rank, slot)| Start { slot, restarts: 0, rank: rank(local_rank) };
                self.due = (0..).zip(self.starter.plan.slots()).map(start).collect();
                self.stopped_at = None;
            }
            RankCommand::Order(RankOrder::Restart { slot, restarts, rank }) => {
                self.leftovers.end(slot, Schedule::new(self.grace, None));
                self.due.push(Start { slot, restarts, rank });
            }
            RankCommand::Order(RankOrder::Kill { slot }) => self.kill(slot),
            RankCommand::Order(RankOrder::Stop { signal, interrupted, spared }) => {
                self.stop(signal, interrupted, spared)
            }
            RankCommand::Order(RankOrder::KillWithStack { slot }) => {
                if let Some(rank) = self.running.get_mut(&slot) {
                    let grace = STACK_GRACE.min(self.grace);
                    rank.begin_stop(libc::SIGABRT, false, Instant::now(), grace);
                }
            }
            RankCommand::Order(RankOrder::FetchStack { slot, pid }) => self.fetch_stack(slot, pid),
            RankCommand::Order(RankOrder::LookForFrozen) => self.report_frozen(),
            RankCommand::Survey(survey) => self.answer(survey),
            RankCommand::Signal(signal) => self.signal(signal),
            RankCommand::SetGrace(grace) => self.grace = grace,
            RankCommand::Finish => self.end_attempt(),
        }
    }

    fn report(&self, event: RankEvent) {
        self.shared.mailbox.tell_agent(Event::Rank(event));
    }

    fn report_frozen(&self) {
        let is_stopped = |it: &Process| "Tt".contains(it.state);
        let mut stopped: Vec<_> = Table::default().all().filter(is_stopped).collect();
        if stopped.iter().any(|it| it.state == 't') {
            std::thread::sleep(LONGEST_PAUSE);
            stopped.retain(|it| it.again().as_ref().is_some_and(is_stopped));
        }
        for (&slot, rank) in &self.running {
            if stopped.iter().any(|process| process.group == rank.child.pid()) {
                self.report(RankEvent::Frozen { slot });
            }
        }
    }

    pub fn begin(&mut self, place: Place) {
        self.send_spans(|_| true, false);
        self.shared.metrics.iter().for_each(|metrics| metrics.lock().begin(&place.part));
        self.place = Some(Arc::new(place));
        for slot in self.running.keys().copied().collect::<Vec<_>>() {
            self.renumber(slot);
        }
    }

    fn renumber(&mut self, slot: u32) {
        let Some((rank, place)) = self.running.get_mut(&slot).zip(self.place.as_ref()) else {
            return;
        };
        let (old, Part { world_size, .. }) = (rank.source, &place.part);
        rank.source =
            Source { rank: place.part.rank(old.local_rank), world_size: *world_size, ..old };
        if rank.source != old
            && let Err(error) = self.starter.relabel(rank, rank.source)
        {
            self.shared.announce(&format!(
                "{} keeps its old label and logs: {error}",
                title(rank.source.rank)
            ));
        }
    }

    fn kill(&mut self, slot: u32) {
        let is_due = self.due.extract_if(.., |start| start.slot == slot).count() > 0;
        if is_due || self.starting.as_mut().is_some_and(|it| it.ranks.remove(&slot).is_some()) {
            self.report(RankEvent::Ended(Ending::unstarted(slot)));
        } else if let Some(rank) = self.running.get_mut(&slot) {
            rank.begin_stop(libc::SIGKILL, false, Instant::now(), Duration::ZERO);
        }
    }

    fn start_due(&mut self) {
        let is_free = |it: &mut Start| self.starting.is_none() && !self.leftovers.hold_up(it.slot);
        let free: VecDeque<_> = self.due.extract_if(.., is_free).collect();
        if let Some(place) = self.place.as_ref().filter(|_| !free.is_empty()) {
            let (ranks, generation) =
                (free.iter().map(|it| (it.slot, it.rank)).collect(), place.part.lineage.generation);
            let (outcomes, began) = (self.starter.start(free, place.clone()), Instant::now());
            self.starting = Some(Starting {
                ranks,
                generation,
                outcomes,
                began,
                since: began,
                is_explained: false,
            });
        }
        self.take_started(|starting| starting.began);
    }

    /// Waits for `START_PATIENCE` after `from`. Outcomes do not prolong that, or a long line of slow
    /// starts would hold up every command.
    fn take_started(&mut self, from: fn(&Starting) -> Instant) {
        let Some(until) = self.starting.as_ref().map(|it| from(it) + START_PATIENCE) else {
            return;
        };
        while let Some(starting) = &mut self.starting {
            if starting.ranks.is_empty() {
                let _ = self.shared.started.set(Ok(()));
                self.starting = None;
                return self.start_due();
            }
            let waited = starting.since.elapsed();
            match starting.outcomes.recv_timeout(until - Instant::now()) {
                // It is no longer wanted, and dropping it kills it.
                Ok((slot, _)) if starting.ranks.remove(&slot).is_none() => {}
                Ok((slot, outcome)) => {
                    starting.since = Instant::now();
                    let began_in = Some(starting.generation);
                    self.started(slot, outcome);
                    if began_in != self.place.as_ref().map(|it| it.part.lineage.generation) {
                        self.renumber(slot);
                    }
                }
                Err(RecvTimeoutError::Disconnected) => self.skip_due(None),
                Err(_) if waited < SLOW_START || replace(&mut starting.is_explained, true) => {
                    return;
                }
                Err(_) => {
                    let ranks: Option<Vec<_>> = starting.ranks.values().copied().collect();
                    let ranks = ranks.map_or("new ranks".to_owned(), |it| numbered("rank", it));
                    let why = "a slow file system can hold up exec";
                    self.shared.announce(&format!("waiting for {ranks} to start; {why}"));
                }
            }
        }
    }

    fn started(&mut self, slot: u32, outcome: Result<Rank>) {
        match outcome {
            Ok(process) => {
                let tasks = self.shared.tasks.clone();
                process.child.on_exit(move |exit| {
                    drop(tasks.send(Task::Exited { slot, exit: exit.clone() }))
                });
                self.report(RankEvent::Started { slot, pid: process.child.pid() });
                if let Some(metrics) = &self.shared.metrics {
                    metrics.lock().started(process.source.local_rank, process.child.watch());
                }
                self.running.insert(slot, process);
            }
            Err(error) => {
                let _ = self.shared.started.set(Err(error.clone()));
                self.report(RankEvent::Ended(Ending {
                    slot,
                    // As a shell has them.
                    code: Some(if error.kind == Kind::NotFound { 127 } else { 126 }),
                    summary: "could not be started".to_owned(),
                    message: error.to_string(),
                    at: now(),
                    ..Ending::default()
                }));
            }
        }
    }

    /// Reports the ranks that will not start after all, because of `signal` if there was one.
    fn skip_due(&mut self, signal: Option<i32>) {
        let stopped_with = signal.or(Some(libc::SIGTERM));
        let starting = self.starting.take().map(|starting| starting.ranks).unwrap_or_default();
        for slot in take(&mut self.due).into_iter().map(|it| it.slot).chain(starting.into_keys()) {
            let ending = Ending { slot, at: now(), signal, stopped_with, ..Ending::default() };
            self.report(RankEvent::Ended(ending));
        }
    }

    /// `pcoord run` looks behind wrappers. A host that runs a group is promised the rank alone.
    fn signal(&mut self, signal: i32) {
        self.take_started(|starting| starting.began);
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
        self.take_started(|starting| starting.since);
        let instant = Instant::now();
        let signal = if signal == libc::SIGPIPE { libc::SIGTERM } else { signal };
        self.grace = if signal == libc::SIGKILL { Duration::ZERO } else { self.grace };
        for (slot, rank) in &mut self.running {
            let traceback_at = self
                .output
                .zip(rank.streams)
                .and_then(|(output, streams)| output.traceback_at(streams));
            let failing = spared == Some(*slot)
                || rank.child.timeline().failed_at.is_some()
                || traceback_at.is_some_and(|at| now().saturating_sub(at) < AFTERSHOCK);
            let delay =
                if failing && !orderly { SPARED_FOR.min(self.grace) } else { Duration::ZERO };
            rank.begin_stop(signal, orderly, instant + delay, self.grace);
        }
        self.send_due_signals();
        self.skip_due(Some(signal));
        self.stopped_at.get_or_insert(instant);
        self.leftovers.move_kills(|at| at.min(instant + self.grace));
    }

    /// Gives every grace that has begun more time.
    pub fn postpone(&mut self, by: Duration) {
        self.running.values_mut().for_each(|rank| rank.postpone(by));
        self.stopped_at = self.stopped_at.map(|at| at + by);
        self.leftovers.move_kills(|at| at + by);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let start = self.starting.as_ref().map(|starting| next_look(starting.since));
        let others = [start, self.leftovers.next_timer(), self.next_spans()].into_iter().flatten();
        self.running.values().filter_map(Rank::next_timer).chain(others).min()
    }

    fn send_due_signals(&mut self) {
        let table = Table::default();
        self.running.values_mut().for_each(|rank| rank.send_due_signals(&table));
    }

    pub fn advance(&mut self) {
        self.send_due_signals();
        if self.next_spans().is_some_and(|due| due <= Instant::now()) {
            self.spans_sent_at = Instant::now();
            self.send_spans(|_| true, false);
        }
        let ending = self.running.iter().filter(|(_, rank)| rank.is_ending());
        for slot in ending.map(|(slot, _)| *slot).collect::<Vec<_>>() {
            self.look_at(slot);
        }
        self.leftovers.advance().inspect(|text| self.shared.announce(text));
        self.start_due();
    }

    /// Reports the rank's end, if there is no more to wait for.
    pub fn look_at(&mut self, slot: u32) {
        let Some(rank) = self.running.get_mut(&slot) else { return };
        let signal = rank.follow_programs(self.is_subreaper, &Table::default());
        if let Some(signal) = signal.filter(|signal| is_warning(*signal)) {
            let signal = signal_name(signal);
            let who = title(rank.source.rank);
            self.shared
                .announce(&format!("{signal} killed the wrapper of {who}; its program goes on"));
        }
        if rank.is_over(self.is_subreaper) {
            self.send_spans(|it| it == slot, true);
            self.running.remove(&slot).into_iter().for_each(|rank| self.report_end(slot, rank));
        }
    }

    fn report_end(&mut self, slot: u32, rank: Rank) {
        let Some(exit) = rank.exit(self.config.rules.stopped_exit_code.is_some()) else {
            self.report(RankEvent::Ended(Ending {
                slot,
                pid: rank.child.pid(),
                summary: "is stuck in the kernel, and outlived SIGKILL".to_owned(),
                at: now(),
                unkillable: true,
                ..Ending::default()
            }));
            // Dropping it would wait for it.
            return std::mem::forget(rank.child);
        };
        if !exit.stack.is_empty() {
            self.stacks.insert(slot, exit.stack.clone());
        }
        let tail = self.output.zip(rank.streams).map(|(output, streams)| output.collect(streams));
        let mut ending = rank.ending(slot, exit, tail);
        // Behind `#!/usr/bin/env`, such a script does start, and env finds no "bash\r".
        if ending.code == Some(127) && ending.message.is_empty() {
            ending.message = self.script_fault().unwrap_or_default();
        }
        // What a rank that succeeded has left may serve the others, so it lives as long as they do.
        let schedule = (!ending.succeeded()).then(|| Schedule::new(self.grace, self.stopped_at));
        self.leftovers.add(slot, rank.child, schedule);
        self.report(RankEvent::Ended(ending));
    }

    fn script_fault(&self) -> Option<String> {
        let script =
            self.config.cwd.clone().unwrap_or_default().join(self.config.target.argv().first()?);
        misformatted_script(&script).map(|fault| fault.to_string())
    }

    /// That reads the rank's program files, so it is done on a thread.
    fn fetch_stack(&mut self, slot: u32, pid: i32) {
        let stack = self.stacks.remove(&slot).unwrap_or_default();
        let (mailbox, owns_process) = (self.shared.mailbox.clone(), self.config.owns_process);
        let work = move || {
            let stack = sys::thread::catch_panic(|| stack.text().to_owned()).unwrap_or_default();
            mailbox.tell_agent(Event::Rank(RankEvent::Stack { slot, pid, stack }));
            // Source lines take megabytes, which one later allocation would pin in the heap.
            owns_process.then(sys::allocate::trim);
        };
        if sys::thread::spawn("pcoord-symbols", work).is_err() {
            self.report(RankEvent::Stack { slot, pid, stack: String::new() });
        }
    }

    /// Kills any rank that is still running, and begins to end what the ranks have left.
    fn end_attempt(&mut self) {
        self.running.values().for_each(|rank| rank.child.kill());
        self.running.clear();
        (self.due, self.starting) = (Vec::new(), None);
        self.leftovers.end_all(Schedule::new(self.grace, self.stopped_at));
    }

    pub fn are_gone(&self) -> bool {
        self.leftovers.are_gone()
    }
}

impl Drop for Ranks<'_> {
    fn drop(&mut self) {
        self.end_attempt();
        self.leftovers.kill();
    }
}
