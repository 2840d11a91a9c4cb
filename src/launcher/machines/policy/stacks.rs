//! The failures that a job has outlived, and the stacks that are fetched for them and for its end.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Action;
use crate::launcher::machines::ending::Ending;
use crate::launcher::machines::message::RankOrder;
use crate::launcher::report::Cause;

const CAUSES_KEPT: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Stacks {
    pub outlived: VecDeque<Cause>,
    /// How many of those are of the present generation.
    pub recent: usize,
    /// Slots and pids whose stacks are still to be asked for, and those asked for.
    #[serde(skip)]
    unasked: Vec<(u32, i32)>,
    #[serde(skip)]
    awaited: Vec<(u32, i32)>,
}

impl Stacks {
    pub fn want(&mut self, ending: Option<&Ending>) {
        self.unasked.extend(ending.filter(|it| it.has_stack).map(|it| (it.slot, it.pid)));
    }

    /// `ending` is that of the cause, if its node can be reached.
    pub fn outlive(&mut self, cause: Cause, ending: Option<&Ending>) {
        if self.find_recent(&cause).is_some() {
            return;
        }
        if self.outlived.len() == CAUSES_KEPT {
            self.outlived.pop_front();
        }
        self.want(ending);
        self.outlived.push_back(cause);
        self.recent += 1;
    }

    /// For a failure that has ended the job after all. Its stack has been asked for.
    pub fn take_back(&mut self, cause: &Cause) -> Option<Cause> {
        self.outlived.remove(self.find_recent(cause)?)
    }

    fn find_recent(&self, cause: &Cause) -> Option<usize> {
        let mut recent = self.outlived.iter().enumerate().rev().take(self.recent);
        recent.find(|(_, earlier)| earlier.summary == cause.summary).map(|(at, _)| at)
    }

    pub fn ask(&mut self) -> Vec<Action> {
        self.awaited.extend(&self.unasked);
        let fetch = |(slot, pid)| Action::Ranks(RankOrder::FetchStack { slot, pid });
        self.unasked.drain(..).map(fetch).collect()
    }

    pub fn are_all_here(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn give_up_on(&mut self, slots: std::ops::Range<u32>) {
        self.awaited.retain(|(slot, _)| !slots.contains(slot));
    }

    /// Gives it to the job's `last` cause or to an earlier one. Returns a text for the latter.
    pub fn add(
        &mut self,
        (node, slot, pid): (u32, u32, i32),
        stack: String,
        last: Option<&mut Cause>,
        when: &str,
    ) -> Option<String> {
        self.awaited.retain(|awaited| *awaited != (slot, pid));
        let is_it = |cause: &&mut Cause| (cause.node, cause.pid) == (Some(node), Some(pid));
        if let Some(cause) = last.filter(is_it) {
            cause.stack = stack;
            return None;
        }
        let cause = self.outlived.iter_mut().find(is_it).filter(|_| !stack.is_empty())?;
        cause.stack = stack;
        let who = super::blame::title(cause.rank);
        Some(cause.with_stack(format!("where {who} (pid {pid}) was, {when}")))
    }
}
