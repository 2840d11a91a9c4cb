//! Memory for users' data, where a shortage must be an error and not the end of the host.

use std::alloc::{Layout, alloc, alloc_zeroed};
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use once_cell::race::OnceBool;

use super::memory::{Mapping, page_size};
use crate::{Error, Result};

/// Backs a range with pages now, so that a shortage is an error here and not SIGBUS in a copy.
/// Kernels before 5.14 cannot, and there pages come at the first touch.
#[cold]
pub fn commit(memory: &Mapping, offset: usize, len: usize) -> Result<()> {
    let slack = offset % page_size();
    let start = memory.pointer(offset - slack, len + slack);
    // SAFETY: the range is inside the mapping, and populating it changes none of its bytes.
    let outcome = unsafe { libc::madvise(start.cast(), len + slack, libc::MADV_POPULATE_WRITE) };
    match Errno::result(outcome) {
        Err(Errno::ENOMEM | Errno::EFAULT) => Err(no_memory(len)),
        _ => Ok(()),
    }
}

/// Returns freed pages to the system. It locks the whole heap, so it is not for a host's process.
pub fn trim() {
    // SAFETY: it touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}

/// Spares each new thread a heap of its own. It holds for the whole process, so it is not for a host's.
pub fn share_one_heap() {
    // SAFETY: it only sets a limit.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// As `vec![0; len]`, whose untouched pages cost nothing.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let layout = Layout::array::<u8>(len.max(1)).map_err(|_| no_memory(len))?;
    // SAFETY: the layout's size is not zero.
    let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(|| no_memory(len))?;
    // SAFETY: the global allocator gave these bytes with a byte vector's layout, and zeroed them.
    Ok(unsafe { Vec::from_raw_parts(start.as_ptr(), len, layout.size()) })
}

/// As `Vec::with_capacity`. `try_reserve` takes a slower way round.
#[inline(always)]
pub fn with_capacity(len: usize) -> Result<Vec<u8>> {
    let layout = Layout::array::<u8>(len.max(1)).map_err(|_| no_memory(len))?;
    // SAFETY: the layout's size is not zero.
    let start = NonNull::new(unsafe { alloc(layout) }).ok_or_else(|| no_memory(len))?;
    // SAFETY: the global allocator gave these bytes with a byte vector's layout.
    Ok(unsafe { Vec::from_raw_parts(start.as_ptr(), 0, layout.size()) })
}

/// As `to_vec`.
#[inline]
pub fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = with_capacity(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// As `reserve`, which doubles if it can.
#[inline]
pub fn grow<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    let grown = vector.try_reserve(more).or_else(|_| vector.try_reserve_exact(more));
    grown.map_err(|_| no_memory(vector.len().saturating_add(more).saturating_mul(size_of::<T>())))
}

/// An empty vector with room for `count` items.
pub fn reserved<T>(count: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    grow(&mut vector, count).map(|()| vector)
}

/// As `collect`.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = reserved(items.len())?;
    vector.extend(items);
    Ok(vector)
}

/// Asks for memory and gives it back: for what other crates' code is about to allocate.
#[inline]
pub fn check_room(len: usize) -> Result<()> {
    const WORTH_A_CHECK: usize = 256 << 10;
    if len >= WORTH_A_CHECK {
        std::hint::black_box(with_capacity(len)?);
    }
    Ok(())
}

/// False if `ulimit -v` leaves less than `len`.
pub fn has_address_space(len: usize) -> bool {
    let limit = getrlimit(Resource::RLIMIT_AS).map_or(RLIM_INFINITY, |(soft, _)| soft);
    if limit == RLIM_INFINITY {
        return true;
    }
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = statm.split(' ').next().and_then(|pages| pages.parse::<usize>().ok());
    (pages.unwrap_or(0) * page_size() + len) as u64 <= limit
}

/// True where touching a page of shared memory can be SIGBUS, unless it was committed.
pub fn overcommit_is_off() -> bool {
    static IS_OFF: OnceBool = OnceBool::new();
    IS_OFF.get_or_init(|| {
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
    })
}

#[cold]
pub fn no_memory(len: usize) -> Error {
    Error::system(format_args!("reserving {len} bytes"), Errno::ENOMEM)
}
