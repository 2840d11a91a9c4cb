//! How the two sides post, read, sleep and wake, with no lock. `model` runs it under loom.
//!
//! A sender writes and then reads `asleep`; a sleeper writes `asleep` and then reads. One of the two
//! must see the other.

use std::sync::atomic::Ordering;

use super::region::{self, ASLEEP, GOODBYE, GOODBYE_WORD, OVERSIZE, POST, Side};
use crate::Result;
use crate::channel::link::{Incoming, Role, hung_up};
use crate::sys::atomics::Atomic;
use crate::sys::memory::Mapping;

/// Of every access: anything weaker lets both sides miss each other.
const ORDER: Ordering = Ordering::SeqCst;

/// The region's words, by offset.
pub trait Words {
    fn word(&self, offset: usize) -> &impl Atomic<u32>;
    fn long_word(&self, offset: usize) -> &impl Atomic<u64>;
}

impl Words for Mapping {
    #[inline]
    fn word(&self, offset: usize) -> &impl Atomic<u32> {
        self.u32_at(offset)
    }

    #[inline]
    fn long_word(&self, offset: usize) -> &impl Atomic<u64> {
        self.u64_at(offset)
    }
}

/// One side's view of both mailboxes. A method that returns true asks for the peer to be woken.
pub struct Mailbox {
    pub ours: Side,
    pub theirs: Side,
    limit: usize,
    sent: u32,
    received: u32,
    /// The socket has ended.
    pub hung_up: bool,
}

impl Mailbox {
    pub fn new(role: Role, limit: usize) -> Self {
        let (ours, theirs) = region::sides(role, limit);
        Self { ours, theirs, limit, sent: 0, received: 0, hung_up: false }
    }

    /// Hands over the message that has been written.
    #[inline]
    #[must_use]
    pub fn post(&mut self, words: &impl Words, len: usize) -> bool {
        self.sent = region::next_count(self.sent);
        words.long_word(self.ours.words + POST).store(region::post(self.sent, len), ORDER);
        self.take_sleeper(words)
    }

    #[must_use]
    pub fn announce_oversize(&self, words: &impl Words, len: usize) -> bool {
        words.long_word(self.ours.words + OVERSIZE).store(len as u64, ORDER);
        self.take_sleeper(words)
    }

    /// Hang up afterwards, which wakes the peer.
    pub fn say_goodbye(&self, words: &impl Words) {
        words.word(self.ours.words + GOODBYE).store(GOODBYE_WORD, ORDER);
    }

    #[inline]
    fn take_sleeper(&self, words: &impl Words) -> bool {
        let asleep = words.word(self.theirs.words + ASLEEP);
        asleep.load(ORDER) != 0 && asleep.swap(0, ORDER) != 0
    }

    #[inline]
    pub fn read(&mut self, words: &impl Words) -> Result<Option<Incoming>> {
        let theirs = self.theirs.words;
        // In the reverse of the order of writing, so that nothing earlier is missed.
        let goodbye = region::read_goodbye(words.word(theirs + GOODBYE).load(ORDER))?;
        let post = words.long_word(theirs + POST).load(ORDER);
        let oversize = words.long_word(theirs + OVERSIZE);
        if let Some(len) = region::read_oversize(oversize.load(ORDER), self.limit)? {
            oversize.store(0, ORDER);
            return Ok(Some(Incoming::Oversize(len)));
        }
        if let Some(len) = region::read_post(post, self.received, self.limit)? {
            self.received = region::next_count(self.received);
            return Ok(Some(Incoming::Message(len)));
        }
        if self.hung_up && !goodbye {
            Err(hung_up())
        } else {
            Ok(goodbye.then_some(Incoming::Goodbye))
        }
    }

    /// Only a hint that `read` has a message.
    #[inline(always)]
    pub fn is_posted(&self, words: &impl Words) -> bool {
        let post = words.long_word(self.theirs.words + POST).load(Ordering::Relaxed);
        region::count_of(post) != self.received
    }

    /// Set it, `read`, and only then sleep: the peer wakes us for whatever that missed.
    pub fn set_asleep(&self, words: &impl Words, asleep: bool) {
        words.word(self.ours.words + ASLEEP).store(asleep.into(), ORDER);
    }
}
