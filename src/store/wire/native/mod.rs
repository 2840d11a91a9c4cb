//! The native protocol, which `docs/protocol.md` describes.

pub mod greeting;
pub mod replies;
pub mod requests;
mod session;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

pub use self::session::Session;
use crate::Result;
use crate::net::codec::{Reader, Writer};
use crate::net::framing::{Framing, Length};
use crate::net::handshake::Service;

pub const FIRST_BYTE: u8 = b'P';
pub static SERVICE: Service = Service { magic: *b"PCST", version: 1, name: "store" };

/// A frame is its length, which does not count itself, then an id, a tag and the tag's fields.
pub const LENGTH_LEN: usize = 4;
/// The limit is the client's. A server's follows from its settings.
const FRAMING: Framing = Framing {
    header_len: LENGTH_LEN,
    length: Length::U32At(0),
    bodiless: None,
    largest_body: (2 << 30) - LENGTH_LEN,
    too_long: "it sent a reply of",
};
/// Marks frames that no call waits for.
pub const NO_ID: u32 = 0;
/// A length of time with no limit.
const FOREVER: u64 = u64::MAX;

/// The abstract Unix socket on which the server bound to `address` also listens.
pub fn local_name(address: SocketAddr) -> String {
    format!("pcoord/store/{address}")
}

/// The whole length of the frame that `input` begins, once that is known.
pub fn frame_len(input: &[u8]) -> Option<usize> {
    FRAMING.announced(input).map(|len| LENGTH_LEN + len as usize)
}

pub(super) fn put_duration(out: &mut impl Writer, duration: Option<Duration>) {
    let micros = duration.and_then(|duration| duration.as_nanos().div_ceil(1000).try_into().ok());
    out.u64(micros.unwrap_or(FOREVER));
}

pub(super) fn take_duration(fields: &mut Reader<'_>) -> Result<Option<Duration>> {
    fields.u64().map(|micros| (micros != FOREVER).then(|| Duration::from_micros(micros)))
}
