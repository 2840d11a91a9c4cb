//! `pcoord run`, and the commands that look at a running job.

mod run;
pub mod spelling;
mod torchrun;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use crate::Kind;
use crate::launcher::command::inquiry::{self, JobStacks, View};
use crate::launcher::status::Snapshot;

const BETWEEN_VIEWS: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the ranks of a job, and say exactly what failed
    Run(Box<run::Args>),
    /// Show each rank of your running jobs on this host: its step, what it waits on, and who is slow
    #[command(after_help = "Examples:\n  pcoord status --watch\n  pcoord status --json 4117")]
    Status {
        /// The pid of one `pcoord run`
        pid: Option<i32>,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        /// Show it again every second, until the job ends
        #[arg(long)]
        watch: bool,
    },
    /// Show where every thread of your running jobs is, on all their nodes, and let them run on
    #[command(after_help = "Examples:\n  pcoord stacks\n  pcoord stacks --json 4117")]
    Stacks {
        /// The pid of one `pcoord run`
        pid: Option<i32>,
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
}

fn text<V: View>(jobs: Vec<V>, json: bool) -> String {
    match json {
        true => inquiry::json(jobs) + "\n",
        false => jobs.iter().map(V::text).collect::<Vec<_>>().join("\n"),
    }
}

fn show<V: View>(pid: Option<i32>, json: bool) -> crate::Result<ExitCode> {
    let jobs = inquiry::fetch::<V>(pid)?;
    let code = ExitCode::from(u8::from(jobs.iter().any(V::is_failure)));
    crate::cli::print(text(jobs, json).as_bytes()).map(|()| code)
}

fn watch_status(pid: Option<i32>, json: bool) -> crate::Result<ExitCode> {
    let (before, after) = match json {
        true => ("", ""),
        false if std::io::stdout().is_terminal() => (CLEAR_SCREEN, ""),
        false => ("", "\n"),
    };
    let mut jobs = inquiry::fetch::<Snapshot>(pid)?;
    while crate::cli::print_if_read([before, &text(jobs, json), after].concat().as_bytes())? {
        std::thread::sleep(BETWEEN_VIEWS);
        jobs = match inquiry::fetch(pid) {
            Err(error) if error.kind == Kind::NotFound => break,
            jobs => jobs?,
        };
    }
    Ok(ExitCode::SUCCESS)
}

impl Command {
    pub fn execute(self) -> crate::Result<ExitCode> {
        match self {
            Self::Run(args) => args.execute(),
            Self::Status { pid, json, watch: true } => watch_status(pid, json),
            Self::Status { pid, json, .. } => show::<Snapshot>(pid, json),
            Self::Stacks { pid, json } => show::<JobStacks>(pid, json),
        }
    }
}
