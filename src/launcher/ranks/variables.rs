//! The environment of a rank: pcoord's own variables, and those that torchrun sets.

use std::net::{IpAddr, SocketAddr};

use crate::job::detect::{Variables, pcoord as names};
use crate::launcher::machines::message::{Attempt, Plan};
use crate::net::Token;
use crate::process::Command;

/// What this node's ranks are told about the job, in every attempt.
pub struct JobFacts {
    pub plan: Plan,
    /// As this node reaches it.
    pub coordinator_ip: IpAddr,
    /// What `MASTER_ADDR` says.
    pub master_addr: String,
    pub token: Token,
}

impl JobFacts {
    pub fn set_variables(
        &self,
        command: &mut Command,
        inherited: &Variables,
        attempt: &Attempt,
        rank: u32,
        restarts: u32,
    ) {
        let Plan { layout, node, run_id, .. } = &self.plan;
        let local = layout.ranks(*node);
        let world_size = layout.world_size();
        let numbers: [(&[&str], u32); 10] = [
            (&[names::RANK, "RANK", "ROLE_RANK"], rank),
            (&[names::WORLD_SIZE, "WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size),
            (&[names::LOCAL_RANK, "LOCAL_RANK"], rank - local.start),
            (&[names::LOCAL_SIZE, "LOCAL_WORLD_SIZE"], local.end - local.start),
            (&[names::NODE_RANK, "GROUP_RANK"], *node),
            (&[names::NODE_COUNT, "GROUP_WORLD_SIZE"], layout.node_count()),
            (&[names::ATTEMPT, "TORCHELASTIC_RESTART_COUNT"], attempt.number),
            (&[names::RESTARTS], restarts),
            (&["TORCHELASTIC_MAX_RESTARTS"], attempt.max_restarts),
            (&["MASTER_PORT"], attempt.master_port.into()),
        ];
        for (names, number) in numbers {
            for name in names {
                command.env(name, number.to_string());
            }
        }
        let store = SocketAddr::new(self.coordinator_ip, attempt.store_port).to_string();
        // Any other inherited value is an outer job's, but a Redis server is the user's choice.
        if !inherited.get(names::STORE).is_some_and(|address| address.starts_with("redis://")) {
            command.env(names::STORE, &store);
        }
        names::pass_on(command, inherited);
        command
            .env(names::LAUNCHER_STORE, store)
            .env(names::TOKEN, self.token.secret())
            .env(names::RUN_ID, run_id)
            .env("TORCHELASTIC_RUN_ID", run_id)
            .env("TORCHELASTIC_USE_AGENT_STORE", if attempt.torch_store { "True" } else { "False" })
            // An outer launcher's channels are not the ranks'.
            .env_remove("TORCHELASTIC_ERROR_FILE")
            .env_remove("PMI_FD")
            .env_remove("PMI_RANK")
            .env("ROLE_NAME", "default")
            .env("MASTER_ADDR", &self.master_addr);
    }
}

/// Settings that suit a launched trainer, where the user has made no choice.
pub fn defaults(local_ranks: u32) -> Vec<(&'static str, String)> {
    let mut defaults = vec![
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".to_owned()),
    ];
    if local_ranks > 1 {
        let share = crate::sys::cpu::usable() / local_ranks as usize;
        defaults.push(("OMP_NUM_THREADS", share.max(1).to_string()));
    }
    defaults.retain(|(name, _)| std::env::var_os(name).is_none());
    defaults
}
