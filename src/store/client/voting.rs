//! Votes, and the end of a generation's store.

use std::sync::atomic::Ordering::SeqCst;

use super::Store;
use crate::net::codec::Reader;
use crate::store::request::{Collective, REVOKED, Reply};
use crate::store::vote::{BALLOT_LEN, Ballot, Decision, ROUND};
use crate::store::{Interest, wording};
use crate::{Deadline, Kind, Result};

impl Store {
    pub fn vote(&self, ballot: Ballot, deadline: Deadline) -> Result<Decision> {
        if self.backend().is_native() && !self.server_is_first_release().load(SeqCst) {
            match self.arrive(ROUND, Collective::Vote(ballot), &[], deadline) {
                Ok(Reply::Done) => return Ok(Decision::COMMIT),
                Err(error) if error.kind == Kind::Unsupported => {
                    self.server_is_first_release().store(true, SeqCst)
                }
                outcome => return Ok(Decision::from_bits(outcome?.into_number()? as u32)),
            }
        }
        let all = self.allgather(ROUND, ballot.put(&mut Vec::new()), deadline)?;
        Decision::count(all.chunks(BALLOT_LEN).flat_map(|it| Ballot::take(&mut Reader(it))))
    }

    /// Fails every member's waits and collectives as an abort does, but the job goes on. True if this
    /// rank is the first to have stopped them.
    pub fn revoke(&self, deadline: Deadline) -> Result<bool> {
        if !self.events_so_far(Interest::Losses)?.is_empty() {
            return Ok(false);
        }
        self.abort(REVOKED, &wording::revocation(), deadline)?;
        Ok(self
            .events_so_far(Interest::Losses)?
            .first()
            .is_some_and(|it| it.rank == Some(self.rank())))
    }
}
