//! The frames of a channel over TCP, and a buffer that gathers them with no copy.
//!
//! Each begins `kind:u8 length:u64`. Only a message has a body; an oversize notice's length is
//! that of the message which could not be sent.

use crate::channel::link::Incoming;
use crate::net::framing::{Framing, Input, Length};
use crate::{Result, bail};

pub const HEADER_LEN: usize = 9;
const FIRST_CAPACITY: usize = 32 << 10;

const MESSAGE: u8 = 1;
const OVERSIZE: u8 = 2;
const GOODBYE: u8 = 3;

impl Incoming {
    pub fn header(self) -> [u8; HEADER_LEN] {
        let (kind, len) = match self {
            Self::Message(len) => (MESSAGE, len as u64),
            Self::Oversize(len) => (OVERSIZE, len),
            Self::Goodbye => (GOODBYE, 0),
        };
        let mut header = [kind; HEADER_LEN];
        header[1..].copy_from_slice(&len.to_le_bytes());
        header
    }
}

/// Holds one message, aligned and unmoving from `next_frame` until `release`, and a header behind it.
pub struct MessageBuffer {
    pub input: Input,
    /// The length of the message that was handed out.
    held: Option<usize>,
}

impl MessageBuffer {
    pub fn new(limit: usize) -> Self {
        let framing = Framing {
            header_len: HEADER_LEN,
            length: Length::U64At(1),
            bodiless: Some(OVERSIZE),
            largest_body: limit,
            too_long: "it announced",
        };
        Self { input: Input::new(framing, HEADER_LEN + FIRST_CAPACITY.min(limit)), held: None }
    }

    #[inline]
    fn frame_at(&self, offset: usize) -> Result<Option<Incoming>> {
        let (framing, bytes) = (self.input.framing(), &self.input.unread()[offset..]);
        let Some(len) = framing.announced(bytes) else { return Ok(None) };
        match bytes[0] {
            MESSAGE => framing.frame_len(bytes).map(|_| Some(Incoming::Message(len as usize))),
            OVERSIZE if len > framing.largest_body as u64 => Ok(Some(Incoming::Oversize(len))),
            GOODBYE if len == 0 => Ok(Some(Incoming::Goodbye)),
            kind => bail!(Protocol, "it sent a frame of kind {kind} and length {len}"),
        }
    }

    /// Whether a message has begun to arrive and is not yet whole.
    pub fn is_mid_message(&self) -> bool {
        match self.frame_at(0) {
            Ok(Some(Incoming::Message(len))) => self.input.unread().len() < HEADER_LEN + len,
            Ok(Some(Incoming::Oversize(_))) => true,
            _ => false,
        }
    }

    /// The next whole frame. A goodbye repeats.
    pub fn next_frame(&mut self) -> Result<Option<Incoming>> {
        if let Some(len) = self.held {
            return match self.frame_at(HEADER_LEN + len)? {
                Some(Incoming::Message(_) | Incoming::Oversize(_)) => {
                    bail!(Protocol, "it sent out of turn")
                }
                other => Ok(other),
            };
        }
        let frame = self.frame_at(0)?;
        match frame {
            Some(Incoming::Message(_)) if self.is_mid_message() => return Ok(None),
            Some(Incoming::Message(len)) => self.held = Some(len),
            Some(Incoming::Oversize(_)) => self.input.discard(HEADER_LEN),
            Some(Incoming::Goodbye) | None => {}
        }
        Ok(frame)
    }

    pub fn message(&self) -> &[u8] {
        self.input.body(self.held.unwrap_or(0))
    }

    pub fn release(&mut self) {
        if let Some(len) = self.held.take() {
            self.input.discard(HEADER_LEN + len);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::framing::ALIGNMENT;

    const LIMIT: usize = 100_000;

    /// Feeds the stream in pieces, and returns each frame with its body.
    fn gather(mut stream: &[u8], piece: usize) -> Result<Vec<(Incoming, Vec<u8>)>> {
        let (mut buffer, mut frames) = (MessageBuffer::new(LIMIT), Vec::new());
        loop {
            while let Some(frame) = buffer.next_frame()? {
                assert!(buffer.message().as_ptr().addr().is_multiple_of(ALIGNMENT));
                frames.push((frame, buffer.message().to_vec()));
                if frame == Incoming::Goodbye {
                    return Ok(frames);
                }
                buffer.release();
            }
            if stream.is_empty() {
                return Ok(frames);
            }
            let len = buffer.input.fill(|space| {
                let len = piece.min(space.len()).min(stream.len());
                space[..len].copy_from_slice(stream.split_off(..len).unwrap());
                Ok(len)
            })?;
            assert!(len > 0);
        }
    }

    proptest! {
        #[test]
        fn frames_survive_any_split(len in 0..=LIMIT, piece in 1usize..70_000) {
            let body: Vec<u8> = (0..len).map(|index| index as u8).collect();
            let frames = vec![
                (Incoming::Oversize(1 << 50), Vec::new()),
                (Incoming::Message(len), body),
                (Incoming::Message(0), Vec::new()),
                (Incoming::Goodbye, Vec::new()),
            ];
            let stream: Vec<u8> =
                frames.iter().flat_map(|(frame, body)| [&frame.header()[..], body].concat()).collect();
            prop_assert_eq!(gather(&stream, piece), Ok(frames));
        }

        #[test]
        fn noise_yields_no_message_over_the_limit(
            stream in prop::collection::vec(0u8..4, 0..200), piece in 1usize..40
        ) {
            let frames = gather(&stream, piece).unwrap_or_default();
            prop_assert!(frames.iter().all(|(_, body)| body.len() <= LIMIT));
        }
    }
}
