//! Waiting for one channel or many: a short spin, then sleep in `poll`. No lock is held asleep.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::state::State;
use super::{Call, Channel, Message, Wait};
use crate::error::Doing;
use crate::sys::clock::Instant;
use crate::sys::spin::{Pause, Policy, Spinner, Traffic};
use crate::text::numbered;
use crate::units::show_duration;
use crate::{Deadline, Result, bail, sys};

const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than waking a sleeping peer usually takes.
const SHORTEST_SPIN: Duration = Duration::from_micros(60);
const LONGEST_SPIN: Duration = Duration::from_micros(400);
/// About as fast as a peer can copy, which it must do before even a prompt answer is here.
const BYTES_IN_A_NANOSECOND: usize = 8;

thread_local! {
    /// With no destructor, so that it serves a thread that is exiting too.
    static SPINNER: ManuallyDrop<Spinner> = const { ManuallyDrop::new(Spinner::new()) };
    static LAST_SPIN_FAILED: Cell<bool> = const { Cell::new(false) };
    /// For a peer on the same CPU. Its rests must not stop the spins for a peer on another.
    static YIELDER: ManuallyDrop<Spinner> = const { ManuallyDrop::new(Spinner::new()) };
}

/// The caller's way to end a long wait.
#[derive(Clone)]
pub struct PollHook {
    should_stop: Arc<dyn Fn() -> bool + Send + Sync>,
    pub(super) period: Duration,
}

impl PollHook {
    /// An interval of 0 is the default.
    pub fn new(should_stop: impl Fn() -> bool + Send + Sync + 'static, interval: Duration) -> Self {
        let period = if interval.is_zero() { DEFAULT_POLL_INTERVAL } else { interval };
        Self { should_stop: Arc::new(should_stop), period }
    }

    pub(super) fn ask(&self) -> Result<()> {
        if (self.should_stop)() {
            bail!(Cancelled, "the poll callback ended the wait");
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Goal {
    Receivable,
    Flushed,
}

impl Goal {
    #[inline]
    fn is_met(self, state: &State) -> bool {
        state.is_receivable() || (matches!(self, Self::Flushed) && state.unsent() == 0)
    }
}

/// Waits until `min_count` channels have something for `recv`, and gives `on_ready` the index of each
/// that has, even if the wait fails.
pub fn wait_ready(
    channels: &[&Channel],
    min_count: usize,
    timeout: Option<Duration>,
    mut on_ready: impl FnMut(usize),
) -> Result<()> {
    let (count, wait) = (channels.len(), Wait::new(timeout));
    if min_count > count {
        bail!(Invalid, "min_count is {min_count}, but there are only {count} channels");
    }
    let mut calls = Vec::with_capacity(count);
    let mut unanswered = Vec::new();
    for (index, channel) in channels.iter().enumerate() {
        let Ok(call) = channel.enter() else {
            bail!(Invalid, "channels[{index}] is listed twice, or is in another call");
        };
        let mut state = call.end.state.lock();
        calls.push(call);
        if state.my_turn && state.check_receiving(wait.start).is_err() {
            unanswered.push(index as u32);
        }
    }
    if count - unanswered.len() < min_count {
        let which = numbered("channel", unanswered);
        bail!(
            Invalid,
            "{min_count} of {count} cannot become ready: it is our turn to send on {which}"
        );
    }
    let outcome = until(&calls, Goal::Receivable, min_count, wait);
    let (mut ready, mut closed) = (0, None);
    for (index, call) in calls.iter().enumerate() {
        let state = call.end.state.lock();
        closed = closed.or(state.closed.then_some(index));
        if state.is_receivable() {
            on_ready(index);
            ready += 1;
        }
    }
    outcome?;
    if let Some(index) = closed {
        bail!(Closed, "channels[{index}], {}, was shut down", channels[index].address);
    }
    if ready < min_count {
        let silent = (0..).zip(&calls).filter(|(_, call)| !call.end.state.lock().is_receivable());
        let silent = silent.map(|(index, _)| index);
        let (waited, which) = (show_duration(wait.start.elapsed()), numbered("channel", silent));
        bail!(
            Timeout,
            "{ready} of the {min_count} channels needed were ready after {waited}; nothing came on \
             {which}, where a receive with no wait says why"
        );
    }
    Ok(())
}

/// Takes a message that comes within a microsecond or two, where each reading of the clock would show.
#[inline(always)]
pub(super) fn for_prompt_message(state: &mut State, timeout: Option<Duration>) -> Option<Message> {
    if timeout == Some(Duration::ZERO) || !SPINNER.with(|it| it.is_paying()) {
        return None;
    }
    let message = state.receive_prompt_message()?;
    SPINNER.with(|it| it.note(Traffic::Exchange, true));
    Some(message)
}

/// Returns once `min_count` channels have met the goal, one is shut down, or the time is up.
#[inline]
pub(super) fn until(calls: &[Call<'_>], goal: Goal, min_count: usize, wait: Wait) -> Result<()> {
    let waiter = Waiter { calls, goal, min_count };
    if waiter.survey(|_, state| state.refresh(wait.start))
        || SPINNER.with(|it| waiter.spin(it, wait))
    {
        return Ok(());
    }
    waiter.sleep(wait)
}

struct Waiter<'a> {
    calls: &'a [Call<'a>],
    goal: Goal,
    min_count: usize,
}

/// What to poll for one channel.
struct Interest {
    channel: usize,
    socket: Option<(Arc<OwnedFd>, PollFlags)>,
}

impl Waiter<'_> {
    /// Visits each channel that has not met the goal. True if the wait is over.
    #[inline(always)]
    fn survey(&self, mut visit: impl FnMut(usize, &mut State)) -> bool {
        let (mut met, mut closed) = (0, false);
        for (index, call) in self.calls.iter().enumerate() {
            let mut state = call.end.state.lock();
            if !self.goal.is_met(&state) {
                visit(index, &mut state);
            }
            met += usize::from(self.goal.is_met(&state));
            closed |= state.closed;
        }
        met >= self.min_count || closed
    }

    #[inline]
    fn spin(&self, spinner: &Spinner, wait: Wait) -> bool {
        if wait.deadline <= Deadline::At(wait.start) || !spinner.is_due() {
            return false;
        }
        let (mut worthwhile, mut shares_cpu, mut bytes) = (true, false, 0);
        let over = self.survey(|_, state| {
            let pause = state.link().and_then(|link| link.pause());
            worthwhile &= pause.is_some();
            shares_cpu |= pause == Some(Pause::Yield);
            bytes = bytes.max(state.round_trip_bytes());
        });
        if over || !worthwhile {
            return over;
        }
        let copying = Duration::from_nanos((bytes / BYTES_IN_A_NANOSECOND) as u64);
        let window = LONGEST_SPIN.min(SHORTEST_SPIN + copying);
        let policy = |pause, window| Policy { traffic: Traffic::Exchange, pause, window };
        let look = |now| self.survey(|_, state| state.refresh(now)).then_some(());
        if shares_cpu {
            let policy = policy(Pause::Yield, window);
            return YIELDER.with(|it| it.is_due() && it.spin_now(policy, look).is_some());
        }
        // Both sides may have slept since, and a loaded host can be slow to wake a virtual CPU.
        let window = if LAST_SPIN_FAILED.get() { LONGEST_SPIN } else { window };
        let over = spinner.spin_now(policy(Pause::Hints(1), window), look).is_some();
        LAST_SPIN_FAILED.set(!over);
        over
    }

    fn sleep(&self, wait: Wait) -> Result<()> {
        let hooks = || self.calls.iter().filter_map(|call| call.end.poll.as_ref());
        let period = hooks().map(|hook| hook.period).min();
        let mut next_poll = Deadline::within(period);
        let mut interests = Vec::with_capacity(self.calls.len());
        loop {
            let now = Instant::now();
            let mut alarm = wait.deadline.min(next_poll);
            let over = self.survey(|channel, state| {
                state.look(now, true);
                let exit_due = state.awaiting_exit_until;
                let socket = state.link().filter(|_| exit_due.is_none()).and_then(|link| {
                    let writing =
                        if link.unsent() > 0 { PollFlags::POLLOUT } else { PollFlags::empty() };
                    Some((link.socket()?, PollFlags::POLLIN | writing))
                });
                alarm = exit_due.map(Deadline::At).map_or(alarm, |at| alarm.min(at));
                interests.push(Interest { channel, socket });
            });
            let polled = if over { Ok(()) } else { self.poll(&interests, alarm) };
            for Interest { channel, .. } in interests.drain(..) {
                if let Some(link) = self.calls[channel].end.state.lock().link() {
                    link.set_asleep(false);
                }
            }
            polled?;
            let now = Instant::now();
            if over
                || self.survey(|_, state| state.look(now, false))
                || wait.deadline <= Deadline::At(now)
            {
                return Ok(());
            }
            if next_poll <= Deadline::At(now) {
                hooks().try_for_each(PollHook::ask)?;
                next_poll = Deadline::within(period);
            }
        }
    }

    /// Sleeps, then pumps the sockets that woke us. A channel that is ready already can still be
    /// shut down, so every wake event is polled.
    fn poll(&self, interests: &[Interest], alarm: Deadline) -> Result<()> {
        let sockets = || interests.iter().filter_map(|it| Some((it.channel, it.socket.as_ref()?)));
        let mut fds = Vec::with_capacity(2 * self.calls.len());
        fds.extend(
            self.calls.iter().map(|c| PollFd::new(c.end.admission.wake.as_fd(), PollFlags::POLLIN)),
        );
        fds.extend(sockets().map(|(_, (socket, events))| PollFd::new(socket.as_fd(), *events)));
        sys::fd::poll(&mut fds, alarm).doing("waiting for a channel")?;
        let now = Instant::now();
        let fired = |fd: &PollFd<'_>| fd.any() != Some(false);
        for (call, _) in self.calls.iter().zip(&fds).filter(|(_, fd)| fired(fd)) {
            call.end.admission.wake.clear();
        }
        for ((channel, _), _) in sockets().zip(&fds[self.calls.len()..]).filter(|(_, fd)| fired(fd))
        {
            self.calls[channel].end.state.lock().pump(now);
        }
        Ok(())
    }
}
