//! What the machines are told when they start.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::greeting::Greeting;
use super::voters::Voters;
use crate::launcher::report::Report;
use crate::launcher::survey::ProgressFrom;
use crate::store::Limits;

#[derive(Clone, Default)]
pub struct Settings {
    pub rules: Rules,
    /// This node's.
    pub greeting: Greeting,
    pub join_timeout: Duration,
    /// How long a job with enough nodes waits for more, before it first starts.
    pub last_call: Duration,
    pub left_out: Option<LeftOut>,
    /// It is `pcoord run`, and not a group in a host, which has no status and prints nothing.
    pub is_command: bool,
    /// `None` for a job of one node.
    pub node_timeout: Option<Duration>,
    /// These two become the job's, if this node founds it.
    pub run_id: String,
    pub seed: String,
    /// What `MASTER_ADDR` says while this node has the coordinator.
    pub master_addr: Option<String>,
}

impl Settings {
    /// By the rules of a launcher that has the coordinator.
    pub fn may_lose_coordinator(&self) -> bool {
        self.rules.is_elastic() && self.node_timeout.is_some()
    }
}

/// For a node that has lost its job, and calls again.
#[derive(Clone)]
pub struct LeftOut {
    /// In case it does not get back in.
    pub report: Report,
    pub run_id: String,
    pub time_to_return: Duration,
    pub voters: Option<Voters>,
    /// It goes on listening there, so that the coordinator finds it.
    pub keeps_meeting_point: bool,
    /// Beyond the report's cause.
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Restart {
    /// The whole job, with a fresh store.
    #[default]
    All,
    /// The failed rank alone, while the others carry on.
    Failed,
    /// The failed rank alone, as a newcomer, while the others go on in a new generation.
    Rejoin,
}

/// When ranks are stopped and restarted. Node 0's hold for the whole job, but for the grace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub restart: Restart,
    pub max_restarts: u32,
    /// The first restart is immediate. The second waits this long, and each later one twice as long.
    pub backoff: Duration,
    pub no_retry_codes: Vec<i32>,
    pub grace: Duration,
    /// In place of 0, for a job whose ranks stopped well after a signal.
    pub stopped_exit_code: Option<i32>,
    pub progress_timeout: Option<Duration>,
    pub progress_from: ProgressFrom,
    pub section_timeouts: BTreeMap<String, Duration>,
    /// How long a rank that has joined may be silent; by default the store's own limit.
    pub heartbeat_timeout: Option<Duration>,
    pub least_nodes: u32,
    pub most_nodes: u32,
    /// By default those of `least_nodes`.
    pub min_ranks: Option<u32>,
    pub rank_multiple: u32,
    /// For survivors to rejoin, and for a job to get back to its minimum.
    pub rejoin_timeout: Duration,
    /// The coordinator serves PyTorch's store. Otherwise rank 0 does, perhaps at this port.
    pub torch_store: bool,
    pub torch_port: Option<u16>,
}

impl Rules {
    pub fn has_range(&self) -> bool {
        self.least_nodes < self.most_nodes
    }

    /// Whether nodes may come and go.
    pub fn is_elastic(&self) -> bool {
        self.has_range() || self.restart == Restart::Rejoin
    }

    /// The progress timeout, if it is for the steps that ranks report to the store.
    pub fn step_timeout(&self) -> Option<Duration> {
        self.progress_timeout.filter(|_| self.progress_from == ProgressFrom::Steps)
    }

    pub fn heartbeat_timeout(&self) -> Duration {
        self.heartbeat_timeout.unwrap_or(Limits::default().heartbeat_timeout)
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            restart: Restart::All,
            max_restarts: 0,
            backoff: Duration::from_millis(100),
            no_retry_codes: Vec::new(),
            grace: Duration::from_secs(30),
            stopped_exit_code: None,
            progress_timeout: None,
            progress_from: ProgressFrom::Steps,
            section_timeouts: BTreeMap::new(),
            heartbeat_timeout: None,
            least_nodes: 1,
            most_nodes: 1,
            min_ranks: None,
            rank_multiple: 1,
            rejoin_timeout: Duration::from_secs(600),
            torch_store: false,
            torch_port: None,
        }
    }
}
