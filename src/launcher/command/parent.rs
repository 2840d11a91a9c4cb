//! The process that the user started. It passes signals to the supervisor, suspends the job, and
//! kills what is left if the supervisor dies.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgrp};

use super::signals::{Received, SUSPENDING};
use crate::launcher::ranks::wrappers::is_stopping;
use crate::launcher::ranks::{orphans, terminal};
use crate::process::signal_name;
use crate::sys::job_clock::JobClock;
use crate::sys::procfs::{Process, Table};
use crate::{Result, bail};

/// More searches than this find only what a process that we may not stop keeps starting.
const MOST_SEARCHES: usize = 16;

pub struct Parent {
    pub supervisor: Pid,
    pub to_supervisor: File,
    /// Children that are not the job's, left by a shell that ran `helper & exec pcoord run`.
    pub inherited: Vec<Pid>,
    pub clock: JobClock,
}

impl Parent {
    /// Returns the supervisor's exit code.
    pub fn run(mut self, signals: &SignalFd) -> Result<i32> {
        let (mut is_ending, mut saw_ctrl_c) = (false, false);
        loop {
            let Some(received) = Received::read(signals) else { continue };
            match Signal::try_from(received.signal) {
                Ok(Signal::SIGCHLD) => {
                    if let Some(code) = self.reap()? {
                        // A shell ends its loop or script only if we die of it.
                        if saw_ctrl_c && code == 128 + libc::SIGINT {
                            let _ = raise(Signal::SIGINT);
                            let _ = SigSet::from(Signal::SIGINT).thread_unblock();
                        }
                        return Ok(code);
                    }
                }
                // Nobody would resume a job that was told to end in the background.
                Ok(Signal::SIGTTIN | Signal::SIGTTOU) if is_ending => {}
                Ok(signal) if SUSPENDING.contains(&signal) => self.suspend(signal),
                _ => {
                    is_ending |= is_stopping(received.signal);
                    saw_ctrl_c |= received.is_ctrl_c();
                    let _ = self.to_supervisor.write_all(&received.to_bytes());
                }
            }
        }
    }

    /// As pid 1 of a container we inherit orphans too.
    fn reap(&self) -> Result<Option<i32>> {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) | Err(_) => return Ok(None),
                Ok(WaitStatus::Exited(pid, code)) if pid == self.supervisor => {
                    orphans::kill_all_but(&self.inherited);
                    return Ok(Some(code));
                }
                Ok(WaitStatus::Signaled(pid, signal, _)) if pid == self.supervisor => {
                    orphans::kill_all_but(&self.inherited);
                    terminal::reclaim(getpgrp());
                    let signal = signal_name(signal as i32);
                    bail!(
                        Crashed,
                        "the supervisor (pid {pid}) was killed by {signal}, and so were the ranks"
                    );
                }
                Ok(_) => {}
            }
        }
    }

    /// Stops every process of the job and then this one, and resumes them when this one is resumed.
    fn suspend(&self, signal: Signal) {
        // It is blocked, so it waits, and a SIGCONT that comes meanwhile cancels it.
        let _ = raise(signal);
        let stopped = self.stop_job();
        self.clock.stand_still_during(|| {
            let _ = SigSet::from(signal).thread_unblock();
            let _ = SigSet::from(signal).thread_block();
            // With no shell above us the kernel does not stop us, and the rank will ask again at once.
            if signal != Signal::SIGTSTP {
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        // Children first, so that no parent sees one that is still stopped.
        // Then parents first: a program that asked for the terminal while its wrapper was stopped must
        // ask again, since only the wrapper's stop is seen.
        let order = stopped.iter().rev().chain(&stopped);
        order.for_each(|process| process.signal(libc::SIGCONT));
    }

    /// Searches again until there is nobody new, since any of them may have been starting a child.
    fn stop_job(&self) -> Vec<Process> {
        let mut stopped: Vec<Process> = Vec::new();
        for _ in 0..MOST_SEARCHES {
            let (table, supervisor) = (Table::default(), self.supervisor.as_raw());
            let job = Process::read(supervisor).into_iter().chain(table.descendants(supervisor));
            let new: Vec<_> =
                job.filter(|it| stopped.iter().all(|old| old.pid != it.pid)).collect();
            if new.is_empty() {
                break;
            }
            new.iter().for_each(|process| process.signal(libc::SIGSTOP));
            stopped.extend(new);
        }
        stopped
    }
}
