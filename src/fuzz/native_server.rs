//! Native requests from three ranks, through the session and into the state machine, and
//! through a relay.

use std::time::Duration;

use bytes::Bytes;

use super::server::{self, CLIENTS};
use super::{assert_printable, parts, piece_len};
use crate::net::codec::Reader;
use crate::net::handshake::Client;
use crate::store::relay::client::Client as RelayClient;
use crate::store::relay::rounds::Rounds;
use crate::store::request::{Claim, Reply};
use crate::store::wire::native::requests::Message;
use crate::store::wire::native::{SERVICE, frame_len, replies};
use crate::sys::clock::Instant;

/// Where a request's tag lies, after its length and its id.
const TAG_OFFSET: usize = 8;

pub fn run(input: &[u8]) {
    for frame in parts(input).filter_map(|turn| turn.get(1 + TAG_OFFSET..)) {
        if let Ok(message) = Message::decode(&mut Reader(frame)) {
            let again = message.encode(1);
            assert_eq!(Message::decode(&mut Reader(&again[TAG_OFFSET..])), Ok(message));
        }
    }
    let hello = |slot| {
        let claim = Claim { rank: slot as u32, world_size: CLIENTS as u32, ..Claim::default() };
        Client::new(&SERVICE, None, &claim.encode()).unwrap().hello().to_vec()
    };
    let all_sent = server::play(input, hello);
    for sent in &all_sent {
        check_replies(&sent[SERVICE.message_len(sent).unwrap()..]);
    }
    relay(input, &all_sent);
}

/// A relay holds no request for good. It hears the server's replies, and then the input as replies.
fn relay(input: &[u8], all_sent: &[Vec<u8>]) {
    let (mut rounds, now) = (Rounds::new(1, CLIENTS as u32), Instant::now());
    let mut clients: Vec<_> = (0..CLIENTS as u32).map(RelayClient::new).collect();
    clients.iter_mut().for_each(|client| client.job = Some(0));
    let pieces = |bytes: &[u8]| -> Vec<_> {
        bytes.chunks(piece_len(input)).map(Bytes::copy_from_slice).collect()
    };
    for (who, bytes) in parts(input.get(1..).unwrap_or_default()).filter_map(<[u8]>::split_first) {
        for piece in pieces(bytes) {
            clients[usize::from(who & 3) % CLIENTS].hear_client(piece, &mut rounds, now);
        }
    }
    rounds.advance(now + Duration::from_secs(1));
    assert_eq!(rounds.next_timer(), None);
    for (client, sent) in clients.iter_mut().zip(all_sent) {
        for piece in pieces(sent).into_iter().chain(pieces(input)) {
            client.hear_server(piece, &mut rounds);
        }
    }
}

/// Whatever it was asked, the server sends whole frames that a client understands.
fn check_replies(mut sent: &[u8]) {
    while !sent.is_empty() {
        let frame = sent.split_off(..frame_len(sent).unwrap()).unwrap();
        match replies::decode(frame, Bytes::copy_from_slice) {
            Ok((_, Ok(Reply::Status(status)))) => {
                assert!(status.memory <= server::limits().max_memory as u64);
                // A request for one member has the same reply.
                assert!([1, CLIENTS].contains(&status.members.len()));
            }
            Ok((_, Ok(Reply::Events { events, .. }))) => {
                events.iter().for_each(|event| assert_printable(&event.why));
            }
            Ok(_) => {}
            Err(farewell) => assert!(sent.is_empty(), "more follows {farewell}"),
        }
    }
}
