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
use super::entry::{self, Entry, entries_in, paths_in};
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

/// The rename comes first, so that neither a crash nor another node gives what is left a name.
fn delete(folder: &Path) -> io::Result<()> {
    let name = net::random_hex().map_err(io::Error::other)?;
    let hidden = folder.with_file_name(format!("{UNFINISHED}deletion-{name}"));
    match fs::rename(folder, &hidden).and_then(|()| fs::remove_dir_all(&hidden)) {
        // Another node is deleting it too, or has just put a part there. The next sweep takes that.
        Err(cause)
            if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
        {
            Ok(())
        }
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

    /// The newest checkpoint whose manifest can be read, and the highest run of any.
    fn newest(&self) -> Result<(Option<(Entry, Manifest)>, u64)> {
        'listing: loop {
            let entries = self.entries()?;
            let run = entries.first().map_or(0, |newest| newest.run);
            for entry in entries {
                match Manifest::read(&entry.path) {
                    Ok(manifest) => return Ok((Some((entry, manifest)), run)),
                    // Another node has deleted it, so there is a newer one.
                    Err(_) if !self.entries()?.contains(&entry) => continue 'listing,
                    Err(_) => {}
                }
            }
            return Ok((None, run));
        }
    }

    /// Whether this save, or a later one of its job, has its name.
    fn has(&self, save: Save) -> Result<bool> {
        match self.newest()?.0 {
            Some((_, newest)) if newest.job == self.job => Ok(newest.id() >= save.id),
            // Locks do not stop a job that has come and gone while this node was cut off.
            Some((entry, _)) if Some(&entry) > self.newest_at_first.as_ref() => {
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
    fn unless_overtaken(&self, save: Save, outcome: Result<()>) -> Result<()> {
        outcome.or_else(|error| if self.has(save) == Ok(true) { Ok(()) } else { Err(error) })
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
        self.unless_overtaken(save, write().doing(format_args!("writing step {}", save.step)))
    }

    /// Gives the save its manifest and its name, unless parts are missing. Returns their ranks.
    pub fn publish(&self, save: Save) -> Result<Vec<u32>> {
        let (present, doing) = (self.parts_so_far(save)?, format!("finishing step {}", save.step));
        let missing: Vec<_> = (0..save.world_size).filter(|it| !present.contains_key(it)).collect();
        if !self.has(save)? {
            if !missing.is_empty() {
                return Ok(missing);
            }
            let described = self.add_manifest(save, &present).doing(&doing);
            self.unless_overtaken(save, described.and_then(|()| self.give_name(save)))?;
        }
        sync_folder(&self.path).doing(doing).map(|()| Vec::new())
    }

    fn add_manifest(&self, save: Save, present: &BTreeMap<u32, u32>) -> io::Result<()> {
        let unfinished = self.unfinished(save);
        let describe = |(&rank, &crc32)| {
            let file = part_name(rank, crc32);
            Ok(PartFile { size: fs::metadata(unfinished.join(&file))?.len(), file, crc32 })
        };
        let parts = present.range(..save.world_size).map(describe).collect::<io::Result<_>>()?;
        sync_folder(&unfinished)?;
        let mut temporary = Temporary::beside(&unfinished)?;
        temporary.file.write_all(Manifest::new(&self.job, save, parts).text().as_bytes())?;
        temporary.finish(&unfinished.join(manifest::FILE))?;
        sync_folder(&unfinished)
    }

    /// At a job's end several nodes may do this at once, for one save or for several. So the name
    /// follows from the save, and from no other of its job.
    fn give_name(&self, save: Save) -> Result<()> {
        let run = match self.newest()? {
            (Some((entry, manifest)), run) if manifest.job == self.job && entry.run == run => run,
            (_, run) => run.saturating_add(1),
        };
        let named = self.path.join(entry::name(run, save.id, save.step));
        fs::rename(self.unfinished(save), &named)
            .doing(format_args!("naming step {}", save.step))?;
        // Another node may have taken the folder away, and a third have made it afresh.
        if paths_in(&named)?.len() <= save.world_size as usize {
            delete(&named).doing("deleting an incomplete checkpoint")?;
            bail!(System, "the files of step {} were deleted as they were written", save.step);
        }
        Ok(())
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
                let _ = fs::remove_file(&path).or_else(|_| delete(&path));
            }
        }
    }

    /// Deletes those older than the `keep` newest that are not known to be `damaged`. One that has
    /// no manifest of ours, has a file of someone else's, or is read-only, stays.
    pub fn prune(&self, keep: u32, damaged: &[PathBuf]) -> Result<()> {
        let (entries, mut kept) = (self.entries()?, 0);
        for Entry { path, .. } in entries.iter().filter(|_| entries.len() > keep as usize) {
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
                delete(path).doing(format_args!("deleting {}", quoted_path(path)))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::save::Part;

    /// As at a job's end, when each has every part, as its own or as a copy.
    #[test]
    fn nodes_that_all_write_at_once_leave_only_sound_checkpoints_in_order() {
        let memory = Arc::new(File::from(sys::memory::create("test", 8).unwrap()));
        for steps in [[1, 2, 3], [3, 2, 1], [5, 5, 5]].repeat(10) {
            let scratch = tempfile::tempdir().unwrap();
            let folder = Folder::new(scratch.path().into(), "a1".to_owned());
            let finish = |number: u64| {
                let id = SaveId { generation: 0, number };
                let save = Save { id, step: steps[number as usize], world_size: 2 };
                let source = |rank| Source::new(Part { save, rank, len: 8 }, true, memory.clone());
                folder.write(save, &[0, 1].map(source).map(Arc::new), || ()).unwrap();
                assert!(folder.publish(save).unwrap().is_empty());
                folder.delete_unfinished(|it| it <= id);
                folder.prune(1, &[]).unwrap();
            };
            std::thread::scope(|scope| {
                for node in 0..6 {
                    scope.spawn(move || (0..3).for_each(|turn| finish((node + turn) % 3)));
                }
            });
            let paths: Vec<_> = folder.entries().unwrap().into_iter().map(|it| it.path).collect();
            for path in &paths {
                Manifest::read(path).unwrap().parts.iter().for_each(|it| it.verify(path).unwrap());
            }
            assert_eq!(Manifest::read(&paths[0]).unwrap().id().number, 2);
        }
    }
}
