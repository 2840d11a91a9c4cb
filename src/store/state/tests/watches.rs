//! Watches and their backlogs.

use super::*;
use crate::store::change::{Change, ChangeKind};
use crate::store::limits::MAX_WATCHES;

impl Rig {
    fn watch(&mut self, client: ClientId, watch: u64, prefix: &[u8]) {
        assert_eq!(self.call(client, &Request::Watch { watch, prefix }), Some(Ok(Reply::Done)));
    }

    /// All that a watch has yet to fetch.
    fn changes(&mut self, client: ClientId, watch: u64) -> Vec<Change> {
        let mut all = Vec::new();
        while let Some(outcome) = self.call(client, &Request::Changes { watch }) {
            let Ok(Reply::Changes(batch)) = outcome else { panic!("{outcome:?}") };
            all.extend(batch);
        }
        self.state.cancel(client, 1);
        self.answers();
        all
    }
}

#[test]
fn a_change_reaches_exactly_the_watches_on_its_prefixes() {
    let mut rig = Rig::new(0, Settings::default());
    let client = rig.launcher;
    let prefixes = ["", "\0", "a", "aa", "aab", "ab", "aba", "abb", "b", "ba"];
    let keys = ["", "\0a", "a", "aab", "aac", "abab", "abc", "ac", "b", "bb", "c"];
    (0..).zip(prefixes).for_each(|(watch, prefix)| rig.watch(client, watch, prefix.as_bytes()));
    for key in keys {
        rig.call(client, &Request::Set { key: key.as_bytes(), value: b"" });
    }
    for (watch, prefix) in (0..).zip(prefixes) {
        let is_under = |key: &&str| key.starts_with(prefix) && (prefix, *key) != ("", "\0a");
        let seen = Vec::from_iter(rig.changes(client, watch).into_iter().map(|change| change.key));
        assert_eq!(seen, Vec::from_iter(keys.into_iter().filter(is_under)), "under {prefix:?}");
    }
}

#[test]
fn a_watch_misses_nothing_unless_it_says_so_and_leaves_no_memory_behind() {
    let limits = Limits { max_memory: 64 << 10, ..Limits::default() };
    let mut rig = Rig::new(1, Settings { limits, ..Settings::default() });
    let (client, mut random) = (rig.join(0), fastrand::Rng::with_seed(7));
    // By watch, the total that it must hear of next.
    let (mut expected, mut total, mut gaps, mut heard) = ([None; 4], 0, 0, 0);
    rig.call(client, &Request::Add { key: b"n", amount: 0 });
    for _ in 0..20_000 {
        let watch = random.u64(..4);
        match (random.u8(..20), &mut expected[watch as usize]) {
            (0, next @ Some(_)) => {
                rig.call(client, &Request::Unwatch { watch });
                *next = None;
            }
            (1, _) => {
                let room = limits.max_memory - rig.state.memory.used;
                let value = &vec![0; room.saturating_sub(random.usize(..1000))];
                rig.call(client, &Request::Set { key: b"ballast", value });
            }
            (2..8, next @ None) => {
                let prefix = &b"n"[..watch as usize % 2];
                let started = rig.call(client, &Request::Watch { watch, prefix }).unwrap();
                *next = started.ok().map(|_| total + 1);
            }
            (2..8, Some(next)) => {
                for change in rig.changes(client, watch) {
                    if change.kind == ChangeKind::Missed {
                        (*next, gaps) = (total + 1, gaps + 1);
                    } else if change.key == "n" {
                        assert_eq!(change.value, next.to_string());
                        (*next, heard) = (*next + 1, heard + 1);
                    }
                }
                assert_eq!(*next, total + 1);
            }
            _ => {
                let added = rig.call(client, &Request::Add { key: b"n", amount: 1 }).unwrap();
                total += i64::from(added.is_ok());
            }
        }
        assert!(rig.state.memory.used <= limits.max_memory);
    }
    assert!(gaps > 100 && heard > 1000, "{gaps} gaps, and {heard} changes");
    rig.call(client, &Request::DeletePrefix { prefix: b"" });
    rig.state.disconnect(client, rig.now);
    assert_eq!((rig.state.memory.used, rig.state.jobs[0].feeds.len()), (0, 0));
}

#[test]
fn watches_share_one_backlog_and_are_bounded_in_number() {
    let mut rig = Rig::new(0, Settings::default());
    let (client, most, value) = (rig.launcher, MAX_WATCHES as u64, &[0; 100_000]);
    (0..most).for_each(|watch| rig.watch(client, watch, b"k"));
    assert_eq!(rig.refused(client, &Request::Watch { watch: most, prefix: b"" }).kind, Kind::Limit);
    assert_eq!(rig.refused(client, &Request::Watch { watch: 0, prefix: b"" }).kind, Kind::Invalid);
    assert_eq!(rig.refused(client, &Request::Changes { watch: most }).kind, Kind::Invalid);
    let idle = rig.state.memory.used;
    rig.call(client, &Request::Set { key: b"k", value });
    assert_eq!((rig.state.memory.used - idle) / value.len(), 2);
    (0..most).for_each(|watch| assert_eq!(rig.changes(client, watch).len(), 1));
    assert_eq!((rig.state.memory.used - idle) / value.len(), 1);

    rig.park(client, &Request::Changes { watch: 0 });
    rig.call(client, &Request::Unwatch { watch: 0 });
    assert!(matches!(&rig.answers()[..], [(_, Err(error))] if error.kind == Kind::Closed));
}

#[test]
fn by_default_a_backlog_has_32_mib() {
    let mut rig = Rig::new(0, Settings::default());
    let (client, value) = (rig.launcher, &vec![0; (1 << 20) - 128 - 1]);
    rig.watch(client, 0, b"k");
    for (writes, kept) in [(32, 32), (33, 1)] {
        (0..writes).for_each(|_| _ = rig.call(client, &Request::Set { key: b"k", value }));
        let changes = rig.changes(client, 0);
        assert_eq!((changes.len(), changes[0] == Change::MISSED), (kept, writes > kept));
    }
}

#[test]
fn no_request_fails_for_memory_that_a_backlog_holds() {
    const MEMORY: usize = 1 << 20;
    let (key, value) = (&b"k"[..], &vec![0; MEMORY * 6 / 10][..]);
    let gather = Collective::Allgather { len: value.len() as _ };
    for request in [
        Request::Set { key, value },
        Request::MultiSet { pairs: vec![(key, value)] },
        Request::Append { key, value },
        Request::CompareSet { key, expected: Some(b""), desired: value },
        Request::QueuePush { name: key, value, front: false },
        Request::Arrive { group: WHOLE_JOB, name: key, collective: gather, data: value },
    ] {
        let limits = Limits { max_memory: MEMORY, ..Limits::default() };
        let mut rig = Rig::new(2, Settings { limits, ..Settings::default() });
        let (watcher, writer) = (rig.launcher, rig.join(0));
        rig.watch(watcher, 0, b"w");
        rig.call(writer, &Request::Set { key, value: b"" });
        rig.call(writer, &Request::Set { key: b"w", value: &value[..MEMORY * 3 / 10] });
        assert_eq!(rig.call(writer, &request).and_then(Result::err), None);
        assert_eq!(rig.changes(watcher, 0), [Change::MISSED]);
    }
}
