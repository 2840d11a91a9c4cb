//! N ranks as one unit: first cause, restarts and labelled output, on one node or several.
//!
//! Every decision is made in `machines`. The `driver` connects them to sockets and the clock, and
//! hands all work that can block to other threads, which start and signal the `ranks`.

mod clock;
pub mod command;
mod config;
pub mod discover;
pub(crate) mod driver;
mod gpus;
mod hardware;
pub mod host;
pub(crate) mod layout;
pub(crate) mod machines;
mod mailbox;
mod metrics;
mod numa;
mod output;
pub(crate) mod ranks;
pub mod rendezvous;
pub mod report;
mod routing;
#[cfg(test)]
mod simulator;
pub mod status;
pub mod survey;
mod trace;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use config::{Config, Hosting, Lines, Target};
pub use hardware::{RankCount, visible_devices};
pub use machines::settings::{Restart, Rules};
pub use numa::NumaBinding;
pub use routing::{Routing, StreamChoice};
pub use survey::ProgressFrom;

use crate::sys::event::Event;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::{Deadline, Kind, Result, bail, sys};
use machines::agent;
use mailbox::{Input, Mailbox, Task};
use metrics::Metrics;
use output::Output;
use report::Report;
use trace::Trace;

/// How long a host that drops a group waits for its last threads.
const THREADS_END: Duration = Duration::from_secs(1);

/// This node's part of a job.
pub struct Group {
    shared: Arc<Shared>,
    driver: Option<Thread>,
}

/// What the group's owner and its threads have in common.
pub(crate) struct Shared {
    config: Config,
    mailbox: Mailbox,
    tasks: Sender<Task>,
    /// Unset if the ranks' output needs no relay.
    output: OnceLock<Output>,
    /// These two only if the user has asked for them.
    metrics: Option<Mutex<Metrics>>,
    trace: Option<Mutex<Trace>>,
    started: OnceLock<Result<()>>,
    report: OnceLock<Report>,
    /// Set once there is a report.
    ended: Event,
}

impl Shared {
    fn announce(&self, text: &str) {
        match self.output.get() {
            Some(output) if self.config.owns_process => output.announce(text),
            _ => log::info!("{text}"),
        }
    }
}

impl Group {
    /// Returns at once; whatever goes wrong from here on is in the report.
    pub fn start(config: Config) -> Result<Self> {
        config.check()?;
        let (tasks, task_queue) = mpsc::channel();
        let (mailbox, ended) = (Mailbox::new()?, Event::new()?);
        let (output, started, report) = Default::default();
        let metrics = config.metrics.as_ref().map(|_| Mutex::default());
        let trace = config.trace.as_deref().map(Trace::new).transpose()?.map(Mutex::new);
        let shared = Arc::new(Shared {
            config,
            mailbox,
            tasks,
            output,
            metrics,
            trace,
            started,
            report,
            ended,
        });
        let theirs = shared.clone();
        let driver = sys::thread::spawn("pcoord-group", move || driver::run(&theirs, task_queue))?;
        Ok(Self { shared, driver: Some(driver) })
    }

    /// Waits until this node's ranks have been started for the first time.
    pub fn started(&self) -> Result<()> {
        self.shared.started.wait().clone()
    }

    pub fn join(&self, deadline: Deadline) -> Result<&Report> {
        self.shared.ended.wait(deadline);
        let report = self.shared.report.get();
        report.ok_or_else(|| Kind::Timeout.error("the group is still running"))
    }

    /// Sends a signal to each running rank of this node.
    pub fn signal(&self, signal: i32) -> Result<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            bail!(Invalid, "signal is {signal}, which is no signal's number");
        }
        self.shared.mailbox.tell_agent(agent::Event::Signal(signal));
        Ok(())
    }

    /// Stops the whole job with this signal, and with SIGKILL after the grace. Does not wait.
    pub fn interrupt(&self, signal: i32, grace: Option<Duration>) {
        self.shared.mailbox.tell_agent(agent::Event::Interrupt { signal, grace });
    }

    /// Stops the job with SIGTERM, and waits until it has ended.
    pub fn shutdown(&self, grace: Duration) -> Result<&Report> {
        self.interrupt(libc::SIGTERM, Some(grace));
        self.join(Deadline::Never)
    }
}

/// Readable once `join` would not wait.
impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.ended.as_fd()
    }
}

/// Kills the ranks that are left.
impl Drop for Group {
    fn drop(&mut self) {
        self.shared.mailbox.post(Input::Abandon);
        self.driver.take().into_iter().for_each(Thread::join);
        // The other threads hold descriptors, but cannot be joined: one may be stuck in an exec.
        if !self.shared.config.owns_process {
            self.shared.mailbox.await_senders(Deadline::after(THREADS_END));
        }
    }
}
