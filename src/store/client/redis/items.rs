//! The items of a reply from the script.

use std::str::FromStr;

use bytes::Bytes;
use redis::Value;

use crate::store::limits::MAX_WORLD_SIZE;
use crate::store::request::Reply;
use crate::text::printable;
use crate::{Error, Result};

/// Read in order. Anything but what is asked for is a `Protocol` error.
pub struct Items(std::vec::IntoIter<Value>);

impl From<Vec<Value>> for Items {
    fn from(values: Vec<Value>) -> Self {
        Self(values.into_iter())
    }
}

impl TryFrom<Value> for Items {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        if let Value::Array(values) = value { Ok(values.into()) } else { Err(Reply::unexpected()) }
    }
}

impl Items {
    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    pub fn optional_bytes(&mut self) -> Result<Option<Bytes>> {
        match self.0.next() {
            Some(Value::Nil) => Ok(None),
            Some(Value::BulkString(bytes)) => Ok(Some(bytes.into())),
            Some(Value::Int(number)) => Ok(Some(number.to_string().into())),
            _ => Err(Reply::unexpected()),
        }
    }

    pub fn bytes(&mut self) -> Result<Bytes> {
        self.optional_bytes()?.ok_or_else(Reply::unexpected)
    }

    pub fn text(&mut self) -> Result<String> {
        self.bytes().map(printable)
    }

    pub fn optional_number<N: FromStr>(&mut self) -> Result<Option<N>> {
        let parse = |bytes: Bytes| str::from_utf8(&bytes).ok()?.parse().ok();
        self.optional_bytes()?.map(|bytes| parse(bytes).ok_or_else(Reply::unexpected)).transpose()
    }

    pub fn number<N: FromStr>(&mut self) -> Result<N> {
        self.optional_number()?.ok_or_else(Reply::unexpected)
    }

    /// The next item, which is a list.
    pub fn list(&mut self) -> Result<Self> {
        self.0.next().ok_or_else(Reply::unexpected)?.try_into()
    }

    /// Calls `read` until no item is left.
    pub fn each<T>(mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        std::iter::from_fn(|| (!self.is_empty()).then(|| read(&mut self))).collect()
    }

    pub fn attendance(&mut self) -> Result<Attendance> {
        let (mut runs, mut places) = (self.list()?, Vec::new());
        while !runs.is_empty() {
            let (presence, count) = (runs.number::<u8>()?, runs.number::<u32>()?);
            let end = places.len() + count as usize;
            if end > MAX_WORLD_SIZE as usize {
                return Err(Reply::unexpected());
            }
            places.resize(end, presence);
        }
        Ok(Attendance(places))
    }
}

/// Who has come to a round or to the job, by place, as `attendance` in `base.lua` gives it.
pub struct Attendance(Vec<u8>);

impl Attendance {
    pub const NEVER_CAME: u8 = 0;
    pub const GAVE_UP: u8 = 1;
    pub const PRESENT: u8 = 2;

    pub fn size(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn never_came(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..).zip(&self.0).filter(|(_, is)| **is == Self::NEVER_CAME).map(|(at, _)| (at, at))
    }

    pub fn absent(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.0).filter(|(_, is)| **is != Self::PRESENT).map(|(at, _)| at)
    }

    /// Reads the job's rank at each place, of which the whole job gives none, and sorts the absent.
    pub fn absent_ranks(&self, items: &mut Items) -> Result<Vec<u32>> {
        let ranks: Vec<u32> = items.list()?.each(Items::number)?;
        let rank_at = |place: u32| ranks.get(place as usize).copied().unwrap_or(place);
        let mut absent: Vec<u32> = self.absent().map(rank_at).collect();
        absent.sort_unstable();
        Ok(absent)
    }
}
