//! One change to a key, as a watch reports it.

use bytes::Bytes;

/// The numbers are those of the C API and of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum ChangeKind {
    /// The value is the key's whole new value.
    Set,
    /// The value is what was added to a key that existed.
    Append,
    Delete,
    /// The watch fell behind, and changes are missing here. It has no key.
    Missed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub kind: ChangeKind,
    pub key: Bytes,
    pub value: Bytes,
    /// For an append, the length of the value before it.
    pub offset: u32,
}

impl Change {
    pub const MISSED: Self =
        Self { kind: ChangeKind::Missed, key: Bytes::new(), value: Bytes::new(), offset: 0 };
}
