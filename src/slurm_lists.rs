//! Slurm's compressed lists: hosts such as `gpu[01-04,7]`, and task counts such as `4(x2),1`.

use crate::text::quoted;
use crate::{Kind, Result, bail};

pub const MOST_HOSTS: usize = 1 << 17;
const LONGEST_PATTERN_TEXT: usize = 253;

/// The hosts in Slurm's own order, duplicates included; at least one.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let malformed =
        |why| Kind::Invalid.error(format!("host list {} is malformed: {why}", quoted(list)));
    let mut in_brackets = false;
    let pieces = list.split(|c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        !in_brackets && (c == ',' || c.is_whitespace())
    });
    let patterns: Result<Vec<_>, _> =
        pieces.filter(|piece| !piece.is_empty()).map(Pattern::parse).collect();
    let patterns = patterns.map_err(malformed)?;
    match patterns.iter().map(Pattern::count).fold(0, u64::saturating_add) {
        0 => Err(malformed("it names no host")),
        count if count > MOST_HOSTS as u64 => {
            bail!(Limit, "host list {} has {count} hosts; the limit is {MOST_HOSTS}", quoted(list))
        }
        _ => Ok(patterns.iter().flat_map(Pattern::hosts).collect()),
    }
}

/// One count for each host.
pub fn task_counts(text: &str) -> Result<Vec<u32>> {
    let mut counts = Vec::new();
    for entry in text.trim().split(',') {
        let (count, repeats) =
            entry.strip_suffix(')').and_then(|rest| rest.split_once("(x")).unwrap_or((entry, "1"));
        let (Some(count), Some(repeats @ 1..)) = (digits::<u32>(count), digits::<usize>(repeats))
        else {
            bail!(Invalid, "{} is not a list of task counts such as 4(x2),1", quoted(text));
        };
        if repeats > MOST_HOSTS - counts.len() {
            bail!(Limit, "the task counts {} are for over {MOST_HOSTS} hosts", quoted(text));
        }
        counts.resize(counts.len() + repeats, count);
    }
    Ok(counts)
}

fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

struct Range {
    low: u64,
    high: u64,
    /// The lower bound's, leading zeros included.
    width: usize,
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let range = Self { low: digits(low)?, high: digits(high)?, width: low.len() };
        (range.low <= range.high).then_some(range)
    }
}

/// `prefix[ranges]`
struct Group<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
}

impl Group<'_> {
    fn names(&self) -> impl Iterator<Item = String> {
        self.ranges.iter().flat_map(move |&Range { low, high, width }| {
            (low..=high).map(move |number| format!("{}{number:0width$}", self.prefix))
        })
    }

    fn count(&self) -> u64 {
        let lengths = self.ranges.iter().map(|range| (range.high - range.low).saturating_add(1));
        lengths.fold(0, u64::saturating_add)
    }
}

struct Pattern<'a> {
    groups: Vec<Group<'a>>,
    suffix: &'a str,
}

impl<'a> Pattern<'a> {
    fn parse(mut text: &'a str) -> Result<Self, &'static str> {
        let mut groups = Vec::new();
        let mut longest_name = 0;
        while let Some((prefix, rest)) = text.split_once('[') {
            let (inside, rest) = rest.split_once(']').ok_or("a bracket is not closed")?;
            let ranges: Option<Vec<_>> = inside.split(',').map(Range::parse).collect();
            let ranges = ranges.ok_or("brackets must hold numbers or rising ranges")?;
            longest_name += prefix.len() + ranges.iter().map(|r| r.width).max().unwrap_or(0);
            groups.push(Group { prefix, ranges });
            text = rest;
        }
        if text.contains(']') || groups.iter().any(|group| group.prefix.contains(']')) {
            return Err("a bracket is not opened");
        }
        if longest_name + text.len() > LONGEST_PATTERN_TEXT {
            return Err("a name is too long for a host");
        }
        Ok(Self { groups, suffix: text })
    }

    fn count(&self) -> u64 {
        self.groups.iter().map(Group::count).fold(1, u64::saturating_mul)
    }

    /// Slurm varies the last group fastest, and then the others from the first onwards.
    fn hosts(&self) -> Vec<String> {
        let Some((last, leading)) = self.groups.split_last() else {
            return vec![self.suffix.to_owned()];
        };
        let mut stems = vec![String::new()];
        for group in leading {
            let after_each = |part| stems.iter().map(move |stem| format!("{stem}{part}"));
            stems = group.names().flat_map(after_each).collect();
        }
        let completed = |stem| last.names().map(move |part| format!("{stem}{part}{}", self.suffix));
        stems.iter().flat_map(completed).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_expand_as_scontrol_shows_them() {
        for (list, hosts) in [
            ("n[8-11]", "n8 n9 n10 n11"),
            ("n[099-101]", "n099 n100 n101"),
            ("n[01-3],m[1-03]", "n01 n02 n03 m1 m2 m3"),
            ("n[001-002,7],gpu5", "n001 n002 n7 gpu5"),
            ("n[3,1,2,1]", "n3 n1 n2 n1"),
            ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
            ("r[1-2]c[1-2]n[1-2]", "r1c1n1 r1c1n2 r2c1n1 r2c1n2 r1c2n1 r1c2n2 r2c2n1 r2c2n2"),
            ("[1-2] 10.0.0.[1-2] a", "1 2 10.0.0.1 10.0.0.2 a"),
            ("n[1-2]-ib", "n1-ib n2-ib"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["", " ,", "n[3-1]", "n[a-c]", "n[1-5:2]", "n[]", "n[1-2", "n]", "n[[1]]"] {
            assert_eq!(expand(list).unwrap_err().kind, Kind::Invalid, "{list}");
        }
        assert_eq!(expand("n[1-131072]").unwrap()[MOST_HOSTS - 1], "n131072");
        for list in ["n[0-131072]", "n[0-18446744073709551615]", "a[1-999]b[1-999]"] {
            assert_eq!(expand(list).unwrap_err().kind, Kind::Limit, "{list}");
        }
    }

    #[test]
    fn task_counts_repeat() {
        assert_eq!(task_counts("4(x2),1").unwrap(), [4, 4, 1]);
        assert_eq!(task_counts("3,1").unwrap(), [3, 1]);
        for text in ["", "4(x0)", "4(x2", "-1", "4,,1", "+4"] {
            assert_eq!(task_counts(text).unwrap_err().kind, Kind::Invalid, "{text}");
        }
        assert_eq!(task_counts("1(x99999999999)").unwrap_err().kind, Kind::Limit);
    }

    proptest! {
        #[test]
        fn any_text_is_refused_or_has_a_first_host(list in r"[n0-3\[\], é-]{0,12}") {
            prop_assert!(expand(&list).ok().is_none_or(|hosts| !hosts.is_empty()));
        }
    }
}
