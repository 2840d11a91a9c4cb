//! Shared memory with no name: it counts against no `/dev/shm`, and goes with its last user.

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};

use crate::error::Doing;
use crate::{Kind, Result, bail};

pub const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A zero-filled memfd of a fixed size, whose pages are allocated when first touched. Sealed, so
/// that no peer can shrink it and cause SIGBUS. `label` shows in `/proc/PID/maps`.
pub fn create(label: &str, len: usize) -> Result<OwnedFd> {
    create_sealed(label, len, SealFlag::F_SEAL_GROW)
}

/// As `create`, but empty until `allocate` makes it grow.
pub fn create_growing(label: &str) -> Result<OwnedFd> {
    create_sealed(label, 0, SealFlag::empty())
}

fn create_sealed(label: &str, len: usize, seals: SealFlag) -> Result<OwnedFd> {
    check_file_size(len)?;
    let create = || {
        let fd = memfd_create(label, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        let file = File::from(super::fd::above_stdio(fd)?);
        file.set_len(len as u64)?;
        let seals = seals | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        std::io::Result::Ok(file.into())
    };
    create().doing(format_args!("creating {len} bytes of shared memory"))
}

/// Growing a file past this limit raises SIGXFSZ, which would kill the host.
fn check_file_size(len: usize) -> Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE).doing("reading ulimit -f")?;
    if len as u64 > limit {
        bail!(Limit, "{len} bytes of shared memory are needed; ulimit -f allows {limit}");
    }
    Ok(())
}

/// Backs a range of a memfd with pages, so that touching one later cannot raise SIGBUS.
pub fn allocate(memfd: impl AsFd, offset: usize, len: usize) -> Result<()> {
    // A signal undoes a whole call, so a profiler's timer could starve a long one.
    const STEP: usize = 2 << 20;
    check_file_size(offset + len)?;
    for start in (offset..offset + len).step_by(STEP) {
        let step = STEP.min(offset + len - start);
        while let Err(errno) = fallocate(&memfd, FallocateFlags::empty(), start as i64, step as i64)
        {
            if errno != Errno::EINTR {
                bail!(Limit, "{len} bytes of memory are needed: {}", errno.desc());
            }
        }
    }
    Ok(())
}

pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Refuses a descriptor that its sender could still shrink.
fn sealed_size(memfd: impl AsFd) -> Result<NonZeroUsize> {
    let seals = fcntl(&memfd, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
    let len = nix::sys::stat::fstat(&memfd).doing("sizing shared memory")?.st_size as usize;
    NonZeroUsize::new(len)
        .filter(|_| seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK)))
        .ok_or_else(|| Kind::Protocol.error("the descriptor is not sealed shared memory"))
}

/// A whole memfd, mapped for reading and writing. Another process may change any byte at any time,
/// so access is by atomics and copies, and what is read must be checked. Nothing in `sys`
/// gives a reference to its plain bytes.
///
/// Copies are `memmove`, since Rust has no bytewise atomic one. A protocol must order its own
/// copies by atomics; one that races with a broken peer is garbled, but stays in bounds.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    /// The address range that it lies in.
    reserved: (NonNull<c_void>, usize),
}

// SAFETY: the mapping belongs to no thread, and its methods allow for concurrent writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The descriptor may be closed after.
    pub fn new(memfd: impl AsFd) -> Result<Self> {
        let len = sealed_size(&memfd)?;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap(None, len, READ_WRITE, MapFlags::MAP_SHARED, memfd, 0) }
            .doing(format_args!("mapping {len} bytes of shared memory"))?;
        Ok(Self { base: start.cast(), len: len.get(), reserved: (start, len.get()) })
    }

    /// As `new`, on a huge page's boundary, so that it can be backed by them.
    pub fn for_huge_pages(memfd: impl AsFd) -> Result<Self> {
        let len = sealed_size(&memfd)?;
        let refused = |errno: Errno| {
            Kind::Limit.error(format!("{len} bytes of address space are needed: {}", errno.desc()))
        };
        let room = len.saturating_add(HUGE_PAGE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start =
            unsafe { mmap_anonymous(None, room, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }
                .map_err(refused)?;
        let base = start.map_addr(|at| at.saturating_add(at.get().wrapping_neg() % HUGE_PAGE));
        let mapping = Self { base: base.cast(), len: len.get(), reserved: (start, room.get()) };
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: this replaces only part of the range that was reserved above.
        unsafe { mmap(Some(base.addr()), len, READ_WRITE, flags, memfd, 0) }.map_err(refused)?;
        Ok(mapping)
    }

    /// Asks for one huge page in place of the small ones at `offset`. False if there is none.
    pub fn use_huge_page(&self, offset: usize) -> bool {
        const MADV_COLLAPSE: i32 = 25;
        let start = self.pointer(offset, HUGE_PAGE).cast();
        // SAFETY: inside the mapping, and the advice keeps its contents.
        unsafe { libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE) == 0 }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`. Panics if they are not all inside the mapping.
    #[inline]
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "outside the shared region");
        self.base.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn u32_at(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4), "misaligned word");
        // SAFETY: in bounds, aligned since the base is a page, and mapped for as long as `self`.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    #[inline]
    pub fn u64_at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "misaligned word");
        // SAFETY: in bounds, aligned since the base is a page, and mapped for as long as `self`.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both ranges are in bounds. A peer that writes meanwhile only garbles the copy.
        unsafe { self.pointer(offset, into.len()).copy_to(into.as_mut_ptr(), into.len()) }
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: both ranges are in bounds, and `copy_from` allows them to overlap.
        unsafe { self.pointer(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.reserved.0, self.reserved.1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_mappings_share_bytes_and_the_size_is_fixed() {
        let memfd = create("test", 8192).unwrap();
        let (first, second) = (Mapping::new(&memfd).unwrap(), Mapping::new(&memfd).unwrap());
        first.write(8190, b"hi");
        let mut seen = [0; 2];
        second.read(8190, &mut seen);
        assert_eq!(&seen, b"hi");
        assert!(File::from(memfd).set_len(0).is_err());
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4096).unwrap();
        assert_eq!(Mapping::new(&file).unwrap_err().kind, crate::Kind::Protocol);
    }
}
