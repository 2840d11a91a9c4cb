//! Keys.

use std::ffi::{c_char, c_void};

use super::buffers::{hand_out_many, hand_out_one, pcoord_buffers_t};
use super::{begin, pcoord_store_t};
use crate::Result;
use crate::ffi::args::{self, Out};
use crate::ffi::barrier;
use crate::ffi::buffer::pcoord_buffer_t;
use crate::ffi::status::pcoord_status_t;
use crate::store::limits::check_key_count;

unsafe fn key_array<'a>(keys: *const *const c_char, count: usize) -> Result<Vec<&'a [u8]>> {
    // SAFETY: the caller's contract.
    let keys = unsafe { args::array(keys, count, "keys") }?;
    check_key_count(count)?;
    let key = |(index, &key)| {
        // SAFETY: the caller's contract.
        unsafe { args::optional_c_bytes(key) }.ok_or_else(|| args::null(&format!("keys[{index}]")))
    };
    keys.iter().enumerate().map(key).collect()
}

/// Sets a key. The value is visible to every client once this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_set(
    store: *mut pcoord_store_t,
    key: *const c_char,
    value: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_set", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        store.set(args::c_bytes(key, "key")?, args::bytes(value, len, "value")?, deadline)
    })
}

/// Waits for the key to exist. The caller releases `*out`. A member's wait ends with
/// PCOORD_ERR_PEER_LOST if another member is lost, unless the job restarts ranks singly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_get(
    store: *mut pcoord_store_t,
    key: *const c_char,
    timeout_ms: i64,
    out: *mut *const pcoord_buffer_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_get", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        out.set(hand_out_one(&store.get(args::c_bytes(key, "key")?, deadline)?)?);
        Ok(())
    })
}

/// As pcoord_store_get, but a missing key is PCOORD_ERR_NOT_FOUND at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_try_get(
    store: *mut pcoord_store_t,
    key: *const c_char,
    timeout_ms: i64,
    out: *mut *const pcoord_buffer_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_try_get", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        out.set(hand_out_one(&store.get_now(args::c_bytes(key, "key")?, deadline)?)?);
        Ok(())
    })
}

/// Waits until each of `count` keys has existed, as pcoord_store_get does for one.
/// PCOORD_ERR_TIMEOUT names those that are missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_wait(
    store: *mut pcoord_store_t,
    keys: *const *const c_char,
    count: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_wait", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        store.wait(&key_array(keys, count)?, deadline)
    })
}

/// Adds to a counter, which is kept as decimal text; a missing key counts as 0. `total` may be
/// NULL. A value that is not a number is PCOORD_ERR_INVALID, and overflow is PCOORD_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_add(
    store: *mut pcoord_store_t,
    key: *const c_char,
    amount: i64,
    timeout_ms: i64,
    total: *mut i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_add", || unsafe {
        let total = Out::optional(total);
        let (store, deadline) = begin(store, timeout_ms)?;
        total.set(store.add(args::c_bytes(key, "key")?, amount, deadline)?);
        Ok(())
    })
}

/// Adds bytes to the end of a value, and creates a missing key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_append(
    store: *mut pcoord_store_t,
    key: *const c_char,
    value: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_append", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        store.append(args::c_bytes(key, "key")?, args::bytes(value, len, "value")?, deadline)
    })
}

/// Sets a key unless it exists. `*was_set`, which may be NULL, says whether this call set it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_set_if_absent(
    store: *mut pcoord_store_t,
    key: *const c_char,
    value: *const c_void,
    len: usize,
    timeout_ms: i64,
    was_set: *mut bool,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_set_if_absent", || unsafe {
        let was_set = Out::optional(was_set);
        let (store, deadline) = begin(store, timeout_ms)?;
        let (key, value) = (args::c_bytes(key, "key")?, args::bytes(value, len, "value")?);
        was_set.set(store.set_if_absent(key, value, deadline)?);
        Ok(())
    })
}

/// Replaces the value if it equals `expected`; a NULL `expected` asks for a missing key.
/// `*swapped`, which may be NULL, says whether this call replaced it. `held` may be NULL; otherwise
/// the caller releases `*held`, which is the value now held, or NULL if the key is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_compare_set(
    store: *mut pcoord_store_t,
    key: *const c_char,
    expected: *const c_void,
    expected_len: usize,
    desired: *const c_void,
    desired_len: usize,
    timeout_ms: i64,
    swapped: *mut bool,
    held: *mut *const pcoord_buffer_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_compare_set", || unsafe {
        let (wants_held, held) = (!held.is_null(), Out::optional(held));
        let swapped = Out::optional(swapped);
        let (store, deadline) = begin(store, timeout_ms)?;
        let key = args::c_bytes(key, "key")?;
        let expected =
            (!expected.is_null()).then_some(args::bytes(expected, expected_len, "expected")?);
        let desired = args::bytes(desired, desired_len, "desired")?;
        let (did_swap, value) = store.compare_set(key, expected, desired, deadline)?;
        swapped.set(did_swap);
        if let Some(value) = value.filter(|_| wants_held) {
            held.set(hand_out_one(&value)?);
        }
        Ok(())
    })
}

/// Deletes a key. `*existed`, which may be NULL, says whether there was one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_delete(
    store: *mut pcoord_store_t,
    key: *const c_char,
    timeout_ms: i64,
    existed: *mut bool,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_delete", || unsafe {
        let existed = Out::optional(existed);
        let (store, deadline) = begin(store, timeout_ms)?;
        existed.set(store.delete(args::c_bytes(key, "key")?, deadline)?);
        Ok(())
    })
}

/// Sets `count` keys at once, all or none: `keys[i]` gets `lens[i]` bytes from `values[i]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_set_many(
    store: *mut pcoord_store_t,
    keys: *const *const c_char,
    values: *const *const c_void,
    lens: *const usize,
    count: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_set_many", || unsafe {
        let (store, deadline) = begin(store, timeout_ms)?;
        let values =
            args::array(values, count, "values")?.iter().zip(args::array(lens, count, "lens")?);
        check_key_count(count)?;
        let values = values.map(|(&value, &len)| args::bytes(value, len, "an entry of values"));
        let values: Vec<&[u8]> = values.collect::<Result<_>>()?;
        let pairs: Vec<_> = key_array(keys, count)?.into_iter().zip(values).collect();
        store.set_many(&pairs, deadline)
    })
}

/// Reads `count` keys at once, without waiting for any: a missing key's item has NULL data.
/// The caller releases `*out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_get_many(
    store: *mut pcoord_store_t,
    keys: *const *const c_char,
    count: usize,
    timeout_ms: i64,
    out: *mut *const pcoord_buffers_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_get_many", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        let values = store.get_many(&key_array(keys, count)?, deadline)?;
        out.set(hand_out_many(values.iter().map(Option::as_ref))?);
        Ok(())
    })
}

/// Lists the keys that start with `prefix`, sorted; "" lists all. Each item's data is a C string.
/// The caller releases `*out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_list(
    store: *mut pcoord_store_t,
    prefix: *const c_char,
    timeout_ms: i64,
    out: *mut *const pcoord_buffers_t,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_list", || unsafe {
        let out = Out::new(out, "out")?;
        let (store, deadline) = begin(store, timeout_ms)?;
        let keys = store.list(args::c_bytes(prefix, "prefix")?, deadline)?;
        out.set(hand_out_many(keys.iter().map(Some))?);
        Ok(())
    })
}

/// Deletes the keys that start with `prefix`. `*deleted`, which may be NULL, counts them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_store_delete_prefix(
    store: *mut pcoord_store_t,
    prefix: *const c_char,
    timeout_ms: i64,
    deleted: *mut u64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_store_delete_prefix", || unsafe {
        let deleted = Out::optional(deleted);
        let (store, deadline) = begin(store, timeout_ms)?;
        deleted.set(store.delete_prefix(args::c_bytes(prefix, "prefix")?, deadline)?);
        Ok(())
    })
}
