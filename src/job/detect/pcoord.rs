//! `pcoord run` and `pcoord_group_start`, which host the store and say everything.

use std::path::Path;

use super::error_file::ERROR_FILE;
use super::placement::position;
use super::{Carrier, Launch, Launcher, OVERRIDE, Placement, Variables};
use crate::net::Token;
use crate::process::Command;
use crate::{Kind, Result};

pub const STORE: &str = "PCOORD_STORE";
pub const TOKEN: &str = "PCOORD_TOKEN";
pub const RUN_ID: &str = "PCOORD_RUN_ID";
pub const RANK: &str = "PCOORD_RANK";
pub const WORLD_SIZE: &str = "PCOORD_WORLD_SIZE";
pub const LOCAL_RANK: &str = "PCOORD_LOCAL_RANK";
pub const LOCAL_SIZE: &str = "PCOORD_LOCAL_SIZE";
pub const NODE_RANK: &str = "PCOORD_NODE_RANK";
pub const NODE_COUNT: &str = "PCOORD_NODE_COUNT";
pub const ATTEMPT: &str = "PCOORD_ATTEMPT";
pub const RESTARTS: &str = "PCOORD_RESTARTS";
pub const GENERATION: &str = "PCOORD_GENERATION";
/// The local socket on which the launcher answers its ranks.
pub const AGENT: &str = "PCOORD_AGENT";
/// The local socket on which it holds their checkpoints.
pub const HOLDER: &str = "PCOORD_CHECKPOINT_HOLDER";
/// Set under `--restart rejoin`, where the variables above hold only until the first rejoin.
pub const REJOIN: &str = "PCOORD_REJOIN";
/// The launcher's own store. It is also in `STORE`, unless the user has named another.
pub const LAUNCHER_STORE: &str = "PCOORD_LAUNCHER_STORE";
/// Where the launcher keeps the user's `TOKEN`, since it sets that to its own.
const OUTSIDE_TOKEN: &str = "PCOORD_OUTSIDE_TOKEN";
/// A copy of `ERROR_FILE`, where a launcher of ours has set that.
const OWN_ERROR_FILE: &str = "PCOORD_ERROR_FILE";

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "pcoord",
    variables: &[
        RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_SIZE, NODE_RANK, NODE_COUNT, ATTEMPT, RESTARTS, RUN_ID,
    ],
    world: [RANK, WORLD_SIZE],
    sign,
    read,
};

pub(super) fn sign(variables: &Variables) -> Option<&'static str> {
    variables.first_set(&[RANK, WORLD_SIZE])
}

fn read(variables: &Variables) -> Result<Launch> {
    variables.require(&[RANK, WORLD_SIZE, STORE])?;
    let local = position(variables, [LOCAL_RANK, LOCAL_SIZE])?;
    let node = position(variables, [NODE_RANK, NODE_COUNT])?;
    let attempt = variables.number_or_zero(ATTEMPT)?;
    Ok(Launch {
        placement: Placement {
            attempt,
            restarts: variables.number_or_zero(RESTARTS)?,
            ..Placement::checked(variables, LAUNCHER.world, local, node)?
        },
        identity: identity(variables, attempt),
        carrier: Some(Carrier::Supervisor(own_store(variables).unwrap_or_default().to_owned())),
        known_address: Err(Kind::Invalid.error("pcoord run hosts the store")),
    })
}

/// How a rank reaches its launcher.
pub struct AgentWay {
    pub socket: String,
    pub rejoins: bool,
    /// That in which the rank was started.
    pub generation: u64,
}

impl AgentWay {
    pub fn read(variables: &Variables) -> Result<Option<Self>> {
        let Some(socket) = variables.get(AGENT) else { return Ok(None) };
        let generation = variables.get(GENERATION).and_then(|text| text.parse().ok());
        let generation = generation
            .ok_or_else(|| Kind::Invalid.error(format!("{GENERATION} is not a number")))?;
        Ok(Some(Self { socket: socket.to_owned(), rejoins: variables.has(REJOIN), generation }))
    }
}

/// A run id that the user chose may be used again, but the token is new for each run.
fn identity(variables: &Variables, attempt: u32) -> String {
    let token = variables.get(TOKEN).and_then(Token::new);
    let proof = token.map(|token| token.prove(&[b"job name"])).unwrap_or_default();
    format!("pcoord-{}.{attempt}", hex::encode(&proof[..8]))
}

/// Whether a launcher of ours started this process as that rank of so many.
pub fn is_own_place(rank: u32, world_size: u32) -> bool {
    let is = |name, number: u32| std::env::var(name).is_ok_and(|text| text.parse() == Ok(number));
    is(RANK, rank) && is(WORLD_SIZE, world_size)
}

/// The store of the nearest launcher of ours, even if another launcher runs inside it.
pub fn own_store(variables: &Variables) -> Option<&str> {
    sign(variables).and(variables.get(LAUNCHER_STORE).or(variables.get(STORE)))
}

/// The `PCOORD_STORE` that the user set, as opposed to a launcher of ours.
pub fn users_store(variables: &Variables) -> Option<&str> {
    variables.get(STORE).filter(|&store| Some(store) != own_store(variables))
}

/// The `PCOORD_TOKEN` that the user set, as opposed to a launcher of ours.
pub fn users_token(variables: &Variables) -> Option<&str> {
    variables.get(if sign(variables).is_some() { OUTSIDE_TOKEN } else { TOKEN })
}

/// Lets the ranks of a launcher of ours see the user's token, and not the user's override nor an
/// outer launcher's error file.
pub fn pass_on(command: &mut Command, inherited: &Variables, error_file: Option<&Path>) {
    if let Some(token) = users_token(inherited) {
        command.env(OUTSIDE_TOKEN, token);
    }
    command.env_remove(OVERRIDE);
    match error_file {
        Some(path) => command.env(ERROR_FILE, path).env(OWN_ERROR_FILE, path),
        None => command.env_remove(ERROR_FILE).env_remove(OWN_ERROR_FILE),
    };
}

/// Whether torchrun's variables come from a launcher of ours, and not from a torchrun inside it.
pub(super) fn imitates_torchrun(variables: &Variables) -> bool {
    sign(variables).is_some()
        && variables.get("TORCHELASTIC_RUN_ID") == variables.get(RUN_ID)
        && (!variables.has(ERROR_FILE)
            || variables.get(ERROR_FILE) == variables.get(OWN_ERROR_FILE))
}
