//! A pipe that makes the kernel kill a child's process group when this process dies.
//!
//! We hold both ends, and each is set to send SIGKILL to the group on any event. Whichever end
//! closes first is such an event for the other. The parent-death signal is no substitute: it
//! fires when the spawning thread ends, and reaches no grandchild. gVisor signals the leader alone.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use slab::Slab;

use crate::sys::fork::ProcessLocal;
use crate::sys::global::Inherited;

const F_SETSIG: c_int = 10;
const F_GETOWN_EX: c_int = 16;

/// Owns every lifeline's pipe, so that a fork of the host can close its copies.
static PIPES: Inherited<Slab<[OwnedFd; 2]>> = Inherited::new(Slab::new());

/// Call after `fork::watch`, whose handler must run first and free the lock.
pub(in crate::sys) fn close_in_forks() {
    extern "C" fn close_all() {
        PIPES.with(Slab::clear);
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(close_all)) };
}

/// Dropping it kills the group that it was armed for.
pub struct Lifeline(ProcessLocal<Pipe>);

struct Pipe {
    key: usize,
    ends: [RawFd; 2],
}

impl Lifeline {
    pub fn new() -> io::Result<Self> {
        PIPES.with(|pipes| {
            let (reader, writer) = super::descriptors::pipe()?;
            let ends = [reader.as_raw_fd(), writer.as_raw_fd()];
            Ok(Self(ProcessLocal::new(Pipe { key: pipes.insert([reader, writer]), ends })))
        })
    }

    /// Called by the child before it execs, so there is no instant at which it is unguarded.
    pub(super) fn arm(&self, group: i32) -> nix::Result<()> {
        // The owner comes last, since gVisor takes O_ASYNC on a writable pipe for an event.
        let settings =
            [(F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC), (libc::F_SETOWN, -group)];
        for end in self.0.here().ok_or(Errno::EBADF)?.ends {
            for (command, value) in settings {
                let [end, command, value] = [end, command, value].map(c_long::from);
                // SAFETY: these commands take integers, and the pipe is open.
                Errno::result(unsafe { libc::syscall(libc::SYS_fcntl, end, command, value) })?;
            }
        }
        Ok(())
    }

    /// False once the group has emptied, even if another has since taken its number: the pipe
    /// refers to the group itself. Kernels before 5.11 always answer true.
    pub fn group_exists(&self) -> bool {
        let Some(pipe) = self.0.here() else { return true };
        let mut kind_and_owner: [c_int; 2] = [0; 2];
        // SAFETY: the array has the layout of `struct f_owner_ex`.
        let result = unsafe { libc::fcntl(pipe.ends[0], F_GETOWN_EX, kind_and_owner.as_mut_ptr()) };
        result != 0 || kind_and_owner[1] != 0
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.with(|pipes| pipes.remove(self.key));
    }
}
