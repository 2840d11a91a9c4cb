//! What a pool is asked to be, and the defaults that follow from the machine.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use super::shm::control::{MAX_WORKERS, Shape};
use super::shm::fields::MoreFields;
use super::shm::ring::MAX_SLOTS;
use crate::process::worker::Worker;
use crate::sys::{cpu, resources};
use crate::{Result, bail, slurm_lists};

const DEFAULT_MAX_OUTPUT: usize = 1 << 20;
/// Beyond two tasks for each worker, the default depth grows only while the arena is below this.
const MODEST_ARENA: usize = 256 << 20;

/// Where tasks run.
#[derive(Clone)]
pub enum Mode {
    Threads(Arc<dyn Worker>),
    Inline(Arc<dyn Worker>),
    /// Each is this program again, where the worker is registered; or the `pcoord` command, which
    /// loads `library.so:symbol`.
    Processes {
        worker: String,
        from_library: bool,
    },
}

/// Zero is the default for each number.
#[derive(Clone)]
pub struct Options<'a> {
    pub mode: Mode,
    pub workers: usize,
    pub depth: usize,
    pub max_output: usize,
    pub max_queued: usize,
    pub memory: usize,
    pub ordered: bool,
    pub release_elsewhere: bool,
    pub config: &'a [u8],
    pub env: Vec<OsString>,
    pub seed: u64,
    pub task_timeout: Option<Duration>,
    pub retries: u32,
    /// `None` has no limit.
    pub max_restarts: Option<u64>,
}

impl Options<'_> {
    /// The defaults.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            workers: 0,
            depth: 0,
            max_output: 0,
            max_queued: 0,
            memory: 0,
            ordered: false,
            release_elsewhere: false,
            config: b"",
            env: Vec::new(),
            seed: 0,
            task_timeout: None,
            retries: 0,
            max_restarts: None,
        }
    }

    /// The most bytes that the arena may have.
    pub(crate) fn budget(&self) -> usize {
        if self.memory == 0 { usize::MAX } else { self.memory }
    }

    /// The shape of a pool whose arena has one result in each buffer.
    pub(crate) fn shape(&self) -> Result<Shape> {
        let max_output = if self.max_output == 0 { DEFAULT_MAX_OUTPUT } else { self.max_output };
        let shape = self.grouped_shape(1, max_output, MoreFields::NONE, 16)?;
        Ok(Shape { announce_claims: self.max_queued != 0, ..shape })
    }

    /// The shape for buffers of `group` outputs each, at least `usual_depth` of them by default.
    pub(crate) fn grouped_shape(
        &self,
        group: usize,
        max_output: usize,
        more_fields: MoreFields,
        usual_depth: usize,
    ) -> Result<Shape> {
        if self.task_timeout.is_some() && !matches!(self.mode, Mode::Processes { .. }) {
            bail!(
                Unsupported,
                "task_timeout_ms needs worker processes, since a thread cannot be killed"
            );
        }
        if self.workers > MAX_WORKERS {
            bail!(Limit, "workers is {}; the limit is {MAX_WORKERS}", self.workers);
        }
        let cpus = cpu_share();
        let workers = match (&self.mode, self.workers) {
            (Mode::Inline(_), _) => 1,
            (_, 0) => cpus.min(MAX_WORKERS),
            (_, workers) => workers,
        };
        let mut shape = Shape {
            workers,
            buffers: self.depth,
            group,
            max_output,
            more_fields,
            config_len: self.config.len(),
            cpus,
            seed: self.seed,
            pad_outputs: false,
            timed: self.task_timeout.is_some(),
            announce_claims: false,
        };
        let budget = self.budget();
        let each = shape.buffer_bytes();
        if self.depth == 0 {
            let least = (2 * workers).div_ceil(group).max(2);
            let ample = (4 * workers).div_ceil(group).max(usual_depth);
            shape.buffers = (MODEST_ARENA / each)
                .clamp(least, ample)
                .min(budget / each)
                .min(MAX_SLOTS / group)
                .max(1);
        }
        let (depth, needed) = (shape.buffers, shape.buffers.saturating_mul(each));
        let tasks = depth.saturating_mul(group);
        if tasks > MAX_SLOTS {
            bail!(Limit, "a depth of {depth} holds {tasks} tasks; the limit is {MAX_SLOTS}");
        }
        if needed > budget {
            bail!(
                Limit,
                "a depth of {depth} at {each} bytes each needs {needed} bytes; the memory budget is {budget}"
            );
        }
        Ok(shape)
    }
}

/// Workers enough for `tasks` (0: unknown) taken `batch_size` at a time, within this rank's CPUs.
pub fn suggest_workers(tasks: u64, batch_size: u32) -> usize {
    let batches = if tasks == 0 { u64::MAX } else { tasks.div_ceil(batch_size.max(1).into()) };
    cpu_share().min(MAX_WORKERS).min(batches as usize)
}

/// This rank's part of the CPUs that the ranks on its node may use.
fn cpu_share() -> usize {
    let own = cpu::usable();
    match local_ranks(|name| std::env::var(name).ok()) {
        1 => own,
        ranks => (resources::family_cpus().unwrap_or(0).max(own) / ranks).clamp(1, own),
    }
}

/// How many ranks the launcher says that this node has.
fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> usize {
    let plain = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
    let slurm = || {
        let counts = slurm_lists::task_counts(&variable("SLURM_STEP_TASKS_PER_NODE")?).ok()?;
        // A heterogeneous step numbers its nodes in another order than it lists them.
        let listed = || {
            let name = variable("SLURMD_NODENAME")?;
            let hosts = slurm_lists::expand(&variable("SLURM_STEP_NODELIST")?).ok()?;
            hosts.iter().position(|host| *host == name)
        };
        let node = listed().or_else(|| variable("SLURM_NODEID")?.parse().ok())?;
        counts.get(node).map(|&count| count as usize)
    };
    plain
        .into_iter()
        .find_map(|name| variable(name)?.parse().ok())
        .or_else(slurm)
        .unwrap_or(1)
        .max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(variables: &[(&str, &str)]) -> usize {
        local_ranks(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn each_launcher_tells_how_many_ranks_share_the_node() {
        assert_eq!(ranks(&[]), 1);
        assert_eq!(ranks(&[("LOCAL_WORLD_SIZE", "0")]), 1);
        assert_eq!(ranks(&[("LOCAL_WORLD_SIZE", "x"), ("MPI_LOCALNRANKS", "3")]), 3);
        for (node, expected) in [("0", 4), ("1", 4), ("2", 3), ("3", 1)] {
            assert_eq!(
                ranks(&[("SLURM_NODEID", node), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")]),
                expected
            );
        }
        let heterogeneous = [
            ("SLURM_NODEID", "0"),
            ("SLURMD_NODENAME", "n3"),
            ("SLURM_STEP_NODELIST", "n[1-3]"),
            ("SLURM_STEP_TASKS_PER_NODE", "1(x2),3"),
        ];
        assert_eq!(ranks(&heterogeneous), 3);
    }
}
