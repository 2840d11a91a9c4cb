//! This process as one rank of a job, under any launcher or none.

pub mod detect;
pub mod interface;
pub(crate) mod join;
mod peer_lost;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use join::Explanation;

use self::peer_lost::PeerLostListener;
use crate::net::Token;
use crate::store::Store;
use crate::{Deadline, Result, bail, process};

/// What a peer-lost listener is given in place of a rank, when it is the store that was lost.
pub const THE_STORE: u32 = u32::MAX;
const LINGER_TO_FINISH: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Info {
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    pub local_size: u32,
    pub node_rank: u32,
    pub node_count: u32,
    /// Restarts of the whole job.
    pub attempt: u32,
    /// Restarts of this rank alone.
    pub restarts: u32,
    pub launcher: &'static str,
}

/// Clones are the same job. Dropping the last one leaves it, without lingering.
#[derive(Clone)]
pub struct Job(Arc<Shared>);

struct Shared {
    peer_lost: PeerLostListener,
    joined: join::Joined,
    stop_requested: AtomicBool,
}

impl Job {
    /// Returns once every rank has joined. `store` overrides `PCOORD_STORE` and the launcher's.
    pub fn join(store: Option<&str>, deadline: Deadline) -> Result<Self> {
        let joined = join::join(store, deadline)?;
        let (peer_lost, stop_requested) = Default::default();
        Ok(Self(Arc::new(Shared { peer_lost, joined, stop_requested })))
    }

    pub fn info(&self) -> &Info {
        &self.0.joined.info
    }

    pub fn store(&self) -> &Store {
        &self.0.joined.store
    }

    pub fn token(&self) -> Option<&Token> {
        self.0.joined.token.as_ref()
    }

    /// The address by which the other ranks reach this host.
    pub fn host_ip(&self) -> IpAddr {
        self.0.joined.host_ip
    }

    pub fn progress(&self, step: u64) {
        self.store().progress(step);
    }

    /// Excuses the job from progress for this long, or until this rank's next step.
    pub fn pause(&self, length: Option<Duration>) {
        self.store().pause(length);
    }

    /// Runs `listener` on a thread of its own for each loss, earlier ones included. It replaces the
    /// previous one, after waiting for a call of that.
    pub fn on_peer_lost(
        &self,
        listener: Option<impl Fn(u32, &str) + Send + 'static>,
    ) -> Result<()> {
        self.0.peer_lost.clear();
        listener.map_or(Ok(()), |listener| self.0.peer_lost.set(self.store(), listener))
    }

    /// Safe in a signal handler: the request travels with the next `should_stop`.
    pub fn request_stop(&self) {
        self.0.stop_requested.store(true, Ordering::Relaxed);
    }

    /// Once any rank has requested a stop, this turns true at the same step on all of them.
    pub fn should_stop(&self, step: u64, deadline: Deadline) -> Result<bool> {
        self.store().should_stop(step, self.0.stop_requested.load(Ordering::Relaxed), deadline)
    }

    /// Ends the whole job, with this rank as the cause. This process carries on.
    pub fn abort(&self, code: i32, message: &str, deadline: Deadline) -> Result<()> {
        if !(1..=255).contains(&code) {
            bail!(Invalid, "code is {code}; an exit code for a failure is from 1 to 255");
        }
        process::report_failure(message);
        self.store().abort(code, message, deadline)
    }

    pub fn shutdown(&self, linger: Deadline) {
        self.store().shutdown();
        if let Some(server) = &self.0.joined.server {
            server.shutdown(linger);
        }
    }

    /// Shuts down with the usual linger, once a running listener has returned.
    pub fn finish(&self) {
        // First, so that a listener that is blocked in the store returns.
        self.store().shutdown();
        self.0.peer_lost.clear();
        self.shutdown(Deadline::after(LINGER_TO_FINISH));
    }
}

/// Tells whoever started this process or task why it fails, whether or not it has joined a job.
pub fn report_failure(message: &str) {
    detect::torchrun::forward_failures();
    process::report_failure(message);
}
