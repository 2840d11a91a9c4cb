//! What must hold in every run. A broken one panics with its name.

use super::scenario::Fault;
use super::world::World;
use crate::launcher::report::{Cause, CauseKind, JobResult, Report};

impl World {
    fn harmed(&self, node: usize, how: impl Fn(Fault) -> bool) -> bool {
        self.harms.iter().any(|harm| harm.node == node && how(harm.fault))
    }

    fn any_harm(&self, how: impl Fn(Fault) -> bool) -> bool {
        self.harms.iter().any(|harm| how(harm.fault))
    }

    fn hears_coordinator(&self, node: usize) -> bool {
        !self.harmed(node, Fault::silences) && !self.harmed(0, Fault::silences) && !self.was_hurried
    }

    fn is_stuck(&self, node: usize) -> bool {
        self.harmed(node, |fault| matches!(fault, Fault::SlowExec(None)))
    }

    pub fn check_may_start(&self, rank: u32, attempt: u32) {
        let mut live = self.processes.iter();
        let other = live.find(|(other, process)| **other == rank || process.attempt != attempt);
        assert!(
            other.is_none(),
            "no rank runs twice: {rank} of attempt {attempt} beside {other:?}"
        );
    }

    pub fn check_no_rank_is_left(&self, node: usize) {
        let left = self.processes.range(self.layout.ranks(node as u32)).next();
        assert!(left.is_none() || self.is_stuck(node), "no rank outlives its job: {left:?}");
    }

    /// For when the coordinator sends the report.
    pub fn check_the_job_is_over(&self) {
        let nodes = (0..self.hosts.len()).filter(|node| self.hears_coordinator(*node));
        nodes.for_each(|node| self.check_no_rank_is_left(node));
    }

    pub fn check_the_end(&self) {
        for (node, host) in self.hosts.iter().enumerate().filter(|(_, host)| !host.has_crashed) {
            let Some(report) = &host.report else { panic!("the job ends: node {node} never does") };
            // One that was interrupted before the job began has left it, and reports only that.
            let has_left = self.harmed(node, Fault::interrupts) && report.ranks.is_empty();
            let has_joined = host.connection.is_some_and(|id| self.connections[id].is_welcomed);
            if self.hears_coordinator(node) && has_joined && !has_left {
                let first = self.hosts[0].report.as_ref();
                assert!(
                    Some(report) == first,
                    "all agree: node {node} has {report:?}, not {first:?}"
                );
            }
            for cause in report.cause.iter().chain(&report.retried) {
                assert!(
                    self.deserves(cause),
                    "the one that was hit is blamed: node {node} has {cause:?}"
                );
            }
        }
        self.hosts[0].report.iter().for_each(|report| self.check_result(report));
    }

    fn deserves(&self, cause: &Cause) -> bool {
        let node = cause.node.unwrap_or(0) as usize;
        match cause.kind {
            // Nobody can tell which end of a broken connection is at fault.
            CauseKind::NodeLost if self.any_harm(Fault::breaks_a_link) || self.lost_a_farewell => {
                node == 0 || !self.hears_coordinator(node) || self.harmed(node, Fault::interrupts)
            }
            CauseKind::NodeLost if self.was_hurried && node == 0 => true,
            CauseKind::NodeLost => self.harmed(node, |it| it.silences() || it.interrupts()),
            CauseKind::Launcher => self.any_harm(|it| it.silences() || it.interrupts()),
            _ if cause.pid.is_some_and(|pid| self.hit_pids.contains(&pid)) => true,
            CauseKind::Stalled => self.harmed(node, Fault::silences),
            // News of the rank that was hit may have been lost with a node.
            CauseKind::Exit if !self.hit_pids.is_empty() => {
                self.any_harm(|it| it.silences() || matches!(it, Fault::SlowExec(None)))
            }
            _ => self.is_stuck(node),
        }
    }

    fn check_result(&self, report: &Report) {
        let is_clean = report.result == JobResult::Succeeded && report.restarts == 0;
        let only_ranks = !self.any_harm(|fault| !matches!(fault, Fault::Rank(..)));
        if only_ranks {
            assert_eq!(is_clean, self.hit_pids.is_empty(), "a job fails only if hit: {report:?}");
        }
        assert!(report.restarts <= self.scenario.rules.max_restarts, "the budget holds");
    }
}
