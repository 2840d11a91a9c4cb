//! A stream of bytes from one writer to one reader, in memory that two processes may share.
//!
//! Each end keeps its own position privately and checks the other's, so a peer that garbles the
//! counters can harm only its own link.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::event::{Body, Event};
use super::format::frame::{Frame, HEADER_LEN, Header};
use super::format::region::{self, Layout};
use crate::sys::allocate;
use crate::sys::atomics::Atomic;
use crate::sys::bus::Span;
use crate::sys::cpu::{prefetch, prefetch_to_write};
use crate::sys::memory::{self, Mapping};
use crate::{Result, bail};

/// Bytes of small events that pass while a cache line comes from another core.
const FETCH_AHEAD: usize = 512;

/// The memory that rings lie in, so that loom can stand in for it: see `model`.
pub trait Region {
    type Counter: Atomic<u64>;
    fn counter(&self, offset: usize) -> &Self::Counter;
    fn write(&self, offset: usize, bytes: &[u8]);
    fn read(&self, offset: usize, into: &mut [u8]);
    fn append_to(&self, body: &mut Body, span: Span);
    /// Only to prefetch.
    fn address(&self, offset: usize) -> *const u8;
}

impl Region for Arc<Mapping> {
    type Counter = AtomicU64;
    #[inline(always)]
    fn counter(&self, offset: usize) -> &AtomicU64 {
        self.u64_at(offset)
    }
    #[inline(always)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        Mapping::write(self, offset, bytes);
    }
    #[inline(always)]
    fn read(&self, offset: usize, into: &mut [u8]) {
        Mapping::read(self, offset, into);
    }
    #[inline(always)]
    fn append_to(&self, body: &mut Body, (offset, len): Span) {
        body.append_mapped(self, offset, len);
    }
    #[inline(always)]
    fn address(&self, offset: usize) -> *const u8 {
        self.pointer(offset, 0)
    }
}

#[derive(Clone, Debug)]
pub struct Ring<R = Arc<Mapping>> {
    pub region: R,
    layout: Layout,
    pub capacity: usize,
}

/// The two directions of a link, as one end sees them.
#[derive(Clone, Debug)]
pub struct Rings {
    pub outgoing: Ring,
    pub incoming: Ring,
}

impl Rings {
    /// `capacity` is a power of two. The descriptor is for the other end to `open`.
    pub fn create(capacity: usize) -> Result<(Self, OwnedFd)> {
        let memfd = memory::create("pcoord-bus", region::size(capacity))?;
        let mapping = Mapping::new(&memfd)?;
        if allocate::overcommit_is_off() {
            allocate::commit(&mapping, 0, mapping.size())?;
        }
        mapping.write(0, &region::header(capacity));
        Ok((Self::within(mapping, capacity, 0), memfd))
    }

    pub fn open(memfd: impl AsFd, capacity: usize) -> Result<Self> {
        let mapping = Mapping::new(memfd)?;
        let mut first_bytes = vec![0; region::HEADER_LEN.min(mapping.size())];
        mapping.read(0, &mut first_bytes);
        region::check(&first_bytes, mapping.size(), capacity)?;
        Ok(Self::within(mapping, capacity, 1))
    }

    fn within(mapping: Mapping, capacity: usize, outgoing: usize) -> Self {
        let mapping = Arc::new(mapping);
        let ring = |direction| Ring::new(mapping.clone(), direction, capacity);
        Self { outgoing: ring(outgoing), incoming: ring(1 - outgoing) }
    }
}

impl<R: Region> Ring<R> {
    pub fn new(region: R, direction: usize, capacity: usize) -> Self {
        Self { region, layout: region::layout(direction, capacity), capacity }
    }

    /// A larger frame does not wait for room to hold it whole: it passes in pieces.
    #[inline]
    pub fn largest_whole_frame(&self) -> usize {
        self.capacity / 2
    }

    #[inline(always)]
    pub fn head(&self) -> &R::Counter {
        self.region.counter(self.layout.head)
    }

    #[inline(always)]
    pub fn tail(&self) -> &R::Counter {
        self.region.counter(self.layout.tail)
    }

    #[inline(always)]
    pub fn taken(&self) -> &R::Counter {
        self.region.counter(self.layout.taken)
    }

    /// Where these bytes lie in the region: before the wrap, and after it.
    #[inline]
    pub fn spans(&self, position: u64, len: usize) -> [Span; 2] {
        let start = position as usize & (self.capacity - 1);
        let before_wrap = len.min(self.capacity - start);
        [(self.layout.data + start, before_wrap), (self.layout.data, len - before_wrap)]
    }

    #[inline]
    fn address(&self, position: u64) -> *const u8 {
        self.region.address(self.spans(position, 0)[0].0)
    }

    #[inline]
    pub fn write(&self, position: u64, bytes: &[u8]) {
        match self.spans(position, bytes.len()) {
            [(offset, _), (_, 0)] => self.region.write(offset, bytes),
            [(offset, len), (wrapped, _)] => {
                self.region.write(offset, &bytes[..len]);
                self.region.write(wrapped, &bytes[len..]);
            }
        }
    }

    #[inline(always)]
    fn read(&self, position: u64, into: &mut [u8]) {
        match self.spans(position, into.len()) {
            [(offset, _), (_, 0)] => self.region.read(offset, into),
            [(offset, len), (wrapped, _)] => {
                self.region.read(offset, &mut into[..len]);
                self.region.read(wrapped, &mut into[len..]);
            }
        }
    }
}

#[derive(Debug)]
pub struct Writer<R = Arc<Mapping>> {
    pub ring: Ring<R>,
    head: u64,
    /// The room that the reader is known to have left.
    room: usize,
}

impl<R: Region> Writer<R> {
    pub fn new(ring: Ring<R>) -> Self {
        Self { head: 0, room: ring.capacity, ring }
    }

    #[inline]
    pub fn known_room(&self) -> usize {
        self.room
    }

    /// Looks at the reader's counter only if less than `wanted` is known to be free.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> Result<usize> {
        if self.room < wanted {
            let (tail, capacity) = (self.ring.tail().load(Acquire), self.ring.capacity);
            self.room = capacity - region::unread(self.head, tail, capacity)?;
        }
        Ok(self.room)
    }

    /// The parts must fit in the room last reported.
    pub fn write<const N: usize>(&mut self, parts: [&[u8]; N]) {
        for part in parts {
            self.ring.write(self.head, part);
            self.head += part.len() as u64;
        }
        self.publish(parts.iter().map(|part| part.len()).sum());
    }

    /// As `write` of its parts. Unless it wraps, those of a fixed length are plain stores.
    #[inline(always)]
    pub fn write_frame(&mut self, frame: &Frame<'_>) {
        let ([(start, len), (_, 0)], region) =
            (self.ring.spans(self.head, frame.size()), &self.ring.region)
        else {
            return self.write(frame.parts());
        };
        let name_at = start + HEADER_LEN + frame.data.len() + 1;
        region.write(start, &frame.header);
        region.write(start + HEADER_LEN, frame.data);
        region.write(name_at - 1, &[0]);
        region.write(name_at, frame.name);
        region.write(start + len - 1, &[0]);
        self.head += len as u64;
        self.publish(len);
    }

    #[inline(always)]
    fn publish(&mut self, len: usize) {
        self.room -= len;
        self.ring.head().store(self.head, Release);
        if self.room > 2 * FETCH_AHEAD {
            let ahead = self.ring.address(self.head + FETCH_AHEAD as u64);
            prefetch_to_write(ahead);
            prefetch_to_write(ahead.wrapping_add(64));
        }
    }

    pub fn unread(&self) -> usize {
        self.head.saturating_sub(self.ring.tail().load(Relaxed)) as usize
    }
}

/// Turns a ring's bytes back into events.
#[derive(Debug)]
pub struct Reader<R = Arc<Mapping>> {
    ring: Ring<R>,
    sender: u32,
    max_event: usize,
    tail: u64,
    /// The bytes that are known to have been written and not yet read.
    unread: usize,
    taken: u64,
    /// The tail when the writer was last told of room.
    announced: u64,
    /// A large event, as far as it has come.
    partial: Option<(Header, Body)>,
}

impl<R: Region> Reader<R> {
    pub fn new(ring: Ring<R>, sender: u32, max_event: usize) -> Self {
        Self { ring, sender, max_event, tail: 0, unread: 0, taken: 0, announced: 0, partial: None }
    }

    #[inline]
    fn has(&mut self, wanted: usize) -> Result<bool> {
        if self.unread < wanted {
            let head = self.ring.head().load(Acquire);
            self.unread = region::unread(head, self.tail, self.ring.capacity)?;
        }
        Ok(self.unread >= wanted)
    }

    /// The next frame's header, once the frame can be begun.
    fn next_header(&mut self) -> Result<Option<Header>> {
        if !self.has(HEADER_LEN)? {
            return Ok(None);
        }
        let mut bytes = [0; HEADER_LEN];
        self.ring.read(self.tail, &mut bytes);
        let header = Header::parse(bytes, self.max_event)?;
        let size = HEADER_LEN + header.body_len();
        Ok((size > self.ring.largest_whole_frame() || self.has(size)?).then_some(header))
    }

    /// Whether `take` would get anywhere, or fail.
    pub fn is_ready(&mut self) -> bool {
        match self.partial {
            Some(_) => self.has(1) != Ok(false),
            None => self.next_header() != Ok(None),
        }
    }

    /// Whether the stream stops between two events. Ask once `take` has found none.
    pub fn is_at_boundary(&self) -> bool {
        self.partial.is_none() && self.unread == 0
    }

    #[inline]
    fn skip(&mut self, len: usize) {
        self.tail += len as u64;
        self.unread -= len;
    }

    /// As `take`, for the usual event: one that is known to be there, does not wrap, and is sound.
    /// Anything else is `None`, and is left for `take` to find or to report.
    #[inline(always)]
    pub fn take_known(&mut self, made_room: impl Fn()) -> Option<Event> {
        let [(start, in_a_row), _] = self.ring.spans(self.tail, self.unread);
        if in_a_row < HEADER_LEN || self.partial.is_some() {
            return None;
        }
        let mut bytes = [0; HEADER_LEN];
        self.ring.region.read(start, &mut bytes);
        let header = Header::decode(bytes)?;
        let (data_len, len) = (header.data_len as usize, header.body_len());
        if data_len > self.max_event || HEADER_LEN + len > in_a_row {
            return None;
        }
        if in_a_row > 2 * FETCH_AHEAD {
            let ahead = self.ring.region.address(start).wrapping_add(FETCH_AHEAD);
            prefetch(ahead);
            prefetch(ahead.wrapping_add(64));
        }
        let mut body = Event::empty_body(self.sender, data_len, len)?;
        self.ring.region.append_to(&mut body, (start + HEADER_LEN, len));
        if !header.fits(body.bytes()) {
            return None;
        }
        self.skip(HEADER_LEN + len);
        Some(self.finish(body, made_room))
    }

    /// Calls `made_room` whenever another eighth of the ring is free: telling the writer of every
    /// event would wake it for every event.
    pub fn take(&mut self, made_room: impl Fn()) -> Result<Option<Event>> {
        if let Some(event) = self.take_known(&made_room) {
            return Ok(Some(event));
        }
        let (header, mut body) = match self.partial.take() {
            Some(partial) => partial,
            None => {
                let Some(header) = self.next_header()? else { return Ok(None) };
                let data_len = header.data_len as usize;
                let Some(body) = Event::empty_body(self.sender, data_len, header.body_len()) else {
                    bail!(Limit, "there is no memory for an event of {data_len} bytes");
                };
                self.skip(HEADER_LEN);
                (header, body)
            }
        };
        loop {
            let missing = header.body_len() - body.bytes().len();
            let is_last = self.has(missing)?;
            let len = missing.min(self.unread);
            let [first, wrapped] = self.ring.spans(self.tail, len);
            self.ring.region.append_to(&mut body, first);
            if wrapped.1 > 0 {
                self.ring.region.append_to(&mut body, wrapped);
            }
            self.skip(len);
            if is_last {
                break;
            }
            self.free(&made_room);
            if len == 0 {
                self.partial = Some((header, body));
                return Ok(None);
            }
        }
        if !header.fits(body.bytes()) {
            bail!(Protocol, "an event's name is garbled");
        }
        Ok(Some(self.finish(body, made_room)))
    }

    #[inline(always)]
    fn finish(&mut self, body: Body, made_room: impl Fn()) -> Event {
        self.taken += 1;
        self.ring.taken().store(self.taken, Relaxed);
        self.free(made_room);
        Event(body)
    }

    /// Gives the writer the room of what has been read.
    #[inline(always)]
    fn free(&mut self, made_room: impl Fn()) {
        self.ring.tail().store(self.tail, Release);
        if self.tail - self.announced >= self.ring.capacity as u64 / 8 {
            self.announced = self.tail;
            made_room();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ends() -> (Writer, Reader) {
        let (near, memfd) = Rings::create(4096).unwrap();
        let far = Rings::open(memfd, 4096).unwrap();
        (Writer::new(near.outgoing), Reader::new(far.incoming, 7, 20_000))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn events_survive_any_cutting_of_the_stream(
            lengths in prop::collection::vec(prop_oneof![0usize..40, 0usize..10_000], 1..20),
            piece in 1usize..5000,
        ) {
            let sent: Vec<Vec<u8>> =
                lengths.iter().map(|len| (0..*len).map(|i| (i + len) as u8).collect()).collect();
            let stream: Vec<u8> =
                sent.iter().flat_map(|data| Frame::new(b"x", data).parts().concat()).collect();
            let ((mut writer, mut reader), mut rest, mut received) = (ends(), &stream[..], vec![]);
            while !rest.is_empty() {
                let len = writer.room(piece).unwrap().min(piece).min(rest.len());
                prop_assert!(len > 0, "the reader is stuck");
                writer.write([rest.split_off(..len).unwrap()]);
                while reader.is_ready() {
                    received.extend(reader.take(|| ()).unwrap().map(|event| event.data().to_vec()));
                }
            }
            prop_assert!(reader.is_at_boundary());
            prop_assert_eq!(received, sent);
        }
    }

    #[test]
    fn garbled_counters_are_errors_at_both_ends() {
        let (mut writer, mut reader) = ends();
        writer.write([&[0; 4000]]);
        writer.ring.tail().store(4001, Relaxed);
        assert!(writer.room(100).is_err());
        writer.ring.head().store(4097, Relaxed);
        assert!(reader.is_ready() && reader.take(|| ()).is_err());
    }
}
