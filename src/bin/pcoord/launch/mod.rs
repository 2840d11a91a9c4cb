//! `pcoord run` and `pcoord status`.

mod run;
pub mod spelling;
mod torchrun;

use std::process::ExitCode;

use pcoord::launcher::command::status;
use pcoord::launcher::status::Snapshot;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the ranks of a job, and say exactly what failed
    Run(Box<run::Args>),
    /// Show each rank of your running jobs on this host: its step, and what it waits on
    #[command(after_help = "Examples:\n  pcoord status\n  pcoord status --json 4117")]
    Status {
        /// The pid of one `pcoord run`
        pid: Option<i32>,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub fn execute(self) -> pcoord::Result<ExitCode> {
        match self {
            Self::Run(args) => args.execute(),
            Self::Status { pid, json } => {
                let jobs = status::fetch(pid)?;
                let text = match json {
                    true => status::json(jobs) + "\n",
                    false => jobs.iter().map(Snapshot::table).collect::<Vec<_>>().join("\n"),
                };
                crate::print(text.as_bytes())?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
