//! Open MPI's `mpirun`.

use super::placement::position;
use super::{Carrier, KnownAddress, Launch, Launcher, Placement, Variables, plain};
use crate::{Result, bail};

const WORLD: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const LOCAL: [&str; 2] = ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"];

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "openmpi",
    variables: &[WORLD[0], WORLD[1], LOCAL[0], LOCAL[1], "PMIX_RANK", "PMIX_NAMESPACE"],
    world: WORLD,
    sign: |variables| variables.first_set(&WORLD),
    read,
};

fn read(variables: &Variables) -> Result<Launch> {
    // OMPI_COMM_WORLD_NODE_RANK is a rank within the node, not the node's own.
    let placement =
        Placement::checked(variables, WORLD, position(variables, LOCAL)?, (None, None))?;
    let pmix_rank = variables.optional_number("PMIX_RANK")?;
    if let Some(pmix_rank) = pmix_rank.filter(|rank| rank.value != placement.rank) {
        bail!(Invalid, "{pmix_rank} contradicts {}={}", WORLD[0], placement.rank);
    }
    let namespace = variables.get("PMIX_NAMESPACE");
    let known_address = match namespace {
        Some(_) if placement.is_on_one_node() => {
            Ok(KnownAddress { hosts: Vec::new(), port: None, hosted_here: placement.rank == 0 })
        }
        Some(_) => plain::known_address(variables, &placement),
        None => plain::known_address(variables, &placement)
            .map_err(|error| error.context("PMIX_NAMESPACE is not set")),
    };
    // Version 4's namespace has 16 bits for the mpirun, which its server's address makes unique.
    let server = variables.get("OMPI_MCA_orte_hnp_uri").and_then(|uri| uri.rsplit(':').next());
    let identity =
        format!("openmpi/{}/{}", namespace.unwrap_or_default(), server.unwrap_or_default());
    Ok(Launch { placement, identity, carrier: namespace.map(|_| Carrier::Pmix), known_address })
}
