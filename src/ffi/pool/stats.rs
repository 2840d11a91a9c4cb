//! `pcoord_pool_stats_t`, which loaders give too.

use std::ffi::{CString, c_char};
use std::time::Duration;

use crate::ffi::{args, barrier};
use crate::pool::Stats;
use crate::text;

/// Nothing has been delivered yet.
pub const PCOORD_BOTTLENECK_UNKNOWN: u32 = 0;
/// The consumer waits for the workers: add workers, or make tasks cheaper.
pub const PCOORD_BOTTLENECK_WORKERS: u32 = 1;
/// The workers wait for the consumer to submit or release.
pub const PCOORD_BOTTLENECK_CONSUMER: u32 = 2;
/// Both wait for a loader's source.
pub const PCOORD_BOTTLENECK_SOURCE: u32 = 3;

/// Totals run from creation. For a loader, depth, ready and held count batches, and tasks are
/// samples.
#[repr(C)]
pub struct pcoord_pool_stats_t {
    /// A PCOORD_BOTTLENECK_* value.
    pub bottleneck: u32,
    pub workers: u32,
    pub depth: u32,
    /// Results that the caller has not released.
    pub held: u32,
    /// Tasks that have not started.
    pub queued: u64,
    pub running: u64,
    /// Tasks that have ended and are not yet delivered.
    pub ready: u64,
    pub submitted: u64,
    pub delivered: u64,
    /// Delivered with an error.
    pub failed: u64,
    pub retried: u64,
    /// Worker processes that have died, with a task or without.
    pub deaths: u64,
    /// The latest of them: the worker, the signal, its task and its stack. "" if none.
    pub last_death: *const c_char,
    pub elapsed_ns: u64,
    /// Time in tasks, summed over the workers.
    pub worker_busy_ns: u64,
    /// Time without a task, summed over the workers.
    pub worker_idle_ns: u64,
    /// Time that callers were blocked waiting for results.
    pub consumer_wait_ns: u64,
    /// The part of that spent waiting for a loader's source.
    pub source_wait_ns: u64,
}

#[repr(C)]
struct OwnedStats {
    view: pcoord_pool_stats_t,
    last_death: CString,
}

pub(in crate::ffi) fn hand_out(stats: &Stats) -> *const pcoord_pool_stats_t {
    let last_death = text::c_string(&stats.latest_death);
    let nanos = |duration: Duration| duration.as_nanos() as u64;
    let view = pcoord_pool_stats_t {
        bottleneck: stats.bottleneck() as u32,
        workers: stats.workers as u32,
        depth: stats.depth as u32,
        held: stats.held as u32,
        queued: stats.queued as u64,
        running: stats.running as u64,
        ready: stats.ready as u64,
        submitted: stats.tally.submitted,
        delivered: stats.tally.delivered,
        failed: stats.tally.failed,
        retried: stats.retried,
        deaths: stats.deaths,
        last_death: last_death.as_ptr(),
        elapsed_ns: nanos(stats.elapsed),
        worker_busy_ns: nanos(stats.worker_busy),
        worker_idle_ns: nanos(stats.worker_idle()),
        consumer_wait_ns: nanos(stats.tally.consumer_wait),
        source_wait_ns: nanos(stats.tally.source_wait),
    };
    Box::into_raw(Box::new(OwnedStats { view, last_death })).cast()
}

/// Frees statistics, from any thread and at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_pool_stats_release(stats: *const pcoord_pool_stats_t) {
    barrier::void("pcoord_pool_stats_release", || {
        // SAFETY: the header's contract: `hand_out` made it.
        drop(unsafe { args::take(stats.cast::<OwnedStats>()) });
    })
}
