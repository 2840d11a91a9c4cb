//! Rounds and subgroups.

use super::*;
use crate::store::census::{Entry, Summary};
use crate::store::reduce::{Operation, Partial, Reduction, Type};

#[test]
fn a_subgroup_outlives_an_outsider_and_leaves_nothing() {
    let mut rig = Rig::new(3, Settings::default());
    let clients = [0, 1, 2].map(|rank| rig.join(rank));
    for (client, color, key) in
        [(clients[0], Some(5), 1), (clients[1], None, 0), (clients[2], Some(5), -1)]
    {
        let collective = Collective::Split { color, key };
        rig.park(client, &Request::Arrive { group: WHOLE_JOB, name: b"", collective, data: b"" });
    }
    let place = |rank| Ok(Reply::Group { id: 1, rank, size: 2 });
    assert_eq!(
        rig.answers(),
        [(clients[1], Ok(Reply::Done)), (clients[2], place(0)), (clients[0], place(1))]
    );
    assert_eq!(rig.refused(clients[1], &barrier_in(1)).kind, Kind::Invalid);

    rig.call(clients[0], &Request::Set { key: &group_prefix(1), value: b"v" });
    rig.call(clients[0], &Request::QueuePush { name: &group_prefix(1), value: b"v", front: false });
    rig.park(clients[0], &barrier_in(1));
    rig.state.disconnect(clients[1], rig.now);
    assert_eq!(rig.status().rounds[0].absent, [2]);
    rig.state.release_group(clients[2], 1, rig.now);
    assert_eq!(rig.only_failure(clients[0]), "rank 2 (host n2, pid 102) has left the subgroup");
    rig.state.leave(clients[0], rig.now);
    assert_eq!((rig.status().keys, rig.status().memory), (0, 0));
}

#[test]
fn an_allreduce_counts_each_relay_s_latest_part_and_every_rank_once() {
    let reduction = Reduction { operation: Operation::Sum, element: Type::Int32, count: 1 };
    let limits = Limits { max_value: 4, ..Limits::default() };
    let mut rig = Rig::new(5, Settings { limits, ..Settings::default() });
    let clients = [0, 1, 2, 3, 4].map(|rank| rig.join(rank));
    let part = |source, serial, terms: &[i32]| {
        let add = |all: Partial, term: &i32| all.with_raw(&term.to_le_bytes()).unwrap();
        let all = terms.iter().fold(Partial::new(reduction).unwrap(), add);
        let data = if terms.is_empty() { Vec::new() } else { all.encode() };
        (Collective::AllreducePart { reduction, source, serial }, data)
    };
    let raw = || (Collective::Allreduce(reduction), 1i32.to_le_bytes().to_vec());
    let mut round = |arrivals: [(Collective, Vec<u8>); 5]| {
        for (&client, &(collective, ref data)) in clients.iter().zip(arrivals.iter().rev()) {
            rig.park(client, &Request::Arrive { group: WHOLE_JOB, name: b"r", collective, data });
        }
        let mut outcomes: Vec<_> = rig.answers().into_iter().map(|(_, outcome)| outcome).collect();
        assert_eq!(outcomes, vec![outcomes[0].clone(); 5]);
        outcomes.remove(0)
    };

    let stale = part(7, 1, &[9, 9, 9]);
    let sum = round([stale, raw(), part(7, 2, &[10, 20, 30]), part(8, 1, &[100]), part(7, 3, &[])]);
    assert_eq!(sum, Ok(Reply::Value(161i32.to_le_bytes().to_vec().into())));
    for (terms, covered) in [(&[1][..], 4), (&[1, 1, 1], 6)] {
        let error = round([raw(), raw(), raw(), part(7, 1, &[]), part(7, 1, terms)]).unwrap_err();
        assert!(error.message.ends_with(&format!("{covered} ranks, not 5")), "{error}");
    }
    let other = Collective::AllreducePart {
        reduction: Reduction { count: 0, ..reduction },
        source: 7,
        serial: 0,
    };
    let error = round([(other, Vec::new()), raw(), raw(), raw(), raw()]).unwrap_err();
    assert!(error.message.ends_with("rank 4 called allreduce (sum of int32[0])"), "{error}");
}

#[test]
fn a_census_sends_each_rank_the_same_few_bytes_at_any_size() {
    for size in [8, 8000] {
        let mut rig = Rig::new(size, Settings::default());
        // Ranks 0 and 5 are of the first release. Nodes take ranks in turn, and rank 4 serves.
        let is_old = |rank| [0, 5].contains(&rank);
        let entry =
            |rank: u32| Entry { node: (9 - rank % 4).into(), attempt: rank % 3, serves: rank == 4 };
        for rank in 0..size {
            let collective =
                if is_old(rank) { Collective::Allgather { len: 13 } } else { Collective::Census };
            let (client, data) = (rig.join(rank), &entry(rank).encode());
            rig.park(client, &Request::Arrive { group: WHOLE_JOB, name: b"c", collective, data });
        }
        let answers = rig.answers();
        assert_eq!(answers.len(), size as usize);
        for (rank, (_, outcome)) in (0..).zip(answers) {
            let value = outcome.unwrap().into_value().unwrap();
            if is_old(rank) {
                assert!(value == Vec::from_iter((0..size).flat_map(|rank| entry(rank).encode())));
                continue;
            }
            let expected = Summary {
                local_rank: rank / 4,
                local_size: size / 4,
                node_rank: rank % 4,
                node_count: 4,
                attempt: 2,
                witness: Some(1),
                is_beside_server: rank % 4 == 0,
            };
            assert_eq!((value.len(), Summary::decode(&value)), (25, Ok(expected)));
        }
        let status = rig.call(rig.launcher, &Request::Member { rank: 7 }).unwrap().unwrap();
        assert!(matches!(&status.into_status().unwrap().members[..], [only] if only.pid == 107));
    }
}

#[test]
fn every_rank_of_a_large_scattered_subgroup_can_time_out() {
    const SIZE: u32 = 100_000;
    let mut rig = Rig::new(SIZE, Settings::default());
    let clients: Vec<_> = (0..SIZE).map(|rank| rig.join(rank)).collect();
    for (rank, &client) in (0..).zip(&clients) {
        let collective = Collective::Split { color: (rank % 4 != 3).then_some(0), key: -rank };
        rig.park(client, &Request::Arrive { group: WHOLE_JOB, name: b"", collective, data: b"" });
    }
    rig.answers();
    // A third of the subgroup is absent. The rest are in two rounds, and one disagrees.
    let present = || (0..SIZE).filter(|rank| rank % 4 < 2);
    for rank in present() {
        let (client, len) = (clients[rank as usize], u64::from(rank == 0));
        let (collective, data) = (Collective::Allgather { len }, &b"x"[..len as usize]);
        let arrive = Request::Arrive { group: 1, name: b"gather", collective, data };
        rig.state.request(client, 2, &arrive, None, rig.now);
        rig.park(client, &barrier_in(1));
    }
    present().rev().for_each(|rank| rig.state.cancel(clients[rank as usize], 2));
    let answers = rig.answers();
    let message = |index: usize| answers[index].1.clone().unwrap_err().to_string();
    let (first, last) = (message(0), message(SIZE as usize / 2 - 1));
    for part in [
        "for ranks 0, 3, 6, ",
        "90, 93 and 24968 more of 75000 in the subgroup (absent in the job's numbering: ranks 2, 6, ",
        "122, 126 and 24968 more); also, rank 1 called allgather of 0 bytes but rank 74999 called",
    ] {
        assert!(first.contains(part), "{first}");
    }
    assert!(
        last.contains("numbering: ranks 1-2, 4-6, ") && last.ends_with("and 74904 more)"),
        "{last}"
    );
}

#[test]
fn finished_barriers_leave_nothing() {
    let mut rig = Rig::new(1, Settings::default());
    let client = rig.join(0);
    for round in 0..20_000u32 {
        let name = &round.to_le_bytes();
        let request =
            Request::Arrive { group: WHOLE_JOB, name, collective: Collective::Barrier, data: b"" };
        rig.park(client, &request);
        assert_eq!(rig.answers(), [(client, Ok(Reply::Done))]);
    }
    let state = &rig.state;
    assert_eq!((state.memory.used, state.waiters.len(), state.jobs[0].rounds.len()), (0, 0, 0));
    assert_eq!(state.timers.len(), 1, "the heartbeat");
}

#[test]
#[ignore = "it takes half a minute, so `make simulate` runs it"]
fn the_largest_world_passes_a_barrier() {
    let mut rig = Rig::new(MAX_WORLD_SIZE, Settings::default());
    let ranks: Vec<_> = (0..MAX_WORLD_SIZE).map(|rank| rig.join(rank)).collect();
    ranks[1..].iter().for_each(|rank| rig.park(*rank, &BARRIER));
    let last = rig.call(ranks[0], &BARRIER);
    let outcomes = rig.answers().into_iter().map(|(_, outcome)| outcome).chain(last);
    assert_eq!(outcomes.filter(|it| *it == Ok(Reply::Done)).count(), ranks.len());
}
