//! Says whom or what a begin, a flush or a restore is waiting for.

use std::collections::BTreeSet;
use std::path::Path;

use super::Leader;
use crate::checkpoint::messages::Reasons;
use crate::checkpoint::questions::Reason;
use crate::text::{numbered, quoted_path};

const MOST_ABSENT: usize = 8;

fn because(text: String) -> Reason {
    Reason { text, absent: Vec::new() }
}

impl Leader {
    pub fn reasons(&self) -> Reasons {
        if self.has_begun {
            let (saving, restoring) = (self.why_not_complete(), self.why_not_restored());
            return Reasons { saving, writing: self.why_not_written(), restoring };
        }
        let present: BTreeSet<_> = self.members.values().flat_map(|it| &it.ranks).collect();
        let reason = match self.has_all_members() {
            true => because("it is fetching parts from nodes that have no ranks".to_owned()),
            false => self.for_ranks(|rank| !present.contains(&rank), "to open it"),
        };
        Reasons::for_all(reason)
    }

    fn for_ranks(&self, is_absent: impl Fn(u32) -> bool, action: &str) -> Reason {
        let mut absent: Vec<_> = (0..self.terms.world_size).filter(|it| is_absent(*it)).collect();
        let text = format!("it is waiting for {} {action}", numbered("rank", absent.clone()));
        absent.truncate(MOST_ABSENT);
        Reason { text, absent }
    }

    fn why_not_complete(&self) -> Reason {
        if let Some(save) = self.progress.whole.filter(|it| Some(*it) != self.progress.complete) {
            let ranks = numbered("rank", self.holdings[&save.id].uncopied.iter().copied());
            return because(format!(
                "step {} of {ranks} is being copied to a second node",
                save.step
            ));
        }
        let parts = self.holdings.get(&self.open_save()).map(|it| &it.parts);
        match parts.and_then(|parts| Some((parts, parts.values().next()?.part.save.step))) {
            Some((parts, step)) => {
                let hint = self.progress.settled == 0 && self.progress.complete.is_none();
                let hint = if hint { ", with this name and directory" } else { "" };
                self.for_ranks(
                    |rank| !parts.contains_key(&rank),
                    &format!("to commit step {step}{hint}"),
                )
            }
            None => because("the last save has only just become complete".to_owned()),
        }
    }

    fn why_not_written(&self) -> Reason {
        let Some(writing) = &self.writing else {
            return because("the last save has only just been written".to_owned());
        };
        let action = format!("step {} to disk", writing.save.step);
        let awaited = writing.awaited.iter().copied();
        match (writing.awaited.is_empty(), self.terms.holders_are_ranks) {
            (true, _) => because(format!("it is writing the manifest of {action}")),
            (_, true) => self
                .for_ranks(|rank| writing.awaited.contains(&rank), &format!("to write {action}")),
            _ => because(format!("it is writing {action} on {}", numbered("node", awaited))),
        }
    }

    fn why_not_restored(&self) -> Reason {
        match self.search.as_ref().map(|search| &search.candidate) {
            None => self.for_ranks(|rank| !self.restoring.contains(&rank), "to call restore"),
            Some(None) => because("it is reading the directory".to_owned()),
            Some(Some(it)) => {
                because(format!("it is checking {}", quoted_path(Path::new(&it.path))))
            }
        }
    }
}
