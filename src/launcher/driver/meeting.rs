//! How a launcher finds the others: node 0 listens, and the rest call it until it answers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::PollFlags;

use super::link::SERVICE;
use super::network::{LOOPBACK, Network};
use crate::error::Doing;
use crate::launcher::Shared;
use crate::launcher::config::{Cluster, Config, Hosting};
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::{Plan, Welcome};
use crate::launcher::machines::settings::{LeftOut, Settings};
use crate::launcher::machines::timers::{handshake_time, interval_for};
use crate::launcher::machines::{self, agent, coordinator};
use crate::launcher::mailbox::{Input, Mailbox};
use crate::net::stream::{self, Blocking, wait_ready};
use crate::net::{self, Address, Backoff, Token, handshake, is_loopback, tcp};
use crate::sys::event::Event;
use crate::text::{malformed, printable};
use crate::{Deadline, Kind, Result, bail};

/// For one call, so that a host that was still booting is soon tried again.
const CALL_TIME: Duration = Duration::from_secs(5);

/// A probe of the port may say nothing.
const FIRST_BYTES_TIME: Duration = Duration::from_millis(200);
/// How long a launcher that was given another number leaves the meeting point to one that was given 0.
const YIELD_TIME: Duration = Duration::from_secs(5);

/// Begins to listen or to call. One that calls may yet turn out to be node 0, unless it was
/// left out of a job.
pub fn begin(
    config: &Config,
    mailbox: &Mailbox,
    left_out: Option<LeftOut>,
) -> Result<(Settings, Network)> {
    let host = nix::unistd::gethostname().doing("reading the host name")?;
    let cluster = config.cluster.clone().map(|cluster| match &left_out {
        Some(it) => Cluster { hosting: Hosting::No, join_timeout: it.time_to_return, ..cluster },
        None => cluster,
    });
    let cluster = cluster.as_ref();
    let greeting = Greeting {
        identity: net::random_hex()?,
        is_returning: false,
        writes_report: config.writes_report,
        // Node 0 is whoever hosts.
        node: cluster.and_then(|cluster| cluster.node_rank).filter(|rank| *rank > 0),
        may_be_renumbered: cluster.is_some_and(|it| it.hosting == Hosting::IfAtMeetingPoint),
        nodes: (config.rules.least_nodes, config.rules.most_nodes),
        ranks: config.ranks,
        host: printable(host.as_encoded_bytes()),
        role: config.role.clone(),
        pid: nix::unistd::getppid().as_raw() as u32,
        run_id: config.run_id.clone(),
        former_run_id: left_out.as_ref().map(|it| it.run_id.clone()),
    };
    let mut network = Network::new(mailbox)?;
    match cluster {
        Some(cluster) if cluster.hosting == Hosting::Yes => {
            let listener =
                listen(cluster).map_err(|it| it.context("listening for the other nodes"));
            network.listen(listener?, config)?;
            let cluster = cluster.clone();
            mailbox.spawn("pcoord-call", move |mailbox| explain_reach(&cluster, mailbox))?;
        }
        Some(cluster) => network.cancel = Some(call(cluster.clone(), &greeting, mailbox)?),
        None => {}
    }
    let settings = Settings {
        rules: config.rules.clone(),
        greeting,
        join_timeout: cluster.map_or(Duration::MAX, |cluster| cluster.join_timeout),
        last_call: cluster.map_or(Duration::ZERO, |cluster| cluster.last_call),
        left_out,
        node_timeout: cluster.map(|cluster| cluster.node_timeout),
        meeting_point: cluster.map(|it| it.meeting_point.to_string()).unwrap_or_default(),
        run_id: config.run_id.clone().map_or_else(net::random_hex, Ok)?,
        seed: net::random_hex()?,
        master_addr: cluster.and_then(|cluster| cluster.local_addr.clone()),
    };
    Ok((settings, network))
}

/// The kernel knows our addresses under any name, where comparing host names would not.
fn is_ours(address: &Address) -> bool {
    Address::new(&address.host(), 0).and_then(|any_port| tcp::listen(&any_port)).is_ok()
}

/// For node 0. This looks up a name.
fn explain_reach(Cluster { meeting_point: address, local_addr, .. }: &Cluster, mailbox: &Mailbox) {
    let why = if is_loopback(&address.host()) && local_addr.is_none() {
        "other hosts cannot reach a loopback address, so write this host's name or 0.0.0.0"
    } else if !is_ours(address) {
        "the meeting point is not an address of this host, which was told to be node 0"
    } else {
        return;
    };
    mailbox.post(Input::Event(machines::Event::Coordinator(coordinator::Event::Hint(why))));
}

/// Exactly the address, if it is a number of ours or "localhost". Any other name may mean something
/// else here than on the other nodes, and any other number is being forwarded to us.
fn listen(Cluster { meeting_point: address, local_addr, .. }: &Cluster) -> Result<TcpListener> {
    let exact = matches!(address, Address::Numeric(_)) || address.host() == "localhost";
    if exact && local_addr.is_none() && is_ours(address) {
        return tcp::listen(address);
    }
    let everywhere = |ip: IpAddr| tcp::listen(&SocketAddr::new(ip, address.port()).into());
    match tcp::is_dual_stack().then(|| everywhere(Ipv6Addr::UNSPECIFIED.into())) {
        Some(Ok(listener)) => Ok(listener),
        _ => everywhere(Ipv4Addr::UNSPECIFIED.into()),
    }
}

/// `MASTER_ADDR` in a job of one node, and where PyTorch's store listens. A name that only other
/// hosts could use is no reason to fail.
pub fn lone_master(shared: &Shared) -> (String, SocketAddr) {
    let config = &shared.config;
    let wished = config.master_addr.as_ref().and_then(|name| {
        let listener = tcp::listen(&Address::new(name, 0).ok()?).ok()?;
        Some((name.trim_matches(['[', ']']).to_owned(), listener.local_addr().ok()?))
    });
    if let (None, Some(name)) = (&wished, &config.master_addr) {
        shared.announce(&format!(
            "MASTER_ADDR is loopback, since {name} is not an address of this host"
        ));
    }
    let (name, mut address) = wished.unwrap_or((LOOPBACK.ip().to_string(), LOOPBACK));
    address.set_port(config.master_port.unwrap_or(0));
    (name, address)
}

pub fn ranks_token(config: &Config, Plan { seed, .. }: &Plan) -> Result<Token> {
    let launchers = config.cluster.as_ref().and_then(|cluster| cluster.token.as_ref());
    let secret = launchers
        .map_or(seed.clone(), |token| hex::encode(token.prove(&[b"ranks", seed.as_bytes()])));
    Token::new(&secret).ok_or_else(|| Kind::Protocol.error("node 0 sent a plan with no seed"))
}

/// A launcher that may turn out to be node 0. It looks again before each call, since a new pod's
/// name resolves late, and at first perhaps to the pod that it replaces.
struct Candidate<'a> {
    cluster: &'a Cluster,
    not_before: Deadline,
    /// One that was given the number 0 listens even at an address that is not its own. If a launcher's
    /// call arrives, the address is an alias or is forwarded here.
    trial: Option<TcpListener>,
}

impl<'a> Candidate<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let not_before = match (cluster.hosting, cluster.node_rank) {
            (Hosting::IfAtMeetingPoint, None | Some(0)) => Deadline::after(Duration::ZERO),
            (Hosting::IfAtMeetingPoint, _) => Deadline::after(YIELD_TIME),
            _ => Deadline::Never,
        };
        Self { cluster, not_before, trial: None }
    }

    fn has_caller(&self) -> bool {
        let is_ready = |it| wait_ready(it, PollFlags::POLLIN, Deadline::EXPIRED, None).is_ok();
        self.trial.as_ref().is_some_and(is_ready)
    }

    /// Hangs up on all that wait, since our own call may be among them. Launchers call again.
    fn was_called_by_launcher(&self) -> bool {
        let Some(trial) = &self.trial else { return false };
        let (limit, mut start) = (Deadline::after(FIRST_BYTES_TIME), [0; 4]);
        let mut is_launcher = |caller: &TcpStream| {
            wait_ready(caller, PollFlags::POLLIN, limit, None).is_ok()
                && caller.peek(&mut start).is_ok_and(|len| start[..len] == SERVICE.magic)
        };
        trial.incoming().map_while(|it| it.ok()).filter(|caller| is_launcher(caller)).count() > 0
    }

    fn try_hosting(&mut self) -> Option<TcpListener> {
        if !self.not_before.expired() {
            return None;
        }
        if self.was_called_by_launcher() || is_ours(&self.cluster.meeting_point) {
            return self.trial.take().or_else(|| listen(self.cluster).ok());
        }
        if self.cluster.node_rank == Some(0) && self.trial.is_none() {
            self.trial = listen(self.cluster).ok();
        }
        None
    }
}

/// Calls node 0 on a thread, since a name look-up cannot be interrupted, until the event is set.
fn call(cluster: Cluster, greeting: &Greeting, mailbox: &Mailbox) -> Result<Arc<Event>> {
    let (identity, greeting) =
        (greeting.identity.clone(), serde_json::to_vec(greeting).unwrap_or_default());
    let cancel = Arc::new(Event::new()?);
    let theirs = cancel.clone();
    mailbox.spawn("pcoord-call", move |mailbox| {
        let (mut backoff, mut candidate) = (Backoff::default(), Candidate::new(&cluster));
        loop {
            if let Some(listener) = candidate.try_hosting() {
                mailbox.post(Input::Hosting(listener));
                break explain_reach(&cluster, mailbox);
            }
            let error = match call_once(&candidate, &greeting, &theirs) {
                Ok((stream, welcome)) => {
                    break mailbox.post(Input::Connected(stream, welcome, identity));
                }
                Err(error) => error,
            };
            let is_final = !matches!(
                error.kind,
                Kind::Unreachable | Kind::PeerLost | Kind::Timeout | Kind::Limit
            );
            mailbox.tell_agent(agent::Event::CallFailed { why: error.to_string(), is_final });
            if is_final || !backoff.pause(Deadline::Never, Some(theirs.as_fd())) {
                break;
            }
        }
    })?;
    Ok(cancel)
}

fn call_once(
    candidate: &Candidate,
    greeting: &[u8],
    cancel: &Event,
) -> Result<(TcpStream, Welcome)> {
    let (cluster, cancel) = (candidate.cluster, Some(cancel.as_fd()));
    let stream = tcp::connect_once(&cluster.meeting_point, Deadline::after(CALL_TIME), cancel)?;
    if candidate.has_caller() {
        // That may be this very call, which nobody would answer.
        let _ = stream::send(&stream, &SERVICE.magic);
        bail!(Unreachable, "no call has been answered");
    }
    shake_hands(stream, cluster.token.clone(), greeting, cluster.node_timeout, cancel)
}

/// Calls node 0 at the address that answered before, until it answers again or `cancel` is set.
pub fn redial(
    address: SocketAddr,
    token: Option<Token>,
    greeting: &Greeting,
    timeout: Duration,
    cancel: Arc<Event>,
    mailbox: &Mailbox,
) -> Result<()> {
    let greeting = Greeting { is_returning: true, ..greeting.clone() };
    let (identity, greeting) =
        (greeting.identity.clone(), serde_json::to_vec(&greeting).unwrap_or_default());
    let call = move |mailbox: &Mailbox| {
        let (mut backoff, cancel) = (Backoff::default(), Some(cancel.as_fd()));
        loop {
            // A new call takes the place of the kernel's next try, which comes ever later.
            let next_call = Deadline::after(interval_for(timeout));
            let stream = tcp::connect_once(&address.into(), next_call, cancel);
            match stream
                .and_then(|stream| shake_hands(stream, token.clone(), &greeting, timeout, cancel))
            {
                Ok((stream, welcome)) => {
                    break mailbox.post(Input::Connected(stream, welcome, identity));
                }
                Err(error) if error.kind == Kind::Closed => break,
                Err(_) if next_call.expired() => {}
                Err(_) if backoff.pause(next_call, cancel) || next_call.expired() => {}
                Err(_) => break,
            }
        }
    };
    mailbox.spawn("pcoord-call", call).map(drop)
}

fn shake_hands(
    stream: TcpStream,
    token: Option<Token>,
    greeting: &[u8],
    timeout: Duration,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<(TcpStream, Welcome)> {
    // Node 0 may have welcomed a call that we give up, and must then wait for the next.
    tcp::reset_when_closed(&stream, true);
    let client = handshake::Client::new(&SERVICE, token, greeting)?;
    let deadline = Deadline::after(handshake_time(timeout));
    let answer = client.run(&Blocking { socket: stream.as_fd(), deadline, cancel })?;
    let welcome = serde_json::from_slice(&answer)
        .map_err(|error| Kind::Protocol.error(malformed("welcome", &error)))?;
    tcp::reset_when_closed(&stream, false);
    Ok((stream, welcome))
}
