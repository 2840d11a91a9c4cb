//! How a child finds its report page, as soon as the library is loaded.

use std::ffi::{c_int, c_void};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use super::crash::{self, SignalStack};
use super::descriptors;
use super::page::{Page, SharedPage};
use crate::sys::sync::Mutex;
use crate::sys::view::{Atomics, Mapped};

pub const VARIABLE: &str = "PCOORD_CHILD";
const VERSION: u32 = 1;

/// The value of `VARIABLE`. Descendants inherit it, so it is checked rather than trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub parent: u32,
    /// Zero for an ordinary program.
    pub role: u32,
    pub page_descriptor: RawFd,
    pub page_inode: u64,
}

impl Ticket {
    pub fn encode(self) -> String {
        let Self { parent, role, page_descriptor, page_inode } = self;
        format!("{VERSION}:{parent}:{role}:{page_descriptor}:{page_inode}")
    }

    fn decode(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        fields.next()?.parse().ok().filter(|version: &u32| *version == VERSION)?;
        Some(Self {
            parent: fields.next()?.parse().ok()?,
            role: fields.next()?.parse().ok()?,
            page_descriptor: fields.next()?.parse().ok()?,
            page_inode: fields.next()?.parse().ok()?,
        })
    }
}

struct Startup {
    /// The crash handler also runs in a `vfork` of this process, which `ProcessLocal` cannot tell.
    pid: u32,
    /// Absent when a wrapper, such as a shell script, stands between pcoord and this process.
    role: Option<u32>,
    page: Option<SharedPage>,
    /// The number and inode of each descriptor passed, copied before anyone can write to the page.
    passed: Mutex<Option<Vec<(RawFd, u64)>>>,
}

static STARTUP: OnceLock<Option<Startup>> = OnceLock::new();

pub(in crate::sys) fn begin() {
    STARTUP.get_or_init(start);
}

fn start() -> Option<Startup> {
    let ticket = Ticket::decode(&std::env::var(VARIABLE).ok()?)?;
    let started_by_pcoord = ticket.parent == std::os::unix::process::parent_id();
    // SAFETY: the ticket is the parent's, and this runs once.
    let page = unsafe { descriptors::adopt(ticket.page_descriptor, ticket.page_inode) }
        .and_then(|memfd| SharedPage::map(memfd).ok());
    if started_by_pcoord && page.is_some() {
        std::mem::forget(SignalStack::install());
        crash::install_handlers(on_fatal_signal);
        record_exit_code();
    }
    let passed = page.as_ref().filter(|_| ticket.role != 0).map(|page| {
        let passed = page.descriptors.iter().take(page.descriptor_count.load(Relaxed) as usize);
        passed.map(|fd| (fd.number.load(Relaxed), fd.inode.load(Relaxed))).collect()
    });
    let role = started_by_pcoord.then_some(ticket.role);
    Some(Startup { pid: std::process::id(), role, page, passed: Mutex::new(passed) })
}

unsafe extern "C" fn on_fatal_signal(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: these are the arguments of the running handler.
    unsafe { crash::record_and_die(own_page(), signal, info, context) }
}

fn startup() -> Option<&'static Startup> {
    let startup = STARTUP.get()?.as_ref()?;
    (startup.pid == std::process::id()).then_some(startup)
}

/// The page that this process reports through. A fork of a child has none.
pub fn own_page() -> Option<&'static Page> {
    startup()?.page.as_deref()
}

/// What lies at `offset` in that page's file, if the parent has made it long enough.
pub fn behind_own_page<T: Atomics>(offset: usize) -> Option<Mapped<T>> {
    startup()?.page.as_ref()?.sibling(offset)
}

/// `None` unless pcoord itself started this process.
pub fn own_role() -> Option<u32> {
    startup()?.role
}

/// Takes the descriptors that the parent passed. `None` if one has been closed or taken.
pub fn take_descriptors() -> Option<Vec<OwnedFd>> {
    let passed = startup()?.passed.lock().take()?;
    // SAFETY: the list is the parent's, and can be taken only once.
    passed.into_iter().map(|(number, inode)| unsafe { descriptors::adopt(number, inode) }).collect()
}

/// The parent's only way to learn the code on an older kernel, if its host reaps the child.
fn record_exit_code() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn record(code: c_int, _: *mut c_void) {
        if let Some(page) = own_page() {
            if code != 0 && code as u8 == 0 && page.message.load().is_empty() {
                page.message.store(&[b"its exit code was a multiple of 256, which wraps to 0"]);
            }
            let code = u32::from(code as u8);
            if code != 0 {
                page.note_failure();
            }
            page.exit_code.store(code + 1, Relaxed);
        }
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { on_exit(record, std::ptr::null_mut()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_round_trips_and_junk_is_ignored() {
        let ticket = Ticket { parent: 7, role: 2, page_descriptor: 5, page_inode: 1 << 40 };
        assert_eq!(Ticket::decode(&ticket.encode()), Some(ticket));
        for junk in ["", "1", "1:7:2:5", "2:7:2:5:9", "1:x:2:5:9"] {
            assert_eq!(Ticket::decode(junk), None, "{junk}");
        }
    }
}
