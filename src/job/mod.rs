//! This process as one rank of a job, under any launcher or none.

pub mod agent;
pub mod detect;
pub mod generation;
pub mod interface;
pub(crate) mod join;
mod peer_lost;
mod rejoin;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
pub use join::Explanation;

use self::detect::Placement;
use self::generation::Lineage;
use self::peer_lost::PeerLostListener;
use crate::net::Token;
use crate::process::activity;
use crate::store::limits::kept_reason;
use crate::store::{Leaving, Server, Store};
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::{Deadline, Result, bail, process};

/// What a peer-lost listener is given in place of a rank, when it is the store that was lost.
pub const THE_STORE: u32 = u32::MAX;
pub const LINGER_TO_FINISH: Duration = Duration::from_secs(60);
/// For what is left once nobody need be waited for: a rank that fails there fails all the others.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);

/// Dropping it leaves the job, without lingering.
pub struct Job {
    peer_lost: PeerLostListener,
    pub launcher: &'static str,
    generation: ArcSwap<Generation>,
    /// If this rank hosts the store.
    server: Option<Server>,
    pub token: Option<Token>,
    /// The socket of the launcher that holds this rank's checkpoints.
    pub holder: Option<String>,
    host: ProcessLocal<rejoin::Host>,
    /// Held for the length of a vote or a rejoin.
    progress: Mutex<rejoin::Progress>,
    stop_requested: AtomicBool,
    /// A stop has been requested, here or elsewhere, and is for the whole job.
    is_stopping: AtomicBool,
    is_closed: AtomicBool,
}

/// This rank's part in the job, from one rejoin to the next.
pub struct Generation {
    pub info: Placement<u32>,
    pub lineage: Lineage,
    pub store: Store,
    /// The address by which the other ranks reach this host.
    pub host_ip: IpAddr,
}

impl Generation {
    fn end(&self) -> Leaving {
        self.store.end(format!(
            "this handle belongs to generation {}, which this rank has left by pcoord_job_rejoin",
            self.lineage.generation
        ))
    }
}

impl Job {
    #[inline]
    pub fn generation(&self) -> Guard<Arc<Generation>> {
        self.generation.load()
    }

    /// A lost rank comes back in the same generation, and the others wait for it.
    pub fn restarts_ranks_singly(&self) -> bool {
        matches!(self.host.get(), Ok(rejoin::Host::Nobody))
    }

    /// Runs `listener` on a thread of its own for each loss, earlier ones included. It replaces the
    /// previous one, after waiting for a call of that.
    pub fn on_peer_lost(
        &self,
        listener: Option<impl Fn(u32, &str) + Send + Sync + 'static>,
    ) -> Result<()> {
        self.peer_lost.clear();
        listener.map_or(Ok(()), |listener| self.peer_lost.set(Arc::new(listener)))
    }

    pub fn progress(&self, step: u64) {
        self.generation().store.progress(step);
        activity::step(step);
    }

    /// With `None`, for any length of time.
    pub fn pause(&self, length: Option<Duration>) {
        self.generation().store.pause(length);
        activity::pause();
    }

    /// Safe in a signal handler: the request travels with the next `should_stop` or vote.
    pub fn request_stop(&self) {
        self.stop_requested.store(true, Ordering::Relaxed);
    }

    /// Once any rank has requested a stop, this turns true at the same step on all of them.
    pub fn should_stop(&self, step: u64, deadline: Deadline) -> Result<bool> {
        self.generation().store.should_stop(step, self.wants_stop(deadline), deadline)
    }

    /// Ends the whole job, with this rank as the cause. This process carries on.
    pub fn abort(&self, code: i32, message: &str, deadline: Deadline) -> Result<()> {
        if !(1..=255).contains(&code) {
            bail!(Invalid, "code is {code}; an exit code for a failure is from 1 to 255");
        }
        process::report_failure(message);
        let store = self.generation().store.clone();
        match (store.abort(code, message, deadline), self.host.get()) {
            (Err(_), Ok(rejoin::Host::Launcher(agent, _))) if store.check_not_ended().is_err() => {
                let message = kept_reason(message).to_owned();
                agent.ask(agent::Question::Abort { code, message }, deadline, || ()).map(drop)
            }
            (outcome, _) => outcome,
        }
    }

    fn leave(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        if let Ok(rejoin::Host::Launcher(agent, _)) = self.host.get() {
            agent.closed.set();
        }
        self.generation().store.shutdown();
        self.give_up_rejoin();
    }

    pub fn shutdown(&self, linger: Deadline) {
        self.leave();
        if let Some(server) = &self.server {
            server.shutdown(linger);
        }
    }

    /// Shuts down with the usual linger, once a running listener has returned.
    pub fn finish(&self) {
        // First, so that a listener that is blocked in the store returns.
        self.leave();
        self.peer_lost.clear();
        self.shutdown(Deadline::after(LINGER_TO_FINISH));
    }
}

/// Tells whoever started this process or task why it fails, whether or not it has joined a job.
pub fn report_failure(message: &str) {
    detect::error_file::forward_failures();
    process::report_failure(message);
}
