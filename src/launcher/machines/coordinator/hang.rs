//! Once a job has stalled and its stacks are in: says who is to blame, and why.

use std::collections::BTreeSet;

use crate::launcher::machines::Moment;
use crate::launcher::machines::policy::{Accusation, Hang};
use crate::launcher::report::CauseKind;
use crate::launcher::survey::{Comparison, Findings};
use crate::store::JobStatus;
use crate::text::{counted, numbered};

#[derive(Clone, Debug, Default)]
pub struct Stall {
    /// Those that only their stacks can tell apart, with the likeliest first. At least one.
    pub suspects: Vec<u32>,
    /// How many ranks are running.
    pub ranks: usize,
    /// Such as "made no progress for 5 s".
    pub summary: String,
    /// For a section's timeout, what a culprit has done that is not in the section itself.
    pub summary_for_others: Option<String>,
    /// If the store has found it.
    pub status: Option<JobStatus>,
}

impl Stall {
    /// `None` for a tie.
    fn culprit(&self, Comparison { odd, waiting, are_behind }: &Comparison) -> Option<u32> {
        let suspects = || self.suspects.iter().copied();
        let are_victims = 2 * self.suspects.len() > self.ranks
            || suspects().all(|rank| waiting.contains(&rank))
            || *are_behind && self.summary_for_others.is_some();
        let is_tie = self.suspects.len() == self.ranks && self.ranks > 1;
        (suspects().find(|rank| odd.contains(rank)))
            .or(odd.first().copied().filter(|_| are_victims))
            .or(suspects().next().filter(|_| !is_tie))
    }

    /// A tie is laid at one rank's door too, since a job that replaces ranks must replace one.
    /// Unless it `may_blame_nobody`, that rank is the cause: C callers rely on a hang's having one.
    pub fn accuse(
        self,
        findings: Findings,
        may_blame_nobody: bool,
        at: Moment,
    ) -> (u32, Accusation) {
        let (mut stacks, mut comparison) = (
            findings.stacks.merged(),
            Comparison::of(&findings.samples).with_sections(&findings.readings),
        );
        let culprit = self.culprit(&comparison);
        let rank = culprit.unwrap_or(self.suspects[0]);
        let recent = stacks.recent.iter().find(|it| it.ranks.contains(&rank)).map(|it| &it.what);
        let store = self
            .status
            .as_ref()
            .map(|it| what_the_store_knows(rank, recent.and_then(|it| it.step), it));
        let (since, mut details) = store.unwrap_or_default();
        details.extend(
            stacks.is_stopped(rank).then(|| "it is stopped, by a signal or a debugger".to_owned()),
        );
        if let Some((recent, section)) = recent.and_then(|it| Some((it, it.sections.last()?)))
            && !recent.waits_for.is_empty()
        {
            details.push(format!("it waits for its {section}, with {}", recent.waits_for));
        }
        let summary = match culprit {
            Some(_) => {
                if !comparison.odd.remove(&rank) {
                    comparison.odd.clear();
                } else {
                    let how = match comparison.are_behind {
                        true => "it has not reached the section that the rest are in",
                        false => "its stack differs from the rest",
                    };
                    match comparison.odd.is_empty() {
                        true => details.extend(details.is_empty().then(|| how.to_owned())),
                        false => details.push(format!(
                            "{how}, and the same goes for {}",
                            numbered("rank", comparison.odd.iter().copied())
                        )),
                    }
                }
                comparison.odd = BTreeSet::from([rank]);
                let other = self.summary_for_others.filter(|_| !self.suspects.contains(&rank));
                other.unwrap_or(self.summary) + &since
            }
            None if !may_blame_nobody => {
                details.push(
                    "no rank's stack stands out, so it is a tie, and any other may be the cause"
                        .into(),
                );
                self.summary + &since
            }
            None => {
                details =
                    vec!["no rank's stack stands out, so it is a tie and nobody is blamed".into()];
                format!("all {} {}{since}", counted(self.ranks, "rank"), self.summary)
            }
        };
        stacks.put_first(&comparison);
        let hang = Hang {
            is_tie: culprit.is_none() && may_blame_nobody,
            stacks: stacks.report_text(),
            recent: stacks.reported_recent(),
        };
        let (kind, message) = (CauseKind::Stalled, details.join("; "));
        (rank, Accusation { kind, summary, message, code: None, at, hang })
    }
}

/// Its last step, of which its own `step` may be later news, and who waits for whom.
fn what_the_store_knows(rank: u32, step: Option<u64>, status: &JobStatus) -> (String, Vec<String>) {
    let Some(culprit) = status.members.iter().find(|it| it.rank == rank) else {
        return Default::default();
    };
    let since =
        step.or(culprit.step).map_or(" after joining".to_owned(), |it| format!(" after step {it}"));
    let mut details = Vec::new();
    for round in status.rounds.iter().filter(|round| round.absent.contains(&rank)) {
        let waiting = status.members.iter().filter(|member| member.waits.contains(&round.what));
        let waiting = numbered("rank", waiting.map(|member| member.rank));
        details.push(format!("{} awaits it, with {waiting} there", round.what));
    }
    details.extend(culprit.waits.iter().map(|what| format!("it waits on {what}")));
    (since, details)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn culprit(suspects: &[u32], ranks: usize, odd: &[u32], waiting: &[u32]) -> Option<u32> {
        let (odd, waiting) = (odd.iter().copied().collect(), waiting.iter().copied().collect());
        Stall { suspects: suspects.into(), ranks, ..Stall::default() }.culprit(&Comparison {
            odd,
            waiting,
            are_behind: false,
        })
    }

    #[test]
    fn stacks_decide_among_suspects() {
        assert_eq!(culprit(&[0, 1, 2, 3], 4, &[2], &[]), Some(2));
        assert_eq!(culprit(&[0, 1, 2, 3], 4, &[], &[]), None);
        assert_eq!(culprit(&[0], 1, &[], &[]), Some(0));
    }

    #[test]
    fn a_suspect_is_cleared_only_if_it_waits_or_is_one_of_the_majority() {
        assert_eq!(culprit(&[1], 4, &[2], &[]), Some(1));
        assert_eq!(culprit(&[1], 4, &[2], &[0, 1, 3]), Some(2));
        assert_eq!(culprit(&[0, 1, 3], 4, &[2], &[]), Some(2));
        assert_eq!(culprit(&[3, 0, 1], 4, &[], &[]), Some(3));
    }
}
