//! One thread, as /proc shows it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;

use super::machine::OLD_WAITS;
use super::types::State;

/// Calls that a pause neither fails nor lengthens.
const WAITS: [i64; 10] = [
    libc::SYS_futex,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_wait4,
    libc::SYS_waitid,
    libc::SYS_rt_sigsuspend,
    libc::SYS_flock,
    libc::SYS_restart_syscall,
];

#[derive(Clone, Copy)]
pub(super) struct Task {
    pub pid: i32,
    pub tid: i32,
}

#[derive(Clone, PartialEq)]
pub(super) struct Status {
    pub name: String,
    pub state: State,
    pub switches: u64,
    /// 0 if there is none.
    pub tracer: u64,
}

/// Where a thread is blocked.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Blocked {
    /// -1 outside a system call.
    call: i64,
    first_argument: u64,
    pub sp: u64,
    pub pc: u64,
}

impl Task {
    /// The main thread comes first.
    pub fn all(pid: i32) -> Vec<Self> {
        let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let tids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut tasks: Vec<_> = tids.map(|tid| Self { pid, tid }).collect();
        tasks.sort_by_key(|task| task.tid != pid);
        tasks
    }

    fn read(self, file: &str) -> io::Result<String> {
        let mut bytes = Vec::with_capacity(4096);
        let file = File::open(format!("/proc/{}/task/{}/{file}", self.pid, self.tid))?;
        // `take` spares the calls that would ask for the size.
        file.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// `None` once it has ended. It does not block, whatever the thread does.
    pub fn status(self) -> Option<Status> {
        let text = self.read("status").ok()?;
        let field = |name| Some(text.split_once(name)?.1.lines().next()?.trim());
        let number = |name| field(name).and_then(|value| value.parse().ok()).unwrap_or(0);
        let state = match field("\nState:")?.chars().next()? {
            'Z' | 'X' => return None,
            'R' => State::Running,
            'D' => State::InKernel,
            'T' | 't' => State::Stopped,
            _ => State::Sleeping,
        };
        Some(Status {
            name: field("Name:")?.to_owned(),
            state,
            switches: number("\nvoluntary_ctxt_switches:"),
            tracer: number("\nTracerPid:"),
        })
    }

    /// `None` while it runs.
    pub fn blocked(self) -> io::Result<Option<Blocked>> {
        let line = self.read("syscall")?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let parse = || {
            let [call, ref arguments @ .., sp, pc] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let first_argument = arguments.first().and_then(|word| hex(word)).unwrap_or(0);
            Some(Blocked { call: call.parse().ok()?, first_argument, sp: hex(sp)?, pc: hex(pc)? })
        };
        Ok(parse())
    }

    /// Whether it would go on after a pause as if there had been none.
    pub fn resumes_exactly(self, Blocked { call, first_argument, .. }: Blocked) -> bool {
        let reads_pipe = || {
            let path = format!("/proc/{}/fd/{first_argument}", self.tid);
            fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo())
        };
        WAITS.contains(&call) || OLD_WAITS.contains(&call) || call == libc::SYS_read && reads_pipe()
    }

    /// How long it has run, if the kernel counts that.
    pub fn run_ns(self) -> Option<u64> {
        self.read("schedstat").ok()?.split(' ').next()?.parse().ok()
    }
}
