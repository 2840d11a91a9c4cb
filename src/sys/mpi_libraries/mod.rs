//! What MPI launchers offer a process, reached with no link to their libraries.

pub mod mpi;
pub mod pmix;

use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::stat::{SFlag, fstat};

/// Our own copy of a socket that the process was started with, if that number is a socket still.
pub fn inherited_socket(descriptor: i32) -> Option<UnixStream> {
    // SAFETY: duplicating any number is harmless; the call fails if it is not an open descriptor.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1) };
    // SAFETY: fcntl has just made this descriptor, and nothing else owns it.
    let copy = (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) })?;
    let kind = fstat(&copy).ok()?.st_mode & SFlag::S_IFMT.bits();
    (kind == SFlag::S_IFSOCK.bits()).then(|| copy.into())
}

/// Runs `callback` when the process calls `exit`, or this library is unloaded.
pub fn at_exit(callback: extern "C" fn()) {
    // SAFETY: the C library runs the callback before the code that holds it is unmapped.
    unsafe { libc::atexit(callback) };
}
