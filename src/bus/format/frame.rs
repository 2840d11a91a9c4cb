//! One event in a ring: `len:u32 name_len:u8 check[3] data 0 name 0`.
//!
//! What follows the header is already in the form that C reads, so one copy delivers it.

use crate::{Result, bail};

pub const HEADER_LEN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub data_len: u32,
    pub name_len: u8,
}

impl Header {
    #[inline(always)]
    pub fn encode(self) -> [u8; HEADER_LEN] {
        let lengths = u64::from(self.data_len) | u64::from(self.name_len) << 32;
        // The check catches a stream that has lost its place, and a stray write by the host.
        let check = lengths.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        (lengths | check << 40).to_le_bytes()
    }

    /// `None` if it is garbled.
    #[inline(always)]
    pub fn decode(bytes: [u8; HEADER_LEN]) -> Option<Self> {
        let word = u64::from_le_bytes(bytes);
        let header = Self { data_len: word as u32, name_len: (word >> 32) as u8 };
        (header.encode() == bytes && header.name_len != 0).then_some(header)
    }

    pub fn parse(bytes: [u8; HEADER_LEN], max_event: usize) -> Result<Self> {
        let Some(header) = Self::decode(bytes) else {
            bail!(Protocol, "an event's header is garbled");
        };
        if header.data_len as usize > max_event {
            bail!(Protocol, "an event has {} bytes; the limit is {max_event}", header.data_len);
        }
        Ok(header)
    }

    #[inline(always)]
    pub fn body_len(self) -> usize {
        self.data_len as usize + usize::from(self.name_len) + 2
    }

    #[inline(always)]
    pub fn fits(self, body: &[u8]) -> bool {
        let Some([0, name @ .., 0]) = body.get(self.data_len as usize..) else { return false };
        // For so few bytes, a loop is faster than the call that `contains` makes.
        for byte in name {
            if *byte == 0 {
                return false;
            }
        }
        name.len() == usize::from(self.name_len)
    }
}

/// An event on its way out.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub header: [u8; HEADER_LEN],
    pub name: &'a [u8],
    pub data: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The caller has checked both lengths against their limits.
    #[inline(always)]
    pub fn new(name: &'a [u8], data: &'a [u8]) -> Self {
        let header = Header { data_len: data.len() as u32, name_len: name.len() as u8 };
        Self { header: header.encode(), name, data }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        HEADER_LEN + self.data.len() + self.name.len() + 2
    }

    #[inline(always)]
    pub fn parts(&self) -> [&[u8]; 5] {
        [&self.header, self.data, &[0], self.name, &[0]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_round_trips_and_any_flipped_header_bit_is_caught() {
        let bytes = Frame::new(b"loss", b"0.25").parts().concat();
        let (first, body) = bytes.split_first_chunk().unwrap();
        let header = Header::parse(*first, 4).unwrap();
        assert_eq!((header.body_len(), body), (10, &b"0.25\0loss\0"[..]));
        assert!(header.fits(body) && !header.fits(b"0.25\0lo\0s\0"));
        assert!(Header::parse(*first, 3).unwrap_err().message.contains("the limit is 3"));
        for bit in 0..64 {
            let flipped = (u64::from_le_bytes(*first) ^ 1 << bit).to_le_bytes();
            assert!(Header::parse(flipped, usize::MAX).is_err(), "bit {bit}");
        }
    }
}
