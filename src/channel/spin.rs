//! How long a channel's wait spins, and this thread's record of whether that pays.

use std::cell::Cell;
use std::time::Duration;

use crate::sys::spin::Odds;

/// Longer than waking a sleeping peer takes, so that two sides that slept can start spinning again.
const SHORTEST_SPIN: Duration = Duration::from_micros(60);
const LONGEST_SPIN: Duration = Duration::from_micros(400);
/// About as fast as a peer can copy, which it must do before even a prompt answer is here.
const BYTES_IN_A_NANOSECOND: usize = 8;

thread_local! {
    static ODDS: Cell<Odds> = const { Cell::new(Odds::EVEN) };
}

/// How long to spin, given the bytes that the last round trip carried.
#[inline]
pub fn allowance(bytes: usize) -> Duration {
    let copying = Duration::from_nanos((bytes / BYTES_IN_A_NANOSECOND) as u64);
    LONGEST_SPIN.min(SHORTEST_SPIN + copying)
}

#[inline]
pub fn with_odds<T>(change: impl FnOnce(&mut Odds) -> T) -> T {
    let mut odds = ODDS.get();
    let outcome = change(&mut odds);
    ODDS.replace(odds);
    outcome
}
