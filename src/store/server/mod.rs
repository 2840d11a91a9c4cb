//! The store's server: one thread around the state machine.

mod clock;
mod connection;
mod reactor;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use bytes::Bytes;

pub use self::connection::RelayId;
use self::reactor::{Command, Reactor};
use super::limits::{Limits, MAX_WORLD_SIZE};
use super::request::{Claim, Reply, Request};
use super::state::{ClientId, Settings, State};
use super::status::{Abort, Event, JobStatus, MemberStatus, Verdict};
use super::wire::native::local_name;
use super::wire::streams::Packet;
use crate::error::Doing;
use crate::net::{Address, Listener, Token, local, names};
use crate::sys::clock::Instant;
use crate::sys::event::Event as Waker;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::{Deadline, Kind, Result, bail, sys};

/// What a server tells its owner.
#[derive(Clone, Debug)]
pub enum Notice {
    Event { job: String, event: Event },
    Warning(String),
}

/// Runs on the server's thread once there is one, so it must not block or call the server.
pub type Observer = Arc<dyn Fn(&Notice) + Send + Sync>;

/// Takes packets to the relays. It runs as an observer does.
pub type ToRelays = Arc<dyn Fn(Vec<(RelayId, Packet)>) + Send + Sync>;

#[derive(Clone, Default)]
pub struct ServerOptions {
    /// With a token, only native clients that prove it are served.
    pub token: Option<Token>,
    /// For CuPy's barrier. With `supervised`, also the size of the job.
    pub world_size: u32,
    pub limits: Limits,
    /// Do not offer clients on this host a Unix socket.
    pub tcp_only: bool,
    /// A member whose connection closes is neither left nor lost until [`ServerInlet::settle`] says so.
    pub supervised: bool,
    /// Waits for keys go on while a rank is lost.
    pub restart_ranks: bool,
    /// Handed to every client.
    pub attempt: u32,
    /// Packets from the relays of any other are dropped.
    pub generation: u64,
    pub observer: Option<Observer>,
    pub to_relays: Option<ToRelays>,
}

/// Dropping it stops the server without lingering.
pub struct Server {
    address: String,
    local_addr: SocketAddr,
    running: ProcessLocal<Running>,
}

struct Running {
    inlet: ServerInlet,
    thread: Mutex<Option<Thread>>,
}

/// The way to the server's thread. It never waits, and does not keep the server alive.
#[derive(Clone)]
pub struct ServerInlet {
    commands: Sender<Command>,
    waker: Arc<Waker>,
}

impl ServerInlet {
    /// Says how a rank's process ended, whether or not it ever connected.
    pub fn settle(&self, job: &str, rank: u32, verdict: Verdict) {
        let request = Request::Settle { rank, verdict };
        self.visit(job, move |state, client, now| {
            state.request(client, 0, &request, None, now).transpose()
        });
    }

    /// The job's next commit comes with a call to rejoin.
    pub fn call_for_rejoin(&self, job: &str) {
        self.visit(job, |state, client, _| {
            state.call_for_rejoin(client);
            Ok(())
        });
    }

    /// With no linger.
    pub fn stop(&self) {
        self.send(|reactor| reactor.stop(Deadline::EXPIRED));
    }

    /// Runs `body` on the server's thread, as a client of `job` with no rank and no socket.
    fn visit<T: Send + 'static>(
        &self,
        job: &str,
        body: impl FnOnce(&mut State, ClientId, Instant) -> Result<T> + Send + 'static,
    ) -> Receiver<Result<T>> {
        let claim = Claim { job: job.to_owned(), ..Claim::default() };
        let (answer, answered) = mpsc::channel();
        self.send(move |reactor| {
            let (state, now) = (&mut reactor.state, reactor.clock.now());
            let client = state.connect(now);
            let outcome = state.admit(client, &claim, now).and_then(|_| body(state, client, now));
            state.disconnect(client, now);
            let _ = answer.send(outcome);
        });
        answered
    }

    /// Packets from relays, in order. `None` says that the relay has gone.
    pub fn deliver(&self, packets: Vec<(RelayId, Option<Bytes>)>) {
        self.send(move |reactor| {
            packets.iter().for_each(|(relay, packet)| reactor.hear_relay(*relay, packet.as_ref()))
        });
    }

    fn send(&self, command: impl FnOnce(&mut Reactor) + Send + 'static) {
        if self.commands.send(Box::new(command)).is_ok() {
            self.waker.set();
        }
    }
}

/// Returns the bound address too.
pub(super) fn listen(
    address: &Address,
    options: &ServerOptions,
) -> Result<(Vec<Listener>, SocketAddr)> {
    let tcp = names::listen(address, Deadline::Never, |text| match &options.observer {
        Some(observer) => observer(&Notice::Warning(text.to_owned())),
        None => log::warn!("{text}"),
    })?;
    let address = tcp.local_addr().doing("reading the bound address")?;
    // Inherited by connections, so that one with no heartbeat does not outlive its host for ever.
    socket2::SockRef::from(&tcp).set_keepalive(true).doing("setting SO_KEEPALIVE")?;
    let local = (!options.tcp_only).then(|| local::listen(&local_name(address)));
    let local = local.and_then(|listening| {
        listening.inspect_err(|why| log::info!("the store serves TCP only: {why}")).ok()
    });
    Ok((local.map(Listener::from).into_iter().chain([tcp.into()]).collect(), address))
}

impl Server {
    /// Binds exactly `address`. Port 0 picks a free one. A name is waited for.
    pub fn start(address: &str, options: ServerOptions) -> Result<Self> {
        let ServerOptions { world_size, supervised, restart_ranks, attempt, .. } = options;
        if world_size > MAX_WORLD_SIZE {
            bail!(Limit, "world_size is {world_size}, and the limit is {MAX_WORLD_SIZE}");
        }
        let limits = options.limits.validated()?;
        let state = State::new(Settings { limits, world_size, supervised, restart_ranks, attempt });
        let address = Address::parse(address)?;
        let (listeners, local_addr) = listen(&address, &options)?;
        let waker = Arc::new(Waker::new()?);
        let (commands, received) = mpsc::channel();
        let reactor = Reactor::new(state, listeners, options, received, Arc::clone(&waker))?;
        let thread = Mutex::new(Some(sys::thread::spawn("pcoord-store", move || reactor.run())?));
        let running = ProcessLocal::new(Running { inlet: ServerInlet { commands, waker }, thread });
        Ok(Self { address: address.as_reported(local_addr).to_string(), local_addr, running })
    }

    /// The bound `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    pub fn inlet(&self) -> Result<ServerInlet> {
        Ok(self.running.get()?.inlet.clone())
    }

    /// Serves a non-blocking socket that was accepted elsewhere, and from which `start` was read.
    pub fn take_over(&self, socket: OwnedFd, start: Vec<u8>) {
        let Ok(running) = self.running.get() else { return };
        let _ = socket2::SockRef::from(&socket).set_keepalive(true);
        running.inlet.send(move |reactor| reactor.take_over(socket, &start));
    }

    /// Serves until the last client has left or `linger` has passed, and returns once stopped.
    pub fn shutdown(&self, linger: Deadline) {
        let Ok(running) = self.running.get() else { return };
        running.inlet.send(move |reactor| reactor.stop(linger));
        let mut thread = running.thread.lock();
        if let Some(thread) = thread.take() {
            thread.join();
        }
    }

    pub fn status(&self, job: &str) -> Result<JobStatus> {
        self.visit(job, |state, client, now| {
            let mut status = state.status(client, now).ok_or_else(Reply::unexpected)?;
            clock::to_real_time(&mut status.members, now);
            Ok(status)
        })
    }

    /// One rank's part of the status, and the abort if there was one.
    pub fn member(&self, job: &str, rank: u32) -> Result<(MemberStatus, Option<Abort>)> {
        self.visit(job, move |state, client, now| {
            let (mut member, abort) = state.member(client, rank).ok_or_else(Reply::unexpected)?;
            clock::to_real_time(std::slice::from_mut(&mut member), now);
            Ok((member, abort))
        })
    }

    fn visit<T: Send + 'static>(
        &self,
        job: &str,
        body: impl FnOnce(&mut State, ClientId, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let answered = self.running.get()?.inlet.visit(job, body);
        answered.recv().unwrap_or_else(|_| Err(Kind::Closed.error("the server was shut down")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown(Deadline::after(std::time::Duration::ZERO));
    }
}
