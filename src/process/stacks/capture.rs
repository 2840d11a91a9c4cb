//! The stacks of one process, as addresses.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::{fs, io};

use super::image::Images;
use super::jobs::Jobs;
use super::memory::Memory;
use super::snapshot::{self, Attempt};
use super::task::{Status, Task};
use super::types::{State, Threads};
use super::unwind::{Unwinder, Walk};
use crate::Deadline;
use crate::sys::sync::Mutex;

const MOST_THREADS: usize = 1024;
const MOST_REMEMBERED_THREADS: usize = 1 << 16;

pub(super) struct Captured {
    pub pid: i32,
    pub threads: Vec<Thread>,
    pub problems: Vec<String>,
    /// Where Python's interpreter is mapped.
    pub python: Option<u64>,
}

pub(super) struct Thread {
    pub task: Task,
    pub status: Status,
    /// Empty if it was not copied.
    pub stack: Range<u64>,
    pub walk: Walk,
    /// The context switches that this sample has caused.
    disturbance: u64,
}

impl Captured {
    /// Names and states alone, which never block. `None` if the process has ended.
    pub fn outline(pid: i32, which: Threads) -> Option<Self> {
        let tasks = Task::all(pid);
        let mut problems = Vec::new();
        if which == Threads::All && tasks.len() > MOST_THREADS {
            problems.push(format!("only {MOST_THREADS} of its {} threads are shown", tasks.len()));
        }
        let thread = |task: Task| {
            let status = task.status()?;
            Some(Thread { task, status, stack: 0..0, walk: Walk::default(), disturbance: 0 })
        };
        let most = if which == Threads::All { MOST_THREADS } else { 1 };
        let threads: Vec<_> = tasks.into_iter().filter_map(thread).take(most).collect();
        (!threads.is_empty()).then_some(Self { pid, threads, problems, python: None })
    }

    pub fn note(&mut self, problem: impl Into<String>) {
        let problem = problem.into();
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }
}

#[derive(Default)]
pub(super) struct Capturer {
    may_stop: bool,
    images: Images,
    /// By thread.
    watchers: Jobs<i32>,
    /// The context switches that pauses have caused, by thread. They must not pass for progress.
    disturbances: Mutex<HashMap<i32, u64>>,
}

impl Capturer {
    pub fn new(may_stop: bool) -> Self {
        Self { may_stop, ..Self::default() }
    }

    /// May block for ever on a process that is stuck in the kernel.
    pub fn capture(&self, pid: i32, which: Threads, deadline: Deadline) -> Option<Captured> {
        let mut process = Captured::outline(pid, which)?;
        let mut causes = Vec::new();
        let first = process.threads[0].task;
        match Memory::open(first.tid) {
            Ok(memory) => {
                let python = memory.mappings.iter().find(|mapping| is_python(mapping.file_name()));
                process.python = python.map(|mapping| mapping.range.start);
                causes = self.walk_all(&mut process.threads, &Arc::new(memory), deadline);
            }
            Err(error) => causes.push((first, error)),
        }
        self.discount(&mut process.threads);
        process.threads.retain(|thread| !thread.stack.is_empty() || thread.task.status().is_some());
        for problem in causes.iter().filter_map(|(task, error)| explain(*task, error)) {
            process.note(problem);
        }
        if causes.is_empty() && process.threads.iter().any(|thread| thread.stack.is_empty()) {
            process.note(match self.may_stop || deadline.expired() {
                true => "some threads could not be read in time: try again",
                false => "running threads have no stack, since only `pcoord run` pauses threads",
            });
        }
        (!process.threads.is_empty()).then_some(process)
    }

    /// Returns what went wrong.
    fn walk_all(
        &self,
        threads: &mut [Thread],
        memory: &Arc<Memory>,
        deadline: Deadline,
    ) -> Vec<(Task, io::Error)> {
        let mut unwinder = Unwinder::new(memory, &self.images);
        let mut causes = Vec::new();
        let mut record = |thread: &mut Thread, attempt: Attempt| match attempt {
            Ok(Some(snapshot)) => {
                (thread.stack, thread.walk) = (snapshot.span(), unwinder.walk(&snapshot));
                (thread.status, thread.disturbance) = (snapshot.status, snapshot.disturbance);
            }
            Ok(None) => {}
            Err(error) => causes.push((thread.task, error)),
        };
        for thread in threads.iter_mut().take_while(|_| !deadline.expired()) {
            if thread.status.state != State::Running {
                record(thread, snapshot::peek(thread.task, &thread.status, memory));
            }
        }
        let may_stop = self.may_stop;
        // First the threads that move, and then those whose walk lacked a register.
        for for_registers in [false, true] {
            let is_wanted = |thread: &&mut Thread| match for_registers {
                false => thread.stack.is_empty(),
                true => may_stop && thread.walk.is_guessed,
            };
            let wanted: Vec<_> = threads.iter_mut().filter(is_wanted).collect();
            let jobs = wanted.iter().map(|thread| {
                let (task, memory) = (thread.task, memory.clone());
                let job = move || match for_registers {
                    false => snapshot::catch(task, &memory, may_stop, deadline),
                    true => snapshot::complete(task, &memory),
                };
                (task.tid, job)
            });
            let attempts = self.watchers.run(jobs, deadline);
            for (thread, attempt) in wanted.into_iter().zip(attempts) {
                record(thread, attempt.unwrap_or(Ok(None)));
            }
        }
        causes
    }

    fn discount(&self, threads: &mut [Thread]) {
        let mut all = self.disturbances.lock();
        if all.len() > MOST_REMEMBERED_THREADS {
            all.clear();
        }
        for Thread { task, status, disturbance, .. } in threads {
            let earlier = all.entry(task.tid).or_default();
            status.switches = status.switches.saturating_sub(*earlier);
            *earlier += *disturbance;
        }
    }
}

/// Whether a file of this name holds the interpreter.
pub(super) fn is_python(file_name: &str) -> bool {
    let version = file_name.trim_start_matches("lib").strip_prefix("python");
    version.is_some_and(|rest| rest.chars().next().is_none_or(|first| first.is_ascii_digit()))
}

/// `None` if the thread has merely ended.
fn explain(task: Task, error: &io::Error) -> Option<String> {
    let tracer = task.status()?.tracer;
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    Some(match (error.kind(), yama.trim()) {
        _ if tracer != 0 => {
            format!("it is traced by pid {tracer}: detach that debugger, or ask it for the stacks")
        }
        (io::ErrorKind::PermissionDenied, scope @ ("2" | "3")) => format!(
            "kernel.yama.ptrace_scope is {scope}, which forbids reading stacks: set it to 1 or 0"
        ),
        (io::ErrorKind::PermissionDenied, _) => {
            "reading its stacks is not permitted: it must be dumpable (not setuid) and of the same \
             user, and a container must allow ptrace (docker run --cap-add SYS_PTRACE)"
                .to_owned()
        }
        (io::ErrorKind::NotFound, _) => {
            "this kernel's /proc does not show where threads are, as under gVisor: use gdb"
                .to_owned()
        }
        _ => format!("reading its stacks failed: {error}"),
    })
}
