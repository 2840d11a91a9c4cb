//! Megatron's `.idx`, which cuts a `.bin` into sequences and groups those into documents.
//!
//! After its header come three arrays: each sequence's tokens, each one's first byte, and each
//! document's first sequence, followed by the number of sequences. Multimodal data adds a byte for
//! each sequence.

use std::ops::Range;

use super::file::{DataFile, OpenFile, little_endian};
use crate::{Deadline, Error, Kind, Result, bail};

const MAGIC: &[u8] = b"MMIDIDX\0\0";
const HEADER: usize = 34;
/// A search reads one number from most pages, and a scan all of them.
const PAGE: u64 = 1024;

pub struct Index {
    file: DataFile,
    pub token_size: usize,
    sequences: u64,
    pub documents: u64,
}

impl Index {
    pub fn new(file: DataFile) -> Result<Self> {
        let head = file.open()?.head(HEADER)?;
        if !head.starts_with(&MAGIC[..head.len().min(MAGIC.len())]) {
            bail!(Invalid, "{file} does not start with the magic number of Megatron's index");
        }
        if head.len() < HEADER {
            file.check_len(HEADER as u128, "Megatron's header")?;
        }
        let [version, sequences, bounds] = [9, 18, 26].map(|at| little_endian(&head[at..at + 8]));
        if version != 1 {
            bail!(Invalid, "{file} is of Megatron's version {version}; the last is 1");
        }
        let token_size = match head[17] {
            1 | 2 => 1,
            3 | 8 => 2,
            4 => 4,
            5 => 8,
            code => bail!(Invalid, "{file} gives its tokens the type {code}, which is no integer"),
        };
        let len = HEADER as u128 + 12 * u128::from(sequences) + 8 * u128::from(bounds.max(1));
        if len + u128::from(sequences) != file.len.into() {
            file.check_len(len, format_args!("its header, with {sequences} sequences,"))?;
        }
        Ok(Self { file, token_size, sequences, documents: bounds.saturating_sub(1) })
    }

    /// Compares it with its data. Of each array it reads the first and the last `most` / 2 entries.
    pub fn check(&self, data: &DataFile, most: u64, deadline: Deadline) -> Result<()> {
        let file = self.file.open()?;
        let [mut lens, mut offsets, mut bounds] = self.arrays(&file);
        let ends = |len: u64| {
            (0..len.min(most / 2)).chain(len.saturating_sub(most / 2).max(most / 2)..len)
        };
        let check_time = |entry: u64| {
            if entry & 0xffff == 0xffff && deadline.expired() {
                bail!(Timeout, "{} was not checked in time", self.file);
            }
            Ok(())
        };
        let (mut next, mut end) = (0, 0);
        for sequence in ends(self.sequences) {
            check_time(sequence)?;
            let start = u128::from(offsets.get(sequence)?);
            if sequence == next && start != end {
                let why = format!("sequence {sequence} starts at byte {start}, not {end}");
                return Err(self.disagrees(data, &why));
            }
            end = start + u128::from(lens.get(sequence)?) * self.token_size as u128;
            next = sequence + 1;
        }
        data.check_len(end, format_args!("its index, {},", self.file))?;
        let mut before = 0;
        for document in ends(self.documents + 1) {
            check_time(document)?;
            let first = bounds.get(document)?;
            if first < before || (document == 0 && first != 0) {
                let why = format!("document {document} starts at sequence {first}");
                return Err(self.disagrees(data, &why));
            }
            before = first;
        }
        if before != self.sequences {
            let why = format!("its documents end after {before} of {} sequences", self.sequences);
            return Err(self.disagrees(data, &why));
        }
        Ok(())
    }

    /// Adds the first token of each document that starts inside `tokens`, after their first.
    pub fn starts(&self, data: &DataFile, tokens: Range<u64>, starts: &mut Vec<u64>) -> Result<()> {
        let file = self.file.open()?;
        let [_, mut offsets, mut bounds] = self.arrays(&file);
        let mut start_of = |document| match bounds.get(document)? {
            sequence if sequence >= self.sequences => Ok(u64::MAX),
            sequence => offsets.get(sequence).map(|offset| offset / self.token_size as u64),
        };
        let (mut low, mut high) = (0, self.documents);
        while low < high {
            let middle = low.midpoint(high);
            match start_of(middle)? <= tokens.start {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        let mut before = tokens.start;
        for document in low..self.documents {
            let start = start_of(document)?;
            if start >= tokens.end {
                break;
            }
            if start < before {
                return Err(self.disagrees(data, &format!("document {document} is out of order")));
            }
            // An empty document starts where the next does.
            starts.extend((start > before).then_some(start));
            before = start;
        }
        Ok(())
    }

    fn arrays<'a>(&self, file: &'a OpenFile<'a>) -> [Array<'a>; 3] {
        [(0, 4), (4, 8), (12, 8)].map(|(bytes_before, width)| {
            let start = HEADER as u64 + bytes_before * self.sequences;
            Array { file, start, width, page: Vec::new(), page_start: 0 }
        })
    }

    fn disagrees(&self, data: &DataFile, why: &str) -> Error {
        Kind::Invalid.error(format!("{} disagrees with {data}: {why}", self.file))
    }
}

/// Numbers in a file, read a page at a time.
struct Array<'a> {
    file: &'a OpenFile<'a>,
    start: u64,
    width: u64,
    page: Vec<u8>,
    page_start: u64,
}

impl Array<'_> {
    #[inline]
    fn get(&mut self, index: u64) -> Result<u64> {
        let (offset, at) = (index * self.width, (index * self.width % PAGE) as usize);
        let page_start = self.start + offset / PAGE * PAGE;
        if page_start != self.page_start {
            self.page.resize(PAGE.min(self.file.of.len - page_start) as usize, 0);
            self.file.read(page_start, &mut self.page)?;
            self.page_start = page_start;
        }
        Ok(little_endian(&self.page[at..at + self.width as usize]))
    }
}
