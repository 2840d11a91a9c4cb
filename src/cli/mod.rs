//! The `pcoord` command: parse, call, print.

mod checkpoint;
mod data;
mod env;
mod launch;
mod manual;
mod store;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::Result;
use crate::error::Doing;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// The exit code for a command line that cannot be used.
const MISUSE: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  pcoord run -n 4 -- ./train data/     Start four ranks, and report the first that fails
  pcoord run -n gpu --max-restarts 3 -- python train.py
  pcoord status                        Show what each rank of a live job is waiting on
  pcoord stacks                        Show where each of its threads is
  pcoord serve 127.0.0.1:0             Run a store on a free port
  srun pcoord env                      Explain which launcher a rank would find

`pcoord COMMAND --help` describes a command. PCOORD_LOG=debug shows what the library does.";

/// Start the ranks of a trainer, and let them find each other
#[derive(Parser)]
#[command(name = "pcoord", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Launch(launch::Command),
    #[command(flatten)]
    Env(env::Command),
    #[command(flatten)]
    Store(store::Command),
    #[command(flatten)]
    Data(data::Command),
    #[command(flatten)]
    Checkpoint(checkpoint::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

/// Adds, to each missing flag in clap's list, the variable that can stand for it.
fn name_variables(mut text: String) -> String {
    let mut command = Cli::command();
    command.build();
    for flag in command.get_subcommands().flat_map(clap::Command::get_arguments) {
        if let Some(variable) = flag.get_env() {
            let with_variable = format!("  {flag} (or set {})\n", variable.display());
            text = text.replace(&format!("  {flag}\n"), &with_variable);
        }
    }
    text
}

fn report_misuse(error: &clap::Error) -> ExitCode {
    use clap::error::ErrorKind::{
        DisplayHelpOnMissingArgumentOrSubcommand as BareCommand, MissingRequiredArgument,
    };
    if !error.use_stderr() {
        return conclude(print(error.to_string().as_bytes()).map(|()| ExitCode::SUCCESS));
    }
    if error.kind() == BareCommand {
        error.exit();
    }
    let mut text = error.to_string();
    if error.kind() == MissingRequiredArgument {
        text = name_variables(text);
    }
    complain(&diagnosis(&text));
    ExitCode::from(MISUSE)
}

/// Clap follows its diagnosis with the usage; one line is easier to find in a cluster's log.
fn diagnosis(text: &str) -> String {
    let paragraphs = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    paragraphs.collect::<Vec<_>>().join("; ")
}

/// A reader that has had enough, such as `head`, is no failure.
fn print(bytes: &[u8]) -> Result<()> {
    print_if_read(bytes).map(drop)
}

/// False once the reader has gone.
fn print_if_read(bytes: &[u8]) -> Result<bool> {
    let mut stdout = io::stdout();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.doing("writing to standard output").map(|()| true),
    }
}

fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "pcoord: {}", crate::text::printable(message));
}

fn parse() -> std::result::Result<Cli, clap::Error> {
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_none_or(|word| word != "run") {
        return Cli::try_parse_from(words);
    }
    // Describing the other groups of commands would slow every job's start.
    let cli = launch::Command::augment_subcommands(clap::Command::new("pcoord"));
    let command = launch::Command::from_arg_matches_mut(&mut launch::spelling::parse(cli, words)?)?;
    Ok(Cli { command: Command::Launch(command) })
}

/// For `src/main.rs` only.
pub fn main() -> ExitCode {
    crate::sys::thread::prepare();
    crate::ffi::registry::dispatch();
    let outcome = match parse() {
        Err(error) => return report_misuse(&error),
        Ok(Cli { command: Command::Launch(command) }) => command.execute(),
        Ok(Cli { command: Command::Env(command) }) => command.execute(),
        Ok(Cli { command: Command::Store(command) }) => command.execute(),
        Ok(Cli { command: Command::Data(command) }) => command.execute(),
        Ok(Cli { command: Command::Checkpoint(command) }) => command.execute(),
        Ok(Cli { command: Command::Manual(command) }) => command.execute(Cli::command()),
    };
    conclude(outcome)
}

fn conclude(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        complain(&error.message);
        ExitCode::FAILURE
    })
}
