//! The holder's own thread. It keeps all state, and leaves whatever can block to others.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::events::{Home, Inbox, Input, Setup};
use super::place::Place;
use super::series::{Reply, Series};
use super::status::Status;
use super::transfer;
use crate::checkpoint::questions::{
    Answer, COMMIT, Question, Request, SERVICE, SILENCE, Transfer, decode, encode,
};
use crate::checkpoint::save::{Key, Part, Save};
use crate::error::Doing;
use crate::net::{Acceptor, Address, Arrival, Caller, Terms, local, stream, tcp};
use crate::sys::sync::Mutex;
use crate::{Deadline, Kind, Result, bail, sys};

const MOST_SERIES: usize = 64;
/// Further callers are told to come again.
const MOST_TRANSFERS: usize = 32;

/// A question that has no answer yet.
struct Call {
    caller: Box<Caller>,
    question: Question,
    series: u64,
    until: Deadline,
}

/// From a begin to its commit, or to the end of its connection.
struct Draft {
    socket: OwnedFd,
    part: Part,
    memory: Arc<File>,
}

/// A transfer, for a thread of its own.
type Work = Box<dyn FnOnce(&Caller) -> Result<()> + Send>;

#[derive(Clone, Copy)]
enum Port {
    ForRanks,
    ForNodes,
}

pub struct Server {
    setup: Arc<Setup>,
    inbox: Inbox,
    acceptor: Acceptor<Port>,
    /// Each stays open, since a restored checkpoint may be read after a rejoin.
    addresses: HashMap<IpAddr, String>,
    place: Option<Arc<Place>>,
    series: BTreeMap<u64, Series>,
    calls: Vec<Call>,
    /// By series and local rank.
    drafts: BTreeMap<(u64, u32), Draft>,
    /// Each transfer's thread has a clone.
    transfers: Arc<()>,
    last_number: u64,
    status: Arc<Mutex<Vec<Status>>>,
}

fn terms(setup: &Setup, handshake_time: Duration, most_pending: usize) -> Terms {
    Terms {
        service: &SERVICE,
        token: setup.token.clone(),
        // A path, with each byte as a number.
        largest_message: 32 << 10,
        most_pending,
        handshake_time,
        failure: "accepting a call about a checkpoint".to_owned(),
    }
}

impl Server {
    pub fn new(
        setup: Setup,
        listener: UnixListener,
        inbox: Inbox,
        status: Arc<Mutex<Vec<Status>>>,
    ) -> Result<Self> {
        let mut acceptor = Acceptor::new()?;
        // A rank may be suspended in the middle of its handshake.
        let terms = terms(&setup, Duration::from_secs(30 * 24 * 3600), 8192);
        acceptor.add(listener, terms, Port::ForRanks)?;
        let (addresses, place, series, calls, drafts, transfers) = Default::default();
        let setup = Arc::new(setup);
        Ok(Self {
            setup,
            inbox,
            acceptor,
            addresses,
            place,
            series,
            calls,
            drafts,
            transfers,
            last_number: 0,
            status,
        })
    }

    pub fn run(mut self) -> Result<()> {
        loop {
            self.wait()?;
            // A commit that was made before a call, a rejoin or the job's end must count before it.
            let (arrivals, inputs) = (self.acceptor.advance(), self.inbox.take());
            self.take_commits();
            for input in inputs {
                if !self.handle(input) {
                    return Ok(());
                }
            }
            // Before any call, whose news for the leader would otherwise be lost.
            self.make_links();
            for (port, arrival) in arrivals {
                match arrival {
                    Arrival::Caller(caller, greeting) => self.greet(port, caller, greeting),
                    Arrival::Failure(why) => (self.setup.warn)(&why.message),
                }
            }
            self.answer_calls();
            let is_awaited = |number| self.calls.iter().any(|call| call.series == number);
            let status = self.series.iter().map(|(number, it)| Status::of(it, is_awaited(*number)));
            *self.status.lock() = status.collect();
        }
    }

    fn wait(&self) -> Result<()> {
        let drafts = self.drafts.values().map(|draft| draft.socket.as_fd());
        let all = [self.acceptor.as_fd(), self.inbox.as_fd()].into_iter().chain(drafts);
        let mut all: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timed = self.calls.iter().filter(|call| !self.series[&call.series].round.has_asked_why);
        let until = timed.map(|call| call.until).fold(self.acceptor.next_timer(), Deadline::min);
        sys::fd::poll(&mut all, until).doing("waiting for the ranks").map(drop)
    }

    fn take_commits(&mut self) {
        self.drafts.retain(|(series, _), Draft { socket, part, memory }| {
            let mut byte = [0];
            match (stream::recv(&*socket, &mut byte), self.series.get_mut(series)) {
                (Err(cause), _) => return cause.kind() == ErrorKind::WouldBlock,
                (Ok(_), Some(series)) if byte == COMMIT => series.commit(*part, memory.clone()),
                _ => {}
            }
            false
        });
    }

    /// False at the end.
    fn handle(&mut self, input: Input) -> bool {
        match input {
            Input::Enter(place) => {
                let place = self.place.insert(Arc::new(place));
                self.drafts.clear();
                self.series.values_mut().for_each(|series| series.enter(place.clone()));
            }
            Input::WriteLast { key, is_newest_likely_whole, done } => {
                let is_meant = |it: &&mut Series| key.as_ref().is_none_or(|key| *key == it.key);
                for series in self.series.values_mut().filter(is_meant) {
                    series.write_last(is_newest_likely_whole, done.clone());
                }
            }
            Input::Event(series, event) => {
                if let Some(series) = self.series.get_mut(&series) {
                    series.handle(event);
                }
            }
            Input::Quit => return false,
        }
        true
    }

    fn greet(&mut self, port: Port, caller: Box<Caller>, greeting: Result<Vec<u8>>) {
        match port {
            Port::ForRanks => match greeting.and_then(|it| self.take_question(&it)) {
                Ok((series, question)) => {
                    let until =
                        Deadline::after(Duration::from_millis(question.wait_ms.unwrap_or(0)));
                    self.calls.push(Call { caller, question, series, until });
                }
                Err(why) => caller.refuse(&why),
            },
            Port::ForNodes => match greeting.and_then(|it| self.prepare_transfer(decode(&it)?)) {
                Ok(transfer) => {
                    drop(self.inbox.spawn("pcoord-copy", move || drop(transfer(&caller))))
                }
                Err(why) => caller.refuse(&why),
            },
        }
    }

    fn find(&self, key: &Key) -> Option<(u64, &Series)> {
        self.series.iter().find(|(_, it)| it.key == *key).map(|(number, it)| (*number, it))
    }

    fn take_question(&mut self, greeting: &[u8]) -> Result<(u64, Question)> {
        let question: Question = decode(greeting)?;
        let number = match (self.find(&question.key), &self.place, question.request) {
            (Some((number, _)), ..) => number,
            _ if self.series.len() >= MOST_SERIES => {
                bail!(Limit, "the job has opened {MOST_SERIES} checkpoints, which is the limit")
            }
            (None, Some(place), Request::Open { .. }) => {
                question.key.check()?;
                self.last_number += 1;
                let (setup, inbox, series) =
                    (self.setup.clone(), self.inbox.clone(), self.last_number);
                let home = Home { setup, inbox, series };
                self.series
                    .insert(series, Series::open(question.key.clone(), place.clone(), home)?);
                series
            }
            _ => bail!(Invalid, "it is not open on this node"),
        };
        self.make_links();
        if let Request::Begin { .. } = question.request {
            let is_earlier = |it: &Call| {
                (it.series, it.question.local_rank) == (number, question.local_rank)
                    && matches!(it.question.request, Request::Begin { .. })
            };
            self.calls.retain(|call| !is_earlier(call));
            self.drafts.remove(&(number, question.local_rank));
        }
        self.series.entry(number).and_modify(|series| series.note(&question));
        Ok((number, question))
    }

    fn prepare_transfer(&self, transfer: Transfer) -> Result<Work> {
        let (Transfer::Copy { key, .. } | Transfer::Fetch { key, .. }) = &transfer;
        let series = self.find(key).map(|(_, series)| series);
        let Some((series, link)) = series.and_then(|it| Some((it, it.round.link.as_ref()?))) else {
            bail!(Unreachable, "it is not open on that node");
        };
        let (ended, counted) = (link.ended(), self.transfers.clone());
        if Arc::strong_count(&counted) > MOST_TRANSFERS {
            bail!(Cancelled, "it is busy with other transfers");
        }
        Ok(match transfer {
            Transfer::Copy { generation, .. }
                if generation != series.place.generation || self.setup.is_in_a_rank =>
            {
                bail!(Refused, "that node takes no copy from generation {generation}")
            }
            Transfer::Copy { part, .. } if series.is_early(part.save.id) => {
                bail!(Cancelled, "it has not heard that the save before is complete")
            }
            Transfer::Copy { generation, part, .. } => {
                let (home, old_copies) = (series.home.clone(), series.old_copies.clone());
                Box::new(move |caller| {
                    let _counted = counted;
                    old_copies.lock().clear();
                    transfer::receive(caller, generation, part, &home, &ended)
                })
            }
            Transfer::Fetch { id, rank, offset, len, .. } => {
                let ((size, memory), home) = (series.part(id, rank)?, series.home.clone());
                let end = offset.checked_add(len).filter(|end| *end <= size);
                let end =
                    end.ok_or_else(|| Kind::Invalid.error("the range is outside the part"))?;
                Box::new(move |caller| {
                    let _counted = counted;
                    transfer::serve(caller, memory, offset..end, &home, &ended)
                })
            }
        })
    }

    fn make_links(&mut self) {
        if self.series.values().any(Series::needs_link) {
            let address = self.listen();
            let new = self.series.values_mut().filter(|series| series.needs_link());
            new.for_each(|series| series.link(address.clone()));
        }
    }

    /// Returns the address for other nodes.
    fn listen(&mut self) -> Result<String> {
        let Some(find_ip) = self.place.as_ref().and_then(|place| place.find_ip.as_ref()) else {
            return Ok(String::new());
        };
        let ip = find_ip()?;
        if !self.addresses.contains_key(&ip) {
            let listener = tcp::listen(&Address::from(SocketAddr::new(ip, 0)))?;
            let port = listener.local_addr().doing("reading an address")?.port();
            self.acceptor.add(listener, terms(&self.setup, SILENCE, 256), Port::ForNodes)?;
            self.addresses.insert(ip, SocketAddr::new(ip, port).to_string());
        }
        Ok(self.addresses[&ip].clone())
    }

    fn answer_calls(&mut self) {
        for call in std::mem::take(&mut self.calls) {
            let unanswered = self.answer(call);
            self.calls.extend(unanswered);
        }
        self.series.values_mut().for_each(|series| series.round.reasons = None);
        // So that it can be opened again, once the cause is mended.
        self.series.retain(|_, series| !matches!(series.opened, Some(Err(_))));
    }

    /// Gives the call back if it must wait.
    fn answer(&mut self, call: Call) -> Option<Call> {
        let Call { caller, question, series: number, until } = &call;
        let series = self.series.get_mut(number)?;
        let (answer, file) =
            match series.answer(question).inspect_err(|why| caller.refuse(why)).ok()? {
                Reply::Now(answer, file) => (answer, file),
                Reply::Later(_) if question.wait_ms.is_none() => {
                    (Answer::Waiting(Default::default()), None)
                }
                Reply::Later(_) if !until.expired() => return Some(call),
                Reply::Later(obstacle) => {
                    self.last_number += 1;
                    let queue = format!("why/{}/{}", series.place.holder, self.last_number);
                    let Some(reason) = series.explain(obstacle, queue) else { return Some(call) };
                    series.round.last_reason = Some(reason.text.clone());
                    (Answer::Waiting(reason), None)
                }
            };
        caller.welcome(&encode(&answer)).ok()?;
        let memory = file?;
        local::send_with_fds(&caller.socket, &[0], &[memory.as_fd()]).ok()?;
        if let (Answer::Buffer { id, .. }, Request::Begin { step, len, .. }) =
            (answer, question.request)
        {
            let save = Save { id, step, world_size: series.place.world_size };
            let (part, place) =
                (Part { save, rank: question.rank, len }, (*number, question.local_rank));
            self.drafts.insert(place, Draft { socket: call.caller.socket, part, memory });
        }
        None
    }
}
