//! A sample's fields after its first. A buffer holds each field's outputs back to back.

/// With the first.
pub const MAX_FIELDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The bytes for one sample; if ragged, the most.
    pub size: usize,
    /// What a task does not ask for is left out of the batch, so nobody need zero it.
    pub ragged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoreFields {
    list: [Field; MAX_FIELDS - 1],
    len: usize,
}

impl MoreFields {
    pub const NONE: Self =
        Self { list: [Field { size: 0, ragged: false }; MAX_FIELDS - 1], len: 0 };

    /// Panics if there are too many.
    pub fn new(fields: &[Field]) -> Self {
        let mut more = Self { len: fields.len(), ..Self::NONE };
        more.list[..fields.len()].copy_from_slice(fields);
        more
    }

    /// A word for each field, and then zeroes.
    pub(super) fn to_words(self) -> [u64; MAX_FIELDS - 1] {
        self.list.map(|field| (field.size as u64) << 1 | u64::from(field.ragged))
    }

    pub(super) fn from_words(words: [u64; MAX_FIELDS - 1]) -> Self {
        let list = words.map(|word| Field { size: (word >> 1) as usize, ragged: word & 1 != 0 });
        Self { list, len: list.iter().take_while(|field| field.size != 0).count() }
    }
}

impl std::ops::Deref for MoreFields {
    type Target = [Field];

    #[inline]
    fn deref(&self) -> &[Field] {
        &self.list[..self.len]
    }
}
