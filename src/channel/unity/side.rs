//! Side channels: records of `uuid[16] length:i32 payload`, little-endian, beside each step.

use bytes::Bytes;
use uuid::{Uuid, fmt::Hyphenated, uuid};

use crate::net::codec::{Reader, Writer};
use crate::text::quoted;
use crate::{Kind, Result, bail};

const ENGINE_SETTINGS: Uuid = uuid!("e951342c-4f7e-11ea-b238-784f4387d1f7");
const ENVIRONMENT_PARAMETERS: Uuid = uuid!("534c891e-810f-11ea-a9d0-822485860400");
const SETTING_TIME_SCALE: u32 = 2;
const PARAMETER_FLOAT: u32 = 0;
/// Unity's gRPC client takes 4 MiB in a reply, and the actions need room too.
pub const MOST_QUEUED_BYTES: usize = 3 << 20;
const RECORD_HEADER_LEN: usize = 20;

pub fn parse_uuid(text: &str) -> Result<Uuid> {
    text.parse().map(Hyphenated::into_uuid).map_err(|_| {
        Kind::Invalid.error(format!("uuid {} is not of the form {ENGINE_SETTINGS}", quoted(text)))
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SideMessage {
    pub channel: Uuid,
    pub payload: Bytes,
}

impl SideMessage {
    pub fn time_scale(scale: f32) -> Result<Self> {
        if !(scale.is_finite() && scale > 0.0) {
            bail!(Invalid, "scale is {scale}; it must be above 0");
        }
        let mut payload = Vec::new();
        payload.u32(SETTING_TIME_SCALE).u32(scale.to_bits());
        Ok(Self { channel: ENGINE_SETTINGS, payload: payload.into() })
    }

    pub fn parameter(key: &str, value: f32) -> Result<Self> {
        if !key.is_ascii() {
            bail!(Invalid, "key {} is not ASCII, which is how Unity reads it", quoted(key));
        }
        if value.is_nan() {
            bail!(Invalid, "value is NaN");
        }
        check_room(0, key.len())?;
        let mut payload = Vec::new();
        payload.blob(key).u32(PARAMETER_FLOAT).u32(value.to_bits());
        Ok(Self { channel: ENVIRONMENT_PARAMETERS, payload: payload.into() })
    }
}

fn check_room(queued: usize, len: usize) -> Result<()> {
    let total = len.saturating_add(queued + RECORD_HEADER_LEN);
    if total > MOST_QUEUED_BYTES {
        bail!(
            Limit,
            "{total} side-channel bytes are due in one step; the limit is {MOST_QUEUED_BYTES}"
        );
    }
    Ok(())
}

pub fn append(records: &mut Vec<u8>, channel: Uuid, payload: &[u8]) -> Result<()> {
    check_room(records.len(), payload.len())?;
    records.raw(&channel.to_bytes_le()).blob(payload);
    Ok(())
}

pub fn parse(records: &Bytes) -> Result<Vec<SideMessage>> {
    let (mut reader, mut messages) = (Reader(records), Vec::new());
    while !reader.0.is_empty() {
        let record = reader.array().and_then(|uuid| Ok((uuid, reader.blob()?)));
        let (uuid, payload) = record.map_err(|error| error.context("in a side channel"))?;
        let channel = Uuid::from_bytes_le(uuid);
        messages.push(SideMessage { channel, payload: records.slice_ref(payload) });
    }
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_has_3_mib_of_records() {
        let (mut records, payload) = (Vec::new(), vec![7; (3 << 20) - RECORD_HEADER_LEN + 1]);
        assert_eq!(append(&mut records, ENGINE_SETTINGS, &payload).unwrap_err().kind, Kind::Limit);
        append(&mut records, ENGINE_SETTINGS, &payload[1..]).unwrap();
        assert!(parse(&records.into()).unwrap()[0].payload == payload[1..]);
    }

    #[test]
    fn records_round_trip_and_a_cut_one_is_refused() {
        let channel = parse_uuid("A1D8F7B7-cec8-50f9-b78b-d3e165a78520").unwrap();
        assert_eq!(channel.to_string(), "a1d8f7b7-cec8-50f9-b78b-d3e165a78520");
        let mut records = Vec::new();
        append(&mut records, channel, b"").unwrap();
        append(&mut records, ENGINE_SETTINGS, b"abc").unwrap();
        let records = Bytes::from(records);
        let expected = [(channel, ""), (ENGINE_SETTINGS, "abc")]
            .map(|(channel, text)| SideMessage { channel, payload: text.into() });
        assert_eq!(parse(&records).unwrap(), expected);
        assert_eq!(parse(&records.slice(..42)).unwrap_err().kind, Kind::Protocol);
    }

    #[test]
    fn only_the_usual_spelling_is_a_uuid() {
        let bare = "e951342c4f7e11eab238784f4387d1f7";
        for text in ["", "{é}", bare, "+951342c-4f7e-11ea-b238-784f4387d1f7"] {
            assert_eq!(parse_uuid(text).unwrap_err().kind, Kind::Invalid);
        }
    }
}
