//! Answers a survey from this node's live ranks.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::wrappers;
use crate::Deadline;
use crate::launcher::survey::stacks::{Group, OfRanks, Role, Stacks, merge_groups};
use crate::launcher::survey::timing::Timing;
use crate::launcher::survey::{Findings, ProgressFrom, Reading, Wanted};
use crate::process::ExitWatch;
use crate::process::activity::Activity;
use crate::process::stacks::{ProcessStacks, Sampler, State, Threads};
use crate::sys::clock::Instant;
use crate::sys::procfs::{Process, Table, is_exiting};
use crate::sys::sync::Mutex;

/// For all of one survey. The coordinator waits a little longer.
const PATIENCE: Duration = Duration::from_secs(4);
/// One sample of a hung rank may catch it anywhere in a loop.
const SAMPLES_OF_A_HANG: usize = 5;
const BETWEEN_SAMPLES: Duration = Duration::from_millis(7);
/// Of all ranks in one survey, so that a node with hundreds is not kept busy.
const MOST_ENTRIES: usize = 1 << 20;

pub struct Subject {
    pub rank: u32,
    pub watch: ExitWatch,
    /// When any rank of this node last wrote something.
    pub output_at: Instant,
}

/// A rank's processes.
struct Family {
    rank: u32,
    members: Vec<Process>,
    /// The program, and its thread that trains.
    pid: i32,
    tid: i32,
}

/// When a rank's stack was first seen as it is now, and the same for its last waking.
struct Stillness {
    stack: (u64, Instant),
    switches: (u64, Instant),
}

pub struct Probe {
    host: String,
    sampler: Arc<Sampler>,
    /// By the pid of a rank's own process.
    stillness: Mutex<HashMap<i32, Stillness>>,
}

impl Family {
    fn of(subject: &Subject, table: &Table) -> Option<Self> {
        let own = Process::read(subject.watch.pid()).filter(|_| subject.watch.exit().is_none())?;
        let members: Vec<_> = [own].into_iter().chain(table.descendants(own.pid)).collect();
        let trainer = subject.watch.activity().map(Activity::trainer);
        let trainer = trainer.filter(|(pid, _)| members.iter().any(|it| it.pid == *pid));
        let (pid, tid) = trainer.unwrap_or_else(|| [wrappers::program(own, table).pid; 2].into());
        Some(Self { rank: subject.rank, members, pid, tid })
    }

    fn is_behind_program(&self, mut pid: i32) -> bool {
        // Each comes after its parent.
        for member in self.members.iter().rev() {
            if member.pid == pid && pid != self.pid {
                pid = member.parent;
            }
        }
        pid == self.pid
    }

    fn main(&self, process: &ProcessStacks) -> Option<(Group, u64)> {
        let thread =
            process.threads.iter().find(|it| it.tid == self.tid).or(process.threads.first())?;
        Some((Group::new(self.rank, Role::Main, process, thread), thread.switches))
    }

    fn add_to(&self, stacks: &mut Stacks, process: &ProcessStacks) {
        let main = self.main(process).filter(|_| process.pid == self.pid).map(|(main, _)| main);
        let role = match main {
            Some(_) => Role::Thread,
            None if self.is_behind_program(process.pid) => Role::Worker,
            None => Role::Wrapper,
        };
        let others =
            process.threads.iter().filter(|it| main.as_ref().is_none_or(|main| main.tid != it.tid));
        stacks.groups.extend(others.map(|thread| Group::new(self.rank, role, process, thread)));
        stacks.groups.extend(main);
        process
            .problem
            .iter()
            .for_each(|problem| stacks.add_problem(vec![self.rank], problem.clone()));
    }
}

impl Probe {
    /// Only a process that does nothing else may trace its children.
    pub fn new(host: &str, owns_process: bool) -> Self {
        Self {
            host: host.to_owned(),
            sampler: Arc::new(Sampler::new(owns_process)),
            stillness: Mutex::default(),
        }
    }

    pub fn survey(&self, wanted: Wanted, subjects: &[Subject]) -> Findings {
        let (deadline, table) = (Deadline::after(PATIENCE), Table::default());
        let families =
            || subjects.iter().filter_map(|it| Family::of(it, &table)).collect::<Vec<_>>();
        let mut findings = Findings::default();
        let entries = Some(MOST_ENTRIES / subjects.len().max(1));
        if let Wanted::Readings { with_timing, progress_from } = wanted {
            let entries = entries.filter(|_| with_timing);
            findings.readings =
                subjects.iter().map(|it| read(it, entries, progress_from)).collect();
            if progress_from == ProgressFrom::Stacks {
                let output_at = subjects.first().map(|it| it.output_at).unwrap_or_default();
                self.note_stillness(&mut findings.readings, &families(), output_at, deadline);
            }
            return findings;
        }
        let families = families();
        findings.stacks = self.stacks(subjects, &families, deadline);
        if wanted == Wanted::Hang {
            let mut samples = findings.stacks.groups.clone();
            samples.retain(|group| group.role == Role::Main);
            for _ in (1..SAMPLES_OF_A_HANG).take_while(|_| !deadline.expired()) {
                std::thread::sleep(BETWEEN_SAMPLES);
                samples.extend(self.main_threads(&families, deadline).into_iter().map(|it| it.1));
            }
            findings.samples = merge_groups(samples);
            findings.readings =
                subjects.iter().map(|it| read(it, entries, ProgressFrom::Steps)).collect();
        }
        findings
    }

    fn take(
        &self,
        pids: &[i32],
        threads: Threads,
        deadline: Deadline,
    ) -> HashMap<i32, ProcessStacks> {
        let taken = self.sampler.take(pids, threads, deadline.remaining().unwrap_or_default());
        taken.into_iter().map(|process| (process.pid, process)).collect()
    }

    fn stacks(&self, subjects: &[Subject], families: &[Family], deadline: Deadline) -> Stacks {
        let mut stacks = Stacks::default();
        let recent = |it: &Subject| {
            Some(OfRanks { ranks: vec![it.rank], what: it.watch.activity()?.recent() })
        };
        stacks.recent = subjects.iter().filter_map(recent).collect();
        let pids: Vec<_> = families.iter().flat_map(|it| &it.members).map(|it| it.pid).collect();
        let taken = self.take(&pids, Threads::All, deadline);
        for family in families {
            let processes = family.members.iter().filter_map(|member| taken.get(&member.pid));
            processes.for_each(|process| family.add_to(&mut stacks, process));
        }
        stacks.groups.iter_mut().for_each(|group| group.host.clone_from(&self.host));
        stacks.merged()
    }

    /// Each with how often it has gone to sleep.
    fn main_threads<'a>(
        &self,
        families: &'a [Family],
        deadline: Deadline,
    ) -> Vec<(&'a Family, Group, u64)> {
        let threads =
            if families.iter().all(|it| it.pid == it.tid) { Threads::Main } else { Threads::All };
        let taken =
            self.take(&families.iter().map(|it| it.pid).collect::<Vec<_>>(), threads, deadline);
        let main = |family: &'a Family| {
            let (group, switches) = family.main(taken.get(&family.pid)?)?;
            Some((family, group, switches))
        };
        families.iter().filter_map(main).collect()
    }

    fn note_stillness(
        &self,
        readings: &mut [Reading],
        families: &[Family],
        output_at: Instant,
        deadline: Deadline,
    ) {
        let (threads, now) = (self.main_threads(families, deadline), Instant::now());
        let mut known = self.stillness.lock();
        let before = std::mem::take(&mut *known);
        for (family, group, switches) in threads.into_iter().filter(|it| !it.1.frames.is_empty()) {
            let (mut hasher, pid) = (DefaultHasher::new(), family.members[0].pid);
            group.calls_to_wait().hash(&mut hasher);
            let since = |value, old: Option<(u64, Instant)>| {
                old.filter(|it| it.0 == value).unwrap_or((value, now))
            };
            let stack = since(hasher.finish(), before.get(&pid).map(|it| it.stack));
            let switches = since(switches, before.get(&pid).map(|it| it.switches));
            // A long computation in one function looks like a spin, unless something is written.
            let computes = group.state == State::Running && !group.waits();
            let changed_at = if computes { stack.1.max(output_at) } else { stack.1 };
            for reading in readings.iter_mut().filter(|it| it.rank == family.rank) {
                reading.still_ms = (now - changed_at).as_millis() as u64;
                reading.asleep_ms = (now - changed_at.max(switches.1)).as_millis() as u64;
            }
            known.insert(pid, Stillness { stack, switches });
        }
    }
}

/// With a timing, if that may be made from some `entries`.
fn read(subject: &Subject, entries: Option<usize>, progress_from: ProgressFrom) -> Reading {
    let mut reading = Reading { rank: subject.rank, ..Reading::default() };
    if progress_from == ProgressFrom::Output {
        [reading.still_ms, reading.asleep_ms] = [subject.output_at.elapsed().as_millis() as u64; 2];
    }
    // A wrapper may go on after its program.
    let is_there =
        |it: &&Activity| it.trainer().0 == subject.watch.pid() || !is_exiting(it.trainer().0);
    if let Some(activity) = subject.watch.activity().filter(is_there) {
        (reading.places, reading.waits_for) = (activity.places(), activity.waits_for());
        reading.step = activity.last_step();
        reading.timing = entries.and_then(|most| timing(activity, most));
    }
    reading
}

fn timing(activity: &Activity, most: usize) -> Option<Timing> {
    let entries = activity.entries(activity.end(), most as u64);
    let mut timing = Timing::of(&entries, &activity.names(), Instant::now().as_nanos())?;
    timing.shift(|at| Instant::from_nanos(at).as_monotonic_ns());
    Some(timing)
}
