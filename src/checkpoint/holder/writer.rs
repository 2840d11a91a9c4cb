//! The thread that does all of one series' work on disk, where any call may block for ever.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};

use super::events::{Event, Home};
use crate::checkpoint::disk::manifest::Manifest;
use crate::checkpoint::disk::{Claim, Entry, Folder, Source};
use crate::checkpoint::messages::{Candidate, Report};
use crate::checkpoint::save::{Key, Save};
use crate::error::Doing;
use crate::text::{numbered, quoted_path};
use crate::{Kind, Result, bail};

pub type Sources = Vec<Arc<Source>>;

pub enum Task {
    Enter(u64),
    Keep(u32),
    /// With a number for the answer.
    Write(u64, Save, Sources),
    Publish {
        save: Save,
        is_whole: bool,
    },
    /// Every node notes what is damaged, since any may come to delete old checkpoints.
    Look {
        damaged: Option<OsString>,
        is_asked: bool,
    },
    /// The parts whose rank is the first number, modulo the second.
    Verify(OsString, u32, u32),
    /// With no leader: each save with this node's own parts, and then with its copies.
    WriteLast(Vec<(Save, [Sources; 2])>, Box<dyn FnOnce(Result<()>) + Send>),
}

/// The thread ends once this has gone.
pub struct Disk {
    tasks: Sender<Task>,
    generation: Arc<AtomicU64>,
}

struct Writer {
    folder: Folder,
    /// A read-only series has none.
    claim: Option<Claim>,
    /// That of the present task, and the node's latest.
    generation: u64,
    latest_generation: Arc<AtomicU64>,
    keep: u32,
    /// As restores have found.
    damaged: Vec<PathBuf>,
    home: Home,
}

impl Disk {
    /// Its first act is to open the folder.
    pub fn start(directory: &Path, key: &Key, generation: u64, home: &Home) -> Result<Self> {
        let ((tasks, queue), latest) = (mpsc::channel(), Arc::new(AtomicU64::new(generation)));
        let mut writer = Writer {
            // Two paths to one folder number their saves apart, so they must count as two jobs.
            folder: Folder::new(directory.join(&key.name), key.digest(&home.setup.job)),
            claim: None,
            generation,
            latest_generation: latest.clone(),
            keep: u32::MAX,
            damaged: Vec::new(),
            home: home.clone(),
        };
        let is_read_only = key.is_read_only;
        home.inbox.spawn("pcoord-disk", move || {
            let opened = writer.open(is_read_only);
            let is_open = opened.is_ok();
            writer.home.post(Event::Opened(opened));
            queue.iter().take_while(|_| is_open).for_each(|task| writer.perform(task));
        })?;
        Ok(Self { tasks, generation: latest })
    }

    pub fn enter(&self, generation: u64) {
        self.generation.store(generation, Relaxed);
        self.give(Task::Enter(generation));
    }

    pub fn give(&self, task: Task) {
        let _ = self.tasks.send(task);
    }
}

impl Writer {
    fn open(&mut self, is_read_only: bool) -> Result<Option<u64>> {
        if !is_read_only {
            self.folder.create()?;
            self.claim = Some(Claim::new(&self.folder.path, &self.folder.job, self.generation)?);
            self.folder.delete_unfinished(|_| false);
        } else if let Some(directory) = self.folder.path.parent() {
            // A mistyped path must not pass for one with no checkpoint.
            directory.metadata().doing("finding the directory")?;
        }
        self.folder.newest_at_first = self.folder.entries()?.into_iter().next();
        Ok(self.folder.newest_at_first.as_ref().map(|newest| newest.step))
    }

    fn perform(&mut self, task: Task) {
        let report = match task {
            Task::Enter(generation) => {
                self.generation = generation;
                return self.claim.iter().for_each(|claim| claim.enter(generation));
            }
            Task::Keep(keep) => return self.keep = keep,
            Task::Write(number, save, sources) => {
                return self.home.post(Event::Wrote(number, self.write(save, &sources)));
            }
            Task::Publish { save, is_whole } => {
                Report::Published(self.conclude(save, is_whole).map_err(Into::into))
            }
            Task::Look { damaged, is_asked } => {
                let damaged = damaged.map(PathBuf::from);
                self.damaged.extend(damaged.clone());
                if !is_asked {
                    return;
                }
                Report::Looked(self.look(damaged.and_then(Entry::at)).map_err(Into::into))
            }
            Task::Verify(path, share, shares) => {
                Report::Verified(verify(Path::new(&path), share, shares).map_err(Into::into))
            }
            Task::WriteLast(saves, done) => {
                let outcome = self.write_last(saves);
                self.home.post(Event::Released);
                return done(outcome);
            }
        };
        self.home.post(Event::Report(self.generation, report));
    }

    fn check_claim(&self) -> Result<()> {
        self.claim.iter().try_for_each(|claim| claim.check(self.latest_generation.load(Relaxed)))
    }

    fn write(&self, save: Save, sources: &Sources) -> Result<()> {
        let release = || self.home.post(Event::Released);
        let outcome = self.check_claim().and_then(|()| self.folder.write(save, sources, release));
        sources.iter().for_each(|source| source.release());
        outcome
    }

    /// Returns the ranks whose parts are missing, if it cannot.
    fn publish(&self, save: Save) -> Result<Vec<u32>> {
        self.check_claim()?;
        let missing = self.folder.publish(save)?;
        if missing.is_empty() {
            self.folder.delete_unfinished(|id| id <= save.id);
            if let Err(why) = self.folder.prune(self.keep, &self.damaged) {
                (self.home.setup.warn)(&format!("an old checkpoint stays: {why}"));
            }
        }
        Ok(missing)
    }

    /// What a failed write has left may be what fills the disk.
    fn conclude(&self, save: Save, is_whole: bool) -> Result<()> {
        let missing = if is_whole { self.publish(save) } else { Ok(Vec::new()) };
        self.check_claim()?;
        self.folder.delete_unfinished(|id| id <= save.id);
        match missing? {
            missing if missing.is_empty() => Ok(()),
            missing => bail!(
                System,
                "rank 0's node does not see the files of {} in step {}: the directory must be on a \
                 file system that all nodes share",
                numbered("rank", missing),
                save.step
            ),
        }
    }

    /// Whichever node first finds all parts there publishes. A copy stands in for a lost node's part.
    fn write_last(&self, saves: Vec<(Save, [Sources; 2])>) -> Result<()> {
        let mut failure = None;
        for (save, batches) in saves {
            for sources in batches.iter().filter(|sources| !sources.is_empty()) {
                match self.write(save, sources).and_then(|()| self.publish(save)) {
                    Ok(missing) if !missing.is_empty() => continue,
                    Err(why) if why.kind != Kind::PeerLost => {
                        self.folder.delete_unfinished(|id| id == save.id);
                        failure = Some(why);
                    }
                    _ => {}
                }
                break;
            }
        }
        failure.map_or(Ok(()), Err)
    }

    fn look(&self, below: Option<Entry>) -> Result<(Option<Candidate>, Vec<String>)> {
        let (mut entries, mut damage) = (self.folder.entries()?, Vec::new());
        entries.retain(|entry| below.as_ref().is_none_or(|below| entry < below));
        for entry in entries {
            match Manifest::read(&entry.path) {
                Ok(Manifest { step, parts, .. }) => {
                    let parts = parts.iter().map(|part| (part.size, part.crc32)).collect();
                    return Ok((Some(Candidate { path: entry.path.into(), step, parts }), damage));
                }
                Err(why) if why.kind == Kind::Protocol => {
                    damage.push(format!("{} is damaged: {why}", quoted_path(&entry.path)))
                }
                Err(why) => return Err(why.context(quoted_path(&entry.path))),
            }
        }
        Ok((None, damage))
    }
}

fn verify(checkpoint: &Path, share: u32, shares: u32) -> Result<()> {
    // Holder 0 has just read it. Falling back would hide the real fault.
    if !checkpoint.exists() {
        bail!(
            System,
            "node {share} does not see {}: the directory must be on a file system that all nodes share",
            quoted_path(checkpoint)
        );
    }
    let parts = Manifest::read(checkpoint)?.parts;
    let mut own = parts.iter().skip(share as usize).step_by(shares as usize);
    own.try_for_each(|part| part.verify(checkpoint))
}
