//! The back end for CuPy's `TCPStore`, which has set, a get that does not wait, and one barrier.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use once_cell::sync::OnceCell;

use super::backend::{Backend, Call, GRACE, StoreOptions, unanswered};
use super::interrupt::{Caller, Interrupts};
use crate::net::{Address, Backoff, tcp};
use crate::store::describe::keys_text;
use crate::store::limits::{Limits, within};
use crate::store::request::{Collective, Reply, Request};
use crate::store::wire::cupy::{self, BYTES_TAG, FRAME_LEN, Frame, MAX_PAYLOAD};
use crate::store::wording::timed_out;
use crate::text::printable;
use crate::{Deadline, Error, Kind, Result, bail};

/// A zero byte and a tag share the payload with the key and the value.
const MAX_PAIR: usize = MAX_PAYLOAD - 2;

pub(super) struct Cupy {
    address: Address,
    server: SocketAddr,
    patience: Duration,
    local_ip: IpAddr,
    interrupts: Interrupts,
    /// Set when a barrier was given up, since the server still counts the arrival.
    out_of_step: OnceCell<Error>,
}

pub(crate) fn exchange(
    caller: &Caller<'_>,
    socket: &TcpStream,
    request: &Frame,
    deadline: Deadline,
) -> Result<Frame> {
    let limit = deadline.at_least(GRACE);
    caller.send_all(socket, &request.0, limit)?;
    let mut reply = Frame([0; FRAME_LEN]);
    caller.recv_exact(socket, &mut reply.0, limit)?;
    match reply.code() {
        Some(cupy::OK) => Ok(reply),
        // Python shows a missing key in quotes.
        Some(cupy::FAILED) if matches!(reply.payload(), [b'\'' | b'"', ..]) => Ok(reply),
        Some(cupy::FAILED) => bail!(Refused, "it answered: {}", printable(reply.payload())),
        _ => bail!(Protocol, "its reply is not in CuPy's protocol"),
    }
}

fn check_pair(key: &[u8], value: &[u8]) -> Result<()> {
    if !key.is_ascii() || key.contains(&0) {
        bail!(Invalid, "CuPy's store takes only ASCII keys with no zero byte");
    }
    within("the key with its value", key.len() + value.len(), MAX_PAIR)
}

impl Cupy {
    pub fn connect(address: Address, options: &StoreOptions, deadline: Deadline) -> Result<Self> {
        let interrupts = Interrupts::default();
        let caller = &interrupts.begin(None)?;
        let (local_ip, server) = caller.reach(&address, "a CuPy store", deadline, |socket| {
            let ends = tcp::ends(&socket);
            exchange(caller, &socket, &Frame::new(cupy::GET, b"pcoord/probe"), deadline)?;
            ends
        })?;
        Ok(Self {
            address,
            server,
            patience: options.heartbeat_timeout.unwrap_or(Limits::default().heartbeat_timeout),
            local_ip,
            interrupts,
            out_of_step: OnceCell::new(),
        })
    }

    fn ask(&self, caller: &Caller<'_>, request: &Frame, deadline: Deadline) -> Result<Frame> {
        caller
            .connect_again(self.server, deadline, self.patience)
            .and_then(|socket| exchange(caller, &socket, request, deadline))
            .map_err(|error| match error.kind {
                Kind::Closed => error,
                _ => error.context(format_args!("CuPy's store at {}", self.address)),
            })
    }

    fn read(&self, caller: &Caller<'_>, key: &[u8], deadline: Deadline) -> Result<Option<Bytes>> {
        check_pair(key, b"")?;
        let reply = self.ask(caller, &Frame::new(cupy::GET, key), deadline)?;
        let found = reply.code() == Some(cupy::OK);
        found.then(|| Ok(cupy::untagged(reply.payload())?.bytes)).transpose()
    }

    /// The protocol has no wait, so this asks again and again. Returns the last value to come.
    fn poll(
        &self,
        caller: &Caller<'_>,
        request: &Request<'_>,
        keys: &[&[u8]],
        deadline: Deadline,
    ) -> Result<Bytes> {
        let (mut missing, mut last) = (keys.to_vec(), Bytes::new());
        let mut backoff = Backoff::default();
        loop {
            for key in std::mem::take(&mut missing) {
                match self.read(caller, key, deadline).map_err(|why| unanswered(why, request))? {
                    Some(value) => last = value,
                    None => missing.push(key),
                }
            }
            if missing.is_empty() {
                return Ok(last);
            }
            if !caller.pause(&mut backoff, deadline)? {
                return Err(timed_out(keys_text(missing.iter())));
            }
        }
    }

    fn barrier(&self, caller: &Caller<'_>, deadline: Deadline) -> Result<()> {
        if let Some(error) = self.out_of_step.get() {
            return Err(error.clone());
        }
        let outcome = self.ask(caller, &Frame::new(cupy::BARRIER, b""), deadline).map(drop);
        outcome.map_err(|error| {
            if !matches!(error.kind, Kind::Timeout | Kind::Closed) {
                return error;
            }
            let lasting = self.out_of_step.get_or_init(|| {
                Kind::PeerLost.error(
                    "a barrier was given up before all ranks came; CuPy's store can neither \
                     say which are absent nor withdraw an arrival",
                )
            });
            if error.kind == Kind::Closed { error } else { lasting.clone() }
        })
    }
}

impl Backend for Cupy {
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        let (caller, deadline) = (&self.interrupts.begin(call.closed)?, call.deadline);
        match *request {
            Request::Set { key, value } => {
                check_pair(key, value)?;
                let request = Frame::new(cupy::SET, &[key, &[0, BYTES_TAG], value].concat());
                self.ask(caller, &request, deadline).map(|_| Reply::Done)
            }
            Request::Get { key } => self.poll(caller, request, &[key], deadline).map(Reply::Value),
            Request::Wait { ref keys } => {
                self.poll(caller, request, keys, deadline).map(|_| Reply::Done)
            }
            Request::MultiGet { ref keys } => {
                let values = keys.iter().map(|key| self.read(caller, key, deadline));
                values.collect::<Result<_>>().map(Reply::Values)
            }
            Request::Arrive { collective: Collective::Barrier, .. } => {
                self.barrier(caller, deadline).map(|()| Reply::Done)
            }
            Request::Watch { .. } => bail!(Unsupported, "CuPy's protocol cannot watch keys"),
            _ => bail!(Unsupported, "CuPy's store can only set, get and hold a barrier"),
        }
    }

    fn wake(&self) {
        self.interrupts.wake();
    }

    fn shutdown(&self) {
        self.interrupts.shut_down();
    }

    fn local_ip(&self) -> IpAddr {
        self.local_ip
    }
}
