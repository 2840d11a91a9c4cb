//! The file that keeps one stream of one rank.

use std::fs::{File, OpenOptions};
use std::path::Path;
use std::sync::Arc;

use super::labels::{Screen, time_label};
use super::writer::Destination;
use crate::Result;
use crate::error::Doing;
use crate::text::quoted_path;

pub struct Log {
    file: Arc<File>,
    /// Only with timestamps, which need to know where lines begin.
    screen: Option<Screen>,
}

impl Log {
    pub fn open(path: &Path, timestamps: bool) -> Result<Self> {
        let file = OpenOptions::new().create(true).append(true).open(path);
        let file = file.doing(format_args!("opening the log {}", quoted_path(path)))?;
        Ok(Self { file: Arc::new(file), screen: timestamps.then(|| Screen::new(false)) })
    }

    /// What to write for `text`.
    pub fn entry(&mut self, text: &[u8], is_last: bool) -> (Destination, Vec<u8>) {
        let mut out = Vec::new();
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
