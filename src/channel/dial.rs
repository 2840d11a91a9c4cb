//! The simulator's way in: connect, shake hands, and try again until the deadline.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::poll::PollFlags;

use super::endpoint::{Endpoint, socket_name};
use super::link::{Role, Session};
use super::{Options, PATIENCE_WITH_AN_OCCUPANT, greeting, shm, tcp};
use crate::net::handshake::Client;
use crate::net::stream::{self, Blocking};
use crate::net::{self, Backoff, local};
use crate::sys::event::Event;
use crate::{Deadline, Kind, Result, bail, sys};

/// Lets a call that does not wait still shake hands.
const LEAST_HANDSHAKE_TIME: Duration = Duration::from_millis(250);

pub fn dial(endpoint: Endpoint, options: &Options, deadline: Deadline) -> Result<Session> {
    let Some(hook) = &options.poll else { return keep_trying(&endpoint, options, deadline, None) };
    // A thread does the blocking, so that this one is free to run the callback.
    let (sender, receiver) = mpsc::channel();
    let cancel = Arc::new(Event::new()?);
    let (options, cancelled) = (Options { poll: None, ..options.clone() }, cancel.clone());
    sys::thread::spawn("pcoord-connect", move || {
        let _ = sender.send(keep_trying(&endpoint, &options, deadline, Some(cancelled.as_fd())));
    })?;
    loop {
        match receiver.recv_timeout(hook.period) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => hook.ask().inspect_err(|_| cancel.set())?,
            Err(RecvTimeoutError::Disconnected) => bail!(Internal, "the connecting thread ended"),
        }
    }
}

fn keep_trying(
    endpoint: &Endpoint,
    options: &Options,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<Session> {
    if let Endpoint::Tcp(address) = endpoint {
        net::names::await_name(address, deadline, cancel)?;
    }
    let (mut backoff, mut patience) = (Backoff::default(), None);
    loop {
        let error = match attempt(endpoint, options, deadline, cancel) {
            Ok(session) => return Ok(session),
            Err(error) => error,
        };
        let (until, error) = match error.kind {
            Kind::Unreachable | Kind::PeerLost => {
                let why = format!("{error}; check the address, and that the trainer is running");
                (deadline, Kind::Unreachable.error(why))
            }
            Kind::AddressInUse => {
                let until = *patience.get_or_insert(Deadline::after(PATIENCE_WITH_AN_OCCUPANT));
                (deadline.min(until), Kind::Refused.error(error.to_string()))
            }
            Kind::Timeout => bail!(
                Timeout,
                "something listens there but did not answer the handshake; check that it is a \
                 pcoord trainer, and is not paused"
            ),
            _ => return Err(error),
        };
        if !backoff.pause(until, cancel) {
            return Err(if until.expired() { error } else { stream::cancelled() });
        }
    }
}

fn attempt(
    endpoint: &Endpoint,
    options: &Options,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<Session> {
    let shake_hands = |link: &Blocking<'_>| {
        let hello = greeting::greet(options.token.is_some(), options.max_message);
        let answer = Client::new(&greeting::SERVICE, options.token.clone(), &hello)?.run(link)?;
        greeting::read_answer(&answer, options.max_message)
    };
    let by = || deadline.at_least(LEAST_HANDSHAKE_TIME);
    match endpoint {
        Endpoint::Shm(name) if !name.is_empty() => {
            let socket =
                local::connect_once(&socket_name(name)).map_err(|error| match error.kind {
                    Kind::Unreachable => {
                        error.kind.error("no trainer on this host listens on that name")
                    }
                    _ => error,
                })?;
            let peer = format!("pid {}", local::peer(&socket)?.check_user()?.pid);
            let link = Blocking { socket: socket.as_fd(), deadline: by(), cancel };
            let limit = shake_hands(&link)?;
            let region = receive_descriptor(&link)?;
            shm::session(socket.into(), &region, Role::Simulator, limit, peer)
        }
        Endpoint::Tcp(address) if address.port() != 0 => {
            let socket = net::tcp::connect_once(address, deadline, cancel)?;
            let limit = shake_hands(&Blocking { socket: socket.as_fd(), deadline: by(), cancel })?;
            Ok(tcp::session(socket, limit, address.to_string()))
        }
        Endpoint::Unity(_) => bail!(Invalid, "address is for listening: only Unity connects to it"),
        _ => bail!(Invalid, "address lacks the name or port that pcoord_channel_address gives"),
    }
}

fn receive_descriptor(link: &Blocking<'_>) -> Result<OwnedFd> {
    let mut fds = Vec::new();
    let received =
        link.retry(PollFlags::POLLIN, || local::recv_with_fds(link.socket, &mut [0], &mut fds))?;
    match (received, fds.pop()) {
        (_, Some(region)) => Ok(region),
        (0, None) => bail!(PeerLost, "the trainer closed the connection"),
        _ => bail!(Protocol, "the trainer passed no shared memory"),
    }
}
