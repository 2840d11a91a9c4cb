//! Where calls in progress wait for the news that Redis publishes about them.

use std::sync::Arc;

use redis::Value;
use slab::Slab;

use super::items::Items;
use super::script::Ticket;
use crate::store::client::interrupt::Caller;
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Result};

enum News {
    AskAgain,
    Done(Vec<Value>),
}

struct Slot {
    serial: u64,
    news: Option<News>,
}

#[derive(Default)]
struct Slots {
    busy: Slab<Slot>,
    last_serial: u64,
    ever_used: usize,
}

/// Lanes are reused, so what Redis keeps for a client does not grow with its calls.
#[derive(Default)]
pub struct Lanes {
    slots: Mutex<Slots>,
    changed: Condvar,
}

impl Lanes {
    pub fn enter(self: &Arc<Self>) -> Lane {
        let mut slots = self.slots.lock();
        slots.last_serial += 1;
        let serial = slots.last_serial;
        let number = slots.busy.insert(Slot { serial, news: None });
        slots.ever_used = slots.ever_used.max(number + 1);
        Lane { lanes: self.clone(), number, serial }
    }

    /// Takes a message in the form that `calls.lua` describes.
    pub fn deliver(&self, message: &[u8]) -> Option<()> {
        let mut fields = message.splitn(3, |&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<u64>().ok();
        let (lane, serial) = (number()?, number()?);
        let news = match fields.next()? {
            [b'.'] => News::Done(Vec::new()),
            [b'=', value @ ..] => News::Done(vec![Value::BulkString(value.to_vec())]),
            _ => News::AskAgain,
        };
        let mut slots = self.slots.lock();
        slots.busy.get_mut(lane as usize).filter(|slot| slot.serial == serial)?.news = Some(news);
        self.changed.notify_all();
        Some(())
    }

    /// For when messages may have been missed.
    pub fn ask_all_again(&self) {
        for (_, slot) in &mut self.slots.lock().busy {
            slot.news.get_or_insert(News::AskAgain);
        }
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        let _between_looks = self.slots.lock();
        self.changed.notify_all();
    }

    /// Waits for the calls to end, and returns how many lanes there have been.
    pub fn drain(&self, deadline: Deadline) -> usize {
        let mut slots = self.slots.lock();
        while !slots.busy.is_empty() && deadline.wait(&self.changed, &mut slots) {}
        slots.ever_used
    }
}

pub struct Lane {
    lanes: Arc<Lanes>,
    number: usize,
    serial: u64,
}

impl Lane {
    pub fn ticket(&self, may_wait: bool) -> Ticket {
        Ticket { lane: self.number, serial: self.serial, may_wait }
    }

    /// The reply, or `None` when it is time to ask Redis again.
    pub fn wait(&self, caller: &Caller<'_>, deadline: Deadline) -> Result<Option<Items>> {
        let mut slots = self.lanes.slots.lock();
        loop {
            match slots.busy[self.number].news.take() {
                Some(News::Done(values)) => return Ok(Some(values.into())),
                Some(News::AskAgain) => return Ok(None),
                None => caller.check_open()?,
            }
            if !deadline.wait(&self.lanes.changed, &mut slots) {
                return Ok(None);
            }
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut slots = self.lanes.slots.lock();
        slots.busy.remove(self.number);
        if slots.busy.is_empty() {
            self.lanes.changed.notify_all();
        }
    }
}
