//! What the coordinator asks of the job's stores, and what it hears from them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::launcher::machines::Moment;
use crate::launcher::machines::generation::Ports;
use crate::launcher::machines::policy::Accusation;
use crate::launcher::machines::settings::Rules;
use crate::store::JobStatus;

/// These are carried out in order.
#[derive(Debug)]
pub enum StoreCommand {
    /// Replace the job's store with an empty one, and PyTorch's too unless this is a rejoin. The
    /// answer is `Started`.
    Start { generation: u64, attempt: u32, world_size: u32, is_rejoin: bool, rules: Box<Rules> },
    /// This launcher is no longer the coordinator. The answer is `Stopped`.
    Stop,
    /// Have the ranks rejoin after their next commit. There is no answer.
    CallForRejoin,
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
    Started(Result<Ports, String>),
    Stopped,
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
