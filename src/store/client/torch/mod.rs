//! The back end for PyTorch's `TCPStore`.
//!
//! A connection can hold only one wait, so each call that overlaps another takes one of its own.

mod collective;
pub(crate) mod exchange;
mod keys;
pub(crate) mod round;

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;

use self::exchange::{Exchange, WORKER_COUNT};
use super::backend::{Backend, Call, GRACE, StoreOptions, unanswered};
use super::interrupt::{Caller, Interrupts};
use crate::error::Doing;
use crate::net::{Address, tcp};
use crate::store::limits::{Limits, check_sizes};
use crate::store::request::{Reply, Request};
use crate::store::wire::torch::Command;
use crate::sys::sync::Mutex;
use crate::{Deadline, Error, Kind, Result};

/// PyTorch's limits; its slash takes one byte of a key.
const MAX_KEY: usize = 8191;
const MAX_VALUE: usize = 8 << 20;
/// Leaves room for what a round puts after its name.
const MAX_ROUND_NAME: usize = MAX_KEY - 64;

/// What a request came to, with the connection still fit for use.
type Outcome = Result<Reply>;

fn slashed(key: &[u8]) -> Vec<u8> {
    [b"/", key].concat()
}

pub(super) struct Torch {
    address: Address,
    server: SocketAddr,
    rank: u32,
    world_size: u32,
    patience: Duration,
    local_ip: IpAddr,
    idle: Mutex<Vec<TcpStream>>,
    interrupts: Interrupts,
    /// Set when an arrival could not be taken back, after which the count of a round means nothing.
    out_of_step: OnceCell<Error>,
}

impl Torch {
    pub fn connect(address: Address, options: &StoreOptions, deadline: Deadline) -> Result<Self> {
        let patience = options.heartbeat_timeout.unwrap_or(Limits::default().heartbeat_timeout);
        let interrupts = Interrupts::default();
        let caller = &interrupts.begin(None)?;
        let socket = caller.reach(&address, "a PyTorch store", deadline, |socket| {
            Exchange { socket: &socket, caller, deadline, grace: GRACE }.greet().map(|()| socket)
        })?;
        if options.world_size > 0 {
            // A Python host waits for this count to reach the world size.
            Exchange { socket: &socket, caller, deadline, grace: GRACE }
                .ask_number(Command::Add { key: WORKER_COUNT, amount: 1 })
                .map_err(|error| error.context(format_args!("PyTorch's store at {address}")))?;
        }
        tcp::detect_dead_host(&socket, patience).doing("setting up a socket")?;
        let (local_ip, server) = tcp::ends(&socket)?;
        Ok(Self {
            address,
            server,
            rank: options.rank,
            world_size: options.world_size,
            patience,
            local_ip,
            idle: Mutex::new(vec![socket]),
            interrupts,
            out_of_step: OnceCell::new(),
        })
    }

    fn open(&self, caller: &Caller<'_>, deadline: Deadline, grace: Duration) -> Result<TcpStream> {
        let socket = caller.connect_again(self.server, deadline.at_least(grace), self.patience)?;
        Exchange { socket: &socket, caller, deadline, grace }.greet().map(|()| socket)
    }

    fn with_connection<T>(
        &self,
        caller: &Caller<'_>,
        deadline: Deadline,
        grace: Duration,
        talk: impl FnOnce(&Exchange<'_>) -> Result<T>,
    ) -> Result<T> {
        let idle = self.idle.lock().pop();
        let socket = idle.map_or_else(|| self.open(caller, deadline, grace), Ok);
        let outcome = socket.and_then(|socket| {
            let value = talk(&Exchange { socket: &socket, caller, deadline, grace })?;
            // After a shutdown, a host that lingers for its clients must see this one go.
            let mut idle = self.idle.lock();
            idle.extend((!self.interrupts.is_shut_down()).then_some(socket));
            Ok(value)
        });
        outcome.map_err(|error| match error.kind {
            Kind::Closed => error,
            _ => error.context(format_args!("PyTorch's store at {}", self.address)),
        })
    }

    /// The server refuses a request by closing the connection. If it is still there, say why.
    fn explain(&self, lost: Error, request: &Request<'_>, caller: &Caller<'_>) -> Error {
        let (kind, why) = match request {
            Request::Add { .. } => (Kind::Invalid, "its value is not a decimal integer"),
            Request::List { .. } | Request::DeletePrefix { .. } => {
                (Kind::Unsupported, "this server cannot list keys, which needs PyTorch 2.10")
            }
            Request::QueuePush { .. } | Request::QueuePop { .. } | Request::QueueLen { .. } => {
                (Kind::Unsupported, "this server has no queues, which need PyTorch 2.8 and libuv")
            }
            _ => return lost,
        };
        match self.open(caller, Deadline::after(GRACE), GRACE) {
            Ok(_) => kind.error(why),
            Err(_) => lost,
        }
    }
}

impl Backend for Arc<Torch> {
    fn call(&self, request: &Request<'_>, call: Call<'_>) -> Result<Reply> {
        let is_round = matches!(request, Request::Arrive { .. });
        check_sizes(request, if is_round { MAX_ROUND_NAME } else { MAX_KEY }, MAX_VALUE)?;
        crate::sys::allocate::check_room(3 * request.encoded_len())?;
        if let Request::Arrive { name, collective, data, .. } = *request {
            return self.arrive(name, collective, data, call);
        }
        let caller = &self.interrupts.begin(call.closed)?;
        match self.with_connection(caller, call.deadline, GRACE, |exchange| exchange.serve(request))
        {
            Err(lost) if lost.kind == Kind::PeerLost => Err(self.explain(lost, request, caller)),
            outcome => outcome.map_err(|error| unanswered(error, request))?,
        }
    }

    fn wake(&self) {
        self.interrupts.wake();
    }

    fn shutdown(&self) {
        self.interrupts.shut_down();
        self.idle.lock().clear();
    }

    fn local_ip(&self) -> IpAddr {
        self.local_ip
    }
}
