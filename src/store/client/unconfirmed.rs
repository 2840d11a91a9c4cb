//! Rounds that this rank gave up on while the server was not answering.
//!
//! Such a round may yet finish with this rank counted in. The back end goes on listening for its
//! outcome, which the next call of the same name then takes in place of arriving again.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use crate::net::stream::cancelled;
use crate::store::limits::GRACE;
use crate::store::request::{Collective, Reply};
use crate::store::wording;
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Error, Kind, Result, bail};

/// The group, and the whole name.
pub type RoundName = (u32, Vec<u8>);

#[derive(Default)]
pub struct Unconfirmed {
    rounds: Mutex<HashMap<RoundName, Round>>,
    changed: Condvar,
}

struct Round {
    collective: Collective,
    outcome: Option<Result<Reply>>,
    /// A call is waiting for the outcome.
    attended: bool,
}

/// The back end's duty to tell how a round ended. Dropping it says that the handle has closed.
pub struct Pending {
    table: Arc<Unconfirmed>,
    name: RoundName,
    outcome: Result<Reply>,
}

pub fn no_answer(server: impl std::fmt::Display) -> Error {
    Kind::Timeout.error(format!(
        "{server} did not answer in time; this rank's arrival may still count, and the same call \
         made again learns whether it did"
    ))
}

fn in_another_thread() -> Error {
    Kind::Invalid.error(wording::in_another_thread())
}

fn was_withdrawn(outcome: &Result<Reply>) -> bool {
    outcome.as_ref().is_err_and(|error| matches!(error.kind, Kind::Timeout | Kind::Closed))
}

impl Unconfirmed {
    /// With `attended`, the caller goes on to `wait` and `take`.
    pub fn add(
        self: &Arc<Self>,
        name: RoundName,
        collective: Collective,
        attended: bool,
    ) -> Result<Pending> {
        match self.rounds.lock().entry(name.clone()) {
            Entry::Vacant(entry) => _ = entry.insert(Round { collective, outcome: None, attended }),
            Entry::Occupied(_) => return Err(in_another_thread()),
        }
        Ok(Pending { table: self.clone(), name, outcome: Err(cancelled()) })
    }

    /// What an earlier arrival in this round came to. `None` if this rank must arrive now.
    pub fn resume(
        &self,
        (group, name): (u32, &[u8]),
        collective: Collective,
        deadline: Deadline,
        is_closed: impl Fn() -> bool,
    ) -> Result<Option<Reply>> {
        let mut rounds = self.rounds.lock();
        if rounds.is_empty() {
            return Ok(None);
        }
        let name = (group, name.to_vec());
        let Some(round) = rounds.get_mut(&name) else { return Ok(None) };
        if std::mem::replace(&mut round.attended, true) {
            return Err(in_another_thread());
        }
        let earlier = round.collective;
        drop(rounds);
        self.wait(&name, deadline.at_least(GRACE), &is_closed);
        match self.take(&name) {
            None if is_closed() => Err(cancelled()),
            None => Err(no_answer("the store")),
            Some(outcome) if was_withdrawn(&outcome) => Ok(None),
            Some(Ok(_)) if earlier != collective => {
                bail!(Invalid, "this rank's earlier call, a {earlier}, succeeded after its timeout")
            }
            Some(outcome) => outcome.map(Some),
        }
    }

    /// Waits for the outcome of a round that the caller attends.
    pub fn wait(&self, name: &RoundName, deadline: Deadline, gives_up: impl Fn() -> bool) {
        let mut rounds = self.rounds.lock();
        while rounds.get(name).is_some_and(|round| round.outcome.is_none())
            && !gives_up()
            && deadline.wait(&self.changed, &mut rounds)
        {}
    }

    /// Stops attending a round, which is left for a later call if it has no outcome yet.
    pub fn take(&self, name: &RoundName) -> Option<Result<Reply>> {
        let mut rounds = self.rounds.lock();
        let round = rounds.get_mut(name)?;
        round.attended = false;
        round.outcome.as_ref()?;
        rounds.remove(name)?.outcome
    }

    /// Makes waiting calls look again at whether to give up.
    pub fn wake(&self) {
        let _between_looks = self.rounds.lock();
        self.changed.notify_all();
    }
}

impl Pending {
    pub fn settle(mut self, outcome: Result<Reply>) {
        self.outcome = outcome;
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let mut rounds = self.table.rounds.lock();
        match rounds.get_mut(&self.name) {
            Some(round) if round.attended || !was_withdrawn(&self.outcome) => {
                round.outcome = Some(std::mem::replace(&mut self.outcome, Ok(Reply::Done)));
                self.table.changed.notify_all();
            }
            _ => drop(rounds.remove(&self.name)),
        }
    }
}
