//! Slurm's `srun`. Only a step's variables count: the others describe the whole allocation.

use std::collections::HashMap;

use super::variables::Number;
use super::{
    Carrier, KnownAddress, Launch, Launcher, Placement, PmiServer, Variables, pmi_carrier,
};
use crate::slurm_lists;
use crate::text::quoted;
use crate::{Result, bail};

const JOB: &str = "SLURM_JOB_ID";
const STEP: &str = "SLURM_STEP_ID";
const RANK: &str = "SLURM_PROCID";
const TASKS: &str = "SLURM_STEP_NUM_TASKS";
const LOCAL_RANK: &str = "SLURM_LOCALID";
const TASKS_PER_NODE: &str = "SLURM_STEP_TASKS_PER_NODE";
const NODE: &str = "SLURM_NODEID";
const NODES: &str = "SLURM_STEP_NUM_NODES";
const HOSTS: &str = "SLURM_STEP_NODELIST";
const NODE_NAME: &str = "SLURMD_NODENAME";
const REQUEUES: &str = "SLURM_RESTART_COUNT";

/// Numbers from here up stand for the batch script, salloc's shell and the like.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub(super) static LAUNCHER: Launcher = Launcher {
    name: "slurm",
    variables: &[
        JOB,
        STEP,
        RANK,
        TASKS,
        LOCAL_RANK,
        TASKS_PER_NODE,
        NODE,
        NODES,
        HOSTS,
        NODE_NAME,
        REQUEUES,
    ],
    world: [RANK, TASKS],
    sign,
    read,
};

pub(super) fn sign(variables: &Variables) -> Option<&'static str> {
    let step = variables.get(STEP).and_then(|step| step.parse::<i64>().ok());
    if step.is_some_and(|step| !(0..FIRST_SPECIAL_STEP.into()).contains(&step)) {
        return None;
    }
    // A batch script is given the rank 0, and never another.
    let later_rank = variables.get(RANK).is_some_and(|rank| rank != "0");
    variables.first_set(&[TASKS, STEP]).or(later_rank.then_some(RANK))
}

/// What every task of a step is told, whether it is a rank or a `pcoord run`.
pub struct Step<'a> {
    variables: &'a Variables,
    pub job: u32,
    pub number: u32,
    /// This node's place in `hosts`.
    pub node: Option<Number>,
    pub nodes: Number,
    pub tasks: Number,
}

impl<'a> Step<'a> {
    /// `None` outside a step. A batch script has most of Slurm's variables too, but not these.
    pub fn read(variables: &'a Variables) -> Result<Option<Self>> {
        if sign(variables).is_none() || !variables.has(STEP) || !variables.has(NODES) {
            return Ok(None);
        }
        let nodes = variables.number(NODES)?;
        let mut step = Self {
            variables,
            job: variables.number_or_zero(JOB)?,
            number: variables.number_or_zero(STEP)?,
            node: variables.optional_number(NODE)?,
            nodes,
            tasks: variables.optional_number(TASKS)?.unwrap_or(nodes),
        };
        step.node = step.own_place(&step.hosts().unwrap_or_default()).or(step.node);
        Ok(Some(step))
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.job, self.number)
    }

    /// Node 0 first. Slurm numbers a heterogeneous step's nodes by component, yet lists them sorted.
    /// Only a heterogeneous job names its components: without them, the list's order must do.
    pub fn hosts(&self) -> Result<Vec<String>> {
        let mut components = HashMap::new();
        for number in 0.. {
            let list = |word| self.variables.get(&format!("SLURM_JOB_NODELIST_{word}_{number}"));
            let Some(list) = list("HET_GROUP").or(list("PACK_GROUP")) else { break };
            for host in slurm_lists::expand(list).unwrap_or_default() {
                components.entry(host).or_insert(number);
            }
        }
        let mut hosts = self.listed_hosts()?;
        hosts.sort_by_key(|host| components.get(host));
        Ok(hosts)
    }

    /// In the order of `TASKS_PER_NODE`.
    fn listed_hosts(&self) -> Result<Vec<String>> {
        let hosts = self.variables.get(HOSTS).map_or(Ok(Vec::new()), slurm_lists::expand);
        hosts.map_err(|error| error.context(HOSTS))
    }

    fn own_place(&self, hosts: &[String]) -> Option<Number> {
        let name = self.variables.get(NODE_NAME)?;
        let index = hosts.iter().position(|host| host == name)?;
        let place = Number { name: "the place of SLURMD_NODENAME", value: index as u32 };
        (hosts.len() == self.nodes.value as usize).then_some(place)
    }
}

/// Without a zone, since srun gives every node the same text.
fn master_host(variables: &Variables) -> Option<&str> {
    variables.get("MASTER_ADDR")?.trim().trim_start_matches('[').split(['%', ']']).next()
}

fn read(variables: &Variables) -> Result<Launch> {
    variables.require(&[JOB, STEP, RANK, TASKS, LOCAL_RANK, TASKS_PER_NODE, NODE, NODES, HOSTS])?;
    let Some(step @ Step { node: Some(place), nodes, .. }) = Step::read(variables)? else {
        bail!(Invalid, "{STEP}={} is not a step that srun starts", quoted(variables.text(STEP)?));
    };
    let (local_rank, node) = (variables.number(LOCAL_RANK)?, variables.number(NODE)?);
    let (ordered, listed) = (step.hosts(), step.listed_hosts());
    let is_reordered = ordered.as_ref().ok() != listed.as_ref().ok();
    let listed_place = step.own_place(&listed.unwrap_or_default()).unwrap_or(node);
    let local = (Some(local_rank), local_size(variables, listed_place, nodes)?);
    let placement = Placement {
        attempt: variables.number_or_zero(REQUEUES)?,
        ..Placement::checked(variables, LAUNCHER.world, local, (Some(node), Some(nodes)))?
    };
    let cluster = variables.get("SLURM_CLUSTER_NAME").unwrap_or_default();
    // A requeued job keeps its job and step numbers.
    let identity = format!("slurm/{cluster}/{}/{}", step.name(), placement.attempt);

    let mut hosts = Vec::new();
    if nodes.value > 1 {
        hosts = ordered?;
        if hosts.len() < nodes.value as usize {
            bail!(Invalid, "{HOSTS}={} contradicts {nodes}", quoted(variables.text(HOSTS)?));
        }
        hosts.truncate(1);
        // For clusters whose node names are not host names. The identity rejects a wrong guess.
        hosts.extend(master_host(variables).filter(|name| *name != hosts[0]).map(Into::into));
    }
    // Rank 0 need not be on the first host.
    let hosted_here = place.value == 0 && local_rank.value == 0;
    let known_address = Ok(KnownAddress { hosts, port: None, hosted_here });
    // Slurm's PMIx daemons confuse the two orders too, and then kill the step.
    let carrier =
        carrier(variables, &step.name())?.filter(|it| *it != Carrier::Pmix || !is_reordered);
    Ok(Launch { placement, identity, carrier, known_address })
}

fn local_size(variables: &Variables, node: Number, nodes: Number) -> Result<Option<Number>> {
    let (text, tasks) = (variables.text(TASKS_PER_NODE)?, variables.number(TASKS)?);
    let counts = slurm_lists::task_counts(text).map_err(|error| error.context(TASKS_PER_NODE))?;
    let total: u64 = counts.iter().copied().map(u64::from).sum();
    for (stated, counted) in [(nodes, counts.len() as u64), (tasks, total)] {
        if u64::from(stated.value) != counted {
            bail!(Invalid, "{TASKS_PER_NODE}={} contradicts {stated}", quoted(text));
        }
    }
    let name = "this node's entry of SLURM_STEP_TASKS_PER_NODE";
    Ok(counts.get(node.value as usize).map(|&value| Number { name, value }))
}

/// An outer step's variables are inherited, so those found must be shown to be this step's.
fn carrier(variables: &Variables, step: &str) -> Result<Option<Carrier>> {
    let same = |a, b| variables.get(a) == variables.get(b);
    let namespace = variables.get("PMIX_NAMESPACE").and_then(|n| n.strip_prefix("slurm.pmix."));
    if namespace == Some(step) && same("PMIX_RANK", RANK) {
        return Ok(Some(Carrier::Pmix));
    }
    if variables.get("PMI_JOBID").is_none_or(|id| id == step)
        && same("PMI_RANK", RANK)
        && same("PMI_SIZE", TASKS)
    {
        return pmi_carrier(variables, PmiServer::Slurm);
    }
    Ok(None)
}
