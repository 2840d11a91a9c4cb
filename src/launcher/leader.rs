//! Node 0's extra duty: hosts the stores, feeds the policy, and gives its orders to all nodes.

use std::collections::VecDeque;
use std::sync::Arc;

use nix::poll::PollFd;

use super::authority::{Authority, Ready};
use super::config::Config;
use super::context::Context;
use super::ending::{Ending, Moment, moment_of, now};
use super::mailbox::Mailbox;
use super::message::{Note, Order};
use super::nodes::{Followers, News};
use super::policy::{Accusation, Action, Event, Policy, Restart};
use super::report::{CauseKind, JobResult, Report};
use super::stall::Watchdog;
use super::status::Snapshot;
use super::stores::{Binding, Stores};
use super::unwatched::Unwatched;
use super::variables::Place;
use crate::Result;
use crate::store::{AFTERSHOCK, EventKind, JobStatus, MemberStatus, Notice};
use crate::sys::clock::Instant;

pub struct Leader {
    config: Arc<Config>,
    mailbox: Mailbox,
    place: Place,
    binding: Binding,
    policy: Policy,
    followers: Followers,
    stores: Option<Stores>,
    watchdog: Option<Watchdog>,
    unwatched: Option<Unwatched>,
    /// The warning that this attempt has had.
    warning: Option<i32>,
    processes: Vec<RankProcess>,
    /// For this node alone.
    own_orders: VecDeque<Order>,
}

#[derive(Clone, Copy, Default)]
struct RankProcess {
    /// What the store said before this was about an earlier process.
    ordered_at: Moment,
    /// While it runs.
    pid: Option<i32>,
}

impl Leader {
    pub fn new(context: &Context, place: Place, binding: Binding, followers: Followers) -> Self {
        let config = context.config.clone();
        if config.owns_process {
            super::command::make_room_for(config.ranks, place.layout.world_size());
        }
        Self {
            mailbox: context.mailbox.clone(),
            policy: Policy::new(config.rules.clone(), place.layout.clone()),
            watchdog: config.progress_timeout.map(|timeout| Watchdog::new(timeout, Instant::now())),
            unwatched: Unwatched::new(&config),
            warning: None,
            config,
            place,
            binding,
            followers,
            stores: None,
            processes: Vec::new(),
            own_orders: VecDeque::new(),
        }
    }

    fn store_status(&self) -> Option<JobStatus> {
        self.stores.as_ref()?.status()
    }

    fn hear(&mut self, node: u32, note: Note) {
        let its_ranks = self.place.layout.ranks(node);
        match note {
            Note::Started { rank, pid } if its_ranks.contains(&rank) => {
                self.set_pid(rank, Some(pid))
            }
            Note::Ended(ending) if its_ranks.contains(&ending.rank) => self.rank_ended(ending),
            Note::Started { .. } | Note::Ended(_) => {
                log::warn!("node {node} spoke of another's rank")
            }
            Note::Explained { rank, pid, stack } => {
                self.policy.handle(Event::Explained { rank, pid, stack }, now())
            }
            Note::Interrupted { signal } => {
                self.policy.handle(Event::Interrupted { signal }, now())
            }
            Note::Warned { signal } => self.warning = Some(signal),
            Note::StatusWanted if node == 0 => {
                self.own_orders.push_back(Order::Status(self.snapshot()))
            }
            Note::StatusWanted => self.followers.send(node, &Order::Status(self.snapshot())),
        }
    }

    fn set_pid(&mut self, rank: u32, pid: Option<i32>) {
        if let Some(process) = self.processes.get_mut(rank as usize) {
            process.pid = pid;
        }
    }

    fn rank_ended(&mut self, mut ending: Ending) {
        let rank = ending.rank;
        self.set_pid(rank, None);
        // Another node's news of the exit can overtake the store's news of the abort.
        let aborted_at = self.stores.as_ref().and_then(|stores| stores.aborted_at(rank));
        if let Some(accusation) =
            aborted_at.and_then(|at| self.accusation(EventKind::Aborted, rank, at))
        {
            self.policy.handle(Event::Accused { rank, accusation }, now());
        }
        let status =
            (!ending.succeeded() && !ending.obeyed()).then(|| self.store_status()).flatten();
        let member = status.and_then(|status| status.members.into_iter().nth(rank as usize));
        let MemberStatus { told_of, told, .. } = member.unwrap_or_default();
        // News that came after its failure, or long before, explains nothing.
        let had_just_heard = told.is_some_and(|told| {
            (moment_of(told.start)..moment_of(told.end) + AFTERSHOCK).contains(&ending.at)
        });
        // Where ranks restart singly, a loss is something that the others live through.
        ending.lost_peer |= had_just_heard && self.config.rules.restart == Restart::All;
        self.policy.handle(Event::Ended { ending, told_of }, now());
    }

    fn snapshot(&self) -> Snapshot {
        let pids = self.processes.iter().map(|process| process.pid);
        Snapshot::of_job(self.policy.phase_name(), &self.place, pids, self.store_status())
    }

    fn look_for_stall(&mut self) {
        let now = Instant::now();
        if let Some(unwatched) = self.unwatched.take_if(|unwatched| unwatched.due <= now) {
            let text = self.store_status().and_then(|status| unwatched.while_running(&status));
            self.own_orders.extend(text.map(Order::Announce));
        }
        let Some(watchdog) = self.watchdog.as_mut().filter(|watchdog| watchdog.next_look() <= now)
        else {
            return;
        };
        let stores = self.stores.as_ref().filter(|_| self.policy.is_undisturbed());
        let Some(status) = stores.and_then(Stores::status) else { return watchdog.excuse(now) };
        if let Some(stall) = watchdog.look(&status, now) {
            let accusation = Accusation {
                kind: CauseKind::Stalled,
                summary: stall.summary,
                message: stall.message,
                code: None,
                at: super::ending::now(),
            };
            self.policy
                .handle(Event::Accused { rank: stall.rank, accusation }, super::ending::now());
        }
    }

    /// Does the leader's own part of an action, and returns the nodes' part.
    fn perform(&mut self, action: Action) -> Result<Option<Order>> {
        Ok(Some(match action {
            Action::StartAll { attempt } => {
                // The old servers go first, since PyTorch's may have a fixed port.
                (self.stores, self.warning) = (None, None);
                let stores =
                    Stores::start(&self.config, &self.place, self.binding, attempt, &self.mailbox)?;
                let process = self.new_process();
                self.processes = vec![process; self.place.layout.world_size() as usize];
                Order::StartAll(self.stores.insert(stores).attempt)
            }
            Action::StartRank { rank, restarts } => {
                if let Some(stores) = &mut self.stores {
                    stores.expect_replacement(rank);
                }
                self.processes[rank as usize] = self.new_process();
                Order::StartRank { rank, restarts }
            }
            Action::Settle { rank, lost } => {
                if let Some(stores) = &self.stores {
                    stores.settle(rank, lost);
                }
                return Ok(None);
            }
            Action::Stop { signal, interrupted, spared } => {
                Order::Stop { signal, interrupted, spared }
            }
            Action::Seize { rank } => Order::Seize { rank },
            Action::Explain { rank, pid } => Order::Explain { rank, pid },
            Action::Announce(text) => Order::Announce(text),
            Action::Finish(report) => self.finish(report),
        }))
    }

    /// Also queues what is still to be said, ahead of the order that it returns.
    fn finish(&mut self, mut report: Box<Report>) -> Order {
        let (code, unwatched) = (self.config.stopped_exit_code, self.unwatched.take());
        let is_needed = report.exit_code == 0 && (code.is_some() || unwatched.is_some());
        if let Some(status) = is_needed.then(|| self.store_status()).flatten() {
            let signal = report.interrupted_by.or(self.warning).filter(|it| *it != libc::SIGPIPE);
            if let Some(code) = code.filter(|_| signal.is_some() || status.stop_step.is_some()) {
                (report.result, report.exit_code) = (JobResult::Interrupted, code);
                report.interrupted_by = signal;
            }
            let text = unwatched.and_then(|unwatched| unwatched.at_the_end(&status));
            self.own_orders.extend(text.map(Order::Announce));
        }
        Order::Finish(report)
    }

    fn new_process(&mut self) -> RankProcess {
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.excuse(Instant::now());
        }
        RankProcess { ordered_at: now(), pid: None }
    }

    fn accusation(&self, kind: EventKind, rank: u32, at: Moment) -> Option<Accusation> {
        let stores = self.stores.as_ref()?;
        let (kind, summary, message, code) = match kind {
            EventKind::Aborted => {
                let abort = stores.status()?.abort?;
                (CauseKind::Aborted, "aborted the job", abort.message, Some(abort.code))
            }
            _ => (CauseKind::Unresponsive, "stopped responding", stores.why_lost(rank)?, None),
        };
        Some(Accusation { kind, summary: summary.to_owned(), message, code, at })
    }
}

impl Authority for Leader {
    fn take_note(&mut self, note: Note) {
        self.hear(0, note);
    }

    fn take_notice(&mut self, notice: Notice, at: Moment) {
        let event = match notice {
            Notice::Event { job, event } if job.is_empty() => event,
            Notice::Event { .. } => return,
            Notice::Warning(text) => return self.own_orders.push_back(Order::Announce(text)),
        };
        let Some(rank) = event.rank else { return };
        let process = self.processes.get(rank as usize);
        if process.is_none_or(|process| process.ordered_at > at) {
            return;
        }
        if let Some(accusation) = self.accusation(event.kind, rank, at) {
            self.policy.handle(Event::Accused { rank, accusation }, now());
        }
    }

    fn advance(&mut self, ready: &Ready) {
        for (node, news) in self.followers.exchange(ready) {
            match news {
                News::Note(note) => self.hear(node, note),
                News::Lost { why, last_heard } => {
                    self.policy.handle(Event::NodeLost { node, why, last_heard }, now())
                }
            }
        }
        self.look_for_stall();
        self.policy.advance(now());
    }

    fn next_order(&mut self) -> Result<Option<Order>> {
        while self.own_orders.is_empty()
            && let Some(action) = self.policy.next_action()
        {
            let order = self.perform(action).inspect_err(|error| {
                self.followers.broadcast(&Order::Finish(Box::new(Report::of_launcher(
                    error.message.clone(),
                ))));
                self.followers.close();
            })?;
            if let Some(order) = order {
                self.followers.broadcast(&order);
                self.own_orders.push_back(order);
            }
        }
        Ok(self.own_orders.pop_front())
    }

    fn next_timer(&self) -> Option<Moment> {
        let look = self.watchdog.as_ref().map(Watchdog::next_look);
        let look =
            look.into_iter().chain(self.unwatched.as_ref().map(|it| it.due)).min().map(moment_of);
        [self.policy.next_timer(), self.followers.next_timer(), look].into_iter().flatten().min()
    }

    fn sockets(&self) -> Vec<PollFd<'_>> {
        self.followers.sockets()
    }

    fn take_leave(&mut self) {
        self.followers.close();
    }
}
