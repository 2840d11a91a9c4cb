//! A rank that runs the loop of `docs/elastic.md`. Its weights are a hash of the steps applied.

use std::collections::BTreeMap;
use std::time::Duration;

use super::guarantees::Record;
use super::store::FromRank;
use crate::job::agent::{Answer, Asker, Entry, Question, Request};
use crate::job::generation::Standing;
use crate::launcher::machines::agent::Event;
use crate::launcher::machines::ending::Ending;
use crate::launcher::simulator::network::{Payload, UP};
use crate::launcher::simulator::scenario::{Hit, Occasion, SECOND, up_to};
use crate::launcher::simulator::world::{Step, World};
use crate::store::request::{Collective, REVOKED, Reply};
use crate::store::vote::{Ballot, Decision};
use crate::{Kind, Result};

const STEP_TIME: Duration = Duration::from_millis(500);
const SAVE_EVERY: u64 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weights {
    pub step: u64,
    pub history: u64,
}

#[derive(Clone, Debug)]
pub enum Wake {
    Join,
    Computed,
    Answer(Answer),
    /// From the store of this generation.
    Reply(u64, Result<Reply>),
    Sigterm,
    /// The time that it may be frozen for is over.
    MissedHeartbeats,
}

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    Joining,
    Copying,
    Computing,
    Voting,
    Hanging,
}

pub struct Trainer {
    node: usize,
    pub slot: u32,
    pub asker: Asker,
    pub entry: Option<Entry>,
    pub weights: Option<Weights>,
    /// Its votes in this generation.
    pub votes: u32,
    standing: Standing,
    doing: Doing,
    is_connected: bool,
    /// It has this generation's state.
    is_ok: bool,
    has_sigterm: bool,
    is_stopping: bool,
}

#[derive(Default)]
pub struct Trainers {
    /// By pid, which is also the id of its question.
    pub all: BTreeMap<i32, Trainer>,
    saved: Weights,
    pub record: Record,
}

impl World {
    fn trainer(&mut self, pid: i32) -> &mut Trainer {
        self.trainers.all.get_mut(&pid).unwrap()
    }

    pub fn start_trainer(&mut self, node: usize, pid: i32, slot: u32, asker: Asker) {
        let (entry, weights, votes, is_connected, is_ok, has_sigterm, is_stopping) =
            Default::default();
        let (standing, doing) = (Standing::New(0), Doing::Joining);
        let trainer = Trainer {
            node,
            slot,
            asker,
            entry,
            weights,
            votes,
            standing,
            doing,
            is_connected,
            is_ok,
            has_sigterm,
            is_stopping,
        };
        self.trainers.all.insert(pid, trainer);
        let time = up_to(&mut self.rng, SECOND);
        self.after(time, node, Step::Trainer(pid, Wake::Join));
    }

    /// Its process has gone, and its connection with it.
    pub fn end_trainer(&mut self, node: usize, pid: i32) {
        if self.trainers.all.contains_key(&pid) {
            self.tell_store(node, pid, FromRank::Closed);
            self.trainers.all.remove(&pid);
        }
    }

    fn tell_store(&mut self, node: usize, pid: i32, message: FromRank) {
        let trainer = self.trainer(pid);
        let Some(entry) = trainer.entry.as_ref().filter(|_| trainer.is_connected) else { return };
        let generation = entry.lineage.generation;
        let host = &self.hosts[node];
        if host.store.generation == Some(generation) {
            self.store_hears(node, None, pid, generation, message)
        } else if host.relay == Some(generation) {
            self.send(node, UP, Payload::FromRank(pid, generation, message))
        } else if matches!(message, FromRank::Arrive(_)) {
            self.tell_of_lost_store(node, pid, generation)
        }
    }

    fn tell_of_lost_store(&mut self, node: usize, pid: i32, generation: u64) {
        let reply = Wake::Reply(generation, Err(Kind::PeerLost.error("the store is lost")));
        self.after(Duration::ZERO, node, Step::Trainer(pid, reply));
    }

    /// The node's relay or server has ended.
    pub fn lose_store(&mut self, node: usize) {
        self.hosts[node].relay = None;
        let own = self.trainers.all.iter().filter(|(_, it)| it.node == node);
        let entered =
            own.filter_map(|(pid, it)| Some((*pid, it.entry.as_ref()?.lineage.generation)));
        for (pid, generation) in entered.collect::<Vec<_>>() {
            self.tell_of_lost_store(node, pid, generation);
        }
    }

    fn ask(&mut self, node: usize, pid: i32, question: Question) {
        let event = Event::Asked(pid as u64, self.trainer(pid).asker, question);
        self.after(Duration::ZERO, node, Step::Agent(event));
    }

    fn quit(&mut self, node: usize, pid: i32, code: i32) {
        self.tell_store(node, pid, FromRank::Leave);
        let trainer = self.trainer(pid);
        (trainer.is_connected, trainer.doing) = (false, Doing::Hanging);
        let (slot, lost_peer) = (trainer.slot, code != 0);
        self.end(node, Ending { slot, pid, code: Some(code), lost_peer, ..Ending::default() });
    }

    pub fn hit_trainer(&mut self, node: usize, pid: i32, hit: Hit) {
        match hit {
            Hit::Hang => self.trainer(pid).doing = Doing::Hanging,
            Hit::Freeze => self.after(SECOND * 3, node, Step::Trainer(pid, Wake::MissedHeartbeats)),
            _ => {
                self.tell_store(node, pid, FromRank::Abort(42));
                self.quit(node, pid, 42);
            }
        }
    }

    pub fn wake_trainer(&mut self, node: usize, pid: i32, wake: Wake) {
        let Some(trainer) = self.trainers.all.get_mut(&pid) else { return };
        let Some(process) = self.processes.get(&trainer.slot).filter(|it| it.pid == pid) else {
            return;
        };
        let generation = trainer.entry.as_ref().map(|it| it.lineage.generation);
        match (wake, trainer.doing) {
            (Wake::MissedHeartbeats, _) => self.tell_store(node, pid, FromRank::Silent),
            _ if process.frozen_since.is_some() || process.is_ending => {}
            (Wake::Sigterm, _) => trainer.has_sigterm = true,
            (Wake::Join, Doing::Joining) => {
                self.ask(node, pid, Question::Enter(Request::default()))
            }
            (Wake::Answer(Answer::Enter(entry)), Doing::Joining) => self.enter(node, pid, *entry),
            (Wake::Answer(Answer::Done), Doing::Joining) => self.quit(node, pid, 0),
            (Wake::Answer(_), Doing::Joining) => self.quit(node, pid, 1),
            (Wake::Reply(of, outcome), Doing::Copying) if Some(of) == generation => {
                if outcome.is_ok() {
                    (trainer.weights, trainer.is_ok) =
                        (self.trainers.record.first_weights(of), true);
                }
                self.compute(node, pid);
            }
            (Wake::Computed, Doing::Computing) if trainer.has_sigterm && !trainer.is_stopping => {
                self.ask(node, pid, Question::Stop)
            }
            (Wake::Answer(Answer::Stop(is_for_all)), Doing::Computing) => {
                trainer.is_stopping = is_for_all;
                self.vote(node, pid)
            }
            (Wake::Computed, Doing::Computing) => self.vote(node, pid),
            (Wake::Reply(of, outcome), Doing::Voting) if Some(of) == generation => {
                self.obey(node, pid, outcome)
            }
            _ => {}
        }
    }

    fn enter(&mut self, node: usize, pid: i32, entry: Entry) {
        self.check_entry(pid, &entry);
        let (Entry { placement, lineage, .. }, saved) = (entry.clone(), self.trainers.saved);
        let trainer = self.trainers.all.get_mut(&pid).unwrap();
        trainer.standing = match trainer.entry.replace(entry) {
            Some(_) => trainer.standing.after_rejoin(
                trainer.weights.map(|it| it.step),
                &lineage,
                placement.rank,
            ),
            None => Standing::New(lineage.step),
        };
        (trainer.is_connected, trainer.votes, trainer.is_ok) = (true, 0, lineage.stale_ranks == 0);
        if lineage.donor.is_none_or(|donor| donor == placement.rank) {
            let weights = if lineage.donor.is_some() { trainer.weights.unwrap() } else { saved };
            trainer.weights = Some(self.trainers.record.begin_with(lineage.generation, weights));
        }
        self.tell_store(
            node,
            pid,
            FromRank::Connect { rank: placement.rank, world_size: placement.world_size },
        );
        if lineage.stale_ranks == 0 {
            return self.compute(node, pid);
        }
        self.trainer(pid).doing = Doing::Copying;
        self.tell_store(node, pid, FromRank::Arrive(Collective::Barrier));
    }

    fn compute(&mut self, node: usize, pid: i32) {
        self.trainer(pid).doing = Doing::Computing;
        let time = STEP_TIME + up_to(&mut self.rng, STEP_TIME / 10);
        self.after(time, node, Step::Trainer(pid, Wake::Computed));
    }

    fn vote(&mut self, node: usize, pid: i32) {
        let trainer = self.trainer(pid);
        let step = trainer.weights.filter(|_| trainer.is_ok).map(|it| it.step + 1);
        (trainer.doing, trainer.votes) = (Doing::Voting, trainer.votes + 1);
        let ballot = Ballot { step, wants_stop: trainer.is_stopping };
        if step.is_some() {
            trainer.standing = trainer.standing.after_voting_ok();
            self.check_vote(pid);
        }
        self.tell_store(node, pid, FromRank::Arrive(Collective::Vote(ballot)));
        self.reach(Occasion::Vote);
    }

    fn obey(&mut self, node: usize, pid: i32, outcome: Result<Reply>) {
        let decision = match outcome {
            Ok(Reply::Done) => Decision::COMMIT,
            Ok(reply) => Decision::from_bits(reply.into_number().unwrap() as u32),
            Err(error) if error.kind == Kind::PeerLost => Decision::REJOIN,
            Err(error) if error.kind == Kind::Timeout => Decision::default(),
            Err(error) => panic!("one history: {error}"),
        };
        self.check_verdict(pid, decision);
        let last = self.scenario.work.div_duration_f64(STEP_TIME) as u64;
        let trainer = self.trainers.all.get_mut(&pid).unwrap();
        let Some(Entry { placement, lineage, .. }) = &trainer.entry else { unreachable!() };
        let after = Some(lineage.generation);
        if decision.commit {
            let Weights { step, history } = trainer.weights.unwrap();
            if step == last {
                self.trainers.record.is_complete = true;
                return self.quit(node, pid, 0);
            }
            let history = (history ^ lineage.generation)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(step);
            let weights = *trainer.weights.insert(Weights { step: step + 1, history });
            if placement.rank == 0 && (decision.stop || weights.step.is_multiple_of(SAVE_EVERY)) {
                self.trainers.saved = weights;
            }
            match decision {
                Decision { stop: true, .. } => return self.quit(node, pid, 0),
                Decision { rejoin: false, .. } => return self.compute(node, pid),
                _ => {}
            }
        }
        let step = trainer.standing.step_to_bring(trainer.weights.map(|it| it.step));
        if !decision.rejoin {
            self.trainers.record.count("revocations");
            self.tell_store(node, pid, FromRank::Abort(REVOKED));
        }
        self.tell_store(node, pid, FromRank::Leave);
        let trainer = self.trainer(pid);
        (trainer.is_connected, trainer.doing) = (false, Doing::Joining);
        self.ask(
            node,
            pid,
            Question::Enter(Request { after, step, has_revoked: !decision.rejoin }),
        );
        self.reach(Occasion::Rejoin);
    }
}
