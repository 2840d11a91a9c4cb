//! The file of `--trace`, in the JSON format for traces that Perfetto and Chrome read.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::clock::now;
use super::output::say;
use super::survey::spans::{Kind, RankSpans, Span};
use crate::error::Doing;
use crate::text::quoted_path;
use crate::{Result, bail};

const VERSION: u32 = 1;
/// With the tracks' names, a file has at most 32 MiB.
const ROOM: usize = 24 << 20;
const ROOM_FOR_RARE: usize = 4 << 20;
const MOST_TRACKS: usize = 8192;

/// The latest events that fit, as JSON.
#[derive(Default)]
struct Latest {
    events: VecDeque<Box<str>>,
    bytes: usize,
}

pub struct Trace {
    path: PathBuf,
    origin: u64,
    usual: Latest,
    rare: Latest,
    /// By rank and slot, the host and where its last span ends. A rank may move to another slot.
    tracks: BTreeMap<(u32, u32), (String, u64)>,
    dropped: u64,
    /// Otherwise its empty file might replace that of another launcher.
    is_chosen: bool,
}

impl Latest {
    /// Returns how many had to go.
    fn push(&mut self, event: String, room: usize) -> u64 {
        self.bytes += event.len() + 2;
        self.events.push_back(event.into());
        let mut dropped = 0;
        while self.bytes > room
            && let Some(oldest) = self.events.pop_front()
        {
            (self.bytes, dropped) = (self.bytes - oldest.len() - 2, dropped + 1);
        }
        dropped
    }
}

impl Trace {
    /// Tries the path, so that a bad one costs no run.
    pub fn new(path: &Path) -> Result<Self> {
        if fs::metadata(path).is_ok_and(|it| !it.is_file()) || path.file_name().is_none() {
            bail!(Invalid, "the trace {} must be a plain file", quoted_path(path));
        }
        let creating = || format!("creating the trace {}", quoted_path(path));
        let path =
            fs::canonicalize(path).or_else(|_| std::path::absolute(path)).doing(creating())?;
        let draft = draft(&path)?;
        File::create_new(&draft).and_then(|_| fs::remove_file(&draft)).doing(creating())?;
        let (usual, rare, tracks) = Default::default();
        Ok(Self {
            path,
            origin: now().as_nanos() as u64,
            usual,
            rare,
            tracks,
            dropped: 0,
            is_chosen: false,
        })
    }

    /// On this node's clock.
    pub fn add(&mut self, all: Vec<RankSpans>) {
        self.is_chosen = true;
        all.into_iter().for_each(|spans| self.add_rank(spans));
    }

    fn add_rank(&mut self, RankSpans { rank, slot, host, names, mut spans, dropped }: RankSpans) {
        let has_room = self.tracks.len() < MOST_TRACKS || self.tracks.contains_key(&(rank, slot));
        self.dropped = self.dropped.saturating_add(dropped);
        if !has_room {
            return self.dropped = self.dropped.saturating_add(spans.len() as u64);
        }
        let host = || host.chars().filter(|it| !it.is_control()).take(64).collect();
        let (_, free_from) = self.tracks.entry((rank, slot)).or_insert_with(|| (host(), 0));
        let names: Vec<_> = names.iter().map(|name| json!(name).to_string()).collect();
        // Perfetto reads 0 as no process and no thread.
        let track = format!(r#""pid":{},"tid":{}"#, u64::from(rank) + 1, u64::from(slot) + 1);
        spans.sort_by_key(|span| span.0);
        for span @ Span(at, kind) in spans {
            // The estimate of another node's clock improves, and Perfetto drops spans that overlap.
            let start = at.saturating_sub(self.origin) / 1000;
            let instant = |name, step| {
                format!(
                    r#"{{"name":"{name}","ph":"i","ts":{start},{track},"args":{{"step":{step}}}}}"#
                )
            };
            let event = match kind {
                Kind::Step(step) => instant("step", step),
                Kind::Commit(step) => instant("commit", step),
                Kind::Section(name, length) => {
                    let Some(name) = names.get(name) else { continue };
                    let end = at.saturating_add(length).saturating_sub(self.origin) / 1000;
                    let start = start.max(*free_from);
                    *free_from = end.max(start);
                    format!(
                        r#"{{"name":{name},"ph":"X","ts":{start},"dur":{},{track}}}"#,
                        *free_from - start
                    )
                }
            };
            self.dropped = self.dropped.saturating_add(match span.is_rare() {
                true => self.rare.push(event, ROOM_FOR_RARE),
                false => self.usual.push(event, ROOM),
            });
        }
    }

    /// Several launchers may share the path, so the file appears whole.
    pub fn write(&self) -> Result<()> {
        if !self.is_chosen {
            return Ok(());
        } else if self.tracks.is_empty() {
            say("the trace is empty: no rank has marked a section or reported a step");
        }
        let draft = draft(&self.path)?;
        let written = File::create_new(&draft).and_then(|file| self.write_to(BufWriter::new(file)));
        let outcome = written.and_then(|()| fs::rename(&draft, &self.path));
        outcome
            .inspect_err(|_| _ = fs::remove_file(&draft))
            .doing(format_args!("writing the trace {}", quoted_path(&self.path)))
    }

    fn write_to(&self, mut out: impl Write) -> std::io::Result<()> {
        let about = json!({"format_version": VERSION, "dropped": self.dropped});
        write!(out, r#"{{"otherData":{about},"traceEvents":["#)?;
        let names = self.tracks.iter().flat_map(|(&(rank, slot), (host, _))| {
            let name = |what, name: &str| {
                let (pid, tid) = (u64::from(rank) + 1, u64::from(slot) + 1);
                json!({"name": what, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}})
                    .to_string()
            };
            [name("process_name", &format!("rank {rank}")), name("thread_name", host)]
        });
        let names: Vec<_> = names.map(String::into_boxed_str).collect();
        for (index, event) in
            names.iter().chain(&self.rare.events).chain(&self.usual.events).enumerate()
        {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }
}

fn draft(path: &Path) -> Result<PathBuf> {
    Ok(path.with_file_name(format!(".pcoord-trace-{}", crate::net::random_hex()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::activity::BuiltIn;

    #[test]
    fn a_full_trace_keeps_its_latest_sections_and_its_rejoins() {
        let folder = tempfile::tempdir().unwrap();
        let mut trace = Trace::new(&folder.path().join("trace.json")).unwrap();
        let (origin, rejoin) = (trace.origin, BuiltIn::Rejoin as usize);
        let mut names = vec!["\u{1}".repeat(63); rejoin];
        names.push("rejoin".into());
        for rank in (0..MOST_TRACKS as u32 + 1).rev() {
            let at = origin + u64::from(MOST_TRACKS as u32 - rank) * 1_000_000;
            let section = |index: u64| Span(at + 1000 * index, Kind::Section(1, 1000));
            let spans =
                [Span(at, Kind::Section(rejoin, 1000))].into_iter().chain((1..10).map(section));
            let (host, names) = ("\u{10000}".repeat(300), names.clone());
            trace.add(vec![RankSpans {
                rank,
                slot: rank,
                host,
                names,
                spans: spans.collect(),
                dropped: 0,
            }]);
        }
        trace.write().unwrap();
        let bytes = fs::read(folder.path().join("trace.json")).unwrap();
        assert!((ROOM..32 << 20).contains(&bytes.len()), "{}", bytes.len());
        let file: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
        let spans: Vec<_> =
            file["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X").collect();
        assert_eq!(spans.iter().filter(|it| it["name"] == "rejoin").count(), MOST_TRACKS);
        assert_eq!(spans.last().unwrap()["pid"], 2);
        assert_eq!(file["otherData"]["dropped"], 10 * (MOST_TRACKS + 1) - spans.len());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
