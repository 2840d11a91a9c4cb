//! Other processes, as /proc shows them.

use std::cell::OnceCell;
use std::fs;

use nix::sys::signal::kill;
use nix::unistd::Pid;

/// The kernel's PF_EXITING.
const EXITING: u64 = 4;

/// One process at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: i32,
    /// As `ps` shows it.
    pub state: char,
    pub parent: i32,
    pub group: i32,
    pub threads: u32,
    flags: u64,
    /// Tells it from a later process with the same pid.
    started: u64,
    /// One bit for each of the signals 1 to 31. Blocking is the main thread's.
    blocked: u64,
    ignored: u64,
    caught: u64,
}

impl Process {
    pub fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_ascii_whitespace().collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            state: fields.first()?.chars().next()?,
            parent: field(4)? as i32,
            group: field(5)? as i32,
            flags: field(9)?,
            threads: field(20)? as u32,
            started: field(22)?,
            blocked: field(32)?,
            ignored: field(33)?,
            caught: field(34)?,
        })
    }

    /// The same process now, unless it has been reaped.
    pub fn again(&self) -> Option<Self> {
        Self::read(self.pid).filter(|now| now.started == self.started)
    }

    /// A process whose main thread has ended shows as a zombie while its other threads run.
    pub fn is_alive(&self) -> bool {
        !"ZX".contains(self.state) || self.threads > 1
    }

    pub fn blocks(&self, signal: i32) -> bool {
        has(self.blocked, signal)
    }

    pub fn ignores(&self, signal: i32) -> bool {
        has(self.ignored, signal)
    }

    pub fn catches(&self, signal: i32) -> bool {
        has(self.caught, signal)
    }

    /// Does nothing if it has gone.
    pub fn signal(&self, signal: i32) {
        if self.again().is_some() {
            let _ = super::process::wait::signal_process(self.pid, None, signal);
        }
    }
}

fn has(signals: u64, signal: i32) -> bool {
    (1..32).contains(&signal) && signals & 1 << (signal - 1) != 0
}

/// Whether the kernel has begun to take the process down, or has finished: another thread may have
/// reaped it and not yet said so.
pub fn is_exiting(pid: i32) -> bool {
    match Process::read(pid) {
        // gVisor shows no flags.
        Some(process) => process.flags & EXITING != 0 || !process.is_alive(),
        None => kill(Pid::from_raw(pid), None) == Err(nix::Error::ESRCH),
    }
}

/// The kernel's function in which a thread sleeps.
pub fn wait_channel(pid: i32, tid: i32) -> Option<String> {
    let name = fs::read_to_string(format!("/proc/{pid}/task/{tid}/wchan")).ok();
    name.filter(|name| !["", "0"].contains(&name.as_str()))
}

pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The live processes, read when first asked for. Not every kernel lists a process's children.
#[derive(Default)]
pub struct Table(OnceCell<Vec<Process>>);

impl Table {
    pub fn all(&self) -> impl DoubleEndedIterator<Item = Process> {
        let read = || pids().filter_map(Process::read).filter(Process::is_alive).collect();
        self.0.get_or_init(read).iter().copied()
    }

    pub fn children(&self, parent: i32) -> impl DoubleEndedIterator<Item = Process> {
        self.all().filter(move |process| process.parent == parent)
    }

    /// Each comes after its parent.
    pub fn descendants(&self, ancestor: i32) -> Vec<Process> {
        let mut found: Vec<Process> = self.children(ancestor).collect();
        let mut searched = 0;
        while let Some(parent) = found.get(searched).map(|process| process.pid) {
            // A reused pid could put a loop of parents into the table.
            found.extend(self.children(parent).filter(|child| child.pid != ancestor));
            searched += 1;
        }
        found
    }
}
