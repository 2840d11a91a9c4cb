//! The owner of a child and its process group.

use std::fs;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{Pid, getpgid};

use super::monitor::Entry;
use super::run_once::Exchange;
use super::watch::first_to_end;
use super::{Exit, ExitWatch, Stream};
use crate::error::Doing;
use crate::sys::fork::ProcessLocal;
use crate::sys::process::lifeline::Lifeline;
use crate::sys::process::wait;
use crate::sys::procfs::{self, Process};
use crate::sys::sync::Mutex;
use crate::text::printable;
use crate::{Deadline, Result, bail};

/// SIGKILL does not end a process that is stuck inside a driver or a file system.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
const CLOSING_GRACE: Duration = Duration::from_secs(1);
const LAST_SIGNAL: i32 = 64;

/// Dropping it kills the child's process group, and waits until the child is reaped.
pub struct Child {
    pub(super) watch: ExitWatch,
    pub(super) entry: ProcessLocal<Entry>,
    pub(super) lifeline: Lifeline,
    pub(super) pipes: Mutex<[Option<OwnedFd>; 3]>,
    pub(super) exchange: Mutex<Option<Exchange>>,
}

impl Child {
    pub fn watch(&self) -> ExitWatch {
        self.watch.clone()
    }

    /// Our end of a `Pipe` or `Pty`, the first time that it is asked for.
    pub fn take_pipe(&self, stream: Stream) -> Option<OwnedFd> {
        self.pipes.lock()[stream as usize].take()
    }

    /// The output of a worker that has succeeded, the first time that it is asked for.
    pub fn take_output(&self) -> Result<Vec<u8>> {
        let mut exchange = self.exchange.lock();
        match (&*exchange, self.exit()) {
            (Some(unread), Some(exit)) if exit.success() => {
                unread.output().inspect(|_| *exchange = None)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// A fork of the host has a copy of the handle, but neither the child nor the monitor.
    pub fn check_owner(&self) -> Result<()> {
        self.entry.get().map(drop)
    }

    /// Also lets the child's forwarded stderr reach ours.
    pub fn join(&self, deadline: Deadline) -> Result<Arc<Exit>> {
        let entry = self.entry.get()?;
        let Some(exit) = self.wait(deadline) else {
            let state = match Process::read(self.pid()).map(|it| (it.state, it.threads)) {
                Some(('T' | 't', _)) => "has been stopped by a signal",
                Some(('Z', 1)) if is_traced(self.pid()) => "has ended, but a debugger holds it",
                _ => "is still running",
            };
            bail!(Timeout, "{} (pid {}) {state}", printable(self.name()), self.pid());
        };
        entry.flush(deadline);
        Ok(exit)
    }

    /// To the child alone. Does nothing once it has ended.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.check_signal(signal)?;
        let sent =
            self.signal_with(signal, |pidfd| wait::signal_process(self.pid(), pidfd, signal));
        sent.unwrap_or(Ok(()))
    }

    /// To the child and its descendants, also after the child itself has ended.
    pub fn signal_group(&self, signal: i32) -> Result<()> {
        self.check_signal(signal)?;
        let pid = self.pid();
        let to_group = || match self.group_exists() {
            true => wait::signal_group(pid, signal).map(drop),
            false => Ok(()),
        };
        let sent = self.signal_with(signal, |pidfd| {
            if getpgid(Some(Pid::from_raw(pid))).is_ok_and(|group| group.as_raw() != pid) {
                wait::signal_process(pid, pidfd, signal)?;
            }
            to_group()
        });
        sent.unwrap_or_else(|| to_group().doing(format_args!("signalling process group {pid}")))
    }

    fn check_signal(&self, signal: i32) -> Result<()> {
        if !(1..=LAST_SIGNAL).contains(&signal) {
            bail!(Invalid, "signal is {signal}; it must be from 1 to {LAST_SIGNAL}");
        }
        self.check_owner()
    }

    /// SIGKILL to the group, without waiting.
    pub fn kill(&self) {
        let _ = self.signal_group(libc::SIGKILL);
    }

    /// SIGTERM to the group, and SIGKILL to whatever is left of it after `grace`.
    pub fn shutdown(&self, grace: Deadline) -> Result<()> {
        self.check_owner()?;
        if self.exit().is_some() && !self.group_is_alive() {
            return Ok(());
        }
        self.announce_stop();
        self.signal_group(libc::SIGTERM)?;
        self.signal_group(libc::SIGCONT)?;
        if self.wait_for_group(grace) {
            return Ok(());
        }
        self.kill();
        if !self.wait_for_group(Deadline::after(KILL_PATIENCE)) {
            let (name, pid, seconds) =
                (printable(self.name()), self.pid(), KILL_PATIENCE.as_secs());
            bail!(
                Timeout,
                "{name} (pid {pid}) or a descendant has outlived SIGKILL by {seconds} s: it is stuck \
                 in the kernel, such as in a device driver or a network file system, or a debugger \
                 holds it"
            );
        }
        Ok(())
    }

    /// Shuts down with the usual grace.
    pub fn close(self) -> Result<()> {
        self.shutdown(Deadline::after(CLOSING_GRACE))
    }

    /// Descendants are not ours to wait for, so they are polled.
    fn wait_for_group(&self, deadline: Deadline) -> bool {
        if self.wait(deadline).is_none() {
            return false;
        }
        let mut pause = Duration::from_micros(500);
        while self.group_is_alive() {
            if deadline.expired() {
                return false;
            }
            std::thread::sleep(deadline.remaining().map_or(pause, |left| left.min(pause)));
            pause = (pause * 2).min(Duration::from_millis(50));
        }
        true
    }

    /// The lifeline alone would take a recycled number for the group, before Linux 5.11.
    fn group_exists(&self) -> bool {
        !self.left_no_group() && self.lifeline.group_exists()
    }

    /// Whether its group has a member, dead or alive.
    pub fn has_group(&self) -> bool {
        self.group_exists() && wait::signal_group(self.pid(), 0).unwrap_or(false)
    }

    /// Zombies do not count: in a container, often nobody reaps them.
    pub fn group_is_alive(&self) -> bool {
        let is_member =
            |&pid: &i32| getpgid(Some(Pid::from_raw(pid))) == Ok(Pid::from_raw(self.pid()));
        let has_live_member =
            || procfs::pids().filter(is_member).filter_map(Process::read).any(|it| it.is_alive());
        self.has_group() && (has_live_member() || procfs::pids().next().is_none())
    }
}

/// The index of the child that ended first. `None` if every entry is.
pub fn wait_any(children: &[Option<&Child>], deadline: Deadline) -> Result<Option<usize>> {
    children.iter().flatten().try_for_each(|child| child.check_owner())?;
    let watches: Vec<_> = children.iter().map(|&child| Some(&child?.watch)).collect();
    match watches.iter().flatten().count() {
        0 => Ok(None),
        count => match first_to_end(&watches, deadline) {
            None => bail!(Timeout, "none of the {count} processes has ended"),
            first => Ok(first),
        },
    }
}

fn is_traced(pid: i32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let mut lines = status.split(|&byte| byte == b'\n');
    lines.find_map(|line| line.strip_prefix(b"TracerPid:\t")).is_some_and(|tracer| tracer != b"0")
}

impl Deref for Child {
    type Target = ExitWatch;

    fn deref(&self) -> &ExitWatch {
        &self.watch
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(entry) = self.entry.here() else { return };
        self.kill();
        self.wait(Deadline::after(KILL_PATIENCE));
        self.await_release();
        entry.close_stderr();
        entry.flush(Deadline::Never);
    }
}
