//! The other end of a link: whether it is alive, and how its clock stands to ours.

use std::time::Duration;

use super::Moment;
use super::message::Incoming;
use super::timers::{Countdown, Pace};
use crate::units::show_duration;

/// Two clocks may drift apart by one part in this many.
const DRIFT: i128 = 10_000;

/// A live peer whose connection something else has closed is back within this time.
const TIME_TO_RETURN: Duration = Duration::from_millis(500);

pub struct Peer {
    /// `None` for a peer in this process.
    pub pace: Option<Pace>,
    silence: Option<Countdown>,
    /// Why the link has no connection.
    pub broken: Option<String>,
    /// When it is lost, if its connection was closed in good order.
    pub lost_at: Option<Moment>,
    pub last_heard: Moment,
    /// The user has been told so.
    is_out_of_reach: bool,
    looked_at: Moment,
    /// When this process last ran again after a pause beyond the timeout.
    woke_at: Option<Moment>,
    /// Our clock minus the peer's in ns, and the peer's reading at the time. It is the least seen,
    /// since a message is only ever late.
    lead: Option<(i128, Moment)>,
}

impl Peer {
    pub fn new(pace: Option<Pace>, now: Moment) -> Self {
        let silence = pace.map(|pace| {
            let mut silence = Countdown::new(pace.patience(), now);
            silence.interval = pace.heartbeat;
            silence
        });
        Self {
            pace,
            silence,
            broken: None,
            lost_at: None,
            last_heard: now,
            is_out_of_reach: false,
            looked_at: now,
            woke_at: None,
            lead: None,
        }
    }

    /// The error says why the peer is lost.
    pub fn receive<M>(&mut self, incoming: Incoming<M>, now: Moment) -> Result<Option<M>, String> {
        self.note_time(now);
        let message = match incoming {
            Incoming::Closed(why) => return Err(why),
            Incoming::Broken { why, was_closed } => {
                self.broken = Some(why);
                self.lost_at = was_closed.then_some(now + TIME_TO_RETURN);
                return Ok(None);
            }
            Incoming::Connected => {
                (self.broken, self.lost_at) = (None, None);
                None
            }
            Incoming::Bytes => None,
            Incoming::Message(message, sent_at) => {
                let seen = nanos(now) - nanos(sent_at);
                let drifted = |(lead, at)| lead + nanos(sent_at.saturating_sub(at)) / DRIFT;
                self.lead = Some((self.lead.map_or(seen, drifted).min(seen), sent_at));
                Some(message)
            }
        };
        self.last_heard = now;
        self.silence.iter_mut().for_each(|it| it.restart(now));
        Ok(message)
    }

    /// Call it with each heartbeat that is sent, and at `lost_at`. The error says why the peer is lost.
    pub fn check(&mut self, now: Moment) -> Result<(), String> {
        self.note_time(now);
        let is_silent = self.silence.as_mut().is_some_and(|silence| silence.has_expired(now));
        let silence = || {
            format!(
                "nothing was heard from it for {}",
                show_duration(self.pace.map_or(Duration::ZERO, |it| it.timeout))
            )
        };
        match (&self.broken, self.lost_at) {
            (Some(why), Some(due)) if due <= now => Err(why.clone()),
            (Some(why), _) if is_silent => {
                Err(format!("{}, and its connection broke: {why}", silence()))
            }
            _ if is_silent => Err(silence()),
            _ => Ok(()),
        }
    }

    fn note_time(&mut self, now: Moment) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        if self.pace.is_some_and(|pace| gap > pace.timeout) {
            self.woke_at = Some(now);
        }
    }

    /// Why a lost peer must have given us up, though its last words did not get through.
    pub fn own_fault(&self) -> Option<String> {
        // An orderly close would have come behind them.
        let was_reset = self.broken.is_some() && self.lost_at.is_none();
        self.woke_at.filter(|at| was_reset && self.last_sent() < *at)?;
        Some(format!("its launcher did not run for over {}", show_duration(self.pace?.timeout)))
    }

    /// Whether it has missed a heartbeat, by the latest `check`.
    pub fn is_overdue(&self) -> bool {
        self.broken.is_some()
            || self.silence.as_ref().is_some_and(|it| it.spent() >= it.interval * 3 / 2)
    }

    /// For the user, when a silence has grown long, and when it has ended.
    pub fn news_of_outage(&mut self) -> Option<String> {
        let (silence, timeout) = (self.silence.as_ref()?.spent(), self.pace?.timeout);
        let is_out = self.is_overdue() && silence >= timeout / 4;
        match (std::mem::replace(&mut self.is_out_of_reach, is_out), is_out) {
            (false, true) => {
                Some(format!("out of reach, and lost if that lasts {}", show_duration(timeout)))
            }
            (true, false) => Some("in reach again".to_owned()),
            _ => None,
        }
    }

    /// When the latest message was sent, on our clock.
    pub fn last_sent(&self) -> Moment {
        self.lead.map_or(self.last_heard, |(_, sent_at)| self.to_our_clock(sent_at))
    }

    /// A reading of the peer's clock, on ours.
    pub fn to_our_clock(&self, theirs: Moment) -> Moment {
        let ours = nanos(theirs) + self.lead.map_or(0, |(lead, _)| lead);
        Moment::from_nanos(ours.clamp(0, u64::MAX.into()) as u64)
    }

    pub fn nanos_to_our_clock(&self, theirs: u64) -> u64 {
        self.to_our_clock(Moment::from_nanos(theirs)).as_nanos() as u64
    }
}

fn nanos(moment: Moment) -> i128 {
    moment.as_nanos() as i128
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_backlog_of_messages_does_not_move_the_peers_clock() {
        let mut peer = Peer::new(None, Moment::ZERO);
        peer.receive(Incoming::Message((), SECOND * 100), SECOND).unwrap();
        for _ in 0..4096 {
            peer.receive(Incoming::Message((), SECOND * 100), SECOND * 9).unwrap();
        }
        assert_eq!(peer.to_our_clock(SECOND * 102), SECOND * 3);
    }

    #[test]
    fn only_silence_that_we_were_there_to_hear_counts() {
        let mut peer = Peer::new(Some(Pace::new(SECOND * 5, 2)), Moment::ZERO);
        for second in [1, 3600, 3601, 3602, 3603, 3604] {
            assert_eq!(peer.check(SECOND * second), Ok(()));
        }
        assert_eq!(peer.check(SECOND * 3605).unwrap_err(), "nothing was heard from it for 5 s");
    }
}
