//! Names, and patterns of them, in which `*` stands for any run of bytes.

use crate::text::quoted;
use crate::{Result, bail};

/// For event names, patterns, labels and the names of buses.
pub const LONGEST_NAME: usize = 255;
pub const MOST_PATTERNS: usize = 1024;

#[inline]
pub(super) fn check_length(what: &str, name: &[u8]) -> Result<()> {
    if name.len() > LONGEST_NAME {
        let (shown, len) = (quoted(name), name.len());
        bail!(Limit, "{what} {shown} has {len} bytes; the limit is {LONGEST_NAME}");
    }
    Ok(())
}

pub fn check(pattern: &[u8]) -> Result<()> {
    if pattern.is_empty() {
        bail!(Invalid, "a pattern is empty; \"*\" matches every name");
    }
    check_length("pattern", pattern)
}

pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let mut pieces = pattern.split(|byte| *byte == b'*');
    let Some(rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    let Some(mut rest) = rest.strip_suffix(last) else { return false };
    pieces.filter(|piece| !piece.is_empty()).all(|piece| {
        let found = rest.windows(piece.len()).position(|window| window == piece);
        found.map(|start| rest = &rest[start + piece.len()..]).is_some()
    })
}

/// A peer's subscriptions, arranged for the sender to test every event against.
#[derive(Debug, Default)]
pub struct Filter {
    everything: bool,
    /// By length first, so that most comparisons read no bytes.
    sorted_names: Vec<Vec<u8>>,
    wildcards: Vec<Vec<u8>>,
}

impl Filter {
    pub fn new(patterns: Vec<Vec<u8>>) -> Self {
        let everything = patterns.iter().any(|pattern| pattern == b"*");
        let (wildcards, mut sorted_names): (Vec<_>, Vec<_>) =
            patterns.into_iter().partition(|pattern| pattern.contains(&b'*'));
        sorted_names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        Self { everything, sorted_names, wildcards }
    }

    #[inline(always)]
    pub fn passes(&self, name: &[u8]) -> bool {
        self.everything || self.has_name(name) || self.has_wildcard_for(name)
    }

    /// Written out, since the library's search is three calls deep when built for size.
    #[inline(always)]
    fn has_name(&self, name: &[u8]) -> bool {
        let mut names = &self.sorted_names[..];
        while let (before, [known, after @ ..]) = names.split_at(names.len() / 2) {
            if known == name {
                return true;
            }
            names = if (known.len(), &known[..]) < (name.len(), name) { after } else { before };
        }
        false
    }

    fn has_wildcard_for(&self, name: &[u8]) -> bool {
        self.wildcards.iter().any(|pattern| matches(pattern, name))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|skip| by_definition(rest, &name[skip..])),
            [first, rest @ ..] => name.first() == Some(first) && by_definition(rest, &name[1..]),
        }
    }

    proptest! {
        #[test]
        fn a_filter_agrees_with_the_definition(
            patterns in prop::collection::vec("[ab*]{1,6}|[ab]{1,3}", 0..8),
            name in "[ab]{1,6}|[ab]{1,3}",
        ) {
            let expected = patterns.iter().any(|p| by_definition(p.as_bytes(), name.as_bytes()));
            let filter = Filter::new(patterns.into_iter().map(String::into_bytes).collect());
            prop_assert_eq!(filter.passes(name.as_bytes()), expected);
        }
    }
}
