//! A holder's part in one generation.

use std::net::IpAddr;

use crate::Result;
use crate::checkpoint::messages::HolderId;
use crate::store::Store;

pub struct Place {
    pub generation: u64,
    pub world_size: u32,
    /// Its own number. For a node with no ranks it is `holders` or more.
    pub holder: HolderId,
    pub holders: u32,
    pub ranks: Vec<u32>,
    pub may_have_spares: bool,
    /// It may block. Neither of these runs until a rank opens a checkpoint.
    pub connect: Box<dyn Fn() -> Result<Store> + Send + Sync>,
    /// The address that other holders call. `None` if there can be no others.
    pub find_ip: Option<Box<dyn Fn() -> Result<IpAddr> + Send + Sync>>,
}

impl Place {
    /// The holder that gets this one's copies.
    pub fn next_holder(&self) -> HolderId {
        (self.holder + 1) % self.holders
    }
}
