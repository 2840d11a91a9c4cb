//! What crosses a link's socket after the handshake: `kind:u8 length:u32 body`.
//!
//! A sender never has more event bytes in flight than the receiver's ring has room for, so a socket
//! is always read, and these messages pass a full queue.

use super::{LONGEST_NAME, read_names, write_names};
use crate::bus::pattern::MOST_PATTERNS;
use crate::net::codec::{Reader, Writer};
use crate::net::framing::{Framing, Length};
use crate::{Error, Kind, Result, bail};

pub const HEADER_LEN: usize = 5;
const FRAMING: Framing = Framing {
    header_len: HEADER_LEN,
    length: Length::U32At(1),
    bodiless: Some(DATA),
    largest_body: 16 + MOST_PATTERNS * (4 + LONGEST_NAME),
    too_long: "a message has",
};

const OFFER: u8 = 1;
const REFUSAL: u8 = 2;
const SUBSCRIPTIONS: u8 = 3;
const ACKNOWLEDGEMENT: u8 = 4;
const DATA: u8 = 5;
const CREDIT: u8 = 6;
const NUDGE: u8 = 7;
const LEAVING: u8 = 8;
const GOODBYE: u8 = 9;
const FAREWELL: u8 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    /// "Let us use this connection", from the caller first. A local one carries the shared memory.
    Offer,
    Refusal(Error),
    /// All that the sender subscribes to. The first of these starts the link.
    Subscriptions {
        version: u64,
        patterns: Vec<Vec<u8>>,
    },
    /// That version of the subscriptions is in force.
    Acknowledgement(u64),
    /// Over TCP: this many bytes of the ring follow.
    Data(u32),
    /// Over TCP: how many bytes and events the receiver has taken so far.
    Credit {
        tail: u64,
        taken: u64,
    },
    /// "Look at the rings again."
    Nudge,
    /// The sender takes no more events.
    Leaving,
    /// All that the sender emitted has been handed over.
    Goodbye,
    /// The answer to that, on a link that can be resumed: there a close proves nothing.
    Farewell,
}

impl Control {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Offer => out.u8(OFFER).u32(0),
            Self::Refusal(why) => {
                out.u8(REFUSAL).blob([&[why.kind as u8], why.message.as_bytes()].concat())
            }
            Self::Subscriptions { version, patterns } => {
                let mut body = version.to_le_bytes().to_vec();
                write_names(&mut body, patterns);
                out.u8(SUBSCRIPTIONS).blob(body)
            }
            Self::Acknowledgement(version) => out.u8(ACKNOWLEDGEMENT).u32(8).u64(*version),
            Self::Data(len) => out.u8(DATA).u32(*len),
            Self::Credit { tail, taken } => out.u8(CREDIT).u32(16).u64(*tail).u64(*taken),
            Self::Nudge => out.u8(NUDGE).u32(0),
            Self::Leaving => out.u8(LEAVING).u32(0),
            Self::Goodbye => out.u8(GOODBYE).u32(0),
            Self::Farewell => out.u8(FAREWELL).u32(0),
        };
    }
}

/// The message that `input` begins and its length, or `None` while it is incomplete.
/// The bytes that `Data` announces are left to the caller.
pub fn parse(input: &[u8]) -> Result<Option<(Control, usize)>> {
    let Some(len) = FRAMING.announced(input) else { return Ok(None) };
    let kind @ OFFER..=FAREWELL = input[0] else {
        bail!(Protocol, "a message has the unknown kind {}", input[0]);
    };
    let Some(frame) = FRAMING.frame(input)? else { return Ok(None) };
    let mut body = Reader(&frame[HEADER_LEN..]);
    let control = match kind {
        OFFER => Control::Offer,
        REFUSAL => {
            let kind = Kind::from_repr(body.u8()?.into()).unwrap_or(Kind::Refused);
            Control::Refusal(kind.error(crate::text::printable(body.rest())))
        }
        SUBSCRIPTIONS => Control::Subscriptions {
            version: body.u64()?,
            patterns: read_names(&mut body, MOST_PATTERNS)?,
        },
        ACKNOWLEDGEMENT => Control::Acknowledgement(body.u64()?),
        DATA => Control::Data(len as u32),
        CREDIT => Control::Credit { tail: body.u64()?, taken: body.u64()? },
        NUDGE => Control::Nudge,
        LEAVING => Control::Leaving,
        GOODBYE => Control::Goodbye,
        _ => Control::Farewell,
    };
    Ok(Some((control, frame.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_round_trips_and_no_prefix_of_one_parses() {
        for control in [
            Control::Offer,
            Control::Refusal(Kind::Limit.error("full")),
            Control::Subscriptions { version: 3, patterns: vec![vec![b'x'; 255]; MOST_PATTERNS] },
            Control::Acknowledgement(3),
            Control::Data(77),
            Control::Credit { tail: 9, taken: 1 },
            Control::Nudge,
            Control::Leaving,
            Control::Goodbye,
            Control::Farewell,
        ] {
            let mut bytes = Vec::new();
            control.encode(&mut bytes);
            assert!((0..bytes.len()).all(|len| parse(&bytes[..len]) == Ok(None)));
            assert_eq!(parse(&bytes), Ok(Some((control, bytes.len()))));
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_its_body_comes() {
        assert_eq!(parse(b"\x03\xff\xff\xff\xff").unwrap_err().kind, Kind::Protocol);
    }
}
