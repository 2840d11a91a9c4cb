//! Runs the mailbox under loom.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::Cell;

use super::mailbox::{Mailbox, Words};
use super::region::{ASLEEP, GOODBYE, OVERSIZE, POST};
use crate::Deadline;
use crate::channel::link::Incoming;
use crate::channel::link::Role::{self, Simulator, Trainer};
use crate::sys::atomics::{Atomic, Futex};
use crate::sys::model::{ModelU32, ModelU64, check, spawn};

const LIMIT: usize = 100;
const HUNG_UP: u32 = 1 << 31;

#[derive(Default)]
struct Model<const FENCES: bool> {
    words: [ModelU32<FENCES>; 4],
    long_words: [ModelU64<FENCES>; 4],
    /// By writer. Loom fails the test if an access is not exclusive.
    messages: [Cell<usize>; 2],
    /// By reader: how many bytes were sent, and `HUNG_UP`.
    sockets: [ModelU32<FENCES>; 2],
}

/// The mailboxes are at 256 and 512.
fn index(offset: usize, fields: [usize; 2]) -> usize {
    2 * (offset / 512) + fields.iter().position(|field| *field == offset % 256).unwrap()
}

impl<const FENCES: bool> Words for Model<FENCES> {
    fn word(&self, offset: usize) -> &impl Atomic<u32> {
        &self.words[index(offset, [GOODBYE, ASLEEP])]
    }

    fn long_word(&self, offset: usize) -> &impl Atomic<u64> {
        &self.long_words[index(offset, [POST, OVERSIZE])]
    }
}

/// Stands for the socket and the message areas around the real mailbox.
struct End<'a, const FENCES: bool> {
    model: &'a Model<FENCES>,
    mailbox: Mailbox,
    side: usize,
    drained: u32,
}

impl<'a, const FENCES: bool> End<'a, FENCES> {
    fn new(model: &'a Model<FENCES>, role: Role) -> Self {
        Self { model, mailbox: Mailbox::new(role, LIMIT), side: role as usize, drained: 0 }
    }

    fn signal(&self, amount: u32) {
        let socket = &self.model.sockets[1 - self.side];
        socket.fetch_add(amount, Release);
        socket.wake_all();
    }

    fn send(&mut self, len: usize) {
        let must_wake = if len > LIMIT {
            self.mailbox.announce_oversize(self.model, len)
        } else {
            self.model.messages[self.side].set(len);
            self.mailbox.post(self.model, len)
        };
        if must_wake {
            self.signal(1);
        }
    }

    fn leave(self) {
        self.mailbox.say_goodbye(self.model);
        self.signal(HUNG_UP);
    }

    fn next(&mut self) -> Incoming {
        let socket = &self.model.sockets[self.side];
        if self.mailbox.is_posted(self.model) {
            return self.mailbox.read(self.model).unwrap().expect("what was posted is read");
        }
        loop {
            if let Some(news) = self.mailbox.read(self.model).unwrap() {
                return news;
            }
            self.mailbox.set_asleep(self.model, true);
            let news = self.mailbox.read(self.model).unwrap();
            if news.is_none() {
                socket.wait(self.drained, Deadline::Never);
                self.drained = socket.load(Acquire);
                self.mailbox.hung_up = self.drained >= HUNG_UP;
            }
            self.mailbox.set_asleep(self.model, false);
            if let Some(news) = news {
                return news;
            }
        }
    }

    fn expect(&mut self, len: usize) {
        assert_eq!(self.next(), Incoming::Message(len));
        assert_eq!(self.model.messages[1 - self.side].get(), len);
    }
}

fn take_turns<const FENCES: bool>() {
    check::<Model<FENCES>>(3, |model| {
        let simulator = spawn(model, |model| {
            let mut end = End::new(model, Simulator);
            end.send(1);
            end.expect(2);
            end.send(3);
        });
        let mut end = End::new(model, Trainer);
        end.expect(1);
        end.send(2);
        end.expect(3);
        simulator.join().unwrap();
    });
}

#[test]
fn each_message_wakes_its_reader_and_is_whole() {
    take_turns::<true>();
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_sequential_consistency_a_wake_up_is_lost() {
    take_turns::<false>();
}

#[test]
fn a_notice_a_message_and_a_goodbye_come_in_order_and_once() {
    check::<Model<true>>(3, |model| {
        let simulator = spawn(model, |model| {
            let mut end = End::new(model, Simulator);
            end.send(LIMIT + 1);
            end.send(1);
            end.leave();
        });
        let mut end = End::new(model, Trainer);
        assert_eq!(end.next(), Incoming::Oversize(LIMIT as u64 + 1));
        end.expect(1);
        assert_eq!(end.next(), Incoming::Goodbye);
        simulator.join().unwrap();
    });
}
