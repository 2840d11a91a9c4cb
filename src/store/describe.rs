//! Keys and sets of ranks, as messages show them.

use super::request::GROUP_KEYS;
use crate::text;

const MAX_LISTED: usize = 8;

/// "rank 3" or "ranks 0-2, 7", from ascending ranks. Stays short however scattered they are.
pub fn ranks_text(ranks: impl IntoIterator<Item = u32>) -> String {
    ranges_text(ranks.into_iter().map(|rank| (rank, rank)))
}

/// As [`ranks_text`], from ascending inclusive ranges, which may touch.
pub(super) fn ranges_text(ranges: impl IntoIterator<Item = (u32, u32)>) -> String {
    text::numbered_ranges("rank", ranges)
}

/// The same from ranges that do not touch and hold `count` ranks. It reads only those that it shows.
pub(super) fn first_ranges_text(ranges: impl Iterator<Item = (u32, u32)>, count: u32) -> String {
    let mut more = count;
    let shown =
        ranges_text(ranges.take(text::MOST_RUNS).inspect(|(first, last)| more -= last - first + 1));
    if more > 0 { format!("{shown} and {more} more") } else { shown }
}

/// A key or name in quotes: printable, of bounded length, and without a subgroup's hidden prefix.
pub fn quoted(key: &[u8]) -> String {
    let key = match key.strip_prefix(GROUP_KEYS.as_bytes()) {
        Some(rest) => rest.splitn(2, |&byte| byte == b'/').last().unwrap_or(rest),
        None => key,
    };
    text::quoted(key)
}

/// `key "a"` or `keys "a", "b" and 9 more`.
pub fn keys_text<K: AsRef<[u8]>>(keys: impl ExactSizeIterator<Item = K>) -> String {
    let count = keys.len();
    let listed: Vec<String> = keys.take(MAX_LISTED).map(|key| quoted(key.as_ref())).collect();
    match (count, listed.join(", ")) {
        (1, key) => format!("key {key}"),
        (..=MAX_LISTED, keys) => format!("keys {keys}"),
        (_, keys) => format!("keys {keys} and {} more", count - MAX_LISTED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_read_as_ranges() {
        assert_eq!(ranks_text([3]), "rank 3");
        assert_eq!(ranks_text([0, 1, 2, 7]), "ranks 0-2, 7");
        assert_eq!(ranks_text([u32::MAX - 1, u32::MAX]), "ranks 4294967294-4294967295");
        assert!(ranks_text((0..100).map(|rank| rank * 2)).ends_with("60, 62 and 68 more"));
    }

    #[test]
    fn keys_are_bounded_and_printable() {
        assert_eq!(quoted(b"\0group/7/a/b"), "\"a/b\"");
        assert!(!quoted(b"\x1b[2J").contains('\x1b'));
        assert!(quoted(&[b'k'; 9000]).len() < 220);
        assert_eq!(keys_text(["a", "b"].iter()), "keys \"a\", \"b\"");
        assert!(keys_text(["k"; 20].iter()).ends_with("and 12 more"));
    }
}
