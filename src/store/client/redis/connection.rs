//! One connection to Redis.
//!
//! The `redis` crate writes the commands and parses the replies. The socket is ours, because the
//! crate's own can neither keep to a deadline nor be woken by a shutdown.

use std::io;
use std::net::TcpStream;
use std::time::Duration;

use redis::{Cmd, Parser, ServerError, Value};

use super::url::Url;
use crate::store::client::backend::GRACE;
use crate::store::client::interrupt::Caller;
use crate::sys::allocate;
use crate::text::printable;
use crate::{Deadline, Error, Kind, Result, bail};

const SEND_SLICE: usize = 1 << 20;

/// How long to wait for each piece of an exchange.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub caller: &'a Caller<'a>,
    pub deadline: Deadline,
    /// A connection that is silent for this long is given up, even if there is time left.
    pub stall: Duration,
}

impl Terms<'_> {
    /// Bytes that are flowing may take a call past its deadline.
    pub fn limit(&self) -> Deadline {
        self.deadline.at_least(GRACE).min(Deadline::after(self.stall))
    }
}

/// Keeps the reason for a failed read, which the parser would blur.
struct Source<'a, F> {
    socket: &'a TcpStream,
    caller: &'a Caller<'a>,
    limit: F,
    received: usize,
    failure: Option<Error>,
}

impl<F: Fn() -> Deadline> io::Read for Source<'_, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let received = self.caller.recv_some(self.socket, into, (self.limit)()).and_then(|len| {
            let before = self.received.next_power_of_two();
            self.received += len;
            // The parser's buffer doubles, and the value is copied out of it.
            let to_come = if self.received > before { 4 * self.received } else { 0 };
            allocate::check_room(to_come).map(|()| len)
        });
        received.map_err(|error| {
            self.failure = Some(error);
            io::ErrorKind::TimedOut.into()
        })
    }
}

pub struct Connection {
    pub socket: TcpStream,
    parser: Parser,
}

const ANSWERED: &str = "it answered: ";

/// `Unreachable` stands for a state that passes, such as loading or a fail-over. In these, and when
/// it is full, Redis stops a script at its first write, so none of the request has been applied.
pub fn refusal(error: &ServerError) -> Error {
    let whole = printable(format!("{} {}", error.code(), error.details().unwrap_or_default()));
    // Before version 7, the error of a script's command comes inside one of the script's own.
    let inner = whole.strip_prefix("ERR Error running script").and_then(|it| it.split_once(": -"));
    let text = inner.map_or(&*whole, |(_, inner)| inner);
    let has = |part| text.contains(part);
    let kind = match text.split(' ').next().unwrap_or_default() {
        "LOADING" | "BUSY" | "TRYAGAIN" | "MASTERDOWN" | "READONLY" | "NOREPLICAS" | "MISCONF"
        | "NOSCRIPT" => Kind::Unreachable,
        _ if has("max number of clients") => Kind::Unreachable,
        _ if has("NOAUTH") || has("unauthenticated") => {
            return Kind::Refused.error("it needs a password: write redis://:PASSWORD@HOST");
        }
        "MOVED" | "ASK" | "CLUSTERDOWN" => {
            return Kind::Unsupported.error("it is a Redis Cluster; pcoord needs a single server");
        }
        "NOPERM" if has("channel") => {
            return Kind::Refused.error(format!("{ANSWERED}{text}; the user needs &pcoord:*"));
        }
        "OOM" => Kind::Limit,
        _ => Kind::Refused,
    };
    kind.error(format!("{ANSWERED}{text}"))
}

/// Whether the error quotes a [`refusal`], so that Redis was within reach.
pub fn is_refusal(error: &Error) -> bool {
    error.message.contains(ANSWERED)
}

/// Whether it is Redis that is out of memory, and not this process.
pub fn is_full(error: &Error) -> bool {
    error.kind == Kind::Limit && is_refusal(error)
}

impl Connection {
    pub fn log_in(socket: TcpStream, url: &Url, terms: Terms<'_>) -> Result<Self> {
        let mut connection = Self { socket, parser: Parser::new() };
        if let Some(password) = &url.password {
            connection.send(redis::cmd("AUTH").arg(&url.user).arg(password), terms)?;
            // The server's own words may repeat the arguments.
            match connection.receive(terms.caller, || terms.limit())? {
                Value::Okay => {}
                Value::ServerError(error) if refusal(&error).kind == Kind::Unreachable => {
                    bail!(Unreachable, "it is not taking clients")
                }
                Value::ServerError(_) => bail!(Refused, "it did not accept the user or password"),
                _ => bail!(Protocol, "it does not answer as Redis does"),
            }
        }
        if url.database != 0 {
            connection.ask(redis::cmd("SELECT").arg(url.database), terms)?;
        }
        Ok(connection)
    }

    pub fn send(&self, command: &Cmd, terms: Terms<'_>) -> Result<()> {
        let bytes = command.get_packed_command();
        bytes
            .chunks(SEND_SLICE)
            .try_for_each(|slice| terms.caller.send_all(&self.socket, slice, terms.limit()))
    }

    /// After a `Timeout` it can be called again, and goes on where it was.
    pub fn receive(&mut self, caller: &Caller<'_>, limit: impl Fn() -> Deadline) -> Result<Value> {
        let mut source = Source { socket: &self.socket, caller, limit, received: 0, failure: None };
        let parsed = self.parser.parse_value(&mut source);
        let not_redis = || Kind::Protocol.error("it does not answer as Redis does");
        parsed.map_err(|_| source.failure.unwrap_or_else(not_redis))
    }

    pub fn ask(&mut self, command: &Cmd, terms: Terms<'_>) -> Result<Value> {
        self.send(command, terms)?;
        match self.receive(terms.caller, || terms.limit())? {
            Value::ServerError(error) => Err(refusal(&error)),
            value => Ok(value),
        }
    }
}
