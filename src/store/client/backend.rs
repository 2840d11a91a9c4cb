//! What a kind of server must offer to stand behind a [`Store`](super::Store).

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::unconfirmed::Unconfirmed;
use crate::net::Token;
pub use crate::store::limits::GRACE;
use crate::store::request::{Claim, Reply, Request};
use crate::store::wording::named;
use crate::{Deadline, Error, Kind, Result};

#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    pub token: Option<Token>,
    pub job: String,
    pub rank: u32,
    /// 0 uses keys only, and takes no part in collectives.
    pub world_size: u32,
    /// How long this member may be silent, and how long it bears a silent server.
    /// The default is the server's.
    pub heartbeat_timeout: Option<Duration>,
    /// Use TCP even to a server on this host.
    pub tcp_only: bool,
    /// Going vacates the rank, rather than marking it as left.
    pub transient: bool,
    /// Who runs the server, such as "rank 0 (host a, pid 7)", to be named if it is lost.
    pub hosted_by: Option<String>,
    /// The members are the ranks of this process's job, so a loss here can excuse its failure.
    pub among_ranks: bool,
    /// The server has been listening, so if it is not now, it is lost and no wait will bring it.
    pub has_listened: bool,
}

impl StoreOptions {
    /// This process, as these options describe it.
    pub fn claim(&self) -> Claim {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Claim {
            job: self.job.clone(),
            rank: self.rank,
            world_size: self.world_size,
            host: host.to_string_lossy().into_owned(),
            pid: std::process::id(),
            heartbeat_timeout: self.heartbeat_timeout,
            transient: self.transient,
            has_token: self.token.is_some(),
        }
    }
}

/// The terms of one call.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub deadline: Deadline,
    /// For a call through a view or subgroup: whether that handle has been shut down.
    pub closed: Option<&'a dyn Fn() -> bool>,
    /// For a collective that the server does not answer in time.
    pub unconfirmed: &'a Arc<Unconfirmed>,
}

impl Call<'_> {
    pub fn is_closed(&self) -> bool {
        self.closed.is_some_and(|closed| closed())
    }
}

pub trait Backend: Send + Sync {
    /// A call that is blocked must not delay another thread's. The front adds the object to errors,
    /// but a timeout that is not the server's word must pass through [`unanswered`].
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply>;

    /// Makes blocked calls look at [`Call::is_closed`] again.
    fn wake(&self);

    /// Leaves in good order, and ends every call with `Closed`. May be called again.
    fn shutdown(&self);

    /// This rank is done with a subgroup.
    fn release(&self, _group: u32) {}

    /// Ends a watch on the server, if it has that one. Must not block.
    fn unwatch(&self, _watch: u64) {}

    /// Must not block.
    fn progress(&self, _step: u64) {}

    /// Must not block.
    fn pause(&self, _length: Option<Duration>) {}

    /// Whether the server is pcoord's own, of any release.
    fn is_native(&self) -> bool {
        false
    }

    /// Only for the store of a generation that is over.
    fn why_ended(&self) -> Option<Error> {
        None
    }

    fn restarts(&self) -> u32 {
        0
    }

    fn local_ip(&self) -> IpAddr;
}

/// Puts in front the key, queue or round that the request is about, if it is about one.
fn with_object(error: Error, request: &Request<'_>) -> Error {
    let Some((noun, name, _)) = request.subject() else { return error };
    error.context(named(noun, name))
}

/// The server's word on such a wait says what was awaited.
fn is_timeout_for_data(error: &Error, request: &Request<'_>) -> bool {
    error.kind == Kind::Timeout
        && matches!(request, Request::Get { .. } | Request::Wait { .. } | Request::QueuePop { .. })
}

/// For a back end's failure to hear from its server.
#[cold]
pub(super) fn unanswered(error: Error, request: &Request<'_>) -> Error {
    if is_timeout_for_data(&error, request) { with_object(error, request) } else { error }
}

#[cold]
pub(super) fn name_the_object(error: Error, request: &Request<'_>) -> Error {
    if is_timeout_for_data(&error, request) { error } else { with_object(error, request) }
}
