//! A file that keeps one stream of one rank, or some of its lines.

use std::fs::{File, OpenOptions};
use std::path::Path;
use std::sync::Arc;

use super::labels::{Screen, time_label};
use super::writer::Destination;
use crate::Result;
use crate::error::Doing;
use crate::text::quoted_path;

/// A filter judges a longer line in parts.
const LONGEST_LINE: usize = 1 << 20;

pub struct Log {
    file: Arc<File>,
    /// Only with timestamps, which need to know where lines begin.
    screen: Option<Screen>,
    filter: Option<LineFilter>,
}

impl Log {
    pub fn open(path: &Path, timestamps: bool) -> Result<Self> {
        let file = OpenOptions::new().create(true).append(true).open(path);
        let file = Arc::new(file.doing(format_args!("opening the log {}", quoted_path(path)))?);
        Ok(Self { file, screen: timestamps.then(|| Screen::new(false)), filter: None })
    }

    /// Keeps only whole lines, so several ranks can share the file.
    pub fn only_lines_with(self, texts: &[String], label: &str) -> Self {
        let filter = LineFilter { texts: texts.into(), label: label.into(), line: Vec::new() };
        Self { filter: Some(filter), ..self }
    }

    /// What to write for `text`.
    pub fn entry(&mut self, text: &[u8], is_last: bool) -> (Destination, Vec<u8>) {
        let kept = self.filter.as_mut().map(|filter| filter.pass(text, is_last));
        let (text, mut out) = (kept.as_deref().unwrap_or(text), Vec::new());
        match &mut self.screen {
            None => out.extend_from_slice(text),
            Some(screen) => {
                screen.show(0, &time_label(), text, &mut out);
                if is_last {
                    screen.close(0, &mut out);
                }
            }
        }
        (Destination::Log(self.file.clone()), out)
    }
}

struct LineFilter {
    texts: Box<[String]>,
    label: Vec<u8>,
    line: Vec<u8>,
}

impl LineFilter {
    fn pass(&mut self, text: &[u8], is_last: bool) -> Vec<u8> {
        let mut out = Vec::new();
        // A carriage return ends a line too, or one match would keep a whole progress bar.
        let is_end = |byte: &u8| b"\r\n".contains(byte);
        for piece in text.split_inclusive(is_end) {
            self.line.extend(piece.iter().filter(|byte| !is_end(byte)));
            if piece.last().is_some_and(is_end) || self.line.len() > LONGEST_LINE {
                self.end_line(&mut out);
            }
        }
        if is_last {
            self.end_line(&mut out);
        }
        out
    }

    fn end_line(&mut self, out: &mut Vec<u8>) {
        let line = String::from_utf8_lossy(&self.line);
        if !line.is_empty() && self.texts.iter().any(|text| line.contains(text)) {
            out.extend([&self.label[..], &self.line, b"\n"].concat());
        }
        self.line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_keeps_whole_lines_however_they_are_cut() {
        let mut filter =
            LineFilter { texts: ["loss".into()].into(), label: b">".into(), line: Vec::new() };
        let mut kept = filter.pass(b"step 1\r\nlo", false);
        kept.extend(filter.pass(b"ss 2\r\n1%\rloss 3", true));
        assert_eq!(kept, b">loss 2\n>loss 3\n");
        assert!(filter.pass(&vec![b'x'; LONGEST_LINE], false).is_empty());
        assert_eq!(filter.pass(b"loss", false).len(), LONGEST_LINE + ">loss\n".len());
    }
}
