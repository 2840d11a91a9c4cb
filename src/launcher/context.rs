//! What every stage of a node's life needs: its settings, its mail and its output.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::authority::Ready;
use super::config::Config;
use super::ending::{Moment, now};
use super::mailbox::{Input, Mailbox};
use super::output::Output;
use super::report::Report;
use crate::error::Doing;
use crate::{Deadline, Result, sys};

/// How long output that nobody reads may delay an end that was asked for.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Context {
    pub config: Arc<Config>,
    pub mailbox: Mailbox,
    pub output: Option<Output>,
    /// Someone has asked for the job to end.
    pub interrupted: bool,
}

/// For when there is no relay to say it through.
pub fn say(text: &str) {
    let _ = sys::fd::write_all(std::io::stderr().as_fd(), format!("pcoord: {text}\n").as_bytes());
}

impl Context {
    pub fn announce(&self, text: &str) {
        match &self.output {
            Some(output) if self.config.owns_process => output.announce(text),
            _ => log::info!("{text}"),
        }
    }

    /// Sleeps until there is mail, a socket is ready, or it is `until`.
    pub fn wait<'a>(
        &'a self,
        mut sockets: Vec<PollFd<'a>>,
        until: Option<Moment>,
    ) -> Result<Ready> {
        sockets.push(PollFd::new(self.mailbox.as_fd(), PollFlags::POLLIN));
        let deadline = Deadline::within(until.map(|until| until.saturating_sub(now())));
        sys::fd::poll(&mut sockets, deadline).doing("waiting for the ranks")?;
        let ready = sockets.iter().filter(|socket| socket.any() != Some(false));
        Ok(ready.map(|socket| socket.as_fd().as_raw_fd()).collect())
    }

    /// Waits for the output to be written, but not for long once someone wants the job gone.
    pub fn flush(&self, report: &Report, mut hurried: bool) {
        let text = if self.config.owns_process { report.text() } else { String::new() };
        let Some(output) = &self.output else {
            if !text.is_empty() {
                say(&text);
            }
            return;
        };
        let flushed = output.close(&text);
        while !hurried && !flushed.wait(Deadline::after(Duration::ZERO)) {
            hurried =
                self.wait(vec![PollFd::new(flushed.as_fd(), PollFlags::POLLIN)], None).is_err();
            while let Some(input) = self.mailbox.take() {
                hurried |= matches!(input, Input::Interrupt { .. } | Input::Abandon);
            }
        }
        flushed.wait(Deadline::after(LAST_OUTPUT_PATIENCE));
    }
}
