//! Jobs of the most nodes that a launcher accepts, beside small ones.

use super::scenario::{Fault, Hit, SECOND, Scenario, When};
use super::world::World;
use super::{reports, run};
use crate::launcher::discover::MOST_NODES;
use crate::launcher::report::{CauseKind, JobResult};
use crate::launcher::{Restart, Rules};

/// For the digits of larger numbers, of which a list of missing nodes has up to 64.
const MORE_BYTES: usize = 256;

fn job(nodes: u32, add_faults: impl Fn(&mut Scenario)) -> World {
    let mut scenario = Scenario {
        ranks: vec![2; nodes as usize],
        rules: Rules { restart: Restart::All, max_restarts: 1, grace: SECOND, ..Rules::default() },
        node_timeout: SECOND * 20,
        longest_delay: SECOND / 500,
        work: SECOND * 3,
        report_writers: vec![0],
        is_measured: true,
        ..Scenario::without_faults(1)
    };
    add_faults(&mut scenario);
    run(scenario, false)
}

/// Runs the job at two sizes, and returns the larger.
fn costs_a_node_no_more_when_large(add_faults: impl Fn(&mut Scenario)) -> World {
    let [small, large] = [32, MOST_NODES].map(|nodes| job(nodes, &add_faults));
    let most = |world: &World| {
        let lens = world.hosts[1..].iter().map(|host| &host.order_lens);
        (lens.clone().max_by_key(|it| it.len()).unwrap().clone(), *lens.flatten().max().unwrap())
    };
    let ((few, short), (many, long)) = (most(&small), most(&large));
    // Among so many ranks one is slow to stop, and all nodes get a line about that.
    assert!(many.len() <= few.len() + 1, "a node gets {many:?}, and {few:?} in a small job");
    assert!(long <= short + MORE_BYTES, "an order has {long} bytes, and {short} in a small job");
    large
}

#[test]
fn a_restart_and_then_a_signal_to_every_node() {
    let world = costs_a_node_no_more_when_large(|job| {
        job.add(When::At(SECOND * 3), 7, Fault::Rank(1, Hit::Crash), false);
        for node in 0..job.ranks.len() {
            job.add(When::At(SECOND * 6), node, Fault::Interrupt(libc::SIGKILL), false);
        }
    });
    assert!(reports(&world).all(|it| (it.result, it.restarts) == (JobResult::Interrupted, 1)));
}

#[test]
fn the_loss_of_node_zero() {
    let crash = Fault::Crash { closes_sockets: true };
    let world =
        costs_a_node_no_more_when_large(|job| job.add(When::At(SECOND * 3), 0, crash, false));
    for report in world.hosts[1..].iter().map(|host| host.report.as_ref().unwrap()) {
        assert_eq!(report.cause.as_ref().unwrap().kind, CauseKind::NodeLost);
        assert_eq!(report.ranks.len(), 4);
    }
    let text = world.hosts[5].report.as_ref().unwrap().text();
    assert!(text.ends_with("out of reach: ranks 0-9, 12-32767"), "{text}");
}
