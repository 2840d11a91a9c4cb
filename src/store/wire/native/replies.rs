//! Frames from the server to a client.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{FRAMING, LENGTH_LEN, NO_ID};
use crate::net::Output;
use crate::net::codec::{Reader, Writer};
use crate::net::framing::{Frame, Input};
use crate::store::change::{Change, ChangeKind};
use crate::store::request::Reply;
use crate::sys::allocate;
use crate::text::{malformed, printable};
use crate::{Error, Kind, Result};

mod tag {
    pub const DONE: u8 = 0;
    pub const NUMBER: u8 = 1;
    pub const VALUE: u8 = 2;
    pub const VALUES: u8 = 3;
    pub const SWAP: u8 = 4;
    pub const GROUP: u8 = 5;
    pub const EVENTS: u8 = 6;
    pub const STATUS: u8 = 7;
    pub const CHANGES: u8 = 8;
    pub const ERROR: u8 = 128;
    pub const FAREWELL: u8 = 129;
}

/// The length of a value that is missing.
const MISSING: u32 = u32::MAX;

/// `len` counts the fields, which the caller writes next.
fn begin(out: &mut Output, id: u32, tag: u8, len: usize) -> &mut Output {
    out.u32((size_of::<u32>() + 1 + len) as u32).u32(id).u8(tag)
}

fn optional_len(value: &Option<Bytes>) -> usize {
    size_of::<u32>() + value.as_ref().map_or(0, Bytes::len)
}

fn put_optional<'o>(out: &'o mut Output, value: &Option<Bytes>) -> &'o mut Output {
    match value {
        Some(value) => out.u32(value.len() as u32).shared(value),
        None => out.u32(MISSING),
    }
}

/// Its kind, its offset and two lengths come with its bytes.
fn change_len(change: &Change) -> usize {
    1 + 3 * size_of::<u32>() + change.key.len() + change.value.len()
}

fn put_change<'o>(out: &'o mut Output, change: &Change) -> &'o mut Output {
    let Change { kind, key, value, offset } = change;
    out.u8(*kind as u8).u32(*offset).blob(key).u32(value.len() as u32).shared(value)
}

fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("plain structs serialise").into()
}

fn put_error<'o>(out: &'o mut Output, id: u32, tag: u8, error: &Error) -> &'o mut Output {
    begin(out, id, tag, 1 + error.message.len()).u8(error.kind as u8).raw(error.message.as_bytes())
}

pub fn encode(out: &mut Output, id: u32, outcome: &Result<Reply>) {
    match outcome {
        Ok(Reply::Done) => begin(out, id, tag::DONE, 0),
        Ok(Reply::Number(number)) => begin(out, id, tag::NUMBER, 8).i64(*number),
        Ok(Reply::Value(value)) => begin(out, id, tag::VALUE, value.len()).shared(value),
        Ok(Reply::Values(values)) => {
            if let Err(error) = out.reserve_for(values.iter().flatten()) {
                return encode(out, id, &Err(error));
            }
            let len = values.iter().map(optional_len).sum();
            values.iter().fold(begin(out, id, tag::VALUES, len), put_optional)
        }
        Ok(Reply::Swap { swapped, held }) => {
            let out = begin(out, id, tag::SWAP, 1 + optional_len(held));
            put_optional(out.u8((*swapped).into()), held)
        }
        Ok(Reply::Group { id: group, rank, size }) => {
            begin(out, id, tag::GROUP, 12).u32(*group).u32(*rank).u32(*size)
        }
        Ok(Reply::Events { events, next }) => {
            let events = json(events);
            begin(out, id, tag::EVENTS, 8 + events.len()).u64(*next).shared(&events)
        }
        Ok(Reply::Status(status)) => {
            let status = json(status);
            begin(out, id, tag::STATUS, status.len()).shared(&status)
        }
        Ok(Reply::Changes(changes)) => {
            let len = changes.iter().map(change_len).sum();
            changes.iter().fold(begin(out, id, tag::CHANGES, len), put_change)
        }
        Ok(Reply::Listing { encoded, .. }) => {
            begin(out, id, tag::VALUES, encoded.len()).shared(encoded)
        }
        Ok(Reply::StatusJson(status)) => begin(out, id, tag::STATUS, status.len()).shared(status),
        Err(error) => put_error(out, id, tag::ERROR, error),
    };
}

/// The server's last frame on a connection.
pub fn encode_farewell(out: &mut Output, why: &Error) {
    put_error(out, NO_ID, tag::FAREWELL, why);
}

/// A call's id and outcome. The outer error ends the connection: a farewell, or a malformed frame.
/// `keep` turns a part of the frame into a value.
pub fn decode(frame: &[u8], keep: impl Fn(&[u8]) -> Bytes) -> Result<(u32, Result<Reply>)> {
    let mut f = Reader(frame);
    f.take(LENGTH_LEN)?;
    let id = f.u32()?;
    let optional = |f: &mut Reader<'_>| match f.u32()? {
        MISSING => Ok(None),
        len => f.take(len as usize).map(|value| Some(keep(value))),
    };
    let reply = match f.u8()? {
        tag::DONE => Reply::Done,
        tag::NUMBER => Reply::Number(f.i64()?),
        tag::VALUE => Reply::Value(keep(f.rest())),
        tag::VALUES => {
            let mut values = Vec::new();
            while !f.0.is_empty() {
                allocate::grow(&mut values, 1)?;
                values.push(optional(&mut f)?);
            }
            Reply::Values(values)
        }
        tag::SWAP => Reply::Swap { swapped: f.u8()? != 0, held: optional(&mut f)? },
        tag::GROUP => Reply::Group { id: f.u32()?, rank: f.u32()?, size: f.u32()? },
        tag::EVENTS => Reply::Events { next: f.u64()?, events: take_json(&mut f)? },
        tag::STATUS => Reply::Status(take_json(&mut f)?),
        tag::CHANGES => {
            let mut changes = Vec::new();
            while !f.0.is_empty() {
                // A kind from a later release is a change that this one cannot report.
                let kind = ChangeKind::from_repr(f.u8()?).unwrap_or(ChangeKind::Missed);
                let (offset, key, value) = (f.u32()?, keep(f.blob()?), keep(f.blob()?));
                allocate::grow(&mut changes, 1)?;
                changes.push(Change { kind, key, value, offset });
            }
            Reply::Changes(changes)
        }
        tag::ERROR => return Ok((id, Err(take_error(&mut f)?))),
        tag::FAREWELL => return Err(take_error(&mut f)?),
        // A later release may send news unasked, which no call waits for.
        tag => {
            let why = format!("the store sent a reply of the unknown kind {tag}");
            return Ok((id, Err(Kind::Protocol.error(why))));
        }
    };
    Ok((id, Ok(reply)))
}

fn take_json<T: DeserializeOwned>(fields: &mut Reader<'_>) -> Result<T> {
    serde_json::from_slice(fields.rest()).map_err(|cause| {
        Kind::Protocol.error(format!("the store sent {}", malformed("report", &cause)))
    })
}

fn take_error(fields: &mut Reader<'_>) -> Result<Error> {
    let kind = Kind::from_repr(fields.u8()?.into()).unwrap_or(Kind::Protocol);
    Ok(kind.error(printable(fields.rest())))
}

/// An outcome as it reaches a client.
#[cfg(test)]
pub fn received(outcome: Result<Reply>) -> Result<Reply> {
    let mut out = Output::default();
    encode(&mut out, 1, &outcome);
    decode(&out.take(), Bytes::copy_from_slice)?.1
}

/// A client's buffer for the server's stream.
pub fn input() -> Input {
    Input::new(FRAMING, 2048)
}

/// Call it until `None` after each `receive`. An error ends the connection.
#[inline]
pub fn next(input: &mut Input) -> Option<Result<(u32, Result<Reply>)>> {
    Some(input.next_frame().transpose()?.and_then(|frame| match frame {
        Frame::Small(frame) => decode(frame, Bytes::copy_from_slice),
        Frame::Large(frame) => decode(&frame, |value| frame.slice_ref(value)),
    }))
}
