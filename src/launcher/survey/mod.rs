//! What the coordinator asks the nodes about their live ranks, and what it makes of the answers.
//! Nothing here does input or output.

mod odd;
pub mod spans;
pub mod speed;
pub mod stacks;
mod text;
pub mod timing;

use serde::{Deserialize, Serialize};

pub use crate::process::activity::Place;
pub use odd::Comparison;
use stacks::{Group, Stacks};
use timing::Timing;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// Its findings repeat this.
    pub id: u64,
    pub wanted: Wanted,
    /// The job's, for the metrics. A node hears of no other's restart within a generation.
    pub restarts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    /// A `Reading` of each rank.
    Readings {
        with_timing: bool,
        progress_from: ProgressFrom,
    },
    Stacks,
    /// The stacks, several samples of the threads that train, and readings with timings.
    Hang,
}

/// What `--progress-timeout` takes for progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ProgressFrom {
    #[default]
    Steps,
    Output,
    Stacks,
}

/// Of one node, or of several together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub readings: Vec<Reading>,
    pub stacks: Stacks,
    /// A rank whose thread moves is in several.
    pub samples: Vec<Group>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub rank: u32,
    pub step: Option<u64>,
    /// Its marked section, and then pcoord's own if it waits in one.
    pub places: Vec<Place>,
    /// Such as the loader's worker and sample.
    pub waits_for: String,
    pub timing: Option<Timing>,
    /// How long its output or its stack has been the same, and how long it has not woken either.
    pub still_ms: u64,
    pub asleep_ms: u64,
}

impl Findings {
    pub fn add(&mut self, other: Self) {
        self.readings.extend(other.readings);
        self.stacks.add(other.stacks);
        self.samples.extend(other.samples);
    }
}
