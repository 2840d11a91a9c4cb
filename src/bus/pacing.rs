//! Two bets on what happens next: spinning before a sleep, and holding back a burst over TCP.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::error::Doing;
use crate::sys::clock::Instant;
use crate::sys::spin::Odds;
use crate::{Result, sys};

/// About what a sleep and its wake-up cost.
const SPIN_TIME: Duration = Duration::from_micros(30);

pub struct Spinner {
    cpus: usize,
    /// Over TCP, spinning would take the processor from the thread that it waits for.
    pub local_links: AtomicUsize,
    /// Threads that race here only blur the record.
    odds: AtomicCell<Odds>,
}

impl Spinner {
    pub fn new() -> Self {
        let (local_links, odds) = Default::default();
        Self { cpus: sys::cpu::usable(), local_links, odds }
    }

    pub fn spin<T>(
        &self,
        pauses: u32,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !(1..self.cpus).contains(&self.local_links.load(Relaxed)) {
            return Ok(None);
        }
        let (mut odds, mut found) = (self.odds.load(), None);
        if odds.should_try() {
            let start = Instant::now();
            while found.is_none() && start.elapsed() < SPIN_TIME {
                (0..pauses).for_each(|_| std::hint::spin_loop());
                found = attempt()?;
            }
            odds.note_stream(found.is_some());
        }
        self.odds.store(odds);
        Ok(found)
    }
}

/// An event that comes this soon after a send is taken for part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
const LONGEST_HOLD: Duration = Duration::from_micros(200);
/// Sending to this many takes about as long as a hold, so even a first event waits for company.
const MANY_LINKS: usize = 8;

/// Sends a lone event at once, and a burst in few system calls. Changed under the outbox's lock.
pub struct Batcher {
    timer: TimerFd,
    origin: Instant,
    last_send_ns: AtomicU64,
    is_timing: AtomicBool,
    is_holding: AtomicBool,
}

impl Batcher {
    pub fn new() -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).doing("creating a timer")?;
        let timer = sys::bus::timer_above_stdio(timer).doing("creating a timer")?;
        let (last_send_ns, is_timing, is_holding) = Default::default();
        Ok(Self { timer, origin: Instant::now(), last_send_ns, is_timing, is_holding })
    }

    /// Readable when held events are due.
    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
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
