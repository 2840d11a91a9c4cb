//! A checkpoint's manifest.

use super::accepted;
use crate::checkpoint::disk::manifest::Manifest;

pub fn run(input: &[u8]) {
    check(input);
    // The fuzzer would never find the checksum by itself.
    if let Ok(manifest) = serde_json::from_slice::<Manifest>(input) {
        check(manifest.with_checksum().text().as_bytes());
    }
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
