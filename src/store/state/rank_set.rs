//! A set of ranks that can list its gaps quickly, since every rank that times out asks for them.

use std::collections::BTreeMap;

/// Kept as maximal runs: first rank to last.
#[derive(Default)]
pub(super) struct RankSet {
    runs: BTreeMap<u32, u32>,
}

impl RankSet {
    pub fn contains(&self, rank: u32) -> bool {
        self.runs.range(..=rank).next_back().is_some_and(|(_, &last)| last >= rank)
    }

    pub fn insert(&mut self, rank: u32) {
        let before = self.runs.range(..=rank).next_back().map(|(&first, &last)| (first, last));
        let first = match before {
            Some((_, last)) if last >= rank => return,
            Some((first, last)) if last + 1 == rank => first,
            _ => rank,
        };
        let last = self.runs.remove(&(rank + 1)).unwrap_or(rank);
        self.runs.insert(first, last);
    }

    /// The inclusive ranges below `size` that are not in the set.
    pub fn gaps(&self, size: u32) -> impl Iterator<Item = (u32, u32)> {
        let starts = std::iter::once(0).chain(self.runs.values().map(|last| last + 1));
        let ends = self.runs.keys().copied().chain([size]);
        starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| (start, end - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_merge_and_leave_the_gaps() {
        let mut set = RankSet::default();
        assert_eq!(set.gaps(3).collect::<Vec<_>>(), [(0, 2)]);
        for rank in [4, 0, 2, 3, 3, 9] {
            set.insert(rank);
        }
        assert!(set.contains(4) && !set.contains(5));
        assert_eq!(set.gaps(10).collect::<Vec<_>>(), [(1, 1), (5, 8)]);
    }
}
