//! Orders of events that real processes seldom give.

use super::*;
use crate::checkpoint::questions::Source;
use crate::checkpoint::save::Part;
use crate::{Error, Kind};

/// Of generation 0, with a rank on each of three holders.
fn save(number: u64) -> Save {
    Save { id: SaveId { generation: 0, number }, step: 10 * number, world_size: 3 }
}

fn holding(number: u64, rank: u32, is_own: bool) -> Holding {
    Holding { part: Part { save: save(number), rank, len: 1 }, is_own }
}

/// Each holder has one rank, and says that it has these.
fn leader(generation: u64, complete: Option<Save>, holders: &[&[Holding]]) -> Leader {
    let count = holders.len() as u32;
    let mut leader = Leader::new(Terms {
        generation,
        world_size: count,
        holders: count,
        holders_are_ranks: false,
        may_have_spares: true,
        has_directory: true,
    });
    for (holder, holdings) in (0..).zip(holders) {
        let (ranks, holdings) = (vec![holder], holdings.to_vec());
        let hello = Hello { ranks, holdings, complete, ..Hello::default() };
        leader.handle(holder, Report::Hello(Box::new(hello)));
    }
    leader
}

fn commit_and_copy(leader: &mut Leader, number: u64) {
    for rank in 0..3 {
        // The news of a copy may overtake that of its commit.
        leader.handle((rank + 1) % 3, Report::Holds(holding(number, rank, false)));
        leader.handle(rank, Report::Holds(holding(number, rank, true)));
    }
}

fn writes(leader: &mut Leader) -> Vec<(u64, Vec<(HolderId, u32)>)> {
    let write = |order| match order {
        Order::Write(save, copies) => Some((save.step, copies)),
        _ => None,
    };
    leader.orders.drain(..).filter_map(write).collect()
}

fn restored_step(leader: &mut Leader) -> Option<u64> {
    for rank in 0..leader.terms.world_size {
        leader.handle(rank, Report::Restoring { rank, is_waiting: true });
    }
    match leader.orders.pop_back()? {
        Order::Restored(Ok(found)) if matches!(found.source, Source::Memory(..)) => {
            Some(found.step)
        }
        _ => None,
    }
}

#[test]
fn the_save_before_is_kept_until_every_part_is_copied() {
    let mut it = leader(0, None, &[&[], &[], &[]]);
    commit_and_copy(&mut it, 1);
    (0..3).for_each(|rank| it.handle(rank, Report::Holds(holding(2, rank, true))));
    for rank in 0..3 {
        assert_eq!((it.progress.whole, it.progress.complete), (Some(save(2)), Some(save(1))));
        assert!(it.progress.needs(save(1).id, 0));
        it.handle((rank + 1) % 3, Report::Holds(holding(2, rank, false)));
    }
    assert_eq!((it.progress.complete, it.progress.settled), (Some(save(2)), 2));
    assert!(!it.progress.needs(save(1).id, 0));
}

#[test]
fn a_copy_that_is_refused_holds_no_save_up() {
    let mut it = leader(0, None, &[&[], &[], &[]]);
    for rank in 0..3 {
        it.handle(rank, Report::Holds(holding(1, rank, true)));
        let why = Kind::Limit.error("no room").into();
        it.handle(rank, Report::NotCopied(holding(1, rank, true).part, why));
    }
    assert_eq!(writes(&mut it), [(10, vec![])]);
    assert_eq!(Error::from(it.progress.not_copied.unwrap().1).kind, Kind::Limit);
}

#[test]
fn a_busy_disk_gets_only_the_newest_next() {
    let mut it = leader(0, None, &[&[], &[], &[]]);
    (1..=4).for_each(|number| commit_and_copy(&mut it, number));
    assert_eq!(writes(&mut it), [(10, vec![])]);
    (0..3).for_each(|holder| it.handle(holder, Report::Wrote(Ok(()))));
    assert_eq!(it.progress.written, None);
    it.handle(0, Report::Published(Ok(())));
    assert_eq!((writes(&mut it), it.progress.written), (vec![(40, vec![])], Some(save(1))));
}

#[test]
fn a_lost_node_takes_a_save_only_if_its_part_was_not_copied() {
    let of_both = |rank, is_own| [holding(1, rank, is_own), holding(2, rank, is_own)];
    let second = [of_both(1, true), of_both(0, false)].concat();
    for (copies, step) in [(1, 10), (2, 20)] {
        let first = [&of_both(0, true)[..], &of_both(2, false)[..copies]].concat();
        let mut it = leader(1, Some(save(1)), &[&first, &second]);
        assert_eq!(writes(&mut it), [(10, vec![(0, 2)])]);
        assert_eq!(restored_step(&mut it), Some(step));
    }
}

#[test]
fn an_older_save_never_stands_in_for_a_complete_one_that_is_lost() {
    let older = [0, 1, 2].map(|rank| holding(1, rank, false));
    let mut it = leader(1, Some(save(2)), &[&older]);
    assert_eq!(it.patience(), Some(TIME_TO_OFFER));
    it.stop_waiting();
    assert_eq!((writes(&mut it), restored_step(&mut it)), (vec![], None));
}

#[test]
fn nodes_that_have_all_given_way_to_spares_hand_their_save_over() {
    let mut it = leader(1, None, &[&[]]);
    let holdings = [0, 1, 2].map(|rank| holding(1, rank, false));
    let hello = Hello { holdings: holdings.into(), complete: Some(save(1)), ..Hello::default() };
    it.handle(5, Report::Hello(Box::new(hello)));
    assert!(
        matches!(it.next_order(), Some(Order::Copy(_, all)) if all == [(5, 0), (5, 1), (5, 2)])
    );
    assert_eq!(it.patience(), Some(TIME_TO_SEND));
    holdings.into_iter().for_each(|holding| it.handle(0, Report::Holds(holding)));
    assert_eq!(restored_step(&mut it), Some(10));
}
