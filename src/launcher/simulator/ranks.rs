//! A node's rank processes, and the thread that starts and signals them.

use std::collections::VecDeque;
use std::time::Duration;

use libc::{SIGABRT, SIGKILL, SIGSEGV};

use super::scenario::{Hit, SECOND, up_to};
use super::world::{Step, World};
use crate::launcher::Restart;
use crate::launcher::machines::agent::{Event, RankCommand};
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::{RankEvent, RankOrder};

#[derive(Debug)]
pub enum Work {
    Command(RankCommand),
    Spawn(u32),
    Report(RankEvent),
}

#[derive(Default)]
pub struct RankThread {
    pub work: VecDeque<Work>,
    pub is_in_exec: bool,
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
    pub frozen_since: Option<Duration>,
}

impl World {
    pub fn give_work(&mut self, node: usize, work: Option<Work>) {
        self.hosts[node].ranks.work.extend(work);
        while !self.hosts[node].ranks.is_in_exec
            && let Some(work) = self.hosts[node].ranks.work.pop_front()
        {
            match work {
                Work::Command(command) => self.execute(node, command),
                Work::Report(event) => self.tell_agent(node, Event::Rank(event)),
                Work::Spawn(rank) => {
                    let usual = Some(up_to(&mut self.rng, SECOND / 200));
                    let thread = &mut self.hosts[node].ranks;
                    thread.is_in_exec = true;
                    if let Some(time) = thread.slow_exec.take().unwrap_or(usual) {
                        self.after(time, node, Step::Spawned(rank));
                    }
                }
            }
        }
    }

    fn execute(&mut self, node: usize, command: RankCommand) {
        let (own, thread) = (self.layout.ranks(node as u32), &mut self.hosts[node].ranks);
        let order = match command {
            RankCommand::Order(order) => order,
            RankCommand::SetGrace(grace) => return thread.grace = grace,
            RankCommand::Signal(_) => return,
            RankCommand::Finish => {
                self.check_no_rank_is_left(node);
                let time = up_to(&mut self.rng, SECOND);
                return self.after(time, node, Step::Agent(Event::RanksGone));
            }
        };
        match order {
            RankOrder::StartAll(attempt) => {
                thread.attempt = attempt.number;
                own.rev().for_each(|rank| thread.work.push_front(Work::Spawn(rank)));
            }
            RankOrder::Restart { rank, .. } => thread.work.push_front(Work::Spawn(rank)),
            RankOrder::Stop { signal, .. } => own.for_each(|rank| self.signal(node, rank, signal)),
            RankOrder::KillWithStack { rank } => self.signal(node, rank, SIGABRT),
            RankOrder::FetchStack { rank, pid } => {
                let stack = RankEvent::Stack { rank, pid, stack: format!("stack of {pid}") };
                let time = up_to(&mut self.rng, SECOND);
                self.after(time, node, Step::Agent(Event::Rank(stack)));
            }
        }
    }

    pub fn spawned(&mut self, node: usize, rank: u32) {
        let attempt = self.hosts[node].ranks.attempt;
        self.check_may_start(rank, attempt);
        self.last_pid += 1;
        let pid = self.last_pid;
        self.processes.insert(rank, Process { pid, attempt, is_ending: false, frozen_since: None });
        let work = self.scenario.work + up_to(&mut self.rng, SECOND / 10);
        self.after(
            work,
            node,
            Step::Ends(Ending { rank, pid, code: Some(0), ..Ending::default() }),
        );
        self.tell_agent(node, Event::Rank(RankEvent::Started { rank, pid }));
        self.hosts[node].ranks.is_in_exec = false;
        self.give_work(node, None);
    }

    /// Some obey after a while, and some are killed when the grace is over.
    fn signal(&mut self, node: usize, rank: u32, sent: i32) {
        let Some(process) = self.processes.get_mut(&rank).filter(|it| !it.is_ending) else {
            return;
        };
        process.is_ending = true;
        let (pid, grace) = (process.pid, self.hosts[node].ranks.grace);
        let obeys = sent == SIGABRT || process.frozen_since.is_none() && self.rng.u32(..8) > 0;
        let (time, signal) =
            if obeys { (up_to(&mut self.rng, grace / 4), sent) } else { (grace, SIGKILL) };
        let (signal, stopped_with, at) = (Some(signal), Some(sent), self.clock(node) + time);
        let has_stack = sent == SIGABRT;
        let ending = Ending { rank, pid, signal, stopped_with, at, has_stack, ..Ending::default() };
        self.after(time, node, Step::Exits(ending));
    }

    /// A process comes to its own end, unless another has come first. The exit follows later.
    pub fn end(&mut self, node: usize, ending: Ending) {
        let is_well =
            |it: &&mut Process| it.pid == ending.pid && !it.is_ending && it.frozen_since.is_none();
        let Some(process) = self.processes.get_mut(&ending.rank).filter(is_well) else { return };
        process.is_ending = true;
        let time = up_to(&mut self.rng, SECOND / 2);
        let at = self.clock(node) + if ending.killed_from_outside { time } else { Duration::ZERO };
        self.after(time, node, Step::Exits(Ending { at, ..ending }));
    }

    pub fn exit(&mut self, node: usize, ending: Ending) {
        self.processes.remove(&ending.rank);
        self.give_work(node, Some(Work::Report(RankEvent::Ended(ending))));
    }

    pub fn hit(&mut self, node: usize, rank: u32, hit: Hit) {
        let is_well = |it: &&mut Process| !it.is_ending && it.frozen_since.is_none();
        let Some(process) = self.processes.get_mut(&rank).filter(is_well) else { return };
        let base = Ending { rank, pid: process.pid, ..Ending::default() };
        self.hit_pids.insert(base.pid);
        let ending = match hit {
            Hit::Crash => Ending { signal: Some(SIGSEGV), has_stack: true, ..base },
            Hit::Exit => Ending { code: Some(3), ..base },
            Hit::Kill => Ending { signal: Some(SIGKILL), killed_from_outside: true, ..base },
            Hit::Abort | Hit::Freeze => {
                process.is_ending = hit == Hit::Abort;
                process.frozen_since = Some(self.now).filter(|_| hit == Hit::Freeze);
                let time = if hit == Hit::Abort { Duration::ZERO } else { SECOND * 3 };
                return self.after(time, 0, Step::StoreNotices { rank, pid: base.pid, hit });
            }
        };
        self.end(node, ending);
        if self.scenario.rules.restart == Restart::All {
            self.fail_in_turn();
        }
    }

    /// A few peers fail too, and may exit first. Some say that they lost a peer. Others, as in NCCL,
    /// can be told from the cause only by the time, which is known to within the network's delay.
    fn fail_in_turn(&mut self) {
        for _ in 0..self.rng.u32(..4) {
            let (rank, lost_peer) = (self.rng.u32(..self.layout.world_size()), self.rng.bool());
            let Some(pid) = self.processes.get(&rank).map(|process| process.pid) else { continue };
            let least = if lost_peer { Duration::ZERO } else { self.scenario.longest_delay * 2 };
            let time = least + up_to(&mut self.rng, SECOND / 10);
            let ending = Ending { rank, pid, code: Some(1), lost_peer, ..Ending::default() };
            self.after(time, self.layout.node_of(rank) as usize, Step::Ends(ending));
        }
    }
}
