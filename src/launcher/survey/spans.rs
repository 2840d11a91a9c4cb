//! What the nodes send for a trace. Times are nanoseconds.

use serde::{Deserialize, Serialize};

use crate::process::activity::BuiltIn;

/// Of one process, while it had this rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankSpans {
    pub rank: u32,
    pub slot: u32,
    pub host: String,
    pub names: Vec<String>,
    pub spans: Vec<Span>,
    /// How many have found no room since the last.
    pub dropped: u64,
}

/// With when it begins.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span(pub u64, pub Kind);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    /// The index of its name, and its length.
    Section(usize, u64),
    /// These two are instants, with a step's number.
    Step(u64),
    Commit(u64),
}

impl Span {
    /// Rejoins and checkpoints have room of their own, so that sections do not crowd them out.
    pub fn is_rare(&self) -> bool {
        match self.1 {
            Kind::Section(name, _) => {
                [BuiltIn::Rejoin as usize, BuiltIn::Checkpoint as usize].contains(&name)
            }
            Kind::Step(_) => false,
            Kind::Commit(_) => true,
        }
    }
}

/// Puts them on another clock.
pub fn shift(all: &mut [RankSpans], to_other: impl Fn(u64) -> u64) {
    all.iter_mut().flat_map(|it| &mut it.spans).for_each(|Span(at, _)| *at = to_other(*at));
}
