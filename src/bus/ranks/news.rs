//! What the job's store says of a node's neighbours, read from its numbered events.
//!
//! An event may be about an earlier life of its rank. So each node reads them all before it links,
//! and tells its peers the number from which they can be about it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::directory::have_left;
use crate::bus::dial::ROUND_TRIP;
use crate::bus::event::EventKind;
use crate::bus::mend::MOMENT;
use crate::bus::node::Node;
use crate::bus::options::Topology;
use crate::bus::wire::Wire;
use crate::store::{self, Interest, MemberState, Store};
use crate::sys::sync::Mutex;
use crate::sys::thread::{self, Thread};
use crate::{Deadline, Kind, Result};

/// A store that is always slow to answer is taken to have no more events after so many tries.
const MOST_SILENCES: usize = 4;

#[derive(Clone)]
pub struct Going {
    pub kind: EventKind,
    pub why: String,
}

#[derive(Default)]
pub struct News {
    /// The number of the first event that has not been read.
    pub next: u64,
    /// Neighbours that have not come back.
    pub gone: HashMap<u32, Going>,
    /// The job was aborted, or its store was lost.
    pub end: Option<String>,
    /// Read, and not yet acted on.
    fresh: Vec<(u64, store::Event)>,
}

pub struct Feed {
    /// A view of its own, so that its calls can be cut short.
    store: Store,
    topology: Topology,
    rank: u32,
    pub news: Mutex<News>,
    /// Until this is set, departures matter as well as losses.
    pub is_linked: AtomicBool,
    /// The view on which the thread waits.
    waiting: Mutex<Option<Store>>,
}

impl Feed {
    /// Has read every event so far.
    pub fn new(store: &Store, topology: Topology, rank: u32, deadline: Deadline) -> Result<Self> {
        let (news, is_linked, waiting) = Default::default();
        let this = Self { store: store.view("")?, topology, rank, news, is_linked, waiting };
        this.catch_up(deadline)?;
        // No link is older than these.
        this.news.lock().fresh.clear();
        Ok(this)
    }

    /// Reads on the caller's thread, and leaves the acting to the feed's.
    pub fn catch_up(&self, deadline: Deadline) -> Result<()> {
        let mut silences = 0;
        loop {
            // A timeout that comes any later may be the client's, and not the server's.
            let answer_by = Deadline::after(ROUND_TRIP);
            match self.read(&self.store, Deadline::EXPIRED) {
                Ok(()) => {}
                Err(why) if why.kind == Kind::Timeout => {
                    silences += 1;
                    if !answer_by.expired() || silences == MOST_SILENCES || deadline.expired() {
                        self.interrupt();
                        return Ok(());
                    }
                }
                Err(why) if why.kind == Kind::Unsupported => return Ok(()),
                Err(why) => return Err(why),
            }
        }
    }

    fn read(&self, store: &Store, deadline: Deadline) -> Result<()> {
        use store::EventKind::{Aborted, Joined, Left, Lost};
        let from = self.news.lock().next;
        let (events, next) = store.events(from, Interest::All, deadline)?;
        let mut news = self.news.lock();
        // Another thread may have read some meanwhile.
        let (first, known) = (next.saturating_sub(events.len() as u64), news.next);
        for (number, event) in (first..).zip(events).filter(|(number, _)| *number >= known) {
            match (event.kind, event.rank.filter(|rank| self.topology.links(self.rank, *rank))) {
                (Left | Lost, Some(rank)) => {
                    let kind = if event.kind == Left { EventKind::Left } else { EventKind::Lost };
                    news.gone.insert(rank, Going { kind, why: event.why.clone() });
                    news.fresh.push((number, event));
                }
                (Joined, Some(rank)) => _ = news.gone.remove(&rank),
                (Aborted, _) => news.end = Some(event.why),
                _ => {}
            }
        }
        news.next = known.max(next);
        Ok(())
    }

    /// Losses come without their numbers, so only those since the centre began are asked for.
    fn read_losses(&self, store: &Store, node: &Node, next: &mut u64) -> Result<()> {
        let began = || centre(node).and_then(|wire| wire.peer.call).map_or(0, |it| it.first_news);
        let from = began().max(*next).max(self.news.lock().next);
        let (losses, end) = store.events(from, Interest::Losses, Deadline::Never)?;
        if began() <= from {
            let is_lost = |loss: &store::Event| loss.kind == store::EventKind::Lost;
            let of_centre = losses.into_iter().filter(|loss| loss.rank == Some(0) && is_lost(loss));
            self.news.lock().fresh.extend(of_centre.map(|loss| (from, loss)));
            *next = end;
        }
        Ok(())
    }

    /// Makes the thread think again about what to wait for.
    fn interrupt(&self) {
        let waiting = self.waiting.lock().take();
        waiting.iter().for_each(Store::shutdown);
    }

    /// Returns only with the error that has ended the watch.
    fn follow(&self, node: &Node) -> Result<()> {
        // A leaf would hear of every rank's departure, and has use for one. So it waits only for
        // losses, and reads the rest when its link has been down for a while.
        let mut losses_from = 0;
        loop {
            let view = {
                let mut waiting = self.waiting.lock();
                waiting.insert(self.store.view("")?).clone()
            };
            // After the view is in place, so that no interruption goes unnoticed.
            self.act(node);
            let is_calm = self.topology.is_leaf(self.rank) && self.is_linked.load(SeqCst);
            let outcome = if self.look_for_missed_peers(node) {
                self.read(&view, Deadline::after(MOMENT))
            } else if is_calm {
                self.read_losses(&view, node, &mut losses_from)
            } else {
                self.read(&view, Deadline::Never)
            };
            match outcome {
                Err(why) if why.kind == Kind::Closed && self.waiting.lock().is_none() => {}
                Err(why) if why.kind == Kind::Timeout => {}
                outcome => outcome?,
            }
        }
    }

    /// A rank may leave the bus unheard and stay in the job, which then has no event to tell of it.
    /// False if no link is missed.
    fn look_for_missed_peers(&self, node: &Node) -> bool {
        let is_missed = |wire: &&Arc<Wire>| wire.is_missed.load(SeqCst);
        let wires = Vec::from_iter(node.members.lock().by_id.values().filter(is_missed).cloned());
        if wires.is_empty() {
            return false;
        }
        let peers = Vec::from_iter(wires.iter().map(|wire| &wire.peer));
        let left = have_left(&self.store, &peers, Deadline::after(MOMENT)).unwrap_or_default();
        for (wire, _) in wires.iter().zip(left).filter(|(_, has_left)| *has_left) {
            wire.sever(Kind::PeerLost.error("it shut down, and its goodbye did not arrive"));
        }
        true
    }

    fn act(&self, node: &Node) {
        let fresh = std::mem::take(&mut self.news.lock().fresh);
        for (number, store::Event { kind, rank, why }) in fresh {
            let (Some(rank), mut members) = (rank, node.members.lock()) else { continue };
            members.goings.iter_mut().for_each(|goings| _ = goings.insert(rank, number));
            let wire = members.by_id.get(&rank).cloned();
            drop(members);
            // A frozen rank keeps its sockets open, so only the job can tell that it is lost.
            if let (store::EventKind::Lost, Some(wire)) = (kind, wire)
                && self.is_about(number, &wire)
            {
                let cause = why.split_once(" was lost: ").map_or(&*why, |(_, cause)| cause);
                wire.sever(Kind::PeerLost.error(cause));
            }
        }
        drop(node.members.lock());
        node.changed.notify_all();
    }

    /// Whether a loss is that of the wire's peer, or of a later life of its rank.
    fn is_about(&self, number: u64, Wire { peer, .. }: &Wire) -> bool {
        if let Some(call) = peer.call {
            return number >= call.first_news;
        }
        // The first release does not say when it began.
        let Ok(status) = self.store.status(Deadline::Never) else { return false };
        let restarts = peer.generation.unwrap_or_default().restarts;
        let member = status.members.get(peer.id as usize);
        member.is_some_and(|member| member.restarts > restarts || member.state == MemberState::Lost)
    }
}

fn centre(node: &Node) -> Option<Arc<Wire>> {
    node.members.lock().by_id.get(&0).cloned()
}

/// The thread that follows a feed, until this is dropped.
pub struct Follower {
    pub feed: Arc<Feed>,
    thread: Option<Thread>,
}

impl Follower {
    pub fn start(feed: Feed, node: &Arc<Node>) -> Result<Self> {
        let feed = Arc::new(feed);
        let weak = Arc::downgrade(&feed);
        let _ = node
            .on_outage
            .set(Box::new(move || weak.upgrade().iter().for_each(|it| it.interrupt())));
        node.members.lock().goings = Some(HashMap::new());
        let captured = (feed.clone(), node.clone());
        let thread = thread::spawn("pcoord-watch", move || {
            let (feed, node) = captured;
            match feed.follow(&node) {
                Err(why) if matches!(why.kind, Kind::PeerLost | Kind::Protocol) => {
                    feed.news.lock().end = Some(why.to_string());
                }
                Err(why) if why.kind != Kind::Closed => {
                    log::warn!("the job's ranks cannot be watched: {why}");
                }
                _ => {}
            }
            node.members.lock().goings = None;
            node.changed.notify_all();
        })?;
        Ok(Self { feed, thread: Some(thread) })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.feed.store.shutdown();
        self.feed.interrupt();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}
