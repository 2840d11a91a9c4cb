//! Job control, subgroups and limits, under simulated time.

use std::time::Duration;

use super::scans::SLICE;
use super::{Action, ClientId, Settings, State};
use crate::store::census::{Entry, Summary};
use crate::store::change::{Change, ChangeKind};
use crate::store::limits::{Limits, MAX_PARKED, MAX_WATCHES, MAX_WORLD_SIZE};
use crate::store::reduce::{Operation, Partial, Reduction, Type};
use crate::store::request::{Claim, Collective, Reply, Request, WHOLE_JOB, group_prefix};
use crate::store::status::{EventKind, Interest, JobStatus, MemberState, Verdict};
use crate::store::wire::native::replies;
use crate::sys::clock::Instant;
use crate::{Error, Kind, Result};

const GET: Request<'_> = Request::Get { key: b"k" };
const BARRIER: Request<'_> = barrier_in(WHOLE_JOB);
const LOSSES: Request<'_> = Request::Events { from: 0, interest: Interest::Losses };

const fn barrier_in(group: u32) -> Request<'static> {
    Request::Arrive { group, name: b"sync", collective: Collective::Barrier, data: b"" }
}

struct Rig {
    state: State,
    now: Instant,
    world_size: u32,
    /// A client with no rank.
    launcher: ClientId,
}

impl Rig {
    fn new(world_size: u32, settings: Settings) -> Self {
        let (mut state, now) = (State::new(Settings { world_size, ..settings }), Instant::now());
        let launcher = state.connect(now);
        state.admit(launcher, &Claim::default(), now).unwrap();
        Self { state, now, world_size, launcher }
    }

    fn supervised(world_size: u32, restart_ranks: bool) -> Self {
        Self::new(world_size, Settings { supervised: true, restart_ranks, ..Settings::default() })
    }

    fn join(&mut self, rank: u32) -> ClientId {
        let (world_size, host) = (self.world_size, format!("n{rank}"));
        let claim = Claim { rank, world_size, host, pid: 100 + rank, ..Claim::default() };
        let client = self.state.connect(self.now);
        self.state.admit(client, &claim, self.now).unwrap();
        client
    }

    fn call(&mut self, client: ClientId, request: &Request<'_>) -> Option<Result<Reply>> {
        self.state.request(client, 1, request, None, self.now).map(replies::received)
    }

    fn park(&mut self, client: ClientId, request: &Request<'_>) {
        assert_eq!(self.call(client, request), None);
    }

    fn refused(&mut self, client: ClientId, request: &Request<'_>) -> Error {
        self.call(client, request).unwrap().unwrap_err()
    }

    fn settle(&mut self, rank: u32, verdict: Verdict) {
        self.call(self.launcher, &Request::Settle { rank, verdict }).unwrap().unwrap();
    }

    fn status(&mut self) -> JobStatus {
        self.call(self.launcher, &Request::Status).unwrap().unwrap().into_status().unwrap()
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.state.advance(self.now);
    }

    /// What parked calls have been answered with, and why connections were closed.
    fn answers(&mut self) -> Vec<(ClientId, Result<Reply>)> {
        let actions = std::iter::from_fn(|| self.state.next_action());
        let answer = |action| match action {
            Action::Answer { client, outcome, .. } => Some((client, outcome)),
            Action::Close { client, why } => Some((client, Err(why))),
            Action::Alert { .. } | Action::Event { .. } | Action::Passed(_) => None,
        };
        actions.filter_map(answer).collect()
    }

    fn watch(&mut self, client: ClientId, watch: u64, prefix: &[u8]) {
        assert_eq!(self.call(client, &Request::Watch { watch, prefix }), Some(Ok(Reply::Done)));
    }

    /// All that a watch has yet to fetch.
    fn changes(&mut self, client: ClientId, watch: u64) -> Vec<Change> {
        let mut all = Vec::new();
        while let Some(outcome) = self.call(client, &Request::Changes { watch }) {
            let Ok(Reply::Changes(batch)) = outcome else { panic!("{outcome:?}") };
            all.extend(batch);
        }
        self.state.cancel(client, 1);
        self.answers();
        all
    }

    fn only_failure(&mut self, client: ClientId) -> String {
        match &self.answers()[..] {
            [(failed, Err(error))] if *failed == client && error.kind == Kind::PeerLost => {
                error.to_string()
            }
            other => panic!("expected one lost peer, not {other:?}"),
        }
    }
}

#[test]
fn a_supervised_rank_is_judged_by_its_launcher() {
    let mut rig = Rig::supervised(3, false);
    let [waiting, clean, crashed] = [0, 1, 2].map(|rank| rig.join(rank));
    rig.park(waiting, &GET);
    rig.state.disconnect(clean, rig.now);
    rig.state.disconnect(crashed, rig.now);
    rig.settle(1, Verdict::Left);
    assert_eq!(rig.answers(), []);
    assert_eq!(rig.status().members[2].state, MemberState::Closed);

    rig.settle(2, Verdict::Lost("killed by SIGSEGV".into()));
    assert_eq!(rig.only_failure(waiting), "rank 2 (host n2, pid 102) was lost: killed by SIGSEGV");
    assert!(rig.refused(waiting, &BARRIER).message.starts_with("rank 2"), "a loss comes first");
    let order: Vec<_> = rig.status().members.iter().map(|m| (m.gone_order, m.told_of)).collect();
    assert_eq!(order, [(None, Some(2)), (Some(0), None), (Some(1), None)]);
}

#[test]
fn a_verdict_that_never_comes_is_a_loss() {
    let mut rig = Rig::supervised(2, false);
    let [waiting, closed] = [0, 1].map(|rank| rig.join(rank));
    rig.park(waiting, &BARRIER);
    rig.state.disconnect(closed, rig.now);
    rig.pass(4);
    assert_eq!(rig.answers(), []);
    rig.pass(1);
    assert!(rig.only_failure(waiting).contains("closed without a shutdown"));
}

#[test]
fn a_rank_that_never_connects_ends_the_wait_for_members() {
    for verdict in [Verdict::Left, Verdict::Lost("exit code 3".into())] {
        let mut rig = Rig::supervised(2, false);
        let first = rig.join(0);
        rig.park(first, &Request::WaitForMembers);
        rig.settle(1, verdict);
        assert!(rig.only_failure(first).starts_with("rank 1 (which never joined)"));
        assert_eq!(rig.refused(first, &Request::WaitForMembers).kind, Kind::PeerLost);
    }
}

#[test]
fn a_rank_that_left_and_then_failed_is_lost() {
    let mut rig = Rig::supervised(2, false);
    let [waiting, failing] = [0, 1].map(|rank| rig.join(rank));
    rig.park(waiting, &GET);
    rig.state.leave(failing, rig.now);
    assert_eq!(rig.answers(), []);
    rig.settle(1, Verdict::Lost("exit code 1".into()));
    assert!(rig.only_failure(waiting).ends_with("exit code 1"));
}

#[test]
fn a_rank_restarted_singly_finds_the_others_still_waiting() {
    let mut rig = Rig::supervised(2, true);
    let [waiting, old] = [0, 1].map(|rank| rig.join(rank));
    rig.park(waiting, &GET);
    rig.settle(1, Verdict::Lost("killed".into()));
    assert!(rig.only_failure(old).contains("dropped rank 1"), "its connection was still open");
    rig.state.disconnect(old, rig.now);
    assert_eq!(rig.refused(waiting, &BARRIER).kind, Kind::PeerLost);

    let new = rig.join(1);
    assert_eq!(rig.call(new, &Request::WaitForMembers), Some(Ok(Reply::Done)));
    rig.call(new, &Request::Set { key: b"k", value: b"v" });
    assert_eq!(rig.answers(), [(waiting, Ok(Reply::Value("v".into())))]);
    rig.park(waiting, &BARRIER);
    assert_eq!(rig.status().members[1].restarts, 1);
}

#[test]
fn a_silent_member_is_lost_but_not_one_suspended_with_its_server() {
    let mut rig = Rig::new(2, Settings::default());
    let [live, frozen] = [0, 1].map(|rank| rig.join(rank));
    rig.park(live, &GET);
    rig.pass(100_000);
    // The timeout of 300 s, from a stall that began when a heartbeat was due.
    for _ in 0..9 {
        rig.state.heard(live);
        rig.pass(38);
    }
    assert_eq!(rig.answers(), []);
    rig.pass(38);
    let answers = rig.answers();
    assert_eq!([answers[0].0, answers[1].0], [frozen, live]);
    let message = &answers[1].1.as_ref().unwrap_err().message;
    assert!(message.starts_with("rank 1 (host n1, pid 101) was lost: no heartbeat"), "{message}");
}

#[test]
fn losses_are_replayed_in_order_and_departures_are_not_losses() {
    let mut rig = Rig::new(4, Settings::default());
    let [watcher, leaver, second, first] = [0, 1, 2, 3].map(|rank| rig.join(rank));
    rig.state.leave(leaver, rig.now);
    rig.state.disconnect(first, rig.now);
    rig.state.disconnect(second, rig.now);
    let Some(Ok(Reply::Events { events, next })) = rig.call(watcher, &LOSSES) else { panic!() };
    let told: Vec<_> = events.iter().map(|event| (event.kind, event.rank)).collect();
    assert_eq!(told, [(EventKind::Lost, Some(3)), (EventKind::Lost, Some(2))]);
    assert_eq!(rig.status().members[0].told_of, Some(3));
    rig.park(watcher, &Request::Events { from: next, interest: Interest::All });
    rig.join(3);
    let answers = rig.answers();
    assert!(
        matches!(&answers[..], [(_, Ok(Reply::Events { events, .. }))] if events[0].kind == EventKind::Joined)
    );
}

#[test]
fn an_abort_fails_every_wait_with_the_first_message() {
    let mut rig = Rig::supervised(2, true);
    let [waiting, aborting] = [0, 1].map(|rank| rig.join(rank));
    rig.park(waiting, &GET);
    rig.call(aborting, &Request::Abort { code: 9, message: "loss is NaN\x1b" });
    rig.call(waiting, &Request::Abort { code: 1, message: "me too" });
    let expected = "rank 1 (host n1, pid 101) aborted the job: loss is NaN\\u{1b}";
    assert_eq!(rig.only_failure(waiting), expected);
    assert_eq!(rig.refused(aborting, &BARRIER).message, expected);
    let status = rig.status();
    assert_eq!(status.abort.map(|abort| (abort.rank, abort.code)), Some((Some(1), 9)));
    assert_eq!([status.members[0].told_of, status.members[1].told_of], [Some(1), None]);
}

#[test]
fn ranks_at_different_steps_stop_at_the_same_one() {
    let mut rig = Rig::new(2, Settings::default());
    let [ahead, behind] = [0, 1].map(|rank| rig.join(rank));
    let mut stops = |client, step, request| {
        rig.call(client, &Request::Stop { step: Some(step), request }) == Some(Ok(Reply::Number(1)))
    };
    assert!(!stops(ahead, 7, false));
    assert!(!stops(behind, 5, true));
    assert!(!stops(behind, 7, true));
    assert!(stops(behind, 8, false) && stops(ahead, 8, false));
}

#[test]
fn status_shows_steps_pauses_and_waits() {
    let mut rig = Rig::supervised(3, false);
    let [first, second] = [0, 1].map(|rank| rig.join(rank));
    rig.state.progress(first, 41, rig.now);
    rig.state.pause(second, Some(Duration::from_secs(10)), rig.now);
    rig.park(first, &BARRIER);
    rig.park(first, &LOSSES);
    rig.pass(4);
    let status = rig.status();
    let [zero, one, two] = &status.members[..] else { panic!() };
    assert_eq!(
        (zero.step, zero.idle_ms, &zero.waits[..]),
        (Some(41), 4000, &["barrier \"sync\"".into()][..])
    );
    assert_eq!((one.paused, one.idle_ms, two.state), (true, 0, MemberState::Absent));
    assert_eq!(status.rounds[0].absent, [1, 2]);
    rig.pass(8);
    let one = &rig.status().members[1];
    assert_eq!((one.paused, one.idle_ms), (false, 2000));
}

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

/// If each timeout took time in proportion to the round, this would take many minutes.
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
fn a_change_reaches_exactly_the_watches_on_its_prefixes() {
    let mut rig = Rig::new(0, Settings::default());
    let client = rig.launcher;
    let prefixes = ["", "\0", "a", "aa", "aab", "ab", "aba", "abb", "b", "ba"];
    let keys = ["", "\0a", "a", "aab", "aac", "abab", "abc", "ac", "b", "bb", "c"];
    (0..).zip(prefixes).for_each(|(watch, prefix)| rig.watch(client, watch, prefix.as_bytes()));
    for key in keys {
        rig.call(client, &Request::Set { key: key.as_bytes(), value: b"" });
    }
    for (watch, prefix) in (0..).zip(prefixes) {
        let is_under = |key: &&str| key.starts_with(prefix) && (prefix, *key) != ("", "\0a");
        let seen = Vec::from_iter(rig.changes(client, watch).into_iter().map(|change| change.key));
        assert_eq!(seen, Vec::from_iter(keys.into_iter().filter(is_under)), "under {prefix:?}");
    }
}

/// Watches come, go and fetch at random, on a store whose memory is often full.
#[test]
fn a_watch_misses_nothing_unless_it_says_so_and_leaves_no_memory_behind() {
    let limits = Limits { max_memory: 64 << 10, ..Limits::default() };
    let mut rig = Rig::new(1, Settings { limits, ..Settings::default() });
    let (client, mut random) = (rig.join(0), fastrand::Rng::with_seed(7));
    // By watch, the total that it must hear of next.
    let (mut expected, mut total, mut gaps, mut heard) = ([None; 4], 0, 0, 0);
    rig.call(client, &Request::Add { key: b"n", amount: 0 });
    for _ in 0..20_000 {
        let watch = random.u64(..4);
        match (random.u8(..20), &mut expected[watch as usize]) {
            (0, next @ Some(_)) => {
                rig.call(client, &Request::Unwatch { watch });
                *next = None;
            }
            (1, _) => {
                let room = limits.max_memory - rig.state.memory.used;
                let value = &vec![0; room.saturating_sub(random.usize(..1000))];
                rig.call(client, &Request::Set { key: b"ballast", value });
            }
            (2..8, next @ None) => {
                let prefix = &b"n"[..watch as usize % 2];
                let started = rig.call(client, &Request::Watch { watch, prefix }).unwrap();
                *next = started.ok().map(|_| total + 1);
            }
            (2..8, Some(next)) => {
                for change in rig.changes(client, watch) {
                    if change.kind == ChangeKind::Missed {
                        (*next, gaps) = (total + 1, gaps + 1);
                    } else if change.key == "n" {
                        assert_eq!(change.value, next.to_string());
                        (*next, heard) = (*next + 1, heard + 1);
                    }
                }
                assert_eq!(*next, total + 1);
            }
            _ => {
                let added = rig.call(client, &Request::Add { key: b"n", amount: 1 }).unwrap();
                total += i64::from(added.is_ok());
            }
        }
        assert!(rig.state.memory.used <= limits.max_memory);
    }
    assert!(gaps > 100 && heard > 1000, "{gaps} gaps, and {heard} changes");
    rig.call(client, &Request::DeletePrefix { prefix: b"" });
    rig.state.disconnect(client, rig.now);
    assert_eq!((rig.state.memory.used, rig.state.jobs[0].feeds.len()), (0, 0));
}

#[test]
fn watches_share_one_backlog_and_are_bounded_in_number() {
    let mut rig = Rig::new(0, Settings::default());
    let (client, most, value) = (rig.launcher, MAX_WATCHES as u64, &[0; 100_000]);
    (0..most).for_each(|watch| rig.watch(client, watch, b"k"));
    assert_eq!(rig.refused(client, &Request::Watch { watch: most, prefix: b"" }).kind, Kind::Limit);
    assert_eq!(rig.refused(client, &Request::Watch { watch: 0, prefix: b"" }).kind, Kind::Invalid);
    assert_eq!(rig.refused(client, &Request::Changes { watch: most }).kind, Kind::Invalid);
    let idle = rig.state.memory.used;
    rig.call(client, &Request::Set { key: b"k", value });
    assert_eq!((rig.state.memory.used - idle) / value.len(), 2);
    (0..most).for_each(|watch| assert_eq!(rig.changes(client, watch).len(), 1));
    assert_eq!((rig.state.memory.used - idle) / value.len(), 1);

    rig.park(client, &Request::Changes { watch: 0 });
    rig.call(client, &Request::Unwatch { watch: 0 });
    assert!(matches!(&rig.answers()[..], [(_, Err(error))] if error.kind == Kind::Closed));
}

#[test]
fn by_default_a_backlog_has_32_mib() {
    let mut rig = Rig::new(0, Settings::default());
    let (client, value) = (rig.launcher, &vec![0; (1 << 20) - 128 - 1]);
    rig.watch(client, 0, b"k");
    for (writes, kept) in [(32, 32), (33, 1)] {
        (0..writes).for_each(|_| _ = rig.call(client, &Request::Set { key: b"k", value }));
        let changes = rig.changes(client, 0);
        assert_eq!((changes.len(), changes[0] == Change::MISSED), (kept, writes > kept));
    }
}

#[test]
fn a_status_lists_fewer_rounds_of_a_larger_job() {
    let mut rig = Rig::new(MAX_WORLD_SIZE / 4, Settings::default());
    let (client, collective) = (rig.join(0), Collective::Barrier);
    for name in b"abcde".chunks(1) {
        rig.park(client, &Request::Arrive { group: WHOLE_JOB, name, collective, data: b"" });
    }
    assert_eq!(rig.state.outline(0).rounds.len(), 4);
}

#[test]
fn the_reason_for_an_abort_is_cut_at_4_kib() {
    let mut rig = Rig::new(1, Settings::default());
    let client = rig.join(0);
    rig.call(client, &Request::Abort { code: 1, message: &"#".repeat(4097) });
    assert_eq!(rig.refused(client, &BARRIER).message.matches('#').count(), 4096);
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
fn a_write_beyond_the_memory_limit_changes_nothing() {
    let limits = Limits { max_memory: 1000, ..Limits::default() };
    let mut rig = Rig::new(1, Settings { limits, ..Settings::default() });
    let (client, big) = (rig.launcher, &[0; 500][..]);
    rig.call(client, &Request::Set { key: b"a", value: big }).unwrap().unwrap();
    let before = rig.status();
    for request in [
        Request::MultiSet { pairs: vec![(b"small", b""), (b"b", big)] },
        Request::Append { key: b"a", value: big },
        Request::QueuePush { name: b"q", value: big, front: false },
        Request::Get { key: big },
    ] {
        assert!(rig.refused(client, &request).message.ends_with("its limit is 1000"));
        assert_eq!(rig.status(), before);
    }
    let shrinking = Request::MultiSet { pairs: vec![(b"b", big), (b"a", b"")] };
    assert_eq!(rig.call(client, &shrinking), Some(Ok(Reply::Done)));
}

#[test]
fn blocked_calls_and_handshakes_are_bounded() {
    let mut rig = Rig::new(1, Settings::default());
    (0..MAX_PARKED).for_each(|_| rig.park(rig.launcher, &GET));
    assert_eq!(rig.refused(rig.launcher, &GET).kind, Kind::Limit);
    let stranger = rig.state.connect(rig.now);
    assert_eq!(rig.refused(stranger, &GET).kind, Kind::Protocol);
    rig.pass(30);
    assert!(matches!(&rig.answers()[..], [(closed, Err(_))] if *closed == stranger));
}

#[test]
fn long_requests_are_served_in_slices_and_others_in_between() {
    const KEYS: usize = 3 * SLICE;
    let mut rig = Rig::new(3 * SLICE as u32, Settings::default());
    let [asker, other] = [0, 1].map(|rank| rig.join(rank));
    let keys: Vec<_> = (0..KEYS).map(|n| format!("k/{n:06}")).collect();
    let pairs = keys.iter().map(|key| (key.as_bytes(), &b"v"[..])).collect();
    rig.call(asker, &Request::MultiSet { pairs }).unwrap().unwrap();
    let in_slices = |rig: &mut Rig, request: Request<'_>| {
        rig.park(asker, &request);
        for _ in 0..2 {
            assert!(rig.state.is_scanning(asker) && rig.answers().is_empty());
            rig.call(other, &Request::Add { key: b"turns", amount: 1 }).unwrap().unwrap();
            rig.pass(0);
        }
        replies::received(rig.answers().remove(0).1).unwrap()
    };
    let listed = keys.iter().map(|key| Some(key.clone().into())).collect();
    assert_eq!(in_slices(&mut rig, Request::List { prefix: b"k/" }), Reply::Values(listed));
    let status = in_slices(&mut rig, Request::Status).into_status().unwrap();
    assert!(status.members.iter().map(|member| member.rank).eq(0..rig.world_size));
    let deleted = in_slices(&mut rig, Request::DeletePrefix { prefix: b"k/" });
    assert_eq!(deleted, Reply::Number(KEYS as i64));
    assert_eq!(rig.state.status(asker, rig.now).unwrap().keys, 1);
}

#[test]
fn a_long_deletion_outlives_its_client_and_then_its_job() {
    let mut rig = Rig::new(0, Settings::default());
    let keys: Vec<_> = (0..=SLICE).map(|n| n.to_string()).collect();
    let pairs = keys.iter().map(|key| (key.as_bytes(), &b""[..])).collect();
    rig.call(rig.launcher, &Request::MultiSet { pairs }).unwrap().unwrap();
    rig.park(rig.launcher, &Request::DeletePrefix { prefix: b"" });
    rig.state.disconnect(rig.launcher, rig.now);
    rig.pass(0);
    assert_eq!((rig.state.memory.used, rig.state.jobs.len(), rig.state.next_timer()), (0, 0, None));
}

#[test]
fn a_status_says_since_when_a_rank_has_known_of_losses() {
    let mut rig = Rig::new(2, Settings::default());
    let [told, lost] = [0, 1].map(|rank| rig.join(rank));
    rig.state.disconnect(lost, rig.now);
    let latest_run = rig.now + Duration::from_secs(20)..rig.now + Duration::from_secs(24);
    for seconds in [20, 4, 3] {
        rig.refused(told, &GET);
        rig.pass(seconds);
    }
    let status = rig.state.status(told, rig.now).unwrap();
    assert_eq!(status.members[0].told, Some(latest_run));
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

#[test]
fn no_request_fails_for_memory_that_a_backlog_holds() {
    const MEMORY: usize = 1 << 20;
    let (key, value) = (&b"k"[..], &vec![0; MEMORY * 6 / 10][..]);
    let gather = Collective::Allgather { len: value.len() as _ };
    for request in [
        Request::Set { key, value },
        Request::MultiSet { pairs: vec![(key, value)] },
        Request::Append { key, value },
        Request::CompareSet { key, expected: Some(b""), desired: value },
        Request::QueuePush { name: key, value, front: false },
        Request::Arrive { group: WHOLE_JOB, name: key, collective: gather, data: value },
    ] {
        let limits = Limits { max_memory: MEMORY, ..Limits::default() };
        let mut rig = Rig::new(2, Settings { limits, ..Settings::default() });
        let (watcher, writer) = (rig.launcher, rig.join(0));
        rig.watch(watcher, 0, b"w");
        rig.call(writer, &Request::Set { key, value: b"" });
        rig.call(writer, &Request::Set { key: b"w", value: &value[..MEMORY * 3 / 10] });
        assert_eq!(rig.call(writer, &request).and_then(Result::err), None);
        assert_eq!(rig.changes(watcher, 0), [Change::MISSED]);
    }
}
