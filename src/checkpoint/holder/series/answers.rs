//! What a series tells its own node's ranks, and when.

use std::fs::File;
use std::sync::Arc;

use super::{Restore, Series};
use crate::checkpoint::holder::writer::Task;
use crate::checkpoint::messages::{Progress, Reasons, Report};
use crate::checkpoint::questions::{Answer, Question, Reason, Request};
use crate::checkpoint::save::{Fault, Save, SaveId};
use crate::error::Doing;
use crate::sys::memory::{self, HUGE_PAGE};
use crate::sys::resources;
use crate::{Kind, Result, bail};

pub enum Reply {
    Now(Answer, Option<Arc<File>>),
    Later(Obstacle),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Opening,
    Saving,
    Reading,
    Writing,
    Restoring,
}

fn plain(answer: Answer) -> Result<Reply> {
    Ok(Reply::Now(answer, None))
}

fn fault_of(failure: &Option<(SaveId, Fault)>, applies: impl Fn(SaveId) -> bool) -> Option<Fault> {
    failure.as_ref().filter(|(id, _)| applies(*id)).map(|(_, why)| why.clone())
}

impl Series {
    /// What a question changes, once, when it arrives.
    pub fn note(&mut self, &Question { rank, generation, request, .. }: &Question) {
        let restores = &mut self.round.restores;
        let was_restoring = restores.get(&rank).is_some_and(|it| it.answer.is_none());
        match request {
            Request::Open { keep } => self.give(Task::Keep(keep)),
            _ if generation != self.place.generation => {}
            Request::Begin { .. } if restores.remove(&rank).is_some() && was_restoring => {
                self.report(Report::Restoring { rank, is_waiting: false })
            }
            Request::Restore { ticket }
                if restores.get(&rank).is_none_or(|it| it.ticket != ticket) =>
            {
                restores.insert(rank, Restore { ticket, answer: None });
                if !was_restoring {
                    self.report(Report::Restoring { rank, is_waiting: true });
                }
            }
            Request::Flush { is_retry: true, .. } if self.progress.not_written.take().is_some() => {
                self.report(Report::WriteAgain)
            }
            _ => {}
        }
    }

    pub fn answer(&mut self, question: &Question) -> Result<Reply> {
        let Some(()) = self.opened.clone().transpose()? else {
            return Ok(Reply::Later(Obstacle::Opening));
        };
        let reply = match question.request {
            Request::Open { .. } => plain(Answer::Done),
            Request::Part { id, rank } => {
                Ok(Reply::Now(Answer::Part, Some(self.part(id, rank)?.1)))
            }
            _ if question.generation != self.place.generation => {
                bail!(PeerLost, "the job has gone on to generation {}", self.place.generation)
            }
            Request::Begin { step, len, after, last_step, wants_new_buffer } => {
                let Progress { settled, step_to_reach, ref discarded, .. } = self.progress;
                let id = |number| SaveId { generation: self.place.generation, number };
                // An error makes a program skip a save, which must not undo the catching up.
                let is_news = |id| Some(id) == after && step_to_reach.is_none();
                if let Some(why) = fault_of(discarded, is_news) {
                    plain(Answer::Discarded(why))
                } else if self.parts.contains_key(&(id(settled + 1), question.rank)) {
                    Ok(Reply::Later(Obstacle::Saving))
                } else {
                    // A part for a save that is settled is dropped at its commit.
                    let is_behind = last_step < Some(step) && Some(step) <= step_to_reach;
                    let id = id(settled + u64::from(!is_behind));
                    self.lend_buffer(id, question.local_rank, len, wants_new_buffer)
                }
            }
            Request::Flush { after, .. } => self.flush(after),
            Request::Restore { .. } => match self.round.restores.get(&question.rank) {
                Some(Restore { answer: Some(found), .. }) => {
                    Ok(Reply::Now(Answer::Found, Some(found.clone()?)))
                }
                _ => Ok(Reply::Later(Obstacle::Restoring)),
            },
        };
        match (&reply, &self.round.failure) {
            (Ok(Reply::Later(_)), Some(why)) if why.kind == Kind::Closed => {
                bail!(PeerLost, "generation {} has ended", self.place.generation)
            }
            (Ok(Reply::Later(_)), Some(why)) => Err(why.clone()),
            _ => reply,
        }
    }

    /// With its length.
    pub fn part(&self, id: SaveId, rank: u32) -> Result<(u64, Arc<File>)> {
        match self.parts.get(&(id, rank)) {
            Some(held) => Ok((held.holding.part.len, held.memory.clone())),
            None => bail!(NotFound, "rank {rank}'s part is no longer in memory"),
        }
    }

    fn lend_buffer(
        &mut self,
        id: SaveId,
        local_rank: u32,
        len: u64,
        wants_new: bool,
    ) -> Result<Reply> {
        let buffers = self.buffers.entry(local_rank).or_default();
        let is_free =
            |it: &Option<Arc<File>>| it.as_ref().is_none_or(|it| Arc::strong_count(it) == 1);
        let Some(index) = buffers.iter().position(is_free) else {
            let is_held = |it| self.parts.values().any(|held| Arc::ptr_eq(&held.memory, it));
            let obstacle = match buffers.iter().flatten().all(is_held) {
                true => Obstacle::Saving,
                false => Obstacle::Reading,
            };
            return Ok(Reply::Later(obstacle));
        };
        let size = buffers[index].as_ref().map(|it| it.metadata()).transpose();
        let size = size.doing("sizing a buffer")?.map(|it| it.len());
        if wants_new || size.is_none_or(|size| size < len) {
            resources::check_memory(len.saturating_sub(size.unwrap_or(0)) as usize)?;
            // The old one stays mapped in the rank, so a part that keeps growing gets few new ones.
            let room =
                (len + if size.is_some() && !wants_new { len / 4 } else { 0 }).max(1) as usize;
            let page = if room < HUGE_PAGE { memory::page_size() } else { HUGE_PAGE };
            let buffer = memory::create("pcoord-checkpoint", room.next_multiple_of(page))?;
            buffers[index] = Some(Arc::new(buffer.into()));
        }
        Ok(Reply::Now(Answer::Buffer { id, index }, buffers[index].clone()))
    }

    fn flush(&mut self, after: Option<SaveId>) -> Result<Reply> {
        let Progress { whole, complete, written, discarded, not_copied, not_written, .. } =
            &self.progress;
        let has_news = self.round.has_news;
        let Some(target) = after.or(whole.map(|save| save.id)) else {
            let is_known = has_news || self.parts.is_empty();
            return if is_known { plain(Answer::Done) } else { Ok(Reply::Later(Obstacle::Saving)) };
        };
        let covers = |save: &Option<Save>| save.is_some_and(|save| save.id >= target);
        if covers(if self.disk.is_some() { written } else { complete }) {
            plain(fault_of(not_copied, |id| id == target).map_or(Answer::Done, Answer::Unwritten))
        } else if let Some(why) = fault_of(discarded, |id| id == target) {
            plain(Answer::Discarded(why))
        } else if has_news && target.generation < self.place.generation && !covers(whole) {
            let why = "the last save is discarded, since a rank or a node was lost with its part";
            plain(Answer::Discarded(Kind::PeerLost.error(why).into()))
        } else if let Some(why) = fault_of(not_written, |id| id >= target) {
            self.told_unwritten = not_written.as_ref().map(|(id, _)| *id);
            plain(Answer::Unwritten(why))
        } else {
            Ok(Reply::Later(if covers(complete) { Obstacle::Writing } else { Obstacle::Saving }))
        }
    }

    /// `None` until the leader has answered, if only it knows.
    pub fn explain(&mut self, obstacle: Obstacle, queue: String) -> Option<Reason> {
        let own = |text: &str| Reason { text: text.to_owned(), absent: Vec::new() };
        let mut reason = match (obstacle, self.round.reasons.as_deref()) {
            (Obstacle::Opening, _) => own("the file system has not answered"),
            (Obstacle::Reading, _) => own("the save before the last is still being copied out"),
            _ if self.round.link.is_none() => own("this node has no rank in the generation"),
            (Obstacle::Saving, Some(Reasons { saving: it, .. }))
            | (Obstacle::Writing, Some(Reasons { writing: it, .. }))
            | (Obstacle::Restoring, Some(Reasons { restoring: it, .. })) => it.clone(),
            (_, None) => {
                if !std::mem::replace(&mut self.round.has_asked_why, true) {
                    self.report(Report::Why(queue));
                }
                return None;
            }
        };
        reason.text.extend(self.trouble.iter().flat_map(|trouble| ["; ", trouble]));
        Some(reason)
    }
}
