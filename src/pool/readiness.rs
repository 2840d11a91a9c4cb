//! Keeps a pool's descriptor readable just while a wait would have something to give.

use super::engine::{Engine, Locked, Step, Waiter};
use super::queue::TaskQueue;
use super::shm::sleep::WORKER_IDLE;

/// Stands in for a waiting consumer, so that workers need know nothing of the descriptor.
pub fn keep_current(engine: &Engine<TaskQueue>) {
    let _ = engine.block::<()>(Waiter::Watcher, None, |locked| {
        locked.queue.collect(&mut locked.in_flight);
        update(engine, locked);
        Ok(Step::Await(match locked.queue.ready {
            0 => locked.queue.next_ticket(&locked.in_flight),
            _ => WORKER_IDLE,
        }))
    });
    engine.with(|locked| update(engine, locked));
}

#[inline(always)]
pub fn update(engine: &Engine<TaskQueue>, locked: &mut Locked<TaskQueue>) {
    if locked.queue.readiness.is_some() {
        set_or_clear(engine, locked);
    }
}

fn set_or_clear(
    engine: &Engine<TaskQueue>,
    Locked { queue, in_flight, closed, .. }: &mut Locked<TaskQueue>,
) {
    let readable = *closed
        || queue.ready > 0
        || engine.workers.shared.failure().is_some()
        || (engine.workers.is_inline() && in_flight.queued() > 0)
        || (queue.outstanding > 0 && queue.room() == 0 && !queue.release_elsewhere);
    if let Some((event, was_readable)) = &mut queue.readiness
        && std::mem::replace(was_readable, readable) != readable
    {
        match readable {
            true => event.set(),
            false => _ = event.clear(),
        }
    }
}
