//! torchrun's choices of which output is shown, and which is kept.

use std::str::FromStr;

use crate::text::quoted;
use crate::{Error, Kind, Result};

/// Streams of local ranks, as torchrun's "3" or "0:1,1:2". Stdout counts 1 and stderr 2.
#[derive(Clone, Debug, Default)]
pub struct StreamChoice(Vec<(Option<u32>, u8)>);

impl FromStr for StreamChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let entry = |entry: &str| {
            let (rank, streams) = match entry.split_once(':') {
                Some((rank, streams)) => (Some(rank.trim().parse().ok()?), streams),
                None if text.contains(',') => return None,
                None => (None, entry),
            };
            Some((rank, streams.trim().parse().ok().filter(|streams| *streams <= 3)?))
        };
        text.split(',').map(entry).collect::<Option<_>>().map(Self).ok_or_else(|| {
            let text = quoted(text);
            Kind::Invalid
                .error(format!("{text} is neither 0, 1, 2 or 3, nor a list such as 0:1,1:3"))
        })
    }
}

impl StreamChoice {
    /// Stream 0 is stdout, and 1 is stderr.
    pub(super) fn has(&self, local_rank: u32, stream: usize) -> bool {
        let entry = self.0.iter().rfind(|(rank, _)| rank.is_none_or(|rank| rank == local_rank));
        entry.is_some_and(|(_, streams)| streams & (1 << stream) != 0)
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, streams)| *streams == 0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub redirected: StreamChoice,
    pub teed: StreamChoice,
    /// Local ranks. Empty for all.
    pub shown_ranks: Box<[u32]>,
    /// For stdout and stderr: a line that is teed and shown, and holds one of these, is copied too.
    pub filters: [Vec<String>; 2],
    pub label_template: Option<String>,
}

impl Routing {
    pub(super) fn has_torchruns_layout(&self) -> bool {
        !(self.redirected.is_empty()
            && self.teed.is_empty()
            && self.filters.iter().all(Vec::is_empty))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_chosen_for_all_ranks_or_for_each() {
        let chosen = |text: &str| {
            let choice: StreamChoice = text.parse().unwrap();
            [0, 12].map(|rank| [0, 1].map(|it| choice.has(rank, it)))
        };
        assert_eq!(chosen("2"), [[false, true]; 2]);
        assert_eq!(chosen("0:3, 12:1,0:2"), [[false, true], [true, false]]);
        for text in ["", "4", "1,2", "0:4", "a:1", "0:1,"] {
            assert!(text.parse::<StreamChoice>().is_err(), "{text}");
        }
    }
}
