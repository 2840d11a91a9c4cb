//! From a launcher's variables to a member of the job's store.

mod connect;
mod explain;
mod host;
mod plan;
pub(crate) mod pmi;
mod pmi_exchange;
pub(crate) mod published;
mod rank_nodes;
mod search;
mod store_exchange;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use connect::JobConnection;
pub use explain::Explanation;
use plan::{Plan, Route};
use rank_nodes::RankNodes;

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
        pmi_exchange::end_if_mpi_has_started();
    }
}

pub(super) fn join(store: Option<&str>, deadline: Deadline) -> Result<Joined> {
    torchrun::forward_failures();
    let mut plan = Plan::new(&Variables::of_this_process(), store)?;
    log::info!("the launcher is {}: {}", plan.launcher, plan.reasons.join("; "));
    let route = std::mem::replace(&mut plan.route, Route::Unguided);
    let Placement { rank, world_size, .. } = plan.placement;
    let joined = connect::to_job(&plan, route, deadline).and_then(|mut connection| {
        match form(&plan, &mut connection, deadline) {
            Ok((info, host_ip)) => {
                log::info!("rank {rank} has joined; its address for peers is {host_ip}");
                let server = connection.host.map(|host| host.server);
                Ok(Joined {
                    info,
                    store: connection.store,
                    server,
                    token: connection.token,
                    host_ip,
                })
            }
            Err(error) => {
                if let Some(host) = connection.host {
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

/// Waits for the other ranks, and learns this one's placement and address among them.
fn form(plan: &Plan, connection: &mut JobConnection, deadline: Deadline) -> Result<(Info, IpAddr)> {
    let given = &plan.placement;
    if given.restarts == 0 && given.world_size > 1 {
        connection.store.wait_for_members(deadline).map_err(|mut error| {
            // Ranks that were given one timeout get one status, though the host's ran out first.
            if connection.host.is_none()
                && error.message.contains(host::OUT_OF_TIME)
                && deadline <= Deadline::after(TIME_TO_FINISH)
            {
                error.kind = Kind::Timeout;
            }
            error
        })?;
    }
    let deadline = deadline.at_least(TIME_TO_FINISH);
    // All this comes before the gathering, which no rank passes alone and so cannot join again yet.
    if let Some(answering) = connection.answering.take() {
        answering.finish();
    }
    if let Some(exchange) = connection.exchange.take() {
        exchange.clear(deadline)?;
    }
    if let Some(host) = &mut connection.host {
        host.mark_formed()?;
    }

    // Our own launcher says everything, and a rank that it restarts has nobody to count with.
    if let Some(info) = stated_in_full(plan).filter(|_| plan.launcher == "pcoord") {
        let host_ip = host_ip(plan, connection, info.node_count == 1, None)?;
        return Ok((info, host_ip));
    }
    let rank_nodes =
        RankNodes::gather(&connection.store, given.attempt, connection.host.is_some(), deadline)?;
    let proven = rank_nodes.proven_address(&connection.store, connection.dialled, deadline)?;
    Ok((
        rank_nodes.complete(plan.launcher, given),
        host_ip(plan, connection, rank_nodes.is_one_node(), proven)?,
    ))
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
fn host_ip(
    plan: &Plan,
    connection: &JobConnection,
    is_one_node: bool,
    proven: Option<IpAddr>,
) -> Result<IpAddr> {
    let toward_store = connection.store.local_ip();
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
