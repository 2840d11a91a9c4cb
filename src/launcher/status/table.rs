//! A status as text: a row for each rank, or in a large job for each group of ranks that are alike.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use super::{RankStatus, Snapshot, Wait};
use crate::text::{counted, numbered, one_line, printable};
use crate::units::show_duration;

const MOST_ROWS: usize = 32;
/// With more different steps than this, ranks are grouped by how far they are behind.
const MOST_STEPS: usize = 8;
const LONGEST_RANK_LIST: usize = 40;
const SECTION_COLUMN: usize = 6;
/// Ranks that advance are in any section, so only after this does it tell them apart.
const STUCK_AFTER_MS: u64 = 3000;

type Group<'a> = Vec<&'a RankStatus>;

impl Snapshot {
    pub fn table(&self) -> String {
        let generation = match self.generation == u64::from(self.attempt) {
            true => String::new(),
            false => format!(", generation {}", self.generation),
        };
        let mut text = format!(
            "launcher {}, attempt {}{generation}, {}: {}\n",
            self.launcher_pid, self.attempt, self.state, self.command
        );
        let mut groups = match self.ranks.len() {
            0 => return printable(text),
            1..=MOST_ROWS => self.ranks.iter().map(|rank| vec![rank]).collect(),
            _ => alike(&self.ranks),
        };
        // The largest group stays, since it shows what is usual.
        let left_out: Vec<_> =
            groups.drain((MOST_ROWS - 1).min(groups.len() - 1)..groups.len() - 1).collect();
        let heading = ["RANK", "HOST", "PID", "STATE", "STEP", "IDLE", "SECTION", "WAITING ON"]
            .map(str::to_owned);
        let rows: Vec<_> = [heading].into_iter().chain(groups.iter().map(row)).collect();
        let has_sections = self.ranks.iter().any(|rank| rank.section.is_some());
        let widths: [usize; 8] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).max().unwrap_or(0)
        });
        for row in &rows {
            let mut cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            if !has_sections {
                cells.remove(SECTION_COLUMN);
            }
            let _ = writeln!(text, "{}", cells.join("  ").trim_end());
        }
        if !left_out.is_empty() {
            let ranks: usize = left_out.iter().map(Vec::len).sum();
            let _ = writeln!(text, "and {ranks} more, which --json shows");
        }
        for state in ["starting", "waiting"] {
            let all: Vec<_> = self.newcomers.iter().filter(|it| it.state == state).collect();
            let nodes = numbered("node", all.iter().map(|it| it.node).collect::<BTreeSet<_>>());
            if !all.is_empty() {
                let _ = writeln!(text, "{}: {state}, on {nodes}", counted(all.len(), "newcomer"));
            }
        }
        if !self.spares.is_empty() {
            let _ =
                writeln!(text, "spare: {}", numbered("node", self.spares.iter().map(|it| it.node)));
        }
        if let Some(node) = self.coordinator.filter(|_| !self.voters.is_empty()) {
            let rank = self.ranks.iter().find(|rank| rank.node == node);
            let place = rank.map(|it| format!(" (host {}, with rank {})", it.host, it.rank));
            let (place, voters) =
                (place.unwrap_or_default(), numbered("node", self.voters.iter().copied()));
            let _ = writeln!(text, "coordinator: node {node}{place}; voters: {voters}");
        }
        self.checkpoints.iter().for_each(|checkpoint| _ = writeln!(text, "{checkpoint}"));
        let speed = self.speed.summary().into_iter().chain(self.speed.sentences(|_| true));
        speed.for_each(|line| _ = writeln!(text, "{line}"));
        printable(text)
    }
}

/// The smallest groups come first, and of those the ones that do not wait and are furthest behind.
fn alike(ranks: &[RankStatus]) -> Vec<Group<'_>> {
    let steps: BTreeSet<u64> = ranks.iter().filter_map(|rank| rank.step).collect();
    let distance = |step: u64| match steps.last().map_or(0, |highest| highest - step) {
        behind if steps.len() <= MOST_STEPS => behind,
        behind => behind.checked_ilog2().map_or(0, |power| u64::from(power) + 1),
    };
    let mut groups = BTreeMap::<_, Group<'_>>::new();
    for rank in ranks {
        let waits: Vec<_> = rank.waiting_on.iter().map(|wait| &wait.what).collect();
        let stuck_in = rank.section.as_ref().filter(|_| rank.idle_ms > Some(STUCK_AFTER_MS));
        let likeness = (&rank.state, rank.restarts > 0, rank.step.map(distance), waits, stuck_in);
        groups.entry(likeness).or_default().push(rank);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|it| (it.len(), !it[0].waiting_on.is_empty(), it[0].step, it[0].rank));
    groups
}

fn row(group: &Group<'_>) -> [String; 8] {
    let (first, dash) = (group[0], || "-".to_owned());
    let listed = numbered("rank", group.iter().map(|it| it.rank));
    let listed = listed.split_once(' ').map_or("", |(_, numbers)| numbers);
    let ranks = match listed.get(..LONGEST_RANK_LIST).and_then(|start| start.rsplit_once(", ")) {
        Some((start, _)) => format!("{start}, ... ({} in all)", group.len()),
        None => listed.to_owned(),
    };
    let hosts: BTreeSet<_> = group.iter().map(|it| &it.host).collect();
    let steps = || group.iter().filter_map(|it| it.step);
    let longest_idle = group.iter().filter_map(|it| it.idle_ms).max();
    let waits: Vec<_> = first.waiting_on.iter().map(Wait::text).collect();
    [
        ranks,
        if hosts.len() == 1 { first.host.clone() } else { format!("{} hosts", hosts.len()) },
        first.pid.filter(|_| group.len() == 1).map_or_else(dash, |pid| pid.to_string()),
        first.state.clone(),
        match steps().min().zip(steps().max()) {
            Some((lowest, highest)) if lowest < highest => format!("{lowest}-{highest}"),
            steps => steps.map_or_else(dash, |(step, _)| step.to_string()),
        },
        longest_idle.map_or_else(dash, |idle| show_duration(Duration::from_millis(idle))),
        first
            .section
            .as_ref()
            .filter(|_| group.iter().all(|it| it.section == first.section))
            .map_or_else(dash, one_line),
        if waits.is_empty() { dash() } else { waits.join("; ") },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without the headings, and with single spaces.
    fn rows(describe: impl Fn(u32) -> (u64, Option<String>)) -> Vec<String> {
        let status = |rank| {
            let (step, wait) = describe(rank);
            let wait = wait.map(|what| Wait { what, absent: vec![], absent_count: 0 });
            RankStatus {
                rank,
                node: rank / 8,
                host: format!("n{}", rank / 8),
                pid: Some(7),
                state: if wait.is_some() { "waiting" } else { "running" }.to_owned(),
                restarts: 0,
                step: Some(step),
                idle_ms: Some(1000),
                waiting_on: wait.into_iter().collect(),
                section: None,
            }
        };
        let table =
            Snapshot { ranks: (0..100_000).map(status).collect(), ..Snapshot::default() }.table();
        table
            .lines()
            .skip(2)
            .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn the_odd_rank_of_a_large_job_comes_first() {
        let rows =
            rows(|rank| if rank == 90_001 { (4, None) } else { (5, Some("barrier".into())) });
        assert_eq!(
            rows,
            [
                "90001 n11250 7 running 4 1 s -",
                "0-90000, 90002-99999 12500 hosts - waiting 5 1 s barrier"
            ]
        );
    }

    #[test]
    fn ranks_that_all_differ_still_fit_a_screen() {
        let spread = rows(|rank| (if rank == 77 { 3 } else { 5000 + u64::from(rank % 500) }, None));
        assert!(spread.len() < 12 && spread[0] == "77 n9 7 running 3 1 s -", "{spread:?}");
        assert!(spread.iter().all(|row| row.len() < 100), "{spread:?}");
        let apart = rows(|rank| (1, (rank != 5000).then(|| format!("key {rank}"))));
        assert_eq!(
            (apart.len(), &*apart[MOST_ROWS]),
            (MOST_ROWS + 1, "and 99968 more, which --json shows")
        );
        assert!(apart[0].starts_with("5000 "));
    }
}
