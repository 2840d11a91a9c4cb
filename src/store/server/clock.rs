//! The time that the state machine is given. It hardly moves while the server does not run, so a job
//! that is stopped as a whole, as by `scontrol suspend`, is not charged for that.

use std::mem::{replace, take};
use std::time::Duration;

use crate::store::MemberStatus;
use crate::sys::clock::Instant;

pub(super) struct RunningTime {
    now: Instant,
    /// The real time of `now`.
    read_at: Instant,
    /// It is read this often while a timer is set, so a gap of over two means a suspension.
    interval: Duration,
    /// No timer is set, so the next gap may have any length.
    may_rest: bool,
}

impl RunningTime {
    pub fn new(handshake_timeout: Duration) -> Self {
        let interval =
            (handshake_timeout / 10).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let now = Instant::now();
        Self { now, read_at: now, interval, may_rest: true }
    }

    #[inline]
    pub fn now(&mut self) -> Instant {
        let last = replace(&mut self.read_at, Instant::now());
        let gap = self.read_at - last;
        self.now += if take(&mut self.may_rest) { gap } else { gap.min(self.interval * 2) };
        self.now
    }

    /// The real time at which to wake, given the state machine's next timer.
    pub fn next_look(&mut self, timer: Option<Instant>) -> Option<Instant> {
        self.may_rest = timer.is_none();
        timer.map(|timer| self.read_at + (timer - self.now).min(self.interval))
    }
}

/// The server's owner compares these times with others. `now` is the running time.
pub(super) fn to_real_time(members: &mut [MemberStatus], now: Instant) {
    let lag = now.elapsed();
    for told in members.iter_mut().filter_map(|member| member.told.as_mut()) {
        *told = told.start + lag..told.end + lag;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_told_after_a_suspension_has_its_real_time() {
        let (before, running_time) = (Instant::now(), Instant::ORIGIN);
        let member = MemberStatus { told: Some(running_time..running_time), ..Default::default() };
        let mut members = [member];
        to_real_time(&mut members, running_time);
        assert!((before..=Instant::now()).contains(&members[0].told.clone().unwrap().end));
    }
}
