//! What happens in a fork of the host: it can tell that it is one, it finds no global lock held, and
//! it lets go of our sockets and file locks.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::fstat;
use once_cell::race::OnceBox;

use super::sync::Mutex;
use crate::{Error, Kind, Result};

const PAGE_LEN: usize = 1024;
const PAGES: usize = 1024;
/// In place of a cookie, for as long as a `Withheld` is open.
const A_FILE: u64 = u64::MAX;

/// Held across every fork.
static FORKING: Mutex<()> = Mutex::new(());
static FORKS_ABOVE: AtomicU64 = AtomicU64::new(0);
/// By descriptor, the cookie of the last socket of ours that had it. Cookies are never reused, so
/// nothing need be undone when a socket closes.
static SOCKETS: [OnceBox<[AtomicU64; PAGE_LEN]>; PAGES] = [const { OnceBox::new() }; PAGES];

pub(super) fn watch() {
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_new_fork)) };
}

/// No fork happens during `body`. It must be brief, run no callback, and not come here again.
pub(super) fn hold_off<T>(body: impl FnOnce() -> T) -> T {
    let _no_fork = FORKING.lock();
    body()
}

extern "C" fn before_fork() {
    std::mem::forget(FORKING.lock());
}

extern "C" fn after_fork() {
    // SAFETY: this thread forgot the guard in `before_fork`.
    unsafe { FORKING.force_unlock() };
}

/// A value that belongs to the process that made it. A fork gets an error in its place and never
/// drops it, since the threads, children and peers behind it are still the parent's.
///
/// It relies on the fork handlers, which `vfork` and a raw `clone` skip. Such a child may not call
/// us, but can take a signal, so signal handlers compare pids.
pub struct ProcessLocal<T = ()> {
    value: ManuallyDrop<T>,
    forks_above: u64,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), forks_above: FORKS_ABOVE.load(Relaxed) }
    }

    /// Makes no system call.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.forks_above == FORKS_ABOVE.load(Relaxed)
    }

    /// As `get`, but allocates no error.
    #[inline]
    pub fn here(&self) -> Option<&T> {
        self.is_here().then_some(&self.value)
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.here().ok_or_else(inherited)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_here() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

#[cold]
fn inherited() -> Error {
    Kind::Invalid.error("the handle belongs to the process that this one was forked from")
}

/// A fork that outlived us would hide our death from the socket's peer, or keep its address taken.
pub fn withhold(socket: impl AsFd) {
    let fd = socket.as_fd().as_raw_fd();
    note(fd, cookie(fd));
}

fn note(fd: RawFd, mark: u64) {
    if let Some(page) = SOCKETS.get(fd as usize / PAGE_LEN) {
        let page = page.get_or_init(|| Box::new([const { AtomicU64::new(0) }; PAGE_LEN]));
        page[fd as usize % PAGE_LEN].store(mark, Relaxed);
    }
}

/// A file that no fork keeps, since that would keep its locks.
pub struct Withheld(OwnedFd);

impl Withheld {
    pub fn new(file: OwnedFd) -> Self {
        note(file.as_raw_fd(), A_FILE);
        Self(file)
    }
}

impl AsFd for Withheld {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        // A fork that comes before the close must find nothing locked.
        let (l_type, l_whence) = (libc::F_UNLCK as i16, libc::SEEK_SET as i16);
        let all = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
        let _ = fcntl(&self.0, FcntlArg::F_OFD_SETLK(&all));
        hold_off(|| note(self.0.as_raw_fd(), 0));
    }
}

/// 0 for anything but a socket.
fn cookie(fd: RawFd) -> u64 {
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let place = (&raw mut cookie).cast();
    // SAFETY: the place has `len` bytes, and asking changes nothing about any descriptor.
    let asked = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_COOKIE, place, &mut len) };
    if Errno::result(asked) != Err(Errno::ENOPROTOOPT) {
        return cookie;
    }
    // gVisor has no cookies, but never gives two sockets the same inode.
    // SAFETY: the descriptor has just answered as a socket, and is only looked at.
    fstat(unsafe { BorrowedFd::borrow_raw(fd) }).map_or(0, |status| status.st_ino)
}

extern "C" fn in_new_fork() {
    after_fork();
    FORKS_ABOVE.fetch_add(1, Relaxed);
    let pages = SOCKETS.iter().enumerate().filter_map(|(index, page)| Some((index, page.get()?)));
    for (index, page) in pages {
        for (offset, noted) in page.iter().enumerate() {
            let (fd, noted) = ((index * PAGE_LEN + offset) as RawFd, noted.load(Relaxed));
            if noted == A_FILE || (noted != 0 && noted == cookie(fd)) {
                page[offset].store(0, Relaxed);
                disconnect(fd);
            }
        }
    }
}

/// The number stays taken, since a copied handle still owns it.
fn disconnect(fd: RawFd) {
    // SAFETY: `fd` is ours, and this process has one thread, which is here.
    unsafe {
        libc::close(fd);
        let unconnected = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        if unconnected != fd {
            libc::dup3(unconnected, fd, libc::O_CLOEXEC);
            libc::close(unconnected);
        }
    }
}
