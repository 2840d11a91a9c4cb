//! A further call to a linked peer, which the node's thread makes without waiting.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use socket2::Socket;

use super::format::SERVICE;
use super::format::greeting::{Greeting, Purpose};
use super::node::Node;
use crate::error::{Doing, describe};
use crate::net::handshake::{Client, Step};
use crate::net::{stream, tcp};
use crate::{Result, bail};

/// After this a new call is quicker than TCP's next attempt.
const TIME_TO_CONNECT: Duration = Duration::from_secs(1);
/// For each step of a call, so this is the longest round trip over which a link can be resumed.
const TIME_TO_ANSWER: Duration = Duration::from_secs(4);

pub struct Redial {
    pub purpose: Purpose,
    socket: Socket,
    handshake: Client,
    pub is_connected: bool,
    output: Vec<u8>,
    input: Vec<u8>,
    /// Since its last step.
    waited: Duration,
}

impl Redial {
    pub fn start(node: &Node, address: SocketAddr, purpose: Purpose) -> Result<Self> {
        let handshake = Client::new(&SERVICE, node.token.clone(), &node.greeting(purpose))?;
        let socket = tcp::begin_connecting(address).doing("calling again")?;
        let (output, (is_connected, input, waited)) =
            (handshake.hello().into(), Default::default());
        Ok(Self { purpose, socket, handshake, is_connected, output, input, waited })
    }

    /// Goes as far as the socket allows. Returns the peer's answer, and reads nothing behind it.
    pub fn advance(&mut self) -> Result<Option<Greeting>> {
        let mut chunk = [0; 4096];
        loop {
            let missing = SERVICE.message_len(&self.input)? - self.input.len();
            let outcome = if !self.output.is_empty() {
                stream::send(&self.socket, &self.output).inspect(|&len| {
                    self.output.drain(..len);
                    self.is_connected = true;
                })
            } else if missing > 0 {
                let wanted = missing.min(chunk.len());
                stream::recv(&self.socket, &mut chunk[..wanted])
                    .inspect(|&len| self.input.extend_from_slice(&chunk[..len]))
            } else {
                match self.handshake.receive(&std::mem::take(&mut self.input))? {
                    Step::Send(proof) => self.output = proof,
                    Step::Done(answer) => return Greeting::parse(&answer).map(Some),
                }
                continue;
            };
            match outcome {
                Ok(0) => bail!(Unreachable, "the connection closed"),
                Ok(_) => self.waited = Duration::ZERO,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => bail!(Unreachable, "{}", describe(&cause)),
            }
        }
    }

    pub fn is_overdue_after(&mut self, more: Duration) -> bool {
        self.waited += more;
        self.waited > if self.is_connected { TIME_TO_ANSWER } else { TIME_TO_CONNECT }
    }

    /// For a call that goes on beside a newer one.
    pub fn is_hopeless_after(&mut self, more: Duration) -> bool {
        self.waited += more;
        self.waited > TIME_TO_ANSWER
    }

    pub fn is_picked_up(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    pub fn into_socket(self) -> OwnedFd {
        self.socket.into()
    }
}

impl AsFd for Redial {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
