//! What a rank's stderr says about its failure.

use crate::launcher::clock::now;
use crate::launcher::machines::Moment;
use crate::process::Tail;

const TRACEBACK: &[u8] = b"Traceback (most recent call last):";

#[derive(Default)]
pub struct StderrTail {
    pub tail: Tail,
    /// When Python last began a traceback. An interpreter closes its sockets long before it exits,
    /// so this, and not the exit, tells which of several ranks failed first.
    pub traceback_at: Option<Moment>,
}

impl StderrTail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.tail.push(bytes);
        if bytes.windows(TRACEBACK.len()).any(|window| window[0] == b'T' && window == TRACEBACK) {
            self.traceback_at = Some(now());
        }
    }
}
