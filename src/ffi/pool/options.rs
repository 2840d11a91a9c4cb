//! `pcoord_pool_options_t`, which loaders use too.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use crate::ffi::options::{self, Options};
use crate::ffi::worker::{self, pcoord_worker_t};
use crate::ffi::{args, registry};
use crate::pool::{self, Mode};
use crate::process::worker::Worker;
use crate::{Error, Kind, Result, bail, units};

/// Workers are threads of this process.
pub const PCOORD_POOL_THREADS: u32 = 0;
/// Workers are child processes: a crash costs one task. They outlive the signals with which a
/// scheduler warns a whole job, such as SIGTERM and SIGUSR1.
pub const PCOORD_POOL_PROCESSES: u32 = 1;
/// One worker, which runs each task inside a wait, on the caller's thread.
pub const PCOORD_POOL_INLINE: u32 = 2;

/// Deliver results in submission order.
pub const PCOORD_POOL_ORDERED: u32 = 1;
/// Other threads release results, so a wait may block for them.
pub const PCOORD_POOL_RELEASE_ELSEWHERE: u32 = 2;
/// End the pool when a worker process dies, instead of replacing it.
pub const PCOORD_POOL_NO_RESTART: u32 = 4;

#[repr(C)]
pub struct pcoord_pool_options_t {
    pub size: usize,
    /// Required. For processes it must be registered. With run NULL and a name of the form
    /// "library.so:symbol", it is loaded from that library, and needs no registration.
    pub worker: *const pcoord_worker_t,
    /// PCOORD_POOL_THREADS, PCOORD_POOL_PROCESSES or PCOORD_POOL_INLINE.
    pub mode: u32,
    /// Default: this rank's share of the CPUs that it may use. At most 1,024.
    pub workers: u32,
    /// Results in progress, ready or held by the caller, at most. Default: 4 for each worker and at
    /// least 16, or fewer if results are large.
    pub depth: u32,
    /// PCOORD_POOL_ORDERED, PCOORD_POOL_RELEASE_ELSEWHERE and PCOORD_POOL_NO_RESTART.
    pub flags: u32,
    /// Bytes in one result. Default: 1 MiB.
    pub max_output: usize,
    /// Tasks not yet started before submit blocks. Default: no limit.
    pub max_queued: usize,
    /// Given to every call of the worker. PCOORD_ERR_INVALID with processes.
    pub user: *mut c_void,
    /// init's input. Copied once and shared read-only by all workers, until their fini has
    /// returned.
    pub config: *const c_void,
    pub config_len: usize,
    /// For worker processes; NULL-terminated: "K=V" sets, "K" unsets. It overrides their defaults:
    /// no visible GPU, and one OpenMP, OpenBLAS, MKL and vips thread.
    pub env: *const *const c_char,
    /// 0 is a seed like any other.
    pub seed: u64,
    /// A task that runs for longer has its worker killed, and PCOORD_ERR_TIMEOUT as its result.
    /// Default: none. PCOORD_ERR_UNSUPPORTED without processes.
    pub task_timeout_ms: i64,
    /// A budget in bytes for the arena. It lowers the default depth; a given depth that does not
    /// fit is PCOORD_ERR_LIMIT. Default: none.
    pub max_memory: usize,
    /// The same budget as text, such as "3G" or "512MiB".
    pub max_memory_text: *const c_char,
    /// How often a task that failed, crashed or timed out is run again before that is its result.
    pub retries: u32,
    /// How many dead worker processes are replaced before the pool ends. Default: no limit.
    pub max_restarts: u32,
}

// SAFETY: size-first, without padding, and every field may be zero.
unsafe impl Options for pcoord_pool_options_t {
    const FIRST_SIZE: usize = 96;
}

/// The result borrows the caller's config bytes.
pub(in crate::ffi) unsafe fn read<'a>(
    given: *const pcoord_pool_options_t,
    name: &str,
) -> Result<pool::Options<'a>> {
    // SAFETY: the caller's contract.
    unsafe {
        let given = options::read_required(given, name)?;
        convert(&given, name, || read_mode(&given, name))
    }
}

/// For one of the library's own workers, which needs no process of its own. `given` may be NULL.
pub(in crate::ffi) unsafe fn read_for<'a>(
    worker: Arc<dyn Worker>,
    given: *const pcoord_pool_options_t,
    name: &str,
) -> Result<pool::Options<'a>> {
    // SAFETY: the caller's contract.
    let given = unsafe { options::read(given, name) }?;
    let mode = || match given.mode {
        _ if !given.worker.is_null() => {
            bail!(Invalid, "{name}.worker is set, but tokens need none")
        }
        PCOORD_POOL_THREADS | PCOORD_POOL_PROCESSES => Ok(Mode::Threads(worker)),
        PCOORD_POOL_INLINE => Ok(Mode::Inline(worker)),
        mode => Err(unknown_mode(name, mode)),
    };
    // SAFETY: the caller's contract.
    unsafe { convert(&given, name, mode) }
}

unsafe fn convert<'a>(
    given: &pcoord_pool_options_t,
    name: &str,
    mode: impl FnOnce() -> Result<Mode>,
) -> Result<pool::Options<'a>> {
    let field = |field: &str| format!("{name}.{field}");
    // SAFETY: the caller's contract, for the pointers in the struct.
    let (config, env, budget) = unsafe {
        let config = args::bytes(given.config, given.config_len, &field("config"))?;
        let budget = args::optional_string(given.max_memory_text, &field("max_memory_text"))?;
        let env = args::string_list(given.env);
        (config, env, budget)
    };
    let known = PCOORD_POOL_ORDERED | PCOORD_POOL_RELEASE_ELSEWHERE | PCOORD_POOL_NO_RESTART;
    let flags = args::flags(given.flags, known, &field("flags"))?;
    let memory = match budget.map(units::parse_size) {
        None => given.max_memory,
        Some(_) if given.max_memory != 0 => {
            bail!(Invalid, "{name} sets both max_memory and max_memory_text")
        }
        Some(size) => size.map_err(|error| error.context(field("max_memory_text")))? as usize,
    };
    let max_restarts = match (given.max_restarts, flags & PCOORD_POOL_NO_RESTART != 0) {
        (0, false) => None,
        (0, true) => Some(0),
        (limit, false) => Some(limit.into()),
        (_, true) => bail!(Invalid, "{name} sets both max_restarts and PCOORD_POOL_NO_RESTART"),
    };
    Ok(pool::Options {
        mode: mode()?,
        workers: given.workers as usize,
        depth: given.depth as usize,
        max_output: given.max_output,
        max_queued: given.max_queued,
        memory,
        ordered: flags & PCOORD_POOL_ORDERED != 0,
        release_elsewhere: flags & PCOORD_POOL_RELEASE_ELSEWHERE != 0,
        config,
        env,
        seed: given.seed,
        task_timeout: args::timeout(given.task_timeout_ms, &field("task_timeout_ms"))?
            .filter(|limit| !limit.is_zero()),
        retries: given.retries,
        max_restarts,
    })
}

unsafe fn read_mode(given: &pcoord_pool_options_t, name: &str) -> Result<Mode> {
    let field = format!("{name}.worker");
    // SAFETY: the caller's contract.
    let library = unsafe { worker::library_name(given.worker, &field) }?;
    let here = || match &library {
        Some(library) => worker::load(library, given.user).map(Arc::new),
        // SAFETY: the caller's contract.
        None => unsafe { worker::CWorker::read(given.worker, given.user, &field) }.map(Arc::new),
    };
    Ok(match given.mode {
        PCOORD_POOL_THREADS => Mode::Threads(here()?),
        PCOORD_POOL_INLINE => Mode::Inline(here()?),
        PCOORD_POOL_PROCESSES if !given.user.is_null() => {
            bail!(Invalid, "{name}.user would mean nothing in another process: pass data as config")
        }
        PCOORD_POOL_PROCESSES => match library {
            Some(worker) => Mode::Processes { worker, from_library: true },
            None => {
                // SAFETY: the caller's contract.
                let worker = unsafe { registry::registered_name(given.worker) }?;
                Mode::Processes { worker, from_library: false }
            }
        },
        mode => return Err(unknown_mode(name, mode)),
    })
}

fn unknown_mode(name: &str, mode: u32) -> Error {
    Kind::Invalid.error(format!("{name}.mode is {mode}, which is not a PCOORD_POOL_ mode"))
}
