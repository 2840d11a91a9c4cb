//! Which of several data sets gives each sample, so that each always has its share to within one.
//!
//! This is Tijdeman's solution to the chairman assignment problem. Each draw from a set has a window
//! of positions in which it keeps the set that close. Of the draws whose windows are open, the one
//! whose window closes first is made.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// No share may be less than one in this many, since a seek replays the longest window.
pub const RAREST: u64 = 1_000_000;

pub struct Mix {
    weights: Vec<u128>,
    total: u128,
    /// A set stays less than one sample from its share by this much, where `total` is a sample.
    margin: u128,
    longest_window: u64,
    /// The draws from each set before `position`.
    counts: Vec<u64>,
    position: u64,
    /// Sets, by where their next window opens.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
    /// Sets whose window is open, by where it closes.
    open: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Mix {
    /// No weight may be 0, and their sum must be below 2^63.
    pub fn new(weights: &[u64]) -> Self {
        let sum: u64 = weights.iter().sum();
        // Scaled up, so that the margin is not rounded away.
        let shift = sum.leading_zeros() - 1;
        let total = u128::from(sum << shift);
        let mut mix = Self {
            weights: weights.iter().map(|weight| u128::from(weight << shift)).collect(),
            total,
            margin: total / (2 * weights.len().max(2) as u128 - 2),
            longest_window: sum.div_ceil(*weights.iter().min().expect("there is a set")) + 1,
            counts: vec![0; weights.len()],
            position: 0,
            waiting: BinaryHeap::new(),
            open: BinaryHeap::new(),
        };
        mix.restart(0);
        mix
    }

    /// The set that gives the sample at `position`, and how many it gave before. Quickest in order.
    pub fn draw_at(&mut self, position: u64) -> (usize, u64) {
        self.seek(position);
        self.draw()
    }

    fn seek(&mut self, position: u64) {
        let start = position.saturating_sub(self.longest_window);
        if !(start..=position).contains(&self.position) {
            self.restart(start);
        }
        while self.position < position {
            self.draw();
        }
    }

    /// Takes every draw whose window opens before `start` as made. That may make some too early, but
    /// they would go before any whose window closes later than all of theirs. So from there on, one
    /// longest window after `start`, the draws are those of a mix that began at 0.
    fn restart(&mut self, start: u64) {
        for (count, weight) in self.counts.iter_mut().zip(&self.weights) {
            let owed = (weight * u128::from(start)).checked_sub(self.margin);
            *count = owed.map_or(0, |owed| (owed / self.total) as u64 + 1);
        }
        self.position = self.counts.iter().sum();
        self.open.clear();
        self.waiting = (0..self.counts.len()).map(|set| Reverse((self.opens(set), set))).collect();
    }

    fn draw(&mut self) -> (usize, u64) {
        while let Some(&Reverse((opens, set))) = self.waiting.peek()
            && opens <= self.position
        {
            self.waiting.pop();
            self.open.push(Reverse((self.closes(set), set)));
        }
        let Reverse((_, set)) = self.open.pop().expect("some set is behind by the margin");
        self.counts[set] += 1;
        self.position += 1;
        self.waiting.push(Reverse((self.opens(set), set)));
        (set, self.counts[set] - 1)
    }

    /// The first position at which the set's next draw does not put it too far ahead.
    fn opens(&self, set: usize) -> u64 {
        ((u128::from(self.counts[set]) * self.total + self.margin - 1) / self.weights[set]) as u64
    }

    /// The last at which it is not yet too far behind.
    fn closes(&self, set: usize) -> u64 {
        ((u128::from(self.counts[set] + 1) * self.total - self.margin) / self.weights[set]) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn weights() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec(prop_oneof![1..4u64, 1..300u64, Just(100)], 1..24)
    }

    proptest! {
        #[test]
        fn every_set_is_always_within_one_sample_of_its_share(
            weights in weights(),
            first in prop_oneof![Just(0), 0..1u64 << 63],
        ) {
            let (mut mix, total) = (Mix::new(&weights), u128::from(weights.iter().sum::<u64>()));
            for position in first..first + 1000 {
                mix.seek(position);
                for (&count, &weight) in mix.counts.iter().zip(&weights) {
                    let share = u128::from(weight) * u128::from(position);
                    prop_assert!(share.abs_diff(u128::from(count) * total) < total);
                }
            }
        }

        #[test]
        fn a_seek_finds_the_draws_that_counting_from_zero_does(
            weights in weights(),
            positions in prop::collection::vec(0..8000usize, 8),
        ) {
            let (mut counting, mut seeking) = (Mix::new(&weights), Mix::new(&weights));
            let draws: Vec<_> = (0..8000).map(|_| counting.draw()).collect();
            for position in positions {
                prop_assert_eq!(seeking.draw_at(position as u64), draws[position]);
            }
        }
    }
}
