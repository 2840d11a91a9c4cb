//! From a launcher's variables to a member of the job's store.

pub(crate) mod card;
mod census;
mod explain;
mod handover;
mod host;
mod lobby;
mod plan;
pub(crate) mod pmi;
mod search;
mod seat;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use census::Census;
pub use explain::Explanation;
use plan::{Plan, Route};
use seat::Seat;

use super::Info;
use super::detect::{Placement, Variables, torchrun};
use super::interface::Interfaces;
use crate::net::Token;
use crate::store::{Server, Store, StoreOptions};
use crate::{Deadline, Kind, Result};

/// Bounds even a join with no deadline, which a firewall would otherwise hang in silence.
const TIME_TO_REACH_A_LIVE_STORE: Duration = Duration::from_secs(60);
/// For what is left once nobody need be waited for: a rank that fails there fails all the others.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);

pub(super) struct Joined {
    pub info: Info,
    pub store: Store,
    /// If this rank hosts the store.
    pub server: Option<Server>,
    pub token: Option<Token>,
    pub host_ip: IpAddr,
}

impl Drop for Joined {
    fn drop(&mut self) {
        handover::end_if_mpi_has_started();
    }
}

pub(super) fn join(store: Option<&str>, deadline: Deadline) -> Result<Joined> {
    torchrun::forward_failures();
    let mut plan = Plan::new(&Variables::of_this_process(), store)?;
    log::info!("the launcher is {}: {}", plan.launcher, plan.reasons.join("; "));
    let route = std::mem::replace(&mut plan.route, Route::Unguided);
    let Placement { rank, world_size, .. } = plan.placement;
    let joined = seat::take(&plan, route, deadline).and_then(|mut seat| {
        match form(&plan, &mut seat, deadline) {
            Ok((info, host_ip)) => {
                log::info!("rank {rank} has joined; its address for peers is {host_ip}");
                let server = seat.host.map(|host| host.server);
                Ok(Joined { info, store: seat.store, server, token: seat.token, host_ip })
            }
            Err(error) => {
                if let Some(host) = seat.host {
                    host.give_up(&error);
                }
                Err(error)
            }
        }
    });
    joined.map_err(|error| {
        error.context(format_args!("rank {rank} of {world_size} ({})", plan.launcher))
    })
}

fn membership(plan: &Plan) -> StoreOptions {
    let Placement { rank, world_size, .. } = plan.placement;
    StoreOptions {
        rank,
        world_size,
        heartbeat_timeout: plan.heartbeat_timeout,
        among_ranks: true,
        ..StoreOptions::default()
    }
}

/// Waits for the other ranks, and learns this one's place and address among them.
fn form(plan: &Plan, seat: &mut Seat, deadline: Deadline) -> Result<(Info, IpAddr)> {
    let given = &plan.placement;
    if given.restarts == 0 && given.world_size > 1 {
        seat.store.wait_for_members(deadline).map_err(|mut error| {
            // Ranks that were given one timeout get one status, though the host's ran out first.
            if seat.host.is_none()
                && error.message.contains(host::OUT_OF_TIME)
                && deadline <= Deadline::after(TIME_TO_FINISH)
            {
                error.kind = Kind::Timeout;
            }
            error
        })?;
    }
    let deadline = deadline.at_least(TIME_TO_FINISH);
    // All this comes before the census, which no rank passes alone and so cannot join again yet.
    if let Some(answering) = seat.answering.take() {
        answering.finish();
    }
    if let Some(lobby) = seat.lobby.take() {
        lobby.clear(deadline)?;
    }
    if let Some(host) = &mut seat.host {
        host.close_doors()?;
    }

    // Our own launcher says everything, and a rank that it restarts has nobody to count with.
    if let Some(info) = stated_in_full(plan).filter(|_| plan.launcher == "pcoord") {
        let host_ip = host_ip(plan, seat, info.node_count == 1, None)?;
        return Ok((info, host_ip));
    }
    let census = Census::take(&seat.store, given.attempt, seat.host.is_some(), deadline)?;
    let proven = census.proven_address(&seat.store, seat.dialled, deadline)?;
    Ok((census.complete(plan.launcher, given), host_ip(plan, seat, census.is_one_node(), proven)?))
}

fn stated_in_full(plan: &Plan) -> Option<Info> {
    let given = &plan.placement;
    Some(Info {
        rank: given.rank,
        world_size: given.world_size,
        local_rank: given.local_rank?,
        local_size: given.local_size?,
        node_rank: given.node_rank?,
        node_count: given.node_count?,
        attempt: given.attempt,
        restarts: given.restarts,
        launcher: plan.launcher,
    })
}

/// The address to give peers: the user's choice, or else one that has been seen to work.
fn host_ip(plan: &Plan, seat: &Seat, is_one_node: bool, proven: Option<IpAddr>) -> Result<IpAddr> {
    let toward_store = seat.store.local_ip();
    match plan.chosen_ip {
        Some(ip) => Ok(ip),
        None if is_one_node => {
            Ok(toward_store.filter(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into()))
        }
        None => {
            let interfaces = Interfaces::of_this_host()?;
            let mut candidates = [proven, toward_store]
                .into_iter()
                .flatten()
                .chain(interfaces.outward().map(|each| each.ip));
            let usable = candidates.find(|&ip| !ip.is_loopback() && interfaces.has(ip));
            Ok(usable.unwrap_or(interfaces.loopback()))
        }
    }
}
