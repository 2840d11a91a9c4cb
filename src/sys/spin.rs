//! Looking again for a moment before sleeping, for as long as that has been paying off.
//!
//! A spin fails when the peer is slow or has no CPU. Either way the next one would probably fail
//! too, so each failure makes a waiter skip its spins for longer.

use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use super::clock::Instant;

/// At worst one wait in 1,024 spins in vain.
const MOST_DOUBT: u32 = 10;
/// A stream pauses now and then, and must pick up again soon.
const MOST_DOUBT_IN_A_STREAM: u32 = 7;
/// A yielding spin that lasts this long gave its CPU to other work, so there is none to spare.
const CROWDED: Duration = Duration::from_micros(500);
/// It then rests for this many times as long, which bounds the share of time lost to trying.
const REST_RATIO: u32 = 500;
const LONGEST_REST: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Policy {
    pub traffic: Traffic,
    pub pause: Pause,
    /// How long one spin may last.
    pub window: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// A request and its answer, where spinning pays only if most spins succeed. An answer that
    /// came late, while we were preempted, counts as a failure.
    Exchange,
    /// One success shows that it flows again. A first look that succeeds reads no clock.
    Stream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// This many of the processor's pauses before each look.
    Hints(u32),
    /// Between looks, lets a peer run that may be waiting for this very CPU.
    Yield,
}

/// The record of how spinning has gone. Threads that share one and race only blur it.
#[derive(Debug, Default)]
pub struct Spinner {
    odds: AtomicCell<Odds>,
    rests_until: AtomicCell<Instant>,
}

impl Spinner {
    pub const fn new() -> Self {
        let odds = Odds { doubt: 0, skips_left: 0 };
        Self { odds: AtomicCell::new(odds), rests_until: AtomicCell::new(Instant::ORIGIN) }
    }

    /// Repeats `look` briefly, unless this spin is one to skip. `None` means: sleep.
    #[inline]
    pub fn spin<T>(&self, policy: Policy, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if self.is_due() { self.spin_now(policy, |_| look()) } else { None }
    }

    /// The first half of `spin`, for a caller that needs work to learn its policy.
    #[inline]
    pub fn is_due(&self) -> bool {
        let odds = self.odds.load();
        self.odds.store(Odds { skips_left: odds.skips_left.saturating_sub(1), ..odds });
        odds.skips_left == 0
    }

    /// Whether the next spin would be made. It does not count as a wait.
    #[inline]
    pub fn is_paying(&self) -> bool {
        self.odds.load().skips_left == 0
    }

    /// The second half. `look` is given the time, except for a stream's first look.
    #[inline(always)]
    pub fn spin_now<T>(
        &self,
        Policy { traffic, pause, window }: Policy,
        mut look: impl FnMut(Instant) -> Option<T>,
    ) -> Option<T> {
        let mut start = (traffic == Traffic::Exchange).then(Instant::now);
        if start.is_some_and(|start| start < self.rests_until.load()) {
            return None;
        }
        let mut now = start.unwrap_or(Instant::ORIGIN);
        loop {
            if let Pause::Hints(count) = pause {
                (0..count).for_each(|_| std::hint::spin_loop());
            }
            let found = look(now);
            if found.is_some() && traffic == Traffic::Stream {
                self.note(traffic, true);
                return found;
            }
            now = Instant::now();
            let start = *start.get_or_insert(now);
            let spent = now - start;
            if pause == Pause::Yield && spent >= CROWDED {
                self.rests_until.store(start + (spent * REST_RATIO).min(LONGEST_REST));
                return found;
            }
            if found.is_some() || spent >= window {
                self.note(traffic, spent < window);
                return found;
            }
            if pause == Pause::Yield {
                std::thread::yield_now();
            }
        }
    }

    /// Public for a caller with a spin of its own.
    #[inline]
    pub fn note(&self, traffic: Traffic, succeeded: bool) {
        let Odds { doubt, skips_left } = self.odds.load();
        let fail = |more_doubt, most_doubt| Odds {
            doubt: u32::min(doubt + more_doubt, most_doubt),
            skips_left: (1 << doubt) - 1,
        };
        self.odds.store(match (traffic, succeeded) {
            (Traffic::Exchange, true) => Odds { doubt: doubt.saturating_sub(1), skips_left },
            (Traffic::Exchange, false) => fail(2, MOST_DOUBT),
            (Traffic::Stream, true) => Odds { doubt: 0, skips_left },
            (Traffic::Stream, false) => fail(1, MOST_DOUBT_IN_A_STREAM),
        });
    }
}

/// Aligned, so that its cell needs no lock.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(8))]
struct Odds {
    doubt: u32,
    skips_left: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_stops_while_it_fails_and_resumes_when_it_works() {
        assert!(AtomicCell::<Odds>::is_lock_free() && AtomicCell::<Instant>::is_lock_free());
        for traffic in [Traffic::Exchange, Traffic::Stream] {
            let spinner = Spinner::new();
            let spins = |succeeding| {
                let tried = (0..10_000).filter(|_| spinner.is_due());
                tried.map(|_| spinner.note(traffic, succeeding)).count()
            };
            assert!(spins(false) < 100);
            assert!(spins(true) > 8_900);
        }
    }

    #[test]
    fn a_peer_that_never_answers_in_time_is_seldom_spun_for() {
        let (spinner, window) = (Spinner::new(), Duration::from_micros(50));
        let policy = Policy { traffic: Traffic::Exchange, pause: Pause::Yield, window };
        let tried = || {
            let mut looked = false;
            let look = || {
                looked = true;
                None::<()>
            };
            assert!(spinner.spin(policy, look).is_none());
            looked
        };
        assert!((1..30).contains(&(0..2000).filter(|_| tried()).count()));
    }
}
