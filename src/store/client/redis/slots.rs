//! Where calls in progress wait for the news that Redis publishes about them.

use std::sync::Arc;

use redis::Value;
use slab::Slab;

use super::script::{Answer, CallId};
use crate::store::client::interrupt::Caller;
use crate::sys::sync::{Condvar, Mutex};
use crate::{Deadline, Result};

struct Entry {
    serial: u64,
    /// `Parked` says to ask Redis again.
    news: Option<Answer>,
}

/// A write that Redis confirmed. Each request checks that Redis still has it.
struct Receipt {
    slot: usize,
    serial: u64,
    /// The last call that had begun by then. Redis applies any later one after this write.
    last_begun: u64,
}

#[derive(Default)]
struct Table {
    receipts: Vec<Receipt>,
    busy: Slab<Entry>,
    last_serial: u64,
    ever_used: usize,
}

/// Slots are reused, so what Redis keeps for a client does not grow with its calls.
#[derive(Default)]
pub struct CallSlots {
    table: Mutex<Table>,
    changed: Condvar,
}

impl CallSlots {
    pub fn enter(self: &Arc<Self>) -> CallSlot {
        let mut table = self.table.lock();
        table.last_serial += 1;
        let serial = table.last_serial;
        let number = table.busy.insert(Entry { serial, news: None });
        table.ever_used = table.ever_used.max(number + 1);
        CallSlot { slots: self.clone(), number, serial }
    }

    /// Takes a message in the form that `calls.lua` describes.
    pub fn deliver(&self, message: &[u8]) -> Option<()> {
        let mut fields = message.splitn(3, |&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<u64>().ok();
        let (slot, serial) = (number()?, number()?);
        let news = match fields.next()? {
            [b'.'] => Answer::Done(Vec::new().into()),
            [b'=', value @ ..] => Answer::Done(vec![Value::BulkString(value.to_vec())].into()),
            _ => Answer::Parked,
        };
        let mut table = self.table.lock();
        table.busy.get_mut(slot as usize).filter(|entry| entry.serial == serial)?.news = Some(news);
        self.changed.notify_all();
        Some(())
    }

    /// In the form that `damage.lua` reads.
    pub fn receipts(&self) -> String {
        self.table.lock().receipts.iter().map(|it| format!("{}:{} ", it.slot, it.serial)).collect()
    }

    /// For when messages may have been missed.
    pub fn ask_all_again(&self) {
        for (_, entry) in &mut self.table.lock().busy {
            entry.news.get_or_insert(Answer::Parked);
        }
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        let _between_looks = self.table.lock();
        self.changed.notify_all();
    }

    /// Waits for the calls to end, and returns how many slots there have been.
    pub fn drain(&self, deadline: Deadline) -> usize {
        let mut table = self.table.lock();
        while !table.busy.is_empty() && deadline.wait(&self.changed, &mut table) {}
        table.ever_used
    }
}

pub struct CallSlot {
    slots: Arc<CallSlots>,
    number: usize,
    serial: u64,
}

impl CallSlot {
    pub fn call_id(&self, may_wait: bool) -> CallId {
        CallId { slot: self.number, serial: self.serial, may_wait }
    }

    /// Of writes that overlap, any may have been the last, so each keeps its receipt.
    pub fn keep_receipt(&self) {
        let mut table = self.slots.table.lock();
        let last_begun = table.last_serial;
        table.receipts.retain(|earlier| earlier.last_begun >= self.serial);
        table.receipts.push(Receipt { slot: self.number, serial: self.serial, last_begun });
    }

    /// `Parked` when it is time to ask Redis again.
    pub fn wait(&self, caller: &Caller<'_>, deadline: Deadline) -> Result<Answer> {
        let mut table = self.slots.table.lock();
        loop {
            if let Some(news) = table.busy[self.number].news.take() {
                return Ok(news);
            }
            caller.check_open()?;
            if !deadline.wait(&self.slots.changed, &mut table) {
                return Ok(Answer::Parked);
            }
        }
    }
}

impl Drop for CallSlot {
    fn drop(&mut self) {
        let mut table = self.slots.table.lock();
        table.busy.remove(self.number);
        if table.busy.is_empty() {
            self.slots.changed.notify_all();
        }
    }
}
