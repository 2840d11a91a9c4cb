//! From what a user types to the shards of a data set, checked and in order.

use std::ffi::OsString;
use std::path::PathBuf;

use super::file::Descriptors;
use super::shard::{Delimiter, Shard, sibling};
use crate::error::Doing;
use crate::sys::glob::glob;
use crate::{Deadline, Result, bail, text};

/// However many shards there are, this much of each index is compared with its data.
const LEAST_CHECKED: u64 = 256;

#[derive(Clone, Debug)]
pub struct Spec {
    /// A file, a pattern, or either without Megatron's extensions.
    pub path: PathBuf,
    pub weight: f64,
    /// For files with no header.
    pub token_size: Option<usize>,
    /// Used in place of an index.
    pub delimiter: Option<Delimiter>,
}

impl Spec {
    pub(super) fn name(&self) -> String {
        text::quoted_path(&self.path)
    }

    /// Compares about `most_checked` entries of any indices with their data.
    pub(super) fn open(
        &self,
        most_checked: u64,
        descriptors: &mut Descriptors,
        deadline: Deadline,
    ) -> Result<Vec<Shard>> {
        if let Some(size) = self.token_size.filter(|size| ![1, 2, 4].contains(size)) {
            bail!(Invalid, "the token size of {} is {size}, not 1, 2 or 4", self.name());
        }
        let paths = self.find()?;
        let mut shards = Vec::<Shard>::new();
        for path in &paths {
            if !shards.is_empty() && deadline.expired() {
                let (name, opened, all) = (self.name(), shards.len(), paths.len());
                bail!(Timeout, "only {opened} of the {all} shards of {name} were opened in time");
            }
            let shard = Shard::new(path, self.token_size, self.delimiter, descriptors)?;
            if let Some(index) = &shard.index {
                let most = LEAST_CHECKED.max(most_checked / paths.len() as u64);
                index.check(&shard.file, most, deadline)?;
            }
            shards.first().map(|first| check_alike(first, &shard)).transpose()?;
            shards.push(shard);
        }
        Ok(shards)
    }

    /// In the order of their names' bytes, which no locale or file system changes.
    fn find(&self) -> Result<Vec<PathBuf>> {
        let mut found = self.matches("")?;
        if found.iter().all(|path| path.is_dir()) {
            // By both extensions, so that a shard which lacks one is not missed.
            let prefixed = [".bin", ".idx", ".BIN", ".IDX"].map(|suffix| self.matches(suffix));
            let prefixed = prefixed.into_iter().collect::<Result<Vec<_>>>()?.concat();
            found = if prefixed.is_empty() { found } else { prefixed };
        }
        if found.is_empty() {
            let name = self.name();
            bail!(NotFound, "no file matches {name}, in which only *, ?, [...] and \\ are special");
        }
        let data = |path: PathBuf| sibling(&path, "idx", "bin").unwrap_or(path).into_os_string();
        let mut names: Vec<_> = found.into_iter().map(data).collect();
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().map(PathBuf::from).collect())
    }

    fn matches(&self, suffix: &str) -> Result<Vec<PathBuf>> {
        let mut pattern = OsString::from(&self.path);
        pattern.push(suffix);
        let pattern = PathBuf::from(pattern);
        // A name may hold a pattern's characters.
        if pattern.exists() {
            return Ok(vec![pattern]);
        }
        if pattern.iter().any(|part| part == "**") {
            bail!(Invalid, "in {}, ** would match only one level of folders: use *", self.name());
        }
        glob(&pattern).doing(format_args!("listing {}", self.name()))
    }
}

fn check_alike(first: &Shard, other: &Shard) -> Result<()> {
    let kind = |shard: &Shard| (shard.header.format, shard.header.token_size);
    if kind(first) != kind(other) {
        let [first, other] = [first, other].map(|shard| {
            let (format, size) = kind(shard);
            format!("{} is {format} with tokens of {size} bytes", shard.file)
        });
        bail!(Invalid, "the shards of a data set must be alike, but {first}, and {other}");
    }
    Ok(())
}
