//! The link between the coordinator and another node. It outlives a connection, and never blocks.
//!
//! After the handshake each frame is `length:u32 kind:u8 number:u64 received:u64 clock_ns:u64 body`.

use std::net::TcpStream;

use bytes::Bytes;
use nix::poll::PollFlags;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::launcher::clock::now;
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::Incoming;
use crate::launcher::machines::sequence::Sequence;
use crate::net::Output;
use crate::net::codec::{Reader, Writer};
use crate::net::framing::{Frame, Framing, Input, Length};
use crate::net::handshake::Service;
use crate::net::stream::wait_ready;
use crate::net::tcp::reset_when_closed;
use crate::store::wire::streams::Packet;
use crate::text::malformed;
use crate::{Deadline, Kind, Result, bail};

pub static SERVICE: Service = Service { magic: *b"PCLN", version: 5, name: "launcher" };

const FRAMING: Framing = Framing {
    header_len: 29,
    length: Length::U32At(0),
    bodiless: None,
    // Room for the whole report of the largest job.
    largest_body: 256 << 20,
    too_long: "it sent a message of",
};
/// The coordinator has this much for each node.
const BUFFER_LEN: usize = 1024;
const READS_IN_A_TURN: usize = 16;
const CLOSED: &str = "its launcher closed the connection";

const JSON: u8 = 0;
const STORE: u8 = 1;
const GOODBYE: u8 = 2;

#[derive(Clone)]
pub struct Outgoing {
    kind: u8,
    clock: Moment,
    body: Packet,
}

impl Outgoing {
    pub fn message(message: &impl Serialize) -> Self {
        let json = serde_json::to_vec(message).unwrap_or_default();
        Self { kind: JSON, clock: now(), body: vec![json.into()] }
    }

    pub fn store(packet: Packet) -> Self {
        Self { kind: STORE, clock: now(), body: packet }
    }

    pub fn goodbye() -> Self {
        Self { kind: GOODBYE, clock: now(), body: Vec::new() }
    }

    fn write(&self, out: &mut Output, number: u64, received: u64) {
        let len: usize = self.body.iter().map(Bytes::len).sum();
        out.u32(len as u32).u8(self.kind).u64(number).u64(received);
        self.body.iter().fold(out.u64(self.clock.as_nanos() as u64), Output::shared);
    }
}

pub enum Received<M> {
    ForMachine(Incoming<M>),
    ForStore(Bytes),
}

pub struct Link {
    /// `None` while it is broken.
    pub stream: Option<TcpStream>,
    input: Input,
    output: Output,
    sequence: Sequence<Outgoing>,
    /// A send has taken the error, so that a read sees only the end.
    was_reset: bool,
    /// Whether the poller has been told that output is waiting.
    pub awaits_room: bool,
}

impl Default for Link {
    fn default() -> Self {
        let (output, sequence) = Default::default();
        let input = Input::new(FRAMING, BUFFER_LEN);
        Self { stream: None, input, output, sequence, was_reset: false, awaits_room: false }
    }
}

impl Link {
    /// Goes on over `stream`, or over none, and returns the one before.
    pub fn switch_to(&mut self, stream: Option<TcpStream>) -> Option<TcpStream> {
        let sequence = std::mem::take(&mut self.sequence);
        let old = std::mem::replace(self, Self { stream, sequence, ..Self::default() }).stream;
        old.iter().for_each(|old| reset_when_closed(old, true));
        if self.stream.is_some() {
            for (number, frame) in self.sequence.to_repeat() {
                frame.write(&mut self.output, number, self.sequence.received);
            }
        }
        old
    }

    /// It goes with the next `flush`.
    pub fn send(&mut self, frame: Outgoing) {
        let number = self.sequence.next_number();
        if self.stream.is_some() {
            frame.write(&mut self.output, number, self.sequence.received);
        }
        self.sequence.push(frame);
    }

    /// True if some is left. An error is for `receive` to find, behind the peer's last messages.
    pub fn flush(&mut self) -> bool {
        if let Some(Err(cause)) = self.stream.as_ref().map(|stream| self.output.flush(stream)) {
            self.output.clear();
            self.was_reset |= cause.kind() != std::io::ErrorKind::BrokenPipe;
        }
        !self.output.is_empty()
    }

    /// Sends what is left, until the peer hangs up. A close would drop that at the peer's next byte.
    pub fn await_end(&mut self, until: Deadline) {
        while !until.expired() {
            let room = if self.flush() { PollFlags::POLLOUT } else { PollFlags::empty() };
            let is_ready = |it| wait_ready(it, PollFlags::POLLIN | room, until, None).is_ok();
            if !self.stream.as_ref().is_some_and(is_ready)
                || self.read::<IgnoredAny>(&mut Vec::new()) != Ok(true)
            {
                break;
            }
        }
    }

    /// What has come. It reads only so much, so that a busy peer delays no heartbeat.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Vec<Received<M>> {
        let mut received = Vec::new();
        let end = match self.read(&mut received) {
            Ok(true) => return received,
            Ok(false) if self.was_reset => {
                Incoming::Broken { why: "it was reset".to_owned(), was_closed: false }
            }
            Ok(false) => Incoming::Broken { why: CLOSED.to_owned(), was_closed: true },
            Err(error) if error.kind != Kind::PeerLost => Incoming::Closed(error.to_string()),
            Err(error) => Incoming::Broken { why: error.to_string(), was_closed: false },
        };
        received.push(Received::ForMachine(end));
        received
    }

    /// False at the end of the stream.
    fn read<M: DeserializeOwned>(&mut self, received: &mut Vec<Received<M>>) -> Result<bool> {
        for turn in 0..READS_IN_A_TURN {
            let Some(stream) = &self.stream else { break };
            let Some(len) = self.input.receive_or_end(stream)? else { return Ok(false) };
            if turn == 0 && len > 0 {
                received.push(Received::ForMachine(Incoming::Bytes));
            }
            while let Some(frame) = self.input.next_frame()? {
                received.extend(decode(frame, &mut self.sequence)?);
            }
            if len < BUFFER_LEN / 2 {
                break;
            }
        }
        Ok(true)
    }
}

fn decode<M: DeserializeOwned>(
    frame: Frame<'_>,
    sequence: &mut Sequence<Outgoing>,
) -> Result<Option<Received<M>>> {
    let mut fields = Reader(&frame);
    let (_length, kind) = (fields.u32()?, fields.u8()?);
    if !sequence.accept(fields.u64()?, fields.u64()?)? {
        return Ok(None);
    }
    let (clock, body) = (Moment::from_nanos(fields.u64()?), fields.rest());
    Ok(Some(match (kind, &frame) {
        (JSON, _) => match serde_json::from_slice(body) {
            Ok(message) => Received::ForMachine(Incoming::Message(message, clock)),
            Err(error) => bail!(Protocol, "it sent {}", malformed("message", &error)),
        },
        (STORE, Frame::Small(_)) => Received::ForStore(Bytes::copy_from_slice(body)),
        (STORE, Frame::Large(frame)) => Received::ForStore(frame.slice_ref(body)),
        (GOODBYE, _) => bail!(Closed, "{CLOSED}"),
        _ => bail!(Protocol, "it sent a frame of the unknown kind {kind}"),
    }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    /// The messages, and how the connection ended.
    fn read_to_the_end(link: &mut Link) -> (Vec<u32>, String) {
        let mut messages = vec![];
        loop {
            for received in link.receive() {
                match received {
                    Received::ForMachine(Incoming::Message(message, _)) => messages.push(message),
                    Received::ForMachine(Incoming::Bytes) | Received::ForStore(_) => {}
                    Received::ForMachine(end) => return (messages, format!("{end:?}")),
                }
            }
        }
    }

    #[test]
    fn a_new_connection_loses_no_message_and_repeats_none() {
        let ((near, far), mut sender, mut receiver) = (pair(), Link::default(), Link::default());
        sender.switch_to(Some(near));
        receiver.switch_to(Some(far));
        sender.send(Outgoing::message(&1));
        sender.flush();
        sender.send(Outgoing::message(&2));
        let (near, far) = pair();
        sender.switch_to(Some(near));
        let (messages, end) = read_to_the_end(&mut receiver);
        assert!(messages == [1] && end.contains("was_closed: false"), "{messages:?} {end}");

        receiver.switch_to(Some(far));
        sender.send(Outgoing::goodbye());
        sender.flush();
        assert_eq!(read_to_the_end(&mut receiver), (vec![2], format!("Closed({CLOSED:?})")));
    }

    #[test]
    fn a_bad_frame_ends_the_link_with_a_reason() {
        let frame = |len, kind, number| {
            Vec::new().u32(len).u8(kind).u64(number).u64(0).u64(0).raw(b"{").clone()
        };
        for (bytes, reason) in [
            (frame(u32::MAX, JSON, 0), "the limit is"),
            (frame(1, JSON, 0), "malformed"),
            (frame(1, JSON, 1), "out of order"),
            (frame(1, 9, 0), "unknown kind"),
        ] {
            let ((mut near, far), mut link) = (pair(), Link::default());
            near.write_all(&bytes).unwrap();
            link.switch_to(Some(far));
            let (messages, end) = read_to_the_end(&mut link);
            assert!(
                messages.is_empty() && end.starts_with("Closed") && end.contains(reason),
                "{end}"
            );
        }
    }
}
