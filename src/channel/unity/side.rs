//! Side channels: records of `uuid[16] length:i32 payload`, little-endian, beside each step.

use std::fmt;

use bytes::Bytes;

use crate::net::codec::{Reader, Writer};
use crate::text::quoted;
use crate::{Kind, Result, bail};

const ENGINE_SETTINGS: Uuid = Uuid(0xe951342c_4f7e_11ea_b238_784f4387d1f7);
const ENVIRONMENT_PARAMETERS: Uuid = Uuid(0x534c891e_810f_11ea_a9d0_822485860400);
const SETTING_TIME_SCALE: u32 = 2;
const PARAMETER_FLOAT: u32 = 0;
/// Unity's gRPC client takes 4 MiB in a reply, and the actions need room too.
pub const MOST_QUEUED_BYTES: usize = 3 << 20;
const RECORD_HEADER_LEN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uuid(u128);

impl Uuid {
    pub fn parse(text: &str) -> Result<Self> {
        let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
        let number = u128::from_str_radix(&text.replace('-', ""), 16).ok().filter(|_| is_uuid);
        number.map(Self).ok_or_else(|| {
            Kind::Invalid
                .error(format!("uuid {} is not of the form {ENGINE_SETTINGS}", quoted(text)))
        })
    }

    /// Between big-endian order and .NET's, where the first three groups are little-endian.
    fn swap_groups(mut bytes: [u8; 16]) -> [u8; 16] {
        for group in [0..4, 4..6, 6..8] {
            bytes[group].reverse();
        }
        bytes
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", self.0);
        out.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]).join("-"))
    }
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
    records.raw(&Uuid::swap_groups(channel.0.to_be_bytes())).blob(payload);
    Ok(())
}

pub fn parse(records: &Bytes) -> Result<Vec<SideMessage>> {
    let (mut reader, mut messages) = (Reader(records), Vec::new());
    while !reader.0.is_empty() {
        let record = reader.array().and_then(|uuid| Ok((uuid, reader.blob()?)));
        let (uuid, payload) = record.map_err(|error| error.context("in a side channel"))?;
        let channel = Uuid(u128::from_be_bytes(Uuid::swap_groups(uuid)));
        messages.push(SideMessage { channel, payload: records.slice_ref(payload) });
    }
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_and_a_cut_one_is_refused() {
        let channel = Uuid::parse("A1D8F7B7-cec8-50f9-b78b-d3e165a78520").unwrap();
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
        for text in ["", "e951342c4f7e11eab238784f4387d1f7", "+951342c-4f7e-11ea-b238-784f4387d1f7"]
        {
            assert_eq!(Uuid::parse(text).unwrap_err().kind, Kind::Invalid);
        }
    }
}
