//! Collectives made of keys.
//!
//! Ranks count themselves in `NAME/num_members`, and the last one sets `NAME/last_member`, as in the
//! barrier of PyTorch's `PrefixStore`. The count goes on growing, and so numbers the later rounds.

use bytes::Bytes;

use super::exchange::Exchange;
use super::{Outcome, slashed};
use crate::store::describe::ranks_text;
use crate::store::request::{Collective, Reply};
use crate::store::wire::torch::{Command, leading_integer};
use crate::store::wording;
use crate::text::printable;
use crate::{Kind, Result, bail};

/// Marks the keys that only pcoord's ranks use, and gives the version of their layout.
const OWN_KEYS: &str = "pcoord.1";

pub struct Round {
    name: Vec<u8>,
    rank: u32,
    size: u32,
    collective: Collective,
    /// Counts the earlier rounds of this name.
    number: i64,
}

impl Round {
    /// The round that is open. It cannot end before this rank has arrived.
    pub fn find(
        exchange: &Exchange<'_>,
        name: &[u8],
        (rank, size): (u32, u32),
        collective: Collective,
    ) -> Result<Self> {
        let mut round = Self { name: slashed(name), rank, size, collective, number: 0 };
        round.number = round.add_to_count(exchange, 0)? / i64::from(size);
        Ok(round)
    }

    fn key(&self, suffix: &str) -> Vec<u8> {
        [&self.name, &b"/"[..], suffix.as_bytes()].concat()
    }

    fn count_key(&self) -> Vec<u8> {
        self.key("num_members")
    }

    fn release_key(&self, number: i64) -> Vec<u8> {
        match number {
            0 => self.key("last_member"),
            _ => self.key(&format!("{OWN_KEYS}/over/{number}")),
        }
    }

    /// Rounds take turns with two sets of keys: no rank writes one until all have read it.
    fn rank_key(&self, what: &str, rank: u32) -> Vec<u8> {
        self.key(&format!("{OWN_KEYS}/{what}/{}/{rank}", self.number % 2))
    }

    fn full_count(&self) -> i64 {
        self.number.saturating_add(1).saturating_mul(self.size.into())
    }

    fn add_to_count(&self, exchange: &Exchange<'_>, amount: i64) -> Result<i64> {
        exchange.ask_number(Command::Add { key: &self.count_key(), amount })
    }

    pub fn arrive(&self, exchange: &Exchange<'_>, data: &[u8]) -> Result<()> {
        let call = format!("{} {}", self.number, self.collective);
        let keys = [self.rank_key("call", self.rank), self.rank_key("data", self.rank)];
        let mut pairs = vec![(&keys[0][..], call.as_bytes())];
        if self.collective != Collective::Barrier {
            pairs.push((&keys[1], data));
        }
        exchange.send([Command::MultiSet { pairs }])?;
        if self.add_to_count(exchange, 1)? == self.full_count() {
            exchange.apply(Command::Set { key: &self.release_key(self.number), value: b"1" })?;
            if self.number > 1 {
                exchange.ask_number(Command::Delete { key: &self.release_key(self.number - 1) })?;
            }
        }
        Ok(())
    }

    /// False if the deadline came first.
    pub fn wait(&self, exchange: &Exchange<'_>) -> Result<bool> {
        Ok(exchange.wait(&[&self.release_key(self.number)])?.is_empty())
    }

    /// Takes the arrival back, and returns how many ranks were awaited: 0 if the round was over.
    pub fn withdraw(&self, exchange: &Exchange<'_>) -> Result<i64> {
        let key = &self.count_key();
        loop {
            let held = exchange.read_value(key)?.unwrap_or_default();
            let Some(count) = leading_integer(&held) else {
                bail!(Protocol, "the count of arrivals has been overwritten");
            };
            if count >= self.full_count() {
                return Ok(0);
            }
            // The server ignores what follows the digits, and it tells whose swap went through.
            let less = format!("{} without rank {}", count.saturating_sub(1), self.rank);
            let (swapped, now) = exchange.swap(key, Some(&held), less.as_bytes())?;
            if swapped || now.is_some_and(|now| now == less) {
                return Ok(self.full_count().saturating_sub(count));
            }
        }
    }

    fn read_each(
        &self,
        exchange: &Exchange<'_>,
        what: &str,
        ranks: &[u32],
    ) -> Result<Vec<Option<Bytes>>> {
        let keys: Vec<Vec<u8>> = ranks.iter().map(|&rank| self.rank_key(what, rank)).collect();
        exchange.read_values(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    /// What each rank asked of this round. A Python rank leaves no word.
    fn calls(&self, exchange: &Exchange<'_>) -> Result<Vec<Option<String>>> {
        let this_round = format!("{} ", self.number);
        let calls = self.read_each(exchange, "call", &Vec::from_iter(0..self.size))?.into_iter();
        Ok(calls.map(|call| call?.strip_prefix(this_round.as_bytes()).map(printable)).collect())
    }

    pub fn timed_out(&self, exchange: &Exchange<'_>, awaited: i64) -> Result<Outcome> {
        let calls = self.calls(exchange)?;
        let silent = (0..self.size).filter(|&rank| calls[rank as usize].is_none());
        Ok(Err(wording::timed_out(format_args!(
            "{awaited} of {} ranks; nothing was heard from {}",
            self.size,
            ranks_text(silent)
        ))))
    }

    pub fn collect(&self, exchange: &Exchange<'_>) -> Result<Outcome> {
        let givers = match self.collective {
            Collective::Barrier => return Ok(Ok(Reply::Done)),
            Collective::Broadcast { root, .. } => vec![root],
            _ => Vec::from_iter(0..self.size),
        };
        let mine = self.collective.to_string();
        for (rank, call) in self.calls(exchange)?.into_iter().enumerate() {
            let theirs = call.as_deref().unwrap_or("PyTorch's barrier");
            if theirs != mine {
                let mismatch = wording::mismatch(self.rank, mine, rank, theirs);
                return Ok(Err(Kind::Invalid.error(mismatch)));
            }
        }
        let parts: Option<Vec<Bytes>> =
            self.read_each(exchange, "data", &givers)?.into_iter().collect();
        crate::sys::allocate::check_room(parts.iter().flatten().map(Bytes::len).sum())?;
        Ok(parts
            .map(|parts| Reply::Value(parts.concat().into()))
            .ok_or_else(|| Kind::Protocol.error("the round's keys have been deleted")))
    }
}
