//! A checkpoint as `pcoord status` shows it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::series::Series;
use crate::text::one_line;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub directory: Option<String>,
    /// Of the newest that is complete in each place.
    pub step_in_memory: Option<u64>,
    pub step_on_disk: Option<u64>,
    /// The last failure, or why a rank of this node has been waiting.
    pub problem: Option<String>,
}

impl Status {
    pub(super) fn of(series: &Series, is_awaited: bool) -> Self {
        let Series { key, progress, round, trouble, step_on_disk, .. } = series;
        let failure = progress.not_written.as_ref().map(|(_, why)| why.message.clone());
        let wait = round.last_reason.clone().filter(|_| is_awaited);
        Self {
            name: key.name.clone(),
            directory: key.directory.as_ref().map(|path| path.to_string_lossy().into_owned()),
            step_in_memory: progress.whole.and(progress.complete).map(|save| save.step),
            step_on_disk: *step_on_disk,
            problem: failure.or(wait).or(trouble.clone()),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step =
            |step: Option<u64>| step.map_or("none".to_owned(), |step| format!("step {step}"));
        write!(out, "checkpoint {}: {} in memory", self.name, step(self.step_in_memory))?;
        if let Some(directory) = &self.directory {
            write!(out, ", {} on disk in {}", step(self.step_on_disk), one_line(directory))?;
        }
        self.problem.iter().try_for_each(|problem| write!(out, "; {}", one_line(problem)))
    }
}
