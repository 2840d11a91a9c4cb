//! The one thread that accepts simulators and shakes hands, for every channel in the process.
//! It lives while any channel listens, and carries no messages.

use std::collections::BTreeMap;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::greeting::{self, SERVICE};
use super::link::{Role, Session};
use super::lobby::Lobby;
use super::{shm, tcp};
use crate::error::Doing;
use crate::net::handshake::{Server, ServerStep};
use crate::net::{self, Spare, Token, local, stream};
use crate::sys::event::Event;
use crate::sys::global::PerProcess;
use crate::sys::sync::Mutex;
use crate::sys::thread::Thread;
use crate::{Deadline, Error, Kind, Result, bail, sys};

const TIME_FOR_A_HANDSHAKE: Duration = Duration::from_secs(30);
/// Beyond this many unfinished handshakes at one door, the oldest is dropped.
const MOST_VISITORS: usize = 32;
const LONGEST_GREETING: usize = 4096;
/// How often to look again while a visitor is silent, or accepting fails.
const CHORE_PERIOD_MS: u16 = 200;
const STOP_KEY: u64 = 0;

pub enum Listener {
    Local(UnixListener),
    Tcp(TcpListener),
}

pub struct Door {
    pub listener: Listener,
    pub lobby: Arc<Lobby>,
    pub token: Option<Token>,
    pub limit: usize,
}

/// Dropping it closes the listening socket at once.
pub struct OpenDoor {
    doorman: Arc<Doorman>,
    key: u64,
}

pub fn open(door: Door) -> Result<OpenDoor> {
    static CURRENT: PerProcess<Mutex<Weak<Doorman>>> = PerProcess::new();
    let doorman = {
        let mut current = CURRENT.get().lock();
        match current.upgrade() {
            Some(doorman) => doorman,
            None => Doorman::start().inspect(|doorman| *current = Arc::downgrade(doorman))?,
        }
    };
    let mut hall = doorman.hall.lock();
    let key = hall.register(door.listener.as_fd()).doing("registering a listener")?;
    hall.doors.insert(key, door);
    drop(hall);
    Ok(OpenDoor { doorman, key })
}

impl Drop for OpenDoor {
    fn drop(&mut self) {
        if self.doorman.is_in_this_process() {
            self.doorman.hall.lock().close(self.key);
        }
    }
}

struct Doorman {
    hall: Arc<Mutex<Hall>>,
    stop: Event,
    thread: Option<Thread>,
    pid: u32,
}

impl Doorman {
    fn start() -> Result<Arc<Self>> {
        let stop = Event::new()?;
        let create = || {
            let epoll =
                Epoll(sys::fd::above_stdio(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0)?);
            epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP_KEY))?;
            io::Result::Ok(Arc::new(epoll))
        };
        let epoll = create().doing("creating an epoll")?;
        let hall = Arc::new(Mutex::new(Hall {
            epoll: epoll.clone(),
            last_key: STOP_KEY,
            doors: BTreeMap::new(),
            visitors: BTreeMap::new(),
            jammed: Vec::new(),
            spare: Spare::new()?,
        }));
        let shared = hall.clone();
        let thread = sys::thread::spawn("pcoord-channel", move || attend(&epoll, &shared))?;
        Ok(Arc::new(Self { hall, stop, thread: Some(thread), pid: std::process::id() }))
    }

    /// A forked child has our memory and shares our epoll, but lacks our thread.
    fn is_in_this_process(&self) -> bool {
        self.pid == std::process::id()
    }
}

impl Drop for Doorman {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.is_in_this_process() {
            return std::mem::forget(thread);
        }
        self.stop.set();
        thread.into_iter().for_each(Thread::join);
    }
}

fn attend(epoll: &Epoll, hall: &Mutex<Hall>) {
    let mut events = [EpollEvent::empty(); 64];
    let mut timeout = EpollTimeout::NONE;
    loop {
        let count = epoll.wait(&mut events, timeout).unwrap_or(0);
        let mut hall = hall.lock();
        for event in &events[..count] {
            match event.data() {
                STOP_KEY => return,
                key if hall.doors.contains_key(&key) => hall.accept(key),
                key => hall.hear(key),
            }
        }
        timeout = if hall.do_chores() { CHORE_PERIOD_MS.into() } else { EpollTimeout::NONE };
    }
}

/// Keys only grow, so an event for something that has gone finds nothing.
struct Hall {
    epoll: Arc<Epoll>,
    last_key: u64,
    doors: BTreeMap<u64, Door>,
    visitors: BTreeMap<u64, Visitor>,
    /// Doors where accepting failed.
    jammed: Vec<u64>,
    spare: Spare,
}

impl Hall {
    fn register(&mut self, fd: BorrowedFd<'_>) -> io::Result<u64> {
        self.last_key += 1;
        let edges = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        self.epoll.add(fd, EpollEvent::new(edges, self.last_key))?;
        Ok(self.last_key)
    }

    fn close(&mut self, key: u64) {
        if let Some(door) = self.doors.remove(&key) {
            let _ = self.epoll.delete(door.listener.as_fd());
            // Frees the port even while a child that is being spawned holds a copy of the socket.
            let _ =
                socket2::SockRef::from(&door.listener.as_fd()).shutdown(std::net::Shutdown::Both);
        }
        self.visitors.retain(|_, visitor| visitor.door != key);
    }

    fn accept(&mut self, key: u64) {
        self.spare.restore();
        while let Some(door) = self.doors.get(&key) {
            let accepted = match door.listener.accept() {
                Err(cause) if Spare::is_needed_after(&cause) => {
                    let why = Error::system("the trainer cannot accept a simulator", cause);
                    match self.spare.turn_away(&door.listener, &SERVICE.refusal(&why)) {
                        Ok(()) => {
                            door.lobby.turn_away(why);
                            continue;
                        }
                        Err(cause) => Err(cause),
                    }
                }
                accepted => accepted,
            };
            let stream = match accepted {
                Ok(stream) => stream,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(cause) => {
                    door.lobby.turn_away(Error::system("accepting a simulator", cause));
                    self.jammed.retain(|other| *other != key);
                    return self.jammed.push(key);
                }
            };
            let handshake = Server::new(&SERVICE, door.token.clone());
            let Ok(visitor_key) = self.register(stream.as_fd()) else { continue };
            let expiry = Deadline::after(TIME_FOR_A_HANDSHAKE);
            let visitor = Visitor { door: key, stream, handshake, input: Vec::new(), expiry };
            self.visitors.insert(visitor_key, visitor);
            self.hear(visitor_key);
            let newest_first = self.visitors.iter().rev().filter(|(_, other)| other.door == key);
            if let Some(oldest) = newest_first.map(|(key, _)| *key).nth(MOST_VISITORS) {
                self.visitors.remove(&oldest);
            }
        }
    }

    fn hear(&mut self, key: u64) {
        let Some(visitor) = self.visitors.get_mut(&key) else { return };
        let Some(greeted) = visitor.listen().transpose() else { return };
        let Some(visitor) = self.visitors.remove(&key) else { return };
        let _ = self.epoll.delete(visitor.stream.as_fd());
        let Some(door) = self.doors.get(&visitor.door) else { return };
        let Err(why) = greeted.and_then(|greeting| visitor.admit(door, &greeting)) else { return };
        let refusal = SERVICE.refusal(&why);
        if !matches!(why.kind, Kind::PeerLost | Kind::AddressInUse) {
            door.lobby
                .turn_away(why.context(format_args!("{} was refused", visitor.stream.origin())));
        }
        // Last, so that the trainer knows of the refusal by the time that the simulator does.
        let _ = visitor.say(&refusal);
    }

    /// True if there will be more.
    fn do_chores(&mut self) -> bool {
        self.visitors.retain(|_, visitor| !visitor.expiry.expired());
        for key in std::mem::take(&mut self.jammed) {
            self.accept(key);
        }
        !self.visitors.is_empty() || !self.jammed.is_empty()
    }
}

/// A connection that has not finished its handshake.
struct Visitor {
    door: u64,
    stream: Stream,
    handshake: Server,
    input: Vec<u8>,
    expiry: Deadline,
}

impl Visitor {
    /// Takes the handshake as far as it goes without waiting. Returns the greeting at its end.
    fn listen(&mut self) -> Result<Option<Vec<u8>>> {
        if let Stream::Local(stream) = &self.stream {
            shm::check_user(stream)?;
        }
        loop {
            let (held, needed) = (self.input.len(), SERVICE.message_len(&self.input)?);
            if held == needed {
                match self.handshake.receive(&std::mem::take(&mut self.input))? {
                    ServerStep::Send(message) => self.say(&message)?,
                    ServerStep::Greeted { greeting, .. } => return Ok(Some(greeting)),
                }
                continue;
            }
            if needed > LONGEST_GREETING {
                bail!(Protocol, "the greeting has {needed} bytes; the limit is {LONGEST_GREETING}");
            }
            let mut chunk = [0; LONGEST_GREETING];
            match stream::recv(self.stream.as_fd(), &mut chunk[..needed - held]) {
                Ok(received @ 1..) => self.input.extend_from_slice(&chunk[..received]),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                _ => bail!(PeerLost, "the connection closed"),
            }
        }
    }

    /// A handshake message always fits in an empty socket.
    fn say(&self, message: &[u8]) -> Result<()> {
        if stream::send(self.stream.as_fd(), message).ok() != Some(message.len()) {
            bail!(PeerLost, "the connection closed");
        }
        Ok(())
    }

    fn admit(&self, door: &Door, greeting: &[u8]) -> Result<()> {
        let limit = greeting::agree(greeting, door.token.is_some(), door.limit)?;
        let welcome = self.handshake.welcome(&greeting::answer(limit));
        let socket = self.stream.as_fd().try_clone_to_owned().and_then(sys::fd::own_socket);
        let socket = socket.doing("keeping a connection")?;
        let welcome_in = || -> Result<Session> {
            let Stream::Local(stream) = &self.stream else {
                let session = tcp::session(socket.into(), limit, self.stream.origin())?;
                return self.say(&welcome).map(|()| session);
            };
            let (peer, region) = (self.stream.origin(), shm::create_region(limit)?);
            let session = shm::session(socket, &region, Role::Trainer, limit, peer)?;
            self.say(&welcome)?;
            local::send_with_fds(stream, &[0], &[region.as_fd()]).doing("passing shared memory")?;
            Ok(session)
        };
        door.lobby.admit(welcome_in)
    }
}

enum Stream {
    Local(UnixStream),
    Tcp(TcpStream, std::net::SocketAddr),
}

impl Stream {
    fn origin(&self) -> String {
        match self {
            Self::Local(stream) => {
                format!("pid {}", local::peer(stream).map_or(0, |peer| peer.pid))
            }
            Self::Tcp(_, peer) => peer.to_string(),
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(stream) => stream.as_fd(),
            Self::Tcp(stream, _) => stream.as_fd(),
        }
    }
}

impl Listener {
    fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Local(listener) => local::accept(listener).map(Stream::Local),
            Self::Tcp(listener) => net::tcp::accept(listener).map(|(s, peer)| Stream::Tcp(s, peer)),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}
