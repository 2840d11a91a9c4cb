//! Chooses the back end by the address's scheme.

use std::sync::Arc;

use super::backend::{Backend, StoreOptions};
use super::cupy::Cupy;
use super::native::Native;
use super::torch::Torch;
use crate::net::Address;
use crate::text::quoted;
use crate::{Deadline, Result, bail};

/// The options have been checked.
pub(super) fn dial(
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
        "redis" => redis(address, options, deadline)?,
        "rediss" => bail!(Unsupported, "pcoord does not speak TLS to Redis"),
        _ => bail!(
            Invalid,
            "address {} has an unknown scheme: write HOST:PORT, or that behind torch://, cupy:// \
             or redis://",
            quoted(redact(address))
        ),
    })
}

#[cfg(feature = "redis")]
fn redis(address: &str, options: &StoreOptions, deadline: Deadline) -> Result<Box<dyn Backend>> {
    Ok(Box::new(super::redis::Redis::connect(address, options, deadline)?))
}

#[cfg(not(feature = "redis"))]
fn redis(_: &str, _: &StoreOptions, _: Deadline) -> Result<Box<dyn Backend>> {
    bail!(Unsupported, "this build of pcoord has no Redis back end: it needs the feature \"redis\"")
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

/// A store's address with whatever could be a password hidden, even if the address is malformed.
pub fn redact(address: &str) -> String {
    let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let start =
        address.find("://").filter(|&end| is_scheme(&address[..end])).map_or(0, |end| end + 3);
    let (scheme, rest) = address.split_at(start);
    let (user, place) = match rest.rsplit_once('@') {
        // The password could then be on either side of the @.
        Some((before, _)) if before.contains('?') => ("***", ""),
        Some((_, place)) => ("***@", place),
        None => ("", rest),
    };
    match place.split_once('?') {
        Some((place, _)) => format!("{scheme}{user}{place}?***"),
        None => format!("{scheme}{user}{place}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_and_the_rest_is_kept() {
        for (address, shown) in [
            ("[::1]:5", "[::1]:5"),
            ("redis://host:6379/2", "redis://host:6379/2"),
            ("redis://user:p@s/s@host", "redis://***@host"),
            ("redis://host?password=x", "redis://host?***"),
            ("redis://host?password=x@y", "redis://***"),
            ("redis:/:a://b@host", "***@host"),
        ] {
            assert_eq!(redact(address), shown);
        }
    }
}
