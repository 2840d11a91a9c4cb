//! Which callers get a link.

use super::members::Member;
use super::{Action, ConnectionId, Coordinator, Phase};
use crate::launcher::machines::greeting::{Greeting, Purpose, Welcome};
use crate::launcher::machines::message::Order;
use crate::launcher::machines::peer::Peer;
use crate::launcher::machines::{LOCAL, Moment, policy};
use crate::{Kind, Result, bail};

impl Coordinator {
    /// A candidate's own flags may not say so.
    pub(super) fn is_elastic(&self) -> bool {
        self.replica.is_some() || self.settings.may_lose_coordinator()
    }

    fn is_in_job_of(&self, caller: &Greeting) -> bool {
        let jobs = self.replica.as_ref().map(|it| it.voters()).zip(caller.voters.as_ref());
        jobs.is_some_and(|(ours, theirs)| ours.job == theirs.job)
    }

    /// Whether this is a new job under the run id of the caller's.
    pub fn succeeds_job_of(&self, caller: &Greeting) -> bool {
        !self.is_in_job_of(caller) && caller.former_run_id.as_ref() == Some(&self.settings.run_id)
    }

    /// Otherwise the caller is referred to the voters, and tries again.
    pub fn answers(&self, caller: &Greeting) -> bool {
        let (own, is_elastic) = (&self.members.first, self.is_elastic());
        let linked = self.members.with_identity(&caller.identity).map(|it| it.greeting.call);
        let is_voter = || self.replica.as_ref().is_some_and(|it| it.may_need(&caller.identity));
        match (caller.purpose, &self.phase) {
            (Purpose::Invite, _) | (_, Phase::GivenWay(_)) => false,
            (Purpose::Reconnect, _) if linked.is_some() => true,
            (Purpose::Reconnect, _) => !is_elastic,
            // Two of its targets lead here, or this call is from before its link.
            _ if linked.is_some_and(|it| it != caller.call && it.round >= caller.call.round) => {
                false
            }
            (Purpose::Join, Phase::Meeting(_)) if is_elastic => {
                let is_stronger =
                    |point| (Some(point), &caller.identity) < (own.meeting_point, &own.identity);
                match caller.former_run_id.as_ref() {
                    Some(run_id) => *run_id == self.settings.run_id,
                    None => !caller.meeting_point.is_some_and(is_stronger),
                }
            }
            (Purpose::Join, phase) => !matches!(phase, Phase::Electing(_) | Phase::Gathering(_)),
            (Purpose::Return(_), _) if !self.is_in_job_of(caller) => false,
            (Purpose::Return(bid), Phase::Electing(candidacy)) => candidacy.takes(bid, is_voter()),
            // A voter is sent away only once a majority knows, since its vote may be needed until then.
            (Purpose::Return(_), Phase::Running(_)) => linked.is_some() || !is_voter(),
            (Purpose::Return(_), phase) => matches!(phase, Phase::Gathering(_)),
        }
    }

    pub(super) fn admit(&mut self, call: ConnectionId, mut greeting: Greeting, now: Moment) {
        let (pace, own) = (self.pace().filter(|_| call != LOCAL), &self.members.first);
        let welcome = Welcome {
            pace,
            is_elastic: self.is_elastic(),
            identity: own.identity.clone(),
            node: self.node,
            host: own.host.clone(),
        };
        if let Some(&link) = self.members.identities.get(&greeting.identity) {
            let is_same_call = self.members.connected[&link].greeting.call == greeting.call;
            if is_same_call || greeting.purpose == Purpose::Reconnect {
                return self.actions.push_back(Action::Welcome { call, link, welcome });
            }
            self.lose(link, "it has given up its link".to_owned());
            if !self.answers(&greeting) {
                let why = Kind::Unreachable.error("its earlier link has only just ended");
                return self.actions.push_back(Action::Refuse(call, why));
            }
        }
        let is_returning = matches!(greeting.purpose, Purpose::Return(_))
            || call == LOCAL && self.replica.is_some();
        let is_expected = match &self.phase {
            Phase::Gathering(gathering) => gathering.expects(&greeting.identity),
            phase => matches!(phase, Phase::Electing(_)),
        };
        if is_returning && !is_expected {
            return self.actions.push_back(Action::LeaveOut(call));
        } else if is_returning {
            // It gets its number back once the job is taken over.
            greeting.node = None;
        } else if let Err(why) = self.check_arrival(&mut greeting) {
            return self.actions.push_back(Action::Refuse(call, why));
        }
        self.members.add(call, Member::new(greeting, Peer::new(pace, now)));
        self.actions.push_back(Action::Welcome { call, link: call, welcome });
        if is_returning {
            self.greet_returning(call);
        }
    }

    /// For a member's first message.
    pub(super) fn confirm(&mut self, link: ConnectionId) {
        if let Phase::Running(job) = &mut self.phase
            && self.members.connected.get(&link).is_some_and(|it| it.greeting.node.is_none())
            && let Some(node) = self.members.place(link)
        {
            let number = node.number;
            job.from_nodes.push_back((number, policy::Event::NodeCame(node)));
            self.members.layout.retain(|node| self.members.numbered.contains_key(&node));
            self.send_plan(number, true);
            let voters = self.replica.as_ref().map(|it| it.voters()).filter(|it| it.epoch > 0);
            self.actions
                .extend(voters.map(|it| Action::Send(vec![link], Order::Voters(it.clone()))));
        }
    }

    /// Takes away a number that it cannot have.
    fn check_arrival(&mut self, greeting: &mut Greeting) -> Result<()> {
        if greeting.purpose != Purpose::Join {
            bail!(Refused, "this node is not in the job there");
        }
        let is_meeting = matches!(self.phase, Phase::Meeting(_));
        if is_meeting {
            // A launcher that was started again need not wait for the end of the one that it replaces.
            self.members.replaced_by(greeting).into_iter().for_each(|old| _ = self.close(old));
        }
        let rules = &self.settings.rules;
        let is_taken = |node: u32| self.members.connection_of(node).is_some();
        greeting.node.take_if(|node| match rules.is_elastic() {
            true if !is_meeting => true,
            _ if rules.has_range() => is_taken(*node) || *node >= rules.most_nodes,
            _ => greeting.may_be_renumbered && is_taken(*node),
        });
        if greeting.former_run_id.as_ref().is_some_and(|it| *it != self.settings.run_id) {
            bail!(Refused, "another job runs there now");
        }
        // Worth retrying: the engine will start a new node 0 too.
        if matches!(self.phase, Phase::Delivering { .. }) {
            bail!(Unreachable, "an earlier job there has ended");
        }
        self.members.check(greeting)?;
        match self.members.are_all_here() {
            _ if rules.is_elastic() && !(is_meeting && self.has_most_meeting_points()) => Ok(()),
            true if rules.is_elastic() => bail!(Unreachable, "the job is about to begin"),
            true => bail!(
                Refused,
                "the job has its {} nodes already, and no room for {greeting}",
                rules.most_nodes
            ),
            false if is_meeting => Ok(()),
            false => bail!(Unreachable, "an earlier job there is ending, having lost a node"),
        }
    }
}
