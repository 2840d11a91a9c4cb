//! The Lua script that holds a job's state in Redis, and how it is called.

use std::cmp::Reverse;
use std::fmt::Debug;

use redis::{ToRedisArgs, Value};

use super::items::{Attendance, Items};
use crate::store::limits::{MAX_EVENTS_IN_REPLY, MOST_ROUNDS_SEARCHED, VALUE_FRAMING};
use crate::store::request::{GROUP_KEYS, Reply, WHOLE_JOB};
use crate::store::wording;
use crate::{Error, Kind, Result};

/// Starts every key and channel. The number is the version of the layout and of the script's
/// records: clients that differ in it share nothing.
pub const PREFIX: &str = "pcoord:1:";

const SOURCE: &str = concat!(
    include_str!("base.lua"),
    include_str!("calls.lua"),
    include_str!("damage.lua"),
    include_str!("keys.lua"),
    include_str!("rounds.lua"),
    include_str!("members.lua"),
    include_str!("join.lua"),
    include_str!("serve.lua"),
);

/// The script, with the constants and sentences that it shares with Rust in place of their names.
/// As locals they would cost Redis time on every request.
pub fn source() -> String {
    let constants: [(&str, &dyn Debug); 8] = [
        ("WHOLE_JOB", &WHOLE_JOB),
        ("GROUP_KEYS", &GROUP_KEYS),
        ("MAX_EVENTS_IN_REPLY", &MAX_EVENTS_IN_REPLY),
        ("MOST_ROUNDS_SEARCHED", &MOST_ROUNDS_SEARCHED),
        ("VALUE_FRAMING", &VALUE_FRAMING),
        ("NEVER_CAME", &Attendance::NEVER_CAME),
        ("GAVE_UP", &Attendance::GAVE_UP),
        ("PRESENT", &Attendance::PRESENT),
    ];
    let sentences = wording::TEMPLATES.iter().map(|(name, text)| (*name, text as &dyn Debug));
    let mut values: Vec<_> = sentences.chain(constants).collect();
    // One name may be part of another.
    values.sort_by_key(|(name, _)| Reverse(name.len()));
    values.iter().fold(SOURCE.to_owned(), |source, (name, value)| {
        source.replace(&name.to_uppercase(), &format!("{value:?}"))
    })
}

/// In the order in which `base.lua` names them.
const KEYS: [&str; 14] = [
    "job", "values", "index", "queues", "calls", "parked", "waiters", "results", "rounds",
    "arrivals", "groups", "members", "leases", "events",
];

pub fn keys_of(job: &str) -> Vec<String> {
    KEYS.iter().map(|key| format!("{PREFIX}{{{job}}}:{key}")).collect()
}

/// A function of the script, with its arguments.
pub struct Operation {
    pub name: &'static str,
    pub arguments: Vec<Vec<u8>>,
}

impl Operation {
    pub fn new(name: &'static str) -> Self {
        Self { name, arguments: Vec::new() }
    }

    /// A list gives an argument for each item, and `None` gives none.
    pub fn with(mut self, argument: impl ToRedisArgs) -> Self {
        argument.write_redis_args(&mut self.arguments);
        self
    }
}

/// Identifies a call, so that the script can tell a repeat from a new one.
#[derive(Clone, Copy, Default)]
pub struct CallId {
    pub slot: usize,
    pub serial: u64,
    /// Without it, a call that cannot finish is withdrawn.
    pub may_wait: bool,
}

pub enum Answer {
    Done(Items),
    Parked,
    /// With what was still awaited.
    TimedOut(Items),
    Failed(Error),
    /// A claim that may succeed later.
    NotYet(String),
    /// The client is no longer part of the job.
    Gone(String),
}

impl Answer {
    pub fn parse(value: Value) -> Result<Self> {
        let mut items = Items::try_from(value)?;
        let kind = match &items.bytes()?[..] {
            b"ok" => return Ok(Self::Done(items)),
            b"parked" => return Ok(Self::Parked),
            b"timeout" => return Ok(Self::TimedOut(items)),
            b"not_yet" => return items.text().map(Self::NotYet),
            b"gone" => return items.text().map(Self::Gone),
            b"invalid" => Kind::Invalid,
            b"limit" => Kind::Limit,
            b"peer_lost" => Kind::PeerLost,
            b"refused" => Kind::Refused,
            _ => return Err(Reply::unexpected()),
        };
        let mut message = items.text()?;
        if !items.is_empty() {
            message += &wording::had_not_arrived(items.attendance()?.never_came());
        }
        Ok(Self::Failed(kind.error(message)))
    }
}
