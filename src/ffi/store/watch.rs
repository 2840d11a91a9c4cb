//! Watching keys.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;

use super::{begin, pcoord_store_t};
use crate::Result;
use crate::ffi::args::{self, Out};
use crate::ffi::barrier;
use crate::ffi::status::pcoord_status_t;
use crate::store::change::Change;
use crate::store::client::KeyWatch;
use crate::sys::allocate;

/// Change: the key was created or overwritten, by any call. The data is its whole value.
pub const PCOORD_CHANGE_SET: u32 = 0;
/// Change: the data was appended to a key that existed.
pub const PCOORD_CHANGE_APPEND: u32 = 1;
/// Change: the key was deleted, alone or by a prefix.
pub const PCOORD_CHANGE_DELETE: u32 = 2;
/// Change: the watch fell behind, and changes are missing here. The key is empty. The watch goes on,
/// so read the keys now: whatever changes after that is reported.
pub const PCOORD_CHANGE_MISSED: u32 = 3;

/// The changes to the keys under a prefix.
pub struct pcoord_watch_t(KeyWatch);

/// One change, which the caller owns until pcoord_change_release.
#[repr(C)]
pub struct pcoord_change_t {
    /// One of PCOORD_CHANGE_*.
    pub kind: u32,
    /// Always 0.
    pub reserved: u32,
    /// As pcoord_store_get would take it, on the handle that the watch was made from.
    pub key: *const c_char,
    /// Aligned as by malloc, and followed by a zero byte that len does not count.
    pub data: *const c_void,
    pub len: usize,
    /// Where the data begins in the key's value: 0 unless this is an append.
    pub offset: usize,
}

#[repr(C)]
struct OwnedChange {
    view: pcoord_change_t,
    bytes: Vec<u8>,
}

fn hand_out(change: &Change) -> Result<*const pcoord_change_t> {
    let Change { kind, key, value, offset } = change;
    // A short allocation need not be aligned for every type.
    let len = (value.len() + key.len() + 2).max(align_of::<libc::max_align_t>());
    let mut bytes = allocate::with_capacity(len)?;
    for part in [&value[..], b"\0", key, b"\0"] {
        bytes.extend_from_slice(part);
    }
    let view = pcoord_change_t {
        kind: *kind as u32,
        reserved: 0,
        key: bytes[value.len() + 1..].as_ptr().cast(),
        data: bytes.as_ptr().cast(),
        len: value.len(),
        offset: *offset as usize,
    };
    Ok(Box::into_raw(Box::new(OwnedChange { view, bytes })).cast())
}

/// Starts to watch the keys that begin with `prefix`. Every change that any client makes to them
/// after this returns is reported, in the server's order; keys that exist already are not. The
/// caller destroys `*out`, before or after `store`. It works until the connection, or the subgroup
/// that it is in, is shut down. PCOORD_ERR_UNSUPPORTED behind redis://, torch:// and cupy://.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_watch(
    store: *mut pcoord_store_t,
    prefix: *const c_char,
    timeout_ms: i64,
    out: *mut *mut pcoord_watch_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_watch", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        out.give(pcoord_watch_t(store.watch_keys(args::c_bytes(prefix, "prefix")?, deadline)?));
        Ok(())
    })
}

/// Takes the next change. A timeout of 0 takes only one that has reached this process, and
/// PCOORD_ERR_TIMEOUT loses nothing. The watch ends for good, after the changes that it has
/// received, with PCOORD_ERR_PEER_LOST where pcoord_store_get would fail so, and with
/// PCOORD_ERR_CLOSED when its connection or subgroup is shut down.
/// A rejoin ends a watch on the job's store at once, with PCOORD_ERR_CLOSED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_watch_next(
    watch: *mut pcoord_watch_t,
    timeout_ms: i64,
    out: *mut *const pcoord_change_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_watch_next", || unsafe {
        let out = Out::new(out, "out")?;
        let watch = &args::handle(watch, "watch")?.0;
        out.set(watch.next_as(args::deadline(timeout_ms, "timeout_ms")?, hand_out)?);
        Ok(())
    })
}

/// Frees a change, from any thread, even after its watch is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_change_release(change: *const pcoord_change_t) {
    barrier::void("pcoord_change_release", || {
        // SAFETY: every change is the first field of a boxed `OwnedChange`.
        drop(unsafe { args::take(change.cast::<OwnedChange>()) });
    })
}

/// A descriptor for poll or epoll that is readable while pcoord_watch_next has a change or an error
/// to give at once. The watch owns it: do not read or close it. On failure *fd is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_watch_fd(
    watch: *mut pcoord_watch_t,
    fd: *mut c_int,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_watch_fd", || unsafe {
        let fd = Out::fd(fd)?;
        fd.set(args::handle(watch, "watch")?.0.descriptor()?.as_raw_fd());
        Ok(())
    })
}

/// Ends the watch, and discards the changes that were not taken. The store stays usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_watch_shutdown(watch: *mut pcoord_watch_t) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_watch_shutdown", || unsafe {
        args::handle(watch, "watch")?.0.shutdown()
    })
}

/// Shuts down and frees, without waiting for the server. In a forked child it leaves the parent's
/// watch alone, and other calls are PCOORD_ERR_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_watch_destroy(watch: *mut pcoord_watch_t) {
    // SAFETY: the header's contract.
    barrier::void("pcoord_watch_destroy", || drop(unsafe { args::take(watch) }))
}
