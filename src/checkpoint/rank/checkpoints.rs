//! What all of a rank's handles share: its job, and the way to its holder.

use std::sync::Arc;

use super::own_holder::{OwnHolder, write_last};
use super::session::Session;
use crate::checkpoint::save::Key;
use crate::job::Job;
use crate::net::stream::cancelled;
use crate::store::limits::GRACE;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::{Deadline, Result, bail};

#[derive(Default)]
struct State {
    /// Until it shuts down.
    job: Option<Arc<Job>>,
    own_holder: Option<OwnHolder>,
    session: Option<Arc<Session>>,
    open: Vec<Key>,
}

#[derive(Clone)]
pub struct Checkpoints(Arc<ProcessLocal<Mutex<State>>>);

impl Checkpoints {
    /// It does nothing until a handle is opened.
    pub fn new(job: Arc<Job>) -> Self {
        Self(Arc::new(ProcessLocal::new(Mutex::new(State { job: Some(job), ..State::default() }))))
    }

    pub(super) fn is_here(&self) -> bool {
        self.0.is_here()
    }

    /// That of the job's present generation.
    pub(super) fn session(&self, deadline: Deadline) -> Result<Arc<Session>> {
        let State { job, own_holder, session, .. } = &mut *self.0.get()?.lock();
        let job = job.as_ref().ok_or_else(|| cancelled().context("its job"))?;
        let (generation, deadline) = (Arc::clone(&job.generation()), deadline.at_least(GRACE));
        if let Some(session) =
            session.as_ref().filter(|it| Arc::ptr_eq(&it.generation, &generation))
        {
            return Ok(session.clone());
        }
        let (socket, own_holder) = match (&job.holder, own_holder) {
            (Some(socket), _) => (socket.clone(), None),
            (None, Some(own)) => (own.holder.socket.clone(), Some(own)),
            (None, none) => {
                let own = none.insert(OwnHolder::start(job, &generation, deadline)?);
                (own.holder.socket.clone(), Some(own))
            }
        };
        let session = session.insert(Arc::new(Session::new(job, generation, socket)?));
        own_holder.inspect(|own| own.enter(&session.generation, deadline));
        Ok(session.clone())
    }

    pub(super) fn with_own_holder<T>(&self, call: impl FnOnce(&mut OwnHolder) -> T) -> Option<T> {
        self.0.here()?.lock().own_holder.as_mut().map(call)
    }

    /// A holder in this process must enter the generation now, or the others would wait for it.
    pub fn follow_rejoin(&self) {
        if self.with_own_holder(|_| ()).is_some() {
            let _ = self.session(Deadline::EXPIRED);
        }
    }

    pub(super) fn add(&self, key: &Key) -> Result<()> {
        let open = &mut self.0.get()?.lock().open;
        if open.contains(key) {
            bail!(Invalid, "this rank has it open already");
        }
        open.push(key.clone());
        Ok(())
    }

    /// The process may end at any time from now on, so a holder in it writes what it has.
    pub(super) fn remove(&self, key: &Key) {
        self.0.here().inspect(|state| state.lock().open.retain(|open| open != key));
        if let Some(holder) = self.with_own_holder(|own| own.holder.clone()) {
            write_last(&holder, Some(key.clone()));
        }
    }

    /// Call it before the job shuts down.
    pub fn shutdown(&self, linger: Deadline) {
        let Some(state) = self.0.here() else { return };
        let State { own_holder, session, .. } = std::mem::take(&mut *state.lock());
        if let Some(session) = session {
            own_holder.iter().for_each(|own| own.finish(&session, linger));
            session.end.set(cancelled().context("its job"));
        }
    }
}
