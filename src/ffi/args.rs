//! Turns C arguments into Rust values, or into an error that names the argument.
//!
//! Each `unsafe fn` needs its pointer to be NULL, or valid for what it reads while the result lives.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::status::PCOORD_FOREVER;
use crate::{Deadline, Error, Kind, Result, bail, text};

#[cold]
pub(super) fn null(name: &str) -> Error {
    Kind::Invalid.error(format!("{name} is NULL"))
}

/// Borrows a handle, or any other struct that must be there.
#[inline]
pub(super) unsafe fn handle<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// Takes back a handle that `Out::give` handed out. `None` for NULL.
pub(super) unsafe fn take<T>(pointer: *const T) -> Option<Box<T>> {
    // SAFETY: the caller's contract: the pointer came from a Box, and this is its last use.
    (!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer.cast_mut()) })
}

/// As `take`, but leaves a handle alone unless it `is_ours`, as one is not in a fork.
pub(super) unsafe fn take_if<T>(pointer: *const T, is_ours: fn(&T) -> bool) -> Option<Box<T>> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_ref().is_some_and(is_ours).then(|| take(pointer))? }
}

/// `None` for NULL.
#[inline]
pub(super) unsafe fn optional_c_bytes<'a>(pointer: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's contract.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// A C string in any encoding, without its terminator.
#[inline]
pub(super) unsafe fn c_bytes<'a>(pointer: *const c_char, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller's contract.
    unsafe { optional_c_bytes(pointer) }.ok_or_else(|| null(name))
}

/// A C string that must be UTF-8.
pub(super) unsafe fn string<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's contract.
    let bytes = unsafe { c_bytes(pointer, name) }?;
    str::from_utf8(bytes)
        .map_err(|_| Kind::Invalid.error(format!("{name} is not UTF-8: {}", text::quoted(bytes))))
}

/// `None` for NULL.
pub(super) unsafe fn optional_string<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<Option<&'a str>> {
    // SAFETY: the caller's contract.
    (!pointer.is_null()).then(|| unsafe { string(pointer, name) }).transpose()
}

/// A NULL-terminated list of C strings. A NULL list is empty.
pub(super) unsafe fn string_list(list: *const *const c_char) -> Vec<OsString> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's contract; reading stops at the terminator.
    let entries = (0..).map_while(|index| unsafe { optional_c_bytes(*list.add(index)) });
    entries.map(|entry| OsString::from_vec(entry.to_vec())).collect()
}

/// Where `count` items start: NULL is allowed for none.
#[inline]
fn start_of<T>(pointer: *const T, count: usize, name: &str) -> Result<*mut T> {
    if count == 0 {
        return Ok(std::ptr::dangling_mut());
    }
    if pointer.is_null() {
        bail!(Invalid, "{name} is NULL, but its length is {count}");
    }
    if count > isize::MAX as usize / size_of::<T>() {
        bail!(Invalid, "the length of {name}, {count}, is larger than any memory");
    }
    Ok(pointer.cast_mut())
}

#[inline]
pub(super) unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller's contract, and `start_of` has ruled out NULL and overflow.
    Ok(unsafe { std::slice::from_raw_parts(start_of(pointer, count, name)?, count) })
}

#[inline]
pub(super) unsafe fn array_mut<'a, T>(
    pointer: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [T]> {
    // SAFETY: the caller's contract, and `start_of` has ruled out NULL and overflow.
    Ok(unsafe { std::slice::from_raw_parts_mut(start_of(pointer, count, name)?, count) })
}

#[inline]
pub(super) unsafe fn bytes<'a>(data: *const c_void, len: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller's contract.
    unsafe { array(data.cast(), len, name) }
}

/// `None` for `PCOORD_FOREVER`. Reads no clock, for hot paths that seldom wait.
#[inline]
pub(super) fn timeout(millis: i64, name: &str) -> Result<Option<Duration>> {
    match u64::try_from(millis) {
        Ok(millis) => Ok(Some(Duration::from_millis(millis))),
        Err(_) if millis == PCOORD_FOREVER => Ok(None),
        Err(_) => bail!(Invalid, "{name} is {millis}; it must be 0 or more, or PCOORD_FOREVER"),
    }
}

#[inline]
pub(super) fn deadline(millis: i64, name: &str) -> Result<Deadline> {
    timeout(millis, name).map(Deadline::within)
}

pub(super) fn flags(flags: u32, known: u32, name: &str) -> Result<u32> {
    if flags & !known != 0 {
        bail!(Invalid, "{name} has unknown bits {:#x}", flags & !known);
    }
    Ok(flags)
}

/// An out-parameter. Make it before checking other arguments, so that every failure clears it.
pub(super) struct Out<T>(*mut T);

impl<T: Default> Out<T> {
    /// Clears the place to zero or NULL.
    #[inline]
    pub(super) unsafe fn new(place: *mut T, name: &str) -> Result<Self> {
        if place.is_null() {
            return Err(null(name));
        }
        // SAFETY: the caller's contract.
        Ok(unsafe { Self::optional(place) })
    }

    /// As `new`, where NULL means that the caller does not want the value.
    #[inline]
    pub(super) unsafe fn optional(place: *mut T) -> Self {
        let out = Self(place);
        out.set(T::default());
        out
    }
}

impl<T> Out<T> {
    #[inline]
    pub(super) fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the constructor's caller vouched for the place.
            unsafe { self.0.write(value) }
        }
    }
}

impl Out<c_int> {
    /// As `new`, for a descriptor, which is -1 after a failure.
    pub(super) unsafe fn fd(place: *mut c_int) -> Result<Self> {
        // SAFETY: the caller's contract.
        unsafe { Self::new(place, "fd") }.inspect(|fd| fd.set(-1))
    }
}

impl<T> Out<*mut T> {
    /// Hands out a new handle, which `take` frees.
    pub(super) fn give(&self, handle: T) {
        self.set(Box::into_raw(Box::new(handle)));
    }
}

/// A callback's `user` pointer. The header tells callers which threads will see it.
#[derive(Clone, Copy)]
pub(super) struct UserPointer(pub(super) *mut c_void);

// SAFETY: the library never follows the pointer; it only passes it back to its owner.
unsafe impl Send for UserPointer {}
// SAFETY: as above.
unsafe impl Sync for UserPointer {}

impl UserPointer {
    /// A method, so that a closure captures the wrapper rather than the raw field.
    pub(super) fn get(self) -> *mut c_void {
        self.0
    }
}
