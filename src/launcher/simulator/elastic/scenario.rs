//! A job that changes size, and its faults, made from a seed.

use std::time::Duration;

use fastrand::Rng;

use crate::launcher::simulator::scenario::{
    COORDINATOR, Fault, Hit, Occasion, SECOND, Scenario, When, up_to,
};
use crate::launcher::{Restart, Rules};

/// More restarts than any seed has faults for.
pub const AMPLE: u32 = 99;

impl Scenario {
    /// Up to 7 nodes, of which some may be spares or come late.
    pub fn elastic(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut it = Self::with_trainers(seed, rng.u32(1..=5), rng);
        // Some jobs have only drains, which must cost nothing.
        let kinds = if rng.u32(..5) == 0 { 2 } else { 20 };
        (0..rng.usize(..=8)).for_each(|_| it.add_elastic_fault(kinds, rng));
        it
    }

    /// Each has a fault of the coordinator, and most have enough nodes to bear one.
    pub fn hitting_the_coordinator(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let mut it = Self::with_trainers(seed, [2, 3, 3, 4, 5, 5, 5][rng.usize(..7)], rng);
        it.meeting_points = if it.ranks.len() >= 3 && rng.bool() { 3 } else { 1 };
        it.late.retain(|node| *node >= it.meeting_points.max(it.rules.most_nodes as usize - 1));
        let kinds = if rng.u32(..8) == 0 { 1 } else { 10 };
        // The first is sure to come.
        let first = [Occasion::Vote, Occasion::Proposal][rng.usize(..2)];
        it.add_coordinator_fault(
            When::On(first, rng.u32(1..if first == Occasion::Vote { 20 } else { 3 })),
            kinds,
            rng,
        );
        for _ in 0..rng.usize(..=3) {
            let when = match rng.u32(..7) {
                0 => When::On(Occasion::Vote, rng.u32(..200)),
                1 | 2 => When::On(Occasion::Rejoin, rng.u32(..24)),
                3 => When::On(Occasion::Proposal, rng.u32(..40)),
                4 | 5 => When::On(Occasion::ChangeOfVoters, rng.u32(..12)),
                _ => When::On(Occasion::Election, rng.u32(..2)),
            };
            it.add_coordinator_fault(when, kinds, rng);
        }
        (0..rng.usize(..=3)).for_each(|_| it.add_elastic_fault(kinds * 2, rng));
        it
    }

    fn add_coordinator_fault(&mut self, when: When, kinds: u32, rng: &mut Rng) {
        let timeout = self.node_timeout;
        let length = timeout + up_to(rng, timeout * 5);
        let (up, down) = [(true, true), (true, false), (false, true)][rng.usize(..3)];
        let (away, side) = (Some(up_to(rng, SECOND * 10)), rng.u8(..) & rng.u8(..));
        let fault = match rng.u32(..kinds) {
            0 => Fault::Drain { hits_ranks: rng.bool(), away },
            1..=3 => Fault::Reboot { closes_sockets: rng.u32(..3) > 0, away },
            4 | 5 => Fault::Pause(length),
            6 => Fault::Partition { length, up, down },
            7 => Fault::Split { length, up, down, side, others: !side },
            8 => Fault::Split { length, up, down, side, others: rng.u8(..) },
            _ => Fault::Split {
                length,
                up,
                down,
                side: 0,
                others: 1 << rng.usize(..self.ranks.len()),
            },
        };
        self.add(when, COORDINATOR, fault, false);
    }

    fn with_trainers(seed: u64, most_nodes: u32, rng: &mut Rng) -> Self {
        let restart =
            if most_nodes > 1 && rng.u32(..4) == 0 { Restart::All } else { Restart::Rejoin };
        let least_nodes = rng.u32(1..=most_nodes - u32::from(restart == Restart::All));
        let hosts = most_nodes + if most_nodes > 1 { rng.u32(..3) } else { 0 };
        let rank_multiple = if rng.u32(..3) == 0 { 2 } else { 1 };
        // A block may span two nodes.
        let is_even = rank_multiple > 1
            && (least_nodes == most_nodes || restart == Restart::All || rng.bool());
        let count =
            |rng: &mut Rng| if is_even { 2 * rng.u32(1..=2) } else { rng.u32(rank_multiple..=3) };
        let ranks: Vec<_> = (0..hosts).map(|_| count(rng)).collect();
        let is_odd = rank_multiple > 1 && !is_even;
        let node_timeout = SECOND * [2, 5][rng.usize(..2)];
        let mut it = Self {
            rules: Rules {
                restart,
                max_restarts: if rng.u32(..4) == 0 { rng.u32(..3) } else { AMPLE },
                grace: SECOND * rng.u32(3..=6),
                heartbeat_timeout: Some(SECOND * 3),
                progress_timeout: Some(SECOND * [30, 90][rng.usize(..2)]),
                least_nodes,
                most_nodes,
                min_ranks: (is_odd || rng.bool()).then(|| {
                    rng.u32(1..=ranks.iter().min().unwrap() / rank_multiple * rank_multiple)
                }),
                rank_multiple,
                rejoin_timeout: SECOND * 150,
                ..Rules::default()
            },
            ranks,
            node_timeout,
            work: SECOND * 12,
            report_writers: vec![0],
            has_trainers: true,
            handles_sigterm: rng.bool(),
            ..Self::without_faults(seed)
        };
        it.late = (least_nodes as usize..hosts as usize).filter(|_| rng.bool()).collect();
        it
    }

    fn add_elastic_fault(&mut self, kinds: u32, rng: &mut Rng) {
        let when = match rng.u32(..3) {
            0 => When::On(Occasion::Rejoin, rng.u32(..12)),
            _ => When::At(SECOND * 2 + up_to(rng, self.work * 2)),
        };
        let (node, timeout) = (rng.usize(..self.ranks.len()), self.node_timeout);
        let (brief, long) = (up_to(rng, timeout / 4), timeout / 2 + up_to(rng, timeout * 3));
        let (up, down) = [(true, true), (true, false), (false, true)][rng.usize(..3)];
        let away = (rng.u32(..8) > 0).then(|| up_to(rng, SECOND * 10));
        let fault = match rng.u32(..kinds) {
            0 | 1 => Fault::Drain { hits_ranks: rng.bool(), away },
            2 => Fault::Partition { length: brief, up, down },
            3 => Fault::Pause(brief),
            4..=10 if node == 0 => Fault::StatusRequest,
            4 | 5 => Fault::Partition { length: long, up, down },
            6 | 7 => Fault::Pause(long),
            8 | 9 => Fault::Reboot { closes_sockets: rng.bool(), away },
            10 => Fault::Cut { was_closed: rng.bool() },
            11 if rng.u32(..6) == 0 => {
                Fault::Interrupt([libc::SIGINT, libc::SIGTERM][rng.usize(..2)])
            }
            11 if rng.u32(..6) == 0 => Fault::Rank(0, Hit::Abort),
            _ => {
                let hit =
                    [Hit::Crash, Hit::Exit, Hit::Kill, Hit::Freeze, Hit::Hang][rng.usize(..5)];
                Fault::Rank(rng.u32(..self.ranks[node]), hit)
            }
        };
        self.add(
            when,
            node,
            fault,
            matches!(fault, Fault::StatusRequest)
                || fault.length() == brief && brief > Duration::ZERO,
        );
    }
}
