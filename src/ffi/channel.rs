//! A trainer and a simulator in lock step.

use std::ffi::{CString, c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::args::{self, Out, UserPointer};
use super::barrier;
use super::options::{self, Options};
use super::process::pcoord_process_t;
use super::status::pcoord_status_t;
use crate::channel::{self, Channel, Message, PollHook};
use crate::net::Token;
use crate::{Result, bail, text};

/// One end of a link between a trainer and one simulator, which take turns to send.
///
/// A channel takes one of send, recv, exchange, reserve and wait at a time; a second is
/// PCOORD_ERR_INVALID. Its other functions may be called at any time, from any thread.
pub struct pcoord_channel_t {
    channel: Arc<Channel>,
    address: CString,
    /// Part of a Unity environment, and freed with that.
    is_lent: bool,
}

impl pcoord_channel_t {
    pub(super) fn new(channel: Arc<Channel>, is_lent: bool) -> Self {
        Self { address: text::c_string(channel.address()), channel, is_lent }
    }

    pub(super) fn is_here(&self) -> bool {
        self.channel.is_here()
    }
}

#[repr(C)]
pub struct pcoord_channel_options_t {
    pub size: usize,
    /// A secret that both sides must hold. It is proved, never sent. Default: none.
    pub token: *const c_char,
    /// The most bytes in a message, up to 16 GiB; the smaller of the two sides' holds. Default:
    /// 64 MiB for a listener, and the listener's for a simulator. Memory is used only as needed.
    pub max_message: usize,
    /// Added to the address's port; a name becomes NAME-ID. Port 0 and an empty name stay free.
    pub worker_id: u32,
    /// Must be 0.
    pub flags: u32,
    /// Default: 100.
    pub poll_interval_ms: i64,
    /// Runs on the waiting thread every poll_interval_ms while a call waits. Returning true ends
    /// that call with PCOORD_ERR_CANCELLED, which leaves the channel as a timeout would.
    pub poll: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    /// Passed to poll.
    pub user: *mut c_void,
}

// SAFETY: `repr(C)`, size first, no padding, and zero is valid in every field.
unsafe impl Options for pcoord_channel_options_t {
    const FIRST_SIZE: usize = 24;
}

/// `poll` must be safe to call with `user` while the result lives.
pub(super) unsafe fn poll_hook(
    poll: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    user: *mut c_void,
    interval_ms: i64,
) -> Result<Option<PollHook>> {
    let Ok(interval) = u64::try_from(interval_ms).map(Duration::from_millis) else {
        bail!(Invalid, "options.poll_interval_ms is {interval_ms}; it must be 0 or more");
    };
    let user = UserPointer(user);
    // SAFETY: the caller's contract.
    Ok(poll.map(|poll| PollHook::new(move || unsafe { poll(user.get()) }, interval)))
}

/// `pointer` must be NULL or valid, and its callback safe to call while the result lives.
unsafe fn read_options(pointer: *const pcoord_channel_options_t) -> Result<channel::Options> {
    // SAFETY: the caller's contract.
    unsafe {
        let given = options::read(pointer, "options")?;
        args::flags(given.flags, 0, "options.flags")?;
        Ok(channel::Options {
            token: args::optional_string(given.token, "options.token")?.and_then(Token::new),
            max_message: Some(given.max_message).filter(|limit| *limit != 0),
            worker_id: given.worker_id,
            poll: poll_hook(given.poll, given.user, given.poll_interval_ms)?,
        })
    }
}

/// `pointer` must be NULL or a live handle.
#[inline]
unsafe fn borrow<'a>(pointer: *const pcoord_channel_t) -> Result<&'a Channel> {
    // SAFETY: the caller's contract.
    Ok(&unsafe { args::handle(pointer, "channel") }?.channel)
}

#[inline]
fn deliver(message: Option<Message>, data: Out<*const c_void>, len: Out<usize>) -> Option<()> {
    message.map(|message| {
        data.set(message.data.cast());
        len.set(message.len);
    })
}

/// Opens the trainer's end. address is shm://NAME (this host and this user), HOST:PORT or, for
/// ML-Agents, unity://HOST:PORT, where the host may be left out for loopback. An empty NAME or port
/// 0 picks a free one. Does not wait for the simulator; accepts a replacement once it is gone.
/// PCOORD_ERR_ADDRESS_IN_USE names the base port and the worker id. A name that does not resolve is
/// awaited for up to 60 s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_listen(
    address: *const c_char,
    options: *const pcoord_channel_options_t,
    out: *mut *mut pcoord_channel_t,
) -> pcoord_status_t {
    barrier::status("pcoord_channel_listen", || {
        // SAFETY: the header's contract.
        let (out, address, options) = unsafe {
            (Out::new(out, "out")?, args::string(address, "address")?, read_options(options)?)
        };
        out.give(pcoord_channel_t::new(Channel::listen(address, options)?.into(), false));
        Ok(())
    })
}

/// The address to give the simulator, with the worker id applied and any free name or port filled
/// in. Owned by the channel; NULL if channel is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_address(channel: *const pcoord_channel_t) -> *const c_char {
    barrier::value("pcoord_channel_address", ptr::null(), || {
        // SAFETY: the header's contract.
        Ok(unsafe { args::handle(channel, "channel") }?.address.as_ptr())
    })
}

/// Opens the simulator's end. Retries until the deadline, then PCOORD_ERR_UNREACHABLE.
/// PCOORD_ERR_REFUSED for a wrong token, version or user, or if the channel has a simulator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_connect(
    address: *const c_char,
    options: *const pcoord_channel_options_t,
    timeout_ms: i64,
    out: *mut *mut pcoord_channel_t,
) -> pcoord_status_t {
    barrier::status("pcoord_channel_connect", || {
        // SAFETY: the header's contract.
        let (out, address, options) = unsafe {
            (Out::new(out, "out")?, args::string(address, "address")?, read_options(options)?)
        };
        let deadline = args::deadline(timeout_ms, "timeout_ms")?;
        out.give(pcoord_channel_t::new(
            Channel::connect(address, options, deadline)?.into(),
            false,
        ));
        Ok(())
    })
}

/// From now on this child's death ends a wait at once: PCOORD_ERR_PEER_LOST, with its exit details
/// as the error. The process handle may be destroyed first. The watch lasts until that error or a
/// goodbye. It replaces an earlier one, whose process is forgotten if it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_watch(
    channel: *mut pcoord_channel_t,
    simulator: *mut pcoord_process_t,
) -> pcoord_status_t {
    barrier::status("pcoord_channel_watch", || {
        // SAFETY: the header's contract.
        let (channel, simulator) =
            unsafe { (borrow(channel)?, args::handle(simulator, "simulator")?) };
        channel.watch(simulator.child.watch())
    })
}

/// The place to write this turn's message of up to len bytes, 64-byte aligned. Passing *data to
/// send or exchange then sends it with no copy. Its contents are unspecified, and it is valid until
/// the next reserve, send or exchange. Fails as send does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_reserve(
    channel: *mut pcoord_channel_t,
    len: usize,
    data: *mut *mut c_void,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_channel_reserve", || {
        // SAFETY: the header's contract.
        let (data, channel) = unsafe { (Out::new(data, "data")?, borrow(channel)?) };
        Ok(channel.reserve(len)?.map(|place| data.set(place.cast())))
    })
}

/// The simulator sends first; then the two sides take turns, and a send out of turn is
/// PCOORD_ERR_INVALID. A message over max_message is PCOORD_ERR_LIMIT, here and for the peer's
/// recv, and it is still our turn. PCOORD_DONE or PCOORD_ERR_PEER_LOST if the peer is known to be
/// gone. Waits only when a TCP peer leaves a large message unread: after PCOORD_ERR_TIMEOUT the
/// message is kept and it is the peer's turn, so call recv, which sends the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_send(
    channel: *mut pcoord_channel_t,
    data: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_channel_send", || {
        // SAFETY: the header's contract.
        let (channel, data) = unsafe { (borrow(channel)?, args::bytes(data, len, "data")?) };
        channel.send(data, args::timeout(timeout_ms, "timeout_ms")?)
    })
}

/// Waits for the peer's message. *data is valid until this side's next send has returned, or a
/// replacement's message is received; except under unity:// it is 64-byte aligned.
///
/// PCOORD_DONE after the peer's shutdown, and PCOORD_ERR_PEER_LOST if it ended without one. A
/// trainer is told either once, and its next recv waits for a replacement. At the deadline:
/// PCOORD_ERR_UNREACHABLE if no simulator connected, PCOORD_ERR_REFUSED if one was refused, and
/// otherwise PCOORD_ERR_TIMEOUT, after which it is still the peer's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_recv(
    channel: *mut pcoord_channel_t,
    timeout_ms: i64,
    data: *mut *const c_void,
    len: *mut usize,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_channel_recv", || {
        // SAFETY: the header's contract.
        let (data, len, channel) =
            unsafe { (Out::new(data, "data"), Out::new(len, "len"), borrow(channel)) };
        let (data, len) = (data?, len?);
        Ok(deliver(channel?.recv(args::timeout(timeout_ms, "timeout_ms")?)?, data, len))
    })
}

/// Send, then recv, under one timeout. After PCOORD_ERR_TIMEOUT it is the peer's turn: call recv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_exchange(
    channel: *mut pcoord_channel_t,
    data: *const c_void,
    len: usize,
    timeout_ms: i64,
    reply: *mut *const c_void,
    reply_len: *mut usize,
) -> pcoord_status_t {
    barrier::status_or_done("pcoord_channel_exchange", || {
        // SAFETY: the header's contract.
        let (reply, reply_len) =
            unsafe { (Out::new(reply, "reply"), Out::new(reply_len, "reply_len")) };
        let (reply, reply_len) = (reply?, reply_len?);
        // SAFETY: the header's contract.
        let (channel, data) = unsafe { (borrow(channel)?, args::bytes(data, len, "data")?) };
        let message = channel.exchange(data, args::timeout(timeout_ms, "timeout_ms")?)?;
        Ok(deliver(message, reply, reply_len))
    })
}

/// Waits until at least `min_count` of the channels are ready, which means that recv would not
/// wait: a message has come, or the peer has gone and the trainer has not been told.
///
/// ready has room for count indexes. It receives those of every ready channel, in ascending order,
/// also after PCOORD_ERR_TIMEOUT. PCOORD_ERR_INVALID, not a hang, if it is our turn to send on too
/// many of them. PCOORD_ERR_CLOSED if any is shut down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_wait_many(
    channels: *const *mut pcoord_channel_t,
    count: usize,
    min_count: usize,
    timeout_ms: i64,
    ready: *mut usize,
    ready_count: *mut usize,
) -> pcoord_status_t {
    barrier::status("pcoord_channel_wait_many", || {
        // SAFETY: the header's contract.
        let (ready_count, handles, ready) = unsafe {
            (
                Out::new(ready_count, "ready_count")?,
                args::array(channels, count, "channels")?,
                args::array_mut(ready, count, "ready")?,
            )
        };
        let mut channels = Vec::with_capacity(count);
        for (index, handle) in handles.iter().enumerate() {
            // SAFETY: the header's contract.
            let channel = unsafe { borrow(*handle) };
            channels.push(channel.map_err(|_| args::null(&format!("channels[{index}]")))?);
        }
        let mut found = 0;
        let timeout = args::timeout(timeout_ms, "timeout_ms")?;
        channel::wait_ready(&channels, min_count, timeout, |index| {
            ready[found] = index;
            found += 1;
            ready_count.set(found);
        })
    })
}

/// Says goodbye, so that the peer gets PCOORD_DONE after any message already sent, and frees the
/// address. Waits at most 1 s, and only for a peer that is not reading.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_shutdown(
    channel: *mut pcoord_channel_t,
) -> pcoord_status_t {
    barrier::status("pcoord_channel_shutdown", || {
        // SAFETY: the header's contract.
        unsafe { borrow(channel) }?.shutdown()
    })
}

/// Shuts down and frees. Under unity:// it waits up to 1 s for the call that the goodbye answers.
/// In a forked child it does nothing, and sends, waits and shutdown are PCOORD_ERR_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pcoord_channel_destroy(channel: *mut pcoord_channel_t) {
    barrier::void("pcoord_channel_destroy", || {
        // SAFETY: the header's contract.
        drop(unsafe { args::take_if(channel, |it| !it.is_lent && it.is_here()) });
    })
}
