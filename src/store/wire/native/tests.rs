//! The wire format: what is written is read back, its bytes stay put, and garbage does no harm.

use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::requests::Message;
use super::{SERVICE, Session, frame_len, replies};
use crate::Kind;
use crate::net::Output;
use crate::net::codec::Reader;
use crate::net::handshake;
use crate::store::change::{Change, ChangeKind};
use crate::store::reduce::{Operation, Reduction, Type};
use crate::store::request::{Claim, Collective, Reply, Request};
use crate::store::state::{Settings, State};
use crate::store::status::{Event, EventKind, Interest, Verdict};
use crate::store::wire::{Context, Flow, Protocol};
use crate::sys::clock::Instant;

fn messages() -> Vec<Message<'static>> {
    let (key, value, name): (&[u8], &[u8], &[u8]) = (b"key", b"1", b"name");
    let arrive = |collective, data| Request::Arrive { group: 0, name, collective, data };
    let reduction = Reduction { operation: Operation::Sum, element: Type::Float32, count: 1 };
    let requests = [
        Request::Set { key, value },
        Request::Get { key },
        Request::MultiGet { keys: vec![key, name] },
        Request::MultiSet { pairs: vec![(key, value), (name, b"")] },
        Request::Wait { keys: vec![key, b"other"] },
        Request::Add { key, amount: -5 },
        Request::Append { key, value },
        Request::CompareSet { key, expected: None, desired: value },
        Request::CompareSet { key, expected: Some(b""), desired: value },
        Request::Delete { key },
        Request::List { prefix: key },
        Request::DeletePrefix { prefix: key },
        Request::QueuePush { name, value, front: true },
        Request::QueuePop { name },
        Request::QueueLen { name },
        arrive(Collective::Barrier, b""),
        arrive(Collective::Broadcast { root: 0, len: 1 }, value),
        arrive(Collective::Allgather { len: 1 }, value),
        arrive(Collective::Allgatherv, value),
        arrive(Collective::Split { color: Some(0), key: -1 }, b""),
        arrive(Collective::Split { color: None, key: 0 }, b""),
        arrive(Collective::Allreduce(reduction), name),
        arrive(
            Collective::AllreducePart { reduction, source: 9, serial: 2 },
            b"\x01\0\0\0\x04\0\x01four",
        ),
        arrive(Collective::Census, b"thirteen long"),
        arrive(
            Collective::Vote(crate::store::vote::Ballot { step: Some(7), wants_stop: true }),
            b"",
        ),
        Request::Member { rank: 1 },
        Request::Watch { watch: 1, prefix: b"k" },
        Request::Changes { watch: 1 },
        Request::Unwatch { watch: 1 },
        Request::WaitForMembers,
        Request::Events { from: 3, interest: Interest::All },
        Request::Status,
        Request::Settle { rank: 1, verdict: Verdict::Left },
        Request::Settle { rank: 0, verdict: Verdict::Lost("why".into()) },
        Request::Abort { code: -2, message: "stop" },
        Request::Stop { step: Some(0), request: false },
        Request::Stop { step: None, request: true },
    ];
    let timeout = Duration::from_millis(3);
    let calls =
        requests.map(|request| Message::Call(request.clone(), request.waits().then_some(timeout)));
    let others = [
        Message::Beat,
        Message::Ping,
        Message::Progress(u64::MAX),
        Message::Pause(None),
        Message::Pause(Some(timeout)),
        Message::Cancel,
        Message::Release { group: 1 },
        Message::Leave,
    ];
    calls.into_iter().chain(others).collect()
}

#[test]
fn every_request_is_read_back() {
    for message in messages() {
        let frame = message.encode(7);
        assert_eq!(frame_len(&frame), Some(frame.len()));
        let mut fields = Reader(&frame[8..]);
        assert_eq!(Message::decode(&mut fields), Ok(message));
        assert_eq!(fields.rest(), b"");
    }
}

#[test]
fn every_reply_is_read_back() {
    let long = Bytes::from(vec![7; 5000]);
    let event = Event { kind: EventKind::Lost, rank: Some(2), why: "\"why\"".into() };
    let change =
        Change { kind: ChangeKind::Append, key: "k".into(), value: long.clone(), offset: 3 };
    for outcome in [
        Ok(Reply::Done),
        Ok(Reply::Number(i64::MIN)),
        Ok(Reply::Value(Bytes::new())),
        Ok(Reply::Values(vec![Some(long.clone()), None, Some(Bytes::new())])),
        Ok(Reply::Swap { swapped: false, held: Some(long) }),
        Ok(Reply::Group { id: 1, rank: 2, size: 3 }),
        Ok(Reply::Events { events: vec![event], next: 9 }),
        Ok(Reply::Changes(vec![change, Change::MISSED])),
        Ok(Reply::Status(Box::default())),
        Err(Kind::Timeout.error("late")),
    ] {
        let mut output = Output::default();
        replies::encode(&mut output, 7, &outcome);
        let frame = Bytes::from(output.take());
        assert_eq!(frame_len(&frame), Some(frame.len()));
        assert_eq!(replies::decode(&frame, Bytes::copy_from_slice), Ok((7, outcome)));
    }
}

#[test]
fn the_bytes_are_those_in_the_manual() {
    let set = Message::Call(Request::Set { key: b"k", value: b"v" }, None);
    assert_eq!(set.encode(1), b"\x0f\0\0\0\x01\0\0\0\x01\x01\0\0\0k\x01\0\0\0v");
    let mut output = Output::default();
    replies::encode(&mut output, 1, &Ok(Reply::Done));
    assert_eq!(output.take(), b"\x05\0\0\0\x01\0\0\0\0");
}

/// A valid frame with some of its bytes after the length replaced.
fn damaged_frame() -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![Just(0), Just(1), Just(255), any::<u8>()];
    let damage = prop::collection::vec((any::<prop::sample::Index>(), byte), 0..3);
    (prop::sample::select(messages()), damage).prop_map(|(message, damage)| {
        let mut frame = message.encode(1);
        for (place, byte) in damage {
            *place.get_mut(&mut frame[4..]) = byte;
        }
        frame
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn damaged_requests_never_panic_the_server(
        world_size in 0..3u32,
        supervised: bool,
        frames in prop::collection::vec(damaged_frame(), 1..12),
    ) {
        let now = Instant::now();
        let mut state = State::new(Settings { world_size, supervised, ..Settings::default() });
        let (client, mut session) = (state.connect(now), Session::new(None, None));
        let greeting = Claim { world_size, ..Claim::default() }.encode();
        let hello = handshake::Client::new(&SERVICE, None, &greeting).unwrap();
        let output = &mut Output::default();
        let mut context = Context { state: &mut state, client, output, now, crowded: false, hung_up: false };
        prop_assert_eq!(session.receive(hello.hello(), &mut context), Flow::Consumed(hello.hello().len()));
        for frame in &frames {
            prop_assert_eq!(session.receive(&frame[..frame.len() - 1], &mut context), Flow::Incomplete);
            match session.receive(frame, &mut context) {
                Flow::Close => break,
                flow => prop_assert_eq!(flow, Flow::Consumed(frame.len())),
            }
        }
        state.advance(now + Duration::from_secs(1));
        state.disconnect(client, now);
        state.advance(now + Duration::from_secs(60));
        prop_assert_eq!(state.next_timer(), None);
    }

    #[test]
    fn random_replies_are_an_error_or_a_reply(tag in 0..10u8, fields in prop::collection::vec(any::<u8>(), 0..24)) {
        let frame = Bytes::from([&[0, 0, 0, 0, 1, 0, 0, 0, tag], &fields[..]].concat());
        match replies::decode(&frame, Bytes::copy_from_slice) {
            Ok((id, _)) => prop_assert_eq!(id, 1),
            Err(error) => prop_assert_eq!(error.kind, Kind::Protocol),
        }
    }
}
