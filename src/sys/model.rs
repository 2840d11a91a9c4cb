//! Loom's stand-ins for `sys::atomics`. Loom reports a lost wake-up as a deadlock.
//!
//! With `FENCES` off nothing is sequentially consistent. A protocol should then fail, which shows
//! that its model can tell.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread::JoinHandle;

use super::atomics::{Atomic, Futex, writes};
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

macro_rules! model {
    ($model:ident, $int:ty) => {
        impl<const FENCES: bool> Atomic<$int> for $model<FENCES> {
            writes!($int, word);
            /// Loom takes a `SeqCst` access for `AcqRel`. The fence makes up for that, and errs on
            /// the strong side: it also orders a weaker write before this load.
            fn load(&self, order: Ordering) -> $int {
                if order == SeqCst {
                    Self::fence();
                }
                self.word.load(order)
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
