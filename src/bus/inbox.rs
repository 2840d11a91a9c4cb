//! Everything between the rings and `recv`: each peer's news and messages in order, peers in turn.

use std::collections::VecDeque;

use super::event::{Event, EventKind};
use super::ring::Reader;
use super::waker::Awaited;
use super::wire::OtherEnd;
use crate::{Error, Kind};

/// How many events one peer may deliver before the next has its turn.
const TURN: u32 = 32;
/// A node that never receives forgets the oldest joins and departures beyond this many.
const MOST_NOTICES: usize = 16384;

/// The messages of one link.
struct Stream {
    reader: Reader,
    /// `None` once the link has ended.
    other_end: Option<OtherEnd>,
    /// Nothing more is read after this.
    fault: Option<Error>,
}

#[cold]
fn tell_of_room(other_end: &Option<OtherEnd>) {
    other_end.iter().for_each(|other_end| other_end.tell(Awaited::Room));
}

enum Item {
    Notice(Event),
    Stream(Box<Stream>),
}

/// One id. Its items span restarts: joined, a stream, lost, joined, a stream.
struct Source {
    id: u32,
    items: VecDeque<Item>,
}

impl Source {
    fn take(&mut self, noun: &str) -> Option<Event> {
        if let Item::Stream(stream) = self.items.front_mut()? {
            let Stream { reader, other_end, fault } = &mut **stream;
            if fault.is_none() {
                match reader.take(|| tell_of_room(other_end)) {
                    Ok(Some(event)) => return Some(event),
                    Ok(None) => {}
                    Err(why) => {
                        other_end.iter().for_each(|other_end| other_end.sever(why.clone()));
                        *fault = Some(why);
                    }
                }
            }
            if other_end.is_some() {
                return None;
            }
        }
        self.take_notice(noun)
    }

    /// The first item is a notice, or a spent stream that one follows.
    #[cold]
    fn take_notice(&mut self, noun: &str) -> Option<Event> {
        let stream = match self.items.pop_front()? {
            Item::Notice(notice) => return Some(notice),
            Item::Stream(stream) => stream,
        };
        let notice = self.take_notice(noun)?;
        let is_cut_short = notice.kind == EventKind::Left && !stream.reader.is_at_boundary();
        let cut_short = is_cut_short.then(|| Kind::Protocol.error("its last event is cut short"));
        Some(match stream.fault.or(cut_short) {
            Some(why) => {
                let text = format!("{noun} {} was lost: {why}", self.id);
                Event::notice(EventKind::Lost, self.id, &text, notice.missed)
            }
            None => notice,
        })
    }

    fn is_ready(&mut self) -> bool {
        match self.items.front_mut() {
            Some(Item::Stream(stream)) if stream.other_end.is_some() => {
                stream.fault.is_none() && stream.reader.is_ready()
            }
            item => item.is_some(),
        }
    }
}

pub struct EventInbox {
    noun: &'static str,
    sources: Vec<Source>,
    current: usize,
    taken_in_turn: u32,
    notices: usize,
    /// Joins and departures that were forgotten.
    pub forgotten: u64,
    /// Whether the node's descriptor is readable.
    pub is_signalled: bool,
}

impl EventInbox {
    pub fn new(noun: &'static str) -> Self {
        let (sources, is_signalled) = (Vec::new(), false);
        Self { noun, sources, current: 0, taken_in_turn: 0, notices: 0, forgotten: 0, is_signalled }
    }

    fn items(&mut self, id: u32) -> &mut VecDeque<Item> {
        let index = self.sources.iter().position(|source| source.id == id).unwrap_or_else(|| {
            self.sources.push(Source { id, items: VecDeque::new() });
            self.sources.len() - 1
        });
        &mut self.sources[index].items
    }

    pub fn add_stream(&mut self, id: u32, reader: Reader, other_end: OtherEnd) {
        let stream = Stream { reader, other_end: Some(other_end), fault: None };
        self.items(id).push_back(Item::Stream(Box::new(stream)));
    }

    /// Follows everything from its sender so far, and so ends that sender's stream.
    pub fn add_notice(&mut self, notice: Event) {
        let items = self.items(notice.sender);
        if let Some(Item::Stream(stream)) = items.back_mut() {
            stream.other_end = None;
            if !stream.reader.is_ready() && stream.reader.is_at_boundary() && stream.fault.is_none()
            {
                items.pop_back();
            }
        }
        items.push_back(Item::Notice(notice));
        self.notices += 1;
        if self.notices > MOST_NOTICES {
            self.forget_old_notices();
        }
    }

    fn forget_old_notices(&mut self) {
        for Source { items, .. } in &mut self.sources {
            while self.notices > MOST_NOTICES / 2 && matches!(items.front(), Some(Item::Notice(_)))
            {
                items.pop_front();
                self.notices -= 1;
                self.forgotten += 1;
            }
        }
        self.sources.retain(|source| !source.items.is_empty());
    }

    /// Links, and former links whose events are still to be received. Each holds a region.
    pub fn stream_count(&self) -> usize {
        let items = self.sources.iter().flat_map(|source| &source.items);
        items.filter(|item| matches!(item, Item::Stream(_))).count()
    }

    /// As `take`, for the usual event: see `Reader::take_known`.
    #[inline(always)]
    pub fn take_known(&mut self) -> Option<Event> {
        if self.taken_in_turn >= TURN && self.sources.len() > 1 {
            (self.current, self.taken_in_turn) = ((self.current + 1) % self.sources.len(), 0);
        }
        let Item::Stream(stream) = self.sources.get_mut(self.current)?.items.front_mut()? else {
            return None;
        };
        let Stream { reader, other_end, fault: None } = &mut **stream else { return None };
        let event = reader.take_known(|| tell_of_room(other_end))?;
        self.taken_in_turn = TURN.min(self.taken_in_turn + 1);
        Some(event)
    }

    pub fn take(&mut self) -> Option<Event> {
        for _ in 0..self.sources.len() {
            if self.current >= self.sources.len() {
                self.current = 0;
            }
            let source = &mut self.sources[self.current];
            let event = source.take(self.noun);
            self.taken_in_turn += 1;
            if source.items.is_empty() {
                self.sources.remove(self.current);
            } else if event.is_none() || self.taken_in_turn >= TURN {
                self.current += 1;
                self.taken_in_turn = 0;
            }
            if let Some(event) = event {
                self.notices -= usize::from(event.kind != EventKind::Message);
                return Some(event);
            }
        }
        None
    }

    pub fn is_ready(&mut self) -> bool {
        self.sources.iter_mut().any(Source::is_ready)
    }

    pub fn clear(&mut self) {
        self.sources.clear();
        self.notices = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_never_receives_keeps_only_the_latest_notices() {
        let (mut inbox, count) = (EventInbox::new("node"), 3 * MOST_NOTICES as u64);
        for serial in 0..count {
            inbox.add_notice(Event::notice(EventKind::Left, 1, "", serial));
        }
        let kept: Vec<_> = std::iter::from_fn(|| inbox.take()).map(|event| event.missed).collect();
        assert!((MOST_NOTICES / 2..=MOST_NOTICES).contains(&kept.len()));
        assert!(kept.into_iter().eq(inbox.forgotten..count));
    }
}
