//! The handle: a connection, or a view or subgroup that shares one.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::backend::{Backend, Call, StoreOptions, name_the_object};
use super::ended::Ended;
use super::scheme;
use super::unconfirmed::Unconfirmed;
use crate::net::stream::cancelled;
use crate::store::request::{Reply, Request, WHOLE_JOB, group_prefix};
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result};

/// Clones are the same handle. Dropping the last one shuts it down.
#[derive(Clone)]
pub struct Store(Arc<Handle>);

/// Is told why a store has ended.
pub type EndListener = dyn Fn(&Error) + Send + Sync;

/// Boxed, so that a weak reference keeps none of its memory.
type SharedBackend = Arc<Box<dyn Backend>>;

/// Leaves the job when no handle needs it any more.
struct Session {
    /// Calls reach it with no lock, which a fork could find held. An `ArcSwap` would cost each
    /// thread time in proportion to the number of threads.
    connection: Weak<Box<dyn Backend>>,
    /// Keeps the connection until `ended` has been set.
    owned: Mutex<Option<SharedBackend>>,
    ended: OnceLock<SharedBackend>,
    unconfirmed: Arc<Unconfirmed>,
    /// What the first of a job's generations connected with.
    origin: Arc<(String, StoreOptions)>,
    server_is_first_release: AtomicBool,
    has_seen_loss: AtomicBool,
    end_listeners: Mutex<Vec<Weak<EndListener>>>,
    /// A fork may find the lock of `unconfirmed` held.
    process: ProcessLocal,
}

impl Session {
    fn backend(&self) -> SharedBackend {
        // Asked first, so that a late call is never the one that drops the connection.
        if let Some(ended) = self.ended.get() {
            return ended.clone();
        }
        self.connection.upgrade().unwrap_or_else(|| self.ended.wait().clone())
    }

    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        if let Request::Arrive { group, name, collective, .. } = *request
            && self.process.is_here()
            && let Some(reply) =
                self.unconfirmed
                    .resume((group, name), collective, call.deadline, || call.is_closed())?
        {
            return Ok(reply);
        }
        self.backend().call(request, call)
    }

    fn wake(&self) {
        self.backend().wake();
        if self.process.is_here() {
            self.unconfirmed.wake();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.backend().shutdown();
    }
}

#[derive(Clone)]
enum Role {
    Connection,
    Subgroup,
    /// It keeps its subgroup, if it has one, and is shut down with it.
    View(Option<Store>),
}

/// Where this process stands in the job or in a subgroup.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub group: u32,
    pub rank: u32,
    pub size: u32,
}

struct Handle {
    session: Arc<Session>,
    role: Role,
    membership: Membership,
    prefix: Vec<u8>,
    closed: AtomicBool,
}

impl Handle {
    fn shutdown(&self) {
        let already = self.closed.swap(true, Ordering::SeqCst);
        if let Role::Connection = self.role {
            self.session.backend().shutdown();
        }
        self.session.wake();
        if matches!(self.role, Role::Subgroup) && !already {
            self.session.backend().release(self.membership.group);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Role::Subgroup = self.role {
            self.shutdown();
        }
    }
}

/// Dropping it leaves the job, and frees the connection.
pub struct Leaving {
    backend: SharedBackend,
    session: Arc<Session>,
}

impl Leaving {
    /// Also wakes the calls that are blocked.
    pub fn leave(&self) {
        self.backend.shutdown();
        self.session.wake();
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.leave();
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Store(rank {} of {})", self.rank(), self.world_size())
    }
}

impl Store {
    /// Retries until the deadline, since a client may start before its server.
    pub fn connect(address: &str, options: &StoreOptions, deadline: Deadline) -> Result<Self> {
        Self::open(Arc::new((address.to_owned(), options.clone())), options, deadline)
    }

    /// The same member on the same server, in a job that is named for this generation.
    pub fn connect_anew(&self, generation: u64, deadline: Deadline) -> Result<Self> {
        let origin = self.0.session.origin.clone();
        let options =
            StoreOptions { job: format!("{}#{generation}", origin.1.job), ..origin.1.clone() };
        Self::open(origin, &options, deadline)
    }

    fn open(
        origin: Arc<(String, StoreOptions)>,
        options: &StoreOptions,
        deadline: Deadline,
    ) -> Result<Self> {
        options.claim().check()?;
        let backend = scheme::connect(&origin.0, options, deadline)?;
        Ok(Self::of_session(backend, origin, options))
    }

    /// As a connection whose server is lost: every call gives `why`.
    pub fn lost(why: Error, local_ip: IpAddr, options: &StoreOptions) -> Self {
        let origin = Arc::new((String::new(), options.clone()));
        Self::of_session(Box::new(Ended { why, local_ip }), origin, options)
    }

    fn of_session(
        backend: Box<dyn Backend>,
        origin: Arc<(String, StoreOptions)>,
        options: &StoreOptions,
    ) -> Self {
        let backend = Arc::new(backend);
        let session = Arc::new(Session {
            connection: Arc::downgrade(&backend),
            owned: Mutex::new(Some(backend)),
            ended: OnceLock::new(),
            unconfirmed: Arc::default(),
            origin,
            server_is_first_release: AtomicBool::new(false),
            has_seen_loss: AtomicBool::new(false),
            end_listeners: Mutex::default(),
            process: ProcessLocal::new(()),
        });
        let rank = if options.world_size == 0 { 0 } else { options.rank };
        let membership = Membership { group: WHOLE_JOB, rank, size: options.world_size };
        Self::new(session, Role::Connection, membership, Vec::new())
    }

    /// As `connect`, but if the server is not there after a few seconds, tells `still_trying` why.
    pub fn connect_reporting(
        address: &str,
        options: &StoreOptions,
        deadline: Deadline,
        still_trying: impl FnOnce(&Error),
    ) -> Result<Self> {
        let early = deadline.min(Deadline::after(Duration::from_secs(3)));
        match Self::connect(address, options, early) {
            Err(error)
                if matches!(error.kind, Kind::Unreachable | Kind::Timeout | Kind::Protocol)
                    && early.expired()
                    && !deadline.expired() =>
            {
                still_trying(&error);
                Self::connect(address, options, deadline)
            }
            outcome => outcome,
        }
    }

    fn new(session: Arc<Session>, role: Role, membership: Membership, prefix: Vec<u8>) -> Self {
        Self(Arc::new(Handle { session, role, membership, prefix, closed: AtomicBool::new(false) }))
    }

    /// A handle that puts `prefix` before every key, queue and collective's name.
    pub fn view(&self, prefix: impl AsRef<[u8]>) -> Result<Self> {
        self.check_not_ended()?;
        if self.is_closed() {
            return Err(cancelled());
        }
        let role = match &self.0.role {
            Role::Connection => Role::View(None),
            Role::Subgroup => Role::View(Some(self.clone())),
            view => view.clone(),
        };
        let prefix = self.whole(prefix.as_ref()).into_owned();
        Ok(Self::new(self.0.session.clone(), role, self.0.membership, prefix))
    }

    pub(super) fn subgroup(&self, membership: Membership) -> Self {
        Self::new(
            self.0.session.clone(),
            Role::Subgroup,
            membership,
            group_prefix(membership.group),
        )
    }

    /// On the handle that connected, leaves the job and ends the calls of every handle made from it.
    /// On a view or subgroup, ends only its own.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    /// Calls through any handle on the connection say `why` from now on.
    pub fn end(&self, why: String) -> Leaving {
        let (session, why) = (&self.0.session, Kind::Closed.error(why));
        let ended = Ended { why: why.clone(), local_ip: self.local_ip() };
        let ended = session.ended.get_or_init(|| Arc::new(Box::new(ended)));
        let backend = session.owned.lock().take().unwrap_or_else(|| ended.clone());
        let listeners = std::mem::take(&mut *session.end_listeners.lock());
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener(&why));
        Leaving { backend, session: session.clone() }
    }

    /// Has `end` run the listener before it returns, unless the listener has been dropped.
    pub fn on_end(&self, listener: &Arc<EndListener>) -> Result<()> {
        let mut listeners = self.0.session.end_listeners.lock();
        listeners.retain(|it| it.strong_count() > 0);
        listeners.push(Arc::downgrade(listener));
        self.check_not_ended()
    }

    /// Why it has ended, if it has.
    pub fn check_not_ended(&self) -> Result<()> {
        self.backend().why_ended().map_or(Ok(()), Err)
    }

    /// In this handle's subgroup, if it has one.
    pub fn rank(&self) -> u32 {
        self.0.membership.rank
    }

    pub fn world_size(&self) -> u32 {
        self.0.membership.size
    }

    /// Earlier claims of this rank on this server.
    pub fn restarts(&self) -> u32 {
        self.backend().restarts()
    }

    /// This host's address on the route to the server.
    pub fn local_ip(&self) -> IpAddr {
        self.backend().local_ip()
    }

    pub(super) fn membership(&self) -> Membership {
        self.0.membership
    }

    pub(super) fn backend(&self) -> SharedBackend {
        self.0.session.backend()
    }

    /// Set once a native server has said so, for every handle on the connection.
    pub(super) fn server_is_first_release(&self) -> &AtomicBool {
        &self.0.session.server_is_first_release
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.closed.load(Ordering::SeqCst)
            || matches!(&self.0.role, Role::View(Some(subgroup)) if subgroup.is_closed())
    }

    pub(super) fn prefix_len(&self) -> usize {
        self.0.prefix.len()
    }

    /// A key or name as the server knows it.
    pub(super) fn whole<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        match &self.0.prefix[..] {
            [] => key.into(),
            prefix => [prefix, key].concat().into(),
        }
    }

    pub(super) fn call(&self, request: &Request<'_>, deadline: Deadline) -> Result<Reply> {
        let is_closed: &dyn Fn() -> bool = &|| self.is_closed();
        let closed = (!matches!(self.0.role, Role::Connection)).then_some(is_closed);
        let session = &self.0.session;
        let outcome = if self.is_closed() {
            Err(cancelled())
        } else {
            session.call(request, Call { deadline, closed, unconfirmed: &session.unconfirmed })
        };
        outcome.map_err(|error| {
            let error = self.backend().why_ended().unwrap_or(error);
            if error.kind == Kind::PeerLost {
                self.note_loss();
            }
            name_the_object(error, request)
        })
    }

    /// Whether any call on the connection has told of a loss, or of a rank that has left.
    pub fn has_seen_loss(&self) -> bool {
        self.0.session.has_seen_loss.load(Ordering::SeqCst)
    }

    /// If this process now fails, its launcher should blame whoever was lost.
    pub(super) fn note_loss(&self) {
        self.0.session.has_seen_loss.store(true, Ordering::SeqCst);
        if self.0.session.origin.1.among_ranks {
            crate::process::note_peer_lost();
        }
    }
}
