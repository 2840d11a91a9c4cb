//! The one panic barrier, and the one place where an error becomes a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use super::status::{PCOORD_DONE, PCOORD_OK, pcoord_status_t};
use crate::sys::thread::catch_panic;
use crate::{Error, Result, text};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of the export called `name`.
#[inline]
pub(super) fn status(name: &str, body: impl FnOnce() -> Result<()>) -> pcoord_status_t {
    status_or_done(name, || body().map(Some))
}

/// As `status`, where `None` is `PCOORD_DONE`.
#[inline]
pub(super) fn status_or_done(
    name: &str,
    body: impl FnOnce() -> Result<Option<()>>,
) -> pcoord_status_t {
    match run(name, body) {
        Ok(Some(())) => PCOORD_OK,
        Ok(None) => PCOORD_DONE,
        Err(status) => status,
    }
}

/// For an export with no status: a failure still sets the last error, and returns `on_failure`.
#[inline]
pub(super) fn value<T>(name: &str, on_failure: T, body: impl FnOnce() -> Result<T>) -> T {
    run(name, body).unwrap_or(on_failure)
}

/// For an export that returns nothing.
#[inline]
pub(super) fn void(name: &str, body: impl FnOnce()) {
    let _ = catch_panic(body).map_err(|bug| record(name, bug));
}

/// For an async-signal-safe export, which must not touch thread-local storage and so reports nothing.
#[inline]
pub(super) fn in_signal_handler(body: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
}

#[inline]
fn run<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T, pcoord_status_t> {
    // Written through a capture, since copying a nested Result out costs tiny tasks 10% or more.
    let mut outcome = Err(PCOORD_OK);
    match catch_panic(|| outcome = body().map_err(|error| record(name, error))) {
        Ok(()) => outcome,
        Err(bug) => Err(record(name, bug)),
    }
}

#[cold]
fn record(name: &str, error: Error) -> pcoord_status_t {
    let message = text::c_string(&format!("{name}: {error}"));
    // The slot is gone when a thread's last destructors call us.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    error.kind as pcoord_status_t
}

pub(super) fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::status::PCOORD_ERR_INTERNAL;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(status("pcoord_example", || panic!("oh {}", "no")), PCOORD_ERR_INTERNAL);
        assert_eq!(status("pcoord_other", || Ok(())), PCOORD_OK);
        let message = LAST_ERROR.with(|last| last.borrow().clone());
        assert_eq!(message.to_str(), Ok("pcoord_example: a bug in pcoord: oh no"));
    }
}
