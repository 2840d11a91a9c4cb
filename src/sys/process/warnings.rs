//! A scheduler warns a job by signalling every one of its processes. A pool's worker must outlive
//! that, since its owner still needs results on the way to its checkpoint.
//!
//! The worker starts with the signals blocked, and then catches them. Ignoring or blocking them for
//! good would be passed on to the programs that it starts.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};

const WARNINGS: [Signal; 6] = [SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU];

/// A pid, since the handler also runs in a `vfork` of the worker, which `ProcessLocal` cannot tell.
static WORKER: AtomicI32 = AtomicI32::new(0);

/// As the kernel's signal mask.
pub fn mask() -> u64 {
    WARNINGS.iter().map(|&signal| 1 << (signal as i32 - 1)).sum()
}

/// Replaces any handlers that the program has set so far, which are meant for the trainer.
pub fn outlive() {
    WORKER.store(std::process::id() as i32, Relaxed);
    let handler = SigHandler::SigAction(on_warning);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in WARNINGS {
        // SAFETY: the handler makes only async-signal-safe calls.
        let _ = unsafe { sigaction(signal, &action) };
    }
    let _ = SigSet::from_iter(WARNINGS).thread_unblock();
}

/// What the worker raises itself, what the kernel sends, and what reaches a fork of it, still kills.
extern "C" fn on_warning(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and a host's handler that chains to this one may
    // pass null, which is checked.
    unsafe {
        let me = libc::getpid();
        let is_warning = info.as_ref().is_none_or(|info| info.si_code <= 0 && info.si_pid() != me);
        if !is_warning || me != WORKER.load(Relaxed) {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
