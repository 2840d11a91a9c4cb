//! What the coordinator asks of the job's stores, and what it hears from them.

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
    /// The answer is `Told`, and follows any accusation of the rank. It is empty unless `failed`.
    Examine { rank: u32, failed: bool },
    /// The answer is `Status`.
    Status,
}

#[derive(Debug)]
pub enum StoreEvent {
    Started(Result<Attempt, String>),
    Replaced,
    /// Whose departure the store reported to the rank, and from when until when.
    Told {
        of: Option<u32>,
        during: Option<Range<Moment>>,
    },
    Status(Option<JobStatus>),
    Accused {
        rank: u32,
        accusation: Accusation,
    },
    Warning(String),
}
