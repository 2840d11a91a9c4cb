//! What PyTorch's and CuPy's protocols need beyond the native requests.

use bytes::Bytes;

use super::job::Value;
use super::scans::{KeyEncoder, Work};
use super::waiters::Awaited;
use super::{Caller, ClientId, JobId, State};
use crate::store::limits::within;
use crate::store::request::Reply;
use crate::{Result, bail};

/// Whom a write wakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    All,
    /// No foreign client.
    Native,
}

/// The unnamed job, as one foreign client sees it. A parked call is answered with `Reply::Done`.
pub struct Foreign<'a> {
    state: &'a mut State,
    client: ClientId,
    job: JobId,
}

fn is_foreign(awaited: &Awaited) -> bool {
    matches!(awaited, Awaited::Write(_) | Awaited::Keys { foreign: true, .. })
}

impl State {
    /// The first time, puts the client in the unnamed job, with no rank, and ends its time limit.
    pub fn foreign(&mut self, client: ClientId) -> Foreign<'_> {
        let job = self.clients[client].job.unwrap_or_else(|| {
            let job = self.job_named("");
            self.jobs[job].clients += 1;
            self.clients[client].job = Some(job);
            self.set_client_timer(client, None);
            job
        });
        Foreign { state: self, client, job }
    }
}

impl Foreign<'_> {
    pub fn get(&self, key: &[u8]) -> Option<&Value> {
        self.state.jobs[self.job].values.get(key)
    }

    /// Offers `encode` every key, hidden ones too. The reply is a `Listing`, now or as an answer.
    pub fn list(&mut self, id: u32, encode: KeyEncoder) -> Result<Option<Reply>> {
        self.state.scan(self.caller(id), Work::list_with(b"", encode))
    }

    pub fn queue_len(&self, name: &[u8]) -> usize {
        self.state.jobs[self.job].queue_len(name)
    }

    /// Whether it is a key, or a queue with an item.
    pub fn is_present(&self, name: &[u8]) -> bool {
        self.get(name).is_some() || self.queue_len(name) > 0
    }

    pub fn put(&mut self, key: &[u8], value: Value, wake: Wake) -> Result<()> {
        let limits = self.state.settings.limits;
        within("the key", key.len(), limits.max_key)?;
        within("the value", value.bytes.len(), limits.max_value)?;
        self.state.write(self.job, key, value)?;
        let chosen = |awaited: &Awaited| wake == Wake::All || !is_foreign(awaited);
        self.state.wake(self.job, key, chosen);
        Ok(())
    }

    /// Wakes the foreign waiters for a key as if it had been written.
    pub fn wake(&mut self, key: &[u8]) {
        self.state.wake(self.job, key, is_foreign);
    }

    /// True if each is present. Otherwise parks until each has been.
    pub fn wait(&mut self, id: u32, keys: &[&[u8]]) -> Result<bool> {
        let missing = self.state.missing(keys, |key| self.is_present(key))?;
        if missing.is_empty() {
            return Ok(true);
        }
        self.park(id, Awaited::Keys { missing, foreign: true }).map(|()| false)
    }

    /// Parks until the key is next written or woken.
    pub fn wait_for_write(&mut self, id: u32, key: &[u8]) -> Result<()> {
        self.park(id, Awaited::Write(Bytes::copy_from_slice(key)))
    }

    /// Drops this client's parked calls without answering them.
    pub fn cancel(&mut self) {
        self.state.unpark_all(self.client);
    }

    /// Parks until the server's world size in callers are parked here, then answers them all.
    pub fn count_in(&mut self, id: u32) -> Result<()> {
        let parties = self.state.settings.world_size as usize;
        if parties == 0 {
            bail!(Invalid, "this barrier needs a server that was given a world size");
        }
        self.park(id, Awaited::Count)?;
        let counted = &mut self.state.jobs[self.job].counted;
        if counted.len() >= parties {
            for waiter in std::mem::take(counted) {
                self.state.finish(waiter, Ok(Reply::Done));
            }
        }
        Ok(())
    }

    fn caller(&self, id: u32) -> Caller {
        Caller { client: self.client, id, job: self.job, rank: None, due: None }
    }

    fn park(&mut self, id: u32, awaited: Awaited) -> Result<()> {
        self.state.park(self.caller(id), awaited, 0).map(drop)
    }
}
