//! What the executor does for surveys, the trace and the metrics.

use std::time::Duration;

use super::Ranks;
use super::probe::Subject;
use super::rank::Rank;
use crate::launcher::machines::agent::Event;
use crate::launcher::machines::message::Note;
use crate::launcher::output::Output;
use crate::launcher::survey::spans::RankSpans;
use crate::launcher::survey::stacks::Stacks;
use crate::launcher::survey::{Findings, ProgressFrom, Survey, Wanted};
use crate::sys;
use crate::sys::clock::Instant;

const BETWEEN_SPANS: Duration = Duration::from_millis(250);
/// Each time and from all ranks together, so that a trace cannot flood the coordinator.
const MOST_SPANS: u32 = 20_000;
const LEAST_SPANS_OF_A_RANK: u32 = 2;

impl Ranks<'_> {
    pub(super) fn answer(&self, Survey { id, wanted, restarts }: Survey) {
        self.shared.metrics.iter().for_each(|metrics| metrics.lock().note_restarts(restarts));
        let mailbox = self.shared.mailbox.clone();
        self.survey(wanted, move |findings| {
            mailbox.tell_agent(Event::Observed(Note::Surveyed { id, findings: Box::new(findings) }))
        });
    }

    /// Stacks are taken and delivered on another thread, if there can be one.
    pub fn survey(&self, wanted: Wanted, deliver: impl FnOnce(Findings) + Send + 'static) {
        let output_at = self.output.map(Output::last_read_at).unwrap_or_default();
        let subject =
            |it: &Rank| Some(Subject { rank: it.source.rank?, watch: it.child.watch(), output_at });
        let subjects: Vec<_> = self.running.values().filter_map(subject).collect();
        let (probe, owns_process) = (self.probe.clone(), self.config.owns_process);
        let work = move || {
            let findings = sys::thread::catch_panic(|| probe.survey(wanted, &subjects));
            deliver(findings.unwrap_or_else(|bug| Findings {
                stacks: Stacks::of_problem(&bug.message),
                ..Findings::default()
            }));
        };
        if matches!(wanted, Wanted::Readings { progress_from, .. } if progress_from != ProgressFrom::Stacks)
        {
            return work();
        }
        let _ = sys::thread::spawn("pcoord-survey", move || {
            work();
            // Symbols take megabytes, which one later allocation would pin in the heap.
            owns_process.then(sys::allocate::trim);
        });
    }

    pub(super) fn next_spans(&self) -> Option<Instant> {
        (self.starter.plan.is_traced && !self.running.is_empty())
            .then(|| self.spans_sent_at + BETWEEN_SPANS)
    }

    /// Of the ranks that `is_wanted`. With `closes`, they have ended.
    pub(super) fn send_spans(&mut self, is_wanted: impl Fn(u32) -> bool, closes: bool) {
        let plan = &self.starter.plan;
        if !plan.is_traced {
            return;
        }
        let take = |(&slot, it): (&u32, &mut Rank)| {
            let most = (MOST_SPANS / it.source.world_size.max(1)).max(LEAST_SPANS_OF_A_RANK);
            let spans = it.cursor.take(it.child.activity()?, most as usize, closes);
            let host = plan.layout.host(plan.node).to_owned();
            Some(RankSpans { rank: it.source.rank?, slot, host, ..spans })
                .filter(|it| !it.spans.is_empty())
        };
        let wanted = self.running.iter_mut().filter(|(slot, _)| is_wanted(**slot));
        let all: Vec<_> = wanted.filter_map(take).collect();
        if !all.is_empty() {
            self.shared.mailbox.tell_agent(Event::Observed(Note::Spans(all)));
        }
    }
}
