//! A worker's side of the pool: the same loop in a thread, in a process and inside `wait`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::pace;
use super::seed;
use super::shm::control::{Control, INLINE_INPUT, MessageOf, Slot, WorkerStatus};
use super::shm::fields::MAX_FIELDS;
use super::shm::ring::{Claim, Phase, State};
use super::shm::sleep::WORKER_IDLE;
use super::shm::{Memory, SpillView};
use crate::process::worker::{FieldOutput, Instance, Task, Worker};
use crate::sys::cpu::prefetch_to_write;
use crate::sys::spin::Spinner;
use crate::{Deadline, Error, Kind, Result, bail};

/// A worker that never runs dry still reviews its pace after this many tasks.
const TASKS_PER_REVIEW: u64 = 32;
/// Tiny tasks that pass while a cache line comes from another core.
const FETCH_AHEAD: u64 = 2;

pub struct Runner {
    /// Before `memory`, so that fini can still read the config.
    instance: Box<dyn Instance>,
    memory: Arc<Memory>,
    index: u32,
    cursor: u64,
    /// The ticket at which to consider falling behind again.
    horizon: u64,
    spill: SpillView,
    spinner: Spinner,
    /// Tasks run since the status's `busy_since`.
    streak: u64,
}

impl Runner {
    /// Runs init, and tells the owner how it went.
    pub fn start(memory: Arc<Memory>, index: u32, worker: &dyn Worker) -> Option<Self> {
        let control = &memory.control;
        let live_while = Some((&control.flags().stop, 0));
        let seed = seed::derive(!control.shape.seed, index.into());
        let input = memory.config();
        let init = Task { input, seed, worker: index, live_while, ..Task::default() };
        let instance =
            worker.start(&init).map_err(|error| report_failed_init(control, index, &error)).ok()?;
        control.statuses[index as usize].init.store(WorkerStatus::READY, Release);
        control.owner_waker().wake_all();
        let (cursor, spill, spinner) =
            (control.ring().first_ticket(), SpillView::default(), Spinner::default());
        Some(Self { instance, memory, index, cursor, horizon: 0, spill, spinner, streak: 0 })
    }

    /// Runs tasks until the pool stops.
    pub fn serve(&mut self) {
        while self.memory.control.flags().stop.load(Acquire) == 0 {
            if self.cursor >= self.horizon {
                self.horizon = pace::fall_behind(&self.memory.control, self.cursor);
            }
            if !self.run_one() {
                self.rest();
            } else if self.streak >= TASKS_PER_REVIEW {
                self.end_streak();
            }
        }
    }

    /// Runs the oldest waiting task, if there is one.
    pub fn run_one(&mut self) -> bool {
        let control = &self.memory.control;
        let status = &control.statuses[self.index as usize];
        if control.shape.timed {
            status.task_started.store(control.owner_time(), Relaxed);
        }
        let expected = self.cursor;
        let state_of = |slot| control.slots.get(slot).map(|slot: &Slot| &slot.state);
        let Some(claim) = control.ring().claim(&mut self.cursor, self.index, state_of) else {
            return false;
        };
        if claim.ticket == expected {
            self.fetch_ahead(claim.ticket + FETCH_AHEAD);
        }
        if self.streak == 0 {
            status.busy_since.store(control.owner_time(), Relaxed);
        }
        self.streak += 1;
        if control.shape.announce_claims {
            control.owner_waker().announce(claim.ticket);
        }
        let outcome = self.run(claim.slot);
        self.finish(claim, outcome);
        true
    }

    /// While no other worker takes tasks between ours, a later one will probably be ours too.
    #[inline]
    fn fetch_ahead(&self, ticket: u64) {
        let control = &self.memory.control;
        if let Some(index) = control.ring().peek(ticket)
            && let Some(slot) = control.slots.get(index)
        {
            prefetch_to_write(slot.state.as_ptr().cast());
            prefetch_to_write(self.memory.output(index).as_ptr());
        }
    }

    fn run(&mut self, index: usize) -> Result<usize> {
        let (memory, control) = (&*self.memory, &self.memory.control);
        let slot = &control.slots[index];
        let len = slot.len.load(Relaxed) as usize;
        let input = match len {
            ..INLINE_INPUT => slot.input(),
            _ => self.spill.input(memory, slot.spill_offset.load(Relaxed) as usize, len)?,
        };
        let output = memory.output(index);
        let task = Task {
            input: input.part(0, len).readable(),
            tag: slot.tag.load(Relaxed),
            seed: slot.seed.load(Relaxed),
            worker: self.index,
            epoch: control.flags().epoch.load(Relaxed),
            output,
            more_fields: &[],
            live_while: Some((&control.flags().generation, slot.generation.load(Relaxed))),
        };
        let len = match control.shape.more_fields.is_empty() {
            true => self.instance.run(&task),
            false => run_with_fields(&mut *self.instance, task, memory, index),
        }?;
        if control.shape.pad_outputs {
            output.zero_from(len);
        }
        Ok(len)
    }

    fn finish(&self, claim: Claim, outcome: Result<usize>) {
        let control = &self.memory.control;
        let slot = &control.slots[claim.slot];
        let phase = match outcome {
            Ok(len) => {
                slot.len.store(len as u64, Relaxed);
                Phase::Succeeded
            }
            Err(error) => {
                control.write_message(MessageOf::Slot(claim.slot), &error.message);
                if error.kind == Kind::Limit { Phase::Overflowed } else { Phase::Failed }
            }
        };
        let running = State::new(claim.ticket, self.index, Phase::Running);
        if !running.advance(&slot.state, running.with(phase)) {
            // The kill is on its way, and must not cost a second task.
            while State(slot.state.load(Relaxed)) == running.with(Phase::Expired) {
                std::thread::sleep(pace::NAP);
            }
        }
        control.owner_waker().announce(claim.ticket);
    }

    /// Records the time spent on tasks, and tells everyone whether they were brief.
    pub fn end_streak(&mut self) {
        let control = &self.memory.control;
        let status = &control.statuses[self.index as usize];
        let spent = control.owner_time().saturating_sub(status.busy_since.load(Relaxed));
        status.busy_since.store(0, Relaxed);
        status.busy_before.store(status.busy_before.load(Relaxed).wrapping_add(spent), Relaxed);
        pace::note_time_spent(control, spent, std::mem::take(&mut self.streak));
    }

    /// Returns when there may be a task, or the pool has stopped.
    fn rest(&mut self) {
        if self.streak > 0 {
            self.end_streak();
        }
        let (control, index, cursor) = (&self.memory.control, self.index as usize, self.cursor);
        control.owner_waker().announce(WORKER_IDLE);
        let has_news =
            || control.ring().has_news(cursor) || control.flags().stop.load(Relaxed) != 0;
        if pace::cpus_suffice(control)
            && pace::spin(&self.spinner, control, || has_news().then_some(())).is_some()
        {
            return;
        }
        if pace::workers_may_nap(control) {
            control.napping().sleep(index, Deadline::after(pace::NAP), has_news);
            if has_news() {
                return;
            }
        }
        control.asleep().sleep(index, Deadline::Never, has_news);
    }
}

#[inline(never)]
fn run_with_fields(
    instance: &mut dyn Instance,
    task: Task<'_>,
    memory: &Memory,
    slot: usize,
) -> Result<usize> {
    let shape = &memory.control.shape;
    let (buffer, at) = (slot / shape.group, slot % shape.group);
    let mut outputs = <[FieldOutput; MAX_FIELDS - 1]>::default();
    for (index, field) in shape.more_fields.iter().enumerate() {
        outputs[index].room = memory.field(buffer, index + 1).part(at * field.size, field.size);
    }
    let outcome = instance.run(&Task { more_fields: &outputs[..shape.more_fields.len()], ..task });
    for (index, field) in shape.more_fields.iter().enumerate() {
        let (number, len, size) = (index + 1, outputs[index].len.get(), field.size);
        if len > size {
            bail!(Limit, "the task asked for {len} bytes of field {number}, which has {size}");
        }
        if !field.ragged {
            outputs[index].room.zero_from(len);
        }
        memory.control.field_lens(slot)[index].store(len as u64, Relaxed);
    }
    outcome
}

pub fn report_failed_init(control: &Control, index: u32, error: &Error) {
    control.write_message(MessageOf::Init(index as usize), &error.message);
    control.statuses[index as usize].init.store(error.kind as u32, Release);
    control.owner_waker().wake_all();
}

/// How a worker's init went; `None` until it has returned.
pub fn init_outcome(control: &Control, index: usize) -> Option<Result<()>> {
    match control.statuses[index].init.load(Acquire) {
        0 => None,
        WorkerStatus::READY => Some(Ok(())),
        code => {
            let kind = Kind::from_repr(code as i32).unwrap_or(Kind::Protocol);
            Some(Err(kind.error(control.read_message(MessageOf::Init(index)))))
        }
    }
}
