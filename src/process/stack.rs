//! A crashed child's stack: addresses at first, and text once somebody asks.

use std::ffi::OsString;
use std::fmt::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};

use super::symbols::{DEBUG_BYTES_PER_STACK, Location, look_up};
use crate::sys::process::page::{MOST_FRAMES, Page};

#[derive(Clone, Debug, Default)]
pub struct Stack(Arc<Recorded>);

#[derive(Debug, Default)]
struct Recorded {
    frames: Vec<Frame>,
    modules: Vec<Module>,
    text: OnceLock<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Frame {
    module: Option<usize>,
    /// Within the module, if there is one.
    address: u64,
}

#[derive(Debug)]
struct Module {
    path: PathBuf,
    build_id: Vec<u8>,
}

impl Stack {
    pub(super) fn read(page: &Page) -> Self {
        let recorded = page.frames.iter().take(page.frame_count.load(Acquire) as usize);
        let frames: Vec<Frame> = recorded
            .map(|frame| {
                let index = frame.module.load(Relaxed) as usize;
                let base = page.modules.get(index).map(|module| module.base.load(Relaxed));
                let address = frame.address.load(Relaxed).wrapping_sub(base.unwrap_or(0));
                Frame { module: base.map(|_| index), address }
            })
            .collect();
        let used = frames.iter().filter_map(|frame| frame.module).max().map_or(0, |last| last + 1);
        let modules = page.modules[..used].iter().map(|module| Module {
            path: OsString::from_vec(module.path.load()).into(),
            build_id: module.build_id.load(),
        });
        Self(Arc::new(Recorded { frames, modules: modules.collect(), text: OnceLock::new() }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.frames.is_empty()
    }

    /// A line for each frame, innermost first. The first call reads the child's program files.
    pub fn text(&self) -> &str {
        self.0.text.get_or_init(|| self.0.render())
    }
}

impl Recorded {
    fn render(&self) -> String {
        let mut debug_bytes_left = DEBUG_BYTES_PER_STACK;
        let symbols: Vec<_> = (self.modules.iter().enumerate())
            .map(|(index, module)| {
                let inside = self.frames.iter().filter(|frame| frame.module == Some(index));
                let addresses = inside.map(|frame| frame.address).collect();
                look_up(&module.path, &module.build_id, addresses, &mut debug_bytes_left)
            })
            .collect();
        let locations = |frame: &Frame| symbols[frame.module?].as_ref()?.get(&frame.address);
        let is_ours = |frame: &Frame| {
            let function =
                locations(frame).and_then(|locations| locations.last()?.function.as_deref());
            function.is_some_and(is_rust_plumbing)
        };
        // The frames that led from `pcoord_dispatch` to the worker tell its author nothing.
        let shown = self.frames.iter().rposition(|frame| !is_ours(frame));
        let shown = shown.map_or(&self.frames[..], |last| &self.frames[..=last]);

        let mut text = String::new();
        let mut number = 0;
        for run in shown.chunk_by(Frame::eq) {
            let Frame { module, address } = run[0];
            let origin = match module.and_then(|index| self.modules[index].path.file_name()) {
                Some(file) => format!("{}+{address:#x}", file.display()),
                None => format!("{address:#x}"),
            };
            let unknown = vec![Location::default()];
            for Location { function, line } in locations(&run[0]).unwrap_or(&unknown) {
                let function = function.as_deref().unwrap_or("??");
                let line = line.as_ref().map_or(String::new(), |line| format!(" at {line}"));
                let _ = writeln!(text, "#{number} {function}{line} ({origin})");
                number += 1;
            }
            if run.len() > 1 {
                let _ = writeln!(text, "... the same call {} more times", run.len() - 1);
            }
        }
        if self.frames.len() == MOST_FRAMES {
            let _ = writeln!(text, "... and deeper than {MOST_FRAMES} frames: a stack overflow?");
        }
        text
    }
}

fn is_rust_plumbing(function: &str) -> bool {
    let path = function.trim_start_matches('<');
    ["pcoord::", "core::", "std::", "alloc::"].iter().any(|root| path.starts_with(root))
}
