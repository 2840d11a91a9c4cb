//! Waiting for a name that is not known yet, as a new pod's is not for a while.

use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Address, Backoff, stream, tcp};
use crate::units::show_duration;
use crate::{Deadline, Kind, Result};

/// For a listener with no timeout. A host's own name comes as soon as caches expire.
const PATIENCE_WITH_OUR_NAME: Duration = Duration::from_secs(60);
/// A wait that takes longer than this is explained.
const SLOW: Duration = Duration::from_secs(3);

/// As `tcp::listen`, but waits for a name to resolve. `explain` hears of a long wait. Another host's
/// name fails at once, since programs learn by that that they are not the server.
pub fn listen(
    address: &Address,
    deadline: Deadline,
    explain: impl Fn(&str),
) -> Result<TcpListener> {
    let patience = deadline.remaining().unwrap_or(PATIENCE_WITH_OUR_NAME);
    keep_trying(Deadline::after(patience), None, explain, || tcp::listen(address)).map_err(
        |error| match error.kind {
            Kind::Unreachable => {
                error.kind.error(format!("{error}, after waiting for {}", show_duration(patience)))
            }
            _ => error,
        },
    )
}

/// Call before dialling. With no deadline no error would ever name a mistyped name, so this waits
/// for it with a warning.
pub fn await_name(
    address: &Address,
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<()> {
    if deadline != Deadline::Never || matches!(address, Address::Numeric(_)) {
        return Ok(());
    }
    keep_trying(
        deadline,
        cancel,
        |text| log::warn!("{text}"),
        || address.resolve(deadline).map(drop),
    )
}

fn keep_trying<T>(
    deadline: Deadline,
    cancel: Option<BorrowedFd<'_>>,
    explain: impl Fn(&str),
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    let (mut backoff, mut explain_at) = (Backoff::default(), Deadline::after(SLOW));
    loop {
        let error = match attempt() {
            Err(error) if error.kind == Kind::Unreachable && !deadline.expired() => error,
            outcome => return outcome,
        };
        if explain_at.expired() {
            explain(&format!("{error}; trying again"));
            explain_at = Deadline::Never;
        }
        if !backoff.pause(deadline, cancel) && !deadline.expired() {
            return Err(stream::cancelled());
        }
    }
}
