//! Numbers the messages of a link, so that it can move to a new connection with none lost or
//! taken twice.

use std::collections::VecDeque;

use crate::{Result, bail};

/// One end's. Messages count from 0, and an acknowledgement is the number of those received.
pub struct Sequence<T> {
    unacknowledged: VecDeque<T>,
    acknowledged: u64,
    pub received: u64,
}

impl<T> Default for Sequence<T> {
    fn default() -> Self {
        Self { unacknowledged: VecDeque::new(), acknowledged: 0, received: 0 }
    }
}

impl<T> Sequence<T> {
    pub fn next_number(&self) -> u64 {
        self.acknowledged + self.unacknowledged.len() as u64
    }

    /// Keeps a message that is being sent.
    pub fn push(&mut self, message: T) {
        self.unacknowledged.push_back(message);
    }

    /// What a new connection must begin with.
    pub fn to_repeat(&self) -> impl Iterator<Item = (u64, &T)> {
        (self.acknowledged..).zip(&self.unacknowledged)
    }

    /// For each message that arrives. False if it is a repeat.
    pub fn accept(&mut self, number: u64, acknowledged: u64) -> Result<bool> {
        let newly = acknowledged.saturating_sub(self.acknowledged);
        if number > self.received || newly > self.unacknowledged.len() as u64 {
            bail!(Protocol, "its messages are out of order");
        }
        self.unacknowledged.drain(..newly as usize);
        self.acknowledged += newly;
        let is_new = number == self.received;
        self.received += u64::from(is_new);
        Ok(is_new)
    }
}
