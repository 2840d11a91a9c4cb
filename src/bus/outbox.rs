//! Everything between `emit` and the rings: who wants an event, and whether all of them have room.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::format::control::Control;
use super::format::frame::Frame;
use super::format::greeting::Greeting;
use super::pattern::Filter;
use super::ring::{Ring, Writer};
use super::waker::Awaited;
use super::wire::OtherEnd;
use crate::{Result, bail, sys};

/// A burst over TCP is sent whenever this much has gathered.
const BATCH_BYTES: u64 = 64 << 10;
/// Missed events are counted for this many lost peers, the latest.
const MOST_ABSENT: usize = 256;

/// The way to one peer.
pub struct Outlet {
    id: u32,
    pub writer: Writer,
    pub other_end: OtherEnd,
    filter: Filter,
    max_event: usize,
    /// The one large frame that is passing through the ring in pieces, and how much of it has.
    large: Option<(Arc<Vec<u8>>, usize)>,
    emitted: u64,
    /// False once the peer is leaving, or has garbled the ring.
    is_open: bool,
    /// Scratch for `emit`.
    is_chosen: bool,
}

impl Outlet {
    pub fn new(peer: &Greeting, ring: Ring, other_end: OtherEnd, patterns: Vec<Vec<u8>>) -> Self {
        let Greeting { id, max_event, .. } = *peer;
        let (writer, filter) = (Writer::new(ring), Filter::new(patterns));
        let (large, emitted, is_open, is_chosen) = (None, 0, true, false);
        Self { id, writer, other_end, filter, max_event, large, emitted, is_open, is_chosen }
    }

    pub fn close(&mut self) {
        self.is_open = false;
        self.large = None;
    }

    /// The bytes that the peer is not known to have taken.
    pub fn queued(&self) -> usize {
        self.writer.unread() + self.large.as_ref().map_or(0, |(frame, done)| frame.len() - done)
    }

    #[inline(always)]
    fn room(&mut self, wanted: usize) -> usize {
        if self.writer.known_room() >= wanted {
            self.writer.known_room()
        } else {
            self.look_for_room(wanted)
        }
    }

    fn look_for_room(&mut self, wanted: usize) -> usize {
        self.writer.room(wanted).unwrap_or_else(|why| {
            self.other_end.sever(why);
            self.close();
            0
        })
    }

    #[inline]
    fn accepts(&mut self, size: usize) -> bool {
        self.large.is_none()
            && (size > self.writer.ring.largest_whole_frame() || self.room(size) >= size)
    }

    /// True if that finished the large frame.
    fn pass_piece(&mut self) -> bool {
        let Some((frame, done)) = self.large.take() else { return false };
        let rest = &frame[done..];
        let len = self.room(rest.len()).min(rest.len());
        if len > 0 {
            self.writer.write([&rest[..len]]);
            self.other_end.tell(Awaited::Events);
        }
        if len < rest.len() && self.is_open {
            self.large = Some((frame, done + len));
        }
        self.large.is_none()
    }
}

/// A lost peer, which may come back.
struct Absent {
    id: u32,
    filter: Filter,
    missed: u64,
}

pub struct Emitted {
    /// The TCP links in whose rings it waits.
    pub unsent: usize,
    /// It needs `pass_pieces`.
    pub unfinished: bool,
}

pub struct Outbox {
    noun: &'static str,
    outlets: Vec<Outlet>,
    absent: Vec<Absent>,
    /// Every id that may be sent to, linked now or not.
    pub known: HashSet<u32>,
    /// Events that peers may have missed, in all.
    pub missed: u64,
}

impl Outbox {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, outlets: vec![], absent: vec![], known: HashSet::new(), missed: 0 }
    }

    /// Returns how many events the peer missed since it was lost.
    pub fn add(&mut self, outlet: Outlet) -> u64 {
        let earlier = self.absent.iter().position(|absent| absent.id == outlet.id);
        self.known.insert(outlet.id);
        self.outlets.push(outlet);
        earlier.map_or(0, |index| self.absent.remove(index).missed)
    }

    /// Returns how many events the peer is not known to have taken.
    pub fn remove(&mut self, id: u32, is_lost: bool) -> u64 {
        let Some(index) = self.outlets.iter().position(|outlet| outlet.id == id) else { return 0 };
        let Outlet { writer, filter, emitted, .. } = self.outlets.remove(index);
        if is_lost {
            if self.absent.len() == MOST_ABSENT {
                self.absent.remove(0);
            }
            self.absent.push(Absent { id, filter, missed: 0 });
        }
        let missed = emitted.saturating_sub(writer.ring.taken().load(Relaxed));
        self.missed += missed;
        missed
    }

    pub fn clear(&mut self) {
        self.outlets.clear();
    }

    pub fn to(&mut self, id: u32) -> Option<&mut Outlet> {
        self.outlets.iter_mut().find(|outlet| outlet.id == id)
    }

    pub fn set_filter(&mut self, id: u32, patterns: Vec<Vec<u8>>) {
        if let Some(outlet) = self.to(id) {
            outlet.filter = Filter::new(patterns);
        }
    }

    pub fn is_unfinished(&mut self, id: u32) -> bool {
        self.to(id).is_some_and(|outlet| outlet.large.is_some())
    }

    /// Marks those who should have the frame. True if `deliver` can follow at once: there is one, and
    /// each is known to have room.
    #[inline(always)]
    pub fn choose(&mut self, to: Option<u32>, frame: &Frame<'_>) -> bool {
        let (mut is_wanted, mut all_fit) = (false, true);
        for outlet in &mut self.outlets {
            outlet.is_chosen = outlet.is_open && wants(outlet.id, &outlet.filter, to, frame);
            if outlet.is_chosen {
                is_wanted = true;
                all_fit &= outlet.large.is_none()
                    && frame.data.len() <= outlet.max_event
                    && frame.size() <= outlet.writer.known_room();
            }
        }
        is_wanted && all_fit
    }

    /// Writes the frame to the chosen rings. Returns the number of TCP links in whose rings it waits.
    #[inline(always)]
    pub fn deliver(&mut self, to: Option<u32>, frame: &Frame<'_>) -> usize {
        let mut unsent = 0;
        for outlet in &mut self.outlets {
            if !outlet.is_chosen {
                continue;
            }
            outlet.emitted += 1;
            outlet.writer.write_frame(frame);
            match &outlet.other_end {
                OtherEnd::Tcp(wire) if wire.unsent() < BATCH_BYTES => unsent += 1,
                other_end => other_end.tell(Awaited::Events),
            }
        }
        for absent in &mut self.absent {
            let missed = u64::from(wants(absent.id, &absent.filter, to, frame));
            absent.missed += missed;
            self.missed += missed;
        }
        unsent
    }

    /// Gives the frame to all who should have it, or to none if one of them has no room.
    pub fn emit(&mut self, to: Option<u32>, frame: &Frame<'_>) -> Result<Option<Emitted>> {
        let (noun, size) = (self.noun, frame.size());
        let (mut is_blocked, mut needs_copy, mut is_wanted) = (false, false, false);
        self.choose(to, frame);
        for outlet in self.outlets.iter_mut().filter(|outlet| outlet.is_chosen) {
            if frame.data.len() > outlet.max_event {
                let (len, id, limit) = (frame.data.len(), outlet.id, outlet.max_event);
                bail!(Limit, "it has {len} bytes; the limit of {noun} {id} is {limit} (max_event)");
            }
            is_wanted = true;
            is_blocked |= !outlet.accepts(size);
            needs_copy |= outlet.room(size) < size;
        }
        if is_blocked {
            return Ok(None);
        }
        if let Some(to) = to.filter(|to| !is_wanted && !self.known.contains(to)) {
            bail!(NotFound, "{noun} {to} is not a neighbour, and has never been one");
        }
        let copy = needs_copy.then(|| copy_of(frame)).transpose()?;
        for outlet in self.outlets.iter_mut().filter(|outlet| outlet.is_chosen) {
            if outlet.room(size) < size {
                outlet.large = copy.clone().filter(|_| outlet.is_open).map(|copy| (copy, 0));
                outlet.emitted += 1;
                outlet.is_chosen = false;
            }
        }
        Ok(Some(Emitted { unsent: self.deliver(to, frame), unfinished: needs_copy }))
    }

    /// After an `emit` that found no room: who had none. Those over TCP are asked for their latest credit.
    pub fn press_laggards(&mut self, size: usize) -> Vec<u32> {
        let mut laggards = Vec::new();
        for outlet in self.outlets.iter_mut().filter(|outlet| outlet.is_chosen) {
            if !outlet.accepts(size) {
                laggards.push(outlet.id);
                if let OtherEnd::Tcp(wire) = &outlet.other_end {
                    wire.send(Control::Nudge);
                }
            }
        }
        laggards.sort_unstable();
        laggards
    }

    pub fn has_pieces(&self) -> bool {
        self.outlets.iter().any(|outlet| outlet.large.is_some())
    }

    /// Moves large frames on as far as there is room. True if one is now wholly in its ring.
    pub fn pass_pieces(&mut self) -> bool {
        self.outlets.iter_mut().fold(false, |finished, outlet| outlet.pass_piece() | finished)
    }

    pub fn flush(&self) {
        for outlet in &self.outlets {
            if let OtherEnd::Tcp(wire) = &outlet.other_end
                && wire.unsent() > 0
            {
                wire.flush();
            }
        }
    }
}

#[inline(always)]
fn wants(id: u32, filter: &Filter, to: Option<u32>, frame: &Frame<'_>) -> bool {
    match to {
        Some(to) => to == id,
        None => filter.passes(frame.name),
    }
}

/// One copy, however many peers need it.
#[cold]
fn copy_of(frame: &Frame<'_>) -> Result<Arc<Vec<u8>>> {
    let Ok(mut copy) = sys::allocate::with_capacity(frame.size()) else {
        bail!(Limit, "there is no memory to queue its {} bytes", frame.data.len());
    };
    frame.parts().iter().for_each(|part| copy.extend_from_slice(part));
    Ok(Arc::new(copy))
}
