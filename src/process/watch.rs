//! What is known about one child, shared by its owner, its watchers and the monitor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use once_cell::sync::OnceCell;

use super::activity::Activity;
use super::report::Report;
use super::{Ending, Exit, Tail, Timeline, monotonic_ns, oom};
use crate::error::Doing;
use crate::sys::event::Event;
use crate::sys::global::PerProcess;
use crate::sys::process::wait;
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Result};

type Callback = Box<dyn FnOnce(&Arc<Exit>) + Send>;

/// Notified whenever any child ends.
static ANY_EXIT: PerProcess<(Mutex<()>, Condvar)> = PerProcess::new();

#[derive(Default)]
struct Running {
    pidfd: Option<OwnedFd>,
    report: Report,
    oom_baseline: oom::Baseline,
    killed: bool,
    callbacks: Vec<Callback>,
}

#[derive(Default)]
struct Shared {
    pid: i32,
    name: String,
    /// Held across the reaping, so that no signal can go to a recycled pid.
    running: Mutex<Option<Running>>,
    exit: OnceLock<Arc<Exit>>,
    activity: OnceLock<Activity>,
    ended: Condvar,
    event: OnceCell<Event>,
    /// Held while the pidfd and the page are freed, which waiters are not kept for.
    releasing: Mutex<()>,
    /// Nothing was left of its process group when it was reaped, so the number may be another's.
    left_no_group: AtomicBool,
}

/// Observes a child without owning it.
#[derive(Clone)]
pub struct ExitWatch(Arc<Shared>);

impl ExitWatch {
    pub(super) fn new(name: String, pid: i32, pidfd: Option<OwnedFd>, report: Report) -> Self {
        let oom_baseline = oom::Baseline::now();
        let running = Some(Running { pidfd, report, oom_baseline, ..Running::default() }).into();
        Self(Arc::new(Shared { pid, name, running, ..Shared::default() }))
    }

    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Present once the child has been reaped.
    pub fn exit(&self) -> Option<Arc<Exit>> {
        self.0.exit.get().cloned()
    }

    pub fn wait(&self, deadline: Deadline) -> Option<Arc<Exit>> {
        let mut running = self.0.running.lock();
        while running.is_some() && deadline.wait(&self.0.ended, &mut running) {}
        self.exit()
    }

    /// Runs `callback` on the monitor's thread, or at once if the child has ended. It must be brief:
    /// it may not wait for a running child, nor for a lock that is held while a `Child` is dropped.
    pub fn on_exit(&self, callback: impl FnOnce(&Arc<Exit>) + Send + 'static) {
        if let Some(running) = &mut *self.0.running.lock() {
            return running.callbacks.push(Box::new(callback));
        }
        self.0.exit.get().map(callback);
    }

    /// Readable for good once the child has ended.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let running = self.0.running.lock();
        let event = self.0.event.get_or_try_init(Event::new)?;
        if running.is_none() {
            event.set();
        }
        Ok(event.as_fd())
    }

    /// Also while the child runs.
    pub fn timeline(&self) -> Timeline {
        match &mut *self.0.running.lock() {
            Some(running) => running.report.timeline(),
            None => self.0.exit.get().map(|exit| exit.timeline).unwrap_or_default(),
        }
    }

    /// Of a rank that has joined its job, also once it has ended.
    pub fn activity(&self) -> Option<&Activity> {
        if self.0.activity.get().is_none()
            && let Some(running) = &mut *self.0.running.lock()
        {
            self.keep_activity(&mut running.report);
        }
        self.0.activity.get()
    }

    fn keep_activity(&self, report: &mut Report) {
        report.activity().map(|activity| self.0.activity.set(activity));
    }

    /// For a child that has ended: returns once its pidfd is closed and its page unmapped.
    pub(super) fn await_release(&self) {
        drop(self.0.releasing.lock());
    }

    pub(super) fn left_no_group(&self) -> bool {
        self.0.left_no_group.load(Relaxed)
    }

    pub(super) fn announce_stop(&self) {
        if let Some(running) = &*self.0.running.lock() {
            running.report.announce_stop();
        }
    }

    pub(super) fn with_pidfd<T>(&self, use_it: impl FnOnce(BorrowedFd) -> T) -> Option<T> {
        Some(use_it(self.0.running.lock().as_ref()?.pidfd.as_ref()?.as_fd()))
    }

    /// Calls `send` with the pidfd, unless the child has been reaped.
    pub(super) fn signal_with(
        &self,
        signal: i32,
        send: impl FnOnce(Option<BorrowedFd>) -> std::io::Result<()>,
    ) -> Option<Result<()>> {
        let mut running = self.0.running.lock();
        let running = running.as_mut()?;
        running.killed |= signal == libc::SIGKILL;
        let sent = send(running.pidfd.as_ref().map(AsFd::as_fd));
        Some(sent.doing(format_args!("signalling pid {}", self.pid())))
    }

    /// Reaps a child that has ended, calls `reaped`, and tells everyone.
    pub(super) fn finish(&self, stderr: &Tail, reaped: impl FnOnce()) {
        let ended_at = monotonic_ns();
        let mut guard = self.0.running.lock();
        let Some(Running { pidfd, mut report, oom_baseline, killed, callbacks }) = guard.take()
        else {
            return;
        };
        let status = wait::reap(self.pid(), pidfd.as_ref().map(AsFd::as_fd));
        reaped();
        let reported = report.read(status);
        self.keep_activity(&mut report);
        let killed_by_another = reported.ending == Ending::Signal(libc::SIGKILL) && !killed;
        let exit = Exit {
            name: self.0.name.clone(),
            pid: self.pid(),
            stderr_tail: stderr.text(),
            out_of_memory: killed_by_another && oom_baseline.was_exceeded(),
            ended_at,
            ..reported
        };
        let releasing = self.0.releasing.lock();
        let exit = self.0.exit.get_or_init(|| Arc::new(exit));
        self.0.event.get().map(Event::set);
        drop(guard);

        self.0.ended.notify_all();
        let (lock, any_exit) = ANY_EXIT.get();
        drop(lock.lock());
        any_exit.notify_all();
        self.0.left_no_group.store(matches!(wait::signal_group(self.pid(), 0), Ok(false)), Relaxed);
        drop((pidfd, report));
        drop(releasing);
        callbacks.into_iter().for_each(|callback| callback(exit));
    }
}

/// The index of the child that ended first, or `None` if none has by the deadline.
pub(super) fn first_to_end(watches: &[Option<&ExitWatch>], deadline: Deadline) -> Option<usize> {
    let first_ended = || {
        let times = watches.iter().map(|&watch| Some(watch?.0.exit.get()?.ended_at));
        times.enumerate().filter_map(|(index, time)| Some((time?, index))).min()
    };
    let (lock, any_exit) = ANY_EXIT.get();
    let mut guard = lock.lock();
    while first_ended().is_none() && deadline.wait(any_exit, &mut guard) {}
    first_ended().map(|(_, index)| index)
}
