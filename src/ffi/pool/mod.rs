//! `pcoord_pool_*` and `pcoord_result_*`.

pub(super) mod lending;
pub mod options;
pub mod stats;

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use self::lending::Lender;
use self::options::pcoord_pool_options_t;
use self::stats::pcoord_pool_stats_t;
use super::args::{self, Out};
use super::barrier;
use super::status::{PCOORD_OK, pcoord_status_t};
use crate::pool::{self, Delivery, Pool};
use crate::sys::view::Writable;
use crate::{Result, text};

/// Workers, and the arena that they write their results in. In a fork of the process that made it,
/// destroy and release do nothing, and other calls are PCOORD_ERR_INVALID.
pub struct pcoord_pool_t(Arc<Lender<Pool, OwnedResult>>);

#[repr(C)]
#[derive(Default)]
pub struct pcoord_result_t {
    /// The task's own outcome: PCOORD_OK; PCOORD_ERR_FAILED if it returned non-zero;
    /// PCOORD_ERR_LIMIT if its output or input did not fit; PCOORD_ERR_CRASHED or
    /// PCOORD_ERR_TIMEOUT if its worker died or was killed.
    pub status: pcoord_status_t,
    /// "" on success.
    pub error: *const c_char,
    pub tag: u64,
    /// Where the worker wrote it; valid until released.
    pub data: *mut c_void,
    /// 0 after an error.
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
struct OwnedResult {
    view: pcoord_result_t,
    error: Option<CString>,
}

impl pcoord_pool_t {
    /// Fills the start of `out`, and returns how much of it.
    #[inline]
    fn wait(
        &self,
        least: usize,
        timeout_ms: i64,
        out: &mut [*const pcoord_result_t],
    ) -> Result<usize> {
        let timeout = args::timeout(timeout_ms, "timeout_ms")?;
        let (most, mut places) = (out.len(), out.iter_mut());
        self.0.owner.wait(least, most, timeout, |Delivery { buffer, output, tag, outcome }| {
            let data = output.as_ptr().cast();
            let fill = |result: &mut OwnedResult| {
                result.error = outcome.as_ref().err().map(|error| text::c_string(&error.message));
                let error = result.error.as_deref().unwrap_or(c"").as_ptr();
                let (status, len) = match outcome {
                    Ok(len) => (PCOORD_OK, len),
                    Err(error) => (error.kind as pcoord_status_t, 0),
                };
                result.view = pcoord_result_t { status, error, tag, data, len };
            };
            if let Some(place) = places.next() {
                // SAFETY: the pool has just delivered this buffer.
                *place = unsafe { self.0.lend(buffer, fill) }.cast();
            }
        })
    }
}

#[inline]
unsafe fn borrow<'a>(pool: *const pcoord_pool_t) -> Result<&'a Pool> {
    // SAFETY: the caller's contract.
    Ok(&unsafe { args::handle(pool, "pool") }?.0.owner)
}

/// Returns once every worker's init has succeeded; otherwise with the first init's error, or
/// PCOORD_ERR_TIMEOUT. A worker process that replaces a dead one gets timeout_ms for its init too.
/// PCOORD_ERR_LIMIT, with the bytes needed, if the memory cannot be had.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_create(
    options: *const pcoord_pool_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_pool_t,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_create", || {
        // SAFETY: the header's contract.
        let (out, options) = unsafe { (Out::new(out, "out")?, options::read(options, "options")?) };
        let pool = Pool::create(&options, args::timeout(timeout_ms, "timeout_ms")?)?;
        out.give(pcoord_pool_t(Lender::new(pool.shape()?.buffers, pool)?));
        Ok(())
    })
}

/// Copies the input; the task sees it 16-byte aligned and followed by a zero byte. Blocks only
/// while max_queued tasks have not started; after PCOORD_ERR_TIMEOUT the task was not submitted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_submit(
    pool: *mut pcoord_pool_t,
    tag: u64,
    input: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_submit", || {
        // SAFETY: the header's contract.
        let (pool, input) = unsafe { (borrow(pool)?, args::bytes(input, len, "input")?) };
        pool.submit(tag, input, args::timeout(timeout_ms, "timeout_ms")?)
    })
}

/// Submits count tasks in order. inputs and lens may both be NULL, for tasks with no input.
/// *submitted (optional) is how many were accepted, after an error too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_submit_many(
    pool: *mut pcoord_pool_t,
    tags: *const u64,
    inputs: *const *const c_void,
    lens: *const usize,
    count: usize,
    timeout_ms: i64,
    submitted: *mut usize,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_submit_many", || {
        let with_input = if inputs.is_null() && lens.is_null() { 0 } else { count };
        // SAFETY: the header's contract.
        let (submitted, pool, tags) =
            unsafe { (Out::optional(submitted), borrow(pool)?, args::array(tags, count, "tags")?) };
        // SAFETY: the header's contract.
        let (inputs, lens) = unsafe {
            (args::array(inputs, with_input, "inputs")?, args::array(lens, with_input, "lens")?)
        };
        let task = |index: usize| {
            let (input, len) = inputs.get(index).map_or((ptr::null(), 0), |&at| (at, lens[index]));
            // SAFETY: the header's contract.
            let input = unsafe { args::bytes(input, len, "an entry of inputs") }?;
            Ok((tags[index], input))
        };
        let (timeout, mut accepted) = (args::timeout(timeout_ms, "timeout_ms")?, 0);
        let outcome = pool.submit_many(count, task, &mut accepted, timeout);
        submitted.set(accepted);
        outcome
    })
}

/// Takes one result, which the caller must release. Each task yields exactly one. PCOORD_DONE when
/// no task is outstanding right now. PCOORD_ERR_LIMIT, not a hang, when tasks are queued and the
/// caller holds all depth results. If the pool has ended because its workers cannot be replaced,
/// this gives the results that were ready, and from then on that error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_wait(
    pool: *mut pcoord_pool_t,
    timeout_ms: i64,
    out: *mut *const pcoord_result_t,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_pool_wait", || {
        // SAFETY: the header's contract.
        let (out, pool) = unsafe { (Out::new(out, "out")?, args::handle(pool, "pool")?) };
        let mut result = [ptr::null()];
        Ok((pool.wait(1, timeout_ms, &mut result)? > 0).then(|| out.set(result[0])))
    })
}

/// As pcoord_pool_wait, but waits until min_count results are ready, or all that are outstanding,
/// and then takes up to max_count, successes and errors together. out has room for max_count, and
/// *count is how many were taken. PCOORD_ERR_TIMEOUT takes none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_wait_many(
    pool: *mut pcoord_pool_t,
    min_count: usize,
    max_count: usize,
    timeout_ms: i64,
    out: *mut *const pcoord_result_t,
    count: *mut usize,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_pool_wait_many", || {
        // SAFETY: the header's contract.
        let (count, pool, out) = unsafe {
            (
                Out::new(count, "count")?,
                args::handle(pool, "pool")?,
                args::array_mut(out, max_count, "out")?,
            )
        };
        let taken = pool.wait(min_count, timeout_ms, out)?;
        Ok((taken > 0).then(|| count.set(taken)))
    })
}

/// Gives a result's place to another task. From any thread, even after the pool is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_result_release(result: *const pcoord_result_t) {
    barrier::void("pcoord_result_release", || {
        // SAFETY: the header's contract: a wait has lent it.
        unsafe { Lender::<Pool, OwnedResult>::take_back(result.cast(), Pool::release) };
    })
}

/// Forgets every outstanding task: none of their results is delivered, and those that are running
/// see pcoord_task_cancelled. Held results stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_clear(pool: *mut pcoord_pool_t) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_pool_clear", || unsafe { borrow(pool) }?.clear())
}

/// How many tasks have been submitted, and neither delivered nor cleared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_outstanding(
    pool: *mut pcoord_pool_t,
    count: *mut usize,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_outstanding", || {
        // SAFETY: the header's contract.
        let (count, pool) = unsafe { (Out::new(count, "count")?, borrow(pool)?) };
        count.set(pool.outstanding()?);
        Ok(())
    })
}

/// How many workers the pool keeps; 1 for PCOORD_POOL_INLINE. 0 if `pool` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_workers(pool: *const pcoord_pool_t) -> u32 {
    barrier::value("pcoord_pool_workers", 0, || {
        // SAFETY: the header's contract.
        Ok(unsafe { borrow(pool) }?.shape()?.workers as u32)
    })
}

/// A worker count, at least 1: no more than tasks (0: unknown) makes batches of batch_size, nor
/// than this rank's share of the CPUs that affinity and the cgroup's quota allow.
#[unsafe(no_mangle)]
pub extern "C" fn pcoord_pool_suggest_workers(tasks: u64, batch_size: u32) -> u32 {
    barrier::value("pcoord_pool_suggest_workers", 1, || {
        Ok(pool::suggest_workers(tasks, batch_size) as u32)
    })
}

/// A descriptor for poll, readable while pcoord_pool_wait has a result or an error to give at once
/// (inline: a task to run). It is the pool's until destroy: do not read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_fd(
    pool: *mut pcoord_pool_t,
    fd: *mut c_int,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_fd", || {
        // SAFETY: the header's contract.
        let (fd, pool) = unsafe { (Out::fd(fd)?, borrow(pool)?) };
        fd.set(pool.descriptor()?);
        Ok(())
    })
}

/// A snapshot, which the caller must give to pcoord_pool_stats_release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_stats(
    pool: *mut pcoord_pool_t,
    out: *mut *const pcoord_pool_stats_t,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_stats", || {
        // SAFETY: the header's contract.
        let (out, pool) = unsafe { (Out::new(out, "out")?, borrow(pool)?) };
        out.set(stats::hand_out(&pool.stats()?));
        Ok(())
    })
}

/// The one fixed, page-aligned region that holds all results, for cudaHostRegister. It stays mapped
/// until the pool is destroyed and the last result released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_arena(
    pool: *mut pcoord_pool_t,
    base: *mut *mut c_void,
    len: *mut usize,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_pool_arena", || unsafe {
        give_arena(borrow(pool).and_then(|pool| pool.arena()), base, len)
    })
}

pub(super) unsafe fn give_arena(
    arena: Result<Writable<'_>>,
    base: *mut *mut c_void,
    len: *mut usize,
) -> Result<()> {
    // SAFETY: the caller's contract.
    let (base, len) = unsafe { (Out::new(base, "base"), Out::new(len, "len")) };
    let (base, len, arena) = (base?, len?, arena?);
    base.set(arena.as_ptr().cast());
    len.set(arena.size());
    Ok(())
}

/// Cancels what is outstanding, and lets each worker end its task and run fini. Processes are
/// killed after grace_ms, all together. A thread cannot be: this then returns PCOORD_ERR_TIMEOUT,
/// and destroy waits for it. Called by one of its own workers, it waits for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_shutdown(
    pool: *mut pcoord_pool_t,
    grace_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_pool_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { borrow(pool) }?.shutdown(args::deadline(grace_ms, "grace_ms")?)
    })
}

/// Shuts down with a grace of 1 s, and waits for worker threads however long they take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_destroy(pool: *mut pcoord_pool_t) {
    barrier::void("pcoord_pool_destroy", || {
        // SAFETY: the header's contract.
        if let Some(pool) = unsafe { args::take(pool) } {
            pool.0.owner.close();
        }
    })
}
