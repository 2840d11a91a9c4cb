//! The owner's private record of the tasks that workers have been offered.
//!
//! Nothing that a worker writes is believed before it has been checked against this record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::Shared;
use super::spill::{Block, Spill};
use crate::sys::allocate;
use crate::sys::cpu::{prefetch, prefetch_to_write};
use crate::sys::pool::board::{Author, INLINE_INPUT};
use crate::sys::pool::ring::{Phase, State};
use crate::{Error, Kind, Result};

const FETCH_AHEAD: usize = 8;

pub struct Job<'a> {
    pub tag: u64,
    pub seed: u64,
    pub input: &'a [u8],
}

/// The length of a task's output. The error is boxed so that an outcome fits in two registers.
pub type Outcome = Result<usize, Box<Error>>;

/// How a task left its slot.
pub enum Landing {
    Ended(Outcome),
    /// Nobody wants it, and no worker will touch the slot again.
    Abandoned,
}

#[derive(Default)]
struct Flight {
    ticket: u64,
    input_len: usize,
    block: Option<Block>,
    retries: u32,
    abandoned: bool,
}

pub struct Flights {
    shared: Arc<Shared>,
    flights: Vec<Flight>,
    /// Unclaimed when last seen, oldest first. Workers claim in this order.
    queued: VecDeque<usize>,
    running: Vec<usize>,
    /// Tasks whose input could not be given to a worker.
    grounded: Vec<(usize, Error)>,
    spill: Spill,
    next_ticket: u64,
    generation: u32,
    max_retries: u32,
    /// Launches that no worker has been woken for yet.
    pub(super) unannounced: usize,
    pub(super) retried: u64,
}

impl Flights {
    pub(super) fn new(shared: Arc<Shared>, max_retries: u32) -> crate::Result<Self> {
        let board = shared.board();
        let slots = board.shape().slots();
        Ok(Self {
            flights: allocate::collect((0..slots).map(|_| Flight::default()))?,
            queued: allocate::reserved(slots)?.into(),
            running: allocate::reserved(slots)?,
            grounded: Vec::new(),
            spill: Spill::default(),
            next_ticket: board.ring().first_ticket(),
            generation: 0,
            max_retries,
            unannounced: 0,
            retried: 0,
            shared,
        })
    }

    /// As of the last harvest.
    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    /// As of the last harvest, and without abandoned tasks.
    pub fn running(&self) -> usize {
        self.running.iter().filter(|&&slot| !self.flights[slot].abandoned).count()
    }

    /// "2 running, the oldest being task 7 in worker 0", for a caller whose wait has timed out.
    pub fn describe_running(&self, noun: &str) -> String {
        let count = self.running.len();
        self.running.iter().min_by_key(|&&slot| self.ticket(slot)).map_or(
            "none running".to_owned(),
            |&slot| {
                let tag = self.shared.board().slots()[slot].tag.load(Relaxed);
                format!(
                    "{count} running, the oldest being {noun} {tag} in worker {}",
                    self.state(slot).worker()
                )
            },
        )
    }

    pub fn ticket(&self, slot: usize) -> u64 {
        self.flights[slot].ticket
    }

    /// Offers a task in a slot that is not in use.
    #[inline(always)]
    pub fn launch(&mut self, index: usize, job: Job<'_>) {
        let memory = &self.shared.memory;
        let slot = &memory.board.slots()[index];
        let flight = &mut self.flights[index];
        *flight = Flight { input_len: job.input.len(), ..Flight::default() };
        if job.input.len() < INLINE_INPUT {
            slot.write_input(job.input);
        } else {
            match self.spill.store(memory, job.input) {
                Ok(block) => {
                    slot.spill_offset.store(flight.block.insert(block).offset as u64, Relaxed)
                }
                Err(error) => {
                    self.grounded.push((index, error.context("copying the task's input")));
                    return memory.board.bell().ring();
                }
            }
        }
        slot.tag.store(job.tag, Relaxed);
        slot.seed.store(job.seed, Relaxed);
        self.publish(index);
    }

    #[inline(always)]
    fn publish(&mut self, index: usize) {
        let board = self.shared.board();
        let (slot, flight) = (&board.slots()[index], &mut self.flights[index]);
        flight.ticket = self.next_ticket;
        slot.len.store(flight.input_len as u64, Relaxed);
        slot.generation.store(self.generation, Relaxed);
        board.ring().publish(flight.ticket, index, &slot.state);
        self.next_ticket += 1;
        prefetch_to_write(
            board.ring().entry(self.next_ticket + FETCH_AHEAD as u64).as_ptr().cast(),
        );
        self.queued.push_back(index);
        self.unannounced += 1;
    }

    /// Reports every task that has left its slot. The cost is the running tasks plus the ended ones.
    pub fn harvest(&mut self, mut land: impl FnMut(usize, Landing)) {
        for (slot, error) in self.grounded.drain(..) {
            land(slot, Landing::Ended(Err(error.into())));
        }
        let mut running = std::mem::take(&mut self.running);
        running.retain(|&slot| !self.try_land(slot, self.state(slot), &mut land));
        let queued_before = self.queued.len();
        while let Some(&slot) = self.queued.front() {
            // After a run of ended tasks more will follow, and their cache misses can overlap.
            if self.queued.len() + FETCH_AHEAD <= queued_before
                && let Some(&later) = self.queued.get(FETCH_AHEAD)
            {
                prefetch_to_write(self.shared.board().slots()[later].state.as_ptr().cast());
            }
            let state = self.state(slot);
            if state == State::queued(self.ticket(slot)) {
                break;
            }
            self.queued.pop_front();
            if !self.try_land(slot, state, &mut land) {
                running.push(slot);
            }
        }
        self.running = running;
    }

    #[inline]
    fn state(&self, slot: usize) -> State {
        State(self.shared.board().slots()[slot].state.load(Acquire))
    }

    /// False while a claimed task still runs.
    #[inline(always)]
    fn try_land(
        &mut self,
        slot: usize,
        state: State,
        land: &mut impl FnMut(usize, Landing),
    ) -> bool {
        let Some(outcome) = self.outcome(slot, state) else {
            return false;
        };
        let flight = &mut self.flights[slot];
        let may_pass = |kind| matches!(kind, Kind::Failed | Kind::Crashed | Kind::Timeout);
        if outcome.as_ref().is_err_and(|error| may_pass(error.kind))
            && !flight.abandoned
            && flight.retries < self.max_retries
            && self.shared.failure().is_none()
        {
            flight.retries += 1;
            self.retried += 1;
            self.publish(slot);
            return true;
        }
        if let Some(block) = flight.block.take() {
            self.spill.free(block);
        }
        land(slot, if flight.abandoned { Landing::Abandoned } else { Landing::Ended(outcome) });
        true
    }

    #[inline(always)]
    fn outcome(&self, index: usize, state: State) -> Option<Outcome> {
        let board = self.shared.board();
        let slot = &board.slots()[index];
        let len = slot.len.load(Relaxed) as usize;
        match state.phase().filter(|_| state.has_ticket(self.ticket(index))) {
            Some(Phase::Running | Phase::Expired)
                if (state.worker() as usize) < board.shape().workers =>
            {
                None
            }
            Some(Phase::Succeeded) if len <= board.shape().max_output => {
                // The caller reads the one next, and the slot's next task is written to the other.
                prefetch(self.shared.memory.output(index));
                prefetch_to_write(slot.state.as_ptr().cast());
                Some(Ok(len))
            }
            phase => Some(Err(self.error(index, phase))),
        }
    }

    #[cold]
    fn error(&self, slot: usize, phase: Option<Phase>) -> Box<Error> {
        let message = || self.shared.board().read_message(Author::Slot(slot));
        let error = match phase {
            Some(Phase::Failed) => Some(Kind::Failed.error(message())),
            Some(Phase::Overflowed) => Some(Kind::Limit.error(message())),
            Some(Phase::Lost) => self.shared.take_loss(slot),
            _ => None,
        };
        Box::new(error.unwrap_or_else(|| self.shared.fail_as_overwritten()))
    }

    /// Cancels every task. Slots that workers still hold are reported by a later harvest.
    pub fn abandon_all(&mut self, mut land: impl FnMut(usize, Landing)) {
        let board = self.shared.board();
        // Newest first, so that workers cannot run down the queue just ahead of us.
        while let Some(slot) = self.queued.pop_back() {
            if board.ring().revoke(self.flights[slot].ticket, &board.slots()[slot].state) {
                if let Some(block) = self.flights[slot].block.take() {
                    self.spill.free(block);
                }
                land(slot, Landing::Abandoned);
            } else {
                self.running.push(slot);
            }
        }
        self.generation = self.generation.wrapping_add(1);
        board.notices().generation.store(self.generation, Release);
        for &slot in &self.running {
            self.flights[slot].abandoned = true;
        }
        for (slot, _) in self.grounded.drain(..) {
            land(slot, Landing::Abandoned);
        }
    }
}
