//! Chooses the checkpoint that all ranks restore: from memory, or else the newest sound one on disk.

use std::path::Path;

use super::Leader;
use crate::checkpoint::messages::{Candidate, Order, Progress};
use crate::checkpoint::questions::{Found, Source};
use crate::checkpoint::save::{Fault, Outcome, Save};
use crate::text::quoted_path;
use crate::{Error, Kind};

/// An error lists no more damaged checkpoints than this.
const MOST_LISTED: usize = 8;

#[derive(Default)]
pub struct Search {
    /// The one whose files the holders are checking.
    pub candidate: Option<Candidate>,
    verdicts: Vec<Outcome>,
    damage: Vec<String>,
}

impl Leader {
    pub(super) fn begin_restore(&mut self) {
        if self.search.is_some() || self.restoring.len() < self.terms.world_size as usize {
            return;
        }
        let (Progress { whole, complete, written, .. }, open) = (&self.progress, self.open_save());
        let (whole, lost) = (*whole, complete.filter(|_| complete > written));
        // Every rank is here, so a save that still lacks parts will never get them.
        if self.holdings.get(&open).is_some_and(|it| !it.has_all_parts()) {
            self.discard(Kind::Cancelled.error("a restore has discarded that save").into());
        }
        (self.progress.step_to_reach, self.are_steps_apart) = (None, false);
        if let Some(save) = whole {
            return self.end_restore(Ok(self.in_memory(save)));
        }
        let loss = |it: Save| format!("step {} is lost with the nodes that held it", it.step);
        self.search =
            Some(Search { damage: lost.map(loss).into_iter().collect(), ..Search::default() });
        match self.terms.has_directory {
            true => self.order(Order::Look(None)),
            false => self.consider(Ok((None, Vec::new()))),
        }
    }

    fn in_memory(&self, save: Save) -> Found {
        let parts = self.holdings[&save.id].parts.values().map(|it| (it.part.len, it.holder));
        let addresses = self.members.values().map(|member| member.address.clone()).collect();
        let source = Source::Memory(save, addresses);
        Found { step: save.step, parts: parts.collect(), damage: Vec::new(), source }
    }

    pub(super) fn consider(&mut self, outcome: Outcome<(Option<Candidate>, Vec<String>)>) {
        let Some(search) = &mut self.search else { return };
        let candidate = match outcome {
            Ok((candidate, damage)) => {
                search.damage.extend(damage);
                candidate
            }
            Err(why) => return self.end_restore(Err(why)),
        };
        if let Some(candidate) = candidate {
            let order = Order::Verify(search.candidate.insert(candidate).path.clone());
            return self.order(order);
        }
        search.damage.truncate(MOST_LISTED);
        let why = match (search.damage.is_empty(), self.progress.complete) {
            (true, None) => Kind::NotFound.error("none has been completed"),
            (true, Some(Save { step, .. })) => {
                Kind::Protocol.error(format!("step {step} was written, and has been deleted"))
            }
            _ => Kind::Protocol.error(format!("none is whole: {}", search.damage.join("; "))),
        };
        self.end_restore(Err(why.into()));
    }

    pub(super) fn note_verdict(&mut self, outcome: Outcome) {
        let Some(search) = &mut self.search else { return };
        search.verdicts.push(outcome);
        let is_last = search.verdicts.len() == self.members.len();
        let Some(Candidate { path, step, parts }) = search.candidate.take_if(|_| is_last) else {
            return;
        };
        let errors = search.verdicts.drain(..).filter_map(Outcome::err).map(Error::from);
        match errors.min_by_key(|error| error.kind != Kind::Protocol) {
            Some(error) if error.kind == Kind::Protocol => {
                search
                    .damage
                    .push(format!("{} is damaged: {error}", quoted_path(Path::new(&path))));
                self.order(Order::Look(Some(path)));
            }
            Some(error) => self.end_restore(Err(error.into())),
            None => {
                let damage = std::mem::take(&mut search.damage);
                self.end_restore(Ok(Found { step, parts, damage, source: Source::Disk(path) }))
            }
        }
    }

    fn end_restore(&mut self, outcome: Result<Found, Fault>) {
        self.search = None;
        self.restoring.clear();
        self.order(Order::Restored(outcome.map(Box::new)));
    }
}
