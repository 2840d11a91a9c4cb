//! Frames from a client to the server.

use std::time::Duration;

use super::{LENGTH_LEN, put_duration, take_duration};
use crate::net::codec::{Reader, Writer};
use crate::store::limits::MAX_KEYS;
use crate::store::reduce::{Operation, Reduction, Type};
use crate::store::request::{Collective, Request};
use crate::store::status::{Interest, Verdict};
use crate::store::vote::Ballot;
use crate::{Kind, Result, bail};

mod tag {
    pub const SET: u8 = 1;
    pub const GET: u8 = 2;
    pub const MULTI_GET: u8 = 3;
    pub const MULTI_SET: u8 = 4;
    pub const WAIT: u8 = 5;
    pub const ADD: u8 = 6;
    pub const APPEND: u8 = 7;
    pub const COMPARE_SET: u8 = 8;
    pub const DELETE: u8 = 9;
    pub const LIST: u8 = 10;
    pub const DELETE_PREFIX: u8 = 11;
    pub const QUEUE_PUSH: u8 = 12;
    pub const QUEUE_POP: u8 = 13;
    pub const QUEUE_LEN: u8 = 14;
    pub const ARRIVE: u8 = 15;
    pub const WAIT_FOR_MEMBERS: u8 = 16;
    pub const EVENTS: u8 = 17;
    pub const STATUS: u8 = 18;
    pub const SETTLE: u8 = 19;
    pub const ABORT: u8 = 20;
    pub const STOP: u8 = 21;
    pub const MEMBER: u8 = 22;
    pub const WATCH: u8 = 23;
    pub const CHANGES: u8 = 24;
    pub const UNWATCH: u8 = 25;

    pub const BEAT: u8 = 128;
    pub const PING: u8 = 129;
    pub const PROGRESS: u8 = 130;
    pub const PAUSE: u8 = 131;
    pub const CANCEL: u8 = 132;
    pub const RELEASE: u8 = 133;
    pub const LEAVE: u8 = 134;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Gets exactly one reply. The timeout bounds a request that waits.
    Call(Request<'a>, Option<Duration>),
    Beat,
    /// Gets `Done`.
    Ping,
    Progress(u64),
    Pause(Option<Duration>),
    /// Times out the parked call that has this frame's id.
    Cancel,
    Release {
        group: u32,
    },
    /// The server closes the connection in answer.
    Leave,
}

impl<'a> Message<'a> {
    /// A whole frame.
    pub fn encode(&self, id: u32) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode_into(&mut out, id);
        out
    }

    pub fn encode_into(&self, out: &mut Vec<u8>, id: u32) {
        let start = out.len();
        out.u32(0).u32(id);
        match self {
            Self::Call(request, timeout) => put_request(out, request, *timeout),
            Self::Beat => out.push(tag::BEAT),
            Self::Ping => out.push(tag::PING),
            Self::Progress(step) => _ = out.u8(tag::PROGRESS).u64(*step),
            Self::Pause(length) => put_duration(out.u8(tag::PAUSE), *length),
            Self::Cancel => out.push(tag::CANCEL),
            Self::Release { group } => _ = out.u8(tag::RELEASE).u32(*group),
            Self::Leave => out.push(tag::LEAVE),
        }
        let length = (out.len() - start - LENGTH_LEN) as u32;
        out[start..][..LENGTH_LEN].copy_from_slice(&length.to_le_bytes());
    }

    /// Reads what follows a frame's id. `Unsupported` is for what a later release may have added.
    pub fn decode(fields: &mut Reader<'a>) -> Result<Self> {
        Ok(match fields.u8()? {
            tag::BEAT => Self::Beat,
            tag::PING => Self::Ping,
            tag::PROGRESS => Self::Progress(fields.u64()?),
            tag::PAUSE => Self::Pause(take_duration(fields)?),
            tag::CANCEL => Self::Cancel,
            tag::RELEASE => Self::Release { group: fields.u32()? },
            tag::LEAVE => Self::Leave,
            tag => {
                let request = take_request(tag, fields)?;
                let timeout = if request.waits() { take_duration(fields)? } else { None };
                Self::Call(request, timeout)
            }
        })
    }
}

/// The group and the name, if what follows a frame's id is an arrival. The rest may be missing.
pub fn round_of(mut fields: Reader<'_>) -> Option<(u32, &[u8])> {
    fields.u8().ok().filter(|tag| *tag == tag::ARRIVE)?;
    Some((fields.u32().ok()?, fields.blob().ok()?))
}

fn put_keys<'o>(out: &'o mut Vec<u8>, keys: &[&[u8]]) -> &'o mut Vec<u8> {
    keys.iter().fold(out.u32(keys.len() as u32), |out, key| out.blob(key))
}

fn put_request(out: &mut Vec<u8>, request: &Request<'_>, timeout: Option<Duration>) {
    match request {
        Request::Set { key, value } => out.u8(tag::SET).blob(key).blob(value),
        Request::Get { key } => out.u8(tag::GET).blob(key),
        Request::MultiGet { keys } => put_keys(out.u8(tag::MULTI_GET), keys),
        Request::MultiSet { pairs } => {
            let out = out.u8(tag::MULTI_SET).u32(pairs.len() as u32);
            pairs.iter().fold(out, |out, (key, value)| out.blob(key).blob(value))
        }
        Request::Wait { keys } => put_keys(out.u8(tag::WAIT), keys),
        Request::Add { key, amount } => out.u8(tag::ADD).blob(key).i64(*amount),
        Request::Append { key, value } => out.u8(tag::APPEND).blob(key).blob(value),
        Request::CompareSet { key, expected, desired } => {
            out.u8(tag::COMPARE_SET).blob(key).u8(expected.is_some().into());
            out.blob(expected.unwrap_or_default()).blob(desired)
        }
        Request::Delete { key } => out.u8(tag::DELETE).blob(key),
        Request::List { prefix } => out.u8(tag::LIST).blob(prefix),
        Request::DeletePrefix { prefix } => out.u8(tag::DELETE_PREFIX).blob(prefix),
        Request::QueuePush { name, value, front } => {
            out.u8(tag::QUEUE_PUSH).blob(name).u8((*front).into()).blob(value)
        }
        Request::QueuePop { name } => out.u8(tag::QUEUE_POP).blob(name),
        Request::QueueLen { name } => out.u8(tag::QUEUE_LEN).blob(name),
        Request::Watch { watch, prefix } => out.u8(tag::WATCH).u64(*watch).blob(prefix),
        Request::Changes { watch } => out.u8(tag::CHANGES).u64(*watch),
        Request::Unwatch { watch } => out.u8(tag::UNWATCH).u64(*watch),
        Request::Arrive { group, name, collective, data } => {
            // Room for the timeout too, or adding it would move the data.
            out.reserve(name.len() + data.len() + 64);
            put_collective(out.u8(tag::ARRIVE).u32(*group).blob(name), *collective).blob(data)
        }
        Request::WaitForMembers => out.u8(tag::WAIT_FOR_MEMBERS),
        Request::Events { from, interest } => {
            out.u8(tag::EVENTS).u64(*from).u8((*interest == Interest::All).into())
        }
        Request::Status => out.u8(tag::STATUS),
        Request::Member { rank } => out.u8(tag::MEMBER).u32(*rank),
        Request::Settle { rank, verdict } => match verdict {
            Verdict::Left => out.u8(tag::SETTLE).u32(*rank).u8(0).blob(""),
            Verdict::Lost(why) => out.u8(tag::SETTLE).u32(*rank).u8(1).blob(why),
        },
        Request::Abort { code, message } => out.u8(tag::ABORT).u32(*code as u32).blob(message),
        Request::Stop { step, request } => {
            out.u8(tag::STOP).u8(step.is_some().into()).u64(step.unwrap_or(0)).u8((*request).into())
        }
    };
    if request.waits() {
        put_duration(out, timeout);
    }
}

fn put_collective(out: &mut Vec<u8>, collective: Collective) -> &mut Vec<u8> {
    match collective {
        Collective::Barrier => out.u8(0),
        Collective::Broadcast { root, len } => out.u8(1).u32(root).u64(len),
        Collective::Allgather { len } => out.u8(2).u64(len),
        Collective::Allgatherv => out.u8(3),
        Collective::Split { color, key } => {
            out.u8(4).u8(color.is_some().into()).u32(color.unwrap_or(0)).u32(key as u32)
        }
        Collective::Allreduce(reduction) => put_reduction(out.u8(5), reduction),
        Collective::AllreducePart { reduction, source, serial } => {
            put_reduction(out.u8(6), reduction).u32(source).u64(serial)
        }
        Collective::Census => out.u8(7),
        Collective::Vote(ballot) => ballot.put(out.u8(8)),
    }
}

fn put_reduction(out: &mut Vec<u8>, reduction: Reduction) -> &mut Vec<u8> {
    out.u8(reduction.operation as u8).u8(reduction.element as u8).u32(reduction.count)
}

fn flag(fields: &mut Reader<'_>) -> Result<bool> {
    fields.u8().map(|byte| byte != 0)
}

fn take_text<'a>(fields: &mut Reader<'a>) -> Result<&'a str> {
    str::from_utf8(fields.blob()?).map_err(|_| Kind::Protocol.error("a message is not UTF-8"))
}

pub fn take_list<'a, T>(
    fields: &mut Reader<'a>,
    item: impl Fn(&mut Reader<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    let count = fields.u32()? as usize;
    if count > MAX_KEYS {
        bail!(Protocol, "the request has {count} keys, and the limit is {MAX_KEYS}");
    }
    (0..count).map(|_| item(fields)).collect()
}

fn take_request<'a>(tag: u8, f: &mut Reader<'a>) -> Result<Request<'a>> {
    Ok(match tag {
        tag::SET => Request::Set { key: f.blob()?, value: f.blob()? },
        tag::GET => Request::Get { key: f.blob()? },
        tag::MULTI_GET => Request::MultiGet { keys: take_list(f, Reader::blob)? },
        tag::MULTI_SET => {
            Request::MultiSet { pairs: take_list(f, |f| Ok((f.blob()?, f.blob()?)))? }
        }
        tag::WAIT => Request::Wait { keys: take_list(f, Reader::blob)? },
        tag::ADD => Request::Add { key: f.blob()?, amount: f.i64()? },
        tag::APPEND => Request::Append { key: f.blob()?, value: f.blob()? },
        tag::COMPARE_SET => Request::CompareSet {
            key: f.blob()?,
            expected: flag(f)?.then_some(f.blob()?),
            desired: f.blob()?,
        },
        tag::DELETE => Request::Delete { key: f.blob()? },
        tag::LIST => Request::List { prefix: f.blob()? },
        tag::DELETE_PREFIX => Request::DeletePrefix { prefix: f.blob()? },
        tag::QUEUE_PUSH => {
            Request::QueuePush { name: f.blob()?, front: flag(f)?, value: f.blob()? }
        }
        tag::QUEUE_POP => Request::QueuePop { name: f.blob()? },
        tag::QUEUE_LEN => Request::QueueLen { name: f.blob()? },
        tag::WATCH => Request::Watch { watch: f.u64()?, prefix: f.blob()? },
        tag::CHANGES => Request::Changes { watch: f.u64()? },
        tag::UNWATCH => Request::Unwatch { watch: f.u64()? },
        tag::ARRIVE => Request::Arrive {
            group: f.u32()?,
            name: f.blob()?,
            collective: take_collective(f)?,
            data: f.blob()?,
        },
        tag::WAIT_FOR_MEMBERS => Request::WaitForMembers,
        tag::EVENTS => Request::Events {
            from: f.u64()?,
            interest: if flag(f)? { Interest::All } else { Interest::Losses },
        },
        tag::STATUS => Request::Status,
        tag::MEMBER => Request::Member { rank: f.u32()? },
        tag::SETTLE => {
            let (rank, lost, why) = (f.u32()?, flag(f)?, take_text(f)?);
            let verdict = if lost { Verdict::Lost(why.to_owned()) } else { Verdict::Left };
            Request::Settle { rank, verdict }
        }
        tag::ABORT => Request::Abort { code: f.u32()? as i32, message: take_text(f)? },
        tag::STOP => Request::Stop { step: flag(f)?.then_some(f.u64()?), request: flag(f)? },
        _ => bail!(Unsupported, "this store's release of pcoord has no operation {tag}"),
    })
}

fn take_collective(f: &mut Reader<'_>) -> Result<Collective> {
    Ok(match f.u8()? {
        0 => Collective::Barrier,
        1 => Collective::Broadcast { root: f.u32()?, len: f.u64()? },
        2 => Collective::Allgather { len: f.u64()? },
        3 => Collective::Allgatherv,
        4 => Collective::Split { color: flag(f)?.then_some(f.u32()?), key: f.u32()? as i32 },
        5 => Collective::Allreduce(take_reduction(f)?),
        6 => Collective::AllreducePart {
            reduction: take_reduction(f)?,
            source: f.u32()?,
            serial: f.u64()?,
        },
        7 => Collective::Census,
        8 => Collective::Vote(Ballot::take(f)?),
        kind => bail!(Unsupported, "this store's release of pcoord has no collective {kind}"),
    })
}

fn take_reduction(f: &mut Reader<'_>) -> Result<Reduction> {
    let [operation, element] = f.array()?;
    match (Operation::from_repr(operation), Type::from_repr(element)) {
        (Some(operation), Some(element)) => Ok(Reduction { operation, element, count: f.u32()? }),
        _ => bail!(
            Unsupported,
            "this store's release of pcoord has no reduction {operation} of type {element}"
        ),
    }
}
