//! `pcoord run`: a group in a process of its own.
//!
//! It is two processes, both subreapers. The parent is the one that the user started; its child is
//! the supervisor, in another process group. Whichever survives the other kills all that is left,
//! so not even a descendant that called `setsid` outlives a SIGKILL.

pub mod inquiry;
mod parent;
pub(crate) mod scrapes;
mod signals;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpgrp, getpid, pipe2, setpgid};

use super::hardware::{check_room_for, make_room_for};
use super::mailbox::Task;
use super::output::{Output, say};
use super::ranks::orphans;
use super::report::Report;
use super::{Config, Group, Target};
use crate::error::Doing;
use crate::job::detect::error_file;
use crate::process::reap_orphans;
use crate::sys::fd::FileId;
use crate::sys::job_clock::{self, JobClock};
use crate::sys::process::wait;
use crate::text::{one_line, quoted_path};
use crate::{Deadline, Result, bail, sys};
use inquiry::Inquiries;
use parent::Parent;
pub use signals::StopSignals;
use signals::{Forwarder, Received, Route};

/// Runs the job and returns the exit code, in both processes. No thread may have been started.
pub fn run(mut config: Config, report_path: Option<PathBuf>) -> Result<i32> {
    config.owns_process = true;
    config.writes_report = report_path.is_some();
    config.launcher_group = Some(getpgrp());
    config.check()?;
    check_room_for(config.ranks, 0)?.inspect(|warning| say(warning));
    config.warnings.iter().for_each(|warning| say(warning));
    let report_file = report_path.as_deref().map(create_report).transpose()?;
    if report_file
        .as_ref()
        .and_then(FileId::of)
        .is_some_and(|it| config.trace.as_deref().and_then(FileId::at) == Some(it))
    {
        bail!(Invalid, "--report and --trace name the same file");
    }
    sys::this_process::keep_exit_statuses();
    let signals = signals::listen(&config.stop_signals)?;
    let clock = JobClock::start()?;
    config.env.insert(0, format!("{}={}", job_clock::VARIABLE, clock.address).into());
    let (from_parent, to_supervisor) = pipe2(OFlag::O_CLOEXEC).doing("creating a pipe")?;
    let (parent, inherited) = (getpid(), orphans::existing());
    orphans::adopt();
    if let Some(supervisor) = sys::this_process::fork_alone()? {
        drop(from_parent);
        let to_supervisor = to_supervisor.into();
        return Parent { supervisor, to_supervisor, inherited, clock }.run(&signals);
    }
    drop((to_supervisor, signals));
    // Under gVisor, an inherited signalfd goes on reading the signals of the process that made it.
    let signals = signals::listen(&config.stop_signals)?;
    // A parent that is killed while the job is suspended must still take the job with it.
    nix::sys::prctl::set_pdeathsig(Signal::SIGCONT).doing("watching the launcher")?;
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).doing("leaving the process group")?;
    orphans::adopt();
    sys::allocate::share_one_heap();
    grow_descriptor_table(&signals, make_room_for(config.ranks, config.ranks));
    let (report, mut is_incomplete) = supervise(config, parent, &signals, from_parent.into())?;
    if let Some((cause, path)) = report.cause.as_ref().zip(error_file::path()) {
        let stack = if cause.stack.is_empty() { &cause.stderr_tail } else { &cause.stack };
        if let Err(error) =
            error_file::write(&path, &cause.headline(), stack, Some(report.exit_code))
        {
            say(&error.message);
        }
    }
    if let Some((mut file, path)) = report_file.zip(report_path)
        && let Err(error) = writeln!(file, "{}", report.json())
            .doing(format_args!("writing the report {}", quoted_path(&path)))
    {
        say(&error.message);
        is_incomplete = true;
    }
    // The job's own failure says more than ours.
    Ok(if report.exit_code == 0 { is_incomplete.into() } else { report.exit_code })
}

/// Before the job starts, so that a bad path costs no run and no earlier report is taken for this one.
fn create_report(path: &Path) -> Result<File> {
    // Opening /dev/stdout anew would erase the log behind it.
    let (stdout, stderr, existing) = (std::io::stdout(), std::io::stderr(), FileId::at(path));
    let is_same = |stream: &BorrowedFd| existing.is_some() && FileId::of(stream) == existing;
    match [stdout.as_fd(), stderr.as_fd()].into_iter().find(is_same) {
        Some(stream) => stream.try_clone_to_owned().map(File::from),
        None => File::create(path),
    }
    .doing(format_args!("creating the report {}", quoted_path(path)))
}

/// Once a process has threads, each doubling of the table stalls it for an RCU grace period.
fn grow_descriptor_table(any: impl AsFd, size: u64) {
    if let Ok(high) = fcntl(any, FcntlArg::F_DUPFD_CLOEXEC(size as i32 - 1)) {
        let _ = nix::unistd::close(high);
    }
}

/// Also returns whether the trace was lost, or output with no word of it.
fn supervise(
    config: Config,
    parent: Pid,
    signals: &SignalFd,
    mut pipe: File,
) -> Result<(Report, bool)> {
    let command = match &config.target {
        Target::Worker { name, .. } => name.clone(),
        target => target.argv().join(OsStr::new(" ")).to_string_lossy().into_owned(),
    };
    let scrapes = config.metrics.as_ref().map(scrapes::listen).transpose()?;
    let group = Group::start(config)?;
    let inquiries = Inquiries::open(parent.as_raw(), one_line(command), group.shared.clone())?;
    if let Some(listener) = scrapes {
        let shared = group.shared.clone();
        // With port 0, only this tells the user where they are.
        if let Ok(bound) = listener.local_addr() {
            say(&format!("metrics are at http://{bound}/metrics"));
        }
        let metrics = move || shared.metrics.as_ref()?.lock().text().ok();
        sys::thread::spawn("pcoord-metrics", move || scrapes::serve(&listener, metrics))?;
    }
    let (mut forwarder, mut reap_by) = (Forwarder::default(), Deadline::Never);
    loop {
        let sources = [
            group.as_fd(),
            pipe.as_fd(),
            signals.as_fd(),
            inquiries.status.as_fd(),
            inquiries.stacks.as_fd(),
        ];
        let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        sys::fd::poll(&mut sources, reap_by).doing("waiting for the job")?;
        let [ended, relayed, signalled, wants_status, wants_stacks] =
            sources.map(|source| source.any() != Some(false));
        if ended {
            let report = group.join(Deadline::Never)?.clone();
            let trace = group.shared.trace.as_ref().map_or(Ok(()), |trace| trace.lock().write());
            let has_lost_output = group.shared.output.get().is_some_and(Output::has_untold_loss);
            return Ok((
                report,
                trace.inspect_err(|it| say(&it.message)).is_err() || has_lost_output,
            ));
        }
        if relayed {
            let mut bytes = [0; 8];
            if pipe.read_exact(&mut bytes).is_err() {
                return Ok((Report::of_early_signal(libc::SIGKILL), false));
            }
            forwarder.forward(Received::from_bytes(bytes), Route::Parent, &group);
        }
        match signalled.then(|| Received::read(signals)).flatten() {
            Some(Received { signal: libc::SIGCHLD, .. }) => {
                reap_by = Deadline::after(Duration::ZERO);
                while let Some((pid, signal)) = wait::next_stopped() {
                    let _ = group.shared.tasks.send(Task::Stopped { pid, signal });
                }
            }
            Some(received) => forwarder.forward(received, Route::Direct, &group),
            None => {}
        }
        if reap_by != Deadline::Never {
            reap_by = Deadline::within((!reap_orphans()).then_some(Duration::from_millis(10)));
        }
        if (wants_status && inquiries.answer_status().is_err())
            | (wants_stacks && inquiries.answer_stacks().is_err())
        {
            // Out of descriptors, the listener stays readable.
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
