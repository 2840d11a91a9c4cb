//! Parts between nodes. They have connections and threads of their own, so no heartbeat or vote
//! waits behind them.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::events::{Event, Home};
use super::place::Place;
use crate::checkpoint::disk::CHUNK;
use crate::checkpoint::messages::Report;
use crate::checkpoint::questions::{SILENCE, Transfer, call};
use crate::checkpoint::save::{Key, Part};
use crate::error::Doing;
use crate::net::stream::{Blocking, cancelled};
use crate::net::{Backoff, Caller};
use crate::sys::{allocate, event, memory, resources};
use crate::{Deadline, Kind, Result};

/// A lost node is left out sooner than this, so a copy that fails for longer has another cause.
const TIME_TO_WARN: Duration = Duration::from_secs(3);

/// The leader waits for a node with no ranks while that reports each time it has sent this much.
const SIGN_OF_LIFE: u64 = 16 << 20;

/// Good for one chunk.
fn link<'a>(socket: &'a impl AsFd, ended: &'a event::Event) -> Blocking<'a> {
    Blocking {
        socket: socket.as_fd(),
        deadline: Deadline::after(SILENCE),
        cancel: Some(ended.as_fd()),
    }
}

fn send_range(
    socket: &impl AsFd,
    memory: &File,
    range: Range<u64>,
    ended: &event::Event,
) -> Result<()> {
    let mut chunk = allocate::zeroed(CHUNK)?;
    for offset in range.clone().step_by(CHUNK) {
        let chunk = &mut chunk[..(range.end - offset).min(CHUNK as u64) as usize];
        memory.read_exact_at(chunk, offset).doing("reading a part")?;
        link(socket, ended).send_all(chunk)?;
        if ended.wait(Deadline::EXPIRED) {
            return Err(cancelled());
        }
    }
    Ok(())
}

pub struct Copier<'a> {
    pub key: &'a Key,
    pub place: &'a Place,
    /// The next holder's.
    pub address: String,
    pub home: &'a Home,
    pub ended: &'a event::Event,
}

impl Copier<'_> {
    /// Tries until the generation ends, unless the next node has no room.
    pub fn send(&self, part: Part, memory: Arc<File>) -> Result<()> {
        let (mut backoff, mut has_warned) = (Backoff::default(), false);
        let time_to_warn = Deadline::after(TIME_TO_WARN);
        while let Err(error) = self.try_to_send(part, &memory) {
            let why = error.context(format_args!("copying {part} to the node at {}", self.address));
            if why.kind == Kind::Limit {
                self.home.post(Event::Report(
                    self.place.generation,
                    Report::NotCopied(part, why.into()),
                ));
                break;
            } else if self.ended.wait(Deadline::EXPIRED) {
                break;
            } else if time_to_warn.expired() && !has_warned {
                has_warned = true;
                self.home.post(Event::Trouble(Some(format!("{why}; is that port open?"))));
            }
            backoff.pause(Deadline::Never, Some(self.ended.as_fd()));
        }
        drop(memory);
        self.home.post(if has_warned { Event::Trouble(None) } else { Event::Released });
        Ok(())
    }

    fn try_to_send(&self, part: Part, memory: &File) -> Result<()> {
        let transfer =
            Transfer::Copy { key: self.key.clone(), generation: self.place.generation, part };
        let (token, cancel) = (self.home.setup.token.clone(), self.ended.as_fd());
        let socket = call(&self.address, token, &transfer, Deadline::after(TIME_TO_WARN), cancel)?;
        for start in (0..part.len).step_by(SIGN_OF_LIFE as usize) {
            if self.place.ranks.is_empty() {
                self.home.post(Event::Report(self.place.generation, Report::Sending));
            }
            send_range(&socket, memory, start..part.len.min(start + SIGN_OF_LIFE), self.ended)?;
        }
        link(&socket, self.ended).recv_some(&mut [0]).map(drop)
    }
}

/// Takes a copy from the holder before this one.
pub fn receive(
    caller: &Caller,
    generation: u64,
    part: Part,
    home: &Home,
    ended: &event::Event,
) -> Result<()> {
    let prepare = || {
        resources::check_memory(part.len as usize)?;
        Ok((memory::create("pcoord-checkpoint-copy", part.len as usize)?, allocate::zeroed(CHUNK)?))
    };
    let (memory, mut chunk) = prepare()
        .inspect_err(|why: &crate::Error| caller.refuse(&Kind::Limit.error(&why.message)))?;
    let (memory, mut offset) = (File::from(memory), 0);
    caller.welcome(&[])?;
    while offset < part.len {
        let chunk = &mut chunk[..(part.len - offset).min(CHUNK as u64) as usize];
        let len = link(&caller.socket, ended).recv_some(chunk)?;
        memory.write_all_at(&chunk[..len], offset).doing("keeping a copy")?;
        offset += len as u64;
    }
    home.post(Event::Received(generation, part, Arc::new(memory)));
    link(&caller.socket, ended).send_all(&[1])
}

/// Answers a rank of another node that reads a restored checkpoint.
pub fn serve(
    caller: &Caller,
    memory: Arc<File>,
    range: Range<u64>,
    home: &Home,
    ended: &event::Event,
) -> Result<()> {
    let outcome =
        caller.welcome(&[]).and_then(|()| send_range(&caller.socket, &memory, range, ended));
    drop(memory);
    home.post(Event::Released);
    outcome
}
