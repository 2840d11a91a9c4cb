//! `pcoord_job_*`.

use std::ffi::{CString, c_char, c_void};

use super::args::{self, Out, UserPointer};
use super::barrier;
use super::options::{self, Options};
use super::status::pcoord_status_t;
use super::store::pcoord_store_t;
use crate::job::Job;
use crate::text;

/// This process as one rank of a job, under any launcher or none. Thread-safe.
pub struct pcoord_job_t {
    pub(crate) job: Job,
    store: pcoord_store_t,
    info: pcoord_job_info_t,
    _launcher: CString,
}

/// Options for pcoord_job_join.
#[repr(C)]
pub struct pcoord_job_options_t {
    pub size: usize,
    /// The store's address. Default: PCOORD_STORE, else found through the launcher.
    pub store: *const c_char,
}

// SAFETY: a size and a pointer, with no padding; NULL is the default.
unsafe impl Options for pcoord_job_options_t {
    const FIRST_SIZE: usize = 16;
}

/// A rank's place in its job.
#[repr(C)]
pub struct pcoord_job_info_t {
    pub rank: u32,
    pub world_size: u32,
    /// Distinct among the ranks on this node. The rank's GPU is this modulo cudaGetDeviceCount,
    /// since a launcher may show each rank only its own.
    pub local_rank: u32,
    pub local_size: u32,
    pub node_rank: u32,
    pub node_count: u32,
    /// Restarts of the whole job so far; each has a fresh store.
    pub attempt: u32,
    /// Restarts of this rank alone; the store is kept.
    pub restarts: u32,
    /// "pcoord", "slurm", "openmpi", "hydra", "torchrun", "env" or "none".
    pub launcher: *const c_char,
}

impl pcoord_job_t {
    fn new(job: Job) -> Self {
        let info = job.info;
        let launcher = text::c_string(job.launcher);
        Self {
            store: pcoord_store_t::of_job(job.store.clone()),
            info: pcoord_job_info_t {
                rank: info.rank,
                world_size: info.world_size,
                local_rank: info.local_rank,
                local_size: info.local_size,
                node_rank: info.node_rank,
                node_count: info.node_count,
                attempt: info.attempt,
                restarts: info.restarts,
                launcher: launcher.as_ptr(),
            },
            _launcher: launcher,
            job,
        }
    }
}

/// Joins the job that the launcher started this process in; with no launcher, as rank 0 of 1.
///
/// Blocks until every rank has joined; a rank restarted singly does not wait. `options` may be
/// NULL. Free `*out` with pcoord_job_destroy.
///
/// PCOORD_ERR_TIMEOUT lists the absent ranks; PCOORD_ERR_PEER_LOST names one that ended without
/// joining; PCOORD_ERR_UNREACHABLE if the store was not found; PCOORD_ERR_REFUSED if this rank is
/// taken; PCOORD_ERR_INVALID names launcher variables that are incomplete or contradict each other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_join(
    options: *const pcoord_job_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_job_t,
) -> pcoord_status_t {
    barrier::status("pcoord_job_join", || {
        // SAFETY: the header's contract.
        let (out, store) = unsafe {
            let out = Out::new(out, "out")?;
            (out, args::optional_string(options::read(options, "options")?.store, "options.store")?)
        };
        out.give(pcoord_job_t::new(Job::join(store, args::deadline(timeout_ms, "timeout_ms")?)?));
        Ok(())
    })
}

/// This rank's place in the job. Owned by the job, and never changes. NULL if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_info(job: *const pcoord_job_t) -> *const pcoord_job_info_t {
    barrier::value("pcoord_job_info", std::ptr::null(), || {
        // SAFETY: the header's contract.
        Ok(&raw const unsafe { args::handle(job, "job") }?.info)
    })
}

/// The job's store, with this rank as a member. It holds nothing from an earlier attempt.
/// Owned by the job: do not destroy it. NULL if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_store(job: *mut pcoord_job_t) -> *mut pcoord_store_t {
    barrier::value("pcoord_job_store", std::ptr::null_mut(), || {
        // SAFETY: the header's contract.
        Ok((&raw const unsafe { args::handle(job, "job") }?.store).cast_mut())
    })
}

/// Tells the job that this rank is advancing, and ends a pause. Never blocks; cheap enough for
/// every step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_progress(job: *mut pcoord_job_t, step: u64) {
    barrier::value("pcoord_job_progress", (), || {
        // SAFETY: the header's contract.
        unsafe { args::handle(job, "job") }?.job.store.progress(step);
        Ok(())
    })
}

/// Announces that this rank will make no progress for up to `duration_ms`, as for a checkpoint or
/// an evaluation. The progress timeout is suspended for the whole job until then, or until this
/// rank's next pcoord_job_progress. PCOORD_FOREVER sets no limit. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_pause(
    job: *mut pcoord_job_t,
    duration_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_job_pause", || {
        // SAFETY: the header's contract.
        let job = unsafe { args::handle(job, "job") }?;
        job.job.store.pause(args::timeout(duration_ms, "duration_ms")?);
        Ok(())
    })
}

/// Asks all ranks to stop at one step; see pcoord_job_should_stop. Async-signal-safe: call it from
/// the handler of your scheduler's warning signal. Does nothing if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_request_stop(job: *mut pcoord_job_t) {
    barrier::in_signal_handler(|| {
        // SAFETY: the header's contract.
        if let Some(job) = unsafe { job.as_ref() } {
            job.job.request_stop();
        }
    })
}

/// Sets `*stop` if this rank should stop now and checkpoint. Call it on every rank at the same
/// steps, in rising order: once any rank has called pcoord_job_request_stop, all ranks first see
/// true at the same step. One round trip to the store; it never waits for another rank.
///
/// PCOORD_ERR_TIMEOUT, or PCOORD_ERR_PEER_LOST if the store is gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_should_stop(
    job: *mut pcoord_job_t,
    step: u64,
    timeout_ms: i64,
    stop: *mut bool,
) -> pcoord_status_t {
    barrier::status("pcoord_job_should_stop", || {
        // SAFETY: the header's contract.
        let (stop, job) = unsafe { (Out::new(stop, "stop")?, args::handle(job, "job")?) };
        stop.set(job.job.should_stop(step, args::deadline(timeout_ms, "timeout_ms")?)?);
        Ok(())
    })
}

/// Ends the whole job, with this rank and `message` as the cause. Every rank's waits and
/// collectives fail with PCOORD_ERR_PEER_LOST from now on. `pcoord run` stops the ranks, does not
/// restart them, and exits with `code`, which must be from 1 to 255.
///
/// Returns once the store has the news; the caller should then exit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_abort(
    job: *mut pcoord_job_t,
    code: i32,
    message: *const c_char,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_job_abort", || {
        // SAFETY: the header's contract.
        let (job, message) =
            unsafe { (args::handle(job, "job")?, args::c_bytes(message, "message")?) };
        let deadline = args::deadline(timeout_ms, "timeout_ms")?;
        job.job.abort(code, &String::from_utf8_lossy(message), deadline)
    })
}

/// Sets the function that is called when a rank is lost or aborts; `rank` is UINT32_MAX if the
/// store itself is lost. It runs on a library thread, which it may block: the place for
/// `ncclCommAbort`. `why` is valid during the call. Earlier losses are replayed.
///
/// It replaces the previous callback, and NULL unregisters; both wait for a running call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_on_peer_lost(
    job: *mut pcoord_job_t,
    callback: Option<unsafe extern "C" fn(rank: u32, why: *const c_char, user: *mut c_void)>,
    user: *mut c_void,
) -> pcoord_status_t {
    barrier::status("pcoord_job_on_peer_lost", || {
        // SAFETY: the header's contract.
        let job = unsafe { args::handle(job, "job") }?;
        let user = UserPointer(user);
        job.job.on_peer_lost(callback.map(|callback| {
            // SAFETY: the caller vouched for the callback, and the text outlives the call.
            move |rank, why: &str| unsafe {
                callback(rank, text::c_string(why).as_ptr(), user.get())
            }
        }))
    })
}

/// Leaves the job in good order, and wakes calls blocked in its store with PCOORD_ERR_CLOSED. A
/// rank that hosts the store stays until the others have left, for at most `linger_ms`. A rank that
/// ends without this is lost, unless `pcoord run` sees it exit with 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_shutdown(
    job: *mut pcoord_job_t,
    linger_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_job_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { args::handle(job, "job") }?.job.shutdown(args::deadline(linger_ms, "linger_ms")?);
        Ok(())
    })
}

/// Waits for a running callback, shuts down with a linger of 60 s, and frees the job and its store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_destroy(job: *mut pcoord_job_t) {
    barrier::void("pcoord_job_destroy", || {
        // SAFETY: the header's contract.
        if let Some(job) = unsafe { job.as_ref() } {
            job.job.finish();
        }
        // SAFETY: the header's contract, and no callback can be using the handle any more.
        drop(unsafe { args::take(job) });
    })
}
