//! Following the plan as far as this rank's own connection to the job's store.

use std::net::{IpAddr, SocketAddr};

use super::host::{Host, Site};
use super::plan::{Plan, Route};
use super::pmi_exchange::{self, PmiChannel};
use super::published::{MOST_ADDRESSES, PublishedAddress};
use super::store_exchange::{Answering, StoreExchange};
use super::{TIME_TO_REACH_A_LIVE_STORE, rank_nodes};
use crate::job::detect::KnownAddress;
use crate::job::interface::{self, Interfaces};
use crate::net::{Address, Token, is_loopback, random_hex};
use crate::store::{Store, StoreOptions};
use crate::{Deadline, Kind, Result, bail};

pub struct JobConnection {
    pub store: Store,
    pub token: Option<Token>,
    pub host: Option<Host>,
    /// The address of the serving rank's node, as this rank reached it.
    pub dialled: Option<IpAddr>,
    /// Rank 0 goes on answering until all have joined.
    pub answering: Option<Answering>,
    /// To be emptied then, since its store lives on.
    pub exchange: Option<StoreExchange>,
}

impl JobConnection {
    fn new(store: Store, token: Option<Token>) -> Self {
        Self { store, token, host: None, dialled: None, answering: None, exchange: None }
    }

    fn at(plan: &Plan, address: &str, job: String, deadline: Deadline) -> Result<Self> {
        let member = StoreOptions { job, ..plan.member(plan.token.clone()) };
        Ok(Self::new(Store::connect(address, &member, deadline)?, member.token))
    }

    fn hosting(plan: &Plan, site: Site, at: SocketAddr) -> Result<Self> {
        let token = site.member.token.clone();
        let host = Host::start(plan, site, at)?;
        let connection = Self::new(host.store.clone(), token);
        Ok(Self { host: Some(host), ..connection })
    }

    fn found(site: Site, hosts: &[String], deadline: Deadline) -> Result<Self> {
        let (store, address) = site.search(hosts, deadline)?;
        Ok(Self { dialled: Some(address.ip()), ..Self::new(store, site.member.token) })
    }
}

pub fn to_job(plan: &Plan, route: Route, deadline: Deadline) -> Result<JobConnection> {
    if let Some(address) = &plan.outside {
        return outside(plan, route, address, deadline);
    }
    match route {
        Route::Supervisor(address) => JobConnection::at(plan, &address, String::new(), deadline),
        Route::Alone => serve(plan, None).map(|(connection, _)| connection),
        Route::Agent(agent) => through_agent(plan, &agent, deadline),
        Route::Pmi(channel) => through_pmi(plan, channel, deadline),
        Route::KnownAddress(known) => at_known_address(plan, &known, deadline),
        Route::Unguided => bail!(Internal, "there is no route to the job, and no outside store"),
    }
}

/// Every interface, in a family that suits each address that the other ranks may have been given.
fn wildcard(plan: &Plan, hosts: &[String], interfaces: &Interfaces) -> SocketAddr {
    let needs_ipv6 = plan.chosen_ip.is_some_and(|ip| ip.is_ipv6())
        || hosts.iter().any(|host| host.contains(':'));
    (interfaces.wildcard(needs_ipv6), 0).into()
}

/// The addresses that a serving rank offers.
pub fn offered_addresses(plan: &Plan, interfaces: &Interfaces) -> Vec<IpAddr> {
    let outward: Vec<_> = interfaces.outward().map(|each| each.ip).take(MOST_ADDRESSES).collect();
    match plan.chosen_ip {
        Some(ip) => vec![ip],
        None if plan.placement.is_on_one_node() || outward.is_empty() => {
            vec![interfaces.loopback()]
        }
        None => outward,
    }
}

/// Rank 0 starts the store, where an earlier join has published it, if one has.
fn serve(
    plan: &Plan,
    earlier: Option<PublishedAddress>,
) -> Result<(JobConnection, PublishedAddress)> {
    let interfaces = Interfaces::of_this_host()?;
    let mut published = match earlier {
        Some(published) => published,
        None => PublishedAddress {
            identity: random_hex()?,
            secret: if plan.token.is_some() { String::new() } else { random_hex()? },
            port: 0,
            addresses: offered_addresses(plan, &interfaces),
        },
    };
    let at = match published.addresses[..] {
        [only] if !interfaces.is_ambiguous(only) => (only, 0).into(),
        _ => wildcard(plan, &[], &interfaces),
    };
    let connection = JobConnection::hosting(plan, Site::published(plan, &published), at)?;
    published.port = connection.host.as_ref().map_or(0, |host| host.server.local_addr().port());
    Ok((connection, published))
}

/// `is_fresh`: rank 0 was serving when it published this text, just now.
fn find_published(
    plan: &Plan,
    text: &str,
    is_fresh: bool,
    deadline: Deadline,
) -> Result<JobConnection> {
    let mut published = PublishedAddress::decode(text)?;
    Interfaces::of_this_host()?.sort_by_nearness(&mut published.addresses);
    let hosts: Vec<_> = published.addresses.iter().map(IpAddr::to_string).collect();
    let limit = deadline.min(Deadline::within(is_fresh.then_some(TIME_TO_REACH_A_LIVE_STORE)));
    let found = JobConnection::found(Site::published(plan, &published), &hosts, limit);
    found.map_err(|error| match error.kind {
        Kind::Unreachable => error.context(format_args!(
            "rank 0 has gone, or none of its addresses can be reached ({} chooses one)",
            interface::VARIABLE
        )),
        _ => error.context("joining the store of rank 0"),
    })
}

fn through_pmi(plan: &Plan, channel: PmiChannel, deadline: Deadline) -> Result<JobConnection> {
    if plan.placement.rank != 0 {
        let is_fresh = !matches!(channel, PmiChannel::Used);
        return find_published(plan, &channel.share(None, deadline)?, is_fresh, deadline);
    }
    let earlier =
        pmi_exchange::earlier_offer().as_deref().map(PublishedAddress::decode).transpose()?;
    let serving = serve(plan, earlier);
    let offer = PublishedAddress::encode(serving.as_ref().map(|(_, published)| published));
    let shared = channel.share(Some(offer), deadline);
    serving.and_then(|(connection, _)| shared.map(|_| connection))
}

fn agent_exchange(plan: &Plan, agent: &Address, deadline: Deadline) -> Result<StoreExchange> {
    let store = Store::connect(&format!("torch://{agent}"), &StoreOptions::default(), deadline)
        .map_err(|error| error.context("reaching torchrun's store at MASTER_ADDR:MASTER_PORT"))?;
    StoreExchange::new(store, &plan.identity)
}

fn through_agent(plan: &Plan, agent: &Address, deadline: Deadline) -> Result<JobConnection> {
    let exchange = agent_exchange(plan, agent, deadline)?;
    if plan.placement.rank != 0 {
        return find_published(plan, &exchange.ask(deadline)?, true, deadline);
    }
    let (connection, published) = serve(plan, None)?;
    let answering =
        exchange.answer(PublishedAddress::encode(Ok(&published)), connection.store.clone())?;
    Ok(JobConnection { answering: Some(answering), ..connection })
}

/// A name may be an alias, or resolve to loopback on its own host alone, so it gets every interface.
/// It is never looked up, so it may also resolve late. The port is left 0.
pub fn listening_address(plan: &Plan, known: &KnownAddress, interfaces: &Interfaces) -> SocketAddr {
    let can_bind = |address: SocketAddr| {
        let (ip, has_zone) = (address.ip(), Address::from(address).zone().is_some());
        ip.is_loopback() || interfaces.has(ip) && (has_zone || !interfaces.is_ambiguous(ip))
    };
    let loopback = SocketAddr::new(interfaces.loopback(), 0);
    let exact = match &known.hosts[..] {
        [] => Some(loopback),
        [only] if only == "localhost" => Some(loopback),
        [only] => match Address::new(only, 0) {
            Ok(Address::Numeric(address)) if can_bind(address) => Some(address),
            _ => None,
        },
        _ => None,
    };
    exact.unwrap_or_else(|| wildcard(plan, &known.hosts, interfaces))
}

fn at_known_address(
    plan: &Plan,
    known: &KnownAddress,
    deadline: Deadline,
) -> Result<JobConnection> {
    let (interfaces, site) = (Interfaces::of_this_host()?, Site::known(plan, known));
    if known.hosted_here {
        return JobConnection::hosting(plan, site, listening_address(plan, known, &interfaces));
    }
    let hosts = match &known.hosts[..] {
        [] => vec![interfaces.loopback().to_string()],
        hosts => hosts.to_vec(),
    };
    JobConnection::found(site, &hosts, deadline).map_err(|error| match plan.launcher {
        "slurm" => {
            error.context(format_args!("joining the store of the first task on {}", hosts[0]))
        }
        _ => error.context("joining the store of rank 0"),
    })
}

/// On a store that outlives the job, each run works under a name that no other has had.
fn outside(plan: &Plan, route: Route, address: &str, deadline: Deadline) -> Result<JobConnection> {
    let is_first = plan.placement.rank == 0;
    let own_exchange = |identity: &str| {
        let (token, job) = (plan.token.clone(), "pcoord-lobby".into());
        let observer = StoreOptions { token, job, ..StoreOptions::default() };
        StoreExchange::new(Store::connect(address, &observer, deadline)?, identity)
    };
    let fresh_name = || random_hex().map(|unique| format!("{}-{unique}", plan.launcher));
    let exchange_is_outside = !matches!(route, Route::Agent(_));
    let exchange = match route {
        Route::Supervisor(_) => {
            return JobConnection::at(plan, address, plan.identity.clone(), deadline);
        }
        Route::Alone => return JobConnection::at(plan, address, fresh_name()?, deadline),
        Route::Agent(agent) => agent_exchange(plan, &agent, deadline)?,
        Route::Pmi(channel) => {
            // Rank 0 publishes a random identity, and no address.
            let published = PublishedAddress { identity: random_hex()?, ..Default::default() };
            let offer = is_first.then(|| PublishedAddress::encode(Ok(&published)));
            own_exchange(&PublishedAddress::decode(&channel.share(offer, deadline)?)?.identity)?
        }
        Route::KnownAddress(known) => own_exchange(&exchange_name(plan, &known))?,
        Route::Unguided => own_exchange(&plan.identity)?,
    };
    if !is_first {
        return JobConnection::at(plan, address, exchange.ask(deadline)?, deadline);
    }
    let name = fresh_name()?;
    log::info!("the job's name on the outside store is {name}");
    let connection = JobConnection::at(plan, address, name.clone(), deadline)?;
    let answering = Some(exchange.clone().answer(name, connection.store.clone())?);
    Ok(JobConnection { answering, exchange: exchange_is_outside.then_some(exchange), ..connection })
}

/// Whatever would have kept two jobs apart without an outside store keeps their exchanges apart.
fn exchange_name(plan: &Plan, known: &KnownAddress) -> String {
    // Each host has its own number for a zone.
    let host = known.hosts.first().and_then(|host| host.split('%').next());
    let host = host.filter(|host| !is_loopback(host)).map(str::to_owned);
    let host = host.unwrap_or_else(|| format!("{:016x}", rank_nodes::node_id()));
    format!("{}/{host}/{}", plan.identity, known.port.unwrap_or_default())
}
