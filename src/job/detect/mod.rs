//! Which launcher started this process, and what it says of the job. Nothing here opens a socket.

pub mod error_file;
mod hydra;
mod nesting;
mod none;
mod openmpi;
pub mod pcoord;
mod placement;
mod plain;
pub mod slurm;
#[cfg(test)]
mod tests;
pub mod torchrun;
mod variables;

pub use placement::Placement;
pub use variables::Variables;

use crate::Result;
use crate::net::Address;

/// Names the launcher to believe, in place of detection.
pub const OVERRIDE: &str = "PCOORD_LAUNCHER";

pub struct Launcher {
    /// As in `pcoord_job_info_t`.
    pub name: &'static str,
    /// All that `read` looks at.
    pub variables: &'static [&'static str],
    /// Those of its variables that hold the rank and the world size.
    world: [&'static str; 2],
    /// The variable that shows it to have started this process or an ancestor.
    sign: fn(&Variables) -> Option<&'static str>,
    read: fn(&Variables) -> Result<Launch>,
}

/// From the usually innermost to the usually outermost.
pub static LAUNCHERS: [&Launcher; 7] = [
    &torchrun::LAUNCHER,
    &pcoord::LAUNCHER,
    &openmpi::LAUNCHER,
    &hydra::LAUNCHER,
    &slurm::LAUNCHER,
    &plain::LAUNCHER,
    &none::LAUNCHER,
];

#[derive(Clone, Debug)]
pub struct Launch {
    pub placement: Placement,
    /// The same on all ranks, and, where the launcher allows, unlike that of any other running job.
    pub identity: String,
    pub carrier: Option<Carrier>,
    /// For when there is no carrier, or it cannot be used. An error says what is lacking.
    pub known_address: Result<KnownAddress>,
}

/// The launcher's own means of passing a few bytes from rank 0 to the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// `pcoord run` hosts the job's store itself, at this address.
    Supervisor(String),
    /// The PyTorch store of torchrun's agent.
    Agent(Address),
    Pmix,
    Pmi {
        descriptor: i32,
        server: PmiServer,
    },
    /// Hydra listens here, and tells the world size only to a rank that calls.
    PmiPort(Address),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PmiServer {
    Hydra,
    /// It ends the job if a task greets it twice, so we cannot share it with MPI.
    Slurm,
}

/// An address of the store that every rank can work out by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownAddress {
    /// Names or addresses that the hosting rank may have; none if all ranks are on this node.
    pub hosts: Vec<String>,
    /// `None`: one of the ports that follow from the job's identity.
    pub port: Option<u16>,
    pub hosted_here: bool,
}

pub struct Detection {
    pub launcher: &'static Launcher,
    /// Why that one, and why not the others whose variables are set.
    pub reasons: Vec<String>,
    pub launch: Launch,
}

pub fn detect_among(
    variables: &Variables,
    ancestors: impl Fn() -> Vec<Variables>,
) -> Result<Detection> {
    let (launcher, reasons) = nesting::innermost(variables, ancestors)?;
    let launch = (launcher.read)(variables).map_err(|error| {
        let (name, reason) = (launcher.name, &reasons[0]);
        error.kind.error(format!("{error} (the launcher is {name}, since {reason})"))
    })?;
    Ok(Detection { launcher, reasons, launch })
}

fn pmi_carrier(variables: &Variables, server: PmiServer) -> Result<Option<Carrier>> {
    let descriptor = variables.optional_number("PMI_FD")?;
    Ok(descriptor.map(|number| Carrier::Pmi { descriptor: number.value.cast_signed(), server }))
}
