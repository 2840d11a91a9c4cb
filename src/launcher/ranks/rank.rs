//! One rank's process, from its start until its end is known.

use std::time::Duration;

use super::error_file::ErrorFile;
use super::spans::Cursor;
use super::wrappers::{self, is_stopping};
use crate::launcher::clock::now;
use crate::launcher::machines::Moment;
use crate::launcher::machines::agent::is_warning;
use crate::launcher::machines::ending::Ending;
use crate::launcher::output::{Source, StderrTail, Streams};
use crate::process::{self, Child, Exit};
use crate::store::AFTERSHOCK;
use crate::sys::clock::Instant;
use crate::sys::procfs::{Process, Table};

/// A process that is stuck in a driver or a file system may never act on SIGKILL.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
/// How long the report of a failure waits for a `tee` to pass on the rank's last lines.
const LAST_LINES_TIME: Duration = Duration::from_millis(100);

pub struct Rank {
    pub child: Child,
    pub source: Source,
    pub streams: Option<Streams>,
    /// For the trace.
    pub cursor: Cursor,
    error_file: Option<ErrorFile>,
    stop: Option<Stop>,
    /// The programs behind its wrapper. If they outlive it, the rank lasts as long as they do.
    programs: Vec<Process>,
    /// When its own process was seen to have ended.
    exited_at: Option<Instant>,
}

struct Stop {
    signal: i32,
    /// The job was interrupted, so every process of the rank may want to save its work.
    orderly: bool,
    next: Next,
    /// When the signal was sent, if the process was not dying by then.
    hit_at: Option<Moment>,
    grace: Duration,
}

/// What is done to a stopping rank next, and when.
#[derive(Clone, Copy)]
enum Next {
    Signal(Instant),
    Kill(Instant),
    /// SIGKILL has been sent.
    GiveUp(Instant),
}

/// When to look again at processes that are not our children, whose end nothing announces.
pub fn next_look(waiting_since: Instant) -> Instant {
    let pause = waiting_since.elapsed() / 4;
    Instant::now() + pause.clamp(Duration::from_micros(200), Duration::from_millis(50))
}

impl Rank {
    pub fn new(
        child: Child,
        source: Source,
        streams: Option<Streams>,
        error_file: Option<ErrorFile>,
    ) -> Self {
        Self {
            child,
            source,
            streams,
            error_file,
            cursor: Cursor::default(),
            stop: None,
            programs: Vec::new(),
            exited_at: None,
        }
    }

    /// To its program, wherever that is. Returns the recipients other than the rank's own process.
    pub fn signal(&self, signal: i32, table: &Table) -> Vec<Process> {
        let pid = self.child.pid();
        let recipients = match self.child.exit() {
            Some(_) => self.programs.clone(),
            None => match Process::read(pid) {
                Some(process) => wrappers::recipients(process, signal, table),
                None => {
                    let _ = self.child.signal(signal);
                    Vec::new()
                }
            },
        };
        for recipient in &recipients {
            match recipient.pid == pid {
                true => drop(self.child.signal(signal)),
                false => recipient.signal(signal),
            }
            if wrappers::wraps_any(recipient, &recipients) {
                wrappers::let_die(recipient, signal);
            }
        }
        recipients.into_iter().filter(|recipient| recipient.pid != pid).collect()
    }

    /// A rank gets one such signal. Later calls can only bring its SIGKILL forward.
    pub fn begin_stop(&mut self, signal: i32, orderly: bool, at: Instant, grace: Duration) {
        let next = Next::Signal(at);
        let stop = self.stop.get_or_insert(Stop { signal, orderly, next, hit_at: None, grace });
        stop.grace = stop.grace.min(grace);
        stop.next = match stop.next {
            Next::Signal(_) if grace.is_zero() => next,
            Next::Kill(earlier) => Next::Kill(earlier.min(at + grace)),
            next => next,
        };
    }

    pub fn postpone(&mut self, by: Duration) {
        if let Some(Stop { next: Next::Signal(at) | Next::Kill(at) | Next::GiveUp(at), .. }) =
            &mut self.stop
        {
            *at += by;
        }
    }

    pub fn send_due_signals(&mut self, table: &Table) {
        let Some(mut stop) = self.stop.take() else { return };
        let instant = Instant::now();
        if matches!(stop.next, Next::Signal(at) if at <= instant) {
            let has_exited = self.child.exit().is_some();
            let dying = has_exited || crate::sys::procfs::is_exiting(self.child.pid());
            stop.hit_at = (!dying || !self.programs.is_empty()).then(now);
            self.programs = self.signal(stop.signal, table);
            // A stopped process would never act on it.
            let _ = self.child.signal(libc::SIGCONT);
            self.programs.iter().for_each(|program| program.signal(libc::SIGCONT));
            stop.next = Next::Kill(instant + stop.grace);
        }
        if matches!(stop.next, Next::Kill(at) if at <= instant) {
            self.child.kill();
            self.programs.iter().for_each(|program| program.signal(libc::SIGKILL));
            stop.next = Next::GiveUp(instant + UNKILLABLE_AFTER);
        }
        self.stop = Some(stop);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let step = self.stop.as_ref().map(|stop| match stop.next {
            Next::Signal(at) | Next::Kill(at) | Next::GiveUp(at) => at,
        });
        step.into_iter().chain(self.exited_at.map(next_look)).min()
    }

    /// Whether its end may come with no word from its own process.
    pub fn is_ending(&self) -> bool {
        self.exited_at.is_some() || self.give_up_at().is_some()
    }

    /// `None` until SIGKILL has been sent.
    fn give_up_at(&self) -> Option<Instant> {
        match self.stop.as_ref()?.next {
            Next::GiveUp(at) => Some(at),
            _ => None,
        }
    }

    /// If a signal that the job can outlive has killed a wrapper, follows the programs behind it and
    /// returns that signal. A scheduler may send one to every process of the job.
    pub fn follow_programs(&mut self, is_subreaper: bool, table: &Table) -> Option<i32> {
        let exit = self.child.exit()?;
        let is_news = self.exited_at.is_none();
        self.exited_at.get_or_insert_with(Instant::now);
        let is_orderly = self.stop.as_ref().is_some_and(|stop| stop.orderly);
        let signal = match exit.signal()? {
            // Only a subreaper learns how they end.
            signal if is_warning(signal) && is_subreaper && is_news => signal,
            signal if is_stopping(signal) && is_orderly => libc::SIGTERM,
            _ => return None,
        };
        if !self.programs.is_empty() || !self.child.has_group() {
            return None;
        }
        self.programs = wrappers::orphaned_programs(self.child.pid(), signal, table);
        self.programs.iter().for_each(|program| program.signal(signal));
        self.programs.first().map(|_| signal)
    }

    /// Whether there is no more to wait for.
    pub fn is_over(&self, is_subreaper: bool) -> bool {
        let killed = self.give_up_at();
        let (Some(exit), Some(exited_at)) = (self.child.exit(), self.exited_at) else {
            return killed.is_some_and(|give_up_at| give_up_at <= Instant::now());
        };
        // A subreaper is about to reap its zombie, and only that tells how it ended.
        let lasts = |now: Process| {
            now.is_alive() || is_subreaper && now.parent == std::process::id() as i32
        };
        let has_program = || self.programs.iter().filter_map(Process::again).any(lasts);
        let may_say_more =
            || !exit.success() && exited_at.elapsed() < LAST_LINES_TIME && self.child.has_group();
        killed.is_some() || !(has_program() || may_say_more())
    }

    /// How it ended; `None` if it has outlived SIGKILL. With `by_programs`, a wrapper that was stopped
    /// has ended as its programs did.
    pub fn exit(&self, by_programs: bool) -> Option<Exit> {
        let exit = Exit::clone(&*self.child.exit()?);
        let killed = self.give_up_at().map(|_| process::Ending::Signal(libc::SIGKILL));
        let ending = |program: &Process| {
            let ending = process::orphan_ending(program.pid).or(killed)?;
            let is_inner_wrapper = wrappers::wraps_any(program, &self.programs);
            (!is_inner_wrapper || ending != exit.ending).then_some(ending)
        };
        let endings: Vec<_> = self.programs.iter().filter_map(ending).collect();
        // One that died as its wrapper did, such as a `sleep`, says least.
        let failures = endings.iter().filter(|ending| **ending != process::Ending::Code(0));
        let failure = failures.min_by_key(|ending| **ending == exit.ending);
        let is_orderly = self.stop.as_ref().is_some_and(|stop| stop.orderly);
        let ending = match exit.signal() {
            Some(signal) if is_warning(signal) || by_programs && is_orderly => {
                failure.or(endings.first())
            }
            _ => None,
        };
        Some(match ending {
            Some(&ending) => Exit { ending, ended_at: process::monotonic_ns(), ..exit },
            None => exit,
        })
    }

    pub fn ending(&self, slot: u32, exit: Exit, stderr: Option<StderrTail>) -> Ending {
        let ended_at = Moment::from_nanos(exit.ended_at);
        let ended_as_python_does = exit.code() == Some(1) || exit.signal() == Some(libc::SIGABRT);
        let traceback_at = stderr.as_ref().and_then(|stderr| stderr.traceback_at);
        let traceback_at = traceback_at
            .filter(|at| ended_as_python_does && ended_at.saturating_sub(*at) < AFTERSHOCK);
        let failed_at = exit.timeline.failed_at.map_or(ended_at, Moment::from_nanos);
        let at = failed_at.min(traceback_at.unwrap_or(ended_at));
        let hit_at = self.stop.as_ref().and_then(|stop| stop.hit_at);
        let stop = self.stop.as_ref().filter(|_| hit_at.is_some_and(|hit_at| hit_at <= at));
        let peer_lost_at = exit.timeline.peer_lost_at.map(Moment::from_nanos);
        let (message, exit) = (exit.message.clone(), Exit { message: String::new(), ..exit });
        let error_file = self.error_file.as_ref().filter(|_| message.is_empty() && !exit.success());
        let message = error_file.and_then(ErrorFile::message).unwrap_or(message);
        Ending {
            was_fenced: false,
            slot,
            pid: exit.pid,
            code: exit.code(),
            signal: exit.signal(),
            out_of_memory: exit.out_of_memory,
            summary: exit.summary(),
            message,
            has_stack: !exit.stack.is_empty(),
            at,
            stopped_with: stop.map(|stop| stop.signal),
            lost_peer: peer_lost_at.is_some_and(|told| told <= at && at - told < AFTERSHOCK),
            told_of: None,
            unkillable: false,
            killed_from_outside: exit.signal() == Some(libc::SIGKILL) && hit_at.is_none(),
            stderr_tail: match exit.success() {
                true => String::new(),
                false => stderr.map_or(exit.stderr_tail, |stderr| stderr.tail.text()),
            },
        }
    }
}
