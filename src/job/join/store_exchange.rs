//! Passing a value from rank 0 to the others through a store that may hold earlier runs' keys.
//!
//! Each rank draws a ticket from a counter, and rank 0 answers each ticket under its own key. A new
//! ticket's key has never been written, so no rank can read an earlier run's answer, and the ranks
//! need not agree on how many runs there have been.

use std::sync::Arc;
use std::time::Duration;

use crate::net::Backoff;
use crate::store::Store;
use crate::sys::event::Event;
use crate::sys::thread::Thread;
use crate::{Deadline, Kind, Result, bail, sys};

const TICKETS: &str = "tickets";
const ANSWERED: &str = "answered";
/// Rank 0 looks for tickets at least this often, and only until the job has formed.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const TIME_FOR_A_CALL: Duration = Duration::from_secs(10);
const ANSWERS_IN_A_CALL: i64 = 256;

fn answer_key(ticket: i64) -> String {
    format!("answer/{ticket}")
}

#[derive(Clone)]
pub struct StoreExchange {
    keys: Store,
    /// A view ends with the handle that it was made from.
    _connection: Store,
}

impl StoreExchange {
    pub fn new(store: Store, identity: &str) -> Result<Self> {
        // The length keeps one exchange's keys from being a prefix of another's.
        let keys = store.view(format!("pcoord/lobby/1/{}/{identity}/", identity.len()))?;
        Ok(Self { keys, _connection: store })
    }

    pub fn ask(&self, deadline: Deadline) -> Result<String> {
        let key = answer_key(self.keys.add(TICKETS, 1, deadline)?);
        match self.keys.get(&key, deadline) {
            Err(error) if error.kind == Kind::Timeout => bail!(
                Timeout,
                "rank 0 has not called pcoord_job_join, or its job has formed without this process"
            ),
            answer => {
                let answer = String::from_utf8_lossy(&answer?).into_owned();
                self.keys.delete(&key, deadline)?;
                Ok(answer)
            }
        }
    }

    /// Gives `answer` to every rank that asks, until the result is dropped. If it can no longer,
    /// it aborts `job`, whose members would otherwise wait for ranks that cannot come.
    pub fn answer(self, answer: String, job: Store) -> Result<Answering> {
        let stop = Arc::new(Event::new()?);
        let stopped = Arc::clone(&stop);
        let thread = sys::thread::spawn("pcoord-answers", move || {
            while let Err(error) = self.answer_until(answer.as_bytes(), &stopped) {
                if stopped.wait(Deadline::after(Duration::ZERO)) {
                    break;
                }
                // A stalled store may recover, and every call made here is safe to repeat.
                if error.kind != Kind::Timeout {
                    let why = format!("it can no longer tell the other ranks of the job: {error}");
                    let _ = job.abort(1, &why, Deadline::after(TIME_FOR_A_CALL));
                    break;
                }
            }
        })?;
        Ok(Answering { stop, thread: Some(thread) })
    }

    fn answer_until(&self, answer: &[u8], stop: &Event) -> Result<()> {
        let soon = || Deadline::after(TIME_FOR_A_CALL);
        let mut answered = self.keys.add(ANSWERED, 0, soon())?;
        let mut backoff = Backoff::default();
        let mut pause = Duration::ZERO;
        while !stop.wait(Deadline::after(pause)) {
            let drawn = self.keys.add(TICKETS, 0, soon())?;
            pause = backoff.next_pause().min(LONGEST_PAUSE);
            if drawn > answered {
                let last = drawn.min(answered.saturating_add(ANSWERS_IN_A_CALL));
                let mut pairs: Vec<_> =
                    (answered + 1..=last).map(|it| (answer_key(it), answer)).collect();
                let count = last.to_string();
                pairs.push((ANSWERED.into(), count.as_bytes()));
                self.keys.set_many(&pairs, soon())?;
                (answered, backoff, pause) = (last, Backoff::default(), Duration::ZERO);
            }
        }
        Ok(())
    }

    /// Only once every rank has its answer, and before any can ask again.
    pub fn clear(&self, deadline: Deadline) -> Result<()> {
        self.keys.delete_prefix("", deadline).map(drop)
    }
}

pub struct Answering {
    stop: Arc<Event>,
    thread: Option<Thread>,
}

impl Answering {
    /// Returns once no further answer can be written.
    pub fn finish(mut self) {
        self.stop.set();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

impl Drop for Answering {
    /// Does not wait, since the store may be frozen and the join is out of time.
    fn drop(&mut self) {
        self.stop.set();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Server, ServerOptions, StoreOptions};

    #[test]
    fn an_answer_left_by_an_earlier_run_is_never_read() {
        let soon = || Deadline::after(Duration::from_secs(30));
        let server = Server::start("127.0.0.1:0", ServerOptions::default()).unwrap();
        let store = Store::connect(server.address(), &StoreOptions::default(), soon()).unwrap();
        let exchange = || StoreExchange::new(store.clone(), "job").unwrap();

        let killed_rank = exchange().keys.add(TICKETS, 1, soon()).unwrap();
        let earlier = exchange().answer("old".into(), store.clone()).unwrap();
        assert_eq!(exchange().keys.get(answer_key(killed_rank), soon()).unwrap(), "old");
        earlier.finish();

        let error = exchange().ask(Deadline::after(Duration::from_secs(1))).unwrap_err();
        assert!(error.kind == Kind::Timeout && error.message.contains("rank 0"), "{error}");
        let later = exchange().answer("new".into(), store.clone()).unwrap();
        assert_eq!(exchange().ask(soon()).unwrap(), "new");
        later.finish();
        exchange().clear(soon()).unwrap();
        assert!(store.list("", soon()).unwrap().is_empty());
    }

    #[test]
    fn an_exchange_that_is_lost_ends_the_wait_for_members() {
        let soon = || Deadline::after(Duration::from_secs(30));
        let start = || Server::start("127.0.0.1:0", ServerOptions::default()).unwrap();
        let (agent, server) = (start(), start());
        let keys = Store::connect(agent.address(), &StoreOptions::default(), soon()).unwrap();
        let member = StoreOptions { world_size: 2, ..StoreOptions::default() };
        let job = Store::connect(server.address(), &member, soon()).unwrap();
        let _answering =
            StoreExchange::new(keys, "job").unwrap().answer("x".into(), job.clone()).unwrap();
        drop(agent);
        let error = job.wait_for_members(soon()).unwrap_err();
        assert!(error.message.contains("can no longer tell"), "{error}");
    }
}
