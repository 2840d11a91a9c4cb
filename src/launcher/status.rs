//! A live job as `pcoord status` shows it, and the socket that it is fetched from.
//!
//! The socket is in the abstract name space, so nothing is left on disk, and /proc/net/unix lists it.

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::variables::Place;
use crate::error::Doing;
use crate::net::local;
use crate::store::{JobStatus, MemberState, MemberStatus};
use crate::text::{numbered, printable};
use crate::units::show_duration;
use crate::{Kind, Result, bail, sys};

const VERSION: u32 = 1;
const SOCKET_PREFIX: &str = "pcoord/run/";
const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_SNAPSHOT: u64 = 256 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub launcher_pid: i32,
    pub command: String,
    pub run_id: String,
    pub state: String,
    pub attempt: u32,
    pub ranks: Vec<RankStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    pub what: String,
    /// The first few ranks that a collective still lacks.
    pub absent: Vec<u32>,
    pub absent_count: usize,
}

#[derive(Serialize, Deserialize)]
struct Document {
    version: u32,
    jobs: Vec<Snapshot>,
}

impl Snapshot {
    pub(super) fn before_start(state: &str) -> Self {
        Self { state: state.to_owned(), ..Self::default() }
    }

    pub(super) fn of_job(
        state: &str,
        place: &Place,
        pids: impl Iterator<Item = Option<i32>>,
        store: Option<JobStatus>,
    ) -> Self {
        let ranks = (0..).zip(pids).map(|(rank, pid)| {
            let node = place.layout.node_of(rank);
            let member = store.as_ref().and_then(|store| store.members.get(rank as usize));
            let connected = member.filter(|member| member.state == MemberState::Connected);
            let waits = connected.iter().flat_map(|member| &member.waits);
            RankStatus {
                rank,
                node,
                host: place.layout.host(node).to_owned(),
                pid,
                state: rank_state(pid, member).to_owned(),
                restarts: member.map_or(0, |member| member.restarts),
                step: member.and_then(|member| member.step),
                idle_ms: connected.map(|member| member.idle_ms),
                waiting_on: waits.map(|what| Wait::new(what, store.as_ref())).collect(),
            }
        });
        Self {
            run_id: place.run_id.clone(),
            attempt: store.as_ref().map_or(0, |store| store.attempt),
            ranks: ranks.collect(),
            ..Self::before_start(state)
        }
    }

    pub fn table(&self) -> String {
        let dash = || "-".to_owned();
        let mut rows =
            vec![["RANK", "HOST", "PID", "STATE", "STEP", "IDLE", "WAITING ON"].map(str::to_owned)];
        rows.extend(self.ranks.iter().map(|rank| {
            let waits: Vec<_> = rank.waiting_on.iter().map(Wait::text).collect();
            [
                rank.rank.to_string(),
                rank.host.clone(),
                rank.pid.map_or_else(dash, |pid| pid.to_string()),
                rank.state.clone(),
                rank.step.map_or_else(dash, |step| step.to_string()),
                rank.idle_ms.map_or_else(dash, |idle| show_duration(Duration::from_millis(idle))),
                if waits.is_empty() { dash() } else { waits.join("; ") },
            ]
        }));
        let widths: [usize; 7] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).max().unwrap_or(0)
        });
        let mut text = format!(
            "launcher {}, attempt {}, {}: {}\n",
            self.launcher_pid, self.attempt, self.state, self.command
        );
        for row in rows.iter().filter(|_| !self.ranks.is_empty()) {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            let _ = writeln!(text, "{}", cells.join("  ").trim_end());
        }
        printable(text)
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

pub fn json(jobs: Vec<Snapshot>) -> String {
    serde_json::to_string_pretty(&Document { version: VERSION, jobs }).unwrap_or_default()
}

/// The launcher's end of the socket.
pub(super) struct Window {
    pub listener: UnixListener,
    launcher_pid: i32,
    command: String,
}

impl Window {
    pub fn open(launcher_pid: i32, command: String) -> Result<Self> {
        // Containers that share a network may have the same pids.
        let name = format!(
            "{SOCKET_PREFIX}{}/{launcher_pid}/{}",
            nix::unistd::geteuid(),
            crate::net::random_hex()?
        );
        Ok(Self { listener: local::listen(&name)?, launcher_pid, command })
    }

    /// Answers one caller, on a thread, if it is the job's owner or root.
    pub fn answer(&self, ask: impl FnOnce(Sender<Snapshot>)) -> Result<()> {
        let mut stream = local::accept(&self.listener).doing("accepting a status request")?;
        if !local::peer(&stream).is_ok_and(|peer| peer.is_same_user() || peer.uid == 0) {
            return Ok(());
        }
        be_patient(&stream)?;
        let (sender, receiver) = std::sync::mpsc::channel();
        ask(sender);
        let (launcher_pid, command) = (self.launcher_pid, self.command.clone());
        sys::thread::spawn("pcoord-status", move || {
            let silence = |_| Snapshot::before_start("no answer from the supervisor on node 0");
            let snapshot = receiver.recv_timeout(PATIENCE / 2).unwrap_or_else(silence);
            let _ = stream
                .write_all(json(vec![Snapshot { launcher_pid, command, ..snapshot }]).as_bytes());
        })
        .map(drop)
    }
}

fn be_patient(stream: &UnixStream) -> Result<()> {
    stream
        .set_nonblocking(false)
        .and_then(|()| stream.set_read_timeout(Some(PATIENCE)))
        .and_then(|()| stream.set_write_timeout(Some(PATIENCE)))
        .doing("preparing a socket")
}

/// The job of the launcher with this pid, or every job of this user on this host.
pub fn fetch(launcher_pid: Option<i32>) -> Result<Vec<Snapshot>> {
    let sockets = std::fs::read("/proc/net/unix").doing("reading /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let our_uid = nix::unistd::geteuid().as_raw();
    let mut launchers: Vec<_> = sockets.lines().filter_map(listed_launcher).collect();
    launchers.retain(|&(pid, uid, _)| launcher_pid.map_or(uid == our_uid, |wanted| pid == wanted));
    launchers.sort_unstable();
    launchers.dedup();
    let mut jobs = Vec::new();
    for (pid, uid, name) in launchers {
        // A job that has just ended is no error, and nor is another user's socket with our name.
        let Ok(stream) = local::connect_once(name) else { continue };
        if local::peer(&stream).is_ok_and(|peer| peer.uid == uid) {
            let unanswered = |error: crate::Error| {
                vec![Snapshot { launcher_pid: pid, ..Snapshot::before_start(&error.message) }]
            };
            jobs.extend(read_jobs(stream).unwrap_or_else(unanswered));
        }
    }
    match (jobs.is_empty(), launcher_pid) {
        (true, Some(pid)) => bail!(NotFound, "process {pid} is not a running `pcoord run`"),
        (true, None) => bail!(NotFound, "you have no running `pcoord run` on this host"),
        (false, _) => Ok(jobs),
    }
}

/// The pid, the owner and the socket's name.
fn listed_launcher(line: &str) -> Option<(i32, u32, &str)> {
    let (_, name) = line.split_once(" @")?;
    let mut parts = name.strip_prefix(SOCKET_PREFIX)?.split('/');
    let uid = parts.next()?.parse().ok()?;
    Some((parts.next()?.parse().ok()?, uid, name))
}

fn read_jobs(stream: UnixStream) -> Result<Vec<Snapshot>> {
    be_patient(&stream)?;
    let mut answer = Vec::new();
    if stream.take(LARGEST_SNAPSHOT).read_to_end(&mut answer).is_err() || answer.is_empty() {
        bail!(Timeout, "no answer; it may be frozen, ending, or another user's");
    }
    let document = serde_json::from_slice::<Document>(&answer)
        .ok()
        .filter(|document| document.version == VERSION);
    document
        .map(|document| document.jobs)
        .ok_or_else(|| Kind::Protocol.error("run by another release of pcoord"))
}
