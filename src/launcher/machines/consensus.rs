//! The job's record, on which the voters agree through OmniPaxos.
//!
//! Each entry of the log is a whole record, so only the latest matters. One with another epoch is
//! its log's last: its voters begin an empty one. Messages go over the links, which lose none and
//! have heartbeats of their own, so the log needs no clock.

use std::sync::Arc;

use omnipaxos::ballot_leader_election::Ballot;
use omnipaxos::messages::sequence_paxos::{PaxosMessage, PaxosMsg};
use omnipaxos::storage::{Entry, NoSnapshot};
use omnipaxos::util::LogEntry;
use omnipaxos::{ClusterConfig, OmniPaxos, ServerConfig, messages};
use omnipaxos_storage::memory_storage::MemoryStorage;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Moment;
use super::voters::{Voter, Voters};

/// This bounds the memory that a voter needs.
const ENTRIES_IN_A_LOG: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// An entry counts only if it follows the one before. So of two rivals' proposals, one does.
    pub number: u64,
    /// The identity of the launcher that proposed it.
    pub coordinator: String,
    pub voters: Voters,
    /// Only a coordinator reads it.
    pub job: Arc<RawValue>,
}

impl Entry for Record {
    type Snapshot = NoSnapshot;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// An agreed one, for a voter that may not have its epoch.
    Record(Record),
    Paxos {
        epoch: u64,
        message: PaxosMessage<Record>,
    },
    /// OmniPaxos does not answer a ballot that is too low.
    Outbid {
        epoch: u64,
        by: Ballot,
    },
}

/// One launcher's copy.
pub struct Replica {
    identity: String,
    /// The latest that is known here to be agreed, and since when its job is.
    pub record: Record,
    pub learnt_at: Moment,
    /// `None` unless this is one of several voters.
    log: Option<OmniPaxos<Record, MemoryStorage<Record>>>,
    entries_read: usize,
    is_leading: bool,
    proposal: Option<Record>,
    outbid: Option<Message>,
}

impl Replica {
    pub fn new(identity: String, record: Record, now: Moment) -> Self {
        let Voters { list, .. } = &record.voters;
        let log = record.voters.position(&identity).and_then(|position| {
            let nodes = (1..=list.len() as u64).collect();
            let cluster = ClusterConfig { configuration_id: 1, nodes, flexible_quorum: None };
            let own =
                ServerConfig { pid: position as u64 + 1, buffer_size: 1, ..Default::default() };
            cluster.build_for_server(own, MemoryStorage::default()).ok()
        });
        let (entries_read, is_leading, proposal, outbid) = Default::default();
        Self { identity, record, learnt_at: now, log, entries_read, is_leading, proposal, outbid }
    }

    pub fn voters(&self) -> &Voters {
        &self.record.voters
    }

    pub fn is_voter(&self) -> bool {
        self.voters().has(&self.identity)
    }

    /// Whether the launcher is a voter, or would be by the proposal.
    pub fn may_need(&self, identity: &str) -> bool {
        [&self.record].into_iter().chain(&self.proposal).any(|it| it.voters.has(identity))
    }

    pub fn is_log_full(&self) -> bool {
        self.entries_read >= ENTRIES_IN_A_LOG
    }

    pub fn is_proposing(&self) -> bool {
        self.proposal.is_some()
    }

    /// It is over once `record` has changed, to this one or to a rival's.
    pub fn propose(&mut self, voters: Voters, job: Arc<RawValue>, now: Moment) {
        let (number, coordinator) = (self.record.number + 1, self.identity.clone());
        let record = Record { number, coordinator, voters, job };
        match &mut self.log {
            None if matches!(&self.record.voters.list[..], [only] if only.identity == self.identity) => {
                self.adopt(record, now)
            }
            None => self.proposal = Some(record),
            Some(log) if self.is_leading => _ = log.append(self.proposal.insert(record).clone()),
            Some(_) => {
                self.proposal = Some(record);
                self.campaign();
            }
        }
    }

    /// Asks all voters for their promises, under a higher ballot.
    pub fn campaign(&mut self) {
        self.is_leading = self.proposal.is_some();
        if let Some((log, proposal)) = self.log.as_mut().zip(self.proposal.clone()) {
            log.try_become_leader();
            let _ = log.append(proposal);
        }
    }

    pub fn withdraw(&mut self) {
        (self.is_leading, self.proposal) = (false, None);
    }

    pub fn receive(&mut self, message: Message, now: Moment) {
        let Voters { epoch: own_epoch, list, .. } = &self.record.voters;
        match (message, &mut self.log) {
            (Message::Record(record), _) if record.voters.epoch > *own_epoch => {
                self.adopt(record, now)
            }
            (Message::Outbid { epoch, by }, Some(log))
                if epoch == *own_epoch && by >= log.get_promise() =>
            {
                self.campaign()
            }
            (Message::Paxos { epoch, message }, Some(log))
                if epoch == *own_epoch
                    && message.to == log.get_pid()
                    && (1..=list.len() as u64).contains(&message.from) =>
            {
                match &message.msg {
                    // A launcher proposes only as the coordinator.
                    PaxosMsg::ProposalForward(_) => {}
                    PaxosMsg::Prepare(it) if it.n <= log.get_promise() => {
                        self.outbid = Some(Message::Outbid { epoch, by: log.get_promise() })
                    }
                    _ => log.handle_incoming(messages::Message::SequencePaxos(message)),
                }
                self.read_log(now);
            }
            _ => {}
        }
    }

    fn read_log(&mut self, now: Moment) {
        let entries = self.log.as_ref().and_then(|log| log.read_decided_suffix(self.entries_read));
        let epoch = self.voters().epoch;
        for entry in entries.into_iter().flatten() {
            self.entries_read += 1;
            if let LogEntry::Decided(record) = entry
                && record.number == self.record.number + 1
            {
                self.adopt(record, now);
            }
            if self.voters().epoch != epoch {
                break;
            }
        }
    }

    fn adopt(&mut self, record: Record, now: Moment) {
        // A candidate proposes the job as it has found it.
        let learnt_at =
            if record.job.get() == self.record.job.get() { self.learnt_at } else { now };
        match record.voters.epoch == self.voters().epoch {
            true => (self.record, self.learnt_at, self.proposal) = (record, learnt_at, None),
            false => *self = Self::new(std::mem::take(&mut self.identity), record, learnt_at),
        }
    }

    /// Each with the voter that it is for. `None` is the one that was last heard.
    pub fn take_messages(&mut self) -> Vec<(Option<&Voter>, Message)> {
        let (mut all, Voters { epoch, list, .. }) = (Vec::new(), &self.record.voters);
        self.log.iter_mut().for_each(|log| log.take_outgoing_messages(&mut all));
        let address = |message| match message {
            messages::Message::SequencePaxos(message) => {
                let to = list.get((message.to as usize).checked_sub(1)?)?;
                Some((Some(to), Message::Paxos { epoch: *epoch, message }))
            }
            _ => None,
        };
        all.into_iter().filter_map(address).chain(self.outbid.take().map(|it| (None, it))).collect()
    }
}
