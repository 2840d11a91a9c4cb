//! The checkpoints of one name, and how one is added and deleted.
//!
//! Parts gather in a hidden folder, which gets its manifest and then its name. So a crash leaves
//! only hidden files, and a checkpoint that has a name but lacks a file is damaged.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::{AccessFlags, eaccess};

use super::CHUNK;
use super::manifest::{self, Manifest, PartFile, parse_part_name, part_name};
use super::source::Source;
use crate::checkpoint::save::{Save, SaveId};
use crate::error::Doing;
use crate::text::quoted_path;
use crate::{Result, bail, net, sys};

const UNFINISHED: &str = ".unfinished-";

pub struct Folder {
    pub path: PathBuf,
    pub job: String,
    /// When the job opened it.
    pub newest_at_first: Option<Entry>,
}

/// A checkpoint that has its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    sequence: u64,
    pub step: u64,
    pub path: PathBuf,
}

fn entry_name(sequence: u64, step: u64) -> String {
    format!("{sequence:08}-step-{step}")
}

impl Entry {
    pub fn at(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let (sequence, step) = name.split_once("-step-")?;
        let (sequence, step) = (sequence.parse().ok()?, step.parse().ok()?);
        (entry_name(sequence, step) == name).then_some(Self { sequence, step, path })
    }
}

/// What is in a folder, which need not exist.
pub fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.path())).collect()) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        outcome => outcome.doing(format_args!("listing {}", quoted_path(folder))),
    }
}

/// Newest first.
pub fn entries_in(folder: &Path) -> Result<Vec<Entry>> {
    let mut entries: Vec<_> = paths_in(folder)?.into_iter().filter_map(Entry::at).collect();
    entries.sort_unstable_by(|a, b| b.cmp(a));
    Ok(entries)
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network and FUSE file systems have no such call.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome,
    }
}

/// A file that is deleted unless it gets its final name.
struct Temporary {
    file: File,
    path: PathBuf,
}

impl Temporary {
    fn beside(unfinished: &Path) -> io::Result<Self> {
        let path = unfinished.with_extension(net::random_hex().map_err(io::Error::other)?);
        Ok(Self { file: sys::fd::above_stdio(File::create_new(&path)?)?, path })
    }

    fn finish(self, path: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, path)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Folder {
    pub fn new(path: PathBuf, job: String) -> Self {
        Self { path, job, newest_at_first: None }
    }

    /// Makes it, durably, and checks that it can be written.
    pub fn create(&self) -> Result<()> {
        let missing: Vec<_> = self.path.ancestors().take_while(|it| !it.exists()).collect();
        let path = quoted_path(&self.path);
        fs::create_dir_all(&self.path).doing(format_args!("creating {path}"))?;
        // A parent may be one that can be entered but not read.
        missing.iter().filter_map(|it| it.parent()).for_each(|parent| _ = sync_folder(parent));
        eaccess(&self.path, AccessFlags::R_OK | AccessFlags::W_OK | AccessFlags::X_OK)
            .doing(format_args!("{path} cannot be written"))
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        entries_in(&self.path)
    }

    fn unfinished(&self, Save { id, step, .. }: Save) -> PathBuf {
        self.path.join(format!("{UNFINISHED}{}-{}-{}-{step}", self.job, id.generation, id.number))
    }

    /// Whether this save, or a later one of its job, has its name.
    pub fn has(&self, save: Save) -> Result<bool> {
        self.is_covered(save, &self.entries()?)
    }

    /// Locks do not stop a job that has come and gone while this node was cut off.
    fn is_covered(&self, save: Save, entries: &[Entry]) -> Result<bool> {
        match entries.iter().find_map(|entry| Some((entry, Manifest::read(&entry.path).ok()?))) {
            Some((_, newest)) if newest.job == self.job => Ok(newest.id() >= save.id),
            Some((entry, _)) if Some(entry) > self.newest_at_first.as_ref() => {
                bail!(
                    Refused,
                    "another job has saved {} since this one began",
                    quoted_path(&entry.path)
                )
            }
            _ => Ok(false),
        }
    }

    /// Another node may have finished the save meanwhile, and taken the hidden folder away.
    fn unless_overtaken<T>(&self, save: Save, outcome: Result<T>, instead: T) -> Result<T> {
        outcome.or_else(|error| if self.has(save) == Ok(true) { Ok(instead) } else { Err(error) })
    }

    /// The checksums of the parts that are there, by rank.
    fn parts_so_far(&self, save: Save) -> Result<BTreeMap<u32, u32>> {
        let paths = paths_in(&self.unfinished(save))?;
        Ok(paths.iter().filter_map(|path| parse_part_name(name_of(path))).collect())
    }

    /// Makes these parts durable, if no other node has. `on_release` runs as each leaves memory.
    pub fn write(&self, save: Save, sources: &[Arc<Source>], on_release: impl Fn()) -> Result<()> {
        if self.has(save)? {
            return Ok(());
        }
        let (unfinished, present) = (self.unfinished(save), self.parts_so_far(save)?);
        let mut chunk = sys::allocate::zeroed(CHUNK)?;
        let mut write = || {
            fs::create_dir_all(&unfinished)?;
            // Syncing comes last, since no memory need be held for it.
            let mut written = Vec::new();
            for source in sources.iter().filter(|it| !present.contains_key(&it.part.rank)) {
                let temporary = Temporary::beside(&unfinished)?;
                let crc32 = source.write_to(&temporary.file, &mut chunk, || unfinished.exists())?;
                let crc32 = crc32.ok_or_else(|| io::Error::other("the write was given up"))?;
                written.push((temporary, part_name(source.part.rank, crc32)));
                source.release();
                on_release();
            }
            written.into_iter().try_for_each(|(it, name)| it.finish(&unfinished.join(name)))?;
            sync_folder(&unfinished)
        };
        self.unless_overtaken(save, write().doing(format_args!("writing step {}", save.step)), ())
    }

    /// Gives the save its manifest and its name, unless parts are missing. Returns their ranks.
    pub fn publish(&self, save: Save) -> Result<Vec<u32>> {
        let (unfinished, present) = (self.unfinished(save), self.parts_so_far(save)?);
        let missing: Vec<_> = (0..save.world_size).filter(|it| !present.contains_key(it)).collect();
        let entries = self.entries()?;
        let doing = format!("finishing step {}", save.step);
        if self.is_covered(save, &entries)? {
            return sync_folder(&self.path).doing(doing).map(|()| Vec::new());
        } else if !missing.is_empty() {
            return Ok(missing);
        }
        let finish = || {
            let describe = |(&rank, &crc32)| {
                let file = part_name(rank, crc32);
                Ok(PartFile { size: fs::metadata(unfinished.join(&file))?.len(), file, crc32 })
            };
            let parts =
                present.range(..save.world_size).map(describe).collect::<io::Result<_>>()?;
            sync_folder(&unfinished)?;
            let mut temporary = Temporary::beside(&unfinished)?;
            temporary.file.write_all(Manifest::new(&self.job, save, parts).text().as_bytes())?;
            temporary.finish(&unfinished.join(manifest::FILE))?;
            sync_folder(&unfinished)?;
            let sequence = entries.first().map_or(0, |newest| newest.sequence).saturating_add(1);
            fs::rename(&unfinished, self.path.join(entry_name(sequence, save.step)))
        };
        self.unless_overtaken(save, finish().doing(&doing), ())?;
        sync_folder(&self.path).doing(doing).map(|()| Vec::new())
    }

    /// Deletes what was left unfinished by earlier jobs, and by this one's saves that are `over`.
    pub fn delete_unfinished(&self, over: impl Fn(SaveId) -> bool) {
        for path in paths_in(&self.path).unwrap_or_default() {
            let Some(rest) = name_of(&path).strip_prefix(UNFINISHED) else { continue };
            let id = rest.strip_prefix(&self.job).and_then(|rest| {
                let mut numbers = rest.split('-').skip(1).map(|number| number.parse().ok());
                Some(SaveId { generation: numbers.next()??, number: numbers.next()?? })
            });
            if id.is_none_or(&over) {
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
    }

    /// Deletes those older than the `keep` newest that are not known to be `damaged`. One that has
    /// no manifest of ours, has a file of someone else's, or is read-only, stays.
    pub fn prune(&self, keep: u32, damaged: &[PathBuf]) -> Result<()> {
        let (entries, mut kept) = (self.entries()?, 0);
        for Entry { path, sequence, .. } in entries.iter().filter(|_| entries.len() > keep as usize)
        {
            let Ok(manifest) = Manifest::read(path) else { continue };
            let is_ours = |path: &PathBuf| match parse_part_name(name_of(path)) {
                Some((rank, crc32)) => {
                    manifest.parts.get(rank as usize).is_some_and(|it| it.crc32 == crc32)
                }
                None => name_of(path) == manifest::FILE,
            };
            if kept < keep {
                kept += u32::from(!damaged.contains(path));
            } else if !path.is_symlink()
                && eaccess(path, AccessFlags::W_OK).is_ok()
                && paths_in(path)?.iter().all(is_ours)
            {
                // Hidden first, or a crash would leave one that looks damaged.
                let hidden = self.path.join(format!("{UNFINISHED}deletion-{sequence}"));
                match fs::rename(path, &hidden).and_then(|()| fs::remove_dir_all(&hidden)) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                    outcome => outcome.doing(format_args!("deleting {}", quoted_path(path)))?,
                }
            }
        }
        Ok(())
    }
}
