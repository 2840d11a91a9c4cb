//! What `pcoord data` prints.

use std::fmt::{self, Display};

use serde::Serialize;

use super::dataset::Spec;
use super::file::Descriptors;
use super::reader::{Layout, Reader};
use crate::{Deadline, Result, text};

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    format: String,
    token_size: usize,
    tokens: u128,
    /// If anything marks them.
    documents: Option<u64>,
    /// If a layout is given.
    samples: Option<u64>,
    /// Tokens, if the samples are packed.
    padding: Option<u128>,
    shards: Vec<ShardSummary>,
}

#[derive(Serialize)]
struct ShardSummary {
    path: String,
    tokens: u64,
    documents: Option<u64>,
}

impl Summary {
    /// Compares every entry of an index with its data.
    pub fn of(spec: Spec, layout: Option<Layout>) -> Result<Self> {
        let opened = spec.open(u64::MAX, &mut Descriptors::share_of_limit(), Deadline::Never)?;
        let header = opened[0].header;
        let mut shards = Vec::new();
        for shard in opened {
            let path = shard.file.name.to_string_lossy().into_owned();
            shards.push(ShardSummary {
                path,
                tokens: shard.tokens,
                documents: shard.count_documents()?,
            });
        }
        let tokens = shards.iter().map(|shard| u128::from(shard.tokens)).sum();
        let reader = layout.map(|layout| Reader::open(vec![spec], layout, Deadline::Never));
        let samples =
            reader.transpose()?.map(|it| it.datasets().map(|(_, samples, _)| samples).sum());
        let padding = layout.filter(|layout| layout.pack).zip(samples).map(|(layout, samples)| {
            (u128::from(samples) * u128::from(layout.tokens())).saturating_sub(tokens)
        });
        Ok(Self {
            version: 1,
            format: header.format.to_string(),
            token_size: header.token_size,
            tokens,
            documents: shards.iter().map(|shard| shard.documents).sum(),
            samples,
            padding,
            shards,
        })
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "format     {}, {}-bit tokens", self.format, 8 * self.token_size)?;
        writeln!(out, "shards     {}", self.shards.len())?;
        writeln!(out, "tokens     {}", self.tokens)?;
        match self.documents {
            Some(documents) => writeln!(out, "documents  {documents}")?,
            None => writeln!(out, "documents  not marked: give --delimiter to count them")?,
        }
        if let Some(samples) = self.samples {
            writeln!(out, "samples    {samples}")?;
        }
        if let Some(padding) = self.padding {
            let percent = 100.0 * padding as f64 / (padding + self.tokens) as f64;
            writeln!(out, "padding    {padding} tokens, {percent:.1}%")?;
        }
        writeln!(out)?;
        for ShardSummary { path, tokens, documents } in &self.shards {
            let documents = documents.map(|count| format!("{count:>12} documents"));
            let (documents, path) = (documents.unwrap_or_default(), text::one_line(path));
            writeln!(out, "{tokens:>14} tokens{documents}  {path}")?;
        }
        Ok(())
    }
}
