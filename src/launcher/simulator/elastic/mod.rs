//! Jobs that change size. Their ranks run the trainer's loop, against the store's real state machine.

mod guarantees;
mod scenario;
mod store;
mod trainer;

use std::collections::BTreeMap;

pub use store::{FromRank, Store};
pub use trainer::{Trainers, Wake};

use super::scenario::Scenario;
use super::{number, run};

#[test]
fn the_guarantees_hold_under_random_faults() {
    if let Some(seed) = number("SEED") {
        return drop(run(Scenario::elastic(seed), true));
    }
    let (mut endings, mut seen) = (BTreeMap::new(), BTreeMap::new());
    for seed in 0..number("SEEDS").unwrap_or(400) {
        let world = run(Scenario::elastic(seed), false);
        let report = world.hosts[0].report.as_ref().unwrap();
        let ending = report
            .cause
            .as_ref()
            .map_or(format!("{:?}", report.result), |it| format!("{:?}", it.kind));
        *endings.entry(ending).or_insert(0) += 1;
        for (what, count) in world.trainers.record.counts {
            *seen.entry(what).or_insert(0) += count;
        }
    }
    println!("endings: {endings:?}; seen: {seen:?}");
    assert!(endings.len() >= 6 && seen.len() >= 10, "the seeds cover too little");
}
