//! One attempt's stores, on the leader's host.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub store_port: u16,
    pub master_port: u16,
    pub torch_store: bool,
    pub max_restarts: u32,
}
