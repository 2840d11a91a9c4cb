//! The local socket on which this node's ranks put their questions to the agent.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::job::agent::SERVICE;
use crate::launcher::layout::MOST_RANKS_ON_A_NODE;
use crate::launcher::machines::agent::{CallId, Event};
use crate::net::{self, Acceptor, Arrival, Caller, Terms, Token, local};
use crate::store::limits::MAX_REASON;
use crate::text::malformed;
use crate::{Deadline, Kind, Result};

pub struct Askers {
    pub socket: String,
    acceptor: Acceptor,
    /// Those that wait for an answer.
    callers: HashMap<CallId, Box<Caller>>,
    last_id: CallId,
}

impl Askers {
    pub fn listen(token: Token) -> Result<Self> {
        let (socket, mut acceptor) =
            (format!("pcoord/agent/{}", net::random_hex()?), Acceptor::new()?);
        let terms = Terms {
            service: &SERVICE,
            token: Some(token),
            // An abort's message, with every byte escaped.
            largest_message: 8 * MAX_REASON,
            most_pending: 2 * MOST_RANKS_ON_A_NODE as usize,
            // A rank may be suspended in the middle of it.
            handshake_time: Duration::from_secs(30 * 24 * 3600),
            failure: "the launcher cannot accept a rank's question".to_owned(),
        };
        acceptor.add(local::listen(&socket)?, terms, ())?;
        Ok(Self { socket, acceptor, callers: HashMap::new(), last_id: 0 })
    }

    pub fn next_timer(&self) -> Deadline {
        self.acceptor.next_timer()
    }

    pub fn advance(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for ((), arrival) in self.acceptor.advance() {
            let Arrival::Caller(caller, greeting) = arrival else { continue };
            let read = |bytes: Vec<u8>| {
                serde_json::from_slice(&bytes)
                    .map_err(|it| Kind::Protocol.error(malformed("question", &it)))
            };
            match greeting.and_then(read) {
                Ok((asker, question)) => {
                    self.last_id += 1;
                    self.callers.insert(self.last_id, caller);
                    events.push(Event::Asked(self.last_id, asker, question));
                }
                Err(why) => caller.refuse(&why),
            }
        }
        events
    }

    pub fn take(&mut self, call: CallId) -> Option<Box<Caller>> {
        self.callers.remove(&call)
    }
}

/// Readable when there is work for `advance`.
impl AsFd for Askers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.acceptor.as_fd()
    }
}
