//! A file that is read by copying, since a mapped one raises SIGBUS if it shrinks, and takes page
//! tables for all that has been read.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Doing, descriptor_limit};
use crate::sys::fd::above_stdio;
use crate::{Error, Kind, Result, bail, text};

/// How many more files may be kept open. The others are opened for each sample.
pub struct Descriptors(u64);

impl Descriptors {
    /// Leaves most of them to the host, and to its other loaders.
    pub fn share_of_limit() -> Self {
        Self(descriptor_limit().unwrap_or(0) / 8)
    }
}

pub struct DataFile {
    /// As the user gave it, or as their pattern found it.
    pub name: PathBuf,
    /// When it was first opened.
    pub len: u64,
    /// The host may change its directory.
    absolute: PathBuf,
    kept: Option<File>,
}

impl DataFile {
    pub fn new(name: &Path, descriptors: &mut Descriptors) -> Result<Self> {
        let absolute = std::path::absolute(name).doing("finding the current directory")?;
        let mut new = Self { name: name.to_owned(), len: 0, absolute, kept: None };
        let file = new.open_anew()?;
        let metadata = file.metadata().doing(format_args!("reading {new}"))?;
        match metadata.len() {
            _ if metadata.is_dir() => {
                let pattern = text::quoted_path(&name.join("*.bin"));
                bail!(Invalid, "{new} is a folder: give a pattern, such as {pattern}")
            }
            _ if !metadata.is_file() => bail!(Invalid, "{new} is not a regular file"),
            0 => bail!(Invalid, "{new} is empty"),
            len => new.len = len,
        }
        if let Some(left) = descriptors.0.checked_sub(1) {
            (descriptors.0, new.kept) = (left, Some(file));
        }
        Ok(new)
    }

    pub fn open(&self) -> Result<OpenFile<'_>> {
        let own = self.kept.is_none().then(|| self.open_anew()).transpose()?;
        let len = own.as_ref().and_then(|file| file.metadata().ok()).map(|metadata| metadata.len());
        match len {
            Some(len) if len != self.len => Err(self.changed(len < self.len)),
            _ => Ok(OpenFile { of: self, own }),
        }
    }

    fn open_anew(&self) -> Result<File> {
        // Opening a FIFO would block.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.absolute);
        file.and_then(above_stdio).doing(format_args!("opening {self}"))
    }

    fn changed(&self, has_shrunk: bool) -> Error {
        let change = if has_shrunk { "shrunk" } else { "grown" };
        Kind::Failed
            .error(format!("{self} has {change}: it had {} bytes when it was opened", self.len))
    }

    /// Refuses a file that has other than the length which its header implies.
    pub fn check_len(&self, expected: u128, header: impl Display) -> Result<()> {
        if expected != self.len.into() {
            let fault = if expected > self.len.into() { "is truncated" } else { "is too long" };
            let len = self.len;
            bail!(Invalid, "{self} {fault}: it has {len} bytes, and {header} needs {expected}");
        }
        Ok(())
    }
}

impl Display for DataFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Not cut, since shards differ at the end of their names.
        write!(out, "\"{}\"", text::one_line(self.name.as_os_str().as_encoded_bytes()))
    }
}

pub struct OpenFile<'a> {
    pub of: &'a DataFile,
    /// Unless it is kept open.
    own: Option<File>,
}

impl OpenFile<'_> {
    #[inline(always)]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let of = self.of;
        let file = self.own.as_ref().or(of.kept.as_ref()).expect("one of them is open");
        match file.read_exact_at(into, offset) {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Err(of.changed(true)),
            outcome => outcome.doing(format_args!("reading {of}")),
        }
    }

    /// The first bytes: `most`, or all that there are.
    pub fn head(&self, most: usize) -> Result<Vec<u8>> {
        let mut head = vec![0; self.of.len.min(most as u64) as usize];
        self.read(0, &mut head).map(|()| head)
    }
}

/// A number of up to 8 bytes, the least significant first.
#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
