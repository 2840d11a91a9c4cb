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

use std::net::IpAddr;
use std::time::Duration;

use arc_swap::ArcSwap;
use connect::JobConnection;
pub use explain::Explanation;
use plan::{Plan, Route};
use rank_nodes::{RankNodes, Unnumbered};

use super::agent::Request;
use super::detect::pcoord::AgentWay;
use super::detect::{Placement, Variables, error_file};
use super::generation::{Lineage, Standing};
use super::interface::host_ip;
use super::rejoin::{Host, Progress, through_agent};
use super::{Generation, Job, TIME_TO_FINISH};
use crate::net::Token;
use crate::process::activity;
use crate::store::Server;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result};

/// Bounds even a join with no deadline, which a firewall would otherwise hang in silence.
const TIME_TO_REACH_A_LIVE_STORE: Duration = Duration::from_secs(60);

impl Job {
    /// Returns once every rank has joined. `store` overrides `PCOORD_STORE` and the launcher's.
    pub fn join(store: Option<&str>, deadline: Deadline) -> Result<Self> {
        error_file::forward_failures();
        let (plan, route) = Plan::new(&Variables::of_this_process(), store, Some(deadline))?;
        let (launcher, Placement { rank, world_size, .. }) = (plan.launcher, plan.placement);
        log::info!("the launcher is {launcher}: {}", plan.reasons.join("; "));
        let of_this_rank =
            |error: Error| error.context(format_args!("rank {rank} of {world_size} ({launcher})"));
        let job = match (&plan.agent, route) {
            // Its variables may be made up.
            (Some(way), _) if way.rejoins => Self::come_in(&plan, way, deadline)?,
            (_, route) => Self::meet(&plan, route, deadline).map_err(of_this_rank)?,
        };
        let Generation { info, host_ip, .. } = **job.generation();
        log::info!("rank {} has joined; its address for peers is {host_ip}", info.rank);
        activity::begin();
        Ok(job)
    }

    /// With the ranks that were started beside this one.
    fn meet(plan: &Plan, route: Route, deadline: Deadline) -> Result<Self> {
        let host = match (&plan.agent, &route, &plan.outside) {
            (Some(way), ..) => Host::Launcher(plan.agent_at(way)?, plan.terms()),
            (None, Route::Supervisor(_), None) => Host::Nobody,
            _ => Host::Ranks,
        };
        let mut connection = connect::to_job(plan, route, deadline)?;
        let formed = form(plan, &mut connection, deadline);
        if let (Err(error), Some(host)) = (&formed, &connection.host) {
            host.give_up(error);
        }
        let ((info, host_ip), JobConnection { store, token, .. }) = (formed?, &connection);
        // Another launcher does not know of the rejoins in its earlier attempts.
        let number = plan.agent.as_ref().map_or(u64::from(info.attempt) << 32, |it| it.generation);
        let first = Generation {
            info,
            lineage: Lineage::of_a_start(number),
            store: store.clone(),
            host_ip,
        };
        Self::new(plan, first, host, token.clone(), connection.host.map(|it| it.server))
    }

    /// Under `--restart rejoin`, where the launcher gives each process its place when it has one.
    fn come_in(plan: &Plan, way: &AgentWay, deadline: Deadline) -> Result<Self> {
        let (agent, terms) = (plan.agent_at(way)?, plan.terms());
        let (mut after, mut loss) =
            (None, Kind::Closed.error("the job has ended without this rank"));
        let first = loop {
            let request = Request { after, ..Request::default() };
            let next =
                through_agent::enter(&agent, request, None, &terms, deadline)?.ok_or(loss)?;
            if next.lineage.is_rejoin() {
                break next;
            }
            match next.store.wait_for_members(deadline) {
                Ok(()) => break next,
                Err(error) if error.kind == Kind::PeerLost => loss = error,
                Err(error) => return Err(error),
            }
            after = Some(next.lineage.generation);
        };
        Self::new(plan, first, Host::Launcher(agent, terms), plan.token.clone(), None)
    }

    fn new(
        plan: &Plan,
        first: Generation,
        host: Host,
        token: Option<Token>,
        server: Option<Server>,
    ) -> Result<Self> {
        let (peer_lost, stop_requested, is_stopping, is_closed) = Default::default();
        let job = Self {
            peer_lost,
            launcher: plan.launcher,
            progress: Mutex::new(Progress::new(Standing::New(first.lineage.step))),
            generation: ArcSwap::from_pointee(first),
            server,
            token,
            holder: plan.holder.clone(),
            host: ProcessLocal::new(host),
            stop_requested,
            is_stopping,
            is_closed,
        };
        job.peer_lost.resume(&job.generation().store)?;
        Ok(job)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        activity::mark(b"");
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
        return Ok((info, host_ip(plan.chosen_ip, store.local_ip(), info.node_count == 1, None)?));
    }
    let unnumbered = match plan.launcher {
        "torchrun" => Unnumbered::enter(store, given, deadline)?,
        _ => None,
    };
    let nodes = RankNodes::gather(store, given.attempt, host.is_some(), deadline)?;
    let counted = unnumbered.map(|ranks| ranks.local_rank(store, deadline)).transpose()?;
    let given = &Placement { local_rank: given.local_rank.or(counted), ..*given };
    let proven = nodes.proven_address(store, *dialled, deadline)?;
    Ok((
        nodes.complete(given),
        host_ip(plan.chosen_ip, store.local_ip(), nodes.is_one_node(), proven)?,
    ))
}
