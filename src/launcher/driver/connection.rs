//! A connection between the coordinator and another node. It never blocks.
//!
//! After the handshake each frame is `length:u32 clock_ns:u64 json`.

use std::net::TcpStream;
use std::os::fd::AsFd;

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launcher::clock::now;
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::Incoming;
use crate::net::Output;
use crate::net::codec::{Reader, Writer};
use crate::net::framing::{Framing, Input, Length};
use crate::net::handshake::Service;
use crate::text::malformed;
use crate::{Result, bail};

pub static SERVICE: Service = Service { magic: *b"PCLN", version: 2, name: "launcher" };

const FRAMING: Framing = Framing {
    header_len: 12,
    length: Length::U32At(0),
    bodiless: None,
    // Room for the report of the largest job.
    largest_body: 256 << 20,
    too_long: "it sent a message of",
};

pub fn frame(message: &impl Serialize) -> Bytes {
    let (json, mut frame) = (serde_json::to_vec(message).unwrap_or_default(), Vec::new());
    frame.u32(json.len() as u32).u64(now().as_nanos() as u64).raw(&json);
    frame.into()
}

pub struct Connection {
    pub stream: TcpStream,
    input: Input,
    output: Output,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, input: Input::new(FRAMING, 4096), output: Output::default() }
    }

    pub fn interest(&self) -> PollFd<'_> {
        let writing = if self.output.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.stream.as_fd(), PollFlags::POLLIN | writing)
    }

    pub fn send(&mut self, frame: &Bytes) {
        self.output.shared(frame);
        self.flush();
    }

    /// Reading finds out about a failure too, after it has taken in the peer's last messages.
    fn flush(&mut self) {
        if self.output.flush(&self.stream).is_err() {
            self.output = Output::default();
        }
    }

    /// For a socket that is ready: sends what waits, and returns what has come. It reads once, so
    /// that a busy peer delays no heartbeat.
    pub fn exchange<M: DeserializeOwned>(&mut self) -> Vec<Incoming<M>> {
        self.flush();
        let mut incoming = Vec::new();
        if let Err(error) = self.receive(&mut incoming) {
            incoming.push(Incoming::Closed(error.to_string()));
        }
        incoming
    }

    fn receive<M: DeserializeOwned>(&mut self, incoming: &mut Vec<Incoming<M>>) -> Result<()> {
        if self.input.receive(&self.stream, "its launcher closed the connection")? > 0 {
            incoming.push(Incoming::Bytes);
        }
        while let Some(frame) = self.input.next_frame()? {
            let mut fields = Reader(&frame);
            let (_length, clock) = (fields.u32()?, Moment::from_nanos(fields.u64()?));
            match serde_json::from_slice(fields.rest()) {
                Ok(message) => incoming.push(Incoming::Message(message, clock)),
                Err(error) => bail!(Protocol, "it sent {}", malformed("message", &error)),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    /// The messages in `bytes` with their clocks, and why the connection ended.
    fn read(bytes: &[u8]) -> (Vec<(u32, u128)>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(bytes).unwrap();
        let (mut connection, mut messages) =
            (Connection::new(listener.accept().unwrap().0), vec![]);
        loop {
            for incoming in connection.exchange() {
                match incoming {
                    Incoming::Message(message, clock) => messages.push((message, clock.as_nanos())),
                    Incoming::Bytes => {}
                    Incoming::Closed(why) => return (messages, why),
                }
            }
        }
    }

    #[test]
    fn the_last_message_arrives_with_the_peers_clock() {
        let (messages, why) = read(Vec::new().u32(2).u64(5_000).raw(b"42"));
        assert_eq!((messages, &*why), (vec![(42, 5_000)], "its launcher closed the connection"));
    }

    #[test]
    fn a_bad_frame_ends_the_connection_with_a_reason() {
        let huge = Vec::new().u32(u32::MAX).u64(0).clone();
        let malformed = Vec::new().u32(1).u64(0).raw(b"{").clone();
        for (bytes, reason) in [(huge, "the limit is"), (malformed, "malformed")] {
            let (messages, why) = read(&bytes);
            assert!(messages.is_empty() && why.contains(reason), "{why}");
        }
    }
}
