//! Which index stands at each position of an epoch. That needs no table, so an epoch can begin
//! anywhere. Several data sets have their indices one after another.

use super::mix::{Mix, RAREST};
use super::shard::{Shard, another};
use super::shuffle::Shuffler;
use crate::pool::seed::derive;
use crate::{Result, bail};

/// Keeps every position clear of overflow.
pub const MAX_SAMPLES: u64 = (1 << 62) - 1;

#[derive(Clone, Debug)]
pub struct Dataset {
    /// For messages.
    pub name: String,
    pub samples: u64,
    /// With 0 in all data sets, each one's size.
    pub weight: f64,
}

/// Indices that are drawn in turn, all of them before any again.
#[derive(Clone, Copy)]
struct Part {
    first: u64,
    len: u64,
}

pub struct Order {
    /// The samples in an epoch.
    pub len: u64,
    shuffle_seed: Option<u64>,
    shuffler: Shuffler,
    parts: Vec<Part>,
    /// If there are several parts.
    mix: Option<Mix>,
    /// A mix by weight goes on through the epochs, and one by size has each index once in each.
    is_by_weight: bool,
}

impl Order {
    /// The data sets must have at most `MAX_SAMPLES` together.
    pub fn new(datasets: &[Dataset], shuffle_seed: Option<u64>) -> Result<Self> {
        let (parts, weights): (Vec<_>, Vec<_>) = weigh(datasets)?.into_iter().unzip();
        let len = parts.iter().map(|part| part.len).sum();
        let mix = (parts.len() > 1).then(|| Mix::new(&weights));
        let is_by_weight = datasets.iter().any(|set| set.weight > 0.0);
        Ok(Self { len, shuffle_seed, shuffler: Shuffler::new()?, parts, mix, is_by_weight })
    }

    /// Adds the index at each position.
    pub fn indices(
        &mut self,
        shard: &Shard,
        epoch: u64,
        positions: impl Iterator<Item = u64>,
        indices: &mut Vec<u64>,
    ) {
        for position in positions {
            let (Part { first, len }, pass, place) = self.draw(shard, epoch, position);
            indices.push(first + place);
            if let Some(seed) = self.shuffle_seed {
                let seed = if first == 0 { seed } else { derive(seed, first) };
                self.shuffler.permute_last(indices, first, len, derive(!seed, pass));
            }
        }
        self.shuffler.finish(indices);
    }

    fn index(&mut self, shard: &Shard, epoch: u64, position: u64) -> u64 {
        let mut indices = Vec::new();
        self.indices(shard, epoch, std::iter::once(position), &mut indices);
        indices[0]
    }

    /// The part that a position draws from, the passes over it so far, and the place in this one.
    /// A position past the end repeats one at the start, except in a mix by weight.
    #[inline]
    fn draw(&mut self, shard: &Shard, epoch: u64, position: u64) -> (Part, u64, u64) {
        let (set, pass, place) = match &mut self.mix {
            None => (0, epoch, position % self.len),
            Some(mix) if self.is_by_weight => {
                let earlier = epoch.wrapping_mul(shard.delivered(self.len)) & MAX_SAMPLES;
                let (set, draw) = mix.draw_at(earlier + position);
                (set, draw / self.parts[set].len, draw % self.parts[set].len)
            }
            Some(mix) => {
                let (set, draw) = mix.draw_at(position % self.len);
                (set, epoch, draw)
            }
        };
        (self.parts[set], pass, place)
    }

    /// Another index, to stand in for the bad one at `position`. It keeps a mix as it is.
    pub fn replacement(
        &mut self,
        shard: &Shard,
        (epoch, position, bad): (u64, u64, u64),
        seed: u64,
    ) -> Option<u64> {
        if shard.counts_by_rank() {
            return Some(self.index(shard, epoch, shard.other_position(position, self.len, seed)?));
        }
        let part = self.parts[self.parts.partition_point(|part| part.first <= bad) - 1];
        Some(part.first + another(bad - part.first, part.len, seed)?)
    }
}

/// The parts that are drawn from, with whole numbers for weights.
fn weigh(datasets: &[Dataset]) -> Result<Vec<(Part, u64)>> {
    if let Some(set) = datasets.iter().find(|set| !(0.0..f64::INFINITY).contains(&set.weight)) {
        let Dataset { name, weight, .. } = set;
        bail!(Invalid, "the weight of {name} is {weight}; it must be a number, 0 or more");
    }
    let parts = datasets.iter().scan(0, |end, set| {
        let first = std::mem::replace(end, *end + set.samples);
        Some(Part { first, len: set.samples })
    });
    let heaviest = datasets.iter().map(|set| set.weight).fold(0.0, f64::max);
    if heaviest == 0.0 {
        return Ok(by_size(parts.collect()));
    }
    for set in datasets.iter().filter(|set| set.weight == 0.0) {
        log::warn!("{} is left out of the mix: it has no weight, and others have", set.name);
    }
    let sum: f64 = datasets.iter().map(|set| set.weight / heaviest).sum();
    let weighed = parts.zip(datasets).filter(|(_, set)| set.weight > 0.0).map(|(part, set)| {
        let share = set.weight / heaviest / sum;
        if (1.0 / share).round() > RAREST as f64 {
            let name = &set.name;
            bail!(Limit, "the share of {name} is {share:.2e}; the least is one in {RAREST}");
        }
        Ok((part, (share * MAX_SAMPLES as f64) as u64))
    });
    weighed.collect()
}

/// A data set too small for a share of its own is shuffled together with its neighbour.
fn by_size(mut parts: Vec<Part>) -> Vec<(Part, u64)> {
    let least = parts.iter().map(|part| part.len).sum::<u64>().div_ceil(RAREST);
    parts.dedup_by(|next, kept| {
        let joins = kept.len.min(next.len) < least;
        if joins {
            kept.len += next.len;
        }
        joins
    });
    parts.into_iter().map(|part| (part, part.len)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loader::shard::{Batching, Remainder, Split};
    use proptest::prelude::*;

    fn shard(global_batch_size: u64) -> Shard {
        let batching = Batching { batch_size: 0, global_batch_size, remainder: Remainder::Drop };
        batching.shard(Split::InRuns, 0, 1).unwrap()
    }

    fn order(sets: &[(u64, f64)], seed: Option<u64>) -> Order {
        let dataset = |&(samples, weight)| Dataset { name: String::new(), samples, weight };
        Order::new(&Vec::from_iter(sets.iter().map(dataset)), seed).unwrap()
    }

    proptest! {
        #[test]
        fn data_sets_mixed_by_size_give_each_index_once(
            sizes in prop::collection::vec(1..200u64, 1..6),
            seed: Option<u64>,
            epoch: u64,
        ) {
            let mut order = order(&Vec::from_iter(sizes.iter().map(|&size| (size, 0.0))), seed);
            let mut seen: Vec<_> = (0..order.len).map(|at| order.index(&shard(1), epoch, at)).collect();
            seen.sort_unstable();
            prop_assert_eq!(seen, Vec::from_iter(0..sizes.iter().sum()));
        }

        #[test]
        fn an_index_does_not_depend_on_those_asked_for_with_it(
            sets in prop::collection::vec((1..5000u64, 0.001..1.0), 1..4),
            count in 0..200u64,
            seed: u64,
        ) {
            let (mut order, mut together) = (order(&sets, Some(seed)), Vec::new());
            order.indices(&shard(1), 2, 0..count, &mut together);
            prop_assert_eq!(together, Vec::from_iter((0..count).map(|at| order.index(&shard(1), 2, at))));
        }

        #[test]
        fn over_many_epochs_a_weighted_set_has_its_share_and_repeats_nothing_early(
            sets in prop::collection::vec((4..60u64, 0.001..1.0), 2..5),
            step_size in 1..8u64,
            seed: Option<u64>,
        ) {
            let (mut order, mut times) = (order(&sets, seed), vec![0u32; sets[0].0 as usize]);
            let (shard, weights) = (shard(step_size), sets.iter().map(|set| set.1).sum::<f64>());
            let len = shard.delivered(order.len);
            for draw in 0..9 * len {
                let owed = draw as f64 * sets[0].1 / weights;
                prop_assert!((owed - f64::from(times.iter().sum::<u32>())).abs() < 1.0);
                let index = order.index(&shard, draw / len, draw % len) as usize;
                if let Some(&seen) = times.get(index) {
                    prop_assert_eq!(Some(&seen), times.iter().min());
                    times[index] += 1;
                }
            }
        }
    }

    /// Checkpoints hold only an epoch and a step, so what those stand for may never change.
    #[test]
    fn a_saved_step_keeps_its_samples_and_seeds() {
        let step = |sets: &[(u64, f64)]| {
            let (mut order, shard) = (order(sets, Some(5)), shard(6));
            Vec::from_iter((600..606).map(|position| order.index(&shard, 3, position)))
        };
        assert_eq!(step(&[(1000, 0.0)]), [64, 34, 358, 569, 530, 432]);
        assert_eq!(step(&[(700, 0.0), (300, 0.0)]), [533, 788, 281, 76, 487, 970]);
        assert_eq!(step(&[(700, 0.2), (200, 0.5), (100, 0.3)]), [765, 941, 822, 922, 64, 894]);
        assert_eq!(shard(6).seed(5, 3, 600, 0), 0x5ac0_efdc_88cc_408a);
    }

    #[test]
    fn tiny_data_sets_beside_a_huge_one_join_it() {
        let order = order(&[(1, 0.0), (2, 0.0), (1 << 40, 0.0), (3, 0.0), (1 << 41, 0.0)], None);
        let parts: Vec<_> = order.parts.iter().map(|it| (it.first, it.len)).collect();
        assert_eq!(parts, [(0, (1 << 40) + 6), ((1 << 40) + 6, 1 << 41)]);
    }

    #[test]
    fn every_order_of_a_small_set_is_about_as_likely() {
        let mut counts = std::collections::HashMap::<_, u32>::new();
        for key in 0..4800 {
            let mut indices = Vec::new();
            order(&[(4, 0.0)], Some(key)).indices(&shard(1), 0, 0..4, &mut indices);
            *counts.entry(indices).or_default() += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (140..260).contains(count)), "{counts:?}");
    }
}
