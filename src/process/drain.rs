//! Children's stderr on its way to ours.
//!
//! Our stderr may be a pipe that nobody reads. Output then waits in a bounded backlog and after
//! that in the children's own pipes, as if they shared the stream, while exits are still noticed.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, send};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::write;

use super::Tail;
use crate::Deadline;
use crate::sys::clock::Instant;
use crate::sys::process::descriptors::{standard_stream, unread_bytes};

const BACKLOG_BYTES: usize = 64 << 10;
/// A child that has ended cannot be made to wait, so beyond this its output is kept only as its tail.
const MOST_BACKLOG_BYTES: usize = 16 << 20;
/// How long a reader of our stderr may take nothing before a join stops waiting for it.
const READER_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Drain {
    pub reader: OwnedFd,
    pub forward: bool,
    pub tail: Tail,
}

impl Drain {
    /// Takes what is in the pipe now, however fast it is being refilled. False at end of file.
    pub(super) fn read(&mut self, backlog: &mut Backlog) -> bool {
        let mut bytes = vec![0; unread_bytes(&self.reader).max(1)];
        match nix::unistd::read(&self.reader, &mut bytes) {
            Ok(count @ 1..) => {
                self.tail.push(&bytes[..count]);
                if self.forward {
                    backlog.push(&bytes[..count]);
                }
                true
            }
            Err(Errno::EAGAIN | Errno::EINTR) => true,
            Ok(0) | Err(_) => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    bytes: VecDeque<u8>,
    passed_on: u64,
    moved_at: Option<Instant>,
}

impl Backlog {
    fn push(&mut self, bytes: &[u8]) {
        if self.bytes.len() >= MOST_BACKLOG_BYTES {
            return;
        }
        if self.bytes.is_empty() {
            self.moved_at = Some(Instant::now());
        }
        self.bytes.extend(bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes.len() >= BACKLOG_BYTES
    }

    /// As much as a writable pipe takes without blocking, ending with a whole line if there is one.
    pub(super) fn front(&self) -> Vec<u8> {
        let mut piece: Vec<u8> = self.bytes.iter().take(libc::PIPE_BUF).copied().collect();
        if piece.len() < self.bytes.len()
            && let Some(last_break) = piece.iter().rposition(|&byte| byte == b'\n')
        {
            piece.truncate(last_break + 1);
        }
        piece
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.passed_on += count as u64;
        self.moved_at = Some(Instant::now());
    }

    /// The position of the last byte that is waiting.
    pub(super) fn end(&self) -> u64 {
        self.passed_on + self.bytes.len() as u64
    }

    /// How long to wait for `position` to be passed on; `None` if it has been.
    pub(super) fn patience_for(&self, position: u64) -> Option<Deadline> {
        let moved_at = self.moved_at.filter(|_| self.passed_on < position)?;
        Some(Deadline::At(moved_at + READER_PATIENCE))
    }
}

/// Returns how many bytes are dealt with: none if stderr has no room, all if it is closed or broken.
/// For a library thread, on which SIGPIPE is blocked.
pub(super) fn write_to_stderr(bytes: &[u8]) -> usize {
    let Some(stderr) = standard_stream(libc::STDERR_FILENO) else { return bytes.len() };
    if poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], 0u8) == Ok(0) {
        return 0;
    }
    match write_without_waiting(stderr, bytes) {
        Ok(written) => written,
        Err(Errno::EINTR) => 0,
        Err(Errno::EAGAIN) => {
            // gVisor calls a pipe writable while any byte would fit, so polling again would spin.
            std::thread::sleep(Duration::from_millis(1));
            0
        }
        Err(_) => bytes.len(),
    }
}

/// Another writer may take the room that `poll` saw, and the host's own stream must stay blocking.
fn write_without_waiting(stderr: BorrowedFd<'_>, bytes: &[u8]) -> nix::Result<usize> {
    const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;
    let file = fstat(stderr)?;
    match file.st_mode & libc::S_IFMT {
        libc::S_IFSOCK => return send(stderr.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT),
        libc::S_IFIFO => {}
        libc::S_IFCHR if PSEUDO_TERMINALS.contains(&libc::major(file.st_rdev)) => {}
        _ => return write(stderr, bytes),
    }
    let flags = OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let reopened = open("/proc/self/fd/2", flags, Mode::empty());
    write(reopened.as_ref().map_or(stderr, AsFd::as_fd), bytes)
}
