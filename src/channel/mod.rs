//! A trainer and a simulator in lock step.
//!
//! `state` holds the rules, which are the same for every transport; a transport is a `link::ChannelLink`.
//! Calls do their own I/O. A library thread only lets simulators in, so that `connect` succeeds
//! while the trainer is busy.

mod accept;
mod admission;
mod dial;
pub(crate) mod endpoint;
pub(crate) mod greeting;
pub(crate) mod link;
pub mod shm;
mod state;
pub mod tcp;
#[cfg(feature = "unity")]
pub mod unity;
mod wait;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use self::admission::Admission;
use self::endpoint::Endpoint;
pub use self::link::Message;
use self::link::Role;
use self::state::State;
use self::wait::Goal;
pub use self::wait::{PollHook, wait_ready};
use crate::net::Token;
use crate::process::ExitWatch;
use crate::sys::clock::Instant;
use crate::sys::fork::ProcessLocal;
use crate::sys::sync::{Mutex, QuickMutex};
use crate::{Deadline, Error, Kind, Result, bail};

/// Where Unity's editor looks for a trainer.
const EDITOR_PORT: u16 = 5004;
pub const DEFAULT_MAX_MESSAGE: usize = 64 << 20;
pub const LARGEST_MAX_MESSAGE: usize = 16 << 30;
/// A simulator that was just killed may hold the channel for a moment longer.
const PATIENCE_WITH_AN_OCCUPANT: Duration = Duration::from_millis(500);
const PATIENCE_WITH_A_SILENT_HOST: Duration = Duration::from_secs(60);
/// How long a goodbye may wait for a peer that is not reading.
const GOODBYE_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Options {
    pub token: Option<Token>,
    /// `None` is the default for a listener, and the listener's limit for a simulator.
    pub max_message: Option<usize>,
    pub worker_id: u32,
    pub poll: Option<PollHook>,
}

impl Options {
    fn check(&self) -> Result<()> {
        match self.max_message {
            Some(limit) if limit > LARGEST_MAX_MESSAGE => {
                bail!(Limit, "max_message is {limit} bytes; the limit is {LARGEST_MAX_MESSAGE}")
            }
            _ => Ok(()),
        }
    }
}

/// One end of a channel. Where a call returns `None`, the peer has said goodbye.
pub struct Channel {
    address: String,
    /// What to try when no simulator connects.
    advice: Option<String>,
    /// A fork shares the memory, so whatever it did would upset its parent's session.
    end: ProcessLocal<End>,
}

struct End {
    state: QuickMutex<State>,
    admission: Arc<Admission>,
    /// Dropping it closes the listening socket.
    listener: Mutex<Option<Box<dyn Send>>>,
    poll: Option<PollHook>,
    /// Two threads asleep on one socket would steal each other's wake-ups.
    in_call: AtomicBool,
}

impl Channel {
    pub fn listen(address: &str, options: Options) -> Result<Self> {
        options.check()?;
        let admission = Arc::new(Admission::new()?);
        let endpoint = Endpoint::parse(address)?;
        let (address, listener) = endpoint.listen(&options, &admission)?;
        let state = State::new(Role::Trainer, admission);
        Ok(Self { advice: endpoint.advice(), ..Self::new(address, state, Some(listener), options) })
    }

    pub fn connect(address: &str, options: Options, deadline: Deadline) -> Result<Self> {
        options.check()?;
        let endpoint = Endpoint::parse(address)?.for_worker(options.worker_id)?;
        let (address, admission) = (endpoint.to_string(), Arc::new(Admission::new()?));
        let session = dial::dial(endpoint, &options, deadline).map_err(|e| e.context(&address))?;
        let mut state = State::new(Role::Simulator, admission);
        state.begin(session);
        Ok(Self::new(address, state, None, options))
    }

    fn new(address: String, state: State, listener: Option<Box<dyn Send>>, given: Options) -> Self {
        let (admission, listener) = (state.admission.clone(), listener.into());
        let end = End {
            state: state.into(),
            admission,
            listener,
            poll: given.poll,
            in_call: false.into(),
        };
        Self { address, advice: None, end: ProcessLocal::new(end) }
    }

    /// False in a fork of the process that made it.
    pub fn is_here(&self) -> bool {
        self.end.is_here()
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn watch(&self, process: ExitWatch) -> Result<()> {
        let named = |error: Error| error.context(&self.address);
        let end = self.end.get().map_err(named)?;
        end.state.lock().watch(process.clone()).map_err(named)?;
        let admission = Arc::downgrade(&end.admission);
        process.on_exit(move |_| admission.upgrade().map_or((), |admission| admission.wake.set()));
        Ok(())
    }

    /// Where to write a message of up to `len` bytes, which `send` then does not copy.
    pub fn reserve(&self, len: usize) -> Result<Option<*mut u8>> {
        self.call(|call| call.end.state.lock().reserve(len))
    }

    pub fn send(&self, data: &[u8], timeout: Option<Duration>) -> Result<Option<()>> {
        self.call(|call| call.send(data, timeout))
    }

    pub fn recv(&self, timeout: Option<Duration>) -> Result<Option<Message>> {
        self.call(|call| call.recv(timeout))
    }

    pub fn exchange(&self, data: &[u8], timeout: Option<Duration>) -> Result<Option<Message>> {
        self.call(|call| {
            // Waiting for the answer also sends whatever did not fit in the socket.
            let sent = call.end.state.lock().send(data)?;
            sent.map_or(Ok(None), |()| call.recv(timeout))
        })
    }

    /// Says goodbye, and stops listening. A received message stays readable.
    pub fn shutdown(&self) -> Result<()> {
        self.end.get().map(End::shutdown)
    }

    #[inline]
    fn call<T>(&self, body: impl FnOnce(&Call<'_>) -> Result<T>) -> Result<T> {
        self.enter().and_then(|call| body(&call)).map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        match self.advice.as_ref().filter(|_| error.kind == Kind::Unreachable) {
            Some(advice) => error.kind.error(format!("{error}; {advice}")),
            None => error,
        }
        .context(&self.address)
    }

    #[inline]
    fn enter(&self) -> Result<Call<'_>> {
        let end = self.end.get()?;
        if end.in_call.swap(true, Ordering::Acquire) {
            bail!(Invalid, "the channel is in another call; it takes one at a time");
        }
        Ok(Call { end })
    }
}

impl End {
    fn shutdown(&self) {
        // The goodbyes are sent with no lock held.
        let mut state = self.state.lock();
        let mut sessions = Vec::from_iter(state.session.take());
        state.closed = true;
        drop(state);
        self.admission.wake.set();
        drop(self.listener.lock().take());
        sessions.extend(self.admission.close());
        let deadline = Deadline::after(GOODBYE_GRACE);
        for session in &mut sessions {
            session.link.say_goodbye(deadline);
        }
        self.state.lock().retired.extend(sessions);
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let deadline = Deadline::after(GOODBYE_GRACE);
        self.shutdown();
        self.state.get_mut().retired.iter_mut().for_each(|session| session.link.linger(deadline));
    }
}

/// Marks a channel as being in a call until it is dropped.
struct Call<'a> {
    end: &'a End,
}

impl Call<'_> {
    #[inline(always)]
    fn send(&self, data: &[u8], timeout: Option<Duration>) -> Result<Option<()>> {
        let mut state = self.end.state.lock();
        let sent = state.send(data)?;
        if sent.is_none() || state.unsent() == 0 {
            return Ok(sent);
        }
        drop(state);
        let wait = Wait::new(timeout);
        wait::until(std::slice::from_ref(self), Goal::Flushed, 1, wait)?;
        self.end.state.lock().finish_send(wait.start)
    }

    #[inline(always)]
    fn recv(&self, timeout: Option<Duration>) -> Result<Option<Message>> {
        if let Some(message) = wait::for_prompt_message(&mut self.end.state.lock(), timeout) {
            return Ok(Some(message));
        }
        self.wait_and_recv(Wait::new(timeout))
    }

    fn wait_and_recv(&self, wait: Wait) -> Result<Option<Message>> {
        self.end.state.lock().check_receiving(wait.start)?;
        wait::until(std::slice::from_ref(self), Goal::Receivable, 1, wait)?;
        self.end.state.lock().receive(wait.start)
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        self.end.in_call.store(false, Ordering::Release);
    }
}

/// When a wait began, and when it gives up.
#[derive(Clone, Copy)]
struct Wait {
    start: Instant,
    deadline: Deadline,
}

impl Wait {
    #[inline]
    fn new(timeout: Option<Duration>) -> Self {
        let start = Instant::now();
        let end = timeout.and_then(|timeout| start.checked_add(timeout));
        Self { start, deadline: end.map_or(Deadline::Never, Deadline::At) }
    }
}
