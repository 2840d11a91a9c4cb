//! `pcoord_source_t` and `pcoord_sampler_t`.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::Result;
use crate::ffi::args::{self, UserPointer};
use crate::ffi::options::{self, Options};
use crate::ffi::worker;
use crate::loader::{Sampler, Source};

/// Items in sequence. The functions run on one library thread, and return 0 for success;
/// `return pcoord_fail("...")` ends the epoch with that error.
#[repr(C)]
pub struct pcoord_source_t {
    pub size: usize,
    pub user: *mut c_void,
    /// Points *data at the next item, which must stay valid until the next call. Leaving *data NULL
    /// ends the epoch.
    pub next: Option<
        unsafe extern "C" fn(user: *mut c_void, data: *mut *const c_void, len: *mut usize) -> c_int,
    >,
    /// Optional; goes to the start of an epoch, the first included.
    pub reset: Option<unsafe extern "C" fn(user: *mut c_void, epoch: u64) -> c_int>,
}

// SAFETY: size-first, four words, and every field may be zero.
unsafe impl Options for pcoord_source_t {
    const FIRST_SIZE: usize = 32;
}

/// Chooses each step's samples. The function runs on one library thread, ahead of the batches, and
/// returns 0 for success; `return pcoord_fail("...")` ends the epoch with that error.
#[repr(C)]
pub struct pcoord_sampler_t {
    pub size: usize,
    pub user: *mut c_void,
    /// Writes a step's indices, for all ranks. *count is global_batch_size, the room that there is:
    /// lower it for a shorter step, or set it to 0 to end the epoch. Every rank must choose alike,
    /// from the epoch, the step and the seed, which follows from those two and the pool's.
    pub choose: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            epoch: u64,
            step: u64,
            seed: u64,
            indices: *mut u64,
            count: *mut usize,
        ) -> c_int,
    >,
}

// SAFETY: size-first, three words, and every field may be zero.
unsafe impl Options for pcoord_sampler_t {
    const FIRST_SIZE: usize = 24;
}

struct CSource {
    user: UserPointer,
    next: unsafe extern "C" fn(*mut c_void, *mut *const c_void, *mut usize) -> c_int,
    reset: Option<unsafe extern "C" fn(*mut c_void, u64) -> c_int>,
}

impl Source for CSource {
    fn reset(&mut self, epoch: u64) -> Result<()> {
        // SAFETY: the function and its pointer came from the caller's source.
        self.reset
            .map_or(Ok(()), |reset| worker::callback(|| unsafe { reset(self.user.get(), epoch) }))
    }

    fn next(&mut self) -> Result<Option<&[u8]>> {
        let (mut data, mut len) = (ptr::null(), 0);
        // SAFETY: as above.
        worker::callback(|| unsafe { (self.next)(self.user.get(), &mut data, &mut len) })?;
        // SAFETY: the header's contract: the item is valid until the next call.
        (!data.is_null() || len != 0)
            .then(|| unsafe { args::bytes(data, len, "*data") })
            .transpose()
    }
}

pub(super) unsafe fn read_source(given: *const pcoord_source_t) -> Result<Box<dyn Source>> {
    // SAFETY: the caller's contract.
    let pcoord_source_t { user, next, reset, .. } =
        unsafe { options::read(given, "options.source") }?;
    let next = next.ok_or_else(|| args::null("options.source.next"))?;
    Ok(Box::new(CSource { user: UserPointer(user), next, reset }))
}

struct CSampler {
    user: UserPointer,
    choose: unsafe extern "C" fn(*mut c_void, u64, u64, u64, *mut u64, *mut usize) -> c_int,
}

impl Sampler for CSampler {
    fn choose(&mut self, epoch: u64, step: u64, seed: u64, indices: &mut [u64]) -> Result<usize> {
        let mut count = indices.len();
        // SAFETY: the function and its pointer came from the caller's sampler.
        worker::callback(|| unsafe {
            (self.choose)(self.user.get(), epoch, step, seed, indices.as_mut_ptr(), &mut count)
        })?;
        Ok(count)
    }
}

pub(super) unsafe fn read_sampler(given: *const pcoord_sampler_t) -> Result<Box<dyn Sampler>> {
    // SAFETY: the caller's contract.
    let pcoord_sampler_t { user, choose, .. } = unsafe { options::read(given, "options.sampler") }?;
    let choose = choose.ok_or_else(|| args::null("options.sampler.choose"))?;
    Ok(Box::new(CSampler { user: UserPointer(user), choose }))
}
