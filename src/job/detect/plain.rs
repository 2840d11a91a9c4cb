//! `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, set by a script or an operator.

use super::placement::position;
use super::{KnownAddress, Launch, Launcher, Placement, Variables, pcoord};
use crate::net::Address;
use crate::{Result, bail};

const WORLD: [&str; 2] = ["RANK", "WORLD_SIZE"];
const LOCAL: [&str; 2] = ["LOCAL_RANK", "LOCAL_WORLD_SIZE"];
const NODE: [&str; 2] = ["GROUP_RANK", "GROUP_WORLD_SIZE"];
const MASTER: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "env",
    variables: &[WORLD[0], WORLD[1], LOCAL[0], LOCAL[1], NODE[0], NODE[1], MASTER[0], MASTER[1]],
    world: WORLD,
    sign: |variables| variables.first_set(&[WORLD[0], WORLD[1], LOCAL[0], MASTER[0], MASTER[1]]),
    read,
};

pub(super) fn placement(variables: &Variables) -> Result<Placement> {
    Placement::checked(variables, WORLD, position(variables, LOCAL)?, position(variables, NODE)?)
}

pub(super) fn master(variables: &Variables) -> Result<Address> {
    variables.require(&MASTER)?;
    Address::new(variables.text("MASTER_ADDR")?.trim(), variables.port("MASTER_PORT")?)
        .map_err(|error| error.context("MASTER_ADDR"))
}

/// Rank 0 hosts because it is rank 0, whether or not it knows the name as its own.
pub(super) fn known_address(variables: &Variables, placement: &Placement) -> Result<KnownAddress> {
    let master = master(variables)?;
    let hosted_here = placement.rank == 0;
    Ok(KnownAddress { hosts: vec![master.host()], port: Some(master.port()), hosted_here })
}

fn read(variables: &Variables) -> Result<Launch> {
    let placement = placement(variables)?;
    let known_address = known_address(variables, &placement)
        .map_err(|error| error.context(format_args!("WORLD_SIZE={}", placement.world_size)));
    if let Ok(Some(pods)) = variables.optional_number("PET_NNODES")
        && pods.value < placement.world_size
        && placement.local_rank.is_none()
    {
        bail!(
            Invalid,
            "{pods} and WORLD_SIZE={} show that RANK counts pods: start each pod's ranks with pcoord run",
            placement.world_size
        );
    }
    // Not the master's address: ranks may know it by different names.
    let identity = variables.get(pcoord::RUN_ID).map_or("env".into(), |run| format!("env/{run}"));
    Ok(Launch { placement, identity, carrier: None, known_address })
}
