//! Pausing one thread of another process for a moment, in a way that it cannot tell.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use nix::errno::Errno;

/// A thread pauses only once it runs. Leaving sooner could leave it with an interrupted call.
const PATIENCE: Duration = Duration::from_secs(10);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_micros(500);

/// Those that unwinding starts from.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register, where there is one.
    pub lr: u64,
}

/// Calls `look` while the thread is paused. The calling thread must end right afterwards: nothing
/// else lets go of a thread that has died or never paused.
pub fn while_paused<T>(
    tid: i32,
    lives: impl Fn() -> bool,
    look: impl FnOnce(Registers) -> T,
) -> nix::Result<T> {
    hurry();
    request(libc::PTRACE_SEIZE as _, tid, 0)?;
    request(libc::PTRACE_INTERRUPT as _, tid, 0)?;
    let mut all = until_paused(tid, lives)?;
    let cause = cause(tid)?;
    let is_event = cause.si_code >> 8 == libc::PTRACE_EVENT_STOP;
    let is_stopped_anyway = is_event && cause.si_signo != libc::SIGTRAP;
    if !is_stopped_anyway && restart_interrupted_call(&mut all) {
        let _ = transfer(libc::PTRACE_SETREGSET as _, tid, &mut all);
    }
    let seen = look(for_unwinding(&all));
    // A signal that came first has paused it in our place, and is lost unless it is handed back.
    let signal = if is_event { 0 } else { cause.si_signo };
    request(libc::PTRACE_DETACH as _, tid, signal)?;
    Ok(seen)
}

/// Asks for the shortest time slice, with which a thread that wakes runs first (Linux 6.12).
fn hurry() {
    const KEEP_POLICY: u64 = 8;
    // SAFETY: `sched_attr` is plain data that states its size, and 0 is the calling thread.
    unsafe {
        let mut wish: libc::sched_attr = mem::zeroed();
        wish.size = size_of_val(&wish) as u32;
        wish.sched_flags = KEEP_POLICY;
        wish.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
        wish.sched_runtime = 100_000;
        libc::syscall(libc::SYS_sched_setattr, 0, &wish, 0);
    }
}

/// Polls, since any other thread's `waitid` may take the news of the pause.
fn until_paused(tid: i32, lives: impl Fn() -> bool) -> nix::Result<libc::user_regs_struct> {
    let start = Instant::now();
    // SAFETY: it holds only integers.
    let mut all = unsafe { mem::zeroed() };
    loop {
        match transfer(libc::PTRACE_GETREGSET as _, tid, &mut all) {
            Err(Errno::ESRCH) => {}
            other => return other.map(|()| all),
        }
        let waited = start.elapsed();
        if waited > PATIENCE || (waited > LONGEST_NAP && !lives()) {
            return Err(Errno::ESRCH);
        }
        std::thread::sleep((waited / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
    }
}

fn request(request: c_int, tid: i32, number: c_int) -> nix::Result<()> {
    // SAFETY: the requests that come here take a number, not a pointer.
    let result = unsafe { libc::ptrace(request as _, tid, null_mut::<c_void>(), number as usize) };
    Errno::result(result).map(drop)
}

fn transfer(request: c_int, tid: i32, all: &mut libc::user_regs_struct) -> nix::Result<()> {
    let mut room = libc::iovec { iov_len: size_of_val(all), iov_base: (&raw mut *all).cast() };
    // SAFETY: the kernel stays within `room`, and any bytes are valid there.
    let result = unsafe { libc::ptrace(request as _, tid, libc::NT_PRSTATUS as usize, &mut room) };
    Errno::result(result).map(drop)
}

fn cause(tid: i32) -> nix::Result<libc::siginfo_t> {
    // SAFETY: `siginfo_t` is plain data, and is what the request fills.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        Errno::result(libc::ptrace(libc::PTRACE_GETSIGINFO, tid, null_mut::<c_void>(), &mut info))?;
        Ok(info)
    }
}

#[cfg(target_arch = "x86_64")]
fn for_unwinding(all: &libc::user_regs_struct) -> Registers {
    Registers { pc: all.rip, sp: all.rsp, fp: all.rbp, lr: 0 }
}

#[cfg(target_arch = "aarch64")]
fn for_unwinding(all: &libc::user_regs_struct) -> Registers {
    Registers { pc: all.pc, sp: all.sp, fp: all.regs[29], lr: all.regs[30] }
}

/// Calls such as `epoll_wait` fail when paused. This has the kernel repeat one, unless a signal
/// handler runs, for which it would have failed anyway. A `close` has closed even if it failed.
#[cfg(target_arch = "x86_64")]
fn restart_interrupted_call(all: &mut libc::user_regs_struct) -> bool {
    const ERESTARTNOHAND: i64 = 514;
    let call = all.orig_rax as i64;
    let failed = call >= 0 && call != libc::SYS_close && all.rax as i64 == -i64::from(libc::EINTR);
    if failed {
        all.rax = -ERESTARTNOHAND as u64;
    }
    failed
}

/// The result has overwritten the call's first argument, so the call cannot be repeated.
#[cfg(target_arch = "aarch64")]
fn restart_interrupted_call(_: &mut libc::user_regs_struct) -> bool {
    false
}
