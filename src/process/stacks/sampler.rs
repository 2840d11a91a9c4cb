//! One sample of many processes, within a time limit.

use std::sync::Arc;
use std::time::Duration;

use super::capture::{Captured, Capturer, Thread};
use super::jobs::Jobs;
use super::names::Names;
use super::python::{self, Interpreters, Trace, Traces};
use super::task::Task;
use super::types::{Frame, MOST_FRAMES, ProcessStacks, State, ThreadStack, Threads};
use crate::Deadline;
use crate::sys::procfs::wait_channel;

/// Holds the caches that make later samples cheaper.
pub struct Sampler {
    capturer: Arc<Capturer>,
    names: Names,
    interpreters: Interpreters,
    /// By pid.
    readers: Jobs<i32>,
    python_readers: Jobs<i32>,
}

impl Sampler {
    /// With `may_stop` false it never uses ptrace, which a host program would notice as it waits
    /// for its children.
    pub fn new(may_stop: bool) -> Self {
        Self {
            capturer: Arc::new(Capturer::new(may_stop)),
            names: Names::default(),
            interpreters: Interpreters::default(),
            readers: Jobs::default(),
            python_readers: Jobs::default(),
        }
    }

    /// One entry for each pid that still exists, in order. Returns within about `patience` whatever
    /// the processes do.
    pub fn take(
        self: &Arc<Self>,
        pids: &[i32],
        threads: Threads,
        patience: Duration,
    ) -> Vec<ProcessStacks> {
        // A step that is stuck must leave time for the later ones.
        let [to_watch, to_capture, to_name, to_end] =
            [4, 5, 7, 10].map(|tenths| Deadline::after(patience / 10 * tenths));

        let jobs = pids.iter().map(|&pid| {
            let capturer = self.capturer.clone();
            (pid, move || capturer.capture(pid, threads, to_watch))
        });
        let captured = self.readers.run(jobs, to_capture).into_iter().zip(pids);
        let processes: Vec<_> = captured
            .filter_map(|(captured, &pid)| captured.unwrap_or_else(|| unread(pid, threads)))
            .collect();

        let all_threads = processes.iter().flat_map(|process| &process.threads);
        self.names.learn(all_threads.flat_map(|thread| &thread.walk.places), to_name);

        let interpreter =
            |process: &Captured| process.python.filter(|_| Interpreters::can_be_read());
        let jobs = processes.iter().filter_map(|process| {
            let (sampler, pid, address) = (self.clone(), process.pid, interpreter(process)?);
            Some((pid, move || sampler.interpreters.read(pid, address)))
        });
        let mut traces = self.python_readers.run(jobs, to_end).into_iter();
        let describe = |process| {
            let traces = match interpreter(&process) {
                Some(_) => traces.next().flatten().unwrap_or(Err("time ran out; try again".into())),
                None => Ok(Vec::new()),
            };
            self.describe(process, traces)
        };
        processes.into_iter().map(describe).collect()
    }

    fn describe(&self, mut process: Captured, traces: Traces) -> ProcessStacks {
        let traces = traces.unwrap_or_else(|cause| {
            process.note(format!("Python's frames are missing: {cause}"));
            Vec::new()
        });
        let Captured { pid, threads, problems, .. } = process;
        ProcessStacks {
            pid,
            name: threads[0].status.name.clone(),
            threads: threads.iter().map(|thread| self.describe_thread(thread, &traces)).collect(),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
        }
    }

    fn describe_thread(&self, thread: &Thread, traces: &[Trace]) -> ThreadStack {
        let Thread { task: Task { pid, tid }, status, walk, .. } = thread;
        let mut frames: Vec<_> = walk.places.iter().flat_map(|at| self.names.frames(at)).collect();
        let trace = python::trace_of(thread, traces);
        trace.inspect(|trace| python::splice(&mut frames, trace));
        if (walk.places.is_empty() || status.state == State::InKernel)
            && let Some(function) = wait_channel(*pid, *tid)
        {
            frames.insert(0, Frame { function, module: "kernel".into(), ..Frame::default() });
        }
        frames.truncate(MOST_FRAMES);
        let python_name = trace.filter(|_| tid != pid).and_then(|trace| trace.name.clone());
        let name = python_name.unwrap_or_else(|| status.name.clone());
        ThreadStack { tid: *tid, name, state: status.state, switches: status.switches, frames }
    }
}

fn unread(pid: i32, threads: Threads) -> Option<Captured> {
    let mut process = Captured::outline(pid, threads)?;
    process.note("it could not be read in time: it is stuck in the kernel, or the machine is busy");
    Some(process)
}
