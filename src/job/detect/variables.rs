//! An environment, read so that every complaint names the variables at fault.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use crate::sys::procfs::Process;
use crate::text::quoted;
use crate::{Kind, Result, bail};

/// Launchers are never nested deeper, counting the shells between them.
const MOST_ANCESTORS: usize = 32;

/// An empty variable counts as unset.
#[derive(Clone, Default)]
pub struct Variables(BTreeMap<String, String>);

/// A number, with where it came from.
#[derive(Clone, Copy, Debug)]
pub struct Number {
    pub name: &'static str,
    pub value: u32,
}

impl fmt::Display for Number {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}={}", self.name, self.value)
    }
}

impl<K: Into<String>, V: AsRef<str>> FromIterator<(K, V)> for Variables {
    fn from_iter<T: IntoIterator<Item = (K, V)>>(pairs: T) -> Self {
        let pairs = pairs.into_iter().map(|(name, value)| (name.into(), value.as_ref().to_owned()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }
}

impl Variables {
    pub fn of_this_process() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// What our parent, its parent and so on were started with, as far as we may read it.
    pub fn of_ancestors() -> Vec<Self> {
        let parent_of = |&pid: &i32| Some(Process::read(pid)?.parent);
        std::iter::successors(Some(std::os::unix::process::parent_id() as i32), parent_of)
            .take(MOST_ANCESTORS)
            .map_while(|pid| std::fs::read(format!("/proc/{pid}/environ")).ok())
            .map(|block| {
                let block = String::from_utf8_lossy(&block);
                block.split('\0').filter_map(|entry| entry.split_once('=')).collect()
            })
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn first_set<'a>(&self, names: &[&'a str]) -> Option<&'a str> {
        names.iter().copied().find(|name| self.has(name))
    }

    /// Fails with the names that are missing, and the ones that made us look for them.
    pub fn require(&self, names: &[&str]) -> Result<()> {
        let (set, unset): (Vec<&str>, Vec<&str>) = names.iter().partition(|name| self.has(name));
        let list = |names: &[&str]| match names {
            [] => String::new(),
            [only] => format!("{only} is"),
            [leading @ .., last] => format!("{} and {last} are", leading.join(", ")),
        };
        match (set.is_empty(), unset.is_empty()) {
            (_, true) => Ok(()),
            (true, false) => bail!(Invalid, "{} not set", list(&unset)),
            (false, false) => bail!(Invalid, "{} set, but {} not", list(&set), list(&unset)),
        }
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Kind::Invalid.error(format!("{name} is not set")))
    }

    fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<T> {
        let text = self.text(name)?;
        text.trim().parse().or_else(|_| bail!(Invalid, "{name}={} is not {expected}", quoted(text)))
    }

    pub fn number(&self, name: &'static str) -> Result<Number> {
        Ok(Number { name, value: self.parse(name, "a number from 0 to 4294967295")? })
    }

    pub fn optional_number(&self, name: &'static str) -> Result<Option<Number>> {
        self.has(name).then(|| self.number(name)).transpose()
    }

    pub fn number_or_zero(&self, name: &'static str) -> Result<u32> {
        Ok(self.optional_number(name)?.map_or(0, |number| number.value))
    }

    pub fn port(&self, name: &str) -> Result<u16> {
        self.parse(name, "a port from 1 to 65535").map(NonZeroU16::get)
    }
}
