//! One holder's share of the checkpoints with one key: the parts that it has, and what the leader
//! has it do with them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::events::{Event, Home};
use super::link::Link;
use super::place::Place;
use super::writer::{Sources, Task, Writer};
use crate::checkpoint::disk::Source;
use crate::checkpoint::messages::{Hello, Holding, Order, Progress, Reasons, Report};
use crate::checkpoint::questions::{Found, encode};
use crate::checkpoint::save::{Key, Outcome, Part, Save, SaveId};
use crate::error::Doing;
use crate::sys::memory;
use crate::{Error, Result};

pub struct Held {
    pub holding: Holding,
    pub memory: Arc<File>,
}

/// A write that the disk's thread has not finished.
struct Writing {
    number: u64,
    save: Save,
    sources: Sources,
    /// By the present leader.
    is_ordered: bool,
    is_moved_out: bool,
}

/// A rank's latest call of restore.
pub struct Restore {
    pub ticket: u64,
    pub answer: Option<Result<Arc<File>>>,
}

/// What lasts for one generation.
#[derive(Default)]
pub struct Round {
    pub link: Option<Link>,
    pub failure: Option<Error>,
    /// `progress` is the present leader's.
    pub has_news: bool,
    /// By rank.
    pub restores: BTreeMap<u32, Restore>,
    /// The leader's latest answer, until the calls that waited for it have had it.
    pub reasons: Option<Box<Reasons>>,
    pub has_asked_why: bool,
    pub last_reason: Option<String>,
}

pub struct Series {
    pub key: Key,
    pub home: Home,
    pub place: Arc<Place>,
    /// `None` while the folder is being opened.
    pub opened: Option<Result<()>>,
    pub disk: Option<Sender<Task>>,
    /// By local rank. One is free while nothing else refers to it.
    pub buffers: BTreeMap<u32, [Option<Arc<File>>; 2]>,
    /// By save and rank.
    pub parts: BTreeMap<(SaveId, u32), Held>,
    pub progress: Progress,
    pub step_on_disk: Option<u64>,
    pub round: Round,
    pub trouble: Option<String>,
    /// The save whose failure to be written a rank has heard of.
    pub told_unwritten: Option<SaveId>,
    writing: Option<Writing>,
    writes: u64,
}

impl Series {
    pub fn open(key: Key, place: Arc<Place>, home: Home) -> Result<Self> {
        let start = |path| Writer::start(Path::new(path), &key, place.generation, &home);
        let disk = key.directory.as_ref().map(start).transpose()?;
        let (buffers, parts, progress, round) = Default::default();
        Ok(Self {
            opened: disk.is_none().then_some(Ok(())),
            key,
            home,
            place,
            disk,
            buffers,
            parts,
            progress,
            step_on_disk: None,
            round,
            trouble: None,
            told_unwritten: None,
            writing: None,
            writes: 0,
        })
    }

    pub fn enter(&mut self, place: Arc<Place>) {
        self.give(Task::Enter(place.generation));
        let Progress { whole, complete, written, .. } = self.progress;
        self.progress = Progress { whole, complete, written, ..Progress::default() };
        (self.place, self.round, self.trouble) = (place, Round::default(), None);
        self.writing.iter_mut().for_each(|writing| writing.is_ordered = false);
    }

    /// A node with no ranks takes part only to offer what it holds.
    pub fn needs_link(&self) -> bool {
        let has_role = !self.place.ranks.is_empty() || !self.parts.is_empty();
        let is_new = self.round.link.is_none() && self.round.failure.is_none();
        has_role && is_new && self.opened == Some(Ok(()))
    }

    pub fn link(&mut self, address: Result<String>) {
        let Progress { complete, written, .. } = self.progress;
        let (ranks, holdings) =
            (self.place.ranks.clone(), self.parts.values().map(|it| it.holding));
        let hello =
            |address| Hello { ranks, address, holdings: holdings.collect(), complete, written };
        match address.map(hello).and_then(|it| Link::start(&self.key, &self.place, &self.home, it))
        {
            Ok(link) => self.round.link = Some(link),
            Err(why) => self.round.failure = Some(why),
        }
    }

    pub fn give(&self, task: Task) {
        if let Some(disk) = &self.disk {
            let _ = disk.send(task);
        }
    }

    pub fn report(&self, report: Report) {
        if let Some(link) = &self.round.link {
            link.report(report);
        }
    }

    fn warn(&self, text: &str) {
        (self.home.setup.warn)(&format!("{}: {text}", self.key));
    }

    pub fn commit(&mut self, part: Part, memory: Arc<File>) {
        self.hold(Holding { part, is_own: true }, memory);
        if self.place.holders > 1 && !self.home.setup.is_in_a_rank {
            self.copy(part.save.id, part.rank);
        }
    }

    fn hold(&mut self, holding: Holding, memory: Arc<File>) {
        let Part { save, rank, .. } = holding.part;
        if !self.round.has_news || self.progress.needs(save.id, self.place.generation) {
            self.parts.entry((save.id, rank)).or_insert(Held { holding, memory });
            self.report(Report::Holds(holding));
        }
    }

    fn copy(&self, id: SaveId, rank: u32) {
        if let Some((link, held)) = self.round.link.as_ref().zip(self.parts.get(&(id, rank))) {
            link.copy(held.holding.part, held.memory.clone());
        }
    }

    pub fn handle(&mut self, event: Event) {
        let now = self.place.generation;
        match event {
            Event::Opened(outcome) => {
                self.opened = Some(outcome.map(|step| self.step_on_disk = step))
            }
            Event::Ordered(generation, order) if generation == now => self.obey(order),
            Event::LinkFailed(generation, why) if generation == now => {
                self.round.failure.get_or_insert(why);
                self.round.has_asked_why = false;
            }
            Event::Explained(generation, reasons) if generation == now => {
                (self.round.reasons, self.round.has_asked_why) = (Some(reasons), false)
            }
            Event::Report(generation, report) if generation == now => self.report(report),
            Event::Received(generation, part, memory) if generation == now => {
                self.hold(Holding { part, is_own: false }, memory)
            }
            Event::Trouble(trouble) => {
                trouble.iter().for_each(|text| self.warn(text));
                self.trouble = trouble;
            }
            Event::Wrote(number, outcome) => {
                let ended = self.writing.take_if(|it| it.number == number);
                if ended.is_some_and(|it| it.is_ordered) {
                    self.report(Report::Wrote(outcome.map_err(Into::into)));
                }
            }
            _ => {}
        }
    }

    fn obey(&mut self, order: Order) {
        let Place { holder, holders, .. } = *self.place;
        let own =
            |all: Vec<(u32, u32)>| all.into_iter().filter(move |it| it.0 == holder).map(|it| it.1);
        match order {
            Order::Progress(progress) => self.follow(*progress),
            Order::Copy(id, copies) => own(copies).for_each(|rank| self.copy(id, rank)),
            _ if holder >= holders => {}
            Order::Write(save, copies) => self.write(save, &own(copies).collect::<Vec<_>>()),
            Order::Verify(path) => self.give(Task::Verify(path, holder, holders)),
            Order::Restored(outcome) => self.answer_restores(outcome),
            _ if holder > 0 => {}
            Order::Publish { save, is_whole } => self.give(Task::Publish { save, is_whole }),
            Order::Look(below) => self.give(Task::Look(below)),
        }
    }

    fn follow(&mut self, progress: Progress) {
        let (before, generation) =
            (std::mem::replace(&mut self.progress, progress), self.place.generation);
        let now = &self.progress;
        (self.round.has_news, self.round.last_reason) = (true, None);
        self.step_on_disk = now.written.map(|save| save.step).or(self.step_on_disk);
        // A disk that stays full is told of once. So is a node that stays short of memory.
        for (before, now) in
            [(&before.not_written, &now.not_written), (&before.not_copied, &now.not_copied)]
        {
            now.iter()
                .filter(|it| before.is_none() && !it.1.is_a_loss())
                .for_each(|it| self.warn(&it.1.message));
        }
        if before.discarded != now.discarded {
            now.discarded.iter().for_each(|(_, why)| self.warn(&why.message));
        }
        let unneeded = self.parts.extract_if(.., |(id, _), _| !now.needs(*id, generation));
        let copies: Vec<_> = unneeded.map(|it| it.1).filter(|it| !it.holding.is_own).collect();
        if !copies.is_empty() {
            // Freeing pages takes a while.
            let _ = self.home.inbox.spawn("pcoord-free", move || drop(copies));
        }
        self.keep_buffers_free();
    }

    /// Once a newer save is complete, the ranks need the buffers that the disk is still reading.
    fn keep_buffers_free(&mut self) {
        let is_behind = |it: &&mut Writing| !self.progress.needs(it.save.id, self.place.generation);
        let Some(writing) = self.writing.as_mut().filter(is_behind) else { return };
        if !std::mem::replace(&mut writing.is_moved_out, true) {
            let (sources, home) = (writing.sources.clone(), self.home.clone());
            let _ = self.home.inbox.spawn("pcoord-copy", move || {
                for source in sources.iter().rev().filter(|source| source.is_own) {
                    home.post(match source.move_out() {
                        Ok(()) => Event::Released,
                        Err(why) => Event::Trouble(Some(format!("saves wait for the disk: {why}"))),
                    });
                }
            });
        }
    }

    fn sources(&self, save: Save, is_wanted: impl Fn(&Holding) -> bool) -> Sources {
        let held = self.parts.values().filter(|it| it.holding.part.save == save);
        let source = |it: &Held| {
            Arc::new(Source::new(it.holding.part, it.holding.is_own, it.memory.clone()))
        };
        held.filter(|it| is_wanted(&it.holding)).map(source).collect()
    }

    fn write(&mut self, save: Save, copies: &[u32]) {
        let sources = self.sources(save, |it| it.is_own || copies.contains(&it.part.rank));
        let parts = |sources: &Sources| sources.iter().map(|it| it.part).collect::<Vec<_>>();
        // One that an earlier leader ordered goes on, or frequent losses would keep all from the disk.
        match &mut self.writing {
            Some(it) if it.save == save && parts(&it.sources) == parts(&sources) => {
                it.is_ordered = true
            }
            _ => {
                self.give_up_write();
                self.writes += 1;
                self.give(Task::Write(self.writes, save, sources.clone()));
                let number = self.writes;
                self.writing =
                    Some(Writing { number, save, sources, is_ordered: true, is_moved_out: false });
            }
        }
    }

    fn give_up_write(&mut self) {
        self.writing.take().iter().flat_map(|it| &it.sources).for_each(|source| source.release());
    }

    fn answer_restores(&mut self, outcome: Outcome<Box<Found>>) {
        let answer = outcome.map_err(Error::from).and_then(|found| {
            if !found.damage.is_empty() {
                self.warn(&format!(
                    "restoring step {}, since {}",
                    found.step,
                    found.damage.join("; ")
                ));
            }
            let text = encode(&found);
            let file = File::from(memory::create("pcoord-checkpoint-found", text.len())?);
            file.write_all_at(&text, 0).doing("listing the parts")?;
            Ok(Arc::new(file))
        });
        for restore in self.round.restores.values_mut() {
            restore.answer.get_or_insert_with(|| answer.clone());
        }
    }

    /// Writes each save that may be the newest complete one, since the leader may be gone.
    pub fn write_last(&mut self, is_newest_likely_whole: bool, done: Sender<Result<()>>) {
        let mut counts = BTreeMap::<Save, u32>::new();
        self.parts.values().for_each(|it| *counts.entry(it.holding.part.save).or_default() += 1);
        let has_all_ranks = self.place.ranks.len() == self.place.world_size as usize;
        counts.retain(|save, count| {
            Some(*save) > self.progress.written && (!has_all_ranks || *count == save.world_size)
        });
        let mut saves: Vec<_> = counts.into_keys().collect();
        if is_newest_likely_whole || has_all_ranks {
            saves.reverse();
        }
        let Some(&first) = saves.first() else { return };
        // In a rank the series goes on, and the leader awaits that write.
        if self.writing.as_ref().is_some_and(|it| it.save < first && !self.home.setup.is_in_a_rank)
        {
            self.give_up_write();
        }
        let batch = |save, is_own| self.sources(save, |it| it.is_own == is_own);
        let batches = saves.into_iter().map(|save| (save, [batch(save, true), batch(save, false)]));
        let (title, is_told) = (self.key.to_string(), Some(first.id) == self.told_unwritten);
        let answer = move |outcome: Result<()>| {
            let _ = done.send(
                outcome.or_else(|why| if is_told { Ok(()) } else { Err(why.context(title)) }),
            );
        };
        self.give(Task::WriteLast(batches.collect(), Box::new(answer)));
    }
}

/// Its disk's thread may be stuck, and must not keep the memory.
impl Drop for Series {
    fn drop(&mut self) {
        self.give_up_write();
    }
}
