//! When to spin, nap or sleep.
//!
//! A wake-up costs more than a brief task does. So while tasks are brief, idle threads nap: they
//! wake by a timer, and nobody pays to wake them unless nothing else would make progress. A nap
//! bounds the delay if the next task turns out to be long. Workers also nap while results pile up.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::Deadline;
use crate::sys::clock::Instant;
use crate::sys::pool::board::{Board, LINE};
use crate::sys::spin::Odds;

pub const BRIEF_TASK: Duration = Duration::from_micros(20);
pub const NAP: Duration = Duration::from_millis(1);
const STRANDED: Duration = Duration::from_millis(20);
/// A worker may be frozen halfway through ringing the bell, and then no other rings it.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const SPIN: Duration = Duration::from_micros(50);
/// This many results at once show that the consumer is behind.
const PILE_OF_RESULTS: usize = 16;
const MOST_LINES_AHEAD: u64 = 8;
/// A few microseconds.
const MOST_PAUSES: usize = 256;

pub fn tasks_are_brief(board: &Board) -> bool {
    board.notices().brief.load(Relaxed) != 0
}

/// Tells workers how many results the consumer has just found waiting.
#[inline]
pub fn note_results_found(board: &Board, count: usize) {
    let (word, unhurried) = (&board.notices().unhurried, u32::from(count >= PILE_OF_RESULTS));
    if word.load(Relaxed) != unhurried {
        word.store(unhurried, Relaxed);
    }
}

/// A worker close on the heels of a busy consumer takes the ring's cache line from it for every
/// task. This lets the consumer get ahead, and returns the ticket up to which it has finished.
#[inline]
pub fn fall_behind(board: &Board, cursor: u64) -> u64 {
    const IN_A_LINE: u64 = (LINE / size_of::<u64>()) as u64;
    if board.notices().unhurried.load(Relaxed) == 0 || !tasks_are_brief(board) {
        return cursor;
    }
    let finished = || {
        let ends = (1..=MOST_LINES_AHEAD).map(|line| (cursor / IN_A_LINE + line) * IN_A_LINE);
        ends.take_while(|end| board.ring().has_news(end - 1)).last()
    };
    if !board.ring().has_news(cursor + 4 * IN_A_LINE) {
        (0..board.shape().slots().min(MOST_PAUSES)).for_each(|_| std::hint::spin_loop());
    }
    finished().unwrap_or(cursor + IN_A_LINE)
}

pub fn workers_may_nap(board: &Board) -> bool {
    tasks_are_brief(board) || board.notices().unhurried.load(Relaxed) != 0
}

fn awake_workers(board: &Board) -> usize {
    board.shape().workers.saturating_sub(board.asleep().count() + board.napping().count())
}

/// Whether the owner and every worker that is awake can each have a CPU.
pub fn cpus_suffice(board: &Board) -> bool {
    awake_workers(board) < board.shape().cpus
}

/// Ends as many naps as there are spare CPUs, and one if no worker is awake.
pub fn rouse_nappers(board: &Board) {
    let room = board.shape().cpus.saturating_sub(1).max(1).saturating_sub(awake_workers(board));
    if room > 0 {
        board.napping().wake(room);
    }
}

/// Sleeps on the bell. A worker that is frozen, in a debugger say, takes a wake-up and not its task,
/// so if tasks go on waiting beside sleeping workers, this wakes another.
pub fn await_bell(board: &Board, seen: u32, deadline: Deadline) {
    let stranded = || board.asleep().count() > 0 && board.ring().has_waiting();
    let until = deadline.min(Deadline::after(if stranded() { STRANDED } else { LONGEST_SLEEP }));
    board.bell().wait(seen, until.remaining());
    if until.expired() && stranded() {
        board.asleep().wake(1);
    }
}

pub fn wake_everyone(board: &Board) {
    board.asleep().wake(usize::MAX);
    board.napping().wake(usize::MAX);
    board.bell().ring();
}

#[derive(Clone, Copy, Default)]
pub struct Spinner(Odds);

impl Spinner {
    pub fn spin<T>(&mut self, board: &Board, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if !self.0.should_try() {
            return None;
        }
        // Each look takes a cache line from the other side, and a deep pool can afford fewer looks.
        let pauses = (board.shape().slots() / 4).clamp(4, 64);
        let mut started = None;
        loop {
            (0..pauses).for_each(|_| std::hint::spin_loop());
            if let Some(found) = look() {
                self.0.note_stream(true);
                return Some(found);
            }
            if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
                self.0.note_stream(false);
                return None;
            }
        }
    }
}
