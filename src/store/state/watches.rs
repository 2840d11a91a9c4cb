//! Watches on keys: which prefixes a change falls under, and who is waiting to hear of it.

use std::ops::Bound::{Included, Unbounded};

use bytes::Bytes;

use super::waiters::Awaited;
use super::{Caller, ClientId, ENTRY_COST, JobId, State, WaiterId};
use crate::net::stream::cancelled;
use crate::store::change::{Change, ChangeKind};
use crate::store::limits::{BACKLOG_SHARE, MAX_WATCHES};
use crate::store::request::{Reply, is_hidden};
use crate::sys::allocate;
use crate::{Error, Result, bail};

pub(super) struct Watcher {
    prefix: Bytes,
    /// In the prefix's feed.
    place: u64,
}

/// Its entries in the client and the feed, and the request that it may have parked.
fn cost(prefix: &[u8]) -> usize {
    4 * ENTRY_COST + 2 * prefix.len()
}

impl State {
    pub(super) fn watch(&mut self, caller: Caller, watch: u64, prefix: &[u8]) -> Result<()> {
        let watches = &self.clients[caller.client].watches;
        if watches.contains_key(&watch) {
            bail!(Invalid, "this connection has a watch numbered {watch} already");
        }
        if watches.len() >= MAX_WATCHES {
            bail!(Limit, "{MAX_WATCHES} watches are open on one connection, the limit");
        }
        self.with_room(|this| this.memory.take(cost(prefix)))?;
        let prefix = Bytes::copy_from_slice(prefix);
        let place = self.jobs[caller.job].feeds.entry(prefix.clone()).or_default().enter();
        self.clients[caller.client].watches.insert(watch, Watcher { prefix, place });
        Ok(())
    }

    pub(super) fn unwatch(&mut self, client: ClientId, job: JobId, watch: u64) {
        let Some(Watcher { prefix, place }) = self.clients[client].watches.remove(&watch) else {
            return;
        };
        let feeds = &mut self.jobs[job].feeds;
        if let Some(feed) = feeds.get_mut(&prefix) {
            feed.leave(place, &mut self.memory);
            if !feed.is_watched() {
                feeds.remove(&prefix);
            }
        }
        self.memory.give_back(cost(&prefix));
        let parked = self.clients[client].parked.iter().copied();
        for waiter in Vec::from_iter(parked.filter(|&id| self.watch_of(id) == Some(watch))) {
            self.finish(waiter, Err(cancelled()));
        }
    }

    pub(super) fn unwatch_all(&mut self, client: ClientId) {
        while let Some(job) = self.clients[client].job
            && let Some((&watch, _)) = self.clients[client].watches.first_key_value()
        {
            self.unwatch(client, job, watch);
        }
    }

    pub(super) fn changes(&mut self, caller: Caller, watch: u64) -> Result<Option<Reply>> {
        let Some(watcher) = self.clients[caller.client].watches.get(&watch) else {
            bail!(Invalid, "this connection has no watch numbered {watch}");
        };
        let prefix = watcher.prefix.clone();
        match self.fetch_changes(caller, watch) {
            Some(reply) => Ok(Some(reply)),
            None => self.park_for_data(caller, Awaited::Changes { watch, prefix }),
        }
    }

    fn fetch_changes(&mut self, caller: Caller, watch: u64) -> Option<Reply> {
        let Watcher { prefix, place } = self.clients[caller.client].watches.get_mut(&watch)?;
        let feed = self.jobs[caller.job].feeds.get_mut(prefix)?;
        feed.fetch(place, &mut self.memory).map(Reply::Changes)
    }

    fn watch_of(&self, waiter: WaiterId) -> Option<u64> {
        match self.waiters[&waiter].awaited {
            Awaited::Changes { watch, .. } => Some(watch),
            _ => None,
        }
    }

    /// Runs a step that fails only for lack of memory, and then changes nothing.
    #[inline]
    pub(super) fn with_room<T>(&mut self, step: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        step(self).or_else(|lack| self.drop_backlogs(lack).and_then(|()| step(self)))
    }

    /// No request fails for memory that slow watches hold. Fails with `lack` if they hold none.
    #[cold]
    pub(super) fn drop_backlogs(&mut self, lack: Error) -> Result<()> {
        let feeds = self.jobs.iter_mut().flat_map(|(_, job)| job.feeds.values_mut());
        let held_any = feeds.fold(false, |any, feed| feed.clear(&mut self.memory) | any);
        if held_any { Ok(()) } else { Err(lack) }
    }

    /// For every change to a key, once it is made. `appended` is how many bytes an append added.
    #[inline]
    pub(super) fn note_change(&mut self, job: JobId, key: &[u8], appended: Option<usize>) {
        if !self.jobs[job].feeds.is_empty() {
            self.tell_watches(job, key, appended);
        }
    }

    #[inline(never)]
    fn tell_watches(&mut self, job: JobId, key: &[u8], appended: Option<usize>) {
        let prefixes = self.watched_prefixes(job, key);
        if prefixes.is_empty() {
            return;
        }
        let change = self.change_of(job, key, appended).ok();
        let limit = self.settings.limits.max_memory / BACKLOG_SHARE;
        for prefix in prefixes {
            if let Some(feed) = self.jobs[job].feeds.get_mut(&prefix) {
                feed.push(change.clone(), limit, &mut self.memory);
            }
            let waiting = self.jobs[job].waiting_on.get(&prefix).into_iter().flatten();
            for (waiter, watch) in
                Vec::from_iter(waiting.filter_map(|&id| Some((id, self.watch_of(id)?))))
            {
                if let Some(reply) = self.fetch_changes(self.waiters[&waiter].caller, watch) {
                    self.finish(waiter, Ok(reply));
                }
            }
        }
    }

    fn change_of(&self, job: JobId, key: &[u8], appended: Option<usize>) -> Result<Change> {
        let Some((key, held)) = self.jobs[job].values.get_key_value(key) else {
            let key = Bytes::copy_from_slice(key);
            return Ok(Change { kind: ChangeKind::Delete, key, value: Bytes::new(), offset: 0 });
        };
        let (kind, value, offset) = match appended.map(|len| held.bytes.len() - len) {
            // A copy, since a value that is shared cannot grow in place.
            Some(at) => (ChangeKind::Append, allocate::copy(&held.bytes[at..])?.into(), at),
            None => (ChangeKind::Set, held.bytes.clone(), 0),
        };
        Ok(Change { kind, key: key.clone(), value, offset: offset as u32 })
    }

    /// Each look-up finds one, or shortens what is left of the key to search with.
    fn watched_prefixes(&self, job: JobId, key: &[u8]) -> Vec<Bytes> {
        let (mut found, mut rest) = (Vec::new(), Some(key));
        while let Some(start) = rest
            && let Some((prefix, _)) =
                self.jobs[job].feeds.range::<[u8], _>((Unbounded, Included(start))).next_back()
        {
            let shared = prefix.iter().zip(start).take_while(|(a, b)| a == b).count();
            if shared < prefix.len() {
                rest = Some(&start[..shared]);
                continue;
            }
            rest = shared.checked_sub(1).map(|shorter| &start[..shorter]);
            if shared > 0 || !is_hidden(key) {
                found.push(prefix.clone());
            }
        }
        found
    }
}
