//! Wire formats. One port serves them all, and a connection's first byte says which it speaks.

pub mod cupy;
pub mod native;
pub mod streams;
pub mod torch;
mod window;

use std::time::Duration;

use super::request::Reply;
use super::state::{ClientId, State};
use crate::net::{Output, Token};
use crate::sys::clock::Instant;
use crate::sys::spin::{Pause, Policy, Traffic};
use crate::{Error, Result};

/// For both ends: a few round trips on one host. Waking a sleeping CPU costs about as much as one.
pub const SPIN: Policy =
    Policy { traffic: Traffic::Exchange, pause: Pause::Yield, window: Duration::from_micros(50) };

/// What a protocol may touch while it serves a request.
pub struct Context<'a> {
    pub state: &'a mut State,
    pub client: ClientId,
    pub output: &'a mut Output,
    pub now: Instant,
    /// Unfinished requests already fill the server's memory. If this one is unfinished too, and is
    /// neither dropped nor refused, its connection is closed.
    pub crowded: bool,
    /// The client has closed its end.
    pub hung_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// This many bytes, at least one, are dealt with.
    Consumed(usize),
    /// The server offers the same bytes again, with more behind them.
    Incomplete,
    /// Close the connection once the output has been sent.
    Close,
}

/// The server's side of one connection, with no I/O.
pub trait Protocol: Send {
    /// Serves the request at the start of `input`, which is not empty.
    fn receive(&mut self, input: &[u8], context: &mut Context<'_>) -> Flow;

    /// The whole length of the unfinished request that `input` begins, if the protocol tells it.
    fn request_len(&self, _input: &[u8]) -> Option<usize> {
        None
    }

    /// A parked request has finished.
    fn answer(&mut self, id: u32, outcome: Result<Reply>, output: &mut Output);

    /// The server is about to close the connection.
    fn farewell(&mut self, _why: &Error, _output: &mut Output) {}
}

/// `None` closes the connection. Only the native protocol can prove a token.
pub fn detect(first_byte: u8, token: Option<&Token>) -> Option<Box<dyn Protocol>> {
    match first_byte {
        native::FIRST_BYTE => Some(Box::new(native::Session::new(token.cloned(), None))),
        torch::FIRST_BYTE if token.is_none() => Some(Box::new(torch::Session::default())),
        torch::FIRST_BYTE => {
            log::info!("the store has a token, so it turned away what may be a PyTorch client");
            None
        }
        cupy::SET | cupy::GET | cupy::BARRIER => {
            Some(Box::new(cupy::Session::new(token.is_some())))
        }
        _ => None,
    }
}
