//! From one generation to the next: votes say when, and a rejoin makes the change.

pub mod through_agent;
mod through_store;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use self::through_agent::Terms;
use super::agent::{Agent, Answer, Question, Request, SIGNAL_SPREAD};
use super::generation::Standing;
use super::{Generation, Job, TIME_TO_FINISH};
use crate::net::stream::cancelled;
use crate::process::activity::{self, BuiltIn};
use crate::store::Store;
use crate::store::vote::{Ballot, Decision};
use crate::sys::sync::MutexGuard;
use crate::{Deadline, Error, Kind, Result};

/// Who brings the next generation together.
pub enum Host {
    Launcher(Agent, Terms),
    /// The ranks themselves, which works only while none is lost.
    Ranks,
    /// A launcher of ours that restarts ranks singly, or is of the first release.
    Nobody,
}

/// What this rank has done and heard in the present generation.
pub struct Progress {
    standing: Standing,
    /// Its vote timed out, and may count yet.
    open_ballot: Option<Ballot>,
    /// It has had a verdict of REJOIN, or has revoked the generation.
    must_rejoin: bool,
    /// From a rejoin that timed out.
    next_store: Option<Store>,
}

impl Progress {
    pub fn new(standing: Standing) -> Self {
        Self { standing, open_ballot: None, must_rejoin: false, next_store: None }
    }
}

fn unsupported(why: impl std::fmt::Display) -> Error {
    Kind::Unsupported.error(format!(
        "{why}, and a job goes on after a loss only under: pcoord run --restart rejoin \
         --max-restarts N -- PROGRAM"
    ))
}

impl Job {
    fn take_turn(&self) -> Result<MutexGuard<'_, Progress>> {
        self.host.get()?;
        let busy = || Kind::Invalid.error("another thread is in a vote or a rejoin of this job");
        self.progress.try_lock().ok_or_else(busy)
    }

    /// A server that this rank hosts would wait for that connection. A rejoin that is under way
    /// ends by itself.
    pub(super) fn give_up_rejoin(&self) {
        self.take_turn().into_iter().for_each(|mut progress| progress.next_store = None);
    }

    /// A scheduler signals every process of a node that it takes back. So the launcher says whether
    /// a request is for the whole job.
    pub(super) fn wants_stop(&self, deadline: Deadline) -> bool {
        if self.stop_requested.load(Relaxed) && !self.is_stopping.load(Relaxed) {
            let is_for_all = match self.host.get() {
                Ok(Host::Launcher(agent, _)) => {
                    match agent.ask(Question::Stop, deadline.at_least(SIGNAL_SPREAD * 4), || ()) {
                        Ok(answer) => answer != Answer::Stop(false),
                        Err(error) => error.kind != Kind::Timeout,
                    }
                }
                _ => true,
            };
            self.is_stopping.fetch_or(is_for_all, Relaxed);
        }
        self.is_stopping.load(Relaxed)
    }

    /// One vote on one step. A loss is no error, but a reason to rejoin.
    pub fn agree(&self, step: u64, ok: bool, deadline: Deadline) -> Result<Decision> {
        let (mut progress, now) = (self.take_turn()?, self.generation());
        if progress.must_rejoin && !self.is_closed.load(Relaxed) {
            return Ok(Decision::REJOIN);
        }
        if ok {
            progress.standing = progress.standing.after_voting_ok();
            self.progress(step);
        }
        let step = ok.then_some(step);
        let ballot = progress.open_ballot.take().filter(|open| open.step == step);
        let ballot =
            ballot.unwrap_or_else(|| Ballot { step, wants_stop: self.wants_stop(deadline) });
        let decision = match now.store.vote(ballot, deadline) {
            Err(error) if error.kind == Kind::PeerLost => {
                log::info!("generation {} cannot go on: {error}", now.lineage.generation);
                Decision::REJOIN
            }
            Err(error) if error.kind == Kind::Timeout => {
                progress.open_ballot = Some(ballot);
                return Err(error);
            }
            outcome => outcome?,
        };
        progress.must_rejoin = decision.rejoin;
        // From here on every rank asks for the stop, so it outlives the one that did first.
        self.is_stopping.fetch_or(decision.stop, Relaxed);
        Ok(decision)
    }

    /// Enters the next generation with the last step that this rank has applied, if its state is
    /// whole. False if there is none for it. `publish` runs before any news of the new generation.
    pub fn rejoin(
        &self,
        step: Option<u64>,
        deadline: Deadline,
        publish: impl FnOnce(&Generation),
    ) -> Result<bool> {
        let (mut progress, old) = (self.take_turn()?, self.generation());
        if let Host::Nobody = self.host.get()? {
            return Err(unsupported("this launcher has no generations"));
        }
        if self.is_closed.load(SeqCst) {
            return Err(cancelled());
        }
        let _waiting = activity::waiting(BuiltIn::Rejoin);
        self.peer_lost.pause(deadline.at_least(TIME_TO_FINISH))?;
        // A store that does not answer has the request all the same, or is lost to all.
        let has_revoked = !std::mem::replace(&mut progress.must_rejoin, true)
            && old.store.revoke(Deadline::EXPIRED) == Ok(true);
        let brought = progress.standing.step_to_bring(step);
        let next = match self.host.get()? {
            Host::Launcher(agent, terms) => {
                let request =
                    Request { after: Some(old.lineage.generation), step: brought, has_revoked };
                through_agent::enter(agent, request, Some(old.end()), terms, deadline)?
            }
            _ => through_store::enter(&old, &mut progress.next_store, brought, deadline)?,
        };
        let Some(next) = next.map(Arc::new) else { return Ok(false) };
        drop(old.end());
        *progress =
            Progress::new(progress.standing.after_rejoin(step, &next.lineage, next.info.rank));
        publish(&next);
        self.generation.store(next.clone());
        if self.is_closed.load(SeqCst) {
            next.store.shutdown();
        }
        self.peer_lost.resume(&next.store).map(|()| true)
    }
}
