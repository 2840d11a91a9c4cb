//! Holding back a burst of events over TCP.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::error::Doing;
use crate::sys::clock::Instant;
use crate::{Result, sys};

/// An event that comes this soon after a send is taken for part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
const LONGEST_HOLD: Duration = Duration::from_micros(200);
/// Sending to this many takes about as long as a hold, so even a first event waits for company.
const MANY_LINKS: usize = 8;

/// Sends a lone event at once, and a burst in few system calls. Changed under the outbox's lock.
pub struct Batcher {
    /// Readable when held events are due.
    pub timer: TimerFd,
    origin: Instant,
    last_send_ns: AtomicU64,
    is_timing: AtomicBool,
    is_holding: AtomicBool,
}

impl Batcher {
    pub fn new() -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = sys::fd::making_above_stdio(|| TimerFd::new(ClockId::CLOCK_MONOTONIC, flags));
        let timer = timer.doing("creating a timer")?;
        let (last_send_ns, is_timing, is_holding) = Default::default();
        Ok(Self { timer, origin: Instant::now(), last_send_ns, is_timing, is_holding })
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.is_holding.load(Relaxed)
    }

    /// Whether to hold back the event just written to these links. If so, the timer is running.
    #[inline]
    pub fn hold(&self, links: usize) -> bool {
        if self.is_holding() {
            return true;
        }
        let last_send = Duration::from_nanos(self.last_send_ns.load(Relaxed));
        if links < MANY_LINKS && self.origin.elapsed() > last_send + BURST_GAP {
            return false;
        }
        let once = Expiration::OneShot(LONGEST_HOLD.into());
        let is_timing = self.is_timing.load(Relaxed)
            || self.timer.set(once, TimerSetTimeFlags::empty()).is_ok();
        self.is_timing.store(is_timing, Relaxed);
        self.is_holding.store(is_timing, Relaxed);
        is_timing
    }

    pub fn note_sent(&self) {
        self.is_holding.store(false, Relaxed);
        self.last_send_ns.store(self.origin.elapsed().as_nanos() as u64, Relaxed);
    }

    /// The node is about to wait, so its next event begins no burst.
    pub fn note_pause(&self) {
        self.last_send_ns.store(0, Relaxed);
    }

    pub fn note_expiry(&self) {
        self.is_timing.store(false, Relaxed);
    }
}
