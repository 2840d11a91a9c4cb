//! Fills in what the flags leave open from the variables of Kubeflow, Slurm and Kubernetes.

use std::str::FromStr;

use super::Choices;
use crate::job::detect::slurm::Step;
use crate::job::detect::{Variables, pcoord};
use crate::net::is_loopback;
use crate::text::quoted;
use crate::{Kind, Result, bail};

/// Below the ephemeral range, and clear of torchrun's.
const SLURM_PORTS: std::ops::Range<u64> = 20_000..29_000;

impl Choices {
    pub(super) fn read_kubeflow(&mut self, env: &Variables) -> Result<()> {
        // Inside a rank, the engine's variables describe the outer launcher.
        if env.has(pcoord::RANK) {
            return Ok(());
        }
        fill(&mut self.ranks, env, "PET_NPROC_PER_NODE")?;
        if self.standalone {
            return Ok(());
        }
        fill(&mut self.nodes, env, "PET_NNODES")?;
        if self.node_range()?.1 > 1 {
            fill(&mut self.node_rank, env, "PET_NODE_RANK")?;
        }
        if self.master_addr.is_none() {
            fill(&mut self.endpoint, env, "PET_RDZV_ENDPOINT")?;
        }
        fill(&mut self.master_addr, env, "PET_MASTER_ADDR")?;
        fill(&mut self.master_port, env, "PET_MASTER_PORT")?;
        fill(&mut self.run_id, env, "PET_RDZV_ID")
    }

    /// True if the job's nodes are those of a step.
    pub(super) fn read_slurm(&mut self, env: &Variables) -> Result<bool> {
        let Some(step) = Step::read(env)? else { return Ok(false) };
        // Nodes cannot meet on a free port, so this is torchrun's way to say "one node".
        if self.nodes.is_none() && self.endpoints().is_ok_and(|all| all[0].port() == 0) {
            return Ok(false);
        }
        let (nodes, tasks) = (step.nodes.value, step.tasks.value);
        if self.nodes.is_none() && nodes > 1 && tasks != nodes {
            bail!(
                Invalid,
                "srun started {tasks} launchers on {nodes} nodes: give it --ntasks-per-node=1, or let it start the program itself"
            );
        }
        self.nodes.get_or_insert(nodes.to_string());
        // With another count, the user is joining steps or splitting one, and the numbers are not ours.
        let (least, most) = self.node_range()?;
        if most == 1 || nodes == 1 && tasks > 1 || nodes < least || least == most && nodes != most {
            return Ok(false);
        }
        self.node_rank = self.node_rank.or(step.node.map(|node| node.value));
        self.run_id.get_or_insert(format!("slurm-{}", step.name()));
        if self.master_addr.is_none() {
            self.master_addr = match users_master(env) {
                Some(host) => Some(host.to_owned()),
                None => step.hosts()?.into_iter().next(),
            };
        }
        fill(&mut self.master_port, env, "MASTER_PORT")?;
        let spread = u64::from(step.job) * 101 + u64::from(step.number);
        self.master_port.get_or_insert(
            (SLURM_PORTS.start + spread % (SLURM_PORTS.end - SLURM_PORTS.start)) as u16,
        );
        Ok(true)
    }

    /// Pod 3 of the Job "train" has the host name "train-3", and is "train-3.SUBDOMAIN" to the others.
    pub(super) fn read_indexed_job(&mut self, env: &Variables) -> Result<()> {
        let index = read::<u32>(env, "JOB_COMPLETION_INDEX")?;
        let Some(index) = index.filter(|_| self.node_range().is_ok_and(|(_, most)| most > 1))
        else {
            return Ok(());
        };
        self.node_rank.get_or_insert(index);
        if self.master_addr.is_none() && !env.has("MASTER_ADDR") {
            let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
            self.master_addr = env.get("HOSTNAME").and_then(|name| first_pod(name, index, &hosts));
        }
        Ok(())
    }
}

/// A loopback `MASTER_ADDR`, as many a shell's profile has, cannot be meant for several nodes.
pub(super) fn users_master(env: &Variables) -> Option<&str> {
    env.get("MASTER_ADDR").map(str::trim).filter(|host| !is_loopback(host))
}

/// Kubernetes writes a pod's full name, "HOST.SUBDOMAIN.NAMESPACE.svc...", into its hosts file. A
/// pod that has none there is taken to be in a subdomain with its Job's name.
pub(super) fn first_pod(host_name: &str, index: u32, hosts: &str) -> Option<String> {
    let pod = host_name.split('.').next()?;
    let job = pod.strip_suffix(&format!("-{index}"))?;
    let mut names = [host_name].into_iter().chain(hosts.split_whitespace());
    let domain = names.find_map(|name| name.strip_prefix(pod)?.strip_prefix('.'));
    Some(format!("{job}-0.{}", domain.and_then(|it| it.split('.').next()).unwrap_or(job)))
}

pub(super) fn read<T: FromStr>(env: &Variables, name: &str) -> Result<Option<T>> {
    let invalid =
        |text| Kind::Invalid.error(format!("{name} has the unusable value {}", quoted(text)));
    env.get(name).map(|text| text.trim().parse().map_err(|_| invalid(text))).transpose()
}

/// A flag wins over a variable.
fn fill<T: FromStr>(choice: &mut Option<T>, env: &Variables, name: &str) -> Result<()> {
    if choice.is_none() {
        *choice = read(env, name)?;
    }
    Ok(())
}
