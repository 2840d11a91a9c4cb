//! What must hold in every run. A broken one panics with its name.

use std::time::Duration;

use super::scenario::{Fault, JOIN_TIMEOUT, SECOND, Scenario, When};
use super::world::World;
use crate::launcher::report::{Cause, CauseKind, JobResult, Report};

impl World {
    fn harmed(&self, node: usize, how: impl Fn(Fault) -> bool) -> bool {
        self.hosts[node].harms.iter().any(|fault| how(*fault))
    }

    fn any_harm(&self, how: impl Fn(Fault) -> bool) -> bool {
        self.harms.iter().any(|fault| how(*fault))
    }

    fn hears_coordinator(&self, node: usize) -> bool {
        !self.harmed(node, Fault::silences) && !self.harmed(0, Fault::silences) && !self.was_hurried
    }

    /// One that was interrupted before it had the plan has left the job, and reports only that.
    fn has_left(&self, node: usize) -> bool {
        self.harmed(node, Fault::interrupts) && !self.hosts[node].has_plan
    }

    /// The last fault, the time that faults last, every attempt, and the timeouts that follow.
    fn latest_end(&self) -> Duration {
        let Scenario { faults, rules, work, node_timeout, .. } = &self.scenario;
        let last =
            faults.iter().map(|it| if let When::At(at) = it.when { at } else { Duration::ZERO });
        let mut by_node = vec![Duration::ZERO; self.hosts.len()];
        faults.iter().for_each(|it| by_node[it.node] += it.fault.length());
        let lengths = by_node.into_iter().max().unwrap_or_default() * 2;
        let attempts = (*work + rules.grace + SECOND * 6) * (rules.max_restarts + 1);
        let meeting =
            if self.hosts.iter().all(|host| host.has_plan) { Duration::ZERO } else { JOIN_TIMEOUT };
        last.max().unwrap_or_default() + lengths + attempts + *node_timeout * 4 + meeting
    }

    pub fn check_may_start(&self, rank: u32, attempt: u32) {
        // All that are alive passed this check, so any one stands for their attempt.
        let older = self
            .processes
            .first_key_value()
            .filter(|(_, it)| it.attempt != attempt && !self.scenario.has_trainers);
        let other = self.processes.get_key_value(&rank).or(older);
        assert!(
            other.is_none(),
            "no rank runs twice: {rank} of attempt {attempt} beside {other:?}"
        );
    }

    pub fn check_no_rank_is_left(&self, node: usize) {
        let left = self.processes.range(self.hosts[node].slots.clone()).next();
        assert!(left.is_none(), "no rank outlives its job: {left:?}");
    }

    /// For when the coordinator sends the report.
    pub fn check_the_job_is_over(&self) {
        let nodes = (0..self.hosts.len()).filter(|node| self.hears_coordinator(*node));
        nodes.for_each(|node| self.check_no_rank_is_left(node));
    }

    pub fn check_the_end(&self) {
        if self.scenario.has_trainers {
            return self.check_the_elastic_end();
        }
        let latest_end = self.latest_end();
        for (node, host) in self.hosts.iter().enumerate().filter(|(_, host)| !host.has_crashed) {
            let Some(report) = &host.report else { panic!("the job ends: node {node} never does") };
            assert!(host.ended_at <= latest_end, "the job ends: node {node} is late");
            if self.hears_coordinator(node) && host.was_welcomed && !self.has_left(node) {
                let is_whole = self.scenario.report_writers.contains(&node);
                let first = self.hosts[0].report.as_ref();
                let first = first.map(|it| if is_whole { it.clone() } else { it.summary() });
                assert!(
                    Some(report) == first.as_ref(),
                    "all agree: node {node} has {report:?}, not {first:?}"
                );
            }
            for cause in report.cause.iter().chain(&report.retried) {
                assert!(
                    self.deserves(cause, node),
                    "the one that was hit is blamed: node {node} has {cause:?}"
                );
            }
        }
        self.hosts[0].report.iter().for_each(|report| self.check_result(report));
    }

    /// `witness` is the node that reports it.
    fn deserves(&self, cause: &Cause, witness: usize) -> bool {
        let node = cause.node.unwrap_or(0) as usize;
        match cause.kind {
            CauseKind::NodeLost if self.harmed(node, Fault::silences) || self.has_left(node) => {
                true
            }
            // Nobody can tell which end of a broken connection is at fault.
            CauseKind::NodeLost
                if self.any_harm(Fault::breaks_a_link) || self.farewells_unread > 0 =>
            {
                node == 0 || !self.hears_coordinator(node)
            }
            CauseKind::NodeLost => self.was_hurried && node == 0,
            CauseKind::Launcher if self.hosts[witness].has_plan => {
                self.any_harm(|it| matches!(it, Fault::StoreFails))
            }
            CauseKind::Launcher => self.any_harm(|it| it.silences() || it.interrupts()),
            _ if cause.pid.is_some_and(|pid| self.hits.contains_key(&pid)) => true,
            CauseKind::Stalled => self.harmed(node, Fault::silences),
            // The store has named it, and its node was lost before it could tell the pid.
            CauseKind::Unresponsive | CauseKind::Aborted if cause.pid.is_none() => {
                !self.hears_coordinator(node) && self.hits.values().any(|hit| *hit == node)
            }
            // A peer that failed in turn is all that is known where news of the hit cannot get.
            CauseKind::Exit => self
                .hits
                .values()
                .any(|hit| !self.hears_coordinator(*hit) || !self.hears_coordinator(witness)),
            _ => false,
        }
    }

    fn check_result(&self, report: &Report) {
        let has_succeeded = report.result == JobResult::Succeeded;
        if !self.any_harm(|fault| !matches!(fault, Fault::Rank(..))) {
            let is_clean = has_succeeded && report.restarts == 0;
            assert_eq!(is_clean, self.hits.is_empty(), "a job fails only if hit: {report:?}");
        }
        assert!(!(has_succeeded && self.is_doomed), "no fault goes unnoticed: {report:?}");
        assert!(report.restarts <= self.scenario.rules.max_restarts, "the budget holds");
    }
}
