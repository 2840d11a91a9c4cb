//! Calling Hydra's `PMI_PORT`, which gives what `PMI_SIZE` and `PMI_FD` otherwise would.

use std::os::fd::{IntoRawFd, OwnedFd};

use socket2::SockRef;

use super::pmi::Pmi;
use crate::net::{Address, tcp};
use crate::sys::global::Inherited;
use crate::sys::mpi_libraries::{inherited_socket, mpi};
use crate::{Deadline, Result};

#[derive(Clone, Copy)]
pub struct Call {
    pub world_size: u32,
    /// Open for the life of the process. `None` if an earlier program of this rank has used PMI:
    /// Hydra still has that one's address, and cannot serve a second round.
    pub descriptor: Option<i32>,
}

static CALL: Inherited<Option<Call>> = Inherited::new(None);

/// Only the first call of a process contacts Hydra.
pub fn call(address: &Address, rank: u32, deadline: Deadline) -> Result<Call> {
    if let Some(call) = CALL.with(|call| *call) {
        return Ok(call);
    }
    // Hydra ends the job if a caller hangs up, so even a join with no time must see this through.
    let deadline = deadline
        .at_least(super::TIME_TO_FINISH)
        .min(Deadline::after(super::TIME_TO_REACH_A_LIVE_STORE));
    let pmi = Pmi(match socket_of_mpi(address, deadline)? {
        Some(socket) => socket,
        None => tcp::connect_once(address, deadline, None)?.into(),
    });
    let world_size = pmi.introduce(rank, deadline)?;
    let is_first = mpi::state() != mpi::State::Finalized
        && pmi.claim(&format!("pcoord.called.{rank}"), deadline)?;
    let descriptor = if is_first {
        Some(pmi.0.into_raw_fd())
    } else {
        pmi.finalize(deadline);
        None
    };
    let call = Call { world_size, descriptor };
    CALL.with(|kept| *kept = Some(call));
    Ok(call)
}

/// Hydra answers only a rank's latest connection, so a new one would cut off an MPI that is running.
fn socket_of_mpi(address: &Address, deadline: Deadline) -> Result<Option<OwnedFd>> {
    if !matches!(mpi::state(), mpi::State::Running | mpi::State::Opaque) {
        return Ok(None);
    }
    let hydra = address.resolve(deadline)?;
    let leads_to_hydra = |socket: &OwnedFd| {
        let peer = SockRef::from(socket).peer_addr().ok().and_then(|peer| peer.as_socket());
        peer.is_some_and(|peer| hydra.contains(&peer))
    };
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    // Closing a copy of a file would release the program's locks on it.
    let sockets = entries.filter(|entry| {
        entry.path().read_link().is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
    });
    let numbers = sockets.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(numbers.filter_map(inherited_socket).map(OwnedFd::from).find(leads_to_hydra))
}
