//! Chooses the back end by the address's scheme.

use std::sync::Arc;

use super::backend::{Backend, StoreOptions};
use super::cupy::Cupy;
use super::native::Native;
use super::redact::redact;
use super::torch::Torch;
use crate::net::Address;
use crate::text::quoted;
use crate::{Deadline, Result, bail};

/// The options have been checked.
pub(super) fn connect(
    address: &str,
    options: &StoreOptions,
    deadline: Deadline,
) -> Result<Box<dyn Backend>> {
    let address = address.trim();
    let (scheme, rest) = address.split_once("://").unwrap_or(("", address));
    Ok(match scheme {
        "" => Box::new(Native::connect(&host_and_port(address)?, options, deadline)?),
        "torch" => {
            let address = open_store(rest, "PyTorch", options)?;
            Box::new(Arc::new(Torch::connect(address, options, deadline)?))
        }
        "cupy" => Box::new(Cupy::connect(open_store(rest, "CuPy", options)?, options, deadline)?),
        #[cfg(feature = "redis")]
        "redis" => Box::new(super::redis::Redis::connect(address, options, deadline)?),
        #[cfg(not(feature = "redis"))]
        "redis" => bail!(
            Unsupported,
            "this build of pcoord has no Redis back end: it needs the feature \"redis\""
        ),
        "rediss" => bail!(Unsupported, "pcoord does not speak TLS to Redis"),
        _ => bail!(
            Invalid,
            "address {} has an unknown scheme: write HOST:PORT, or that behind torch://, cupy:// \
             or redis://",
            quoted(redact(address))
        ),
    })
}

fn host_and_port(text: &str) -> Result<Address> {
    // What is hidden cannot be part of a valid address, and the error quotes the text.
    Address::parse(&redact(text))
}

/// The address of a server that has neither authentication nor jobs.
fn open_store(text: &str, owner: &str, options: &StoreOptions) -> Result<Address> {
    if options.token.is_some() {
        bail!(Unsupported, "a token was given, but {owner}'s store has no authentication");
    }
    if !options.job.is_empty() {
        bail!(Unsupported, "a job was named, but {owner}'s store has no jobs: use a prefixed view");
    }
    host_and_port(text)
}
