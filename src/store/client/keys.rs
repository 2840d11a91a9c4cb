//! Keys and queues. Each call is one round trip.

use std::borrow::Cow;

use bytes::Bytes;

use super::Store;
use crate::store::request::{Reply, Request};
use crate::store::wording::named;
use crate::{Deadline, Kind, Result};

fn borrowed<'a>(keys: &'a [Cow<'_, [u8]>]) -> Vec<&'a [u8]> {
    keys.iter().map(|key| &**key).collect()
}

impl Store {
    fn whole_keys<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Cow<'a, [u8]>> {
        keys.map(|key| self.whole(key)).collect()
    }

    pub fn set(&self, key: impl AsRef<[u8]>, value: &[u8], deadline: Deadline) -> Result<()> {
        self.call(&Request::Set { key: &self.whole(key.as_ref()), value }, deadline).map(drop)
    }

    /// Waits for the key to exist.
    pub fn get(&self, key: impl AsRef<[u8]>, deadline: Deadline) -> Result<Bytes> {
        self.call(&Request::Get { key: &self.whole(key.as_ref()) }, deadline)?.into_value()
    }

    pub fn try_get(&self, key: impl AsRef<[u8]>, deadline: Deadline) -> Result<Option<Bytes>> {
        Ok(self.get_many(&[key], deadline)?.pop().flatten())
    }

    /// Does not wait: a missing key is `NotFound`.
    pub fn get_now(&self, key: impl AsRef<[u8]>, deadline: Deadline) -> Result<Bytes> {
        let missing = || Kind::NotFound.error(format!("{} is not set", named("key", key.as_ref())));
        self.try_get(&key, deadline)?.ok_or_else(missing)
    }

    /// Waits until each key has existed.
    pub fn wait<K: AsRef<[u8]>>(&self, keys: &[K], deadline: Deadline) -> Result<()> {
        let keys = self.whole_keys(keys.iter().map(K::as_ref));
        self.call(&Request::Wait { keys: borrowed(&keys) }, deadline).map(drop)
    }

    /// Returns the new total. The value is kept as decimal text.
    pub fn add(&self, key: impl AsRef<[u8]>, amount: i64, deadline: Deadline) -> Result<i64> {
        self.call(&Request::Add { key: &self.whole(key.as_ref()), amount }, deadline)?.into_number()
    }

    pub fn append(&self, key: impl AsRef<[u8]>, value: &[u8], deadline: Deadline) -> Result<()> {
        self.call(&Request::Append { key: &self.whole(key.as_ref()), value }, deadline).map(drop)
    }

    /// True if the key existed.
    pub fn delete(&self, key: impl AsRef<[u8]>, deadline: Deadline) -> Result<bool> {
        let request = Request::Delete { key: &self.whole(key.as_ref()) };
        Ok(self.call(&request, deadline)?.into_number()? != 0)
    }

    /// True if this call set it.
    pub fn set_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        value: &[u8],
        deadline: Deadline,
    ) -> Result<bool> {
        let key = &self.whole(key.as_ref());
        match self.call(&Request::CompareSet { key, expected: None, desired: value }, deadline)? {
            Reply::Swap { swapped, .. } => Ok(swapped),
            _ => Err(Reply::unexpected()),
        }
    }

    /// `expected: None` asks for a missing key. Returns whether it swapped, and the value now held.
    pub fn compare_set(
        &self,
        key: impl AsRef<[u8]>,
        expected: Option<&[u8]>,
        desired: &[u8],
        deadline: Deadline,
    ) -> Result<(bool, Option<Bytes>)> {
        let key = &self.whole(key.as_ref());
        let copy = crate::sys::allocate::copy(desired)?;
        match self.call(&Request::CompareSet { key, expected, desired }, deadline)? {
            Reply::Swap { swapped: true, .. } => Ok((true, Some(copy.into()))),
            Reply::Swap { held, .. } => Ok((false, held)),
            _ => Err(Reply::unexpected()),
        }
    }

    /// Sets all or none.
    pub fn set_many<K: AsRef<[u8]>>(&self, pairs: &[(K, &[u8])], deadline: Deadline) -> Result<()> {
        let keys = self.whole_keys(pairs.iter().map(|(key, _)| key.as_ref()));
        let pairs = keys.iter().zip(pairs).map(|(key, (_, value))| (&**key, *value)).collect();
        self.call(&Request::MultiSet { pairs }, deadline).map(drop)
    }

    /// Does not wait: a missing key gives `None`.
    pub fn get_many<K: AsRef<[u8]>>(
        &self,
        keys: &[K],
        deadline: Deadline,
    ) -> Result<Vec<Option<Bytes>>> {
        let keys = self.whole_keys(keys.iter().map(K::as_ref));
        let values =
            self.call(&Request::MultiGet { keys: borrowed(&keys) }, deadline)?.into_values()?;
        if values.len() == keys.len() { Ok(values) } else { Err(Reply::unexpected()) }
    }

    /// The keys that start with `prefix`, sorted, as this handle would name them.
    pub fn list(&self, prefix: impl AsRef<[u8]>, deadline: Deadline) -> Result<Vec<Bytes>> {
        let request = Request::List { prefix: &self.whole(prefix.as_ref()) };
        let keys = self.call(&request, deadline)?.into_values()?;
        let hidden = self.prefix_len();
        let own = |key: Option<Bytes>| Some(key.filter(|key| key.len() >= hidden)?.slice(hidden..));
        keys.into_iter().map(|key| own(key).ok_or_else(Reply::unexpected)).collect()
    }

    /// Returns how many keys went.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>, deadline: Deadline) -> Result<u64> {
        let request = Request::DeletePrefix { prefix: &self.whole(prefix.as_ref()) };
        Ok(self.call(&request, deadline)?.into_number()? as u64)
    }

    pub fn queue_push(
        &self,
        name: impl AsRef<[u8]>,
        value: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        let name = &self.whole(name.as_ref());
        self.call(&Request::QueuePush { name, value, front: false }, deadline).map(drop)
    }

    /// Waits for an item. The caller that has waited longest gets the next one.
    pub fn queue_pop(&self, name: impl AsRef<[u8]>, deadline: Deadline) -> Result<Bytes> {
        self.call(&Request::QueuePop { name: &self.whole(name.as_ref()) }, deadline)?.into_value()
    }

    pub fn queue_len(&self, name: impl AsRef<[u8]>, deadline: Deadline) -> Result<u64> {
        let request = Request::QueueLen { name: &self.whole(name.as_ref()) };
        Ok(self.call(&request, deadline)?.into_number()? as u64)
    }
}
