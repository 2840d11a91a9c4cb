//! `pcoord_group_*`.

use std::ffi::{CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use super::args::{self, Out};
use super::barrier;
use super::options::{self, Options};
use super::process::pcoord_exit_t;
use super::registry::registered_name;
use super::server::optional_duration;
use super::status::pcoord_status_t;
use super::worker::pcoord_worker_t;
use crate::launcher::report::{Outcome, RankReport, Report};
use crate::launcher::{Config, Group, Lines, Restart, Rules, Target};
use crate::sys::fork::ProcessLocal;
use crate::{Result, bail, text};

/// After a failure, restart every rank, with a fresh store.
pub const PCOORD_RESTART_ALL: u32 = 0;
/// Restart only the rank that failed, while the others carry on with the same store.
pub const PCOORD_RESTART_FAILED: u32 = 1;
/// The others go on with pcoord_job_rejoin, and the rank that failed is restarted as a newcomer.
pub const PCOORD_RESTART_REJOIN: u32 = 2;

/// Put "[RANK] " in front of each line that a rank writes.
pub const PCOORD_GROUP_LABEL_OUTPUT: u32 = 1;
/// Give each rank its own share of the CPUs.
pub const PCOORD_GROUP_BIND_CPUS: u32 = 2;
/// Also serve PyTorch's store, which has no authentication, at MASTER_ADDR:MASTER_PORT.
pub const PCOORD_GROUP_TORCH_STORE: u32 = 4;

/// It exited with 0.
pub const PCOORD_RANK_SUCCEEDED: u32 = 0;
/// Its failure was the first cause.
pub const PCOORD_RANK_CAUSE: u32 = 1;
/// It failed after it had lost a peer.
pub const PCOORD_RANK_LOST_PEER: u32 = 2;
/// It failed by itself, later than the cause.
pub const PCOORD_RANK_FAILED_LATER: u32 = 3;
/// The group stopped it.
pub const PCOORD_RANK_STOPPED: u32 = 4;

const DESTROY_GRACE: Duration = Duration::from_secs(1);

/// The ranks of a job, as children of this process, around a store that it hosts. Thread-safe.
pub struct pcoord_group_t {
    group: ProcessLocal<Group>,
    report: OnceLock<OwnedReport>,
}

/// Options for pcoord_group_start. `ranks` and one of `argv` and `worker` are required.
#[repr(C)]
pub struct pcoord_group_options_t {
    pub size: usize,
    /// A program, NULL-terminated, looked up on PATH; or ...
    pub argv: *const *const c_char,
    /// ... a registered worker, run once on `input` in each rank.
    pub worker: *const pcoord_worker_t,
    pub input: *const c_void,
    pub input_len: usize,
    /// NULL-terminated: "K=V" sets, "K" unsets; the rest is inherited.
    pub env: *const *const c_char,
    pub cwd: *const c_char,
    /// From 1 to 4,096.
    pub ranks: u32,
    /// PCOORD_GROUP_* bits.
    pub flags: u32,
    /// One of PCOORD_RESTART_*.
    pub restart: u32,
    /// For the whole group, under any policy.
    pub max_restarts: u32,
    /// The first restart is immediate. The second waits this long, by default 100 ms, and each
    /// later one twice as long, up to a minute.
    pub backoff_ms: i64,
    /// After a failure, the time from the others' SIGTERM to their SIGKILL. Default: 30 s.
    /// What a rank leaves in its process group gets 1 s to finish, then SIGTERM and this grace.
    pub grace_ms: i64,
    /// A rank that has joined and makes no progress for this long has failed. Default: no limit.
    pub progress_timeout_ms: i64,
    /// Exit codes, from 1 to 255, that are never answered with a restart.
    pub no_retry_codes: *const i32,
    pub no_retry_count: usize,
    /// If set, each rank's output is also appended to rank-N.out and rank-N.err in this folder.
    pub log_dir: *const c_char,
    /// These three are for PCOORD_RESTART_REJOIN. The fewest ranks to go on with. Default: all.
    pub min_ranks: u32,
    /// Ranks leave and enter in aligned blocks of so many. Default: 1.
    pub rank_multiple: u32,
    /// How long a survivor may take to rejoin, and the group may have too few ranks. Default: 10 min.
    pub rejoin_timeout_ms: i64,
}

// SAFETY: pointers and integers with no padding, and zero is each one's default.
unsafe impl Options for pcoord_group_options_t {
    const FIRST_SIZE: usize = 120;
}

/// How one rank's last process ended.
#[repr(C)]
pub struct pcoord_rank_exit_t {
    pub rank: u32,
    /// One of PCOORD_RANK_*.
    pub outcome: u32,
    /// 0 if it was not started.
    pub pid: i32,
    /// Restarts of this rank alone.
    pub restarts: u32,
    /// Never NULL. Only the cause has a stack, the end of stderr and a message over 512 bytes.
    pub how: *const pcoord_exit_t,
}

/// How a group ended.
#[repr(C)]
pub struct pcoord_group_report_t {
    /// The first cause; NULL if no rank failed.
    pub cause: *const pcoord_rank_exit_t,
    /// `rank_count` pointers, in the rank order of the last generation.
    pub ranks: *const *const pcoord_rank_exit_t,
    pub rank_count: u32,
    /// Restarts that were used.
    pub restarts: u32,
    /// What `pcoord run` would print; "" for a success.
    pub text: *const c_char,
    /// What `pcoord run --report` would write.
    pub json: *const c_char,
}

/// A report with everything that it points to.
struct OwnedReport {
    view: pcoord_group_report_t,
    _pointers: Vec<*const pcoord_rank_exit_t>,
    _ranks: Vec<pcoord_rank_exit_t>,
    _exits: Vec<pcoord_exit_t>,
    _texts: Vec<CString>,
}

// SAFETY: the pointers lead to the heap data beside them, which never changes.
unsafe impl Send for OwnedReport {}
// SAFETY: as above.
unsafe impl Sync for OwnedReport {}

impl OwnedReport {
    fn new(report: &Report) -> Self {
        let mut texts = Vec::new();
        let mut keep = |text: &str| {
            texts.push(text::c_string(text));
            texts[texts.len() - 1].as_ptr()
        };
        let exit = |rank: &RankReport| {
            let cause = report.cause.as_ref().filter(|_| rank.outcome == Outcome::Cause);
            pcoord_exit_t {
                code: rank.code.unwrap_or(-1),
                signal: rank.signal.unwrap_or(0),
                message: keep(cause.map_or(&rank.message, |cause| &cause.message)),
                stack: keep(cause.map_or("", |cause| &cause.stack)),
                stderr_tail: keep(cause.map_or("", |cause| &cause.stderr_tail)),
                output: ptr::null(),
                output_len: 0,
                out_of_memory: cause.is_some_and(|cause| cause.out_of_memory),
            }
        };
        let exits: Vec<_> = report.ranks.iter().map(exit).collect();
        let rank_exit = |(rank, how): (&RankReport, &pcoord_exit_t)| pcoord_rank_exit_t {
            rank: rank.rank,
            outcome: match rank.outcome {
                Outcome::Succeeded => PCOORD_RANK_SUCCEEDED,
                Outcome::Cause => PCOORD_RANK_CAUSE,
                Outcome::LostPeer => PCOORD_RANK_LOST_PEER,
                Outcome::FailedLater => PCOORD_RANK_FAILED_LATER,
                Outcome::Stopped | Outcome::Unknown => PCOORD_RANK_STOPPED,
            },
            pid: rank.pid.unwrap_or(0),
            restarts: rank.restarts,
            how,
        };
        let ranks: Vec<_> = report.ranks.iter().zip(&exits).map(rank_exit).collect();
        let pointers: Vec<_> = ranks.iter().map(ptr::from_ref).collect();
        let view = pcoord_group_report_t {
            cause: ranks
                .iter()
                .find(|rank| rank.outcome == PCOORD_RANK_CAUSE)
                .map_or(ptr::null(), ptr::from_ref),
            ranks: pointers.as_ptr(),
            rank_count: ranks.len() as u32,
            restarts: report.restarts,
            text: keep(&report.text()),
            json: keep(&report.json()),
        };
        Self { view, _pointers: pointers, _ranks: ranks, _exits: exits, _texts: texts }
    }
}

unsafe fn target(options: &pcoord_group_options_t) -> Result<Target> {
    // SAFETY: the caller's contract covers every pointer in the options.
    unsafe {
        let input = args::bytes(options.input, options.input_len, "options.input")?;
        Ok(match (options.argv.is_null(), options.worker.is_null()) {
            (true, false) => {
                let input = crate::sys::allocate::copy(input)?;
                Target::Worker { name: registered_name(options.worker)?, input }
            }
            (false, true) if input.is_empty() => Target::Program(args::string_list(options.argv)),
            (false, true) => bail!(Invalid, "options.input is for a worker, not argv"),
            _ => bail!(Invalid, "give exactly one of options.argv and options.worker"),
        })
    }
}

unsafe fn config(options: &pcoord_group_options_t) -> Result<Config> {
    let known = PCOORD_GROUP_LABEL_OUTPUT | PCOORD_GROUP_BIND_CPUS | PCOORD_GROUP_TORCH_STORE;
    let flags = args::flags(options.flags, known, "options.flags")?;
    let restart = match options.restart {
        PCOORD_RESTART_ALL => Restart::All,
        PCOORD_RESTART_FAILED => Restart::Failed,
        PCOORD_RESTART_REJOIN => Restart::Rejoin,
        other => bail!(Invalid, "options.restart is {other}, not one of PCOORD_RESTART_*"),
    };
    if options.backoff_ms < 0 {
        bail!(Invalid, "options.backoff_ms is {}; it must be 0 or more", options.backoff_ms);
    }
    let backoff = optional_duration(options.backoff_ms, "options.backoff_ms")?;
    let grace = optional_duration(options.grace_ms, "options.grace_ms")?;
    let progress = optional_duration(options.progress_timeout_ms, "options.progress_timeout_ms")?;
    let rejoin = optional_duration(options.rejoin_timeout_ms, "options.rejoin_timeout_ms")?;
    let (codes, count) = (options.no_retry_codes, options.no_retry_count);
    let (is_labelled, defaults) = (flags & PCOORD_GROUP_LABEL_OUTPUT != 0, Rules::default());
    // SAFETY: the caller's contract covers every pointer in the options.
    unsafe {
        let path =
            |pointer| args::optional_c_bytes(pointer).map(|bytes| OsStr::from_bytes(bytes).into());
        Ok(Config {
            env: args::string_list(options.env),
            cwd: path(options.cwd),
            log_dir: path(options.log_dir).map(|dir| std::path::absolute(&dir).unwrap_or(dir)),
            bind_cpus: flags & PCOORD_GROUP_BIND_CPUS != 0,
            lines: if is_labelled { Lines::Labelled } else { Lines::Direct },
            rules: Rules {
                restart,
                max_restarts: options.max_restarts,
                backoff: backoff.unwrap_or(defaults.backoff),
                no_retry_codes: args::array(codes, count, "options.no_retry_codes")?.to_vec(),
                grace: grace.unwrap_or(defaults.grace),
                progress_timeout: progress.filter(|timeout| *timeout != Duration::MAX),
                min_ranks: Some(options.min_ranks).filter(|ranks| *ranks > 0),
                rank_multiple: options.rank_multiple.max(1),
                rejoin_timeout: rejoin.unwrap_or(defaults.rejoin_timeout),
                torch_store: flags & PCOORD_GROUP_TORCH_STORE != 0,
                ..defaults
            },
            ..Config::new(target(options)?, options.ranks)
        })
    }
}

unsafe fn handle<'a>(group: *const pcoord_group_t) -> Result<&'a Group> {
    // SAFETY: the caller's contract.
    unsafe { args::handle(group, "group") }?.group.get()
}

/// Starts the ranks of a program or a worker, and returns once they all run. Each finds the others
/// with pcoord_job_join. A library thread watches them from now on, joined or not: a rank that
/// exits with 0 lets the others run on, and a failure stops or restarts them. They die with this
/// process. Free `*out` with pcoord_group_destroy.
///
/// PCOORD_ERR_NOT_FOUND for a missing program or cwd, PCOORD_ERR_LIMIT for too many ranks,
/// PCOORD_ERR_SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_group_start(
    options: *const pcoord_group_options_t,
    out: *mut *mut pcoord_group_t,
) -> pcoord_status_t {
    barrier::status("pcoord_group_start", || {
        // SAFETY: the header's contract.
        let (out, config) = unsafe {
            (Out::new(out, "out")?, config(&options::read_required(options, "options")?)?)
        };
        let group = Group::start(config)?;
        group.started()?;
        out.give(pcoord_group_t { group: ProcessLocal::new(group), report: OnceLock::new() });
        Ok(())
    })
}

/// Waits until no rank runs and none will be restarted. From then on every call gives the same:
/// PCOORD_OK; PCOORD_ERR_FAILED if the first cause exited with an error or aborted the job;
/// PCOORD_ERR_CRASHED if it was killed or hung; PCOORD_ERR_CANCELLED if pcoord_group_shutdown ended
/// ranks. pcoord_last_error has the cause and its message. In all these cases `*report` (optional,
/// owned by the handle) is set.
///
/// PCOORD_ERR_TIMEOUT leaves the group running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_group_join(
    group: *mut pcoord_group_t,
    timeout_ms: i64,
    report: *mut *const pcoord_group_report_t,
) -> pcoord_status_t {
    barrier::status("pcoord_group_join", || {
        // SAFETY: the header's contract.
        let (out, group) = unsafe { (Out::optional(report), args::handle(group, "group")?) };
        let report = group.group.get()?.join(args::deadline(timeout_ms, "timeout_ms")?)?;
        out.set(&group.report.get_or_init(|| OwnedReport::new(report)).view);
        report.as_result()
    })
}

/// Sends a signal to each running rank, not to its descendants. Does not block. A rank that dies of
/// it has failed; to end the group, use pcoord_group_shutdown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_group_signal(
    group: *mut pcoord_group_t,
    signal: std::ffi::c_int,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_group_signal", || unsafe { handle(group) }?.signal(signal))
}

/// SIGTERM to each rank, and SIGKILL to it and its descendants after `grace_ms`. Nothing is
/// restarted. Blocks until all have ended; joining still works afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_group_shutdown(
    group: *mut pcoord_group_t,
    grace_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_group_shutdown", || {
        // SAFETY: the header's contract.
        let group = unsafe { handle(group) }?;
        group.shutdown(args::timeout(grace_ms, "grace_ms")?.unwrap_or(Duration::MAX)).map(drop)
    })
}

/// Shuts down with a grace of 1 s, and frees the group and its report.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_group_destroy(group: *mut pcoord_group_t) {
    barrier::value("pcoord_group_destroy", (), || {
        // SAFETY: the header's contract.
        let handle = unsafe { args::take_if(group, |it| it.group.is_here()) };
        handle.map_or(Ok(()), |handle| handle.group.get()?.shutdown(DESTROY_GRACE).map(drop))
    })
}
