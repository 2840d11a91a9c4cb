//! The protocol of CuPy's `TCPStore`: on each connection, one request and one reply of fixed size.

use super::{Context, Flow, Protocol};
use crate::net::Output;
use crate::net::codec::Writer;
use crate::store::limits::within;
use crate::store::request::Reply;
use crate::store::state::{Value, Wake};
use crate::text::printable;
use crate::{Error, Kind, Result, bail};

/// Actions, each of which is also the first byte of its request.
pub const SET: u8 = 1;
pub const GET: u8 = 2;
pub const BARRIER: u8 = 3;
/// The statuses of a reply.
pub const OK: u8 = 0;
pub const FAILED: u8 = 1;

pub const BYTES_TAG: u8 = b'b';
const INTEGER_TAG: u8 = b'i';

const HEADER_LEN: usize = 8;
pub const MAX_PAYLOAD: usize = 256;
pub const FRAME_LEN: usize = HEADER_LEN + MAX_PAYLOAD;
const ACKNOWLEDGED: &[u8] = &[0];

/// An action or status, the length of the payload, and the payload padded with zeros.
pub struct Frame(pub [u8; FRAME_LEN]);

impl Frame {
    /// Cuts a payload that is too long.
    pub fn new(code: u8, payload: &[u8]) -> Self {
        let payload = &payload[..payload.len().min(MAX_PAYLOAD)];
        let mut bytes = [0; FRAME_LEN];
        bytes[0] = code;
        bytes[4..HEADER_LEN].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        bytes[HEADER_LEN..][..payload.len()].copy_from_slice(payload);
        Self(bytes)
    }

    /// `None` if this is no frame.
    pub fn code(&self) -> Option<u8> {
        (self.0[1..4] == [0; 3]).then_some(self.0[0])
    }

    /// CuPy states the full length of a payload that it has cut.
    fn stated_len(&self) -> usize {
        u32::from_le_bytes([self.0[4], self.0[5], self.0[6], self.0[7]]) as usize
    }

    pub fn payload(&self) -> &[u8] {
        &self.0[HEADER_LEN..][..self.stated_len().min(MAX_PAYLOAD)]
    }
}

/// An integer becomes decimal text. As in CuPy, an unknown tag is taken for part of the bytes.
pub fn untagged(tagged: &[u8]) -> Result<Value> {
    Ok(match tagged {
        [BYTES_TAG, bytes @ ..] => Value::copied(bytes)?,
        [INTEGER_TAG, digits @ ..] => {
            let Ok(digits) = digits.try_into() else {
                bail!(Protocol, "an integer has {} bytes, not 8", digits.len());
            };
            Value { bytes: u64::from_be_bytes(digits).to_string().into(), cupy_integer: true }
        }
        _ => Value::copied(tagged)?,
    })
}

fn tagged(value: &Value) -> Result<Vec<u8>> {
    within("the value", value.bytes.len(), MAX_PAYLOAD - 1)?;
    let text = str::from_utf8(&value.bytes).ok().filter(|_| value.cupy_integer);
    Ok(match text.and_then(|text| text.parse::<u64>().ok()) {
        Some(integer) => [&[INTEGER_TAG], &integer.to_be_bytes()[..]].concat(),
        None => [&[BYTES_TAG], &value.bytes[..]].concat(),
    })
}

pub struct Session {
    /// The server has a token, which this protocol cannot prove.
    refused: bool,
    in_barrier: bool,
}

impl Session {
    pub fn new(refused: bool) -> Self {
        Self { refused, in_barrier: false }
    }

    /// The reply's payload, or `None` if it comes later.
    fn serve(&self, request: &Frame, context: &mut Context<'_>) -> Result<Option<Vec<u8>>> {
        if self.refused {
            bail!(Refused, "this store needs a token, which CuPy's protocol cannot carry");
        }
        within("the request", request.stated_len(), MAX_PAYLOAD)?;
        let payload = request.payload();
        let mut store = context.state.foreign(context.client);
        match request.code() {
            Some(SET) => {
                let Some(end) = payload.iter().position(|&byte| byte == 0) else {
                    bail!(Protocol, "no zero byte ends the key");
                };
                store.put(&payload[..end], untagged(&payload[end + 1..])?, Wake::All)?;
                Ok(Some(ACKNOWLEDGED.to_vec()))
            }
            Some(GET) => match store.get(payload).filter(|_| !payload.contains(&0)) {
                Some(value) => tagged(value).map(Some),
                None => Err(Kind::NotFound.error(format!("'{}'", printable(payload)))),
            },
            _ => store.count_in(0).map(|()| None),
        }
    }

    fn reply(&mut self, outcome: Result<&[u8], &Error>, output: &mut Output) {
        let frame = match outcome {
            Ok(payload) => Frame::new(OK, payload),
            // Only ASCII is still text after a cut.
            Err(why) => {
                Frame::new(FAILED, why.message.replace(|c: char| !c.is_ascii(), "?").as_bytes())
            }
        };
        self.in_barrier = false;
        output.raw(&frame.0).finish();
    }
}

impl Protocol for Session {
    fn receive(&mut self, input: &[u8], context: &mut Context<'_>) -> Flow {
        if self.in_barrier || input.iter().take(4).skip(1).any(|&byte| byte != 0) {
            return Flow::Close;
        }
        let Some(&request) = input.first_chunk() else { return Flow::Incomplete };
        match self.serve(&Frame(request), context).transpose() {
            Some(outcome) => self.reply(outcome.as_deref(), context.output),
            None => self.in_barrier = true,
        }
        Flow::Consumed(FRAME_LEN)
    }

    fn answer(&mut self, _id: u32, outcome: Result<Reply>, output: &mut Output) {
        self.reply(outcome.as_ref().map(|_| ACKNOWLEDGED), output);
    }

    fn farewell(&mut self, why: &Error, output: &mut Output) {
        if self.in_barrier {
            self.reply(Err(why), output);
        }
    }
}
