//! Lets in one simulator at a time, and keeps its session until the trainer's next call.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::link::{Presence, Session};
use crate::sys::event::Event;
use crate::sys::sync::Mutex;
use crate::{Error, Kind, Result, bail};

/// Simulators that came and went while the trainer made no call.
const MOST_WAITING: usize = 16;

pub struct Admission {
    /// Ends the channel's sleep, so that it looks again.
    pub wake: Event,
    inside: Mutex<Inside>,
}

#[derive(Default)]
struct Inside {
    waiting: VecDeque<Session>,
    latest: Option<(Weak<dyn Presence>, String)>,
    turned_away: Option<Error>,
    closed: bool,
}

impl Admission {
    pub fn new() -> Result<Self> {
        Ok(Self { wake: Event::new()?, inside: Mutex::default() })
    }

    /// Runs `welcome` if the place is free; `AddressInUse` if it is not. The lock makes a session
    /// visible to the trainer no later than the simulator learns of it.
    pub fn admit(&self, welcome: impl FnOnce() -> Result<Session>) -> Result<()> {
        let mut inside = self.inside.lock();
        if inside.closed {
            bail!(Unreachable, "the trainer has shut the channel down");
        }
        if let Some((presence, peer)) = &inside.latest
            && presence.upgrade().is_some_and(|presence| !presence.is_gone())
        {
            bail!(
                AddressInUse,
                "the channel has a simulator already ({peer}); give each simulator its own channel"
            );
        }
        if inside.waiting.len() >= MOST_WAITING {
            bail!(AddressInUse, "the trainer has yet to hear {MOST_WAITING} earlier simulators");
        }
        let session = welcome()?;
        inside.latest = Some((Arc::downgrade(&session.presence), session.peer.clone()));
        inside.waiting.push_back(session);
        inside.turned_away = None;
        self.wake.set();
        Ok(())
    }

    /// The earliest session, if it is `wanted`.
    pub fn take_if(&self, wanted: impl FnOnce(&Session) -> bool) -> Option<Session> {
        let waiting = &mut self.inside.lock().waiting;
        if wanted(waiting.front()?) { waiting.pop_front() } else { None }
    }

    /// Notes why a connection was not let in, for a trainer that waits in vain.
    pub fn turn_away(&self, why: Error) {
        log::info!("channel: {why}");
        let noted = &mut self.inside.lock().turned_away;
        // A port scanner must not hide a simulator's wrong token.
        if why.kind == Kind::Refused || noted.as_ref().is_none_or(|old| old.kind != Kind::Refused) {
            *noted = Some(why);
        }
    }

    pub fn turned_away(&self) -> Option<Error> {
        self.inside.lock().turned_away.clone()
    }

    pub fn forget_turned_away(&self) {
        self.inside.lock().turned_away = None;
    }

    pub fn close(&self) -> VecDeque<Session> {
        let mut inside = self.inside.lock();
        inside.closed = true;
        std::mem::take(&mut inside.waiting)
    }
}
