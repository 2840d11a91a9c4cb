//! Job control and limits, under simulated time.

mod collectives;
mod watches;

use std::time::Duration;

use super::scans::SLICE;
use super::{Action, ClientId, Settings, State};
use crate::store::limits::{Limits, MAX_PARKED, MAX_WORLD_SIZE};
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

/// If each timeout took time in proportion to the round, this would take many minutes.
/// Watches come, go and fetch at random, on a store whose memory is often full.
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
