//! One node's sockets: on node 0 the listener and a connection for each other node, and elsewhere
//! the one connection to node 0.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use serde::Serialize;

use super::connection::{Connection, SERVICE, frame};
use crate::error::Doing;
use crate::launcher::machines::coordinator::{self, ConnectionId};
use crate::launcher::machines::message::{Greeting, Welcome};
use crate::launcher::machines::{Event, agent};
use crate::launcher::mailbox::{Mailbox, Task};
use crate::launcher::{Config, hardware};
use crate::net::{Acceptor, Arrival, Caller, Terms, handshake};
use crate::text::malformed;
use crate::{Deadline, Error, Kind, Result, bail, sys};

/// An agent's one connection.
pub const COORDINATOR: ConnectionId = ConnectionId::MAX;

#[derive(Default)]
pub struct Network {
    pub bound: Option<SocketAddr>,
    /// Where callers go that are no launchers, once PyTorch's store is served.
    pub torch_clients: Option<Sender<Task>>,
    pub acceptor: Option<Acceptor>,
    /// Those that wait for the coordinator's answer.
    callers: HashMap<ConnectionId, Box<Caller>>,
    connections: HashMap<ConnectionId, Connection>,
    /// It starts as that of the agent in this process.
    last_id: ConnectionId,
    /// Ends the calls to node 0.
    pub cancel: Option<Arc<sys::event::Event>>,
}

impl Network {
    pub fn is_node_zero(&self) -> bool {
        self.cancel.is_none()
    }

    pub fn listen(&mut self, listener: TcpListener, config: &Config) -> Result<()> {
        let Some(cluster) = &config.cluster else { return Ok(()) };
        hardware::make_room_for(config.ranks, cluster.nodes);
        self.bound = Some(listener.local_addr().doing("reading the launcher's address")?);
        self.cancel = None;
        let terms = Terms {
            service: &SERVICE,
            token: cluster.token.clone(),
            largest_message: handshake::LARGEST_BODY,
            most_pending: 256,
            handshake_time: Duration::from_secs(10),
            failure: "node 0 cannot accept another node".to_owned(),
        };
        self.acceptor.insert(Acceptor::new()?).add(listener, terms, ()).map(drop)
    }

    /// Sleeps until there is mail, a socket is ready, or it is `until`.
    pub fn wait(&mut self, mailbox: &Mailbox, until: Deadline) -> Result<Vec<Event>> {
        let until = self.acceptor.as_ref().map_or(until, |it| it.next_timer().min(until));
        let others = self.acceptor.iter().map(AsFd::as_fd).chain([mailbox.as_fd()]);
        let mut fds: Vec<_> = self.connections.values().map(Connection::interest).collect();
        fds.extend(others.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        sys::fd::poll(&mut fds, until).doing("waiting for the other nodes")?;
        let ready: Vec<_> = fds.iter().map(|fd| fd.any() != Some(false)).collect();

        let mut events = Vec::new();
        for ((&id, connection), _) in self.connections.iter_mut().zip(ready).filter(|it| it.1) {
            if id != COORDINATOR {
                let arrived = |it| Event::Coordinator(coordinator::Event::Arrived(id, it));
                events.extend(connection.exchange().into_iter().map(arrived));
            } else {
                let arrived = |it| Event::Agent(agent::Event::Arrived(it));
                events.extend(connection.exchange().into_iter().map(arrived));
            }
        }
        for ((), arrival) in self.acceptor.iter_mut().flat_map(Acceptor::advance) {
            let Arrival::Caller(caller, greeting) = arrival else { continue };
            if let Some((tasks, start)) = self.torch_clients.as_ref().zip(caller.foreign_start()) {
                let start = start.to_vec();
                let _ = tasks.send(Task::TorchClient(caller.socket, start));
                continue;
            }
            match greeting.and_then(|bytes| read_greeting(&caller, &bytes)) {
                Ok(greeting) => {
                    self.last_id += 1;
                    self.callers.insert(self.last_id, caller);
                    let event = coordinator::Event::Greeted(self.last_id, greeting);
                    events.push(Event::Coordinator(event));
                }
                Err(why) => caller.refuse(&why),
            }
        }
        Ok(events)
    }

    /// A caller that has gone is found out by the first read.
    pub fn welcome(&mut self, id: ConnectionId, welcome: Welcome) {
        let Some(caller) = self.callers.remove(&id) else { return };
        let _ = caller.welcome(&serde_json::to_vec(&welcome).unwrap_or_default());
        self.add(id, caller.socket.into());
    }

    pub fn refuse(&mut self, id: ConnectionId, why: &Error) {
        self.callers.remove(&id).inspect(|caller| caller.refuse(why));
    }

    pub fn add(&mut self, id: ConnectionId, stream: TcpStream) {
        self.connections.insert(id, Connection::new(stream));
    }

    pub fn send(&mut self, ids: &[ConnectionId], message: &impl Serialize) {
        let frame = frame(message);
        for id in ids {
            self.connections.get_mut(id).into_iter().for_each(|it| it.send(&frame));
        }
    }

    pub fn close(&mut self, id: ConnectionId) {
        self.connections.remove(&id);
    }

    /// The address by which the other nodes, or this one, reached node 0.
    pub fn coordinator(&self) -> Option<SocketAddr> {
        let end = if self.is_node_zero() { TcpStream::local_addr } else { TcpStream::peer_addr };
        let addresses = self.connections.values().filter_map(|it| end(&it.stream).ok());
        let canonical = |mut address: SocketAddr| {
            address.set_ip(address.ip().to_canonical());
            address
        };
        addresses.map(canonical).min_by_key(|it| (it.ip().is_loopback(), *it))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.cancel.iter().for_each(|cancel| cancel.set());
    }
}

fn read_greeting(caller: &Caller, bytes: &[u8]) -> Result<Greeting> {
    let (theirs, ours) = (caller.handshake.version(), SERVICE.version);
    if theirs != ours {
        bail!(
            Refused,
            "this launcher speaks version {theirs} of the node protocol, and node 0 speaks version \
             {ours}: use the same pcoord release on all nodes"
        );
    }
    serde_json::from_slice(bytes).map_err(|it| Kind::Protocol.error(malformed("greeting", &it)))
}
