//! The guarantees of `docs/elastic.md`, by a record of what the ranks saw. A broken one panics with
//! its name.

use std::collections::{BTreeMap, BTreeSet};

use super::agreement::Agreement;
use super::scenario::AMPLE;
use super::trainer::Weights;
use crate::job::agent::Entry;
use crate::job::generation::Lineage;
use crate::launcher::Restart;
use crate::launcher::report::{CauseKind, JobResult, Report};
use crate::launcher::simulator::scenario::{Fault, Hit};
use crate::launcher::simulator::world::{Host, World};
use crate::store::vote::Decision;

#[derive(Default)]
struct Generation {
    world_size: u32,
    /// Its coordinator may be lost before that, and the next then has the ranks pass through it.
    has_store: bool,
    /// The steps that it committed after a later one had begun.
    late_commits: u32,
    lineage: Option<Lineage>,
    /// By rank.
    pids: BTreeMap<u32, i32>,
    first_weights: Option<Weights>,
    /// By the number of the vote: what those who voted ok held, who they were, and the verdict.
    held: BTreeMap<u32, (Weights, u32)>,
    verdicts: BTreeMap<u32, Decision>,
}

#[derive(Default)]
pub struct Record {
    generations: BTreeMap<u64, Generation>,
    /// The generations that some launcher has had a line about.
    announced: BTreeSet<u64>,
    /// The ranks that have had a commit which the job knows nothing of.
    superseded: BTreeSet<i32>,
    pub agreement: Agreement,
    highest_commit: u64,
    /// The coordinator has heard of an exit with 0 in this attempt.
    pub has_member_succeeded: bool,
    /// The closing vote has passed.
    pub is_complete: bool,
    /// What the seeds have covered.
    pub counts: BTreeMap<&'static str, u32>,
}

impl Record {
    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn note_line(&mut self, text: &str) {
        let number = text
            .strip_prefix("generation ")
            .and_then(|it| it.split(' ').next()?.parse::<u64>().ok());
        self.announced.extend(number);
    }

    pub fn first_weights(&self, generation: u64) -> Option<Weights> {
        self.generations[&generation].first_weights
    }

    /// The donor's, or those of the checkpoint when it was first read.
    pub fn begin_with(&mut self, generation: u64, weights: Weights) -> Weights {
        *self.generations.entry(generation).or_default().first_weights.get_or_insert(weights)
    }
}

impl World {
    fn has_only_drains(&self) -> bool {
        self.harms.iter().all(|fault| matches!(fault, Fault::Drain { .. }))
    }

    pub fn check_start_of(&mut self, generation: u64, world_size: u32, is_rejoin: bool) {
        let (rules, record) = (&self.scenario.rules, &mut self.trainers.record);
        assert!(world_size.is_multiple_of(rules.rank_multiple), "ranks come in blocks");
        assert!(world_size >= rules.min_ranks.unwrap_or(rules.least_nodes), "the minimum holds");
        let is_latest = record.generations.range(generation + 1..).next().is_none();
        let has_ended = is_latest && std::mem::take(&mut record.has_member_succeeded);
        assert!(
            !has_ended || rules.restart == Restart::All && !is_rejoin,
            "the end: nothing restarts"
        );
        let before = record.generations.values().next_back().map_or(world_size, |it| it.world_size);
        record.count(match world_size.cmp(&before) {
            _ if !is_rejoin => "starts",
            std::cmp::Ordering::Less => "rejoins that shrink",
            std::cmp::Ordering::Equal => "rejoins at one size",
            std::cmp::Ordering::Greater => "rejoins that grow",
        });
        let it = record
            .generations
            .entry(generation)
            .or_insert(Generation { world_size, ..Generation::default() });
        assert!(
            !std::mem::replace(&mut it.has_store, true),
            "one history: no number is used twice"
        );
        assert_eq!(it.world_size, world_size, "one history: all have one size");
    }

    pub fn check_entry(&mut self, pid: i32, Entry { placement, lineage, .. }: &Entry) {
        let keeps_steps = self.has_only_drains() && self.scenario.rules.restart == Restart::Rejoin;
        let is_gentle =
            self.harms.iter().all(|it| matches!(it, Fault::Drain { hits_ranks: false, .. }));
        let (trainer, record) = (&self.trainers.all[&pid], &mut self.trainers.record);
        let (rank, multiple) = (placement.rank, self.scenario.rules.rank_multiple);
        assert!(!record.superseded.contains(&pid), "fencing: a rank that was left out stays out");
        let new = Generation { world_size: placement.world_size, ..Generation::default() };
        let it = record.generations.entry(lineage.generation).or_insert(new);
        assert_eq!(it.world_size, placement.world_size, "one history: all have one size");
        assert_eq!(it.lineage.get_or_insert(lineage.clone()), lineage, "one history");
        assert_eq!(*it.pids.entry(rank).or_insert(pid), pid, "one history: a rank has one process");
        assert_eq!(placement.local_rank, trainer.asker.local_rank, "order: local_rank is kept");

        let previous: Vec<_> =
            (0..placement.world_size).map(|it| lineage.previous_rank(it)).collect();
        assert!(previous.iter().flatten().is_sorted(), "order: survivors keep theirs");
        for (first, block) in
            (0..).step_by(multiple as usize).zip(previous.chunks(multiple as usize))
        {
            let expected = |offset| block[0].filter(|it| it % multiple == 0).map(|it| it + offset);
            assert!(
                (0..).zip(block).all(|(n, it)| *it == expected(n)),
                "blocks stay whole: {first}"
            );
        }
        match previous[rank as usize] {
            Some(was) => {
                let last =
                    trainer.entry.as_ref().map(|it| (it.lineage.generation + 1, it.placement.rank));
                assert_eq!(last, Some((lineage.generation, was)), "fencing: only members survive");
                let survivors = previous.iter().flatten().count() as u32;
                match lineage.previous_world_size == placement.world_size {
                    true => assert_eq!(was, rank, "order: at one size, numbers are kept"),
                    false => assert!(rank < survivors, "order: newcomers go last"),
                }
            }
            None if trainer.entry.is_some() => record.count("returns of a block's rest"),
            None => {}
        }
        let step = trainer.weights.map(|it| it.step);
        assert!(
            lineage.donor != Some(rank) || step == Some(lineage.step),
            "the donor has the step"
        );
        if keeps_steps && is_gentle && multiple == 1 && lineage.previous_world_size > 0 {
            assert!(lineage.step >= record.highest_commit, "a drain loses no step");
        }
    }

    pub fn check_vote(&mut self, pid: i32) {
        let trainer = &self.trainers.all[&pid];
        let (number, weights) =
            (trainer.entry.as_ref().unwrap().lineage.generation, trainer.weights.unwrap());
        let held = &mut self.trainers.record.generations.entry(number).or_default().held;
        let (theirs, count) = held.entry(trainer.votes).or_insert((weights, 0));
        assert_eq!(*theirs, weights, "one history: all vote with the same weights");
        *count += 1;
    }

    pub fn check_verdict(&mut self, pid: i32, decision: Decision) {
        let (trainer, record) = (&self.trainers.all[&pid], &mut self.trainers.record);
        let number = trainer.entry.as_ref().unwrap().lineage.generation;
        let is_late = record.generations.range(number + 1..).any(|(_, it)| it.has_store);
        let it = record.generations.get_mut(&number).unwrap();
        // A rank may miss a verdict by a loss or a timeout, and then rejoins.
        if !decision.commit {
            return;
        }
        if is_late {
            // A coordinator that wakes may still count the votes that it was sent before.
            it.late_commits += u32::from(!it.verdicts.contains_key(&trainer.votes));
            assert!(it.late_commits <= 1, "fencing: an old generation does not go on");
            record.superseded.insert(pid);
        }
        let earlier = *it.verdicts.entry(trainer.votes).or_insert(decision);
        assert_eq!(earlier, decision, "a verdict is never contradicted");
        let (weights, count) = it.held[&trainer.votes];
        assert_eq!(count, it.world_size, "one history: all voted ok");
        record.highest_commit =
            record.highest_commit.max(weights.step + u64::from(!record.is_complete));
        if decision.stop {
            record.count("stops");
        }
    }

    /// For a launcher that has ended, or is about to join afresh.
    pub fn check_report_of(&mut self, node: usize, report: &Report, is_left_out: bool) {
        let is_drained =
            *report == Report::of_drain(None) && self.trainers.record.agreement.report.is_none();
        if is_left_out {
            let may_be_silent = self.harms.iter().any(|it| it.silences());
            // One that has run no rank may miss a handover, and loses nothing by that.
            assert!(
                may_be_silent || self.hosts[node].slots.is_empty(),
                "only a silent node is left out: {report:?}"
            );
            self.trainers.record.count("nodes left out");
        } else if is_drained {
            let is_signal = |it: &Fault| matches!(it, Fault::Drain { .. } | Fault::Interrupt(_));
            assert!(self.hosts[node].harms.iter().any(is_signal), "only a signalled node drains");
            self.trainers.record.count("drains");
        }
    }

    pub fn check_the_elastic_end(&self) {
        let (rules, record) = (&self.scenario.rules, &self.trainers.record);
        for (node, host) in self.hosts.iter().enumerate().filter(|(_, host)| !host.has_crashed) {
            assert!(host.report.is_some(), "the job ends: node {node} never does");
        }
        assert!(self.processes.is_empty(), "no rank outlives its job");
        let Some(report) = &record.agreement.report else {
            return self.check_the_job_may_be_lost();
        };
        assert!(report.restarts <= rules.max_restarts, "the budget holds");
        let sizes: BTreeMap<_, _> =
            report.generations.iter().map(|it| (it.generation, it.world_size)).collect();
        assert!(sizes.keys().copied().eq(1..=sizes.len() as u64), "one history: numbers rise");
        for (number, it) in record.generations.range(1..) {
            assert_eq!(
                sizes.get(number),
                Some(&it.world_size),
                "no silent shrinking: the report has each"
            );
        }
        let is_told =
            |it: &&Host| it.harms.is_empty() && it.has_plan && !record.agreement.was_silenced;
        for host in self.hosts.iter().filter(is_told) {
            assert_eq!(host.report.as_ref().unwrap().exit_code, report.exit_code, "all agree");
        }
        for it in &report.generations {
            let is_said = record.announced.contains(&it.generation);
            assert!(is_said && !it.cause.is_empty(), "no silent shrinking: {it:?} has its line");
        }
        self.check_elastic_result(report);
    }

    fn check_elastic_result(&self, report: &Report) {
        let (rules, record) = (&self.scenario.rules, &self.trainers.record);
        let any = |how: fn(&Fault) -> bool| self.harms.iter().any(how);
        assert!(
            report.restarts == 0 || !self.has_only_drains(),
            "a drain costs no restart: {report:?}"
        );
        let is_deserved = match report.result {
            JobResult::Succeeded => record.is_complete,
            _ if report.interrupted_by.is_some() => {
                any(|it| matches!(it, Fault::Drain { .. } | Fault::Interrupt(_)))
            }
            _ if self.harms.is_empty() => false,
            _ if record.agreement.has_lost_a_founder => true,
            // A rank that fails at the end fails the job.
            _ if record.is_complete || rules.max_restarts < AMPLE && !self.has_only_drains() => {
                true
            }
            _ if report.cause.as_ref().is_some_and(|it| it.kind == CauseKind::Aborted) => true,
            _ if any(|it| matches!(it, Fault::Rank(_, Hit::Abort))) => true,
            _ => any(|it| {
                matches!(
                    it,
                    Fault::Drain { away: None, .. }
                        | Fault::Reboot { away: None, .. }
                        | Fault::Interrupt(_)
                )
            }),
        };
        assert!(is_deserved, "the job goes on: {report:?}");
    }
}
