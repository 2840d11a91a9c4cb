//! A job on several nodes: one launcher on each, started by someone else, meeting at node 0.

mod discover;
mod door;
mod followers;
mod link;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use discover::{Choices, Topology};
pub(super) use door::Door;
pub(super) use followers::{Followers, News};
pub(crate) use link::Link;

use super::layout::Layout;
use super::report::Report;
use crate::net::handshake::Service;

pub(crate) static SERVICE: Service = Service { magic: *b"PCLN", version: 1, name: "launcher" };

/// What a launcher says of itself in the handshake.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub node: Option<u32>,
    pub nodes: u32,
    pub ranks: u32,
    pub host: String,
    pub pid: u32,
    pub run_id: Option<String>,
}

impl fmt::Display for Greeting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the launcher on host {} (pid {})", self.host, self.pid)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub timeout: Duration,
}

/// What the leader says to a node before its first order.
#[derive(Serialize, Deserialize)]
pub(crate) enum Briefing {
    Waiting(String),
    /// The ranks' token is made from `seed`, and from the launchers' token if they have one.
    Plan {
        layout: Layout,
        node: u32,
        run_id: String,
        seed: String,
    },
    GivenUp(Box<Report>),
}
