//! The one thread that accepts simulators and shakes hands, for every channel in the process.
//! It lives while any channel listens, and carries no messages.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::poll::PollFlags;

use super::admission::Admission;
use super::greeting::{self, SERVICE};
use super::link::Role;
use super::{shm, tcp};
use crate::error::Doing;
use crate::net::{Acceptor, Arrival, Caller, Listener, Origin, Terms, Token, local, stream};
use crate::sys::event::Event;
use crate::sys::global::PerProcess;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::{Deadline, Kind, Result, sys};

/// The channel behind a listener.
#[derive(Clone)]
struct Target {
    admission: Arc<Admission>,
    limit: usize,
}

/// Dropping it closes the listening socket at once.
struct Serving {
    thread: Arc<AcceptThread>,
    key: usize,
}

pub fn serve(
    listener: Listener,
    token: Option<Token>,
    admission: Arc<Admission>,
    limit: usize,
) -> Result<Box<dyn Send>> {
    let terms = Terms {
        service: &SERVICE,
        token,
        largest_message: 4096,
        most_pending: 32,
        handshake_time: Duration::from_secs(30),
        failure: "the trainer cannot accept a simulator".to_owned(),
    };
    let thread = AcceptThread::shared()?;
    let key = thread.shared.acceptor.lock().add(listener, terms, Target { admission, limit })?;
    Ok(Box::new(Serving { thread, key }))
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.thread.shared.acceptor.lock().remove(self.key);
    }
}

struct AcceptThread {
    shared: Arc<Shared>,
    thread: Option<Thread>,
}

struct Shared {
    acceptor: Mutex<Acceptor<Target>>,
    /// A copy of the acceptor's descriptor, to sleep on with no lock held.
    readiness: OwnedFd,
    stop: Event,
}

impl AcceptThread {
    fn shared() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<AcceptThread>>> = PerProcess::new();
        let mut current = CURRENT.get().lock();
        if let Some(running) = current.upgrade() {
            return Ok(running);
        }
        let acceptor = Acceptor::new()?;
        let readiness = acceptor.as_fd().try_clone_to_owned().doing("copying an epoll")?;
        let shared = Arc::new(Shared { acceptor: acceptor.into(), readiness, stop: Event::new()? });
        let theirs = shared.clone();
        let thread = Some(sys::thread::spawn("pcoord-channel", move || theirs.run())?);
        let running = Arc::new(Self { shared, thread });
        *current = Arc::downgrade(&running);
        Ok(running)
    }
}

impl Drop for AcceptThread {
    fn drop(&mut self) {
        self.shared.stop.set();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

impl Shared {
    fn run(&self) {
        let (mut timer, stop) = (Deadline::Never, Some(self.stop.as_fd()));
        while !stream::wait_ready(&self.readiness, PollFlags::POLLIN, timer, stop)
            .is_err_and(|cause| cause.raw_os_error() == Some(libc::ECANCELED))
        {
            // Held throughout, so that no caller outlives its channel.
            let mut acceptor = self.acceptor.lock();
            acceptor.advance().into_iter().for_each(|(target, arrival)| target.meet(arrival));
            timer = acceptor.next_timer();
        }
    }
}

impl Target {
    fn meet(&self, arrival: Arrival) {
        let (caller, greeting) = match arrival {
            Arrival::Caller(caller, greeting) => (caller, greeting),
            Arrival::Failure(why) => return self.admission.turn_away(why),
        };
        let Err(why) = greeting.and_then(|greeting| self.admit(&caller, &greeting)) else { return };
        if !matches!(why.kind, Kind::PeerLost | Kind::AddressInUse) {
            self.admission
                .turn_away(why.clone().context(format_args!("{} was refused", caller.origin)));
        }
        // Last, so that the trainer knows of the refusal by the time that the simulator does.
        caller.refuse(&why);
    }

    fn admit(&self, caller: &Caller, greeting: &[u8]) -> Result<()> {
        let limit = greeting::agree(greeting, &caller.handshake, self.limit)?;
        let (answer, peer) = (greeting::answer(limit), caller.origin.to_string());
        let socket = caller.socket.try_clone().and_then(sys::fd::own_socket);
        let socket = socket.doing("keeping a connection")?;
        self.admission.admit(|| {
            if let Origin::Tcp(_) = caller.origin {
                let session = tcp::session(socket.into(), limit, peer);
                return caller.welcome(&answer).map(|()| session);
            }
            let region = shm::create_region(limit)?;
            let session = shm::session(socket, &region, Role::Trainer, limit, peer)?;
            caller.welcome(&answer)?;
            local::send_with_fds(&caller.socket, &[0], &[region.as_fd()])
                .doing("passing shared memory")?;
            Ok(session)
        })
    }
}
