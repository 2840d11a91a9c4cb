//! `pcoord run`: a group in a process of its own.
//!
//! It is two processes, both subreapers. The keeper is the one that the user started; its child is
//! the supervisor, in another process group. Whichever survives the other kills all that is left,
//! so not even a descendant that called `setsid` outlives a SIGKILL.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, pipe2, setpgid};

use super::mailbox::Input;
use super::report::Report;
use super::status::Window;
use super::{Config, Group, Target, strays};
use crate::error::Doing;
use crate::process::{reap_orphans, signal_name};
use crate::sys::clock::Instant;
use crate::text::quoted;
use crate::{Deadline, Result, bail, sys};

const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
const PASSING: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
/// One sender's signal that reaches both processes within this time is one signal.
const ECHO_TIME: Duration = Duration::from_secs(1);

/// Runs the job and returns the exit code, in both processes. No thread may have been started.
pub fn run(config: Config, report_path: Option<PathBuf>) -> Result<i32> {
    let config = Config { owns_process: true, ..config };
    config.check()?;
    let report_file = report_path.as_deref().map(create_report).transpose()?;
    sys::group::keep_exit_statuses();
    // Under nohup, a hang-up must stay harmless.
    let wanted = |signal: &Signal| *signal != Signal::SIGHUP || !sys::group::is_ignored(*signal);
    let handled: SigSet =
        STOPPING.into_iter().chain(PASSING).filter(wanted).chain([Signal::SIGCHLD]).collect();
    // The supervisor writes to the terminal from outside its foreground group.
    (handled | Signal::SIGTTOU).thread_block().doing("blocking signals")?;
    let signals =
        SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC).doing("opening a signalfd")?;
    let (from_keeper, to_supervisor) = pipe2(OFlag::O_CLOEXEC).doing("creating a pipe")?;
    let keeper = getpid();
    // A shell that ran `helper & exec pcoord run` has left us children that are not ours to kill.
    let inherited = strays::existing();
    become_subreaper()?;
    if let Some(supervisor) = sys::group::fork_alone()? {
        drop(from_keeper);
        return keep(supervisor, &signals, to_supervisor.into(), &inherited);
    }
    drop(to_supervisor);
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).doing("leaving the process group")?;
    become_subreaper()?;
    grow_descriptor_table(&signals, make_room_for(config.ranks, config.ranks));
    let report = supervise(config, keeper, &signals, from_keeper.into())?;
    if let Some((mut file, path)) = report_file.zip(report_path) {
        writeln!(file, "{}", report.json())
            .doing(format_args!("writing the report {}", shown(&path)))?;
    }
    Ok(report.exit_code)
}

/// Before the job starts, so that a bad path costs no run and no earlier report is taken for this one.
fn create_report(path: &Path) -> Result<File> {
    File::create(path).doing(format_args!("creating the report {}", shown(path)))
}

fn shown(path: &Path) -> String {
    quoted(path.as_os_str().as_encoded_bytes())
}

fn become_subreaper() -> Result<()> {
    nix::sys::prctl::set_child_subreaper(true).doing("becoming a subreaper")
}

/// Raises the descriptor limit only if the job needs it, since the ranks inherit it.
/// Returns a generous estimate of the need.
pub(super) fn make_room_for(local_ranks: u32, connections: u32) -> u64 {
    let needed = 512 + 12 * u64::from(local_ranks) + 4 * u64::from(connections);
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < needed
    {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, needed.min(hard), hard);
    }
    needed
}

/// Once a process has threads, each doubling of the table stalls it for an RCU grace period.
fn grow_descriptor_table(any: impl AsFd, size: u64) {
    if let Ok(high) = fcntl(any, FcntlArg::F_DUPFD_CLOEXEC(size as i32 - 1)) {
        let _ = nix::unistd::close(high);
    }
}

fn keep(supervisor: Pid, signals: &SignalFd, mut pipe: File, inherited: &[Pid]) -> Result<i32> {
    loop {
        let Some(arrival) = Arrival::read(signals) else { continue };
        if arrival.signal != libc::SIGCHLD {
            let _ = pipe.write_all(&arrival.to_bytes());
            continue;
        }
        // As pid 1 of a container we inherit orphans too.
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            match status {
                WaitStatus::StillAlive => break,
                WaitStatus::Exited(pid, code) if pid == supervisor => {
                    strays::kill_all_but(inherited);
                    return Ok(code);
                }
                WaitStatus::Signaled(pid, signal, _) if pid == supervisor => {
                    strays::kill_all_but(inherited);
                    let signal = signal_name(signal as i32);
                    bail!(
                        Crashed,
                        "the supervisor (pid {pid}) was killed by {signal}, and so were the ranks"
                    );
                }
                _ => {}
            }
        }
    }
}

fn supervise(config: Config, keeper: Pid, signals: &SignalFd, mut pipe: File) -> Result<Report> {
    let command = match &config.target {
        Target::Program(argv) => {
            argv.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
        }
        Target::Worker { name, .. } => name.clone(),
    };
    let group = Group::start(config)?;
    let window = Window::open(keeper.as_raw(), command)?;
    let mut forwarder = Forwarder::default();
    loop {
        let sources = [group.as_fd(), pipe.as_fd(), signals.as_fd(), window.listener.as_fd()];
        let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        sys::fd::poll(&mut sources, Deadline::Never).doing("waiting for the job")?;
        let [ended, relayed, signalled, asked] = sources.map(|source| source.any() != Some(false));
        if ended {
            return group.join(Deadline::Never).cloned();
        }
        if relayed {
            let mut bytes = [0; 8];
            if pipe.read_exact(&mut bytes).is_err() {
                return Ok(Report::of_early_signal(libc::SIGKILL));
            }
            forwarder.forward(Arrival::from_bytes(bytes), Route::Keeper, &group);
        }
        match signalled.then(|| Arrival::read(signals)).flatten() {
            Some(Arrival { signal: libc::SIGCHLD, .. }) => reap_orphans(),
            Some(arrival) => forwarder.forward(arrival, Route::Direct, &group),
            None => {}
        }
        if asked && window.answer(|reply| group.mailbox.post(Input::Status(reply))).is_err() {
            // Out of descriptors, the listener stays readable.
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Arrival {
    signal: i32,
    sender: u32,
}

impl Arrival {
    fn read(signals: &SignalFd) -> Option<Self> {
        let info = signals.read_signal().ok()??;
        Some(Self { signal: info.ssi_signo as i32, sender: info.ssi_pid })
    }

    fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.sender) << 32 | self.signal as u64).to_ne_bytes()
    }

    fn from_bytes(bytes: [u8; 8]) -> Self {
        let both = u64::from_ne_bytes(bytes);
        Self { signal: both as i32, sender: (both >> 32) as u32 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Keeper,
    Direct,
}

#[derive(Default)]
struct Forwarder {
    /// Signals that may yet arrive by the other route.
    recent: Vec<(Arrival, Route, Instant)>,
    interrupted: bool,
}

impl Forwarder {
    fn forward(&mut self, arrival: Arrival, route: Route, group: &Group) {
        self.recent.retain(|(.., at)| at.elapsed() < ECHO_TIME);
        if let Some(echoed) =
            self.recent.iter().position(|(seen, by, _)| *seen == arrival && *by != route)
        {
            self.recent.remove(echoed);
            return;
        }
        self.recent.push((arrival, route, Instant::now()));
        match arrival.signal {
            libc::SIGUSR1 | libc::SIGUSR2 => drop(group.signal(arrival.signal)),
            libc::SIGINT if self.interrupted => group.interrupt(libc::SIGKILL, None),
            signal => {
                self.interrupted = true;
                group.interrupt(signal, None);
            }
        }
    }
}
