//! A later coordinator's beginning. It is elected once a majority of the voters have linked to it
//! and agreed on a record in its name. Then it waits for the other nodes, and takes the job over.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::Job;
use super::record::RecordedJob;
use super::{Action, ConnectionId, Coordinator, Phase};
use crate::launcher::machines::consensus::Replica;
use crate::launcher::machines::greeting::Bid;
use crate::launcher::machines::message::Order;
use crate::launcher::machines::policy::{Loss, Policy, Returned};
use crate::launcher::machines::settings::Settings;
use crate::launcher::machines::timers::{Countdown, handshake_time};
use crate::launcher::machines::{LOCAL, Moment};
use crate::launcher::report::Report;
use crate::text::malformed;
use crate::units::show_duration;

/// A spare that takes longer than this joins again, which costs the job nothing.
const TIME_FOR_SPARES: Duration = Duration::from_millis(500);

pub struct Candidacy {
    bid: Bid,
    /// For a majority to link. `None` while one has.
    time: Option<Countdown>,
}

impl Candidacy {
    pub fn next_timer(&self) -> Option<Moment> {
        self.time.map(|it| it.next_timer())
    }

    /// One that is no voter cannot be elected, but has the record for those that can.
    pub fn takes(&self, bid: Option<Bid>, is_voter: bool) -> bool {
        bid < Some(self.bid) && (self.bid.is_voter || is_voter)
    }
}

pub struct Gathering {
    job: RecordedJob<Policy>,
    patience: Countdown,
    time_for_spares: Option<Moment>,
    /// Those before this identity were not awaited at the last look, so a long wait costs little.
    first_awaited: String,
}

impl Gathering {
    pub fn next_timer(&self) -> Moment {
        self.time_for_spares.into_iter().fold(self.patience.next_timer(), Moment::min)
    }

    pub fn expects(&self, identity: &str) -> bool {
        self.job.nodes.get(identity).is_some_and(|node| self.job.policy.has_node(*node))
    }
}

impl Coordinator {
    pub fn candidate(
        settings: Settings,
        node: u32,
        replica: Replica,
        bid: Bid,
        absent: BTreeMap<String, Loss>,
        now: Moment,
    ) -> Self {
        let phase = Phase::Electing(Candidacy { bid, time: None });
        let own = replica.voters().list.iter().find(|voter| voter.node == node);
        let (known_voters, address) = (replica.voters().clone(), own.map(|voter| voter.address));
        let mut it = Self {
            replica: Some(replica),
            known_voters,
            address,
            absent,
            ..Self::new(settings, node, phase, now)
        };
        it.advance(now);
        it
    }

    /// A candidate or a founder serves its own agent, and ends if that no longer needs it.
    pub fn is_wanted(&self, is_agent_seeking: bool) -> bool {
        match self.phase {
            Phase::Electing(_) => is_agent_seeking,
            Phase::Meeting(_) => self.has_local_agent(),
            _ => true,
        }
    }

    pub(super) fn greet_returning(&mut self, link: ConnectionId) {
        let Some(replica) = self.replica.as_ref().filter(|_| link != LOCAL) else { return };
        let (identity, can_be_elected) =
            (&self.members.connected[&link].greeting.identity, replica.is_voter());
        if replica.voters().has(identity) {
            self.send_record(vec![link]);
            self.replica.iter_mut().for_each(Replica::campaign);
        }
        if !can_be_elected {
            self.close(link);
        } else if matches!(self.phase, Phase::Gathering(_)) {
            self.actions.push_back(Action::Send(vec![link], Order::Elected));
        }
    }

    pub(super) fn advance_election(&mut self, now: Moment) {
        let has_majority = matches!(self.phase, Phase::Electing(_)) && self.has_majority();
        let (Phase::Electing(Candidacy { bid, time }), Some(replica)) =
            (&mut self.phase, &mut self.replica)
        else {
            return;
        };
        if has_majority && bid.is_voter {
            *time = None;
            if !replica.is_proposing() {
                replica.propose(replica.voters().clone(), replica.record.job.clone(), now);
            }
            return self.follow_replica(None, true, now);
        }
        let length = handshake_time(self.settings.node_timeout.unwrap_or_default());
        if time.get_or_insert(Countdown::new(length, now)).has_expired(now) {
            self.give_way();
        }
    }

    pub(super) fn begin_gathering(&mut self, now: Moment) {
        let (Some(replica), Some(pace)) = (&self.replica, self.pace()) else { return };
        let (job, learnt_at) = (
            serde_json::from_str::<RecordedJob<Policy>>(replica.record.job.get()),
            replica.learnt_at,
        );
        let mut job = match job {
            Ok(job) => job,
            Err(error) => {
                self.admit(LOCAL, self.members.first.clone(), now);
                let why = format!("the voters have {}", malformed("record", &error));
                return self.finish(Report::of_launcher(why), now);
            }
        };
        let written_at = job.written_at;
        job.policy.move_to_our_clock(|at| at.saturating_add(learnt_at).saturating_sub(written_at));
        job.written_at = learnt_at;
        let Settings { run_id, seed, rules, .. } = &mut self.settings;
        (*run_id, *seed, *rules) =
            (job.run_id.clone(), job.seed.clone(), job.policy.rules().clone());
        let (patience, time_for_spares) =
            (Countdown::new(pace.patience(), now), Some(now + TIME_FOR_SPARES));
        let gathering = Gathering { job, patience, time_for_spares, first_awaited: String::new() };
        let strangers = self.members.identities.iter().filter(|(it, _)| !gathering.expects(it));
        let mut strangers: Vec<_> = strangers.map(|(_, link)| *link).collect();
        strangers.sort_unstable();
        for link in strangers {
            self.actions.push_back(Action::Send(
                vec![link],
                Order::Excluded("the job had gone on without it".to_owned()),
            ));
            self.close(link);
        }
        self.phase = Phase::Gathering(Box::new(gathering));
        self.admit(LOCAL, self.members.first.clone(), now);
        self.send_to_all(Order::Elected);
    }

    pub(super) fn advance_gathering(&mut self, now: Moment) {
        let has_majority = matches!(self.phase, Phase::Gathering(_)) && self.has_majority();
        let Phase::Gathering(gathering) = &mut self.phase else { return };
        gathering.time_for_spares.take_if(|at| *at <= now);
        let is_late = gathering.patience.has_expired(now);
        let Gathering {
            job: RecordedJob { nodes, policy, report, .. },
            time_for_spares,
            first_awaited,
            ..
        } = &mut **gathering;
        let is_awaited =
            |&(identity, node): &(&String, &u32)| match self.members.with_identity(identity) {
                Some(member) => member.state.is_none(),
                None if self.absent.contains_key(identity) || !policy.has_node(*node) => false,
                // Those that have had the report have gone.
                None => time_for_spares.is_some() || !(policy.is_spare(*node) || report.is_some()),
            };
        let mut from_there =
            nodes.range(first_awaited.clone()..).chain(nodes.range(..first_awaited.clone()));
        match from_there.find(is_awaited) {
            Some((identity, _)) if !is_late => first_awaited.clone_from(identity),
            _ if has_majority => self.take_over(now),
            _ => {}
        }
    }

    fn take_over(&mut self, now: Moment) {
        let Phase::Gathering(gathering) =
            std::mem::replace(&mut self.phase, Phase::GivenWay(String::new()))
        else {
            return;
        };
        let Gathering {
            job: RecordedJob { nodes, policy, report, written_at, .. }, patience, ..
        } = *gathering;
        let (mut returned, layout) = (BTreeMap::new(), policy.layout());
        for link in self.members.connected.keys().copied().collect::<Vec<_>>() {
            let Some(member) = self.members.connected.get_mut(&link) else { continue };
            let Some((state, &node)) = member
                .state
                .take()
                .zip(nodes.get(&member.greeting.identity))
                .filter(|(it, node)| it.node == **node)
            else {
                self.close(link);
                continue;
            };
            (member.greeting.node, member.slots) = (Some(node), layout.slots(node));
            returned.insert(node, Returned { state, notes: std::mem::take(&mut member.notes) });
            self.members.numbered.insert(node, link);
        }
        let loss = |node| {
            let known = self.absent.values().find(|loss| loss.node == node);
            let silence = format!(
                "it did not find the new coordinator within {}",
                show_duration(patience.spent())
            );
            let (why, last_heard) = known
                .map_or((silence, now.saturating_sub(patience.spent())), |it| {
                    (it.why.clone(), it.last_heard)
                });
            // So what the record says of ranks came before the loss of its writer.
            let last_heard =
                if node == policy.coordinator() { last_heard.max(written_at) } else { last_heard };
            Loss { node, culprit: node, why, host: layout.host(node).to_owned(), last_heard }
        };
        let lost =
            layout.known_nodes().filter(|node| !returned.contains_key(node)).map(loss).collect();
        self.members.layout = layout.clone();
        self.tell_of_voters();
        if let Some(report) = report {
            return self.finish(*report, now);
        }
        let mut job = Job::new(self.settings.clone(), policy, now);
        job.take_over(self.node, returned, lost, now);
        self.phase = Phase::Running(Box::new(job));
    }
}
