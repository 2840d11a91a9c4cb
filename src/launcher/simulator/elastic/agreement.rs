//! What the launchers must agree on, whichever has the coordinator.

use std::collections::{BTreeMap, BTreeSet};

use crate::launcher::machines::consensus::Record;
use crate::launcher::machines::voters::Voters;
use crate::launcher::machines::{Action, agent};
use crate::launcher::report::Report;
use crate::launcher::simulator::scenario::Fault;
use crate::launcher::simulator::world::World;

#[derive(Default)]
pub struct Agreement {
    run_id: Option<String>,
    /// By number, those that any launcher has taken for agreed.
    records: BTreeMap<u64, Record>,
    /// The identities of the launchers that have had their plans.
    planned: BTreeSet<String>,
    /// Of those that were killed or told to end.
    ended: BTreeSet<String>,
    /// The simulator has ended a host that the job might have needed.
    pub has_lost_a_founder: bool,
    /// Some node may have missed the job's end.
    pub was_silenced: bool,
    /// The job's, as it was agreed.
    pub report: Option<Report>,
}

impl World {
    /// Before a node's actions are taken. False if it is about to found a second job, which the
    /// simulator then ends, since it follows only one.
    pub fn check_agreement(&mut self, node: usize, actions: &[Action]) -> bool {
        for action in actions {
            let Action::Agent(agent::Action::Prepare(plan)) = action else { continue };
            let identity = self.greeting(node).identity;
            self.trainers.record.agreement.planned.insert(identity);
            if *self.trainers.record.agreement.run_id.get_or_insert(plan.run_id.clone())
                != plan.run_id
            {
                self.check_second_job();
                return false;
            }
        }
        if let Some(report) =
            self.hosts[node].node.as_ref().and_then(|it| it.report_of_job()).cloned()
        {
            self.note_report(&report);
        }
        let all = &mut self.trainers.record;
        let Some(new) = self.hosts[node].node.as_ref().and_then(|it| it.record()) else {
            return true;
        };
        match all.agreement.records.get(&new.number) {
            Some(old) => assert!(
                (&old.coordinator, &old.voters) == (&new.coordinator, &new.voters)
                    && (std::sync::Arc::ptr_eq(&old.job, &new.job)
                        || old.job.get() == new.job.get()),
                "one history: all have the same record {}",
                new.number
            ),
            None => {
                assert!([1, 3, 5].contains(&new.voters.list.len()), "there are 1, 3 or 5 voters");
                let last = all.agreement.records.values().next_back();
                if last.is_some_and(|last| last.coordinator != new.coordinator) {
                    all.count("new coordinators");
                }
                all.agreement.records.insert(new.number, new.clone());
            }
        }
        true
    }

    fn check_second_job(&mut self) {
        let hides_a_job = |it: &Fault| match *it {
            // Until a timeout has passed, a job whose coordinator is silent calls nobody.
            Fault::Reboot { closes_sockets, .. } => !closes_sockets,
            _ => it.breaks_a_link() || matches!(it, Fault::Pause(_)),
        };
        let is_over =
            self.trainers.record.agreement.report.is_some() || self.have_too_many_voters_ended();
        assert!(
            is_over || self.scenario.faults.iter().any(|it| hides_a_job(&it.fault)),
            "a first node that comes back founds no second job"
        );
        self.trainers.record.count("second jobs");
        let agreement = &mut self.trainers.record.agreement;
        agreement.has_lost_a_founder |= agreement.report.is_none();
    }

    pub fn note_fault(&mut self, node: usize, fault: Fault) {
        let (identity, all) = (self.greeting(node).identity, &mut self.trainers.record);
        if matches!(fault, Fault::Reboot { .. } | Fault::Drain { .. } | Fault::Interrupt(_)) {
            all.agreement.ended.insert(identity);
        }
        let is_coordinator = node == self.coordinator;
        all.agreement.was_silenced |= fault.silences();
        match fault {
            Fault::Partition { up, down, .. } | Fault::Split { up, down, .. }
                if is_coordinator && up != down =>
            {
                all.count("coordinators cut off one way")
            }
            _ => {}
        }
    }

    fn note_report(&mut self, report: &Report) {
        let first = self.trainers.record.agreement.report.get_or_insert(report.clone());
        assert_eq!(first, report, "all agree: a job has one report");
    }

    /// A change of voters needs a majority of the old to be learnt, and of the new to be followed.
    fn have_too_many_voters_ended(&self) -> bool {
        let Agreement { records, planned, ended, .. } = &self.trainers.record.agreement;
        let mut sets: Vec<&Voters> = records.values().map(|it| &it.voters).collect();
        sets.dedup_by(|a, b| a.list == b.list);
        sets.iter().rev().take(2).any(|voters| {
            !voters.are_most(|it| planned.contains(&it.identity) && !ended.contains(&it.identity))
        })
    }

    /// For a job that has ended with no coordinator to make its report.
    pub fn check_the_job_may_be_lost(&self) {
        let has_begun = self.trainers.record.agreement.run_id.is_some();
        let is_excused = match has_begun {
            true => self.have_too_many_voters_ended(),
            false => !self.harms.is_empty(),
        };
        assert!(is_excused, "the job goes on while a majority of its voters live");
    }
}
