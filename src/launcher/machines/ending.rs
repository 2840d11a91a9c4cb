//! What is known about the end of one rank's process.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Moment;

/// Ranks that ended up to this long before the job was interrupted may have ended of that signal.
pub const INTERRUPTION_FALLOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub slot: u32,
    /// 0 if it could not be started.
    pub pid: i32,
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    /// Such as "exited with code 3".
    pub summary: String,
    pub message: String,
    /// Its node has a stack for it, which takes time to turn into text.
    pub has_stack: bool,
    pub stderr_tail: String,
    /// When it began to fail, if it could say so; otherwise when it was seen to end.
    pub at: Moment,
    /// The signal that we sent while it was still healthy.
    pub stopped_with: Option<i32>,
    /// It had just been told that a peer was gone.
    pub lost_peer: bool,
    /// The rank whose departure the store reported to it. The coordinator fills this in.
    #[serde(skip)]
    pub told_of: Option<u32>,
    /// Someone else's SIGKILL hit it before our signal did. That leaves no time behind, and freeing
    /// a GPU's memory takes so long that peers may notice the closed sockets and exit first.
    pub killed_from_outside: bool,
    /// It has not ended at all, but we have stopped waiting.
    pub unkillable: bool,
    /// Its launcher killed it, for want of a majority of the voters.
    #[serde(default)]
    pub was_fenced: bool,
}

impl Ending {
    /// For a rank that the job ended before.
    pub fn unstarted(slot: u32) -> Self {
        Self { slot, stopped_with: Some(libc::SIGTERM), at: Moment::MAX, ..Self::default() }
    }

    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    pub fn never_started(&self) -> bool {
        self.pid == 0
    }

    pub fn died_of(&self, signal: i32) -> bool {
        self.signal == Some(signal) || self.code == Some(128 + signal)
    }

    /// A scheduler's signal may reach a rank just before it reaches the launcher.
    pub fn credit_to_interruption(&mut self, signal: i32, at: Moment) {
        let is_recent = at.saturating_sub(self.at) < INTERRUPTION_FALLOUT;
        if self.died_of(signal) && signal != libc::SIGKILL && is_recent {
            self.stopped_with = Some(signal);
        }
    }

    /// Whether it ended as a process does that obeys our signal, or is killed for ignoring it.
    pub fn obeyed(&self) -> bool {
        self.stopped_with.is_some_and(|sent| {
            [Some(sent), Some(libc::SIGKILL)].contains(&self.signal)
                || self.code == Some(128 + sent)
        })
    }
}
