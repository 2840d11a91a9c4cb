//! Holds the state machine to a simple model under random operations, timeouts and disconnects.
//!
//! The model has no indexes, timers or wake-ups. After each step it looks at every wait afresh.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Action, ClientId, Settings, State};
use crate::Kind;
use crate::store::describe::ranks_text;
use crate::store::request::{Claim, Collective, Reply, Request, WHOLE_JOB};
use crate::store::wire::native::replies;
use crate::sys::clock::Instant;

const RANKS: usize = 3;
/// The ranks, and one client with none.
const SLOTS: usize = RANKS + 1;
const KEYS: [&[u8]; 4] = [b"a", b"ab", b"b", b""];
const VALUES: [&[u8]; 4] = [b"", b"1", b"-7", b"text"];

type Outcome = Result<Reply, Kind>;

#[derive(Clone, Debug)]
enum Step {
    Connect(usize),
    Leave(usize),
    Crash(usize),
    Pass(u64),
    /// Cancels the slot's oldest wait.
    Cancel(usize),
    Call(usize, Request<'static>, Option<u64>),
    /// Every rank makes this call, so that rounds often complete.
    Meet(&'static [u8], Collective, Option<u64>),
}

fn arrival(slot: usize, name: &'static [u8], collective: Collective) -> Request<'static> {
    let data: &[u8] = match collective {
        Collective::Broadcast { root, .. } if root as usize != slot => b"",
        Collective::Barrier => b"",
        _ => &b"wxyz"[slot..=slot],
    };
    Request::Arrive { group: WHOLE_JOB, name, collective, data }
}

fn any_step() -> impl Strategy<Value = Step> {
    let key = || prop::sample::select(&KEYS[..]);
    let value = || prop::sample::select(&VALUES[..]);
    let keys = || prop::collection::vec(key(), 0..4);
    let timeout = || prop::option::weighted(0.8, 0..30u64);
    let name = || prop::sample::select(&KEYS[..2]);
    let collective = || {
        prop_oneof![
            3 => Just(Collective::Barrier),
            1 => (0..2u32).prop_map(|root| Collective::Broadcast { root, len: 1 }),
            1 => Just(Collective::Allgather { len: 1 }),
        ]
    };
    let request = prop_oneof![
        (key(), value()).prop_map(|(key, value)| Request::Set { key, value }),
        key().prop_map(|key| Request::Get { key }),
        keys().prop_map(|keys| Request::MultiGet { keys }),
        prop::collection::vec((key(), value()), 0..3).prop_map(|pairs| Request::MultiSet { pairs }),
        keys().prop_map(|keys| Request::Wait { keys }),
        (key(), prop_oneof![-2..3i64, Just(i64::MAX)])
            .prop_map(|(key, amount)| Request::Add { key, amount }),
        (key(), value()).prop_map(|(key, value)| Request::Append { key, value }),
        (key(), prop::option::of(value()), value())
            .prop_map(|(key, expected, desired)| Request::CompareSet { key, expected, desired }),
        key().prop_map(|key| Request::Delete { key }),
        key().prop_map(|prefix| Request::List { prefix }),
        key().prop_map(|prefix| Request::DeletePrefix { prefix }),
        (name(), value(), any::<bool>()).prop_map(|(name, value, front)| Request::QueuePush {
            name,
            value,
            front
        }),
        name().prop_map(|name| Request::QueuePop { name }),
        name().prop_map(|name| Request::QueueLen { name }),
    ];
    prop_oneof![
        8 => (0..SLOTS).prop_map(Step::Connect),
        1 => (0..SLOTS).prop_map(Step::Leave),
        1 => (0..SLOTS).prop_map(Step::Crash),
        4 => (0..20u64).prop_map(Step::Pass),
        1 => (0..SLOTS).prop_map(Step::Cancel),
        20 => (0..SLOTS, request, timeout()).prop_map(|(slot, call, ms)| Step::Call(slot, call, ms)),
        8 => (0..SLOTS, name(), collective(), timeout())
            .prop_map(|(slot, name, kind, ms)| Step::Call(slot, arrival(slot, name, kind), ms)),
        2 => (name(), collective(), timeout()).prop_map(|(name, kind, ms)| Step::Meet(name, kind, ms)),
    ]
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Standing {
    #[default]
    Absent,
    Connected,
    Left,
    Lost,
}

struct Wait {
    id: u32,
    slot: usize,
    /// A `Wait` loses each key as it is seen.
    request: Request<'static>,
    due: Option<u64>,
}

#[derive(Default)]
struct Model {
    restart_ranks: bool,
    now: u64,
    slots: [Standing; SLOTS],
    values: BTreeMap<&'static [u8], Bytes>,
    queues: BTreeMap<&'static [u8], VecDeque<Bytes>>,
    waits: Vec<Wait>,
    /// The ranks that have entered each open round, whether or not they are still in it.
    came: BTreeMap<&'static [u8], BTreeSet<usize>>,
    answers: BTreeMap<u32, Outcome>,
    /// What a call's error must say.
    phrases: BTreeMap<u32, String>,
}

fn round_of(request: &Request<'static>) -> Option<(&'static [u8], Collective, &'static [u8])> {
    match *request {
        Request::Arrive { name, collective, data, .. } => Some((name, collective, data)),
        _ => None,
    }
}

impl Model {
    fn any_rank(&self, standing: Standing) -> bool {
        self.slots[..RANKS].contains(&standing)
    }

    fn in_round(&self, name: &[u8]) -> BTreeMap<usize, &Wait> {
        let inside = |wait: &&Wait| round_of(&wait.request).is_some_and(|round| round.0 == name);
        self.waits.iter().filter(inside).map(|wait| (wait.slot, wait)).collect()
    }

    /// Whether the claim is accepted.
    fn connect(&mut self, slot: usize) -> bool {
        let before = self.slots[slot];
        let over = slot < RANKS && !self.any_rank(Standing::Connected);
        if over && (before == Standing::Left || (before == Standing::Lost && !self.restart_ranks)) {
            self.slots[..RANKS].fill(Standing::Absent);
        }
        self.slots[slot] = Standing::Connected;
        before != Standing::Connected
    }

    fn go(&mut self, slot: usize, how: Standing) {
        self.slots[slot] = how;
        self.waits.retain(|wait| wait.slot != slot);
        let finished =
            !self.any_rank(Standing::Absent) && !self.slots.contains(&Standing::Connected);
        if finished && self.values.is_empty() && self.queues.values().all(VecDeque::is_empty) {
            self.slots.fill(Standing::Absent);
        }
    }

    fn call(&mut self, id: u32, slot: usize, request: &Request<'static>, timeout: Option<u64>) {
        let repeated =
            round_of(request).is_some_and(|(name, ..)| self.in_round(name).contains_key(&slot));
        if repeated || (round_of(request).is_some() && slot == RANKS) {
            self.answers.insert(id, Err(Kind::Invalid));
        } else if request.waits() {
            if let Some((name, ..)) = round_of(request) {
                self.came.entry(name).or_default().insert(slot);
            }
            let due = timeout.map(|ms| self.now + ms);
            self.waits.push(Wait { id, slot, request: request.clone(), due });
        } else {
            let outcome = self.apply(request);
            self.answers.insert(id, outcome);
        }
    }

    fn apply(&mut self, request: &Request<'static>) -> Outcome {
        let values = &mut self.values;
        match *request {
            Request::Set { key, value } => _ = values.insert(key, value.into()),
            Request::MultiSet { ref pairs } => {
                values.extend(pairs.iter().map(|&(key, value)| (key, value.into())));
            }
            Request::MultiGet { ref keys } => {
                return Ok(Reply::Values(
                    keys.iter().map(|key| values.get(key).cloned()).collect(),
                ));
            }
            Request::Add { key, amount } => {
                let text = values.get(key).map_or("0".into(), |held| String::from_utf8_lossy(held));
                let held: i64 = text.parse().map_err(|_| Kind::Invalid)?;
                let total = held.checked_add(amount).ok_or(Kind::Limit)?;
                values.insert(key, total.to_string().into());
                return Ok(Reply::Number(total));
            }
            Request::Append { key, value } => {
                let held = values.entry(key).or_default();
                *held = [held, value].concat().into();
            }
            Request::CompareSet { key, expected, desired } => {
                let held = values.get(key).cloned();
                if held.as_deref() != expected {
                    return Ok(Reply::Swap { swapped: false, held });
                }
                values.insert(key, desired.into());
                return Ok(Reply::Swap { swapped: true, held: None });
            }
            Request::Delete { key } => {
                return Ok(Reply::Number(values.remove(key).is_some().into()));
            }
            Request::List { prefix } => {
                let keys = values.keys().filter(|key| key.starts_with(prefix));
                return Ok(Reply::Values(keys.map(|&key| Some(key.into())).collect()));
            }
            Request::DeletePrefix { prefix } => {
                let before = values.len();
                values.retain(|key, _| !key.starts_with(prefix));
                return Ok(Reply::Number((before - values.len()) as i64));
            }
            Request::QueuePush { name, value, front } => {
                let queue = self.queues.entry(name).or_default();
                queue.insert(if front { 0 } else { queue.len() }, value.into());
            }
            Request::QueueLen { name } => {
                return Ok(Reply::Number(self.queues.entry(name).or_default().len() as i64));
            }
            _ => unreachable!("not generated: {request:?}"),
        }
        Ok(Reply::Done)
    }

    fn round_outcome(&self, name: &[u8], slot: usize) -> Option<Outcome> {
        if self.any_rank(Standing::Lost) || self.any_rank(Standing::Left) {
            return Some(Err(Kind::PeerLost));
        }
        let all: Vec<_> =
            self.in_round(name).values().filter_map(|wait| round_of(&wait.request)).collect();
        let data = Bytes::from_iter(all.iter().flat_map(|(.., data)| data.iter().copied()));
        (all.len() == RANKS).then(|| match all[0].1 {
            first if all.iter().any(|(_, other, _)| *other != first) => Err(Kind::Invalid),
            Collective::Barrier => Ok(Reply::Done),
            Collective::Broadcast { root, .. } if root as usize == slot => Ok(Reply::Done),
            _ => Ok(Reply::Value(data)),
        })
    }

    fn wait_outcome(&mut self, index: usize) -> Option<Outcome> {
        let slot = self.waits[index].slot;
        let ready = match &mut self.waits[index].request {
            &mut Request::Arrive { name, .. } => return self.round_outcome(name, slot),
            Request::Get { key } => self.values.get(key).cloned().map(Reply::Value),
            Request::Wait { keys } => {
                keys.retain(|key| !self.values.contains_key(key));
                keys.is_empty().then_some(Reply::Done)
            }
            Request::QueuePop { name } => {
                self.queues.entry(name).or_default().pop_front().map(Reply::Value)
            }
            other => unreachable!("not generated: {other:?}"),
        };
        let doomed = slot < RANKS && self.any_rank(Standing::Lost) && !self.restart_ranks;
        ready.map(Ok).or(doomed.then_some(Err(Kind::PeerLost)))
    }

    fn time_out(&mut self, index: usize) {
        let id = self.waits[index].id;
        if let Some((name, ..)) = round_of(&self.waits[index].request) {
            let never = |slot: &usize| !self.came[name].contains(slot);
            let mut absent: Vec<usize> = (0..RANKS).filter(never).collect();
            if absent.is_empty() {
                absent =
                    (0..RANKS).filter(|slot| !self.in_round(name).contains_key(slot)).collect();
            }
            let absent = ranks_text(absent.into_iter().map(|slot| slot as u32));
            self.phrases.insert(id, format!("waiting for {absent} of {RANKS}"));
        }
        self.waits.remove(index);
        self.answers.insert(id, Err(Kind::Timeout));
    }

    fn review(&mut self) {
        for index in 0..self.waits.len() {
            if let Some(outcome) = self.wait_outcome(index) {
                self.answers.insert(self.waits[index].id, outcome);
            }
        }
        self.waits.retain(|wait| !self.answers.contains_key(&wait.id));
        let due =
            |(index, wait): (usize, &Wait), now| Some((wait.due.filter(|&due| due <= now)?, index));
        while let Some((_, index)) =
            self.waits.iter().enumerate().filter_map(|w| due(w, self.now)).min()
        {
            self.time_out(index);
        }
        let open: Vec<_> =
            self.waits.iter().filter_map(|wait| Some(round_of(&wait.request)?.0)).collect();
        self.came.retain(|name, _| open.contains(name));
    }
}

struct Trial {
    state: State,
    model: Model,
    start: Instant,
    clients: [Option<ClientId>; SLOTS],
    last_id: u32,
    answers: BTreeMap<u32, crate::Result<Reply>>,
}

impl Trial {
    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.model.now)
    }

    fn step(&mut self, step: &Step) {
        let now = self.now();
        match *step {
            Step::Connect(slot) => {
                let world_size = if slot < RANKS { RANKS as u32 } else { 0 };
                let claim = Claim { rank: slot as u32, world_size, ..Claim::default() };
                let client = self.state.connect(now);
                let admitted = self.state.admit(client, &claim, now).is_ok();
                let fresh = self.model.connect(slot);
                assert_eq!(admitted, fresh || slot == RANKS);
                if fresh {
                    self.clients[slot] = Some(client)
                } else {
                    self.state.disconnect(client, now)
                }
            }
            Step::Leave(slot) | Step::Crash(slot) => {
                let Some(client) = self.clients[slot].take() else { return };
                let orderly = matches!(step, Step::Leave(_));
                if orderly {
                    self.state.leave(client, now);
                }
                self.state.disconnect(client, now);
                self.model.go(slot, if orderly { Standing::Left } else { Standing::Lost });
            }
            Step::Pass(ms) => self.model.now += ms,
            Step::Cancel(slot) => {
                let oldest = self.model.waits.iter().position(|wait| wait.slot == slot);
                let (Some(client), Some(index)) = (self.clients[slot], oldest) else { return };
                self.state.cancel(client, self.model.waits[index].id);
                self.model.time_out(index);
            }
            Step::Call(slot, ref request, timeout) => {
                let Some(client) = self.clients[slot] else { return };
                self.last_id += 1;
                let id = self.last_id;
                let at_once = self
                    .state
                    .request(client, id, request, timeout.map(Duration::from_millis), now)
                    .map(replies::received);
                self.answers.extend(at_once.map(|outcome| (id, outcome)));
                self.model.call(id, slot, request, timeout);
            }
            Step::Meet(name, collective, timeout) => {
                for slot in 0..RANKS {
                    self.step(&Step::Call(slot, arrival(slot, name, collective), timeout));
                }
            }
        }
        self.compare();
    }

    fn compare(&mut self) {
        self.state.advance(self.now());
        self.model.review();
        while let Some(action) = self.state.next_action() {
            if let Action::Answer { id, outcome, .. } = action {
                assert!(self.answers.insert(id, outcome).is_none(), "call {id} was answered twice");
            }
        }
        let outcome = |(&id, outcome): (&u32, &crate::Result<Reply>)| {
            (id, outcome.clone().map_err(|e| e.kind))
        };
        let answers: BTreeMap<u32, Outcome> = self.answers.iter().map(outcome).collect();
        assert_eq!(answers, std::mem::take(&mut self.model.answers));
        for (id, phrase) in std::mem::take(&mut self.model.phrases) {
            let message = &self.answers[&id].as_ref().unwrap_err().message;
            assert!(message.contains(&phrase), "{message:?} lacks {phrase:?}");
        }
        self.answers.clear();
    }

    /// Once the data is deleted and everyone has gone, nothing may remain.
    fn finish(mut self) {
        self.step(&Step::Connect(RANKS));
        self.step(&Step::Call(RANKS, Request::DeletePrefix { prefix: b"" }, None));
        for (name, queue) in self.model.queues.clone() {
            queue
                .iter()
                .for_each(|_| self.step(&Step::Call(RANKS, Request::QueuePop { name }, None)));
        }
        (0..SLOTS).for_each(|slot| self.step(&Step::Crash(slot)));
        let State { memory, waiters, timers, clients, jobs, .. } = &self.state;
        assert_eq!((memory.used, waiters.len(), timers.len(), clients.len()), (0, 0, 0, 0));
        for (_, job) in jobs {
            assert!(
                job.waiting_on.is_empty() && job.rounds.is_empty() && job.member_waits.is_empty()
            );
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_state_machine_follows_the_model(
        restart_ranks: bool,
        steps in prop::collection::vec(any_step(), 0..150),
    ) {
        let mut trial = Trial {
            state: State::new(Settings { restart_ranks, ..Settings::default() }),
            model: Model { restart_ranks, ..Model::default() },
            start: Instant::now(),
            clients: [None; SLOTS],
            last_id: 0,
            answers: BTreeMap::new(),
        };
        steps.iter().for_each(|step| trial.step(step));
        trial.finish();
    }
}
