//! What the holders of one generation and their leader say to each other, through the store.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::questions::{Found, Reason};
use super::save::{Fault, Outcome, Part, Save, SaveId};

/// A holder's number in a generation. Those of the nodes with ranks come first, from 0.
pub type HolderId = u32;

/// From a holder to the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// Its first.
    Hello(Box<Hello>),
    Holds(Holding),
    /// The next node has refused a copy.
    NotCopied(Part, Fault),
    /// Its share of the save that it was last told to write.
    Wrote(Outcome),
    /// The answer to `Order::Publish`.
    Published(Outcome),
    WriteAgain,
    /// A node with no ranks is still at work on the copies that it was asked for.
    Sending,
    /// A rank has called restore, or has given that up.
    Restoring {
        rank: u32,
        is_waiting: bool,
    },
    /// The answer to `Order::Look`: the newest checkpoint with a sound manifest, and what is
    /// wrong with each newer one.
    Looked(Outcome<(Option<Candidate>, Vec<String>)>),
    Verified(Outcome),
    /// The leader puts its `Reasons` in the queue with this name.
    Why(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    pub ranks: Vec<u32>,
    pub address: String,
    /// From earlier generations.
    pub holdings: Vec<Holding>,
    pub complete: Option<Save>,
    pub written: Option<Save>,
    /// It has heard from an earlier leader, so those two are what the job knew.
    pub knows_the_past: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Holding {
    pub part: Part,
    /// It was committed on this node, and is no copy.
    pub is_own: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub path: OsString,
    pub step: u64,
    /// The size and the checksum of each part.
    pub parts: Vec<(u64, u32)>,
}

/// From the leader to all holders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Progress(Box<Progress>),
    /// Each of these holders sends that rank's part to the next.
    Copy(SaveId, Vec<(HolderId, u32)>),
    /// Each holder writes its own parts, and those that are listed for it.
    Write(Save, Vec<(HolderId, u32)>),
    /// For holder 0, once all have written. If one has failed, it deletes what is there instead.
    Publish {
        save: Save,
        is_whole: bool,
    },
    /// For holder 0: find the newest on disk, or the one before this, which is damaged.
    Look(Option<OsString>),
    /// Each holder checks its share of the files.
    Verify(OsString),
    Restored(Outcome<Box<Found>>),
}

/// How far the saves have come. Each of the first three is at least as new as the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The newest of which every part is held somewhere. None if all such are lost.
    pub whole: Option<Save>,
    /// The newest of which every part has also been copied to a second node.
    pub complete: Option<Save>,
    pub written: Option<Save>,
    /// This generation's saves up to this number are complete or discarded.
    pub settled: u64,
    /// The last two saves were of different steps, so some ranks are a save behind the others. They
    /// must leave out their saves up to this step, or no two would ever match again.
    pub step_to_reach: Option<u64>,
    /// The latest save that went wrong in each way.
    pub discarded: Option<(SaveId, Fault)>,
    pub not_copied: Option<(SaveId, Fault)>,
    pub not_written: Option<(SaveId, Fault)>,
}

impl Progress {
    /// Whether the parts of this save may still be needed.
    pub fn needs(&self, id: SaveId, generation: u64) -> bool {
        let is = |save: Option<Save>| save.is_some_and(|save| save.id == id);
        (id.generation == generation && id.number > self.settled)
            || is(self.whole)
            || (self.whole.is_some() && is(self.complete))
    }
}

/// What each kind of call is waiting for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reasons {
    pub saving: Reason,
    pub writing: Reason,
    pub restoring: Reason,
}

impl Reasons {
    pub fn for_all(reason: Reason) -> Self {
        Self { saving: reason.clone(), writing: reason.clone(), restoring: reason }
    }
}
