//! The coordinator's stores, which answer in order and a little late.

use std::time::Duration;

use super::scenario::{Fault, Hit, SECOND, up_to};
use super::world::{Step, World};
use crate::launcher::machines::coordinator::{Event, StoreCommand, StoreEvent, Told};
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::generation::Ports;
use crate::launcher::machines::policy::Accusation;
use crate::launcher::report::CauseKind;
use crate::store::{JobStatus, MemberState, MemberStatus};

impl World {
    pub fn store_says(&mut self, node: usize, event: StoreEvent) {
        let longest = if self.rng.u32(..50) == 0 { SECOND / 5 } else { SECOND / 1000 };
        let at = self.hosts[node].store_busy_until.max(self.now + up_to(&mut self.rng, longest));
        self.hosts[node].store_busy_until = at;
        self.after(at - self.now, node, Step::Coordinator(Event::Store(event)));
    }

    pub fn command_store(&mut self, node: usize, command: StoreCommand) {
        if self.scenario.has_trainers {
            return self.command_real_store(node, command);
        }
        let event = match command {
            // The store announces the losses that it is told of, too.
            StoreCommand::Settle { rank, lost: Some(_) } => {
                return self.accuse(0, rank, Hit::Freeze);
            }
            StoreCommand::Settle { .. } | StoreCommand::CallForRejoin => return,
            StoreCommand::Start { .. }
                if self.harms.iter().any(|it| matches!(it, Fault::StoreFails)) =>
            {
                StoreEvent::Started(Err("the store cannot start".to_owned()))
            }
            StoreCommand::Start { .. } => {
                self.told.clear();
                StoreEvent::Started(Ok(Ports::default()))
            }
            StoreCommand::Stop => unreachable!("a fixed job has one coordinator"),
            StoreCommand::Replace { .. } => StoreEvent::Replaced,
            StoreCommand::Examine { failed } => {
                let told = |rank| {
                    self.told.get(&rank).map(|&(of, at)| (rank, Told { of, during: at..at }))
                };
                StoreEvent::Told(failed.into_iter().filter_map(told).collect())
            }
            StoreCommand::Status => {
                let members = (0..self.layout.slot_count()).map(|rank| self.member(rank)).collect();
                StoreEvent::Status(Some(JobStatus { members, ..JobStatus::default() }))
            }
        };
        self.store_says(node, event);
    }

    /// A rank makes a step all the time, but not while it is paused, nor for a moment afterwards.
    /// And none is heard of while its node is cut off.
    fn member(&self, rank: u32) -> MemberStatus {
        let Some(process) = self.processes.get(&rank) else {
            return MemberStatus { rank, state: MemberState::Left, ..MemberStatus::default() };
        };
        let node = self.layout.node_of(rank) as usize;
        let pause = &self.hosts[node].pause;
        let paused_since = Some(pause.start).filter(|_| self.now < pause.end + SECOND / 10);
        let latest_cut = self.hosts[node].cut_off_since.max(self.hosts[0].cut_off_since);
        let cut_off_since = latest_cut.filter(|_| self.is_cut_off(node, 0));
        let since = process.frozen_since.or(paused_since).or(cut_off_since);
        let idle = since.map_or(Duration::ZERO, |at| self.now - at);
        let (state, idle_ms) = (MemberState::Connected, idle.as_millis() as u64);
        MemberStatus { rank, state, idle_ms, step: Some(1), ..MemberStatus::default() }
    }

    /// The store hears of an abort, or misses a frozen rank's heartbeats.
    pub fn store_notices(&mut self, rank: u32, pid: i32, hit: Hit) {
        if self.processes.get(&rank).is_some_and(|process| process.pid == pid) {
            self.accuse(0, rank, hit);
            self.release_aborter(rank, pid, hit);
        }
    }

    pub fn accuse(&mut self, node: usize, rank: u32, hit: Hit) {
        let (kind, code) = match hit {
            Hit::Abort => (CauseKind::Aborted, Some(42)),
            _ => (CauseKind::Unresponsive, None),
        };
        let (summary, message, at) = (String::new(), String::new(), self.clock(node));
        let accusation = Accusation { kind, summary, message, code, at, hang: Default::default() };
        self.store_says(node, StoreEvent::Accused { rank, accusation });
    }

    /// Its call returns once the store has heard it, or has gone. It may well exit with 0 then.
    pub fn release_aborter(&mut self, rank: u32, pid: i32, hit: Hit) {
        let node = self.layout.node_of(rank) as usize;
        let ending =
            Ending { slot: rank, pid, code: Some(0), at: self.clock(node), ..Ending::default() };
        if hit == Hit::Abort {
            self.after(Duration::ZERO, node, Step::Exits(ending));
        }
    }
}
