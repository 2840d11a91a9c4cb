//! The coordinator's side of the record: what goes into it, and who the voters are.

use core::net::{Ipv4Addr, SocketAddr};
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::members::Member;
use super::{Action, ConnectionId, Coordinator, Phase, StoreCommand};
use crate::launcher::machines::consensus::{Message, Record, Replica};
use crate::launcher::machines::message::Order;
use crate::launcher::machines::voters::{VOTER_COUNTS, Voter, Voters};
use crate::launcher::machines::{LOCAL, Moment};
use crate::launcher::report::Report;
use crate::text::numbered;

/// All that the next coordinator needs. It is written with a borrowed policy.
#[derive(Serialize, Deserialize)]
pub struct RecordedJob<P> {
    pub run_id: String,
    pub seed: String,
    /// By identity, each node's number.
    pub nodes: BTreeMap<String, u32>,
    pub policy: P,
    pub report: Option<Box<Report>>,
    pub written_at: Moment,
}

impl Coordinator {
    /// The founder is the only voter, until it knows where others listen.
    pub(super) fn begin_record(&mut self, now: Moment) {
        let (identity, address) =
            (self.members.first.identity.clone(), (Ipv4Addr::UNSPECIFIED, 0).into());
        let list = vec![Voter { identity: identity.clone(), node: self.node, address }];
        let voters = Voters { job: identity.clone(), epoch: 0, list };
        let (coordinator, job) = (identity.clone(), Arc::from(RawValue::NULL.to_owned()));
        self.replica =
            Some(Replica::new(identity, Record { number: 0, coordinator, voters, job }, now));
    }

    pub(super) fn note_address(&mut self, link: ConnectionId, theirs: SocketAddr, own: SocketAddr) {
        self.members.connected.entry(link).and_modify(|member| member.address = Some(theirs));
        if self.address.is_none_or(|it| it.ip().is_loopback() && !own.ip().is_loopback()) {
            self.address = Some(own);
            if let Phase::Running(job) = &mut self.phase {
                job.must_record = true;
            }
        }
    }

    /// This node if it stays, and as many as can be of those with ranks in the generation. So a
    /// majority that elects another coordinator has a node without which the generation commits nothing.
    fn choose_voters(&self, is_staying: bool) -> Vec<Voter> {
        let (Phase::Running(job), Some(replica)) = (&self.phase, &self.replica) else {
            return Vec::new();
        };
        let Some(own) = self.address else { return replica.voters().list.clone() };
        let with_ranks = job.policy.nodes_with_ranks();
        let voter = |(&node, link): (&u32, &ConnectionId)| {
            let member = &self.members.connected[link];
            let mut address = match *link {
                LOCAL => is_staying.then_some(own)?,
                _ => member.address.filter(|_| job.policy.keeps(node))?,
            };
            // It is on this host.
            if address.ip().is_loopback() && !own.ip().is_loopback() {
                address.set_ip(own.ip());
            }
            let identity = member.greeting.identity.clone();
            Some((Voter { identity, node, address }, member.peer.is_overdue()))
        };
        let is_idle = |it: &Voter| it.node != self.node && !with_ranks.contains(&it.node);
        let mut all: Vec<_> = self.members.numbered.iter().filter_map(voter).collect();
        all.sort_by_cached_key(|(it, is_overdue)| {
            (it.node != self.node, is_idle(it), *is_overdue, !replica.voters().has(&it.identity))
        });
        let fit = all.iter().filter(|(it, _)| !is_idle(it)).count();
        let count = VOTER_COUNTS.into_iter().rfind(|count| *count <= fit).unwrap_or(1);
        let mut chosen: Vec<_> = all.into_iter().take(count).map(|(voter, _)| voter).collect();
        chosen.sort_by_key(|voter| voter.node);
        chosen
    }

    pub(super) fn record(&mut self, now: Moment) {
        let list = self.choose_voters(true);
        match (&self.replica, &mut self.phase) {
            (Some(replica), _) if list.len() > 1 || list != replica.voters().list => {
                self.propose(list, now)
            }
            // There is nobody to tell.
            (_, Phase::Running(job)) => job.hear_voters(),
            _ => {}
        }
    }

    pub(super) fn hand_over(&mut self, now: Moment) {
        match (self.choose_voters(false), &mut self.phase) {
            (list, Phase::Running(job)) if list.iter().all(|it| it.node == self.node) => {
                job.hear_voters();
                job.policy.stop_instead(now);
            }
            (list, _) => self.propose(list, now),
        }
    }

    fn propose(&mut self, list: Vec<Voter>, now: Moment) {
        let (Phase::Running(job), Some(replica)) = (&self.phase, &mut self.replica) else { return };
        let members = self.members.connected.values().map(|it| &it.greeting);
        let nodes = members.filter_map(|it| Some((it.identity.clone(), it.node?)));
        let recorded = RecordedJob {
            run_id: self.settings.run_id.clone(),
            seed: self.settings.seed.clone(),
            nodes: nodes.collect(),
            policy: &job.policy,
            report: job.report.clone(),
            written_at: now,
        };
        let recorded = serde_json::value::to_raw_value(&recorded).expect("it is plain data");
        let old = replica.voters();
        let epoch = old.epoch + u64::from(list != old.list || replica.is_log_full());
        replica.propose(Voters { job: old.job.clone(), epoch, list }, recorded.into(), now);
        self.follow_replica(None, true, now);
    }

    pub(super) fn hear_voter(&mut self, link: ConnectionId, message: Message, now: Moment) {
        let Some(replica) = &mut self.replica else { return };
        let was_proposing = replica.is_proposing();
        replica.receive(message, now);
        self.follow_replica(Some(link), was_proposing, now);
    }

    /// Sends its messages, and acts on what has been agreed.
    pub(super) fn follow_replica(
        &mut self,
        last_heard: Option<ConnectionId>,
        was_proposing: bool,
        now: Moment,
    ) {
        let Some(replica) = &mut self.replica else { return };
        for (voter, message) in replica.take_messages() {
            let link =
                voter.map_or(last_heard, |it| self.members.identities.get(&it.identity).copied());
            let order = Order::Consensus(Box::new(message));
            self.actions.extend(link.map(|link| Action::Send(vec![link], order)));
        }
        let is_own = replica.record.coordinator == self.members.first.identity;
        let (is_decided, is_voter) = (was_proposing && !replica.is_proposing(), replica.is_voter());
        let is_new_epoch = self.known_voters.epoch != replica.voters().epoch;
        if is_new_epoch {
            self.tell_of_voters();
        }
        match &mut self.phase {
            Phase::Electing(_) if is_new_epoch => self.give_way(),
            Phase::Electing(_) if is_decided && is_own => self.begin_gathering(now),
            Phase::Running(_) | Phase::Gathering(_) if !is_own => {
                self.step_down("another launcher has been elected".to_owned())
            }
            Phase::Running(_) if !is_voter => {
                self.step_down("it has handed over, being drained".to_owned())
            }
            Phase::Running(job) if is_decided => job.hear_voters(),
            _ => {}
        }
    }

    pub(super) fn tell_of_voters(&mut self) {
        let Some(replica) = &self.replica else { return };
        let voters = replica.voters().clone();
        // The former ones can pass it on, should it not reach the new.
        let former = std::mem::replace(&mut self.known_voters, voters.clone());
        let all =
            voters.list.iter().chain(former.list.iter().filter(|it| !voters.has(&it.identity)));
        let links = all.filter_map(|it| self.members.identities.get(&it.identity));
        self.send_record(links.copied().filter(|link| *link != LOCAL).collect());
        match self.phase {
            Phase::Running(_) => self.send_to_nodes(Order::Voters(voters)),
            _ => self.send_to_all(Order::Voters(voters)),
        }
    }

    pub(super) fn send_record(&mut self, links: Vec<ConnectionId>) {
        let record = self.replica.as_ref().map(|it| Box::new(Message::Record(it.record.clone())));
        self.actions.extend(record.map(|it| Action::Send(links, Order::Consensus(it))));
    }

    /// One that missed its plan and has joined again has no vote, though it has its identity.
    fn is_linked(&self, voter: &Voter) -> bool {
        let is_it = |it: &Member| match self.phase {
            Phase::Running(_) => it.greeting.node == Some(voter.node),
            _ => true,
        };
        voter.node == self.node || self.members.with_identity(&voter.identity).is_some_and(is_it)
    }

    pub(super) fn has_majority(&self) -> bool {
        self.replica
            .as_ref()
            .is_none_or(|replica| replica.voters().are_most(|it| self.is_linked(it)))
    }

    pub(super) fn check_majority(&mut self) {
        let is_elected = matches!(self.phase, Phase::Gathering(_) | Phase::Running(_));
        if let Some(replica) = self.replica.as_ref().filter(|_| is_elected && !self.has_majority())
        {
            let is_lost = |it: &&Voter| !self.is_linked(it);
            let lost =
                numbered("node", replica.voters().list.iter().filter(is_lost).map(|it| it.node));
            self.step_down(format!("as the coordinator it lost {lost}, and so its majority"));
        }
    }

    /// For a founder or a candidate, in favour of another.
    pub fn give_way(&mut self) {
        self.step_down("it has given way to another".to_owned());
    }

    fn step_down(&mut self, why: String) {
        if let Phase::Running(_) = std::mem::replace(&mut self.phase, Phase::GivenWay(why)) {
            self.actions.push_back(Action::Store(StoreCommand::Stop));
        }
        self.replica.iter_mut().for_each(Replica::withdraw);
        let links: Vec<_> = self.members.connected.keys().copied().collect();
        links.into_iter().for_each(|link| _ = self.close(link));
    }

    pub fn has_given_way(&self) -> bool {
        matches!(self.phase, Phase::GivenWay(_))
    }

    /// The replica, and why it has given way.
    pub fn into_remains(self) -> (Option<Replica>, String) {
        let Phase::GivenWay(why) = self.phase else { return (self.replica, String::new()) };
        (self.replica, why)
    }
}
