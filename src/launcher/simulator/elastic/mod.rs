//! Jobs that change size. Their ranks run the trainer's loop, against the store's real state machine.

mod agreement;
mod guarantees;
mod scenario;
mod store;
mod trainer;

use std::collections::BTreeMap;

pub use store::{FromRank, Store};
pub use trainer::{Trainers, Wake};

use super::scenario::Scenario;
use super::{number, run};

/// Returns how many kinds of ending and of event the seeds have covered. The `rare` ones
/// reach states that few others do.
fn run_seeds(scenario: fn(u64) -> Scenario, rare: &[u64]) -> Option<(usize, usize)> {
    if let Some(seed) = number("SEED") {
        run(scenario(seed), true);
        return None;
    }
    let (mut endings, mut seen) = (BTreeMap::new(), BTreeMap::new());
    let mut failed = Vec::new();
    let first = number("FIRST_SEED").unwrap_or(0);
    for seed in (first..first + number("SEEDS").unwrap_or(400)).chain(rare.iter().copied()) {
        let Ok(world) = std::panic::catch_unwind(|| run(scenario(seed), false)) else {
            failed.push(seed);
            continue;
        };
        let record = world.trainers.record;
        let ending = record.agreement.report.map_or("no majority left".to_owned(), |report| {
            report.cause.map_or(format!("{:?}", report.result), |it| format!("{:?}", it.kind))
        });
        *endings.entry(ending).or_insert(0) += 1;
        for (what, count) in record.counts {
            *seen.entry(what).or_insert(0) += count;
        }
    }
    println!("endings: {endings:?}; seen: {seen:?}");
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    Some((endings.len(), seen.len()))
}

#[test]
fn the_guarantees_hold_under_random_faults() {
    let covered = run_seeds(Scenario::elastic, &[22644, 49271, 67699, 79666, 93603]);
    assert!(
        covered.is_none_or(|(endings, seen)| endings >= 6 && seen >= 10),
        "the seeds cover too little"
    );
}

#[test]
fn the_guarantees_hold_when_the_coordinator_is_hit() {
    let covered =
        run_seeds(Scenario::hitting_the_coordinator, &[13580, 30468, 60929, 68923, 80787]);
    assert!(
        covered.is_none_or(|(endings, seen)| endings >= 5 && seen >= 17),
        "the seeds cover too little"
    );
}
