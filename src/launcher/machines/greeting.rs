//! What a launcher says of itself in the handshake.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    /// Random, and the same in each of its calls. So a later call takes over the link of an earlier.
    pub identity: String,
    /// It has been welcomed before, and calls only to go on.
    pub is_returning: bool,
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
    /// That of the job which it was left out of. It joins no other.
    pub former_run_id: Option<String>,
    /// It writes a report with every rank in it, and so must be told of them all.
    pub writes_report: bool,
}

impl fmt::Display for Greeting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the launcher on host {} (pid {})", self.host, self.pid)
    }
}
