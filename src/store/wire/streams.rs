//! Many clients' connections as streams on one link, between a relay and the server.
//!
//! Streams take turns, so a large value holds up no other. Bytes that several get at once cross
//! once. `docs/protocol.md` has the layout.

use std::collections::BTreeSet;
use std::mem::take;
use std::time::Duration;

use bytes::Bytes;

use super::native::requests::{Message, take_list};
use super::native::{put_duration, take_duration};
use super::window::{CREDIT_STEP, Window};
use crate::net::codec::{Reader, Writer};
use crate::net::{Nonce, Output};
use crate::store::request::{Collective, Request, WHOLE_JOB};
use crate::store::vote::Ballot;
use crate::sys::clock::Instant;
use crate::{Result, bail};

/// The relay numbers its connections.
pub type Stream = u32;
/// In parts, so that a value is not copied for each node that gets it.
pub type Packet = Vec<Bytes>;

/// A stream with no more than this to send need not wait for the window, up to a total.
const SMALL_QUEUE: usize = 4 << 10;
const BEYOND_WINDOW: usize = 256 << 10;
const FULL_PACKET: usize = 64 << 10;
const PIECES: (usize, usize) = (4 << 10, 64 << 10);
/// A piece is compared with this many of those before it.
const PIECES_COMPARED: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Open(Stream),
    /// The relay has answered the hello that follows, to spare the server a round trip.
    Challenged(Stream, Nonce),
    Data(Vec<Stream>, Bytes),
    Close(Stream),
    /// The stream's bytes are piling up unread, or no longer are.
    Hold(Stream, bool),
    /// Comes before the welcome. From now on the relay watches a member's heartbeat.
    Admitted {
        stream: Stream,
        job: u32,
        heartbeat_timeout: Option<Duration>,
    },
    /// The relay's word on that heartbeat.
    Silent(Stream),
    /// Countable arrivals at the whole job's round of this name, each behind all that its stream
    /// has sent.
    Arrivals(Bytes, Collective, Vec<Arrival>),
    /// The reply `Done` for each of these streams and request ids.
    Passed(Vec<(Stream, u32)>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    pub stream: Stream,
    pub id: u32,
    pub timeout: Option<Duration>,
}

impl Arrival {
    /// As its client sent it.
    pub fn frame(self, name: &[u8], collective: Collective) -> Vec<u8> {
        let request = Request::Arrive { group: WHOLE_JOB, name, collective, data: &[] };
        Message::Call(request, self.timeout).encode(self.id)
    }
}

mod tag {
    pub const OPEN: u8 = 1;
    pub const DATA: u8 = 2;
    pub const CLOSE: u8 = 3;
    pub const HOLD: u8 = 4;
    pub const ADMITTED: u8 = 5;
    pub const SILENT: u8 = 6;
    pub const CREDIT: u8 = 7;
    pub const BARRIER: u8 = 8;
    pub const PASSED: u8 = 9;
    pub const CHALLENGED: u8 = 10;
    pub const VOTE: u8 = 11;
}

/// One end, with no I/O. The streams' queues are its owner's.
#[derive(Default)]
pub struct Streams {
    /// Packets of an earlier generation may still be on the link. These are the number's low bits.
    generation: u32,
    /// Those that may have something to send, and those that the other end holds.
    ready: Vec<Stream>,
    held: BTreeSet<Stream>,
    open_packet: Output,
    packets: Vec<Packet>,
    window: Window,
    /// What we have taken and not credited.
    uncredited: usize,
}

impl Streams {
    pub fn new(generation: u64) -> Self {
        Self { generation: generation as u32, ..Self::default() }
    }

    fn packet(&mut self) -> &mut Output {
        if self.open_packet.len() >= FULL_PACKET {
            self.seal();
        }
        if self.open_packet.is_empty() {
            self.open_packet.u32(self.generation);
        }
        &mut self.open_packet
    }

    fn seal(&mut self) {
        if !self.open_packet.is_empty() {
            self.window.note_sent(self.open_packet.len(), Instant::now);
            self.packets.push(take(&mut self.open_packet).into_parts());
        }
    }

    /// Sends it out of turn, whatever the window.
    pub fn send(&mut self, entry: &Entry) {
        if let Entry::Close(stream) = entry {
            self.held.remove(stream);
        }
        let out = self.packet();
        match *entry {
            Entry::Open(stream) => out.u8(tag::OPEN).u32(stream),
            Entry::Challenged(stream, nonce) => out.u8(tag::CHALLENGED).u32(stream).raw(&nonce),
            Entry::Data(ref streams, ref bytes) => {
                let out = out.u8(tag::DATA).u32(streams.len() as u32);
                let out = streams.iter().fold(out, |out, stream| out.u32(*stream));
                out.u32(bytes.len() as u32).shared(bytes)
            }
            Entry::Close(stream) => out.u8(tag::CLOSE).u32(stream),
            Entry::Hold(stream, is_held) => out.u8(tag::HOLD).u32(stream).u8(is_held.into()),
            Entry::Admitted { stream, job, heartbeat_timeout } => {
                put_duration(out.u8(tag::ADMITTED).u32(stream).u32(job), heartbeat_timeout);
                out
            }
            Entry::Silent(stream) => out.u8(tag::SILENT).u32(stream),
            Entry::Arrivals(ref name, collective, ref arrivals) => {
                match collective {
                    Collective::Vote(Ballot { step: Some(step), .. }) => {
                        out.u8(tag::VOTE).u64(step)
                    }
                    _ => out.u8(tag::BARRIER),
                };
                out.blob(name).u32(arrivals.len() as u32);
                for Arrival { stream, id, timeout } in arrivals {
                    put_duration(out.u32(*stream).u32(*id), *timeout);
                }
                out
            }
            Entry::Passed(ref calls) => {
                out.tail().reserve(8 * calls.len() + 8);
                let out = out.u8(tag::PASSED).u32(calls.len() as u32);
                calls.iter().fold(out, |out, (stream, id)| out.u32(*stream).u32(*id))
            }
        };
    }

    /// The stream's queue has grown.
    pub fn note_ready(&mut self, stream: Stream) {
        self.ready.push(stream);
    }

    /// Sends what the window allows from the streams' `queues`. Returns those that had a turn.
    pub fn take_turns<Q>(
        &mut self,
        queues: &mut Q,
        queue_of: impl Fn(&mut Q, Stream) -> Option<&mut Output>,
    ) -> Vec<Stream> {
        self.ready.sort_unstable();
        self.ready.dedup();
        self.ready.retain(|stream| !self.held.contains(stream));
        let (size, mut served) = (self.window.size, Vec::new());
        // A turn is never cut short, or the streams of a broadcast would fall out of step.
        while !self.ready.is_empty() {
            let longest_queue = match self.window.in_flight + self.open_packet.len() {
                used if used < size => usize::MAX,
                used if used < size + BEYOND_WINDOW => SMALL_QUEUE,
                _ => 0,
            };
            let most = (size / 4 / self.ready.len()).clamp(PIECES.0, PIECES.1);
            let mut pieces: Vec<(Vec<Stream>, Bytes)> = Vec::new();
            self.ready.retain(|&stream| {
                let Some(queue) = queue_of(queues, stream) else { return false };
                if queue.len() > longest_queue {
                    return true;
                }
                served.push(stream);
                let Some(piece) = queue.take_piece(most) else { return false };
                let mut earlier = pieces.iter_mut().rev().take(PIECES_COMPARED);
                match earlier.find(|(_, it)| std::ptr::eq(&it[..], &piece[..]) || *it == piece) {
                    Some((streams, _)) => streams.push(stream),
                    None => pieces.push((vec![stream], piece)),
                }
                !queue.is_empty()
            });
            if pieces.is_empty() {
                break;
            }
            pieces.into_iter().for_each(|(streams, bytes)| self.send(&Entry::Data(streams, bytes)));
        }
        served.sort_unstable();
        served.dedup();
        served
    }

    /// All that is to go on the link now.
    pub fn take_packets(&mut self) -> Vec<Packet> {
        if self.uncredited >= CREDIT_STEP {
            let credit = take(&mut self.uncredited);
            self.packet().u8(tag::CREDIT).u64(credit as u64);
        }
        self.seal();
        take(&mut self.packets)
    }

    /// The entries that are the owner's to act on.
    pub fn receive(&mut self, packet: &Bytes) -> Result<Vec<Entry>> {
        let (mut f, mut entries) = (Reader(packet), Vec::new());
        if f.u32()? != self.generation {
            return Ok(entries);
        }
        self.uncredited += packet.len();
        while !f.0.is_empty() {
            match f.u8()? {
                tag::OPEN => entries.push(Entry::Open(f.u32()?)),
                tag::CHALLENGED => entries.push(Entry::Challenged(f.u32()?, f.array()?)),
                tag::DATA => {
                    let streams = take_list(&mut f, Reader::u32)?;
                    entries.push(Entry::Data(streams, packet.slice_ref(f.blob()?)));
                }
                tag::CLOSE => {
                    let stream = f.u32()?;
                    self.held.remove(&stream);
                    entries.push(Entry::Close(stream));
                }
                tag::HOLD => match (f.u32()?, f.u8()? != 0) {
                    (stream, true) => _ = self.held.insert(stream),
                    (stream, false) => self.ready.extend(self.held.take(&stream)),
                },
                tag::ADMITTED => entries.push(Entry::Admitted {
                    stream: f.u32()?,
                    job: f.u32()?,
                    heartbeat_timeout: take_duration(&mut f)?,
                }),
                tag::SILENT => entries.push(Entry::Silent(f.u32()?)),
                kind @ (tag::BARRIER | tag::VOTE) => {
                    let collective = match kind {
                        tag::VOTE => {
                            Collective::Vote(Ballot { step: Some(f.u64()?), wants_stop: false })
                        }
                        _ => Collective::Barrier,
                    };
                    let name = packet.slice_ref(f.blob()?);
                    let arrival = |f: &mut Reader<'_>| {
                        Ok(Arrival { stream: f.u32()?, id: f.u32()?, timeout: take_duration(f)? })
                    };
                    entries.push(Entry::Arrivals(name, collective, take_list(&mut f, arrival)?));
                }
                tag::PASSED => {
                    entries.push(Entry::Passed(take_list(&mut f, |f| Ok((f.u32()?, f.u32()?)))?))
                }
                tag::CREDIT => self.window.note_credit(f.u64()? as usize, Instant::now()),
                tag => bail!(Protocol, "a packet has an entry of the unknown kind {tag}"),
            }
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::super::window::LARGEST as WINDOW;
    use super::*;

    /// Sends each stream's queue across. Returns the bytes that crossed, and what arrived in order.
    fn cross(mut queues: Vec<Output>) -> (usize, Vec<(Stream, Bytes)>) {
        let (mut sender, mut receiver) = (Streams::new(3), Streams::new(3));
        let (mut crossed, mut arrived) = (0, Vec::new());
        (0..queues.len() as u32).for_each(|stream| sender.note_ready(stream));
        while queues.iter().any(|queue| !queue.is_empty()) {
            sender.take_turns(&mut queues, |queues, stream| queues.get_mut(stream as usize));
            let packets: Vec<Bytes> =
                sender.take_packets().into_iter().map(|it| it.concat().into()).collect();
            let burst: usize = packets.iter().map(Bytes::len).sum();
            assert!((1..2 * WINDOW).contains(&burst));
            crossed += burst;
            for entry in packets.iter().flat_map(|packet| receiver.receive(packet).unwrap()) {
                let Entry::Data(streams, bytes) = entry else { panic!("{entry:?}") };
                arrived.extend(streams.into_iter().map(|stream| (stream, bytes.clone())));
            }
            for credit in receiver.take_packets() {
                assert_eq!(sender.receive(&credit.concat().into()), Ok(vec![]));
            }
        }
        (crossed, arrived)
    }

    fn queue(header: u32, value: &Bytes) -> Output {
        let mut queue = Output::default();
        queue.u32(header).shared(value);
        queue
    }

    fn value(len: usize) -> Bytes {
        (0..len).map(|index| (index % 251) as u8).collect()
    }

    #[test]
    fn a_value_for_eight_streams_crosses_once() {
        let value = value(5 * WINDOW);
        let (crossed, arrived) = cross((0..8).map(|header| queue(header, &value)).collect());
        assert!(crossed < value.len() + value.len() / 100);
        for stream in 0..8 {
            let parts = arrived.iter().filter(|it| it.0 == stream).map(|it| &it.1[..]);
            assert!(parts.collect::<Vec<_>>().concat() == queue(stream, &value).take());
        }
    }

    #[test]
    fn a_small_reply_does_not_wait_for_a_large_one() {
        let (mut sender, mut queues) =
            (Streams::new(0), [value(WINDOW), value(9)].map(|it| queue(0, &it)));
        let mut turns_after = |stream| {
            sender.note_ready(stream);
            sender.take_turns(&mut queues, |queues, stream| queues.get_mut(stream as usize))
        };
        assert_eq!([0, 0, 1].map(&mut turns_after), [vec![0], vec![], vec![1]]);
        assert!(!queues[0].is_empty() && queues[1].is_empty());
    }

    #[test]
    fn a_held_stream_waits_and_an_old_generations_packet_is_ignored() {
        let (mut sender, mut receiver) = (Streams::new(1), Streams::new(1));
        let mut turns_after = |is_held| {
            receiver.send(&Entry::Hold(7, is_held));
            sender.note_ready(7);
            sender.receive(&receiver.take_packets().concat().concat().into()).unwrap();
            sender.take_turns(&mut Output::default(), |queue, _| Some(queue))
        };
        assert_eq!([turns_after(true), turns_after(false)], [vec![], vec![7]]);
        receiver.send(&Entry::Open(1));
        let packet = receiver.take_packets().concat().concat().into();
        assert_eq!(Streams::new(2).receive(&packet), Ok(vec![]));
    }
}
