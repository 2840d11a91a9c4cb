//! Timers for waiting on others.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Moment;

/// How often a wait of this length looks at the clock, and a lost connection is dialled.
pub fn interval_for(length: Duration) -> Duration {
    (length / 5).min(Duration::from_secs(1))
}

/// The terms of a link, on both sides.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace {
    pub timeout: Duration,
    pub heartbeat: Duration,
}

impl Pace {
    /// The coordinator sends a thousand heartbeats a second at most, but each node five in a timeout.
    pub fn new(timeout: Duration, nodes: u32) -> Self {
        let heartbeat =
            (Duration::from_millis(1) * nodes).clamp(interval_for(timeout), timeout / 5);
        Self { timeout, heartbeat }
    }

    /// An outage as long as the timeout is borne. The silence begins up to a heartbeat before it,
    /// and ends up to a call after it.
    pub fn patience(self) -> Duration {
        self.timeout.saturating_add(self.heartbeat).saturating_add(interval_for(self.timeout))
    }
}

/// For one call's handshake. An outage may catch it, and then another call must still be in time.
pub fn handshake_time(node_timeout: Duration) -> Duration {
    (node_timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(5))
}

/// A timeout that counts only the time during which this process ran. It is looked at every
/// interval, so a longer gap means that we were suspended, and is charged as one interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Countdown {
    pub length: Duration,
    pub interval: Duration,
    left: Duration,
    looked_at: Moment,
}

impl Countdown {
    pub fn new(length: Duration, now: Moment) -> Self {
        Self { length, interval: interval_for(length), left: length, looked_at: now }
    }

    pub fn next_timer(&self) -> Moment {
        self.looked_at + self.interval.min(self.left)
    }

    pub fn restart(&mut self, now: Moment) {
        (self.left, self.looked_at) = (self.length, now);
    }

    pub fn spent(&self) -> Duration {
        self.length - self.left
    }

    pub fn has_expired(&mut self, now: Moment) -> bool {
        let gap = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        self.left = self.left.saturating_sub(gap.min(self.interval));
        self.left.is_zero()
    }
}

/// The wait for the other nodes, before ranks can start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinWait {
    pub limit: Countdown,
    pub reminder: Reminder,
}

impl JoinWait {
    pub fn new(timeout: Duration, now: Moment) -> Self {
        Self {
            limit: Countdown::new(timeout, now),
            reminder: Reminder::new(Duration::from_secs(1), now),
        }
    }

    pub fn next_timer(&self) -> Moment {
        self.reminder.next.min(self.limit.next_timer())
    }
}

/// When to say what we are waiting for: at growing intervals.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reminder {
    began: Moment,
    next: Moment,
}

impl Reminder {
    const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

    pub fn new(first: Duration, now: Moment) -> Self {
        Self { began: now, next: now + first }
    }

    pub fn next_timer(&self) -> Moment {
        self.next
    }

    pub fn is_due(&mut self, now: Moment) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + ((now - self.began) * 3).min(Self::LONGEST_INTERVAL);
        }
        is_due
    }
}
