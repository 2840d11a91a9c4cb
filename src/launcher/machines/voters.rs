//! The launchers that keep the job's record. Every node knows them, since the next coordinator is one.

use core::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Each bears the loss of one more.
pub const VOTER_COUNTS: [usize; 3] = [1, 3, 5];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Voter {
    pub identity: String,
    pub node: u32,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Voters {
    /// The identity of the launcher that founded it. A run id may be used again.
    pub job: String,
    /// The number of their log. A change of voters begins the next.
    pub epoch: u64,
    /// By node.
    pub list: Vec<Voter>,
}

impl Voters {
    pub fn position(&self, identity: &str) -> Option<usize> {
        self.list.iter().position(|voter| voter.identity == identity)
    }

    pub fn has(&self, identity: &str) -> bool {
        self.position(identity).is_some()
    }

    pub fn are_most(&self, is_so: impl Fn(&Voter) -> bool) -> bool {
        self.list.iter().filter(|voter| is_so(voter)).count() > self.list.len() / 2
    }

    pub fn nodes(&self) -> impl Iterator<Item = u32> {
        self.list.iter().map(|voter| voter.node)
    }
}
