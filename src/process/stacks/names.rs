//! From addresses to frames. Each file is read once for all processes.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::image::{ImageId, Loaded};
use super::jobs::Jobs;
use super::types::Frame;
use super::unwind::Place;
use crate::Deadline;
use crate::process::symbols::{DEBUG_BYTES_PER_STACK, Location, look_up};
use crate::sys::sync::Mutex;

const MOST_ADDRESSES: usize = 1 << 15;

/// Empty for an address that has no symbol.
type Known = HashMap<(ImageId, u64), Vec<Location>>;

#[derive(Default)]
pub(super) struct Names {
    known: Arc<Mutex<Known>>,
    readers: Jobs<ImageId>,
}

impl Names {
    /// What is found after the deadline serves the next sample.
    pub fn learn<'a>(&self, places: impl Iterator<Item = &'a Place>, deadline: Deadline) {
        let mut wanted: HashMap<ImageId, (Arc<Loaded>, Vec<u64>)> = HashMap::new();
        let mut known = self.known.lock();
        if known.len() > MOST_ADDRESSES {
            known.clear();
        }
        for Place { file, address } in places {
            if let Some(file) = file
                && !known.contains_key(&(file.image.id, *address))
            {
                let (_, addresses) = wanted.entry(file.image.id).or_insert((file.clone(), vec![]));
                addresses.push(*address);
            }
        }
        drop(known);
        let jobs = wanted.into_iter().map(|(id, (file, addresses))| {
            let known = self.known.clone();
            (id, move || read(&file, addresses, &known))
        });
        self.readers.run(jobs, deadline);
    }

    /// The function, after any that were inlined there.
    pub fn frames(&self, Place { file, address }: &Place) -> Vec<Frame> {
        let Some(file) = file else {
            // Generated code has another address in each process.
            return vec![Frame { function: "??".into(), ..Frame::default() }];
        };
        let frame = |Location { function, line }: &Location| Frame {
            function: function.clone().unwrap_or_else(|| format!("{}+{address:#x}", file.name)),
            source: line.clone(),
            module: file.name.clone(),
            is_python: false,
        };
        match self.known.lock().get(&(file.image.id, *address)) {
            Some(locations) if !locations.is_empty() => locations.iter().map(frame).collect(),
            _ => vec![frame(&Location::default())],
        }
    }
}

fn read(file: &Loaded, addresses: Vec<u64>, known: &Mutex<Known>) -> Option<()> {
    let mut found = file.paths.iter().find_map(|path| {
        let mut debug_bytes = DEBUG_BYTES_PER_STACK;
        look_up(Path::new(path), &file.image.build_id, addresses.clone(), &mut debug_bytes)
    })?;
    let mut known = known.lock();
    for address in addresses {
        let locations = found.remove(&address).unwrap_or_default();
        known.entry((file.image.id, address)).or_insert(locations);
    }
    Some(())
}
