//! Both ends of the handshake, with a token and without, and the store's claim and terms.

use super::server::Server;
use super::{WHOLE, accepted, assert_printable, piece_len};
use crate::net::Token;
use crate::net::handshake::{Client, Step};
use crate::store::request::{Claim, Welcome};
use crate::store::state::Settings;
use crate::store::wire::native::{FIRST_BYTE, SERVICE};

/// What a client makes of a server that sends this: the answer, if it is welcomed.
fn answer_in(mut stream: &[u8], token: Option<Token>) -> Option<Vec<u8>> {
    let mut client = Client::new(&SERVICE, token, b"").unwrap();
    loop {
        let message = stream.split_off(..accepted(SERVICE.message_len(stream))?)?;
        match client.receive(message) {
            Ok(Step::Send(_)) => {}
            Ok(Step::Done(answer)) => return Some(answer),
            Err(refusal) => {
                assert_printable(&refusal.message);
                return None;
            }
        }
    }
}

/// What a store sends to a client that sends this.
fn reply_to(stream: &[u8], piece_len: usize, token: Option<Token>) -> Vec<u8> {
    let mut server = Server::new(Settings::default(), token);
    server.connect(0);
    stream.chunks(piece_len).for_each(|piece| server.send(0, piece));
    server.finish().remove(0)
}

fn holds_a_welcome(mut reply: &[u8]) -> bool {
    std::iter::from_fn(|| reply.split_off(..SERVICE.message_len(reply).ok()?))
        .any(|message| answer_in(message, None).is_some())
}

pub fn run(input: &[u8]) {
    let token = Token::new("no input can prove this against a fresh nonce");
    assert_eq!(answer_in(input, token.clone()), None);
    assert!(!holds_a_welcome(&reply_to(input, piece_len(input), token)));

    if let Some(welcome) = answer_in(input, None).and_then(|it| accepted(Welcome::decode(&it))) {
        assert_eq!(Welcome::decode(&welcome.encode()), Ok(welcome));
    }
    if let Some(claim) = accepted(Claim::decode(input)) {
        assert_eq!(Claim::decode(&claim.encode()), Ok(claim));
    }
    if input.first() == Some(&FIRST_BYTE) {
        // Only the hello: after it, a status of a million ranks would be a fair request.
        let hello = &input[..SERVICE.message_len(input).unwrap_or(WHOLE).min(input.len())];
        let [whole, cut] =
            [WHOLE, piece_len(input)].map(|len| answer_in(&reply_to(hello, len, None), None));
        assert_eq!(whole, cut);
        assert!(whole.is_none_or(|terms| Welcome::decode(&terms).is_ok()));
    }
}
