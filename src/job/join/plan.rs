//! How this rank will find its job, decided from what the launcher says.

use std::net::IpAddr;
use std::time::Duration;

use super::pmi_exchange::PmiChannel;
use super::pmi_port;
use crate::job::agent::{Agent, Asker};
use crate::job::detect::pcoord::AgentWay;
use crate::job::detect::{
    self, Carrier, Detection, KnownAddress, Placement, PmiServer, Variables, pcoord,
};
use crate::job::interface::{self, Interfaces};
use crate::job::rejoin::through_agent::Terms;
use crate::net::{Address, Token};
use crate::store::StoreOptions;
use crate::sys::event::Event;
use crate::units::parse_duration;
use crate::{Deadline, Kind, Result, bail};

/// Fixes the port of a store that a rank hosts.
pub const PORT: &str = "PCOORD_PORT";

/// How long a rank or the store may be silent before it is lost.
pub const HEARTBEAT_TIMEOUT: &str = "PCOORD_HEARTBEAT_TIMEOUT";

pub enum Route {
    /// `pcoord run` hosts the store at this address.
    Supervisor(String),
    Alone,
    /// Rank 0 publishes its address through torchrun's store.
    Agent(Address),
    /// Rank 0 publishes its address through PMI or PMIx.
    Pmi(PmiChannel),
    KnownAddress(KnownAddress),
    /// The ranks have nothing in common but the outside store.
    Unguided,
}

pub struct Plan {
    pub launcher: &'static str,
    pub reasons: Vec<String>,
    pub placement: Placement,
    pub identity: String,
    /// A store that the user has named. It may hold a password.
    pub outside: Option<String>,
    /// For the store that the job will use. Without one, rank 0 publishes a random one.
    pub token: Option<Token>,
    pub chosen_ip: Option<IpAddr>,
    pub chosen_port: Option<u16>,
    pub heartbeat_timeout: Option<Duration>,
    /// If a launcher of ours hosts the store, and brings generations together.
    pub agent: Option<AgentWay>,
    /// Where that launcher holds checkpoints.
    pub holder: Option<String>,
}

impl Plan {
    /// Without a `deadline` it contacts nothing, and the plan is only fit to be explained.
    pub fn new(
        variables: &Variables,
        store: Option<&str>,
        deadline: Option<Deadline>,
    ) -> Result<(Self, Route)> {
        let Detection { launcher, mut reasons, mut launch } =
            detect::detect_among(variables, Variables::of_ancestors)?;
        let supervisor = match &launch.carrier {
            Some(Carrier::Supervisor(address)) => Some(address.as_str()),
            _ => None,
        };
        let outside = match store.filter(|address| !address.is_empty()) {
            Some(address) => Some(address).filter(|_| store != supervisor),
            None => pcoord::users_store(variables),
        };
        if let Some((scheme @ ("torch" | "cupy"), _)) = outside.and_then(|it| it.split_once("://"))
        {
            bail!(
                Unsupported,
                "a {scheme}:// store cannot hold a job, since it does not notice lost ranks: \
                 use HOST:PORT or redis://"
            );
        }
        let agent = supervisor.map(|_| AgentWay::read(variables)).transpose()?.flatten();
        if outside.is_some() && agent.as_ref().is_some_and(|way| way.rejoins) {
            bail!(
                Unsupported,
                "--restart rejoin needs the launcher's own store, and another is named"
            );
        }
        if launch.placement.restarts > 0 && outside.is_some_and(|it| it.starts_with("redis://")) {
            bail!(Unsupported, "a job on Redis cannot restart one rank alone: restart them all");
        }
        let agent = agent.filter(|_| outside.is_none());
        let holder = supervisor.and(variables.get(pcoord::HOLDER)).filter(|_| outside.is_none());
        let token = match (supervisor, outside) {
            (Some(_), None) => variables.get(pcoord::TOKEN),
            _ => pcoord::users_token(variables),
        };

        // Before Hydra is called, since it ends the job if a caller hangs up.
        let choices = variables.get(interface::VARIABLE);
        let chosen_ip = choices.map(|it| Interfaces::of_this_host()?.select(it)).transpose()?;
        let chosen_port = variables.has(PORT).then(|| variables.port(PORT)).transpose()?;
        let heartbeat_timeout = heartbeat_timeout(variables)?;

        let carried = match launch.carrier {
            Some(Carrier::Supervisor(address)) => Some(Ok(Route::Supervisor(address))),
            Some(Carrier::PmiPort(address)) => Some(match deadline {
                Some(deadline) => call_hydra(&address, &mut launch.placement, deadline)?,
                None => Ok(Route::Pmi(PmiChannel::Uncalled)),
            }),
            _ if launch.placement.world_size == 1 => Some(Ok(Route::Alone)),
            Some(Carrier::Agent(address)) => Some(Ok(Route::Agent(address))),
            Some(Carrier::Pmix) => Some(PmiChannel::pmix(variables).map(Route::Pmi)),
            Some(Carrier::Pmi { descriptor, server }) => {
                Some(PmiChannel::pmi(descriptor, server).map(Route::Pmi))
            }
            None => None,
        };
        let route = match (carried.transpose(), launch.known_address) {
            (Ok(Some(route)), _) => route,
            (Ok(None), Err(lack)) if outside.is_none() => return Err(lack),
            (Err(obstacle), Err(lack)) if outside.is_none() => {
                let message = format!("{obstacle}; and as for meeting without it, {lack}");
                return Err(Kind::Invalid.error(message));
            }
            (carried, known) => {
                reasons.extend(carried.err().map(|obstacle| obstacle.to_string()));
                known.map_or(Route::Unguided, Route::KnownAddress)
            }
        };
        let plan = Self {
            launcher: launcher.name,
            reasons,
            placement: launch.placement,
            identity: launch.identity,
            outside: outside.map(str::to_owned),
            token: token.and_then(Token::new),
            chosen_ip,
            chosen_port,
            heartbeat_timeout,
            agent,
            holder: holder.map(str::to_owned),
        };
        Ok((plan, route))
    }

    pub fn agent_at(&self, way: &AgentWay) -> Result<Agent> {
        let Placement { local_rank, attempt, restarts, .. } = self.placement;
        let asker = Asker { local_rank: local_rank.unwrap_or(0), attempt, restarts };
        Ok(Agent {
            socket: way.socket.clone(),
            token: self.token.clone(),
            asker,
            closed: Event::new()?,
        })
    }

    pub fn terms(&self) -> Terms {
        Terms { member: self.member(self.token.clone()), chosen_ip: self.chosen_ip }
    }

    /// This rank as a member of the job's store.
    pub fn member(&self, token: Option<Token>) -> StoreOptions {
        let Self { placement: Placement { rank, world_size, .. }, heartbeat_timeout, .. } = *self;
        let defaults = StoreOptions::default();
        StoreOptions { rank, world_size, token, heartbeat_timeout, among_ranks: true, ..defaults }
    }
}

/// Fills in the world size. The inner error leaves the ranks to meet in another way.
fn call_hydra(
    address: &Address,
    placement: &mut Placement,
    deadline: Deadline,
) -> Result<Result<Route>> {
    let call = pmi_port::call(address, placement.rank, deadline)
        .map_err(|error| error.context(format_args!("asking Hydra at PMI_PORT={address}")))?;
    placement.world_size = call.world_size;
    Ok(match call.descriptor {
        Some(descriptor) => PmiChannel::pmi(descriptor, PmiServer::Hydra).map(Route::Pmi),
        None if call.world_size == 1 => Ok(Route::Alone),
        None => Err(Kind::Closed.error("MPI_Finalize or an earlier program has used up PMI_PORT")),
    })
}

fn heartbeat_timeout(variables: &Variables) -> Result<Option<Duration>> {
    let timeout = variables.get(HEARTBEAT_TIMEOUT).map(parse_duration).transpose();
    match timeout.map_err(|error| error.context(HEARTBEAT_TIMEOUT))? {
        Some(timeout) if timeout < Duration::from_secs(1) => {
            bail!(Invalid, "{HEARTBEAT_TIMEOUT} must be at least 1s; a bare number is seconds")
        }
        timeout => Ok(timeout),
    }
}
