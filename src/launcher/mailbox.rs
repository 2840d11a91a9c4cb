//! How other threads reach the driver and the executor.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::machines::coordinator::StoreCommand;
use super::machines::generation::Part;
use super::machines::greeting::{Call, Welcome};
use super::machines::{self, Moment, agent};
use super::status::Snapshot;
use super::survey::stacks::Stacks;
use crate::job::agent::Answer;
use crate::net::Caller;
use crate::process::Exit;
use crate::store::wire::streams::Packet;
use crate::store::{Notice, RelayId, ServerInlet};
use crate::sys::thread::{self, Thread};
use crate::{Error, Result, sys};

/// For the driver.
pub enum Input {
    Event(machines::Event),
    /// With the identity that called, which may be an earlier one of this launcher.
    Called(String, Call, std::result::Result<(TcpStream, Welcome), agent::Failure>),
    /// A new generation's server, and what a server has for the other nodes' relays.
    Server(ServerInlet),
    ForRelays(Vec<(RelayId, Packet)>),
    /// With that identity too, and the index of a meeting point at which it may found a job.
    Listening(String, TcpListener, Option<usize>),
    Status(Sender<Snapshot>),
    /// Of all nodes. The answer is `None` while there is no coordinator.
    Stacks(Sender<Option<Stacks>>),
    /// A thread that the driver relies on has ended with this.
    Failed(Error),
    /// Kill this node's ranks and tell nobody, as if the node had died.
    Abandon,
}

/// For the executor.
pub enum Task {
    Begin(Box<Place>),
    Ranks(agent::RankCommand),
    /// It goes behind `Begin`, so that a rank's output is labelled anew before it knows its number.
    Answer(Box<Caller>, Answer),
    Store(StoreCommand),
    Notice(Notice, Moment),
    /// A caller at the meeting point that is no launcher, with its first bytes.
    TorchClient(OwnedFd, Vec<u8>),
    /// A rank's own process has ended.
    Exited {
        slot: u32,
        exit: Arc<Exit>,
    },
    /// A child of this process was stopped by a signal.
    Stopped {
        pid: i32,
        signal: i32,
    },
    /// Of this node alone.
    Stacks(Sender<Stacks>),
    /// The launcher's terminal has a new size.
    Resized,
    /// Kill whatever is left.
    Quit,
}

/// A generation, as this node's ranks reach it.
pub struct Place {
    pub part: Part,
    /// With its zone.
    pub store: SocketAddr,
    /// The address by which the nodes reach the coordinator.
    pub coordinator: SocketAddr,
    /// Where the ranks call their launcher, if the job has generations, and its holder.
    pub agent: Option<String>,
    pub holder: String,
}

pub type Mailbox = sys::mailbox::Mailbox<Input>;

impl Mailbox {
    pub fn tell_agent(&self, event: agent::Event) {
        self.post(Input::Event(machines::Event::Agent(event)));
    }

    /// Starts a thread that works for the driver, which hears if it fails.
    pub fn spawn(&self, name: &str, body: impl FnOnce(&Self) + Send + 'static) -> Result<Thread> {
        let mailbox = self.clone();
        thread::spawn(name, move || {
            if let Err(error) = thread::catch_panic(|| body(&mailbox)) {
                mailbox.post(Input::Failed(error));
            }
        })
    }
}
