//! A generation that our own launcher brings together.

use std::net::{IpAddr, SocketAddr};

use super::unsupported;
use crate::job::Generation;
use crate::job::agent::{Agent, Answer, Entry, Question, Request};
use crate::job::interface::host_ip;
use crate::store::{Leaving, Store, StoreOptions};
use crate::{Deadline, Kind, Result, bail};

/// What holds for this process in every generation.
pub struct Terms {
    /// But for the rank and the world size.
    pub member: StoreOptions,
    pub chosen_ip: Option<IpAddr>,
}

/// `None` if the launcher has no further generation for this rank. The store that it has `left`
/// goes on watching its heartbeat until the launcher has the request. It is dropped last, so that
/// the next store takes over its heartbeat thread.
pub fn enter(
    agent: &Agent,
    request: Request,
    left: Option<Leaving>,
    terms: &Terms,
    deadline: Deadline,
) -> Result<Option<Generation>> {
    let Entry { placement: info, lineage, store } = match agent.ask(
        Question::Enter(request),
        deadline,
        || left.iter().for_each(Leaving::leave),
    ) {
        Ok(Answer::Enter(entry)) => *entry,
        Ok(Answer::Done) => return Ok(None),
        Ok(Answer::Unsupported) => return Err(unsupported("a rank was lost")),
        Ok(_) => bail!(Refused, "the launcher has given this process up, and started another"),
        Err(error) if error.kind == Kind::Timeout => bail!(
            Timeout,
            "the next generation has not begun: it awaits a rank's rejoin, a commit, or enough \
             ranks; pcoord status says which"
        ),
        Err(error) => return Err(error.context("asking the launcher for a generation")),
    };
    let (rank, world_size) = (info.rank, info.world_size);
    let member = StoreOptions { rank, world_size, has_listened: true, ..terms.member.clone() };
    let store = connect(&store, &member, deadline.at_least(crate::job::TIME_TO_FINISH))?;
    let host_ip = host_ip(terms.chosen_ip, store.local_ip(), info.node_count == 1, None)?;
    Ok(Some(Generation { info, lineage, store, host_ip }))
}

/// A generation may lose its coordinator before this rank is in it. The rank passes through it all
/// the same, since the next one gives its previous rank by this one's numbers.
fn connect(address: &str, member: &StoreOptions, deadline: Deadline) -> Result<Store> {
    let place: SocketAddr =
        address.parse().map_err(|_| Kind::Protocol.error("no store is named"))?;
    let outcome = match place.port() {
        0 => Err(Kind::PeerLost.error("the store is lost, with the coordinator")),
        _ => Store::connect(address, member, deadline),
    };
    match outcome {
        Err(why) if why.kind == Kind::PeerLost => Ok(Store::lost(why, place.ip(), member)),
        outcome => outcome,
    }
}
