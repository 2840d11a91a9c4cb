//! `Job`, its sections, and `fail`.

use std::cell::Cell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::args::{self, debug_by_name};
use super::store::Store;
use crate::checkpoint::Rank;
use crate::job::{self, Generation, THE_STORE};
use crate::process::activity;
use crate::store::vote::Decision;
use crate::sys::thread;
use crate::{Deadline, Result};

/// Options for [`Job::join_with`].
#[derive(Clone, Default)]
#[must_use]
pub struct JobOptions {
    store: Option<String>,
}

impl JobOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The store's address. Default: `PCOORD_STORE`, or else found through the launcher.
    pub fn store(mut self, address: impl Into<String>) -> Self {
        self.store = Some(address.into());
        self
    }
}

/// A rank's place in one generation of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobInfo {
    /// From 0, among all ranks.
    pub rank: u32,
    /// The number of ranks.
    pub world_size: u32,
    /// Distinct among the ranks on this node. The rank's GPU is this modulo the number that it sees.
    /// No rejoin changes it, so after one it may be `local_size` or more.
    pub local_rank: u32,
    /// The number of ranks on this node.
    pub local_size: u32,
    /// From 0, among the nodes.
    pub node_rank: u32,
    /// The number of nodes.
    pub node_count: u32,
    /// Restarts of the whole job so far. Each has a fresh store.
    pub attempt: u32,
    /// Restarts of this rank alone. The store is kept.
    pub restarts: u32,
    /// "pcoord", "slurm", "openmpi", "hydra", "torchrun", "env" or "none".
    pub launcher: &'static str,
    /// 0 at first. It rises with each rejoin or restart, not always by 1.
    pub generation: u64,
    /// The highest step that a rank brought to the rejoin, or 0 if all are new.
    pub step: u64,
    /// The lowest rank that brought that step.
    pub donor: Option<u32>,
    /// How many ranks are new or brought less, or 0 if there is no donor.
    pub stale_ranks: u32,
    /// This process in the generation before.
    pub previous_rank: Option<u32>,
    /// 0 if all ranks were started together.
    pub previous_world_size: u32,
    /// This host's address, as the other ranks reach it: where to listen for them.
    pub address: IpAddr,
}

/// The outcome of [`Job::agree`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Verdict {
    /// Every rank voted ok, so apply the step.
    pub commit: bool,
    /// A rank is lost, leaving or waiting to come in, so call [`Job::rejoin`].
    pub rejoin: bool,
    /// A rank has called [`Job::request_stop`]. It comes only beside `commit`.
    pub stop: bool,
}

/// This process as one rank of a job, under any launcher or none.
///
/// Dropping it is a [`shutdown`](Self::shutdown) with a linger of 60 s. If a panic drops it, the
/// panic's place and message first go to the launcher, as by [`fail`].
///
/// ```
/// # use pcoord::{FOREVER, Job};
/// let job = Job::join(FOREVER)?;
/// for step in 1.. {
///     job.section("forward");
///     if step == 3 {
///         job.request_stop();
///     }
///     job.progress(step);
///     if job.should_stop(step, FOREVER)? {
///         break;
///     }
/// #   assert!(step < 10);
/// }
/// # Ok::<(), pcoord::Error>(())
/// ```
pub struct Job {
    pub(super) rank: Rank,
    pub(super) has_run_elastic: AtomicBool,
}

impl Job {
    /// Joins the job that the launcher started this process in. With no launcher, it is rank 0 of 1.
    ///
    /// Blocks until every rank has joined. `Timeout` lists the absent ranks, `PeerLost` names one
    /// that ended without joining, and `Invalid` names launcher variables that do not fit together.
    pub fn join(timeout: Duration) -> Result<Self> {
        Self::join_with(&JobOptions::new(), timeout)
    }

    /// As [`join`](Self::join), with options.
    pub fn join_with(options: &JobOptions, timeout: Duration) -> Result<Self> {
        thread::prepare();
        let job = job::Job::join(options.store.as_deref(), Deadline::after(timeout))?;
        Ok(Self { rank: Rank::new(job), has_run_elastic: AtomicBool::new(false) })
    }

    /// This rank's place in the present generation.
    pub fn info(&self) -> JobInfo {
        let Generation { info, lineage, host_ip, .. } = &**self.rank.job.generation();
        JobInfo {
            rank: info.rank,
            world_size: info.world_size,
            local_rank: info.local_rank,
            local_size: info.local_size,
            node_rank: info.node_rank,
            node_count: info.node_count,
            attempt: info.attempt,
            restarts: info.restarts,
            launcher: self.rank.job.launcher,
            generation: lineage.generation,
            step: lineage.step,
            donor: lineage.donor,
            stale_ranks: lineage.stale_ranks,
            previous_rank: lineage.previous_rank(info.rank),
            previous_world_size: lineage.previous_world_size,
            address: *host_ip,
        }
    }

    /// This process's rank. A rejoin may change it.
    pub fn rank(&self) -> u32 {
        self.rank.job.generation().info.rank
    }

    /// The number of ranks. A rejoin may change it.
    pub fn world_size(&self) -> u32 {
        self.rank.job.generation().info.world_size
    }

    /// The store of the present generation, with this rank as a member. After a rejoin, calls on
    /// this handle are `Closed`, and the new store is empty.
    pub fn store(&self) -> Store {
        Store(self.rank.job.generation().store.clone())
    }

    /// Tells the job that this rank is advancing, and ends a pause. It never blocks.
    pub fn progress(&self, step: u64) {
        self.rank.job.progress(step);
    }

    /// From now on this rank is in the named part of its step, or with "" in none. `pcoord status`,
    /// a hang's report and the metrics then say where its time goes. See also [`Section`].
    ///
    /// Call it from the thread that trains. It makes no system call. The first 63 bytes of a name
    /// count, and a rank may use 56 names. It does nothing under another launcher than pcoord's.
    pub fn section(&self, name: &str) {
        activity::mark(name.as_bytes());
    }

    /// Announces that this rank will make no progress for up to `duration`. The progress timeout is
    /// suspended for the whole job until then, or until this rank's next progress.
    pub fn pause(&self, duration: Duration) {
        self.rank.job.pause(args::limit(duration));
    }

    /// Asks all ranks to stop at one step. It is async-signal-safe.
    pub fn request_stop(&self) {
        self.rank.job.request_stop();
    }

    /// Whether to save and stop now. Call it on every rank at the same steps: once any rank has
    /// requested a stop, all first see true at the same step. It never waits for another rank.
    pub fn should_stop(&self, step: u64, timeout: Duration) -> Result<bool> {
        self.rank.job.should_stop(step, Deadline::after(timeout))
    }

    /// One vote on one step, by all ranks. It also counts as progress.
    ///
    /// A lost peer or store is no error, but a verdict of `rejoin` alone. `Timeout` names the absent
    /// ranks: repeat the call, or rejoin. `Invalid` if ranks voted ok on different steps.
    pub fn agree(&self, step: u64, ok: bool, timeout: Duration) -> Result<Verdict> {
        let Decision { commit, rejoin, stop } =
            self.rank.job.agree(step, ok, Deadline::after(timeout))?;
        Ok(Verdict { commit, rejoin, stop })
    }

    /// Enters the next generation with the last step that this rank has applied, or `None` if it
    /// holds no whole state. False if its node is drained or the job is over: exit with 0.
    ///
    /// Unless it follows a verdict of `rejoin`, it first ends the others' waits with `PeerLost`.
    /// After `Timeout`, repeat the call. After a loss it needs `pcoord run --restart rejoin`, and is
    /// otherwise `Unsupported`.
    pub fn rejoin(&self, step: Option<u64>, timeout: Duration) -> Result<bool> {
        self.rank.rejoin(step, Deadline::after(timeout), |_| ())
    }

    /// What `rank` of this generation was in the one before, unless it has come in since.
    pub fn previous_rank(&self, rank: u32) -> Option<u32> {
        self.rank.job.generation().lineage.previous_rank(rank)
    }

    /// Ends the whole job, with this rank and `message` as the cause. Every rank's waits fail with
    /// `PeerLost`, and `pcoord run` exits with `code`, which is from 1 to 255. Exit afterwards.
    pub fn abort(&self, code: i32, message: &str, timeout: Duration) -> Result<()> {
        self.rank.job.abort(code, message, Deadline::after(timeout))
    }

    /// Calls `handler` with the rank and the reason when a rank is lost, aborts or revokes the
    /// generation. The rank is `None` if the store itself is lost.
    ///
    /// It runs on a library thread, which it may block, and first hears of this generation's earlier
    /// losses. It is kept through rejoins, and replaces the previous handler.
    pub fn on_peer_lost(
        &self,
        handler: impl Fn(Option<u32>, &str) + Send + Sync + 'static,
    ) -> Result<()> {
        self.rank.job.on_peer_lost(Some(move |rank, why: &str| {
            let _ = thread::catch_host_panic(|| handler((rank != THE_STORE).then_some(rank), why));
        }))
    }

    /// Leaves the job in good order. A rank that hosts the store, or checkpoints that the others
    /// need, stays until they have left, for at most `linger`.
    pub fn shutdown(&self, linger: Duration) {
        self.rank.shutdown(Deadline::after(linger));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Before the others hear that this rank has left, and fail in their turn.
        if std::thread::panicking() {
            job::report_failure(thread::take_host_panic().as_deref().unwrap_or("panicked"));
        }
        self.rank.finish();
    }
}

thread_local! {
    static INNERMOST: Cell<&'static str> = const { Cell::new("") };
}

/// A [section](Job::section) that lasts until this is dropped. The enclosing one then goes on.
///
/// ```
/// # let job = pcoord::Job::join(pcoord::FOREVER)?;
/// let _forward = pcoord::Section::new(&job, "forward");
/// # Ok::<(), pcoord::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the section ends when this is dropped"]
pub struct Section<'a> {
    job: &'a Job,
    outer: &'static str,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a> Section<'a> {
    /// Enters the section.
    pub fn new(job: &'a Job, name: &'static str) -> Self {
        job.section(name);
        Self { job, outer: INNERMOST.replace(name), on_this_thread: PhantomData }
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        INNERMOST.set(self.outer);
        self.job.section(self.outer);
    }
}

/// Tells `pcoord run` or torchrun why this process fails, and returns the code to exit with.
/// It prints nothing.
pub fn fail(message: impl Display) -> ExitCode {
    thread::prepare();
    job::report_failure(&message.to_string());
    ExitCode::FAILURE
}

debug_by_name!(Job, JobOptions);
