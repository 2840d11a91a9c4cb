//! Looking again for a moment before sleeping, for as long as that has been paying off.

use std::time::Duration;

use crate::sys::clock::Instant;
use crate::sys::spin::Odds;

/// A few round trips on one host. Waking a sleeping CPU costs about as much as one.
const WINDOW: Duration = Duration::from_micros(50);
/// A spin that lasts this long gave its CPU to other work, so there is none to spare.
const CROWDED: Duration = Duration::from_micros(500);
/// It then rests for this many times as long, which bounds the share of time lost to trying.
const REST_RATIO: u32 = 500;
const LONGEST_REST: Duration = Duration::from_secs(5);

/// Backs off by itself when the peer is far away or idle, or the CPUs are oversubscribed.
#[derive(Debug, Default)]
pub struct Spinner {
    odds: Odds,
    rests_until: Option<Instant>,
}

impl Spinner {
    /// Repeats `ready` briefly. False means that the caller should sleep.
    pub fn spin(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        if !self.odds.should_try() {
            return false;
        }
        let start = Instant::now();
        if self.rests_until.is_some_and(|end| start < end) {
            return false;
        }
        loop {
            let found = ready();
            let spent = start.elapsed();
            if spent >= CROWDED {
                self.rests_until = Some(start + (spent * REST_RATIO).min(LONGEST_REST));
            } else if spent >= WINDOW {
                self.odds.note_exchange(false);
            } else if found {
                self.odds.note_exchange(true);
            } else {
                // The peer may be waiting for this very CPU.
                std::thread::yield_now();
                continue;
            }
            return found;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_never_answers_in_time_is_seldom_spun_for() {
        let mut spinner = Spinner::default();
        let mut tried = || {
            let mut looked = false;
            assert!(!spinner.spin(|| {
                looked = true;
                false
            }));
            looked
        };
        assert!((1..30).contains(&(0..2000).filter(|_| tried()).count()));
    }
}
