//! Withdraws a wait after its call has returned, because Redis did not answer in time.

use super::script::{Answer, Operation};
use super::session::RedisSession;
use super::slots::CallSlot;
use super::translate;
use crate::store::client::unconfirmed::Pending;
use crate::store::limits::Limits;
use crate::store::request::{Collective, Reply, Request};
use crate::{Deadline, Result};

pub enum Wait {
    Pop(Vec<u8>),
    Round { group: u32, name: Vec<u8>, collective: Collective, pending: Pending },
}

impl Wait {
    /// Tries for as long as the lease. Beyond that, this rank cannot stay in the job.
    pub fn withdraw(self, session: &RedisSession, operation: &Operation, slot: &CallSlot) {
        let answer = invoke(session, operation, slot);
        match (self, answer) {
            (Self::Round { group, name, collective, pending }, Ok(answer)) => {
                let request = Request::Arrive { group, name: &name, collective, data: &[] };
                pending.settle(translate::outcome(&request, answer));
            }
            (Self::Pop(name), Ok(answer)) => {
                let popped = translate::outcome(&Request::QueuePop { name: &name }, answer);
                if let Ok(Reply::Value(item)) = popped {
                    let push = Request::QueuePush { name: &name, value: &item, front: true };
                    let push = translate::operation(&push, Limits::default().max_value);
                    let _ = invoke(session, &push, &session.slots.enter());
                }
            }
            (_, Err(_)) => {}
        }
    }
}

fn invoke(session: &RedisSession, operation: &Operation, slot: &CallSlot) -> Result<Answer> {
    let (id, deadline) = (slot.call_id(false), Deadline::after(session.lease));
    let caller = session.interrupts.begin(None);
    let answer = caller.and_then(|it| session.invoke(operation, id, session.terms(&it, deadline)));
    answer.map_err(|error| {
        session.fail(error.context("the store did not confirm that a wait had ended"))
    })
}
