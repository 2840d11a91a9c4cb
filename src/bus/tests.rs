//! Peers that break the protocol, which no call of the C API can make.

use super::format::control::Control;
use super::format::greeting::Purpose;
use super::*;
use crate::Kind;
use crate::net::stream::Blocking;
use crate::net::{local, stream, tcp};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn soon() -> Deadline {
    Deadline::within(PATIENCE)
}

fn open(id: u32, transport: Transport, attach: &[&Bus]) -> Bus {
    let options = Options {
        subscribe: vec![b"*".to_vec()],
        transport,
        max_event: 1000,
        ..Options::default()
    };
    let attach = attach.iter().map(|bus| bus.address.clone()).collect();
    let own = Standalone { id, listen: Some("127.0.0.1:0".into()), attach, token: None };
    Bus::standalone(&options, &own, soon()).unwrap()
}

fn next_from(bus: &Bus, sender: u32) -> Event {
    let events = std::iter::repeat_with(|| bus.recv(PATIENCE).unwrap());
    events.filter(|event| event.kind != EventKind::Joined).find(|it| it.sender == sender).unwrap()
}

/// Node 1 emits one good event and then misbehaves. Node 0 must lose it, and only it.
fn costs_only_its_link(transport: Transport, why: &str, misbehave: impl FnOnce(&Bus)) {
    let victim = open(0, transport, &[]);
    let (culprit, bystander) = (open(1, transport, &[&victim]), open(2, transport, &[&victim]));
    culprit.emit(None, b"good", b"", PATIENCE).unwrap();
    assert_eq!(next_from(&victim, 1).name(), b"good");
    misbehave(&culprit);

    let news = next_from(&victim, 1);
    let text = String::from_utf8_lossy(news.data());
    assert!(news.kind == EventKind::Lost && text.contains(why), "{text}");
    assert_eq!(next_from(&culprit, 0).kind, EventKind::Lost);
    bystander.emit(None, b"up", b"", PATIENCE).unwrap();
    assert_eq!(next_from(&victim, 2).name(), b"up");
    victim.emit(None, b"down", b"", PATIENCE).unwrap();
    assert_eq!(next_from(&bystander, 0).name(), b"down");
}

fn send_raw(bus: &Bus, bytes: &[u8]) {
    let wire = bus.node.members.lock().by_id[&0].clone();
    assert_eq!(stream::send(wire.socket().unwrap(), bytes).unwrap(), bytes.len());
}

fn send_control(bus: &Bus, control: Control) {
    let mut bytes = Vec::new();
    control.encode(&mut bytes);
    send_raw(bus, &bytes);
}

fn write_raw(bus: &Bus, bytes: &[u8]) {
    let mut outbox = bus.node.outbox.lock();
    let outbox::Outlet { writer, other_end, .. } = outbox.to(0).unwrap();
    writer.write([bytes]);
    other_end.tell(waker::Awaited::Events);
}

#[test]
fn a_malformed_message_costs_only_its_link() {
    for transport in [Transport::Local, Transport::Tcp] {
        costs_only_its_link(transport, "unknown kind", |bus| send_raw(bus, b"GET / HTTP/1.1"));
        costs_only_its_link(transport, "the limit is", |bus| {
            send_raw(bus, b"\x03\xff\xff\xff\xff")
        });
        costs_only_its_link(transport, "cut short", |bus| send_raw(bus, b"\x04\x01\0\0\0x"));
        costs_only_its_link(transport, "out of order", |bus| send_control(bus, Control::Offer));
    }
    costs_only_its_link(Transport::Local, "out of order", |bus| {
        send_control(bus, Control::Data(1))
    });
    costs_only_its_link(Transport::Tcp, "no room", |bus| {
        send_control(bus, Control::Data(u32::MAX))
    });
    let credit = Control::Credit { tail: 1, taken: 1 };
    costs_only_its_link(Transport::Tcp, "never emitted", |bus| send_control(bus, credit));
}

#[test]
fn a_malformed_event_costs_only_its_link() {
    let too_large = Frame::new(b"x", &[0; 1001]).parts().concat();
    let bad_name = Frame::new(b"a\0b", b"").parts().concat();
    for transport in [Transport::Local, Transport::Tcp] {
        costs_only_its_link(transport, "header is garbled", |bus| write_raw(bus, &[0xab; 64]));
        costs_only_its_link(transport, "the limit is 1000", |bus| write_raw(bus, &too_large));
        costs_only_its_link(transport, "name is garbled", |bus| write_raw(bus, &bad_name));
    }
    costs_only_its_link(Transport::Local, "counters are garbled", |bus| {
        let mut outbox = bus.node.outbox.lock();
        let outbox::Outlet { writer, other_end, .. } = outbox.to(0).unwrap();
        writer.ring.head().store(u64::MAX, Relaxed);
        other_end.tell(waker::Awaited::Events);
    });
}

#[test]
fn a_goodbye_in_the_middle_of_an_event_is_a_loss() {
    for transport in [Transport::Local, Transport::Tcp] {
        let victim = open(0, transport, &[]);
        let culprit = open(1, transport, &[&victim]);
        write_raw(&culprit, &Frame::new(b"x", b"data").parts().concat()[..10]);
        drop(culprit);
        assert_eq!(next_from(&victim, 1).data(), b"node 1 was lost: its last event is cut short");
    }
}

#[test]
fn an_offer_with_the_wrong_memory_is_refused() {
    let victim = open(0, Transport::Local, &[]);
    let culprit = open(1, Transport::Local, &[]);
    let socket = local::connect_once(&address::socket_name(&victim.node.me.local_name)).unwrap();
    let link = Blocking { socket: socket.as_fd(), deadline: soon(), cancel: None };
    let greeting = culprit.node.me.encode();
    let client = crate::net::handshake::Client::new(&format::SERVICE, None, &greeting).unwrap();
    client.run(&link).unwrap();
    let (mut offer, page) = (Vec::new(), culprit.node.wakers_memfd.as_fd());
    Control::Offer.encode(&mut offer);
    local::send_with_fds(&socket, &offer, &[page, page]).unwrap();

    let mut answer = [0; 256];
    let len = link.recv_some(&mut answer).unwrap();
    let Ok(Some((Control::Refusal(why), _))) = format::control::parse(&answer[..len]) else {
        panic!("no refusal")
    };
    assert!(why.message.contains("does not hold two rings"), "{why}");
    assert!(victim.stats().peers.is_empty());
}

#[test]
fn a_peer_that_confirms_a_goodbye_is_not_lost() {
    let receiver = open(0, Transport::Tcp, &[]);
    let sender = open(1, Transport::Tcp, &[&receiver]);
    sender.emit(None, b"last", b"", PATIENCE).unwrap();
    sender.shutdown(soon()).unwrap();
    assert!(sender.node.members.lock().departed.is_empty());
    assert_eq!(sender.stats().missed, 0);
    assert_eq!(next_from(&receiver, 1).name(), b"last");
    assert_eq!(next_from(&receiver, 1).kind, EventKind::Left);
}

#[test]
fn a_nudge_lost_during_a_shutdown_does_not_strand_a_large_event() {
    let options = Options { max_queued_bytes: 4096, ..Options::default() };
    let open = |id, attach| {
        let own = Standalone { id, listen: Some("shm://".into()), attach, token: None };
        Bus::standalone(&options, &own, soon()).unwrap()
    };
    let sender = open(0, vec![]);
    let [receiver, bystander] = [1, 2].map(|id| open(id, vec![sender.address.clone()]));
    sender.emit(Some(1), b"large", &[7; 20_000], PATIENCE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.shutdown(soon()).unwrap());
        assert_eq!(next_from(&bystander, 0).kind, EventKind::Left);
        // As the bystander would, had it been reading when the sender hung up.
        sender.node.wakers.of(waker::Awaited::Room).wake(|| ());
        assert_eq!(next_from(&receiver, 0).data(), [7; 20_000]);
    });
}

/// A node whose local name leads nowhere, as that of a node on another host does.
fn distant_node() -> Bus {
    let listener = tcp::listen(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into());
    let listener = listener.unwrap();
    let listeners = Listeners {
        address: listener.local_addr().unwrap().to_string(),
        local_name: crate::net::random_hex().unwrap(),
        sockets: vec![listener.into()],
    };
    let options = Options::default();
    Bus::start(&options, greeting(&options, 0, 1).unwrap(), None, listeners).unwrap()
}

#[test]
fn a_peer_on_another_host_is_linked_by_tcp_unless_that_is_ruled_out() {
    let distant = distant_node();
    assert_eq!(open(1, Transport::Auto, &[&distant]).stats().peers[0].transport, Transport::Tcp);
    let error = open(2, Transport::Local, &[]).attach(&distant.address, soon()).unwrap_err();
    assert!(error.kind == Kind::Invalid && error.message.contains("differ in host"), "{error}");
}

#[test]
fn a_rank_whose_patience_ran_out_during_a_suspension_keeps_the_link() {
    let options = Options::default();
    let [callee, caller] = [0, 1].map(|rank| {
        let listeners =
            Listeners::open(&BusAddress::Local(String::new()), Transport::Local, Deadline::Never);
        let generation = Some(Default::default());
        let me = Greeting { generation, ..greeting(&options, rank, 1).unwrap() };
        Bus::start(&options, me, None, listeners.unwrap()).unwrap()
    });
    // This stops the callee's thread after the handshake.
    let stopped = callee.node.inbox.lock();
    let target = BusAddress::Local(callee.node.me.local_name.clone());
    let why = dial::call(&caller.running, &target, Deadline::after(Duration::from_secs(2)));
    drop(stopped);
    assert!(why.unwrap_err().message.contains("did not finish linking"));
    callee.wait_for_peers(1, soon()).unwrap();
    dial::call(&caller.running, &target, soon()).unwrap();
    caller.emit(Some(0), b"resumed", b"", PATIENCE).unwrap();
    assert_eq!(next_from(&callee, 1).name(), b"resumed");
}

/// Calls `victim` as a peer that resumes a link does.
fn call_again(victim: &Bus, greeting: &[u8]) -> Result<Vec<u8>> {
    let address = crate::net::Address::parse(&victim.address).unwrap();
    let socket = tcp::connect_once(&address, soon(), None).unwrap();
    let link = Blocking { socket: socket.as_fd(), deadline: soon(), cancel: None };
    crate::net::handshake::Client::new(&format::SERVICE, None, greeting).unwrap().run(&link)
}

#[test]
fn a_call_to_resume_at_bytes_that_were_never_sent_ends_the_link() {
    let victim = open(0, Transport::Tcp, &[]);
    let culprit = open(1, Transport::Tcp, &[&victim]);
    call_again(&victim, &culprit.node.greeting(Purpose::Resume { received: 1 })).unwrap_err();
    assert!(String::from_utf8_lossy(next_from(&victim, 1).data()).contains("never sent"));
    assert_eq!(next_from(&culprit, 0).kind, EventKind::Lost);
}

#[test]
fn a_call_to_resume_that_is_stale_or_a_strangers_leaves_the_link_alone() {
    let victim = open(0, Transport::Tcp, &[]);
    let (peer, stranger) = (open(1, Transport::Tcp, &[]), open(1, Transport::Tcp, &[]));
    let stale = peer.node.greeting(Purpose::Resume { received: 0 });
    peer.attach(&victim.address, soon()).unwrap();
    let socket = || victim.node.members.lock().by_id[&1].socket().unwrap();
    let before = socket();
    assert_eq!(call_again(&victim, &stale).unwrap_err().kind, Kind::PeerLost);
    let foreign = stranger.node.greeting(Purpose::Resume { received: 0 });
    assert_eq!(call_again(&victim, &foreign).unwrap_err().kind, Kind::Refused);
    victim.emit(None, b"still", b"", PATIENCE).unwrap();
    assert_eq!(next_from(&peer, 0).name(), b"still");
    assert!(Arc::ptr_eq(&before, &socket()));
}

#[test]
fn a_caller_calls_again_after_a_reset_that_its_thread_was_too_late_for() {
    let (callee, caller) = (open(0, Transport::Tcp, &[]), open(1, Transport::Tcp, &[]));
    std::thread::scope(|scope| {
        // This holds the caller's thread, which then has yet to see the link.
        let outbox = caller.node.outbox.lock();
        caller.node.wake_reactor();
        scope.spawn(|| caller.attach(&callee.address, soon()).unwrap());
        let members = |ready: fn(&Members) -> bool| loop {
            if let Some(members) = Some(callee.node.members.lock()).filter(|it| ready(it)) {
                break members;
            }
            std::thread::yield_now();
        };
        let wire = members(|it| !it.by_id.is_empty()).by_id[&1].clone();
        socket2::SockRef::from(&wire.socket().unwrap()).set_linger(Some(Duration::ZERO)).unwrap();
        wire.sever(Kind::PeerLost.error("reset"));
        drop(members(|it| it.by_id.is_empty()));
        // The last owner closes the socket.
        while Arc::strong_count(&wire) > 1 {
            std::thread::yield_now();
        }
        drop((wire, outbox));
    });
    let news = next_from(&caller, 0);
    assert!(news.data().ends_with(b"it no longer has the link"), "{news:?}");
}
