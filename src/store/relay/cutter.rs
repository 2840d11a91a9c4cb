//! Follows the messages in one direction of a connection, without keeping the large ones.

use bytes::Bytes;

use crate::store::wire::native::{SERVICE, frame_len};

pub enum Cut {
    /// A handshake message or a frame: all of a small one, or the beginning of a large one.
    Start {
        bytes: Bytes,
        is_whole: bool,
    },
    Rest(Bytes),
}

pub struct Cutter {
    small: usize,
    /// A start that is not complete yet.
    partial: Vec<u8>,
    /// Of the latest message, the bytes that have been cut and those still to come.
    pub passed: usize,
    left: usize,
}

/// No frame is so long that its length reads as the magic.
fn message_len(start: &[u8]) -> Option<usize> {
    match start.starts_with(&SERVICE.magic) {
        true => Some(SERVICE.message_len(start).unwrap_or(usize::MAX)),
        false => frame_len(start),
    }
}

impl Cutter {
    pub fn new(small: usize) -> Self {
        Self { small, partial: Vec::new(), passed: 0, left: 0 }
    }

    /// Whether a message of our own may follow what has been cut.
    pub fn is_between_messages(&self) -> bool {
        self.left == 0
    }

    /// Takes from the front of `input`. `None` once that is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Option<Cut> {
        if self.left > 0 {
            let rest = input.split_to(self.left.min(input.len()));
            (self.passed, self.left) = (self.passed + rest.len(), self.left - rest.len());
            return (!rest.is_empty()).then_some(Cut::Rest(rest));
        }
        let needed =
            |start: &[u8]| message_len(start).map_or(start.len() + 1, |it| it.min(self.small));
        let bytes = if self.partial.is_empty() && needed(input) <= input.len() {
            input.split_to(needed(input))
        } else {
            while let missing @ 1.. = needed(&self.partial) - self.partial.len() {
                if input.is_empty() {
                    return None;
                }
                self.partial.extend_from_slice(&input.split_to(missing.min(input.len())));
            }
            std::mem::take(&mut self.partial).into()
        };
        (self.passed, self.left) = (bytes.len(), message_len(&bytes)? - bytes.len());
        Some(Cut::Start { bytes, is_whole: self.left == 0 })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Kind;
    use crate::net::codec::Writer;

    proptest! {
        #[test]
        fn messages_are_found_whatever_the_reads(
            lens in prop::collection::vec(0..200usize, 0..20), read in 1..300usize
        ) {
            let frames = lens.iter().map(|&len| Vec::new().blob(vec![len as u8; len]).clone());
            let messages: Vec<_> =
                [SERVICE.refusal(&Kind::Refused.error("no"))].into_iter().chain(frames).collect();
            let (mut cutter, mut seen) = (Cutter::new(64), Vec::<Vec<u8>>::new());
            for mut input in messages.concat().chunks(read).map(Bytes::copy_from_slice) {
                while let Some(cut) = cutter.next(&mut input) {
                    match cut {
                        Cut::Start { bytes, is_whole } => {
                            prop_assert_eq!(is_whole, messages[seen.len()].len() <= 64);
                            seen.push(bytes.into());
                        }
                        Cut::Rest(bytes) => seen.last_mut().unwrap().extend(bytes),
                    }
                }
            }
            prop_assert_eq!(seen, messages);
        }
    }
}
