//! Where a launcher listens: at a meeting point if it can, and in an elastic job in any case.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::poll::PollFlags;

use super::link::SERVICE;
use crate::launcher::config::{Cluster, Hosting};
use crate::launcher::machines::{Event, coordinator};
use crate::launcher::mailbox::{Input, Mailbox};
use crate::net::stream::wait_ready;
use crate::net::{Address, is_loopback, tcp};
use crate::{Deadline, Result};

/// A probe of the port may say nothing.
const FIRST_BYTES_TIME: Duration = Duration::from_millis(200);
/// How long a launcher that was given another number leaves the meeting point to one that was given 0.
const YIELD_TIME: Duration = Duration::from_secs(5);

/// The kernel knows our addresses under any name, where comparing host names would not.
fn is_ours(address: &Address) -> bool {
    Address::new(&address.host(), 0).and_then(|any_port| tcp::listen(&any_port)).is_ok()
}

/// Any other name may mean something else here than on the other nodes.
fn is_exact(address: &Address) -> bool {
    matches!(address, Address::Numeric(_)) || address.host() == "localhost"
}

fn listen_everywhere(port: u16) -> Result<TcpListener> {
    let everywhere = |ip: IpAddr| tcp::listen(&SocketAddr::new(ip, port).into());
    match tcp::is_dual_stack().then(|| everywhere(Ipv6Addr::UNSPECIFIED.into())) {
        Some(Ok(listener)) => Ok(listener),
        _ => everywhere(Ipv4Addr::UNSPECIFIED.into()),
    }
}

/// Exactly the address, if it is exact and ours. Any other number is being forwarded to us.
pub fn listen_at(address: &Address, cluster: &Cluster) -> Result<TcpListener> {
    match is_exact(address) && cluster.local_addr.is_none() && is_ours(address) {
        true => tcp::listen(address),
        false => listen_everywhere(address.port()),
    }
}

/// For a launcher that listens at this meeting point. This looks up a name.
pub fn explain_reach(address: &Address, cluster: &Cluster, mailbox: &Mailbox) {
    let why = if is_loopback(&address.host()) && cluster.local_addr.is_none() {
        "other hosts cannot reach a loopback address, so write this host's name or 0.0.0.0"
    } else if !is_ours(address) {
        "the meeting point is not an address of this host, which was told to be node 0"
    } else {
        return;
    };
    mailbox.post(Input::Event(Event::Coordinator(coordinator::Event::Hint(why))));
}

/// A launcher that does not listen yet. It looks again before each call, since a new pod's name
/// resolves late, and at first perhaps to the pod that it replaces.
pub struct Unbound {
    cluster: Cluster,
    not_before: Deadline,
    /// One that was given the number 0 listens even at an address that is not its own. If a launcher's
    /// call arrives, the address is an alias or is forwarded here.
    trial: Option<TcpListener>,
}

impl Unbound {
    pub fn new(cluster: Cluster, may_listen: bool) -> Self {
        let not_before = match (cluster.hosting, cluster.node_rank) {
            _ if !may_listen => Deadline::Never,
            (Hosting::No, _) => Deadline::Never,
            (Hosting::IfAtMeetingPoint, Some(1..)) if cluster.meeting_points.len() == 1 => {
                Deadline::after(YIELD_TIME)
            }
            _ => Deadline::after(Duration::ZERO),
        };
        Self { cluster, not_before, trial: None }
    }

    pub fn has_caller(&self) -> bool {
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

    /// With its index.
    pub fn try_meeting_points(&mut self) -> Option<(TcpListener, usize)> {
        if !self.not_before.expired() {
            return None;
        }
        let [only] = &self.cluster.meeting_points[..] else {
            return first_free_meeting_point(&self.cluster, |_| true);
        };
        if self.was_called_by_launcher() || is_ours(only) {
            return self.trial.take().or_else(|| listen_at(only, &self.cluster).ok()).zip(Some(0));
        }
        if self.cluster.node_rank == Some(0) && self.trial.is_none() {
            self.trial = listen_at(only, &self.cluster).ok();
        }
        None
    }
}

fn first_free_meeting_point(
    cluster: &Cluster,
    is_fit: fn(&Address) -> bool,
) -> Option<(TcpListener, usize)> {
    let mut ours =
        cluster.meeting_points.iter().zip(0..).filter(|(it, _)| is_fit(it) && is_ours(it));
    ours.find_map(|(address, point)| Some((listen_at(address, cluster).ok()?, point)))
}

/// For a launcher that has come into an elastic job, by a connection from the address `own`. The
/// coordinator is waiting, so this looks up no name.
pub fn listen_anywhere(cluster: &Cluster, mut own: SocketAddr) -> Result<TcpListener> {
    if let Some((listener, _)) = first_free_meeting_point(cluster, is_exact) {
        return Ok(listener);
    }
    let usual = &cluster.meeting_points[0];
    own.set_ip(own.ip().to_canonical());
    // Or else other hosts may reach the coordinator's, which this one shares.
    let is_reachable = !own.ip().is_loopback() || is_loopback(&usual.host());
    let mut listen = |port| {
        own.set_port(port);
        match is_exact(usual) && is_reachable && cluster.local_addr.is_none() {
            true => tcp::listen(&own.into()),
            false => listen_everywhere(port),
        }
    };
    listen(usual.port()).or_else(|_| listen(0))
}
