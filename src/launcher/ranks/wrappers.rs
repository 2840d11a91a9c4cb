//! Finds the program behind a wrapper, such as a script that lacks `exec`, so that signals reach it.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGVTALRM, SIGXCPU, SIGXFSZ};

use crate::Deadline;
use crate::launcher::machines::agent::is_warning;
use crate::sys::procfs::{Process, Table, is_exiting, wait_channel};

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "ksh93", "mksh", "busybox"];

/// The last three reach a rank only with `--signals-to-handle`.
pub fn is_stopping(signal: i32) -> bool {
    matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM | SIGALRM | SIGURG | SIGXCPU)
}

/// Who gets a signal that is meant for `process`: itself, the programs behind it, or both. A parent
/// comes before its children.
pub fn recipients(process: Process, signal: i32, table: &Table) -> Vec<Process> {
    if !is_warning(signal) && !is_stopping(signal) {
        return vec![process];
    }
    let found = candidates(process, signal, table);
    // A warning kills whatever does not handle it. Some that do, with sigwait, cannot be told apart.
    let is_handled = found.iter().any(|found| handles(found, signal));
    let only_handlers = is_warning(signal) && is_handled;
    // Bash goes on after SIGINT unless the last command of the pipeline has died of it.
    let spares_filters = is_handled || signal != SIGINT;
    let is_spared =
        |found: &Process| spares_filters && found.pid != process.pid && is_filter(found);
    let is_wanted = |found: &Process| handles(found, signal) || !only_handlers && !is_spared(found);
    let wanted: Vec<_> = found.into_iter().filter(is_wanted).collect();
    if wanted.is_empty() { vec![process] } else { wanted }
}

/// The programs that a rank has left in its process group, and that `signal` is meant for.
pub fn orphaned_programs(group: i32, signal: i32, table: &Table) -> Vec<Process> {
    let members: Vec<_> = table.all().filter(|process| process.group == group).collect();
    let is_orphan = |member: &&Process| members.iter().all(|other| other.pid != member.parent);
    let found = members.iter().filter(is_orphan).flat_map(|it| candidates(*it, signal, table));
    found.filter(|it| handles(it, signal) || is_stopping(signal) && !is_filter(it)).collect()
}

/// The program that a rank is for, if it has not said so itself: the first that is no shell and
/// does more than wait for a child.
pub fn program(process: Process, table: &Table) -> Process {
    let waits_in = wait_channel(process.pid, process.pid).unwrap_or_default();
    let only_waits =
        process.threads == 1 && (waits_in == "do_wait" || waits_in.ends_with("sigsuspend"));
    let is_wrapper = is_shell(&process) || only_waits;
    // Of a script's commands, one in the background ignores SIGQUIT.
    let children = table.children(process.pid).filter(|_| is_wrapper);
    let child = children.min_by_key(|child| (child.ignores(SIGQUIT), is_filter(child)));
    child.map_or(process, |child| program(child, table))
}

pub fn wraps_any(process: &Process, others: &[Process]) -> bool {
    others.iter().any(|other| other.parent == process.pid)
}

/// Waits a moment for a script to die of `signal`, if it will. Until then it would reap a program
/// that ends, and take the exit code with it.
pub fn let_die(script: &Process, signal: i32) {
    let deadline = Deadline::after(Duration::from_secs(1));
    let will_die = !script.catches(signal) && !script.ignores(signal) && script.state != 'T';
    while will_die && !is_exiting(script.pid) && !deadline.expired() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn candidates(process: Process, signal: i32, table: &Table) -> Vec<Process> {
    let behind = |is_searched: &dyn Fn(&Process) -> bool| -> Vec<Process> {
        // A pipeline's last command comes first, or it could see the end of its input and succeed.
        let children = table.children(process.pid).filter(is_searched).rev();
        children.flat_map(|child| candidates(child, signal, table)).collect()
    };
    let handlers = |mut found: Vec<Process>| {
        found.retain(|found| handles(found, signal));
        found
    };
    let (mut found, includes_it) = if !is_shell(&process) {
        // Its children in other groups are its own workers and simulators.
        let is_searched = is_warning(signal) && !handles(&process, signal);
        let found = match is_searched {
            true => handlers(behind(&|child| child.group == process.group)),
            false => Vec::new(),
        };
        (found, false)
    } else if handles(&process, signal) {
        // A trap can pass the signal to a job in the background, which ignores SIGQUIT. It cannot run
        // while a command is in the foreground. Bash catches all signals just to run an EXIT trap.
        let found = handlers(behind(&|child| !child.ignores(SIGQUIT)));
        let may_die = process.catches(SIGVTALRM) && process.catches(SIGXFSZ);
        (found, is_stopping(signal) || !may_die)
    } else {
        // A stopping signal ends the script too, or it would go on to its next command.
        (behind(&|_| true), is_stopping(signal))
    };
    if includes_it || found.is_empty() {
        found.insert(0, process);
    }
    found
}

fn handles(process: &Process, signal: i32) -> bool {
    match is_shell(process) {
        // Shells catch SIGINT for themselves, and block signals while they start a command.
        true => process.catches(signal) && signal != SIGINT,
        false => process.catches(signal) || process.blocks(signal),
    }
}

fn is_shell(process: &Process) -> bool {
    let program = std::fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
    program.file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

/// A program such as `tee`, which ends by itself once it has passed on the last of a pipe.
fn is_filter(process: &Process) -> bool {
    let pipe = |path: &str| {
        let input = std::fs::metadata(path).ok()?;
        input.file_type().is_fifo().then(|| input.ino())
    };
    let input = pipe(&format!("/proc/{}/fd/0", process.pid));
    input.is_some() && input != pipe("/proc/self/fd/0")
}
