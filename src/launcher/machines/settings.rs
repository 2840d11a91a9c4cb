//! What the machines are told when they start.

use std::time::Duration;

use super::message::Greeting;

#[derive(Clone, Default)]
pub struct Settings {
    pub rules: Rules,
    /// This node's.
    pub greeting: Greeting,
    pub join_timeout: Duration,
    /// `None` for a job of one node.
    pub node_timeout: Option<Duration>,
    /// For messages.
    pub meeting_point: String,
    /// These three go into the plan, if this is node 0.
    pub run_id: String,
    pub seed: String,
    pub master_addr: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Restart {
    /// The whole job, with a fresh store.
    #[default]
    All,
    /// The failed rank alone, while the others carry on.
    Failed,
}

/// When ranks are stopped and restarted. Node 0's hold for the whole job, but for the grace.
#[derive(Clone, Debug)]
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
    /// How long a rank that has joined may be silent; by default the store's own limit.
    pub heartbeat_timeout: Option<Duration>,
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
            heartbeat_timeout: None,
        }
    }
}
