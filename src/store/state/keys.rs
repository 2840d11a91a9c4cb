//! Keys and queues.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use super::job::Value;
use super::waiters::Awaited;
use super::{Caller, ENTRY_COST, JobId, State, WaiterId};
use crate::Result;
use crate::store::limits::{VALUE_FRAMING, checked_total, max_payload, within};
use crate::store::request::Reply;
use crate::sys::allocate;

fn cost(key: &[u8], value: &[u8]) -> usize {
    ENTRY_COST + key.len() + value.len()
}

/// Grows in place if there is room, unless a reply in flight still shares the bytes.
fn extend(bytes: &mut Bytes, more: &[u8]) -> Result<()> {
    match std::mem::take(bytes).try_into_mut() {
        Ok(mut own) if own.capacity() - own.len() >= more.len() => {
            own.extend_from_slice(more);
            *bytes = own.freeze();
            return Ok(());
        }
        held => *bytes = held.map_or_else(|shared| shared, Into::into),
    }
    let len = bytes.len() + more.len();
    let mut grown =
        allocate::with_capacity(len + len / 2).or_else(|_| allocate::with_capacity(len))?;
    grown.extend_from_slice(bytes);
    grown.extend_from_slice(more);
    *bytes = grown.into();
    Ok(())
}

impl State {
    fn value(&self, job: JobId, key: &[u8]) -> Option<&Bytes> {
        self.jobs[job].values.get(key).map(|value| &value.bytes)
    }

    /// Stores a value, and wakes only watches.
    pub(super) fn write(&mut self, job: JobId, key: &[u8], value: Value) -> Result<()> {
        let values = &mut self.jobs[job].values;
        let held = values.get_mut(key);
        let old = held.as_ref().map_or(0, |held| cost(key, &held.bytes));
        if let Err(lack) = self.memory.exchange(old, cost(key, &value.bytes)) {
            self.drop_backlogs(lack)?;
            return self.write(job, key, value);
        }
        if let Some(held) = held {
            *held = value;
        } else {
            values.insert(Bytes::copy_from_slice(key), value);
        }
        self.note_change(job, key, None);
        Ok(())
    }

    pub(super) fn set(&mut self, job: JobId, key: &[u8], value: &[u8]) -> Result<()> {
        let value = self.with_room(|this| this.memory.keep(value))?;
        self.write(job, key, Value::new(value))?;
        self.wake(job, key, |_| true);
        Ok(())
    }

    /// Tells the chosen waiters for a key that it has been written.
    pub(super) fn wake(&mut self, job: JobId, key: &[u8], chosen: impl Fn(&Awaited) -> bool) {
        let Some(waiting) = self.jobs[job].waiting_on.get(key) else { return };
        let woken: Vec<WaiterId> =
            waiting.iter().copied().filter(|id| chosen(&self.waiters[id].awaited)).collect();
        for waiter in woken {
            self.mark_written(job, key, waiter);
        }
    }

    fn mark_written(&mut self, job: JobId, key: &[u8], id: WaiterId) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        match &mut waiter.awaited {
            Awaited::Value(_) => {
                if let Some(value) = self.value(job, key).cloned() {
                    self.finish(id, Ok(Reply::Value(value)));
                }
            }
            Awaited::Keys { missing, .. } if missing.len() > 1 => {
                missing.remove(key);
                self.jobs[job].stop_waiting_on(key, id);
            }
            Awaited::Keys { .. } | Awaited::Write(_) => self.finish(id, Ok(Reply::Done)),
            _ => {}
        }
    }

    /// Parks a wait for keys or an item, unless it is a member's and a loss has made it pointless.
    pub(super) fn park_for_data(
        &mut self,
        caller: Caller,
        awaited: Awaited,
    ) -> Result<Option<Reply>> {
        let roster = &self.jobs[caller.job].roster;
        if caller.rank.is_some()
            && let Some(obstacle) = roster.obstacle_to_waits(self.settings.restart_ranks)
        {
            return Err(self.blame(caller, &obstacle));
        }
        self.park(caller, awaited, 0).map(|_| None)
    }

    pub(super) fn get(&mut self, caller: Caller, key: &[u8]) -> Result<Option<Reply>> {
        match self.value(caller.job, key) {
            Some(value) => Ok(Some(Reply::Value(value.clone()))),
            None => self.park_for_data(caller, Awaited::Value(Bytes::copy_from_slice(key))),
        }
    }

    pub(super) fn missing(
        &self,
        keys: &[&[u8]],
        is_present: impl Fn(&[u8]) -> bool,
    ) -> Result<BTreeSet<Bytes>> {
        self.memory.prepare_entries(keys.len(), keys.iter().map(|key| key.len()).sum())?;
        Ok(keys
            .iter()
            .copied()
            .filter(|key| !is_present(key))
            .map(Bytes::copy_from_slice)
            .collect())
    }

    pub(super) fn wait(&mut self, caller: Caller, keys: &[&[u8]]) -> Result<Option<Reply>> {
        let missing = self.missing(keys, |key| self.value(caller.job, key).is_some())?;
        if missing.is_empty() {
            return Ok(Some(Reply::Done));
        }
        self.park_for_data(caller, Awaited::Keys { missing, foreign: false })
    }

    pub(super) fn get_many(&self, job: JobId, keys: &[&[u8]]) -> Result<Reply> {
        let values: Vec<_> = keys.iter().map(|key| self.value(job, key).cloned()).collect();
        let total = values.iter().flatten().map(Bytes::len).sum::<usize>();
        let limit = max_payload(self.settings.limits.max_value);
        within("the reply", total + VALUE_FRAMING * keys.len(), limit)?;
        Ok(Reply::Values(values))
    }

    pub(super) fn set_many(&mut self, job: JobId, pairs: &[(&[u8], &[u8])]) -> Result<()> {
        self.with_room(|this| this.store_many(job, pairs))?;
        for (key, _) in pairs {
            self.note_change(job, key, None);
            self.wake(job, key, |_| true);
        }
        Ok(())
    }

    fn store_many(&mut self, job: JobId, pairs: &[(&[u8], &[u8])]) -> Result<()> {
        let bytes = pairs.iter().map(|(key, value)| key.len() + value.len()).sum();
        self.memory.prepare_entries(pairs.len(), bytes)?;
        let latest: HashMap<&[u8], &[u8]> = pairs.iter().copied().collect();
        let old = latest.keys().filter_map(|key| Some(cost(key, self.value(job, key)?))).sum();
        let new = latest.iter().map(|(key, value)| cost(key, value)).sum();
        let copy = |(key, value)| Ok((allocate::copy(key)?, self.memory.keep(value)?));
        let copies: Vec<_> = latest.into_iter().map(copy).collect::<Result<_>>()?;
        self.memory.exchange(old, new)?;
        for (key, value) in copies {
            self.jobs[job].values.insert(key.into(), Value::new(value));
        }
        Ok(())
    }

    pub(super) fn add(&mut self, job: JobId, key: &[u8], amount: i64) -> Result<i64> {
        let total = checked_total(self.value(job, key).map(|held| &held[..]), amount)?;
        self.set(job, key, total.to_string().as_bytes())?;
        Ok(total)
    }

    pub(super) fn append(&mut self, job: JobId, key: &[u8], more: &[u8]) -> Result<()> {
        let Some(held) = self.jobs[job].values.get_mut(key) else {
            return self.set(job, key, more);
        };
        within("the whole value", held.bytes.len() + more.len(), self.settings.limits.max_value)?;
        let grown = self.memory.take(more.len()).and_then(|()| {
            extend(&mut held.bytes, more).inspect_err(|_| self.memory.give_back(more.len()))
        });
        if let Err(lack) = grown {
            self.drop_backlogs(lack)?;
            return self.append(job, key, more);
        }
        held.cupy_integer = false;
        self.note_change(job, key, Some(more.len()));
        self.wake(job, key, |_| true);
        Ok(())
    }

    pub(super) fn compare_set(
        &mut self,
        job: JobId,
        key: &[u8],
        expected: Option<&[u8]>,
        desired: &[u8],
    ) -> Result<Reply> {
        let held = self.value(job, key);
        if held.map(|held| &held[..]) != expected {
            return Ok(Reply::Swap { swapped: false, held: held.cloned() });
        }
        self.set(job, key, desired)?;
        Ok(Reply::Swap { swapped: true, held: None })
    }

    pub(super) fn delete(&mut self, job: JobId, key: &[u8]) -> bool {
        let Some(removed) = self.jobs[job].values.remove(key) else { return false };
        self.memory.give_back(cost(key, &removed.bytes));
        self.note_change(job, key, None);
        true
    }

    pub(super) fn queue_push(
        &mut self,
        job: JobId,
        name: &[u8],
        item: &[u8],
        front: bool,
    ) -> Result<()> {
        let item = self.with_room(|this| this.memory.keep(item))?;
        let oldest_taker =
            self.jobs[job].waiting_on.get(name).into_iter().flatten().find_map(|id| {
                match self.waiters[id].awaited {
                    Awaited::Item(_) => Some((*id, true)),
                    Awaited::Keys { foreign: true, .. } => Some((*id, false)),
                    _ => None,
                }
            });
        if let Some((popper, true)) = oldest_taker {
            self.finish(popper, Ok(Reply::Value(item)));
            return Ok(());
        }
        if let Some(queue) = self.jobs[job].queues.get_mut(name) {
            queue
                .try_reserve(1)
                .map_err(|_| allocate::no_memory(2 * queue.len() * size_of::<Bytes>()))?;
        }
        self.with_room(|this| this.memory.take(cost(name, &item)))?;
        let queue = self.jobs[job].queues.entry(Bytes::copy_from_slice(name)).or_default();
        if front {
            queue.push_front(item);
        } else {
            queue.push_back(item);
        }
        // A foreign client is only woken, and pops with a request of its own.
        if let Some((waiter, _)) = oldest_taker {
            self.mark_written(job, name, waiter);
        }
        Ok(())
    }

    pub(super) fn queue_pop(&mut self, caller: Caller, name: &[u8]) -> Result<Option<Reply>> {
        match self.take_item(caller.job, name) {
            Some(item) => Ok(Some(Reply::Value(item))),
            None => self.park_for_data(caller, Awaited::Item(Bytes::copy_from_slice(name))),
        }
    }

    pub(super) fn take_item(&mut self, job: JobId, name: &[u8]) -> Option<Bytes> {
        let queues = &mut self.jobs[job].queues;
        let item = queues.get_mut(name)?.pop_front()?;
        if queues[name].is_empty() {
            queues.remove(name);
        }
        self.memory.give_back(cost(name, &item));
        Some(item)
    }
}
