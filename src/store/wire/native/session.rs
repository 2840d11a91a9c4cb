//! The server's side of a native connection.

use super::requests::Message;
use super::{LENGTH_LEN, NO_ID, SERVICE, frame_len, replies};
use crate::net::codec::{Reader, Writer};
use crate::net::handshake::{self, Step};
use crate::net::{Nonce, Output, Token};
use crate::store::limits::{Limits, MAX_KEYS, max_payload};
use crate::store::request::{Claim, Reply};
use crate::store::wire::{Context, Flow, Protocol};
use crate::{Error, Kind, Result, bail};

/// A claim holds two short names, so a stranger can make the server keep no more than this.
const LARGEST_HANDSHAKE_MESSAGE: usize = 2048;

pub struct Session {
    /// `None` once the client is admitted.
    handshake: Option<Box<handshake::Server>>,
    /// What is left of a request that was refused for want of memory.
    skipping: usize,
}

/// No request that passes the size checks has a longer frame: a compare-and-set holds two values,
/// and a multi-set has two lengths for each key.
fn largest_frame(limits: &Limits) -> usize {
    max_payload(limits.max_value) + limits.max_value + 8 * MAX_KEYS + 64
}

impl Session {
    /// `challenge` is that which the client's relay has sent it.
    pub fn new(token: Option<Token>, challenge: Option<Nonce>) -> Self {
        let handshake = handshake::Server::new(&SERVICE, token).challenged(challenge);
        Self { handshake: Some(Box::new(handshake)), skipping: 0 }
    }

    fn shake_hands(&mut self, input: &[u8], context: &mut Context<'_>) -> Result<Flow> {
        let len = SERVICE.greeting_len(input, LARGEST_HANDSHAKE_MESSAGE)?;
        let (Some(message), Some(handshake)) = (input.get(..len), &mut self.handshake) else {
            return Ok(Flow::Incomplete);
        };
        match handshake.receive(message)? {
            Step::Send(challenge) => _ = context.output.raw(&challenge),
            Step::Done(greeting) => {
                let claim = Claim::decode(&greeting)?;
                handshake.check_token_is_shared(claim.has_token)?;
                // It gave up while we were stalled, and would be lost as soon as it had joined.
                if context.hung_up && input.len() == len && claim.world_size > 0 {
                    return Ok(Flow::Close);
                }
                let welcome = context.state.admit(context.client, &claim, context.now)?;
                context.output.raw(&handshake.welcome(&welcome.encode()));
                self.handshake = None;
            }
        }
        Ok(Flow::Consumed(len))
    }

    fn serve_frame(&mut self, input: &[u8], context: &mut Context<'_>) -> Result<Flow> {
        let Some(len) = frame_len(input) else { return Ok(Flow::Incomplete) };
        let limits = context.state.settings().limits;
        if len > largest_frame(&limits) {
            bail!(Limit, "a request has {len} bytes; the limit is {}", largest_frame(&limits));
        }
        let mut fields = Reader(&input[LENGTH_LEN..len.min(input.len()).max(LENGTH_LEN)]);
        if input.len() < len {
            if !context.crowded {
                return Ok(Flow::Incomplete);
            }
            let limit = limits.max_memory;
            let why = format!(
                "no room for {len} bytes: requests in transit fill the limit of {limit}, or the \
                 memory that the server can get"
            );
            replies::encode(context.output, fields.u32()?, &Err(Kind::Limit.error(why)));
            self.skipping = len - input.len();
            return Ok(Flow::Consumed(input.len()));
        }

        let Context { state, client, output, now, .. } = context;
        let id = fields.u32()?;
        let message = match Message::decode(&mut fields) {
            // A later release's client may try what this one lacks, and must not be lost for it.
            Err(why) if why.kind == Kind::Unsupported => {
                if id != NO_ID {
                    replies::encode(output, id, &Err(why));
                }
                return Ok(Flow::Consumed(len));
            }
            message => message?,
        };
        match message {
            Message::Call(request, timeout) => {
                if let Some(outcome) = state.request(*client, id, &request, timeout, *now) {
                    replies::encode(output, id, &outcome);
                }
            }
            Message::Beat => {}
            Message::Ping => replies::encode(output, id, &Ok(Reply::Done)),
            Message::Progress(step) => state.progress(*client, step, *now),
            Message::Pause(length) => state.pause(*client, length, *now),
            Message::Cancel => state.cancel(*client, id),
            Message::Release { group } => state.release_group(*client, group, *now),
            Message::Leave => {
                state.leave(*client, *now);
                return Ok(Flow::Close);
            }
        }
        Ok(Flow::Consumed(len))
    }
}

impl Protocol for Session {
    fn receive(&mut self, input: &[u8], context: &mut Context<'_>) -> Flow {
        if self.skipping > 0 {
            let skipped = self.skipping.min(input.len());
            self.skipping -= skipped;
            return Flow::Consumed(skipped);
        }
        let flow = match self.handshake {
            Some(_) => self.shake_hands(input, context),
            None => self.serve_frame(input, context),
        };
        flow.unwrap_or_else(|why| {
            log::info!("the store turned a client away: {why}");
            self.farewell(&why, context.output);
            Flow::Close
        })
    }

    fn request_len(&self, input: &[u8]) -> Option<usize> {
        frame_len(input).filter(|_| self.handshake.is_none() && self.skipping == 0)
    }

    fn answer(&mut self, id: u32, outcome: Result<Reply>, output: &mut Output) {
        replies::encode(output, id, &outcome);
    }

    fn farewell(&mut self, why: &Error, output: &mut Output) {
        match self.handshake {
            Some(_) => _ = output.raw(&SERVICE.refusal(why)),
            None => replies::encode_farewell(output, why),
        }
    }
}
