//! `torchrun --no-python`.

use std::path::Path;
use std::time::SystemTime;

use super::{Carrier, KnownAddress, Launch, Launcher, Placement, Variables, pcoord, plain};
use crate::Result;
use crate::text::printable;

const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
const RESTART_COUNT: &str = "TORCHELASTIC_RESTART_COUNT";
const USE_AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";
const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "torchrun",
    variables: &[RUN_ID, RESTART_COUNT, USE_AGENT_STORE, ERROR_FILE],
    world: ["RANK", "WORLD_SIZE"],
    sign,
    read,
};

fn sign(variables: &Variables) -> Option<&'static str> {
    // `pcoord run` sets all of torchrun's variables but the error file.
    let imitated = pcoord::sign(variables).is_some()
        && variables.get(RUN_ID) == variables.get(pcoord::RUN_ID)
        && !variables.has(ERROR_FILE);
    variables.first_set(&[RUN_ID, USE_AGENT_STORE]).filter(|_| !imitated)
}

fn read(variables: &Variables) -> Result<Launch> {
    variables.require(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])?;
    let attempt = variables.number_or_zero(RESTART_COUNT)?;
    let placement = Placement { attempt, ..plain::placement(variables)? };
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

/// From now on, what this process gives `pcoord_fail` also reaches torchrun's summary.
pub fn forward_failures() {
    let Some(path) = std::env::var_os(ERROR_FILE).filter(|path| !path.is_empty()) else { return };
    crate::process::set_failure_hook(move |message| {
        if let Err(cause) = write_error_file(Path::new(&path), message) {
            log::warn!("the failure was not written to {ERROR_FILE}: {cause}");
        }
    });
}

fn write_error_file(path: &Path, message: &str) -> std::io::Result<()> {
    let message = printable(message);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    // The summary shows the call stack and not the message.
    let details = serde_json::json!({ "py_callstack": message, "timestamp": now.to_string() });
    let report = serde_json::json!({ "message": { "message": message, "extraInfo": details } });
    // The agent dies if it reads half a file.
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}", nix::unistd::gettid()));
    let outcome =
        std::fs::write(&draft, report.to_string()).and_then(|()| std::fs::rename(&draft, path));
    outcome.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}
