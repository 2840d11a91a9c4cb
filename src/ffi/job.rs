//! `pcoord_job_*`.

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::args::{self, Out, UserPointer};
use super::barrier;
use super::options::{self, Options};
use super::status::pcoord_status_t;
use super::store::pcoord_store_t;
use crate::checkpoint::Rank;
use crate::job::{Generation, Job};
use crate::process::activity;
use crate::sys::sync::Mutex;
use crate::text;

/// In place of a rank: none.
pub const PCOORD_NO_RANK: u32 = u32::MAX;
/// In place of a step: this rank holds no whole state.
pub const PCOORD_NO_STEP: u64 = u64::MAX;

/// Verdict bit: every rank voted ok, so apply the step.
pub const PCOORD_VERDICT_COMMIT: u32 = 1;
/// Verdict bit: a rank is lost, leaving or waiting to come in, so call pcoord_job_rejoin.
pub const PCOORD_VERDICT_REJOIN: u32 = 2;
/// Verdict bit: a rank called pcoord_job_request_stop.
pub const PCOORD_VERDICT_STOP: u32 = 4;

/// This process as one rank of a job, under any launcher or none. Thread-safe.
pub struct pcoord_job_t {
    pub(crate) rank: Rank,
    present: ArcSwap<Lent>,
    /// Pointers into these have been given out.
    earlier: Mutex<Vec<Arc<Lent>>>,
    launcher: CString,
}

/// What the job lends out for one generation.
struct Lent {
    store: pcoord_store_t,
    info: pcoord_job_info_t,
    _address: CString,
}

// SAFETY: the pointers lead to its own text and the job's, which never change.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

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
    /// since a launcher may show each rank only its own. No rejoin changes it, so after one it may
    /// be local_size or more.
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
    /// 0 at first. It rises with each rejoin or restart, not always by 1, and never repeats.
    pub generation: u64,
    /// The highest step that a member brought; 0 if all are new.
    pub step: u64,
    /// The lowest rank that brought it; PCOORD_NO_RANK if all are new.
    pub donor: u32,
    /// How many ranks are new or brought less; 0 if there is no donor.
    pub stale_ranks: u32,
    /// This process in the generation before, or PCOORD_NO_RANK.
    pub previous_rank: u32,
    /// 0 if all ranks were started together.
    pub previous_world_size: u32,
    /// This host's numeric IP address, as the other ranks reach it: where to listen for them.
    /// PCOORD_INTERFACE chooses it. A link-local one has no zone.
    pub address: *const c_char,
}

impl Lent {
    fn new(Generation { info, lineage, store, host_ip }: &Generation, launcher: &CString) -> Self {
        let address = text::c_string(&host_ip.to_string());
        Self {
            store: pcoord_store_t::of_job(store.clone()),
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
                generation: lineage.generation,
                step: lineage.step,
                donor: lineage.donor.unwrap_or(PCOORD_NO_RANK),
                stale_ranks: lineage.stale_ranks,
                previous_rank: lineage.previous_rank(info.rank).unwrap_or(PCOORD_NO_RANK),
                previous_world_size: lineage.previous_world_size,
                address: address.as_ptr(),
            },
            _address: address,
        }
    }
}

impl pcoord_job_t {
    fn new(job: Job) -> Self {
        let launcher = text::c_string(job.launcher);
        let present = ArcSwap::from_pointee(Lent::new(&job.generation(), &launcher));
        Self { rank: Rank::new(job), present, earlier: Mutex::default(), launcher }
    }
}

/// Joins the job that the launcher started this process in; with no launcher, as rank 0 of 1.
///
/// Blocks until every rank has joined; a rank restarted singly does not wait, and a newcomer under
/// `--restart rejoin` waits until it has come in. `options` may be NULL.
/// Free `*out` with pcoord_job_destroy.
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

/// This rank's place in the present generation. Owned by the job, and never changes: after a rejoin
/// this gives another pointer. NULL if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_info(job: *const pcoord_job_t) -> *const pcoord_job_info_t {
    barrier::value("pcoord_job_info", std::ptr::null(), || {
        // SAFETY: the header's contract.
        Ok(&raw const unsafe { args::handle(job, "job") }?.present.load().info)
    })
}

/// The job's store, with this rank as a member. It holds nothing from an earlier generation.
/// Owned by the job: do not destroy it. NULL if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_store(job: *mut pcoord_job_t) -> *mut pcoord_store_t {
    barrier::value("pcoord_job_store", std::ptr::null_mut(), || {
        // SAFETY: the header's contract.
        Ok((&raw const unsafe { args::handle(job, "job") }?.present.load().store).cast_mut())
    })
}

/// Tells the job that this rank is advancing, and ends a pause. Never blocks; cheap enough for
/// every step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_progress(job: *mut pcoord_job_t, step: u64) {
    barrier::value("pcoord_job_progress", (), || {
        // SAFETY: the header's contract.
        unsafe { args::handle(job, "job") }?.rank.job.progress(step);
        Ok(())
    })
}

/// From now on this rank is in the named part of its step, such as "forward"; NULL or "" is none.
/// `pcoord status`, a hang's report, the metrics and the trace then say where its time goes. It
/// makes no system call, takes no lock and, for a name that it has seen, allocates nothing.
///
/// Call it from the thread that trains. While that thread waits in pcoord, its time is counted to
/// "loader", "pool", "vote", "collective", "checkpoint" or "rejoin". The first 63 bytes of `name`
/// are copied. A rank may use 56 names, and any more are counted together as "other". It does
/// nothing under another launcher than pcoord's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_section(job: *mut pcoord_job_t, name: *const c_char) {
    barrier::value("pcoord_job_section", (), || {
        // SAFETY: the header's contract.
        let (_, name) = unsafe { (args::handle(job, "job")?, args::optional_c_bytes(name)) };
        activity::mark(name.unwrap_or_default());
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
        job.rank.job.pause(args::timeout(duration_ms, "duration_ms")?);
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
            job.rank.job.request_stop();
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
        stop.set(job.rank.job.should_stop(step, args::deadline(timeout_ms, "timeout_ms")?)?);
        Ok(())
    })
}

/// One vote on one step, by all ranks. It also counts as pcoord_job_progress. `*verdict` gets
/// PCOORD_VERDICT_* bits, and is 0 on any error.
///
/// The step of a false vote is ignored. With nobody lost it gives a verdict of 0, and the next vote
/// may be on the same step or a later one. A lost peer or store is no error: it gives REJOIN alone,
/// as does every vote after a REJOIN. STOP, and a REJOIN for a drain or a newcomer, come only beside
/// COMMIT, and STOP then comes with every later COMMIT.
///
/// PCOORD_ERR_TIMEOUT names the absent ranks: repeat the same call, or rejoin. PCOORD_ERR_INVALID
/// if ranks voted ok on different steps, or another thread is in this call or in a rejoin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_agree(
    job: *mut pcoord_job_t,
    step: u64,
    ok: bool,
    timeout_ms: i64,
    verdict: *mut u32,
) -> pcoord_status_t {
    barrier::status("pcoord_job_agree", || {
        // SAFETY: the header's contract.
        let (verdict, job) = unsafe {
            Out::new(verdict, "verdict")?.set(0);
            (Out::new(verdict, "verdict")?, args::handle(job, "job")?)
        };
        verdict
            .set(job.rank.job.agree(step, ok, args::deadline(timeout_ms, "timeout_ms")?)?.bits());
        Ok(())
    })
}

/// Enters the next generation, bringing `step`: the last step that this rank has applied, or
/// PCOORD_NO_STEP if it holds no whole state, which makes it new. A newcomer also stays new until
/// it brings at least the step of the generation that it came into. One that was left out with its
/// block of `--rank-multiple` ranks must have voted ok since, too.
///
/// Unless it follows a REJOIN verdict, it first revokes the present generation: the others' waits
/// and collectives end with PCOORD_ERR_PEER_LOST, and their peer-lost callbacks run. This rank's
/// callback has run for the earlier losses before the call goes on, so the callback itself cannot
/// rejoin: that is PCOORD_ERR_INVALID.
///
/// Afterwards pcoord_job_info and pcoord_job_store give new pointers. The old ones stay valid: the
/// old info is unchanged, and calls on the old store, its views and its subgroups fail at once with
/// PCOORD_ERR_CLOSED. The new store is empty.
///
/// PCOORD_DONE: this node is drained or the job is over; exit with 0. After PCOORD_ERR_TIMEOUT,
/// repeat the same call. PCOORD_ERR_UNSUPPORTED after a loss, but under `--restart rejoin`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_rejoin(
    job: *mut pcoord_job_t,
    step: u64,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_job_rejoin", || {
        // SAFETY: the header's contract.
        let job = unsafe { args::handle(job, "job") }?;
        let publish = |next: &Generation| {
            let before = job.present.swap(Arc::new(Lent::new(next, &job.launcher)));
            job.earlier.lock().push(before);
        };
        let step = Some(step).filter(|step| *step != PCOORD_NO_STEP);
        Ok(job.rank.rejoin(step, args::deadline(timeout_ms, "timeout_ms")?, publish)?.then_some(()))
    })
}

/// What `rank` of this generation was in the one before. PCOORD_NO_RANK if it has come in since, if
/// there is no such rank, or if `job` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_previous_rank(job: *const pcoord_job_t, rank: u32) -> u32 {
    barrier::value("pcoord_job_previous_rank", PCOORD_NO_RANK, || {
        // SAFETY: the header's contract.
        let generation = unsafe { args::handle(job, "job") }?.rank.job.generation();
        Ok(generation.lineage.previous_rank(rank).unwrap_or(PCOORD_NO_RANK))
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
        job.rank.job.abort(code, &String::from_utf8_lossy(message), deadline)
    })
}

/// Sets the function that is called when a rank is lost, aborts or revokes the generation; `rank`
/// is UINT32_MAX if the store itself is lost.
/// It runs on a library thread, which it may block: the place for
/// `ncclCommAbort`. `why` is valid during the call. Earlier losses of this generation are replayed,
/// and the callback is kept through rejoins.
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
        job.rank.job.on_peer_lost(callback.map(|callback| {
            // SAFETY: the caller vouched for the callback, and the text outlives the call.
            move |rank, why: &str| unsafe {
                callback(rank, text::c_string(why).as_ptr(), user.get())
            }
        }))
    })
}

/// Leaves the job in good order, and wakes calls blocked in its store with PCOORD_ERR_CLOSED. A
/// rank that hosts the store stays until the others have left, for at most `linger_ms`, and so does
/// one whose checkpoints they need. Without `pcoord run` it also writes its last checkpoint, which
/// `linger_ms` does not limit. A rank that ends without this is lost, unless `pcoord run` sees it exit
/// with 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_shutdown(
    job: *mut pcoord_job_t,
    linger_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_job_shutdown", || {
        // SAFETY: the header's contract.
        let (job, linger) =
            (unsafe { args::handle(job, "job") }?, args::deadline(linger_ms, "linger_ms")?);
        job.rank.shutdown(linger);
        Ok(())
    })
}

/// Waits for a running callback, shuts down with a linger of 60 s, and frees the job and its store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_job_destroy(job: *mut pcoord_job_t) {
    barrier::void("pcoord_job_destroy", || {
        // SAFETY: the header's contract.
        if let Some(job) = unsafe { job.as_ref() } {
            job.rank.finish();
        }
        // SAFETY: the header's contract, and no callback can be using the handle any more.
        drop(unsafe { args::take(job) });
    })
}
