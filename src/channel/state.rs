//! Whose turn it is, which simulator is being served, and what became of it. Nothing here blocks.

use std::sync::Arc;
use std::time::Duration;

use super::admission::Admission;
use super::link::{ChannelLink, Incoming, Message, Role, Session};
use crate::process::{Exit, ExitWatch};
use crate::sys::clock::Instant;
use crate::units::show_duration;
use crate::{Error, Kind, Result, bail};

/// A dying process closes its socket a moment before its exit details are known.
const TIME_FOR_EXIT_DETAILS: Duration = Duration::from_millis(900);
/// How stale our knowledge of a socket may be when a call does not sleep on it.
const HANG_UP_CHECK_PERIOD: Duration = Duration::from_millis(5);

/// What a receive will return. A goodbye or an error ends the session.
type News = Result<Incoming>;

fn is_ending(news: &mut News) -> bool {
    matches!(news, Ok(Incoming::Goodbye) | Err(_))
}

pub struct State {
    role: Role,
    pub admission: Arc<Admission>,
    pub session: Option<Session>,
    news: Option<News>,
    pub my_turn: bool,
    /// The peer hears of one oversize message in a turn, so that retries cannot pile up.
    announced_oversize: bool,
    sent_len: usize,
    received_len: usize,
    pumped_at: Instant,
    watch: Option<ExitWatch>,
    /// The watch was set after the peer had left, so that peer's goodbye does not end it.
    watches_replacement: bool,
    /// Set while the link is dead and only the exit details are missing: the time to look again.
    pub awaiting_exit_until: Option<Instant>,
    /// The end that was reported last, until a replacement's first message.
    ended: Option<News>,
    /// Whether the caller was given pointers into the session's memory.
    lent: bool,
    /// Ended sessions: first the one whose memory the caller may still be using, then the latest,
    /// whose answer to a goodbye may still be on its way out.
    pub retired: Vec<Session>,
    pub closed: bool,
}

impl State {
    pub fn new(role: Role, admission: Arc<Admission>) -> Self {
        Self {
            role,
            admission,
            session: None,
            news: None,
            my_turn: false,
            announced_oversize: false,
            sent_len: 0,
            received_len: 0,
            pumped_at: Instant::now(),
            watch: None,
            watches_replacement: false,
            awaiting_exit_until: None,
            ended: None,
            lent: false,
            retired: Vec::new(),
            closed: false,
        }
    }

    pub fn begin(&mut self, session: Session) {
        self.session = Some(session);
        self.my_turn = self.role == Role::Simulator;
    }

    pub fn link(&mut self) -> Option<&mut Box<dyn ChannelLink>> {
        self.session.as_mut().map(|session| &mut session.link)
    }

    pub fn round_trip_bytes(&self) -> usize {
        self.sent_len + self.received_len
    }

    /// Whether `receive` would return at once.
    pub fn is_receivable(&self) -> bool {
        self.news.is_some() || self.closed
    }

    pub fn unsent(&self) -> usize {
        self.session.as_ref().map_or(0, |session| session.link.unsent())
    }

    pub fn pump(&mut self, now: Instant) {
        self.pumped_at = now;
        if let Some(link) = self.link() {
            link.pump();
        }
    }

    /// Looks for news, asking the socket if the link needs that or it was not asked lately.
    #[inline]
    pub fn refresh(&mut self, now: Instant) {
        if self.is_receivable() {
            return;
        }
        if self.link().is_some_and(|link| link.needs_pumping())
            || now > self.pumped_at + HANG_UP_CHECK_PERIOD
        {
            self.pump(now);
        }
        self.look(now, false);
    }

    /// Looks for news in what the link knows already. With `before_sleep`, the peer wakes us when
    /// it has more.
    #[inline(always)]
    pub fn look(&mut self, now: Instant, before_sleep: bool) {
        if self.is_receivable() {
            return;
        }
        // Read before the link, so that whatever the process did before it ended is seen first.
        let exit = self.watch.as_ref().and_then(ExitWatch::exit);
        if self.session.is_none() {
            self.adopt(exit.as_deref(), now);
        }
        let Some(session) = &mut self.session else { return };
        if exit.is_some() {
            session.link.pump();
        }
        if before_sleep {
            session.link.set_asleep(true);
        }
        self.news = match session.link.next() {
            // The usual two return early: a copy of the whole news stalls the processor.
            Ok(None) if exit.is_none() => return,
            Ok(Some(Incoming::Message(len))) if !self.my_turn => {
                return self.news = Some(Ok(Incoming::Message(len)));
            }
            Ok(None) => exit.map(|exit| Err(self.death(&exit))),
            Ok(Some(sent)) if self.my_turn && sent != Incoming::Goodbye => {
                self.explain(Kind::Protocol.error("it sent out of turn"), None, now)
            }
            Ok(Some(incoming)) => Some(Ok(incoming)),
            Err(why) => self.explain(why, exit.as_deref(), now),
        };
    }

    #[cold]
    fn adopt(&mut self, exit: Option<&Exit>, now: Instant) {
        if self.role == Role::Simulator {
            self.news = self.ended.clone();
            return;
        }
        // One that connected after the watched process died is its replacement, and comes second.
        let is_due = |session: &Session| exit.is_none_or(|e| session.connected_at <= e.ended_at);
        if let Some(session) = self.admission.take_if(is_due) {
            self.begin(session);
            self.pump(now);
        } else if let Some(exit) = exit {
            let note = self.admission.turned_away().map_or(String::new(), |why| format!("; {why}"));
            let why = format!("the simulator ended before it connected{note}: {}", exit.describe());
            self.news = Some(Err(Kind::PeerLost.error(why)));
        }
    }

    #[cold]
    fn death(&self, exit: &Exit) -> Error {
        let peer = self.role.peer();
        Kind::PeerLost.error(format!("the {peer} ended with no goodbye: {}", exit.describe()))
    }

    /// The news for a broken link, or none while the exit details are still to come.
    #[cold]
    fn explain(&mut self, why: Error, exit: Option<&Exit>, now: Instant) -> Option<News> {
        let peer = self.peer();
        let error = match (why.kind, exit, &self.watch) {
            (Kind::Protocol, ..) => why.context(format_args!("{peer} broke the protocol")),
            (Kind::System, ..) => why.context(format_args!("{peer} was disconnected")),
            (_, Some(exit), _) => self.death(exit),
            (_, None, Some(watch)) => {
                if now < *self.awaiting_exit_until.get_or_insert(now + TIME_FOR_EXIT_DETAILS) {
                    return None;
                }
                let (name, pid) = (watch.name(), watch.pid());
                why.kind.error(format!(
                    "{peer} is gone with no goodbye ({why}), though {name} (pid {pid}) has not \
                     ended yet; join that process for details"
                ))
            }
            (_, None, None) => why.kind.error(format!(
                "{peer} is gone with no goodbye ({why}); check its log for a crash, a kill or an \
                 exit without pcoord_channel_shutdown"
            )),
        };
        Some(Err(error))
    }

    fn peer(&self) -> String {
        match &self.session {
            Some(session) => format!("the {} ({})", self.role.peer(), session.peer),
            None => format!("the {}", self.role.peer()),
        }
    }

    fn check_open(&self) -> Result<()> {
        if self.closed {
            bail!(Closed, "the channel was shut down");
        }
        Ok(())
    }

    /// Receiving on our own turn would wait for ever, unless the peer has gone.
    #[inline]
    pub fn check_receiving(&mut self, now: Instant) -> Result<()> {
        if !self.my_turn {
            return Ok(());
        }
        self.pump(now);
        self.look(now, false);
        if self.is_receivable() || self.awaiting_exit_until.is_some() {
            return Ok(());
        }
        bail!(Invalid, "it is this side's turn: {} is waiting for a message", self.peer())
    }

    /// A short way to `receive`, for a message that comes within the link's brief spin.
    #[inline(always)]
    pub fn receive_prompt_message(&mut self) -> Option<Message> {
        if self.my_turn || self.is_receivable() || !self.link()?.spin_briefly() {
            return None;
        }
        self.look(Instant::lately(), false);
        let Some(Ok(Incoming::Message(len))) = self.news else { return None };
        self.news = None;
        self.hand_over(len)
    }

    #[inline(always)]
    fn hand_over(&mut self, len: usize) -> Option<Message> {
        (self.my_turn, self.lent, self.ended, self.received_len) = (true, true, None, len);
        Some(self.link()?.message(len))
    }

    /// Hands over the news, or says why there is none.
    #[inline]
    pub fn receive(&mut self, waiting_since: Instant) -> Result<Option<Message>> {
        self.check_open()?;
        match (self.news.take(), &self.session) {
            (Some(ending @ (Ok(Incoming::Goodbye) | Err(_))), _) => self.report(ending),
            (Some(Ok(Incoming::Message(len))), Some(_)) => Ok(self.hand_over(len)),
            (Some(Ok(Incoming::Oversize(len))), Some(Session { limit, .. })) => bail!(
                Limit,
                "{} could not send a message of {len} bytes; the limit is {limit} (max_message)",
                self.peer()
            ),
            _ => Err(self.silence(waiting_since.elapsed())),
        }
    }

    #[cold]
    fn silence(&self, waited: Duration) -> Error {
        let (peer, waited) = (self.peer(), show_duration(waited));
        if self.awaiting_exit_until.is_some() {
            return Kind::Timeout
                .error(format!("{peer} hung up, and its exit details are to come"));
        }
        if self.session.is_some() {
            let did = if self.unsent() == 0 { "sent nothing" } else { "did not read our message" };
            return Kind::Timeout.error(format!(
                "{peer} is connected, but {did} in {waited}; check whether it is slow, paused or \
                 stuck, or wait again"
            ));
        }
        let absent = match &self.ended {
            None => format!("no simulator connected in {waited}"),
            Some(Ok(_)) => format!("the simulator said goodbye, and none replaced it in {waited}"),
            Some(Err(_)) => format!("the simulator was lost, and none replaced it in {waited}"),
        };
        let check = match &self.watch {
            Some(watch) => {
                format!("that {} (pid {}), which is running,", watch.name(), watch.pid())
            }
            None => "that one is running and".to_owned(),
        };
        match self.admission.turned_away() {
            Some(why) if why.kind == Kind::Refused => why.context(absent),
            other => Kind::Unreachable.error(format!(
                "{absent}; check {check} was given this address{}",
                other.map_or(String::new(), |why| format!("; {why}"))
            )),
        }
    }

    /// Ends the session. The trainer hears this once, so that it can go on to wait for another.
    #[cold]
    fn report<T>(&mut self, ending: News) -> Result<Option<T>> {
        let watch_is_over = match ending {
            Ok(_) => !self.watches_replacement,
            Err(_) => self.watch.as_ref().is_some_and(|watch| watch.exit().is_some()),
        };
        self.retire();
        if watch_is_over {
            self.watch = None;
        }
        self.ended = Some(ending.clone());
        ending.map(|_| None)
    }

    fn retire(&mut self) {
        if let Some(mut session) = self.session.take() {
            session.link.hang_up();
            self.retired.truncate(usize::from(!self.lent));
            self.retired.push(session);
        }
        self.admission.forget_turned_away();
        self.watches_replacement = false;
        (self.news, self.awaiting_exit_until) = (None, None);
        (self.my_turn, self.lent, self.announced_oversize) = (false, false, false);
    }

    /// The link, if a message of `len` bytes may be sent on it now.
    #[inline]
    fn link_for(&mut self, len: usize) -> Result<Option<&mut Box<dyn ChannelLink>>> {
        self.check_open()?;
        if let Some(ending) = &self.ended {
            return ending.clone().map(|_| None);
        }
        self.refresh(Instant::lately());
        if let Some(ending) = self.news.take_if(is_ending) {
            return self.report(ending);
        }
        let peer = self.role.peer();
        let Some(Session { link, limit, .. }) = self.session.as_mut().filter(|_| self.my_turn)
        else {
            bail!(
                Invalid,
                "it is the {peer}'s turn: receive its message first (the simulator sends first, \
                 then the sides take turns)"
            );
        };
        if len > *limit {
            if !std::mem::replace(&mut self.announced_oversize, true) {
                link.announce_oversize(len);
            }
            bail!(Limit, "the message has {len} bytes; the limit is {limit} (max_message)");
        }
        Ok(Some(link))
    }

    pub fn reserve(&mut self, len: usize) -> Result<Option<*mut u8>> {
        let Some(link) = self.link_for(len)? else { return Ok(None) };
        let place = link.reserve(len)?;
        self.lent = true;
        Ok(Some(place))
    }

    #[inline]
    pub fn send(&mut self, data: &[u8]) -> Result<Option<()>> {
        let Some(link) = self.link_for(data.len())? else { return Ok(None) };
        link.send(data)?;
        self.sent_len = data.len();
        (self.my_turn, self.lent, self.announced_oversize) = (false, false, false);
        self.retired.clear();
        Ok(Some(()))
    }

    /// The outcome of a send that had to wait for room.
    pub fn finish_send(&mut self, waiting_since: Instant) -> Result<Option<()>> {
        self.check_open()?;
        let unsent = self.unsent();
        if unsent == 0 {
            return Ok(Some(()));
        }
        if let Some(ending) = self.news.take_if(is_ending) {
            return self.report(ending);
        }
        let (peer, waited) = (self.peer(), show_duration(waiting_since.elapsed()));
        bail!(
            Timeout,
            "{peer} is connected, but had not read the last {unsent} bytes after {waited}; check \
             whether it is slow, paused or stuck. Receiving goes on sending them"
        )
    }

    /// A trainer that watches a second process knows that the first has ended, so it is not told.
    pub fn watch(&mut self, process: ExitWatch) -> Result<()> {
        self.check_open()?;
        let pid = process.pid();
        self.watches_replacement = self.session.as_ref().is_some_and(|old| old.presence.is_gone());
        let Some(exit) = self.watch.replace(process).and_then(|earlier| earlier.exit()) else {
            return Ok(());
        };
        if exit.pid == pid || self.role == Role::Simulator {
            return Ok(());
        }
        let is_stale = |old: &Session| old.connected_at <= exit.ended_at;
        while self.admission.take_if(|old| is_stale(old) && old.presence.is_gone()).is_some() {}
        if self.session.as_ref().is_none_or(is_stale) {
            self.retire();
            self.ended = Some(Err(self.death(&exit)));
            self.admission.wake.set();
        }
        Ok(())
    }
}
