//! The layout of the shared region, and the meaning of what a peer has written in it.
//!
//! ```text
//! 0      magic:u32 version:u32
//! 256    the simulator's mailbox      512    the trainer's mailbox
//! 4096   the simulator's message, then the trainer's, each in whole pages of 4096 bytes
//!
//! mailbox, written by its owner:  0 post:u64  8 oversize:u64  16 goodbye:u32  20 cpu:u32
//!                                 128 asleep:u32
//! ```
//!
//! A post is a count of messages in its top 24 bits and the latest one's length below. The peer
//! clears `oversize` and `asleep` when it has acted on them. No offset is ever read from the region.

use super::super::link::Role;
use crate::{Result, bail};

pub const MAGIC: u32 = u32::from_le_bytes(*b"PCch");
pub const VERSION: u32 = 1;
pub const PAGE: usize = 4096;

pub const POST: usize = 0;
pub const OVERSIZE: usize = 8;
pub const GOODBYE: usize = 16;
pub const CPU: usize = 20;
pub const ASLEEP: usize = 128;

const LENGTH_BITS: u32 = 40;
const COUNT_MASK: u32 = (1 << (64 - LENGTH_BITS)) - 1;

/// Where one side writes.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub words: usize,
    pub message: usize,
}

pub fn size(limit: usize) -> usize {
    PAGE + 2 * limit.next_multiple_of(PAGE)
}

/// Our side, then the peer's.
pub fn sides(role: Role, limit: usize) -> (Side, Side) {
    let simulator = Side { words: 256, message: PAGE };
    let trainer = Side { words: 512, message: PAGE + limit.next_multiple_of(PAGE) };
    match role {
        Role::Simulator => (simulator, trainer),
        Role::Trainer => (trainer, simulator),
    }
}

#[inline]
pub fn next_count(count: u32) -> u32 {
    count.wrapping_add(1) & COUNT_MASK
}

#[inline]
pub fn post(count: u32, len: usize) -> u64 {
    u64::from(count) << LENGTH_BITS | len as u64
}

#[inline]
pub fn count_of(post: u64) -> u32 {
    (post >> LENGTH_BITS) as u32
}

/// The length of the new message that a post announces to one who has received `received`.
#[inline]
pub fn read_post(post: u64, received: u32, limit: usize) -> Result<Option<usize>> {
    let (count, len) = (count_of(post), post & ((1 << LENGTH_BITS) - 1));
    if count == received {
        return Ok(None);
    }
    if count != next_count(received) {
        bail!(Protocol, "the shared memory is corrupt: message {count} follows {received}");
    }
    if len > limit as u64 {
        bail!(
            Protocol,
            "the shared memory is corrupt: a length of {len} is over the limit of {limit}"
        );
    }
    Ok(Some(len as usize))
}

/// The size that the peer failed to send, if any.
#[inline]
pub fn read_oversize(oversize: u64, limit: usize) -> Result<Option<u64>> {
    if (1..=limit as u64).contains(&oversize) {
        bail!(Protocol, "the shared memory is corrupt: {oversize} bytes are said to be too many");
    }
    Ok(Some(oversize).filter(|len| *len != 0))
}

/// Only this exact word is a goodbye, so that stray writes do not pass for one.
pub const GOODBYE_WORD: u32 = u32::from_le_bytes(*b"bye!");

#[inline]
pub fn read_goodbye(word: u32) -> Result<bool> {
    if word != 0 && word != GOODBYE_WORD {
        bail!(Protocol, "the shared memory is corrupt: its goodbye word is {word:#x}");
    }
    Ok(word != 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_count_wraps() {
        assert_eq!(read_post(post(next_count(COUNT_MASK), 7), COUNT_MASK, 7), Ok(Some(7)));
    }

    proptest! {
        #[test]
        fn no_post_reaches_outside_the_region(
            count in 0u32..3, len in 0u64..20_000, noise: u64, limit in 1usize..10_000
        ) {
            for word in [post(count, len as usize), noise] {
                if let Ok(Some(len)) = read_post(word, 0, limit) {
                    prop_assert!(sides(Role::Trainer, limit).0.message + len <= size(limit));
                }
            }
        }
    }
}
