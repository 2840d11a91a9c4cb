//! Which sizes a job may have, and which rank each process gets.

use std::collections::BTreeSet;

use crate::launcher::layout::Layout;
use crate::launcher::machines::settings::{Restart, Rules};

/// The fewest ranks that a job on these nodes may have. `None` if the nodes are too few for any.
pub fn minimum<'a>(
    rules: &Rules,
    layout: &Layout,
    nodes: impl IntoIterator<Item = &'a u32>,
) -> Option<u32> {
    if rules.restart == Restart::Rejoin && rules.min_ranks.is_some() {
        return rules.min_ranks;
    }
    let mut counts: Vec<_> =
        nodes.into_iter().map(|node| layout.slots(*node).len() as u32).collect();
    counts.sort_unstable();
    let of_nodes: u32 = counts.get(..rules.least_nodes as usize)?.iter().sum();
    Some(of_nodes.max(rules.min_ranks.unwrap_or(1)))
}

/// Whether the whole blocks among so many ranks make a job on these nodes.
pub fn is_enough(rules: &Rules, layout: &Layout, nodes: &BTreeSet<u32>, ranks: u32) -> bool {
    minimum(rules, layout, nodes).is_some_and(|it| ranks - ranks % rules.rank_multiple >= it)
}

/// The slots, by rank, of the largest job that these nodes can start.
pub fn first_slots(rules: &Rules, layout: &Layout, nodes: &[u32]) -> Option<Vec<u32>> {
    let mut slots: Vec<_> = nodes.iter().flat_map(|node| layout.slots(*node)).collect();
    let multiple = rules.rank_multiple as usize;
    let size = match rules.restart {
        Restart::Rejoin => slots.len() / multiple * multiple,
        // Such a program cannot wait to come in, so a node runs all of its ranks or none.
        _ => {
            let totals = nodes.iter().scan(0, |total, node| {
                *total += layout.slots(*node).len();
                Some(*total)
            });
            totals.skip(rules.least_nodes as usize - 1).filter(|it| it % multiple == 0).last()?
        }
    };
    slots.truncate(size);
    (size >= minimum(rules, layout, nodes)? as usize).then_some(slots)
}

/// The slots, by rank, after a rejoin. `before` has each rank's slot, and whether it has survived.
/// A block that has lost a rank is broken up, and its survivors come before the `waiting`.
pub fn next_slots(before: &[(u32, bool)], waiting: &[u32], multiple: u32) -> Vec<u32> {
    let blocks = || before.chunks(multiple as usize);
    let is_whole = |block: &&[(u32, bool)]| block.iter().all(|(_, has_survived)| *has_survived);
    let of_broken = blocks().filter(|it| !is_whole(it)).flatten().filter(|it| it.1).map(|it| it.0);
    let mut new: Vec<_> = of_broken.chain(waiting.iter().copied()).collect();
    new.truncate(new.len() - new.len() % multiple as usize);
    let kept: Vec<_> = blocks().filter(is_whole).flatten().map(|it| it.0).collect();
    if kept.len() + new.len() != before.len() {
        // In the order of their slots, a node's ranks stay neighbours.
        new.sort_unstable();
        return [kept, new].concat();
    }
    let (back, had_ranks): (BTreeSet<_>, BTreeSet<_>) =
        (kept.iter().chain(&new).copied().collect(), before.iter().map(|it| it.0).collect());
    let mut others = new.into_iter().filter(|slot| !had_ranks.contains(slot));
    let holder =
        |&(slot, _): &(u32, bool)| back.contains(&slot).then_some(slot).or_else(|| others.next());
    before.iter().filter_map(holder).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Slots from 0, of which these are lost.
    fn after(size: u32, lost: &[u32], waiting: &[u32], multiple: u32) -> Vec<u32> {
        let before: Vec<_> = (0..size).map(|slot| (slot, !lost.contains(&slot))).collect();
        next_slots(&before, waiting, multiple)
    }

    #[test]
    fn a_replacement_takes_the_lost_rank_only_if_the_size_is_unchanged() {
        assert_eq!(after(4, &[1], &[9], 1), [0, 9, 2, 3]);
        assert_eq!(after(4, &[0, 2], &[2, 9], 1), [9, 1, 2, 3]);
        assert_eq!(after(4, &[1], &[], 1), [0, 2, 3]);
        assert_eq!(after(4, &[1], &[1, 9], 1), [0, 2, 3, 1, 9]);
    }

    #[test]
    fn ranks_leave_and_enter_in_blocks() {
        assert_eq!(after(6, &[2], &[], 2), [0, 1, 4, 5]);
        assert_eq!(after(6, &[2], &[2], 2), [0, 1, 2, 3, 4, 5]);
        assert_eq!(after(6, &[0, 5], &[], 2), [2, 3, 1, 4]);
        assert_eq!(after(2, &[], &[7, 8, 9], 2), [0, 1, 7, 8]);
    }

    #[test]
    fn a_start_takes_whole_blocks_or_whole_nodes() {
        let layout = Layout::new([3, 3, 3].map(|count| (String::new(), count)));
        let size = |restart, rank_multiple, nodes| {
            let rules = Rules { restart, rank_multiple, least_nodes: 2, ..Rules::default() };
            first_slots(&rules, &layout, &Vec::from_iter(0..nodes)).map(|slots| slots.len())
        };
        assert_eq!([1, 2, 3].map(|nodes| size(Restart::Rejoin, 4, nodes)), [None, None, Some(8)]);
        assert_eq!([1, 2, 3].map(|nodes| size(Restart::All, 2, nodes)), [None, Some(6), Some(6)]);
    }
}
