//! How many bytes may be on a relay's link at once. All else on the link waits behind them, so they
//! are enough to fill it, and few enough to cross it soon.

use std::time::Duration;

use crate::sys::clock::Instant;

pub const SMALLEST: usize = 32 << 10;
pub const LARGEST: usize = 1 << 20;
/// The other end gives credit once it has taken this much.
pub const CREDIT_STEP: usize = SMALLEST / 4;
/// How much longer than its quickest a full window may take to cross.
const QUEUEING: Duration = Duration::from_millis(40);

pub struct Window {
    pub size: usize,
    /// What the other end has not credited.
    pub in_flight: usize,
    /// When the window was full, and how much of that is still to be credited.
    timing: Option<(Instant, usize)>,
    quickest: Duration,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: SMALLEST, in_flight: 0, timing: None, quickest: Duration::MAX }
    }
}

impl Window {
    pub fn note_sent(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        self.in_flight += len;
        if self.in_flight >= self.size {
            self.timing.get_or_insert_with(|| (now(), self.in_flight));
        }
    }

    pub fn note_credit(&mut self, len: usize, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(len);
        self.timing.iter_mut().for_each(|(_, left)| *left = left.saturating_sub(len));
        if let Some((since, _)) = self.timing.take_if(|(_, left)| *left < CREDIT_STEP) {
            let crossing = now - since;
            self.quickest = self.quickest.min(crossing);
            self.size = match crossing - self.quickest {
                queueing if queueing < QUEUEING / 2 => LARGEST.min(self.size * 2),
                queueing if queueing > QUEUEING => SMALLEST.max(self.size / 2),
                _ => self.size,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that the window settles on.
    fn settle(window: &mut Window, megabits: u64, round_trip_ms: u64) -> usize {
        let mut now = Instant::now();
        for _ in 0..20 {
            let len = window.size;
            window.note_sent(len, || now);
            now += Duration::from_micros((len as u64 * 8 / megabits).max(round_trip_ms * 1000));
            window.note_credit(len, now);
        }
        window.size
    }

    #[test]
    fn it_is_large_on_a_fast_link_however_long_and_small_on_a_slow_one() {
        assert_eq!(settle(&mut Window::default(), 1000, 100), LARGEST);
        let mut window = Window::default();
        assert_eq!(settle(&mut window, 10_000, 1), LARGEST);
        assert_eq!(settle(&mut window, 20, 1), 64 << 10);
        assert_eq!(settle(&mut window, 1, 1), SMALLEST);
    }
}
