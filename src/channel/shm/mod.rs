//! Messages through shared memory. The socket beside it only wakes a sleeper and reveals a death.

pub mod region;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use self::region::{ASLEEP, CPU, GOODBYE, GOODBYE_WORD, OVERSIZE, POST, Side};
use super::link::{Incoming, Link, Message, Role, Session, Socket};
use crate::net::stream;
use crate::sys::allocate::commit;
use crate::sys::cpu::current_cpu;
use crate::sys::memory::{self, Mapping};
use crate::{Deadline, Result, bail};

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
    if memory.size() != region::size(limit) {
        bail!(
            Protocol,
            "the shared memory has {} bytes, not {}",
            memory.size(),
            region::size(limit)
        );
    }
    commit(&memory, 0, region::PAGE)?;
    for (offset, word) in [(0, region::MAGIC), (4, region::VERSION)] {
        if role == Role::Trainer {
            memory.u32_at(offset).store(word, SeqCst);
        } else if memory.u32_at(offset).load(SeqCst) != word {
            bail!(
                Protocol,
                "the shared memory is not that of a version {} channel",
                region::VERSION
            );
        }
    }
    let (socket, (ours, theirs)) = (Arc::new(Socket(socket)), region::sides(role, limit));
    let link = ShmLink {
        socket: socket.clone(),
        memory,
        ours,
        theirs,
        limit,
        committed: 0,
        sent: 0,
        received: 0,
        received_len: 0,
        hung_up: false,
    };
    Ok(Session::new(link, socket, limit, peer))
}

struct ShmLink {
    socket: Arc<Socket>,
    memory: Mapping,
    ours: Side,
    theirs: Side,
    limit: usize,
    /// How much of our message area has pages behind it.
    committed: usize,
    sent: u32,
    received: u32,
    received_len: usize,
    hung_up: bool,
}

impl ShmLink {
    #[inline]
    fn word(&self, side: Side, field: usize) -> &AtomicU32 {
        self.memory.u32_at(side.mailbox + field)
    }

    #[inline]
    fn long_word(&self, side: Side, field: usize) -> &AtomicU64 {
        self.memory.u64_at(side.mailbox + field)
    }

    /// We write and then read `asleep`; the peer writes `asleep` and then reads. All four are
    /// sequentially consistent, so one of us sees the other.
    #[inline]
    fn wake_peer(&self) {
        let asleep = self.word(self.theirs, ASLEEP);
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            // A full socket will wake the peer anyway, and a broken one shows in `pump`.
            let _ = stream::send(&self.socket.0, &[0]);
        }
    }

    #[inline]
    fn read_mailbox(&mut self) -> Result<Option<Incoming>> {
        // In the reverse of the order of writing, so that nothing earlier is missed.
        let goodbye = region::read_goodbye(self.word(self.theirs, GOODBYE).load(SeqCst))?;
        let post = self.long_word(self.theirs, POST).load(SeqCst);
        let oversize = self.long_word(self.theirs, OVERSIZE);
        if let Some(len) = region::read_oversize(oversize.load(SeqCst), self.limit)? {
            oversize.store(0, SeqCst);
            return Ok(Some(Incoming::Oversize(len)));
        }
        if let Some(len) = region::read_post(post, self.received, self.limit)? {
            (self.received, self.received_len) = (region::next_count(self.received), len);
            return Ok(Some(Incoming::Message));
        }
        Ok(if goodbye { Some(Incoming::Goodbye) } else { self.hung_up.then(Incoming::hung_up) })
    }
}

impl Link for ShmLink {
    fn socket(&self) -> Option<Arc<Socket>> {
        Some(self.socket.clone())
    }

    fn pump(&mut self) {
        self.hung_up |= match stream::recv(&self.socket.0, &mut [0; 64]) {
            Ok(received) => received == 0,
            Err(cause) => cause.kind() != io::ErrorKind::WouldBlock,
        };
    }

    fn next(&mut self) -> Option<Incoming> {
        self.read_mailbox().unwrap_or_else(|corrupt| Some(Incoming::Broken(corrupt)))
    }

    fn message(&self) -> Message {
        let data = self.memory.pointer(self.theirs.message, self.received_len);
        Message { data, len: self.received_len, bytes: None }
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        if len > self.committed {
            commit(&self.memory, self.ours.message + self.committed, len - self.committed)?;
            self.committed = len.next_multiple_of(region::PAGE);
        }
        Ok(self.memory.pointer(self.ours.message, len))
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        if self.reserve(data.len())?.cast_const() != data.as_ptr() {
            self.memory.write(self.ours.message, data);
        }
        self.sent = region::next_count(self.sent);
        self.word(self.ours, CPU).store(current_cpu().wrapping_add(1), Relaxed);
        self.long_word(self.ours, POST).store(region::post(self.sent, data.len()), SeqCst);
        self.wake_peer();
        Ok(())
    }

    fn announce_oversize(&mut self, len: usize) {
        self.long_word(self.ours, OVERSIZE).store(len as u64, SeqCst);
        self.wake_peer();
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.word(self.ours, ASLEEP).store(asleep.into(), SeqCst);
    }

    fn is_worth_spinning(&self) -> bool {
        self.word(self.theirs, CPU).load(Relaxed) != current_cpu().wrapping_add(1)
    }

    fn say_goodbye(&mut self, _: Deadline) {
        self.word(self.ours, GOODBYE).store(GOODBYE_WORD, SeqCst);
        self.hang_up();
    }

    fn hang_up(&mut self) {
        self.socket.hang_up();
    }
}
