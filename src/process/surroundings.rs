//! The host's environment and working directory at one moment.

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::sys::fd::above_stdio;

/// For children that a library thread starts later. The host cannot know when that happens, so it
/// may have moved elsewhere by then, or be in the middle of a `setenv`.
#[derive(Clone, Debug)]
pub struct Surroundings {
    pub(super) variables: Arc<[CString]>,
    /// Absent if it cannot be opened; children then start wherever the host is.
    pub(super) directory: Option<Arc<OwnedFd>>,
}

impl Surroundings {
    /// Call it on the host's own thread.
    pub fn capture() -> Self {
        let variables = std::env::vars_os().filter_map(|(key, value)| {
            CString::new([key.as_bytes(), b"=", value.as_bytes()].concat()).ok()
        });
        let directory = open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
        let directory = directory.ok().and_then(|fd| above_stdio(fd).ok());
        Self { variables: variables.collect(), directory: directory.map(Arc::new) }
    }

    pub(super) fn variable(&self, name: &str) -> Option<&OsStr> {
        let entries = self.variables.iter().map(|entry| CStr::to_bytes(entry));
        let mut values = entries.filter_map(|entry| entry.strip_prefix(name.as_bytes()));
        values.find_map(|rest| rest.strip_prefix(b"=")).map(OsStr::from_bytes)
    }
}
