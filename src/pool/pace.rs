//! When to spin, nap or sleep.
//!
//! A wake-up costs more than a brief task does. So while tasks are brief, idle threads nap: they
//! wake by a timer, and nobody pays to wake them unless nothing else would make progress. A nap
//! bounds the delay if the next task turns out to be long. Workers also nap while results pile up.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::shm::control::{CACHE_LINE, Control};
use super::shm::sleep::WORKER_IDLE;
use crate::Deadline;
use crate::sys::spin::{Pause, Policy, Spinner, Traffic};

const BRIEF_TASK: Duration = Duration::from_micros(20);
/// A wake-up for each batch adds little to batches that take one worker longer than this.
const QUICK_BATCH: Duration = Duration::from_micros(250);
pub const NAP: Duration = Duration::from_millis(1);
/// Longer than the kernel's tick, since setting a nearer timer costs half of what the nap saves.
const NAP_FOR_BATCHES: Duration = Duration::from_millis(5);
const STRANDED: Duration = Duration::from_millis(20);
/// A worker may be frozen halfway through waking the owner, and then no other does.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const SPIN: Duration = Duration::from_micros(50);
/// This many results at once show that the consumer is behind.
const PILE_OF_RESULTS: usize = 16;
const MOST_LINES_AHEAD: u64 = 8;
/// A few microseconds.
const MOST_PAUSES: usize = 256;

/// What takes less time than a wake-up. The discriminants pass between processes.
#[derive(strum::FromRepr)]
#[repr(u32)]
enum Brief {
    Nothing = 0,
    /// All that the consumer takes at once: a pool's task, or a loader's batch.
    Buffers = 1,
    /// Only the samples of a loader's quick batches.
    Samples = 2,
}

fn brief(control: &Control) -> Brief {
    Brief::from_repr(control.flags().brief.load(Relaxed)).unwrap_or(Brief::Nothing)
}

/// Tells everyone how long a worker has just taken for some tasks.
pub fn note_time_spent(control: &Control, nanos: u64, tasks: u64) {
    let takes_under = |count: usize, limit: Duration| {
        nanos.saturating_mul(count as u64) < tasks * limit.as_nanos() as u64
    };
    let brief = match control.shape.group {
        group if takes_under(group, BRIEF_TASK) => Brief::Buffers,
        group if takes_under(1, BRIEF_TASK) && takes_under(group, QUICK_BATCH) => Brief::Samples,
        _ => Brief::Nothing,
    } as u32;
    if control.flags().brief.load(Relaxed) != brief {
        control.flags().brief.store(brief, Relaxed);
    }
}

fn tasks_are_brief(control: &Control) -> bool {
    matches!(brief(control), Brief::Buffers)
}

/// If a consumer that needs `ticket` should nap first: the ticket and the time that end the nap.
pub fn consumer_nap(
    control: &Control,
    ticket: u64,
    newest_ticket: impl FnOnce() -> u64,
) -> Option<(u64, Deadline)> {
    match brief(control) {
        Brief::Buffers => Some((WORKER_IDLE, Deadline::after(NAP))),
        // It takes a worker's CPU, so it comes for up to three batches, while they still have one.
        Brief::Samples if !cpus_suffice(control) => {
            let batch = control.shape.group as u64;
            let later = newest_ticket().saturating_sub(batch).min(ticket.saturating_add(2 * batch));
            (later > ticket).then(|| (later, Deadline::after(NAP_FOR_BATCHES)))
        }
        Brief::Samples | Brief::Nothing => None,
    }
}

/// Tells workers how many results the consumer has just found waiting.
#[inline]
pub fn note_results_found(control: &Control, count: usize) {
    let (word, unhurried) = (&control.flags().unhurried, u32::from(count >= PILE_OF_RESULTS));
    if word.load(Relaxed) != unhurried {
        word.store(unhurried, Relaxed);
    }
}

/// A worker close on the heels of a busy consumer takes the ring's cache line from it for every
/// task. This lets the consumer get ahead, and returns the ticket up to which it has finished.
#[inline]
pub fn fall_behind(control: &Control, cursor: u64) -> u64 {
    const IN_A_LINE: u64 = (CACHE_LINE / size_of::<u64>()) as u64;
    if control.flags().unhurried.load(Relaxed) == 0 || !tasks_are_brief(control) {
        return cursor;
    }
    let finished = || {
        let ends = (1..=MOST_LINES_AHEAD).map(|line| (cursor / IN_A_LINE + line) * IN_A_LINE);
        ends.take_while(|end| control.ring().has_news(end - 1)).last()
    };
    if !control.ring().has_news(cursor + 4 * IN_A_LINE) {
        (0..control.shape.slots().min(MOST_PAUSES)).for_each(|_| std::hint::spin_loop());
    }
    finished().unwrap_or(cursor + IN_A_LINE)
}

pub fn workers_may_nap(control: &Control) -> bool {
    tasks_are_brief(control) || control.flags().unhurried.load(Relaxed) != 0
}

fn awake_workers(control: &Control) -> usize {
    control.shape.workers.saturating_sub(control.asleep().count() + control.napping().count())
}

/// Whether the owner and every worker that is awake can each have a CPU.
pub fn cpus_suffice(control: &Control) -> bool {
    awake_workers(control) < control.shape.cpus
}

/// Ends as many naps as there are spare CPUs, and one if no worker is awake.
pub fn end_naps(control: &Control) {
    let room = control.shape.cpus.saturating_sub(1).max(1).saturating_sub(awake_workers(control));
    if room > 0 {
        control.napping().wake(room);
    }
}

/// The owner's sleep. A worker that is frozen, in a debugger say, takes a wake-up and not its task,
/// so if tasks go on waiting beside sleeping workers, this wakes another.
pub fn owner_sleeps(control: &Control, seen: u32, deadline: Deadline) {
    let stranded = || control.asleep().count() > 0 && control.ring().has_waiting();
    let until = deadline.min(Deadline::after(if stranded() { STRANDED } else { LONGEST_SLEEP }));
    control.owner_waker().wait(seen, until);
    if until.expired() && stranded() {
        control.asleep().wake(1);
    }
}

pub fn wake_everyone(control: &Control) {
    control.asleep().wake(usize::MAX);
    control.napping().wake(usize::MAX);
    control.owner_waker().wake_all();
}

#[inline]
pub fn spin<T>(spinner: &Spinner, control: &Control, look: impl FnMut() -> Option<T>) -> Option<T> {
    // Each look takes a cache line from the other side, and a deep pool can afford fewer looks.
    let pause = Pause::Hints((control.shape.slots() / 4).clamp(4, 64) as u32);
    spinner.spin(Policy { traffic: Traffic::Stream, pause, window: SPIN }, look)
}
