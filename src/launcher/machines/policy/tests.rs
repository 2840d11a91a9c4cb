use std::time::Duration;

use libc::{SIGABRT, SIGINT, SIGKILL, SIGSEGV, SIGTERM};

use super::stop::SLOW_STOP;
use super::*;
use crate::job::agent::Request;
use crate::job::generation::Lineage;
use crate::launcher::report::{JobResult, Outcome};

fn ms(millis: u64) -> Moment {
    Duration::from_millis(millis)
}

/// Two nodes with two ranks each, already started.
fn job(rules: Rules) -> Policy {
    let layout = Layout::new(["a", "b"].map(|host| (host.into(), 2)));
    let mut policy = Policy::new(Rules { least_nodes: 2, most_nodes: 2, ..rules }, layout, ms(0));
    assert_eq!(actions(&mut policy), start_all(0));
    policy
}

fn start_all(attempt: u32) -> [Action; 2] {
    let (lineage, slots) = (Lineage::of_a_start(attempt.into()), vec![0, 1, 2, 3]);
    let generation = Generation { lineage, attempt, restarts: attempt, slots };
    [Action::Begin(Box::new(generation)), Action::OnNodes(vec![0, 1], RankOrder::StartAll)]
}

fn restarting(restart: Restart, max_restarts: u32) -> Policy {
    job(Rules { restart, max_restarts, ..Rules::default() })
}

/// What the nodes are told to do.
fn actions(policy: &mut Policy) -> Vec<Action> {
    let talk = |action: &Action| {
        matches!(action, Action::Announce(_) | Action::Remark { .. } | Action::Settle { .. })
    };
    std::iter::from_fn(|| policy.next_action()).filter(|action| !talk(action)).collect()
}

fn report(policy: &mut Policy) -> Report {
    match actions(policy).pop() {
        Some(Action::Finish(report)) => *report,
        other => panic!("not finished: {other:?}"),
    }
}

fn blamed(policy: &mut Policy) -> (CauseKind, u32) {
    let cause = report(policy).cause.unwrap();
    (cause.kind, cause.rank.unwrap())
}

fn exited(rank: u32, code: i32, at: u64) -> Ending {
    Ending { slot: rank, pid: 100 + rank as i32, code: Some(code), at: ms(at), ..Ending::default() }
}

fn killed(rank: u32, signal: i32, at: u64) -> Ending {
    Ending { code: None, signal: Some(signal), ..exited(rank, 0, at) }
}

fn end(policy: &mut Policy, ending: Ending) {
    let now = ending.at;
    policy.handle(Event::Note(Note::Rank(RankEvent::Ended(ending))), now);
}

fn obey(policy: &mut Policy, ranks: &[u32], at: u64) {
    for &rank in ranks {
        end(policy, Ending { stopped_with: Some(SIGTERM), ..killed(rank, SIGTERM, at) });
    }
}

fn lose_node(policy: &mut Policy, last_heard: u64, now: u64) {
    policy.handle(
        Event::NodeLost(Loss {
            host: "b".to_owned(),
            node: 1,
            culprit: 1,
            why: "silence".into(),
            last_heard: ms(last_heard),
        }),
        ms(now),
    );
}

fn accuse(policy: &mut Policy, rank: u32, kind: CauseKind, at: u64) {
    let accusation = Accusation {
        kind,
        summary: String::new(),
        message: String::new(),
        code: None,
        at: ms(at),
        hang: Hang::default(),
    };
    policy.handle(Event::Accused { rank, accusation }, ms(at));
}

const STOP: Action =
    Action::Ranks(RankOrder::Stop { signal: SIGTERM, interrupted: false, spared: None });

#[test]
fn the_earliest_failure_is_the_cause_in_any_order_of_arrival() {
    for first in 0..4 {
        let mut policy = job(Rules::default());
        for rank in (0..4).map(|offset| (first + offset) % 4) {
            end(&mut policy, exited(rank, 1, if rank == 2 { 10 } else { 15 }));
        }
        assert_eq!(blamed(&mut policy), (CauseKind::Exit, 2));
    }
}

#[test]
fn a_rank_that_lost_a_peer_yields_to_that_peer() {
    let mut policy = job(Rules::default());
    let ending = Ending { lost_peer: true, told_of: Some(3), ..exited(0, 1, 10) };
    end(&mut policy, ending);
    assert_eq!(
        actions(&mut policy),
        [Action::Ranks(RankOrder::Stop { signal: SIGTERM, interrupted: false, spared: Some(3) })]
    );
    obey(&mut policy, &[1, 2], 11);
    end(&mut policy, exited(3, 7, 500));
    let report = report(&mut policy);
    let outcomes: Vec<_> = report.ranks.iter().map(|rank| rank.outcome).collect();
    assert_eq!(outcomes, [Outcome::LostPeer, Outcome::Stopped, Outcome::Stopped, Outcome::Cause]);
    assert_eq!(report.exit_code, 7);
}

#[test]
fn a_slow_death_by_sigkill_outranks_the_peers_that_noticed_it() {
    let mut policy = job(Rules::default());
    end(&mut policy, killed(0, SIGABRT, 10));
    obey(&mut policy, &[2, 3], 11);
    end(&mut policy, Ending { killed_from_outside: true, ..killed(1, SIGKILL, 900) });
    assert_eq!(blamed(&mut policy), (CauseKind::Signal, 1));
}

#[test]
fn the_back_off_doubles_is_capped_and_is_forgotten() {
    let mut policy = restarting(Restart::All, 99);
    let (mut now, mut delays) = (0, Vec::new());
    for attempt in 1..=14 {
        now += if attempt == 14 { 700_000 } else { 1 };
        end(&mut policy, exited(0, 1, now));
        obey(&mut policy, &[1, 2, 3], now);
        let due = policy.next_timer().unwrap_or(ms(now));
        delays.push(due.as_millis() as u64 - now);
        policy.advance(due);
        now = due.as_millis() as u64;
        let [begin, start] = start_all(attempt);
        assert_eq!(actions(&mut policy), [STOP, begin, start]);
    }
    assert_eq!(delays[..4], [0, 100, 200, 400]);
    assert_eq!(delays[11..], [60_000, 60_000, 0]);
}

#[test]
fn single_restarts_share_one_budget() {
    let mut policy = restarting(Restart::Failed, 2);
    end(&mut policy, exited(1, 1, 10));
    assert_eq!(
        actions(&mut policy),
        [Action::Ranks(RankOrder::Restart { slot: 1, restarts: 1, rank: Some(1) })]
    );
    end(&mut policy, exited(2, 1, 20));
    assert_eq!((actions(&mut policy), policy.next_timer()), (vec![], Some(ms(120))));
    end(&mut policy, exited(3, 5, 30));
    assert_eq!(actions(&mut policy), [STOP]);
    obey(&mut policy, &[0, 1], 31);
    assert_eq!(blamed(&mut policy), (CauseKind::Exit, 3));
}

#[test]
fn a_restart_never_waits_for_a_stack_but_the_report_does() {
    let mut policy = restarting(Restart::All, 1);
    let explain = || Action::Ranks(RankOrder::FetchStack { slot: 2, pid: 102 });
    for attempt in 0..2 {
        end(&mut policy, Ending { has_stack: true, ..killed(2, SIGSEGV, 10) });
        obey(&mut policy, &[0, 1, 3], 11);
        let restart = (attempt == 0).then(|| start_all(1)).into_iter().flatten();
        assert_eq!(
            actions(&mut policy),
            [STOP].into_iter().chain(restart).chain([explain()]).collect::<Vec<_>>()
        );
        policy.handle(
            Event::Note(Note::Rank(RankEvent::Stack {
                slot: 2,
                pid: 102,
                stack: format!("stack {attempt}"),
            })),
            ms(12),
        );
    }
    let report = report(&mut policy);
    assert_eq!((&*report.retried[0].stack, &*report.cause.unwrap().stack), ("stack 0", "stack 1"));
}

#[test]
fn a_lost_node_outranks_what_failed_while_it_was_silent() {
    let mut policy = restarting(Restart::All, 5);
    accuse(&mut policy, 0, CauseKind::Stalled, 5_000);
    obey(&mut policy, &[0, 1], 5_001);
    lose_node(&mut policy, 1_000, 21_000);
    assert_eq!(blamed(&mut policy), (CauseKind::NodeLost, 2));
}

#[test]
fn a_node_that_is_lost_later_only_prevents_the_restart() {
    let mut policy = restarting(Restart::All, 5);
    end(&mut policy, exited(1, 3, 1_000));
    obey(&mut policy, &[0], 1_001);
    lose_node(&mut policy, 2_000, 22_000);
    assert_eq!(blamed(&mut policy), (CauseKind::Exit, 1));
}

#[test]
fn a_node_whose_ranks_have_succeeded_is_not_missed() {
    let mut policy = job(Rules::default());
    end(&mut policy, exited(2, 0, 1));
    end(&mut policy, exited(3, 0, 1));
    lose_node(&mut policy, 2, 3);
    assert_eq!(actions(&mut policy), []);
    end(&mut policy, exited(0, 0, 4));
    end(&mut policy, exited(1, 0, 4));
    assert_eq!(report(&mut policy).result, JobResult::Succeeded);
}

#[test]
fn a_stuck_rank_is_the_cause_even_if_it_then_exits_with_zero() {
    let mut policy = job(Rules::default());
    accuse(&mut policy, 1, CauseKind::Stalled, 10);
    assert_eq!(actions(&mut policy)[0], Action::Ranks(RankOrder::KillWithStack { slot: 1 }));
    obey(&mut policy, &[0, 2, 3], 11);
    end(&mut policy, exited(1, 0, 12));
    assert_eq!(report(&mut policy).exit_code, 124);
}

#[test]
fn an_interruption_blames_nobody_for_its_fallout_but_shows_a_crash() {
    for (last, result) in [
        (Ending { lost_peer: true, ..exited(3, 1, 12) }, JobResult::Interrupted),
        (killed(3, SIGSEGV, 12), JobResult::Failed),
    ] {
        let mut policy = restarting(Restart::All, 5);
        policy.handle(Event::Note(Note::Interrupted { signal: SIGTERM }), ms(10));
        obey(&mut policy, &[0, 1, 2], 11);
        end(&mut policy, Ending { stopped_with: Some(SIGTERM), ..last });
        assert_eq!(report(&mut policy).result, result);
    }
}

#[test]
fn a_rank_that_loses_an_interrupted_peer_before_it_gets_the_signal_is_not_blamed() {
    // When it fails, when the coordinator hears of the signal, and the job's exit code.
    for (failed, signalled, code) in [(12, 10, 143), (9, 10, 143), (9, 1008, 143), (9, 1009, 1)] {
        for is_heard_first in [false, true] {
            let mut policy = job(Rules::default());
            let ending = Ending { lost_peer: true, ..exited(3, 1, failed) };
            let mut notes =
                [Note::Interrupted { signal: SIGTERM }, Note::Rank(RankEvent::Ended(ending))];
            notes.rotate_left(is_heard_first.into());
            notes.into_iter().for_each(|note| policy.handle(Event::Note(note), ms(signalled)));
            obey(&mut policy, &[0, 1, 2], 2000);
            assert_eq!(report(&mut policy).exit_code, code, "{failed} {signalled}");
        }
    }
}

#[test]
fn nothing_restarts_beside_a_process_that_could_not_be_killed() {
    let mut policy = restarting(Restart::All, 5);
    end(&mut policy, exited(1, 3, 10));
    obey(&mut policy, &[0, 2], 11);
    end(&mut policy, Ending { code: None, unkillable: true, ..exited(3, 0, 90_000) });
    assert_eq!(blamed(&mut policy), (CauseKind::Exit, 1));
}

#[test]
fn a_slow_stop_is_explained() {
    let mut policy = job(Rules::default());
    policy.handle(Event::Note(Note::Interrupted { signal: SIGINT }), ms(0));
    obey(&mut policy, &[0, 3], 1);
    actions(&mut policy);
    policy.advance(SLOW_STOP);
    let text = "waiting for ranks 1-2 to stop; a second Ctrl-C kills";
    assert_eq!(policy.next_action(), Some(Action::Announce(text.into())));
}

#[test]
fn survivors_in_too_many_runs_are_restarted_at_no_cost() {
    for (runs, is_rejoin) in [(4096, true), (4097, false)] {
        let rules = Rules {
            restart: Restart::Rejoin,
            min_ranks: Some(1),
            least_nodes: 3,
            most_nodes: 3,
            ..Rules::default()
        };
        let layout = Layout::new([4096, 4096, 2].map(|count| (String::new(), count)));
        let mut policy = Policy::new(rules, layout, ms(0));
        for slot in 0..8194 {
            let request = Request { after: Some(0), step: Some(7), has_revoked: false };
            match slot % 2 == 0 && slot < 2 * runs {
                true => policy
                    .handle(Event::Note(Note::Rank(RankEvent::Waiting { slot, request })), ms(1)),
                false => end(&mut policy, exited(slot, 1, 1)),
            }
        }
        let is_next = |it: &Action| matches!(it, Action::Begin(next) if next.lineage.step == 7);
        assert_eq!(actions(&mut policy).iter().any(is_next), is_rejoin);
        assert_eq!(policy.resizing.is_none(), is_rejoin);
    }
}

#[test]
fn the_voters_record_does_not_grow_with_the_generations() {
    let recorded_after = |count: u64| {
        let mut policy = restarting(Restart::Rejoin, 0);
        policy.history.extend((1..=count).map(|generation| GenerationReport {
            generation,
            world_size: 4,
            step: 0,
            cause: String::new(),
            seconds: 0.0,
        }));
        serde_json::from_str::<Policy>(&serde_json::to_string(&policy).unwrap()).unwrap().history
    };
    let (early, late) = (recorded_after(500), recorded_after(5000));
    assert_eq!(early.len(), late.len());
    assert_eq!(late.back().map(|latest| latest.generation), Some(5000));
}
