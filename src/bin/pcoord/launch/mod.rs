//! `pcoord run`, and the commands that look at a running job.

mod run;
pub mod spelling;
mod torchrun;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use pcoord::Kind;
use pcoord::launcher::command::inquiry::{self, JobStacks, View};
use pcoord::launcher::status::Snapshot;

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

fn view<V: View>(pid: Option<i32>, json: bool) -> pcoord::Result<String> {
    let jobs = inquiry::fetch::<V>(pid)?;
    Ok(match json {
        true => inquiry::json(jobs) + "\n",
        false => jobs.iter().map(V::text).collect::<Vec<_>>().join("\n"),
    })
}

fn watch_status(pid: Option<i32>, json: bool) -> pcoord::Result<()> {
    let redraws = !json && std::io::stdout().is_terminal();
    let (before, after) =
        if redraws { (CLEAR_SCREEN, "") } else { ("", if json { "" } else { "\n" }) };
    let mut text = view::<Snapshot>(pid, json)?;
    while crate::print_if_read([before, &text, after].concat().as_bytes())? {
        std::thread::sleep(BETWEEN_VIEWS);
        text = match view::<Snapshot>(pid, json) {
            Err(error) if error.kind == Kind::NotFound => break,
            text => text?,
        };
    }
    Ok(())
}

impl Command {
    pub fn execute(self) -> pcoord::Result<ExitCode> {
        match self {
            Self::Run(args) => return args.execute(),
            Self::Status { pid, json, watch: true } => watch_status(pid, json)?,
            Self::Status { pid, json, .. } => {
                crate::print(view::<Snapshot>(pid, json)?.as_bytes())?
            }
            Self::Stacks { pid, json } => crate::print(view::<JobStacks>(pid, json)?.as_bytes())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
