//! Starting and stopping a pool's workers, in each mode.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::host::Spawner;
use super::options::{Mode, Options};
use super::pace;
use super::runner::{self, Runner};
use super::shared::Shared;
use super::shm::Memory;
use super::shm::control::Shape;
use super::shm::ring::{Phase, State};
use super::shm::sleep::ANY_TASK;
use super::supervisor::{self, SupervisorHandle};
use crate::process::protect_thread;
use crate::process::worker::Worker;
use crate::sys::sync::Mutex;
use crate::sys::thread::{self, Thread};
use crate::{Deadline, Error, Kind, Result, bail, text};

/// How long a thread that has no task, or that is told to give up its init, gets to end.
const THREAD_EXIT: Duration = Duration::from_millis(250);
const CLOSING_GRACE: Duration = Duration::from_secs(1);
/// How long killed processes get to disappear.
const PROCESS_EXIT: Duration = Duration::from_secs(10);

enum Execution {
    Threads,
    Inline(Mutex<Option<Runner>>),
    Processes(Arc<SupervisorHandle>),
}

pub struct Workers {
    pub shared: Arc<Shared>,
    execution: Execution,
    /// With processes, the first is the supervisor.
    threads: Mutex<Vec<Thread>>,
}

impl Workers {
    /// Returns once every worker's init has succeeded.
    pub fn start(options: &Options<'_>, shape: Shape, timeout: Option<Duration>) -> Result<Self> {
        let deadline = Deadline::within(timeout);
        let (memory, descriptors) = Memory::create(shape, options.config)?;
        // Half of the time is left for the inits.
        memory.prefer_huge_pages(Deadline::within(timeout.map(|timeout| timeout / 2)));
        let name = match &options.mode {
            Mode::Threads(worker) | Mode::Inline(worker) => worker.name(),
            Mode::Processes { worker, .. } => worker,
        };
        let shared = Arc::new(Shared::new(memory, name.to_owned()));
        let (execution, threads) = (Execution::Threads, Mutex::default());
        let mut workers = Self { shared: shared.clone(), execution, threads };
        let begun = match &options.mode {
            Mode::Threads(worker) => {
                (0..shape.workers).try_for_each(|index| workers.start_thread(index, worker))
            }
            Mode::Inline(worker) => {
                let runner = Runner::start(shared.memory.clone(), 0, &**worker);
                workers.execution = Execution::Inline(runner.into());
                Ok(())
            }
            Mode::Processes { worker, from_library } => {
                let spawner = Spawner::new(worker, *from_library, &options.env, descriptors)?;
                let (handle, supervise) = supervisor::prepare(shared, spawner, options, timeout);
                workers.execution = Execution::Processes(handle);
                workers.spawn("pcoord-pool", supervise)
            }
        };
        if let Err(error) = begun.and_then(|()| workers.await_inits(deadline)) {
            let _ = workers.shutdown(match workers.execution {
                Execution::Threads => deadline.at_least(THREAD_EXIT),
                _ => Deadline::after(Duration::ZERO),
            });
            return Err(error);
        }
        let _ = workers.shared.started.set(());
        Ok(workers)
    }

    fn start_thread(&self, index: usize, worker: &Arc<dyn Worker>) -> Result<()> {
        let (memory, worker) = (self.shared.memory.clone(), worker.clone());
        self.spawn(&self.shared.short_name(index), move || {
            if let Some(mut runner) = Runner::start(memory, index as u32, &*worker) {
                runner.serve();
            }
        })
    }

    /// Starts a thread that `shutdown` waits for.
    pub fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        let mut ended = self.shared.ended.lock();
        let number = ended.len();
        self.threads.lock().push(thread::spawn(name, move || {
            protect_thread();
            if let Err(bug) = thread::catch_panic(|| shared.serve(body)) {
                shared.fail(bug);
            }
            shared.ended.lock()[number] = true;
            shared.thread_ended.notify_all();
        })?);
        ended.push(false);
        Ok(())
    }

    fn await_inits(&self, deadline: Deadline) -> Result<()> {
        let control = self.shared.control();
        loop {
            let seen = control.owner_waker().listen(ANY_TASK);
            let mut late = Vec::new();
            for index in 0..control.shape.workers {
                match runner::init_outcome(control, index) {
                    Some(outcome) => outcome.map_err(|error| {
                        error.context(format!("init of {}", self.shared.describe(index)))
                    })?,
                    None => late.push(index as u32),
                }
            }
            if let Some(error) = self.shared.failure() {
                return Err(error.clone());
            }
            if late.is_empty() {
                return Ok(());
            }
            if deadline.expired() {
                let late = text::numbered("worker", late);
                bail!(Timeout, "init had not returned in {late} of {}", self.shared.shown);
            }
            control.owner_waker().wait(seen, deadline);
        }
    }

    pub fn is_inline(&self) -> bool {
        matches!(self.execution, Execution::Inline(_))
    }

    /// In inline mode, runs a waiting task here, unless another thread is running one.
    pub fn run_inline(&self) -> bool {
        let Execution::Inline(runner) = &self.execution else {
            return false;
        };
        let ran = runner.try_lock().is_some_and(|mut runner| {
            runner.as_mut().is_some_and(|runner| {
                self.shared.serve(|| runner.run_one()).then(|| runner.end_streak()).is_some()
            })
        });
        if ran {
            // Whoever found the runner taken can have it now.
            self.shared.control().owner_waker().announce(ANY_TASK);
        }
        ran
    }

    /// Finds workers for `count` tasks that have just been published.
    #[inline]
    pub fn announce(&self, count: usize) {
        let control = self.shared.control();
        control.asleep().wake(count);
        match &self.execution {
            Execution::Inline(_) => return control.owner_waker().announce(ANY_TASK),
            Execution::Processes(handle) => handle.watch_the_clock(),
            Execution::Threads => {}
        }
        if control.owner_waker().has_listener() {
            pace::end_naps(control);
        }
    }

    /// Stops the workers. TIMEOUT if a thread outlasts the grace.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.shared.stop();
        if let Execution::Processes(handle) = &self.execution {
            handle.kill_at(grace);
        }
        if self.shared.is_served_by_this_thread() {
            return Ok(());
        }
        match &self.execution {
            Execution::Processes(_) if !self.await_threads(1, grace.extended(PROCESS_EXIT)) => {
                bail!(Timeout, "a killed worker of {} is stuck in the kernel", self.shared.shown);
            }
            Execution::Inline(runner) => {
                let mut runner =
                    runner.try_lock_until(grace).ok_or_else(|| self.still_running())?;
                self.shared.serve(|| *runner = None);
            }
            _ => {}
        }
        let in_a_task =
            matches!(self.execution, Execution::Threads) && !self.busy_workers().is_empty();
        let deadline = if in_a_task { grace } else { grace.at_least(THREAD_EXIT) };
        if !self.await_threads(usize::MAX, deadline) {
            return Err(self.still_running());
        }
        self.threads.lock().drain(..).for_each(Thread::join);
        Ok(())
    }

    /// Waits for the first `count` threads to end. False if the deadline passed first.
    fn await_threads(&self, count: usize, deadline: Deadline) -> bool {
        let mut ended = self.shared.ended.lock();
        let all_have = |ended: &[bool]| ended.iter().take(count).all(|&has| has);
        while !all_have(&ended) && deadline.wait(&self.shared.thread_ended, &mut ended) {}
        all_have(&ended)
    }

    /// Shuts down, and waits for this process's callbacks however long they take.
    pub fn close(&self) {
        if self.shutdown(Deadline::after(CLOSING_GRACE)).is_ok() {
            return;
        }
        match &self.execution {
            // The supervisor is left to reap a stuck process, since it runs no callback.
            Execution::Processes(_) if !self.await_threads(1, Deadline::EXPIRED) => {
                self.threads.lock().drain(..).skip(1).for_each(Thread::join);
            }
            _ => drop(self.shutdown(Deadline::Never)),
        }
    }

    fn busy_workers(&self) -> Vec<u32> {
        let slots = &self.shared.control().slots;
        let states = slots.iter().map(|slot| State(slot.state.load(Relaxed)));
        let running = states.filter(|state| state.phase() == Some(Phase::Running));
        let mut busy: Vec<_> = running.map(State::worker).collect();
        busy.sort_unstable();
        busy
    }

    fn still_running(&self) -> Error {
        let (busy, name) = (self.busy_workers(), &self.shared.shown);
        let workers = text::numbered("worker", busy.iter().copied());
        Kind::Timeout.error(match busy[..] {
            [] => format!("a callback of {name} had not returned when the grace ended"),
            _ => format!("a task had not returned in {workers} of {name} when the grace ended"),
        })
    }
}
