//! How fast a job steps, where its time goes, and who holds it up.
//!
//! A rank that waits for a slow one also has a long section: the collective. But all leave that
//! together, so a section counts against a rank only if the rank also leaves it late, and not just
//! as the last rank enters it, as the root of a gather does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::timing::{SectionTiming, Timing, median};
use crate::process::activity::BuiltIn;
use crate::text::{numbered, one_line, quoted};

/// A slow rank takes this much longer in a section than is usual ...
const LEAST_RATIO: f64 = 1.1;
/// ... which costs at least this, kept between these shares of a step, and has done so for a while.
const LEAST_NANOSECONDS: f64 = 1e6;
const LEAST_SHARES: (f64, f64) = (0.01, 0.025);
/// Or it loses this share of a step in several sections together.
const LEAST_SHARE_IN_ALL: f64 = 0.05;
const LEAST_STEPS: usize = 8;
const MOST_SLOW: usize = 256;
const MOST_SECTIONS: usize = 64;
const MOST_SHARES: usize = 8;
const MOST_SENTENCES: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speed {
    /// `None` until a rank has made a whole step.
    pub steps_per_second: Option<f64>,
    pub sections: Vec<SectionTime>,
    /// Who costs the most time comes first.
    pub slow: Vec<Slow>,
}

/// The mean over the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SectionTime {
    pub section: String,
    pub ms_per_step: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slow {
    pub rank: u32,
    pub section: String,
    pub ratio: f64,
    pub ms_per_step: f64,
    pub usual_ms_per_step: f64,
    pub node: u32,
    pub host: String,
    /// All the ranks of its node are slow in this section, and it has several.
    pub whole_node: bool,
}

pub struct Timed<'a> {
    pub rank: u32,
    pub node: u32,
    pub host: &'a str,
    /// With the stamps of all ranks on one clock.
    pub timing: &'a Timing,
}

fn milliseconds(nanoseconds: f64) -> f64 {
    (nanoseconds / 1e3).round() / 1e3
}

/// Three digits, more or less.
fn short(number: f64) -> String {
    let decimals = [100.0, 10.0, 0.1].iter().take_while(|limit| number < **limit).count();
    format!("{number:.decimals$}")
}

impl Speed {
    pub fn of(ranks: &[Timed<'_>]) -> Self {
        let mut means = BTreeMap::<&str, (usize, f64)>::new();
        for section in ranks.iter().flat_map(|rank| &rank.timing.sections) {
            let next = means.len();
            if next < MOST_SECTIONS || means.contains_key(&*section.name) {
                means.entry(&section.name).or_insert((next, 0.0)).1 +=
                    section.mean as f64 / ranks.len() as f64;
            }
        }
        let mut means: Vec<_> = means.into_iter().collect();
        means.sort_by_key(|(_, (order, _))| *order);
        let lateness = lateness(ranks);
        let blamed = means.iter().filter(|(name, _)| !BuiltIn::waits_for_others(name));
        let step =
            median(&mut ranks.iter().map(|it| it.timing.median_step).collect::<Vec<_>>()) as f64;
        let least = LEAST_NANOSECONDS.clamp(step * LEAST_SHARES.0, step * LEAST_SHARES.1);
        let mut slow: Vec<_> =
            blamed.flat_map(|(name, _)| slow_in(name, ranks, &lateness, least)).collect();
        let cost = |slow: &Slow| (slow.ms_per_step - slow.usual_ms_per_step) * 1e6;
        let mut small_costs = BTreeMap::<u32, f64>::new();
        slow.iter()
            .filter(|it| cost(it) <= least)
            .for_each(|it| *small_costs.entry(it.rank).or_default() += cost(it));
        slow.retain(|it| cost(it) > least || small_costs[&it.rank] > step * LEAST_SHARE_IN_ALL);
        slow.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
        slow.truncate(MOST_SLOW);
        let mut rates: Vec<_> = ranks.iter().map(|rank| rank.timing.steps_per_second).collect();
        rates.sort_by(f64::total_cmp);
        let time = |(name, (_, mean)): (&str, _)| SectionTime {
            section: name.to_owned(),
            ms_per_step: milliseconds(mean),
        };
        let (steps_per_second, sections) =
            (rates.get(rates.len() / 2).copied(), means.into_iter().map(time).collect());
        Self { steps_per_second, sections, slow }
    }

    /// Such as "12.5 steps/s; a step takes 80.0 ms: forward 25%, backward 75%".
    pub fn summary(&self) -> Option<String> {
        let mut times: Vec<_> = self.sections.iter().map(|section| section.ms_per_step).collect();
        times.sort_by(|a, b| b.total_cmp(a));
        let whole: f64 = times.iter().sum();
        let least = times.get(MOST_SHARES - 1).map_or(0.0, |time| *time).max(whole / 200.0);
        let shown = self.sections.iter().filter(|it| it.ms_per_step >= least).take(MOST_SHARES);
        let share = |it: &SectionTime| {
            format!("{} {:.0}%", one_line(&it.section), 100.0 * it.ms_per_step / whole)
        };
        let mut shares: Vec<_> = shown.map(share).collect();
        shares
            .extend((times.len() > MOST_SHARES).then(|| "and more, which --json shows".to_owned()));
        let pace = match self.steps_per_second? {
            0.0 => "no steps lately; a step took".to_owned(),
            rate => format!("{} steps/s; a step takes", short(rate)),
        };
        Some(format!("{pace} {} ms: {}", short(whole), shares.join(", ")))
    }

    /// One for each rank or node that is slow, for the worst few.
    pub fn sentences(&self, is_wanted: impl Fn(&Slow) -> bool) -> Vec<String> {
        let mut told = BTreeSet::new();
        let is_new = |it: &&Slow| {
            told.insert((it.section.clone(), it.node, (!it.whole_node).then_some(it.rank)))
        };
        let wanted = self.slow.iter().filter(|it| is_wanted(it)).filter(is_new);
        wanted.take(MOST_SENTENCES).map(|slow| self.sentence(slow)).collect()
    }

    fn sentence(&self, slow: &Slow) -> String {
        let Slow { rank, node, ratio, .. } = slow;
        let host = one_line(&slow.host);
        let who = match slow.whole_node {
            true => {
                let with_it = |it: &&Slow| (it.node, &it.section) == (*node, &slow.section);
                let ranks: BTreeSet<_> =
                    self.slow.iter().filter(with_it).map(|it| it.rank).collect();
                format!("node {node} (host {host}, {})", numbered("rank", ranks))
            }
            false => format!("rank {rank} (host {host})"),
        };
        let by = match *ratio < 2.0 {
            true => format!("{:.0}% longer", 100.0 * (ratio - 1.0)),
            false => format!("{} ms longer", short(slow.ms_per_step - slow.usual_ms_per_step)),
        };
        format!(
            "{who} holds the others up: it takes {by} in {}, {} ms a step against their {} ms",
            quoted(&slow.section),
            short(slow.ms_per_step),
            short(slow.usual_ms_per_step)
        )
    }
}

/// How much later than the others each rank reaches a step. `None` if none is near it.
fn lateness(ranks: &[Timed<'_>]) -> Vec<Option<i128>> {
    let mut arrivals = BTreeMap::<u64, Vec<u64>>::new();
    for (step, at) in ranks.iter().flat_map(|rank| &rank.timing.stamps) {
        arrivals.entry(*step).or_default().push(*at);
    }
    let common = arrivals.into_iter().filter(|(_, times)| times.len() > ranks.len() / 2);
    let usual: BTreeMap<_, _> =
        common.map(|(step, mut times)| (step, median(&mut times))).collect();
    let late = |(step, at): &(u64, u64)| Some(i128::from(*at) - i128::from(*usual.get(step)?));
    let of_rank = |rank: &Timed<'_>| {
        let mut all: Vec<_> = rank.timing.stamps.iter().filter_map(late).collect();
        (!all.is_empty()).then(|| median(&mut all))
    };
    ranks.iter().map(of_rank).collect()
}

/// However little it costs. `least` is the time that is worth a mention.
fn slow_in(name: &str, ranks: &[Timed<'_>], lateness: &[Option<i128>], least: f64) -> Vec<Slow> {
    // A rank whose data is always ready never enters these, and in them nobody waits for a peer.
    let is_for_data = [BuiltIn::Loader.name(), BuiltIn::Pool.name()].contains(&name);
    let never = SectionTiming::default();
    let mut visitors = Vec::new();
    for (rank, late) in ranks.iter().zip(lateness).filter(|it| it.0.timing.steps >= LEAST_STEPS) {
        let section = rank.timing.section(name).or(is_for_data.then_some(&never));
        let leaves = |it: &SectionTiming| late.map(|late| late - i128::from(it.before_end));
        visitors.extend(section.map(|section| (rank, section, leaves(section))));
    }
    let usual = median(&mut visitors.iter().map(|it| it.1.median).collect::<Vec<_>>());
    let limit = usual as f64 * LEAST_RATIO;
    let last_entry = visitors
        .iter()
        .filter_map(|it| Some(it.2? - i128::from(it.1.median)))
        .max()
        .unwrap_or_default();
    let (long, normal): (Vec<_>, Vec<_>) =
        visitors.iter().partition(|it| it.1.median as f64 > limit);
    let usual_high = median(
        &mut normal.iter().map(|it: &&(_, &SectionTiming, _)| it.1.high).collect::<Vec<_>>(),
    );
    let usual_leaving = median(&mut normal.iter().filter_map(|it| it.2).collect::<Vec<_>>());
    let holds_up = |(_, section, leaves): &&(_, &SectionTiming, Option<i128>)| {
        let excess = section.median - usual;
        // One with no step in common has fallen far behind, so it waits for nobody.
        let is_late = leaves.is_none_or(|it| {
            it - usual_leaving > i128::from(excess / 2)
                && it - last_entry - i128::from(usual) > i128::from(excess / 4)
        });
        section.low > usual_high.saturating_add(excess / 8) && (is_for_data || is_late)
    };
    let slow: Vec<_> = long.into_iter().filter(holds_up).collect();
    let mut by_node = BTreeMap::<u32, (usize, usize)>::new();
    ranks.iter().for_each(|rank| by_node.entry(rank.node).or_default().0 += 1);
    slow.iter().for_each(|(rank, ..)| by_node.entry(rank.node).or_default().1 += 1);
    let describe = |&(&Timed { rank, node, host, .. }, section, _): &(_, &SectionTiming, _)| Slow {
        rank,
        section: name.to_owned(),
        // Against nothing, any time would be infinitely slow.
        ratio: (section.median as f64
            / if usual == 0 { least.max(1.0) } else { usual as f64 }
                .min(section.median as f64 / LEAST_RATIO)
            * 1e3)
            .round()
            / 1e3,
        ms_per_step: milliseconds(section.median as f64),
        usual_ms_per_step: milliseconds(usual as f64),
        node,
        host: host.to_owned(),
        whole_node: matches!(by_node[&node], (all @ 2.., slow) if slow == all),
    };
    slow.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::activity::{Entry, Event};

    const MS: f64 = 1e6;

    /// Of 8 ranks on 2 nodes, which load, compute and then meet where pcoord cannot see it. The
    /// closure gives a rank's first two times in ms, to which `noise` adds up to that share.
    fn speed(steps: u64, noise: f64, seed: u64, times: impl Fn(u32) -> [f64; 2]) -> Speed {
        let names = ["unmarked", "loader", "forward", "allreduce"].map(str::to_owned);
        let (mut rng, mut entries, mut now) = (fastrand::Rng::with_seed(seed), vec![vec![]; 8], 0);
        for step in 0..=steps {
            let mut met = 0;
            for (rank, entries) in (0..).zip(&mut entries) {
                let mut at = now;
                for (section, time) in (1..).zip(times(rank)).filter(|(_, time)| *time > 0.0) {
                    entries.push(Entry { at, event: Event::Section(section) });
                    at += (time * MS * (1.0 + noise * rng.f64())) as u64;
                }
                entries.push(Entry { at, event: Event::Section(3) });
                met = met.max(at);
            }
            now = met + MS as u64;
            entries.iter_mut().for_each(|it| it.push(Entry { at: now, event: Event::Step(step) }));
        }
        let timings: Vec<_> =
            entries.iter().map(|it| Timing::of(it, &names, now).unwrap()).collect();
        let timed = |(rank, timing)| Timed { rank, node: rank / 4, host: "h", timing };
        Speed::of(&(0..).zip(&timings).map(timed).collect::<Vec<_>>())
    }

    fn named(speed: &Speed) -> BTreeSet<(u32, &str)> {
        speed.slow.iter().map(|slow| (slow.rank, &*slow.section)).collect()
    }

    #[test]
    fn the_rank_that_is_waited_for_is_named() {
        let speed = speed(100, 0.0, 0, |rank| [0.0, if rank == 5 { 12.0 } else { 10.0 }]);
        assert_eq!(
            speed.summary().unwrap(),
            "76.9 steps/s; a step takes 13.0 ms: forward 79%, allreduce 21%"
        );
        assert_eq!(
            speed.sentences(|_| true),
            ["rank 5 (host h) holds the others up: it takes 20% longer in \"forward\", 12.0 ms a \
              step against their 10.0 ms"]
        );
    }

    #[test]
    fn those_that_wait_are_not_named_however_few_they_are() {
        for slow in 1..8 {
            let speed = speed(100, 0.02, 0, |rank| [0.0, if rank < slow { 12.0 } else { 10.0 }]);
            let expected = (0..slow).filter(|_| slow <= 4).map(|rank| (rank, "forward"));
            assert_eq!(named(&speed), expected.collect(), "{slow}");
        }
    }

    #[test]
    fn a_slow_node_is_one_sentence() {
        let sentences = speed(100, 0.0, 0, |rank| [0.0, if rank >= 4 { 15.0 } else { 10.0 }])
            .sentences(|_| true);
        assert!(matches!(&sentences[..], [one] if one.starts_with("node 1 (host h, ranks 4-7) ")));
    }

    #[test]
    fn a_rank_that_alone_waits_for_its_loader_is_named() {
        let speed = speed(100, 0.0, 0, |rank| [if rank == 2 { 3.0 } else { 0.0 }, 10.0]);
        assert_eq!(named(&speed), [(2, "loader")].into());
        assert!(speed.slow[0].ratio.is_finite());
    }

    /// From each rank's sections, which follow each other with no gap. Steps begin together.
    fn speed_of_plan(plan: impl Fn(u32) -> Vec<f64>) -> Speed {
        let names: Vec<_> = (0..64).map(|section| format!("s{section}")).collect();
        let timing = |rank| {
            let (mut entries, mut at) = (Vec::new(), 0);
            for step in 0..20 {
                for (section, time) in (8..).zip(plan(rank)) {
                    entries.push(Entry { at, event: Event::Section(section) });
                    at += (time * MS) as u64;
                }
                entries.push(Entry { at, event: Event::Step(step) });
            }
            Timing::of(&entries, &names, at).unwrap()
        };
        let timings: Vec<_> = (0..4).map(timing).collect();
        let timed = |(rank, timing)| Timed { rank, node: 0, host: "h", timing };
        Speed::of(&(0..).zip(&timings).map(timed).collect::<Vec<_>>())
    }

    #[test]
    fn the_root_of_a_gather_is_not_named_for_its_wait() {
        // Forward, gather and broadcast.
        let speed = speed_of_plan(|rank| match rank {
            0 => vec![10.0, 11.0, 1.0],
            2 => vec![20.0, 1.0, 1.0],
            _ => vec![10.0, 1.0, 11.0],
        });
        assert_eq!(named(&speed), [(2, "s8")].into());
    }

    #[test]
    fn small_losses_count_only_if_they_add_up() {
        let layers = |slow: usize| {
            speed_of_plan(|rank| {
                let time = |layer| if rank == 1 && layer < slow { 1.5 } else { 1.0 };
                let wait = if rank == 1 { 1.0 } else { 1.0 + slow as f64 / 2.0 };
                (0..50).map(time).chain([wait]).collect()
            })
        };
        assert_eq!(layers(2).slow, []);
        assert_eq!(layers(50).slow.iter().map(|slow| slow.rank).collect::<Vec<_>>(), [1; 50]);
        assert!(layers(50).summary().unwrap().len() < 160);
    }

    #[test]
    fn noise_names_nobody_and_hides_nobody() {
        for seed in 0..100 {
            for steps in [3, 8, 20, 60] {
                assert_eq!(speed(steps, 0.5, seed, |_| [1.0, 10.0]).slow, [], "{seed} {steps}");
            }
            let speed = speed(60, 0.2, seed, |rank| [1.0, if rank == 0 { 12.0 } else { 10.0 }]);
            assert_eq!(named(&speed), [(0, "forward")].into(), "{seed}");
        }
    }
}
