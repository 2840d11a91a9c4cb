//! Values, and lists of them, handed to the caller.

use bytes::Bytes;

use crate::Result;
use crate::ffi::buffer::{self, pcoord_buffer_t};
use crate::ffi::{args, barrier};
use crate::sys::allocate;

/// Several buffers, which the caller owns together until pcoord_buffers_release.
#[repr(C)]
pub struct pcoord_buffers_t {
    /// Never released singly. An item that is missing, as opposed to empty, has NULL data.
    pub items: *const *const pcoord_buffer_t,
    pub count: usize,
}

#[repr(C)]
struct OwnedBuffers {
    view: pcoord_buffers_t,
    pointers: Vec<*const pcoord_buffer_t>,
    items: Vec<pcoord_buffer_t>,
    bytes: Vec<u8>,
}

pub(super) fn hand_out_one(value: &[u8]) -> Result<*const pcoord_buffer_t> {
    let mut bytes = allocate::with_capacity(value.len() + 1)?;
    bytes.extend_from_slice(value);
    Ok(buffer::hand_out(bytes))
}

pub(super) fn hand_out_many<'a>(
    values: impl ExactSizeIterator<Item = Option<&'a Bytes>> + Clone,
) -> Result<*const pcoord_buffers_t> {
    // Each item has a terminator, and starts where malloc would start it, so that it can be cast.
    let room = |value: &Bytes| (value.len() + 1).next_multiple_of(align_of::<libc::max_align_t>());
    let mut bytes = allocate::with_capacity(values.clone().flatten().map(room).sum())?;
    for value in values.clone().flatten() {
        let end = bytes.len() + room(value);
        bytes.extend_from_slice(value);
        bytes.resize(end, 0);
    }
    let mut next = bytes.as_ptr();
    let item = |value: Option<&Bytes>| match value {
        Some(value) => {
            let data = next.cast();
            next = next.wrapping_add(room(value));
            pcoord_buffer_t { data, len: value.len() }
        }
        None => pcoord_buffer_t { data: std::ptr::null(), len: 0 },
    };
    let items = allocate::collect(values.map(item))?;
    let pointers = allocate::collect(items.iter().map(std::ptr::from_ref))?;
    let view = pcoord_buffers_t { items: pointers.as_ptr(), count: pointers.len() };
    Ok(Box::into_raw(Box::new(OwnedBuffers { view, pointers, items, bytes })).cast())
}

/// Frees a list and its items, from any thread, even after the handle that gave it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_buffers_release(buffers: *const pcoord_buffers_t) {
    barrier::value("pcoord_buffers_release", (), || {
        // SAFETY: every list is the first field of a boxed `OwnedBuffers`.
        drop(unsafe { args::take(buffers.cast::<OwnedBuffers>()) });
        Ok(())
    })
}
