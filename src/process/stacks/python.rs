//! Python's frames, which py-spy reads from a running interpreter.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::capture::{Thread, is_python};
use super::task::Task;
use super::types::Frame;
use crate::sys::sync::Mutex;
use crate::sys::thread::catch_panic;

/// The interpreter is not paused, so a read can meet a frame that is half made.
const ATTEMPTS: usize = 8;
const MOST_INTERPRETERS: usize = 1024;

pub(super) struct Trace {
    /// Python 3.11 and later know it.
    tid: Option<i32>,
    pthread: u64,
    pub name: Option<String>,
    frames: Vec<Frame>,
}

/// Newest thread first.
pub(super) type Traces = Result<Vec<Trace>, String>;
type Reader = Box<dyn FnMut() -> Traces + Send>;
type Open = fn(i32) -> Result<Reader, String>;

static OPEN: OnceLock<Open> = OnceLock::new();

/// Called once by the `pcoord` command. It and `open` are inlined there, so that no user of the
/// library links py-spy. Does nothing without the feature `python`.
#[inline]
pub fn read_python_frames() {
    #[cfg(feature = "python")]
    let _ = OPEN.set(open);
}

#[cfg(feature = "python")]
#[inline]
fn open(pid: i32) -> Result<Reader, String> {
    use super::types::MOST_FRAMES;
    use crate::process::symbols::shortened;

    let blocking = py_spy::config::LockingStrategy::NonBlocking;
    let config = py_spy::Config { blocking, ..Default::default() };
    let mut spy = py_spy::PythonSpy::new(pid, &config).map_err(|error| error.to_string())?;
    let frame = |frame: &py_spy::Frame| Frame {
        function: shortened(&frame.name),
        source: Some(shortened(&format!("{}:{}", frame.filename, frame.line))),
        module: String::new(),
        is_python: true,
    };
    let trace = move |mut trace: py_spy::StackTrace| {
        trace.frames.dedup();
        Trace {
            tid: trace.os_thread_id.map(|tid| tid as i32),
            pthread: trace.thread_id,
            name: trace.thread_name.as_deref().map(shortened),
            frames: trace.frames.iter().take(MOST_FRAMES).map(frame).collect(),
        }
    };
    Ok(Box::new(move || {
        let traces = spy.get_stack_traces().map_err(|error| error.to_string())?;
        Ok(traces.into_iter().map(trace).collect())
    }))
}

/// Finding an interpreter costs far more than reading it. They are kept by pid and address.
#[derive(Default)]
pub(super) struct Interpreters(Mutex<HashMap<(i32, u64), Reader>>);

impl Interpreters {
    pub fn can_be_read() -> bool {
        OPEN.get().is_some()
    }

    pub fn read(&self, pid: i32, address: u64) -> Traces {
        let kept = self.0.lock().remove(&(pid, address));
        let mut reader = match (kept, OPEN.get()) {
            (Some(reader), _) => reader,
            (None, Some(open)) => retry(2, || open(pid))?,
            (None, None) => return Ok(Vec::new()),
        };
        let traces = retry(ATTEMPTS, &mut reader)?;
        let mut all = self.0.lock();
        if all.len() >= MOST_INTERPRETERS {
            all.clear();
        }
        all.insert((pid, address), reader);
        Ok(traces)
    }
}

fn retry<T>(attempts: usize, mut read: impl FnMut() -> Result<T, String>) -> Result<T, String> {
    let mut attempt = || catch_panic(&mut read).unwrap_or_else(|_| Err("py-spy panicked".into()));
    (1..attempts).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
}

pub(super) fn trace_of<'a>(thread: &Thread, traces: &'a [Trace]) -> Option<&'a Trace> {
    let Task { pid, tid } = thread.task;
    // A `pthread_t` points to the top of its thread's stack, except for the main thread.
    let by_stack = || {
        let above = traces.iter().filter(|trace| thread.stack.contains(&trace.pthread));
        above.min_by_key(|trace| trace.pthread)
    };
    // After a fork, or in another pid namespace, Python's number is not ours.
    let is_unclaimed =
        |trace: &&Trace| trace.tid.and_then(|tid| Task { pid, tid }.status()).is_none();
    let by_age = || traces.last().filter(|_| tid == pid);
    let by_tid = traces.iter().find(|trace| trace.tid == Some(tid) && !trace.frames.is_empty());
    by_tid.or_else(|| by_stack().or_else(by_age).filter(is_unclaimed))
}

/// Keeps the native frames that Python has called, and puts Python's in place of the others.
pub(super) fn splice(frames: &mut Vec<Frame>, trace: &Trace) {
    if trace.frames.is_empty() {
        return;
    }
    let evaluator = frames.iter().position(|frame| frame.function.starts_with("_PyEval_EvalFrame"));
    let outermost = || frames.iter().rposition(|frame| is_python(&frame.module));
    frames.truncate(evaluator.or_else(outermost).unwrap_or(usize::MAX));
    frames.retain(|frame| !is_python(&frame.module) || frame.function == "take_gil");
    frames.extend_from_slice(&trace.frames);
}
