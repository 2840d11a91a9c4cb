//! The file that says what a checkpoint consists of, and the check of the parts against it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::save::{Save, SaveId};
use crate::error::describe;
use crate::store::limits::MAX_WORLD_SIZE;
use crate::text::{malformed, quoted_path};
use crate::{Error, Kind, Result, bail, sys};

pub const FILE: &str = "manifest.json";
const FORMAT: &str = "pcoord checkpoint";
const VERSION: u64 = 1;
/// Twice what the largest world needs.
const LARGEST: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    version: u64,
    pub step: u64,
    /// These three say which save it was.
    pub job: String,
    generation: u64,
    number: u64,
    pub parts: Vec<PartFile>,
    /// Of the members above, as compact JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    crc32: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartFile {
    pub file: String,
    pub size: u64,
    pub crc32: u32,
}

/// The name has the checksum, so whoever finds all parts in a folder can write the manifest.
pub fn part_name(rank: u32, crc32: u32) -> String {
    format!("rank-{rank:05}-{crc32:08x}.bin")
}

pub fn parse_part_name(name: &str) -> Option<(u32, u32)> {
    let (rank, crc32) = name.strip_prefix("rank-")?.strip_suffix(".bin")?.split_once('-')?;
    let (rank, crc32) = (rank.parse().ok()?, u32::from_str_radix(crc32, 16).ok()?);
    (part_name(rank, crc32) == name).then_some((rank, crc32))
}

impl Manifest {
    pub fn new(job: &str, Save { id, step, .. }: Save, parts: Vec<PartFile>) -> Self {
        let (SaveId { generation, number }, job) = (id, job.to_owned());
        let format = FORMAT.to_owned();
        Self { format, version: VERSION, step, job, generation, number, parts, crc32: None }
            .with_checksum()
    }

    pub fn with_checksum(mut self) -> Self {
        self.crc32 = None;
        Self {
            crc32: Some(crc32fast::hash(&serde_json::to_vec(&self).unwrap_or_default())),
            ..self
        }
    }

    pub fn id(&self) -> SaveId {
        SaveId { generation: self.generation, number: self.number }
    }

    pub fn text(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    /// `Protocol` if it is damaged, and `Unsupported` if it is of a newer version.
    pub fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u64,
        }
        let damaged = |cause| Kind::Protocol.error(malformed("manifest", &cause));
        let Head { version } = serde_json::from_slice(text).map_err(damaged)?;
        let is_flipped = || {
            let read = serde_json::from_slice::<Self>(text).ok();
            (version ^ VERSION).is_power_of_two()
                && read.is_some_and(|it| {
                    it.crc32 == Self { version: VERSION, ..it }.with_checksum().crc32
                })
        };
        if version > VERSION && !is_flipped() {
            bail!(
                Unsupported,
                "its manifest has version {version}, and this pcoord reads up to version {VERSION}: \
                 use a newer release"
            );
        }
        let read: Self = serde_json::from_slice(text).map_err(damaged)?;
        let (crc32, it) = (read.crc32, read.with_checksum());
        if crc32 != it.crc32 {
            bail!(Protocol, "its manifest does not match its own checksum");
        }
        let is_named = |(rank, part): (u32, &PartFile)| part.file == part_name(rank, part.crc32);
        let total = it.parts.iter().try_fold(0u64, |total, part| total.checked_add(part.size));
        if (it.format.as_str(), it.version) != (FORMAT, VERSION)
            || !(1..=MAX_WORLD_SIZE as usize).contains(&it.parts.len())
            || !(0..).zip(&it.parts).all(is_named)
            || total.is_none()
        {
            bail!(Protocol, "its manifest is not one that pcoord writes");
        }
        Ok(it)
    }

    /// Of the checkpoint at this path.
    pub fn read(checkpoint: &Path) -> Result<Self> {
        let path = checkpoint.join(FILE);
        let (mut file, size) = open(&path)?;
        if size > LARGEST {
            bail!(Protocol, "{FILE} has {size} bytes; the limit is {LARGEST}");
        }
        let mut text = sys::allocate::zeroed(size as usize)?;
        file.read_exact(&mut text).map_err(|cause| unreadable(&path, cause))?;
        Self::parse(&text)
    }
}

impl PartFile {
    /// `Protocol` if it is damaged.
    pub fn verify(&self, checkpoint: &Path) -> Result<()> {
        let (path, name) = (checkpoint.join(&self.file), &self.file);
        let (mut file, size) = open(&path)?;
        if size != self.size {
            bail!(Protocol, "{name} has {size} bytes, not {}", self.size);
        }
        let (mut crc32, mut chunk) =
            (crc32fast::Hasher::new(), sys::allocate::zeroed(super::CHUNK)?);
        for offset in (0..size).step_by(chunk.len()) {
            let chunk = &mut chunk[..(size - offset).min(super::CHUNK as u64) as usize];
            file.read_exact(chunk).map_err(|cause| unreadable(&path, cause))?;
            crc32.update(chunk);
        }
        if crc32.finalize() != self.crc32 {
            bail!(Protocol, "{name} does not match its checksum");
        }
        Ok(())
    }
}

/// With its size. A FIFO in a file's place must not block.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.and_then(sys::fd::above_stdio).map_err(|cause| unreadable(path, cause))?;
    match file.metadata().map_err(|cause| unreadable(path, cause))? {
        found if found.is_file() => Ok((file, found.len())),
        _ => bail!(Protocol, "{} is not a file", path.file_name().unwrap_or_default().display()),
    }
}

/// A file that is gone or on a bad block is damage. Any other refusal, as of a permission, may pass,
/// and is no reason to give up a checkpoint's progress.
pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    let name = path.file_name().unwrap_or_default().display();
    match cause.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR) => Kind::Protocol.error(format!("{name} is missing")),
        None => Kind::Protocol.error(format!("{name} has been cut short")),
        Some(libc::EIO) => {
            Kind::Protocol.error(format!("{name} cannot be read: {}", describe(&cause)))
        }
        _ => Error::system(format_args!("reading {}", quoted_path(path)), cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(file: String) -> Manifest {
        let save = Save { id: SaveId { generation: 0, number: 3 }, step: 120, world_size: 1 };
        Manifest::new("a1", save, vec![PartFile { file, size: 10, crc32: 0xbeef }])
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_caught() {
        let text = manifest(part_name(0, 0xbeef)).text().into_bytes();
        for bit in 0..8 * text.len() {
            let mut flipped = text.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Manifest::parse(&flipped).unwrap_err().kind, Kind::Protocol, "bit {bit}");
        }
        for len in 0..text.len() - 1 {
            assert_eq!(Manifest::parse(&text[..len]).unwrap_err().kind, Kind::Protocol);
        }
    }

    #[test]
    fn other_line_ends_change_nothing() {
        let it = manifest(part_name(0, 0xbeef));
        assert_eq!(Manifest::parse(it.text().replace('\n', "\r\n\r\n").as_bytes()), Ok(it));
    }

    #[test]
    fn a_part_cannot_lie_outside_its_checkpoint() {
        let text = manifest("../secret".to_owned()).text();
        assert_eq!(Manifest::parse(text.as_bytes()).unwrap_err().kind, Kind::Protocol);
    }
}
