//! The allreduce. Where the server cannot reduce, it gathers, and each rank does the arithmetic.

use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;

use super::Store;
use crate::store::reduce::{Operation, Reduction, Type};
use crate::store::request::{Collective, Reply};
use crate::store::wording::{self, named};
use crate::{Deadline, Kind, Result, bail};

impl Store {
    /// Combines every rank's array, element by element.
    pub fn allreduce(
        &self,
        name: impl AsRef<[u8]>,
        reduction: Reduction,
        mine: &[u8],
        deadline: Deadline,
    ) -> Result<Bytes> {
        let (name, len) = (name.as_ref(), reduction.array_len());
        if mine.len() != len {
            bail!(Invalid, "the array has {} bytes, and a {reduction} takes {len}", mine.len());
        }
        // Remembered, so that a call that is repeated after a stall resumes the same collective.
        if self.server_is_first_release().load(SeqCst) {
            return self.allreduce_by_allgather(name, reduction, mine, deadline);
        }
        let (is_native, size) = (self.backend().is_native(), self.world_size() as usize);
        let outcome = self.arrive(name, Collective::Allreduce(reduction), mine, deadline);
        match outcome.and_then(Reply::into_value) {
            Ok(result) if is_native && result.len() == len => Ok(result),
            Ok(all) if !is_native && all.len() == len * size => self
                .finish_here(name, reduction.of((0..size).map(|rank| &all[rank * len..][..len]))),
            Ok(_) => Err(Reply::unexpected()),
            Err(error) if is_native && error.kind == Kind::Unsupported => {
                self.server_is_first_release().store(true, SeqCst);
                self.allreduce_by_allgather(name, reduction, mine, deadline)
            }
            Err(error) => Err(error),
        }
    }

    /// The first release's server compares only lengths, so each array has its terms before it.
    fn allreduce_by_allgather(
        &self,
        name: &[u8],
        reduction: Reduction,
        mine: &[u8],
        deadline: Deadline,
    ) -> Result<Bytes> {
        reduction.check()?;
        let terms = [reduction.operation as u8, reduction.element as u8];
        let all = self.allgather(name, &[&terms, mine].concat(), deadline).map_err(|error| {
            error
                .context(format_args!("{}, sent as an allgather", Collective::Allreduce(reduction)))
        })?;
        let parts = all.chunks(terms.len() + mine.len());
        let call = |part: &[u8]| match (Operation::from_repr(part[0]), Type::from_repr(part[1])) {
            (Some(operation), Some(element)) => {
                let count = (mine.len() / element.size()) as u32;
                Collective::Allreduce(Reduction { operation, element, count })
            }
            _ => Collective::Allgather { len: part.len() as u64 },
        };
        let first = call(&all[..terms.len() + mine.len()]);
        let outcome = match parts.clone().map(call).enumerate().find(|&(_, call)| call != first) {
            Some((rank, theirs)) => {
                Err(Kind::Invalid.error(wording::mismatch(0, first, rank, theirs)))
            }
            None => reduction.of(parts.map(|part| &part[terms.len()..])),
        };
        self.finish_here(name, outcome)
    }

    /// Words an error as if the server had sent it.
    fn finish_here(&self, name: &[u8], outcome: Result<Vec<u8>>) -> Result<Bytes> {
        outcome.map(Bytes::from).map_err(|why| why.context(named("allreduce", &self.whole(name))))
    }
}
