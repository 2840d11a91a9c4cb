//! Works out a launcher's place among the nodes, from its flags and then from the engine's variables.

use std::str::FromStr;
use std::time::Duration;

use super::config::{Cluster, Config, Hosting};
use super::hardware::RankCount;
use super::rendezvous::Rendezvous;
use crate::job::detect::slurm::Step;
use crate::job::detect::{Variables, pcoord};
use crate::net::{Address, Token, is_loopback};
use crate::text::quoted;
use crate::{Kind, Result, bail};

const MOST_NODES: u32 = 16_384;
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const NODE_TIMEOUT: Duration = Duration::from_secs(20);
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
    pub join_timeout: Option<Duration>,
    pub node_timeout: Option<Duration>,
    pub rendezvous: Rendezvous,
}

impl Choices {
    /// What torchrun can do and we cannot, each with what to write instead.
    pub fn refusals(&self, env: &Variables) -> Vec<String> {
        let mut all = self.clone();
        let _ = all.read_kubeflow(env);
        let xpus = all.ranks.filter(|ranks| *ranks == RankCount::PerXpu).map(RankCount::resolve);
        let errors = xpus.into_iter().chain([all.node_count()]).filter_map(Result::err);
        let errors =
            errors.filter(|error| error.kind == Kind::Unsupported).map(|it| it.to_string());
        errors.chain(self.rendezvous.refusals().filter(|_| !self.standalone)).collect()
    }

    /// Fills in the number of ranks and all that concerns the nodes, given the config's variables.
    pub fn apply(mut self, mut config: Config) -> Result<Config> {
        let env = &config.variables;
        self.read_kubeflow(env)?;
        // c10d numbers the nodes itself, so commands that work there may all say 0, or anything.
        let is_rank_binding = self.node_rank.is_some() && !self.rendezvous.is_c10d();
        let is_host_named = self.endpoint.is_some() || self.master_addr.is_some();
        let is_engines = !self.standalone && !env.has(pcoord::RANK);
        let is_in_slurm = is_engines && self.read_slurm(env)?;
        if is_engines {
            self.read_indexed_job(env)?;
        }
        let nodes = self.node_count()?;
        if self.standalone && nodes > 1 {
            bail!(Invalid, "--standalone means one node, but --nnodes is {nodes}");
        }
        if let Some(rank) = self.node_rank.take_if(|rank| *rank >= nodes)
            && !self.rendezvous.is_c10d()
        {
            bail!(
                Invalid,
                "the node rank is {rank}, so --nnodes must be at least {}, not {nodes}",
                u64::from(rank) + 1
            );
        }
        self.check_hosts()?;
        // Slurm's numbers need not begin at a host that the user has named.
        let may_be_another = is_in_slurm && (is_host_named || users_master(env).is_some());
        let is_rank_binding = is_rank_binding || !(self.rendezvous.is_c10d() || may_be_another);
        config.warnings.extend(self.rendezvous.warning());
        if is_engines
            && self.nodes.is_none()
            && read(env, "PET_NODE_RANK").is_ok_and(|it| it > Some(0))
        {
            let why = "PET_NODE_RANK has no effect: without PET_NNODES or --nnodes this node is a job of its own";
            config.warnings.push(why.to_owned());
        }
        match nodes {
            1 => config.may_move_master_port = self.choose_lone_master()?,
            _ => config.cluster = Some(self.cluster(nodes, is_rank_binding, env)?),
        }
        Ok(Config {
            ranks: self.ranks.unwrap_or(RankCount::Exactly(1)).resolve()?,
            run_id: self.run_id,
            master_addr: self.master_addr,
            master_port: self.master_port,
            ..config
        })
    }

    fn check_hosts(&self) -> Result<()> {
        let hosts =
            [("--master-addr", &self.master_addr), ("--local-addr", &self.rendezvous.local_addr)];
        for (flag, host) in
            hosts.into_iter().filter_map(|(flag, host)| Some((flag, host.as_ref()?)))
        {
            if Address::parse(host).is_ok() {
                bail!(Invalid, "{flag} {} has a port: write that in --master-port", quoted(host));
            }
            Address::new(host, 0).map_err(|error| error.context(flag))?;
        }
        Ok(())
    }

    fn cluster(&self, nodes: u32, is_rank_binding: bool, env: &Variables) -> Result<Cluster> {
        let rendezvous = &self.rendezvous;
        let by_rank = self.node_rank.filter(|_| is_rank_binding).map(|rank| rank == 0);
        Ok(Cluster {
            nodes,
            node_rank: self.node_rank,
            hosting: match rendezvous.is_host().or(by_rank) {
                Some(true) => Hosting::Yes,
                Some(false) => Hosting::No,
                None => Hosting::IfAtMeetingPoint,
            },
            meeting_point: self.meeting_point(env)?,
            // A zone would mean nothing on the other nodes.
            local_addr: (rendezvous.local_addr.clone())
                .filter(|host| rendezvous.is_c10d() && !host.contains('%')),
            token: env.get(pcoord::TOKEN).and_then(Token::new),
            join_timeout: self.join_timeout.or(rendezvous.join_timeout()).unwrap_or(JOIN_TIMEOUT),
            node_timeout: self.node_timeout.or(rendezvous.node_timeout()).unwrap_or(NODE_TIMEOUT),
        })
    }

    /// On one node, torchrun takes `MASTER_ADDR` from a static endpoint, or else from `--local-addr`.
    /// True if the port is an endpoint's, which several jobs on one host may share.
    fn choose_lone_master(&mut self) -> Result<bool> {
        let is_static = !self.standalone && !self.rendezvous.is_c10d();
        if is_static && self.endpoint.is_some() {
            let endpoint = self.endpoint()?;
            (self.master_addr, self.master_port) = (Some(endpoint.host()), Some(endpoint.port()));
            return Ok(true);
        } else if !is_static || self.master_port.is_none() {
            self.master_addr = self.rendezvous.local_addr.take().or(self.master_addr.take());
        }
        Ok(false)
    }

    fn node_count(&self) -> Result<u32> {
        let Some(text) = &self.nodes else { return Ok(1) };
        let (least, most) = text.split_once(':').unwrap_or((text, text));
        match (least.trim().parse::<u32>(), most.trim().parse::<u32>()) {
            (Ok(least @ 1..=MOST_NODES), Ok(most)) if least == most => Ok(least),
            (Ok(least), Ok(most)) if least < most => {
                bail!(
                    Unsupported,
                    "--nnodes {least}:{most} is a range, but a job has a fixed size: write --nnodes {most}"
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
        // Inside a rank, the engine's variables describe the outer launcher.
        if env.has(pcoord::RANK) {
            return Ok(());
        }
        fill(&mut self.ranks, env, "PET_NPROC_PER_NODE")?;
        if self.standalone {
            return Ok(());
        }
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

    /// True if the job's nodes are those of a step.
    fn read_slurm(&mut self, env: &Variables) -> Result<bool> {
        let Some(step) = Step::read(env)? else { return Ok(false) };
        // Nodes cannot meet on a free port, so this is torchrun's way to say "one node".
        if self.nodes.is_none() && self.endpoint().is_ok_and(|address| address.port() == 0) {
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
        if nodes == 1 || self.node_count()? != nodes {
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
    fn read_indexed_job(&mut self, env: &Variables) -> Result<()> {
        let index = read::<u32>(env, "JOB_COMPLETION_INDEX")?;
        let Some(index) = index.filter(|_| self.node_count().is_ok_and(|nodes| nodes > 1)) else {
            return Ok(());
        };
        self.node_rank.get_or_insert(index);
        if self.master_addr.is_none() && !env.has("MASTER_ADDR") {
            let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
            self.master_addr = env.get("HOSTNAME").and_then(|name| first_pod(name, index, &hosts));
        }
        Ok(())
    }

    fn endpoint(&self) -> Result<Address> {
        let text = self.endpoint.as_deref().unwrap_or_default().trim();
        let address = Address::new(text, RENDEZVOUS_PORT);
        // With a zone and no port, the first error is the one that names the cause.
        let has_port = text.rsplit_once(['%', ']']).is_none_or(|(_, end)| end.contains(':'));
        let address = if has_port { address.or_else(|_| Address::parse(text)) } else { address };
        address.map_err(|error| error.context("--rdzv-endpoint"))
    }

    fn meeting_point(&self, env: &Variables) -> Result<Address> {
        let address = match (&self.endpoint, self.master_addr.as_deref().or(env.get("MASTER_ADDR")))
        {
            (Some(_), _) => self.endpoint()?,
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

/// A loopback `MASTER_ADDR`, as many a shell's profile has, cannot be meant for several nodes.
fn users_master(env: &Variables) -> Option<&str> {
    env.get("MASTER_ADDR").map(str::trim).filter(|host| !is_loopback(host))
}

/// Kubernetes writes a pod's full name, "HOST.SUBDOMAIN.NAMESPACE.svc...", into its hosts file. A
/// pod that has none there is taken to be in a subdomain with its Job's name.
fn first_pod(host_name: &str, index: u32, hosts: &str) -> Option<String> {
    let pod = host_name.split('.').next()?;
    let job = pod.strip_suffix(&format!("-{index}"))?;
    let mut names = [host_name].into_iter().chain(hosts.split_whitespace());
    let domain = names.find_map(|name| name.strip_prefix(pod)?.strip_prefix('.'));
    Some(format!("{job}-0.{}", domain.and_then(|it| it.split('.').next()).unwrap_or(job)))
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
    fn a_pods_full_name_gives_the_subdomain() {
        let hosts =
            "10.0.0.5\tjs-w-0-10.other.ns\n10.0.0.4\tjs-w-0-1.js.ns.svc.cluster.local\tjs-w-0-1\n";
        assert_eq!(first_pod("js-w-0-1", 1, hosts).unwrap(), "js-w-0-0.js");
        assert_eq!(first_pod("js-w-0-1.js.ns.svc.cluster.local", 1, "").unwrap(), "js-w-0-0.js");
        assert_eq!(first_pod("laptop", 1, hosts), None);
    }

    #[test]
    fn each_back_end_has_timeouts_of_its_own_and_our_flags_win() {
        let seconds = |backend: &str, options: &str, flag: Option<u64>| {
            let (backend, options) = (Some(backend.to_owned()), options.parse().unwrap());
            let choices = Choices {
                rendezvous: Rendezvous { backend, options, local_addr: None },
                endpoint: Some("head".to_owned()),
                join_timeout: flag.map(Duration::from_secs),
                ..nodes("2")
            };
            let cluster = choices.cluster(2, false, &Variables::default()).unwrap();
            (cluster.join_timeout.as_secs(), cluster.node_timeout.as_secs())
        };
        let all = "timeout=7, join_timeout=9,keep_alive_interval=30";
        assert_eq!(seconds("static", all, None), (7, 20));
        assert_eq!(seconds("c10d", all, None), (9, 90));
        assert_eq!(seconds("c10d", all, Some(1)), (1, 90));
        assert_eq!(seconds("c10d", "read_timeout=900,keep_alive_max_attempt=8", None), (900, 40));
    }

    #[test]
    fn flags_win() {
        assert_eq!(resolved(nodes("1"), SRUN), "alone");
        assert_eq!(resolved(Choices { standalone: true, ..Choices::default() }, SRUN), "alone");
        let endpoint = |text: &str| Choices { endpoint: Some(text.to_owned()), ..nodes("3") };
        assert_eq!(resolved(endpoint("[::1]:9"), SRUN), "3 Some(1) [::1]:9");
        assert_eq!(resolved(endpoint("head"), ""), "3 None head:29400");
        assert_eq!(resolved(Choices { nodes: None, ..endpoint("localhost:0") }, SRUN), "alone");
    }

    #[test]
    fn contradictions_are_named() {
        for (choices, variables, part) in [
            (Choices::default(), &*SRUN.replace("TASKS=3", "TASKS=6"), "--ntasks-per-node=1"),
            (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=x", "PET_NODE_RANK"),
            (Choices::default(), "PET_NNODES=2 PET_NODE_RANK=2", "at least 3"),
            (nodes("1:4"), "", "fixed size"),
            (nodes("2"), "PET_MASTER_ADDR=m:1", "--master-port"),
            (nodes("0"), "", "from 1 to"),
            (nodes("2"), "", "--master-addr"),
            (nodes("2"), "MASTER_ADDR=m MASTER_PORT=0", "must all know the port"),
        ] {
            let message = resolved(choices, variables);
            assert!(message.contains(part), "{message}");
        }
    }
}
