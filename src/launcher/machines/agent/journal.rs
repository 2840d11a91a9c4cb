//! What each slot's latest process has done, so that a new coordinator can be told.

use std::collections::BTreeMap;

use crate::launcher::machines::message::RankEvent;

#[derive(Default)]
struct Process {
    /// Its attempt and its restarts.
    start: (u32, u32),
    events: Vec<RankEvent>,
    is_fenced: bool,
}

#[derive(Default)]
pub struct Journal(BTreeMap<u32, Process>);

impl Journal {
    pub fn start(&mut self, slot: u32, attempt: u32, restarts: u32) {
        self.0.insert(slot, Process { start: (attempt, restarts), ..Process::default() });
    }

    /// Returns what is to be told of it now.
    pub fn add(&mut self, mut event: RankEvent) -> Option<RankEvent> {
        let Some(process) = self.0.get_mut(&event.slot()) else { return Some(event) };
        match &mut event {
            RankEvent::Stack { .. } | RankEvent::Frozen { .. } => return Some(event),
            RankEvent::Waiting { .. } if process.is_fenced => return None,
            RankEvent::Ended(ending) => ending.was_fenced = process.is_fenced,
            _ => {}
        }
        process.events.retain(|it| std::mem::discriminant(it) != std::mem::discriminant(&event));
        process.events.push(event.clone());
        Some(event)
    }

    /// Returns the slots whose processes must be killed.
    pub fn fence(&mut self) -> Vec<u32> {
        let has_ended = |it: &Process| matches!(it.events.last(), Some(RankEvent::Ended(_)));
        let fence = |(slot, process): (&u32, &mut Process)| {
            process.events.retain(|it| !matches!(it, RankEvent::Waiting { .. }));
            process.is_fenced = true;
            *slot
        };
        self.0.iter_mut().filter(|(_, it)| !has_ended(it)).map(fence).collect()
    }

    pub fn starts(&self) -> BTreeMap<u32, (u32, u32)> {
        self.0.iter().map(|(slot, process)| (*slot, process.start)).collect()
    }

    pub fn events(&self) -> impl Iterator<Item = RankEvent> {
        self.0.values().flat_map(|process| process.events.iter().cloned())
    }
}
