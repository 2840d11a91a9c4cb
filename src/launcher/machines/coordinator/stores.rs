//! What the coordinator asks of the job's stores, and what it hears from them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::launcher::machines::Moment;
use crate::launcher::machines::message::Attempt;
use crate::launcher::machines::policy::Accusation;
use crate::store::JobStatus;

/// These are carried out in order.
#[derive(Debug)]
pub enum StoreCommand {
    /// Replace the stores with empty ones. The answer is `Started`.
    Start { attempt: u32 },
    /// Forget the rank's last process. The answer is `Replaced`.
    Replace { rank: u32 },
    /// A rank has gone: in good order, or else why not. There is no answer.
    Settle { rank: u32, lost: Option<String> },
    /// For ranks that have ended. The answer is `Told`, and follows any accusation of one of them.
    Examine { failed: Vec<u32> },
    /// The answer is `Status`.
    Status,
}

/// Whose departure the store reported to a rank, and from when until when.
#[derive(Debug)]
pub struct Told {
    pub of: u32,
    pub during: Range<Moment>,
}

#[derive(Debug)]
pub enum StoreEvent {
    Started(Result<Attempt, String>),
    Replaced,
    /// By rank, of those that failed.
    Told(BTreeMap<u32, Told>),
    Status(Option<JobStatus>),
    Accused {
        rank: u32,
        accusation: Accusation,
    },
    Warning(String),
}
