//! One call's use of a connection to PyTorch's server.

use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;

use crate::store::client::interrupt::Caller;
use crate::store::limits::HIGHEST_MAX_VALUE;
use crate::store::wire::torch::{ALL_PRESENT, Command, MAGIC, SOME_MISSING};
use crate::store::wire::torch::{WAIT_CANCELLED, WAIT_OVER};
use crate::{Deadline, Kind, Result, bail};

/// A key in which PyTorch counts the workers that have connected.
pub const WORKER_COUNT: &[u8] = b"init/";

/// After an error the connection may be in the middle of a message, and must be dropped.
/// Keys are as on the wire.
pub struct Exchange<'a> {
    pub socket: &'a TcpStream,
    pub caller: &'a Caller<'a>,
    pub deadline: Deadline,
    /// What a round trip gets, even past the deadline.
    pub grace: Duration,
}

impl Exchange<'_> {
    fn trip_limit(&self) -> Deadline {
        self.deadline.at_least(self.grace)
    }

    /// In one write, which a libuv server serves with no other client's request in between.
    pub fn send<'c>(&self, commands: impl IntoIterator<Item = Command<'c>>) -> Result<()> {
        let mut bytes = Vec::new();
        commands.into_iter().for_each(|command| command.encode(&mut bytes));
        self.caller.send_all(self.socket, &bytes, self.trip_limit())
    }

    fn read<const N: usize>(&self, limit: Deadline) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.caller.recv_exact(self.socket, &mut bytes, limit).map(|()| bytes)
    }

    pub fn number(&self) -> Result<i64> {
        self.read(self.trip_limit()).map(i64::from_le_bytes)
    }

    pub fn blob(&self) -> Result<Bytes> {
        let len = self.number()? as u64;
        if len > HIGHEST_MAX_VALUE as u64 {
            bail!(Protocol, "it sends a value of {len} bytes; the limit is {HIGHEST_MAX_VALUE}");
        }
        let mut bytes = crate::sys::allocate::zeroed(len as usize)?;
        self.caller.recv_exact(self.socket, &mut bytes, self.trip_limit())?;
        Ok(bytes.into())
    }

    /// The replies to this many checks.
    pub fn checks(&self, count: usize) -> Result<Vec<bool>> {
        let mut bytes = vec![0; count];
        self.caller.recv_exact(self.socket, &mut bytes, self.trip_limit())?;
        let verdict = |byte| match byte {
            ALL_PRESENT => Ok(true),
            SOME_MISSING => Ok(false),
            _ => Err(Kind::Protocol.error("its reply is not in PyTorch's protocol")),
        };
        bytes.into_iter().map(verdict).collect()
    }

    /// For a command that has no reply. Every release answers a check, and only some a ping.
    pub fn apply(&self, command: Command<'_>) -> Result<()> {
        self.send([command, Command::Check { keys: vec![WORKER_COUNT] }])?;
        self.checks(1).map(drop)
    }

    pub fn greet(&self) -> Result<()> {
        self.apply(Command::Validate { magic: MAGIC })
    }

    pub fn ask_number(&self, command: Command<'_>) -> Result<i64> {
        self.send([command])?;
        self.number()
    }

    fn send_checks<'c>(&self, keys: &[&'c [u8]], then: Option<Command<'c>>) -> Result<Vec<bool>> {
        self.send(keys.iter().map(|&key| Command::Check { keys: vec![key] }).chain(then))?;
        self.checks(keys.len())
    }

    /// The keys that are there, or those that are not.
    pub fn select<'k>(&self, keys: &[&'k [u8]], present: bool) -> Result<Vec<&'k [u8]>> {
        let found = self.send_checks(keys, None)?;
        Ok(keys.iter().zip(found).filter(|(_, is)| *is == present).map(|(key, _)| *key).collect())
    }

    /// Asked for a missing key, one of PyTorch's servers answers with no bytes and the other
    /// closes the connection. So look first, and look again in the same write as the read.
    pub fn read_values(&self, keys: &[&[u8]]) -> Result<Vec<Option<Bytes>>> {
        let seen = self.send_checks(keys, None)?;
        let mut values = vec![None; keys.len()];
        let places: Vec<usize> = (0..keys.len()).filter(|&place| seen[place]).collect();
        let wanted: Vec<&[u8]> = places.iter().map(|&place| keys[place]).collect();
        if !wanted.is_empty() {
            let read = Command::MultiGet { keys: wanted.clone() };
            for (place, still) in places.into_iter().zip(self.send_checks(&wanted, Some(read))?) {
                values[place] = Some(self.blob()?).filter(|value| still || !value.is_empty());
            }
        }
        Ok(values)
    }

    pub fn read_value(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.read_values(&[key])?.pop().flatten())
    }

    /// False if the deadline came first. The server may wake a waiter with the keys still missing.
    pub fn sleep_on(&self, keys: &[&[u8]]) -> Result<bool> {
        if self.deadline.expired() {
            return Ok(false);
        }
        self.send([Command::Wait { keys: keys.to_vec() }])?;
        let mut reply = match self.read(self.deadline) {
            Ok([WAIT_OVER]) => return Ok(true),
            Err(error) if error.kind == Kind::Timeout => {
                self.send([Command::CancelWait])?;
                self.read(self.trip_limit())?
            }
            other => other?,
        };
        let woken = reply == [WAIT_OVER];
        if woken {
            reply = self.read(self.trip_limit())?;
        }
        if reply != [WAIT_CANCELLED] {
            bail!(Protocol, "its reply to a wait is not in PyTorch's protocol");
        }
        Ok(woken)
    }

    /// The keys that were still missing at the deadline.
    pub fn wait<'k>(&self, keys: &[&'k [u8]]) -> Result<Vec<&'k [u8]>> {
        let mut missing = self.select(keys, false)?;
        let mut in_time = true;
        while in_time && !missing.is_empty() {
            in_time = self.sleep_on(&missing)?;
            missing = self.select(&missing, false)?;
        }
        Ok(missing)
    }
}
