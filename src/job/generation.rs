//! How one generation of a job follows from another. Both the launcher and its ranks use this.

use serde::{Deserialize, Serialize};

/// What a rank of the next generation was, and what it holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entrant {
    pub previous_rank: Option<u32>,
    /// `None` if it is new.
    pub step: Option<u64>,
}

/// What all ranks of a generation know of the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub generation: u64,
    /// The highest that a rank brought, and the lowest rank that brought it.
    pub step: u64,
    pub donor: Option<u32>,
    pub stale_ranks: u32,
    /// 0 if all ranks were started together.
    pub previous_world_size: u32,
    /// Survivors that were neighbours: the first one's rank, its previous rank, and their number.
    pub runs: Vec<[u32; 3]>,
}

impl Lineage {
    pub fn of_a_start(generation: u64) -> Self {
        Self { generation, ..Self::default() }
    }

    /// The entrants are in rank order.
    pub fn of_a_rejoin(generation: u64, previous_world_size: u32, entrants: &[Entrant]) -> Self {
        let step = entrants.iter().filter_map(|it| it.step).max();
        let donor = entrants.iter().position(|it| it.step.is_some() && it.step == step);
        let mut runs = Vec::<[u32; 3]>::new();
        for (rank, previous) in
            (0..).zip(entrants).filter_map(|(n, it)| Some((n, it.previous_rank?)))
        {
            match runs.last_mut() {
                Some([first, was, len]) if (*first + *len, *was + *len) == (rank, previous) => {
                    *len += 1
                }
                _ => runs.push([rank, previous, 1]),
            }
        }
        Self {
            generation,
            step: step.unwrap_or(0),
            donor: donor.map(|rank| rank as u32),
            stale_ranks: entrants.iter().filter(|it| it.step < step).count() as u32,
            previous_world_size,
            runs,
        }
    }

    pub fn is_rejoin(&self) -> bool {
        self.previous_world_size > 0
    }

    pub fn previous_rank(&self, rank: u32) -> Option<u32> {
        let [first, was, len] =
            *self.runs[..self.runs.partition_point(|it| it[0] <= rank)].last()?;
        (rank - first < len).then(|| was + (rank - first))
    }
}

/// How far the others may trust the step that a rank brings to a rejoin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Whole,
    /// It came in with nothing, at this step.
    New(u64),
    /// It was left out and has come in again, so what it holds may be of another history.
    Returned(u64),
}

impl Standing {
    /// For a rank that has rejoined with this step, and now has this rank.
    pub fn after_rejoin(self, step: Option<u64>, lineage: &Lineage, rank: u32) -> Self {
        match (lineage.previous_rank(rank), self) {
            (None, _) | (_, Self::Returned(_)) => Self::Returned(lineage.step),
            _ if self.step_to_bring(step).is_some() => Self::Whole,
            _ => Self::New(lineage.step),
        }
    }

    /// It has voted for a step, and so has taken the generation's state.
    pub fn after_voting_ok(self) -> Self {
        if let Self::Returned(step) = self { Self::New(step) } else { self }
    }

    pub fn step_to_bring(self, step: Option<u64>) -> Option<u64> {
        match self {
            Self::Whole => step,
            Self::New(least) => step.filter(|step| *step >= least),
            Self::Returned(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lineage(entrants: &[(Option<u32>, Option<u64>)]) -> Lineage {
        let entrant = |&(previous_rank, step)| Entrant { previous_rank, step };
        Lineage::of_a_rejoin(1, 6, &entrants.iter().map(entrant).collect::<Vec<_>>())
    }

    #[test]
    fn the_donor_is_the_lowest_rank_with_the_highest_step() {
        let it =
            lineage(&[(Some(0), Some(6)), (Some(1), Some(7)), (Some(4), Some(7)), (None, None)]);
        assert_eq!((it.step, it.donor, it.stale_ranks), (7, Some(1), 2));
        assert_eq!(
            [0, 1, 2, 3, 9].map(|n| it.previous_rank(n)),
            [Some(0), Some(1), Some(4), None, None]
        );
        assert_eq!(it.runs.len(), 2);
        let all_new = lineage(&[(None, None), (Some(1), None)]);
        assert_eq!((all_new.step, all_new.donor, all_new.stale_ranks), (0, None, 0));
    }

    #[test]
    fn a_rank_that_came_in_is_new_until_it_has_caught_up() {
        let it = lineage(&[(Some(0), Some(7)), (None, None)]);
        assert_eq!([6, 7].map(|n| Standing::New(7).step_to_bring(Some(n))), [None, Some(7)]);
        assert_eq!(Standing::New(7).after_rejoin(Some(6), &it, 0), Standing::New(7));
        let returned = Standing::Whole.after_rejoin(Some(7), &it, 1);
        assert_eq!(returned.step_to_bring(Some(7)), None);
        assert_eq!(returned.after_voting_ok().step_to_bring(Some(7)), Some(7));
    }
}
