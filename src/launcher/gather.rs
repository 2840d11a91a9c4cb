//! Brings the nodes together, before any rank starts.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::authority::{Authority, Ready};
use super::config::Cluster;
use super::context::Context;
use super::ending::{Moment, now};
use super::follower::Follower;
use super::layout::Layout;
use super::leader::Leader;
use super::mailbox::Input;
use super::nodes::{Briefing, Door, Followers, Greeting, Link, SERVICE, Welcome};
use super::report::Report;
use super::status::Snapshot;
use super::stores::Binding;
use super::variables::Place;
use crate::error::Doing;
use crate::net::stream::Blocking;
use crate::net::{self, Address, Backoff, Token, handshake, tcp};
use crate::sys::event::Event;
use crate::text::{malformed, numbered, printable};
use crate::units::show_duration;
use crate::{Deadline, Kind, Result, bail, sys};

const FIRST_REMINDER: Duration = Duration::from_secs(1);
const LONGEST_REMINDER_INTERVAL: Duration = Duration::from_secs(60);
/// For one call, so that a host that was still booting is soon tried again.
const CALL_TIME: Duration = Duration::from_secs(5);
const NODES_LISTED: u32 = 16;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub enum Gathered {
    All(Box<dyn Authority>, Place),
    GivenUp(Box<Report>),
}

pub fn gather(context: &Context) -> Result<Gathered> {
    let config = &context.config;
    let host =
        printable(nix::unistd::gethostname().doing("reading the host name")?.as_encoded_bytes());
    let Some(cluster) = &config.cluster else { return alone(context, host) };
    let greeting = Greeting {
        node: cluster.node_rank,
        nodes: cluster.nodes,
        ranks: config.ranks,
        host,
        pid: nix::unistd::getppid().as_raw() as u32,
        run_id: config.run_id.clone(),
    };
    let listener = match cluster.node_rank {
        Some(0) => Some(
            listen(&cluster.meeting_point)
                .map_err(|error| error.context("listening for the other nodes"))?,
        ),
        Some(_) => None,
        None if is_ours(&cluster.meeting_point) => listen(&cluster.meeting_point).ok(),
        None => None,
    };
    let meeting = Meeting { context, cluster, began: now(), next_reminder: now() + FIRST_REMINDER };
    match listener {
        Some(listener) => meeting.lead(listener, Greeting { node: Some(0), ..greeting }),
        None => meeting.follow(&greeting),
    }
}

fn alone(context: &Context, host: String) -> Result<Gathered> {
    let config = &context.config;
    // With one node, a name that only other hosts could use is no reason to fail.
    let wished = config.master_addr.as_ref().and_then(|name| {
        let listener = tcp::listen(&Address::new(name, 0).ok()?).ok()?;
        Some((name.clone(), listener.local_addr().ok()?.ip()))
    });
    let (master_addr, master_ip) = wished.unwrap_or((LOOPBACK.to_string(), LOOPBACK));
    let place = Place {
        layout: Layout::new([(host, config.ranks)]),
        node: 0,
        leader_ip: LOOPBACK,
        master_addr,
        token: Token::random()?,
        run_id: config.run_id.clone().map_or_else(net::random_hex, Ok)?,
    };
    let binding = Binding {
        store: LOOPBACK,
        torch: SocketAddr::new(master_ip, config.master_port.unwrap_or(0)),
    };
    Ok(Gathered::All(
        Box::new(Leader::new(context, place.clone(), binding, Followers::default())),
        place,
    ))
}

/// The kernel knows our addresses under any name, where comparing host names would not.
fn is_ours(address: &Address) -> bool {
    Address::new(&address.host(), 0).and_then(|any_port| tcp::listen(&any_port)).is_ok()
}

/// Exactly the address, if it is a number of ours or "localhost". Any other name may mean something
/// else here than on the other nodes, and any other number is being forwarded to us.
fn listen(address: &Address) -> Result<TcpListener> {
    let exact = matches!(address, Address::Numeric(_)) || address.host() == "localhost";
    if exact && is_ours(address) {
        return tcp::listen(address);
    }
    let everywhere = |ip: IpAddr| tcp::listen(&SocketAddr::new(ip, address.port()).into());
    let dual_stack =
        std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|flag| flag.starts_with(b"0"));
    match dual_stack.then(|| everywhere(Ipv6Addr::UNSPECIFIED.into())) {
        Some(Ok(listener)) => Ok(listener),
        _ => everywhere(Ipv4Addr::UNSPECIFIED.into()),
    }
}

struct Meeting<'a> {
    context: &'a Context,
    cluster: &'a Cluster,
    began: Moment,
    next_reminder: Moment,
}

impl Meeting<'_> {
    fn lead(mut self, listener: TcpListener, greeting: Greeting) -> Result<Gathered> {
        let bound = listener.local_addr().doing("reading the launcher's address")?.ip();
        super::command::make_room_for(greeting.ranks, self.cluster.nodes);
        let door = Door::new(listener, self.cluster.token.clone());
        let mut followers = Followers::new(door, greeting, self.cluster.node_timeout);
        let limit = self.began.saturating_add(self.cluster.join_timeout);
        while !followers.all_here() {
            let missing = numbered("node", followers.missing());
            let state = format!(
                "waiting for {missing} of {} to join at {}",
                self.cluster.nodes, self.cluster.meeting_point
            );
            let waited = show_duration(self.cluster.join_timeout);
            let too_late = (now() >= limit)
                .then(|| Report::of_launcher(format!("{missing} did not join within {waited}")));
            if let Some(report) = self.read_mail(&state).or(too_late) {
                followers.broadcast(&Briefing::GivenUp(Box::new(report.clone())));
                followers.close();
                return Ok(Gathered::GivenUp(Box::new(report)));
            }
            if self.remind(&state) {
                followers.broadcast(&Briefing::Waiting(state));
            }
            let timer = followers.next_timer().unwrap_or(limit).min(limit).min(self.next_reminder);
            let ready = self.context.wait(followers.sockets(), Some(timer))?;
            followers.exchange(&ready);
        }
        let layout = followers.number_nodes();
        let (run_id, seed) = (
            self.context.config.run_id.clone().map_or_else(net::random_hex, Ok)?,
            net::random_hex()?,
        );
        for node in 1..layout.node_count() {
            let (layout, run_id, seed) = (layout.clone(), run_id.clone(), seed.clone());
            followers.send(node, &Briefing::Plan { layout, node, run_id, seed });
        }
        let place =
            self.take_place(layout, 0, followers.own_ip().unwrap_or(LOOPBACK), run_id, &seed)?;
        let binding = Binding { store: bound, torch: SocketAddr::new(bound, 0) };
        Ok(Gathered::All(
            Box::new(Leader::new(self.context, place.clone(), binding, followers)),
            place,
        ))
    }

    fn follow(mut self, greeting: &Greeting) -> Result<Gathered> {
        let mut state = format!("waiting for node 0 at {}", self.cluster.meeting_point);
        let call = Call::begin(self.context, self.cluster, greeting)?;
        let mut link = loop {
            if let Some(report) = self.read_mail(&state) {
                return Ok(Gathered::GivenUp(Box::new(report)));
            }
            if let Ok(outcome) = call.outcome.try_recv() {
                break outcome.map_err(|error| {
                    error.context(format_args!("joining node 0 at {}", self.cluster.meeting_point))
                })?;
            }
            self.remind(&state);
            self.context.wait(Vec::new(), Some(self.next_reminder))?;
        };
        let mut ready = Ready::new();
        loop {
            link.exchange(&ready);
            while let Some(briefing) = link.receive() {
                match briefing {
                    Briefing::Waiting(text) => {
                        state = printable(text);
                        self.context.announce(&state);
                    }
                    Briefing::GivenUp(report) => return Ok(Gathered::GivenUp(report)),
                    Briefing::Plan { layout, node, run_id, seed } => {
                        let leader = link.stream().peer_addr().doing("reading node 0's address")?;
                        let place = self.take_place(
                            layout.clone(),
                            node,
                            leader.ip().to_canonical(),
                            run_id,
                            &seed,
                        )?;
                        return Ok(Gathered::All(
                            Box::new(Follower::new(link, layout, node)),
                            place,
                        ));
                    }
                }
            }
            if let Some(why) = link.broken() {
                bail!(
                    PeerLost,
                    "node 0 at {} was lost before the job began: {why}",
                    self.cluster.meeting_point
                );
            }
            if let Some(report) = self.read_mail(&state) {
                return Ok(Gathered::GivenUp(Box::new(report)));
            }
            ready = self.context.wait(vec![link.socket()], Some(link.next_timer()))?;
        }
    }

    /// Returns a report if we are told to stop.
    fn read_mail(&self, state: &str) -> Option<Report> {
        loop {
            match self.context.mailbox.take()? {
                Input::Interrupt { signal, .. } => return Some(Report::of_early_signal(signal)),
                Input::Abandon => return Some(Report::of_early_signal(libc::SIGKILL)),
                Input::Status(inquirer) => drop(inquirer.send(Snapshot::before_start(state))),
                _ => {}
            }
        }
    }

    /// Says what we are waiting for, at growing intervals. True if it did.
    fn remind(&mut self, state: &str) -> bool {
        let now = now();
        let due = now >= self.next_reminder;
        if due {
            self.context.announce(state);
            self.next_reminder = now + ((now - self.began) * 3).min(LONGEST_REMINDER_INTERVAL);
        }
        due
    }

    fn take_place(
        &self,
        layout: Layout,
        node: u32,
        leader_ip: IpAddr,
        run_id: String,
        seed: &str,
    ) -> Result<Place> {
        let secret = self.cluster.token.as_ref().map_or(seed.to_owned(), |token| {
            token
                .prove(&[b"ranks", seed.as_bytes()])
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect()
        });
        let Some(token) = Token::new(&secret)
            .filter(|_| layout.ranks(node).len() == self.context.config.ranks as usize)
        else {
            bail!(Protocol, "node 0 sent a plan that does not fit this node");
        };
        self.context.announce(&roll_call(&layout, node));
        Ok(Place { layout, node, leader_ip, master_addr: leader_ip.to_string(), token, run_id })
    }
}

/// Node 0 lists every node. In a large job the others list only themselves.
fn roll_call(layout: &Layout, own_node: u32) -> String {
    let mut text = format!(
        "all {} nodes have joined, with {} ranks",
        layout.node_count(),
        layout.world_size()
    );
    let in_full = own_node == 0 || layout.node_count() <= NODES_LISTED;
    for node in (0..layout.node_count()).filter(|node| in_full || *node == own_node) {
        let _ = write!(
            text,
            "\n  node {node} (host {}): {}",
            printable(layout.host(node)),
            numbered("rank", layout.ranks(node))
        );
    }
    text
}

/// Calls the leader on a thread, since a name look-up cannot be interrupted. Dropping it hangs up.
struct Call {
    outcome: Receiver<Result<Link>>,
    cancel: Arc<Event>,
}

impl Call {
    fn begin(context: &Context, cluster: &Cluster, greeting: &Greeting) -> Result<Self> {
        let (sender, outcome) = mpsc::channel();
        let call = Self { outcome, cancel: Arc::new(Event::new()?) };
        let (cluster, cancel, mailbox) =
            (cluster.clone(), call.cancel.clone(), context.mailbox.clone());
        let greeting = serde_json::to_vec(greeting).unwrap_or_default();
        sys::thread::spawn("pcoord-call", move || {
            let _ = sender.send(keep_calling(&cluster, &greeting, &cancel));
            mailbox.post(Input::Answered);
        })?;
        Ok(call)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel.set();
    }
}

fn keep_calling(cluster: &Cluster, greeting: &[u8], cancel: &Event) -> Result<Link> {
    let deadline = Deadline::after(cluster.join_timeout);
    let mut backoff = Backoff::default();
    loop {
        match call_once(cluster, greeting, deadline.min(Deadline::after(CALL_TIME)), cancel) {
            Ok((stream, welcome)) => return Ok(Link::new(stream, welcome.timeout)),
            Err(error)
                if !matches!(error.kind, Kind::Unreachable | Kind::PeerLost | Kind::Timeout) =>
            {
                return Err(error);
            }
            Err(error) if !backoff.pause(deadline, Some(cancel.as_fd())) => {
                return Err(error.context(format_args!(
                    "no success within {}",
                    show_duration(cluster.join_timeout)
                )));
            }
            Err(_) => {}
        }
    }
}

fn call_once(
    cluster: &Cluster,
    greeting: &[u8],
    deadline: Deadline,
    cancel: &Event,
) -> Result<(TcpStream, Welcome)> {
    let cancel = Some(cancel.as_fd());
    let stream = tcp::connect_once(&cluster.meeting_point, deadline, cancel)?;
    let client = handshake::Client::new(&SERVICE, cluster.token.clone(), greeting)?;
    let answer = client.run(&Blocking {
        socket: stream.as_fd(),
        deadline: Deadline::after(CALL_TIME),
        cancel,
    })?;
    let welcome = serde_json::from_slice(&answer)
        .map_err(|error| Kind::Protocol.error(malformed("welcome", &error)))?;
    Ok((stream, welcome))
}
