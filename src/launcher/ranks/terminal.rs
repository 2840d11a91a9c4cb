//! Job control for the ranks, as a shell does it for its jobs.
//!
//! Each rank has a process group of its own, so the kernel stops one that reads the terminal or sets
//! its modes. That rank is then lent the terminal, until it ends or is suspended.

use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgid, getppid, tcgetpgrp, tcsetpgrp};

use crate::sys::clock::Instant;
use crate::sys::procfs::{Process, Table};

/// The least time between two searches for a stop that we are not told of.
const SEARCH_PAUSE: Duration = Duration::from_millis(200);
/// On a host with many processes, the pause is this many times as long as a search.
const PAUSE_PER_SEARCH: u32 = 200;

/// The caller must have SIGTTOU blocked.
pub struct Terminal {
    /// The process group in which the user started the launcher.
    launcher: Pid,
    loan: Option<Loan>,
    /// `None` if no rank was given a terminal to read.
    search_at: Option<Instant>,
}

struct Loan {
    group: Pid,
    /// A debugger that is killed does not put these back.
    modes: Option<Termios>,
}

fn open() -> Option<File> {
    File::options().read(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open("/dev/tty").ok()
}

/// Whether the group has no process but descendants of this one.
fn is_ours(group: Pid) -> bool {
    let table = Table::default();
    let ours = table.descendants(std::process::id() as i32);
    let mut members = table.all().filter(|process| process.group == group.as_raw());
    members.all(|member| ours.iter().any(|process| process.pid == member.pid))
}

/// Gives the terminal back to the launcher's group, unless a shell has taken it meanwhile.
pub fn reclaim(launcher: Pid) -> Option<File> {
    let terminal = open()?;
    tcgetpgrp(&terminal).ok().filter(|holder| *holder != launcher && is_ours(*holder))?;
    tcsetpgrp(&terminal, launcher).ok().map(|()| terminal)
}

impl Terminal {
    pub fn new(launcher: Pid) -> Self {
        let search_at = std::io::stdin().is_terminal().then(|| Instant::now() + SEARCH_PAUSE);
        Self { launcher, loan: None, search_at }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.search_at
    }

    pub fn advance(&mut self) {
        let start = Instant::now();
        if self.search_at.is_some_and(|at| at <= start) {
            self.search();
            self.search_at = Some(start + SEARCH_PAUSE.max(start.elapsed() * PAUSE_PER_SEARCH));
        }
    }

    /// Only a parent is told of a stop. A wrapper such as `timeout` does not stop with its program,
    /// and inside a script it leads a group that has no child of ours.
    fn search(&mut self) {
        let supervisor = std::process::id() as i32;
        let job = Table::default().descendants(supervisor);
        let holder = open().and_then(|terminal| tcgetpgrp(terminal).ok()).map(Pid::as_raw);
        if !job.iter().any(|process| self.is_lent_to(process.group)) {
            self.take_back();
        }
        // Read afresh, since the whole job may have been suspended during the search.
        let is_stopped = |process: &Process| process.again().is_some_and(|now| now.state == 'T');
        for wrapper in job.iter().filter(|process| process.ignores(libc::SIGTTIN)) {
            let mut programs =
                job.iter().filter(|it| it.parent == wrapper.pid && it.group == wrapper.group);
            match (holder == Some(wrapper.group), is_stopped(wrapper)) {
                (true, true) if wrapper.parent != supervisor => {
                    self.answer_stop(wrapper.pid, libc::SIGTSTP)
                }
                (false, false) if programs.any(is_stopped) => {
                    self.answer_stop(wrapper.pid, libc::SIGTTIN)
                }
                _ => {}
            }
        }
    }

    /// Acts on the stop of a process of the job.
    pub fn answer_stop(&mut self, pid: i32, signal: i32) {
        let Ok(group) = getpgid(Some(Pid::from_raw(pid))) else { return };
        match Signal::try_from(signal) {
            // In the background, the whole job waits for `fg`, as any program would.
            Ok(signal @ (Signal::SIGTTIN | Signal::SIGTTOU)) => match self.lend(group) {
                Some(true) => _ = killpg(group, Signal::SIGCONT),
                Some(false) => self.suspend_launcher(signal),
                None => {}
            },
            // Ctrl-Z reached only the group that has the terminal.
            Ok(Signal::SIGTSTP) if self.is_lent_to(group.as_raw()) => {
                reclaim(self.launcher);
                self.suspend_launcher(Signal::SIGTSTP);
            }
            _ => {}
        }
    }

    fn suspend_launcher(&self, signal: Signal) {
        // A container has such groups. To `killpg`, 0 means our own group and 1 means every process.
        let _ = match self.launcher.as_raw() {
            0 | 1 => kill(getppid(), signal),
            _ => killpg(self.launcher, signal),
        };
    }

    /// False if the job is in the background.
    fn lend(&mut self, group: Pid) -> Option<bool> {
        let terminal = open()?;
        let holder = tcgetpgrp(&terminal).ok()?;
        if holder != self.launcher && !is_ours(holder) {
            return Some(false);
        }
        let modes = self.loan.take().map_or_else(|| tcgetattr(&terminal).ok(), |loan| loan.modes);
        self.loan = Some(Loan { group, modes });
        tcsetpgrp(&terminal, group).ok().map(|()| true)
    }

    pub fn is_lent_to(&self, group: i32) -> bool {
        self.loan.as_ref().is_some_and(|loan| loan.group.as_raw() == group)
    }

    pub fn end_loan(&mut self) {
        self.take_back();
        self.loan = None;
    }

    fn take_back(&self) {
        let Some(Loan { modes, .. }) = &self.loan else { return };
        if let Some((terminal, modes)) = reclaim(self.launcher).zip(modes.as_ref()) {
            let _ = tcsetattr(terminal, SetArg::TCSANOW, modes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.end_loan();
    }
}
