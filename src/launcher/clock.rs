//! Readings of the monotonic clock, in the form that the machines take.

use super::machines::Moment;
use crate::sys::clock::{Instant, monotonic_ns};

pub fn now() -> Moment {
    Moment::from_nanos(monotonic_ns())
}

pub fn moment_of(instant: Instant) -> Moment {
    Moment::from_nanos(instant.as_monotonic_ns())
}
