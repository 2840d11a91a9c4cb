//! Takes colour and cursor codes out of text that is not going to a terminal.

use std::borrow::Cow;

const ESCAPE: u8 = 0x1b;
/// What goes on for longer than this is not a code.
const LONGEST_CODE: usize = 64;

/// For one stream, in which a code may be split between reads.
#[derive(Default)]
pub struct ColourFilter {
    /// What may be the start of a code.
    pending: Vec<u8>,
    /// The stream has had a zero byte, so it is data and not text, and nothing is taken out.
    is_binary: bool,
}

impl ColourFilter {
    pub fn pass<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.is_binary = self.is_binary || bytes.contains(&0);
        if self.pending.is_empty() && (self.is_binary || !bytes.contains(&ESCAPE)) {
            return bytes.into();
        }
        let mut plain = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            match (self.pending.len(), byte) {
                (1, b'[') | (2..LONGEST_CODE, 0x20..=0x3f) if !self.is_binary => {
                    self.pending.push(byte)
                }
                (2.., 0x40..=0x7e) if !self.is_binary => self.pending.clear(),
                _ => {
                    plain.append(&mut self.pending);
                    let starts_code = byte == ESCAPE && !self.is_binary;
                    if starts_code { &mut self.pending } else { &mut plain }.push(byte);
                }
            }
        }
        plain.into()
    }

    /// What is left at the end of the stream.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(text: &[u8], piece: usize) -> Vec<u8> {
        let mut filter = ColourFilter::default();
        let plain: Vec<u8> = text.chunks(piece).flat_map(|it| filter.pass(it).to_vec()).collect();
        [plain, filter.finish()].concat()
    }

    #[test]
    fn codes_go_however_they_are_split_and_all_else_stays() {
        let text = b"\x1b[01;31m\x1b[Kloss\x1b[m \xe9\x1b\x1b[?25l1%\r\x1b[\n\x1b[3";
        for piece in 1..=text.len() {
            assert_eq!(filtered(text, piece), b"loss \xe9\x1b1%\r\x1b[\n\x1b[3");
        }
    }

    #[test]
    fn data_and_endless_codes_pass_unchanged() {
        for text in [b"\0\x1b[31m".to_vec(), [&b"\x1b["[..], &[b'1'; 200], b"m"].concat()] {
            assert_eq!(filtered(&text, 3), text);
        }
    }
}
