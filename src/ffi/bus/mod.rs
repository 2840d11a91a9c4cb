//! `pcoord_bus_*`: opening a node, emitting and receiving.

pub mod handlers;

pub mod peers;

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;

use super::args::{self, Out};
use super::barrier;
use super::job::pcoord_job_t;
use super::options::{self, Options};
use super::server::optional_duration;
use super::status::pcoord_status_t;
use crate::bus::{self, Bus, Event, Standalone, Topology, Transport};
use crate::net::Token;
use crate::sys::fork::ProcessLocal;
use crate::{Result, bail, text};

/// Every node hears every other.
pub const PCOORD_BUS_MESH: u32 = 0;
/// Node 0 and each other node hear each other.
pub const PCOORD_BUS_STAR: u32 = 1;
/// Nobody is linked.
pub const PCOORD_BUS_ALONE: u32 = 2;

/// Shared memory with a peer on this host, and TCP with the others.
pub const PCOORD_BUS_AUTO: u32 = 0;
/// Shared memory only.
pub const PCOORD_BUS_LOCAL: u32 = 1;
/// TCP, even with a peer on this host.
pub const PCOORD_BUS_TCP: u32 = 2;

/// A flag: the node also receives those of its own events that it subscribes to.
pub const PCOORD_BUS_HEAR_SELF: u32 = 1;

/// What a peer emitted or sent.
pub const PCOORD_EVENT_MESSAGE: u32 = 0;
/// Named "pcoord.joined". Comes before a peer's first message, also for the first peers.
pub const PCOORD_EVENT_JOINED: u32 = 1;
/// Named "pcoord.left". The peer shut its bus down, and all that it emitted came before this.
pub const PCOORD_EVENT_LEFT: u32 = 2;
/// Named "pcoord.lost". The link ended in any other way, so the peer's last events may be missing.
pub const PCOORD_EVENT_LOST: u32 = 3;

/// One node of a bus, which carries named events between processes.
pub struct pcoord_bus_t {
    bus: ProcessLocal<Bus>,
    address: CString,
}

#[repr(C)]
pub struct pcoord_bus_options_t {
    pub size: usize,
    /// Peers are this job's ranks. With NULL, see id, listen, attach and token.
    pub job: *mut pcoord_job_t,
    /// NULL-terminated name patterns, in which * is any run of characters. Default: none.
    pub subscribe: *const *const c_char,
    /// PCOORD_BUS_MESH, PCOORD_BUS_STAR or PCOORD_BUS_ALONE; the same for every node.
    pub topology: u32,
    /// PCOORD_BUS_HEAR_SELF, or 0.
    pub flags: u32,
    /// PCOORD_BUS_AUTO, or PCOORD_BUS_LOCAL or PCOORD_BUS_TCP to force one.
    pub transport: u32,
    /// With no job: this node's id, which no other may have.
    pub id: u32,
    /// With no job: HOST:PORT or shm://NAME. Port 0 or an empty NAME picks a free one.
    pub listen: *const c_char,
    /// With no job: the NULL-terminated addresses of the nodes to link to.
    pub attach: *const *const c_char,
    /// With no job: a secret that both ends of a link must prove.
    pub token: *const c_char,
    /// NULL-terminated strings that peers can read.
    pub labels: *const *const c_char,
    /// Only nodes with the same name are linked. Default: "".
    pub name: *const c_char,
    /// Bytes of data in one event, to or from this node. Default: 64 MiB; at most 1 GiB.
    pub max_event: usize,
    /// Bytes queued in each direction of each link, rounded down to a power of two; 4 KiB to 1 GiB.
    /// Default: 4 MiB, or less with more than 8 neighbours.
    pub max_queued_bytes: usize,
    /// How long a broken TCP link has to come back before its peer is lost, or PCOORD_FOREVER.
    /// Default: 60 s.
    pub link_timeout_ms: i64,
}

// SAFETY: size-first with no padding, and every field may be zero.
unsafe impl Options for pcoord_bus_options_t {
    const FIRST_SIZE: usize = 32;
}

#[repr(C)]
pub struct pcoord_event_t {
    /// One of PCOORD_EVENT_*.
    pub kind: u32,
    /// A rank, or a node's id.
    pub sender: u32,
    pub name: *const c_char,
    /// Aligned as by malloc, and followed by a zero byte that len does not count. Unless the event
    /// is a message, this is a sentence that says what happened.
    pub data: *const c_void,
    pub len: usize,
    /// LEFT and LOST: our events that the peer is not known to have received.
    /// JOINED: our events that it would have received since it was lost.
    pub missed: u64,
}

impl pcoord_event_t {
    #[inline(always)]
    fn view(event: &Event) -> Self {
        Self {
            kind: event.kind as u32,
            sender: event.sender,
            name: event.name().as_ptr().cast(),
            data: event.data().as_ptr().cast(),
            len: event.data().len(),
            missed: event.missed,
        }
    }
}

#[repr(C)]
struct OwnedEvent {
    view: pcoord_event_t,
    event: Event,
}

impl OwnedEvent {
    /// Keeps the struct in the event's own allocation.
    #[inline(always)]
    fn hand_out(mut event: Event) -> *const pcoord_event_t {
        const { assert!(size_of::<Self>() <= size_of::<bus::Spare>()) };
        let view = pcoord_event_t::view(&event);
        let place = event.spare().as_mut_ptr().cast::<Self>();
        // SAFETY: the spare room is large enough, aligned as a pointer is, and used by nothing else.
        unsafe { place.write(Self { view, event }) };
        place.cast()
    }
}

#[inline]
unsafe fn bus_of<'a>(bus: *const pcoord_bus_t) -> Result<&'a Bus> {
    // SAFETY: the caller's contract.
    unsafe { args::handle(bus, "bus") }?.bus.get()
}

unsafe fn byte_strings(list: *const *const c_char) -> Vec<Vec<u8>> {
    // SAFETY: the caller's contract.
    unsafe { args::string_list(list) }.into_iter().map(OsStringExt::into_vec).collect()
}

impl pcoord_bus_options_t {
    unsafe fn common(&self) -> Result<bus::Options> {
        let Some(topology) = Topology::from_repr(self.topology) else {
            bail!(Invalid, "options.topology is {}, which is not a topology", self.topology);
        };
        let Some(transport) = Transport::from_repr(self.transport) else {
            bail!(Invalid, "options.transport is {}, which is not a transport", self.transport);
        };
        // SAFETY: the caller's contract.
        let (name, subscribe, labels) = unsafe {
            let name = args::optional_c_bytes(self.name).unwrap_or_default();
            (name.to_vec(), byte_strings(self.subscribe), byte_strings(self.labels))
        };
        Ok(bus::Options {
            name,
            subscribe,
            labels,
            topology,
            transport,
            hear_self: args::flags(self.flags, PCOORD_BUS_HEAR_SELF, "options.flags")? != 0,
            max_event: self.max_event,
            max_queued_bytes: self.max_queued_bytes,
            link_timeout: optional_duration(self.link_timeout_ms, "options.link_timeout_ms")?,
        })
    }

    fn check_fit_for_a_job(&self) -> Result<()> {
        let given = [
            ("id", self.id != 0),
            ("listen", !self.listen.is_null()),
            ("attach", !self.attach.is_null()),
            ("token", !self.token.is_null()),
        ];
        match given.iter().find(|(_, is_given)| *is_given) {
            Some((field, _)) => bail!(Invalid, "options.{field} is only for a node with no job"),
            None => Ok(()),
        }
    }

    unsafe fn standalone(&self) -> Result<Standalone> {
        // SAFETY: the caller's contract.
        let (listen, token, attach) = unsafe {
            let listen = args::optional_string(self.listen, "options.listen")?;
            let token = args::optional_string(self.token, "options.token")?;
            (listen, token, args::string_list(self.attach))
        };
        Ok(Standalone {
            id: self.id,
            listen: listen.map(str::to_owned),
            attach: attach.iter().map(|address| address.to_string_lossy().into_owned()).collect(),
            token: token.and_then(Token::new),
        })
    }
}

/// Returns once linked to every live neighbour, subscriptions exchanged: the first event is not
/// lost. With a job, every rank calls this, and PCOORD_ERR_TIMEOUT lists those that did not; a
/// restarted rank finds the others' buses still open. With no job, the neighbours are those in
/// attach, and errors are as for pcoord_bus_attach. Shut the bus down before its job.
///
/// A job's bus belongs to one generation. pcoord_job_rejoin shuts it down: its calls, blocked ones
/// too, are then PCOORD_ERR_CLOSED, and peers that have yet to rejoin get what it emitted and then
/// PCOORD_EVENT_LEFT. Destroy it, and open another on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_open(
    options: *const pcoord_bus_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_bus_t,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_open", || {
        // SAFETY: the header's contract.
        let (out, options) = unsafe { (Out::new(out, "out")?, options::read(options, "options")?) };
        // SAFETY: the header's contract.
        let (common, standalone) = unsafe { (options.common()?, options.standalone()?) };
        let deadline = args::deadline(timeout_ms, "timeout_ms")?;
        // SAFETY: the header's contract.
        let bus = match unsafe { options.job.as_ref() } {
            None => Bus::standalone(&common, &standalone, deadline)?,
            Some(job) => {
                options.check_fit_for_a_job()?;
                Bus::in_job(&common, &job.rank.job, deadline)?
            }
        };
        out.give(pcoord_bus_t {
            address: text::c_string(&bus.address),
            bus: ProcessLocal::new(bus),
        });
        Ok(())
    })
}

/// To every live neighbour that subscribes, not to the sender. Copies the data. Waits for room and
/// never drops: PCOORD_ERR_TIMEOUT names the neighbours that had none, and then the event went to
/// nobody. PCOORD_ERR_LIMIT if len is over the max_event of this node or of a receiver. A name has
/// 1 to 255 bytes, and does not begin with "pcoord.".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_emit(
    bus: *mut pcoord_bus_t,
    name: *const c_char,
    data: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_emit", || {
        // SAFETY: the header's contract.
        let (bus, name, data) = unsafe {
            (bus_of(bus)?, args::c_bytes(name, "name")?, args::bytes(data, len, "data")?)
        };
        bus.emit(None, name, data, args::timeout(timeout_ms, "timeout_ms")?)
    })
}

/// As pcoord_bus_emit, to one neighbour, whether it subscribes or not. Succeeds if that neighbour
/// has gone; PCOORD_ERR_NOT_FOUND if it never was one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_send(
    bus: *mut pcoord_bus_t,
    to: u32,
    name: *const c_char,
    data: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_send", || {
        // SAFETY: the header's contract.
        let (bus, name, data) = unsafe {
            (bus_of(bus)?, args::c_bytes(name, "name")?, args::bytes(data, len, "data")?)
        };
        bus.emit(Some(to), name, data, args::timeout(timeout_ms, "timeout_ms")?)
    })
}

/// Takes the next event, which the caller owns until pcoord_event_release. Look at its kind: joins,
/// departures and losses come whatever the node subscribes to. Runs no handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_recv(
    bus: *mut pcoord_bus_t,
    timeout_ms: i64,
    out: *mut *const pcoord_event_t,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_recv", || {
        // SAFETY: the header's contract.
        let (out, bus) = unsafe { (Out::new(out, "out")?, bus_of(bus)?) };
        out.set(OwnedEvent::hand_out(bus.recv(args::timeout(timeout_ms, "timeout_ms")?)?));
        Ok(())
    })
}

/// Frees an event from pcoord_bus_recv, from any thread, even after the bus is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_event_release(event: *const pcoord_event_t) {
    barrier::void("pcoord_event_release", || {
        if !event.is_null() {
            // SAFETY: every such event is the first field of an `OwnedEvent`, whose `Event` is moved
            // out of the memory that it owns before it frees that.
            drop(unsafe { (&raw const (*event.cast::<OwnedEvent>()).event).read() });
        }
    })
}

/// A descriptor for poll or epoll that is readable while there is something to receive, and after a
/// shutdown. Then call recv or poll with a timeout of 0: PCOORD_ERR_TIMEOUT means that only part of
/// a large event has come. The bus owns it: do not read or close it. On failure *fd is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_fd(bus: *mut pcoord_bus_t, fd: *mut c_int) -> pcoord_status_t {
    barrier::status("pcoord_bus_fd", || {
        // SAFETY: the header's contract.
        let fd = unsafe { Out::new(fd, "fd") }?;
        fd.set(-1);
        // SAFETY: the header's contract.
        fd.set(unsafe { bus_of(bus) }?.descriptor()?.as_raw_fd());
        Ok(())
    })
}

/// Leaves the bus, and discards what was not received. Delivers what was emitted, for at most
/// linger_ms (250 ms if that is less): PCOORD_ERR_TIMEOUT names the peers that may lack some of it.
/// After its rank has rejoined, this waits 250 ms at most, and succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_shutdown(
    bus: *mut pcoord_bus_t,
    linger_ms: i64,
) -> pcoord_status_t {
    barrier::status("pcoord_bus_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { bus_of(bus) }?.shutdown(args::deadline(linger_ms, "linger_ms")?)
    })
}

/// Shuts down with a linger of 5 s, waits for a running handler, and frees. Not from a handler.
/// In a forked child it does nothing, and other calls are PCOORD_ERR_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_bus_destroy(bus: *mut pcoord_bus_t) {
    barrier::void("pcoord_bus_destroy", || {
        // SAFETY: the header's contract.
        let Some(Ok(running)) = (unsafe { bus.as_ref() }).map(|it| it.bus.get()) else {
            return;
        };
        // A running handler may use the handle, so it is freed only once that has returned.
        running.finish();
        // SAFETY: the header's contract.
        drop(unsafe { args::take(bus) });
    })
}
