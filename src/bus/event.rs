//! What a node receives: a peer's message, or news of the peer itself.

use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Deref;

use crate::sys::block::Block;
use crate::text::quoted;

/// Names that begin with this are the library's.
pub const RESERVED_PREFIX: &[u8; 7] = b"pcoord.";

/// Room in an event, where the C API keeps its own struct to save an allocation.
pub type Spare = MaybeUninit<[u64; 6]>;

/// The discriminants are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Message,
    Joined,
    Left,
    Lost,
}

/// All of an event but its bytes.
#[derive(Clone, Copy, Debug)]
pub struct About {
    pub kind: EventKind,
    pub sender: u32,
    /// Our events that the sender may not have received.
    pub missed: u64,
    data_len: usize,
    spare: Spare,
}

/// The data and then the name, each followed by a zero byte.
pub type Body = Block<About>;

pub struct Event(pub(super) Body);

impl Event {
    /// What a message is read into. `None` if there is no memory.
    #[inline(always)]
    pub(super) fn empty_body(sender: u32, data_len: usize, body_len: usize) -> Option<Body> {
        let (kind, spare) = (EventKind::Message, Spare::uninit());
        Block::new(About { kind, sender, missed: 0, data_len, spare }, body_len)
    }

    pub(super) fn notice(kind: EventKind, sender: u32, text: &str, missed: u64) -> Self {
        let name: &[u8] = match kind {
            EventKind::Joined => b"joined",
            EventKind::Left => b"left",
            _ => b"lost",
        };
        let bytes = [text.as_bytes(), b"\0", RESERVED_PREFIX, name, b"\0"].concat();
        let about = About { kind, sender, missed, data_len: text.len(), spare: Spare::uninit() };
        let mut body = Block::new(about, bytes.len()).expect("there is memory for a sentence");
        body.append(&bytes);
        Self(body)
    }

    /// It stays where it is when the event moves.
    #[inline(always)]
    pub fn spare(&mut self) -> &mut Spare {
        &mut self.0.value_mut().spare
    }

    /// In memory, a zero byte follows it.
    #[inline(always)]
    pub fn name(&self) -> &[u8] {
        let body = self.0.bytes();
        &body[self.data_len + 1..body.len() - 1]
    }

    /// In memory, a zero byte follows it.
    #[inline(always)]
    pub fn data(&self) -> &[u8] {
        &self.0.bytes()[..self.data_len]
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let About { kind, sender, data_len, .. } = **self;
        write!(out, "{kind:?} {} of {data_len} bytes from {sender}", quoted(self.name()))
    }
}

impl Deref for Event {
    type Target = About;

    #[inline(always)]
    fn deref(&self) -> &About {
        self.0.value()
    }
}
