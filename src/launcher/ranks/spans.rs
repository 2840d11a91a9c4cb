//! Turns what a rank has recorded into spans for the job's trace.

use crate::launcher::survey::spans::{Kind, RankSpans, Span};
use crate::process::activity::{Activity, BuiltIn, Entry, Event};
use crate::sys::clock::Instant;

/// How far one rank has been read.
#[derive(Default)]
pub struct Cursor {
    read: u64,
    /// The section that it is in, and since when.
    open: Option<(usize, u64)>,
}

impl Cursor {
    /// Of the spans that have ended since the last call, the `most` latest and as many of those that
    /// are rare. With `closes`, the section that the rank is in ends now.
    pub fn take(&mut self, activity: &Activity, most: usize, closes: bool) -> RankSpans {
        let end = activity.end();
        let new = end.saturating_sub(std::mem::replace(&mut self.read, end));
        let mut entries = activity.entries(end, new);
        let mut dropped = new - entries.len() as u64;
        self.open = self.open.filter(|_| dropped == 0);
        if closes {
            let event = Event::Section(BuiltIn::Unmarked as usize);
            entries.push(Entry { at: Instant::now().as_nanos(), event });
        }
        let mut spans = Vec::new();
        for Entry { at, event } in entries {
            let span = |at: u64, kind| Span(Instant::from_nanos(at).as_monotonic_ns(), kind);
            spans.extend(match event {
                Event::Step(step) => Some(span(at, Kind::Step(step))),
                Event::Commit(step) => Some(span(at, Kind::Commit(step))),
                Event::Section(next) => (self.open.replace((next, at)))
                    .filter(|(section, _)| *section != BuiltIn::Unmarked as usize)
                    .map(|(section, since)| {
                        span(since, Kind::Section(section, at.saturating_sub(since)))
                    }),
            });
        }
        let (mut rare, mut spans): (Vec<_>, Vec<_>) = spans.into_iter().partition(Span::is_rare);
        for spans in [&mut rare, &mut spans] {
            dropped += spans.drain(..spans.len().saturating_sub(most)).len() as u64;
        }
        spans.extend(rare);
        let mut names = activity.names();
        names.truncate(names.iter().take_while(|name| !name.is_empty()).count());
        RankSpans { names, spans, dropped, ..RankSpans::default() }
    }
}
