//! `pcoord data`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::error::Doing;
use crate::tokens::{Delimiter, Layout, Spec, Summary};
use crate::{Result, bail};
use clap::{Subcommand, ValueEnum};

#[derive(Subcommand)]
pub enum Command {
    /// Check a data set of token files, and print its format, shards, tokens and documents
    ///
    /// It refuses what a loader would, and exits with 1. Shards are listed in the loader's order.
    #[command(
        after_help = "Example:\n  pcoord data 'fineweb/train_*.bin' --delimiter 50256 --delimiter-place before"
    )]
    Data {
        /// A file, a quoted pattern of shards, or the prefix of a Megatron .bin and .idx
        path: PathBuf,
        #[arg(hide = true)]
        more: Vec<PathBuf>,
        /// The bytes of a token, 1, 2 or 4, in files with no header
        #[arg(long, value_name = "BYTES")]
        token_size: Option<usize>,
        /// The end-of-text token. Counting documents by it reads all the data
        #[arg(long, value_name = "TOKEN")]
        delimiter: Option<u32>,
        /// Where the delimiter stands in a document
        #[arg(
            long,
            value_name = "PLACE",
            default_value = "after",
            requires = "delimiter",
            ignore_case = true
        )]
        delimiter_place: Place,
        /// Also count the samples of this length
        #[arg(long, value_name = "TOKENS")]
        sequence_length: Option<u32>,
        /// Count samples of whole documents, and their padding
        #[arg(long, requires = "sequence_length")]
        pack: bool,
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Place {
    After,
    Before,
}

impl Command {
    pub fn execute(self) -> Result<ExitCode> {
        let Self::Data {
            path,
            more,
            token_size,
            delimiter,
            delimiter_place,
            sequence_length,
            pack,
            json,
        } = self;
        if !more.is_empty() {
            bail!(
                Invalid,
                "{} paths are given: quote the pattern, or the shell expands it",
                1 + more.len()
            );
        }
        let delimiter = delimiter.map(match delimiter_place {
            Place::After => Delimiter::After,
            Place::Before => Delimiter::Before,
        });
        let layout = sequence_length.map(|sequence_length| Layout {
            sequence_length,
            documents: false,
            pack,
        });
        let summary = Summary::of(Spec { path, weight: 0.0, token_size, delimiter }, layout)?;
        let text = match json {
            true => serde_json::to_string(&summary).doing("writing JSON")? + "\n",
            false => summary.to_string(),
        };
        super::print(text.as_bytes()).map(|()| ExitCode::SUCCESS)
    }
}
