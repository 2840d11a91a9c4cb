//! What a launcher of an elastic job hears beside its link's messages: greetings, their replies, its
//! ranks' questions and the voters' record. With those it founds a job, votes, or asks for votes.
//!
//! Each line is one `Heard`, in JSON. The whole input is also read as a record's policy.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::nodes::{SECOND, answer, check_report};
use crate::job::agent::{Asker, Question};
use crate::launcher::machines::agent::{self, Failure};
use crate::launcher::machines::coordinator::{self, ConnectionId};
use crate::launcher::machines::greeting::{Call, Greeting, Reply};
use crate::launcher::machines::message::{Incoming, Note, Order};
use crate::launcher::machines::policy::Policy;
use crate::launcher::machines::settings::Settings;
use crate::launcher::machines::{Event, LOCAL, Node};
use crate::launcher::{Restart, Rules};

#[derive(Deserialize)]
enum Heard {
    AtMeetingPoint,
    Greeting(ConnectionId, Box<Greeting>),
    Note(ConnectionId, Note),
    Reply(Call, Reply),
    Order(Order),
    CoordinatorHasGone,
    Question(Asker, Question),
}

pub fn run(input: &[u8]) {
    if let Ok(policy) = serde_json::from_slice::<Policy>(input) {
        serde_json::from_slice::<Policy>(&serde_json::to_vec(&policy).unwrap()).unwrap();
    }

    let (mut node, mut ranks, mut now) = (Node::new(settings(), SECOND), 0..0, SECOND);
    let (mut connections, mut is_welcomed) = (BTreeSet::from([LOCAL]), false);
    for (number, line) in (0..).zip(input.split(|byte| *byte == b'\n')) {
        let Some(heard) = read(line) else { continue };
        let failed = |call, why| Event::Agent(agent::Event::CallFailed(call, why));
        let arrived = |incoming| Event::Agent(agent::Event::Arrived(incoming));
        // The guards are the driver's.
        let event = match heard {
            Heard::AtMeetingPoint if number == 0 => Event::Agent(agent::Event::AtMeetingPoint(0)),
            Heard::Greeting(id, greeting) if connections.insert(id) => Event::Greeted(id, greeting),
            Heard::Note(id, note) if id != LOCAL => {
                Event::Coordinator(coordinator::Event::Arrived(id, Incoming::Message(note, now)))
            }
            Heard::Reply(call, Reply::Welcome(welcome)) if node.awaits(call) => {
                is_welcomed = true;
                Event::Agent(agent::Event::Welcomed(welcome))
            }
            Heard::Reply(call, Reply::Referral(it)) => failed(call, Failure::Referred(it)),
            Heard::Reply(call, Reply::LeftOut) => failed(call, Failure::LeftOut),
            Heard::Order(order) if is_welcomed => arrived(Incoming::Message(order, now)),
            Heard::CoordinatorHasGone if is_welcomed => arrived(Incoming::Closed(String::new())),
            Heard::Question(asker, it) => Event::Agent(agent::Event::Asked(number, asker, it)),
            _ => continue,
        };
        node.handle(event, now);
        answer(&mut node, &mut ranks, now);
        now += SECOND / 4;
        node.advance(now);
        answer(&mut node, &mut ranks, now);
        if let Some(report) = node.report() {
            return check_report(report);
        }
    }
}

/// Epochs, ballots and the like count up from 0, and a peer that has the token is trusted in that.
/// So a number that is near an overflow is only parsed.
fn read(line: &[u8]) -> Option<Heard> {
    let is_huge = line.windows(9).any(|bytes| bytes.iter().all(u8::is_ascii_digit));
    serde_json::from_slice(line).ok().filter(|_| !is_huge)
}

fn settings() -> Settings {
    let rules =
        Rules { restart: Restart::Rejoin, least_nodes: 2, most_nodes: 3, ..Rules::default() };
    let greeting = Greeting {
        identity: "b".into(),
        nodes: (2, 3),
        ranks: 1,
        meeting_points: vec![String::new()],
        ..Greeting::default()
    };
    let (join_timeout, node_timeout) = (SECOND * 60, Some(SECOND * 20));
    Settings { rules, greeting, join_timeout, node_timeout, ..Settings::default() }
}
