//! Starting, reaping and signalling children, and a child's side of its report.

pub mod crash;
pub mod descriptors;
pub mod launch;
pub mod lifeline;
pub mod outermost;
pub mod page;
pub mod startup;
pub mod trace;
pub mod wait;
pub mod warnings;
