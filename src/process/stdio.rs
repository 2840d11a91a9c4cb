//! Where a child's standard streams lead.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::Tail;
use super::drain::Drain;
use super::tail::TAIL_BYTES;
use crate::error::{Doing, describe};
use crate::sys::fd::above_stdio;
use crate::sys::process::descriptors::{pipe, standard_stream, terminal};
use crate::text::quoted_path;
use crate::{Error, Kind, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
}

#[derive(Debug, Default)]
pub enum Stdio {
    #[default]
    Null,
    /// Our own stream, or nothing if that is closed.
    Inherit,
    /// For stderr only: copied to ours, with its tail kept.
    Forward,
    File {
        path: PathBuf,
        append: bool,
    },
    Pipe,
    /// A terminal that passes output through unchanged.
    Pty {
        columns: u16,
        rows: u16,
    },
}

/// Where the end of a child's stderr will come from.
pub(super) enum TailSource {
    Pipe(Drain),
    File(FileTail),
}

/// A child's streams, opened.
#[derive(Default)]
pub(super) struct Streams {
    pub theirs: [Option<OwnedFd>; 3],
    pub ours: [Option<OwnedFd>; 3],
    pub tail: Option<TailSource>,
}

impl Streams {
    pub(super) fn open(modes: [Stdio; 3]) -> Result<Self> {
        let mut streams = Self::default();
        for (stream, mode) in [Stream::Stdin, Stream::Stdout, Stream::Stderr].into_iter().zip(modes)
        {
            streams.theirs[stream as usize] = streams.open_one(stream, mode)?;
        }
        Ok(streams)
    }

    /// Returns the child's end.
    fn open_one(&mut self, stream: Stream, mode: Stdio) -> Result<Option<OwnedFd>> {
        let ours = &mut self.ours[stream as usize];
        Ok(Some(match mode {
            Stdio::Inherit if standard_stream(stream as i32).is_some() => return Ok(None),
            Stdio::Null | Stdio::Forward if stream == Stream::Stderr => {
                let (reader, writer) = pipe().doing("creating a pipe")?;
                fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).doing("preparing a pipe")?;
                let forward = matches!(mode, Stdio::Forward);
                self.tail =
                    Some(TailSource::Pipe(Drain { reader, forward, tail: Tail::default() }));
                writer
            }
            Stdio::Forward => bail!(Invalid, "only stderr can be forwarded"),
            Stdio::Null | Stdio::Inherit => {
                let null = OpenOptions::new().read(true).write(true).open("/dev/null");
                null.and_then(above_stdio).doing("opening /dev/null")?.into()
            }
            Stdio::File { path, append } => {
                let file = open_file(&path, stream, append).map_err(|cause| {
                    let doing = format!("opening {}", quoted_path(&path));
                    match cause.kind() {
                        io::ErrorKind::NotFound => {
                            Kind::NotFound.error(format!("{doing}: {}", describe(&cause)))
                        }
                        _ => Error::system(doing, cause),
                    }
                })?;
                if stream == Stream::Stderr {
                    self.tail = FileTail::open(&path, &file).map(TailSource::File);
                }
                file.into()
            }
            Stdio::Pipe => {
                let (reader, writer) = pipe().doing("creating a pipe")?;
                let (near, far) =
                    if stream == Stream::Stdin { (writer, reader) } else { (reader, writer) };
                *ours = Some(near);
                far
            }
            Stdio::Pty { columns, rows } => {
                let (master, slave) = terminal(columns, rows).doing("opening a terminal")?;
                *ours = Some(master);
                slave
            }
        }))
    }
}

/// Output always appends, so that stdout and stderr can share a file. Opening does not wait for the
/// other end of a FIFO.
fn open_file(path: &Path, stream: Stream, append: bool) -> io::Result<File> {
    let mut options = OpenOptions::new();
    let flags = if stream == Stream::Stdin {
        options.read(true);
        OFlag::empty()
    } else {
        options.write(true).create(true).truncate(!append);
        OFlag::O_APPEND
    };
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    above_stdio(file)
}

/// The part of a regular file that was written after the child started.
pub(super) struct FileTail {
    file: File,
    start: u64,
}

impl FileTail {
    fn open(path: &Path, written: &File) -> Option<Self> {
        let start = written.metadata().ok().filter(|metadata| metadata.is_file())?.len();
        Some(Self { file: File::open(path).and_then(above_stdio).ok()?, start })
    }

    pub(super) fn read(&self) -> Tail {
        // One byte more than fits tells the tail that it begins in the middle.
        let mut bytes = vec![0; TAIL_BYTES + 1];
        let len = self.file.metadata().map_or(0, |metadata| metadata.len());
        let from = len.saturating_sub(bytes.len() as u64).max(self.start);
        let count = self.file.read_at(&mut bytes, from).unwrap_or(0);
        let mut tail = Tail::default();
        tail.push(&bytes[..count]);
        tail
    }
}
