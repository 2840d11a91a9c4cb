//! Messages over TCP.

pub mod frame;

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::poll::PollFlags;

use self::frame::MessageBuffer;
use super::link::{ChannelLink, Draft, Incoming, Message, Session};
use crate::net::{self, stream};
use crate::{Deadline, Error, Result, sys};

pub(super) fn session(stream: TcpStream, limit: usize, peer: String) -> Session {
    // Without these the channel still works, and the caller's timeouts still hold.
    let _ = net::tcp::detect_dead_host(&stream, super::PATIENCE_WITH_A_SILENT_HOST);
    let _ = send_unpaced_within_a_host(&stream);
    let socket = Arc::new(OwnedFd::from(stream));
    let link = TcpLink {
        socket: socket.clone(),
        received: MessageBuffer::new(limit),
        draft: Draft::default(),
        backlog: Vec::new(),
        backlog_sent: 0,
        broken: None,
    };
    Session::new(link, socket, limit, peer)
}

/// BBR spreads a large message over time, which gains nothing where there is no network. Between
/// hosts the administrator's choice stands.
fn send_unpaced_within_a_host(stream: &TcpStream) -> io::Result<()> {
    if stream.peer_addr()?.ip() != stream.local_addr()?.ip() {
        return Ok(());
    }
    socket2::SockRef::from(stream).set_tcp_congestion(b"reno")
}

struct TcpLink {
    socket: Arc<OwnedFd>,
    received: MessageBuffer,
    draft: Draft,
    /// What did not fit in the socket when it was sent.
    backlog: Vec<u8>,
    backlog_sent: usize,
    broken: Option<Error>,
}

impl TcpLink {
    /// A failed write is left for reading to find, since a goodbye may still be waiting there.
    fn write(&mut self, frame: Incoming, body: &[u8]) {
        let header = frame.header();
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(body)][..];
        while self.backlog.is_empty() && !parts.is_empty() {
            let Ok(sent) = stream::send_vectored(&self.socket, parts) else { break };
            IoSlice::advance_slices(&mut parts, sent);
        }
        let unsent = parts.iter().map(|part| part.len()).sum();
        if self.backlog.try_reserve(unsent).is_err() {
            self.broken = Some(sys::allocate::no_memory(unsent));
            return self.hang_up();
        }
        for part in parts {
            self.backlog.extend_from_slice(part);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.unsent() > 0 {
            self.backlog_sent += stream::send(&self.socket, &self.backlog[self.backlog_sent..])?;
        }
        self.backlog.clear();
        self.backlog_sent = 0;
        Ok(())
    }

    fn read(&mut self) {
        while self.broken.is_none() {
            match self.received.input.receive(&self.socket, "the connection closed") {
                Ok(1..) if self.received.is_mid_message() => {}
                Ok(_) => return,
                Err(why) => self.broken = Some(why),
            }
        }
    }
}

impl ChannelLink for TcpLink {
    fn socket(&self) -> Option<Arc<OwnedFd>> {
        Some(self.socket.clone())
    }

    fn needs_pumping(&self) -> bool {
        true
    }

    fn pump(&mut self) {
        let _ = self.flush();
        self.read();
    }

    fn next(&mut self) -> Result<Option<Incoming>> {
        match (self.received.next_frame()?, &self.broken) {
            (None, Some(why)) => Err(why.clone()),
            (frame, _) => Ok(frame),
        }
    }

    fn message(&self, len: usize) -> Message {
        Message { data: self.received.message().as_ptr(), len, bytes: None }
    }

    fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        self.draft.reserve(len)
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        self.write(Incoming::Message(data.len()), data);
        // Only now, since `data` may be the message that we received.
        self.received.release();
        Ok(())
    }

    fn announce_oversize(&mut self, len: usize) {
        self.write(Incoming::Oversize(len as u64), &[]);
    }

    fn unsent(&self) -> usize {
        self.backlog.len() - self.backlog_sent
    }

    fn say_goodbye(&mut self, deadline: Deadline) {
        self.write(Incoming::Goodbye, &[]);
        while self.flush().is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
            && stream::wait_ready(&self.socket, PollFlags::POLLOUT, deadline, None).is_ok()
        {
        }
        self.hang_up();
    }

    fn hang_up(&mut self) {
        stream::hang_up(&self.socket);
    }
}
