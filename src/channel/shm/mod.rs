//! Messages through shared memory. The socket beside it only wakes a sleeper and reveals a death.

mod mailbox;
#[cfg(test)]
mod model;
pub mod region;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use self::mailbox::Mailbox;
use self::region::{CPU, MAGIC, VERSION};
use super::link::{ChannelLink, Incoming, Message, Presence, Role, Session};
use crate::net::stream;
use crate::sys::allocate::commit;
use crate::sys::cpu::{current_cpu, prefetch};
use crate::sys::hang_ups;
use crate::sys::memory::{self, Mapping};
use crate::sys::spin::Pause;
use crate::{Deadline, Result, bail};

const LOOKS_IN_A_BRIEF_SPIN: u32 = 64;

/// Each session has a new region, so that no simulator sees what an earlier one was sent.
pub(crate) fn create_region(limit: usize) -> Result<OwnedFd> {
    memory::create("pcoord-channel", region::size(limit))
}

pub(crate) fn session(
    socket: OwnedFd,
    memfd: &OwnedFd,
    role: Role,
    limit: usize,
    peer: String,
) -> Result<Session> {
    let memory = Mapping::new(memfd)?;
    let (size, expected) = (memory.size(), region::size(limit));
    if size != expected {
        bail!(Protocol, "the shared memory has {size} bytes, not {expected}");
    }
    commit(&memory, 0, region::PAGE)?;
    for (offset, word) in [(0, MAGIC), (4, VERSION)] {
        if role == Role::Trainer {
            memory.u32_at(offset).store(word, SeqCst);
        } else if memory.u32_at(offset).load(SeqCst) != word {
            bail!(Protocol, "the shared memory is not that of a version {VERSION} channel");
        }
    }
    let (socket, mailbox) = (Arc::new(socket), Mailbox::new(role, limit));
    let link = ShmLink { socket: socket.clone(), memory, mailbox, committed: 0 };
    Ok(Session::new(link, Arc::new(ShmPresence(socket)), limit, peer))
}

struct ShmPresence(Arc<OwnedFd>);

impl Presence for ShmPresence {
    fn is_gone(&self) -> bool {
        // An unread wake-up can hide a hang-up. Sending one shows it, and harms no peer that is there.
        let is_broken = |cause: io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
        self.0.is_gone()
            || !hang_ups::are_reported() && stream::send(&self.0, &[0]).is_err_and(is_broken)
    }
}

struct ShmLink {
    socket: Arc<OwnedFd>,
    memory: Mapping,
    mailbox: Mailbox,
    /// How much of our message area has pages behind it.
    committed: usize,
}

impl ShmLink {
    /// Whether the peer last sent from this CPU, and so probably needs it to answer.
    #[inline]
    fn shares_cpu(&self) -> bool {
        let cpu = self.memory.u32_at(self.mailbox.theirs.words + CPU);
        cpu.load(Relaxed) == current_cpu().wrapping_add(1)
    }

    /// A full socket will wake the peer anyway, and a broken one shows in `pump`.
    fn wake_peer(&self) {
        let _ = stream::send(&self.socket, &[0]);
    }
}

impl ChannelLink for ShmLink {
    fn socket(&self) -> Option<Arc<OwnedFd>> {
        Some(self.socket.clone())
    }

    fn pump(&mut self) {
        self.mailbox.hung_up |= match stream::recv(&self.socket, &mut [0; 64]) {
            Ok(received) => received == 0,
            Err(cause) => cause.kind() != io::ErrorKind::WouldBlock,
        };
    }

    fn next(&mut self) -> Result<Option<Incoming>> {
        self.mailbox.read(&self.memory)
    }

    fn message(&self, len: usize) -> Message {
        Message { data: self.memory.pointer(self.mailbox.theirs.message, len), len, bytes: None }
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        let area = self.mailbox.ours.message;
        if len > self.committed {
            commit(&self.memory, area + self.committed, len - self.committed)?;
            self.committed = len.next_multiple_of(region::PAGE);
        }
        Ok(self.memory.pointer(area, len))
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        if self.reserve(data.len())?.cast_const() != data.as_ptr() {
            self.memory.write(self.mailbox.ours.message, data);
        }
        let cpu = self.memory.u32_at(self.mailbox.ours.words + CPU);
        cpu.store(current_cpu().wrapping_add(1), Relaxed);
        if self.mailbox.post(&self.memory, data.len()) {
            self.wake_peer();
        }
        Ok(())
    }

    fn announce_oversize(&mut self, len: usize) {
        if self.mailbox.announce_oversize(&self.memory, len) {
            self.wake_peer();
        }
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.mailbox.set_asleep(&self.memory, asleep);
    }

    fn pause(&self) -> Option<Pause> {
        Some(if self.shares_cpu() { Pause::Yield } else { Pause::Hints(1) })
    }

    fn spin_briefly(&self) -> bool {
        if self.shares_cpu() {
            return false;
        }
        for _ in 0..LOOKS_IN_A_BRIEF_SPIN {
            if self.mailbox.is_posted(&self.memory) {
                // The message's first bytes cross from the other core while the call returns.
                prefetch(self.memory.pointer(self.mailbox.theirs.message, 0));
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    fn say_goodbye(&mut self, _: Deadline) {
        self.mailbox.say_goodbye(&self.memory);
        self.hang_up();
    }

    fn hang_up(&mut self) {
        stream::hang_up(&self.socket);
    }
}
