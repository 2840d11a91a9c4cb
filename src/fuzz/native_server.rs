//! Native requests from three ranks, through the session and into the state machine.

use bytes::Bytes;

use super::server::{self, CLIENTS};
use super::{assert_printable, parts};
use crate::net::codec::Reader;
use crate::net::handshake::Client;
use crate::store::request::{Claim, Reply};
use crate::store::wire::native::requests::Message;
use crate::store::wire::native::{SERVICE, frame_len, replies};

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
    for sent in server::play(input, hello) {
        check_replies(&sent[SERVICE.message_len(&sent).unwrap()..]);
    }
}

/// Whatever it was asked, the server sends whole frames that a client understands.
fn check_replies(mut sent: &[u8]) {
    while !sent.is_empty() {
        let frame = sent.split_off(..frame_len(sent).unwrap()).unwrap();
        match replies::decode(frame, Bytes::copy_from_slice) {
            Ok((_, Ok(Reply::Status(status)))) => {
                assert!(status.memory <= server::limits().max_memory as u64);
                assert_eq!(status.members.len(), CLIENTS);
            }
            Ok((_, Ok(Reply::Events { events, .. }))) => {
                events.iter().for_each(|event| assert_printable(&event.why));
            }
            Ok(_) => {}
            Err(farewell) => assert!(sent.is_empty(), "more follows {farewell}"),
        }
    }
}
