//! A generation that our own launcher brings together.

use std::net::IpAddr;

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
    let member =
        StoreOptions { rank: info.rank, world_size: info.world_size, ..terms.member.clone() };
    let store = Store::connect(&store, &member, deadline.at_least(crate::job::TIME_TO_FINISH))?;
    let host_ip = host_ip(terms.chosen_ip, store.local_ip(), info.node_count == 1, None)?;
    Ok(Some(Generation { info, lineage, store, host_ip }))
}
