//! The workers that a re-executed child can find by name.

use std::sync::Arc;

use super::worker::Worker;
use crate::sys::global::Inherited;
use crate::sys::process::page::NAME_BYTES;
use crate::text::quoted;
use crate::{Result, bail};

/// The addresses of a worker's functions, which tell it from another of the same name.
pub type Identity = [usize; 3];

struct Entry {
    worker: Arc<dyn Worker>,
    identity: Identity,
}

struct Registry {
    entries: Vec<Entry>,
    /// How many entries there were at `pcoord_dispatch`: the ones that a child will have too.
    dispatched: Option<usize>,
}

static REGISTRY: Inherited<Registry> =
    Inherited::new(Registry { entries: Vec::new(), dispatched: None });

impl Registry {
    fn position(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry.worker.name() == name)
    }
}

/// Registering the same worker again does nothing.
pub fn register(worker: Arc<dyn Worker>, identity: Identity) -> Result<()> {
    let name = worker.name();
    if name.is_empty() {
        bail!(Invalid, "worker.name is NULL or empty; a child finds its worker by name");
    }
    if name.len() > NAME_BYTES {
        bail!(Limit, "worker.name has {} bytes; the limit is {NAME_BYTES}", name.len());
    }
    REGISTRY.with(|registry| {
        match registry.position(name) {
            None => registry.entries.push(Entry { worker: worker.clone(), identity }),
            Some(index) if registry.entries[index].identity == identity => {}
            Some(_) => bail!(Invalid, "another worker is already registered as {}", quoted(name)),
        }
        Ok(())
    })
}

/// For a child.
pub fn find(name: &str) -> Result<Arc<dyn Worker>> {
    REGISTRY.with(|registry| match registry.position(name) {
        Some(index) => Ok(registry.entries[index].worker.clone()),
        None => bail!(
            NotFound,
            "the child did not register worker {} before pcoord_dispatch",
            quoted(name)
        ),
    })
}

/// Checks that a child would find this worker, and, if `identity` is given, no other of its name.
pub fn check_startable(name: &str, identity: Option<Identity>) -> Result<()> {
    let shown = quoted(name);
    REGISTRY.with(|registry| match (registry.position(name), registry.dispatched) {
        (Some(index), Some(count)) if index < count => match identity {
            Some(identity) if identity != registry.entries[index].identity => {
                bail!(Invalid, "options.worker is not the worker registered as {shown}")
            }
            _ => Ok(()),
        },
        (Some(_), Some(_)) => bail!(
            Invalid,
            "worker {shown} was registered after pcoord_dispatch, so a child would not find it"
        ),
        (Some(_), None) => bail!(
            Invalid,
            "worker {shown} cannot run in another process, which would run main again: \
             call pcoord_dispatch first in main, after pcoord_register"
        ),
        (None, _) => bail!(
            Invalid,
            "worker {shown} is not registered: call pcoord_register and then pcoord_dispatch \
             first in main"
        ),
    })
}

/// A child stops at the first dispatch, so later ones change nothing.
pub(super) fn note_dispatch() {
    REGISTRY.with(|registry| _ = registry.dispatched.get_or_insert(registry.entries.len()));
}
