//! The stacks of many ranks, with those that are alike kept once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::process::activity::Recent;
use crate::process::stacks::{Frame, ProcessStacks, State, ThreadStack};

/// Of each list. Beyond it, other threads are left out before those that train.
const MOST_KEPT: usize = 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stacks {
    pub groups: Vec<Group>,
    /// Groups that found no room.
    pub left_out: usize,
    pub recent: Vec<OfRanks<Recent>>,
    pub problems: Vec<OfRanks<Problem>>,
}

/// Threads with one stack.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    pub ranks: Vec<u32>,
    pub role: Role,
    pub threads: usize,
    /// These six are of one thread in the first rank.
    pub host: String,
    pub process: String,
    pub pid: i32,
    pub thread: String,
    pub tid: i32,
    pub state: State,
    /// The innermost comes first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The thread that reports a rank's steps or marks its sections, or else its program's first.
    #[default]
    Main,
    /// In a process that the program has started.
    Worker,
    Thread,
    /// In any other process of the rank, such as the script that runs the program.
    Wrapper,
    /// A thread of pcoord's that is in none of the program's code.
    Pcoord,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OfRanks<T> {
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub what: T,
}

/// Why stacks are missing or short.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub message: String,
}

/// What tells one frame from another.
pub type Call<'a> = (&'a str, Option<&'a str>);

fn is_plumbing(frame: &Frame) -> bool {
    ["libc.", "libc-", "libpthread", "libpcoord", "[vdso]"]
        .iter()
        .any(|it| frame.module.starts_with(it))
}

impl Group {
    pub fn new(rank: u32, role: Role, process: &ProcessStacks, thread: &ThreadStack) -> Self {
        let plumbing = thread.frames.iter().take_while(|frame| is_plumbing(frame)).count();
        let is_ours = plumbing == thread.frames.len() && thread.name.starts_with("pcoord-");
        // What a call of pcoord's is doing inside tells its caller nothing.
        let call =
            thread.frames[..plumbing].iter().rposition(|it| it.function.starts_with("pcoord_"));
        // Nor does the way from the start of the thread to the program's own code.
        let outermost =
            thread.frames.iter().rposition(|it| !is_plumbing(it) && it.function != "_start");
        let end = outermost.map_or(thread.frames.len(), |outermost| outermost + 1);
        Self {
            ranks: vec![rank],
            role: if is_ours && role != Role::Main { Role::Pcoord } else { role },
            threads: 1,
            host: String::new(),
            process: process.name.clone(),
            pid: process.pid,
            thread: thread.name.clone(),
            tid: thread.tid,
            state: thread.state,
            frames: thread.frames[call.unwrap_or(0)..end].to_vec(),
        }
    }

    /// From the outermost. Where a thread is within its innermost function makes no difference.
    pub fn calls(&self) -> Vec<Call<'_>> {
        let mut calls: Vec<Call<'_>> =
            self.frames.iter().rev().map(|it| (&*it.function, it.source.as_deref())).collect();
        if let Some((function, source)) = calls.last_mut() {
            (*function, *source) = (function.split_once("+0x").map_or(*function, |it| it.0), None);
        }
        calls
    }
}

fn join_ranks(ranks: &mut Vec<u32>) {
    ranks.sort_unstable();
    ranks.dedup();
}

/// Makes one of those that are alike. Each role's smallest come first.
pub fn merge_groups(mut groups: Vec<Group>) -> Vec<Group> {
    groups.sort_by_key(|group| group.ranks.first().copied());
    let mut alike = BTreeMap::<_, Vec<&Group>>::new();
    for group in &groups {
        let name = if group.frames.is_empty() { &*group.thread } else { "" };
        let likeness = (group.role, group.state == State::Stopped, group.calls(), name);
        alike.entry(likeness).or_default().push(group);
    }
    let merge = |all: Vec<&Group>| {
        let mut ranks = all.iter().flat_map(|group| &group.ranks).copied().collect();
        join_ranks(&mut ranks);
        let threads = all.iter().map(|group| group.threads).fold(0, usize::saturating_add);
        Group { ranks, threads, ..all[0].clone() }
    };
    let mut merged: Vec<_> = alike.into_values().map(merge).collect();
    merged.sort_by_key(|group| (group.role, group.ranks.len(), group.ranks.first().copied()));
    merged
}

fn merge_alike<T: Ord>(all: Vec<OfRanks<T>>) -> Vec<OfRanks<T>> {
    let mut alike = BTreeMap::<T, Vec<u32>>::new();
    all.into_iter().for_each(|it| alike.entry(it.what).or_default().extend(it.ranks));
    let mut merged: Vec<_> =
        alike.into_iter().map(|(what, ranks)| OfRanks { ranks, what }).collect();
    merged.iter_mut().for_each(|it| join_ranks(&mut it.ranks));
    merged.sort_by_key(|it| (it.ranks.len(), it.ranks.first().copied()));
    merged.truncate(MOST_KEPT);
    merged
}

impl Stacks {
    pub fn of_problem(message: &str) -> Self {
        let mut stacks = Self::default();
        stacks.add_problem(Vec::new(), message.to_owned());
        stacks
    }

    pub fn add_problem(&mut self, ranks: Vec<u32>, message: String) {
        self.problems.push(OfRanks { ranks, what: Problem { message } });
    }

    pub fn is_stopped(&self, rank: u32) -> bool {
        let is_stopped = |it: &&Group| it.role == Role::Main && it.state == State::Stopped;
        self.groups.iter().filter(is_stopped).any(|group| group.ranks.contains(&rank))
    }

    /// Call `merged` once all are there.
    pub fn add(&mut self, other: Self) {
        self.groups.extend(other.groups);
        self.left_out = self.left_out.saturating_add(other.left_out);
        self.recent.extend(other.recent);
        self.problems.extend(other.problems);
    }

    pub fn merged(self) -> Self {
        let mut groups = merge_groups(self.groups);
        let left_out = self.left_out.saturating_add(groups.len().saturating_sub(MOST_KEPT));
        groups.truncate(MOST_KEPT);
        Self {
            groups,
            left_out,
            recent: merge_alike(self.recent),
            problems: merge_alike(self.problems),
        }
    }
}
