//! The kernel's count of out-of-memory kills, which is all that tells them from other SIGKILLs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::monotonic_ns;
use crate::sys::resources;

/// Reading the count would add a tenth to a spawn, so a burst of spawns shares one reading.
const READING_LASTS_NS: u64 = 100_000_000;
const UNKNOWN: u64 = u64::MAX;

static LAST_COUNT: AtomicU64 = AtomicU64::new(UNKNOWN);
static READ_AT: AtomicU64 = AtomicU64::new(0);

/// The count when a child started.
#[derive(Default)]
pub(super) struct Baseline(u64);

impl Baseline {
    pub(super) fn now() -> Self {
        let fresh = monotonic_ns().saturating_sub(READ_AT.load(Acquire)) < READING_LASTS_NS;
        Self(if fresh { LAST_COUNT.load(Relaxed) } else { refresh().unwrap_or(UNKNOWN) })
    }

    pub(super) fn was_exceeded(&self) -> bool {
        refresh().is_some_and(|count| count > self.0)
    }
}

fn refresh() -> Option<u64> {
    let count = resources::oom_kills()?;
    LAST_COUNT.store(count, Relaxed);
    READ_AT.store(monotonic_ns(), Release);
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_host_has_a_counter() {
        assert_ne!(Baseline::now().0, UNKNOWN);
        assert!(!Baseline(UNKNOWN).was_exceeded());
    }
}
