//! What the store says when a call fails, in the same words on every back end.

use std::fmt::Display;

use super::describe::{quoted, ranges_text};
use crate::{Error, Kind};

/// Makes a function of each, and lists it in `TEMPLATES`. Its parts come in the order of the text.
macro_rules! sentences {
    ($($name:ident($($part:ident),*) = $text:literal;)*) => {
        $(pub fn $name($($part: impl Display),*) -> String {
            format!($text, $($part = $part),*)
        })*

        /// For Redis's script, which must store a finished sentence for another client to read.
        #[cfg(feature = "redis")]
        pub const TEMPLATES: &[(&str, &str)] = &[$((stringify!($name), $text)),*];
    };
}

sentences! {
    process(host, pid) = "host {host}, pid {pid}";
    joined_rank(rank, process) = "rank {rank} ({process})";
    unjoined_rank(rank) = "rank {rank} (which never joined)";
    launcher() = "the launcher";

    rank_taken(rank, holder, claimant) =
        "rank {rank} is already taken by {holder}, and was claimed again by {claimant}";
    other_world_size(claimant, claimed, witness, size) =
        "{claimant} gives world size {claimed}, but {witness} gave world size {size}";
    no_such_rank(rank, size) = "rank {rank} is not below the world size, {size}";

    has_left(who) = "{who} has left";
    has_left_subgroup(who) = "{who} has left the subgroup";
    was_lost(who, cause) = "{who} was lost: {cause}";
    aborted(who, message) = "{who} aborted the job: {message}";
    dropped(rank, cause) = "it has dropped rank {rank}: {cause}";
    process_ended() = "its process has ended";
    connection_closed() = "its connection closed without a shutdown";
    no_heartbeat(time) = "no heartbeat for {time}, so it is frozen or cut off";

    not_in_subgroup() = "this rank is not in that subgroup";
    in_another_thread() = "another thread of this rank is in a collective of the same name";
    mismatch(rank, call, other_rank, other_call) =
        "rank {rank} called {call} but rank {other_rank} called {other_call}";
    over_limit(what, len, limit) = "{what} is {len} bytes, and the limit is {limit}";
}

/// How a status shows a wait for the job's ranks.
pub const ALL_RANKS: &str = "all ranks to join";

/// Such as `barrier "sync"` or `queue "work"`.
pub fn named(kind: &str, name: &[u8]) -> String {
    if name == super::vote::ROUND { "vote".to_owned() } else { format!("{kind} {}", quoted(name)) }
}

pub fn revocation() -> String {
    "it has revoked this generation, to rejoin".to_owned()
}

pub fn timed_out(awaited: impl Display) -> Error {
    Kind::Timeout.error(format!("timed out waiting for {awaited}"))
}

pub fn item_in(queue: &[u8]) -> String {
    format!("an item in {}", named("queue", queue))
}

pub fn change_under(prefix: &[u8]) -> String {
    format!("a change under {}", named("prefix", prefix))
}

pub fn ranks_to_join(absent: &str, size: u32) -> String {
    format!("{absent} of {size} to join")
}

/// Whom a round that timed out was waiting for. Ranks are those of the round's group.
pub struct Absence {
    pub size: u32,
    /// Those that never came, or if all came, those that gave up: the first to give up must not be
    /// blamed by the rest.
    pub absent: String,
    pub all_came: bool,
    /// For a subgroup, both kinds as ranks of the job.
    pub absent_in_job: Option<String>,
    pub mismatch: Option<String>,
    pub elsewhere: Option<Elsewhere>,
}

/// An absent rank that came to another round, as after a mistyped name.
#[derive(Clone)]
pub struct Elsewhere {
    pub rank: u32,
    pub round: String,
    pub is_waiting: bool,
}

impl Absence {
    pub fn text(self) -> String {
        let mut text = format!("{} of {}", self.absent, self.size);
        if self.all_came {
            text += ", which came but gave up";
        }
        if let Some(ranks) = self.absent_in_job {
            text += &format!(" in the subgroup (absent in the job's numbering: {ranks})");
        }
        if let Some(mismatch) = self.mismatch {
            text += &format!("; also, {mismatch}");
        }
        if let Some(Elsewhere { rank, round, is_waiting }) = self.elsewhere {
            let state = if is_waiting { "is waiting" } else { "timed out" };
            text += &format!("; rank {rank} {state} in {round}");
        }
        text
    }
}

/// Follows the going of a rank that had come to a round, and so is not why the round was stuck.
pub fn had_not_arrived(never_came: impl Iterator<Item = (u32, u32)>) -> String {
    let mut never_came = never_came.peekable();
    match never_came.peek() {
        Some(_) => format!("; {} had not arrived", ranges_text(never_came)),
        None => String::new(),
    }
}
