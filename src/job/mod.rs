//! This process as one rank of a job, under any launcher or none.

pub mod detect;
pub mod interface;
pub(crate) mod join;
mod peer_lost;

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use join::Explanation;

use self::detect::Placement;
use self::peer_lost::PeerLostListener;
use crate::net::Token;
use crate::store::{Server, Store};
use crate::{Deadline, Result, bail, process};

/// What a peer-lost listener is given in place of a rank, when it is the store that was lost.
pub const THE_STORE: u32 = u32::MAX;
const LINGER_TO_FINISH: Duration = Duration::from_secs(60);

/// Dropping it leaves the job, without lingering.
pub struct Job {
    peer_lost: PeerLostListener,
    pub info: Placement<u32>,
    pub launcher: &'static str,
    pub store: Store,
    /// If this rank hosts the store.
    server: Option<Server>,
    pub token: Option<Token>,
    /// The address by which the other ranks reach this host.
    pub host_ip: IpAddr,
    stop_requested: AtomicBool,
}

impl Job {
    /// Runs `listener` on a thread of its own for each loss, earlier ones included. It replaces the
    /// previous one, after waiting for a call of that.
    pub fn on_peer_lost(
        &self,
        listener: Option<impl Fn(u32, &str) + Send + 'static>,
    ) -> Result<()> {
        self.peer_lost.clear();
        listener.map_or(Ok(()), |listener| self.peer_lost.set(&self.store, listener))
    }

    /// Safe in a signal handler: the request travels with the next `should_stop`.
    pub fn request_stop(&self) {
        self.stop_requested.store(true, Ordering::Relaxed);
    }

    /// Once any rank has requested a stop, this turns true at the same step on all of them.
    pub fn should_stop(&self, step: u64, deadline: Deadline) -> Result<bool> {
        self.store.should_stop(step, self.stop_requested.load(Ordering::Relaxed), deadline)
    }

    /// Ends the whole job, with this rank as the cause. This process carries on.
    pub fn abort(&self, code: i32, message: &str, deadline: Deadline) -> Result<()> {
        if !(1..=255).contains(&code) {
            bail!(Invalid, "code is {code}; an exit code for a failure is from 1 to 255");
        }
        process::report_failure(message);
        self.store.abort(code, message, deadline)
    }

    pub fn shutdown(&self, linger: Deadline) {
        self.store.shutdown();
        if let Some(server) = &self.server {
            server.shutdown(linger);
        }
    }

    /// Shuts down with the usual linger, once a running listener has returned.
    pub fn finish(&self) {
        // First, so that a listener that is blocked in the store returns.
        self.store.shutdown();
        self.peer_lost.clear();
        self.shutdown(Deadline::after(LINGER_TO_FINISH));
    }
}

/// Tells whoever started this process or task why it fails, whether or not it has joined a job.
pub fn report_failure(message: &str) {
    detect::error_file::forward_failures();
    process::report_failure(message);
}
