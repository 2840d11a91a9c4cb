//! Reads any range of a restored checkpoint: from this node's memory, another's, or the disk.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::checkpoint::disk::manifest;
use crate::checkpoint::questions::{Found, Request, SILENCE, Source, Transfer, call, decode};
use crate::checkpoint::save::{Key, SaveId};
use crate::error::Doing;
use crate::net::Backoff;
use crate::net::stream::Blocking;
use crate::store::limits::GRACE;
use crate::sys::allocate;
use crate::sys::sync::Mutex;
use crate::text::quoted_path;
use crate::{Deadline, Kind, Result, bail};

/// Another node that cannot be called for this long is not merely busy.
const TIME_TO_REACH: Duration = Duration::from_secs(30);

pub struct Restored {
    found: Found,
    /// Where each part starts, and where the last ends.
    pub offsets: Vec<u64>,
    latest: Mutex<Option<Latest>>,
}

/// The part that was read last. In a later generation its buffer may hold another.
#[derive(Clone)]
struct Latest {
    rank_and_generation: (u32, u64),
    /// If this node has it.
    file: Option<Arc<File>>,
}

impl Restored {
    pub(super) fn from_file(file: File) -> Result<Self> {
        let mut text = allocate::zeroed(file.metadata().doing("sizing an answer")?.len() as usize)?;
        file.read_exact_at(&mut text, 0).doing("reading an answer")?;
        let (found, mut end): (Found, u64) = (decode(&text)?, 0);
        let ends = found.parts.iter().map(|(len, _)| {
            end = end.saturating_add(*len);
            end
        });
        Ok(Self { offsets: [0].into_iter().chain(ends).collect(), found, latest: Mutex::default() })
    }

    pub fn step(&self) -> u64 {
        self.found.step
    }

    pub fn size(&self) -> u64 {
        self.offsets[self.found.parts.len()]
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.found.source, Source::Disk(_))
    }

    /// Why newer checkpoints were passed over.
    pub fn damage(&self) -> Option<String> {
        Some(self.found.damage.join("; ")).filter(|text| !text.is_empty())
    }

    pub(super) fn read(
        &self,
        session: &Session,
        key: &Key,
        mut offset: u64,
        mut into: &mut [u8],
        deadline: Deadline,
    ) -> Result<()> {
        let (len, size) = (into.len(), self.size());
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            bail!(Invalid, "{len} bytes at offset {offset} go beyond its {size} bytes");
        }
        while !into.is_empty() {
            let rank = self.offsets.partition_point(|start| *start <= offset) - 1;
            let len = (self.offsets[rank + 1] - offset).min(into.len() as u64);
            let (piece, rest) = into.split_at_mut(len as usize);
            self.read_part(session, key, rank as u32, offset - self.offsets[rank], piece, deadline)
                .map_err(|error| error.context(format_args!("reading rank {rank}'s part")))?;
            (offset, into) = (offset + len, rest);
        }
        Ok(())
    }

    fn read_part(
        &self,
        session: &Session,
        key: &Key,
        rank: u32,
        offset: u64,
        into: &mut [u8],
        deadline: Deadline,
    ) -> Result<()> {
        let location = self.found.parts[rank as usize].1;
        let rank_and_generation = (rank, session.generation.lineage.generation);
        let latest =
            self.latest.lock().clone().filter(|it| it.rank_and_generation == rank_and_generation);
        let file = match (latest, &self.found.source) {
            (Some(latest), _) => latest.file,
            (None, Source::Disk(folder)) => {
                let path = Path::new(folder).join(manifest::part_name(rank, location));
                let opened =
                    manifest::open(&path).map_err(|it| it.context(quoted_path(Path::new(folder))));
                Some(Arc::new(opened?.0))
            }
            (None, Source::Memory(save, _)) => {
                match session.ask(key, Request::Part { id: save.id, rank }, None, deadline) {
                    Err(error) if error.kind == Kind::NotFound => None,
                    answered => answered?.file.map(Arc::new),
                }
            }
        };
        *self.latest.lock() = Some(Latest { rank_and_generation, file: file.clone() });
        match (file, &self.found.source) {
            (Some(file), _) => file.read_exact_at(into, offset).map_err(|cause| {
                manifest::unreadable(Path::new(&manifest::part_name(rank, location)), cause)
            }),
            (None, Source::Memory(save, addresses)) => match addresses.get(location as usize) {
                Some(address) if !address.is_empty() => {
                    Fetch { session, key, address, id: save.id, rank }.fill(offset, into, deadline)
                }
                _ => bail!(NotFound, "it is no longer in memory"),
            },
            (None, Source::Disk(_)) => bail!(Internal, "its file is not open"),
        }
    }
}

/// From another node's holder.
struct Fetch<'a> {
    session: &'a Session,
    key: &'a Key,
    address: &'a str,
    id: SaveId,
    rank: u32,
}

impl Fetch<'_> {
    fn fill(&self, offset: u64, into: &mut [u8], deadline: Deadline) -> Result<()> {
        let (end, deadline) = (&self.session.end, deadline.at_least(GRACE));
        let (mut filled, mut backoff, mut limit) =
            (0, Backoff::default(), Deadline::after(TIME_TO_REACH));
        loop {
            let before = filled;
            let Err(error) = self.resume(offset, into, &mut filled, deadline) else {
                return Ok(());
            };
            if filled > before || error.kind == Kind::Cancelled {
                limit = Deadline::after(TIME_TO_REACH);
            }
            let why = format!("the node at {}: {error}", self.address);
            match end.why.get() {
                Some(why) => return Err(why.clone()),
                None if matches!(error.kind, Kind::NotFound | Kind::Invalid | Kind::Protocol) => {
                    return Err(error.kind.error(why));
                }
                None if deadline.expired() => bail!(Timeout, "timed out: {why}"),
                None if limit.expired() => bail!(Unreachable, "{why}; is that port open?"),
                None => _ = backoff.pause(deadline, Some(end.event.as_fd())),
            }
        }
    }

    fn resume(
        &self,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        deadline: Deadline,
    ) -> Result<()> {
        let Self { session, key, address, id, rank } = *self;
        let (offset, len) = (offset + *filled as u64, (into.len() - *filled) as u64);
        let transfer = Transfer::Fetch { key: key.clone(), id, rank, offset, len };
        let (cancel, within) =
            (session.end.event.as_fd(), |time| deadline.min(Deadline::after(time)));
        let socket =
            call(address, session.token.clone(), &transfer, within(TIME_TO_REACH), cancel)?;
        while *filled < into.len() {
            let link = Blocking {
                socket: socket.as_fd(),
                deadline: within(SILENCE),
                cancel: Some(cancel),
            };
            *filled += link.recv_some(&mut into[*filled..])?;
        }
        Ok(())
    }
}
