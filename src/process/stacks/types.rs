//! What a sample holds.

use serde::{Deserialize, Serialize};

/// For each thread. The innermost are kept.
pub(super) const MOST_FRAMES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// Demangled. Without a symbol "libfoo.so+0x1234" (offset in the file, so equal across processes).
    pub function: String,
    /// "file:line", if known.
    pub source: Option<String>,
    /// The file name of the program or library, with no folder. Empty for a Python frame.
    pub module: String,
    pub is_python: bool,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Sleeping,
    /// State D.
    InKernel,
    /// By a signal or a debugger.
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadStack {
    pub tid: i32,
    pub name: String,
    pub state: State,
    /// Voluntary context switches, less those that the sampler has caused.
    pub switches: u64,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessStacks {
    pub pid: i32,
    pub name: String,
    /// Main thread first.
    pub threads: Vec<ThreadStack>,
    /// Why stacks are missing or short, and what to change.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Threads {
    All,
    Main,
}
