//! The store's server.

use std::ffi::{CString, c_char};
use std::time::Duration;

use super::args::{self, Out};
use super::barrier;
use super::options::{self, Options};
use super::status::pcoord_status_t;
use crate::net::Token;
use crate::store::{Limits, Server, ServerOptions};
use crate::{Result, text};

/// Server flag: do not also offer clients on this host a Unix socket, which is faster than TCP.
pub const PCOORD_SERVER_TCP_ONLY: u32 = 1;
/// Server flag: lost ranks will be started again, so the others' waits for keys go on meanwhile.
pub const PCOORD_SERVER_RESTART_RANKS: u32 = 2;

/// A store's server, on a thread of its own in this process.
pub struct pcoord_server_t {
    server: Server,
    address: CString,
}

#[repr(C)]
pub struct pcoord_server_options_t {
    pub size: usize,
    /// With a token, only native clients that prove it are served. It never crosses the wire.
    pub token: *const c_char,
    /// Needed only for CuPy clients, whose barrier carries none.
    pub world_size: u32,
    /// PCOORD_SERVER_*.
    pub flags: u32,
    /// Bytes in a key or name. Default: 8,192.
    pub max_key: usize,
    /// Bytes in a value. Default: 256 MiB; at most 1 GiB.
    pub max_value: usize,
    /// Bytes in all keys, values, queues and open collectives. Default: 2 GiB.
    pub max_memory: usize,
    /// How long a new connection may take to say who it is. Default: 30 s.
    pub handshake_timeout_ms: i64,
    /// How long a member may be silent before it is lost. Default: 300 s; at least 10 ms.
    pub heartbeat_timeout_ms: i64,
}

// SAFETY: size first, no padding, and integers and pointers only.
unsafe impl Options for pcoord_server_options_t {
    const FIRST_SIZE: usize = 24;
}

/// A length of time in an options struct, where 0 leaves the default.
pub(super) fn optional_duration(millis: i64, name: &str) -> Result<Option<Duration>> {
    let duration = args::timeout(millis, name)?.unwrap_or(Duration::MAX);
    Ok((millis != 0).then_some(duration))
}

impl pcoord_server_options_t {
    fn limits(&self) -> Result<Limits> {
        let default = Limits::default();
        let size = |given, default| if given == 0 { default } else { given };
        let handshake =
            optional_duration(self.handshake_timeout_ms, "options.handshake_timeout_ms")?;
        let heartbeat =
            optional_duration(self.heartbeat_timeout_ms, "options.heartbeat_timeout_ms")?;
        Ok(Limits {
            max_key: size(self.max_key, default.max_key),
            max_value: size(self.max_value, default.max_value),
            max_memory: size(self.max_memory, default.max_memory),
            handshake_timeout: handshake.unwrap_or(default.handshake_timeout),
            heartbeat_timeout: heartbeat.unwrap_or(default.heartbeat_timeout),
        })
    }
}

/// Starts a server on exactly `address`, which is HOST:PORT; port 0 picks a free one. Options may
/// be NULL. The caller destroys `*out`. A taken port is PCOORD_ERR_ADDRESS_IN_USE. A name that
/// does not resolve is awaited for up to 60 s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_server_start(
    address: *const c_char,
    options: *const pcoord_server_options_t,
    out: *mut *mut pcoord_server_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_server_start", || unsafe {
        let out = Out::new(out, "out")?;
        let address = args::string(address, "address")?;
        let given = options::read(options, "options")?;
        let known = PCOORD_SERVER_TCP_ONLY | PCOORD_SERVER_RESTART_RANKS;
        let flags = args::flags(given.flags, known, "options.flags")?;
        let options = ServerOptions {
            token: args::optional_string(given.token, "options.token")?.and_then(Token::new),
            world_size: given.world_size,
            limits: given.limits()?,
            tcp_only: flags & PCOORD_SERVER_TCP_ONLY != 0,
            restart_ranks: flags & PCOORD_SERVER_RESTART_RANKS != 0,
            ..ServerOptions::default()
        };
        let server = Server::start(address, options)?;
        out.give(pcoord_server_t { address: text::c_string(server.address()), server });
        Ok(())
    })
}

/// The bound HOST:PORT, owned by the server. NULL if `server` is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_server_address(server: *const pcoord_server_t) -> *const c_char {
    barrier::value("pcoord_server_address", std::ptr::null(), || {
        // SAFETY: the header's contract.
        Ok(unsafe { args::handle(server, "server") }?.address.as_ptr())
    })
}

/// Keeps serving until the last client has left or linger_ms has passed, and then stops; either way
/// the result is PCOORD_OK. Replies already made get up to 1 s more to be sent. The calls of
/// clients that remain end with PCOORD_ERR_PEER_LOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_server_shutdown(
    server: *mut pcoord_server_t,
    linger_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_server_shutdown", || {
        // SAFETY: the header's contract.
        let server = unsafe { args::handle(server, "server") }?;
        server.server.shutdown(args::deadline(linger_ms, "linger_ms")?);
        Ok(())
    })
}

/// Shuts down with a linger of 0, and frees the server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_server_destroy(server: *mut pcoord_server_t) {
    barrier::void("pcoord_server_destroy", || {
        // SAFETY: the header's contract.
        drop(unsafe { args::take(server) });
    })
}
