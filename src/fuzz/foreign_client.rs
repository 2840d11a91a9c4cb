//! What our clients make of the replies of PyTorch's server, CuPy's and the Redis script.
//!
//! The input is a letter for the server, a request in the native encoding, and then the reply.

use std::time::Duration;

use redis::Value;

use super::{accepted, as_tcp, scripted_peer};
use crate::net::codec::Reader;
use crate::store::client::backend::GRACE;
use crate::store::client::cupy::exchange as ask_cupy;
use crate::store::client::interrupt::Interrupts;
use crate::store::client::redis::script::Answer;
use crate::store::client::redis::translate;
use crate::store::client::torch::exchange::Exchange;
use crate::store::client::torch::round::Round;
use crate::store::request::{Reply, Request};
use crate::store::wire::cupy::{self, Frame};
use crate::store::wire::native::requests::Message;
use crate::{Deadline, Result};

/// Each byte may draw a request, and nobody reads those from the socket.
const LONGEST_TORCH_REPLY: usize = 128;

pub fn run(input: &[u8]) {
    let mut fields = Reader(input);
    let (Ok(server), Ok(Message::Call(request, _))) = (fields.u8(), Message::decode(&mut fields))
    else {
        return;
    };
    let reply = fields.rest();
    match server {
        b't' => torch(&request, &reply[..reply.len().min(LONGEST_TORCH_REPLY)]),
        b'c' => cupy(reply),
        _ => redis(&request, reply),
    }
}

fn torch(request: &Request<'_>, reply: &[u8]) {
    let ((socket, _peer), interrupts) = (scripted_peer(reply), Interrupts::default());
    let (socket, caller) = (&as_tcp(socket), &interrupts.begin(None).unwrap());
    let exchange = Exchange {
        socket,
        caller,
        deadline: Deadline::after(Duration::from_millis(5)),
        grace: GRACE,
    };
    let outcome = match *request {
        Request::Arrive { name, collective, data, .. } => {
            Round::find(&exchange, name, (0, 2), collective).and_then(|round| {
                round.arrive(&exchange, data)?;
                match if round.wait(&exchange)? { 0 } else { round.withdraw(&exchange)? } {
                    ..=0 => round.collect(&exchange),
                    awaited => round.timed_out(&exchange, awaited),
                }
            })
        }
        _ => exchange.serve(request),
    };
    match (request, accepted(outcome.and_then(|outcome| outcome))) {
        (Request::MultiGet { keys }, Some(Reply::Values(values))) => {
            assert_eq!(values.len(), keys.len());
        }
        (Request::List { prefix }, Some(Reply::Values(keys))) => {
            assert!(keys.is_sorted() && keys.iter().flatten().all(|key| key.starts_with(prefix)));
        }
        (_, Some(Reply::Value(value))) => assert!(value.len() <= reply.len()),
        _ => {}
    }
}

fn cupy(reply: &[u8]) {
    let ((socket, _peer), interrupts) = (scripted_peer(reply), Interrupts::default());
    let (caller, request) = (interrupts.begin(None).unwrap(), Frame::new(cupy::GET, b"key"));
    if let Some(frame) = accepted(ask_cupy(&caller, &as_tcp(socket), &request, Deadline::Never)) {
        assert!(matches!(frame.code(), Some(cupy::OK | cupy::FAILED)));
        let value = accepted(cupy::untagged(frame.payload()));
        assert!(value.is_none_or(|value| value.bytes.len() <= cupy::MAX_PAYLOAD));
    }
}

/// Words between spaces, in which `[` and `]` enclose a list. RESP itself is the crate's to parse.
fn redis_list<'a>(words: &mut impl Iterator<Item = &'a [u8]>, depth: usize) -> Value {
    let mut items = Vec::new();
    while let Some(word) = words.next() {
        items.push(match word {
            b"]" => break,
            b"[" if depth < 8 => redis_list(words, depth + 1),
            b"nil" => Value::Nil,
            b"1" => Value::Int(1),
            word => Value::BulkString(word.to_vec()),
        });
    }
    Value::Array(items)
}

fn redis(request: &Request<'_>, reply: &[u8]) {
    let value = redis_list(&mut reply.split(|byte| *byte == b' '), 0);
    let outcome: Result<Reply> = Answer::parse(value).and_then(|answer| match answer {
        Answer::Parked | Answer::NotYet(_) | Answer::Gone(_) => Ok(Reply::Done),
        answer => translate::outcome(request, answer),
    });
    if let Some(Reply::Status(status)) = accepted(outcome) {
        assert!(status.members.iter().map(|member| member.rank).eq(0..status.world_size));
    }
}
