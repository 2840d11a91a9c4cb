//! What a rank fetches from a real store, counted in bytes on its way, in jobs of different sizes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use super::*;
use crate::Kind;
use crate::bus::{Event, EventKind, Topology};
use crate::store::{Server, ServerOptions, StoreOptions, Verdict};

const PATIENCE: Duration = Duration::from_secs(60);
/// Far less than a byte for each rank.
const LITTLE: usize = 2000;
const RANKS: u32 = 20_000;
const ROSTER: &str = "\0bus/roster/1/";

fn soon() -> Deadline {
    Deadline::after(PATIENCE)
}

struct Star {
    server: Server,
    launcher: Store,
}

impl Star {
    /// Every leaf but rank 1 has come and gone.
    fn new() -> Self {
        let options = ServerOptions { restart_ranks: true, ..ServerOptions::default() };
        let server = Server::start("127.0.0.1:0", options).unwrap();
        let gone = (2..RANKS).flat_map(|rank| Record { rank, ..Record::default() }.encode());
        let store = Store::connect(server.address(), &StoreOptions::default(), soon()).unwrap();
        store.append(ROSTER, &gone.collect::<Vec<_>>(), soon()).unwrap();
        Self { server, launcher: store }
    }

    /// Also returns the count of bytes that the store has sent to this rank.
    fn join(&self, rank: u32) -> (Store, Arc<AtomicUsize>) {
        let (listener, count) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let address = listener.local_addr().unwrap().to_string();
        let (server, counted) =
            (TcpStream::connect(self.server.local_addr()).unwrap(), Arc::clone(&count));
        std::thread::spawn(move || {
            let client = listener.accept().unwrap().0;
            std::thread::scope(|scope| {
                scope.spawn(|| pass(&client, &server, &AtomicUsize::new(0)));
                pass(&server, &client, &counted);
            });
        });
        let options =
            StoreOptions { rank, world_size: RANKS, tcp_only: true, ..Default::default() };
        (Store::connect(&address, &options, soon()).unwrap(), count)
    }

    fn lose(&self, rank: u32) {
        self.launcher.settle(rank, Verdict::Lost("it froze".into()), soon()).unwrap();
    }

    fn see_off(&self, rank: u32) {
        self.launcher.settle(rank, Verdict::Left, soon()).unwrap();
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, count: &AtomicUsize) {
    let mut bytes = [0; 16 << 10];
    to.set_nodelay(true).unwrap();
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        count.fetch_add(len, SeqCst);
        let _ = to.write_all(&bytes[..len]);
    }
    let _ = to.shutdown(Shutdown::Both);
}

fn try_open(store: &Store, deadline: Deadline) -> Result<Bus> {
    let (rank, host_ip) = (store.rank(), Ipv4Addr::LOCALHOST.into());
    let options = Options { topology: Topology::Star, ..Options::default() };
    open(&options, Place { store, rank, world_size: RANKS, token: None, host_ip }, deadline)
}

/// The leaf comes once the centre is listening.
fn link(centre: &Store, leaf: &Store) -> (Bus, Bus) {
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| try_open(centre, soon()).unwrap());
        leaf.wait(&["\0bus/centre/1/"], soon()).unwrap();
        let leaf = try_open(leaf, soon()).unwrap();
        (opening.join().unwrap(), leaf)
    })
}

fn next_from(bus: &Bus, sender: u32) -> Event {
    let mut events = std::iter::repeat_with(|| bus.recv(Some(PATIENCE)).unwrap());
    events.find(|event| event.sender == sender && event.kind != EventKind::Joined).unwrap()
}

#[test]
fn a_leaf_fetches_little_to_open_its_bus_and_to_lose_its_centre() {
    let star = Star::new();
    let ((centre, _), (leaf, fetched)) = (star.join(0), star.join(1));
    let (_centre, leaf) = link(&centre, &leaf);
    // A request for all events may be left from the open.
    let before = fetched.load(SeqCst);
    star.lose(2);
    eventually(|| fetched.load(SeqCst) > before);
    (3..RANKS / 10).for_each(|rank| star.see_off(rank));
    star.lose(0);
    assert_eq!(next_from(&leaf, 0).data(), b"rank 0 was lost: it froze");
    assert!(fetched.load(SeqCst) < LITTLE, "{fetched:?}");
}

fn eventually(condition: impl Fn() -> bool) {
    let deadline = soon();
    while !condition() {
        assert!(!deadline.expired());
        std::thread::yield_now();
    }
}

#[test]
fn a_centre_fetches_little_to_lose_a_leaf_and_so_does_the_leaf_to_come_back() {
    let star = Star::new();
    let ((centre, fetched), (leaf, _)) = (star.join(0), star.join(1));
    let (centre, mut _frozen) = link(&centre, &leaf);
    for _ in 0..3 {
        let before = fetched.load(SeqCst);
        star.lose(1);
        assert_eq!(next_from(&centre, 1).data(), b"rank 1 was lost: it froze");
        assert!(fetched.load(SeqCst) - before < LITTLE, "{fetched:?}");

        let (leaf, fetched) = star.join(1);
        _frozen = try_open(&leaf, soon()).unwrap();
        assert!(fetched.load(SeqCst) < LITTLE, "{fetched:?}");
    }
}

#[test]
fn old_news_of_a_loss_spares_the_replacement() {
    let star = Star::new();
    let ((centre, _), (leaf, _)) = (star.join(0), star.join(1));
    let (centre, first) = link(&centre, &leaf);
    let feed = centre.membership.lock().as_ref().unwrap()._follower.feed.clone();
    let behind = feed.news.lock();
    star.lose(1);
    let second = try_open(&star.join(1).0, soon()).unwrap();
    drop((behind, first));
    star.see_off(2);
    eventually(|| centre.node.members.lock().goings.as_ref().unwrap().contains_key(&2));
    centre.emit(Some(1), b"spared", b"", Some(PATIENCE)).unwrap();
    assert_eq!(next_from(&second, 0).name(), b"spared");
}

#[test]
fn a_loss_that_another_thread_has_read_is_acted_on() {
    let star = Star::new();
    let ((centre, _), (leaf, _)) = (star.join(0), star.join(1));
    let (centre, _frozen) = link(&centre, &leaf);
    let feed = centre.membership.lock().as_ref().unwrap()._follower.feed.clone();
    // This holds the feed's thread between two reads.
    let members = centre.node.members.lock();
    star.see_off(2);
    star.lose(1);
    feed.catch_up(soon()).unwrap();
    drop(members);
    assert_eq!(next_from(&centre, 1).data(), b"rank 1 was lost: it froze");
}

#[test]
fn a_leaf_whose_centre_was_lost_before_it_came_fetches_little() {
    let star = Star::new();
    let (_centre, (leaf, fetched)) = (star.join(0), star.join(1));
    star.lose(0);
    assert_eq!(next_from(&try_open(&leaf, soon()).unwrap(), 0).kind, EventKind::Lost);
    assert!(fetched.load(SeqCst) < LITTLE, "{fetched:?}");
}

#[test]
fn of_the_leaves_that_time_out_together_only_a_few_search_the_roster() {
    let star = Star::new();
    let leaves: Vec<_> = (1..=32).map(|rank| star.join(rank)).collect();
    let deadline = Deadline::after(Duration::from_secs(1));
    std::thread::scope(|scope| {
        for (leaf, _) in &leaves {
            scope.spawn(move || {
                assert_eq!(try_open(leaf, deadline).err().unwrap().kind, Kind::Timeout);
            });
        }
    });
    let searchers = leaves.iter().filter(|(_, fetched)| fetched.load(SeqCst) >= LITTLE).count();
    assert!(searchers < leaves.len() / 2, "{searchers}");
}

#[test]
fn a_leaf_loses_each_life_of_its_centre_once() {
    let star = Star::new();
    let ((centre, _), (leaf, _)) = (star.join(0), star.join(1));
    let (mut frozen, leaf) = link(&centre, &leaf);
    for _ in 0..3 {
        frozen.emit(Some(1), b"alive", b"", Some(PATIENCE)).unwrap();
        assert_eq!(next_from(&leaf, 0).name(), b"alive");
        star.lose(0);
        assert_eq!(next_from(&leaf, 0).data(), b"rank 0 was lost: it froze");
        frozen = try_open(&star.join(0).0, soon()).unwrap();
    }
}
