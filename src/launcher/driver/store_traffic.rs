//! The store's share of the links. The coordinator hands packets to its server, and the others to their relay.

use std::net::SocketAddr;

use bytes::Bytes;

use super::link::Outgoing;
use super::network::{COORDINATOR, Network};
use crate::launcher::machines::generation::Part;
use crate::store::{Relay, RelayId, ServerInlet};
use crate::{Deadline, Error, Result};

#[derive(Default)]
pub struct StoreTraffic {
    /// The present generation's.
    pub server: Option<ServerInlet>,
    for_server: Vec<(RelayId, Option<Bytes>)>,
    relay: Option<Relay>,
    has_warned: bool,
}

impl StoreTraffic {
    /// Starts the generation's relay at `own`, this node's end of its link, and returns its port. A
    /// rank offers its peers the address of its store.
    pub fn start_relay(
        &mut self,
        part: &Part,
        mut own: SocketAddr,
        network: &Network,
    ) -> Result<u16> {
        self.relay = None;
        own.set_port(0);
        let relay = Relay::start(own, part.node_rank, part.local_size(), part.lineage.generation)?;
        network.watch_relay(&relay)?;
        Ok(self.relay.insert(relay).address.port())
    }

    pub fn receive(&mut self, link: RelayId, packet: Bytes) -> Result<()> {
        match &mut self.relay {
            Some(relay) => return relay.receive(&packet),
            None if self.server.is_some() => self.for_server.push((link, Some(packet))),
            None => {}
        }
        Ok(())
    }

    pub fn lose_node(&mut self, link: RelayId) {
        self.for_server.push((link, None));
    }

    pub fn lose_server(&mut self, why: &Error) {
        self.relay.take().into_iter().for_each(|relay| relay.end(why));
    }

    pub fn next_timer(&self) -> Deadline {
        self.relay.as_ref().map_or(Deadline::Never, Relay::next_timer)
    }

    /// Serves this node's ranks. Returns a line for the user, the first time that one is turned away.
    pub fn advance(&mut self) -> Option<String> {
        let failure = self.relay.as_mut()?.advance()?;
        (!std::mem::replace(&mut self.has_warned, true)).then(|| failure.to_string())
    }

    /// Passes on what has gathered.
    pub fn flush(&mut self, network: &mut Network) {
        for packet in self.relay.iter_mut().flat_map(Relay::flush) {
            network.send(COORDINATOR, Outgoing::store(packet));
        }
        if !self.for_server.is_empty() {
            let packets = std::mem::take(&mut self.for_server);
            self.server.as_ref().inspect(|server| server.deliver(packets));
        }
    }
}
