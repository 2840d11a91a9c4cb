//! The memory that a pool shares with its workers, and the lock-free protocols that run in it.

pub mod arena;
pub mod board;
pub mod library;
pub mod memory;
#[cfg(test)]
mod model;
pub mod ring;
pub mod sleep;
pub mod supply;
