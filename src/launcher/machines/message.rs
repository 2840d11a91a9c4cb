//! What agents and the coordinator say to each other. `docs/protocol.md` describes the exchange.

use core::net::SocketAddr;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Moment;
use super::consensus;
use super::ending::Ending;
use super::generation::Part;
use super::settings::Restart;
use super::voters::Voters;
use crate::job::agent::{Answer, Request};
use crate::launcher::layout::Layout;
use crate::launcher::report::Report;
use crate::launcher::status::Snapshot;
use crate::launcher::survey::spans::RankSpans;
use crate::launcher::survey::stacks::Stacks;
use crate::launcher::survey::{Findings, Survey};

/// From the coordinator to an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Heartbeat,
    /// Of all nodes. It comes before the plan, to a node that writes a report.
    Layout(Layout),
    Plan(Box<Plan>),
    Generation(Box<Part>),
    Ranks(RankOrder),
    /// The last answer to a process that waits for a generation.
    Dismiss {
        slot: u32,
        answer: Answer,
    },
    Announce(String),
    Status(Box<Snapshot>),
    Survey(Survey),
    /// `None` from a coordinator that has no job to ask.
    Stacks(Option<Box<Stacks>>),
    /// For a node that writes a trace. One that is sent none, not even an empty list, writes none.
    Spans(Vec<RankSpans>),
    /// The coordinator has taken this node for lost, for this reason.
    Excluded(String),
    Finish(Box<Report>),
    /// For every node, at each change.
    Voters(Voters),
    Consensus(Box<consensus::Message>),
    /// The launcher at the other end has become the coordinator.
    Elected,
}

/// A node's part in the job. It holds for all generations.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub layout: Layout,
    pub node: u32,
    /// The job had begun without it.
    pub is_late: bool,
    /// Some node writes a trace, and so needs this one's spans.
    pub is_traced: bool,
    /// These are from node 0's rules.
    pub restart: Restart,
    pub max_restarts: u32,
    pub rejoin_timeout: Duration,
    pub run_id: String,
    /// The ranks' token is made from this, and from the launchers' token if they have one.
    pub seed: String,
}

impl Plan {
    pub fn slots(&self) -> Range<u32> {
        self.layout.slots(self.node)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankOrder {
    /// In the generation that the node was last told of.
    StartAll,
    /// A newcomer has no rank.
    Restart {
        slot: u32,
        restarts: u32,
        rank: Option<u32>,
    },
    /// The `spared` slot's rank may be on its way out with the true cause, so it gets a moment first.
    Stop {
        signal: i32,
        interrupted: bool,
        spared: Option<u32>,
    },
    Kill {
        slot: u32,
    },
    /// End a stuck rank in a way that shows its stack.
    KillWithStack {
        slot: u32,
    },
    FetchStack {
        slot: u32,
        pid: i32,
    },
    /// While there is no store to miss their heartbeats.
    LookForFrozen,
}

impl RankOrder {
    /// `None` if it is for all.
    pub fn slot(&self) -> Option<u32> {
        match *self {
            Self::StartAll | Self::Stop { .. } | Self::LookForFrozen => None,
            Self::Restart { slot, .. }
            | Self::Kill { slot }
            | Self::KillWithStack { slot }
            | Self::FetchStack { slot, .. } => Some(slot),
        }
    }
}

/// From an agent to the coordinator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Heartbeat,
    Rank(RankEvent),
    Interrupted {
        signal: i32,
    },
    /// In place of that, for SIGTERM in a job whose nodes come and go.
    Draining,
    /// Sent only by a launcher that has a `stopped_exit_code`.
    Warned {
        signal: i32,
    },
    StatusWanted,
    StacksWanted,
    Surveyed {
        id: u64,
        findings: Box<Findings>,
    },
    Spans(Vec<RankSpans>),
    /// The last note of an agent to which the coordinator has been silent for too long.
    GivingUp,
    /// Where this launcher listens, and where it has reached the coordinator. It is the first on a link.
    Listening {
        own: SocketAddr,
        coordinator: SocketAddr,
    },
    Consensus(Box<consensus::Message>),
    /// To a new coordinator. It follows a repeat of the notes about each slot's latest process.
    Returned(NodeState),
}

/// Which of the last coordinator's orders have reached a node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeState {
    /// A launcher that missed its first plan has another number than the record may say.
    pub node: u32,
    pub generation: Option<u64>,
    /// By slot, the attempt and the restarts of its latest process.
    pub starts: BTreeMap<u32, (u32, u32)>,
}

/// Each rank that was ordered to start is `Ended` exactly once, even if it never ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RankEvent {
    Started {
        slot: u32,
        pid: i32,
    },
    /// For a generation.
    Waiting {
        slot: u32,
        request: Request,
    },
    /// Between two generations. Otherwise the store tells of it.
    Aborted {
        slot: u32,
        code: i32,
        message: String,
    },
    /// It is stopped, as by SIGSTOP.
    Frozen {
        slot: u32,
    },
    Ended(Ending),
    Stack {
        slot: u32,
        pid: i32,
        stack: String,
    },
}

impl RankEvent {
    pub fn slot(&self) -> u32 {
        match *self {
            Self::Started { slot, .. }
            | Self::Waiting { slot, .. }
            | Self::Aborted { slot, .. }
            | Self::Frozen { slot }
            | Self::Ended(Ending { slot, .. })
            | Self::Stack { slot, .. } => slot,
        }
    }
}

/// What comes in on a link.
#[derive(Clone, Debug)]
pub enum Incoming<M> {
    /// With a reading of the sender's clock.
    Message(M, Moment),
    /// Part of a long message, which is a sign of life too.
    Bytes,
    /// The link has a connection, for the first time or again.
    Connected,
    /// It has none. An orderly close is most likely that of a process that has died.
    Broken { why: String, was_closed: bool },
    /// With the reason. Nothing follows.
    Closed(String),
}
