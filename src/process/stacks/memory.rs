//! Another process's address space.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub(super) struct Memory {
    /// A live thread. The main one shows no memory once it has ended.
    pub tid: i32,
    file: File,
    /// In the order of their addresses.
    pub mappings: Vec<Mapping>,
}

pub(super) struct Mapping {
    pub range: Range<u64>,
    is_code: bool,
    offset: u64,
    /// Device and inode.
    pub file: (u64, u64),
    pub path: String,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let hex = |word| u64::from_str_radix(word, 16).ok();
        let mut words = line.splitn(6, ' ');
        let (start, end) = words.next()?.split_once('-')?;
        let is_code = words.next()?.contains('x');
        let offset = hex(words.next()?)?;
        let (major, minor) = words.next()?.split_once(':')?;
        let file = (hex(major)? << 32 | hex(minor)?, words.next()?.parse().ok()?);
        let path = words.next().unwrap_or("").trim_start().to_owned();
        Some(Self { range: hex(start)?..hex(end)?, is_code, offset, file, path })
    }

    pub fn file_name(&self) -> &str {
        self.path.trim_end_matches(" (deleted)").rsplit('/').next().unwrap_or("")
    }
}

impl Memory {
    pub fn open(tid: i32) -> io::Result<Self> {
        let file = File::open(format!("/proc/{tid}/mem"))?;
        let maps = fs::read(format!("/proc/{tid}/maps"))?;
        let mappings = String::from_utf8_lossy(&maps).lines().filter_map(Mapping::parse).collect();
        Ok(Self { tid, file, mappings })
    }

    /// Fewer bytes, or none, where the memory ends.
    pub fn bytes(&self, address: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        let read = self.file.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        self.bytes(address, N as u64).try_into().ok()
    }

    fn index(&self, address: u64) -> Option<usize> {
        let index = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(index)?.range.contains(&address).then_some(index)
    }

    pub fn mapping(&self, address: u64) -> Option<&Mapping> {
        Some(&self.mappings[self.index(address)?])
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.mapping(address).is_some_and(|mapping| mapping.is_code)
    }

    /// The mapping that holds the beginning of the file which is mapped at `address`.
    pub fn head(&self, address: u64) -> Option<&Mapping> {
        let index = self.index(address)?;
        let Mapping { file, path, .. } = &self.mappings[index];
        let named = self.mappings[..=index].iter().rev().filter(|other| !other.path.is_empty());
        let same = named.take_while(|other| (&other.file, &other.path) == (file, path));
        same.filter(|other| other.offset == 0).last()
    }
}
