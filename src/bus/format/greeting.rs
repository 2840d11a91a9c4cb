//! How a node describes itself in the handshake.
//!
//! The first release's greeting ends with the labels, and its nodes ignore what follows them:
//! `version:u8` and a `Call`. A later version adds to its end.

use super::{read_name, read_names, write_names};
use crate::bus::options::{
    LARGEST_EVENT, LARGEST_QUEUE, MOST_LABELS, SMALLEST_QUEUE, Topology, Transport,
};
use crate::net::codec::{Reader, Writer};
use crate::{Result, bail};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// Which bus this is; nodes of different ones are not linked.
    pub bus: Vec<u8>,
    pub id: u32,
    /// Random, to tell a second connection to a node from a second node with its id.
    pub instance: u64,
    /// `None` with no job. Of two nodes of one rank, the later replaces the earlier.
    pub generation: Option<Generation>,
    pub topology: Topology,
    pub transport: Transport,
    pub max_event: usize,
    /// A power of two.
    pub queue: usize,
    /// False if `queue` is only the default.
    pub queue_is_chosen: bool,
    /// Names its local listener; empty if it has none.
    pub local_name: String,
    pub labels: Vec<Vec<u8>>,
    /// `None` from the first release, whose links cannot be resumed.
    pub call: Option<Call>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// The job's events before this number are about earlier lives of the node's rank.
    pub first_news: u64,
    /// Grows with each greeting of the node.
    pub serial: u64,
    pub purpose: Purpose,
}

/// What a connection is for. An answer repeats its call's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Link,
    /// To take the place of a link's connection. The sender has this much of the other's ring.
    Resume { received: u64 },
    /// To carry nothing, and close when either process ends.
    Lifeline,
}

impl Call {
    const VERSION: u8 = 1;

    fn encode(self, out: &mut Vec<u8>) {
        out.u8(Self::VERSION).u64(self.first_news).u64(self.serial);
        match self.purpose {
            Purpose::Link => out.u8(0),
            Purpose::Resume { received } => out.u8(1).u64(received),
            Purpose::Lifeline => out.u8(2),
        };
    }

    fn parse(reader: &mut Reader<'_>) -> Result<Option<Self>> {
        if reader.0.is_empty() || reader.u8()? < Self::VERSION {
            return Ok(None);
        }
        let (first_news, serial) = (reader.u64()?, reader.u64()?);
        let purpose = match reader.u8()? {
            0 => Purpose::Link,
            1 => Purpose::Resume { received: reader.u64()? },
            2 => Purpose::Lifeline,
            unknown => bail!(Protocol, "a call has the unknown purpose {unknown}"),
        };
        Ok(Some(Self { first_news, serial, purpose }))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation {
    pub restarts: u32,
    /// Counts the buses that the process has opened.
    pub serial: u32,
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let generation = self.generation.unwrap_or_default();
        out.blob(&self.bus).u32(self.id).u64(self.instance);
        out.u8(self.generation.is_some().into()).u32(generation.restarts).u32(generation.serial);
        out.u8(self.topology as u8).u8(self.transport as u8);
        out.u64(self.max_event as u64).u64(self.queue as u64).u8(self.queue_is_chosen.into());
        out.blob(&self.local_name);
        write_names(&mut out, &self.labels);
        self.call.into_iter().for_each(|call| call.encode(&mut out));
        out
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let reader = &mut Reader(bytes);
        let (bus, id, instance) = (reader.blob()?.to_vec(), reader.u32()?, reader.u64()?);
        let in_job = reader.u8()? != 0;
        let generation = Generation { restarts: reader.u32()?, serial: reader.u32()? };
        let topology = Topology::from_repr(reader.u8()?.into());
        let transport = Transport::from_repr(reader.u8()?.into());
        let (max_event, queue) = (reader.u64()? as usize, reader.u64()? as usize);
        let is_sound = max_event <= LARGEST_EVENT
            && (SMALLEST_QUEUE..=LARGEST_QUEUE).contains(&queue)
            && queue.is_power_of_two();
        let (Some(topology), Some(transport), true) = (topology, transport, is_sound) else {
            bail!(Protocol, "the peer's settings are out of range");
        };
        Ok(Self {
            bus,
            id,
            instance,
            generation: in_job.then_some(generation),
            topology,
            transport,
            max_event,
            queue,
            queue_is_chosen: reader.u8()? != 0,
            local_name: String::from_utf8_lossy(read_name(reader)?).into_owned(),
            labels: read_names(reader, MOST_LABELS)?,
            call: Call::parse(reader)?,
        })
    }

    /// The size of each ring between two nodes: the smaller of those that were chosen.
    pub fn queue_with(&self, peer: &Self) -> usize {
        (!self.queue_is_chosen, self.queue).min((!peer.queue_is_chosen, peer.queue)).1
    }
}
