//! The signals that `pcoord run` takes, and how each reaches the job once.

use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::error::Doing;
use crate::launcher::Group;
use crate::launcher::mailbox::Task;
use crate::sys::clock::Instant;
use crate::{Result, sys};

pub const SUSPENDING: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];
const OTHERS: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH, SIGCHLD];
/// One sender's signal that reaches both processes within this time is one signal.
const ECHO_TIME: Duration = Duration::from_secs(1);
/// A SIGINT this soon after the first signal is a copy from a program such as `timeout`, not a person's.
const COPY_TIME: Duration = Duration::from_millis(100);

/// Blocks them, so that they arrive on the descriptor. With SIGTTOU blocked, the supervisor can also
/// use the terminal from outside its foreground group.
pub fn listen() -> Result<SignalFd> {
    // Under nohup, a hang-up must stay harmless.
    let is_unwanted =
        |signal| matches!(signal, SIGHUP | SIGTSTP) && sys::this_process::is_ignored(signal);
    let taken: SigSet =
        SUSPENDING.into_iter().chain(OTHERS).filter(|it| !is_unwanted(*it)).collect();
    // A write beyond `ulimit -f` is then an error like any other.
    (taken | SIGXFSZ).thread_block().doing("blocking signals")?;
    SignalFd::with_flags(&taken, SfdFlags::SFD_CLOEXEC).doing("opening a signalfd")
}

#[derive(Clone, Copy, PartialEq)]
pub struct Received {
    pub signal: i32,
    sender: u32,
}

impl Received {
    pub fn read(signals: &SignalFd) -> Option<Self> {
        let info = signals.read_signal().ok()??;
        Some(Self { signal: info.ssi_signo as i32, sender: info.ssi_pid })
    }

    /// The kernel has no pid.
    pub fn is_ctrl_c(self) -> bool {
        self.signal == libc::SIGINT && self.sender == 0
    }

    pub fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.sender) << 32 | self.signal as u64).to_ne_bytes()
    }

    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        let both = u64::from_ne_bytes(bytes);
        Self { signal: both as i32, sender: (both >> 32) as u32 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Parent,
    Direct,
}

#[derive(Default)]
pub struct Forwarder {
    /// Signals that may yet arrive by the other route.
    recent: Vec<(Received, Route, Instant)>,
    interrupted_at: Option<Instant>,
}

impl Forwarder {
    pub fn forward(&mut self, received: Received, route: Route, group: &Group) {
        self.recent.retain(|(.., at)| at.elapsed() < ECHO_TIME);
        if let Some(echoed) =
            self.recent.iter().position(|(seen, by, _)| *seen == received && *by != route)
        {
            self.recent.remove(echoed);
            return;
        }
        self.recent.push((received, route, Instant::now()));
        match received.signal {
            libc::SIGUSR1 | libc::SIGUSR2 => drop(group.signal(received.signal)),
            libc::SIGWINCH => drop(group.shared.tasks.send(Task::Resized)),
            // The parent suspends the job.
            libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => {}
            libc::SIGINT if let Some(first) = self.interrupted_at => {
                if first.elapsed() >= COPY_TIME {
                    group.interrupt(libc::SIGKILL, None);
                }
            }
            signal => {
                self.interrupted_at.get_or_insert_with(Instant::now);
                group.interrupt(signal, None);
            }
        }
    }
}
