//! Whom this launcher calls, and what it makes of the answers.

use core::net::SocketAddr;
use std::time::Duration;

use super::{Action, Agent, Phase};
use crate::launcher::machines::Moment;
use crate::launcher::machines::consensus::Replica;
use crate::launcher::machines::greeting::{Call, Greeting, Purpose, Referral, Target, Welcome};
use crate::launcher::machines::peer::Peer;
use crate::launcher::machines::timers::JoinWait;
use crate::launcher::machines::voters::Voters;
use crate::text::printable;

/// Why a call has led to no link. It is made again until the agent stops it.
#[derive(Debug)]
pub enum Failure {
    Unanswered(String),
    NothingListens(String),
    Referred(Referral),
    Refused(String),
    LeftOut,
}

#[derive(Default)]
pub struct Calls {
    round: u32,
    /// `None` if none is being made.
    purpose: Option<Purpose>,
    targets: Vec<Target>,
    /// Those of them that have refused this launcher.
    refusers: Vec<Target>,
    /// The nodes that the coordinator here has asked it to call.
    unlinked: Vec<SocketAddr>,
}

impl Agent {
    /// Whether a welcome to this call would be taken.
    pub fn awaits(&self, call: Call) -> bool {
        call.round == self.calls.round
            && match self.calls.purpose {
                Some(Purpose::Join) => self.plan.is_none(),
                Some(Purpose::Reconnect) => true,
                Some(Purpose::Return(_)) => self.is_seeking(),
                Some(Purpose::Invite) | None => false,
            }
    }

    pub(super) fn stop_calling(&mut self) {
        if self.calls.purpose.take().is_some() {
            self.calls = Calls { round: self.calls.round + 1, ..Calls::default() };
            self.actions.push_back(Action::StopCalling);
        }
    }

    pub(super) fn begin_calling(&mut self, purpose: Purpose) {
        self.stop_calling();
        self.calls.purpose = Some(purpose);
        if purpose == Purpose::Reconnect {
            return self.call(Target::Link);
        }
        let own = self.settings.greeting.meeting_point;
        for point in (0..self.settings.greeting.meeting_points.len()).filter(|it| Some(*it) != own)
        {
            self.call(Target::MeetingPoint(point));
        }
        self.call_voters();
    }

    fn call_voters(&mut self) {
        if matches!(self.calls.purpose, Some(Purpose::Join | Purpose::Return(_))) {
            let own = &self.settings.greeting.identity;
            // One of the former voters may be the only one to have the latest record.
            let lists = self.voters.iter().chain(self.replica.as_ref().map(Replica::voters));
            let others = lists.flat_map(|it| &it.list).filter(|it| it.identity != *own);
            let addresses: Vec<_> = others.map(|voter| voter.address).collect();
            addresses.into_iter().for_each(|address| self.call(Target::Voter(address)));
        }
    }

    fn call(&mut self, target: Target) {
        let Calls { round, purpose: Some(purpose), ref mut targets, .. } = self.calls else {
            return;
        };
        if targets.contains(&target) {
            return;
        }
        targets.push(target);
        let (call, voters) = (Call { round, target }, self.voters.clone());
        let greeting =
            Box::new(Greeting { call, purpose, voters, ..self.settings.greeting.clone() });
        let timeout = self.settings.node_timeout.unwrap_or(Duration::MAX);
        self.actions.push_back(Action::Call { greeting, timeout });
    }

    /// Has invitations go to these nodes too, to learn whether anything still listens there.
    pub fn call_unlinked(&mut self, addresses: Vec<SocketAddr>) -> bool {
        let is_new =
            self.calls.purpose == Some(Purpose::Invite) && self.calls.unlinked != addresses;
        if is_new {
            self.begin_calling(Purpose::Invite);
            addresses.iter().for_each(|address| self.call(Target::Voter(*address)));
            self.calls.unlinked = addresses;
        }
        is_new
    }

    pub(super) fn begin_joining(&mut self, last_failure: String, now: Moment) {
        let wait = JoinWait::new(self.settings.join_timeout, now);
        self.whole_layout = None;
        self.phase = Phase::Connecting { wait, last_failure };
        self.begin_calling(Purpose::Join);
    }

    pub(super) fn listens_at(&mut self, meeting_point: usize) {
        self.settings.greeting.meeting_point = Some(meeting_point);
        if matches!(self.phase, Phase::Connecting { .. }) {
            self.begin_calling(Purpose::Join);
        }
    }

    /// A launcher that is in a job hears only of that job's.
    pub fn learn_voters(&mut self, voters: Option<&Voters>) {
        let is_news = |new: &&Voters| match &self.voters {
            Some(old) if old.job == new.job => old.epoch < new.epoch,
            Some(_) | None => self.plan.is_none(),
        };
        if let Some(voters) = voters.filter(is_news) {
            self.voters = Some(voters.clone());
            self.call_voters();
        }
    }

    /// For a launcher that is in a job.
    pub fn voters(&self) -> Option<&Voters> {
        self.voters.as_ref().filter(|_| self.plan.is_some())
    }

    pub(super) fn hear_of_voters(&mut self, voters: Voters) {
        match self.voters.as_ref().is_some_and(|old| old.job == voters.job) {
            true => self.learn_voters(Some(&voters)),
            false => self.voters = Some(voters),
        }
        if self.has_coordinator_here() {
            self.begin_calling(Purpose::Invite);
        }
    }

    pub(super) fn welcomed(&mut self, welcome: Welcome, now: Moment) {
        let is_reconnected = self.calls.purpose == Some(Purpose::Reconnect);
        // A founder goes on calling: another may have a better claim, or have a job already.
        if let Some(pace) = welcome.pace {
            self.settings.node_timeout = Some(pace.timeout);
            self.stop_calling();
        }
        if !is_reconnected {
            let heartbeat = welcome.pace.map(|pace| (now, pace.heartbeat));
            let coordinator = Peer::new(welcome.pace, now);
            self.phase = Phase::Connected { coordinator, heartbeat, is_redialling: false };
            self.welcome = welcome;
            self.tell_of_this_node(now);
        }
    }

    pub(super) fn call_failed(&mut self, call: Call, failure: Failure, now: Moment) {
        if call.round != self.calls.round {
            return;
        }
        match (self.calls.purpose, failure) {
            (Some(Purpose::Join), failure) if self.plan.is_none() => {
                self.join_failed(call, failure)
            }
            (Some(Purpose::Reconnect), failure) if self.welcome.is_elastic => {
                self.reconnection_failed(failure, now)
            }
            (Some(Purpose::Invite), Failure::Refused(why)) => {
                self.invitation_refused(call.target, &why)
            }
            (Some(Purpose::Return(_)), failure) => self.return_failed(call, failure, now),
            _ => {}
        }
    }

    fn join_failed(&mut self, call: Call, failure: Failure) {
        let why = match failure {
            Failure::Refused(why) if self.is_refused_for_good(call.target) => {
                return self.fail_to_join(&why);
            }
            Failure::Refused(why) => why,
            // That says more than a silence elsewhere.
            Failure::Unanswered(_) | Failure::NothingListens(_)
                if !self.calls.refusers.is_empty() =>
            {
                return;
            }
            Failure::LeftOut => return,
            Failure::Referred(referral) => {
                self.learn_voters(referral.voters.as_ref());
                "the launcher there does not have the coordinator".to_owned()
            }
            Failure::Unanswered(why) | Failure::NothingListens(why) => why,
        };
        if let Phase::Connecting { last_failure, .. } = &mut self.phase {
            *last_failure = why;
        }
    }

    fn invitation_refused(&mut self, target: Target, why: &str) {
        if let Target::MeetingPoint(point) = target
            && !self.calls.refusers.contains(&target)
        {
            self.calls.refusers.push(target);
            let address = &self.settings.greeting.meeting_points[point];
            let text =
                format!("the launcher at the meeting point {address} is not of this job: {why}");
            self.actions.push_back(Action::Announce(printable(text)));
        }
    }

    /// Another job may have moved in at one meeting point, or where a voter once was.
    fn is_refused_for_good(&mut self, target: Target) -> bool {
        let refusers = &mut self.calls.refusers;
        refusers.extend(Some(target).filter(|it| !refusers.contains(it)));
        let is_of_most = refusers.len() > self.settings.greeting.meeting_points.len() / 2;
        let may_be_elsewhere =
            self.settings.left_out.as_ref().is_some_and(|it| it.voters.is_some());
        !may_be_elsewhere && (is_of_most || matches!(target, Target::Voter(_)))
    }

    /// A coordinator that has closed its connection and takes no other is not waited for.
    fn reconnection_failed(&mut self, failure: Failure, now: Moment) {
        let Phase::Connected { coordinator, .. } = &self.phase else { return };
        match (failure, coordinator.broken.clone()) {
            (Failure::Referred(it), _) if it.identity == self.welcome.identity => {
                self.lose_coordinator("it has ended the link".to_owned(), false, now)
            }
            (Failure::Referred(_) | Failure::Refused(_), why) => {
                let why = why.unwrap_or_else(|| "another launcher is in its place".to_owned());
                self.lose_coordinator(why, true, now)
            }
            (Failure::NothingListens(_), Some(why)) => self.lose_coordinator(why, true, now),
            _ => {}
        }
    }
}
