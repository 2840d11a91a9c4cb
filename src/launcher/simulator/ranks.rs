//! A node's rank processes, and the executor that starts and signals them.

use std::collections::VecDeque;
use std::time::Duration;

use libc::{SIGABRT, SIGKILL, SIGSEGV, SIGTERM};

use super::elastic::Wake;
use super::scenario::{Hit, SECOND, up_to};
use super::world::{Step, World};
use crate::job::agent::Asker;
use crate::launcher::Restart;
use crate::launcher::machines::agent::{Event, RankCommand};
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::{Note, RankEvent, RankOrder};
use crate::launcher::survey::Survey;

#[derive(Default)]
pub struct Executor {
    /// Slots and their restarts. The first is in its exec.
    starting: VecDeque<(u32, u32)>,
    /// Counts the execs, so that one which was given up on is not taken for a later one.
    execs: u32,
    pub slow_exec: Option<Option<Duration>>,
    pub attempt: u32,
    pub grace: Duration,
}

#[derive(Debug)]
pub struct Process {
    pub pid: i32,
    pub attempt: u32,
    /// Its end is decided, and only its exit is still to come.
    pub is_ending: bool,
    is_signalled: bool,
    pub frozen_since: Option<Duration>,
}

impl World {
    fn start(&mut self, node: usize, ranks: impl Iterator<Item = (u32, u32)>) {
        let was_idle = self.hosts[node].ranks.starting.is_empty();
        self.hosts[node].ranks.starting.extend(ranks);
        if was_idle {
            self.begin_exec(node);
        }
    }

    fn begin_exec(&mut self, node: usize) {
        let usual = Some(up_to(&mut self.rng, SECOND / 200));
        let executor = &mut self.hosts[node].ranks;
        executor.execs += 1;
        let step = Step::Spawned(executor.execs);
        if !executor.starting.is_empty()
            && let Some(time) = executor.slow_exec.take().unwrap_or(usual)
        {
            self.after(time, node, step);
        }
    }

    fn stop(&mut self, node: usize, signal: i32) {
        if signal == SIGKILL {
            self.hosts[node].ranks.grace = Duration::ZERO;
        }
        self.hosts[node].slots.clone().for_each(|rank| self.signal(node, rank, signal));
        self.hosts[node].ranks.execs += 1;
        for (rank, _) in std::mem::take(&mut self.hosts[node].ranks.starting) {
            let (signal, at) = (Some(signal), self.clock(node));
            self.exit(
                node,
                Ending { slot: rank, signal, stopped_with: signal, at, ..Ending::default() },
            );
        }
    }

    pub fn execute(&mut self, node: usize, command: RankCommand) {
        if matches!(command, RankCommand::Order(RankOrder::StartAll | RankOrder::Restart { .. })) {
            self.hosts[node].slots = self.hosts[node].planned_slots.clone();
        }
        let (own, executor) = (self.hosts[node].slots.clone(), &mut self.hosts[node].ranks);
        let order = match command {
            RankCommand::Order(order) => order,
            RankCommand::SetGrace(grace) => return executor.grace = grace,
            RankCommand::Signal(_) => return,
            RankCommand::Survey(Survey { id, .. }) => {
                let (note, time) = (
                    Note::Surveyed { id, findings: Box::default() },
                    up_to(&mut self.rng, SECOND / 10),
                );
                return self.after(time, node, Step::Agent(Event::Observed(note)));
            }
            RankCommand::Finish => {
                self.check_no_rank_is_left(node);
                let time = up_to(&mut self.rng, SECOND);
                return self.after(time, node, Step::Agent(Event::RanksGone));
            }
        };
        match order {
            RankOrder::StartAll => self.start(node, own.map(|slot| (slot, 0))),
            RankOrder::Restart { slot, restarts, .. } => {
                self.start(node, [(slot, restarts)].into_iter())
            }
            RankOrder::Stop { signal, .. } => self.stop(node, signal),
            RankOrder::Kill { slot } if executor.starting.iter().any(|it| it.0 == slot) => {
                executor.starting.retain(|it| it.0 != slot);
                self.exit(node, Ending::unstarted(slot));
            }
            RankOrder::Kill { slot } => self.signal(node, slot, SIGKILL),
            RankOrder::KillWithStack { slot: rank } => self.signal(node, rank, SIGABRT),
            RankOrder::LookForFrozen => {
                let frozen = self.processes.range(own).filter(|(_, it)| it.frozen_since.is_some());
                for slot in frozen.map(|(slot, _)| *slot).collect::<Vec<_>>() {
                    self.tell_agent(node, Event::Rank(RankEvent::Frozen { slot }));
                }
            }
            RankOrder::FetchStack { slot: rank, pid } => {
                let stack = RankEvent::Stack { slot: rank, pid, stack: format!("stack of {pid}") };
                let time = up_to(&mut self.rng, SECOND);
                self.after(time, node, Step::Agent(Event::Rank(stack)));
            }
        }
    }

    pub fn spawned(&mut self, node: usize, exec: u32) {
        let executor = &mut self.hosts[node].ranks;
        let attempt = executor.attempt;
        let Some((rank, restarts)) =
            (executor.execs == exec).then(|| executor.starting.pop_front()).flatten()
        else {
            return;
        };
        self.check_may_start(rank, attempt);
        self.last_pid += 1;
        let pid = self.last_pid;
        self.processes.insert(
            rank,
            Process { pid, attempt, is_ending: false, is_signalled: false, frozen_since: None },
        );
        let work = self.scenario.work + up_to(&mut self.rng, SECOND / 10);
        let (local_rank, ending) = (
            rank - self.hosts[node].slots.start,
            Ending { slot: rank, pid, code: Some(0), ..Ending::default() },
        );
        match self.scenario.has_trainers {
            true => self.start_trainer(node, pid, rank, Asker { local_rank, attempt, restarts }),
            false => self.after(work, node, Step::Ends(ending)),
        }
        self.tell_agent(node, Event::Rank(RankEvent::Started { slot: rank, pid }));
        self.begin_exec(node);
    }

    /// Some obey after a while, and some are killed when the grace is over.
    fn signal(&mut self, node: usize, rank: u32, sent: i32) {
        let is_hit = |it: &&mut Process| !it.is_ending || it.is_signalled && sent == SIGKILL;
        let Some(process) = self.processes.get_mut(&rank).filter(is_hit) else { return };
        let goes_on = sent == SIGTERM && self.scenario.handles_sigterm;
        (process.is_ending, process.is_signalled) = (!goes_on, true);
        let (pid, grace) = (process.pid, self.hosts[node].ranks.grace);
        let grace = if sent == SIGKILL { Duration::ZERO } else { grace };
        let obeys =
            sent == SIGABRT || !goes_on && process.frozen_since.is_none() && self.rng.u32(..8) > 0;
        self.wake_trainer(node, pid, Wake::Sigterm);
        let (time, signal) =
            if obeys { (up_to(&mut self.rng, grace / 4), sent) } else { (grace, SIGKILL) };
        let (signal, stopped_with, at) = (Some(signal), Some(sent), self.clock(node) + time);
        let has_stack = sent == SIGABRT;
        let ending =
            Ending { slot: rank, pid, signal, stopped_with, at, has_stack, ..Ending::default() };
        self.after(time, node, Step::Exits(ending));
    }

    /// A process comes to its own end, unless another has come first. The exit follows later.
    pub fn end(&mut self, node: usize, ending: Ending) {
        let is_well =
            |it: &&mut Process| it.pid == ending.pid && !it.is_ending && it.frozen_since.is_none();
        let Some(process) = self.processes.get_mut(&ending.slot).filter(is_well) else { return };
        process.is_ending = true;
        let is_signalled = process.is_signalled;
        let time = up_to(&mut self.rng, SECOND / 2);
        let at = self.clock(node) + if ending.killed_from_outside { time } else { Duration::ZERO };
        let stopped_with =
            is_signalled.then_some(SIGTERM).filter(|_| self.scenario.handles_sigterm);
        self.after(time, node, Step::Exits(Ending { at, stopped_with, ..ending }));
    }

    /// A process that was killed first has no other exit.
    pub fn exit(&mut self, node: usize, ending: Ending) {
        if ending.never_started()
            || self.processes.get(&ending.slot).is_some_and(|it| it.pid == ending.pid)
        {
            self.processes.remove(&ending.slot);
            self.end_trainer(node, ending.pid);
            self.tell_agent(node, Event::Rank(RankEvent::Ended(ending)));
        }
    }

    pub fn hit(&mut self, node: usize, rank: u32, hit: Hit) {
        let is_well = |it: &&mut Process| !it.is_ending && it.frozen_since.is_none();
        let Some(process) = self.processes.get_mut(&rank).filter(is_well) else { return };
        let base = Ending { slot: rank, pid: process.pid, ..Ending::default() };
        self.hits.insert(base.pid, node);
        let ending = match hit {
            Hit::Crash => Ending { signal: Some(SIGSEGV), has_stack: true, ..base },
            Hit::Exit => Ending { code: Some(3), ..base },
            Hit::Kill => Ending { signal: Some(SIGKILL), killed_from_outside: true, ..base },
            // No timeout watches a rank of the first start that has not joined.
            _ if self
                .trainers
                .all
                .get(&base.pid)
                .is_some_and(|it| it.entry.is_none() && it.asker.restarts == 0) =>
            {
                return;
            }
            _ if self.scenario.has_trainers => {
                process.frozen_since = Some(self.now).filter(|_| hit == Hit::Freeze);
                return self.hit_trainer(node, base.pid, hit);
            }
            _ => {
                process.is_ending = hit == Hit::Abort;
                process.frozen_since = Some(self.now).filter(|_| hit == Hit::Freeze);
                let time = if hit == Hit::Abort { Duration::ZERO } else { SECOND * 3 };
                return self.after(time, 0, Step::StoreNotices { rank, pid: base.pid, hit });
            }
        };
        self.end(node, ending);
        if self.scenario.rules.restart == Restart::All && !self.scenario.has_trainers {
            self.fail_in_turn(rank);
        }
    }

    /// A scheduler's SIGTERM, which the launcher knows nothing of.
    pub fn terminate(&mut self, node: usize, slot: u32) {
        let Some(pid) = self.processes.get(&slot).map(|process| process.pid) else { return };
        match self.scenario.handles_sigterm {
            true => self.wake_trainer(node, pid, Wake::Sigterm),
            false => {
                self.end(node, Ending { slot, pid, signal: Some(SIGTERM), ..Ending::default() })
            }
        }
    }

    /// A few peers fail too, and may exit first. Some say that they lost a peer, or the store
    /// knows that it told them. Others, as in NCCL,
    /// can be told from the cause only by the time, which is known to within the network's delay.
    fn fail_in_turn(&mut self, victim: u32) {
        for _ in 0..self.rng.u32(..4) {
            let (rank, lost_peer) = (self.rng.u32(..self.layout.slot_count()), self.rng.bool());
            let peer = self.processes.get(&rank).filter(|it| !self.hits.contains_key(&it.pid));
            let Some(pid) = peer.map(|process| process.pid) else { continue };
            let least = if lost_peer { Duration::ZERO } else { self.scenario.longest_delay * 2 };
            let time = least + up_to(&mut self.rng, SECOND / 10);
            let via_store = lost_peer && self.rng.bool();
            if via_store {
                self.told.insert(rank, (victim, self.clock(0) - self.scenario.longest_delay));
            }
            let lost_peer = lost_peer && !via_store;
            let ending = Ending { slot: rank, pid, code: Some(1), lost_peer, ..Ending::default() };
            self.after(time, self.layout.node_of(rank) as usize, Step::Ends(ending));
        }
    }
}
