//! Collectives.

use std::ffi::{c_char, c_void};

use super::buffers::{hand_out_many, pcoord_buffers_t};
use super::{begin, pcoord_store_t};
use crate::bail;
use crate::ffi::args::{self, Out};
use crate::ffi::barrier;
use crate::ffi::status::pcoord_status_t;
use crate::store::reduce::{Operation, Reduction, Type};

/// The colour of a rank that takes part in a split but joins no subgroup.
pub const PCOORD_NO_COLOR: i32 = -1;

/// Allreduce operation: the sum.
pub const PCOORD_REDUCE_SUM: u32 = 1;
/// Allreduce operation: the minimum.
pub const PCOORD_REDUCE_MIN: u32 = 2;
/// Allreduce operation: the maximum.
pub const PCOORD_REDUCE_MAX: u32 = 3;

/// Element type: int32_t.
pub const PCOORD_TYPE_INT32: u32 = 16;
/// Element type: int64_t.
pub const PCOORD_TYPE_INT64: u32 = 17;
/// Element type: uint32_t.
pub const PCOORD_TYPE_UINT32: u32 = 18;
/// Element type: uint64_t.
pub const PCOORD_TYPE_UINT64: u32 = 19;
/// Element type: float.
pub const PCOORD_TYPE_FLOAT32: u32 = 20;
/// Element type: double.
pub const PCOORD_TYPE_FLOAT64: u32 = 21;

/// Waits until every rank has called it with this name.
///
/// For every collective: a name may be reused for ever, and the server decides each round.
/// PCOORD_ERR_TIMEOUT lists the absent ranks and means that this rank's arrival was withdrawn. If
/// a stalled server does not confirm that within 250 ms, the message says that the arrival may still
/// count: make the same call again, which gives that round's result or else arrives anew.
/// While a rank is lost or has left they fail at once with PCOORD_ERR_PEER_LOST and name it, but a
/// completed round stays a success. A mismatched kind, root or len is PCOORD_ERR_INVALID for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_barrier(
    store: *mut pcoord_store_t,
    name: *const c_char,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_barrier", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        store.barrier(args::c_bytes(name, "name")?, deadline)
    })
}

/// A collective that copies `len` bytes from the root's `data` to every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_broadcast(
    store: *mut pcoord_store_t,
    name: *const c_char,
    root: u32,
    data: *mut c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_broadcast", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        let name = args::c_bytes(name, "name")?;
        store.broadcast(name, root, args::array_mut(data.cast(), len, "data")?, deadline)
    })
}

/// A collective in which `all` receives world_size * len bytes, in rank order. `mine` may point
/// into `all`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_allgather(
    store: *mut pcoord_store_t,
    name: *const c_char,
    mine: *const c_void,
    len: usize,
    all: *mut c_void,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_allgather", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        if all.is_null() && len > 0 {
            return Err(args::null("all"));
        }
        let name = args::c_bytes(name, "name")?;
        let gathered = store.allgather(name, args::bytes(mine, len, "mine")?, deadline)?;
        args::array_mut(all.cast(), gathered.len(), "all")?.copy_from_slice(&gathered);
        Ok(())
    })
}

/// A collective in which each rank brings any number of bytes. `*out` has an item for each rank,
/// in order, and the caller releases it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_allgatherv(
    store: *mut pcoord_store_t,
    name: *const c_char,
    mine: *const c_void,
    len: usize,
    timeout_ms: i64,
    out: *mut *const pcoord_buffers_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_allgatherv", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        let name = args::c_bytes(name, "name")?;
        let parts = store.allgatherv(name, args::bytes(mine, len, "mine")?, deadline)?;
        out.set(hand_out_many(parts.iter().map(Some))?);
        Ok(())
    })
}

/// A collective that combines every rank's `count` elements of a PCOORD_TYPE_*, element by element,
/// with a PCOORD_REDUCE_*. `result` may be `mine`, and is left alone on failure. It has the same
/// bits on every rank and in every run, in whatever order the ranks come.
///
/// A sum of floats is the exact sum, rounded once to the nearest. A NaN on any rank gives NaN, also
/// as a minimum or maximum, and -0 is less than 0. PCOORD_ERR_LIMIT: an array of more than 64 KiB,
/// or, for all ranks, a sum of integers that does not fit their type. A mismatched count, type or
/// op is PCOORD_ERR_INVALID for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_allreduce(
    store: *mut pcoord_store_t,
    name: *const c_char,
    mine: *const c_void,
    count: usize,
    r#type: u32,
    op: u32,
    result: *mut c_void,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_allreduce", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        let name = args::c_bytes(name, "name")?;
        let Some(element) = u8::try_from(r#type).ok().and_then(Type::from_repr) else {
            bail!(Invalid, "type is {}, which is not a PCOORD_TYPE_*", r#type);
        };
        let Some(operation) = u8::try_from(op).ok().and_then(Operation::from_repr) else {
            bail!(Invalid, "op is {op}, which is not a PCOORD_REDUCE_*");
        };
        let reduction = Reduction::new(operation, element, count)?;
        if result.is_null() && count > 0 {
            return Err(args::null("result"));
        }
        let len = reduction.array_len();
        let reduced =
            store.allreduce(name, reduction, args::bytes(mine, len, "mine")?, deadline)?;
        args::array_mut(result.cast(), len, "result")?.copy_from_slice(&reduced);
        Ok(())
    })
}

/// A collective that makes a subgroup of the ranks that give the same `color`, ordered by `key` and
/// then by their rank here. `*out` is NULL for PCOORD_NO_COLOR; otherwise the caller destroys it,
/// before or after `store`. A subgroup has its own ranks, collectives and keys, which end with it.
/// Its collectives go on when a rank outside it is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_split(
    store: *mut pcoord_store_t,
    name: *const c_char,
    color: i32,
    key: i32,
    timeout_ms: i64,
    out: *mut *mut pcoord_store_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_split", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        if color < PCOORD_NO_COLOR {
            bail!(Invalid, "color is {color}; it must be 0 or more, or PCOORD_NO_COLOR");
        }
        let name = args::c_bytes(name, "name")?;
        if let Some(subgroup) = store.split(name, u32::try_from(color).ok(), key, deadline)? {
            out.give(pcoord_store_t::new(subgroup));
        }
        Ok(())
    })
}
