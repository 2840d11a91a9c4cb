//! Calls that every rank of the job, or of a subgroup, makes together.

use bytes::Bytes;

use super::Store;
use super::handle::Membership;
use crate::net::codec::{Reader, Writer};
use crate::process::activity::{BuiltIn, waiting_for_others};
use crate::store::census::{ENTRY_LEN, Entry, Summary};
use crate::store::describe::quoted;
use crate::store::limits::{HIGHEST_MAX_VALUE, within};
use crate::store::request::{Collective, Reply, Request};
use crate::sys::allocate;
use crate::{Deadline, Kind, Result, bail};

impl Store {
    pub(super) fn arrive(
        &self,
        name: &[u8],
        collective: Collective,
        data: &[u8],
        deadline: Deadline,
    ) -> Result<Reply> {
        let Membership { group, size, .. } = self.membership();
        let title = || format!("{} {}", collective.name(), quoted(name));
        if size == 0 {
            bail!(Invalid, "{} needs a rank, and this client connected with world_size 0", title());
        }
        if let Collective::Broadcast { root, .. } = collective
            && root >= size
        {
            bail!(Invalid, "{}: root {root} is not below the world size, {size}", title());
        }
        let _waiting = match collective {
            Collective::Vote(_) => waiting_for_others(BuiltIn::Vote, &[b"vote"]),
            _ => {
                let title = [collective.name().as_bytes(), b" \"", name, b"\""];
                waiting_for_others(BuiltIn::Collective, &title)
            }
        };
        self.call(&Request::Arrive { group, name: &self.whole(name), collective, data }, deadline)
    }

    pub fn barrier(&self, name: impl AsRef<[u8]>, deadline: Deadline) -> Result<()> {
        self.arrive(name.as_ref(), Collective::Barrier, &[], deadline).map(drop)
    }

    /// Fills `data` with the root's. It is left alone on failure.
    pub fn broadcast(
        &self,
        name: impl AsRef<[u8]>,
        root: u32,
        data: &mut [u8],
        deadline: Deadline,
    ) -> Result<()> {
        let collective = Collective::Broadcast { root, len: data.len() as u64 };
        if root == self.rank() {
            return self.arrive(name.as_ref(), collective, data, deadline).map(drop);
        }
        let value = self.arrive(name.as_ref(), collective, &[], deadline)?.into_value()?;
        if value.len() != data.len() {
            return Err(Reply::unexpected());
        }
        data.copy_from_slice(&value);
        Ok(())
    }

    /// Every rank's bytes, joined in rank order. All must bring the same length.
    pub fn allgather(
        &self,
        name: impl AsRef<[u8]>,
        mine: &[u8],
        deadline: Deadline,
    ) -> Result<Bytes> {
        let collective = Collective::Allgather { len: mine.len() as u64 };
        let all = self.arrive(name.as_ref(), collective, mine, deadline)?.into_value()?;
        let expected = mine.len().checked_mul(self.world_size() as usize);
        if Some(all.len()) == expected { Ok(all) } else { Err(Reply::unexpected()) }
    }

    /// Every rank's bytes, of any lengths, in rank order.
    pub fn allgatherv(
        &self,
        name: impl AsRef<[u8]>,
        mine: &[u8],
        deadline: Deadline,
    ) -> Result<Vec<Bytes>> {
        within("the value", mine.len(), HIGHEST_MAX_VALUE)?;
        let mut framed = allocate::with_capacity(size_of::<u32>() + mine.len())?;
        framed.blob(mine);
        let all =
            self.arrive(name.as_ref(), Collective::Allgatherv, &framed, deadline)?.into_value()?;
        let mut parts = Reader(&all);
        (0..self.world_size()).map(|_| parts.blob().map(|part| all.slice_ref(part))).collect()
    }

    /// Where this rank stands among all that bring their entries.
    pub fn census(
        &self,
        name: impl AsRef<[u8]>,
        own: Entry,
        deadline: Deadline,
    ) -> Result<Summary> {
        let (name, own) = (name.as_ref(), own.encode());
        if self.backend().is_native() {
            match self.arrive(name, Collective::Census, &own, deadline) {
                Err(error) if error.kind == Kind::Unsupported => {}
                outcome => return Summary::decode(&outcome?.into_value()?),
            }
        }
        let all = self.allgather(name, &own, deadline)?;
        let entries = all.chunks(ENTRY_LEN).map(Entry::decode).collect::<Result<Vec<_>>>()?;
        Summary::of_each(&entries).nth(self.rank() as usize).ok_or_else(Reply::unexpected)
    }

    /// Ranks that give the same colour form a subgroup, ordered by key and then by their rank here.
    /// A rank with no colour gets `None`. A subgroup has keys of its own, which end with it.
    pub fn split(
        &self,
        name: impl AsRef<[u8]>,
        color: Option<u32>,
        key: i32,
        deadline: Deadline,
    ) -> Result<Option<Self>> {
        match self.arrive(name.as_ref(), Collective::Split { color, key }, &[], deadline)? {
            Reply::Done if color.is_none() => Ok(None),
            Reply::Group { id, rank, size } => {
                Ok(Some(self.subgroup(Membership { group: id, rank, size })))
            }
            _ => Err(Reply::unexpected()),
        }
    }
}
