//! What the handshake carries: the client's claim, and the server's welcome.

use super::{put_duration, take_duration};
use crate::net::codec::{Reader, Writer};
use crate::store::limits::checked_heartbeat_timeout;
use crate::store::request::{Claim, Welcome};
use crate::{Kind, Result};

const TRANSIENT: u8 = 1;
const HAS_TOKEN: u8 = 2;

impl Claim {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.blob(&self.job).u32(self.rank).u32(self.world_size).blob(&self.host).u32(self.pid);
        put_duration(&mut out, self.heartbeat_timeout);
        out.u8(u8::from(self.transient) * TRANSIENT + u8::from(self.has_token) * HAS_TOKEN);
        out
    }

    pub fn decode(greeting: &[u8]) -> Result<Self> {
        let mut fields = Reader(greeting);
        let job = String::from_utf8(fields.blob()?.to_vec())
            .map_err(|_| Kind::Invalid.error("the job's name is not UTF-8"))?;
        let (rank, world_size, host, pid) =
            (fields.u32()?, fields.u32()?, fields.text()?, fields.u32()?);
        let (heartbeat_timeout, flags) = (take_duration(&mut fields)?, fields.u8()?);
        let (transient, has_token) = (flags & TRANSIENT != 0, flags & HAS_TOKEN != 0);
        Ok(Self { job, rank, world_size, host, pid, heartbeat_timeout, transient, has_token })
    }
}

impl Welcome {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.u32(self.attempt).u32(self.restarts);
        put_duration(&mut out, Some(self.heartbeat_timeout));
        out.u32(self.max_key as u32).u32(self.max_value as u32);
        out
    }

    pub fn decode(answer: &[u8]) -> Result<Self> {
        let mut fields = Reader(answer);
        Ok(Self {
            attempt: fields.u32()?,
            restarts: fields.u32()?,
            heartbeat_timeout: checked_heartbeat_timeout(
                take_duration(&mut fields)?.unwrap_or(std::time::Duration::MAX),
            )?,
            max_key: fields.u32()? as usize,
            max_value: fields.u32()? as usize,
        })
    }
}
