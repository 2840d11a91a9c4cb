//! The owner's private record of the tasks that workers have been offered.
//!
//! Nothing that a worker writes is believed before it has been checked against this record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::Shared;
use super::shm::control::{INLINE_INPUT, MessageOf};
use super::shm::ring::{Phase, State};
use super::spill::{Block, Spill};
use crate::sys::allocate;
use crate::sys::cpu::{prefetch, prefetch_to_write};
use crate::{Error, Kind, Result};

const FETCH_AHEAD: usize = 8;

pub struct NewTask<'a> {
    pub tag: u64,
    pub seed: u64,
    pub input: &'a [u8],
}

/// How a task left its slot.
pub enum Finished {
    /// With the length of its output.
    Ended(Result<usize>),
    /// Nobody wants it, and no worker will touch the slot again.
    Abandoned,
}

#[derive(Default)]
struct Record {
    ticket: u64,
    input_len: usize,
    block: Option<Block>,
    retries: u32,
    abandoned: bool,
}

pub struct InFlight {
    shared: Arc<Shared>,
    records: Vec<Record>,
    /// Unclaimed when last seen, oldest first. Workers claim in this order.
    queued: VecDeque<usize>,
    running: Vec<usize>,
    /// Tasks whose input could not be given to a worker.
    not_offered: Vec<(usize, Error)>,
    spill: Spill,
    next_ticket: u64,
    generation: u32,
    max_retries: u32,
    /// Launches that no worker has been woken for yet.
    pub(super) unannounced: usize,
    pub(super) retried: u64,
}

impl InFlight {
    pub(super) fn new(shared: Arc<Shared>, max_retries: u32) -> Result<Self> {
        let control = shared.control();
        let slots = control.shape.slots();
        Ok(Self {
            records: allocate::collect((0..slots).map(|_| Record::default()))?,
            queued: allocate::reserved(slots)?.into(),
            running: allocate::reserved(slots)?,
            not_offered: Vec::new(),
            spill: Spill::default(),
            next_ticket: control.ring().first_ticket(),
            generation: 0,
            max_retries,
            unannounced: 0,
            retried: 0,
            shared,
        })
    }

    /// As of the last `collect`.
    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    /// As of the last `collect`, and without abandoned tasks.
    pub fn running(&self) -> usize {
        self.running.iter().filter(|&&slot| !self.records[slot].abandoned).count()
    }

    /// "2 running, the oldest being task 7 in worker 0", for a caller whose wait has timed out.
    pub fn describe_running(&self, noun: &str) -> String {
        let Some(&oldest) = self.running.iter().min_by_key(|&&slot| self.ticket(slot)) else {
            return "none running".to_owned();
        };
        let tag = self.shared.control().slots[oldest].tag.load(Relaxed);
        let (count, worker) = (self.running.len(), self.state(oldest).worker());
        format!("{count} running, the oldest being {noun} {tag} in worker {worker}")
    }

    pub fn ticket(&self, slot: usize) -> u64 {
        self.records[slot].ticket
    }

    pub(super) fn newest_ticket(&self) -> u64 {
        self.next_ticket - 1
    }

    /// Offers a task in a slot that is not in use.
    #[inline(always)]
    pub fn launch(&mut self, index: usize, task: NewTask<'_>) {
        let memory = &self.shared.memory;
        let slot = &memory.control.slots[index];
        let record = &mut self.records[index];
        *record = Record { input_len: task.input.len(), ..Record::default() };
        if task.input.len() < INLINE_INPUT {
            slot.input().write_terminated(task.input);
        } else {
            match self.spill.store(memory, task.input) {
                Ok(block) => {
                    slot.spill_offset.store(record.block.insert(block).offset as u64, Relaxed)
                }
                Err(error) => {
                    self.not_offered.push((index, error.context("copying the task's input")));
                    return memory.control.owner_waker().wake_all();
                }
            }
        }
        slot.tag.store(task.tag, Relaxed);
        slot.seed.store(task.seed, Relaxed);
        self.publish(index);
    }

    #[inline(always)]
    fn publish(&mut self, index: usize) {
        let control = self.shared.control();
        let (slot, record) = (&control.slots[index], &mut self.records[index]);
        record.ticket = self.next_ticket;
        slot.len.store(record.input_len as u64, Relaxed);
        slot.generation.store(self.generation, Relaxed);
        control.ring().publish(record.ticket, index, &slot.state);
        self.next_ticket += 1;
        let later = self.next_ticket + FETCH_AHEAD as u64;
        prefetch_to_write(control.ring().entry(later).as_ptr().cast());
        self.queued.push_back(index);
        self.unannounced += 1;
    }

    /// Reports every task that has left its slot. The cost is the running tasks plus the ended ones.
    pub fn collect(&mut self, mut report: impl FnMut(usize, Finished)) {
        for (slot, error) in self.not_offered.drain(..) {
            report(slot, Finished::Ended(Err(error)));
        }
        let mut running = std::mem::take(&mut self.running);
        running.retain(|&slot| !self.try_finish(slot, self.state(slot), &mut report));
        let queued_before = self.queued.len();
        while let Some(&slot) = self.queued.front() {
            // After a run of ended tasks more will follow, and their cache misses can overlap.
            if self.queued.len() + FETCH_AHEAD <= queued_before
                && let Some(&later) = self.queued.get(FETCH_AHEAD)
            {
                prefetch_to_write(self.shared.control().slots[later].state.as_ptr().cast());
            }
            let state = self.state(slot);
            if state == State::queued(self.ticket(slot)) {
                break;
            }
            self.queued.pop_front();
            if !self.try_finish(slot, state, &mut report) {
                running.push(slot);
            }
        }
        self.running = running;
    }

    #[inline]
    fn state(&self, slot: usize) -> State {
        State(self.shared.control().slots[slot].state.load(Acquire))
    }

    /// False while a claimed task still runs.
    #[inline(always)]
    fn try_finish(
        &mut self,
        slot: usize,
        state: State,
        report: &mut impl FnMut(usize, Finished),
    ) -> bool {
        let Some(outcome) = self.outcome(slot, state) else {
            return false;
        };
        let record = &mut self.records[slot];
        let may_pass = |kind| matches!(kind, Kind::Failed | Kind::Crashed | Kind::Timeout);
        if outcome.as_ref().is_err_and(|error| may_pass(error.kind))
            && !record.abandoned
            && record.retries < self.max_retries
            && self.shared.failure().is_none()
        {
            record.retries += 1;
            self.retried += 1;
            self.publish(slot);
            return true;
        }
        if let Some(block) = record.block.take() {
            self.spill.free(block);
        }
        report(slot, if record.abandoned { Finished::Abandoned } else { Finished::Ended(outcome) });
        true
    }

    #[inline(always)]
    fn outcome(&self, index: usize, state: State) -> Option<Result<usize>> {
        let control = self.shared.control();
        let slot = &control.slots[index];
        let len = slot.len.load(Relaxed) as usize;
        match state.phase().filter(|_| state.has_ticket(self.ticket(index))) {
            Some(Phase::Running | Phase::Expired)
                if (state.worker() as usize) < control.shape.workers =>
            {
                None
            }
            Some(Phase::Succeeded) if len <= control.shape.max_output => {
                // The caller reads the one next, and the slot's next task is written to the other.
                prefetch(self.shared.memory.output(index).as_ptr());
                prefetch_to_write(slot.state.as_ptr().cast());
                Some(Ok(len))
            }
            phase => Some(Err(self.error(index, phase))),
        }
    }

    #[cold]
    fn error(&self, slot: usize, phase: Option<Phase>) -> Error {
        let message = || self.shared.control().read_message(MessageOf::Slot(slot));
        let error = match phase {
            Some(Phase::Failed) => Some(Kind::Failed.error(message())),
            Some(Phase::Overflowed) => Some(Kind::Limit.error(message())),
            Some(Phase::Lost) => self.shared.deaths.lock().losses.remove(&slot),
            _ => None,
        };
        error.unwrap_or_else(|| self.shared.fail_as_overwritten())
    }

    /// For the tasks that are launched from now on. Call it after `abandon_all`.
    pub fn set_epoch(&self, epoch: u64) {
        self.shared.control().flags().epoch.store(epoch, Relaxed);
    }

    /// Cancels every task. Slots that workers still hold are reported by a later `collect`.
    pub fn abandon_all(&mut self, mut report: impl FnMut(usize, Finished)) {
        let control = self.shared.control();
        // Newest first, so that workers cannot run down the queue just ahead of us.
        while let Some(slot) = self.queued.pop_back() {
            if control.ring().revoke(self.records[slot].ticket, &control.slots[slot].state) {
                if let Some(block) = self.records[slot].block.take() {
                    self.spill.free(block);
                }
                report(slot, Finished::Abandoned);
            } else {
                self.running.push(slot);
            }
        }
        self.generation = self.generation.wrapping_add(1);
        control.flags().generation.store(self.generation, Release);
        for &slot in &self.running {
            self.records[slot].abandoned = true;
        }
        for (slot, _) in self.not_offered.drain(..) {
            report(slot, Finished::Abandoned);
        }
    }
}
