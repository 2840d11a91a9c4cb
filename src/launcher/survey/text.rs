//! Merged stacks as text.

use std::fmt::Write;

use super::stacks::{Group, OfRanks, Role, Stacks};
use crate::launcher::report::cut;
use crate::process::activity::Recent;
use crate::process::stacks::{Frame, State};
use crate::text::{counted, numbered, one_line};

/// A template's name can fill a screen. The JSON has more of it.
const LONGEST_FUNCTION: usize = 120;
/// A hang's report shows so many lists, of so many lines.
const REPORTED_GROUPS: usize = 6;
const REPORTED_FRAMES: usize = 16;
const REPORTED_RECENT: usize = 8;

fn who(ranks: &[u32]) -> String {
    numbered("rank", ranks.iter().copied())
}

impl Stacks {
    /// All of them, for `pcoord stacks`.
    pub fn text(&self) -> String {
        let (main, others) = self.groups.split_at(self.count(Role::Main));
        let stacks = |groups: &[Group]| -> Vec<_> {
            let shown = groups.iter().filter(|group| group.role != Role::Pcoord);
            shown.map(|group| group.text(usize::MAX)).collect()
        };
        let own = others.iter().filter(|group| group.role == Role::Pcoord);
        let own = own.map(|group| group.threads).fold(0, usize::saturating_add);
        let mut parts = stacks(main);
        parts.push(self.problems_text(usize::MAX));
        if !self.recent.is_empty() {
            let lines = self.recent_text(usize::MAX).replace('\n', "\n  ");
            parts.push(format!("last sections and collectives:\n  {}\n", lines.trim_end()));
        }
        parts.extend(stacks(others));
        if own > 0 {
            parts.push(format!(
                "and {} of pcoord's own, which --json shows\n",
                counted(own, "thread")
            ));
        }
        if self.left_out > 0 {
            parts.push(format!("{} found no room\n", counted(self.left_out, "more stack")));
        }
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }

    fn count(&self, role: Role) -> usize {
        self.groups.iter().filter(|group| group.role == role).count()
    }

    /// The main threads, and then what only some of the ranks do.
    pub fn report_text(&self) -> String {
        let main = self.groups.iter().filter(|group| group.role == Role::Main);
        let ranks: usize = main.map(|group| group.ranks.len()).sum();
        let is_telling = |group: &&Group| match group.role {
            Role::Main => true,
            Role::Worker => group.ranks.len() < ranks || ranks == 1,
            Role::Thread => 2 * group.ranks.len() < ranks,
            Role::Wrapper | Role::Pcoord => false,
        };
        let shown = self.groups.iter().filter(is_telling).take(REPORTED_GROUPS);
        let mut text: String = shown.map(|group| group.text(REPORTED_FRAMES)).collect();
        if let Some(more @ 1..) = self.count(Role::Main).checked_sub(REPORTED_GROUPS) {
            let _ = writeln!(text, "and {}", counted(more, "other stack"));
        }
        text + &self.problems_text(REPORTED_GROUPS)
    }

    pub fn reported_recent(&self) -> String {
        self.recent_text(REPORTED_RECENT)
    }

    fn problems_text(&self, most: usize) -> String {
        let line =
            |OfRanks { ranks, what }: &OfRanks<super::stacks::Problem>| match ranks.is_empty() {
                true => format!("{}\n", one_line(&what.message)),
                false => format!("{}: {}\n", who(ranks), one_line(&what.message)),
            };
        self.problems.iter().take(most).map(line).collect()
    }

    /// Beyond `most`, the last stays, since it shows what is usual.
    fn recent_text(&self, most: usize) -> String {
        let is_shown = |(index, _): &(usize, _)| index + 1 < most || index + 1 == self.recent.len();
        let line = |(_, it): (_, &OfRanks<Recent>)| {
            format!("{}: {}\n", who(&it.ranks), one_line(describe(&it.what)))
        };
        self.recent.iter().enumerate().filter(is_shown).map(line).collect()
    }
}

fn describe(recent: &Recent) -> String {
    let Recent { step, sections, waits_for, collective_count, collectives } = recent;
    let mut text = step.map_or("no step yet".to_owned(), |step| format!("after step {step}"));
    let _ = write!(text, "; {}", sections.join(" > "));
    if !waits_for.is_empty() {
        let _ = write!(text, " ({waits_for})");
    }
    if *collective_count > 0 {
        let count = counted(*collective_count as usize, "collective");
        let _ = write!(text, "; {count}, lately {}", collectives.join(" > "));
    }
    text
}

impl Group {
    fn text(&self, most_frames: usize) -> String {
        let (process, thread) = (one_line(&self.process), one_line(&self.thread));
        let mut text = who(&self.ranks);
        let _ = match self.role {
            Role::Main => Ok(()),
            Role::Worker | Role::Wrapper if self.pid != self.tid => {
                write!(text, ", thread {thread} of {process}")
            }
            Role::Worker => write!(text, ", worker {process}"),
            Role::Wrapper => write!(text, ", wrapper {process}"),
            Role::Thread | Role::Pcoord => write!(text, ", thread {thread}"),
        };
        let _ = match self.threads {
            1 => write!(text, " (host {}, pid {})", one_line(&self.host), self.pid),
            threads if threads > self.ranks.len() => write!(text, " ({threads} in all)"),
            _ => Ok(()),
        };
        text += match self.state {
            State::Running => ", running:\n",
            State::Sleeping => ", asleep:\n",
            State::InKernel => ", waiting in the kernel:\n",
            State::Stopped => ", stopped:\n",
        };
        for Frame { function, source, module, .. } in self.frames.iter().take(most_frames) {
            let function = cut(function, LONGEST_FUNCTION);
            let line = match source {
                Some(source) => format!("{function} at {source}"),
                None if module.is_empty() || function.starts_with(module) => function,
                None => format!("{function} in {module}"),
            };
            let _ = writeln!(text, "  {}", one_line(line));
        }
        if let Some(more @ 1..) = self.frames.len().checked_sub(most_frames) {
            let _ = writeln!(text, "  and {}", counted(more, "more frame"));
        }
        text
    }
}
