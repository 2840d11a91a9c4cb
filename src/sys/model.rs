//! Loom's stand-ins for `sys::atomics`. Loom reports a lost wake-up as a deadlock.
//!
//! Loom takes a `SeqCst` access for `AcqRel`. To make up for that, a `SeqCst` load fences if its
//! thread's latest write was `SeqCst` too, so weakening either of the two takes the fence away. A
//! weakened load goes unseen only where another `SeqCst` load comes between it and that write.
//!
//! With `FENCES` off nothing is sequentially consistent. A protocol should then fail, which shows
//! that its model can tell.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread::JoinHandle;

use super::atomics::{Atomic, Futex};
use crate::Deadline;

#[derive(Default)]
pub struct ModelU64<const FENCES: bool> {
    word: AtomicU64,
}

#[derive(Default)]
pub struct ModelU32<const FENCES: bool> {
    word: AtomicU32,
    /// The kernel compares a futex and queues the sleeper under one lock.
    kernel: Mutex<()>,
    queue: Condvar,
}

loom::thread_local! {
    static LATEST_WRITE: Cell<Ordering> = Cell::new(Relaxed);
}

fn writing(order: Ordering) -> Ordering {
    LATEST_WRITE.with(|latest| latest.set(order));
    order
}

macro_rules! model {
    ($model:ident, $int:ty) => {
        model!($model, $int, swap fetch_add fetch_or fetch_and fetch_max);
    };
    ($model:ident, $int:ty, $($update:ident)*) => {
        impl<const FENCES: bool> Atomic<$int> for $model<FENCES> {
            fn load(&self, order: Ordering) -> $int {
                if order == SeqCst && LATEST_WRITE.with(Cell::get) == SeqCst {
                    Self::fence();
                }
                self.word.load(order)
            }
            fn store(&self, value: $int, order: Ordering) {
                self.word.store(value, writing(order));
            }
            $(fn $update(&self, value: $int, order: Ordering) -> $int {
                self.word.$update(value, writing(order))
            })*
            fn compare_exchange(
                &self, old: $int, new: $int, set: Ordering, get: Ordering,
            ) -> Result<$int, $int> {
                self.word.compare_exchange(old, new, set, get).inspect(|_| _ = writing(set))
            }
            fn fence() {
                if FENCES {
                    fence(SeqCst);
                }
            }
        }
    };
}
model!(ModelU32, u32);
model!(ModelU64, u64);

impl<const FENCES: bool> Futex for ModelU32<FENCES> {
    /// The deadline never comes, so that it hides no lost wake-up.
    fn wait(&self, expected: u32, _: Deadline) {
        let kernel = self.kernel.lock().unwrap();
        if self.word.load(Relaxed) == expected {
            drop(self.queue.wait(kernel));
        }
    }

    fn wake_all(&self) {
        let _kernel = self.kernel.lock().unwrap();
        self.queue.notify_all();
    }
}

/// Runs `scenario` on a fresh `M` in every order that has at most so many preemptions.
pub fn check<M: Default + 'static>(preemptions: usize, scenario: fn(&Rc<M>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || scenario(&Rc::default()));
}

pub fn spawn<M: 'static, T: 'static>(
    model: &Rc<M>,
    work: impl FnOnce(&M) -> T + 'static,
) -> JoinHandle<T> {
    let model = model.clone();
    loom::thread::spawn(move || work(&model))
}
