//! One file of tokens.

use std::ops::Range;
use std::path::{Path, PathBuf};

use memchr::memmem::Finder;

use super::file::{DataFile, Descriptors, OpenFile};
use super::formats::{self, Format, Header};
use super::megatron::Index;
use crate::sys::allocate;
use crate::{Result, bail};

/// Tokens that a search for delimiters reads at once.
const TOKENS_PER_READ: u64 = 1 << 16;

/// A token that marks documents.
#[derive(Clone, Copy, Debug)]
pub enum Delimiter {
    /// It is the last of each.
    After(u32),
    /// It is the first of each.
    Before(u32),
}

pub struct Shard {
    pub file: DataFile,
    pub header: Header,
    pub tokens: u64,
    pub index: Option<Index>,
    delimiter: Option<Delimiter>,
}

/// `data.idx` for `data.bin` and the reverse, in the same letter case.
pub fn sibling(path: &Path, from: &str, to: &str) -> Option<PathBuf> {
    let extension = path.extension()?;
    let to = if extension == from { to.to_owned() } else { to.to_ascii_uppercase() };
    extension.eq_ignore_ascii_case(from).then(|| path.with_extension(to))
}

impl Shard {
    pub fn new(
        path: &Path,
        token_size: Option<usize>,
        delimiter: Option<Delimiter>,
        descriptors: &mut Descriptors,
    ) -> Result<Self> {
        let file = DataFile::new(path, descriptors)?;
        let index = sibling(path, "bin", "idx").filter(|path| path.symlink_metadata().is_ok());
        let index = index.map(|path| Index::new(DataFile::new(&path, descriptors)?)).transpose()?;
        let header = match &index {
            Some(index) => {
                Header { format: Format::Megatron, start: 0, token_size: index.token_size }
            }
            None => formats::read_header(&file, token_size)?,
        };
        let (size, bytes) = (header.token_size, file.len - header.start);
        if let Some(given) = token_size.filter(|given| *given != size) {
            bail!(
                Invalid,
                "{file} has tokens of {size} bytes, but the token size is given as {given}"
            );
        }
        if !bytes.is_multiple_of(size as u64) {
            bail!(Invalid, "{file} is truncated: {bytes} bytes are not whole tokens of {size}");
        }
        if let Some(Delimiter::After(token) | Delimiter::Before(token)) = delimiter
            && u128::from(token) >> (8 * size) != 0
        {
            bail!(Invalid, "{file} has tokens of {size} bytes, so none is the delimiter {token}");
        }
        Ok(Self { file, header, tokens: bytes / size as u64, index, delimiter })
    }

    pub fn marks_documents(&self) -> bool {
        self.delimiter.is_some() || self.index.is_some()
    }

    pub fn count_documents(&self) -> Result<Option<u64>> {
        if self.delimiter.is_none() {
            return Ok(self.index.as_ref().map(|index| index.documents));
        }
        let (mut scratch, mut starts, mut count) = (Vec::new(), Vec::new(), self.tokens.min(1));
        let open = self.open()?;
        for first in (0..self.tokens).step_by(TOKENS_PER_READ as usize) {
            let end = self.tokens.min(first + TOKENS_PER_READ + 1);
            open.document_starts(first..end, &mut scratch, &mut starts)?;
            count += starts.len() as u64;
        }
        Ok(Some(count))
    }

    pub fn open(&self) -> Result<OpenShard<'_>> {
        Ok(OpenShard { shard: self, file: self.file.open()? })
    }
}

pub struct OpenShard<'a> {
    pub shard: &'a Shard,
    file: OpenFile<'a>,
}

impl OpenShard<'_> {
    /// These tokens as the file has them.
    #[inline(always)]
    pub fn read<'a>(&self, tokens: Range<u64>, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let Header { start, token_size, .. } = self.shard.header;
        let len = (tokens.end - tokens.start) as usize * token_size;
        if scratch.len() < len {
            *scratch = allocate::zeroed(len)?;
        }
        self.file.read(start + tokens.start * token_size as u64, &mut scratch[..len])?;
        Ok(&scratch[..len])
    }

    /// Lists the first token of each document that starts inside `tokens`, after their first.
    pub fn document_starts(
        &self,
        tokens: Range<u64>,
        scratch: &mut Vec<u8>,
        starts: &mut Vec<u64>,
    ) -> Result<()> {
        starts.clear();
        let (token, shift) = match (self.shard.delimiter, &self.shard.index) {
            (Some(Delimiter::After(token)), _) => (token, 1),
            (Some(Delimiter::Before(token)), _) => (token, 0),
            (None, Some(index)) => return index.starts(&self.shard.file, tokens, starts),
            (None, None) => return Ok(()),
        };
        let (size, pattern) = (self.shard.header.token_size, u64::from(token).to_le_bytes());
        let finder = Finder::new(&pattern[..size]);
        let (first, end) = (tokens.start + 1 - shift, tokens.end - shift);
        for first in (first..end).step_by(TOKENS_PER_READ as usize) {
            let bytes = self.read(first..end.min(first + TOKENS_PER_READ), scratch)?;
            let mut from = 0;
            while let Some(at) = finder.find(&bytes[from..]).map(|at| from + at) {
                // The same bytes may also lie across two tokens.
                starts.extend((at % size == 0).then_some(first + (at / size) as u64 + shift));
                from = (at + 1).next_multiple_of(size);
            }
        }
        Ok(())
    }
}
