//! Makes a launcher's settings, and what its ranks need to meet.

use std::net::SocketAddr;
use std::time::Duration;

use super::network::LOOPBACK;
use crate::error::Doing;
use crate::launcher::Shared;
use crate::launcher::config::Config;
use crate::launcher::config::Hosting;
use crate::launcher::machines::greeting::Greeting;
use crate::launcher::machines::message::Plan;
use crate::launcher::machines::settings::{LeftOut, Settings};
use crate::net::{self, Address, Token, tcp};
use crate::text::printable;
use crate::{Kind, Result};

/// With a fresh identity.
pub fn settings(config: &Config, left_out: Option<LeftOut>) -> Result<Settings> {
    let host = nix::unistd::gethostname().doing("reading the host name")?;
    let cluster = config.cluster.as_ref();
    let greeting = Greeting {
        identity: net::random_hex()?,
        writes_report: config.writes_report,
        writes_trace: config.trace.is_some(),
        // Node 0 is whoever hosts.
        node: cluster.and_then(|cluster| cluster.node_rank).filter(|rank| *rank > 0),
        may_be_renumbered: cluster.is_some_and(|it| it.hosting == Hosting::IfAtMeetingPoint),
        nodes: (config.rules.least_nodes, config.rules.most_nodes),
        ranks: config.ranks,
        host: printable(host.as_encoded_bytes()),
        role: config.role.clone(),
        pid: nix::unistd::getppid().as_raw() as u32,
        run_id: config.run_id.clone(),
        former_run_id: left_out.as_ref().map(|it| it.run_id.clone()),
        meeting_points: cluster
            .iter()
            .flat_map(|it| &it.meeting_points)
            .map(Address::to_string)
            .collect(),
        ..Greeting::default()
    };
    let join_timeout = cluster.map_or(Duration::MAX, |cluster| cluster.join_timeout);
    Ok(Settings {
        rules: config.rules.clone(),
        greeting,
        join_timeout: left_out.as_ref().map_or(join_timeout, |it| it.time_to_return),
        last_call: cluster.map_or(Duration::ZERO, |cluster| cluster.last_call),
        left_out,
        is_command: config.owns_process,
        node_timeout: cluster.map(|cluster| cluster.node_timeout),
        run_id: config.run_id.clone().map_or_else(net::random_hex, Ok)?,
        seed: net::random_hex()?,
        master_addr: cluster.and_then(|cluster| cluster.local_addr.clone()),
    })
}

/// `MASTER_ADDR` in a job of one node, and where PyTorch's store listens. A name that only other
/// hosts could use is no reason to fail.
pub fn lone_master(shared: &Shared) -> (String, SocketAddr) {
    let config = &shared.config;
    let wished = config.master_addr.as_ref().and_then(|name| {
        let listener = tcp::listen(&Address::new(name, 0).ok()?).ok()?;
        Some((name.trim_matches(['[', ']']).to_owned(), listener.local_addr().ok()?))
    });
    if let (None, Some(name)) = (&wished, &config.master_addr) {
        shared.announce(&format!(
            "MASTER_ADDR is loopback, since {name} is not an address of this host"
        ));
    }
    let (name, mut address) = wished.unwrap_or((LOOPBACK.ip().to_string(), LOOPBACK));
    address.set_port(config.master_port.unwrap_or(0));
    (name, address)
}

pub fn ranks_token(config: &Config, Plan { seed, .. }: &Plan) -> Result<Token> {
    let launchers = config.cluster.as_ref().and_then(|cluster| cluster.token.as_ref());
    let secret = launchers
        .map_or(seed.clone(), |token| hex::encode(token.prove(&[b"ranks", seed.as_bytes()])));
    Token::new(&secret)
        .ok_or_else(|| Kind::Protocol.error("the coordinator sent a plan with no seed"))
}
