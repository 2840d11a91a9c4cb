//! Keeps a second job out of a folder, and a node that its job has left behind.
//!
//! Each job has its own range of bytes in one empty file, and each of its nodes holds a shared lock
//! on the byte of its generation. Locks end with their processes, so none is ever stale.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::Mode;

use crate::error::Doing;
use crate::net::Backoff;
use crate::sys::fork::Withheld;
use crate::text::quoted_path;
use crate::{Deadline, Error, Kind, Result, bail, sys};

const FILE: &str = ".lock";
const GENERATIONS: i64 = 1 << 32;
/// A job that was killed a moment ago may still be on its way out.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Claim {
    file: Withheld,
    own: Range<i64>,
}

fn span(kind: i32, bytes: Range<i64>) -> libc::flock {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: bytes.start, l_len: bytes.end - bytes.start, l_pid: 0 }
}

impl Claim {
    pub fn new(folder: &Path, job: &str, generation: u64) -> Result<Self> {
        let flags = OFlag::O_RDONLY | OFlag::O_CREAT | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let path = folder.join(FILE);
        let file = open(&path, flags, Mode::from_bits_truncate(0o666))
            .map_err(Into::into)
            .and_then(sys::fd::above_stdio)
            .doing(format_args!("creating {}", quoted_path(&path)))?;
        let start = (1 + i64::from(crc32fast::hash(job.as_bytes()) >> 2)) * GENERATIONS;
        let claim = Self { file: Withheld::new(file), own: start..start + GENERATIONS };
        let (limit, mut backoff) = (Deadline::after(PATIENCE), Backoff::default());
        while !claim.try_to_take(generation) {
            if !backoff.pause(limit, None) {
                return Err(rival());
            }
        }
        Ok(claim)
    }

    fn try_to_take(&self, generation: u64) -> bool {
        // Looking first keeps a job that is refused from disturbing the other.
        if !self.has_rival() {
            self.enter(generation);
            if !self.has_rival() {
                return true;
            }
            let _ =
                fcntl(&self.file, FcntlArg::F_OFD_SETLK(&span(libc::F_UNLCK, self.own.clone())));
        }
        false
    }

    fn byte(&self, generation: u64) -> i64 {
        self.own.start + i64::from(generation as u32)
    }

    /// A file system with no locks gives no protection, and works all the same.
    pub fn enter(&self, generation: u64) {
        let byte = self.byte(generation);
        let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&span(libc::F_RDLCK, byte..byte + 1)));
    }

    fn is_locked(&self, bytes: Range<i64>) -> bool {
        let mut lock = span(libc::F_WRLCK, bytes);
        lock.l_len > 0
            && fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type != libc::F_UNLCK as i16
    }

    fn has_rival(&self) -> bool {
        self.is_locked(0..self.own.start) || self.is_locked(self.own.end..i64::MAX)
    }

    /// Whether a node in this generation may still write. A network file system takes the locks of
    /// one that is cut off.
    pub fn check(&self, generation: u64) -> Result<()> {
        if self.is_locked(self.byte(generation) + 1..self.own.end) {
            bail!(PeerLost, "the job has gone on to a later generation");
        }
        if self.has_rival() { Err(rival()) } else { Ok(()) }
    }
}

fn rival() -> Error {
    Kind::Refused.error(
        "another running job saves there, or this one by another path: give each job its own directory",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_job_at_a_time_and_its_latest_generation() {
        let folder = tempfile::tempdir().unwrap();
        let claim = |job| Claim::new(folder.path(), job, 4);
        let (first, second) = (claim("a").unwrap(), claim("a").unwrap());
        assert_eq!(claim("b").err().unwrap().kind, Kind::Refused);
        assert!(first.check(4).is_ok());
        second.enter(5);
        assert_eq!(first.check(4).unwrap_err().kind, Kind::PeerLost);
        assert!(first.check(5).is_ok() && second.check(5).is_ok());
        drop((first, second));
        assert!(claim("b").is_ok());
    }
}
