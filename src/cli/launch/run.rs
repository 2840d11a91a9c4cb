//! The flags of `pcoord run`. Those that exist only for torchrun's sake are in `torchrun.rs`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::launcher::discover::Choices;
use crate::launcher::{Config, Lines, ProgressFrom, RankCount, Restart, Rules, command};
use crate::net::Address;
use crate::process::activity::LONGEST_NAME;
use crate::units::parse_duration;
use crate::{Result, bail};

use super::spelling;
use super::torchrun::{self, PYTORCH};

const FAILURES: &str = "Failures";
const SIZE: &str = "Jobs that change size";
const OUTPUT: &str = "Output";
const NODES: &str = "Several nodes";

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    override_usage = "pcoord run [OPTIONS] [--] PROGRAM [ARGS]...",
    after_help = "\
A duration is a number with a unit, as in 500ms, 30s, 10m or 2h.

The flags that torchrun has too may be given with underscores, by a prefix, or in a variable such as
PET_MAX_RESTARTS.

Examples:
  pcoord run -n 4 -- ./train data/
  pcoord run -n gpu --max-restarts 3 --progress-timeout 10m -- python train.py
  pcoord run -n 8 --nnodes 2 --node-rank 1 --master-addr node0 -- ./train
  pcoord run -n 8 --nnodes 2:4 --rdzv-endpoint node0 --restart rejoin --max-restarts 9 -- ./train"
)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    argv: Vec<OsString>,
    /// Ranks on this node: a number, gpu, cpu or auto [default: 1]
    #[arg(short = 'n', long = "nproc-per-node", value_name = "N")]
    ranks: Option<RankCount>,
    /// Set a variable in every rank; a bare NAME unsets it
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<OsString>,
    /// Give each rank its own share of the CPUs
    #[arg(long)]
    bind_cpus: bool,

    /// Restarts that the job may use in all
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = FAILURES)]
    max_restarts: u32,
    /// Restart all ranks with a fresh store, or only the failed one: in its place, or as a newcomer while the others rejoin
    #[arg(long, default_value = "all", value_parser = ["all", "failed", "rejoin"], value_name = "WHO", help_heading = FAILURES)]
    restart: String,
    /// The wait before the second restart; it doubles for each later one
    #[arg(long, default_value = "100ms", value_parser = parse_duration, value_name = "DURATION", help_heading = FAILURES)]
    backoff: Duration,
    /// Exit codes that are never answered with a restart
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(i32).range(1..=255), value_name = "CODES", help_heading = FAILURES)]
    no_retry_codes: Vec<i32>,
    /// The time from the signal that stops a rank to SIGKILL [default: 30s]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION", help_heading = FAILURES)]
    grace: Option<Duration>,
    /// Exit with CODE, not 0, if the ranks stopped well after a signal, so that a scheduler runs the job again
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..=255), value_name = "CODE", help_heading = FAILURES)]
    stopped_exit_code: Option<i32>,
    /// End a job whose ranks report no progress for this long
    #[arg(long, value_parser = positive_duration, value_name = "DURATION", help_heading = FAILURES)]
    progress_timeout: Option<Duration>,
    /// What counts as progress: the steps that ranks report, any rank's output, or any change of their stacks
    #[arg(long, default_value = "steps", value_parser = ["steps", "output", "stacks"], requires = "progress_timeout", value_name = "WHAT", help_heading = FAILURES)]
    progress_from: String,
    /// End a job in which a rank is in the named section for this long; there it replaces --progress-timeout
    #[arg(long, value_parser = section_timeout, value_name = "NAME=DURATION", help_heading = FAILURES)]
    section_timeout: Vec<(String, Duration)>,
    /// End a job in which a rank's process is frozen for this long [default: 300s]
    #[arg(long, value_parser = positive_duration, value_name = "DURATION", help_heading = FAILURES)]
    heartbeat_timeout: Option<Duration>,

    /// The fewest ranks to go on with [default: all of a fixed job's, or those of MIN nodes]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N", help_heading = SIZE)]
    min_ranks: Option<u32>,
    /// Ranks leave and enter in aligned blocks of N
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..), value_name = "N", help_heading = SIZE)]
    rank_multiple: u32,
    /// How long a job that has MIN nodes waits for more before it first starts [default: 30s]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION", help_heading = SIZE)]
    last_call: Option<Duration>,
    /// How long a survivor may take to rejoin, and a job may be below its minimum
    #[arg(long, default_value = "10m", value_parser = positive_duration, value_name = "DURATION", help_heading = SIZE)]
    rejoin_timeout: Duration,

    /// Do not put the rank in front of each line
    #[arg(long, help_heading = OUTPUT)]
    no_labels: bool,
    /// Give the ranks pipes, not pseudo-terminals, and pass on any colour codes that they write
    #[arg(long, help_heading = OUTPUT)]
    no_pty: bool,
    /// Put the time in front of each line, and mark in the logs where each attempt begins
    #[arg(long, help_heading = OUTPUT)]
    timestamps: bool,
    /// Also append each rank's output to DIR/rank-N.out and DIR/rank-N.err
    #[arg(long, value_name = "DIR", help_heading = OUTPUT)]
    log_dir: Option<OsString>,
    /// Write how the job ended to FILE, as JSON
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    report: Option<PathBuf>,
    /// Serve Prometheus metrics at http://ADDRESS/metrics
    #[arg(long, value_parser = Address::parse, value_name = "ADDRESS", help_heading = OUTPUT)]
    metrics: Option<Address>,
    /// At the end, write all ranks' sections, rejoins and checkpoints to FILE, for Perfetto
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    trace: Option<PathBuf>,

    /// The number of nodes, each with its own `pcoord run`, or a range [default: 1, or the engine's]
    #[arg(long, value_name = "N|MIN:MAX", help_heading = NODES)]
    nnodes: Option<String>,
    /// This node's number; node 0 hosts the stores
    #[arg(long, value_name = "N", help_heading = NODES)]
    node_rank: Option<u32>,
    /// Node 0's name or address
    #[arg(long, value_name = "HOST", help_heading = NODES)]
    master_addr: Option<String>,
    /// The ranks' MASTER_PORT, where the launchers also meet [default: 29500; on one node, a free one]
    #[arg(long, value_name = "PORT", help_heading = NODES)]
    master_port: Option<u16>,
    /// The meeting point, in place of the two above. Several, as A,B,C, if nodes come and go
    #[arg(long, value_name = "HOST:PORT", help_heading = NODES)]
    rdzv_endpoint: Option<String>,
    /// The job's name; a node with another is refused
    #[arg(long, value_name = "ID", help_heading = NODES)]
    rdzv_id: Option<String>,
    /// How long to wait for the other nodes [default: 10m]
    #[arg(long, value_parser = positive_duration, value_name = "DURATION", help_heading = NODES)]
    join_timeout: Option<Duration>,
    /// A node that is silent for this long is lost [default: 20s]
    #[arg(long, value_parser = positive_duration, value_name = "DURATION", help_heading = NODES)]
    node_timeout: Option<Duration>,
    /// One node, whatever Slurm's or Kubernetes' variables say
    #[arg(long, help_heading = NODES)]
    standalone: bool,

    /// Do not serve PyTorch's store, which has no authentication
    #[arg(long, help_heading = PYTORCH)]
    no_torch_store: bool,
    /// With --no-torch-store, the ranks' MASTER_PORT, for rank 0 to listen on [default: a free one]
    #[arg(long, value_name = "PORT", requires = "no_torch_store", help_heading = PYTORCH)]
    torch_port: Option<u16>,
    #[command(flatten)]
    torchrun: torchrun::Args,
}

fn positive_duration(text: &str) -> Result<Duration> {
    match parse_duration(text)? {
        duration if duration < Duration::from_millis(1) => {
            bail!(Invalid, "it must be at least 1ms")
        }
        duration => Ok(duration),
    }
}

/// A name may hold "=" too.
fn section_timeout(text: &str) -> Result<(String, Duration)> {
    match text.rsplit_once('=') {
        None | Some(("", _)) => {
            bail!(Invalid, "write a section's name and a duration, as in forward=30s")
        }
        Some((name, _)) if name.contains('=') && name.contains(',') => {
            bail!(Invalid, "give the flag once for each section")
        }
        Some((name, _)) if name.len() > LONGEST_NAME => {
            bail!(
                Limit,
                "the name has {} bytes; a section keeps only its first {LONGEST_NAME}",
                name.len()
            )
        }
        Some((name, duration)) => Ok((name.to_owned(), positive_duration(duration)?)),
    }
}

impl Args {
    pub fn execute(self) -> Result<ExitCode> {
        let choices = Choices {
            standalone: self.standalone,
            ranks: self.ranks,
            nodes: self.nnodes,
            node_rank: self.node_rank,
            master_addr: self.master_addr,
            master_port: self.master_port,
            endpoint: self.rdzv_endpoint.filter(|text| !text.trim().is_empty()),
            run_id: self.rdzv_id,
            join_timeout: self.join_timeout,
            node_timeout: self.node_timeout,
            last_call: self.last_call,
            rendezvous: self.torchrun.rendezvous(),
        };
        let config = Config {
            env: self.env,
            bind_cpus: self.bind_cpus,
            rules: Rules {
                restart: match &*self.restart {
                    "failed" => Restart::Failed,
                    "rejoin" => Restart::Rejoin,
                    _ => Restart::All,
                },
                max_restarts: self.max_restarts,
                backoff: self.backoff,
                no_retry_codes: self.no_retry_codes,
                grace: self.grace.map_or_else(|| self.torchrun.grace(), Ok)?,
                stopped_exit_code: self.stopped_exit_code,
                progress_timeout: self.progress_timeout,
                progress_from: match &*self.progress_from {
                    "output" => ProgressFrom::Output,
                    "stacks" => ProgressFrom::Stacks,
                    _ => ProgressFrom::Steps,
                },
                section_timeouts: self.section_timeout.into_iter().collect(),
                heartbeat_timeout: self.heartbeat_timeout,
                min_ranks: self.min_ranks,
                rank_multiple: self.rank_multiple,
                rejoin_timeout: self.rejoin_timeout,
                torch_store: !self.no_torch_store,
                torch_port: self.torch_port,
                ..Rules::default()
            },
            lines: if self.no_labels { Lines::Bare } else { Lines::Labelled },
            pty: !self.no_pty,
            timestamps: self.timestamps,
            log_dir: self.log_dir.filter(|dir| !dir.is_empty()).map(PathBuf::from),
            metrics: self.metrics,
            trace: self.trace,
            ..Config::new(self.torchrun.target(self.argv), 1)
        };
        let mut refusals = self.torchrun.refusals();
        refusals.extend(choices.refusals(&config.variables));
        if !refusals.is_empty() {
            let refusals: Vec<_> = refusals.into_iter().map(spelling::with_variable).collect();
            crate::cli::complain(&refusals.join("; "));
            return Ok(ExitCode::from(crate::cli::MISUSE));
        }
        let config = self.torchrun.apply(choices.apply(config)?)?;
        crate::process::stacks::read_python_frames();
        command::run(config, self.report).map(|code| ExitCode::from(code as u8))
    }
}
