//! Following the plan as far as this rank's own place in the job's store.

use std::net::IpAddr;

use super::card::{Card, MOST_ADDRESSES};
use super::handover::{self, Channel};
use super::host::{Host, derived_ports};
use super::lobby::{Answering, Lobby};
use super::plan::{Plan, Route};
use super::search::Search;
use super::{TIME_TO_REACH_A_LIVE_STORE, census, membership};
use crate::job::detect::Venue;
use crate::job::interface::{self, Interfaces};
use crate::net::{Address, Token, random_hex};
use crate::store::{Store, StoreOptions};
use crate::{Deadline, Kind, Result, bail};

pub struct Seat {
    pub store: Store,
    pub token: Option<Token>,
    pub host: Option<Host>,
    /// The address of the serving rank's node, as this rank reached it.
    pub dialled: Option<IpAddr>,
    /// Rank 0 goes on answering until all have joined.
    pub answering: Option<Answering>,
    /// To be emptied then, since its store lives on.
    pub lobby: Option<Lobby>,
}

impl Seat {
    fn new(store: Store, token: Option<Token>) -> Self {
        Self { store, token, host: None, dialled: None, answering: None, lobby: None }
    }

    fn at(plan: &Plan, address: &str, job: String, deadline: Deadline) -> Result<Self> {
        let member = StoreOptions { token: plan.token.clone(), job, ..membership(plan) };
        Ok(Self::new(Store::connect(address, &member, deadline)?, member.token))
    }

    fn hosting(
        plan: &Plan,
        identity: &str,
        token: Option<Token>,
        ip: IpAddr,
        ports: &[u16],
    ) -> Result<Self> {
        let host = Host::start(plan, identity, token.clone(), ip, ports)?;
        let seat = Self::new(host.store.clone(), token);
        Ok(Self { host: Some(host), ..seat })
    }

    fn found_by(search: Search<'_>, deadline: Deadline) -> Result<Self> {
        let token = search.member.token.clone();
        let (store, place) = search.run(deadline)?;
        Ok(Self { dialled: Some(place.ip()), ..Self::new(store, token) })
    }
}

pub fn take(plan: &Plan, route: Route, deadline: Deadline) -> Result<Seat> {
    if let Some(address) = &plan.outside {
        return outside(plan, route, address, deadline);
    }
    match route {
        Route::Supervisor(address) => Seat::at(plan, &address, String::new(), deadline),
        Route::Alone => serve_with_card(plan, None).map(|(seat, _)| seat),
        Route::Agent(agent) => through_agent(plan, &agent, deadline),
        Route::Handover(channel) => through_handover(plan, channel, deadline),
        Route::Venue(venue) => at_venue(plan, &venue, deadline),
        Route::Unguided => bail!(Internal, "there is no route to the job, and no outside store"),
    }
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

/// The port that the card gives, then those for a later join, by when that one may be taken.
fn ports_for(plan: &Plan, card: &Card) -> Vec<u16> {
    match plan.chosen_port {
        Some(port) => vec![port],
        None => [vec![card.port], derived_ports(&card.identity)].concat(),
    }
}

fn token_for(plan: &Plan, card: &Card) -> Option<Token> {
    plan.token.clone().or(Token::new(&card.secret))
}

/// Rank 0 starts the store, as an earlier card promised if there is one.
fn serve_with_card(plan: &Plan, earlier: Option<Card>) -> Result<(Seat, Card)> {
    let interfaces = Interfaces::of_this_host()?;
    let mut card = match earlier {
        Some(card) => card,
        None => Card {
            identity: random_hex()?,
            secret: if plan.token.is_some() { String::new() } else { random_hex()? },
            port: 0,
            addresses: offered_addresses(plan, &interfaces),
        },
    };
    let ip = if let [only] = card.addresses[..] { only } else { interfaces.wildcard() };
    let seat =
        Seat::hosting(plan, &card.identity, token_for(plan, &card), ip, &ports_for(plan, &card))?;
    card.port = seat.host.as_ref().map_or(0, |host| host.server.local_addr().port());
    Ok((seat, card))
}

/// `is_fresh`: rank 0 was serving when it published this card, just now.
fn follow_card(plan: &Plan, text: &str, is_fresh: bool, deadline: Deadline) -> Result<Seat> {
    let mut card = Card::decode(text)?;
    Interfaces::of_this_host()?.sort_by_nearness(&mut card.addresses);
    let search = Search {
        hosts: card.addresses.iter().map(IpAddr::to_string).collect(),
        ports: ports_for(plan, &card),
        identity: &card.identity,
        member: StoreOptions { token: token_for(plan, &card), ..membership(plan) },
    };
    let limit = Deadline::within(is_fresh.then_some(TIME_TO_REACH_A_LIVE_STORE));
    Seat::found_by(search, deadline.min(limit)).map_err(|error| match error.kind {
        Kind::Unreachable => error.context(format_args!(
            "rank 0 has gone, or none of its addresses can be reached ({} chooses one)",
            interface::VARIABLE
        )),
        _ => error.context("joining the store of rank 0"),
    })
}

fn through_handover(plan: &Plan, channel: Channel, deadline: Deadline) -> Result<Seat> {
    if plan.placement.rank != 0 {
        let is_fresh = !matches!(channel, Channel::Used);
        return follow_card(plan, &channel.share(None, deadline)?, is_fresh, deadline);
    }
    let earlier = handover::earlier_offer().as_deref().map(Card::decode).transpose()?;
    let serving = serve_with_card(plan, earlier);
    let shared =
        channel.share(Some(Card::encode(serving.as_ref().map(|(_, card)| card))), deadline);
    serving.and_then(|(seat, _)| shared.map(|_| seat))
}

fn agent_lobby(plan: &Plan, agent: &Address, deadline: Deadline) -> Result<Lobby> {
    let store = Store::connect(&format!("torch://{agent}"), &StoreOptions::default(), deadline)
        .map_err(|error| error.context("reaching torchrun's store at MASTER_ADDR:MASTER_PORT"))?;
    Lobby::new(store, &plan.identity)
}

fn through_agent(plan: &Plan, agent: &Address, deadline: Deadline) -> Result<Seat> {
    let lobby = agent_lobby(plan, agent, deadline)?;
    if plan.placement.rank != 0 {
        return follow_card(plan, &lobby.ask(deadline)?, true, deadline);
    }
    let (seat, card) = serve_with_card(plan, None)?;
    let answering = lobby.answer(Card::encode(Ok(&card)), seat.store.clone())?;
    Ok(Seat { answering: Some(answering), ..seat })
}

pub fn venue_ports(plan: &Plan, venue: &Venue) -> Vec<u16> {
    plan.chosen_port.or(venue.port).map_or_else(|| derived_ports(&plan.identity), |port| vec![port])
}

/// A name may be an alias, or resolve to loopback on its own host alone, so it gets every interface.
pub fn venue_ip(venue: &Venue, interfaces: &Interfaces) -> IpAddr {
    match &venue.hosts[..] {
        [] => interfaces.loopback(),
        [only] if only == "localhost" => interfaces.loopback(),
        [only] => {
            let own =
                only.parse().ok().filter(|ip: &IpAddr| ip.is_loopback() || interfaces.has(*ip));
            own.unwrap_or_else(|| interfaces.wildcard())
        }
        _ => interfaces.wildcard(),
    }
}

fn at_venue(plan: &Plan, venue: &Venue, deadline: Deadline) -> Result<Seat> {
    let (interfaces, ports) = (Interfaces::of_this_host()?, venue_ports(plan, venue));
    let (identity, token) = (&plan.identity, plan.token.clone());
    if venue.hosted_here {
        return Seat::hosting(plan, identity, token, venue_ip(venue, &interfaces), &ports);
    }
    let hosts = match &venue.hosts[..] {
        [] => vec![interfaces.loopback().to_string()],
        hosts => hosts.to_vec(),
    };
    let search =
        Search { hosts, ports, identity, member: StoreOptions { token, ..membership(plan) } };
    Seat::found_by(search, deadline).map_err(|error| match plan.launcher {
        "slurm" => error.context("joining the store of the first task on the step's first node"),
        _ => error.context("joining the store of rank 0"),
    })
}

/// On a store that outlives the job, each run works under a name that no other has had.
fn outside(plan: &Plan, route: Route, address: &str, deadline: Deadline) -> Result<Seat> {
    let is_first = plan.placement.rank == 0;
    let own_lobby = |identity: &str| {
        let visitor = StoreOptions {
            token: plan.token.clone(),
            job: "pcoord-lobby".into(),
            ..StoreOptions::default()
        };
        Lobby::new(Store::connect(address, &visitor, deadline)?, identity)
    };
    let fresh_name = || random_hex().map(|unique| format!("{}-{unique}", plan.launcher));
    let lobby_is_outside = !matches!(route, Route::Agent(_));
    let lobby = match route {
        Route::Supervisor(_) => return Seat::at(plan, address, plan.identity.clone(), deadline),
        Route::Alone => return Seat::at(plan, address, fresh_name()?, deadline),
        Route::Agent(agent) => agent_lobby(plan, &agent, deadline)?,
        Route::Handover(channel) => own_lobby(&shared_identity(is_first, channel, deadline)?)?,
        Route::Venue(venue) => own_lobby(&lobby_name(plan, &venue))?,
        Route::Unguided => own_lobby(&plan.identity)?,
    };
    if !is_first {
        return Seat::at(plan, address, lobby.ask(deadline)?, deadline);
    }
    let name = fresh_name()?;
    log::info!("the job's name on the outside store is {name}");
    let seat = Seat::at(plan, address, name.clone(), deadline)?;
    let answering = Some(lobby.clone().answer(name, seat.store.clone())?);
    Ok(Seat { answering, lobby: lobby_is_outside.then_some(lobby), ..seat })
}

/// A random identity from rank 0, on a card with no address.
fn shared_identity(is_first: bool, channel: Channel, deadline: Deadline) -> Result<String> {
    let card =
        Card { identity: random_hex()?, secret: String::new(), port: 0, addresses: Vec::new() };
    let shared = channel.share(is_first.then(|| Card::encode(Ok(&card))), deadline)?;
    Ok(Card::decode(&shared)?.identity)
}

/// Whatever would have kept two jobs apart without an outside store keeps their lobbies apart.
fn lobby_name(plan: &Plan, venue: &Venue) -> String {
    let is_local = |host: &&String| {
        *host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let host = venue.hosts.first().filter(|host| !is_local(host)).cloned();
    let host = host.unwrap_or_else(|| format!("{:016x}", census::node_id()));
    format!("{}/{host}/{}", plan.identity, venue.port.unwrap_or_default())
}
