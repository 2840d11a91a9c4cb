//! What a group is asked to run, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Pid;

use super::layout::MOST_RANKS_ON_A_NODE;
use super::machines::settings::Rules;
use crate::job::detect::Variables;
use crate::net::{Address, Token};
use crate::process::{Command, Surroundings};
use crate::{Result, bail};

#[derive(Clone, Debug)]
pub enum Target {
    Program(Vec<OsString>),
    Worker { name: String, input: Vec<u8> },
}

impl Target {
    /// Puts the Python interpreter in front of a module, or of a script whose name ends in ".py".
    pub fn as_torchrun_would(argv: Vec<OsString>, is_module: bool) -> Self {
        if !is_module && !argv.first().is_some_and(|name| name.as_encoded_bytes().ends_with(b".py"))
        {
            return Self::Program(argv);
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_python3 = std::env::split_paths(&path).any(|dir| dir.join("python3").is_file());
        let python = std::env::var_os("PYTHON_EXEC")
            .unwrap_or_else(|| if has_python3 { "python3" } else { "python" }.into());
        Self::Program(
            [python].into_iter().chain(is_module.then(|| "-m".into())).chain(argv).collect(),
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Lines {
    /// The ranks write to our streams as any child does.
    #[default]
    Direct,
    /// Relayed in whole lines.
    Bare,
    Labelled,
}

/// How the launchers of several nodes find each other.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub nodes: u32,
    /// Without one, the first launcher that can listen at `meeting_point` is node 0.
    pub node_rank: Option<u32>,
    pub meeting_point: Address,
    pub token: Option<Token>,
    pub join_timeout: Duration,
    /// A node that is silent for this long is lost. Node 0's value holds for all.
    pub node_timeout: Duration,
}

pub struct Config {
    pub target: Target,
    /// On this node.
    pub ranks: u32,
    /// "K=V" sets and "K" unsets.
    pub env: Vec<OsString>,
    pub cwd: Option<PathBuf>,
    pub bind_cpus: bool,
    pub rules: Rules,
    pub lines: Lines,
    /// Relayed output comes through pseudo-terminals, and not pipes.
    pub pty: bool,
    pub timestamps: bool,
    pub log_dir: Option<PathBuf>,
    pub torch_store: bool,
    /// On one node: where PyTorch's store listens. By default a free loopback port.
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    pub run_id: Option<String>,
    /// `None` for a job of one node.
    pub cluster: Option<Cluster>,
    /// This process exists only to run the group. So the group may print, raise limits, pass on
    /// standard input, and kill any child that is not a rank.
    pub owns_process: bool,
    /// The process group that the user's shell knows, if the ranks may use its terminal.
    pub launcher_group: Option<Pid>,
    /// These two are copied now, since the host may change its own while ranks are restarted.
    pub surroundings: Surroundings,
    pub variables: Variables,
}

impl Config {
    pub fn new(target: Target, ranks: u32) -> Self {
        Self {
            target,
            ranks,
            env: Vec::new(),
            cwd: None,
            bind_cpus: false,
            rules: Rules::default(),
            lines: Lines::Direct,
            pty: true,
            timestamps: false,
            log_dir: None,
            torch_store: false,
            master_addr: None,
            master_port: None,
            run_id: None,
            cluster: None,
            owns_process: false,
            launcher_group: None,
            surroundings: Surroundings::capture(),
            variables: Variables::of_this_process(),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Target::Program(argv) = &self.target {
            Command::program(argv)?.env_entries(&self.env)?;
        }
        if let Some(code) = self.rules.no_retry_codes.iter().find(|it| !(1..=255).contains(*it)) {
            bail!(Invalid, "options.no_retry_codes holds {code}; each must be from 1 to 255");
        }
        match self.ranks {
            0 => bail!(Invalid, "ranks is 0; a group needs at least one"),
            1..=MOST_RANKS_ON_A_NODE => Ok(()),
            ranks => bail!(Limit, "{ranks} ranks on one node; the limit is {MOST_RANKS_ON_A_NODE}"),
        }
    }
}
