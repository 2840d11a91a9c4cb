//! Runs a ring's writer and reader, and the wakers between them, under loom. A lost wake-up is a
//! deadlock, and a byte that the counters do not order is a causality violation.

use std::ops::ControlFlow::{Break, Continue};
use std::rc::Rc;

use loom::cell::Cell;
use loom::sync::Notify;

use super::event::Body;
use super::format::frame::Frame;
use super::format::region;
use super::ring::{Reader, Region, Ring, Writer};
use super::waker::Waker;
use crate::Deadline;
use crate::sys::bus::Span;
use crate::sys::model::{ModelU32, ModelU64, check, spawn};

/// Holds two events of one byte, so a third waits for room and wraps around.
const CAPACITY: usize = 32;

#[derive(Default)]
struct Memory<const FENCES: bool> {
    /// Head, tail and taken.
    counters: [ModelU64<FENCES>; 3],
    bytes: [Cell<u8>; CAPACITY],
}

impl<const FENCES: bool> Region for &Memory<FENCES> {
    type Counter = ModelU64<FENCES>;
    fn counter(&self, offset: usize) -> &Self::Counter {
        let region::Layout { head, tail, taken, .. } = region::layout(0, CAPACITY);
        &self.counters[[head, tail, taken].binary_search(&offset).unwrap()]
    }
    fn write(&self, offset: usize, bytes: &[u8]) {
        self.bytes[offset % CAPACITY..].iter().zip(bytes).for_each(|(cell, byte)| cell.set(*byte));
    }
    fn read(&self, offset: usize, into: &mut [u8]) {
        self.bytes[offset % CAPACITY..].iter().zip(into).for_each(|(cell, to)| *to = cell.get());
    }
    fn append_to(&self, body: &mut Body, (offset, len): Span) {
        self.bytes[offset % CAPACITY..][..len].iter().for_each(|cell| body.append(&[cell.get()]));
    }
    fn address(&self, _: usize) -> *const u8 {
        std::ptr::null()
    }
}

/// A node that receives from two peers.
#[derive(Default)]
struct Model<const FENCES: bool = true> {
    rings: [Memory<FENCES>; 2],
    events: ModelU32<FENCES>,
    /// Each peer's own.
    room: [ModelU32<FENCES>; 2],
    /// The socket that carries a nudge.
    socket: Notify,
}

/// As a node waits: a look, and then another that goes with a request to be woken.
fn wait_for<const FENCES: bool, T>(
    word: &ModelU32<FENCES>,
    mut look: impl FnMut() -> Option<T>,
) -> T {
    loop {
        let found = look().or_else(|| {
            Waker(word).look_or_sleep(|| look().map_or(Continue(Deadline::Never), Break))
        });
        if let Some(found) = found {
            return found;
        }
    }
}

impl<const FENCES: bool> Model<FENCES> {
    fn writer(&self, peer: usize) -> Writer<&Memory<FENCES>> {
        Writer::new(Ring::new(&self.rings[peer], 0, CAPACITY))
    }

    fn reader(&self, peer: usize) -> Reader<&Memory<FENCES>> {
        Reader::new(Ring::new(&self.rings[peer], 0, CAPACITY), 0, 100)
    }

    fn emit(&self, peer: usize, events: &[u8]) {
        let mut writer = self.writer(peer);
        for data in events.chunks(1) {
            let frame = Frame::new(b"x", data);
            let size = frame.size();
            wait_for(&self.room[peer], || (writer.room(size).unwrap() >= size).then_some(()));
            writer.write_frame(&frame);
            Waker(&self.events).wake(|| self.socket.notify());
        }
    }

    fn take(&self, peer: usize, reader: &mut Reader<&Memory<FENCES>>) -> Option<Vec<u8>> {
        let event = reader.take(|| Waker(&self.room[peer]).wake(|| unreachable!()));
        event.unwrap().map(|event| event.data().to_vec())
    }
}

fn three_events<const FENCES: bool>(model: &Rc<Model<FENCES>>) {
    let peer = spawn(model, |model| model.emit(0, b"abc"));
    let mut reader = model.reader(0);
    for data in [b"a", b"b", b"c"] {
        assert_eq!(wait_for(&model.events, || model.take(0, &mut reader)), data);
    }
    peer.join().unwrap();
}

#[test]
fn an_event_wakes_the_reader_and_room_wakes_the_writer() {
    check(2, three_events::<true>);
}

#[test]
fn an_event_larger_than_the_ring_passes_in_pieces() {
    check::<Model>(2, |model| {
        let peer = spawn(model, |model| {
            let (mut writer, frame) =
                (model.writer(0), Frame::new(b"x", &[7; 30]).parts().concat());
            let mut rest = &frame[..];
            while !rest.is_empty() {
                let room = || Some(writer.room(rest.len()).unwrap()).filter(|room| *room > 0);
                let len = wait_for(&model.room[0], room).min(rest.len());
                writer.write([rest.split_off(..len).unwrap()]);
                Waker(&model.events).wake(|| unreachable!());
            }
        });
        let mut reader = model.reader(0);
        assert_eq!(wait_for(&model.events, || model.take(0, &mut reader)), [7; 30]);
        peer.join().unwrap();
    });
}

#[test]
fn one_peer_s_wake_up_does_not_clear_the_request_that_another_needs() {
    check::<Model>(2, |model| {
        let peers = [0, 1].map(|peer| spawn(model, move |model| model.emit(peer, b"a")));
        for peer in [0, 1] {
            let mut reader = model.reader(peer);
            wait_for(&model.events, || model.take(peer, &mut reader));
        }
        peers.into_iter().for_each(|peer| peer.join().unwrap());
    });
}

#[test]
fn a_node_that_waits_on_its_descriptor_is_nudged() {
    check::<Model>(3, |model| {
        let peer = spawn(model, |model| model.emit(0, b"ab"));
        let mut reader = model.reader(0);
        for _ in 0..2 {
            while model.take(0, &mut reader).is_none() {
                Waker(&model.events).request_nudge();
                if !reader.is_ready() {
                    model.socket.wait();
                }
            }
        }
        peer.join().unwrap();
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_its_fences_the_protocol_loses_a_wake_up() {
    check(2, three_events::<false>);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_a_look_after_the_request_a_wake_up_is_lost() {
    check::<Model>(2, |model| {
        let peer = spawn(model, |model| model.emit(0, b"a"));
        let mut reader = model.reader(0);
        while model.take(0, &mut reader).is_none() {
            Waker(&model.events).look_or_sleep::<()>(|| Continue(Deadline::Never));
        }
        peer.join().unwrap();
    });
}
