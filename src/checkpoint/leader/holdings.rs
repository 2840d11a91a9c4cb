//! Which holders have which parts of one save.

use std::collections::{BTreeMap, BTreeSet};

use crate::checkpoint::messages::{HolderId, Holding};
use crate::checkpoint::save::{Part, Save};
use crate::{Result, bail};

#[derive(Default)]
pub struct Holdings {
    /// By rank.
    pub parts: BTreeMap<u32, Held>,
    /// The ranks whose parts still need a copy.
    pub uncopied: BTreeSet<u32>,
}

pub struct Held {
    pub part: Part,
    /// The node where it was committed if that is still there, or else the first with a copy.
    pub holder: HolderId,
    pub is_own: bool,
}

impl Holdings {
    pub fn add(&mut self, holder: HolderId, Holding { part, is_own }: Holding, needs_copy: bool) {
        let new = Held { part, holder, is_own };
        match self.parts.get_mut(&part.rank) {
            None => {
                self.uncopied.extend(needs_copy.then_some(part.rank));
                self.parts.insert(part.rank, new);
            }
            Some(held) if held.holder != holder => {
                self.uncopied.remove(&part.rank);
                if is_own {
                    *held = new;
                }
            }
            Some(_) => {}
        }
    }

    pub fn has_all_parts(&self) -> bool {
        let count = self.parts.len();
        self.parts.last_key_value().is_some_and(|(last, held)| {
            *last as usize + 1 == count && held.part.save.world_size as usize == count
        })
    }

    /// Once it has all parts.
    pub fn save(&self) -> Result<Save> {
        let first = self.parts[&0].part;
        match self.parts.values().find(|held| held.part.save != first.save) {
            Some(Held { part, .. }) => bail!(
                Invalid,
                "the ranks saved different steps, so that save is discarded: rank 0 saved step {}, \
                 and rank {} step {}",
                first.save.step,
                part.rank,
                part.save.step
            ),
            None => Ok(first.save),
        }
    }

    pub fn whole(&self) -> Option<Save> {
        self.has_all_parts().then(|| self.save().ok())?
    }
}
