//! The channel's greeting and answer, and its frames over TCP.

use super::{WHOLE, accepted, piece_len};
use crate::channel::greeting;
use crate::channel::link::Incoming;
use crate::channel::tcp::frame::{HEADER_LEN, MessageBuffer};
use crate::net::Token;
use crate::net::framing::ALIGNMENT;
use crate::net::handshake::Server;

pub fn run(input: &[u8]) {
    // The larger limit makes the buffer grow.
    for limit in [40, 100_000] {
        let handshake = Server::new(&greeting::SERVICE, Token::new("t").filter(|_| limit > 40));
        if let Some(agreed) = accepted(greeting::agree(input, &handshake, limit)) {
            assert!((1..=limit).contains(&agreed));
            assert_eq!(greeting::read_answer(&greeting::answer(agreed), Some(limit)), Ok(agreed));
        }
        assert!(accepted(greeting::read_answer(input, Some(limit))).is_none_or(|it| it <= limit));

        let [whole, cut] = [WHOLE, piece_len(input)].map(|len| gather(input, len, limit));
        assert!(input.starts_with(&whole));
        assert_eq!(whole, cut);
    }
}

/// Returns the frames that came out, encoded again.
fn gather(mut stream: &[u8], piece_len: usize, limit: usize) -> Vec<u8> {
    let (mut buffer, mut received) = (MessageBuffer::new(limit), Vec::new());
    loop {
        let Some(frame) = accepted(buffer.next_frame()) else { return received };
        if let Some(frame) = frame {
            let message = buffer.message();
            assert!(message.len() <= limit && message.as_ptr().addr().is_multiple_of(ALIGNMENT));
            received.extend([&frame.header(), message].concat());
            match frame {
                Incoming::Goodbye => return received,
                // While a message is held, only a goodbye may follow it.
                Incoming::Message(_) => {
                    assert!(matches!(
                        buffer.next_frame(),
                        Ok(None | Some(Incoming::Goodbye)) | Err(_)
                    ));
                }
                Incoming::Oversize(len) => assert!(len > limit as u64),
            }
            buffer.release();
        } else if stream.is_empty() {
            return received;
        } else {
            let len = buffer.input.fill(|space| {
                assert!(space.len() <= limit + 2 * HEADER_LEN + ALIGNMENT);
                let len = piece_len.min(space.len()).min(stream.len());
                space[..len].copy_from_slice(stream.split_off(..len).unwrap());
                Ok(len)
            });
            assert!(len.unwrap() > 0);
        }
    }
}
