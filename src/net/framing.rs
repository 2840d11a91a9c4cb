//! Cutting a stream into frames whose header gives the length of their body.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use bytes::Bytes;

use super::stream;
use crate::error::describe;
use crate::sys::allocate;
use crate::{Kind, Result, bail};

/// Of the body of a frame at the front of an [`Input`].
pub const ALIGNMENT: usize = 64;

/// Where a header holds the little-endian length of its body.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    U32At(usize),
    U64At(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub header_len: usize,
    pub length: Length,
    /// A header that begins with this byte has no body, whatever its length says.
    pub bodiless: Option<u8>,
    pub largest_body: usize,
    /// Goes before the length in the error for a longer body: "a message has".
    pub too_long: &'static str,
}

impl Framing {
    /// The length in the header that `input` begins, once that is whole. It is not checked.
    #[inline(always)]
    pub fn announced(&self, input: &[u8]) -> Option<u64> {
        let header = input.get(..self.header_len)?;
        Some(match self.length {
            Length::U32At(at) => u32::from_le_bytes(*header[at..].first_chunk()?).into(),
            Length::U64At(at) => u64::from_le_bytes(*header[at..].first_chunk()?),
        })
    }

    /// The whole length of the frame that `input` begins, once that is known.
    #[inline(always)]
    pub fn frame_len(&self, input: &[u8]) -> Result<Option<usize>> {
        let Self { header_len, bodiless, largest_body, too_long, .. } = *self;
        match self.announced(input) {
            None => Ok(None),
            Some(_) if bodiless == Some(input[0]) => Ok(Some(header_len)),
            Some(len) if len <= largest_body as u64 => Ok(Some(header_len + len as usize)),
            Some(len) => bail!(Protocol, "{too_long} {len} bytes; the limit is {largest_body}"),
        }
    }

    /// The frame that `input` begins, header and all, once it is whole.
    #[inline(always)]
    pub fn frame<'a>(&self, input: &'a [u8]) -> Result<Option<&'a [u8]>> {
        Ok(self.frame_len(input)?.and_then(|len| input.get(..len)))
    }
}

/// A frame that has left its [`Input`], header and all.
pub enum Frame<'a> {
    Small(&'a [u8]),
    /// It took the buffer with it, so its parts can be kept with no copy.
    Large(Bytes),
}

impl std::ops::Deref for Frame<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Small(frame) => frame,
            Self::Large(frame) => frame,
        }
    }
}

/// Gathers frames. A large one is received straight into its place.
pub struct Input {
    framing: Framing,
    /// The least room, and the length of the longest small frame.
    small: usize,
    /// The room, then space for one more header.
    bytes: Vec<u8>,
    room: usize,
    /// Where the room begins; `start..end` is unread.
    front: usize,
    start: usize,
    end: usize,
}

impl Input {
    /// Allocates nothing yet. `small` must hold a header.
    pub fn new(framing: Framing, small: usize) -> Self {
        Self { framing, small, bytes: Vec::new(), room: 0, front: 0, start: 0, end: 0 }
    }

    #[inline]
    pub fn framing(&self) -> &Framing {
        &self.framing
    }

    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The first `len` bytes behind the header of a frame that has come.
    #[inline]
    pub fn body(&self, len: usize) -> &[u8] {
        &self.bytes[self.start + self.framing.header_len..][..len]
    }

    /// One `recv`, which never waits; returns how many bytes came. The end of the stream is
    /// `PeerLost`, with the text `closed`.
    #[inline]
    pub fn receive(&mut self, socket: impl AsFd, closed: &str) -> Result<usize> {
        self.receive_or_end(socket)?.ok_or_else(|| Kind::PeerLost.error(closed))
    }

    /// The same, with `None` for the end of the stream.
    #[inline]
    pub fn receive_or_end(&mut self, socket: impl AsFd) -> Result<Option<usize>> {
        self.receive_by(|space| stream::recv(socket, space))
    }

    /// The same, with another `recv`.
    #[inline]
    pub fn receive_by(
        &mut self,
        recv: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> Result<Option<usize>> {
        let mut is_open = true;
        let len = self.fill(|space| match recv(space) {
            Ok(len) => {
                is_open = len > 0;
                Ok(len)
            }
            Err(cause) => match cause.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(0),
                _ => bail!(PeerLost, "{}", describe(&cause)),
            },
        })?;
        Ok(is_open.then_some(len))
    }

    /// Lets `read` add bytes, unless whole frames fill the buffer. A whole frame is never moved.
    #[inline]
    pub fn fill(&mut self, read: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
        let stop = match self.framing.frame_len(self.unread())? {
            Some(len) if len <= self.end - self.start => self.bytes.len(),
            len => {
                // Nothing is read behind a large frame, which can then take the buffer.
                let large = len.filter(|len| *len > self.small);
                self.make_room(large.unwrap_or(self.small))?;
                self.front + large.unwrap_or(self.room)
            }
        };
        let len = if self.end < stop { read(&mut self.bytes[self.end..stop])? } else { 0 };
        self.end += len;
        Ok(len)
    }

    #[inline]
    fn make_room(&mut self, len: usize) -> Result<()> {
        self.discard(0);
        if len > self.room { self.grow(len) } else { Ok(()) }
    }

    fn grow(&mut self, len: usize) -> Result<()> {
        let Framing { header_len, largest_body, .. } = self.framing;
        let room = len.max((2 * self.room).min(header_len + largest_body));
        let mut bytes = allocate::zeroed(room + header_len + ALIGNMENT)?;
        let front = bytes.as_ptr().wrapping_add(header_len).align_offset(ALIGNMENT);
        let end = front + self.end - self.start;
        bytes[front..end].copy_from_slice(self.unread());
        *self = Self { bytes, room, front, start: front, end, ..*self };
        Ok(())
    }

    /// For a reader that uses frames in place: drops `len` bytes, and moves the rest to the front.
    #[inline]
    pub fn discard(&mut self, len: usize) {
        let rest = self.start + len..self.end;
        (self.start, self.end) = (self.front, self.front + rest.len());
        if !rest.is_empty() && rest.start != self.front {
            self.bytes.copy_within(rest, self.front);
        }
    }

    /// Takes the next whole frame. Call it until `None` after each `receive`. An error repeats.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let Some(len) = self.framing.frame(self.unread())?.map(<[u8]>::len) else {
            return Ok(None);
        };
        let range = self.start..self.start + len;
        if len > self.small && range.end == self.end {
            let full = std::mem::replace(self, Self::new(self.framing, self.small));
            let frame = Bytes::from(full.bytes).slice(range);
            return Ok(Some(Frame::Large(frame)));
        }
        self.start = range.end;
        Ok(Some(Frame::Small(&self.bytes[range])))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;

    use super::*;
    use crate::net::codec::Writer;

    const FRAMING: Framing = Framing {
        header_len: 5,
        length: Length::U32At(1),
        bodiless: Some(9),
        largest_body: 300,
        too_long: "it has",
    };

    proptest! {
        #[test]
        fn frames_survive_any_split_and_a_large_one_is_not_copied(
            lens in prop::collection::vec(0..=300usize, 0..20), piece in 1u64..400
        ) {
            let mut frames: Vec<_> =
                lens.iter().map(|&len| Vec::new().u8(1).blob(vec![len as u8; len]).clone()).collect();
            frames.push(Vec::new().u8(9).u32(u32::MAX).clone());
            let (stream, mut input, mut seen) = (frames.concat(), Input::new(FRAMING, 64), vec![]);
            let mut rest = &stream[..];
            while input.fill(|space| Ok((&mut rest).take(piece).read(space).unwrap()))? > 0 {
                while let Some(frame) = input.next_frame()? {
                    prop_assert_eq!(matches!(frame, Frame::Large(_)), frame.len() > 64);
                    seen.push(frame.to_vec());
                }
            }
            prop_assert_eq!(seen, frames);
        }
    }

    #[test]
    fn a_long_frame_is_refused_by_its_header() {
        let error = FRAMING.frame(Vec::new().u8(1).u32(301)).unwrap_err();
        assert_eq!(error.message, "it has 301 bytes; the limit is 300");
    }
}
