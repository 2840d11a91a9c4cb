//! Writes output to where it goes, and says so when it cannot.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::error::describe;
use crate::launcher::machines::agent::Event;
use crate::launcher::mailbox::Mailbox;
use crate::sys;

#[derive(Clone, Copy, PartialEq)]
pub enum Console {
    Stdout,
    Stderr,
}

pub enum Destination {
    Console(Console),
    Log(Arc<File>),
}

pub struct Writer {
    /// Told when our reader has gone, as `head` does.
    driver: Option<Mailbox>,
    /// What is known to be incomplete, and whether the user has been told.
    losses: Vec<(&'static str, bool)>,
}

impl Writer {
    pub fn new(driver: Option<Mailbox>) -> Self {
        Self { driver, losses: Vec::new() }
    }

    /// True if output was lost, and stderr would not take even the news of that.
    pub fn has_untold_loss(&self) -> bool {
        self.losses.iter().any(|(_, told)| !told)
    }

    pub fn write(&mut self, destination: &Destination, bytes: &[u8]) {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let (fd, what) = match destination {
            Destination::Console(Console::Stdout) => (stdout.as_fd(), "standard output is"),
            Destination::Console(Console::Stderr) => (stderr.as_fd(), "standard error is"),
            Destination::Log(file) => (file.as_fd(), "logs are"),
        };
        let Err(error) = sys::fd::write_all(fd, bytes) else { return };
        if error.kind() == io::ErrorKind::BrokenPipe && !matches!(destination, Destination::Log(_))
        {
            if let Some(driver) = self.driver.take() {
                driver.tell_agent(Event::Interrupt { signal: libc::SIGPIPE, grace: None });
            }
        } else if !self.losses.contains(&(what, true)) {
            let text = format!("pcoord: the ranks' {what} incomplete: {}\n", describe(&error));
            self.losses.retain(|(other, _)| *other != what);
            self.losses.push((what, sys::fd::write_all(stderr.as_fd(), text.as_bytes()).is_ok()));
        }
    }
}
