//! One stream of one rank: reads it, and holds back an unfinished line for a moment.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::colours::ColourFilter;
use super::labels::redraws;
use super::log::Log;
use super::writer::Console;
use crate::sys::clock::Instant;

/// An unfinished line is shown when no more of it has come for this long ...
const QUIET: Duration = Duration::from_millis(100);
/// ... or when it has been growing for this long; a progress bar much sooner.
const LONGEST_HOLD: Duration = Duration::from_millis(500);
const BAR_HOLD: Duration = Duration::from_millis(30);
const MOST_HELD_BYTES: usize = 1 << 20;

pub struct Stream {
    pub fd: OwnedFd,
    pub console: Console,
    pub label: Vec<u8>,
    pub logs: Vec<Log>,
    pub is_shown: bool,
    /// For a rank that was led to believe that it writes to a terminal.
    pub filter: Option<ColourFilter>,
    pub console_is_terminal: bool,
    pub held: HeldLine,
}

#[derive(Default)]
pub struct HeldLine {
    bytes: Vec<u8>,
    /// When it is due if nothing more comes, and at the latest.
    due: Option<(Instant, Instant)>,
}

impl HeldLine {
    /// Takes in new output, and gives back what can be shown now.
    pub fn push(&mut self, bytes: &[u8], now: Instant) -> Vec<u8> {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let (lines, rest) = bytes.split_at(whole);
        let mut ready = Vec::new();
        if whole > 0 {
            ready = self.take();
            ready.extend_from_slice(lines);
        }
        if !rest.is_empty() {
            self.bytes.extend_from_slice(rest);
            let latest = self.due.map_or(now + LONGEST_HOLD, |(_, latest)| latest);
            let latest = if redraws(rest) { latest.min(now + BAR_HOLD) } else { latest };
            self.due = Some((latest.min(now + QUIET), latest));
        }
        if self.bytes.len() > MOST_HELD_BYTES {
            ready.append(&mut self.take());
        }
        ready
    }

    pub fn due(&self) -> Option<Instant> {
        self.due.map(|(due, _)| due)
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.due = None;
        std::mem::take(&mut self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_pass_at_once() {
        let (mut held, now) = (HeldLine::default(), Instant::now());
        assert_eq!(held.push(b"a", now), b"");
        assert_eq!(held.push(b"b\nc", now), b"ab\n");
        assert_eq!(held.due(), Some(now + QUIET));
        assert_eq!(held.push(b"\n", now), b"c\n");
        assert_eq!(held.due(), None);
    }

    #[test]
    fn a_row_of_dots_and_a_bar_are_not_held_for_ever() {
        let (mut held, start) = (HeldLine::default(), Instant::now());
        for tick in 0..10 {
            held.push(b".", start + QUIET / 2 * tick);
        }
        assert_eq!(held.due(), Some(start + LONGEST_HOLD));
        held.take();
        held.push(b"\r10%", start);
        assert_eq!(held.due(), Some(start + BAR_HOLD));
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let mut held = HeldLine::default();
        assert_eq!(
            held.push(&vec![b'x'; MOST_HELD_BYTES + 1], Instant::now()).len(),
            MOST_HELD_BYTES + 1
        );
    }
}
