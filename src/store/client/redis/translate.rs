//! Requests as operations of the script, and its answers as replies.

use super::items::Items;
use super::script::{Answer, Operation};
use crate::store::describe::{keys_text, quoted, ranks_text};
use crate::store::limits::{MAX_REASON, MAX_WORLD_SIZE, max_payload, truncated};
use crate::store::request::{Collective, Reply, Request, WHOLE_JOB};
use crate::store::status::{Abort, Event, EventKind, Interest, JobStatus, MemberState};
use crate::store::status::{MemberStatus, RoundStatus, STATUS_VERSION, Verdict};
use crate::text::printable;
use crate::{Error, Kind, Result};

pub fn operation(request: &Request<'_>, max_value: usize) -> Operation {
    let new = Operation::new;
    match *request {
        Request::Set { key, value } => new("set").with(key).with(value),
        Request::MultiSet { ref pairs } => new("set").with(pairs),
        Request::Get { key } => new("get").with(key),
        Request::MultiGet { ref keys } => new("get_many").with(max_payload(max_value)).with(keys),
        Request::Wait { ref keys } => new("wait").with(keys),
        Request::Add { key, amount } => new("add").with(key).with(amount),
        Request::Append { key, value } => new("append").with(key).with(value).with(max_value),
        Request::CompareSet { key, expected, desired } => {
            new("compare_set").with(key).with(desired).with(expected)
        }
        Request::Delete { key } => new("delete").with(key),
        Request::List { prefix } => new("list").with(prefix),
        Request::DeletePrefix { prefix } => new("delete_prefix").with(prefix),
        Request::QueuePush { name, value, front } => {
            new("queue_push").with(name).with(value).with(front)
        }
        Request::QueuePop { name } => new("queue_pop").with(name),
        Request::QueueLen { name } => new("queue_len").with(name),
        Request::Arrive { group, name, collective, data } => {
            let arrive = new("arrive").with(group).with(name);
            let arrive = arrive.with(collective.name()).with(collective.to_string());
            match collective {
                Collective::Split { color: Some(color), key } => {
                    arrive.with(format!("{color} {key}"))
                }
                _ => arrive.with(data),
            }
            .with(max_payload(max_value))
        }
        Request::WaitForMembers => new("wait_for_members"),
        Request::Events { from, interest } => {
            new("events").with(from).with(if interest == Interest::All { "all" } else { "losses" })
        }
        Request::Status => new("status"),
        Request::Settle { rank, ref verdict } => new("settle").with(rank).with(match verdict {
            Verdict::Left => None,
            Verdict::Lost(why) => Some(printable(truncated(why, MAX_REASON))),
        }),
        Request::Abort { code, message } => {
            new("abort").with(code).with(message).with(printable(message))
        }
        Request::Stop { step, request } => {
            let steps = step.map(|step| [step, step.saturating_add(1)].map(|n| format!("{n:020}")));
            new("stop").with(request).with(steps.map(Vec::from))
        }
    }
}

pub fn reply(request: &Request<'_>, mut items: Items) -> Result<Reply> {
    Ok(match request {
        Request::Set { .. }
        | Request::MultiSet { .. }
        | Request::Wait { .. }
        | Request::Append { .. }
        | Request::QueuePush { .. }
        | Request::WaitForMembers
        | Request::Settle { .. }
        | Request::Abort { .. }
        | Request::Arrive { collective: Collective::Split { color: None, .. }, .. }
        | Request::Arrive { collective: Collective::Barrier, .. } => Reply::Done,
        Request::Arrive { collective: Collective::Split { .. }, .. } => {
            Reply::Group { id: items.number()?, rank: items.number()?, size: items.number()? }
        }
        Request::Get { .. } | Request::QueuePop { .. } | Request::Arrive { .. } => {
            Reply::Value(items.bytes()?)
        }
        Request::MultiGet { .. } | Request::List { .. } => {
            Reply::Values(items.each(Items::optional_bytes)?)
        }
        Request::Add { .. }
        | Request::Delete { .. }
        | Request::DeletePrefix { .. }
        | Request::QueueLen { .. }
        | Request::Stop { .. } => Reply::Number(items.number()?),
        Request::CompareSet { .. } => {
            Reply::Swap { swapped: items.number::<u8>()? != 0, held: items.optional_bytes()? }
        }
        Request::Events { .. } => {
            Reply::Events { next: items.number()?, events: items.each(event)? }
        }
        Request::Status => Reply::Status(Box::new(status(items)?)),
    })
}

pub fn timeout(request: &Request<'_>, mut items: Items) -> Result<Error> {
    let awaited = match *request {
        Request::Arrive { group, .. } => awaited_in_round(group, items)?,
        Request::WaitForMembers => {
            let size: u32 = items.number()?;
            format!("{} of {size} to join", ranks_text(items.ranks()?))
        }
        Request::QueuePop { name } => format!("an item in queue {}", quoted(name)),
        Request::Events { .. } => "an event".to_owned(),
        _ => keys_text(items.list()?.each(Items::bytes)?.iter()),
    };
    Ok(Kind::Timeout.error(format!("timed out waiting for {awaited}")))
}

fn awaited_in_round(group: u32, mut items: Items) -> Result<String> {
    let size: u32 = items.number()?;
    let (silent, absent, absent_in_job) = (items.ranks()?, items.ranks()?, items.ranks()?);
    let mut text = if silent.is_empty() {
        format!("{} of {size}, which came but gave up", ranks_text(absent))
    } else {
        format!("{} of {size}", ranks_text(silent))
    };
    if group != WHOLE_JOB {
        let ranks = ranks_text(absent_in_job);
        text += &format!(" in the subgroup (absent in the job's numbering: {ranks})");
    }
    if let Some(mismatch) = items.optional_bytes()? {
        text += &format!("; also, {}", printable(mismatch));
    }
    let mut elsewhere = items.list()?;
    if !elsewhere.is_empty() {
        let (stray, kind) = (elsewhere.number::<u32>()?, elsewhere.text()?);
        let name = quoted(&elsewhere.bytes()?);
        let state = if elsewhere.number::<u8>()? == 0 { "timed out" } else { "is waiting" };
        text += &format!("; rank {stray} {state} in {kind} {name}");
    }
    Ok(text)
}

fn event(items: &mut Items) -> Result<Event> {
    let kind = match &items.bytes()?[..] {
        b"left" => EventKind::Left,
        b"lost" => EventKind::Lost,
        b"aborted" => EventKind::Aborted,
        _ => return Err(Reply::unexpected()),
    };
    Ok(Event { kind, rank: items.optional_number()?, why: items.text()? })
}

fn abort(mut items: Items) -> Result<Abort> {
    let (rank, code) = (items.optional_number()?, items.number()?);
    Ok(Abort { rank, code, message: String::from_utf8_lossy(&items.bytes()?).into_owned() })
}

fn member(mut items: Items) -> Result<MemberStatus> {
    Ok(MemberStatus {
        rank: items.number()?,
        state: match &items.bytes()?[..] {
            b"connected" => MemberState::Connected,
            b"left" => MemberState::Left,
            _ => MemberState::Lost,
        },
        host: items.text()?,
        pid: items.number()?,
        step: items.optional_number()?,
        idle_ms: items.number()?,
        paused: items.number::<u8>()? != 0,
        gone_order: items.optional_number()?,
        told_of: items.optional_number()?,
        why: items.text()?,
        ..MemberStatus::default()
    })
}

fn wait(mut items: Items) -> Result<(u32, String)> {
    let (rank, kind, names) = (items.number()?, items.text()?, items.list()?.each(Items::bytes)?);
    let name = quoted(names.first().ok_or_else(Reply::unexpected)?);
    let what = match kind.as_str() {
        "value" | "keys" => keys_text(names.iter()),
        "item" => format!("queue {name}"),
        "members" => "all ranks to join".to_owned(),
        collective => format!("{collective} {name}"),
    };
    Ok((rank, what))
}

fn round(mut items: Items) -> Result<RoundStatus> {
    let what = format!("{} {}", items.text()?, quoted(&items.bytes()?));
    Ok(RoundStatus { what, absent: items.ranks()? })
}

fn records<T>(items: &mut Items, read: fn(Items) -> Result<T>) -> Result<Vec<T>> {
    items.list()?.each(|list| read(list.list()?))
}

fn status(mut items: Items) -> Result<JobStatus> {
    let world_size = items.number::<u32>()?.min(MAX_WORLD_SIZE);
    let (stop_step, keys) = (items.optional_number()?, items.number()?);
    let abort = records(&mut items, abort)?.pop();
    let mut members: Vec<_> =
        (0..world_size).map(|rank| MemberStatus { rank, ..MemberStatus::default() }).collect();
    for seated in records(&mut items, member)? {
        let place = members.get_mut(seated.rank as usize).ok_or_else(Reply::unexpected)?;
        *place = seated;
    }
    for (rank, what) in records(&mut items, wait)? {
        members.get_mut(rank as usize).ok_or_else(Reply::unexpected)?.waits.push(what);
    }
    Ok(JobStatus {
        version: STATUS_VERSION,
        world_size,
        members,
        rounds: records(&mut items, round)?,
        abort,
        stop_step,
        keys,
        ..JobStatus::default()
    })
}

/// What a call comes to, from its last answer.
pub fn outcome(request: &Request<'_>, answer: Answer) -> Result<Reply> {
    match answer {
        Answer::Done(items) => reply(request, items),
        Answer::TimedOut(items) => Err(timeout(request, items)?),
        Answer::Failed(error) => Err(error),
        _ => Err(Reply::unexpected()),
    }
}
