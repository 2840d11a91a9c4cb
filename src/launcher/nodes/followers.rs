//! The leader's side of the other nodes: who may join, and the links to those who have.

use std::net::IpAddr;
use std::time::Duration;

use nix::poll::PollFd;
use serde::Serialize;

use super::door::Door;
use super::link::Link;
use super::{Greeting, Welcome};
use crate::launcher::authority::Ready;
use crate::launcher::config::MOST_RANKS_ON_A_NODE;
use crate::launcher::ending::{Moment, now};
use crate::launcher::layout::Layout;
use crate::launcher::message::Note;
use crate::text::quoted;
use crate::{Deadline, Result, bail, sys};

/// How long the nodes get to read the report and hang up.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

pub enum News {
    Note(Note),
    Lost { why: String, last_heard: Moment },
}

/// Empty, and with no door, for a job of one node.
#[derive(Default)]
pub struct Followers {
    door: Option<(Door, Greeting)>,
    timeout: Duration,
    nodes: Vec<(Greeting, Link)>,
    complete: bool,
}

impl Followers {
    pub fn new(door: Door, leader: Greeting, timeout: Duration) -> Self {
        Self { door: Some((door, leader)), timeout, nodes: Vec::new(), complete: false }
    }

    pub fn exchange(&mut self, ready: &Ready) -> Vec<(u32, News)> {
        let mut news = Vec::new();
        self.nodes.retain_mut(|(greeting, link)| {
            let node = greeting.node.unwrap_or_default();
            link.exchange(ready);
            while let Some(mut note) = link.receive() {
                if let Note::Ended(ending) = &mut note {
                    ending.at = link.to_our_clock(ending.at);
                }
                news.push((node, News::Note(note)));
            }
            let lost = link
                .broken()
                .map(|why| News::Lost { why: why.to_owned(), last_heard: link.last_heard() });
            news.extend(lost.map(|lost| (node, lost)));
            link.broken().is_none()
        });
        let greeted = self.door.as_mut().map(|(door, _)| door.greeted(ready)).unwrap_or_default();
        for (caller, greeting) in greeted {
            match self.admit(&greeting) {
                Ok(()) => {
                    let welcome =
                        serde_json::to_vec(&Welcome { timeout: self.timeout }).unwrap_or_default();
                    self.nodes.push((greeting, Link::new(caller.welcome(&welcome), self.timeout)));
                }
                Err(error) => caller.refuse(&error),
            }
        }
        news
    }

    fn greetings(&self) -> impl Iterator<Item = &Greeting> {
        self.door
            .iter()
            .map(|(_, leader)| leader)
            .chain(self.nodes.iter().map(|(greeting, _)| greeting))
    }

    fn admit(&self, new: &Greeting) -> Result<()> {
        let Some((_, leader)) = &self.door else { return Ok(()) };
        if new.run_id != leader.run_id {
            let name =
                |greeting: &Greeting| greeting.run_id.as_ref().map_or("no id".to_owned(), quoted);
            bail!(Refused, "the job there has {}, and this one has {}", name(leader), name(new));
        }
        if new.nodes != leader.nodes {
            bail!(
                Refused,
                "{leader} expects {} nodes, but {new} expects {}",
                leader.nodes,
                new.nodes
            );
        }
        if new.node.is_some_and(|node| node >= leader.nodes)
            || !(1..=MOST_RANKS_ON_A_NODE).contains(&new.ranks)
        {
            bail!(Invalid, "{new} has a node rank or a number of ranks that is out of range");
        }
        if let Some(node) = new.node
            && let Some(first) = self.greetings().find(|known| known.node == new.node)
        {
            bail!(Refused, "node {node} is claimed twice: by {first}, and by {new}");
        }
        if self.all_here() {
            bail!(Refused, "the job has its {} nodes already, and no room for {new}", leader.nodes);
        }
        if self.complete {
            // Worth retrying: the engine will start a new leader too.
            bail!(Unreachable, "an earlier job there is ending, having lost a node");
        }
        Ok(())
    }

    pub fn all_here(&self) -> bool {
        self.door.as_ref().is_none_or(|(_, leader)| self.nodes.len() + 1 >= leader.nodes as usize)
    }

    /// The numbers that nobody has claimed. Nodes that came without one will fill the lowest.
    fn unclaimed(&self) -> Vec<u32> {
        let mut free =
            vec![true; self.door.as_ref().map_or(0, |(_, leader)| leader.nodes as usize)];
        for node in self.greetings().filter_map(|greeting| greeting.node) {
            free[node as usize] = false;
        }
        (0..).zip(free).filter_map(|(node, free)| free.then_some(node)).collect()
    }

    pub fn missing(&self) -> Vec<u32> {
        let unnumbered = self.greetings().filter(|greeting| greeting.node.is_none()).count();
        self.unclaimed().into_iter().skip(unnumbered).collect()
    }

    /// Fixes every node's number, once all are here.
    pub fn number_nodes(&mut self) -> Layout {
        self.complete = true;
        let mut unclaimed = self.unclaimed().into_iter();
        self.nodes.sort_by(|(a, _), (b, _)| a.host.cmp(&b.host));
        for (greeting, _) in &mut self.nodes {
            greeting.node = greeting.node.or_else(|| unclaimed.next());
        }
        self.nodes.sort_by_key(|(greeting, _)| greeting.node);
        Layout::new(self.greetings().map(|greeting| (greeting.host.clone(), greeting.ranks)))
    }

    /// The address by which the others reached this host.
    pub fn own_ip(&self) -> Option<IpAddr> {
        let ips = self.nodes.iter().filter_map(|(_, link)| link.stream().local_addr().ok());
        ips.map(|address| address.ip().to_canonical()).min_by_key(IpAddr::is_loopback)
    }

    pub fn send(&mut self, node: u32, message: &impl Serialize) {
        if let Some((_, link)) =
            self.nodes.iter_mut().find(|(greeting, _)| greeting.node == Some(node))
        {
            link.send(message);
        }
    }

    pub fn broadcast(&mut self, message: &impl Serialize) {
        for (_, link) in &mut self.nodes {
            link.send(message);
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let door = self.door.as_ref().and_then(|(door, _)| door.next_timer());
        self.nodes.iter().map(|(_, link)| link.next_timer()).chain(door).min()
    }

    pub fn sockets(&self) -> Vec<PollFd<'_>> {
        let door = self.door.iter().flat_map(|(door, _)| door.sockets());
        self.nodes.iter().map(|(_, link)| link.socket()).chain(door).collect()
    }

    /// Lets the nodes hang up first, since closing a socket with unread input can lose its output.
    pub fn close(&mut self) {
        self.door = None;
        let until = now() + FAREWELL_TIME;
        while !self.nodes.is_empty() && now() < until {
            let _ =
                sys::fd::poll(&mut self.sockets(), Deadline::after(until.saturating_sub(now())));
            let all =
                self.nodes.iter().map(|(_, link)| std::os::fd::AsRawFd::as_raw_fd(link.stream()));
            self.exchange(&all.collect());
        }
    }
}
