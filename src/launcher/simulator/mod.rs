//! Runs the real machines of many nodes in one thread, under simulated time and seeded faults.
//!
//! `SEEDS=N` runs that many, and `SEED=N` replays one and prints its every step.

mod elastic;
mod faults;
mod invariants;
mod network;
mod ranks;
mod scale;
mod scenario;
mod stores;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use super::report::{CauseKind, JobResult, Report};
use scenario::{Fault, SECOND, Scenario, When};
use world::World;

fn run(scenario: Scenario, is_traced: bool) -> World {
    let (seed, description) = (scenario.seed, format!("{scenario:?}"));
    let run = || World::new(scenario, is_traced).run();
    std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("SEED={seed} fails: {description}"))
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().filter(|it| !it.is_empty()).map(|it| it.parse().expect(variable))
}

#[test]
fn the_invariants_hold_under_random_faults() {
    if let Some(seed) = number("SEED") {
        return drop(run(Scenario::random(seed), true));
    }
    let (mut steps, mut sizes, mut endings) = (0, BTreeMap::new(), BTreeMap::new());
    for seed in 0..number("SEEDS").unwrap_or(400) {
        let world = run(Scenario::random(seed), false);
        let ending = world.hosts[0].report.as_ref().map_or("node 0 crashed".to_owned(), |it| {
            it.cause.as_ref().map_or(format!("{:?}", it.result), |it| format!("{:?}", it.kind))
        });
        *endings.entry(ending).or_insert(0) += 1;
        *sizes.entry(world.hosts.len().next_power_of_two()).or_insert(0) += 1;
        steps += world.steps;
    }
    println!("{steps} steps; jobs of up to so many nodes: {sizes:?}; endings: {endings:?}");
    assert!(endings.len() >= 9 && sizes.len() == 6, "the seeds cover too little");
}

#[test]
fn a_seed_repeats_its_run() {
    let outcome = |seed| {
        let world = run(Scenario::random(seed), false);
        let hosts =
            world.hosts.into_iter().map(|host| (host.report, host.ended_at, host.announced));
        (world.steps, hosts.collect::<Vec<_>>())
    };
    assert!((0..10).all(|seed| outcome(seed) == outcome(seed)));
}

/// Jobs of a few sizes that would take 30 s, each with these faults.
fn jobs_with(add_faults: impl Fn(&mut Scenario)) -> impl Iterator<Item = World> {
    (0..6).map(move |seed| {
        let (work, node_timeout) = (SECOND * 30, SECOND * 10);
        let mut scenario = Scenario { work, node_timeout, ..Scenario::without_faults(seed) };
        scenario.rules.progress_timeout = Some(node_timeout * 2);
        add_faults(&mut scenario);
        run(scenario, false)
    })
}

fn reports(world: &World) -> impl Iterator<Item = &Report> {
    world.hosts.iter().map(|host| host.report.as_ref().unwrap())
}

fn all_succeed(world: &World) -> bool {
    reports(world).all(|report| report.result == JobResult::Succeeded && report.restarts == 0)
}

fn has_said(world: &World, node: usize, text: &str) -> bool {
    world.hosts[node].announced.iter().any(|line| line.contains(text))
}

#[test]
fn a_slow_exec_loses_no_node() {
    let slow = Fault::SlowExec(Some(SECOND * 300));
    for node in [0, 1] {
        for world in jobs_with(|job| job.add(When::At(Duration::ZERO), node, slow, true)) {
            assert!(all_succeed(&world));
        }
    }
}

#[test]
fn an_exec_that_never_returns_does_not_hold_up_a_stop() {
    let add = |job: &mut Scenario| {
        job.add(When::At(Duration::ZERO), 1, Fault::SlowExec(None), false);
        job.add(When::At(SECOND * 20), 0, Fault::Interrupt(libc::SIGTERM), false);
    };
    for world in jobs_with(add) {
        assert!(reports(&world).all(|report| report.result == JobResult::Interrupted));
        assert!(world.hosts.iter().all(|host| host.ended_at < SECOND * 28));
    }
}

#[test]
fn suspending_all_nodes_loses_none_whether_they_meet_run_or_part() {
    for when in [When::At(SECOND), When::At(SECOND * 10), When::AtTheEnd] {
        let rng = || fastrand::Rng::with_seed(0);
        let mut jobs = jobs_with(|job| job.suspend_all(when, SECOND * 1000, &mut rng()));
        assert!(jobs.all(|world| all_succeed(&world)));
    }
}

#[test]
fn an_outage_as_the_job_ends_only_delays_the_report() {
    let outage = Fault::Partition { length: SECOND * 7, up: true, down: true };
    for world in jobs_with(|job| job.add(When::AtTheEnd, 1, outage, true)) {
        assert!(
            all_succeed(&world) && has_said(&world, 0, "waiting for node 1 to take the report")
        );
    }
}

#[test]
fn an_outage_as_long_as_the_timeout_costs_nothing() {
    let outage = Fault::Partition { length: SECOND * 10, up: true, down: true };
    for (node, is_reset) in [(0, false), (1, false), (1, true)] {
        let add = |job: &mut Scenario| {
            job.rules.progress_timeout = Some(SECOND * 5);
            if is_reset {
                job.add(When::At(SECOND * 5), node, Fault::Cut { was_closed: false }, true);
            }
            job.add(When::At(SECOND * 5), node, outage, true);
        };
        assert!(jobs_with(add).all(|world| all_succeed(&world)));
    }
}

#[test]
fn a_closed_connection_loses_a_node_only_if_it_is_dead() {
    let cut = Fault::Cut { was_closed: true };
    for node in [0, 1] {
        let mut jobs = jobs_with(|job| job.add(When::At(SECOND * 5), node, cut, true));
        assert!(jobs.all(|world| all_succeed(&world)));
        let crash = Fault::Crash { closes_sockets: true };
        for world in jobs_with(|job| job.add(When::At(SECOND * 5), node, crash, false)) {
            let grace = world.scenario.rules.grace;
            assert!(world.hosts.iter().all(|host| host.ended_at < SECOND * 7 + grace));
        }
    }
}

#[test]
fn a_node_that_was_frozen_alone_is_named_by_all_and_by_itself() {
    for node in [0, 1] {
        let pause = Fault::Pause(SECOND * 15);
        for world in jobs_with(|job| job.add(When::At(SECOND * 5), node, pause, false)) {
            let mut causes = reports(&world).map(|report| report.cause.as_ref().unwrap());
            assert!(
                causes.all(|it| (it.kind, it.node) == (CauseKind::NodeLost, Some(node as u32)))
            );
        }
    }
}
