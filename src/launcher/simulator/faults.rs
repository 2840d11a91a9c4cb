//! When the planned faults come, and what each does to its host.

use std::time::Duration;

use omnipaxos::messages::sequence_paxos::PaxosMsg;

use super::network::Barrier;
use super::scenario::{COORDINATOR, Fault, Occasion, Planned, SECOND, When, up_to};
use super::world::{Step, World};
use crate::launcher::machines::agent;
use crate::launcher::machines::consensus::Message;
use crate::launcher::machines::message::Order;

impl World {
    /// Lets loose the faults that wait for this.
    pub fn reach(&mut self, occasion: Occasion) {
        let count = self.occasions.entry(occasion).or_default();
        let when = When::On(occasion, std::mem::replace(count, *count + 1));
        let due: Vec<_> =
            self.scenario.faults.iter().filter(|it| it.when == when).copied().collect();
        for mut planned in due {
            self.trainers.record.count(match (occasion, planned.node) {
                (Occasion::Vote, _) => "coordinators hit in a vote",
                (Occasion::Rejoin, COORDINATOR) => "coordinators hit in a rejoin",
                (Occasion::Rejoin, _) => "faults during rejoins",
                (Occasion::Proposal, _) => "coordinators hit in a proposal",
                (Occasion::ChangeOfVoters, _) => "coordinators hit in a change of voters",
                (Occasion::Election, _) => "coordinators hit when just elected",
            });
            if planned.node == COORDINATOR {
                planned.node = self.coordinator;
            }
            let time = up_to(&mut self.rng, self.scenario.longest_delay * 3);
            self.after(time, planned.node, Step::Fault(planned));
        }
    }

    /// For each that the coordinator on this node sends to another.
    pub fn note_order(&mut self, node: usize, order: &Order) {
        let (epoch, message) = match order {
            Order::Elected => {
                self.coordinator = node;
                return self.reach(Occasion::Election);
            }
            Order::Consensus(it) => match &**it {
                Message::Paxos { epoch, message } => (*epoch, &message.msg),
                _ => return,
            },
            _ => return,
        };
        let entry = match message {
            PaxosMsg::AcceptDecide(it) => it.entries.last(),
            PaxosMsg::AcceptSync(it) => it.log_sync.suffix.last(),
            _ => None,
        };
        if let Some(entry) = entry {
            self.coordinator = node;
            self.reach(Occasion::Proposal);
            if entry.voters.epoch > epoch {
                self.reach(Occasion::ChangeOfVoters);
            }
        }
    }

    /// A partition catches the report itself. Any other fault comes right behind it.
    pub fn inflict_at_the_end(&mut self, planned: Planned) {
        match planned.fault {
            Fault::Partition { .. } => self.inflict(planned),
            _ => self.after(Duration::ZERO, planned.node, Step::Fault(planned)),
        }
    }

    pub fn inflict(&mut self, planned: Planned) {
        let Planned { node, fault, is_harmless, .. } = planned;
        let harm = Some(fault).filter(|_| !is_harmless);
        self.harms.extend(harm);
        self.hosts[node].harms.extend(harm);
        if self.scenario.has_trainers {
            self.note_fault(node, fault);
        }
        let is_running =
            self.processes.range(self.hosts[node].slots.clone()).any(|(_, it)| !it.is_ending);
        self.is_doomed |= is_running && matches!(fault, Fault::Crash { .. } | Fault::Interrupt(_));
        let (now, host) = (self.now, &mut self.hosts[node]);
        match fault {
            Fault::SlowExec(time) => host.ranks.slow_exec = Some(time),
            Fault::Pause(length) => {
                let start = if now < host.pause.end { host.pause.start } else { now };
                host.pause = start..host.pause.end.max(now + length);
                self.after(length, node, Step::Resume);
            }
            Fault::Partition { length, up, down } => {
                host.cut_off_since = Some(now);
                for (until, _) in host.blocked_until.iter_mut().zip([up, down]).filter(|it| it.1) {
                    *until = (*until).max(now + length);
                }
            }
            Fault::Split { length, up, down, side, others } => {
                let (side, until) = (side | 1 << node, now + length);
                let ways = [(up, side, others & !side), (down, others & !side, side)];
                let ways = ways.into_iter().filter(|(is_cut, ..)| *is_cut);
                self.barriers.extend(ways.map(|(_, from, to)| Barrier { from, to, until }));
            }
            Fault::Cut { was_closed } => self
                .links_of(node)
                .into_iter()
                .for_each(|(way, link)| self.cut(link, way, was_closed)),
            Fault::Crash { closes_sockets } => {
                host.has_crashed = true;
                self.vanish(node, closes_sockets);
            }
            Fault::Reboot { closes_sockets, away } => {
                (host.has_crashed, host.away) = (true, away);
                self.vanish(node, closes_sockets);
            }
            Fault::Drain { hits_ranks, away } => {
                host.away = away;
                host.slots
                    .clone()
                    .filter(|_| hits_ranks)
                    .for_each(|slot| self.terminate(node, slot));
                let (signal, time) = (libc::SIGTERM, up_to(&mut self.rng, SECOND / 5));
                self.after(time, node, Step::Agent(agent::Event::Interrupt { signal, grace: None }))
            }
            Fault::Interrupt(signal) => {
                self.was_hurried |= node == 0 && (self.is_over || !host.has_plan);
                self.tell_agent(node, agent::Event::Interrupt { signal, grace: None })
            }
            Fault::Rank(local, hit) => {
                let slot = host.slots.clone().nth(local as usize);
                slot.into_iter().for_each(|slot| self.hit(node, slot, hit))
            }
            Fault::StoreFails => {}
            Fault::StatusRequest => self.tell_agent(node, agent::Event::StatusWanted),
        }
    }

    /// The launcher has ended, and its ranks die with it.
    pub fn vanish(&mut self, node: usize, closes_sockets: bool) {
        self.hosts[node].slots.clone().for_each(|slot| _ = self.processes.remove(&slot));
        self.hosts[node]
            .away
            .take()
            .into_iter()
            .for_each(|time| self.after(time, node, Step::Boot));
        for (way, link) in self.links_of(node) {
            if self.scenario.has_trainers && self.hosts[node].has_crashed {
                self.lose_unsent(link, way);
            }
            if closes_sockets {
                self.end_link(link, way, false)
            } else {
                self.forget_link(link, way)
            }
        }
        self.hosts[node].is_powered_off = !closes_sockets;
        if closes_sockets {
            self.stop_calls(node);
        }
        // An aborting rank waits no longer for this store.
        std::mem::take(&mut self.hosts[node].backlog)
            .into_iter()
            .for_each(|it| self.take(node, it));
    }
}
