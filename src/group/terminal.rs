//! Job control for the ranks, as a shell does it for its jobs.
//!
//! Each rank has a process group of its own, so the kernel stops one that reads the terminal or sets
//! its modes. That rank is then lent the terminal, until it ends or is suspended.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::signal::{Signal, killpg};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgid, tcgetpgrp, tcsetpgrp};

use crate::sys::procfs::Table;

/// The caller must have SIGTTOU blocked.
pub struct Terminal {
    /// The process group in which the user started the launcher.
    launcher: Pid,
    loan: Option<Loan>,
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
        Self { launcher, loan: None }
    }

    /// Answers the stop of a child of ours.
    pub fn child_stopped(&mut self, pid: i32, signal: i32) {
        let Ok(group) = getpgid(Some(Pid::from_raw(pid))) else { return };
        match Signal::try_from(signal) {
            // In the background, the whole job waits for `fg`, as any program would.
            Ok(signal @ (Signal::SIGTTIN | Signal::SIGTTOU)) => match self.lend(group) {
                Some(true) => _ = killpg(group, Signal::SIGCONT),
                Some(false) => _ = killpg(self.launcher, signal),
                None => {}
            },
            // Ctrl-Z reached only the group that has the terminal.
            Ok(Signal::SIGTSTP) if self.is_lent_to(group.as_raw()) => {
                reclaim(self.launcher);
                let _ = killpg(self.launcher, Signal::SIGTSTP);
            }
            _ => {}
        }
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
        let Some(Loan { modes, .. }) = self.loan.take() else { return };
        if let Some((terminal, modes)) = reclaim(self.launcher).zip(modes) {
            let _ = tcsetattr(terminal, SetArg::TCSANOW, &modes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.end_loan();
    }
}
