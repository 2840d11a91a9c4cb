//! One rank's way through a round.
//!
//! That takes several requests, and cut short between two of them, it would leave the round's count
//! wrong for every rank. So a thread of its own sees it through, even after the call has timed out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Torch;
use super::round::Round;
use crate::net::stream::cancelled;
use crate::store::client::backend::{Call, GRACE};
use crate::store::client::interrupt::Interrupts;
use crate::store::client::unconfirmed;
use crate::store::request::{Collective, Reply, WHOLE_JOB};
use crate::{Deadline, Error, Kind, Result, bail, sys};

impl Torch {
    pub(super) fn arrive(
        self: &Arc<Self>,
        name: &[u8],
        collective: Collective,
        data: &[u8],
        call: Call<'_>,
    ) -> Result<Reply> {
        if let Collective::Split { .. } = collective {
            bail!(Unsupported, "PyTorch's store has no subgroups");
        }
        if let Some(error) = self.out_of_step.get() {
            return Err(error.clone());
        }
        let (data, deadline) = (sys::allocate::copy(data)?, call.deadline);
        let (name, closed) = ((WHOLE_JOB, name.to_vec()), Arc::new(AtomicBool::new(false)));
        let pending = call.unconfirmed.add(name.clone(), collective, true)?;
        let (torch, own_name, gave_up) = (self.clone(), name.1.clone(), closed.clone());
        let started = sys::thread::spawn("pcoord-round", move || {
            let closed = || gave_up.load(Ordering::SeqCst);
            pending.settle(torch.take_part(&own_name, collective, &data, &closed, deadline));
        });
        let is_closed = || call.is_closed() || self.interrupts.is_shut_down();
        let limit = deadline.at_least(Duration::ZERO).extended(2 * GRACE);
        call.unconfirmed.wait(&name, limit, is_closed);
        if is_closed() {
            // The process may end once the call returns, so the withdrawal gets its time first.
            closed.store(true, Ordering::SeqCst);
            self.interrupts.wake();
            call.unconfirmed.wait(&name, Deadline::after(2 * GRACE), || false);
        }
        let outcome = call.unconfirmed.take(&name);
        started?;
        outcome.unwrap_or_else(|| match is_closed() {
            true => Err(cancelled()),
            false => {
                Err(unconfirmed::no_answer(format_args!("PyTorch's store at {}", self.address)))
            }
        })
    }

    /// For a server that has been silent for too long, or has gone, in the middle of a round.
    fn lose_count(&self, error: Error) -> Error {
        let why = format!("this rank's arrival may or may not count: {error}");
        let lasting = self.out_of_step.get_or_init(|| Kind::PeerLost.error(why));
        if error.kind == Kind::Closed { error } else { lasting.clone() }
    }

    fn take_part(
        &self,
        name: &[u8],
        collective: Collective,
        data: &[u8],
        closed: &dyn Fn() -> bool,
        deadline: Deadline,
    ) -> Result<Reply> {
        let (patience, lose_count) = (self.patience, |error| self.lose_count(error));
        // Before the arrival or after the round, a timeout must not pass for a withdrawal.
        let stalled =
            |error: Error| if error.kind == Kind::Timeout { lose_count(error) } else { error };
        let caller = &self.interrupts.begin(Some(closed))?;
        let round = self.with_connection(caller, deadline, patience, |exchange| {
            Round::find(exchange, name, (self.rank, self.world_size), collective)
        });
        let round = round.map_err(stalled)?;
        self.with_connection(caller, deadline, patience, |exchange| {
            caller.to_the_end(|| round.arrive(exchange, data))
        })
        .map_err(lose_count)?;
        let waited =
            self.with_connection(caller, deadline, patience, |exchange| round.wait(exchange));
        if !matches!(waited, Ok(true)) {
            // A shutdown ends the wait, but must not keep the arrival from being taken back.
            let undisturbed = Interrupts::default();
            let (steady, now) = (&undisturbed.begin(None)?, Deadline::after(Duration::ZERO));
            let grace = if self.interrupts.is_shut_down() { GRACE } else { patience };
            let awaited =
                self.with_connection(steady, now, grace, |exchange| round.withdraw(exchange));
            let awaited =
                awaited.map_err(|error| lose_count(waited.clone().err().unwrap_or(error)))?;
            if awaited > 0 {
                waited?;
                return self.with_connection(caller, now, GRACE, |exchange| {
                    round.timed_out(exchange, awaited)
                })?;
            }
        }
        self.with_connection(caller, deadline, patience, |exchange| round.collect(exchange))
            .map_err(stalled)?
    }
}
