//! Real clients, relays and a server, with a link that the test can stop.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{JoinHandle, scope, spawn};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::rounds::RoundName;
use super::*;
use crate::net::stream::Blocking;
use crate::net::{Output, Token, handshake};
use crate::store::reduce::{Operation, Reduction, Type};
use crate::store::request::{Claim, Collective, Reply, Request};
use crate::store::wire::native::{replies, requests::Message};
use crate::store::{MemberState, Server, Store, StoreOptions};
use crate::sys::event::Event;
use crate::{Kind, sys};

/// Node 0 has the server, and nodes 1 and 2 a relay each.
const RANKS_ON_A_NODE: u32 = 3;
const WORLD_SIZE: u32 = 3 * RANKS_ON_A_NODE;
const SECOND: Duration = Duration::from_secs(1);

fn token() -> Option<Token> {
    Token::new("secret")
}

fn patient() -> Deadline {
    Deadline::after(SECOND * 60)
}

struct Link {
    down: Mutex<mpsc::Sender<Packet>>,
    waker: Event,
    /// What clients do while a test holds this, the relay sees in one turn.
    turn: Mutex<()>,
    is_out: AtomicBool,
    is_over: AtomicBool,
    bytes_down: AtomicUsize,
}

struct Cluster {
    server: Server,
    addresses: Vec<String>,
    links: Vec<Arc<Link>>,
    threads: Vec<JoinHandle<()>>,
}

impl Cluster {
    fn new() -> Self {
        let (mut links, mut receivers) = (Vec::new(), Vec::new());
        for (down, received) in [mpsc::channel(), mpsc::channel()] {
            let (down, waker) = (Mutex::new(down), Event::new().unwrap());
            let (turn, is_out, is_over, bytes_down) = Default::default();
            links.push(Arc::new(Link { down, waker, turn, is_out, is_over, bytes_down }));
            receivers.push(received);
        }
        let theirs = links.clone();
        let to_relays = move |packets: Vec<(u64, Packet)>| {
            for (node, packet) in packets {
                let _ = theirs[node as usize - 1].down.lock().unwrap().send(packet);
                theirs[node as usize - 1].waker.set();
            }
        };
        let options = ServerOptions {
            token: token(),
            to_relays: Some(Arc::new(to_relays)),
            ..Default::default()
        };
        let server = Server::start("127.0.0.1:0", options).unwrap();
        let (mut addresses, mut threads) = (vec![server.address().to_owned()], Vec::new());
        for (node, (link, received)) in (1..).zip(links.iter().cloned().zip(receivers)) {
            let mut relay =
                Relay::start(([127, 0, 0, 1], 0).into(), node, RANKS_ON_A_NODE, 0).unwrap();
            addresses.push(relay.address.to_string());
            let (inlet, mut up) = (server.inlet().unwrap(), Vec::new());
            threads.push(spawn(move || {
                while !link.is_over.load(SeqCst) {
                    let mut fds = [relay.as_fd(), link.waker.as_fd()]
                        .map(|it| PollFd::new(it, PollFlags::POLLIN));
                    sys::fd::poll(&mut fds, relay.next_timer()).unwrap();
                    let _turn = link.turn.lock().unwrap();
                    link.waker.clear();
                    assert_eq!(relay.advance(), None);
                    let is_up = !link.is_out.load(SeqCst);
                    for packet in std::iter::from_fn(|| is_up.then(|| received.try_recv().ok())?) {
                        link.bytes_down.fetch_add(packet.iter().map(Bytes::len).sum(), SeqCst);
                        relay.receive(&packet.concat().into()).unwrap();
                    }
                    up.extend(
                        relay.flush().into_iter().map(|it| (node.into(), Some(it.concat().into()))),
                    );
                    if is_up {
                        inlet.deliver(std::mem::take(&mut up));
                    }
                }
                relay.end(&Kind::PeerLost.error("node 0 has gone"));
            }));
        }
        Self { server, addresses, links, threads }
    }

    fn address_for(&self, rank: u32) -> &str {
        &self.addresses[(rank / RANKS_ON_A_NODE) as usize]
    }

    fn join(&self, rank: u32, heartbeat_timeout: Option<Duration>) -> Store {
        let options = StoreOptions {
            rank,
            world_size: WORLD_SIZE,
            heartbeat_timeout,
            token: token(),
            ..Default::default()
        };
        Store::connect(self.address_for(rank), &options, patient()).unwrap()
    }

    /// A member that does nothing by itself.
    fn join_bare(&self, rank: u32, heartbeat_timeout: Option<Duration>) -> TcpStream {
        let socket = TcpStream::connect(self.address_for(rank)).unwrap();
        let claim = Claim { rank, world_size: WORLD_SIZE, heartbeat_timeout, ..Claim::default() };
        let link = Blocking { socket: socket.as_fd(), deadline: patient(), cancel: None };
        handshake::Client::new(&SERVICE, token(), &claim.encode()).unwrap().run(&link).unwrap();
        socket
    }

    fn each<T: Send>(
        &self,
        ranks: impl Iterator<Item = u32>,
        body: impl Fn(&Store) -> T + Sync,
    ) -> Vec<T> {
        let stores: Vec<_> = ranks.map(|rank| self.join(rank, None)).collect();
        scope(|scope| {
            let threads: Vec<_> = stores.iter().map(|store| scope.spawn(|| body(store))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn set(&self, flag: impl Fn(&Link) -> &AtomicBool, value: bool) {
        for link in &self.links {
            flag(link).store(value, SeqCst);
            link.waker.set();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.set(|link| &link.is_over, true);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

fn sum(store: &Store, mine: u64, deadline: Deadline) -> Result<u64> {
    let reduction = Reduction::new(Operation::Sum, Type::Uint64, 1)?;
    let total = store.allreduce("sum", reduction, &mine.to_le_bytes(), deadline)?;
    Ok(u64::from_le_bytes(total[..].try_into().unwrap()))
}

#[test]
fn the_server_checks_the_answer_to_a_relays_challenge() {
    let cluster = Cluster::new();
    for (token, reason) in [("guess", "wrong token"), ("", "needs a token")] {
        let options = StoreOptions { token: Token::new(token), ..Default::default() };
        let why = Store::connect(cluster.address_for(4), &options, patient()).err().unwrap();
        assert!(why.kind == Kind::Refused && why.message.contains(reason), "{why}");
    }
}

#[test]
fn collectives_work_across_nodes_and_a_broadcast_crosses_once() {
    const LEN: usize = 20 << 20;
    let cluster = Cluster::new();
    cluster.each(0..WORLD_SIZE, |store| {
        let rank = store.rank();
        let mut data = vec![rank as u8; LEN];
        store.broadcast("weights", 4, &mut data, patient()).unwrap();
        assert!(data == vec![4; LEN]);
        assert_eq!(
            store.allgather("all", &[rank as u8], patient()).unwrap()[..],
            [0, 1, 2, 3, 4, 5, 6, 7, 8]
        );
        let half = store.split("halves", Some(rank % 2), 0, patient()).unwrap().unwrap();
        half.barrier("b", patient()).unwrap();
        assert_eq!(sum(&half, rank.into(), patient()), Ok([20, 16][rank as usize % 2]));
        store.barrier("end", patient()).unwrap();
    });
    for link in &cluster.links {
        assert!((LEN..LEN + LEN / 50).contains(&link.bytes_down.load(SeqCst)));
    }
}

#[test]
fn under_a_hail_of_timeouts_each_round_succeeds_for_all_or_none() {
    let results = Cluster::new().each(0..WORLD_SIZE, |store| {
        let mut rng = fastrand::Rng::with_seed(store.rank().into());
        let mut round = |number: u32| {
            let mut mine = rng.u64(..1 << 40);
            for tries in 1.. {
                let soon = Deadline::after(Duration::from_micros(rng.u64(..2000 * tries)));
                let outcome = match number % 2 {
                    0 => store.barrier("sum", soon).map(|()| (0, 0)),
                    _ => sum(store, mine, soon).map(|total| (mine, total)),
                };
                match outcome {
                    Ok(terms) => return terms,
                    Err(why) if why.message.contains("may still count") => {}
                    Err(why) if why.kind == Kind::Timeout => mine = rng.u64(..1 << 40),
                    Err(why) => panic!("round {number}: {why}"),
                }
            }
            unreachable!()
        };
        (0..200).map(&mut round).collect::<Vec<_>>()
    });
    for round in 0..200 {
        let total: u64 = results.iter().map(|terms| terms[round].0).sum();
        assert!(results.iter().all(|terms| terms[round].1 == total), "round {round}");
    }
}

fn await_all_but(cluster: &Cluster, late: u32) {
    let limit = patient();
    while cluster.server.status("").unwrap().rounds.first().is_none_or(|it| it.absent != [late]) {
        assert!(!limit.expired());
    }
}

#[test]
fn an_absent_rank_is_named_and_then_a_lost_one() {
    let cluster = Cluster::new();
    let late = cluster.join_bare(4, None);
    let errors = scope(|scope| {
        scope.spawn(|| {
            await_all_but(&cluster, 4);
            drop(late);
        });
        let others = (0..WORLD_SIZE).filter(|rank| *rank != 4);
        cluster.each(others, |store| store.barrier("b", patient()).unwrap_err())
    });
    for error in errors {
        assert!(error.kind == Kind::PeerLost && error.message.contains("rank 4 (host"), "{error}");
    }
}

#[test]
fn a_dead_ranks_array_counts_until_the_server_hears_of_its_end() {
    let cluster = Cluster::new();
    let (mut dying, mut late) = (cluster.join_bare(3, None), cluster.join_bare(4, None));
    let collective =
        Collective::Allreduce(Reduction::new(Operation::Sum, Type::Uint64, 1).unwrap());
    let request = Request::Arrive { group: 0, name: b"sum", collective, data: &1u64.to_le_bytes() };
    let arrival = Message::Call(request, None).encode(1);
    dying.write_all(&arrival).unwrap();
    let sums = scope(|scope| {
        scope.spawn(|| {
            await_all_but(&cluster, 4);
            let _turn = cluster.links[0].turn.lock().unwrap();
            drop(dying);
            // A second request sends the arrival on at once, as the end of a subgroup does.
            let get = Message::Call(Request::Get { key: b"k" }, None).encode(2);
            late.write_all(&[arrival, get].concat()).unwrap();
        });
        let others = (0..WORLD_SIZE).filter(|rank| ![3, 4].contains(rank));
        cluster.each(others, |store| sum(store, 1, patient()))
    });
    assert_eq!(sums, vec![Ok(9); 7]);
}

#[test]
fn a_timeout_names_only_the_absent_and_a_mismatch_fails_all() {
    let cluster = Cluster::new();
    let stores: Vec<_> = (0..WORLD_SIZE).map(|rank| cluster.join(rank, None)).collect();
    scope(|scope| {
        let waiting = [0, 1, 2, 3, 5, 6, 7].map(|rank| {
            scope.spawn({
                let store = &stores[rank];
                move || store.barrier("b", patient())
            })
        });
        let limit = patient();
        while !stores[8]
            .barrier("b", Deadline::EXPIRED)
            .unwrap_err()
            .message
            .ends_with("for rank 4 of 9")
        {
            assert!(!limit.expired());
        }
        let last = scope.spawn(|| stores[8].barrier("b", patient()));
        assert_eq!(stores[4].allgather("b", b"x", patient()).unwrap_err().kind, Kind::Invalid);
        for thread in waiting.into_iter().chain([last]) {
            assert!(
                thread.join().unwrap().unwrap_err().message.contains("rank 4 called allgather")
            );
        }
    });
}

#[test]
fn the_relay_finds_a_frozen_rank() {
    let cluster = Cluster::new();
    let (witness, _frozen) = (cluster.join(0, None), cluster.join_bare(7, Some(SECOND / 10)));
    let error = witness.get("never", patient()).unwrap_err();
    assert!(
        error.message.contains("rank 7") && error.message.contains("no heartbeat for 100 ms"),
        "{error}"
    );
}

#[test]
fn it_does_so_too_when_both_directions_of_the_ranks_stream_are_full() {
    let cluster = Cluster::new();
    let (witness, mut frozen) = (cluster.join(0, None), cluster.join_bare(7, Some(SECOND * 2)));
    witness.set("large", &vec![1; 4 << 20], patient()).unwrap();
    let get = Message::Call(Request::Get { key: b"large" }, None).encode(1);
    spawn(move || frozen.write_all(&get.repeat(1 << 20)));
    let error = witness.get("never", patient()).unwrap_err();
    assert!(error.message.contains("no heartbeat for 2 s"), "{error}");
}

#[test]
fn an_outage_beyond_the_heartbeat_timeout_loses_no_rank_and_no_request() {
    let cluster = Cluster::new();
    let (sender, reader) = (cluster.join(3, Some(SECOND * 2)), cluster.join(6, Some(SECOND * 2)));
    let value = vec![7; 8 << 20];
    cluster.set(|link| &link.is_out, true);
    scope(|scope| {
        scope.spawn(|| sender.set("large", &value, patient()).unwrap());
        scope.spawn(|| assert!(reader.get("large", patient()).unwrap() == value));
        // The outage itself.
        std::thread::sleep(SECOND * 4);
        cluster.set(|link| &link.is_out, false);
    });
    let members = cluster.server.status("").unwrap().members;
    assert!([3, 6].iter().all(|rank| members[*rank].state == MemberState::Connected));
}

#[test]
fn a_client_hears_something_while_a_reply_is_held_up_half_way() {
    let (mut client, mut rounds, mut reply) =
        (Client::new(1), Rounds::default(), Output::default());
    replies::encode(&mut reply, 1, &Ok(Reply::Value(vec![7; 9000].into())));
    let reply = Bytes::from(reply.take());
    client.hear_server(reply.slice(..5000), &mut rounds);
    let mut heard = client.to_client.take();
    for _ in 0..100 {
        client.show_life();
        assert_eq!(client.to_client.len(), 1);
        heard.extend(client.to_client.take());
    }
    client.hear_server(reply.slice(5000..), &mut rounds);
    assert!([heard, client.to_client.take()].concat() == reply);
}

#[test]
fn a_client_that_never_reads_costs_little_and_holds_up_no_other() {
    const LEN: usize = 4 << 20;
    let cluster = Cluster::new();
    let (neighbour, mut deaf) = (cluster.join(3, None), cluster.join_bare(4, None));
    neighbour.set("large", &vec![1; LEN], patient()).unwrap();
    let get = Message::Call(Request::Get { key: b"large" }, None).encode(1);
    deaf.write_all(&get.repeat(1000)).unwrap();
    for count in 1..=500 {
        assert_eq!(neighbour.add("count", 1, patient()), Ok(count));
    }
    assert!(cluster.links[0].bytes_down.load(SeqCst) < 6 * LEN);
}

#[test]
fn clients_are_told_why_the_server_is_out_of_reach() {
    let cluster = Cluster::new();
    let store = cluster.join(3, None);
    cluster.set(|link| &link.is_over, true);
    let error = store.get("never", patient()).unwrap_err();
    assert!(error.kind == Kind::PeerLost && error.message.ends_with("node 0 has gone"), "{error}");
}

#[test]
fn a_nodes_arrivals_wait_for_each_other_but_not_for_long() {
    let (mut rounds, now) = (Rounds::new(1, 3), Instant::now());
    let arrive = |rounds: &mut Rounds, stream| {
        let request =
            Request::Arrive { group: 0, name: b"b", collective: Collective::Barrier, data: &[] };
        let name = RoundName { job: 0, group: 0, name: Bytes::from_static(b"b") };
        rounds.arrive(stream, 9, name, Message::Call(request, None).encode(9).into(), true, now);
    };
    let released = |rounds: &mut Rounds| -> Vec<usize> {
        let count = |it| if let Released::Arrivals(.., arrivals) = it { arrivals.len() } else { 0 };
        rounds.released.drain(..).map(count).collect()
    };
    (1..=3).for_each(|stream| arrive(&mut rounds, stream));
    assert_eq!((released(&mut rounds), rounds.next_timer()), (vec![3], None));

    (1..=3).for_each(|stream| rounds.answered(stream, 9));
    (1..=2).for_each(|stream| arrive(&mut rounds, stream));
    assert!(released(&mut rounds).is_empty());
    rounds.advance(rounds.next_timer().unwrap());
    arrive(&mut rounds, 3);
    assert_eq!(released(&mut rounds), [2, 1]);
}
