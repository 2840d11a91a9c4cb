//! A generation that the ranks bring together, under another launcher: the same ranks, under a new
//! name on the same server.

use std::time::Duration;

use super::unsupported;
use crate::job::generation::{Entrant, Lineage};
use crate::job::{Generation, TIME_TO_FINISH};
use crate::store::{EventKind, Interest, Store};
use crate::{Deadline, Error, Kind, Result};

const STEPS_CALL: &str = "pcoord/steps/1";
const NO_STEP: u64 = u64::MAX;
/// How often a wait on the new store looks for a loss on the old.
const LOOK: Duration = Duration::from_millis(100);

/// `None` if a rank has left in good order. `next` keeps the new store only after a timeout.
pub fn enter(
    old: &Generation,
    next: &mut Option<Store>,
    step: Option<u64>,
    deadline: Deadline,
) -> Result<Option<Generation>> {
    let outcome = meet(old, next, step, deadline);
    next.take_if(|_| !matches!(&outcome, Err(error) if error.kind == Kind::Timeout));
    outcome
}

fn meet(
    old: &Generation,
    next: &mut Option<Store>,
    step: Option<u64>,
    deadline: Deadline,
) -> Result<Option<Generation>> {
    let as_unsupported =
        |error: Error| if error.kind == Kind::PeerLost { unsupported(error) } else { error };
    let number = old.lineage.generation + 1;
    if next.is_none() && has_anyone_left(&old.store).map_err(as_unsupported)? {
        return Ok(None);
    }
    let store = match next {
        Some(store) => store,
        None => next.insert(old.store.connect_anew(number, Deadline::after(TIME_TO_FINISH))?),
    };
    if !await_all(&old.store, store, deadline).map_err(as_unsupported)? {
        return Ok(None);
    }
    let (own, deadline) =
        (step.unwrap_or(NO_STEP).to_le_bytes(), deadline.at_least(TIME_TO_FINISH));
    let steps = store.allgather(STEPS_CALL, &own, deadline).map_err(as_unsupported)?;
    let entrant = |(rank, step): (u32, &[u8; 8])| Entrant {
        previous_rank: Some(rank),
        step: Some(u64::from_le_bytes(*step)).filter(|step| *step != NO_STEP),
    };
    let entrants: Vec<_> = (0..).zip(steps.as_chunks().0).map(entrant).collect();
    if old.info.rank == 0 {
        // The server would keep them for as long as it runs.
        let _ = old.store.delete_prefix("", deadline);
    }
    let lineage = Lineage::of_a_rejoin(number, old.info.world_size, &entrants);
    Ok(Some(Generation { lineage, store: store.clone(), info: old.info, host_ip: old.host_ip }))
}

/// False if one will never come. None leaves the old store before all are on the new one.
fn await_all(old: &Store, new: &Store, deadline: Deadline) -> Result<bool> {
    loop {
        let has_gone = has_anyone_left(old);
        let limit = if has_gone == Ok(false) { Deadline::after(LOOK) } else { Deadline::EXPIRED };
        match new.wait_for_members(limit.min(deadline)) {
            Err(error) if error.kind != Kind::Timeout => return Err(error),
            Err(_) if has_gone? => return Ok(false),
            Err(error) if deadline.expired() => return Err(error.context("rejoining")),
            Err(_) => {}
            Ok(()) => return Ok(true),
        }
    }
}

/// A loss is an error.
fn has_anyone_left(store: &Store) -> Result<bool> {
    let events = store.events_so_far(Interest::All)?;
    match events.iter().find(|event| event.kind == EventKind::Lost) {
        Some(loss) => Err(Kind::PeerLost.error(&loss.why)),
        None => Ok(events.iter().any(|event| event.kind == EventKind::Left)),
    }
}
