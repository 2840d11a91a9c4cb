//! A server's stream, as the native client cuts it into replies.

use std::io::Write;
use std::os::unix::net::UnixStream;

use bytes::Bytes;

use super::{assert_printable, piece_len};
use crate::Result;
use crate::net::Output;
use crate::store::request::Reply;
use crate::store::wire::native::{frame_len, replies};

/// A call's id and outcome, or the end of the connection.
type Decoded = Result<(u32, Result<Reply>)>;

fn through_a_socket(stream: &[u8], piece_len: usize, count: usize) -> Vec<Decoded> {
    let (ours, mut peer) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let (mut input, mut decoded) = (replies::input(), Vec::new());
    for piece in stream.chunks(piece_len) {
        peer.write_all(piece).unwrap();
        while decoded.len() < count && input.receive(&ours, "closed").unwrap() > 0 {
            decoded.extend(std::iter::from_fn(|| replies::next(&mut input)));
        }
    }
    decoded
}

pub fn run(input: &[u8]) {
    let (mut rest, mut expected) = (input, Vec::new());
    while let Some(frame) = frame_len(rest).and_then(|len| rest.split_off(..len)) {
        expected.push(replies::decode(frame, Bytes::copy_from_slice));
    }
    for decoded in &expected {
        if let Err(error) | Ok((_, Err(error))) = decoded {
            assert_printable(&error.message);
        }
        if let Ok((id, outcome)) = decoded {
            let mut again = Output::default();
            replies::encode(&mut again, *id, outcome);
            assert_eq!(&replies::decode(&again.take(), Bytes::copy_from_slice), decoded);
        }
    }
    let whole_frames = &input[..input.len() - rest.len()];
    for piece_len in [16 << 10, piece_len(input) + input.len() / 16] {
        assert_eq!(through_a_socket(whole_frames, piece_len, expected.len()), expected);
    }
}
