//! Which parts a series hands to its disk's thread, and when it takes them back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::{Held, Series};
use crate::Result;
use crate::checkpoint::disk::Source;
use crate::checkpoint::holder::events::Event;
use crate::checkpoint::holder::writer::{Sources, Task};
use crate::checkpoint::messages::{Holding, Report};
use crate::checkpoint::save::Save;

/// A write that the disk's thread has not finished.
pub struct Writing {
    number: u64,
    save: Save,
    sources: Sources,
    /// By the present leader.
    pub is_ordered: bool,
    is_moved_out: bool,
}

impl Series {
    /// Once a newer save is complete, the ranks need the buffers that the disk is still reading.
    pub fn keep_buffers_free(&mut self) {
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

    pub fn write(&mut self, save: Save, copies: &[u32]) {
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

    pub fn end_write(&mut self, number: u64, outcome: Result<()>) {
        let Some(ended) = self.writing.take_if(|it| it.number == number) else { return };
        if ended.is_moved_out {
            self.trouble = None;
        }
        if ended.is_ordered {
            self.report(Report::Wrote(outcome.map_err(Into::into)));
        }
    }

    fn give_up_write(&mut self) {
        self.writing.take().iter().flat_map(|it| &it.sources).for_each(|source| source.release());
    }

    /// Writes each save that may be the newest complete one, since the leader may be gone.
    pub fn write_last(&mut self, is_newest_likely_whole: bool, done: Sender<Result<()>>) {
        let mut counts = BTreeMap::<Save, u32>::new();
        self.parts.values().for_each(|it| *counts.entry(it.holding.part.save).or_default() += 1);
        let has_all_ranks = self.place.ranks.len() == self.place.world_size as usize;
        counts.retain(|save, count| {
            let lacks_parts = has_all_ranks && *count < save.world_size;
            if lacks_parts && is_newest_likely_whole && save.id.number > self.progress.settled {
                let Save { step, world_size, .. } = save;
                self.warn(&format!(
                    "step {step} is not saved: {count} of {world_size} ranks committed it"
                ));
            }
            Some(*save) > self.progress.written && !lacks_parts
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
