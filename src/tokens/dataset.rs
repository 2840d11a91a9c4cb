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

#[derive(Clone, Debug, Default)]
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
        if let Some(size) = self.token_size.filter(|size| ![2, 4].contains(size)) {
            bail!(Invalid, "the token size of {} is {size}, not 2 or 4", self.name());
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
                index.check(&shard.file, LEAST_CHECKED.max(most_checked / paths.len() as u64))?;
            }
            shards.first().map(|first| check_alike(first, &shard)).transpose()?;
            shards.push(shard);
        }
        Ok(shards)
    }

    /// In the order of their names' bytes, which no locale or file system changes.
    fn find(&self) -> Result<Vec<PathBuf>> {
        let mut prefixed = OsString::from(&self.path);
        prefixed.push(".idx");
        let forms = [self.path.clone(), prefixed.into()];
        // A name may hold a pattern's characters, and a folder may share a prefix's name.
        let literal = forms.iter().find(|path| path.exists() && !path.is_dir());
        let mut found = Vec::from_iter(literal.cloned());
        for pattern in &forms {
            if found.is_empty() {
                found = glob(pattern).doing(format_args!("listing {}", self.name()))?;
            }
        }
        if found.is_empty() {
            bail!(NotFound, "no file matches {}", self.name());
        }
        let data = |path: PathBuf| sibling(&path, "idx", "bin").unwrap_or(path).into_os_string();
        let mut names: Vec<_> = found.into_iter().map(data).collect();
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().map(PathBuf::from).collect())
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
