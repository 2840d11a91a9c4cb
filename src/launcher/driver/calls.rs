//! Makes the agent's calls, each on a thread, since a name look-up cannot be interrupted.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::link::SERVICE;
use super::listening::{Unbound, explain_reach, listen_anywhere};
use crate::launcher::config::Cluster;
use crate::launcher::machines::agent::Failure;
use crate::launcher::machines::greeting::{Greeting, Purpose, Reply, Target, Welcome};
use crate::launcher::machines::timers::{handshake_time, interval_for};
use crate::launcher::mailbox::{Input, Mailbox};
use crate::net::stream::{self, Blocking};
use crate::net::{Address, Backoff, handshake, tcp};
use crate::sys::event::Event;
use crate::sys::sync::Mutex;
use crate::text::malformed;
use crate::{Deadline, Kind, Result, bail};

/// For a look-up, and for one try to join, so that a host that was still booting is soon tried again.
const JOINING_TIME: Duration = Duration::from_secs(5);
/// A founder waits for several of these.
const INVITATION_INTERVAL: Duration = Duration::from_millis(300);

/// What all calls of one identity share.
struct Caller {
    cluster: Cluster,
    /// `None` once it needs no meeting point. It is locked during look-ups, so nobody waits for it.
    unbound: Mutex<Option<Unbound>>,
    is_listening: Mutex<bool>,
}

pub struct Calls {
    caller: Arc<Caller>,
    /// Ends the calls that are being made.
    cancel: Option<Arc<Event>>,
}

impl Calls {
    pub fn new(cluster: Cluster, unbound: Option<Unbound>) -> Self {
        let (is_listening, unbound) = (Mutex::new(unbound.is_none()), Mutex::new(unbound));
        Self { caller: Arc::new(Caller { cluster, unbound, is_listening }), cancel: None }
    }

    /// `linked` is the other end of the agent's link.
    pub fn add(
        &mut self,
        greeting: Greeting,
        linked: SocketAddr,
        timeout: Duration,
        mailbox: &Mailbox,
    ) -> Result<()> {
        let points = &self.caller.cluster.meeting_points;
        let address = match greeting.call.target {
            Target::Link => linked.into(),
            Target::MeetingPoint(point) => points[point].clone(),
            // A zone is the number of an interface, which each host has its own of.
            Target::Voter(SocketAddr::V6(mut address)) if address.ip().is_unicast_link_local() => {
                let of_link = if let SocketAddr::V6(it) = linked { it.scope_id() } else { 0 };
                address.set_scope_id(points.iter().find_map(Address::zone).unwrap_or(of_link));
                SocketAddr::V6(address).into()
            }
            Target::Voter(address) => address.into(),
        };
        let cancel = self.cancel.take().map_or_else(|| Event::new().map(Arc::new), Ok)?;
        let (caller, cancel) = (self.caller.clone(), self.cancel.insert(cancel).clone());
        let call = Call { caller, address, greeting, timeout, cancel };
        mailbox.spawn("pcoord-call", move |mailbox| call.repeat(mailbox)).map(drop)
    }

    pub fn stop(&mut self) {
        self.cancel.take().inspect(|cancel| cancel.set());
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Call {
    caller: Arc<Caller>,
    address: Address,
    greeting: Greeting,
    timeout: Duration,
    cancel: Arc<Event>,
}

impl Call {
    fn repeat(&self, mailbox: &Mailbox) {
        let Greeting { identity, call, purpose, .. } = &self.greeting;
        let mut backoff = Backoff::default();
        loop {
            if self.takes_meeting_point(mailbox) {
                return;
            }
            let candidates = self.address.resolve(Deadline::after(JOINING_TIME));
            // A new try takes the place of the kernel's next, which comes ever later.
            let next_try = Deadline::after(match purpose {
                Purpose::Join => JOINING_TIME,
                Purpose::Invite => INVITATION_INTERVAL,
                Purpose::Reconnect | Purpose::Return(_) => interval_for(self.timeout),
            });
            let outcome = match candidates.and_then(|it| self.try_once(it, next_try)) {
                Ok((stream, Reply::Welcome(welcome))) => {
                    self.listen_if_needed(&stream, &welcome, mailbox);
                    Ok((stream, welcome))
                }
                Ok((_, Reply::Referral(referral))) => Err(Failure::Referred(referral)),
                Ok((_, Reply::LeftOut)) => Err(Failure::LeftOut),
                Err(error) => Err(match error.kind {
                    Kind::Closed if self.cancel.wait(Deadline::EXPIRED) => return,
                    Kind::Unreachable if tcp::is_refusal(&error) => {
                        Failure::NothingListens(error.to_string())
                    }
                    Kind::Unreachable | Kind::PeerLost | Kind::Timeout | Kind::Limit => {
                        Failure::Unanswered(error.to_string())
                    }
                    _ if *purpose != Purpose::Join && error.kind != Kind::Refused => {
                        Failure::Unanswered(error.to_string())
                    }
                    _ => Failure::Refused(error.to_string()),
                }),
            };
            let is_over = outcome.is_ok();
            mailbox.post(Input::Called(identity.clone(), *call, outcome));
            let pause = match purpose {
                Purpose::Invite => next_try,
                _ => next_try.min(Deadline::after(backoff.next_pause())),
            };
            if is_over || self.cancel.wait(pause) {
                return;
            }
        }
    }

    /// One call at a time looks, and holds up no other.
    fn takes_meeting_point(&self, mailbox: &Mailbox) -> bool {
        let Some(mut unbound) = self.caller.unbound.try_lock() else { return false };
        let Some((listener, point)) = unbound.as_mut().and_then(Unbound::try_meeting_points) else {
            return false;
        };
        *unbound = None;
        drop(unbound);
        let is_taken = self.listen(|| Some(listener), Some(point), mailbox);
        if is_taken {
            explain_reach(
                &self.caller.cluster.meeting_points[point],
                &self.caller.cluster,
                mailbox,
            );
        }
        is_taken
    }

    fn listen_if_needed(&self, stream: &TcpStream, welcome: &Welcome, mailbox: &Mailbox) {
        self.caller.unbound.try_lock().into_iter().for_each(|mut unbound| *unbound = None);
        if welcome.is_elastic {
            // A launcher that cannot listen is never a voter, and that is all.
            self.listen(
                || listen_anywhere(&self.caller.cluster, stream.local_addr().ok()?).ok(),
                None,
                mailbox,
            );
        }
    }

    /// False if the launcher has a listener already, or gets none.
    fn listen(
        &self,
        make: impl FnOnce() -> Option<TcpListener>,
        point: Option<usize>,
        mailbox: &Mailbox,
    ) -> bool {
        let mut is_listening = self.caller.is_listening.lock();
        let Some(listener) = (!*is_listening).then(make).flatten() else { return false };
        mailbox.post(Input::Listening(self.greeting.identity.clone(), listener, point));
        *is_listening = true;
        true
    }

    fn try_once(
        &self,
        candidates: Vec<SocketAddr>,
        deadline: Deadline,
    ) -> Result<(TcpStream, Reply)> {
        let cancel = Some(self.cancel.as_fd());
        let stream = tcp::connect_among(&self.address, candidates, deadline, cancel)?;
        if self
            .caller
            .unbound
            .try_lock()
            .is_some_and(|it| it.as_ref().is_some_and(Unbound::has_caller))
        {
            // That may be this very call, which nobody would answer.
            let _ = stream::send(&stream, &SERVICE.magic);
            bail!(Unreachable, "no call has been answered");
        }
        // The other end may have welcomed a try that we give up, and must then wait for the next.
        tcp::reset_when_closed(&stream, true);
        let greeting = serde_json::to_vec(&self.greeting).unwrap_or_default();
        let client =
            handshake::Client::new(&SERVICE, self.caller.cluster.token.clone(), &greeting)?;
        let deadline = Deadline::after(handshake_time(self.timeout));
        let answer = client.run(&Blocking { socket: stream.as_fd(), deadline, cancel })?;
        let reply = serde_json::from_slice(&answer)
            .map_err(|error| Kind::Protocol.error(malformed("welcome", &error)))?;
        tcp::reset_when_closed(&stream, !matches!(reply, Reply::Welcome(_)));
        Ok((stream, reply))
    }
}
