//! The store's client: connecting, views, and leaving.

pub mod buffers;

pub mod keys;

pub mod queues;

pub mod collectives;

pub mod watch;

use std::ffi::c_char;

use super::args::{self, Out};
use super::barrier;
use super::options::{self, Options};
use super::server::optional_duration;
use super::status::pcoord_status_t;
use crate::bail;
use crate::net::Token;
use crate::store::{Store, StoreOptions};
use crate::{Deadline, Result};

/// Store flag: use TCP even to a server on this host.
pub const PCOORD_STORE_TCP_ONLY: u32 = 1;

/// A client of a store, or a view or subgroup that shares one's connection.
///
/// Each call is one round trip, and a call that is blocked does not delay another thread's. Any may
/// fail with PCOORD_ERR_TIMEOUT, PCOORD_ERR_PEER_LOST (the server is gone), PCOORD_ERR_LIMIT, or
/// PCOORD_ERR_UNSUPPORTED where another system's server cannot do it. A frozen server holds a call
/// for at most 250 ms past its deadline, or 500 ms behind torch:// and redis://. A write that timed
/// out may have applied.
pub struct pcoord_store_t {
    store: Store,
    owned_by_job: bool,
}

impl pcoord_store_t {
    pub(super) fn new(store: Store) -> Self {
        Self { store, owned_by_job: false }
    }

    pub(super) fn of_job(store: Store) -> Self {
        Self { store, owned_by_job: true }
    }
}

#[repr(C)]
pub struct pcoord_store_options_t {
    pub size: usize,
    pub token: *const c_char,
    /// Different jobs share nothing; PyTorch and CuPy clients are in the unnamed one.
    pub job: *const c_char,
    pub rank: u32,
    /// 0: use keys only, and take no part in collectives.
    pub world_size: u32,
    /// How long this member, or the server while a call waits, may be silent before it is lost.
    /// Default: the server's.
    pub heartbeat_timeout_ms: i64,
    /// PCOORD_STORE_*.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: size first, no padding, and integers and pointers only.
unsafe impl Options for pcoord_store_options_t {
    const FIRST_SIZE: usize = 32;
}

/// The handle and the deadline, which every call that talks to the server begins with.
unsafe fn begin<'a>(
    store: *const pcoord_store_t,
    timeout_ms: i64,
) -> Result<(&'a Store, Deadline)> {
    // SAFETY: the caller's contract.
    let handle = unsafe { args::handle(store, "store") }?;
    Ok((&handle.store, args::deadline(timeout_ms, "timeout_ms")?))
}

/// Connects to `address`: HOST:PORT, or that behind torch://, cupy:// or redis://. Retries until
/// the deadline, so the server may start later. Options may be NULL. The caller destroys `*out`.
///
/// PCOORD_ERR_UNREACHABLE: nothing is listening. PCOORD_ERR_PROTOCOL, or PCOORD_ERR_TIMEOUT if it
/// is silent: the listener is not a store. PCOORD_ERR_REFUSED: a wrong token, another world size,
/// or a rank that is taken. PCOORD_ERR_LIMIT: the server is out of descriptors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_connect(
    address: *const c_char,
    options: *const pcoord_store_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_store_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_connect", || unsafe {
        let out = Out::new(out, "out")?;
        let address = args::string(address, "address")?;
        let given = options::read(options, "options")?;
        let flags = args::flags(given.flags, PCOORD_STORE_TCP_ONLY, "options.flags")?;
        if given.reserved != 0 {
            crate::bail!(Unsupported, "options.reserved is {}, not 0", given.reserved);
        }
        let options = StoreOptions {
            token: args::optional_string(given.token, "options.token")?.and_then(Token::new),
            job: args::optional_string(given.job, "options.job")?.unwrap_or_default().to_owned(),
            rank: given.rank,
            world_size: given.world_size,
            heartbeat_timeout: optional_duration(
                given.heartbeat_timeout_ms,
                "options.heartbeat_timeout_ms",
            )?,
            tcp_only: flags & PCOORD_STORE_TCP_ONLY != 0,
            among_ranks: crate::job::detect::pcoord::is_own_place(given.rank, given.world_size),
            ..StoreOptions::default()
        };
        let deadline = args::deadline(timeout_ms, "timeout_ms")?;
        out.give(pcoord_store_t::new(Store::connect(address, &options, deadline)?));
        Ok(())
    })
}

/// Makes a handle that puts `prefix`, as it stands, before every key, queue and collective's name.
/// The caller destroys `*out`, before or after `store`. It works until the connection, or the
/// subgroup that it is a view of, is shut down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_view(
    store: *mut pcoord_store_t,
    prefix: *const c_char,
    out: *mut *mut pcoord_store_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_view", || unsafe {
        let out = Out::new(out, "out")?;
        let view = args::handle(store, "store")?.store.view(args::c_bytes(prefix, "prefix")?)?;
        out.give(pcoord_store_t::new(view));
        Ok(())
    })
}

/// This process's rank among those that this handle's collectives join. UINT32_MAX if `store` is
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_rank(store: *const pcoord_store_t) -> u32 {
    // SAFETY: the header's contract.
    barrier::value("pcoord_store_rank", u32::MAX, || unsafe {
        Ok(args::handle(store, "store")?.store.rank())
    })
}

/// How many ranks this handle's collectives join. 0 for a client with no rank, or if `store` is
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_world_size(store: *const pcoord_store_t) -> u32 {
    // SAFETY: the header's contract.
    barrier::value("pcoord_store_world_size", 0, || unsafe {
        Ok(args::handle(store, "store")?.store.world_size())
    })
}

/// Leaves in good order, waiting at most 250 ms for the server to hear it; a member that ends
/// without this is lost. On a view it ends only that view's calls, and on a subgroup it leaves the
/// subgroup.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_shutdown(store: *mut pcoord_store_t) -> pcoord_status_t {
    barrier::status("pcoord_store_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { args::handle(store, "store") }?.store.shutdown();
        Ok(())
    })
}

/// Shuts down as pcoord_store_shutdown does, and frees the handle. Does nothing to a job's own
/// store, which goes with its job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_destroy(store: *mut pcoord_store_t) {
    barrier::value("pcoord_store_destroy", (), || {
        // SAFETY: the header's contract.
        if unsafe { store.as_ref() }.is_some_and(|handle| handle.owned_by_job) {
            bail!(Invalid, "store belongs to a job, which destroys it");
        }
        // SAFETY: the header's contract.
        if let Some(handle) = unsafe { args::take(store) } {
            handle.store.shutdown();
        }
        Ok(())
    })
}
