//! Waiting for a name that is unknown or out of date, as a new pod's is for a while.

use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Address, Backoff, stream, tcp};
use crate::units::show_duration;
use crate::{Deadline, Kind, Result};

/// For calls with no timeout, which a mistyped name must not hang. A host's own name comes as soon
/// as caches expire, but a peer's may have to wait for the peer to be scheduled.
const PATIENCE_WITH_OUR_NAME: Duration = Duration::from_secs(60);
const PATIENCE_WITH_A_PEERS_NAME: Duration = Duration::from_secs(300);
/// A wait that takes longer than this is explained.
const SLOW: Duration = Duration::from_secs(3);

/// As `tcp::listen`, but waits for a name to lead to this host. `explain` hears of a long wait.
pub fn listen(
    address: &Address,
    deadline: Deadline,
    explain: impl Fn(&str),
) -> Result<TcpListener> {
    if let Address::Numeric(_) = address {
        return tcp::listen(address);
    }
    let patience = deadline.remaining().unwrap_or(PATIENCE_WITH_OUR_NAME);
    keep_trying(patience, None, explain, || tcp::listen(address))
}

/// Call before dialling until `deadline`. If there is none, fails on a name that never resolves.
pub fn rule_out_typo(
    address: &Address,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<()> {
    if deadline != Deadline::Never || matches!(address, Address::Numeric(_)) {
        return Ok(());
    }
    let look_up = || address.resolve(Deadline::after(PATIENCE_WITH_A_PEERS_NAME)).map(drop);
    keep_trying(PATIENCE_WITH_A_PEERS_NAME, cancel, |text| log::warn!("{text}"), look_up)
}

fn keep_trying<T>(
    patience: Duration,
    cancel: Option<BorrowedFd<'_>>,
    explain: impl Fn(&str),
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    let (deadline, mut explain_at) = (Deadline::after(patience), Deadline::after(SLOW));
    let (mut backoff, patience) = (Backoff::default(), show_duration(patience));
    loop {
        let error = match attempt() {
            // Invalid is a name that leads to another host.
            Err(error) if matches!(error.kind, Kind::Unreachable | Kind::Invalid) => error,
            outcome => return outcome,
        };
        if deadline.expired() {
            return Err(error.kind.error(format!("{error}, after waiting for {patience}")));
        }
        if explain_at.expired() {
            explain(&format!("{error}; trying again for up to {patience}"));
            explain_at = Deadline::Never;
        }
        if !backoff.pause(deadline, cancel) && !deadline.expired() {
            return Err(stream::cancelled());
        }
    }
}
