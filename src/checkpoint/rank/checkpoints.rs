//! What all of a rank's handles share: its job, and the way to its holder.

use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::checkpoint::holder::{Holder, Place, Setup};
use crate::checkpoint::questions::Request;
use crate::checkpoint::save::{Key, SaveId};
use crate::job::Job;
use crate::net::{self, stream::cancelled};
use crate::store::limits::GRACE;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::{Deadline, Result, bail};

const JOB_KEY: &str = "\0pcoord/checkpoint/1/job";
const LAST_READS: &str = "\0pcoord/checkpoint/1/last reads";
/// How long a rank that has its own holder stays for the disk.
const TIME_TO_WRITE: Duration = Duration::from_secs(600);

#[derive(Default)]
struct State {
    /// Until it shuts down.
    job: Option<Arc<Job>>,
    /// If no launcher has one. With the job's name.
    holder: Option<(Arc<Holder>, String)>,
    session: Option<Arc<Session>>,
    open: Vec<Key>,
    /// The last commit under each key, unless a flush has seen to it.
    unflushed: Vec<(Key, SaveId)>,
    /// The generation in which other ranks may read from this one's holder.
    lent_in: Option<u64>,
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
        let state = &mut *self.0.get()?.lock();
        let job = state.job.clone().ok_or_else(|| cancelled().context("its job"))?;
        if let Some(session) =
            state.session.as_ref().filter(|it| Arc::ptr_eq(&it.generation, &job.generation()))
        {
            return Ok(session.clone());
        }
        let (generation, deadline) = (Arc::clone(&job.generation()), deadline.at_least(GRACE));
        let socket = match &job.holder {
            Some(socket) => socket.clone(),
            None => {
                // The first rank to come names the job.
                let name =
                    state.holder.as_ref().map_or_else(net::random_hex, |it| Ok(it.1.clone()))?;
                let agreed = generation.store.compare_set(JOB_KEY, None, name.as_bytes(), deadline);
                let (holder, _) = match &mut state.holder {
                    Some(known) => known,
                    none => {
                        let name = hex::encode(
                            hex::decode(agreed?.1.unwrap_or_default()).unwrap_or_default(),
                        );
                        let warn = Box::new(|text: &str| log::warn!("{text}"));
                        let setup = Setup {
                            job: name.clone(),
                            token: job.token.clone(),
                            is_in_a_rank: true,
                            warn,
                        };
                        none.insert((Arc::new(Holder::start(setup)?), name))
                    }
                };
                let (info, store, ip) =
                    (generation.info, generation.store.clone(), generation.host_ip);
                holder.enter(Place {
                    generation: generation.lineage.generation,
                    world_size: info.world_size,
                    holder: info.rank,
                    holders: info.world_size,
                    ranks: vec![info.rank],
                    connect: Box::new(move || Ok(store.clone())),
                    find_ip: (info.world_size > 1).then(|| Box::new(move || Ok(ip)) as _),
                });
                holder.socket.clone()
            }
        };
        Ok(state.session.insert(Arc::new(Session::new(&job, generation, socket)?)).clone())
    }

    /// A holder in this process must enter the generation now, or the others would wait for it.
    pub fn follow_rejoin(&self) {
        if self.0.here().is_some_and(|state| state.lock().holder.is_some()) {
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

    /// A holder in this process may end with it at any time from now on, so it writes what it has.
    pub(super) fn remove(&self, key: &Key) {
        let Some(mut state) = self.0.here().map(|state| state.lock()) else { return };
        state.open.retain(|open| open != key);
        let holder = state.holder.clone();
        drop(state);
        holder.inspect(|(holder, _)| write_last(holder, Some(key.clone())));
    }

    pub(super) fn set_unflushed(&self, key: &Key, id: Option<SaveId>) {
        let Some(mut state) = self.0.here().map(|state| state.lock()) else { return };
        state.unflushed.retain(|(other, _)| other != key);
        state.unflushed.extend(id.map(|id| (key.clone(), id)));
    }

    pub(super) fn note_restore_from_memory(&self, generation: u64) {
        self.0.here().inspect(|state| state.lock().lent_in = Some(generation));
    }

    /// Call it before the job shuts down. A holder in this process stays, for at most `linger`, while
    /// other ranks need it.
    pub fn shutdown(&self, linger: Deadline) {
        let Some(state) = self.0.here() else { return };
        let State { holder, session, unflushed, lent_in, .. } = std::mem::take(&mut *state.lock());
        let Some(session) = session else { return };
        if let Some((holder, _)) = holder {
            for (key, id) in unflushed {
                let _ = session.wait_for(
                    &key,
                    Request::Flush { after: Some(id), is_retry: false },
                    linger,
                );
            }
            write_last(&holder, None);
            if lent_in == Some(session.generation.lineage.generation) {
                let _ = session.generation.store.barrier(LAST_READS, linger);
            }
        }
        session.end.set(cancelled().context("its job"));
    }
}

fn write_last(holder: &Holder, key: Option<Key>) {
    let limit = Deadline::after(TIME_TO_WRITE);
    holder.write_last(key, true, || limit.expired()).iter().for_each(|why| log::error!("{why}"));
}
