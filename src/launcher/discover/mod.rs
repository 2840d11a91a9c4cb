//! Works out a launcher's place among the nodes, from its flags and then from the engine's variables.

mod engines;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::config::{Cluster, Config, Hosting};
use super::hardware::RankCount;
use super::rendezvous::Rendezvous;
use crate::job::detect::{Variables, pcoord};
use crate::net::{Address, Token};
use crate::text::quoted;
use crate::{Kind, Result, bail};
use engines::{read, users_master};

pub(super) const MOST_NODES: u32 = 16_384;
const MOST_MEETING_POINTS: usize = 16;
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const NODE_TIMEOUT: Duration = Duration::from_secs(20);
const LAST_CALL: Duration = Duration::from_secs(30);
/// torchrun's defaults, with `--master-addr` and with `--rdzv-endpoint`.
const MASTER_PORT: u16 = 29_500;
const RENDEZVOUS_PORT: u16 = 29_400;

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
    pub last_call: Option<Duration>,
    pub rendezvous: Rendezvous,
}

impl Choices {
    /// What torchrun can do and we cannot, each with what to write instead.
    pub fn refusals(&self, env: &Variables) -> Vec<String> {
        let mut all = self.clone();
        let _ = all.read_kubeflow(env);
        let xpus = all.ranks.filter(|ranks| *ranks == RankCount::PerXpu).map(RankCount::resolve);
        let errors = xpus.into_iter().filter_map(Result::err);
        let errors =
            errors.filter(|error| error.kind == Kind::Unsupported).map(|it| it.to_string());
        errors.chain(self.rendezvous.refusals().filter(|_| !self.standalone)).collect()
    }

    /// Fills in the number of ranks and all that concerns the nodes, given the config's variables.
    pub fn apply(mut self, mut config: Config) -> Result<Config> {
        let env = &config.variables;
        self.read_kubeflow(env)?;
        let is_rank_given = self.node_rank.is_some();
        let is_host_named = self.endpoint.is_some() || self.master_addr.is_some();
        let is_engines = !self.standalone && !env.has(pcoord::RANK);
        let is_in_slurm = is_engines && self.read_slurm(env)?;
        if is_engines {
            self.read_indexed_job(env)?;
        }
        let (least, nodes) = self.node_range()?;
        if self.standalone && least > 1 {
            bail!(
                Invalid,
                "--standalone means one node, but --nnodes is {}",
                self.nodes.unwrap_or_default()
            );
        }
        let nodes = if self.standalone { 1 } else { nodes };
        (config.rules.least_nodes, config.rules.most_nodes) = (least, nodes);
        // With a range, a higher number is a spare's.
        if let Some(rank) = self.node_rank.take_if(|rank| *rank >= nodes && least == nodes)
            && !self.rendezvous.is_c10d()
        {
            bail!(
                Invalid,
                "the node rank is {rank}, so --nnodes must be at least {}, not {nodes}",
                u64::from(rank) + 1
            );
        }
        self.check_hosts()?;
        // Slurm's numbers need not begin at a host that the user has named. And c10d numbers the
        // nodes itself, so commands that work there may all say 0, or anything.
        let may_be_another = is_in_slurm && (is_host_named || users_master(env).is_some());
        let is_rank_binding = !self.rendezvous.is_c10d() && (is_rank_given || !may_be_another);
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
            _ => config.cluster = Some(self.cluster(is_rank_binding, env)?),
        }
        if config.cluster.as_ref().is_some_and(|it| it.meeting_points.len() > 1)
            && !config.rules.is_elastic()
        {
            bail!(Invalid, "several meeting points need --restart rejoin, or a range in --nnodes");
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

    fn cluster(&self, is_rank_binding: bool, env: &Variables) -> Result<Cluster> {
        let rendezvous = &self.rendezvous;
        let meeting_points = self.meeting_points(env)?;
        let is_single = meeting_points.len() == 1;
        let by_rank = self.node_rank.filter(|_| is_rank_binding && is_single).map(|rank| rank == 0);
        Ok(Cluster {
            node_rank: self.node_rank,
            hosting: match rendezvous.is_host().or(by_rank) {
                Some(true) if is_single => Hosting::Yes,
                Some(false) => Hosting::No,
                _ => Hosting::IfAtMeetingPoint,
            },
            meeting_points,
            // A zone would mean nothing on the other nodes.
            local_addr: (rendezvous.local_addr.clone())
                .filter(|host| rendezvous.is_c10d() && !host.contains('%')),
            token: env.get(pcoord::TOKEN).and_then(Token::new),
            join_timeout: self.join_timeout.or(rendezvous.join_timeout()).unwrap_or(JOIN_TIMEOUT),
            last_call: self.last_call.or(rendezvous.last_call()).unwrap_or(LAST_CALL),
            node_timeout: self.node_timeout.or(rendezvous.node_timeout()).unwrap_or(NODE_TIMEOUT),
        })
    }

    /// On one node, torchrun takes `MASTER_ADDR` from a static endpoint, or else from `--local-addr`.
    /// True if the port is an endpoint's, which several jobs on one host may share.
    fn choose_lone_master(&mut self) -> Result<bool> {
        let is_static = !self.standalone && !self.rendezvous.is_c10d();
        if is_static && self.endpoint.is_some() {
            let endpoint = self.endpoints()?.swap_remove(0);
            (self.master_addr, self.master_port) = (Some(endpoint.host()), Some(endpoint.port()));
            return Ok(true);
        } else if !is_static || self.master_port.is_none() {
            self.master_addr = self.rendezvous.local_addr.take().or(self.master_addr.take());
        }
        Ok(false)
    }

    /// The fewest and the most.
    fn node_range(&self) -> Result<(u32, u32)> {
        let Some(text) = &self.nodes else { return Ok((1, 1)) };
        let (least, most) = text.split_once(':').unwrap_or((text, text));
        match (least.trim().parse::<u32>(), most.trim().parse::<u32>()) {
            (Ok(least @ 1..), Ok(most @ ..=MOST_NODES)) if least <= most => Ok((least, most)),
            (Ok(least), Ok(most)) if least > most => {
                bail!(
                    Invalid,
                    "--nnodes {least}:{most} has its minimum above its maximum: write MIN:MAX"
                )
            }
            _ => bail!(
                Invalid,
                "the number of nodes is {}; it must be from 1 to {MOST_NODES}, or a range MIN:MAX of those",
                quoted(text)
            ),
        }
    }

    /// At least one.
    fn endpoints(&self) -> Result<Vec<Address>> {
        let texts = self.endpoint.as_deref().unwrap_or_default();
        let mut all = Vec::<Address>::new();
        for text in texts.split(',') {
            if text.trim().is_empty() && texts.contains(',') {
                bail!(Invalid, "--rdzv-endpoint has an empty entry: write A,B,C as one word");
            }
            let address = Self::endpoint(text.trim())?;
            if all.iter().any(|it| it.to_string().eq_ignore_ascii_case(&address.to_string())) {
                bail!(Invalid, "--rdzv-endpoint has {address} twice");
            } else if all.len() == MOST_MEETING_POINTS {
                bail!(
                    Limit,
                    "--rdzv-endpoint has more than {MOST_MEETING_POINTS} addresses, the limit"
                );
            }
            all.push(address);
        }
        Ok(all)
    }

    fn endpoint(text: &str) -> Result<Address> {
        let address = Address::new(text, RENDEZVOUS_PORT);
        // With a zone and no port, the first error is the one that names the cause.
        let has_port = text.rsplit_once(['%', ']']).is_none_or(|(_, end)| end.contains(':'));
        let address = if has_port { address.or_else(|_| Address::parse(text)) } else { address };
        address.map_err(|error| error.context("--rdzv-endpoint"))
    }

    fn meeting_points(&self, env: &Variables) -> Result<Vec<Address>> {
        let all = match (&self.endpoint, self.master_addr.as_deref().or(env.get("MASTER_ADDR"))) {
            (Some(_), _) => self.endpoints()?,
            (None, Some(host)) => {
                let port = self
                    .master_port
                    .map_or_else(|| read(env, "MASTER_PORT"), |port| Ok(Some(port)))?;
                let address = Address::new(host, port.unwrap_or(MASTER_PORT));
                vec![address.map_err(|error| error.context("--master-addr"))?]
            }
            (None, None) => bail!(
                Invalid,
                "a job on several nodes needs --master-addr or --rdzv-endpoint: where node 0 is"
            ),
        };
        if let Some(address) = all.iter().find(|it| it.port() == 0) {
            bail!(Invalid, "the nodes cannot meet at {address}: they must all know the port");
        }
        Ok(all)
    }
}
