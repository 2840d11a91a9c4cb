//! The socket from which `pcoord status` fetches a live job, and both its ends.
//!
//! It is in the abstract name space, so nothing is left on disk, and /proc/net/unix lists it.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Doing;
use crate::launcher::status::Snapshot;
use crate::net::local;
use crate::{Kind, Result, bail, sys};

const VERSION: u32 = 1;
const SOCKET_PREFIX: &str = "pcoord/run/";
const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_SNAPSHOT: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Document {
    version: u32,
    jobs: Vec<Snapshot>,
}

pub fn json(jobs: Vec<Snapshot>) -> String {
    serde_json::to_string_pretty(&Document { version: VERSION, jobs }).unwrap_or_default()
}

/// The launcher's end of the socket.
pub(super) struct StatusListener {
    pub listener: UnixListener,
    launcher_pid: i32,
    command: String,
}

impl StatusListener {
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
            let silence = |_| Snapshot::bare("no answer from the coordinator");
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
                vec![Snapshot { launcher_pid: pid, ..Snapshot::bare(&error.message) }]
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
