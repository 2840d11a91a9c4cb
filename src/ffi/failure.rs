//! What a program needs to report a failure: the version, names for statuses, and messages.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::status::*;
use super::{args, barrier};

/// The library's version, as "MAJOR.MINOR.PATCH". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn pcoord_version() -> *const c_char {
    let version = concat!(env!("CARGO_PKG_VERSION"), "\0");
    barrier::value("pcoord_version", ptr::null(), || Ok(version.as_ptr().cast()))
}

/// The constant's name, such as "PCOORD_ERR_TIMEOUT". The string is static, and never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pcoord_status_name(status: pcoord_status_t) -> *const c_char {
    let unknown = c"unknown status";
    barrier::value("pcoord_status_name", unknown, || {
        Ok(match status {
            PCOORD_OK => c"PCOORD_OK",
            PCOORD_DONE => c"PCOORD_DONE",
            PCOORD_ERR_INVALID => c"PCOORD_ERR_INVALID",
            PCOORD_ERR_TIMEOUT => c"PCOORD_ERR_TIMEOUT",
            PCOORD_ERR_NOT_FOUND => c"PCOORD_ERR_NOT_FOUND",
            PCOORD_ERR_CLOSED => c"PCOORD_ERR_CLOSED",
            PCOORD_ERR_CANCELLED => c"PCOORD_ERR_CANCELLED",
            PCOORD_ERR_FAILED => c"PCOORD_ERR_FAILED",
            PCOORD_ERR_CRASHED => c"PCOORD_ERR_CRASHED",
            PCOORD_ERR_PEER_LOST => c"PCOORD_ERR_PEER_LOST",
            PCOORD_ERR_UNREACHABLE => c"PCOORD_ERR_UNREACHABLE",
            PCOORD_ERR_ADDRESS_IN_USE => c"PCOORD_ERR_ADDRESS_IN_USE",
            PCOORD_ERR_REFUSED => c"PCOORD_ERR_REFUSED",
            PCOORD_ERR_PROTOCOL => c"PCOORD_ERR_PROTOCOL",
            PCOORD_ERR_LIMIT => c"PCOORD_ERR_LIMIT",
            PCOORD_ERR_UNSUPPORTED => c"PCOORD_ERR_UNSUPPORTED",
            PCOORD_ERR_SYSTEM => c"PCOORD_ERR_SYSTEM",
            PCOORD_ERR_INTERNAL => c"PCOORD_ERR_INTERNAL",
            _ => unknown,
        })
    })
    .as_ptr()
}

/// This thread's latest failure. Never NULL; valid until the thread's next failing call.
#[unsafe(no_mangle)]
pub extern "C" fn pcoord_last_error() -> *const c_char {
    barrier::value("pcoord_last_error", c"".as_ptr(), || Ok(barrier::last_error()))
}

/// Reports why this task, child or rank failed, and returns 1: `return pcoord_fail("...");`
/// Copies the message, and may be called from any thread. NULL reports a failure with no message.
/// Prints nothing: the message goes to the pool, the parent, `pcoord run` or torchrun. Under any
/// other launcher, or none, print it yourself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_fail(message: *const c_char) -> c_int {
    barrier::value("pcoord_fail", 1, || {
        // SAFETY: the header's contract.
        let message = unsafe { args::optional_c_bytes(message) }.unwrap_or_default();
        crate::job::report_failure(&String::from_utf8_lossy(message));
        Ok(1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    #[test]
    fn every_error_kind_has_its_constant() {
        for status in PCOORD_ERR_INVALID..=PCOORD_ERR_INTERNAL {
            let kind = format!("{:?}", Kind::from_repr(status).unwrap()).to_uppercase();
            // SAFETY: the name is a static C string.
            let name = unsafe { args::string(pcoord_status_name(status), "name") }.unwrap();
            assert_eq!(name.replace('_', ""), format!("PCOORDERR{kind}"));
        }
    }
}
