//! Work that may block for ever, as reading a process that is stuck in the kernel does.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use crate::Deadline;
use crate::sys::sync::{Condvar, Mutex};
use crate::sys::thread;

const AT_ONCE: usize = 4;
/// When no job ends for this long, those that run may be stuck, and as many more are started.
const STALL: Duration = Duration::from_millis(50);
const MOST_AT_ONCE: usize = 64;

/// Gives each job a thread of its own. Of the jobs with one key, only one runs at a time.
pub(super) struct Jobs<K>(Arc<(Mutex<HashSet<K>>, Condvar)>);

impl<K> Default for Jobs<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Copy + Eq + Hash + Send + 'static> Jobs<K> {
    /// The results in order, with `None` for a job that has not ended by the deadline.
    pub fn run<T: Send + 'static>(
        &self,
        jobs: impl IntoIterator<Item = (K, impl FnOnce() -> T + Send + 'static)>,
        deadline: Deadline,
    ) -> Vec<Option<T>> {
        let mut waiting: Vec<_> = jobs.into_iter().enumerate().collect();
        let mut results: Vec<_> = waiting.iter().map(|_| None).collect();
        let ended = Arc::new(Mutex::new(Vec::new()));
        let (mut running, mut room) = (0, AT_ONCE);
        let mut busy = self.0.0.lock();
        loop {
            for (index, result) in ended.lock().drain(..) {
                results[index] = result;
                running -= 1;
            }
            if deadline.expired() || (running == 0 && waiting.is_empty()) {
                return results;
            }
            while running < room
                && let Some(next) = waiting.iter().position(|(_, (key, _))| !busy.contains(key))
            {
                let (index, (key, job)) = waiting.remove(next);
                let (shared, ended) = (self.0.clone(), ended.clone());
                let work = move || {
                    let result = thread::catch_panic(job).ok();
                    let mut busy = shared.0.lock();
                    busy.remove(&key);
                    ended.lock().push((index, result));
                    drop(busy);
                    shared.1.notify_all();
                };
                if thread::spawn("pcoord-stacks", work).is_ok() {
                    busy.insert(key);
                    running += 1;
                }
            }
            if !deadline.min(Deadline::after(STALL)).wait(&self.0.1, &mut busy) {
                room = MOST_AT_ONCE.min(room + AT_ONCE);
            }
        }
    }
}
