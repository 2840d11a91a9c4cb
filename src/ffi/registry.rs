//! `pcoord_register` and `pcoord_dispatch`.

use std::ptr;
use std::sync::Arc;

use super::status::pcoord_status_t;
use super::worker::{CWorker, pcoord_worker_t};
use super::{args, barrier, options};
use crate::process::registry::{self, Identity};
use crate::{Result, pool};

fn identity(worker: &pcoord_worker_t) -> Identity {
    [
        worker.run.map_or(0, |run| run as usize),
        worker.init.map_or(0, |init| init as usize),
        worker.fini.map_or(0, |fini| fini as usize),
    ]
}

/// The name by which a child will find this worker.
pub(super) unsafe fn registered_name(worker: *const pcoord_worker_t) -> Result<String> {
    // SAFETY: the caller's contract.
    let worker = unsafe { options::read_required(worker, "options.worker") }?;
    // SAFETY: the caller's contract.
    let name = unsafe { args::string(worker.name, "options.worker.name") }?;
    registry::check_startable(name, Some(identity(&worker)))?;
    Ok(name.to_owned())
}

/// Lets a worker run in other processes: register it, then call pcoord_dispatch, first in main.
/// Copies the struct. The name has 1 to 256 bytes; it is PCOORD_ERR_INVALID if a different worker
/// has it, and registering the same worker again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_register(worker: *const pcoord_worker_t) -> pcoord_status_t {
    barrier::status("pcoord_register", || {
        // SAFETY: the header's contract.
        let functions = identity(&unsafe { options::read_required(worker, "worker") }?);
        // SAFETY: the header's contract.
        let worker = unsafe { CWorker::read(worker, ptr::null_mut(), "worker") }?;
        registry::register(Arc::new(worker), functions)
    })
}

/// In a child started for a worker, runs that worker and exits; elsewhere returns at once. The
/// child is this program with the same arguments, so whatever precedes this call runs there too.
/// Without it, starting a worker process is PCOORD_ERR_INVALID, since the child would run main
/// again.
#[unsafe(no_mangle)]
pub extern "C" fn pcoord_dispatch() {
    barrier::void("pcoord_dispatch", dispatch)
}

/// `pool::dispatch`, with workers that are loaded from C libraries.
pub fn dispatch() {
    pool::dispatch(|name| Ok(Arc::new(super::worker::load(name, ptr::null_mut())?)));
}
