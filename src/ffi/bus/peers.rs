//! `pcoord_bus_*`: finding peers, and looking at them.

use std::ffi::{CString, c_char};
use std::ptr;

use super::{bus_of, pcoord_bus_t};
use crate::bus::{Peer, Stats};
use crate::ffi::args::{self, Out};
use crate::ffi::barrier;
use crate::ffi::status::pcoord_status_t;

/// A neighbour that is linked now.
#[repr(C)]
pub struct pcoord_bus_peer_t {
    pub id: u32,
    /// PCOORD_BUS_LOCAL or PCOORD_BUS_TCP.
    pub transport: u32,
    /// NULL-terminated.
    pub labels: *const *const c_char,
    /// Bytes of our events that it is not known to have received.
    pub queued_bytes: usize,
}

/// A node's links and counters at one moment.
#[repr(C)]
pub struct pcoord_bus_stats_t {
    /// In the order of their ids.
    pub peers: *const *const pcoord_bus_peer_t,
    pub peer_count: usize,
    /// How many times a peer that left or was lost may have missed one of our events.
    pub missed: u64,
    /// Events that were discarded: messages with no handler, and very old joins and departures.
    pub unhandled: u64,
}

/// The view, and all that it points to.
#[repr(C)]
struct OwnedStats {
    view: pcoord_bus_stats_t,
    peers: (Vec<pcoord_bus_peer_t>, Vec<*const pcoord_bus_peer_t>),
    labels: Vec<(Vec<CString>, Vec<*const c_char>)>,
}

impl OwnedStats {
    fn new(Stats { peers, missed, unhandled }: Stats) -> Self {
        let with_labels = |Peer { id, transport, labels, queued: queued_bytes }| {
            let texts: Vec<_> = labels.into_iter().filter_map(|it| CString::new(it).ok()).collect();
            let list: Vec<_> = texts.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
            let (transport, labels) = (transport as u32, list.as_ptr());
            (pcoord_bus_peer_t { id, transport, labels, queued_bytes }, (texts, list))
        };
        let (peers, labels): (Vec<_>, _) = peers.into_iter().map(with_labels).unzip();
        let list: Vec<_> = peers.iter().map(ptr::from_ref).collect();
        let view =
            pcoord_bus_stats_t { peers: list.as_ptr(), peer_count: list.len(), missed, unhandled };
        Self { view, peers: (peers, list), labels }
    }
}

/// The address for other nodes to attach to, owned by the bus. "" if it does not listen, and NULL
/// if `bus` is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_address(bus: *const pcoord_bus_t) -> *const c_char {
    barrier::value("pcoord_bus_address", ptr::null(), || {
        // SAFETY: the header's contract.
        Ok(unsafe { args::handle(bus, "bus") }?.address.as_ptr())
    })
}

/// Links a node that has no job to the one at address, in both directions, unless they are linked.
/// Retries until the deadline, and is then PCOORD_ERR_UNREACHABLE, or PCOORD_ERR_TIMEOUT if the
/// listener does not answer. PCOORD_ERR_REFUSED for a wrong token or name, or an id that is taken;
/// PCOORD_ERR_INVALID if the two nodes' topologies or transports rule the link out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_attach(
    bus: *mut pcoord_bus_t,
    address: *const c_char,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_attach", || {
        // SAFETY: the header's contract.
        let (bus, address) = unsafe { (bus_of(bus)?, args::string(address, "address")?) };
        bus.attach(address, args::deadline(timeout_ms, "timeout_ms")?)
    })
}

/// Waits until at least count peers are linked at once, subscriptions exchanged. PCOORD_ERR_TIMEOUT
/// lists those that are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_wait_for_peers(
    bus: *mut pcoord_bus_t,
    count: u32,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_wait_for_peers", || {
        // SAFETY: the header's contract.
        let bus = unsafe { bus_of(bus) }?;
        bus.wait_for_peers(count as usize, args::deadline(timeout_ms, "timeout_ms")?)
    })
}

/// A snapshot, which the caller must give to pcoord_bus_stats_release. Works after a shutdown too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_stats(
    bus: *mut pcoord_bus_t,
    out: *mut *const pcoord_bus_stats_t,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_stats", || {
        // SAFETY: the header's contract.
        let (out, bus) = unsafe { (Out::new(out, "out")?, bus_of(bus)?) };
        out.set(Box::into_raw(Box::new(OwnedStats::new(bus.stats()))).cast());
        Ok(())
    })
}

/// Frees statistics, from any thread, even after the bus is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_stats_release(stats: *const pcoord_bus_stats_t) {
    barrier::void("pcoord_bus_stats_release", || {
        // SAFETY: it is the first field of a boxed `OwnedStats`.
        drop(unsafe { args::take(stats.cast::<OwnedStats>()) });
    })
}
