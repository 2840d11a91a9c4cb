//! The holder of a rank that no launcher of ours has started. It ends with the rank, so the rank must
//! stay for whatever needs it.

use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::checkpoint::holder::{Holder, Place, Setup};
use crate::checkpoint::questions::Request;
use crate::checkpoint::save::{Key, SaveId};
use crate::job::{Generation, Job};
use crate::{Deadline, Result, bail, net};

const JOB_KEY: &str = "\0pcoord/checkpoint/1/job";
const LAST_READS: &str = "\0pcoord/checkpoint/1/last reads";
const TIME_TO_WRITE: Duration = Duration::from_secs(600);

pub struct OwnHolder {
    pub holder: Arc<Holder>,
    job_name: String,
    /// The last commit under each key, unless a flush has seen to it.
    unflushed: Vec<(Key, SaveId)>,
    /// The generation in which other ranks may read from it.
    pub is_read_in: Option<u64>,
}

/// The first rank to come names the job, and tells each new generation's store.
fn agree_on_name(generation: &Generation, proposal: &str, deadline: Deadline) -> Result<String> {
    let (_, name) = generation.store.compare_set(JOB_KEY, None, proposal.as_bytes(), deadline)?;
    Ok(String::from_utf8_lossy(&name.unwrap_or_default()).into_owned())
}

impl OwnHolder {
    pub fn start(job: &Job, generation: &Generation, deadline: Deadline) -> Result<Self> {
        if generation.info.restarts > 0 {
            bail!(Unsupported, "a rank that was restarted alone needs its launcher's own store");
        }
        let job_name = agree_on_name(generation, &net::random_hex()?, deadline)?;
        let warn = Box::new(|text: &str| log::warn!("{text}"));
        let setup =
            Setup { job: job_name.clone(), token: job.token.clone(), is_in_a_rank: true, warn };
        let holder = Arc::new(Holder::start(setup)?);
        Ok(Self { holder, job_name, unflushed: Vec::new(), is_read_in: None })
    }

    pub fn enter(&self, generation: &Generation, deadline: Deadline) {
        let _ = agree_on_name(generation, &self.job_name, deadline);
        let (info, store, ip) = (generation.info, generation.store.clone(), generation.host_ip);
        self.holder.enter(Place {
            generation: generation.lineage.generation,
            world_size: info.world_size,
            holder: info.rank,
            holders: info.world_size,
            ranks: vec![info.rank],
            may_have_spares: false,
            connect: Box::new(move || Ok(store.clone())),
            find_ip: (info.world_size > 1).then(|| Box::new(move || Ok(ip)) as _),
        });
    }

    pub fn set_unflushed(&mut self, key: &Key, id: Option<SaveId>) {
        self.unflushed.retain(|(other, _)| other != key);
        self.unflushed.extend(id.map(|id| (key.clone(), id)));
    }

    /// Stays, for at most `linger`, while other ranks read from it or await its share of a write.
    pub fn finish(&self, session: &Session, linger: Deadline) {
        if self.is_read_in == Some(session.generation.lineage.generation) {
            let _ = session.generation.store.barrier(LAST_READS, linger);
        }
        for (key, id) in &self.unflushed {
            let _ =
                session.wait_for(key, Request::Flush { after: Some(*id), is_retry: false }, linger);
        }
        write_last(&self.holder, None);
    }
}

pub fn write_last(holder: &Holder, key: Option<Key>) {
    let limit = Deadline::after(TIME_TO_WRITE);
    holder.write_last(key, true, || limit.expired()).iter().for_each(|why| log::error!("{why}"));
}
