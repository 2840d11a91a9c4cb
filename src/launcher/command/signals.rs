//! The signals that `pcoord run` takes, and how each reaches the job once.

use std::str::FromStr;
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::error::Doing;
use crate::launcher::Group;
use crate::launcher::machines::agent::is_warning;
use crate::launcher::mailbox::Task;
use crate::launcher::ranks::wrappers::is_stopping;
use crate::sys::clock::Instant;
use crate::text::quoted;
use crate::{Error, Kind, Result, sys};

pub const SUSPENDING: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];
const OTHERS: [Signal; 8] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, SIGCHLD];
/// One sender's signal that reaches both processes within this time is one signal.
const ECHO_TIME: Duration = Duration::from_secs(1);
/// A SIGINT this soon after the first signal is a copy from a program such as `timeout`, not a person's.
const COPY_TIME: Duration = Duration::from_millis(100);

/// Signals that the user wants to stop the job, as in "SIGTERM,SIGUSR1".
#[derive(Clone, Debug, Default)]
pub struct StopSignals(pub Vec<Signal>);

impl FromStr for StopSignals {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let can_stop = |signal: &Signal| is_stopping(*signal as i32) || is_warning(*signal as i32);
        let signal = |name: &str| {
            let full = format!("SIG{}", name.to_uppercase().trim_start_matches("SIG"));
            full.parse().ok().filter(can_stop).ok_or_else(|| {
                let all: Vec<_> = Signal::iterator().filter(can_stop).map(Signal::as_str).collect();
                Kind::Invalid.error(format!("{} is not one of {}", quoted(name), all.join(", ")))
            })
        };
        let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
        names.map(signal).collect::<Result<_>>().map(Self)
    }
}

/// Blocks them, so that they arrive on the descriptor. With SIGTTOU blocked, the supervisor can also
/// use the terminal from outside its foreground group.
pub fn listen(stop_signals: &[Signal]) -> Result<SignalFd> {
    // Under nohup a hang-up must stay harmless, and so must Ctrl-\ for a job in the background.
    let is_unwanted = |signal| {
        matches!(signal, SIGHUP | SIGQUIT | SIGTSTP) && sys::this_process::is_ignored(signal)
    };
    let taken: SigSet = SUSPENDING
        .into_iter()
        .chain(OTHERS)
        .chain(stop_signals.iter().copied())
        .filter(|it| !is_unwanted(*it))
        .collect();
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
        let stops = |signal| group.shared.config.stop_signals.iter().any(|it| *it as i32 == signal);
        match received.signal {
            signal if is_warning(signal) && !stops(signal) => drop(group.signal(signal)),
            libc::SIGWINCH => drop(group.shared.tasks.send(Task::Resized)),
            // The parent suspends the job.
            libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => {}
            libc::SIGINT if self.interrupted_at.is_some() => {
                if self.interrupted_at.is_some_and(|first| first.elapsed() >= COPY_TIME) {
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
