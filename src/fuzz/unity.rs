//! gRPC's framing, side channels, PNG observations, and Unity's messages as the trainer hears them.
//!
//! The first byte is `g`, `s` or `p` for the first three. Messages are parted by `@@`.

use bytes::Bytes;

use super::{WHOLE, accepted, parts, piece_len};
use crate::channel::unity::behavior::{Behavior, MOST_VALUES_IN_A_STEP};
use crate::channel::unity::image::{self, Layout};
use crate::channel::unity::proto::{self, UnityMessage};
use crate::channel::unity::trainer::{Move, Trainer};
use crate::channel::unity::{grpc, side};

pub fn run(input: &[u8]) {
    match input {
        [b'g', body @ ..] => grpc_body(body),
        [b's', records @ ..] => side_channel(records),
        [b'p', a, b, c, mapping_len, rest @ ..] => {
            if let Some((mapping, files)) = rest.split_at_checked((*mapping_len).into()) {
                png([a, b, c].map(|size| usize::from(size % 32)), mapping, files);
            }
        }
        _ => conversation(input),
    }
}

fn grpc_body(bytes: &[u8]) {
    const LIMIT: usize = 64;
    let [whole, cut] = [WHOLE, piece_len(bytes)].map(|len| {
        let mut body = grpc::Body::new(LIMIT);
        bytes.chunks(len).try_for_each(|piece| body.push(Bytes::copy_from_slice(piece)))?;
        body.finish()
    });
    assert_eq!(whole, cut);
    if let Ok(message) = whole {
        assert!(message.len() <= LIMIT && grpc::frame(&message) == bytes);
    }
}

fn side_channel(records: &[u8]) {
    let Some(messages) = accepted(side::parse(&Bytes::copy_from_slice(records))) else { return };
    let mut again = Vec::new();
    for message in messages {
        assert_eq!(side::parse_uuid(&message.channel.to_string()), Ok(message.channel));
        side::append(&mut again, message.channel, &message.payload).unwrap();
    }
    assert_eq!(again, records);
}

fn png(shape: [usize; 3], mapping: &[u8], files: &[u8]) {
    let mapping: Vec<i32> = mapping.iter().map(|place| place.cast_signed().into()).collect();
    let mut values = vec![0.0; shape.iter().product()];
    let outcome = image::decode(files, &shape, &mapping, Layout::default(), &mut values);
    assert!(accepted(outcome).is_none() || values.iter().all(|value| (0.0..=1.0).contains(value)));
}

/// A few bytes can ask for arrays of a gigabyte, which is allowed, and too slow to fuzz.
fn asks_for_large_arrays(message: &Bytes) -> bool {
    let Ok(UnityMessage { output: Some(output), .. }) = proto::decode(message.clone()) else {
        return false;
    };
    let is_large = |count: usize| (1 << 14..=MOST_VALUES_IN_A_STEP).contains(&count);
    let brains = output.initialization.iter().flat_map(|start| &start.brains);
    let mut action_sizes = brains.flat_map(|brain| {
        let specs = brain.actions.iter();
        let sizes = specs.flat_map(|spec| spec.branch_sizes.iter().chain([&spec.continuous]));
        sizes.chain(&brain.legacy_sizes)
    });
    let lists = output.step.iter().flat_map(|step| &step.behaviors).flat_map(|entry| &entry.list);
    let mut observations = lists.flat_map(|list| &list.agents).flat_map(|it| &it.observations);
    let product = |len: usize, size: &i32| len.saturating_mul(*size as usize);
    action_sizes.any(|size| is_large(*size as usize))
        || observations.any(|seen| is_large(seen.shape.iter().fold(1, product)))
}

fn conversation(input: &[u8]) {
    let mut trainer = Trainer::default();
    let mut messages = parts(input).map(Bytes::copy_from_slice);
    trainer.request_reset();
    loop {
        match trainer.next_move() {
            Move::Send(reply) => {
                assert_eq!(proto::status_of(reply.into()), Ok(proto::STATUS_OK));
                let Some(()) = accepted(trainer.sent()) else { return };
            }
            Move::Receive => {
                let Some(message) = messages.next().filter(|it| !asks_for_large_arrays(it)) else {
                    return;
                };
                accepted(proto::status_of(message.clone()));
                accepted(trainer.heard(message));
            }
            Move::Finished if trainer.request_step().is_ok() => {
                trainer.behaviors.iter().for_each(check_arrays);
            }
            Move::Finished => trainer.request_reset(),
        }
    }
}

/// C reads these arrays by the counts beside them.
fn check_arrays(behavior: &Behavior) {
    let Behavior { ids, rewards, group_ids, group_rewards, done, interrupted, .. } = behavior;
    let agents = ids.len();
    let lens = [rewards.len(), group_ids.len(), group_rewards.len(), done.len(), interrupted.len()];
    assert_eq!(lens, [agents; 5]);
    assert!(done.iter().copied().eq((0..agents).map(|row| row >= behavior.acting)));
    assert_eq!(behavior.masks.len(), agents * behavior.mask_size);
    for sensor in &behavior.sensors {
        assert_eq!(sensor.values.len(), agents * sensor.len);
        assert_eq!(sensor.properties.len(), sensor.shape.len());
        assert!(sensor.values.iter().chain(rewards).all(|value| value.is_finite()));
    }
}
