//! Decides, for one generation, which save is complete, which goes to disk and which is restored.
//!
//! It runs beside holder 0, does no input or output, and starts from what the holders say they have.
//! So it can be lost at any moment.

mod holdings;
mod reasons;
mod restore;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::messages::{Hello, HolderId, Holding, Order, Progress, Report};
use super::save::{Fault, Outcome, Save, SaveId};
use crate::store::limits::MAX_WORLD_SIZE;
use holdings::Holdings;
use restore::Search;

/// When a complete save lacks parts, how long a node with no ranks gets to offer them, and how long
/// it may then be silent. It may be one that is drained, and on its way out.
const TIME_TO_OFFER: Duration = Duration::from_secs(2);
const TIME_TO_SEND: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub generation: u64,
    pub world_size: u32,
    /// Those with ranks.
    pub holders: u32,
    /// Each is a rank's own process. So it ends with the rank, and a copy would protect nothing.
    pub holders_are_ranks: bool,
    pub may_have_spares: bool,
    pub has_directory: bool,
}

impl Terms {
    pub fn has_copies(&self) -> bool {
        self.holders > 1 && !self.holders_are_ranks
    }
}

struct Writing {
    save: Save,
    /// Once none is left, holder 0 publishes it.
    awaited: BTreeSet<HolderId>,
    failure: Option<Fault>,
}

pub struct Leader {
    terms: Terms,
    members: BTreeMap<HolderId, Hello>,
    /// What nodes with no ranks hold, until it is asked for.
    offers: BTreeMap<(SaveId, u32), HolderId>,
    has_taken_offers: bool,
    /// If not, a checkpoint may be on nodes that have all given way to spares.
    knows_the_past: bool,
    /// It has found what earlier generations have left.
    has_begun: bool,
    holdings: BTreeMap<SaveId, Holdings>,
    progress: Progress,
    /// The ranks gave different steps in their last save.
    are_steps_apart: bool,
    /// What the holders last heard.
    told: Option<Progress>,
    writing: Option<Writing>,
    /// The ranks that wait in a restore.
    restoring: BTreeSet<u32>,
    search: Option<Search>,
    orders: VecDeque<Order>,
}

impl Leader {
    pub fn new(terms: Terms) -> Self {
        let (members, offers, holdings, progress, restoring, orders) = Default::default();
        Self {
            terms,
            members,
            offers,
            has_taken_offers: false,
            knows_the_past: terms.generation == 0 || !terms.may_have_spares,
            has_begun: false,
            holdings,
            progress,
            are_steps_apart: false,
            told: None,
            writing: None,
            restoring,
            search: None,
            orders,
        }
    }

    pub fn next_order(&mut self) -> Option<Order> {
        self.orders.pop_front()
    }

    /// Call `stop_waiting` after so long with no news of a part.
    pub fn patience(&self) -> Option<Duration> {
        let is_waiting = !self.has_begun && self.has_all_members();
        is_waiting.then_some(if self.has_taken_offers { TIME_TO_SEND } else { TIME_TO_OFFER })
    }

    pub fn stop_waiting(&mut self) {
        self.begin(None);
        self.advance();
    }

    pub fn handle(&mut self, from: HolderId, report: Report) {
        match report {
            Report::Hello(hello) => self.greet(from, *hello),
            Report::Holds(holding) => self.note_holding(from, holding),
            Report::NotCopied(part, why) => {
                let holdings = self.holdings.get_mut(&part.save.id);
                if holdings.is_some_and(|it| it.uncopied.remove(&part.rank)) {
                    self.progress.not_copied = Some((part.save.id, why));
                }
            }
            Report::Wrote(outcome) => self.note_write(from, outcome),
            Report::Published(outcome) => self.end_write(outcome),
            Report::WriteAgain => self.progress.not_written = None,
            Report::Restoring { rank, is_waiting: true } => _ = self.restoring.insert(rank),
            Report::Restoring { rank, is_waiting: false } => _ = self.restoring.remove(&rank),
            Report::Looked(outcome) => self.consider(outcome),
            Report::Verified(outcome) => self.note_verdict(outcome),
            Report::Sending | Report::Why(_) => {}
        }
        self.advance();
    }

    fn greet(&mut self, from: HolderId, mut hello: Hello) {
        if self.has_begun {
            return;
        }
        self.knows_the_past |= hello.knows_the_past;
        let complete = hello.complete.filter(|it| it.world_size <= MAX_WORLD_SIZE);
        self.progress.complete = self.progress.complete.max(complete);
        self.progress.written = self.progress.written.max(hello.written);
        let holdings = std::mem::take(&mut hello.holdings).into_iter();
        if from >= self.terms.holders {
            return self.offers.extend(holdings.map(|it| ((it.part.save.id, it.part.rank), from)));
        }
        holdings.for_each(|holding| self.note_holding(from, holding));
        self.members.insert(from, hello);
    }

    fn note_holding(&mut self, from: HolderId, holding: Holding) {
        let holdings = self.holdings.entry(holding.part.save.id).or_default();
        holdings.add(from, holding, self.terms.has_copies());
    }

    fn has_all_members(&self) -> bool {
        self.members.len() == self.terms.holders as usize
    }

    /// Goes on from the newest save of which every part has survived.
    fn try_to_begin(&mut self) {
        let (complete, generation) = (self.progress.complete, self.terms.generation);
        let mut survivors = self.holdings.values().rev().filter_map(Holdings::whole);
        let whole = survivors.find(|it| it.id.generation < generation && Some(*it) >= complete);
        let Some(Save { id, world_size, .. }) = complete.filter(|_| whole.is_none()) else {
            if whole.is_some() || self.knows_the_past {
                self.begin(whole);
            }
            return;
        };
        let held = self.holdings.get(&id);
        let missing =
            (0..world_size).filter(|rank| held.is_none_or(|it| !it.parts.contains_key(rank)));
        let offer = |rank| Some((self.offers.remove(&(id, rank))?, rank));
        let wanted: Vec<_> = missing.filter_map(offer).collect();
        if !wanted.is_empty() {
            self.has_taken_offers = true;
            self.orders.push_back(Order::Copy(id, wanted));
        }
    }

    fn begin(&mut self, whole: Option<Save>) {
        (self.has_begun, self.progress.whole) = (true, whole);
        // A part whose other holder is lost must be copied again, or the next loss would take it.
        if let Some((Save { id, .. }, held)) = whole.map(|it| (it, &self.holdings[&it.id])) {
            let copies = held.uncopied.iter().map(|rank| (held.parts[rank].holder, *rank));
            self.order(Order::Copy(id, copies.collect()));
        }
    }

    /// The save that ranks commit to now.
    fn open_save(&self) -> SaveId {
        SaveId { generation: self.terms.generation, number: self.progress.settled + 1 }
    }

    fn advance(&mut self) {
        if !self.has_begun && self.has_all_members() {
            self.try_to_begin();
        }
        if !self.has_begun {
            return;
        }
        self.settle();
        self.begin_write();
        self.begin_restore();
        self.holdings.retain(|id, _| self.progress.needs(*id, self.terms.generation));
        self.tell_progress();
    }

    fn settle(&mut self) {
        let (id, progress) = (self.open_save(), &mut self.progress);
        let is_news = progress.whole.is_none_or(|whole| whole.id != id);
        match self.holdings.get(&id).filter(|it| is_news && it.has_all_parts()).map(Holdings::save)
        {
            Some(Ok(save)) => {
                (progress.whole, progress.step_to_reach, self.are_steps_apart) =
                    (Some(save), None, false)
            }
            Some(Err(why)) => {
                let steps = self.holdings[&id].parts.values().map(|it| it.part.save.step);
                progress.step_to_reach = steps.max().filter(|_| self.are_steps_apart);
                self.are_steps_apart = true;
                self.discard(why.into())
            }
            None => {}
        }
        let progress = &mut self.progress;
        if let Some(save) = progress.whole.filter(|it| self.holdings[&it.id].uncopied.is_empty()) {
            progress.complete = Some(save);
            progress.settled += u64::from(save.id == id);
        }
    }

    fn discard(&mut self, why: Fault) {
        self.progress.discarded = Some((self.open_save(), why));
        self.progress.settled += 1;
    }

    /// Saves that become complete while the disk is busy are passed over, but for the last.
    fn begin_write(&mut self) {
        let Progress { complete: Some(save), written, ref not_written, .. } = self.progress else {
            return;
        };
        let has_failed = not_written.as_ref().is_some_and(|(id, _)| *id == save.id);
        if self.terms.has_directory
            && self.writing.is_none()
            && written < Some(save)
            && !has_failed
            && let Some(held) = self.holdings.get(&save.id).filter(|it| it.has_all_parts())
        {
            let copies = held.parts.values().filter(|it| !it.is_own);
            let order = Order::Write(save, copies.map(|it| (it.holder, it.part.rank)).collect());
            let awaited = self.members.keys().copied().collect();
            self.writing = Some(Writing { save, awaited, failure: None });
            self.order(order);
        }
    }

    fn note_write(&mut self, from: HolderId, outcome: Outcome) {
        let Some(Writing { save, awaited, failure }) = &mut self.writing else { return };
        if awaited.remove(&from) {
            *failure = failure.take().or(outcome.err());
            if awaited.is_empty() {
                let order = Order::Publish { save: *save, is_whole: failure.is_none() };
                self.order(order);
            }
        }
    }

    fn end_write(&mut self, outcome: Outcome) {
        let Some(Writing { save, failure, .. }) = self.writing.take() else { return };
        self.progress.not_written = failure.or(outcome.err()).map(|why| (save.id, why));
        if self.progress.not_written.is_none() {
            self.progress.written = Some(save);
        }
    }

    fn tell_progress(&mut self) {
        if self.told.as_ref() != Some(&self.progress) {
            self.told = Some(self.progress.clone());
            self.orders.push_back(Order::Progress(Box::new(self.progress.clone())));
        }
    }

    fn order(&mut self, order: Order) {
        self.tell_progress();
        self.orders.push_back(order);
    }
}
