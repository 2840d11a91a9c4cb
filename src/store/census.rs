//! The census of a job that is forming: each rank says which node it is on, and learns its place.

use std::collections::HashMap;

use crate::Result;
use crate::net::codec::{Reader, Writer};

/// The first release all-gathers the entries, so their encoding cannot change.
pub const ENTRY_LEN: usize = 13;
const NO_RANK: u32 = u32::MAX;

/// What one rank says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub node: u64,
    pub attempt: u32,
    /// It hosts the store.
    pub serves: bool,
}

impl Entry {
    pub fn encode(self) -> Vec<u8> {
        let mut out = Vec::new();
        out.u64(self.node).u32(self.attempt).u8(self.serves.into());
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut f = Reader(bytes);
        Ok(Self { node: f.u64()?, attempt: f.u32()?, serves: f.u8()? != 0 })
    }
}

/// What one rank needs to know of all the entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub local_rank: u32,
    pub local_size: u32,
    /// Nodes are numbered in the order of their lowest ranks.
    pub node_rank: u32,
    pub node_count: u32,
    /// The highest of any rank.
    pub attempt: u32,
    /// If a rank hosts the store, the lowest rank on another node.
    pub witness: Option<u32>,
    pub is_beside_server: bool,
}

impl Summary {
    /// One for each rank, from the entries in rank order.
    pub fn of_each(entries: &[Entry]) -> impl Iterator<Item = Self> {
        // By node: its number, its ranks, and how many of them have their summaries.
        let mut nodes = HashMap::<u64, (u32, u32, u32)>::new();
        for entry in entries {
            let next = nodes.len() as u32;
            nodes.entry(entry.node).or_insert((next, 0, 0)).1 += 1;
        }
        let server = entries.iter().find(|entry| entry.serves).map(|entry| entry.node);
        let witness = server.and_then(|node| entries.iter().position(|entry| entry.node != node));
        let shared = Self {
            node_count: nodes.len() as u32,
            attempt: entries.iter().map(|entry| entry.attempt).max().unwrap_or(0),
            witness: witness.map(|rank| rank as u32),
            ..Self::default()
        };
        entries.iter().map(move |entry| {
            let node = nodes.entry(entry.node).or_default();
            let (node_rank, local_size, local_rank) = *node;
            node.2 += 1;
            let is_beside_server = server == Some(entry.node);
            Self { local_rank, local_size, node_rank, is_beside_server, ..shared }
        })
    }

    pub fn encode(self) -> Vec<u8> {
        let mut out = Vec::new();
        out.u32(self.local_rank).u32(self.local_size).u32(self.node_rank).u32(self.node_count);
        out.u32(self.attempt).u32(self.witness.unwrap_or(NO_RANK)).u8(self.is_beside_server.into());
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut f = Reader(bytes);
        Ok(Self {
            local_rank: f.u32()?,
            local_size: f.u32()?,
            node_rank: f.u32()?,
            node_count: f.u32()?,
            attempt: f.u32()?,
            witness: Some(f.u32()?).filter(|&rank| rank != NO_RANK),
            is_beside_server: f.u8()? != 0,
        })
    }
}
