//! Finds, from what the store knows, that a job has stalled and which ranks may be holding it up.

use std::cmp::Reverse;
use std::time::Duration;

use super::hang::Stall;
use crate::launcher::machines::Moment;
use crate::store::{JobStatus, MemberState, MemberStatus};
use crate::units::show_duration;

pub struct Watchdog {
    timeout: Duration,
    /// When a rank was last starting or paused. Others may have waited for it until then.
    excused_at: Moment,
    next_look: Moment,
}

impl Watchdog {
    pub fn new(timeout: Duration, now: Moment) -> Self {
        Self { timeout, excused_at: now, next_look: now }
    }

    pub fn next_look(&self) -> Moment {
        self.next_look
    }

    /// Starts the clock again.
    pub fn excuse(&mut self, now: Moment) {
        self.excused_at = now;
        self.next_look = now + self.interval();
    }

    /// Whether this process was suspended since the last look, and the ranks perhaps with it.
    pub fn is_late(&self, now: Moment) -> bool {
        now.saturating_sub(self.next_look) > self.timeout / 4
    }

    fn interval(&self) -> Duration {
        (self.timeout / 8).clamp(Duration::from_millis(10), Duration::from_secs(5))
    }

    pub fn look(&mut self, status: &JobStatus, now: Moment) -> Option<Stall> {
        self.next_look = now + self.interval();
        let live = || status.members.iter().filter(|member| member.state == MemberState::Connected);
        let starting =
            |member: &MemberStatus| matches!(member.state, MemberState::Absent | MemberState::Lost);
        if status.members.iter().any(starting) || live().any(|member| member.paused) {
            self.excused_at = now;
        }
        if now - self.excused_at <= self.timeout {
            return None;
        }
        let idle = |member: &MemberStatus| Duration::from_millis(member.idle_ms);
        let busy = |member: &MemberStatus| member.waits.is_empty();
        // While others advance, a rank that waits in the store or has never reported may be a helper.
        let stepper = |member: &MemberStatus| busy(member) && member.step.is_some();
        let all_stuck = live().all(|member| idle(member) > self.timeout);
        if !all_stuck && !live().any(|member| stepper(member) && idle(member) > self.timeout) {
            return None;
        }
        // The first to be overdue need not be the culprit: all stop within a step of each other.
        let suspects = live()
            .filter(|member| idle(member) > self.timeout / 2 && (all_stuck || stepper(member)));
        let awaited = |member: &MemberStatus| {
            status.rounds.iter().any(|round| round.absent.binary_search(&member.rank).is_ok())
        };
        // Of two collectives that wait for each other, the smaller has gone astray.
        let lacking = |member: &MemberStatus| {
            let own = status.rounds.iter().filter(|round| member.waits.contains(&round.what));
            Reverse(own.map(|round| round.absent.len()).max())
        };
        let suspicion = |it: &MemberStatus| (!busy(it), !awaited(it), it.step, lacking(it));
        let mut suspects: Vec<_> =
            suspects.map(|it| (suspicion(it), Reverse(it.idle_ms), it.rank)).collect();
        suspects.sort_unstable();
        let likeliest = suspects.chunk_by(|a, b| a.0 == b.0).next()?;
        Some(Stall {
            suspects: likeliest.iter().map(|(.., rank)| *rank).collect(),
            ranks: live().count(),
            summary: format!("made no progress for {}", show_duration(self.timeout)),
            summary_for_others: None,
            status: Some(status.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::RoundStatus;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// From each rank's step, idle seconds and wait.
    fn status(ranks: &[(Option<u64>, u64, &str)]) -> JobStatus {
        let member = |(rank, &(step, idle, wait)): (u32, &(Option<u64>, u64, &str))| MemberStatus {
            rank,
            state: MemberState::Connected,
            step,
            idle_ms: idle * 1000,
            waits: (!wait.is_empty()).then(|| wait.to_owned()).into_iter().collect(),
            ..MemberStatus::default()
        };
        JobStatus { members: (0..).zip(ranks).map(member).collect(), ..JobStatus::default() }
    }

    fn culprit(status: &JobStatus) -> Option<u32> {
        Watchdog::new(TIMEOUT, Moment::ZERO)
            .look(status, TIMEOUT * 10)
            .map(|stall| stall.suspects[0])
    }

    #[test]
    fn a_rank_absent_from_a_collective_is_the_culprit() {
        let mut status = status(&[(Some(5), 12, "barrier"), (Some(4), 12, ""), (Some(6), 11, "")]);
        status.rounds.push(RoundStatus { what: "barrier".into(), absent: vec![2] });
        assert_eq!(culprit(&status), Some(2));
    }

    #[test]
    fn outside_the_store_the_lowest_step_is_the_culprit() {
        assert_eq!(
            culprit(&status(&[(Some(8), 11, ""), (Some(7), 9, ""), (Some(8), 9, "")])),
            Some(1)
        );
    }

    #[test]
    fn while_others_advance_only_a_rank_that_stopped_stepping_is_stuck() {
        assert_eq!(
            culprit(&status(&[(Some(99), 0, ""), (None, 60, ""), (Some(1), 60, "key")])),
            None
        );
        assert_eq!(culprit(&status(&[(Some(99), 0, ""), (Some(1), 60, "")])), Some(1));
    }

    #[test]
    fn a_deadlock_is_a_stall() {
        assert_eq!(culprit(&status(&[(Some(2), 11, "key a"), (Some(1), 11, "key b")])), Some(1));
    }

    #[test]
    fn of_two_collectives_the_smaller_is_the_culprit() {
        let mut status =
            status(&[(Some(5), 12, "sum"), (Some(5), 11, "vote"), (Some(5), 12, "sum")]);
        status.rounds.push(RoundStatus { what: "sum".into(), absent: vec![1] });
        status.rounds.push(RoundStatus { what: "vote".into(), absent: vec![0, 2] });
        assert_eq!(culprit(&status), Some(1));
    }

    #[test]
    fn the_clock_starts_again_after_a_pause() {
        let mut status = status(&[(Some(1), 0, ""), (Some(1), 60, "")]);
        let mut watchdog = Watchdog::new(TIMEOUT, Moment::ZERO);
        status.members[0].paused = true;
        assert!(watchdog.look(&status, TIMEOUT * 6).is_none());
        status.members[0].paused = false;
        assert!(watchdog.look(&status, TIMEOUT * 7).is_none());
        assert!(watchdog.look(&status, TIMEOUT * 8).is_some());
    }
}
