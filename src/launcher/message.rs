//! What the job's leader and its nodes say to each other. The leader's own node is told the same.

use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::ending::Ending;
use super::report::Report;
use super::status::Snapshot;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    StartAll(Attempt),
    StartRank { rank: u32, restarts: u32 },
    Stop { signal: i32, interrupted: bool, spared: Option<u32> },
    Seize { rank: u32 },
    Explain { rank: u32, pid: i32 },
    Announce(String),
    Status(Snapshot),
    Finish(Box<Report>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Started {
        rank: u32,
        pid: i32,
    },
    Ended(Ending),
    Explained {
        rank: u32,
        pid: i32,
        stack: String,
    },
    Interrupted {
        signal: i32,
    },
    /// Sent only by a launcher that has a `stopped_exit_code`.
    Warned {
        signal: i32,
    },
    StatusWanted,
}
