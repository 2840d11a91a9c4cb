//! N ranks as one unit: first cause, restarts and labelled output, on one node or several.
//!
//! Each node has a supervisor thread that runs its own `ranks`. Node 0 is also the `leader`: it
//! hosts the stores and feeds the `policy`, whose orders all nodes follow.

pub(crate) mod attempt;
pub(crate) mod authority;
pub mod command;
mod config;
mod context;
pub(crate) mod ending;
pub(crate) mod follower;
mod gather;
mod hardware;
mod keeper;
pub(crate) mod layout;
mod leader;
mod leftovers;
mod mailbox;
pub(crate) mod message;
pub mod nodes;
mod output;
pub(crate) mod policy;
mod rank;
mod ranks;
pub mod report;
mod signals;
mod stall;
pub mod status;
mod stores;
mod strays;
mod supervisor;
mod terminal;
mod unwatched;
mod variables;
mod wrappers;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use config::{Cluster, Config, Lines, Target};
pub use hardware::RankCount;
pub use policy::{Restart, Rules};

use crate::sys::event::Event;
use crate::sys::thread::Thread;
use crate::{Deadline, Kind, Result, bail, sys};
use mailbox::{Input, Mailbox};
use report::Report;

pub struct Group {
    mailbox: Mailbox,
    milestones: Arc<Milestones>,
    supervisor: Option<Thread>,
}

/// What the supervisor tells the group's owner.
pub(crate) struct Milestones {
    started: OnceLock<Result<()>>,
    report: OnceLock<Report>,
    /// Output was lost, and the user could not be told.
    untold_loss: AtomicBool,
    /// Set once there is a report.
    ended: Event,
}

impl Group {
    /// Returns at once; whatever goes wrong from here on is in the report.
    pub fn start(config: Config) -> Result<Self> {
        config.check()?;
        let mailbox = Mailbox::new()?;
        let milestones = Arc::new(Milestones {
            started: OnceLock::new(),
            report: OnceLock::new(),
            untold_loss: AtomicBool::new(false),
            ended: Event::new()?,
        });
        let shared = (mailbox.clone(), milestones.clone());
        let supervisor = sys::thread::spawn("pcoord-group", move || {
            supervisor::run(config, &shared.0, &shared.1)
        })?;
        Ok(Self { mailbox, milestones, supervisor: Some(supervisor) })
    }

    /// Waits until this node's ranks have been started for the first time.
    pub fn started(&self) -> Result<()> {
        self.milestones.started.wait().clone()
    }

    pub fn join(&self, deadline: Deadline) -> Result<&Report> {
        self.milestones.ended.wait(deadline);
        self.milestones
            .report
            .get()
            .ok_or_else(|| Kind::Timeout.error("the group is still running"))
    }

    /// Sends a signal to each running rank of this node.
    pub fn signal(&self, signal: i32) -> Result<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            bail!(Invalid, "signal is {signal}, which is no signal's number");
        }
        self.mailbox.post(Input::Signal(signal));
        Ok(())
    }

    /// Stops the whole job with this signal, and with SIGKILL after the grace. Does not wait.
    pub fn interrupt(&self, signal: i32, grace: Option<Duration>) {
        self.mailbox.post(Input::Interrupt { signal, grace });
    }
}

/// Readable once `join` would not wait.
impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.milestones.ended.as_fd()
    }
}

/// Kills the ranks that are left.
impl Drop for Group {
    fn drop(&mut self) {
        self.mailbox.post(Input::Abandon);
        if let Some(supervisor) = self.supervisor.take() {
            supervisor.join();
        }
    }
}
