//! A checkpoint's manifest, or else a message on each line: of a holder, a rank or the leader.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::accepted;
use crate::checkpoint::disk::manifest::Manifest;
use crate::checkpoint::leader::{Leader, Terms};
use crate::checkpoint::messages::{HolderId, Order, Reasons, Report};
use crate::checkpoint::questions::{Answer, Question, Transfer, decode, encode};

pub fn run(input: &[u8]) {
    check(input);
    // The fuzzer would never find the checksum by itself.
    if let Ok(manifest) = serde_json::from_slice::<Manifest>(input) {
        check(manifest.with_checksum().text().as_bytes());
    }
    let mut leader = Leader::new(Terms {
        generation: 1,
        world_size: 2,
        holders: 2,
        holders_are_ranks: false,
        may_have_spares: true,
        has_directory: true,
    });
    for line in input.split(|byte| *byte == b'\n') {
        read::<Answer>(line);
        read::<Order>(line);
        read::<Reasons>(line);
        read::<Transfer>(line);
        read::<Question>(line).and_then(|question| accepted(question.key.check()));
        match read::<(HolderId, u64, Report)>(line) {
            Some((from, _, report)) => leader.handle(from, report),
            None if leader.patience().is_some() => leader.stop_waiting(),
            None => {}
        }
        // Whatever it has been told, the holders can read what it says.
        read::<Reasons>(&encode(&leader.reasons())).unwrap();
        while let Some(order) = leader.next_order() {
            read::<Order>(&encode(&order)).unwrap();
        }
    }
}

fn read<M: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<M> {
    let message = accepted(decode(bytes))?;
    assert_eq!(encode(&decode::<M>(&encode(&message)).unwrap()), encode(&message));
    Some(message)
}

/// What is accepted names only files of its own folder, and is the same when written again.
fn check(text: &[u8]) {
    let Some(manifest) = accepted(Manifest::parse(text)) else { return };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
    assert!(manifest.parts.iter().all(|part| part.file.bytes().all(is_plain)));
    assert!(
        manifest.parts.iter().map(|part| u128::from(part.size)).sum::<u128>() <= u64::MAX.into()
    );
    assert_eq!(Manifest::parse(manifest.text().as_bytes()), Ok(manifest));
}
