//! This node's holder of checkpoints, from the plan to the end of the job.

use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::{Holder, Place, Setup};
use crate::job::interface::{self, Interfaces};
use crate::launcher::Shared;
use crate::launcher::mailbox;
use crate::net::Token;
use crate::store::{Store, StoreOptions};
use crate::units::show_duration;
use crate::{Deadline, Kind, Result, bail};

/// In the generation's store. A rank's loss ends no wait of another job's clients.
const STORE_JOB: &str = "pcoord checkpoints";
const TIME_TO_CONNECT: Duration = Duration::from_secs(3600);
/// A last write that takes longer than this is explained.
const SLOW_WRITE: Duration = Duration::from_secs(1);

pub struct Checkpoints {
    pub holder: Holder,
    node: u32,
    token: Token,
}

impl Checkpoints {
    pub fn start(shared: &Arc<Shared>, node: u32, token: Token) -> Result<Self> {
        let (job, weak) = (hex::encode(token.prove(&[b"checkpoints"])), Arc::downgrade(shared));
        let warn =
            Box::new(move |text: &str| weak.upgrade().iter().for_each(|it| it.announce(text)));
        let mut holder =
            Holder::start(Setup { job, token: Some(token.clone()), is_in_a_rank: false, warn })?;
        if shared.config.owns_process {
            holder.time_to_end = Duration::ZERO;
        }
        if let Some(metrics) = &shared.metrics {
            let status = holder.status.clone();
            metrics.lock().checkpoints = Some(Box::new(move || status.lock().clone()));
        }
        Ok(Self { holder, node, token })
    }

    pub fn enter(&self, shared: &Shared, &mailbox::Place { ref part, store, .. }: &mailbox::Place) {
        let (token, ranks) =
            (self.token.clone(), part.ranks.iter().flatten().copied().collect::<Vec<_>>());
        let connect = move || {
            if store.port() == 0 {
                bail!(PeerLost, "the store is lost, with the coordinator");
            }
            let (token, job) = (Some(token.clone()), STORE_JOB.to_owned());
            let options =
                StoreOptions { token, job, has_listened: true, ..StoreOptions::default() };
            Store::connect(&store.to_string(), &options, Deadline::after(TIME_TO_CONNECT))
        };
        let choices = shared.config.variables.get(interface::VARIABLE).map(str::to_owned);
        let find_ip = move || {
            let chosen = choices.as_ref().map(|it| Interfaces::of_this_host()?.select(it));
            interface::host_ip(chosen.transpose()?, store.ip(), false, None)
        };
        self.holder.enter(Place {
            generation: part.lineage.generation,
            world_size: part.world_size,
            holder: if ranks.is_empty() { part.node_count + self.node } else { part.node_rank },
            holders: part.node_count,
            ranks,
            may_have_spares: shared.config.cluster.is_some() && shared.config.rules.is_elastic(),
            connect: Box::new(connect),
            find_ip: shared.config.cluster.is_some().then(|| Box::new(find_ip) as _),
        });
    }

    /// Writes what is not on disk yet, within the grace, unless it `is_hurried`.
    /// Returns why that failed, if no rank has heard.
    pub fn finish(
        self,
        shared: &Shared,
        grace: Option<Duration>,
        has_succeeded: bool,
        mut is_hurried: impl FnMut() -> bool,
    ) -> Option<String> {
        let grace = grace?;
        let (limit, mut slow) = (Deadline::after(grace), Deadline::after(SLOW_WRITE));
        let failures = self.holder.write_last(None, has_succeeded, || {
            if slow.expired() {
                slow = Deadline::Never;
                shared.announce(&format!(
                    "writing the last checkpoint, for up to {}",
                    show_duration(grace)
                ));
            }
            limit.expired() || is_hurried()
        });
        let is_late = limit.expired() && failures.last()?.kind == Kind::Timeout;
        let text = failures.iter().map(ToString::to_string).reduce(|all, it| all + "; " + &it)?;
        Some(if is_late { text + ": raise --grace" } else { text })
    }
}
