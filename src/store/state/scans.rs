//! Requests whose work grows with the store. They are served a slice at a time, with other clients'
//! requests in between.

use std::ops::Bound::{Included, Unbounded};

use super::{Action, Caller, ClientId, JobId, State};
use crate::net::codec::{Reader, Writer};
use crate::store::limits::{max_payload, within};
use crate::store::request::{Reply, is_hidden};
use crate::store::status::JobStatus;
use crate::sys::allocate;
use crate::{Kind, Result};

/// The keys, items or ranks in a slice: a few milliseconds' work.
pub(super) const SLICE: usize = 8192;
const SLICE_BYTES: usize = 8 << 20;
/// More than a listing adds to a key.
const KEY_FRAMING: usize = 16;

/// Appends a key to a listing in its client's protocol. False if the key is not for that client.
pub type KeyEncoder = fn(&[u8], &mut Vec<u8>) -> bool;

pub(super) struct Scan {
    job: JobId,
    /// Who awaits the reply, and the request's id.
    caller: Option<(ClientId, u32)>,
    work: Work,
}

pub(super) enum Work {
    List {
        keys: Cursor,
        encode: KeyEncoder,
        count: u64,
        encoded: Vec<u8>,
    },
    Delete {
        keys: Cursor,
        count: i64,
    },
    DeleteQueues {
        prefix: Vec<u8>,
    },
    /// `end` is the JSON that follows the members.
    Status {
        next_rank: u32,
        world_size: u32,
        json: Vec<u8>,
        end: Vec<u8>,
    },
}

/// A place among the keys under a prefix.
pub(super) struct Cursor {
    prefix: Vec<u8>,
    next: Option<Vec<u8>>,
}

impl Work {
    pub fn list(prefix: &[u8]) -> Self {
        fn all(key: &[u8], out: &mut Vec<u8>) -> bool {
            out.blob(key);
            true
        }
        let visible: KeyEncoder = |key, out| !is_hidden(key) && all(key, out);
        Self::list_with(prefix, if prefix.is_empty() { visible } else { all })
    }

    pub fn list_with(prefix: &[u8], encode: KeyEncoder) -> Self {
        let keys = Cursor { prefix: prefix.to_vec(), next: None };
        Self::List { keys, encode, count: 0, encoded: Vec::new() }
    }

    pub fn delete(prefix: &[u8]) -> Self {
        Self::Delete { keys: Cursor { prefix: prefix.to_vec(), next: None }, count: 0 }
    }

    /// From a status that lacks its members.
    pub fn status(outline: &JobStatus) -> Self {
        const MEMBERS: &str = r#""members":["#;
        let mut json = serde_json::to_string(outline).expect("plain structs serialise");
        let end = json.split_off(json.find(MEMBERS).expect("it has that field") + MEMBERS.len());
        let world_size = outline.world_size;
        Self::Status { next_rank: 0, world_size, json: json.into(), end: end.into() }
    }
}

impl State {
    /// Serves the first slice, which is usually all. `None` means that an [`Action::Answer`] follows.
    pub(super) fn scan(&mut self, caller: Caller, mut work: Work) -> Result<Option<Reply>> {
        let Caller { client, id, job, .. } = caller;
        let reply = self.serve_slice(job, &mut work)?;
        if reply.is_none() {
            self.clients[client].scanning = true;
            self.scans.push_back(Scan { job, caller: Some((client, id)), work });
        }
        Ok(reply)
    }

    /// For a deletion that nobody awaits.
    pub(super) fn scan_unasked(&mut self, job: JobId, mut work: Work) {
        if self.serve_slice(job, &mut work) == Ok(None) {
            self.scans.push_back(Scan { job, caller: None, work });
        }
    }

    /// The client's later requests must wait, to keep their order.
    pub fn is_scanning(&self, client: ClientId) -> bool {
        self.clients[client].scanning
    }

    /// A deletion goes on without its client.
    pub(super) fn detach_scan(&mut self, client: ClientId) {
        if std::mem::take(&mut self.clients[client].scanning) {
            self.scans.retain_mut(|scan| {
                let was_its = scan.caller.take_if(|(asker, _)| *asker == client).is_some();
                !was_its || matches!(scan.work, Work::Delete { .. })
            });
        }
    }

    /// Serves one slice of the scan whose turn it is.
    pub(super) fn advance_scans(&mut self) {
        let Some(mut scan) = self.scans.pop_front() else { return };
        let outcome = self.serve_slice(scan.job, &mut scan.work).transpose();
        if let Some((client, _)) = scan.caller {
            // Its heartbeats go unread meanwhile.
            self.heard(client);
        }
        match (outcome, scan.caller) {
            (None, _) => self.scans.push_back(scan),
            (Some(outcome), Some((client, id))) => {
                self.clients[client].scanning = false;
                self.actions.push_back(Action::Answer { client, id, outcome });
            }
            (Some(_), None) => self.forget_job_if_unused(scan.job),
        }
    }

    pub(super) fn has_scan(&self, job: JobId) -> bool {
        self.scans.iter().any(|scan| scan.job == job)
    }

    /// The reply, once there is no more to do.
    fn serve_slice(&mut self, job: JobId, work: &mut Work) -> Result<Option<Reply>> {
        use std::mem::take;
        match work {
            Work::List { keys, encode, count, encoded } => {
                let is_last = self.walk(job, keys, |key, _| {
                    allocate::grow(encoded, KEY_FRAMING + key.len())?;
                    *count += u64::from(encode(key, encoded));
                    Ok(key.len())
                })?;
                let limit = max_payload(self.settings.limits.max_value);
                within("the list of keys so far", encoded.len(), limit)?;
                Ok(is_last.then(|| Reply::Listing { count: *count, encoded: take(encoded).into() }))
            }
            Work::Delete { keys, count } => {
                let (mut doomed, sees_hidden) = (Vec::new(), !keys.prefix.is_empty());
                let is_last = self.walk(job, keys, |key, value| {
                    if sees_hidden || !is_hidden(key) {
                        allocate::grow(&mut doomed, KEY_FRAMING + key.len())?;
                        doomed.blob(key);
                    }
                    Ok(key.len() + value.len())
                })?;
                let mut doomed = Reader(&doomed);
                while !doomed.0.is_empty() {
                    *count += i64::from(self.delete(job, doomed.blob()?));
                }
                Ok(is_last.then_some(Reply::Number(*count)))
            }
            Work::DeleteQueues { prefix } => {
                let is_last = (0..SLICE).any(|_| {
                    let names = (Included(&prefix[..]), Unbounded);
                    let first = self.jobs[job].queues.range::<[u8], _>(names).next();
                    let name = first.map(|(name, _)| name.clone());
                    let name = name.filter(|name| name.starts_with(prefix));
                    name.and_then(|name| self.take_item(job, &name)).is_none()
                });
                Ok(is_last.then_some(Reply::Done))
            }
            Work::Status { next_rank, world_size, json, end } => {
                let ranks = *next_rank..(*next_rank + SLICE as u32).min(*world_size);
                *next_rank = ranks.end;
                for rank in ranks {
                    let member = serde_json::to_vec(&self.member_status(job, rank, self.now))
                        .map_err(|cause| Kind::Internal.error(cause.to_string()))?;
                    allocate::grow(json, 1 + member.len() + end.len())?;
                    json.raw(if rank == 0 { b"" } else { b"," }).raw(&member);
                }
                let is_last = next_rank == world_size;
                Ok(is_last.then(|| Reply::StatusJson(take(json.raw(end)).into())))
            }
        }
    }

    /// Shows the next slice of keys and values to `visit`, which says how many bytes each costs it.
    /// True if that slice was the last.
    fn walk(
        &self,
        job: JobId,
        cursor: &mut Cursor,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<usize>,
    ) -> Result<bool> {
        let start = cursor.next.as_deref().unwrap_or(&cursor.prefix);
        let entries = self.jobs[job].values.range::<[u8], _>((Included(start), Unbounded));
        let entries = entries.take_while(|(key, _)| key.starts_with(&cursor.prefix));
        let mut bytes = 0;
        for (count, (key, value)) in entries.enumerate() {
            if count == SLICE || bytes > SLICE_BYTES {
                cursor.next = Some(key.to_vec());
                return Ok(false);
            }
            bytes += visit(key, &value.bytes)?;
        }
        Ok(true)
    }
}
