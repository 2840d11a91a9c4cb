//! An agent's side of its ranks' questions: who waits for a generation, and what each is told.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::job::agent::{Answer, Asker, Entry, Request};
use crate::launcher::machines::generation::Part;
use crate::launcher::machines::message::RankEvent;

/// One question, for as long as it has no answer.
pub type CallId = u64;

#[derive(Default)]
struct Process {
    restarts: u32,
    /// In the present generation.
    rank: Option<u32>,
    /// The coordinator knows that it waits. It may have stopped listening, and call again.
    is_waiting: bool,
    call: Option<CallId>,
    /// The answer to all its further questions.
    last_word: Option<Answer>,
}

#[derive(Default)]
pub struct Questions {
    slots: Range<u32>,
    pub part: Option<Part>,
    /// By slot, those that run.
    processes: BTreeMap<u32, Process>,
    /// The driver fills in the store's address.
    pub answers: Vec<(CallId, Answer)>,
}

impl Questions {
    pub fn new(slots: Range<u32>) -> Self {
        Self { slots, ..Self::default() }
    }

    /// Of the slot's process, or else of its last one in this generation.
    pub fn rank(&self, slot: u32) -> Option<u32> {
        let earlier = || self.part.as_ref()?.rank(slot - self.slots.start);
        self.processes.get(&slot).map_or_else(earlier, |process| process.rank)
    }

    pub fn start(&mut self, slot: u32, restarts: u32, rank: Option<u32>) {
        self.processes.insert(slot, Process { restarts, rank, ..Process::default() });
    }

    pub fn end(&mut self, slot: u32) {
        let call = self.processes.remove(&slot).and_then(|process| process.call);
        self.answers.extend(call.map(|call| (call, Answer::Replaced)));
    }

    pub fn dismiss(&mut self, slot: u32, answer: Answer) {
        let Some(process) = self.processes.get_mut(&slot) else { return };
        self.answers.extend(process.call.take().map(|call| (call, answer.clone())));
        process.last_word = Some(answer);
    }

    pub fn begin(&mut self, part: Part) {
        for (slot, process) in &mut self.processes {
            let local_rank = slot - self.slots.start;
            process.rank = part.rank(local_rank);
            if let Some(entry) = process.entry(&part, local_rank) {
                process.is_waiting = false;
                self.answers.extend(process.call.take().map(|call| (call, entry)));
            }
        }
        self.part = Some(part);
    }

    /// `None` for a process that has been given up.
    pub fn slot_of(&self, Asker { local_rank, attempt, restarts }: Asker) -> Option<u32> {
        let slot = self.slots.start.checked_add(local_rank)?;
        let is_latest = self.part.as_ref()?.attempt == attempt
            && self.processes.get(&slot)?.restarts == restarts;
        is_latest.then_some(slot)
    }

    /// Returns the news for the coordinator, if this is any.
    pub fn enter(&mut self, call: CallId, asker: Asker, request: Request) -> Option<RankEvent> {
        let (Some(slot), Some(part)) = (self.slot_of(asker), &self.part) else {
            self.answers.push((call, Answer::Replaced));
            return None;
        };
        let (process, local_rank) = (self.processes.get_mut(&slot)?, asker.local_rank);
        let entry = process
            .entry(part, local_rank)
            .filter(|_| request.after < Some(part.lineage.generation));
        if let Some(answer) = process.last_word.clone().or(entry) {
            self.answers.push((call, answer));
            return None;
        }
        self.answers.extend(process.call.replace(call).map(|earlier| (earlier, Answer::Replaced)));
        (!std::mem::replace(&mut process.is_waiting, true))
            .then_some(RankEvent::Waiting { slot, request })
    }
}

impl Process {
    fn entry(&self, part: &Part, local_rank: u32) -> Option<Answer> {
        let placement = part.placement(self.rank?, local_rank, self.restarts);
        Some(Answer::Enter(Box::new(Entry {
            placement,
            lineage: part.lineage.clone(),
            store: String::new(),
        })))
    }
}
