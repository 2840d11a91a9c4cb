//! What the handshake carries for a channel.
//!
//! ```text
//! greeting  has_token:u8 max_message:u64   (0 leaves the limit to the trainer)
//! answer    max_message:u64
//! ```
//!
//! Over shared memory one more byte follows the answer, with the region's descriptor attached.

use super::LARGEST_MAX_MESSAGE;
use crate::net::codec::{Reader, Writer};
use crate::net::handshake::{Server, Service};
use crate::{Result, bail};

pub static SERVICE: Service = Service { magic: *b"PCch", version: 1, name: "channel" };

pub fn greet(has_token: bool, max_message: Option<usize>) -> Vec<u8> {
    let mut greeting = Vec::new();
    greeting.u8(has_token.into()).u64(max_message.unwrap_or(0) as u64);
    greeting
}

/// The trainer's side: the limit that both will keep to.
pub fn agree(greeting: &[u8], handshake: &Server, limit: usize) -> Result<usize> {
    let mut reader = Reader(greeting);
    handshake.check_token_is_shared(reader.u8()? != 0)?;
    Ok(match reader.u64()? {
        0 => limit,
        theirs => theirs.min(limit as u64) as usize,
    })
}

pub fn answer(limit: usize) -> [u8; 8] {
    (limit as u64).to_le_bytes()
}

/// The simulator's side.
pub fn read_answer(answer: &[u8], asked: Option<usize>) -> Result<usize> {
    let (limit, most) = (Reader(answer).u64()?, asked.unwrap_or(LARGEST_MAX_MESSAGE));
    if limit > most as u64 {
        bail!(Protocol, "the trainer set a limit of {limit} bytes, which is over {most}");
    }
    Ok(limit as usize)
}
