//! No launcher: a job of one, unless something shows that there should be more.

use super::{KnownAddress, Launch, Launcher, OVERRIDE, Placement, Variables};
use crate::text::quoted;
use crate::{Result, bail};

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "none",
    variables: &["PET_NNODES", "PMIX_RANK", "JOB_COMPLETION_INDEX"],
    world: ["", ""],
    sign: |_| None,
    read,
};

pub(super) fn reason(variables: &Variables) -> &'static str {
    if variables.has("SLURM_JOB_ID") {
        "this is a Slurm allocation, but srun did not start this process"
    } else if variables.first_set(&["JOB_COMPLETION_INDEX", "PET_NNODES"]).is_some() {
        "this is a Kubernetes pod, but pcoord run did not start this process"
    } else {
        "no launcher's variables are set"
    }
}

fn read(variables: &Variables) -> Result<Launch> {
    if !variables.has(OVERRIDE) {
        if let Some(nodes) =
            variables.get("PET_NNODES").filter(|nodes| !["1", "1:1"].contains(nodes))
        {
            bail!(Invalid, "PET_NNODES={} counts pods, and gives no rank", quoted(nodes));
        }
        if variables.has("PMIX_RANK") {
            bail!(
                Invalid,
                "PMIX_RANK is set, but neither OMPI_COMM_WORLD_RANK nor SLURM_STEP_NUM_TASKS is: \
                 under another launcher, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            );
        }
    }
    Ok(Launch {
        placement: Placement::ALONE,
        identity: "alone".into(),
        carrier: None,
        known_address: Ok(KnownAddress { hosts: Vec::new(), port: None, hosted_here: true }),
    })
}
