//! Each generation's store on its coordinator's node: the server's own state machine, with no relay before it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::trainer::Wake;
use crate::launcher::machines::coordinator::{StoreCommand, StoreEvent};
use crate::launcher::machines::generation::Ports;
use crate::launcher::simulator::network::{DOWN, Payload};
use crate::launcher::simulator::scenario::{Hit, SECOND};
use crate::launcher::simulator::world::{Step, World};
use crate::store::request::{Claim, Collective, REVOKED, Request, WHOLE_JOB};
use crate::store::state::{Action, ClientId, Settings, State};
use crate::store::{EventKind, Verdict};
use crate::sys::clock::Instant;

/// Longer than any outage that a node survives.
const CALL_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Clone, Debug)]
pub enum FromRank {
    Connect {
        rank: u32,
        world_size: u32,
    },
    Arrive(Collective),
    Abort(i32),
    /// Its heartbeats have stopped.
    Silent,
    Leave,
    Closed,
}

#[derive(Default)]
pub struct Store {
    /// `None` while none runs.
    pub generation: Option<u64>,
    state: State,
    /// By pid, with the link that each came by. The node's own ranks have none.
    clients: BTreeMap<i32, (ClientId, Option<usize>)>,
}

impl World {
    fn store_clock(&self) -> Instant {
        Instant::ORIGIN + self.now
    }

    /// As the launcher visits it.
    fn visit<T>(
        &mut self,
        node: usize,
        body: impl FnOnce(&mut State, ClientId, Instant) -> T,
    ) -> T {
        let (now, state) = (self.store_clock(), &mut self.hosts[node].store.state);
        let client = state.connect(now);
        state.admit(client, &Claim::default(), now).unwrap();
        let outcome = body(state, client, now);
        self.serve_store(node);
        self.hosts[node].store.state.disconnect(client, now);
        outcome
    }

    pub fn command_real_store(&mut self, node: usize, command: StoreCommand) {
        let event = match command {
            StoreCommand::Stop => {
                self.hosts[node].store = Store::default();
                self.lose_store(node);
                StoreEvent::Stopped
            }
            StoreCommand::Status if self.hosts[node].store.generation.is_none() => {
                StoreEvent::Status(None)
            }
            StoreCommand::Settle { .. } | StoreCommand::CallForRejoin
                if self.hosts[node].store.generation.is_none() =>
            {
                return;
            }
            StoreCommand::Start { generation, world_size, is_rejoin, .. } => {
                self.check_start_of(generation, world_size, is_rejoin);
                let state =
                    State::new(Settings { world_size, supervised: true, ..Settings::default() });
                self.coordinator = node;
                self.hosts[node].store =
                    Store { generation: Some(generation), state, clients: BTreeMap::new() };
                StoreEvent::Started(Ok(Ports::default()))
            }
            StoreCommand::Settle { rank, lost } => {
                self.trainers.record.has_member_succeeded |= lost.is_none();
                let request =
                    Request::Settle { rank, verdict: lost.map_or(Verdict::Left, Verdict::Lost) };
                return self.visit(node, |state, client, now| {
                    drop(state.request(client, 0, &request, None, now))
                });
            }
            StoreCommand::CallForRejoin => {
                return self.visit(node, |state, client, _| state.call_for_rejoin(client));
            }
            StoreCommand::Status => StoreEvent::Status(self.visit(node, State::status)),
            StoreCommand::Examine { .. } => StoreEvent::Told(BTreeMap::new()),
            StoreCommand::Replace { .. } => unreachable!("only --restart failed keeps the store"),
        };
        self.store_says(node, event);
    }

    pub fn store_hears(
        &mut self,
        node: usize,
        link: Option<usize>,
        pid: i32,
        generation: u64,
        message: FromRank,
    ) {
        if Some(generation) != self.hosts[node].store.generation {
            return;
        }
        let (now, Store { state, clients, .. }) = (self.store_clock(), &mut self.hosts[node].store);
        match (message, clients.get(&pid).map(|it| it.0)) {
            (FromRank::Connect { rank, world_size }, _) => {
                let client = state.connect(now);
                let claim = Claim { rank, world_size, pid: pid as u32, ..Claim::default() };
                state
                    .admit(client, &claim, now)
                    .expect("one history: a rank is free, at this size");
                state.leave_heartbeat_to_relay(client);
                clients.insert(pid, (client, link));
            }
            (_, None) => {
                self.reply(node, link, pid, Err(crate::Kind::PeerLost.error("it was dropped")))
            }
            (FromRank::Arrive(collective), Some(client)) => {
                state.progress(client, 1, now);
                let name = collective.name().as_bytes();
                let request = Request::Arrive { group: WHOLE_JOB, name, collective, data: &[] };
                if let Some(outcome) = state.request(client, 1, &request, Some(CALL_TIMEOUT), now) {
                    self.reply(node, link, pid, outcome);
                }
                self.after(CALL_TIMEOUT + SECOND / 1000, node, Step::StoreTimer);
            }
            (FromRank::Abort(code), Some(client)) => {
                state.request(client, 1, &Request::Abort { code, message: "" }, None, now);
                let rank = state.status(client, now).and_then(|it| it.abort?.rank);
                rank.filter(|_| code != REVOKED)
                    .into_iter()
                    .for_each(|it| self.accuse(node, it, Hit::Abort));
            }
            (FromRank::Silent, Some(client)) => state.fell_silent(client, now),
            (message @ (FromRank::Leave | FromRank::Closed), Some(client)) => {
                if let FromRank::Leave = message {
                    state.leave(client, now);
                }
                self.drop_client(node, pid);
            }
        }
        self.serve_store(node);
    }

    fn drop_client(&mut self, node: usize, pid: i32) {
        let now = self.store_clock();
        self.hosts[node]
            .store
            .clients
            .remove(&pid)
            .inspect(|it| self.hosts[node].store.state.disconnect(it.0, now));
    }

    /// The coordinator has closed a node's link.
    pub fn store_loses(&mut self, node: usize, link: usize) {
        let clients = self.hosts[node].store.clients.iter().filter(|(_, it)| it.1 == Some(link));
        clients
            .map(|(pid, _)| *pid)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|pid| self.drop_client(node, pid));
        self.serve_store(node);
    }

    fn reply(
        &mut self,
        node: usize,
        link: Option<usize>,
        pid: i32,
        outcome: crate::Result<crate::store::request::Reply>,
    ) {
        let wake = Wake::Reply(self.hosts[node].store.generation.unwrap(), outcome);
        match link {
            Some(link) => self.send(link, DOWN, Payload::ToRank(pid, wake)),
            None => self.after(Duration::ZERO, node, Step::Trainer(pid, wake)),
        }
    }

    pub fn serve_store(&mut self, node: usize) {
        let now = self.store_clock();
        self.hosts[node].store.state.advance(now);
        while let Some(action) = self.hosts[node].store.state.next_action() {
            let (client, outcome, is_closed) = match action {
                Action::Answer { client, outcome, .. } => (client, outcome, false),
                Action::Close { client, why } => (client, Err(why), true),
                Action::Event { event, .. } if event.kind == EventKind::Lost => {
                    // The launcher leaves a closed connection to the exit that follows.
                    if event.why.contains("heartbeat") {
                        self.accuse(node, event.rank.unwrap(), Hit::Freeze);
                    }
                    continue;
                }
                _ => continue,
            };
            let found = self.hosts[node].store.clients.iter().find(|(_, it)| it.0 == client);
            let Some((&pid, &(_, link))) = found else { continue };
            self.reply(node, link, pid, outcome);
            if is_closed {
                self.drop_client(node, pid);
            }
        }
    }
}
