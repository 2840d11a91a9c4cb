//! What launchers say to each other, as an agent and the coordinator take it.
//!
//! An input that starts like JSON has a message on each line. Any other is the stream itself.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{accepted, as_tcp, assert_printable, scripted_peer};
use crate::launcher::driver::link::{Link, Received};
use crate::launcher::machines::agent::{self, RankCommand};
use crate::launcher::machines::coordinator::{self, StoreCommand, StoreEvent};
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::greeting::{Greeting, Welcome};
use crate::launcher::machines::message::{Incoming, RankEvent, RankOrder};
use crate::launcher::machines::settings::Settings;
use crate::launcher::machines::{Action, Event, Moment, Node};
use crate::launcher::report::Report;
use crate::launcher::{Restart, Rules};
use crate::net::codec::Writer;
use crate::store::wire::streams::Streams;

pub(super) const SECOND: Duration = Duration::from_secs(1);

pub fn run(input: &[u8]) {
    let mut framed = Vec::new();
    for (number, line) in (0..).zip(input.split(|byte| *byte == b'\n')) {
        framed.u32(line.len() as u32).u8(0).u64(number).u64(0).u64(0).raw(line);
    }
    let stream = if matches!(input, [b'{' | b'"', ..]) { &framed } else { input };
    let restart = [Restart::All, Restart::Failed, Restart::Rejoin][input.len() % 3];
    let least_nodes = if restart == Restart::Failed { 2 } else { 1 + input.len() as u32 % 2 };
    let rules = Rules {
        restart,
        max_restarts: 2,
        least_nodes,
        most_nodes: 2,
        rejoin_timeout: SECOND,
        ..Rules::default()
    };
    let greeting = Greeting {
        node: Some(1),
        nodes: (least_nodes, 2),
        ranks: 2,
        meeting_points: vec![String::new()],
        ..Greeting::default()
    };
    let settings = Settings {
        rules,
        greeting,
        join_timeout: SECOND,
        last_call: SECOND,
        ..Settings::default()
    };

    let welcomed = agent::Event::Welcomed(Welcome { identity: "0".into(), ..Welcome::default() });
    let orders = [welcomed].into_iter().chain(read_to_the_end(stream).map(agent::Event::Arrived));
    play(Node::new(settings.clone(), SECOND), orders.map(Event::Agent));

    let greeted =
        Event::Greeted(1, Box::new(Greeting { identity: "1".into(), ..settings.greeting.clone() }));
    let at_meeting_point = Event::Agent(agent::Event::AtMeetingPoint(0));
    let notes = read_to_the_end(stream)
        .map(|note| Event::Coordinator(coordinator::Event::Arrived(1, note)));
    play(Node::new(settings, SECOND), [at_meeting_point, greeted].into_iter().chain(notes));
}

fn read_to_the_end<M: DeserializeOwned>(stream: &[u8]) -> impl Iterator<Item = Incoming<M>> {
    let (socket, _peer) = scripted_peer(stream);
    let (mut link, mut incoming, mut streams) = (Link::default(), Vec::new(), Streams::new(0));
    link.switch_to(Some(as_tcp(socket)));
    while !matches!(incoming.last(), Some(Incoming::Closed(_) | Incoming::Broken { .. })) {
        for received in link.receive() {
            match received {
                Received::ForMachine(it) => incoming.push(it),
                Received::ForStore(packet) => drop(accepted(streams.receive(&packet))),
            }
        }
    }
    // With no timeout here, nothing else would end a broken link.
    incoming.into_iter().chain([Incoming::Closed(String::new())])
}

/// Whatever the peer said before it went, a node whose ranks end when told to comes to a report.
fn play(mut node: Node, events: impl Iterator<Item = Event>) {
    let (mut now, mut ranks) = (SECOND, 0..0);
    for event in events {
        node.handle(event, now);
        answer(&mut node, &mut ranks, now);
        now += SECOND;
    }
    for _ in 0..100 {
        if let Some(report) = node.report() {
            return check_report(report);
        }
        // The peer's ranks may all have succeeded, and then ours run on.
        let interrupt = agent::Event::Interrupt { signal: libc::SIGTERM, grace: None };
        match node.next_timer() {
            Some(due) => now = due,
            None => node.handle(Event::Agent(interrupt), now),
        }
        node.advance(now);
        answer(&mut node, &mut ranks, now);
    }
    panic!("the node waits for ever");
}

/// Plays the ranks and the stores.
pub(super) fn answer(node: &mut Node, ranks: &mut std::ops::Range<u32>, now: Moment) {
    let store = |event| Event::Coordinator(coordinator::Event::Store(event));
    let mut answers = std::collections::VecDeque::new();
    loop {
        match node.next_action(now) {
            Some(Action::Agent(agent::Action::Prepare(plan))) => {
                *ranks = plan.slots();
                assert!(ranks.clone().all(|rank| plan.layout.node_of(rank) == plan.node));
            }
            Some(Action::Agent(agent::Action::Announce(text))) => assert_printable(&text),
            Some(Action::Agent(agent::Action::Status(it))) => assert_printable(&it.table()),
            Some(Action::Agent(agent::Action::Stacks(Some(it)))) => {
                assert_printable(&it.ordered().text())
            }
            Some(Action::Agent(agent::Action::Ranks(RankCommand::Finish))) => {
                answers.push_back(Event::Agent(agent::Event::RanksGone))
            }
            Some(Action::Agent(agent::Action::Ranks(RankCommand::Order(RankOrder::Stop {
                ..
            })))) => {
                let ended = |rank| agent::Event::Rank(RankEvent::Ended(Ending::unstarted(rank)));
                answers.extend(ranks.clone().map(ended).map(Event::Agent))
            }
            Some(Action::Agent(agent::Action::Ranks(RankCommand::Order(
                RankOrder::Kill { slot } | RankOrder::KillWithStack { slot },
            )))) => answers.push_back(Event::Agent(agent::Event::Rank(RankEvent::Ended(
                Ending::unstarted(slot),
            )))),
            Some(Action::Coordinator(coordinator::Action::Store(command))) => {
                answers.extend(match command {
                    StoreCommand::Settle { .. } | StoreCommand::CallForRejoin => None,
                    StoreCommand::Examine { .. } => {
                        Some(store(StoreEvent::Told(Default::default())))
                    }
                    StoreCommand::Status => Some(store(StoreEvent::Status(None))),
                    StoreCommand::Replace { .. } => Some(store(StoreEvent::Replaced)),
                    _ => Some(store(StoreEvent::Started(Ok(Default::default())))),
                })
            }
            Some(_) => {}
            None => match answers.pop_front() {
                Some(event) => node.handle(event, now),
                None => return,
            },
        }
    }
}

pub(super) fn check_report(report: &Report) {
    assert_printable(&report.text());
    assert_eq!(serde_json::from_str::<Report>(&report.json()).unwrap().json(), report.json());
    assert!(report.as_result().is_err() || report.exit_code == 0);
}
