//! A bus whose peers are a job's ranks.
//!
//! Each rank appends where it listens to a roster in the job's store, calls the neighbours that
//! came before it, and is called by those that come after. A restarted rank comes last, so it calls
//! everybody. It also drops the records that later ones have replaced.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::address::{BusAddress, Listeners};
use super::dial::{self, ROUND_TRIP};
use super::event::{Event, EventKind};
use super::format::greeting::{Generation, Greeting};
use super::format::roster::{self, Record};
use super::members::Members;
use super::node::Node;
use super::options::{Options, Transport};
use super::reactor::RunningNode;
use super::{Bus, greeting};
use crate::job::Job;
use crate::net::codec::{Reader, Writer};
use crate::net::{Address, Backoff};
use crate::store::{self, Interest, MemberState, Store, Watch};
use crate::sys::sync::Mutex;
use crate::text::{numbered, quoted};
use crate::{Deadline, Error, Kind, Result, bail};

/// A neighbour that does not answer holds up the calls to the others for this long at first.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// Each roster's key is this, then `NTH/NAME`.
const ROSTERS: &str = "\0bus/roster/";
const MOST_BUSES_SEARCHED: usize = 64;

impl Bus {
    /// Opens this rank's node. Returns once it is linked to every live neighbour.
    pub fn in_job(options: &Options, job: &Job, deadline: Deadline) -> Result<Self> {
        options.check()?;
        // The ranks' nth buses of a name belong together. Keys that begin with a zero byte are
        // hidden. All of a rank's lives share one counter, so that restarts do not fill the store.
        let (store, restarts) = (&job.store, job.store.restarts());
        let counter =
            [format!("\0bus/opened/{}/", job.info.rank).as_bytes(), &options.name].concat();
        let opened = store.try_get(&counter, deadline.at_least(ROUND_TRIP))?;
        let nth = opened.map_or(Ok(0), |count| opened_in_this_life(&count, restarts))? + 1;
        let bus = open_nth(options, job, nth, deadline)?;
        // Counted only now, so that an open that failed can be repeated.
        store.set(&counter, Vec::new().u64(nth).u32(restarts), deadline.at_least(ROUND_TRIP))?;
        Ok(bus)
    }
}

fn opened_in_this_life(count: &[u8], restarts: u32) -> Result<u64> {
    let mut reader = Reader(count);
    let (opened, counted_at) = (reader.u64()?, reader.u32()?);
    Ok(if counted_at == restarts { opened } else { 0 })
}

fn open_nth(options: &Options, job: &Job, nth: u64, deadline: Deadline) -> Result<Bus> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let (Job { store, info, token, .. }, restarts) = (job, job.store.restarts());
    let me = Greeting {
        bus: [&options.name, format!("#{nth}").as_bytes()].concat(),
        generation: Some(Generation { restarts, serial: SERIAL.fetch_add(1, Relaxed) }),
        // Both ends of a star's link must allow for the size of its centre.
        ..greeting(options, info.rank, info.world_size as usize - 1)?
    };
    let is_neighbour = |rank: &u32| options.topology.links(info.rank, *rank);
    let missing: Vec<u32> = (0..info.world_size).filter(is_neighbour).collect();
    if missing.is_empty() {
        return Bus::start(options, me, token.clone(), Listeners::default());
    }
    let listen = match options.transport {
        Transport::Local => BusAddress::Local(String::new()),
        _ => BusAddress::Tcp(Address::Numeric((job.host_ip, 0).into())),
    };
    let listeners = Listeners::open(&listen, options.transport, deadline)?;
    let bus = Bus::start(options, me, token.clone(), listeners)?;
    bus.node.outbox.lock().known.extend(&missing);
    let key = [format!("{ROSTERS}{nth}/").as_bytes(), &options.name].concat();
    let membership = Membership::new(&bus.node, store, key.clone())?;
    let is_local = options.transport == Transport::Local;
    let listening = Record {
        local_name: bus.node.me.local_name.clone(),
        address: if is_local { String::new() } else { bus.address.clone() },
        ..membership.departure.clone()
    };
    let soon = || deadline.at_least(ROUND_TRIP);
    store.append(&key, &listening.encode(), soon())?;
    if restarts > 0
        && let Some(all) = store.try_get(&key, soon())?
    {
        // If another rank writes in between, this is left to the next restart.
        store.compare_set(&key, Some(&all), &roster::latest_only(&all)?, soon())?;
    }
    Linking { bus: &bus, membership: &membership, missing, failure: None }.run(deadline)?;
    *bus.membership.lock() = Some(membership);
    Ok(bus)
}

/// What the job's store has said of the other ranks.
#[derive(Default)]
struct News {
    gone: HashMap<u32, (EventKind, String)>,
    /// The job was aborted, or its store was lost.
    end: Option<String>,
    count: u64,
}

/// A node's standing in its job.
pub struct Membership {
    /// A view of its own, so that the watch's calls can be cut short.
    store: Store,
    key: Vec<u8>,
    departure: Record,
    news: Arc<Mutex<News>>,
    _watch: Watch,
}

impl Membership {
    fn new(node: &Arc<Node>, store: &Store, key: Vec<u8>) -> Result<Self> {
        let (news, view) = (Arc::<Mutex<News>>::default(), store.view("")?);
        let captured = (node.clone(), news.clone(), view.clone());
        let watch = store.watch(Interest::All, move |event| {
            let (node, news, store) = &captured;
            news.lock().record(event);
            drop(node.members.lock());
            node.changed.notify_all();
            if let (store::EventKind::Lost, Some(rank)) = (event.kind, event.rank) {
                sever_if_lost(node, store, rank, &event.why);
            }
        })?;
        let departure =
            Record { rank: node.me.id, instance: node.me.instance, ..Record::default() };
        Ok(Self { store: view, key, departure, news, _watch: watch })
    }

    /// Tells ranks that are restarted later not to wait for this one.
    pub fn resign(self) {
        let _ = self.store.append(&self.key, &self.departure.encode(), Deadline::after(ROUND_TRIP));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.store.shutdown();
    }
}

impl News {
    fn record(&mut self, event: &store::Event) {
        use store::EventKind::{Aborted, Joined, Left, Lost, StoreLost};
        let why = event.why.clone();
        match (event.kind, event.rank) {
            (Left, Some(rank)) => _ = self.gone.insert(rank, (EventKind::Left, why)),
            (Lost, Some(rank)) => _ = self.gone.insert(rank, (EventKind::Lost, why)),
            (Joined, Some(rank)) => _ = self.gone.remove(&rank),
            (Aborted | StoreLost, _) => self.end = Some(why),
            _ => {}
        }
        self.count += 1;
    }
}

/// A frozen rank keeps its sockets open, so only the job can tell that it is lost.
fn sever_if_lost(node: &Node, store: &Store, rank: u32, why: &str) {
    let Some(wire) = node.members.lock().by_id.get(&rank).cloned() else { return };
    // The news may be old, and the link the replacement's.
    let Ok(status) = store.status(Deadline::Never) else { return };
    let restarts = wire.peer.generation.unwrap_or_default().restarts;
    let member = status.members.get(rank as usize);
    if member.is_some_and(|member| member.restarts > restarts || member.state == MemberState::Lost)
    {
        let cause = why.split_once(" was lost: ").map_or(why, |(_, cause)| cause);
        wire.sever(Kind::PeerLost.error(cause));
    }
}

/// The work of linking to every live neighbour.
struct Linking<'a> {
    bus: &'a Bus,
    membership: &'a Membership,
    missing: Vec<u32>,
    /// The latest call that failed.
    failure: Option<(u32, Error)>,
}

impl Linking<'_> {
    fn run(mut self, deadline: Deadline) -> Result<()> {
        let (mut backoff, mut patience) = (Backoff::default(), FIRST_PATIENCE);
        let mut must_call = true;
        loop {
            let news_count = self.membership.news.lock().count;
            if must_call {
                must_call = !self.call_earlier_ranks(deadline, &mut patience)?;
            }
            self.report_those_gone(deadline)?;
            let pause = if must_call { Deadline::after(backoff.next_pause()) } else { deadline };
            let mut members = self.bus.node.members_when(pause.min(deadline), |members| {
                self.missing.retain(|rank| !is_accounted_for(members, *rank));
                let news = self.membership.news.lock();
                let has_news = news.count != news_count || news.end.is_some();
                self.missing.is_empty() || has_news || members.mismatch.is_some()
            })?;
            if self.missing.is_empty() {
                return Ok(());
            }
            members.mismatch.take().map_or(Ok(()), Err)?;
            drop(members);
            let ranks = numbered("rank", self.missing.iter().copied());
            if let Some(why) = &self.membership.news.lock().end {
                bail!(PeerLost, "{why}, while the bus waited for {ranks}");
            }
            match self.failure.take().filter(|(rank, _)| self.missing.contains(rank)) {
                _ if !deadline.expired() => {}
                Some((rank, why)) => {
                    bail!(Timeout, "no link to {ranks}; calling rank {rank}: {why}")
                }
                None => {
                    let hint = self.hint_of_other_bus().unwrap_or_default();
                    bail!(Timeout, "{ranks} did not open the bus in time{hint}")
                }
            }
        }
    }

    /// Names a bus that a missing rank has opened and this one has not, as after a mistyped name.
    fn hint_of_other_bus(&self) -> Option<String> {
        let Membership { store, key, .. } = self.membership;
        let deadline = Deadline::after(ROUND_TRIP);
        let name_of = |key: &[u8]| key.splitn(4, |&byte| byte == b'/').nth(3).map(quoted);
        let mut keys = store.list(ROSTERS, deadline).ok()?;
        keys.retain(|other| name_of(other) != name_of(key));
        keys.truncate(MOST_BUSES_SEARCHED);
        let rosters = store.get_many(&keys, deadline).ok()?;
        keys.iter().zip(rosters).find_map(|(other, roster)| {
            let records = roster::parse(&roster?).ok()?;
            let opened = |rank: u32| records.iter().any(|record| record.rank == rank);
            let stray = records.iter().find(|it| self.missing.binary_search(&it.rank).is_ok())?;
            let (rank, theirs, ours) = (stray.rank, name_of(other)?, name_of(key)?);
            (!opened(self.bus.node.me.id)).then(|| {
                format!("; this bus is named {ours}, but rank {rank} opened one named {theirs}")
            })
        })
    }

    /// False if a call must be repeated.
    fn call_earlier_ranks(&mut self, deadline: Deadline, patience: &mut Duration) -> Result<bool> {
        let Membership { store, key, departure, .. } = self.membership;
        let roster = store.try_get(key, deadline.at_least(ROUND_TRIP))?.unwrap_or_default();
        let (mut latest, mut is_earlier) = (BTreeMap::new(), true);
        for record in roster::parse(&roster)? {
            is_earlier &= record.instance != departure.instance;
            latest.insert(record.rank, (is_earlier, record));
        }
        let (node, mut all_answered) = (&self.bus.node, true);
        for &rank in &self.missing {
            match latest.get(&rank) {
                Some((_, record)) if record.has_left() => {
                    report_gone(node, rank, EventKind::Left, &format!("rank {rank} left"));
                }
                Some((true, record)) => {
                    let limit = deadline.at_least(ROUND_TRIP).min(Deadline::after(*patience));
                    let Err(why) = call(&self.bus.running, record, limit) else { continue };
                    match why.kind {
                        Kind::Invalid | Kind::System | Kind::Limit | Kind::Closed => {
                            return Err(why);
                        }
                        _ if limit.expired() => *patience = patience.saturating_mul(2),
                        // The rank may have died, and its port may be somebody else's by now.
                        _ => {}
                    }
                    self.failure = Some((rank, why));
                    all_answered = false;
                    if deadline.expired() {
                        break;
                    }
                }
                _ => {}
            }
        }
        Ok(all_answered)
    }

    fn report_those_gone(&mut self, deadline: Deadline) -> Result<()> {
        let members = self.bus.node.members.lock();
        self.missing.retain(|rank| !is_accounted_for(&members, *rank));
        drop(members);
        let gone = self.membership.news.lock().gone.clone();
        if !self.missing.iter().any(|rank| gone.contains_key(rank)) {
            return Ok(());
        }
        // The news may be old: a replay of a loss, with the restart still to come.
        let status = self.membership.store.status(deadline.at_least(ROUND_TRIP))?;
        for &rank in &self.missing {
            let state = status.members.get(rank as usize).map(|member| member.state);
            if let (Some((kind, why)), Some(MemberState::Left | MemberState::Lost)) =
                (gone.get(&rank), state)
            {
                report_gone(&self.bus.node, rank, *kind, why);
            }
        }
        Ok(())
    }
}

fn is_accounted_for(members: &Members, rank: u32) -> bool {
    members.by_id.get(&rank).map_or(members.departed.contains(&rank), |it| it.is_settled())
}

/// Reports a neighbour that went before it was ever linked.
fn report_gone(node: &Node, rank: u32, kind: EventKind, text: &str) {
    let mut members = node.members.lock();
    if !members.by_id.contains_key(&rank) && members.departed.insert(rank) {
        node.inbox.lock().add_notice(Event::notice(kind, rank, text, 0));
    }
}

fn call(running: &RunningNode, record: &Record, deadline: Deadline) -> Result<()> {
    let (me, Record { rank, local_name, address, .. }) = (&running.node.me, record);
    if me.transport.allows(Transport::Local) && !local_name.is_empty() {
        match dial::call(running, &BusAddress::Local(local_name.clone()), deadline) {
            Err(why) if matches!(why.kind, Kind::Unreachable | Kind::Refused) => {
                if address.is_empty() {
                    return Err(why.context("the local transport is forced"));
                }
            }
            outcome => return outcome,
        }
    }
    if address.is_empty() {
        bail!(Invalid, "rank {rank} and rank {} force different transports", me.id);
    }
    dial::call(running, &BusAddress::Tcp(Address::parse(address)?), deadline)
}
