//! `pcoord_task_*`, and C workers behind the `Worker` trait.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use super::args::{self, UserPointer};
use super::barrier;
use super::options::{self, Options};
use crate::process::call_worker;
use crate::process::worker::{Instance, Task, Worker};
use crate::sys::library::{self, Symbol};
use crate::{Error, Kind, Result, bail, text};

/// One call of a worker's function. Use it only through the pointer given, and only during the
/// call.
#[repr(C)]
pub struct pcoord_task_t {
    /// For init: the pool's config bytes.
    pub input: *const c_void,
    pub input_len: usize,
    /// init may set it; run and fini then see it.
    pub state: *mut c_void,
    /// The pool's user pointer.
    pub user: *mut c_void,
    pub tag: u64,
    /// A fixed function of the pool's seed and the tag.
    pub seed: u64,
    /// The worker's index in its pool.
    pub worker: u32,
    /// In a loader, the sample's epoch; otherwise 0.
    pub epoch: u64,
}

/// Functions that run in a pool or as a child process.
#[repr(C)]
pub struct pcoord_worker_t {
    pub size: usize,
    /// For a pool, "library.so:symbol" with no functions below stands for the pcoord_worker_t, or
    /// the run function, that the library exports under that symbol.
    pub name: *const c_char,
    /// Returns 0 for success. `return pcoord_fail("...")` gives the reason for a failure.
    pub run: Option<unsafe extern "C" fn(task: *mut pcoord_task_t) -> c_int>,
    /// Optional; runs once in each worker, before its first task.
    pub init: Option<unsafe extern "C" fn(task: *mut pcoord_task_t) -> c_int>,
    /// Optional; runs when a worker whose init succeeded ends in good order.
    pub fini: Option<unsafe extern "C" fn(state: *mut c_void)>,
}

// SAFETY: size-first, five words, and every field may be zero.
unsafe impl Options for pcoord_worker_t {
    const FIRST_SIZE: usize = 40;
}

type TaskFunction = unsafe extern "C" fn(*mut pcoord_task_t) -> c_int;

/// What a `pcoord_task_t *` really points to.
#[repr(C)]
struct Call<'a> {
    view: pcoord_task_t,
    task: &'a Task<'a>,
    output_len: usize,
    /// A field that it asked for, and that samples do not have.
    missing_field: Option<u32>,
}

pub(crate) struct CWorker {
    name: String,
    init: Option<TaskFunction>,
    run: TaskFunction,
    fini: Option<unsafe extern "C" fn(*mut c_void)>,
    user: UserPointer,
}

impl CWorker {
    pub(super) unsafe fn read(
        worker: *const pcoord_worker_t,
        user: *mut c_void,
        name: &str,
    ) -> Result<Self> {
        // SAFETY: the caller's contract.
        let worker = unsafe { options::read_required(worker, name) }?;
        // SAFETY: the caller's contract.
        let worker_name = unsafe { args::optional_string(worker.name, &format!("{name}.name")) }?;
        Ok(Self {
            name: worker_name.unwrap_or_default().to_owned(),
            init: worker.init,
            run: worker.run.ok_or_else(|| args::null(&format!("{name}.run")))?,
            fini: worker.fini,
            user: UserPointer(user),
        })
    }
}

/// The "library.so:symbol" that a worker with no functions of its own stands for.
pub(super) unsafe fn library_name(
    worker: *const pcoord_worker_t,
    name: &str,
) -> Result<Option<String>> {
    // SAFETY: the caller's contract.
    let worker = unsafe { options::read_required(worker, name) }?;
    // SAFETY: the caller's contract.
    let worker_name = unsafe { args::optional_string(worker.name, &format!("{name}.name")) }?;
    match worker_name.filter(|text| text.contains(':')) {
        _ if worker.run.is_some() => Ok(None),
        Some(text) if worker.init.is_none() && worker.fini.is_none() => Ok(Some(text.to_owned())),
        _ => Err(args::null(&format!("{name}.run"))),
    }
}

/// Loads "library.so:symbol", where the symbol is a `pcoord_worker_t` or a run function.
pub(super) fn load(name: &str, user: *mut c_void) -> Result<CWorker> {
    let Some((library, symbol)) = name.rsplit_once(':').filter(|(library, _)| !library.is_empty())
    else {
        bail!(Invalid, "the worker {} is not of the form library.so:symbol", text::quoted(name));
    };
    let name = name.to_owned();
    // SAFETY: the header's contract: a library that is named as a worker's is fit to load.
    match unsafe { library::find(library, symbol) }? {
        Symbol::Object(worker) => {
            // SAFETY: the header's contract: an object named as a worker is a `pcoord_worker_t`.
            let worker = unsafe { CWorker::read(worker.cast(), user, symbol) }?;
            Ok(CWorker { name, ..worker })
        }
        Symbol::Function(run) => {
            // SAFETY: the header's contract: a function named as a worker is a run function.
            let run = unsafe { std::mem::transmute::<*mut c_void, TaskFunction>(run) };
            Ok(CWorker { name, init: None, run, fini: None, user: UserPointer(user) })
        }
    }
}

/// Calls a C function that returns 0 for success, and may say why not with `pcoord_fail`.
pub(super) fn callback(function: impl FnOnce() -> c_int) -> Result<()> {
    match call_worker(function) {
        (0, _) => Ok(()),
        (code, message) => Err(failure(code, message)),
    }
}

#[cold]
fn failure(code: c_int, message: Option<String>) -> Error {
    let message = message.filter(|message| !message.is_empty());
    Kind::Failed.error(message.unwrap_or_else(|| format!("returned {code}")))
}

impl Worker for CWorker {
    fn name(&self) -> &str {
        &self.name
    }

    fn start(&self, task: &Task<'_>) -> Result<Box<dyn Instance>> {
        let state = UserPointer(ptr::null_mut());
        let mut instance = CInstance { run: self.run, fini: None, user: self.user, state };
        if let Some(init) = self.init {
            instance.call(init, task)?;
        }
        instance.fini = self.fini;
        Ok(Box::new(instance))
    }
}

struct CInstance {
    run: TaskFunction,
    fini: Option<unsafe extern "C" fn(*mut c_void)>,
    user: UserPointer,
    state: UserPointer,
}

impl CInstance {
    #[inline(always)]
    fn call(&mut self, function: TaskFunction, task: &Task<'_>) -> Result<usize> {
        let view = pcoord_task_t {
            input: task.input.as_ptr().cast(),
            input_len: task.input.size(),
            state: self.state.get(),
            user: self.user.get(),
            tag: task.tag,
            seed: task.seed,
            worker: task.worker,
            epoch: task.epoch,
        };
        let mut call = Call { view, task, output_len: 0, missing_field: None };
        // SAFETY: the function came from the caller's worker, and `call` outlives its run.
        let (code, message) = call_worker(|| unsafe { function((&raw mut call).cast()) });
        self.state = UserPointer(call.view.state);
        let (len, capacity) = (call.output_len, task.output.size());
        if len > capacity {
            bail!(Limit, "the task asked for {len} bytes of output; max_output is {capacity}");
        }
        if let Some(field) = call.missing_field {
            bail!(Limit, "the task asked for field {field}, which its result does not have");
        }
        if code != 0 {
            return Err(failure(code, message));
        }
        Ok(len)
    }
}

impl Instance for CInstance {
    fn run(&mut self, task: &Task<'_>) -> Result<usize> {
        self.call(self.run, task)
    }
}

impl Drop for CInstance {
    fn drop(&mut self) {
        if let Some(fini) = self.fini {
            // SAFETY: the function came from the caller's worker, and the state from its init.
            unsafe { fini(self.state.get()) }
        }
    }
}

/// The place to write this task's result, 64-byte aligned. NULL if len is over max_output, and the
/// task then fails with PCOORD_ERR_LIMIT. Calling it again keeps the pointer and the contents, and
/// sets a new length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_task_output(task: *mut pcoord_task_t, len: usize) -> *mut c_void {
    // SAFETY: the header's contract.
    unsafe { give_room("pcoord_task_output", task, 0, len) }
}

/// As pcoord_task_output, for one of the fields of a loader's sample. Field 0 is the output. A field
/// that the task never asks for has a length of 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_task_field(
    task: *mut pcoord_task_t,
    field: u32,
    len: usize,
) -> *mut c_void {
    // SAFETY: the header's contract.
    unsafe { give_room("pcoord_task_field", task, field, len) }
}

#[inline(always)]
unsafe fn give_room(
    function: &'static str,
    task: *mut pcoord_task_t,
    field: u32,
    len: usize,
) -> *mut c_void {
    barrier::value(function, ptr::null_mut(), || {
        // SAFETY: every task pointer that a worker is given points to a `Call`.
        let call = unsafe { task.cast::<Call>().as_mut() }.ok_or_else(|| args::null("task"))?;
        let more = call.task.more_fields;
        let room = match field.checked_sub(1).map(|index| more.get(index as usize)) {
            None => {
                call.output_len = len;
                call.task.output
            }
            Some(Some(output)) => {
                output.len.set(len);
                output.room
            }
            Some(None) => {
                call.missing_field = Some(field);
                let why = format!("field is {field}; the last is {}", more.len());
                return Err(no_room(function, why));
            }
        };
        if len > room.size() {
            let limit = if more.is_empty() { "max_output" } else { "the field's size" };
            return Err(no_room(function, format!("len is {len}; {limit} is {}", room.size())));
        }
        Ok(room.as_ptr().cast())
    })
}

#[cold]
fn no_room(function: &str, why: String) -> Error {
    // Explains the crash of a task that goes on to write through the NULL.
    crate::process::report_task_failure(&format!("{function} gave NULL: {why}"));
    Kind::Limit.error(why)
}

/// True once nobody wants this task's result, so that a long task can return early.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_task_cancelled(task: *const pcoord_task_t) -> bool {
    barrier::value("pcoord_task_cancelled", true, || {
        // SAFETY: every task pointer that a worker is given points to a `Call`.
        Ok(unsafe { args::handle(task.cast::<Call>(), "task") }?.task.cancelled())
    })
}
