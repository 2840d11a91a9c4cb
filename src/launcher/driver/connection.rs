//! A connection between the coordinator and another node. It never blocks.
//!
//! After the handshake each frame is `length:u32 clock_ns:u64 json`.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::fd::AsFd;

use bytes::{Buf, BytesMut};
use nix::poll::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::describe;
use crate::launcher::clock::now;
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::Incoming;
use crate::net::codec::{Reader, Writer};
use crate::net::handshake::Service;
use crate::net::stream;
use crate::text::malformed;

pub static SERVICE: Service = Service { magic: *b"PCLN", version: 2, name: "launcher" };

const HEADER_LEN: usize = 12;
/// Room for the report of the largest job.
const LARGEST_FRAME: usize = 256 << 20;
/// For one turn, so that one busy peer delays no heartbeat.
const READ_BYTES: usize = 64 << 10;

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let (json, mut frame) = (serde_json::to_vec(message).unwrap_or_default(), Vec::new());
    frame.u32(json.len() as u32).u64(now().as_nanos() as u64).raw(&json);
    frame
}

pub struct Connection {
    pub stream: TcpStream,
    input: BytesMut,
    output: BytesMut,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, input: BytesMut::new(), output: BytesMut::new() }
    }

    pub fn interest(&self) -> PollFd<'_> {
        let writing = if self.output.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.stream.as_fd(), PollFlags::POLLIN | writing)
    }

    pub fn send(&mut self, frame: &[u8]) {
        self.output.extend_from_slice(frame);
        self.flush();
    }

    fn flush(&mut self) {
        while !self.output.is_empty() {
            match stream::send(&self.stream, &self.output) {
                Ok(sent) => self.output.advance(sent),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Reading finds out too, after it has taken in the peer's last messages.
                Err(_) => self.output.clear(),
            }
        }
    }

    /// For a socket that is ready: sends what waits, and returns what has come.
    pub fn exchange<M: DeserializeOwned>(&mut self) -> Vec<Incoming<M>> {
        self.flush();
        let mut buffer = [0; READ_BYTES];
        let closed = |why| vec![Incoming::Closed(why)];
        match stream::recv(&self.stream, &mut buffer) {
            Ok(0) => return closed("its launcher closed the connection".to_owned()),
            Ok(len) => self.input.extend_from_slice(&buffer[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Vec::new(),
            Err(error) => {
                return closed(format!("the connection to it broke: {}", describe(&error)));
            }
        }
        let mut incoming = vec![Incoming::Bytes];
        loop {
            match self.next_message() {
                Ok(Some(message)) => incoming.push(message),
                Ok(None) => return incoming,
                Err(what) => {
                    incoming.push(Incoming::Closed(format!("it sent {what}")));
                    return incoming;
                }
            }
        }
    }

    fn next_message<M: DeserializeOwned>(&mut self) -> Result<Option<Incoming<M>>, String> {
        let mut header = Reader(&self.input);
        let (Ok(len), Ok(clock)) = (header.u32(), header.u64()) else { return Ok(None) };
        if len as usize > LARGEST_FRAME {
            return Err(format!("a message of {len} bytes; the limit is {LARGEST_FRAME}"));
        }
        let Ok(json) = header.take(len as usize) else { return Ok(None) };
        let message = serde_json::from_slice(json).map_err(|it| malformed("message", &it))?;
        self.input.advance(HEADER_LEN + len as usize);
        Ok(Some(Incoming::Message(message, Moment::from_nanos(clock))))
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
