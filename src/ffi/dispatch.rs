//! Turns a re-executed child into the worker that it was started for.

use std::sync::Arc;

/// `pool::dispatch`, with workers that are loaded from C libraries.
pub fn dispatch() {
    crate::pool::dispatch(|name| Ok(Arc::new(super::worker::load(name, std::ptr::null_mut())?)));
}
