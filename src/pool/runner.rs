//! A worker's side of the pool: the same loop in a thread, in a process and inside `wait`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::pace::{self, Spinner};
use super::seed;
use crate::process::worker::{Instance, Output, Task, Worker};
use crate::sys::cpu::prefetch_to_write;
use crate::sys::pool::board::{Author, Board, Desk, Slot};
use crate::sys::pool::memory::{Memory, SpillView};
use crate::sys::pool::ring::{Claim, Phase, State};
use crate::sys::pool::sleep::WORKER_IDLE;
use crate::{Error, Kind, Result};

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
    /// Tasks run since the desk's `busy_since`.
    streak: u64,
}

impl Runner {
    /// Runs init, and tells the owner how it went.
    pub fn start(memory: Arc<Memory>, index: u32, worker: &dyn Worker) -> Option<Self> {
        let board = &memory.board;
        let live_while = Some((&board.notices().stop, 0));
        let seed = seed::derive(!board.shape().seed, index.into());
        let init = Task {
            input: memory.config(),
            tag: 0,
            seed,
            worker: index,
            output: Output::NONE,
            live_while,
        };
        let instance =
            worker.start(&init).map_err(|error| report_failed_init(board, index, &error)).ok()?;
        board.desks()[index as usize].init.store(Desk::READY, Release);
        board.bell().ring();
        let (cursor, spill, spinner) =
            (board.ring().first_ticket(), SpillView::default(), Spinner::default());
        Some(Self { instance, memory, index, cursor, horizon: 0, spill, spinner, streak: 0 })
    }

    /// Runs tasks until the pool stops.
    pub fn serve(&mut self) {
        while self.memory.board.notices().stop.load(Acquire) == 0 {
            if self.cursor >= self.horizon {
                self.horizon = pace::fall_behind(&self.memory.board, self.cursor);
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
        let board = &self.memory.board;
        let desk = &board.desks()[self.index as usize];
        if board.shape().timed {
            desk.task_started.store(board.owner_time(), Relaxed);
        }
        let expected = self.cursor;
        let state_of = |slot| board.slots().get(slot).map(|slot: &Slot| &slot.state);
        let Some(claim) = board.ring().claim(&mut self.cursor, self.index, state_of) else {
            return false;
        };
        if claim.ticket == expected {
            self.fetch_ahead(claim.ticket + FETCH_AHEAD);
        }
        if self.streak == 0 {
            desk.busy_since.store(board.owner_time(), Relaxed);
        }
        self.streak += 1;
        if board.shape().announce_claims {
            board.bell().announce(claim.ticket);
        }
        let outcome = self.run(claim.slot);
        self.finish(claim, outcome);
        true
    }

    /// While no other worker takes tasks between ours, a later one will probably be ours too.
    #[inline]
    fn fetch_ahead(&self, ticket: u64) {
        let board = &self.memory.board;
        if let Some(index) = board.ring().peek(ticket)
            && let Some(slot) = board.slots().get(index)
        {
            prefetch_to_write(slot.state.as_ptr().cast());
            prefetch_to_write(self.memory.output(index));
        }
    }

    fn run(&mut self, index: usize) -> Result<usize> {
        let (memory, board) = (&*self.memory, &self.memory.board);
        let slot = &board.slots()[index];
        let len = slot.len.load(Relaxed) as usize;
        let input = match slot.input(len) {
            Some(input) => input,
            None => self.spill.read(memory, slot.spill_offset.load(Relaxed) as usize, len)?,
        };
        let len = self.instance.run(&Task {
            input,
            tag: slot.tag.load(Relaxed),
            seed: slot.seed.load(Relaxed),
            worker: self.index,
            output: Output { base: memory.output(index), capacity: board.shape().max_output },
            live_while: Some((&board.notices().generation, slot.generation.load(Relaxed))),
        })?;
        if board.shape().pad_outputs {
            memory.zero_output(index, len);
        }
        Ok(len)
    }

    fn finish(&self, claim: Claim, outcome: Result<usize>) {
        let board = &self.memory.board;
        let slot = &board.slots()[claim.slot];
        let phase = match outcome {
            Ok(len) => {
                slot.len.store(len as u64, Relaxed);
                Phase::Succeeded
            }
            Err(error) => {
                board.write_message(Author::Slot(claim.slot), &error.message);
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
        board.bell().announce(claim.ticket);
    }

    /// Books the time spent on tasks, and tells everyone whether they were brief.
    pub fn end_streak(&mut self) {
        let board = &self.memory.board;
        let desk = &board.desks()[self.index as usize];
        let spent = board.owner_time().saturating_sub(desk.busy_since.load(Relaxed));
        desk.busy_since.store(0, Relaxed);
        desk.busy_before.store(desk.busy_before.load(Relaxed).wrapping_add(spent), Relaxed);
        let brief = spent < std::mem::take(&mut self.streak) * pace::BRIEF_TASK.as_nanos() as u64;
        if brief != pace::tasks_are_brief(board) {
            board.notices().brief.store(brief.into(), Relaxed);
        }
    }

    /// Returns when there may be a task, or the pool has stopped.
    fn rest(&mut self) {
        if self.streak > 0 {
            self.end_streak();
        }
        let (board, index, cursor) = (&self.memory.board, self.index as usize, self.cursor);
        board.bell().announce(WORKER_IDLE);
        let has_news = || board.ring().has_news(cursor) || board.notices().stop.load(Relaxed) != 0;
        if pace::cpus_suffice(board)
            && self.spinner.spin(board, || has_news().then_some(())).is_some()
        {
            return;
        }
        if pace::workers_may_nap(board) {
            board.napping().sleep(index, Some(pace::NAP), has_news);
            if has_news() {
                return;
            }
        }
        board.asleep().sleep(index, None, has_news);
    }
}

pub fn report_failed_init(board: &Board, index: u32, error: &Error) {
    board.write_message(Author::Init(index as usize), &error.message);
    board.desks()[index as usize].init.store(error.kind as u32, Release);
    board.bell().ring();
}

/// How a worker's init went; `None` until it has returned.
pub fn init_outcome(board: &Board, index: usize) -> Option<Result<()>> {
    match board.desks()[index].init.load(Acquire) {
        0 => None,
        Desk::READY => Some(Ok(())),
        code => {
            let kind = Kind::from_code(code as i32).unwrap_or(Kind::Protocol);
            Some(Err(kind.error(board.read_message(Author::Init(index)))))
        }
    }
}
