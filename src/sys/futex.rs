//! Sleeping on a word, which may lie in memory shared with another process.

use std::ptr;
use std::sync::atomic::AtomicU32;

use nix::sys::time::TimeSpec;

use crate::Deadline;

/// Sleeps while `word` holds `expected`. May return early, so callers check again in a loop.
pub fn wait(word: &AtomicU32, expected: u32, deadline: Deadline) {
    let timeout = deadline.remaining().map(TimeSpec::from);
    let timeout = timeout.as_ref().map_or(ptr::null(), |timeout| ptr::from_ref(timeout.as_ref()));
    // SAFETY: the word and the timeout outlive the call, which only reads them.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, timeout) };
}

pub fn wake_all(word: &AtomicU32) {
    wake(word, i32::MAX);
}

pub fn wake(word: &AtomicU32, sleepers: i32) {
    // SAFETY: the kernel uses the word's address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, sleepers) };
}
