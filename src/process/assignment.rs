//! What a child was started to do, as the child sees it.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Role, protect_thread, registry, report_failure};
use crate::sys::process::outermost::call_as_outermost;
use crate::sys::process::startup::{own_page, own_role, take_descriptors};
use crate::{Result, bail};

pub struct Assignment {
    pub role: Role,
    pub worker: String,
    /// In the order of `Command::inherited`.
    pub descriptors: Vec<OwnedFd>,
}

/// In a child that was given a role, exits with the code that `serve` returns; elsewhere returns.
pub fn serve_assignment(serve: impl Fn(Assignment) -> Result<i32>) {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    registry::note_dispatch();
    let Some(role) = own_role().filter(|&role| role != 0) else { return };
    if TAKEN.swap(true, Ordering::Relaxed) {
        return;
    }
    protect_thread();
    let code = call_as_outermost(&mut || {
        read_assignment(role).and_then(&serve).unwrap_or_else(|error| {
            report_failure(&error.message);
            1
        })
    });
    std::process::exit(code)
}

fn read_assignment(role: u32) -> Result<Assignment> {
    let Some(role) = Role::from_repr(role) else {
        bail!(Unsupported, "the parent asked for role {role}, which this pcoord does not have");
    };
    let Some((page, descriptors)) = own_page().zip(take_descriptors()) else {
        bail!(Invalid, "the program closed its inherited descriptors before pcoord_dispatch");
    };
    if let Ok(name) = CString::new(page.name.load()) {
        let _ = nix::sys::prctl::set_name(&name);
    }
    Ok(Assignment { role, worker: page.worker.string(), descriptors })
}
