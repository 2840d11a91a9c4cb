//! The sockets from which `pcoord status` and `pcoord stacks` fetch a live job, and both their ends.
//!
//! They are in the abstract name space, so nothing is left on disk, and /proc/net/unix lists them.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Doing;
use crate::launcher::Shared;
use crate::launcher::mailbox::{Input, Task};
use crate::launcher::status::Snapshot;
use crate::launcher::survey::stacks::Stacks;
use crate::net::local;
use crate::sys::procfs::Process;
use crate::text::printable;
use crate::{Kind, Result, bail, sys};

const VERSION: u32 = 1;
const LARGEST_ANSWER: u64 = 256 << 20;

/// What one of the commands shows of a job.
pub trait View: Serialize + DeserializeOwned {
    const SOCKET_PREFIX: &str;
    const PATIENCE: Duration;
    fn unanswered(launcher_pid: i32, why: &str) -> Self;
    fn text(&self) -> String;
    /// Whether the command has failed at its task.
    fn is_failure(&self) -> bool {
        false
    }
}

#[derive(Serialize, Deserialize)]
pub struct JobStacks {
    launcher_pid: i32,
    command: String,
    #[serde(flatten)]
    stacks: Stacks,
}

impl View for Snapshot {
    const SOCKET_PREFIX: &str = "pcoord/run/";
    const PATIENCE: Duration = Duration::from_secs(5);

    fn unanswered(launcher_pid: i32, why: &str) -> Self {
        Self { launcher_pid, ..Self::bare(why) }
    }

    fn text(&self) -> String {
        self.table()
    }
}

impl View for JobStacks {
    const SOCKET_PREFIX: &str = "pcoord/stacks/";
    const PATIENCE: Duration = Duration::from_secs(15);

    fn unanswered(launcher_pid: i32, why: &str) -> Self {
        Self { launcher_pid, command: String::new(), stacks: Stacks::of_problem(why) }
    }

    fn is_failure(&self) -> bool {
        self.stacks.groups.is_empty() && !self.stacks.problems.is_empty()
    }

    fn text(&self) -> String {
        let stacks = Some(self.stacks.text()).filter(|text| !text.is_empty());
        let stacks = stacks.unwrap_or("no rank is running\n".to_owned());
        printable(format!("launcher {}: {}\n\n{stacks}", self.launcher_pid, self.command))
    }
}

#[derive(Serialize, Deserialize)]
struct Document<V> {
    version: u32,
    jobs: Vec<V>,
}

pub fn json(jobs: Vec<impl View>) -> String {
    serde_json::to_string_pretty(&Document { version: VERSION, jobs }).unwrap_or_default()
}

/// The launcher's end of the sockets.
pub(super) struct Inquiries {
    pub status: UnixListener,
    pub stacks: UnixListener,
    launcher_pid: i32,
    command: String,
    shared: Arc<Shared>,
}

impl Inquiries {
    pub fn open(launcher_pid: i32, command: String, shared: Arc<Shared>) -> Result<Self> {
        // Containers that share a network may have the same pids.
        let (uid, random) = (nix::unistd::geteuid(), crate::net::random_hex()?);
        let listen = |prefix| local::listen(&format!("{prefix}{uid}/{launcher_pid}/{random}"));
        let (stacks, status) =
            (listen(JobStacks::SOCKET_PREFIX)?, listen(Snapshot::SOCKET_PREFIX)?);
        Ok(Self { status, stacks, launcher_pid, command, shared })
    }

    pub fn answer_status(&self) -> Result<()> {
        let (launcher_pid, command) = (self.launcher_pid, self.command.clone());
        self.answer(&self.status, move |shared| {
            let (sender, receiver) = channel();
            shared.mailbox.post(Input::Status(sender));
            let silence = |_| Snapshot::bare("no answer from the coordinator");
            let snapshot = receiver.recv_timeout(Snapshot::PATIENCE / 2).unwrap_or_else(silence);
            Snapshot { launcher_pid, command, ..snapshot }
        })
    }

    pub fn answer_stacks(&self) -> Result<()> {
        let (launcher_pid, command) = (self.launcher_pid, self.command.clone());
        self.answer(&self.stacks, move |shared| {
            let ((for_all, of_all), (for_own, of_own)) = (channel(), channel());
            let patience = JobStacks::PATIENCE * 2 / 5;
            shared.mailbox.post(Input::Stacks(for_all));
            let stacks = of_all.recv_timeout(patience).ok().flatten().unwrap_or_else(|| {
                let _ = shared.tasks.send(Task::Stacks(for_own));
                let mut own = of_own.recv_timeout(patience).unwrap_or_default();
                if shared.config.cluster.is_some() {
                    own.add(Stacks::of_problem(
                        "no answer from the coordinator, so other nodes are missing",
                    ));
                }
                own.ordered()
            });
            JobStacks { launcher_pid, command, stacks }
        })
    }

    /// Answers one caller, on a thread, if it is the job's owner or root.
    fn answer<V: View>(
        &self,
        listener: &UnixListener,
        view: impl FnOnce(&Shared) -> V + Send + 'static,
    ) -> Result<()> {
        let mut stream = local::accept(listener).doing("accepting an inquiry")?;
        if !local::peer(&stream).is_ok_and(|peer| peer.is_same_user() || peer.uid == 0) {
            return Ok(());
        }
        be_patient(&stream, V::PATIENCE)?;
        let shared = self.shared.clone();
        let reply = move || _ = stream.write_all(json(vec![view(&shared)]).as_bytes());
        sys::thread::spawn("pcoord-status", reply).map(drop)
    }
}

fn be_patient(stream: &UnixStream, patience: Duration) -> Result<()> {
    stream
        .set_nonblocking(false)
        .and_then(|()| stream.set_read_timeout(Some(patience)))
        .and_then(|()| stream.set_write_timeout(Some(patience)))
        .doing("preparing a socket")
}

/// The job of the launcher with this pid, or every job of this user on this host.
pub fn fetch<V: View>(launcher_pid: Option<i32>) -> Result<Vec<V>> {
    let sockets = std::fs::read("/proc/net/unix").doing("reading /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let our_uid = nix::unistd::geteuid().as_raw();
    let mut launchers: Vec<_> = sockets.lines().filter_map(listed_launcher::<V>).collect();
    launchers.retain(|&(pid, uid, _)| launcher_pid.map_or(uid == our_uid, |wanted| pid == wanted));
    launchers.sort_unstable();
    launchers.dedup();
    let mut jobs = Vec::new();
    for (pid, uid, name) in launchers {
        // A job that has just ended is no error, and nor is another user's socket with our name.
        let Ok(stream) = local::connect_once(name) else { continue };
        if local::peer(&stream).is_ok_and(|peer| peer.uid == uid) {
            jobs.extend(
                read_jobs(stream).unwrap_or_else(|it| vec![V::unanswered(pid, &it.message)]),
            );
        }
    }
    match (jobs.is_empty(), launcher_pid) {
        (true, Some(pid)) => bail!(NotFound, "process {pid} is not a running `pcoord run`"),
        (true, None) => bail!(NotFound, "you have no running `pcoord run` on this host"),
        (false, _) => Ok(jobs),
    }
}

/// The pid, the owner and the socket's name.
fn listed_launcher<V: View>(line: &str) -> Option<(i32, u32, &str)> {
    let (_, name) = line.split_once(" @")?;
    let mut parts = name.strip_prefix(V::SOCKET_PREFIX)?.split('/');
    let uid = parts.next()?.parse().ok()?;
    Some((parts.next()?.parse().ok()?, uid, name))
}

fn read_jobs<V: View>(stream: UnixStream) -> Result<Vec<V>> {
    let launcher = local::peer(&stream).ok().and_then(|peer| Process::read(peer.pid));
    if launcher.is_some_and(|it| it.state == 'T') {
        bail!(Timeout, "no answer, since it is stopped, as by Ctrl-Z; fg or bg resumes it");
    }
    be_patient(&stream, V::PATIENCE)?;
    let mut answer = Vec::new();
    if stream.take(LARGEST_ANSWER).read_to_end(&mut answer).is_err() || answer.is_empty() {
        bail!(Timeout, "no answer; it may be frozen, ending, or another user's");
    }
    let document = serde_json::from_slice::<Document<V>>(&answer)
        .ok()
        .filter(|document| document.version == VERSION);
    document
        .map(|document| document.jobs)
        .ok_or_else(|| Kind::Protocol.error("run by another release of pcoord"))
}
