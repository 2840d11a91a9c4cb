//! Requests as operations of the script, and its answers as replies.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::items::Items;
use super::script::{Answer, Operation};
use crate::store::describe::{keys_text, ranges_text, ranks_text};
use crate::store::limits::{Limits, MAX_WORLD_SIZE, max_payload};
use crate::store::request::{Collective, Reply, Request, WHOLE_JOB};
use crate::store::status::{Abort, Event, EventKind, Interest, JobStatus, MemberState};
use crate::store::status::{MemberStatus, RoundStatus, STATUS_VERSION, Verdict};
use crate::store::wording::{self, Absence, Elsewhere, named};
use crate::text::printable;
use crate::{Error, Result, bail};

pub fn operation(request: &Request<'_>) -> Result<Operation> {
    let (new, max_value) = (Operation::new, Limits::default().max_value);
    Ok(match *request {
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
        Request::Status | Request::Member { .. } => new("status"),
        Request::Settle { rank, ref verdict } => new("settle").with(rank).with(match verdict {
            Verdict::Left => None,
            Verdict::Lost(why) => Some(printable(why)),
        }),
        Request::Abort { code, message } => {
            new("abort").with(code).with(message).with(printable(message))
        }
        Request::Stop { step, request } => {
            let steps = step.map(|step| [step, step.saturating_add(1)].map(|n| format!("{n:020}")));
            new("stop").with(request).with(steps.map(Vec::from))
        }
        // Each writer would have to log its changes, and the first release's script does not.
        Request::Watch { .. } | Request::Changes { .. } | Request::Unwatch { .. } => {
            bail!(Unsupported, "keys in Redis cannot be watched: that needs pcoord's own server")
        }
    })
}

/// Whether the script has it in `once`, so that a success leaves a record in its slot.
pub fn is_write(request: &Request<'_>) -> bool {
    matches!(
        request,
        Request::Set { .. }
            | Request::MultiSet { .. }
            | Request::Add { .. }
            | Request::Append { .. }
            | Request::CompareSet { .. }
            | Request::Delete { .. }
            | Request::DeletePrefix { .. }
            | Request::QueuePush { .. }
            | Request::QueuePop { .. }
            | Request::Arrive { .. }
            | Request::Settle { .. }
            | Request::Abort { .. }
    )
}

fn reply(request: &Request<'_>, mut items: Items) -> Result<Reply> {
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
        Request::Add { .. } => match items.optional_number()? {
            Some(total) => Reply::Number(total),
            None => Reply::Swap { swapped: false, held: items.optional_bytes()? },
        },
        Request::Delete { .. }
        | Request::DeletePrefix { .. }
        | Request::QueueLen { .. }
        | Request::Stop { .. } => Reply::Number(items.number()?),
        Request::CompareSet { .. } => {
            Reply::Swap { swapped: items.number::<u8>()? != 0, held: items.optional_bytes()? }
        }
        Request::Events { .. } => {
            Reply::Events { next: items.number()?, events: items.each(event)? }
        }
        Request::Status | Request::Member { .. } => Reply::Status(Box::new(status(items)?)),
        Request::Watch { .. } | Request::Changes { .. } | Request::Unwatch { .. } => {
            return Err(Reply::unexpected());
        }
    })
}

fn timeout(request: &Request<'_>, mut items: Items) -> Result<Error> {
    Ok(wording::timed_out(match *request {
        Request::Arrive { group, .. } => {
            let attendance = items.attendance()?;
            let never_came = attendance.never_came().next().is_some();
            let absence = Absence {
                size: attendance.size(),
                absent: match never_came {
                    true => ranges_text(attendance.never_came()),
                    false => ranks_text(attendance.absent()),
                },
                all_came: !never_came,
                absent_in_job: Some(ranks_text(attendance.absent_ranks(&mut items)?))
                    .filter(|_| group != WHOLE_JOB),
                mismatch: items.optional_bytes()?.map(printable),
                elsewhere: items.list()?.each(elsewhere)?.pop(),
            };
            absence.text()
        }
        Request::WaitForMembers => {
            let attendance = items.attendance()?;
            wording::ranks_to_join(&ranges_text(attendance.never_came()), attendance.size())
        }
        Request::QueuePop { name } => wording::item_in(name),
        Request::Events { .. } => "an event".to_owned(),
        _ => keys_text(sorted_names(&mut items)?.iter()),
    }))
}

fn elsewhere(items: &mut Items) -> Result<Elsewhere> {
    let (rank, round) = (items.number()?, named(&items.text()?, &items.bytes()?));
    Ok(Elsewhere { rank, round, is_waiting: items.number::<u8>()? != 0 })
}

fn sorted_names(items: &mut Items) -> Result<Vec<Bytes>> {
    let mut names = items.list()?.each(Items::bytes)?;
    names.sort_unstable();
    Ok(names)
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

/// With its place in the order in which calls blocked.
fn wait(mut items: Items) -> Result<(u64, (u32, String))> {
    let (order, rank, kind) = (items.number()?, items.number()?, items.text()?);
    let names = sorted_names(&mut items)?;
    let name = names.first().ok_or_else(Reply::unexpected)?;
    let what = match kind.as_str() {
        "value" | "keys" => keys_text(names.iter()),
        "item" => named("queue", name),
        "members" => wording::ALL_RANKS.to_owned(),
        collective => named(collective, name),
    };
    Ok((order, (rank, what)))
}

/// With its group and name.
fn round(mut items: Items) -> Result<((u32, Bytes), RoundStatus)> {
    let (group, kind, name) = (items.number()?, items.text()?, items.bytes()?);
    let absent = items.attendance()?.absent_ranks(&mut items)?;
    let what = named(&kind, &name);
    Ok(((group, name), RoundStatus { what, absent }))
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
    for listed in records(&mut items, member)? {
        let place = members.get_mut(listed.rank as usize).ok_or_else(Reply::unexpected)?;
        *place = listed;
    }
    for (rank, what) in BTreeMap::from_iter(records(&mut items, wait)?).into_values() {
        members.get_mut(rank as usize).ok_or_else(Reply::unexpected)?.waits.push(what);
    }
    Ok(JobStatus {
        version: STATUS_VERSION,
        world_size,
        members,
        rounds: BTreeMap::from_iter(records(&mut items, round)?).into_values().collect(),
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
