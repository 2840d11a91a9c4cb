//! The leader's listener. It shakes hands with many callers at once, so strangers delay nobody.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::{Greeting, SERVICE};
use crate::launcher::authority::Ready;
use crate::launcher::ending::{Moment, now};
use crate::net::handshake::{self, ServerStep};
use crate::net::{Token, stream, tcp};
use crate::{Error, Kind, Result, text};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Beyond this the oldest is dropped; a real node calls again.
const MOST_CALLERS: usize = 256;
const PAUSE_WITHOUT_DESCRIPTORS: Duration = Duration::from_millis(100);

pub struct Door {
    listener: TcpListener,
    token: Option<Token>,
    callers: VecDeque<Caller>,
    shut_until: Option<Moment>,
}

pub struct Caller {
    stream: TcpStream,
    handshake: handshake::Server,
    message: Vec<u8>,
    expires: Moment,
}

impl Door {
    pub fn new(listener: TcpListener, token: Option<Token>) -> Self {
        Self { listener, token, callers: VecDeque::new(), shut_until: None }
    }

    /// The callers that have now proved the token and said who they are.
    pub fn greeted(&mut self, ready: &Ready) -> Vec<(Caller, Greeting)> {
        let now = now();
        let mut greeted = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            match if ready.contains(&caller.stream.as_raw_fd()) {
                caller.listen()
            } else {
                Ok(None)
            } {
                Ok(Some(greeting)) => greeted.push((caller, greeting)),
                Ok(None) if now < caller.expires => self.callers.push_back(caller),
                Ok(None) => {}
                Err(error) => caller.refuse(&error),
            }
        }
        self.shut_until.take_if(|until| *until <= now);
        if ready.contains(&self.listener.as_raw_fd()) {
            self.accept(now);
        }
        greeted
    }

    fn accept(&mut self, now: Moment) {
        // Bounded, so that those already in get to speak before they can be pushed out.
        for _ in 0..MOST_CALLERS / 4 {
            let stream = match tcp::accept(&self.listener) {
                Ok((stream, _)) => stream,
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::WouldBlock | ErrorKind::ConnectionAborted
                    ) =>
                {
                    return;
                }
                Err(_) => return self.shut_until = Some(now + PAUSE_WITHOUT_DESCRIPTORS),
            };
            if self.callers.len() == MOST_CALLERS {
                self.callers.pop_front();
            }
            let handshake = handshake::Server::new(&SERVICE, self.token.clone());
            self.callers.push_back(Caller {
                stream,
                handshake,
                message: Vec::new(),
                expires: now + HANDSHAKE_TIME,
            });
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        self.callers.front().map(|caller| caller.expires).into_iter().chain(self.shut_until).min()
    }

    pub fn sockets(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listener = self.shut_until.is_none().then(|| self.listener.as_fd());
        let callers = self.callers.iter().map(|caller| caller.stream.as_fd());
        callers.chain(listener).map(|fd| PollFd::new(fd, PollFlags::POLLIN))
    }
}

impl Caller {
    fn listen(&mut self) -> Result<Option<Greeting>> {
        let mut buffer = [0; 1024];
        loop {
            let missing = SERVICE.message_len(&self.message)? - self.message.len();
            if missing == 0 {
                match self.handshake.receive(&std::mem::take(&mut self.message))? {
                    ServerStep::Send(challenge) => self.say(&challenge),
                    ServerStep::Greeted { greeting, .. } => {
                        let malformed =
                            |error| Kind::Protocol.error(text::malformed("greeting", &error));
                        return serde_json::from_slice(&greeting).map(Some).map_err(malformed);
                    }
                }
                continue;
            }
            let room = missing.min(buffer.len());
            match stream::recv(&self.stream, &mut buffer[..room]) {
                Ok(len @ 1..) => self.message.extend_from_slice(&buffer[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ => return Err(Kind::PeerLost.error("the caller hung up")),
            }
        }
    }

    /// A new socket's buffer holds any handshake message, so this sends all of it or the caller is gone.
    fn say(&self, message: &[u8]) {
        let _ = stream::send(&self.stream, message);
    }

    pub fn refuse(self, why: &Error) {
        self.say(&SERVICE.refusal(why));
    }

    pub fn welcome(self, answer: &[u8]) -> TcpStream {
        self.say(&self.handshake.welcome(answer));
        self.stream
    }
}
