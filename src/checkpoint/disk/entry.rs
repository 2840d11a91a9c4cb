//! The names of checkpoints in a folder, which say which is the newest.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::checkpoint::save::SaveId;
use crate::error::Doing;
use crate::text::quoted_path;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Counts the jobs that have saved in the folder.
    pub run: u64,
    id: SaveId,
    pub step: u64,
    pub path: PathBuf,
}

pub fn name(run: u64, SaveId { generation, number }: SaveId, step: u64) -> String {
    format!("{run:04}-{generation:04}-{number:06}-step-{step}")
}

impl Entry {
    pub fn at(path: PathBuf) -> Option<Self> {
        let text = path.file_name()?.to_str()?;
        let mut numbers = text.split('-').filter_map(|word| word.parse().ok());
        let [run, generation, number, step] = [(); 4].map(|()| numbers.next().unwrap_or(0));
        let id = SaveId { generation, number };
        (name(run, id, step) == text).then_some(Self { run, id, step, path })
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
