//! A set of ranks that can list its gaps quickly, since every rank that times out asks for them.

use std::collections::BTreeMap;

use crate::store::describe::first_ranges_text;

/// Kept as maximal runs: first rank to last.
#[derive(Default)]
pub(super) struct RankSet {
    runs: BTreeMap<u32, u32>,
    count: u32,
}

impl RankSet {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The first and the last rank of the run that holds `rank`.
    pub fn run_of(&self, rank: u32) -> Option<(u32, u32)> {
        let (&first, &last) = self.runs.range(..=rank).next_back()?;
        (last >= rank).then_some((first, last))
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.run_of(rank).is_some()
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
        self.count += 1;
    }

    pub fn remove(&mut self, rank: u32) {
        let Some((first, last)) = self.run_of(rank) else { return };
        self.runs.remove(&first);
        self.runs.extend((first < rank).then(|| (first, rank - 1)));
        self.runs.extend((rank < last).then(|| (rank + 1, last)));
        self.count -= 1;
    }

    /// The runs, cut to this inclusive range.
    pub fn within(&self, from: u32, to: u32) -> impl Iterator<Item = (u32, u32)> {
        let start = self.run_of(from).map_or(from, |(first, _)| first);
        self.runs.range(start..=to).map(move |(&first, &last)| (first.max(from), last.min(to)))
    }

    /// The inclusive ranges below `size` that are not in the set.
    pub fn gaps(&self, size: u32) -> impl Iterator<Item = (u32, u32)> {
        let starts = std::iter::once(0).chain(self.runs.values().map(|last| last + 1));
        let ends = self.runs.keys().copied().chain([size]);
        starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| (start, end - 1))
    }

    /// Such as "ranks 0-2, 7".
    pub fn text(&self) -> String {
        first_ranges_text(self.within(0, u32::MAX), self.count)
    }

    /// The same for its gaps.
    pub fn gaps_text(&self, size: u32) -> String {
        first_ranges_text(self.gaps(size), size - self.count)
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
        assert_eq!(set.within(3, 9).collect::<Vec<_>>(), [(3, 4), (9, 9)]);
        [3, 0, 7].into_iter().for_each(|rank| set.remove(rank));
        assert_eq!((set.text().as_str(), set.count()), ("ranks 2, 4, 9", 3));
    }
}
