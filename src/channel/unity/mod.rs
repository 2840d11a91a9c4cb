//! Unity ML-Agents: its gRPC method as a transport, and its messages as plain arrays.

pub mod behavior;
mod connection;
mod environment;
pub mod grpc;
pub mod image;
mod launch;
pub mod proto;
pub(super) mod proxy;
mod server;
pub mod side;
pub mod trainer;

pub use environment::{Environment, Settings};
pub use launch::Build;
pub(super) use server::serve;
