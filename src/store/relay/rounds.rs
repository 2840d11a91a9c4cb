//! Holds a node's arrivals in a round until all its ranks have come, so that they travel together.
//!
//! Only the server decides a round. So whatever goes wrong with the count here costs a short delay
//! or a packet more, and never a result.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;

use crate::net::Nonce;
use crate::net::codec::Reader;
use crate::store::reduce::{Partial, Reduction};
use crate::store::request::{Collective, Request, WHOLE_JOB};
use crate::store::wire::native::LENGTH_LEN;
use crate::store::wire::native::requests::Message;
use crate::store::wire::streams::{Arrival, Stream};
use crate::sys::clock::Instant;

/// Until then another node's timeout, or a status, counts a held rank as absent.
const LONGEST_HOLD: Duration = Duration::from_millis(100);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoundName {
    pub job: u32,
    pub group: u32,
    pub name: Bytes,
}

/// What is to go to the server.
pub enum Released {
    Bytes(Stream, Bytes),
    Challenge(Stream, Nonce),
    /// At a round of the whole job, and all countable.
    Arrivals(Bytes, Collective, Vec<Arrival>),
}

struct Held {
    stream: Stream,
    id: u32,
    collective: Collective,
    data: Bytes,
    timeout: Option<Duration>,
    since: Instant,
}

#[derive(Default)]
struct Round {
    /// The arrivals that have no reply yet, held or not, with their arrays if those are combined.
    present: BTreeMap<Stream, Option<Bytes>>,
    reduction: Option<Reduction>,
    held: Vec<Held>,
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Rounds {
    node: u32,
    /// Numbers the partial results, since one may overtake another on the way.
    serial: u64,
    /// How many of this node's ranks are in the job, and which streams are in each subgroup.
    ranks: usize,
    subgroups: BTreeMap<(u32, u32), BTreeSet<Stream>>,
    rounds: BTreeMap<RoundName, Round>,
    /// By stream and request id.
    arrivals: BTreeMap<(Stream, u32), RoundName>,
    timers: BTreeSet<(Instant, RoundName)>,
    /// In order.
    pub released: Vec<Released>,
}

impl Held {
    /// `None` for the mere beginning of a frame, or one that the server will refuse.
    fn read(stream: Stream, frame: &Bytes, since: Instant) -> Option<Self> {
        let mut fields = Reader(&frame[LENGTH_LEN..]);
        let id = fields.u32().ok()?;
        let Message::Call(Request::Arrive { collective, data, .. }, timeout) =
            Message::decode(&mut fields).ok()?
        else {
            return None;
        };
        let is_sound = match collective {
            Collective::Barrier | Collective::Vote(_) => data.is_empty(),
            Collective::Allreduce(it) => it.check().is_ok() && data.len() == it.array_len(),
            _ => true,
        };
        is_sound.then(|| Self {
            stream,
            id,
            collective,
            data: frame.slice_ref(data),
            timeout,
            since,
        })
    }
}

impl Round {
    /// Of all that are present, and not only those held. The server counts a node's latest, so one
    /// rank may withdraw and come again while the others stay.
    fn partial(&self, reduction: Reduction) -> Bytes {
        let mut arrays = self.present.values().flatten();
        let partial = Partial::new(reduction)
            .and_then(|none| arrays.try_fold(none, |it, array| it.with_raw(array)));
        partial.map(|partial| partial.encode().into()).unwrap_or_default()
    }
}

impl Rounds {
    pub fn new(node: u32, ranks: u32) -> Self {
        Self { node, ranks: ranks as usize, ..Self::default() }
    }

    pub fn pass(&mut self, stream: Stream, bytes: Bytes) {
        self.released.push(Released::Bytes(stream, bytes));
    }

    /// `frame` may be only the beginning of a large one, which is not held.
    pub fn arrive(
        &mut self,
        stream: Stream,
        id: u32,
        name: RoundName,
        frame: Bytes,
        is_whole: bool,
        now: Instant,
    ) {
        self.release_for(stream);
        let is_repeat = self.arrivals.contains_key(&(stream, id))
            || self.rounds.get(&name).is_some_and(|round| round.present.contains_key(&stream));
        if is_repeat {
            return self.pass(stream, frame);
        }
        self.arrivals.insert((stream, id), name.clone());
        let round = self.rounds.entry(name.clone()).or_default();
        round.present.insert(stream, None);
        if let Some(mut held) = is_whole.then(|| Held::read(stream, &frame, now)).flatten() {
            if let Collective::Allreduce(reduction) = held.collective
                && *round.reduction.get_or_insert(reduction) == reduction
            {
                round.present.insert(stream, Some(std::mem::take(&mut held.data)));
            }
            let due = now + held.timeout.map_or(LONGEST_HOLD, |it| LONGEST_HOLD.min(it / 4));
            if round.due.is_none_or(|earlier| due < earlier) {
                round.due.replace(due).map(|old| self.timers.remove(&(old, name.clone())));
                self.timers.insert((due, name.clone()));
            }
            round.held.push(held);
        } else {
            self.released.push(Released::Bytes(stream, frame));
        }
        let expected = match name.group {
            WHOLE_JOB => self.ranks,
            group => self.subgroups.get(&(name.job, group)).map_or(0, BTreeSet::len),
        };
        if round.present.len() >= expected {
            self.release(&name);
        }
    }

    fn release(&mut self, key @ RoundName { group, name, .. }: &RoundName) {
        let Some(round) = self.rounds.get_mut(key).filter(|it| !it.held.is_empty()) else { return };
        round.due.take().map(|due| self.timers.remove(&(due, key.clone())));
        let (mut held, now) = (std::mem::take(&mut round.held), Instant::now());
        for Held { timeout, since, .. } in &mut held {
            *timeout = timeout.map(|timeout| timeout.saturating_sub(now - *since));
        }
        let first = held[0].collective;
        if *group == WHOLE_JOB
            && first.is_countable()
            && held.iter().all(|it| it.collective == first)
        {
            let arrivals = held.iter().map(|&Held { stream, id, timeout, .. }| Arrival {
                stream,
                id,
                timeout,
            });
            return self.released.push(Released::Arrivals(name.clone(), first, arrivals.collect()));
        }
        if let Some(reduction) = round.reduction {
            self.serial += 1;
            let mut partial = Some(round.partial(reduction));
            for part in held.iter_mut().filter(|it| round.present[&it.stream].is_some()) {
                part.collective =
                    Collective::AllreducePart { reduction, source: self.node, serial: self.serial };
                part.data = partial.take().unwrap_or_default();
            }
        }
        for Held { stream, id, collective, data, timeout, .. } in held {
            let request = Request::Arrive { group: *group, name, collective, data: &data };
            self.pass(stream, Message::Call(request, timeout).encode(id).into());
        }
    }

    fn arrivals_of(&self, stream: Stream) -> Vec<(u32, RoundName)> {
        let own = self.arrivals.range((stream, 0)..=(stream, u32::MAX));
        own.map(|(&(_, id), name)| (id, name.clone())).collect()
    }

    /// Comes before the stream's next request, which must not overtake its arrival.
    pub fn release_for(&mut self, stream: Stream) {
        if self.timers.is_empty() {
            return;
        }
        for (_, name) in self.arrivals_of(stream) {
            if self.rounds[&name].held.iter().any(|held| held.stream == stream) {
                self.release(&name);
            }
        }
    }

    pub fn answered(&mut self, stream: Stream, id: u32) {
        let Some(name) = self.arrivals.get(&(stream, id)).cloned() else { return };
        // Only a client that uses an id twice gets a reply while it is held.
        self.release_for(stream);
        self.arrivals.remove(&(stream, id));
        let round = self.rounds.get_mut(&name).expect("an arrival has its round");
        round.present.remove(&stream);
        if round.present.is_empty() {
            self.rounds.remove(&name);
        }
    }

    pub fn join_subgroup(&mut self, stream: Stream, job: u32, group: u32) {
        self.subgroups.entry((job, group)).or_default().insert(stream);
    }

    /// All its rounds fail from now on, so none is worth holding.
    pub fn end_subgroup(&mut self, job: u32, group: u32) {
        self.subgroups.remove(&(job, group));
    }

    /// The same for the whole job.
    pub fn stop_holding(&mut self) {
        self.ranks = 0;
        self.subgroups.clear();
        while let Some((_, name)) = self.timers.first().cloned() {
            self.release(&name);
        }
    }

    pub fn forget(&mut self, stream: Stream) {
        self.arrivals_of(stream).into_iter().for_each(|(id, _)| self.answered(stream, id));
        self.subgroups.retain(|_, streams| !streams.contains(&stream));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn advance(&mut self, now: Instant) {
        while let Some((_, name)) = self.timers.first().filter(|(due, _)| *due <= now).cloned() {
            self.release(&name);
        }
    }
}
