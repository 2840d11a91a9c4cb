//! What `pcoord checkpoint` prints.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::entry::{Entry, entries_in, paths_in};
use super::manifest::{self, Manifest};
use crate::error::Doing;
use crate::text::{counted, one_line, quoted_path};
use crate::{Kind, Result, bail};

#[derive(Serialize)]
pub struct Listing {
    version: u32,
    /// By name, and then newest first.
    pub checkpoints: Vec<Listed>,
}

#[derive(Serialize)]
pub struct Listed {
    path: String,
    /// These three are unknown if the manifest cannot be read.
    step: Option<u64>,
    world_size: Option<usize>,
    bytes: Option<u64>,
    /// "ok", "damaged", "unreadable" or, if only its manifest was read, "unchecked".
    state: &'static str,
    pub problem: Option<String>,
}

impl Listing {
    /// Of a job's directory, the folder of one name in it, or one checkpoint.
    pub fn of(path: &Path, verify: bool) -> Result<Self> {
        std::fs::read_dir(path).doing(format_args!("listing {}", quoted_path(path)))?;
        let in_folder = |path: &Path| -> Result<Vec<PathBuf>> {
            Ok(entries_in(path)?.into_iter().map(|entry| entry.path).collect())
        };
        let mut paths = in_folder(path)?;
        let mut folders = paths_in(path)?;
        folders.sort();
        // A folder that is closed to us, such as lost+found, is not ours.
        paths.extend(folders.iter().filter_map(|folder| in_folder(folder).ok()).flatten());
        let is_one = path.join(manifest::FILE).exists() || Entry::at(path.into()).is_some();
        match (paths.is_empty(), is_one) {
            (true, true) => paths.push(path.into()),
            (true, false) => bail!(NotFound, "{} has no checkpoint", quoted_path(path)),
            (false, _) => {}
        }
        // A running job deletes its old ones.
        let listed = paths.iter().map(|path| (Listed::of(path, verify), path));
        let checkpoints = listed.filter(|(_, path)| path.exists()).map(|(it, _)| it).collect();
        Ok(Self { version: 1, checkpoints })
    }
}

impl Listed {
    fn of(path: &Path, verify: bool) -> Self {
        let manifest = Manifest::read(path);
        let problem = match &manifest {
            Ok(it) => it.parts.iter().filter(|_| verify).find_map(|part| part.verify(path).err()),
            Err(error) => Some(error.clone()),
        };
        let manifest = manifest.ok();
        Self {
            path: path.to_string_lossy().into_owned(),
            step: manifest.as_ref().map(|it| it.step),
            world_size: manifest.as_ref().map(|it| it.parts.len()),
            bytes: manifest.map(|it| it.parts.iter().map(|part| part.size).sum()),
            state: match problem.as_ref().map(|error| error.kind) {
                None if verify => "ok",
                None => "unchecked",
                Some(Kind::Protocol) => "damaged",
                Some(_) => "unreadable",
            },
            problem: problem.map(|error| error.to_string()),
        }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Listed { path, step, world_size, bytes, state, problem } in &self.checkpoints {
            write!(out, "{}: ", one_line(path))?;
            if let (Some(step), Some(ranks), Some(bytes)) = (step, world_size, bytes) {
                write!(out, "step {step}, {}, {bytes} bytes, ", counted(*ranks, "rank"))?;
            }
            let problem = problem.as_ref().map(|problem| format!(": {}", one_line(problem)));
            writeln!(out, "{state}{}", problem.unwrap_or_default())?;
        }
        Ok(())
    }
}
