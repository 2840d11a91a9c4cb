//! Interleaves the ranks' output on one screen or file, with a label on every line.

/// One stream of one rank, or the launcher's own messages.
pub type SourceId = u64;

const ERASE_LINE: &[u8] = b"\r\x1b[K";
const COLOURS: [u8; 6] = [36, 32, 33, 35, 34, 96];

/// The label in front of a rank's lines, padded so that all ranks' text lines up.
pub fn label(rank: Option<u32>, world_size: u32, coloured: bool) -> Vec<u8> {
    let Some(rank) = rank else { return b"[new] ".to_vec() };
    let width = world_size.saturating_sub(1).to_string().len();
    let text = format!("[{rank:>width$}]");
    if coloured {
        let colour = COLOURS[rank as usize % COLOURS.len()];
        format!("\x1b[{colour}m{text}\x1b[0m ").into_bytes()
    } else {
        format!("{text} ").into_bytes()
    }
}

/// The time, in front of any label.
pub fn time_label() -> Vec<u8> {
    format!("{} ", humantime::format_rfc3339_millis(std::time::SystemTime::now())).into_bytes()
}

/// A line that was begun and not ended.
struct OpenLine {
    owner: SourceId,
    /// A carriage return has moved the cursor in front of the label.
    returned: bool,
    /// It has been redrawn, as a progress bar is.
    is_bar: bool,
}

/// Knows whose line the cursor is on, so that no line holds the text of two sources.
pub struct Screen {
    terminal: bool,
    open: Option<OpenLine>,
    /// Sources whose open line was ended for them.
    cut_off: Vec<SourceId>,
}

impl Screen {
    pub fn new(terminal: bool) -> Self {
        Self { terminal, open: None, cut_off: Vec::new() }
    }

    /// Appends to `out` what must be written to show `text`.
    pub fn show(&mut self, source: SourceId, label: &[u8], text: &[u8], out: &mut Vec<u8>) {
        let text = self.without_spent_newline(source, text);
        if text.is_empty() {
            return;
        }
        self.take_cursor(source, redraws(text), out);
        for piece in text.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let only_ends_line = matches!(piece, b"\n" | b"\r");
            let needs_label = match &self.open {
                None => true,
                Some(line) => line.returned && !only_ends_line,
            };
            if needs_label {
                out.extend_from_slice(label);
            }
            out.extend_from_slice(piece);
            let returned = piece.ends_with(b"\r");
            let is_bar = returned || self.open.as_ref().is_some_and(|line| line.is_bar);
            self.open =
                (!piece.ends_with(b"\n")).then_some(OpenLine { owner: source, returned, is_bar });
        }
    }

    /// Whether someone may be typing at a prompt of `source`, and waiting to see each letter.
    pub fn is_prompting(&self, source: SourceId) -> bool {
        self.terminal && self.open.as_ref().is_some_and(|line| line.owner == source && !line.is_bar)
    }

    /// Ends the line that `source` left open, if it did.
    pub fn close(&mut self, source: SourceId, out: &mut Vec<u8>) {
        self.cut_off.retain(|&other| other != source);
        if self.open.take_if(|line| line.owner == source).is_some() {
            out.push(b'\n');
        }
    }

    fn without_spent_newline<'a>(&mut self, source: SourceId, text: &'a [u8]) -> &'a [u8] {
        let Some(index) = self.cut_off.iter().position(|&other| other == source) else {
            return text;
        };
        self.cut_off.swap_remove(index);
        text.strip_prefix(b"\n").unwrap_or(text)
    }

    /// On a terminal, bars of several ranks share one line rather than scroll for ever.
    fn take_cursor(&mut self, source: SourceId, is_bar: bool, out: &mut Vec<u8>) {
        if let Some(line) = self.open.take_if(|line| line.owner != source) {
            let overwrite = self.terminal && line.is_bar && is_bar;
            out.extend_from_slice(if overwrite { ERASE_LINE } else { b"\n" });
            self.cut_off.push(line.owner);
        }
    }
}

/// Whether the first line of `text` is drawn over with a carriage return.
pub fn redraws(text: &[u8]) -> bool {
    let first_line = match text.iter().position(|&byte| byte == b'\n') {
        Some(end) => text[..end].strip_suffix(b"\r").unwrap_or(&text[..end]),
        None => text,
    };
    first_line.contains(&b'\r')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(terminal: bool, writes: &[(u32, &str)]) -> String {
        let mut screen = Screen::new(terminal);
        let mut out = Vec::new();
        for &(rank, text) in writes {
            screen.show(rank.into(), &label(Some(rank), 2, false), text.as_bytes(), &mut out);
        }
        screen.close(0, &mut out);
        screen.close(1, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn every_line_is_labelled() {
        assert_eq!(shown(false, &[(0, "a\n\nb\r\n"), (1, "c")]), "[0] a\n[0] \n[0] b\r\n[1] c\n");
    }

    #[test]
    fn a_line_written_in_parts_has_one_label() {
        assert_eq!(shown(false, &[(0, "loading"), (0, " done\n")]), "[0] loading done\n");
    }

    #[test]
    fn two_ranks_never_share_a_line() {
        let writes = [(0, "a"), (1, "b\n"), (0, "c"), (1, "d\n"), (0, "\n")];
        assert_eq!(shown(false, &writes), "[0] a\n[1] b\n[0] c\n[1] d\n");
    }

    #[test]
    fn a_redrawn_bar_keeps_its_label() {
        assert_eq!(shown(true, &[(0, "1%\r"), (0, "2%\r"), (0, "\n")]), "[0] 1%\r[0] 2%\r\n");
    }

    #[test]
    fn bars_share_a_terminal_line_but_not_a_line_of_a_file() {
        let writes = [(0, "1%\r"), (1, "2%\r"), (0, "done\n")];
        assert_eq!(shown(true, &writes), "[0] 1%\r\r\x1b[K[1] 2%\r\n[0] done\n");
        assert_eq!(shown(false, &writes), "[0] 1%\r\n[1] 2%\r\n[0] done\n");
    }

    #[test]
    fn labels_are_aligned() {
        assert_eq!(label(Some(3), 11, false), b"[ 3] ");
        assert_eq!(label(Some(3), 10, false), b"[3] ");
    }
}
