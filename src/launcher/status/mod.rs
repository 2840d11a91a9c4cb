//! A live job as `pcoord status` shows it.

mod table;

use serde::{Deserialize, Serialize};

use super::survey::speed::Speed;
use super::survey::{Place, Reading};
use crate::checkpoint;
use crate::process::activity::BuiltIn;
use crate::store::{JobStatus, MemberState, MemberStatus};
use crate::text::numbered;

const LONG_WAIT_MS: u64 = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub launcher_pid: i32,
    pub command: String,
    pub run_id: String,
    pub state: String,
    pub attempt: u32,
    pub ranks: Vec<RankStatus>,
    // A launcher of the first release sends none of these.
    #[serde(default)]
    pub generation: u64,
    #[serde(default)]
    pub newcomers: Vec<Newcomer>,
    #[serde(default)]
    pub spares: Vec<Spare>,
    /// These two are nodes. There is none during an election, and a fixed job has no voters.
    #[serde(default)]
    pub coordinator: Option<u32>,
    #[serde(default)]
    pub voters: Vec<u32>,
    /// As the launcher that was asked knows them.
    #[serde(default)]
    pub checkpoints: Vec<checkpoint::Status>,
    #[serde(flatten)]
    pub speed: Speed,
}

/// A process that is not in the present generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Newcomer {
    pub node: u32,
    pub host: String,
    pub pid: Option<i32>,
    pub state: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spare {
    pub node: u32,
    pub host: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub node: u32,
    pub host: String,
    pub pid: Option<i32>,
    pub state: String,
    pub restarts: u32,
    pub step: Option<u64>,
    /// Since its last step.
    pub idle_ms: Option<u64>,
    pub waiting_on: Vec<Wait>,
    /// Its last mark, as of a moment ago.
    #[serde(default)]
    pub section: Option<String>,
}

impl RankStatus {
    /// Adds its section, and a long wait of which the store knows nothing.
    pub(super) fn add_reading(&mut self, reading: &Reading) {
        let marked = reading.places.first().map(|place| place.section.clone());
        self.section = marked.filter(|section| section != BuiltIn::Unmarked.name());
        let is_unseen = |it: &&Place| {
            let unseen = [BuiltIn::Loader, BuiltIn::Pool, BuiltIn::Checkpoint].map(BuiltIn::name);
            it.for_ms >= LONG_WAIT_MS && unseen.contains(&&*it.section)
        };
        // The reading may be older than the rank's last step.
        let is_current = |it: &&Place| self.idle_ms.is_some_and(|idle| idle >= it.for_ms);
        let wait = reading.places.get(1).filter(is_unseen).filter(is_current);
        if let Some(Place { section, .. }) = wait.filter(|_| self.state == "running") {
            let what = match &*reading.waits_for {
                "" => format!("its {section}"),
                detail => format!("its {section}, with {detail}"),
            };
            self.waiting_on.push(Wait { what, absent: Vec::new(), absent_count: 0 });
            self.state = "waiting".to_owned();
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    pub what: String,
    /// The first few ranks that a collective still lacks.
    pub absent: Vec<u32>,
    pub absent_count: usize,
}

impl Snapshot {
    /// With no ranks.
    pub(super) fn bare(state: &str) -> Self {
        Self { state: state.to_owned(), ..Self::default() }
    }

    /// Adds what the store knows. A rank's state is kept if it has one.
    pub(super) fn with_store(mut self, run_id: &str, store: Option<JobStatus>) -> Self {
        for rank in &mut self.ranks {
            let member = store.as_ref().and_then(|store| store.members.get(rank.rank as usize));
            let connected = member.filter(|member| member.state == MemberState::Connected);
            let waits = connected.iter().flat_map(|member| &member.waits);
            if rank.state.is_empty() {
                rank.state = rank_state(rank.pid, member).to_owned();
            }
            rank.restarts = rank.restarts.max(member.map_or(0, |member| member.restarts));
            rank.step = member.and_then(|member| member.step);
            rank.idle_ms = connected.map(|member| member.idle_ms);
            rank.waiting_on = waits.map(|what| Wait::new(what, store.as_ref())).collect();
        }
        Self { run_id: run_id.to_owned(), ..self }
    }
}

fn rank_state(pid: Option<i32>, member: Option<&MemberStatus>) -> &'static str {
    match (pid, member.map(|member| (member.state, member))) {
        (None, Some((MemberState::Left, _))) => "finished",
        (None, _) => "down",
        (_, Some((MemberState::Connected, member))) if member.paused => "paused",
        (_, Some((MemberState::Connected, member))) if !member.waits.is_empty() => "waiting",
        (_, Some((MemberState::Connected, _))) => "running",
        (_, Some((MemberState::Left | MemberState::Closed, _))) => "leaving",
        _ => "not joined",
    }
}

impl Wait {
    const MOST_LISTED: usize = 32;

    fn new(what: &str, store: Option<&JobStatus>) -> Self {
        let round = store.and_then(|store| store.rounds.iter().find(|round| round.what == what));
        let absent = round.map_or(&[][..], |round| &round.absent);
        let listed = absent.iter().copied().take(Self::MOST_LISTED).collect();
        Self { what: what.to_owned(), absent: listed, absent_count: absent.len() }
    }

    fn text(&self) -> String {
        let ranks = numbered("rank", self.absent.iter().copied());
        match self.absent_count.saturating_sub(self.absent.len()) {
            _ if self.absent.is_empty() => self.what.clone(),
            0 => format!("{} (for {ranks})", self.what),
            more => format!("{} (for {ranks} and {more} more)", self.what),
        }
    }
}
