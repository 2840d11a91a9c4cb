//! One rank's recent steps, in a few numbers. Times are nanoseconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::process::activity::{BuiltIn, Entry, Event};

/// The steps that count are the last 50 or those of the last 10 s, whichever are more, up to 512.
const LEAST_STEPS: usize = 50;
const LEAST_TIME: u64 = 10_000_000_000;
const MOST_STEPS: usize = 512;
const LONGEST_GAP: u64 = 2_000_000_000;
/// Nodes are asked at slightly different times, so the stamps must cover more than that.
const STAMPS: usize = 16;
const BETWEEN_STAMPS: u64 = 20_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub steps: usize,
    pub median_step: u64,
    pub steps_per_second: f64,
    /// Step numbers, each with when it was reached.
    pub stamps: Vec<(u64, u64)>,
    /// In the order of a step.
    pub sections: Vec<SectionTiming>,
}

/// The time that a step spends in a section.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SectionTiming {
    pub name: String,
    pub mean: u64,
    pub median: u64,
    /// The true median lies between these, with a confidence of 99%.
    pub low: u64,
    pub high: u64,
    /// From the last time that it is left until the end of the step.
    pub before_end: u64,
}

#[derive(Default)]
struct Step {
    number: u64,
    began: u64,
    ended: u64,
    /// By name.
    sections: BTreeMap<usize, Visits>,
}

struct Visits {
    time: u64,
    first_entered: u64,
    last_left: u64,
}

/// Sorts them. Of two in the middle it is the lesser.
pub fn median<T: Copy + Ord + Default>(values: &mut [T]) -> T {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// The whole ones since the last rejoin, up to `MOST_STEPS`.
fn steps(entries: &[Entry], names: &[String]) -> Vec<Step> {
    let is_step = |(_, entry): &(usize, &Entry)| matches!(entry.event, Event::Step(_));
    let first = entries.iter().enumerate().rev().filter(is_step).nth(MOST_STEPS);
    let (before, entries) = entries.split_at(first.map_or(0, |(index, _)| index));
    // Two threads may each have entered the same name.
    let first_of_name: Vec<_> =
        names.iter().filter_map(|name| names.iter().position(|it| it == name)).collect();
    let mut section = before.iter().rev().find_map(Entry::section).unwrap_or_default();
    let (mut steps, mut open, mut since) = (Vec::new(), None::<Step>, 0);
    for entry @ &Entry { at, event } in entries {
        if let Some(step) = &mut open {
            let first = Visits { time: 0, first_entered: since, last_left: at };
            let visits = step.sections.entry(first_of_name[section]).or_insert(first);
            (visits.time, visits.last_left) =
                (visits.time.saturating_add(at.saturating_sub(since)), at);
        }
        (section, since) = (entry.section().unwrap_or(section), at);
        if let Event::Step(number) = event {
            let whole = open.replace(Step { began: at, ..Step::default() });
            steps.extend(whole.map(|step| Step { number, ended: at, ..step }));
        } else if section == BuiltIn::Rejoin as usize {
            (steps, open) = (Vec::new(), None);
        }
    }
    steps
}

impl Timing {
    /// `None` before a whole step. `now` is on the clock of the entries.
    pub fn of(entries: &[Entry], names: &[String], now: u64) -> Option<Self> {
        let all = steps(entries, names);
        let ended = all.last()?.ended;
        let recent = all.iter().filter(|it| ended.saturating_sub(it.began) <= LEAST_TIME).count();
        let steps = &all[all.len().saturating_sub(recent.max(LEAST_STEPS))..];
        let length = |step: &Step| step.ended.saturating_sub(step.began);
        let median_step = median(&mut steps.iter().map(length).collect::<Vec<_>>());
        // The rate falls once the next step is overdue, and is soon none.
        let has_stopped =
            now.saturating_sub(ended) > median_step.saturating_mul(5).max(LONGEST_GAP);
        let span = ended.max(now.saturating_sub(median_step)).saturating_sub(steps[0].began);
        let stride = (BETWEEN_STAMPS / median_step.max(1)).next_power_of_two();
        let stride = stride.min((MOST_STEPS / STAMPS) as u64);
        let stamped = steps.iter().rev().filter(|step| step.number % stride == 0);
        let (mut order, last): (Vec<_>, _) = ((0..names.len()).collect(), &steps[steps.len() - 1]);
        // What a step begins in is left over from the one before.
        let entered = |section: &usize| {
            last.sections.get(section).map(|it| it.first_entered).filter(|at| *at > last.began)
        };
        order.sort_by_key(|section| entered(section).unwrap_or(u64::MAX));
        let sections =
            order.into_iter().filter_map(|it| SectionTiming::of(steps, it, &names[it])).collect();
        Some(Self {
            steps: steps.len(),
            median_step,
            steps_per_second: if has_stopped {
                0.0
            } else {
                steps.len() as f64 * 1e9 / span.max(1) as f64
            },
            stamps: stamped.take(STAMPS).map(|step| (step.number, step.ended)).collect(),
            sections,
        })
    }

    pub fn section(&self, name: &str) -> Option<&SectionTiming> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// Puts the stamps on another clock.
    pub fn shift(&mut self, to_other: impl Fn(u64) -> u64) {
        self.stamps.iter_mut().for_each(|(_, at)| *at = to_other(*at));
    }
}

impl SectionTiming {
    fn of(steps: &[Step], section: usize, name: &str) -> Option<Self> {
        let visit = |step: &Step| {
            let visits = step.sections.get(&section)?;
            Some((visits.time, step.ended.saturating_sub(visits.last_left)))
        };
        let (mut times, mut before_ends): (Vec<_>, Vec<_>) = steps.iter().filter_map(visit).unzip();
        times.first()?;
        times.resize(steps.len(), 0);
        let (count, median_time) = (times.len() as f64, median(&mut times));
        // The number of values below the true median is binomial.
        let margin = (count / 2.0 - 1.29 * count.sqrt()) as usize;
        Some(Self {
            name: name.to_owned(),
            mean: (times.iter().map(|time| *time as f64).sum::<f64>() / count) as u64,
            median: median_time,
            low: times[margin],
            high: times[times.len() - 1 - margin],
            before_end: median(&mut before_ends),
        })
    }
}
