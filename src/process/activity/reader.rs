//! The launcher's side.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::page::{self, BuiltIn, COLLECTIVES, MOST_SECTIONS, Page, RECORDS};
use crate::sys::clock::Instant;
use crate::sys::process::page::SharedPage;
use crate::sys::view::Mapped;

const RECENT_SECTIONS: usize = 4;

/// One rank's. It can be read after the rank has ended.
#[derive(Clone)]
pub struct Activity(Arc<Mapped<Page>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// Nanoseconds of the job's clock.
    pub at: u64,
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// The section with this index in `names` begins.
    Section(usize),
    Step(u64),
    Commit(u64),
}

/// A section that a rank is in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub section: String,
    pub for_ms: u64,
}

/// What a rank did last. Both lists end with the latest.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Recent {
    pub step: Option<u64>,
    pub sections: Vec<String>,
    pub waits_for: String,
    /// Begun in this generation, votes included.
    pub collective_count: u64,
    pub collectives: Vec<String>,
}

#[derive(Default)]
pub struct Totals {
    pub steps: u64,
    pub commits: u64,
    pub last_step: Option<u64>,
    pub training: Duration,
    pub sections: BTreeMap<String, Duration>,
}

impl Entry {
    /// The one that begins here.
    pub fn section(&self) -> Option<usize> {
        let Event::Section(section) = self.event else { return None };
        Some(section)
    }
}

impl Activity {
    /// `None` until the rank has joined its job.
    pub(in crate::process) fn behind(report: &SharedPage) -> Option<Self> {
        let page = report.sibling::<Page>(page::START)?;
        (page.version.load(Acquire) >= page::VERSION).then(|| Self(Arc::new(page)))
    }

    /// The pid of the program, and the id of the thread that reports its steps.
    pub fn trainer(&self) -> (i32, i32) {
        (self.0.pid.load(Relaxed), self.0.tid.load(Relaxed))
    }

    fn name(&self, section: usize) -> String {
        self.0.names[section % MOST_SECTIONS].string()
    }

    /// By index. Call it after `entries`.
    pub fn names(&self) -> Vec<String> {
        (0..MOST_SECTIONS).map(|section| self.name(section)).collect()
    }

    /// How many entries there have been.
    pub fn end(&self) -> u64 {
        self.0.records_written.load(Acquire)
    }

    /// Those up to `end`, but at most `most`, and none that has been overwritten.
    pub fn entries(&self, end: u64, most: u64) -> Vec<Entry> {
        let first = end.saturating_sub(most.min(RECORDS as u64));
        let read = |number: u64| {
            let record = &self.0.records[number as usize % RECORDS];
            let (at, what) = (record.at.load(Acquire), record.what.load(Acquire));
            let event = match what as u8 {
                page::STEP => Event::Step(what >> 8),
                page::COMMIT => Event::Commit(what >> 8),
                section => Event::Section(section as usize % MOST_SECTIONS),
            };
            Entry { at, event }
        };
        let mut entries: Vec<_> = (first..end).map(read).collect();
        let oldest_whole = self.end().saturating_sub(RECORDS as u64 - 1);
        entries.drain(..(oldest_whole.saturating_sub(first) as usize).min(entries.len()));
        entries
    }

    /// The marked section, and then pcoord's own if the rank waits in one.
    pub fn places(&self) -> Vec<Place> {
        let page = &**self.0;
        let marked = (page.marked.load(Acquire), page.marked_at.load(Relaxed));
        let current = (page.current.load(Acquire), page.current_since.load(Relaxed));
        let place = |(section, since): (u32, u64)| Place {
            section: self.name(section as usize),
            for_ms: Instant::now().as_nanos().saturating_sub(since) / 1_000_000,
        };
        [marked].into_iter().chain((current.0 != marked.0).then_some(current)).map(place).collect()
    }

    /// Such as the loader's worker and sample. Empty unless the rank is in a long wait.
    pub fn waits_for(&self) -> String {
        self.0.detail.string()
    }

    pub fn last_step(&self) -> Option<u64> {
        (self.0.steps.load(Acquire) > 0).then(|| self.0.last_step.load(Relaxed))
    }

    pub fn recent(&self) -> Recent {
        let page = &**self.0;
        let mut sections: Vec<_> =
            self.entries(self.end(), 64).iter().filter_map(Entry::section).collect();
        let last = sections.pop();
        sections.retain(|section| *section != BuiltIn::Unmarked as usize);
        sections.extend(last);
        sections.dedup();
        sections.drain(..sections.len().saturating_sub(RECENT_SECTIONS));
        let count = page.collectives_begun.load(Acquire);
        let title = |number: u64| page.collectives[number as usize % COLLECTIVES].string();
        Recent {
            step: self.last_step(),
            sections: sections.into_iter().map(|section| self.name(section)).collect(),
            waits_for: self.waits_for(),
            collective_count: count,
            collectives: (count.saturating_sub(COLLECTIVES as u64)..count).map(title).collect(),
        }
    }

    /// A running rank's section is counted until now. A total may lag behind an earlier reading.
    pub fn totals(&self, is_running: bool) -> Totals {
        let page = &**self.0;
        let known = page.totals.iter().take(page.name_count.load(Relaxed) as usize);
        let mut totals: Vec<_> = known.map(|total| total.load(Acquire)).collect();
        let (now, current) = (Instant::now().as_nanos(), page.current.load(Acquire));
        if let Some(total) = totals.get_mut(current as usize).filter(|_| is_running) {
            *total = total.saturating_add(now.saturating_sub(page.current_since.load(Relaxed)));
        }
        let mut sections = BTreeMap::new();
        for (section, total) in totals.into_iter().enumerate().filter(|(_, total)| *total > 0) {
            *sections.entry(self.name(section)).or_default() += Duration::from_nanos(total);
        }
        Totals {
            steps: page.steps.load(Relaxed),
            commits: page.commits.load(Relaxed),
            last_step: self.last_step(),
            training: Duration::from_nanos(page.training_time.load(Relaxed)),
            sections,
        }
    }
}
