//! The library's global state. The host may fork at any moment, and the fork has only one of its
//! threads, so a plain lock or `Once` in a static could be held there for ever.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::fork::{self, ProcessLocal};
use super::sync::Mutex;

/// A value that a forked child gets a copy of.
pub(crate) struct Inherited<T>(Mutex<T>);

impl<T> Inherited<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `body` runs as under [`fork::hold_off`].
    pub(crate) fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        fork::hold_off(|| body(&mut self.0.lock()))
    }
}

/// A lazily made value, made afresh in each forked child.
pub(crate) struct PerProcess<T>(AtomicPtr<ProcessLocal<T>>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> &'static T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: a published value is never freed.
            if let Some(value) = unsafe { current.as_ref() }.and_then(ProcessLocal::here) {
                return value;
            }
            let fresh = Box::into_raw(Box::new(ProcessLocal::new(T::default())));
            let published =
                (self.0).compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
            if published.is_err() {
                // SAFETY: another thread won, so no one else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
