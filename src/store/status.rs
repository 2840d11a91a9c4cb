//! What the server knows about a job's ranks, and tells those who ask.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sys::clock::Instant;

/// A failure this soon after news of a lost rank is taken to follow from it.
pub const AFTERSHOCK: Duration = Duration::from_secs(10);

/// The `version` of [`JobStatus`].
pub const STATUS_VERSION: u32 = 1;

/// A launcher's word on a rank whose process has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Left,
    /// With the cause, such as "killed by SIGSEGV".
    Lost(String),
}

/// Which events a watch is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Losses,
    /// Also ranks that leave, and ranks that are claimed again.
    All,
}

impl Interest {
    pub fn covers(self, kind: EventKind) -> bool {
        self == Self::All || kind.is_loss()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Joined,
    /// A supervised rank's connection closed, and the server awaits a [`Verdict`].
    Closed,
    Left,
    Lost,
    Aborted,
    /// Made by the client, as a watch's last event.
    StoreLost,
}

impl EventKind {
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Lost | Self::Aborted | Self::StoreLost)
    }
}

/// A change in who is in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub rank: Option<u32>,
    /// A whole sentence, safe to print.
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    pub version: u32,
    pub world_size: u32,
    pub attempt: u32,
    /// One for each rank, in order.
    pub members: Vec<MemberStatus>,
    pub rounds: Vec<RoundStatus>,
    pub abort: Option<Abort>,
    /// The step at which the ranks will stop, once a stop has been requested.
    pub stop_step: Option<u64>,
    pub keys: u64,
    /// Bytes counted against the server's memory limit, for all its jobs.
    pub memory: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    #[default]
    Absent,
    Connected,
    /// Awaiting a [`Verdict`].
    Closed,
    Left,
    Lost,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub rank: u32,
    pub state: MemberState,
    pub host: String,
    pub pid: u32,
    /// Earlier claims of this rank.
    pub restarts: u32,
    pub step: Option<u64>,
    /// Time since it reported progress, joined, or came to the end of a pause.
    pub idle_ms: u64,
    pub paused: bool,
    /// Its blocked calls, such as `barrier "sync"`.
    pub waits: Vec<String>,
    /// Its place in the order in which ranks went.
    pub gone_order: Option<u32>,
    /// The first rank whose going it was told of, which makes its own failure a consequence.
    pub told_of: Option<u32>,
    /// From the first to the last time that it was told of a going, with no gap of [`AFTERSHOCK`].
    /// Only the server's owner gets this.
    #[serde(skip)]
    pub told: Option<Range<Instant>>,
    /// Why it was lost.
    pub why: String,
}

/// A collective that some ranks have entered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoundStatus {
    pub what: String,
    /// Ranks of the job, also for a subgroup's round.
    pub absent: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abort {
    /// `None` if a launcher aborted the job.
    pub rank: Option<u32>,
    pub code: i32,
    pub message: String,
}
