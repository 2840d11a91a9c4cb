//! What a launcher says of itself in the handshake, and what it is answered.

use core::net::SocketAddr;
use std::cmp::Reverse;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::timers::Pace;
use super::voters::Voters;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    /// Random, and the same in each of its calls.
    pub identity: String,
    #[serde(default)]
    pub call: Call,
    #[serde(default)]
    pub purpose: Purpose,
    pub node: Option<u32>,
    /// If another has that number already.
    pub may_be_renumbered: bool,
    /// The two ends of `--nnodes`.
    pub nodes: (u32, u32),
    pub ranks: u32,
    pub host: String,
    pub role: String,
    pub pid: u32,
    pub run_id: Option<String>,
    /// That of the job which it is or was in. It joins no other.
    pub former_run_id: Option<String>,
    /// It writes a report with every rank in it, and so must be told of them all.
    pub writes_report: bool,
    #[serde(default)]
    pub writes_trace: bool,
    /// As the user wrote them, and the one that it listens at.
    #[serde(default)]
    pub meeting_points: Vec<String>,
    pub meeting_point: Option<usize>,
    /// The latest that it knows of.
    pub voters: Option<Voters>,
}

impl Greeting {
    /// False if the caller's meeting point is only the port that this launcher happens to listen on.
    pub fn is_meant_by(&self, caller: &Self) -> bool {
        let Target::MeetingPoint(point) = caller.call.target else { return true };
        self.meeting_point.is_some()
            || caller.run_id.is_some()
            || caller.meeting_points.get(point).is_some_and(|it| self.meeting_points.contains(it))
    }
}

impl fmt::Display for Greeting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the launcher on host {} (pid {})", self.host, self.pid)
    }
}

/// It is repeated until it is answered, and a repeat takes over the link of an earlier try.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// A launcher calls several targets at once. Each such round ends the one before.
    pub round: u32,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Target {
    /// The other end of the present link.
    #[default]
    Link,
    MeetingPoint(usize),
    Voter(SocketAddr),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// It is in no job.
    #[default]
    Join,
    /// It wants a new connection for its link.
    Reconnect,
    /// It has lost its coordinator. With a bid, it offers to be the next.
    Return(Option<Bid>),
    /// It is the coordinator, and tells whoever waits at a meeting point where the job is.
    Invite,
}

/// Which of the launchers that have the record should ask for the votes: the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bid {
    pub epoch: u64,
    pub is_voter: bool,
    /// One that cannot reach a majority must give way to one that may.
    pub failures: Reverse<u32>,
    pub node: Reverse<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Welcome(Welcome),
    Referral(Referral),
    /// From the coordinator of the caller's own job, which goes on without it.
    LeftOut,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Welcome {
    /// The agent in the coordinator's own process has none.
    pub pace: Option<Pace>,
    /// Any node may become the coordinator, so the caller must listen too.
    pub is_elastic: bool,
    /// These three are the coordinator's.
    pub identity: String,
    pub node: u32,
    pub host: String,
}

/// From a launcher that is not the caller's coordinator, or not yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Referral {
    pub identity: String,
    /// Of its job, if it is in one.
    pub voters: Option<Voters>,
    /// It has or founds a new job, under the run id of the caller's.
    pub has_new_job: bool,
}
