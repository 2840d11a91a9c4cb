//! Descriptors, handled as a guest in someone else's process must.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::stat::{fstat, stat};

use crate::Deadline;

/// Moves a new descriptor off 0 to 2. In a host that closed its standard streams, a stray `printf`
/// would otherwise write into our socket or shared memory.
pub fn above_stdio<T: From<OwnedFd> + Into<OwnedFd>>(owner: T) -> io::Result<T> {
    let fd: OwnedFd = owner.into();
    if fd.as_raw_fd() > libc::STDERR_FILENO {
        return Ok(fd.into());
    }
    let moved = fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(libc::STDERR_FILENO + 1))?;
    // SAFETY: fcntl has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(moved) }.into())
}

/// As `above_stdio`, for a socket, which the host's forks must not keep either.
pub fn own_socket<T: From<OwnedFd> + Into<OwnedFd> + AsFd>(socket: T) -> io::Result<T> {
    above_stdio(socket).inspect(|socket| super::fork::withhold(socket))
}

/// As `above_stdio`, for another crate's descriptors, which cannot be moved once they are made.
pub fn making_above_stdio<T>(make: impl FnOnce() -> T) -> T {
    let fillers = std::iter::from_fn(|| EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok());
    let _held: Vec<_> = fillers.take_while(|fd| fd.as_raw_fd() <= libc::STDERR_FILENO).collect();
    make()
}

/// Equal for descriptors and paths that lead to the same file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId(libc::dev_t, libc::ino_t);

impl FileId {
    pub fn of(fd: impl AsFd) -> Option<Self> {
        fstat(fd).ok().map(|file| Self(file.st_dev, file.st_ino))
    }

    pub fn at(path: &Path) -> Option<Self> {
        stat(path).ok().map(|file| Self(file.st_dev, file.st_ino))
    }
}

/// Waits until one of `fds` is ready, through any signals. False if the deadline passed.
pub fn poll(fds: &mut [PollFd<'_>], deadline: Deadline) -> io::Result<bool> {
    loop {
        match ppoll(fds, deadline.remaining().map(Into::into), None) {
            // The clock has stood still meanwhile.
            Ok(0) if !deadline.expired() => {}
            Ok(ready) => return Ok(ready > 0),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Writes everything, even to a non-blocking descriptor. A closed pipe is an error, not SIGPIPE.
pub fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    without_sigpipe(|| {
        while !bytes.is_empty() {
            match nix::unistd::write(fd, bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => {
                    poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], Deadline::Never)?;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    })
}

/// Runs a write with SIGPIPE blocked, and discards the signal that a broken pipe raised.
fn without_sigpipe<T>(write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let sigpipe = SigSet::from(Signal::SIGPIPE);
    let before = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let outcome = write();
    if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the timeout are valid for the call, and the info pointer may be null.
        unsafe { libc::sigtimedwait(sigpipe.as_ref(), std::ptr::null_mut(), &at_once) };
    }
    before.thread_set_mask()?;
    outcome
}

/// One `recvmsg` from a Unix socket, adding any descriptors that came with the bytes to `fds`.
pub fn recv_with_fds(
    socket: impl AsFd,
    into: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    // Room for the most that Linux passes at once, so it is cut short only if we run out.
    let mut control = [0usize; 256];
    let mut part = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: zero is valid for every field.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&mut part, 1);
    (message.msg_control, message.msg_controllen) =
        (control.as_mut_ptr().cast(), size_of_val(&control) as _);
    // SAFETY: the message points to buffers that are writable for their lengths.
    let len =
        unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    let len = Errno::result(len)? as usize;
    // nix lists nothing from a list that was cut short, which would leak its first part.
    // SAFETY: the kernel has just installed these descriptors, and nothing else owns them.
    let received: Vec<OwnedFd> = unsafe {
        let header = libc::CMSG_FIRSTHDR(&message);
        let count = match header.as_ref() {
            Some(header)
                if (header.cmsg_level, header.cmsg_type)
                    == (libc::SOL_SOCKET, libc::SCM_RIGHTS) =>
            {
                (header.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>()
            }
            _ => 0,
        };
        let number = |index| libc::CMSG_DATA(header).cast::<RawFd>().add(index).read();
        (0..count).map(|index| OwnedFd::from_raw_fd(number(index))).collect()
    };
    if message.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(Errno::EMFILE.into());
    }
    for fd in received {
        fds.push(above_stdio(fd)?);
    }
    Ok(len)
}
