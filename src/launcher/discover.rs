//! Works out a launcher's place among the nodes, from its flags and then from the engine's variables.

use std::str::FromStr;
use std::time::Duration;

use super::config::{Cluster, Config};
use super::hardware::RankCount;
use crate::job::detect::slurm::Step;
use crate::job::detect::{Variables, pcoord};
use crate::net::{Address, Token};
use crate::text::quoted;
use crate::{Kind, Result, bail};

const MOST_NODES: u32 = 16_384;
/// torchrun's defaults, with `--master-addr` and with `--rdzv-endpoint`.
const MASTER_PORT: u16 = 29_500;
const RENDEZVOUS_PORT: u16 = 29_400;
/// Below the ephemeral range, and clear of the two above.
const SLURM_PORTS: std::ops::Range<u64> = 20_000..29_000;

/// What the flags say.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub standalone: bool,
    pub ranks: Option<RankCount>,
    pub nodes: Option<String>,
    pub node_rank: Option<u32>,
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    pub endpoint: Option<String>,
    pub run_id: Option<String>,
    pub join_timeout: Duration,
    pub node_timeout: Duration,
}

impl Choices {
    /// Fills in the number of ranks and all that concerns the nodes, given the config's variables.
    pub fn apply(mut self, config: Config) -> Result<Config> {
        let env = &config.variables;
        // Inside a rank, the engine's variables describe the outer launcher.
        if !self.standalone && !env.has(pcoord::RANK) {
            self.read_kubeflow(env)?;
            self.read_slurm(env)?;
            self.read_indexed_job(env)?;
        }
        let nodes = self.node_count()?;
        if self.standalone && nodes > 1 {
            bail!(Invalid, "--standalone means one node, but --nnodes is {nodes}");
        }
        if let Some(rank) = self.node_rank.filter(|rank| *rank >= nodes) {
            bail!(
                Invalid,
                "the node rank is {rank}, so --nnodes must be at least {}, not {nodes}",
                u64::from(rank) + 1
            );
        }
        let cluster = (nodes > 1).then(|| {
            self.meeting_point(env).map(|meeting_point| Cluster {
                nodes,
                node_rank: self.node_rank,
                meeting_point,
                token: env.get(pcoord::TOKEN).and_then(Token::new),
                join_timeout: self.join_timeout,
                node_timeout: self.node_timeout,
            })
        });
        if let Some(host) = &self.master_addr {
            Address::new(host, 0).map_err(|error| error.context("--master-addr"))?;
        }
        Ok(Config {
            cluster: cluster.transpose()?,
            ranks: self.ranks.unwrap_or(RankCount::Exactly(1)).resolve()?,
            run_id: self.run_id,
            master_addr: self.master_addr,
            master_port: self.master_port,
            ..config
        })
    }

    fn node_count(&self) -> Result<u32> {
        let Some(text) = &self.nodes else { return Ok(1) };
        let (least, most) = text.split_once(':').unwrap_or((text, text));
        match (least.parse::<u32>(), most.parse::<u32>()) {
            (Ok(least @ 1..=MOST_NODES), Ok(most)) if least == most => Ok(least),
            (Ok(least), Ok(most)) if least < most => {
                bail!(
                    Unsupported,
                    "the number of nodes is the range {text}, but a job has a fixed size"
                )
            }
            _ => bail!(
                Invalid,
                "the number of nodes is {}; it must be from 1 to {MOST_NODES}",
                quoted(text)
            ),
        }
    }

    fn read_kubeflow(&mut self, env: &Variables) -> Result<()> {
        fill(&mut self.ranks, env, "PET_NPROC_PER_NODE")?;
        fill(&mut self.nodes, env, "PET_NNODES")?;
        if self.node_count()? > 1 {
            fill(&mut self.node_rank, env, "PET_NODE_RANK")?;
        }
        if self.master_addr.is_none() {
            fill(&mut self.endpoint, env, "PET_RDZV_ENDPOINT")?;
        }
        fill(&mut self.master_addr, env, "PET_MASTER_ADDR")?;
        fill(&mut self.master_port, env, "PET_MASTER_PORT")?;
        fill(&mut self.run_id, env, "PET_RDZV_ID")
    }

    fn read_slurm(&mut self, env: &Variables) -> Result<()> {
        let Some(step) = Step::read(env)? else { return Ok(()) };
        let (nodes, tasks) = (step.nodes.value, step.tasks.value);
        if self.nodes.is_none() && nodes > 1 && tasks != nodes {
            bail!(
                Invalid,
                "srun started {tasks} launchers on {nodes} nodes: give it --ntasks-per-node=1, or let it start the program itself"
            );
        }
        self.nodes.get_or_insert(nodes.to_string());
        // With another count, the user is joining steps or splitting one, and the numbers are not ours.
        if nodes == 1 || self.node_count()? != nodes {
            return Ok(());
        }
        self.node_rank = self.node_rank.or(step.node.map(|node| node.value));
        self.run_id.get_or_insert(format!("slurm-{}", step.name()));
        if self.master_addr.is_none() {
            self.master_addr = step.hosts()?.into_iter().next();
        }
        let spread = u64::from(step.job) * 101 + u64::from(step.number);
        self.master_port.get_or_insert(
            (SLURM_PORTS.start + spread % (SLURM_PORTS.end - SLURM_PORTS.start)) as u16,
        );
        Ok(())
    }

    /// Pod 3 of the job "train" has the host name "train-3", and is "train-3.train" to the others
    /// if a headless Service and the pods' subdomain have the job's name.
    fn read_indexed_job(&mut self, env: &Variables) -> Result<()> {
        let index = read::<u32>(env, "JOB_COMPLETION_INDEX")?;
        let Some(index) = index.filter(|_| self.node_count().is_ok_and(|nodes| nodes > 1)) else {
            return Ok(());
        };
        self.node_rank.get_or_insert(index);
        let job = env.get("HOSTNAME").and_then(|name| name.strip_suffix(&format!("-{index}")));
        if self.master_addr.is_none() && !env.has("MASTER_ADDR") {
            self.master_addr = job.map(|job| format!("{job}-0.{job}"));
        }
        Ok(())
    }

    fn meeting_point(&self, env: &Variables) -> Result<Address> {
        let address = match (&self.endpoint, self.master_addr.as_deref().or(env.get("MASTER_ADDR")))
        {
            (Some(endpoint), _) => Address::new(endpoint, RENDEZVOUS_PORT)
                .or_else(|_| Address::parse(endpoint))
                .map_err(|error| error.context("--rdzv-endpoint"))?,
            (None, Some(host)) => {
                let port = self
                    .master_port
                    .map_or_else(|| read(env, "MASTER_PORT"), |port| Ok(Some(port)))?;
                Address::new(host, port.unwrap_or(MASTER_PORT))
                    .map_err(|error| error.context("--master-addr"))?
            }
            (None, None) => bail!(
                Invalid,
                "a job on several nodes needs --master-addr or --rdzv-endpoint: where node 0 is"
            ),
        };
        if address.port() == 0 {
            bail!(Invalid, "the nodes cannot meet at {address}: they must all know the port");
        }
        Ok(address)
    }
}

fn read<T: FromStr>(env: &Variables, name: &str) -> Result<Option<T>> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::Target;

    /// "NODES RANK ADDRESS", "alone" or the error.
    fn resolved(choices: Choices, variables: &str) -> String {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        let config =
            Config { variables: pairs.collect(), ..Config::new(Target::Program(vec![]), 1) };
        match choices.apply(config).map(|config| config.cluster) {
            Ok(Some(cluster)) => {
                format!("{} {:?} {}", cluster.nodes, cluster.node_rank, cluster.meeting_point)
            }
            Ok(None) => "alone".to_owned(),
            Err(error) => error.to_string(),
        }
    }

    fn nodes(count: &str) -> Choices {
        Choices { nodes: Some(count.to_owned()), ..Choices::default() }
    }

    const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NUM_TASKS=3 \
        SLURM_NODEID=1 SLURM_STEP_NODELIST=r[1-2]n[08-09],x SLURM_NODELIST=other";

    #[test]
    fn engines_need_no_flags() {
        for (variables, expected) in [
            ("", "alone"),
            (SRUN, "3 Some(1) r1n08:20709"),
            ("SLURM_JOB_ID=7 SLURM_NNODES=4 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_NODEID=0", "alone"),
            (
                "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=j-node-0-0.j PET_MASTER_PORT=29501",
                "2 Some(1) j-node-0-0.j:29501",
            ),
            ("PET_NNODES=2:2 PET_NODE_RANK=0 MASTER_ADDR=m MASTER_PORT=23456", "2 Some(0) m:23456"),
            ("JOB_COMPLETION_INDEX=5 HOSTNAME=sweep-5", "alone"),
            (&format!("{SRUN} PCOORD_RANK=0"), "alone"),
        ] {
            assert_eq!(resolved(Choices::default(), variables), expected);
        }
        assert_eq!(
            resolved(nodes("4"), "JOB_COMPLETION_INDEX=3 HOSTNAME=train-3"),
            "4 Some(3) train-0.train:29500"
        );
    }

    #[test]
    fn flags_win() {
        assert_eq!(resolved(nodes("1"), SRUN), "alone");
        assert_eq!(resolved(Choices { standalone: true, ..Choices::default() }, SRUN), "alone");
        let endpoint = |text: &str| Choices { endpoint: Some(text.to_owned()), ..nodes("3") };
        assert_eq!(resolved(endpoint("[::1]:9"), SRUN), "3 Some(1) [::1]:9");
        assert_eq!(resolved(endpoint("head"), ""), "3 None head:29400");
    }

    #[test]
    fn contradictions_are_named() {
        for (choices, variables, part) in [
            (Choices::default(), &*SRUN.replace("TASKS=3", "TASKS=6"), "--ntasks-per-node=1"),
            (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=x", "PET_NODE_RANK"),
            (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=2", "at least 3"),
            (nodes("1:4"), "", "fixed size"),
            (nodes("0"), "", "from 1 to"),
            (nodes("2"), "", "--master-addr"),
            (nodes("2"), "MASTER_ADDR=m MASTER_PORT=0", "must all know the port"),
        ] {
            let message = resolved(choices, variables);
            assert!(message.contains(part), "{message}");
        }
    }
}
