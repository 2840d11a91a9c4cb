//! What launchers say to each other, as a follower and the leader's policy take it.
//!
//! An input that starts like JSON has a message on each line. Any other is the stream itself.

use std::os::fd::AsRawFd;
use std::time::Duration;

use super::{as_tcp, assert_printable, scripted_peer};
use crate::launcher::authority::{Authority, Ready};
use crate::launcher::ending::{Ending, Moment};
use crate::launcher::follower::Follower;
use crate::launcher::layout::Layout;
use crate::launcher::message::{Note, Order};
use crate::launcher::nodes::{Briefing, Link};
use crate::launcher::policy::{Action, Event, Policy};
use crate::launcher::report::Report;
use crate::launcher::{Restart, Rules};
use crate::net::codec::Writer;

pub fn run(input: &[u8]) {
    let mut framed = Vec::new();
    for line in input.split(|byte| *byte == b'\n') {
        framed.u32(line.len() as u32).u64(0).raw(line);
    }
    let stream = if matches!(input, [b'{' | b'"', ..]) { &framed } else { input };
    follow(read_to_the_end(stream));
    let restart = if input.len().is_multiple_of(2) { Restart::All } else { Restart::Failed };
    lead(read_to_the_end(stream), restart);
}

fn read_to_the_end(stream: &[u8]) -> Link {
    let (socket, _peer) = scripted_peer(stream);
    let ready = Ready::from([socket.as_raw_fd()]);
    let mut link = Link::new(as_tcp(socket), Duration::from_secs(3600));
    link.exchange(&ready);
    assert!(link.broken().is_some());
    link
}

fn check_report(report: &Report) {
    assert_printable(&report.text());
    assert_eq!(&serde_json::from_str::<Report>(&report.json()).unwrap(), report);
    assert!(report.as_result().is_err() || report.exit_code == 0);
}

/// Whatever the leader said before it went, a node whose ranks have ended comes to a report.
fn follow(mut link: Link) {
    let (layout, node) = loop {
        match link.receive() {
            Some(Briefing::Plan { layout, node, .. }) => break (layout, node),
            Some(Briefing::GivenUp(report)) => return check_report(&report),
            Some(Briefing::Waiting(_)) => {}
            None => return,
        }
    };
    // A launcher checks this much against its own flags.
    let ranks = layout.ranks(node);
    if !(1..=8).contains(&ranks.len()) {
        return;
    }
    assert!(ranks.clone().all(|rank| layout.node_of(rank) == node));
    let mut follower = Follower::new(link, layout, node);
    follower.advance(&Ready::new());
    for _ in 0..2 {
        while let Some(order) = follower.next_order().unwrap() {
            match order {
                Order::Finish(report) => return check_report(&report),
                Order::Status(snapshot) => assert_printable(&snapshot.table()),
                _ => {}
            }
        }
        for rank in ranks.clone() {
            follower.take_note(Note::Ended(Ending { rank, ..Ending::default() }));
        }
    }
    panic!("the node waits for ever");
}

/// Whatever the nodes said before they went, the leader comes to a report.
fn lead(mut link: Link, restart: Restart) {
    let layout = Layout::new([("a".to_owned(), 1), ("b".to_owned(), 2)]);
    let mut policy = Policy::new(Rules { restart, max_restarts: 2, ..Rules::default() }, layout);
    let mut now = Moment::ZERO;
    while let Some(note) = link.receive() {
        now += Duration::from_secs(1);
        let event = match note {
            Note::Ended(ending) => {
                let ending = Ending { at: link.to_our_clock(ending.at), ..ending };
                Event::Ended { ending, told_of: None }
            }
            Note::Explained { rank, pid, stack } => Event::Explained { rank, pid, stack },
            Note::Interrupted { signal } => Event::Interrupted { signal },
            Note::Started { .. } | Note::Warned { .. } | Note::StatusWanted => continue,
        };
        policy.handle(event, now);
    }
    for node in 0..2 {
        policy.handle(Event::NodeLost { node, why: String::new(), last_heard: now }, now);
    }
    while let Some(due) = policy.next_timer() {
        policy.advance(due);
    }
    match std::iter::from_fn(|| policy.next_action()).last() {
        Some(Action::Finish(report)) => check_report(&report),
        last => panic!("the leader's last action is {last:?}"),
    }
}
