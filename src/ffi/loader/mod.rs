//! `pcoord_loader_*` and `pcoord_batch_*`.

pub mod callbacks;

pub mod lists;

pub mod options;

pub mod batch;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use self::batch::{OwnedBatch, pcoord_batch_t};
use self::options::pcoord_loader_options_t;
use super::args::{self, Out};
use super::pool::lending::Lender;
use super::pool::stats::{self, pcoord_pool_stats_t};
use super::status::pcoord_status_t;
use super::{barrier, pool};
use crate::loader::Loader;
use crate::{Deadline, Result};

/// A pool whose workers fill batches.
pub struct pcoord_loader_t {
    lender: Arc<Lender<Loader, OwnedBatch>>,
    has_documents: bool,
}

unsafe fn borrow<'a>(loader: *mut pcoord_loader_t) -> Result<&'a Loader> {
    // SAFETY: the caller's contract.
    Ok(&unsafe { args::handle(loader, "loader") }?.lender.owner)
}

/// As pcoord_pool_create. The workers last for the loader's life; no epoch has started yet.
/// Token files are opened and checked here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_create(
    options: *const pcoord_loader_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_loader_t,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_create", || {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(out, "out") }?;
        let timeout = args::timeout(timeout_ms, "timeout_ms")?;
        let deadline = Deadline::within(timeout);
        // SAFETY: the header's contract.
        let options = unsafe { options::read(options, deadline) }?;
        let has_documents = options.tokens.is_some_and(|layout| layout.documents);
        let left = if options.tokens.is_some() { deadline.remaining() } else { timeout };
        let loader = Loader::create(options, left)?;
        out.give(pcoord_loader_t {
            lender: Lender::new(loader.shape()?.buffers, loader)?,
            has_documents,
        });
        Ok(())
    })
}

/// Begins an epoch at first_batch, with the samples and seeds that it would have had if begun at 0.
/// What is left of the current epoch is dropped; held batches stay valid. Does not block. It counts
/// batches, of the latest rank and world size: with global_batch_size, use pcoord_loader_seek.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_start(
    loader: *mut pcoord_loader_t,
    epoch: u64,
    first_batch: u64,
) -> pcoord_status_t {
    // SAFETY: the header's contract.
    barrier::status("pcoord_loader_start", || unsafe { borrow(loader) }?.start(epoch, first_batch))
}

/// As pcoord_loader_start, at a step and as this rank of this many. Workers are kept. Without
/// global_batch_size, a step is one batch. At the step after the last, the epoch is over; a later one
/// is PCOORD_ERR_INVALID if the epoch's length is known. After an error the loader is as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_seek(
    loader: *mut pcoord_loader_t,
    epoch: u64,
    step: u64,
    rank: u32,
    world_size: u32,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_seek", || {
        // SAFETY: the header's contract.
        unsafe { borrow(loader) }?.seek(epoch, step, rank, world_size)
    })
}

/// Takes the next batch, which the caller must release. Every rank gets the same number of them,
/// whatever samples are bad. PCOORD_DONE at the epoch's end, and only then: the failure of a source, a
/// sampler or a token file is PCOORD_ERR_FAILED, after the batches before it. PCOORD_ERR_LIMIT, not
/// a hang, when the caller holds all depth batches. After PCOORD_ERR_TIMEOUT the same batch is still
/// to come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_next(
    loader: *mut pcoord_loader_t,
    timeout_ms: i64,
    out: *mut *const pcoord_batch_t,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_loader_next", || {
        // SAFETY: the header's contract.
        let (out, pcoord_loader_t { lender, has_documents }) =
            unsafe { (Out::new(out, "out")?, args::handle(loader, "loader")?) };
        lender.owner.next(args::timeout(timeout_ms, "timeout_ms")?, |buffer, batch, contents| {
            let fill = |owned: &mut OwnedBatch| owned.fill(batch, contents, *has_documents);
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

/// The batches in an epoch, the same on every rank. PCOORD_ERR_UNSUPPORTED with a source or a
/// sampler.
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

/// The steps in an epoch. PCOORD_ERR_UNSUPPORTED with a source or a sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_steps(
    loader: *mut pcoord_loader_t,
    count: *mut u64,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_steps", || {
        // SAFETY: the header's contract.
        let (count, loader) = unsafe { (Out::new(count, "count")?, borrow(loader)?) };
        count.set(loader.steps_per_epoch()?);
        Ok(())
    })
}

/// The samples in one data set, whose indices follow those of the one before.
/// PCOORD_ERR_UNSUPPORTED with a source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_loader_samples(
    loader: *mut pcoord_loader_t,
    dataset: u32,
    count: *mut u64,
) -> pcoord_status_t {
    barrier::status("pcoord_loader_samples", || {
        // SAFETY: the header's contract.
        let (count, loader) = unsafe { (Out::new(count, "count")?, borrow(loader)?) };
        count.set(loader.samples(dataset as usize)?);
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
            loader.lender.owner.close();
        }
    })
}
