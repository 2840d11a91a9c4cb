//! The fatal-signal handler of a child. It records addresses only, without allocating; the parent
//! turns them into names.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{mem, ptr, slice};

use super::page::{Module, NO_MODULE, Page};

const FATAL_SIGNALS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
    libc::SIGTRAP,
    libc::SIGSYS,
];
const SIGNAL_STACK_BYTES: usize = 256 << 10;
/// A corrupt process can leave the unwinder stuck on the loader's lock.
const RECORDING_LIMIT_SECONDS: libc::time_t = 2;

/// Handles each fatal signal that still has its default disposition.
pub(super) fn install_handlers(
    handler: unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void),
) {
    // SAFETY: `sigaction` is plain data, and the handler has the signature that SA_SIGINFO needs.
    unsafe {
        let mut ours: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = handler as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigfillset(&mut ours.sa_mask);
        for signal in FATAL_SIGNALS {
            let mut current: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut current);
            if current.sa_sigaction == libc::SIG_DFL {
                libc::sigaction(signal, &ours, ptr::null_mut());
            }
        }
    }
}

/// Where the handler runs when the thread's own stack is exhausted.
pub struct SignalStack(*mut c_void);

impl SignalStack {
    /// `None` if this thread already has one.
    pub fn install() -> Option<Self> {
        // SAFETY: the stack is a fresh mapping, which `drop` withdraws before unmapping it.
        unsafe {
            if current_signal_stack().ss_flags & libc::SS_DISABLE == 0 {
                return None;
            }
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
            let base = libc::mmap(ptr::null_mut(), SIGNAL_STACK_BYTES, access, flags, -1, 0);
            if base == libc::MAP_FAILED {
                return None;
            }
            let stack = libc::stack_t { ss_sp: base, ss_flags: 0, ss_size: SIGNAL_STACK_BYTES };
            libc::sigaltstack(&stack, ptr::null_mut());
            Some(Self(base))
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: the type is not `Send`, so this is the thread that used the mapping.
        unsafe {
            let current = current_signal_stack();
            if current.ss_sp == self.0 {
                libc::sigaltstack(
                    &libc::stack_t { ss_flags: libc::SS_DISABLE, ..current },
                    ptr::null_mut(),
                );
            }
            libc::munmap(self.0, SIGNAL_STACK_BYTES);
        }
    }
}

fn current_signal_stack() -> libc::stack_t {
    // SAFETY: `stack_t` is plain data, and nothing is changed.
    unsafe {
        let mut current = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut current);
        current
    }
}

/// # Safety
/// The last three arguments must be those of the running handler.
pub(super) unsafe fn record_and_die(
    page: Option<&Page>,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    static RECORDING_THREAD: AtomicI32 = AtomicI32::new(0);
    // SAFETY: the kernel passes valid pointers. A host's handler that chains to this one may pass
    // null, which is checked.
    unsafe {
        if let Some(page) = page {
            let thread = libc::syscall(libc::SYS_gettid) as i32;
            match RECORDING_THREAD.compare_exchange(0, thread, Relaxed, Relaxed) {
                Ok(_) => {
                    page.note_failure();
                    page.signal.store(signal, Relaxed);
                    let timer = kill_self_after(RECORDING_LIMIT_SECONDS);
                    if let (Some(info), false) = (info.as_ref(), context.is_null()) {
                        record_stack(page, info, context.cast());
                    }
                    // It would cut a core dump short.
                    libc::syscall(libc::SYS_timer_delete, timer);
                }
                // The first thread to crash ends the process once its stack is recorded.
                Err(first) if first != thread => loop {
                    libc::pause();
                },
                Err(_) => {}
            }
        }
        // Delivered when the handler returns, so a core dump shows the original fault.
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Returns the timer's id, or -1.
fn kill_self_after(seconds: libc::time_t) -> c_int {
    // SAFETY: both structures are plain data, and the kernel's timer id is an `int`.
    unsafe {
        let mut event: libc::sigevent = mem::zeroed();
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        let mut when: libc::itimerspec = mem::zeroed();
        when.it_value.tv_sec = seconds;
        let mut timer: c_int = -1;
        if libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut timer) == 0 {
            libc::syscall(libc::SYS_timer_settime, timer, 0, &when, 0usize);
        }
        timer
    }
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

struct Walk<'a> {
    page: &'a Page,
    interrupted_at: usize,
    past_handler: bool,
}

/// # Safety
/// `context` must be the one given to the running handler.
unsafe fn record_stack(page: &Page, info: &libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the caller's promise. The registers are put back before the handler returns.
    unsafe {
        let registers = &raw mut (*context).uc_mcontext;
        let original = registers.read();
        // A call through a bad pointer leaves the counter where there is no code to unwind.
        if !record_frame(page, program_counter(&original))
            && info.si_signo == libc::SIGSEGV
            && info.si_addr() as usize == program_counter(&original)
        {
            return_to_caller(&mut *registers);
            record_frame(page, program_counter(&*registers));
        }
        let mut walk =
            Walk { page, interrupted_at: program_counter(&*registers), past_handler: false };
        _Unwind_Backtrace(visit_frame, (&raw mut walk).cast());
        registers.write(original);
    }
}

#[cfg(target_arch = "x86_64")]
fn program_counter(registers: &libc::mcontext_t) -> usize {
    registers.gregs[libc::REG_RIP as usize] as usize
}

/// # Safety
/// The stack pointer must be readable, as it is right after a call.
#[cfg(target_arch = "x86_64")]
unsafe fn return_to_caller(registers: &mut libc::mcontext_t) {
    let stack = registers.gregs[libc::REG_RSP as usize];
    // SAFETY: the caller's promise.
    registers.gregs[libc::REG_RIP as usize] = unsafe { (stack as *const i64).read_unaligned() } - 1;
    registers.gregs[libc::REG_RSP as usize] = stack + 8;
}

#[cfg(target_arch = "aarch64")]
fn program_counter(registers: &libc::mcontext_t) -> usize {
    registers.pc as usize
}

/// # Safety
/// None on this architecture, where the return address is in a register.
#[cfg(target_arch = "aarch64")]
unsafe fn return_to_caller(registers: &mut libc::mcontext_t) {
    registers.pc = registers.regs[30].wrapping_sub(4);
}

extern "C" fn visit_frame(frame: *mut c_void, walk: *mut c_void) -> c_int {
    const CONTINUE: c_int = 0;
    const STOP: c_int = 5;
    // SAFETY: the unwinder passes its own frame, and the `Walk` that it was given.
    let (address, walk) = unsafe { (_Unwind_GetIP(frame), &mut *walk.cast::<Walk>()) };
    if !walk.past_handler {
        walk.past_handler = address == walk.interrupted_at;
    } else if address != 0 {
        // A return address may belong to the next line or function; the call is just before it.
        record_frame(walk.page, address - 1);
    }
    match (walk.page.frame_count.load(Relaxed) as usize) < walk.page.frames.len() {
        true => CONTINUE,
        false => STOP,
    }
}

struct Search<'a> {
    page: &'a Page,
    address: u64,
    module: u32,
}

/// Returns whether the address lies in a loaded file.
fn record_frame(page: &Page, address: usize) -> bool {
    let mut search = Search { page, address: address as u64, module: NO_MODULE };
    // SAFETY: the callback expects a `Search`, which outlives the call.
    let found = unsafe { libc::dl_iterate_phdr(Some(visit_module), (&raw mut search).cast()) };
    let index = page.frame_count.load(Relaxed);
    if let Some(frame) = page.frames.get(index as usize) {
        frame.address.store(search.address, Relaxed);
        frame.module.store(search.module, Relaxed);
        page.frame_count.store(index + 1, Release);
    }
    found != 0
}

extern "C" fn visit_module(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description, and the `Search` that it was given.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<Search>()) };
    let offset = search.address.wrapping_sub(info.dlpi_addr);
    let holds_address = |segment: &libc::Elf64_Phdr| {
        segment.p_type == libc::PT_LOAD && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
    };
    if !segments(info).iter().any(holds_address) {
        return 0;
    }
    let key = info.dlpi_phdr as u64;
    for (index, module) in search.page.modules.iter().enumerate() {
        if module.key.load(Relaxed) == 0 {
            describe_module(module, info);
            module.key.store(key, Relaxed);
        }
        if module.key.load(Relaxed) == key {
            module.base.store(info.dlpi_addr, Relaxed);
            search.module = index as u32;
            break;
        }
    }
    1
}

fn segments(info: &libc::dl_phdr_info) -> &[libc::Elf64_Phdr] {
    // SAFETY: the loader keeps a module's program headers mapped.
    unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) }
}

fn describe_module(module: &Module, info: &libc::dl_phdr_info) {
    let mut buffer = [0u8; libc::PATH_MAX as usize];
    let (start, room) = (buffer.as_mut_ptr().cast(), buffer.len());
    // SAFETY: the name is a C string, and `buffer` has the size that both calls are told.
    unsafe {
        match CStr::from_ptr(info.dlpi_name).to_bytes() {
            [] => {
                let len = libc::readlink(c"/proc/self/exe".as_ptr(), start, room);
                module.path.store(&[&buffer[..len.max(0) as usize]]);
            }
            name @ [b'/', ..] => module.path.store(&[name]),
            relative => {
                let len = libc::syscall(libc::SYS_getcwd, start, room) - 1;
                let directory = &buffer[..len.max(0) as usize];
                module.path.store(&[directory, b"/", relative]);
            }
        }
    }
    let note_segments = segments(info).iter().filter(|s| s.p_type == libc::PT_NOTE);
    for segment in note_segments {
        let start = info.dlpi_addr.wrapping_add(segment.p_vaddr) as *const u8;
        // SAFETY: a note segment lies inside a loaded one.
        let notes = unsafe { slice::from_raw_parts(start, segment.p_memsz as usize) };
        if let Some(id) = build_id(notes) {
            module.build_id.store(&[id]);
        }
    }
}

fn build_id(mut notes: &[u8]) -> Option<&[u8]> {
    const NT_GNU_BUILD_ID: usize = 3;
    loop {
        let word = |at: usize| Some(u32::from_ne_bytes(*notes.get(at..)?.first_chunk()?) as usize);
        let (name_len, value_len, kind) = (word(0)?, word(4)?, word(8)?);
        let value_at = 12 + name_len.next_multiple_of(4);
        if kind == NT_GNU_BUILD_ID && notes.get(12..value_at)? == b"GNU\0" {
            return notes.get(value_at..value_at + value_len);
        }
        notes = notes.get(value_at + value_len.next_multiple_of(4)..)?;
    }
}
