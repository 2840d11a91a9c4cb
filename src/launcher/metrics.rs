//! The figures of `--metrics`: the job's, and those of this node's ranks.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::{Counter, CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::machines::generation::Part;
use crate::checkpoint;
use crate::process::ExitWatch;
use crate::process::activity::{Activity, BuiltIn, MOST_SECTIONS, Totals};
use crate::sys::clock::Instant;
use crate::text::printable;

pub type Checkpoints = Box<dyn Fn() -> Vec<checkpoint::Status> + Send>;

/// One local rank, through all its restarts.
#[derive(Default)]
struct Local {
    /// Of the processes that have been replaced.
    earlier: Totals,
    /// Of the latest process, which never falls.
    latest: Totals,
    watch: Option<ExitWatch>,
}

#[derive(Default)]
pub struct Metrics {
    first_start: Option<Instant>,
    part: Part,
    restarts: u32,
    ranks: BTreeMap<u32, Local>,
    pub checkpoints: Option<Checkpoints>,
}

/// The totals of one process after another.
fn sum(earlier: &Totals, latest: &Totals) -> Totals {
    let mut sections = earlier.sections.clone();
    for (name, time) in &latest.sections {
        let has_room = sections.len() < MOST_SECTIONS || sections.contains_key(name);
        let total = sections
            .entry(if has_room { name } else { BuiltIn::Other.name() }.to_owned())
            .or_default();
        *total = total.saturating_add(*time);
    }
    Totals {
        steps: earlier.steps.saturating_add(latest.steps),
        commits: earlier.commits.saturating_add(latest.commits),
        last_step: latest.last_step.or(earlier.last_step),
        training: earlier.training.saturating_add(latest.training),
        sections,
    }
}

impl Local {
    fn totals(&mut self) -> Totals {
        let watch = self.watch.as_ref();
        let is_running = watch.is_some_and(|watch| watch.exit().is_none());
        let read = |activity: &Activity| activity.totals(is_running);
        if let Some(mut totals) = watch.and_then(|watch| watch.activity()).map(read) {
            for (name, before) in self.latest.sections.iter().take(MOST_SECTIONS) {
                let time = totals.sections.entry(name.clone()).or_default();
                *time = *before.max(time);
            }
            self.latest = totals;
        }
        sum(&self.earlier, &self.latest)
    }
}

impl Metrics {
    pub fn begin(&mut self, part: &Part) {
        self.part = part.clone();
        self.note_restarts(part.restarts);
    }

    pub fn note_restarts(&mut self, restarts: u32) {
        self.restarts = self.restarts.max(restarts);
    }

    pub fn started(&mut self, local_rank: u32, watch: ExitWatch) {
        self.first_start.get_or_insert_with(Instant::now);
        let local = self.ranks.entry(local_rank).or_default();
        *local = Local { earlier: local.totals(), latest: Totals::default(), watch: Some(watch) };
    }

    /// In Prometheus' text format.
    pub fn text(&mut self) -> prometheus::Result<String> {
        let registry = Registry::new_custom(Some("pcoord".to_owned()), None)?;
        let gauge = |name, help, labels: &[&str]| -> prometheus::Result<_> {
            let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let counter = |name, help, labels: &[&str]| -> prometheus::Result<_> {
            let counter = CounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let (none, local) = (&[""; 0], &["local_rank"]);
        let Part { lineage, world_size, .. } = &self.part;
        let of_job = |name, help, value| {
            gauge(name, help, none).map(|it| it.with_label_values(none).set(value))
        };
        of_job(
            "generation",
            "The job's generation, which each restart or rejoin raises.",
            lineage.generation as f64,
        )?;
        of_job("world_size", "The ranks in this generation, on all nodes.", (*world_size).into())?;
        let restarted = Counter::new("restarts_total", "Restarts that the job has used.")?;
        restarted.inc_by(self.restarts.into());
        registry.register(Box::new(restarted))?;

        let rank = gauge("rank", "The rank that a local rank has in this generation.", local)?;
        let step = gauge("step", "The last step that a rank has reported.", local)?;
        let steps = counter("steps_total", "Steps that a rank has reported.", local)?;
        let commits =
            counter("checkpoints_total", "Checkpoints that a rank has committed.", local)?;
        let training = counter(
            "training_seconds_total",
            "Time in steps, without checkpoints, pauses and rejoins.",
            local,
        )?;
        let sections =
            counter("section_seconds_total", "Time in a section.", &["local_rank", "section"])?;
        let mut trained = Duration::ZERO;
        for (&local_rank, local) in &mut self.ranks {
            let (totals, label) = (local.totals(), &*local_rank.to_string());
            self.part
                .rank(local_rank)
                .inspect(|it| rank.with_label_values(&[label]).set((*it).into()));
            totals.last_step.inspect(|it| step.with_label_values(&[label]).set(*it as f64));
            steps.with_label_values(&[label]).inc_by(totals.steps as f64);
            commits.with_label_values(&[label]).inc_by(totals.commits as f64);
            training.with_label_values(&[label]).inc_by(totals.training.as_secs_f64());
            for (section, time) in &totals.sections {
                sections
                    .with_label_values(&[label, &printable(section)])
                    .inc_by(time.as_secs_f64());
            }
            trained = trained.saturating_add(totals.training);
        }
        let available = self.first_start.map(|start| start.elapsed() * self.ranks.len() as u32);
        let share = available.map_or(0.0, |available| trained.div_duration_f64(available).min(1.0));
        of_job(
            "training_ratio",
            "The share of this node's time, since its ranks first started, that was training.",
            share,
        )?;

        let saved = gauge(
            "checkpoint_step",
            "The step of the newest complete checkpoint.",
            &["name", "place"],
        )?;
        for status in self.checkpoints.iter().flat_map(|read| read()) {
            for (place, step) in [("memory", status.step_in_memory), ("disk", status.step_on_disk)]
            {
                step.inspect(|it| saved.with_label_values(&[&*status.name, place]).set(*it as f64));
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
