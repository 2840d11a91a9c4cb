//! gRPC's framing of a unary call: `compressed:u8 length:u32be message`.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::sys::allocate;

const PREFIX_LEN: usize = 5;
/// Protobuf cannot express more.
pub const LARGEST_MESSAGE: usize = i32::MAX as usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    Oversize(u64),
    Malformed(&'static str),
    NoMemory(crate::Error),
}

pub fn frame(message: &[u8]) -> Bytes {
    let mut framed = BytesMut::with_capacity(PREFIX_LEN + message.len());
    framed.put_u8(0);
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    framed.freeze()
}

/// Gathers the body of a request, which must be exactly one message.
pub struct Body {
    limit: usize,
    /// A body that comes in one piece is not copied.
    first: Bytes,
    joined: Vec<u8>,
}

impl Body {
    pub fn new(limit: usize) -> Self {
        Self { limit, first: Bytes::new(), joined: Vec::new() }
    }

    fn held(&self) -> &[u8] {
        if self.joined.is_empty() { &self.first } else { &self.joined }
    }

    /// The length of the whole body, once its prefix is here.
    fn expected(&self) -> Result<Option<usize>, Fault> {
        let Some([flag, len @ ..]) = self.held().first_chunk::<PREFIX_LEN>() else {
            return Ok(None);
        };
        match (flag, u32::from_be_bytes(*len) as usize) {
            (1.., _) => Err(Fault::Malformed("it compressed a message, which was not offered")),
            (_, len) if len > self.limit => Err(Fault::Oversize(len as u64)),
            (_, len) => Ok(Some(PREFIX_LEN + len)),
        }
    }

    pub fn push(&mut self, piece: Bytes) -> Result<(), Fault> {
        if self.held().is_empty() {
            self.first = piece;
        } else if !piece.is_empty() {
            let missing = self.expected()?.unwrap_or(0).saturating_sub(self.joined.len());
            allocate::grow(&mut self.joined, missing).map_err(Fault::NoMemory)?;
            self.joined.extend_from_slice(&std::mem::take(&mut self.first));
            self.joined.extend_from_slice(&piece);
        }
        if self.expected()?.is_some_and(|expected| self.held().len() > expected) {
            return Err(Fault::Malformed("it sent more than one message in a call"));
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Bytes, Fault> {
        if self.expected()? != Some(self.held().len()) {
            return Err(Fault::Malformed("it ended a call in the middle of a message"));
        }
        let mut message = if self.joined.is_empty() { self.first } else { self.joined.into() };
        message.advance(PREFIX_LEN);
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn gather(bytes: &[u8], piece: usize) -> Result<Bytes, Fault> {
        let mut body = Body::new(100);
        bytes.chunks(piece).try_for_each(|piece| body.push(Bytes::copy_from_slice(piece)))?;
        body.finish()
    }

    proptest! {
        #[test]
        fn a_message_survives_any_split(
            message in prop::collection::vec(any::<u8>(), 0..=100), piece in 1usize..120
        ) {
            prop_assert_eq!(gather(&frame(&message), piece), Ok(message.into()));
        }
    }

    #[test]
    fn a_bad_body_is_refused_by_its_prefix() {
        assert_eq!(gather(&[0, 0, 0, 0, 101], 2), Err(Fault::Oversize(101)));
        for body in [&[][..], &[0, 0], &[1, 0, 0, 0, 0], &[0, 0, 0, 0, 2, 7], &[0, 0, 0, 0, 0, 7]] {
            assert!(matches!(gather(body, 3), Err(Fault::Malformed(_))), "{body:?}");
        }
    }
}
