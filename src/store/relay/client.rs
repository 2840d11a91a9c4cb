//! One client of a relay, with no I/O: which of its messages go on, and which end here.

use std::time::Duration;

use bytes::Bytes;

use super::cutter::{Cut, Cutter};
use super::rounds::{Released, RoundName, Rounds};
use crate::net::codec::{Reader, Writer};
use crate::net::{Output, random_bytes};
use crate::store::request::Reply;
use crate::store::wire::native::requests::{self, Message};
use crate::store::wire::native::{LENGTH_LEN, NO_ID, SERVICE, replies};
use crate::store::wire::streams::Stream;
use crate::sys::clock::Instant;
use crate::{Error, Kind};

/// Requests up to this size are seen whole: the largest allreduce, with the longest name.
const SMALL_REQUEST: usize = 80 << 10;
/// Of a reply, only the first fields matter here.
const SMALL_REPLY: usize = 32;
const KEPT_BACK: usize = 256;
/// A client is not read from while this much waits for the link.
const UNSENT_LIMIT: usize = 256 << 10;
/// Its stream is held while it has this much unread, not counting the latest reply.
const UNREAD_LIMIT: usize = 1 << 20;

pub struct Client {
    stream: Stream,
    /// The server's number for it, once the client is admitted.
    pub job: Option<u32>,
    pub heartbeat_timeout: Option<Duration>,
    pub silent_checks: u32,
    requests: Cutter,
    replies: Cutter,
    has_spoken: bool,
    has_welcome: bool,
    /// The last of a reply that has come in part. A byte of it is a sign of life.
    kept_back: Bytes,
    /// The ids of barriers that were passed in the middle of another reply.
    passed: Vec<u32>,
    pub to_server: Output,
    pub to_client: Output,
}

impl Client {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            job: None,
            heartbeat_timeout: None,
            silent_checks: 0,
            requests: Cutter::new(SMALL_REQUEST),
            replies: Cutter::new(SMALL_REPLY),
            has_spoken: false,
            has_welcome: false,
            kept_back: Bytes::new(),
            passed: Vec::new(),
            to_server: Output::default(),
            to_client: Output::default(),
        }
    }

    pub fn takes_requests(&self) -> bool {
        self.to_server.len() < UNSENT_LIMIT && !self.to_client.is_finished()
    }

    pub fn is_far_behind(&self) -> bool {
        self.to_client.len().saturating_sub(self.replies.passed) >= UNREAD_LIMIT
    }

    /// What is to go to the server is left in `rounds.released`, behind any arrival that it follows.
    pub fn hear_client(&mut self, mut input: Bytes, rounds: &mut Rounds, now: Instant) {
        self.silent_checks = 0;
        while let Some(cut) = self.requests.next(&mut input) {
            if !std::mem::replace(&mut self.has_spoken, true)
                && matches!(&cut, Cut::Start { bytes, .. } if bytes.starts_with(&SERVICE.magic))
                && let Ok(nonce) = random_bytes()
            {
                self.to_client.raw(&SERVICE.challenge(&nonce));
                rounds.released.push(Released::Challenge(self.stream, nonce));
            }
            match (cut, self.job) {
                (Cut::Start { bytes, is_whole }, Some(job)) => {
                    self.pass_on(job, bytes, is_whole, rounds, now)
                }
                (Cut::Start { bytes, .. } | Cut::Rest(bytes), _) => rounds.pass(self.stream, bytes),
            }
        }
    }

    fn pass_on(
        &mut self,
        job: u32,
        start: Bytes,
        is_whole: bool,
        rounds: &mut Rounds,
        now: Instant,
    ) {
        let mut fields = Reader(&start[LENGTH_LEN..]);
        let id = fields.u32().unwrap_or(NO_ID);
        if let Some((group, name)) = requests::round_of(fields) {
            let name = RoundName { job, group, name: Bytes::copy_from_slice(name) };
            return rounds.arrive(self.stream, id, name, start, is_whole, now);
        }
        match Message::decode(&mut fields) {
            Ok(Message::Beat) if is_whole => return,
            Ok(Message::Ping) if is_whole && id == NO_ID => return self.show_life(),
            // Another thread sends these at any time, so they have no order to keep.
            Ok(Message::Progress(_) | Message::Pause(_)) if is_whole => {}
            Ok(Message::Release { group }) => {
                rounds.release_for(self.stream);
                rounds.end_subgroup(job, group);
            }
            _ => rounds.release_for(self.stream),
        }
        rounds.pass(self.stream, start);
    }

    /// So that a link that is out for a while does not look like a lost store.
    pub fn show_life(&mut self) {
        match (self.to_client.is_empty(), self.can_interject()) {
            (true, true) => replies::encode(&mut self.to_client, NO_ID, &Ok(Reply::Done)),
            (true, false) if !self.kept_back.is_empty() => {
                _ = self.to_client.raw(&self.kept_back.split_to(1))
            }
            _ => {}
        }
    }

    fn can_interject(&self) -> bool {
        self.has_welcome && self.replies.is_between_messages()
    }

    pub fn hear_server(&mut self, mut input: Bytes, rounds: &mut Rounds) {
        while let Some(cut) = self.replies.next(&mut input) {
            if let (Cut::Start { bytes, .. }, Some(job)) = (&cut, self.job)
                && std::mem::replace(&mut self.has_welcome, true)
            {
                self.note_reply(job, bytes, rounds);
            }
            let (Cut::Start { mut bytes, .. } | Cut::Rest(mut bytes)) = cut;
            self.to_client.raw(&std::mem::take(&mut self.kept_back));
            if input.is_empty() && !self.replies.is_between_messages() {
                self.kept_back = bytes.split_off(bytes.len().saturating_sub(KEPT_BACK));
            }
            self.to_client.shared(&bytes);
            self.tell_of_passing();
        }
    }

    pub fn pass_barrier(&mut self, id: u32, rounds: &mut Rounds) {
        rounds.answered(self.stream, id);
        self.passed.push(id);
        self.tell_of_passing();
    }

    fn tell_of_passing(&mut self) {
        if self.can_interject() {
            self.passed
                .drain(..)
                .for_each(|id| replies::encode(&mut self.to_client, id, &Ok(Reply::Done)));
        }
    }

    fn note_reply(&self, job: u32, start: &[u8], rounds: &mut Rounds) {
        match replies::decode(start, |_| Bytes::new()) {
            Ok((_, Ok(Reply::Group { id, .. }))) => rounds.join_subgroup(self.stream, job, id),
            Ok((NO_ID, Err(why))) if why.kind == Kind::PeerLost => rounds.stop_holding(),
            _ => {}
        }
        if let Ok(id) = Reader(&start[LENGTH_LEN..]).u32() {
            rounds.answered(self.stream, id);
        }
    }

    /// The server is out of reach for good.
    pub fn say_farewell(&mut self, why: &Error) {
        if self.can_interject() {
            replies::encode_farewell(&mut self.to_client, why);
        } else if self.replies.is_between_messages() {
            self.to_client.raw(&SERVICE.refusal(why));
        }
    }
}
