//! A bus whose peers are a job's ranks.
//!
//! What a rank asks of the store grows with the number of its neighbours, and not with the job.

mod directory;
mod linking;
mod news;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use self::directory::Directory;
use self::linking::Linking;
use self::news::{Feed, Follower};
use super::address::{BusAddress, Listeners};
use super::format::greeting::{Call, Generation, Greeting};
use super::format::roster::Record;
use super::options::{Options, Transport};
use super::{Bus, greeting};
use crate::job::Job;
use crate::net::{Address, Token};
use crate::store::{EndListener, Store};
use crate::{Deadline, Result};

/// What a bus needs of its job.
struct Place<'a> {
    store: &'a Store,
    rank: u32,
    world_size: u32,
    token: Option<Token>,
    host_ip: IpAddr,
}

impl Bus {
    /// Opens this rank's node. Returns once it is linked to every live neighbour.
    pub fn in_job(options: &Options, job: &Job, deadline: Deadline) -> Result<Self> {
        let (generation, token) = (job.generation(), job.token.clone());
        let (store, info, host_ip) = (&generation.store, generation.info, generation.host_ip);
        let place = Place { store, rank: info.rank, world_size: info.world_size, token, host_ip };
        // A rejoin on another thread cuts the open short, in whichever call.
        open(options, place, deadline).map_err(|why| store.check_not_ended().err().unwrap_or(why))
    }

    fn closing_with(mut self, store: &Store) -> Result<Self> {
        let (node, handlers) = (self.node.clone(), self.handlers.clone());
        let close: Arc<EndListener> = Arc::new(move |why| {
            node.close_as_outdated(why);
            handlers.wake();
        });
        store.on_end(self.on_rejoin.insert(close)).map(|()| self)
    }
}

fn open(options: &Options, place: Place<'_>, deadline: Deadline) -> Result<Bus> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    options.check()?;
    let (Place { store, rank, world_size, token, host_ip }, topology) = (place, options.topology);
    let mut directory =
        Directory::new(store, (rank, world_size), (&options.name, topology), deadline)?;
    let generation =
        Generation { restarts: store.restarts(), serial: SERIAL.fetch_add(1, Relaxed) };
    let me = Greeting {
        bus: [&options.name, format!("#{}", directory.nth).as_bytes()].concat(),
        generation: Some(generation),
        // Both ends of a star's link must allow for the size of its centre.
        ..greeting(options, rank, world_size as usize - 1)?
    };
    let missing = topology.neighbours(rank, world_size);
    if missing.is_empty() {
        let bus = Bus::start(options, me, token, Listeners::default())?.closing_with(store)?;
        return directory.count_as_opened(deadline).map(|()| bus);
    }
    let feed = Feed::new(store, topology, rank, deadline)?;
    let call = Some(Call { first_news: feed.news.lock().next, ..Call::default() });
    let is_local = options.transport == Transport::Local;
    let listen = match is_local {
        true => BusAddress::Local(String::new()),
        false => BusAddress::Tcp(Address::Numeric((host_ip, 0).into())),
    };
    let listeners = Listeners::open(&listen, options.transport, deadline)?;
    let bus =
        Bus::start(options, Greeting { call, ..me }, token, listeners)?.closing_with(store)?;
    bus.node.outbox.lock().known.extend(&missing);
    let follower = Follower::start(feed, &bus.node)?;
    let listening = Record {
        rank,
        instance: bus.node.me.instance,
        local_name: bus.node.me.local_name.clone(),
        address: if is_local { String::new() } else { bus.address.clone() },
    };
    directory.enter(&listening, deadline)?;
    let (running, feed) = (&bus.running, &*follower.feed);
    Linking { running, directory: &mut directory, feed, missing, failure: None }.run(deadline)?;
    feed.is_linked.store(true, SeqCst);
    let counted = directory.count_as_opened(deadline);
    *bus.membership.lock() = Some(Membership { directory, _follower: follower });
    counted.map(|()| bus)
}

/// A node's standing in its job.
pub struct Membership {
    directory: Directory,
    _follower: Follower,
}

impl Membership {
    /// Tells ranks that missed its goodbye, or are restarted later, not to wait for this one.
    pub fn resign(self, me: &Greeting) {
        let _ = self.directory.leave(me, Deadline::EXPIRED);
    }
}
