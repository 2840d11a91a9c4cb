//! The rank's side. One thread, the trainer's, is meant to write; two at once spoil only the figures.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use nix::sys::pthread::pthread_self;
use once_cell::race::OnceBox;
use strum::VariantNames;

use super::page::{self, BuiltIn, COLLECTIVES, LONGEST_NAME, MOST_SECTIONS, Page, RECORDS};
use crate::sys::clock::Instant;
use crate::sys::fork::ProcessLocal;
use crate::sys::process::startup;
use crate::sys::view::Mapped;

static OWN: OnceBox<ProcessLocal<Writer>> = OnceBox::new();

struct Writer {
    page: Mapped<Page>,
    /// A copy of the page's, which can be compared a word at a time.
    names: [OnceLock<Box<[u8]>>; MOST_SECTIONS],
    /// By a hash of a name's address, the section that it last meant.
    hints: [AtomicUsize; 256],
    /// The thread whose waits count, and the one whose id is in the page.
    trainer: AtomicUsize,
    stepper: AtomicUsize,
    is_waiting: AtomicBool,
    /// When this step began, plus its time in checkpoints; zero if it is not all training.
    training_since: AtomicU64,
}

/// `None` unless a launcher of pcoord has started this process, and it has joined its job.
#[inline]
fn own() -> Option<&'static Writer> {
    OWN.get()?.here()
}

#[inline]
fn this_thread() -> usize {
    pthread_self() as usize
}

/// A counter with one writer needs no locked instruction.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Release);
}

/// For a rank that has joined its job.
pub fn begin() {
    let Some(page) = startup::behind_own_page::<Page>(page::START) else { return };
    OWN.get_or_init(|| Box::new(ProcessLocal::new(Writer::new(page))));
    let Some(writer) = own() else { return };
    writer.page.pid.store(std::process::id() as i32, Relaxed);
    writer.note_stepper();
    writer.page.version.store(page::VERSION, Release);
}

/// From now on the rank is in this section, or with no name in none.
#[inline]
pub fn mark(name: &[u8]) {
    let Some(writer) = own() else { return };
    let (section, now) = (writer.section(name) as u32, Instant::now().as_nanos());
    match writer.page.steps.load(Relaxed) {
        0 => writer.note_stepper(),
        _ => writer.trainer.store(this_thread(), Relaxed),
    }
    writer.page.marked_at.store(now, Relaxed);
    writer.page.marked.store(section, Release);
    writer.switch(section, now);
}

/// The rank has reached this step. A vote and a report of progress may both say so.
pub fn step(step: u64) {
    let Some(writer) = own() else { return };
    let page = &*writer.page;
    writer.note_stepper();
    if page.steps.load(Relaxed) > 0 && page.last_step.load(Relaxed) == step {
        return;
    }
    let (now, since) = (Instant::now().as_nanos(), writer.training_since.load(Relaxed));
    add(&page.training_time, if since == 0 { 0 } else { now.saturating_sub(since) });
    writer.training_since.store(now, Relaxed);
    page.last_step.store(step, Relaxed);
    add(&page.steps, 1);
    writer.record(now, step << 8 | u64::from(page::STEP));
}

/// The time until the next step is not training.
pub fn pause() {
    own().inspect(|writer| writer.training_since.store(0, Relaxed));
}

/// The rank has handed in its part of a checkpoint.
pub fn committed(step: u64) {
    let Some(writer) = own() else { return };
    writer.page.commits.fetch_add(1, Relaxed);
    if writer.trainer.load(Relaxed) == this_thread() {
        writer.record(Instant::now().as_nanos(), step << 8 | u64::from(page::COMMIT));
    }
}

/// While it lives, time is counted to a section of pcoord's.
pub struct Waiting {
    writer: &'static Writer,
    section: BuiltIn,
    since: u64,
}

/// `None` on another thread than the trainer's, and inside another wait.
#[inline]
pub fn waiting(section: BuiltIn) -> Option<Waiting> {
    let writer = own().filter(|it| it.trainer.load(Relaxed) == this_thread())?;
    if writer.is_waiting.load(Relaxed) {
        return None;
    }
    writer.is_waiting.store(true, Relaxed);
    let since = Instant::now().as_nanos();
    writer.switch(section as u32, since);
    Some(Waiting { writer, section, since })
}

/// The same for a collective or a vote, whose title is kept.
pub fn waiting_for_others(section: BuiltIn, title: &[&[u8]]) -> Option<Waiting> {
    waiting(section).inspect(|Waiting { writer, .. }| {
        let page = &*writer.page;
        page.collectives[page.collectives_begun.load(Relaxed) as usize % COLLECTIVES].store(title);
        add(&page.collectives_begun, 1);
    })
}

impl Waiting {
    pub fn describe(&self, detail: &str) {
        self.writer.page.detail.store(&[detail.as_bytes()]);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let Some(writer) = own() else { return };
        let (now, training_since) = (Instant::now().as_nanos(), &writer.training_since);
        match self.section {
            BuiltIn::Checkpoint if training_since.load(Relaxed) != 0 => {
                add(training_since, now.saturating_sub(self.since))
            }
            // The step before it is lost, and newcomers count their collectives from here.
            BuiltIn::Rejoin => {
                training_since.store(now, Relaxed);
                writer.page.collectives_begun.store(0, Relaxed);
            }
            _ => {}
        }
        writer.page.detail.store(&[]);
        writer.switch(writer.page.marked.load(Relaxed), now);
        writer.is_waiting.store(false, Relaxed);
    }
}

impl Writer {
    fn new(page: Mapped<Page>) -> Self {
        let now = Instant::now().as_nanos();
        let writer = Self {
            page,
            names: [const { OnceLock::new() }; MOST_SECTIONS],
            hints: [const { AtomicUsize::new(0) }; 256],
            trainer: AtomicUsize::new(0),
            stepper: AtomicUsize::new(0),
            is_waiting: AtomicBool::new(false),
            training_since: AtomicU64::new(0),
        };
        // A wrapper may run one program after another.
        let known = writer.page.names.iter().take(writer.page.name_count.load(Relaxed) as usize);
        known.zip(&writer.names).for_each(|(name, copy)| _ = copy.set(name.load().into()));
        BuiltIn::VARIANTS.iter().for_each(|name| _ = writer.find(name.as_bytes()));
        writer.page.current_since.store(now, Relaxed);
        writer.page.marked_at.store(now, Relaxed);
        writer.page.marked.store(BuiltIn::Unmarked as u32, Relaxed);
        writer.switch(BuiltIn::Unmarked as u32, now);
        writer
    }

    #[inline]
    fn note_stepper(&self) {
        let thread = this_thread();
        self.trainer.store(thread, Relaxed);
        if self.stepper.load(Relaxed) != thread {
            self.stepper.store(thread, Relaxed);
            self.page.tid.store(crate::sys::thread::own_id(), Relaxed);
        }
    }

    #[inline]
    fn is_named(&self, section: usize, name: &[u8]) -> bool {
        self.names[section % MOST_SECTIONS].get().is_some_and(|known| **known == *name)
    }

    #[inline]
    fn section(&self, name: &[u8]) -> usize {
        if name.is_empty() {
            return BuiltIn::Unmarked as usize;
        }
        let name = &name[..name.len().min(LONGEST_NAME)];
        let hash = (name.as_ptr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
        let hint = &self.hints[hash as usize];
        let mut section = hint.load(Relaxed);
        if !self.is_named(section, name) {
            section = self.find(name);
            hint.store(section, Relaxed);
        }
        section
    }

    /// Adds the name if it is new.
    fn find(&self, name: &[u8]) -> usize {
        if let Some(section) = (0..MOST_SECTIONS).find(|it| self.is_named(*it, name)) {
            return section;
        }
        let next = |count| (count < MOST_SECTIONS as u32).then(|| count + 1);
        let Ok(section) = self.page.name_count.fetch_update(Relaxed, Relaxed, next) else {
            return BuiltIn::Other as usize;
        };
        self.page.names[section as usize].store(&[name]);
        let _ = self.names[section as usize].set(name.into());
        section as usize
    }

    /// The total goes last, so that a reader never counts a stretch twice.
    #[inline]
    fn switch(&self, section: u32, now: u64) {
        let page = &*self.page;
        let (last, since) = (page.current.load(Relaxed), page.current_since.load(Relaxed));
        page.current_since.store(now, Relaxed);
        page.current.store(section, Release);
        add(&page.totals[last as usize % MOST_SECTIONS], now.saturating_sub(since));
        self.record(now, section.into());
    }

    #[inline]
    fn record(&self, at: u64, what: u64) {
        let written = self.page.records_written.load(Relaxed);
        let record = &self.page.records[written as usize % RECORDS];
        record.at.store(at, Release);
        record.what.store(what, Release);
        self.page.records_written.store(written.wrapping_add(1), Release);
    }
}
