//! What torchrun's rendezvous flags mean for the meeting of our launchers.

use std::str::FromStr;
use std::time::Duration;

use crate::text::quoted;
use crate::units::{parse_duration, parse_switch};
use crate::{Error, Result, bail};

/// torchrun's default, and so ours once either factor is given.
const KEEP_ALIVE: (Duration, u32) = (Duration::from_secs(5), 3);
const C10D_JOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// They tune torchrun's own store.
const WITHOUT_EFFECT: [&str; 4] = ["close_timeout", "heartbeat_timeout", "rank", "use_libuv"];

#[derive(Clone, Debug, Default)]
pub struct Rendezvous {
    pub backend: Option<String>,
    pub options: RendezvousOptions,
    pub local_addr: Option<String>,
}

/// `--rdzv-conf`.
#[derive(Clone, Debug, Default)]
pub struct RendezvousOptions {
    timeout: Option<Duration>,
    join_timeout: Option<Duration>,
    read_timeout: Option<Duration>,
    last_call: Option<Duration>,
    keep_alive: Option<(Duration, u32)>,
    is_host: Option<bool>,
    store_type: Option<String>,
    unknown: Vec<String>,
}

impl FromStr for RendezvousOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut options = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let Some((key, value)) = pair.split_once('=') else {
                bail!(Invalid, "{} is not KEY=VALUE", quoted(pair));
            };
            options.set(key.trim(), value.trim()).map_err(|error| error.context(key.trim()))?;
        }
        Ok(options)
    }
}

impl RendezvousOptions {
    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let seconds = || match parse_duration(value)? {
            Duration::ZERO => bail!(Invalid, "it must be above 0"),
            duration => Ok(duration),
        };
        match key {
            "timeout" => self.timeout = Some(seconds()?),
            "join_timeout" => self.join_timeout = Some(seconds()?),
            "read_timeout" => self.read_timeout = Some(seconds()?),
            "last_call_timeout" => self.last_call = Some(parse_duration(value)?),
            "keep_alive_interval" => self.keep_alive.get_or_insert(KEEP_ALIVE).0 = seconds()?,
            "keep_alive_max_attempt" => match value.parse() {
                Ok(count @ 1..) => self.keep_alive.get_or_insert(KEEP_ALIVE).1 = count,
                _ => bail!(Invalid, "{} is not a number above 0", quoted(value)),
            },
            "is_host" => self.is_host = Some(parse_switch(value)?),
            "store_type" => self.store_type = Some(value.to_lowercase()),
            _ if WITHOUT_EFFECT.contains(&key) => {}
            _ => self.unknown.push(quoted(key)),
        }
        Ok(())
    }
}

impl Rendezvous {
    pub(super) fn is_c10d(&self) -> bool {
        self.backend.as_deref() == Some("c10d")
    }

    pub(super) fn refusals(&self) -> impl Iterator<Item = String> {
        const ADVICE: &str = "--rdzv-backend c10d, with one of the job's nodes in --rdzv-endpoint";
        let backend = self.backend.as_deref().filter(|name| !["static", "c10d"].contains(name));
        let backend = backend.map(|name| {
            format!("--rdzv-backend {} is neither static nor c10d: write {ADVICE}", quoted(name))
        });
        let store = self.options.store_type.as_deref().filter(|name| *name != "tcp");
        let store = store.map(|name| {
            format!(
                "--rdzv-conf store_type={} is not TCP: leave it out, and write {ADVICE}",
                quoted(name)
            )
        });
        backend.into_iter().chain(store)
    }

    /// torchrun passes over these too, but a misspelt one is worth a word.
    pub(super) fn warning(&self) -> Option<String> {
        let keys = &self.options.unknown;
        (!keys.is_empty()).then(|| format!("--rdzv-conf has no key {}", keys.join(" or ")))
    }

    /// Each back end has keys of its own. Under c10d, `read_timeout` bounds the wait for node 0.
    pub(super) fn join_timeout(&self) -> Option<Duration> {
        let RendezvousOptions { timeout, join_timeout, read_timeout, .. } = self.options;
        match self.is_c10d() {
            true => join_timeout.or(Some(C10D_JOIN_TIMEOUT)).max(read_timeout),
            false => timeout,
        }
    }

    pub(super) fn node_timeout(&self) -> Option<Duration> {
        let (interval, attempts) = self.options.keep_alive.filter(|_| self.is_c10d())?;
        Some(interval.saturating_mul(attempts))
    }

    pub(super) fn last_call(&self) -> Option<Duration> {
        self.options.last_call
    }

    pub(super) fn is_host(&self) -> Option<bool> {
        self.options.is_host.filter(|_| self.is_c10d())
    }
}
