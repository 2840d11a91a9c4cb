//! Hydra, the `mpiexec` of MPICH and its relatives.

use super::placement::position;
use super::{
    Carrier, Launch, Launcher, Placement, PmiServer, Variables, plain, pmi_carrier, slurm,
};
use crate::Result;
use crate::net::Address;

const WORLD: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];
const LOCAL: [&str; 2] = ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
/// With `-pmi-port`, in place of `WORLD` and `PMI_FD`.
const PORT: &str = "PMI_PORT";
const ID: &str = "PMI_ID";

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "hydra",
    variables: &[WORLD[0], WORLD[1], LOCAL[0], LOCAL[1], "PMI_FD", PORT, ID],
    world: WORLD,
    sign,
    read,
};

fn sign(variables: &Variables) -> Option<&'static str> {
    // `srun --mpi=pmi2` sets the PMI variables too.
    let pmi = variables.first_set(&WORLD).filter(|_| slurm::sign(variables).is_none());
    variables.first_set(&[LOCAL[1]]).or(pmi)
}

fn read(variables: &Variables) -> Result<Launch> {
    // With a PMI_JOBID, the other variables are those that srun gave to Hydra's own daemons.
    if variables.has(PORT) && (!variables.has(WORLD[0]) || variables.has("PMI_JOBID")) {
        return read_port(variables);
    }
    let placement =
        Placement::checked(variables, WORLD, position(variables, LOCAL)?, (None, None))?;
    let carrier = pmi_carrier(variables, PmiServer::Hydra)?;
    let mut known_address = plain::known_address(variables, &placement);
    if carrier.is_none() {
        known_address = known_address.map_err(|error| error.context("PMI_FD is not set"));
    }
    Ok(Launch { placement, identity: "hydra".into(), carrier, known_address })
}

fn read_port(variables: &Variables) -> Result<Launch> {
    variables.require(&[PORT, ID])?;
    let address = Address::parse(variables.text(PORT)?).map_err(|error| error.context(PORT))?;
    let placement = Placement::of_unknown_size(variables.number(ID)?, position(variables, LOCAL)?)?;
    Ok(Launch {
        placement,
        identity: "hydra".into(),
        carrier: Some(Carrier::PmiPort(address)),
        known_address: plain::known_address(variables, &placement),
    })
}
