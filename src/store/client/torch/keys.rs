//! Keys and queues in PyTorch's terms.

use bytes::Bytes;

use super::exchange::Exchange;
use super::{Outcome, slashed};
use crate::net::Backoff;
use crate::store::describe::keys_text;
use crate::store::request::{Reply, Request};
use crate::store::wire::torch::Command;
use crate::store::wording::{item_in, named, timed_out};
use crate::{Kind, Result};

/// Their replies must fit the socket's buffer, since nobody reads them until all are sent.
const DELETES_IN_A_WRITE: usize = 4096;

fn with_slashes<T>(keys: &[&[u8]], body: impl FnOnce(&[&[u8]]) -> T) -> T {
    let keys: Vec<Vec<u8>> = keys.iter().map(|key| slashed(key)).collect();
    body(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

impl Exchange<'_> {
    pub fn serve(&self, request: &Request<'_>) -> Result<Outcome> {
        let name = request.subject().map_or(&[][..], |(_, name, _)| name);
        let key = &slashed(name)[..];
        let apply = |command| self.apply(command).map(|()| Reply::Done);
        let ask = |command| self.ask_number(command).map(Reply::Number);
        let reply = match *request {
            Request::Get { .. } => return self.get(key),
            Request::Wait { ref keys } => return with_slashes(keys, |keys| self.wait_for(keys)),
            Request::QueuePop { .. } => return self.pop(key),
            Request::Set { value, .. } => apply(Command::Set { key, value }),
            Request::Append { value, .. } => apply(Command::Append { key, value }),
            Request::Add { amount, .. } => ask(Command::Add { key, amount }),
            Request::Delete { .. } => ask(Command::Delete { key }),
            Request::QueuePush { value, front: false, .. } => {
                apply(Command::QueuePush { key, value })
            }
            Request::QueueLen { .. } => ask(Command::QueueLen { key }),
            Request::MultiSet { ref pairs } => {
                let keys: Vec<_> = pairs.iter().map(|(key, _)| slashed(key)).collect();
                let pairs = keys.iter().zip(pairs).map(|(key, (_, value))| (&key[..], *value));
                self.apply(Command::MultiSet { pairs: pairs.collect() }).map(|()| Reply::Done)
            }
            Request::MultiGet { ref keys } => {
                with_slashes(keys, |keys| self.read_values(keys)).map(Reply::Values)
            }
            Request::CompareSet { expected, desired, .. } => self
                .swap(key, expected, desired)
                .map(|(swapped, held)| Reply::Swap { swapped, held }),
            Request::List { .. } => {
                Ok(Reply::Values(self.list(key)?.iter().map(|key| Some(key.slice(1..))).collect()))
            }
            Request::DeletePrefix { .. } => self.delete_prefix(key).map(Reply::Number),
            Request::Watch { .. } => {
                let message = "PyTorch's protocol cannot watch keys: that needs pcoord's own \
                               server, at a plain HOST:PORT";
                return Ok(Err(Kind::Unsupported.error(message)));
            }
            _ => {
                let message =
                    "PyTorch's store does not know a job's ranks, so it has no job control";
                return Ok(Err(Kind::Unsupported.error(message)));
            }
        };
        reply.map(Ok)
    }

    fn get(&self, key: &[u8]) -> Result<Outcome> {
        loop {
            if let Some(value) = self.read_value(key)? {
                return Ok(Ok(Reply::Value(value)));
            }
            if !self.sleep_on(&[key])? {
                return Ok(Err(timed_out(named("key", &key[1..]))));
            }
        }
    }

    fn wait_for(&self, keys: &[&[u8]]) -> Result<Outcome> {
        Ok(match &self.wait(keys)?[..] {
            [] => Ok(Reply::Done),
            missing => Err(timed_out(keys_text(missing.iter().map(|key| &key[1..])))),
        })
    }

    fn pop(&self, key: &[u8]) -> Result<Outcome> {
        let mut backoff = Backoff::default();
        let mut woken = false;
        loop {
            let item = self.caller.to_the_end(|| {
                (self.ask_number(Command::QueuePop { key })? > 0).then(|| self.blob()).transpose()
            })?;
            if let Some(item) = item {
                return Ok(Ok(Reply::Value(item)));
            }
            // A key of the queue's name ends every wait at once.
            if woken {
                self.caller.pause(&mut backoff, self.deadline)?;
            }
            woken = self.sleep_on(&[key])?;
            if !woken {
                return Ok(Err(timed_out(item_in(&key[1..]))));
            }
        }
    }

    /// The server gives no success flag, and takes an empty value for a missing one. What the key
    /// held is therefore read in the same write as the swap.
    pub fn swap(
        &self,
        key: &[u8],
        expected: Option<&[u8]>,
        desired: &[u8],
    ) -> Result<(bool, Option<Bytes>)> {
        let held = self.read_value(key)?;
        if held.as_deref() != expected {
            return Ok((false, held));
        }
        let swap = Command::CompareSet { key, expected: expected.unwrap_or_default(), desired };
        let read = expected.map(|_| Command::Get { key });
        self.send(
            [Some(Command::Check { keys: vec![key] }), read, Some(swap)].into_iter().flatten(),
        )?;
        let existed = self.checks(1)?[0];
        let before = expected.map(|_| self.blob()).transpose()?;
        let after = self.blob()?;
        let swapped =
            existed == expected.is_some() && before.as_deref() == expected && after == desired;
        // For a missing key the server echoes what was expected.
        let real = existed || expected.is_none();
        Ok((swapped, (real && !swapped).then_some(after)))
    }

    fn list(&self, prefix: &[u8]) -> Result<Vec<Bytes>> {
        // As on pcoord's server, a key that starts with a zero byte is hidden.
        let hidden = |key: &[u8]| prefix == b"/" && key.starts_with(b"/\0");
        let mut keys = Vec::new();
        for _ in 0..self.ask_number(Command::ListKeys)? {
            keys.extend(Some(self.blob()?).filter(|key| key.starts_with(prefix) && !hidden(key)));
        }
        keys.sort_unstable();
        Ok(keys)
    }

    fn delete_prefix(&self, prefix: &[u8]) -> Result<i64> {
        let mut deleted = 0;
        for batch in self.list(prefix)?.chunks(DELETES_IN_A_WRITE) {
            self.send(batch.iter().map(|key| Command::Delete { key }))?;
            for _ in batch {
                deleted += i64::from(self.number()? != 0);
            }
        }
        Ok(deleted)
    }
}
