//! Bytes that the library hands to the caller.

use std::ffi::c_void;

use super::{args, barrier};

/// Bytes that the caller owns until pcoord_buffer_release.
#[repr(C)]
pub struct pcoord_buffer_t {
    /// Followed by a zero byte that len does not count.
    pub data: *const c_void,
    pub len: usize,
}

#[repr(C)]
struct OwnedBuffer {
    view: pcoord_buffer_t,
    bytes: Vec<u8>,
}

/// Reserve one spare byte in `bytes` to save a copy.
pub(super) fn hand_out(mut bytes: Vec<u8>) -> *const pcoord_buffer_t {
    let len = bytes.len();
    bytes.reserve_exact(1);
    bytes.push(0);
    let view = pcoord_buffer_t { data: bytes.as_ptr().cast(), len };
    Box::into_raw(Box::new(OwnedBuffer { view, bytes })).cast()
}

/// Frees a buffer, from any thread, even after the handle that gave it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_buffer_release(buffer: *const pcoord_buffer_t) {
    barrier::void("pcoord_buffer_release", || {
        // SAFETY: every buffer is the first field of a boxed `OwnedBuffer`.
        drop(unsafe { args::take(buffer.cast::<OwnedBuffer>()) });
    })
}
