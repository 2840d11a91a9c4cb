//! How a child ended, and the words for it.

use std::fmt::Write;

use nix::sys::signal::Signal;

use super::{Ending, Stack};
use crate::text::{last_lines, printable};
use crate::{Kind, Result};

/// When a child that links pcoord got into trouble, in `CLOCK_MONOTONIC` nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeline {
    /// The first of `pcoord_fail`, a fatal signal and an `exit` with a code other than 0.
    pub failed_at: Option<u64>,
    /// The latest news, before that, of a lost rank or of the loss of the job's store.
    pub peer_lost_at: Option<u64>,
}

/// The texts are the child's own: pass them through `text::printable` for a terminal.
#[derive(Clone, Debug, Default)]
pub struct Exit {
    pub name: String,
    pub pid: i32,
    pub ending: Ending,
    pub message: String,
    pub stack: Stack,
    pub stderr_tail: String,
    pub out_of_memory: bool,
    pub timeline: Timeline,
    /// When this process saw it end. Children are seen in the order in which they ended.
    pub ended_at: u64,
}

impl Exit {
    pub fn success(&self) -> bool {
        self.ending == Ending::Code(0)
    }

    pub fn code(&self) -> Option<i32> {
        if let Ending::Code(code) = self.ending { Some(code) } else { None }
    }

    pub fn signal(&self) -> Option<i32> {
        if let Ending::Signal(signal) = self.ending { Some(signal) } else { None }
    }

    /// What completes "the child ...", such as "exited with code 3: no such file".
    pub fn summary(&self) -> String {
        let mut summary = match self.ending {
            Ending::Code(code) => format!("exited with code {code}"),
            Ending::Signal(signal) => {
                format!("was killed by {}{}", signal_name(signal), meaning(signal))
            }
            Ending::Unknown => {
                "ended with an unknown status, because this program ignores SIGCHLD or reaps \
                 children itself"
                    .to_owned()
            }
        };
        if self.out_of_memory {
            summary += ", probably from the kernel's out-of-memory killer";
        }
        if !self.message.is_empty() {
            let _ = write!(summary, ": {}", printable(&self.message));
        }
        summary
    }

    /// The summary, then the stack and the last lines of stderr, where there are any.
    pub fn describe(&self) -> String {
        let mut text = format!("{} (pid {}) {}", printable(&self.name), self.pid, self.summary());
        let stack: Vec<&str> = self.stack.text().lines().collect();
        for (heading, lines) in [("stack", stack), ("end of stderr", last_lines(&self.stderr_tail))]
        {
            if !lines.is_empty() {
                let _ = write!(text, "\n{heading}:");
            }
            for line in lines {
                let _ = write!(text, "\n  {}", printable(line));
            }
        }
        text
    }

    pub fn result(&self) -> Result<()> {
        match self.ending {
            Ending::Code(0) if self.message.is_empty() => Ok(()),
            Ending::Code(0) => {
                let Self { name, pid, .. } = self;
                log::warn!("{name} (pid {pid}) reported a failure, but {}", self.summary());
                Ok(())
            }
            Ending::Code(_) => Err(Kind::Failed.error(self.describe())),
            Ending::Signal(_) | Ending::Unknown => Err(Kind::Crashed.error(self.describe())),
        }
    }
}

/// "SIGSEGV", or "signal 40" for one without a name.
pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |known| known.to_string())
}

fn meaning(signal: i32) -> &'static str {
    match signal {
        libc::SIGSEGV => " (segmentation fault)",
        libc::SIGBUS => " (bus error)",
        libc::SIGILL => " (illegal instruction)",
        libc::SIGFPE => " (arithmetic error)",
        libc::SIGABRT => " (aborted)",
        libc::SIGPIPE => " (broken pipe)",
        libc::SIGSYS => " (forbidden system call)",
        libc::SIGXCPU => " (CPU time limit)",
        libc::SIGXFSZ => " (file size limit)",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(ending: Ending) -> Exit {
        Exit { name: "sim".into(), pid: 7, ending, ..Exit::default() }
    }

    #[test]
    fn a_childs_text_stays_text() {
        let exit = Exit {
            message: "bad\x1b[2J".into(),
            stderr_tail: "10%\r90%\r\nlast\n".into(),
            ..exit(Ending::Code(3))
        };
        let expected =
            "sim (pid 7) exited with code 3: bad\\u{1b}[2J\nend of stderr:\n  90%\n  last";
        assert_eq!(exit.result(), Err(Kind::Failed.error(expected)));
    }

    #[test]
    fn the_out_of_memory_killer_is_named() {
        let exit = Exit { out_of_memory: true, ..exit(Ending::Signal(libc::SIGKILL)) };
        assert!(exit.summary().contains("SIGKILL") && exit.summary().contains("out-of-memory"));
    }

    #[test]
    fn an_unknown_status_is_not_success() {
        assert_eq!(exit(Ending::Unknown).result().unwrap_err().kind, Kind::Crashed);
    }
}
