//! `torchrun --no-python`.

use super::error_file::ERROR_FILE;
use super::{Carrier, KnownAddress, Launch, Launcher, Placement, Variables, pcoord, plain};
use crate::Result;

const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
const RESTART_COUNT: &str = "TORCHELASTIC_RESTART_COUNT";
const USE_AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "torchrun",
    variables: &[RUN_ID, RESTART_COUNT, USE_AGENT_STORE, ERROR_FILE],
    world: ["RANK", "WORLD_SIZE"],
    sign,
    read,
};

fn sign(variables: &Variables) -> Option<&'static str> {
    variables
        .first_set(&[RUN_ID, USE_AGENT_STORE])
        .filter(|_| !pcoord::imitates_torchrun(variables))
}

fn read(variables: &Variables) -> Result<Launch> {
    variables.require(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])?;
    let attempt = variables.number_or_zero(RESTART_COUNT)?;
    let mut placement = Placement { attempt, ..plain::placement(variables)? };
    if may_be_virtual(variables, &placement) {
        // Each agent's ranks are consecutive, and the first agent's start at 0.
        let is_first =
            placement.node_rank == Some(0) && Some(placement.rank) < placement.local_size;
        placement.local_rank = is_first.then_some(placement.rank);
    }
    let master = plain::master(variables)?;
    // Neither the restart count nor the master's name: nodes may disagree on both.
    let run = variables.get(RUN_ID).unwrap_or_default();
    let identity = format!("torchrun/{run}/{}", master.port());
    // MASTER_PORT is the agent's, or else is left free for the program's own use of PyTorch.
    let hosts = if placement.is_on_one_node() { Vec::new() } else { vec![master.host()] };
    let known_address = KnownAddress { hosts, port: None, hosted_here: placement.rank == 0 };
    let carrier =
        (variables.get(USE_AGENT_STORE) == Some("True")).then_some(Carrier::Agent(master));
    Ok(Launch { placement, identity, carrier, known_address: Ok(known_address) })
}

/// `--virtual-local-rank` shows each rank one GPU, and gives them all a `LOCAL_RANK` of 0.
fn may_be_virtual(variables: &Variables, placement: &Placement) -> bool {
    placement.local_rank == Some(0)
        && placement.local_size > Some(1)
        && variables.get("CUDA_VISIBLE_DEVICES").is_some_and(|gpus| !gpus.contains(','))
}
