//! The thread that starts, times, reaps and replaces a pool's worker processes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

use crossbeam_utils::sync::{Parker, Unparker};

use super::host::Spawner;
use super::options::Options;
use super::shared::Shared;
use super::shm::ring::{Phase, State};
use super::{pace, runner};
use crate::process::{Child, Exit};
use crate::sys::clock::Instant;
use crate::sys::sync::Mutex;
use crate::units::show_duration;
use crate::{Deadline, Error, Kind, Result};

/// A worker that fails to start this often in a row ends the pool.
const MAX_FAILED_STARTS: u32 = 3;
/// SIGKILL comes from outside and may be chance, so it must also have gone on for this long.
const PATIENCE_WITH_KILLS: Duration = Duration::from_secs(3);
/// Added to the pause before a start, for each failed one after the first.
const BACK_OFF: Duration = Duration::from_millis(5);

/// The owner's handle on the supervisor.
pub struct SupervisorHandle {
    unparker: Unparker,
    kill_at: Mutex<Option<Deadline>>,
    /// Tasks have a timeout, but none was in flight, so no timer is set.
    ignoring_the_clock: AtomicBool,
}

impl SupervisorHandle {
    /// Call after publishing a task, and a fence.
    #[inline]
    pub fn watch_the_clock(&self) {
        if self.ignoring_the_clock.load(Relaxed) && self.ignoring_the_clock.swap(false, Relaxed) {
            self.unparker.unpark();
        }
    }

    pub fn kill_at(&self, grace: Deadline) {
        let mut kill_at = self.kill_at.lock();
        *kill_at = Some(kill_at.map_or(grace, |earlier| earlier.min(grace)));
        self.unparker.unpark();
    }
}

/// One worker, across the processes that have run as it.
struct WorkerRecord {
    child: Option<Child>,
    /// With a child, when its init is overdue; without, when to start one.
    due: Deadline,
    overdue: bool,
    /// How many starts in a row have failed, and when the first did.
    failed_starts: Option<(u32, Instant)>,
}

impl WorkerRecord {
    /// One that is to be started at once.
    fn new() -> Self {
        Self { child: None, due: Deadline::EXPIRED, overdue: false, failed_starts: None }
    }
}

struct Supervisor {
    shared: Arc<Shared>,
    handle: Arc<SupervisorHandle>,
    spawner: Spawner,
    workers: Vec<WorkerRecord>,
    init_timeout: Option<Duration>,
    task_timeout: Option<Duration>,
    max_restarts: Option<u64>,
}

/// Returns the body of the supervisor's thread, which ends when no worker is left.
pub fn prepare(
    shared: Arc<Shared>,
    spawner: Spawner,
    options: &Options<'_>,
    init_timeout: Option<Duration>,
) -> (Arc<SupervisorHandle>, impl FnOnce() + Send + use<>) {
    let parker = Parker::new();
    let unparker = parker.unparker().clone();
    let (kill_at, ignoring_the_clock) = Default::default();
    let handle = Arc::new(SupervisorHandle { unparker, kill_at, ignoring_the_clock });
    let mut supervisor = Supervisor {
        workers: (0..shared.control().shape.workers).map(|_| WorkerRecord::new()).collect(),
        shared,
        handle: handle.clone(),
        spawner,
        init_timeout,
        task_timeout: options.task_timeout,
        max_restarts: options.max_restarts,
    };
    (handle, move || supervisor.run(&parker))
}

impl Supervisor {
    fn run(&mut self, parker: &Parker) {
        loop {
            let mut wake_at = self.expire_tasks();
            for index in 0..self.workers.len() {
                wake_at = wake_at.min(self.update(index));
            }
            let ordered = *self.handle.kill_at.lock();
            if let Some(kill_at) = self.shared.failure().map(|_| Deadline::EXPIRED).or(ordered) {
                let children = || self.workers.iter().filter_map(|worker| worker.child.as_ref());
                if children().next().is_none() {
                    return;
                }
                wake_at = wake_at.min(kill_at);
                if kill_at.expired() {
                    children().for_each(Child::kill);
                    wake_at = Deadline::Never;
                }
            }
            match wake_at.remaining() {
                Some(left) => parker.park_timeout(left),
                None => parker.park(),
            }
        }
    }

    /// Does what a worker needs now, and returns when it may next need something.
    fn update(&mut self, index: usize) -> Deadline {
        if let Some(exit) = self.workers[index].child.as_ref().and_then(|child| child.exit()) {
            // Dropping it kills what it started, which may be writing to its slot.
            self.workers[index].child = None;
            self.handle_death(index, &exit);
        }
        let worker = &mut self.workers[index];
        if self.shared.is_stopping() && worker.child.is_none() {
            return Deadline::Never;
        }
        if worker.due.expired() {
            worker.due = Deadline::Never;
            match &worker.child {
                None => self.start(index),
                Some(child)
                    if runner::init_outcome(self.shared.control(), index) != Some(Ok(())) =>
                {
                    worker.overdue = true;
                    child.kill();
                }
                Some(_) => {}
            }
        }
        self.workers[index].due
    }

    fn start(&mut self, index: usize) {
        self.shared.control().statuses[index].init.store(0, Release);
        match self.spawner.spawn(&self.shared.short_name(index), index) {
            Ok(child) => {
                let unparker = self.handle.unparker.clone();
                child.on_exit(move |_| unparker.unpark());
                let worker = &mut self.workers[index];
                (worker.child, worker.overdue) = (Some(child), false);
                worker.due = Deadline::within(self.shared.started.get().and(self.init_timeout));
            }
            Err(error) => self.count_failed_start(index, error, false),
        }
    }

    /// Acts for a worker that has been reaped: ends its task, and passes on any wake-up it took.
    fn handle_death(&mut self, index: usize, exit: &Exit) {
        if self.shared.control().flags().stop.load(Acquire) != 0 && !self.shared.is_stopping() {
            self.shared.fail_as_overwritten();
        }
        if self.shared.is_stopping() {
            return;
        }
        let shared = self.shared.clone();
        let control = shared.control();
        control.asleep().remove(index);
        control.napping().remove(index);
        let status = &control.statuses[index];
        let busy = status.busy_time();
        status.busy_since.store(0, Relaxed);
        status.busy_before.store(busy.as_nanos() as u64, Relaxed);
        let held = control.slots.iter().enumerate().find_map(|(number, slot)| {
            let state = State(slot.state.load(Acquire));
            let held = matches!(state.phase(), Some(Phase::Running | Phase::Expired));
            (held && state.worker() as usize == index)
                .then(|| (number, slot.tag.load(Relaxed), state))
        });
        let init = runner::init_outcome(control, index);
        let error = self.explain(index, exit, held.map(|(_, tag, state)| (tag, state)), &init);
        log::warn!("{error}");
        let mut deaths = shared.deaths.lock();
        deaths.count += 1;
        deaths.latest.clone_from(&error.message);
        if let Some((slot, _, state)) = held {
            deaths.losses.insert(slot, error.clone());
            control.slots[slot].state.store(state.with(Phase::Lost).0, Release);
        }
        let exhausted = self.max_restarts.filter(|limit| deaths.count > *limit);
        drop(deaths);
        if let Some(limit) = exhausted {
            let end = format!("the pool has ended after {limit} restarts, its limit");
            shared.fail(error.context(end));
        } else if init == Some(Ok(())) {
            self.workers[index] = WorkerRecord::new();
        } else {
            let killed = exit.signal() == Some(libc::SIGKILL) && !self.workers[index].overdue;
            self.count_failed_start(index, error, killed);
        }
        pace::wake_everyone(control);
    }

    fn explain(
        &self,
        index: usize,
        exit: &Exit,
        task: Option<(u64, State)>,
        init: &Option<Result<()>>,
    ) -> Error {
        let (worker, how, pid) = (self.shared.describe(index), exit.describe(), exit.pid);
        let [task_limit, init_limit] = [self.task_timeout, self.init_timeout]
            .map(|limit| show_duration(limit.unwrap_or_default()));
        let died = |when: &str| Kind::Crashed.error(format!("{worker} died {when}: {how}"));
        match (task, init) {
            (Some((tag, state)), _) if state.phase() == Some(Phase::Expired) => Kind::Timeout
                .error(format!(
                    "task {tag} ran for more than {task_limit}, so {worker} (pid {pid}) was killed"
                )),
            (Some((tag, _)), _) => died(&format!("in task {tag}")),
            (None, Some(Ok(()))) => died("while idle"),
            (None, Some(Err(error))) => error.clone().context(format!("init of {worker}")),
            (None, None) if self.workers[index].overdue => {
                Kind::Timeout.error(format!("init of {worker} took more than {init_limit}"))
            }
            (None, None) => died("in init"),
        }
    }

    fn count_failed_start(&mut self, index: usize, error: Error, killed: bool) {
        let worker = &mut self.workers[index];
        let (earlier, since) = worker.failed_starts.unwrap_or((0, Instant::now()));
        let starts = earlier + 1;
        worker.failed_starts = Some((starts, since));
        worker.due = Deadline::after(BACK_OFF * earlier);
        if self.shared.started.get().is_none() {
            self.shared.fail(error);
        } else if starts >= MAX_FAILED_STARTS && (!killed || since.elapsed() >= PATIENCE_WITH_KILLS)
        {
            let end = format!("the pool has ended after {starts} failed starts in a row");
            self.shared.fail(error.context(end));
        }
    }

    /// Kills the workers whose tasks are overdue, and returns when the next one could be.
    fn expire_tasks(&self) -> Deadline {
        let Some(timeout) = self.task_timeout else {
            return Deadline::Never;
        };
        let control = self.shared.control();
        self.handle.ignoring_the_clock.store(true, Relaxed);
        fence(SeqCst);
        let (mut soonest, mut any_queued) = (None::<Duration>, false);
        for slot in control.slots.iter() {
            let state = State(slot.state.load(Acquire));
            let index = state.worker() as usize;
            let left = match (state.phase(), control.statuses.get(index)) {
                (Some(Phase::Queued), _) => {
                    any_queued = true;
                    timeout
                }
                (Some(Phase::Running), Some(status)) => {
                    let age =
                        Instant::now().as_nanos().saturating_sub(status.task_started.load(Relaxed));
                    timeout.saturating_sub(Duration::from_nanos(age))
                }
                _ => continue,
            };
            // Once the state has changed, the worker cannot move on to a task that is not to blame.
            if left.is_zero() && state.advance(&slot.state, state.with(Phase::Expired)) {
                self.workers[index].child.iter().for_each(Child::kill);
            }
            soonest = Some(soonest.map_or(left, |soonest| soonest.min(left)));
        }
        if soonest.is_some() {
            self.handle.ignoring_the_clock.store(false, Relaxed);
        }
        if any_queued {
            // The worker that was woken for it may be frozen.
            control.asleep().wake(usize::MAX);
        }
        Deadline::within(soonest)
    }
}
