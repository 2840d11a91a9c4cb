//! `pcoord_loader_*` and `pcoord_batch_*`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::args::{self, Out, UserPointer};
use super::options::{self, Options};
use super::pool::lending::Lender;
use super::pool::options::pcoord_pool_options_t;
use super::pool::stats::{self, pcoord_pool_stats_t};
use super::status::pcoord_status_t;
use super::{barrier, pool, worker};
use crate::loader::{self, Batch, Loader, OnBad, Remainder, Samples, Source};
use crate::{Result, bail, text};

/// Visit an index range in a new order each epoch. Every rank must have the same seed.
pub const PCOORD_LOADER_SHUFFLE: u32 = 256;
/// Deliver only the batches that are full on every rank.
pub const PCOORD_LOADER_DROP_LAST: u32 = 512;
/// Do not even out the ranks' shares by repeating samples. A last batch may then be empty.
pub const PCOORD_LOADER_NO_REPEAT: u32 = 1024;

/// A bad sample keeps its place in the batch, as zeroes.
pub const PCOORD_BAD_REPORT: u32 = 0;
/// A bad sample is left out, so its batch is shorter, and may be empty.
pub const PCOORD_BAD_SKIP: u32 = 1;
/// A good sample takes a bad one's place: another index, or a copy of one in the same batch.
pub const PCOORD_BAD_REPLACE: u32 = 2;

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

#[repr(C)]
pub struct pcoord_loader_options_t {
    pub size: usize,
    /// Required: the workers. Each task makes one sample. Its tag is the sample's index; its input
    /// is the source's item, or the index as a uint64_t; its seed differs by epoch, rank and
    /// position. Here depth counts batches (default: 4), max_queued counts items read ahead of
    /// them, and max_output stays 0.
    pub pool: *const pcoord_pool_options_t,
    /// The samples are the indices below this, over all ranks; or ...
    pub samples: u64,
    /// ... the items of this source. Each rank reads them all, and keeps one in world_size.
    pub source: *const pcoord_source_t,
    /// Required: the bytes of one sample. Samples lie back to back, so a task's output is 64-byte
    /// aligned only if this is a multiple of 64.
    pub sample_size: usize,
    /// Samples in one of this rank's batches. Default: 1.
    pub batch_size: u32,
    pub rank: u32,
    /// Default: 1.
    pub world_size: u32,
    /// PCOORD_LOADER_* flags.
    pub flags: u32,
    /// A PCOORD_BAD_* value.
    pub on_bad: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: size-first, without padding, and every field may be zero.
unsafe impl Options for pcoord_loader_options_t {
    const FIRST_SIZE: usize = 64;
}

/// A sample whose task failed, crashed or timed out.
#[repr(C)]
pub struct pcoord_bad_sample_t {
    /// As in pcoord_result_t.
    pub status: pcoord_status_t,
    pub error: *const c_char,
    pub index: u64,
    /// The place in the batch that was zeroed or refilled; SIZE_MAX if it was left out.
    pub position: usize,
}

/// Everything in it is valid until it is released.
#[repr(C)]
#[derive(Default)]
pub struct pcoord_batch_t {
    /// count * sample_size contiguous bytes in the arena, 64-byte aligned.
    pub data: *mut c_void,
    pub count: usize,
    pub sample_size: usize,
    /// Each sample's index.
    pub indices: *const u64,
    /// The bytes of output that each sample's task asked for. The rest of the sample is zero.
    pub lens: *const usize,
    pub epoch: u64,
    /// Counts from 0 in each epoch. To resume after this batch, start at number + 1.
    pub number: u64,
    /// Every bad sample met in making this batch, whatever became of it.
    pub bad: *const *const pcoord_bad_sample_t,
    pub bad_count: usize,
}

/// A pool whose workers fill batches.
pub struct pcoord_loader_t(Arc<Lender<Loader, OwnedBatch>>);

#[repr(C)]
#[derive(Default)]
struct OwnedBatch {
    view: pcoord_batch_t,
    bad: Vec<(pcoord_bad_sample_t, CString)>,
    bad_pointers: Vec<*const pcoord_bad_sample_t>,
}

impl OwnedBatch {
    /// The view points into the batch, which the loader leaves alone until it is released.
    fn fill(&mut self, batch: &Batch, data: *mut u8, sample_size: usize) {
        self.bad.clear();
        self.bad.extend(batch.bad.iter().map(|bad| {
            let (status, index) = (bad.error.kind as pcoord_status_t, bad.index);
            let (message, position) =
                (text::c_string(&bad.error.message), bad.position.unwrap_or(usize::MAX));
            (pcoord_bad_sample_t { status, error: message.as_ptr(), index, position }, message)
        }));
        self.bad_pointers.clear();
        self.bad_pointers.extend(self.bad.iter().map(|(view, _)| ptr::from_ref(view)));
        self.view = pcoord_batch_t {
            data: data.cast(),
            count: batch.indices.len(),
            sample_size,
            indices: batch.indices.as_ptr(),
            lens: batch.lens.as_ptr(),
            epoch: batch.epoch,
            number: batch.number,
            bad: self.bad_pointers.as_ptr(),
            bad_count: self.bad.len(),
        };
    }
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

unsafe fn read_samples(given: &pcoord_loader_options_t) -> Result<Samples> {
    let shuffle = given.flags & PCOORD_LOADER_SHUFFLE != 0;
    match (given.samples, given.source.is_null()) {
        (0, true) => bail!(Invalid, "options.samples is 0 and options.source is NULL"),
        (len, true) => Ok(Samples::Range { len, shuffle }),
        (1.., false) => bail!(Invalid, "options sets both samples and source"),
        _ if shuffle => bail!(
            Invalid,
            "options.flags asks to shuffle a source, which must shuffle itself in reset"
        ),
        _ => {
            // SAFETY: the caller's contract.
            let pcoord_source_t { user, next, reset, .. } =
                unsafe { options::read(given.source, "options.source") }?;
            let next = next.ok_or_else(|| args::null("options.source.next"))?;
            Ok(Samples::Stream(Box::new(CSource { user: UserPointer(user), next, reset })))
        }
    }
}

unsafe fn read_options<'a>(given: *const pcoord_loader_options_t) -> Result<loader::Options<'a>> {
    // SAFETY: the caller's contract.
    let given = unsafe { options::read_required(given, "options") }?;
    let known = PCOORD_LOADER_SHUFFLE | PCOORD_LOADER_DROP_LAST | PCOORD_LOADER_NO_REPEAT;
    let remainder = match args::flags(given.flags, known, "options.flags")? {
        flags if flags & PCOORD_LOADER_DROP_LAST != 0 => Remainder::Drop,
        flags if flags & PCOORD_LOADER_NO_REPEAT != 0 => Remainder::Uneven,
        _ => Remainder::Repeat,
    };
    let on_bad = match given.on_bad {
        PCOORD_BAD_REPORT => OnBad::Report,
        PCOORD_BAD_SKIP => OnBad::Skip,
        PCOORD_BAD_REPLACE => OnBad::Replace,
        other => bail!(Invalid, "options.on_bad is {other}, which is not a PCOORD_BAD_ value"),
    };
    if given.reserved != 0 {
        bail!(Unsupported, "options.reserved is not 0");
    }
    // SAFETY: the caller's contract.
    let (pool, samples) =
        unsafe { (pool::options::read(given.pool, "options.pool")?, read_samples(&given)?) };
    let pcoord_loader_options_t { sample_size, batch_size, rank, world_size, .. } = given;
    Ok(loader::Options {
        pool,
        samples,
        sample_size,
        batch_size,
        rank,
        world_size,
        remainder,
        on_bad,
    })
}

unsafe fn borrow<'a>(loader: *mut pcoord_loader_t) -> Result<&'a Loader> {
    // SAFETY: the caller's contract.
    Ok(&unsafe { args::handle(loader, "loader") }?.0.owner)
}

/// As pcoord_pool_create. The workers last for the loader's life; no epoch has started yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_create(
    options: *const pcoord_loader_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_loader_t,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_create", || {
        // SAFETY: the header's contract.
        let (out, options) = unsafe { (Out::new(out, "out")?, read_options(options)?) };
        let loader = Loader::create(options, args::timeout(timeout_ms, "timeout_ms")?)?;
        out.give(pcoord_loader_t(Lender::new(loader.shape()?.buffers, loader)?));
        Ok(())
    })
}

/// Begins an epoch at first_batch, with the samples and seeds that it would have had if begun at 0.
/// What is left of the current epoch is dropped; held batches stay valid. Does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_start(
    loader: *mut pcoord_loader_t,
    epoch: u64,
    first_batch: u64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_loader_start", || unsafe { borrow(loader) }?.start(epoch, first_batch))
}

/// Takes the next batch, which the caller must release. Every rank gets the same number of them,
/// whatever samples are bad. PCOORD_DONE at the epoch's end, and only then: a source's failure is
/// PCOORD_ERR_FAILED, after the batches before it. PCOORD_ERR_LIMIT, not a hang, when the caller
/// holds all depth batches. After PCOORD_ERR_TIMEOUT the same batch is still to come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_next(
    loader: *mut pcoord_loader_t,
    timeout_ms: i64,
    out: *mut *const pcoord_batch_t,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_loader_next", || {
        // SAFETY: the header's contract.
        let (out, lender) = unsafe { (Out::new(out, "out")?, &args::handle(loader, "loader")?.0) };
        let sample_size = lender.owner.shape()?.max_output;
        lender.owner.next(args::timeout(timeout_ms, "timeout_ms")?, |buffer, batch, data| {
            let fill = |owned: &mut OwnedBatch| owned.fill(batch, data.as_ptr(), sample_size);
            // SAFETY: the loader has just delivered this buffer.
            out.set(unsafe { lender.lend(buffer, fill) }.cast());
        })
    })
}

/// Gives a batch's place to another. From any thread, even after the loader is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_batch_release(batch: *const pcoord_batch_t) {
    barrier::void("pcoord_batch_release", || {
        // SAFETY: the header's contract: pcoord_loader_next has lent it.
        unsafe { Lender::<Loader, OwnedBatch>::take_back(batch.cast(), Loader::release) };
    })
}

/// A descriptor for poll, readable while pcoord_loader_next has a batch or an error to give at once
/// (inline: a sample to make). An epoch's end, or its source's failure, keeps it readable only until
/// pcoord_loader_next has returned that. It is the loader's until destroy: do not read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_fd(
    loader: *mut pcoord_loader_t,
    fd: *mut c_int,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_fd", || {
        // SAFETY: the header's contract.
        let (fd, loader) = unsafe { (Out::fd(fd)?, borrow(loader)?) };
        fd.set(loader.descriptor()?);
        Ok(())
    })
}

/// The batches in an epoch, the same on every rank. PCOORD_ERR_UNSUPPORTED with a source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_batches(
    loader: *mut pcoord_loader_t,
    count: *mut u64,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_batches", || {
        // SAFETY: the header's contract.
        let (count, loader) = unsafe { (Out::new(count, "count")?, borrow(loader)?) };
        count.set(loader.batches_per_epoch()?);
        Ok(())
    })
}

/// As pcoord_pool_arena: the one region that holds all batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_arena(
    loader: *mut pcoord_loader_t,
    base: *mut *mut c_void,
    len: *mut usize,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_loader_arena", || unsafe {
        pool::give_arena(borrow(loader).and_then(|loader| loader.arena()), base, len)
    })
}

/// A snapshot, which the caller must give to pcoord_pool_stats_release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_stats(
    loader: *mut pcoord_loader_t,
    out: *mut *const pcoord_pool_stats_t,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_stats", || {
        // SAFETY: the header's contract.
        let (out, loader) = unsafe { (Out::new(out, "out")?, borrow(loader)?) };
        out.set(stats::hand_out(&loader.stats()?));
        Ok(())
    })
}

/// As pcoord_pool_shutdown. A source's function that outlasts the grace is PCOORD_ERR_TIMEOUT too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_shutdown(
    loader: *mut pcoord_loader_t,
    grace_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { borrow(loader) }?.shutdown(args::deadline(grace_ms, "grace_ms")?)
    })
}

/// Shuts down with a grace of 1 s, and waits for worker threads and the source however long they
/// take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_destroy(loader: *mut pcoord_loader_t) {
    barrier::void("pcoord_loader_destroy", || {
        // SAFETY: the header's contract.
        if let Some(loader) = unsafe { args::take(loader) } {
            loader.0.owner.close();
        }
    })
}
