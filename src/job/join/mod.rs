//! From a launcher's variables to a member of the job's store.

mod connect;
mod explain;
mod host;
mod plan;
pub(crate) mod pmi;
mod pmi_exchange;
mod pmi_port;
pub(crate) mod published;
mod rank_nodes;
mod search;
mod store_exchange;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use connect::JobConnection;
pub use explain::Explanation;
use plan::Plan;
use rank_nodes::{RankNodes, Unnumbered};

use super::Job;
use super::detect::{Placement, Variables, error_file};
use super::interface::Interfaces;
use crate::store::Store;
use crate::{Deadline, Error, Kind, Result};

/// Bounds even a join with no deadline, which a firewall would otherwise hang in silence.
const TIME_TO_REACH_A_LIVE_STORE: Duration = Duration::from_secs(60);
/// For what is left once nobody need be waited for: a rank that fails there fails all the others.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);

impl Job {
    /// Returns once every rank has joined. `store` overrides `PCOORD_STORE` and the launcher's.
    pub fn join(store: Option<&str>, deadline: Deadline) -> Result<Self> {
        error_file::forward_failures();
        let (plan, route) = Plan::new(&Variables::of_this_process(), store, Some(deadline))?;
        let (launcher, Placement { rank, world_size, .. }) = (plan.launcher, plan.placement);
        log::info!("the launcher is {launcher}: {}", plan.reasons.join("; "));
        let of_this_rank =
            |error: Error| error.context(format_args!("rank {rank} of {world_size} ({launcher})"));
        let mut connection = connect::to_job(&plan, route, deadline).map_err(of_this_rank)?;
        let formed = form(&plan, &mut connection, deadline);
        if let (Err(error), Some(host)) = (&formed, &connection.host) {
            host.give_up(error);
        }
        let (info, host_ip) = formed.map_err(of_this_rank)?;
        log::info!("rank {rank} has joined; its address for peers is {host_ip}");
        let JobConnection { store, token, host, .. } = connection;
        let (server, (peer_lost, stop_requested)) = (host.map(|it| it.server), Default::default());
        Ok(Self { peer_lost, info, launcher, store, server, token, host_ip, stop_requested })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        pmi_exchange::end_if_mpi_has_started();
    }
}

/// Waits for the other ranks, and learns this one's placement and address among them.
fn form(
    plan: &Plan,
    connection: &mut JobConnection,
    deadline: Deadline,
) -> Result<(Placement<u32>, IpAddr)> {
    let JobConnection { store, host, dialled, answering, exchange, .. } = connection;
    let given = &plan.placement;
    if given.restarts == 0 && given.world_size > 1 {
        store.wait_for_members(deadline).map_err(|mut error| {
            // Ranks that were given one timeout get one status, though the host's ran out first.
            if host.is_none()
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
    if let Some(answering) = answering.take() {
        answering.finish();
    }
    if let Some(exchange) = exchange.take() {
        exchange.clear(deadline)?;
    }
    if let Some(host) = host {
        host.mark_formed()?;
    }

    // Our own launcher says everything, and a rank that it restarts has nobody to count with.
    if plan.launcher == "pcoord" && given.is_stated_in_full() {
        let info = RankNodes::default().complete(given);
        return Ok((info, host_ip(plan, store, info.node_count == 1, None)?));
    }
    let unnumbered = match plan.launcher {
        "torchrun" => Unnumbered::enter(store, given, deadline)?,
        _ => None,
    };
    let nodes = RankNodes::gather(store, given.attempt, host.is_some(), deadline)?;
    let counted = unnumbered.map(|ranks| ranks.local_rank(store, deadline)).transpose()?;
    let given = &Placement { local_rank: given.local_rank.or(counted), ..*given };
    let proven = nodes.proven_address(store, *dialled, deadline)?;
    Ok((nodes.complete(given), host_ip(plan, store, nodes.is_one_node(), proven)?))
}

/// The address to give peers: the user's choice, or else one that has been seen to work.
fn host_ip(
    plan: &Plan,
    store: &Store,
    is_one_node: bool,
    proven: Option<IpAddr>,
) -> Result<IpAddr> {
    let toward_store = store.local_ip();
    match plan.chosen_ip {
        Some(ip) => Ok(ip),
        None if is_one_node && toward_store.is_loopback() => Ok(toward_store),
        None if is_one_node => Ok(Ipv4Addr::LOCALHOST.into()),
        None => {
            let interfaces = Interfaces::of_this_host()?;
            let mut candidates = [proven, Some(toward_store)]
                .into_iter()
                .flatten()
                .chain(interfaces.outward().map(|each| each.ip));
            let usable = candidates.find(|&ip| !ip.is_loopback() && interfaces.has(ip));
            Ok(usable.unwrap_or(interfaces.loopback()))
        }
    }
}
