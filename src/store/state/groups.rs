//! Subgroups, from `split` until their last member lets go.

use std::collections::BTreeMap;

use super::job::Group;
use super::roster::Obstacle;
use super::round::Arrival;
use super::scans::Work;
use super::{ClientId, ENTRY_COST, JobId, State};
use crate::store::request::{Collective, Reply, group_prefix};
use crate::store::wording;
use crate::sys::clock::Instant;
use crate::{Kind, Result};

impl State {
    /// Answers a finished round of splits, given in the order of the parent group.
    pub(super) fn split<'a>(&mut self, job: JobId, arrivals: impl Iterator<Item = &'a Arrival>) {
        let mut by_color: BTreeMap<u32, Vec<(i32, &Arrival)>> = BTreeMap::new();
        for arrival in arrivals {
            match arrival.collective {
                Collective::Split { color: Some(color), key } => {
                    by_color.entry(color).or_default().push((key, arrival));
                }
                _ => self.finish(arrival.waiter, Ok(Reply::Done)),
            }
        }
        for mut members in by_color.into_values() {
            members.sort_by_key(|&(key, _)| key);
            let size = members.len() as u32;
            let made =
                self.make_group(job, members.iter().map(|(_, arrival)| arrival.rank).collect());
            for (rank, (_, arrival)) in (0..).zip(members) {
                self.finish(arrival.waiter, made.clone().map(|id| Reply::Group { id, rank, size }));
            }
        }
    }

    fn make_group(&mut self, job: JobId, ranks: Vec<u32>) -> Result<u32> {
        let id = self.jobs[job].last_group.checked_add(1).ok_or_else(|| {
            Kind::Limit.error(format!("the job has made {} subgroups, the limit", u32::MAX))
        })?;
        self.with_room(|this| this.memory.take(ENTRY_COST * ranks.len()))?;
        let job = &mut self.jobs[job];
        job.last_group = id;
        for rank in &ranks {
            job.roster.members.entry(*rank).and_modify(|member| member.groups.push(id));
        }
        job.groups.insert(id, Group::new(ranks));
        Ok(id)
    }

    /// A member has shut down its handle on a subgroup.
    pub fn release_group(&mut self, client: ClientId, group: u32, now: Instant) {
        self.now = now;
        let (Some(job), Some(rank)) = (self.clients[client].job, self.clients[client].rank) else {
            return;
        };
        let Some(member) = self.jobs[job].roster.members.get_mut(&rank) else { return };
        member.groups.retain(|&held| held != group);
        let why = wording::has_left_subgroup(member.title(rank));
        self.leave_group(job, group, rank, &Obstacle { rank: Some(rank), why });
    }

    pub(super) fn leave_group(&mut self, job: JobId, id: u32, rank: u32, why: &Obstacle) {
        let Some(group) = self.jobs[job].groups.get_mut(&id) else { return };
        if group.holders.remove(&rank).is_none() {
            return;
        }
        let (size, unheld) = (group.ranks.len(), group.holders.is_empty());
        if group.broken.is_none() {
            group.broken = Some(why.clone());
            self.fail_rounds(job, why, id..=id);
        }
        if unheld {
            self.jobs[job].groups.remove(&id);
            self.memory.give_back(ENTRY_COST * size);
            self.scan_unasked(job, Work::delete(&group_prefix(id)));
            self.scan_unasked(job, Work::DeleteQueues { prefix: group_prefix(id) });
        }
    }
}
