//! What a node is opened with, and the limits on it.

use std::time::Duration;

use super::pattern::{self, check_length};
use crate::net::Token;
use crate::{Result, bail};

pub const LARGEST_EVENT: usize = 1 << 30;
pub const SMALLEST_QUEUE: usize = 4 << 10;
pub const LARGEST_QUEUE: usize = 1 << 30;
pub const MOST_LABELS: usize = 64;
pub const DEFAULT_MAX_EVENT: usize = 64 << 20;
pub const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(60);
/// A node's default queues share this, within the range below.
const DEFAULT_QUEUE_TOTAL: usize = 32 << 20;
const DEFAULT_QUEUE_RANGE: (usize, usize) = (256 << 10, 4 << 20);

/// The discriminants are those of the C API and the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Topology {
    #[default]
    Mesh,
    Star,
    Alone,
}

impl Topology {
    pub fn links(self, a: u32, b: u32) -> bool {
        match self {
            Self::Mesh => a != b,
            Self::Star => (a == 0) != (b == 0),
            Self::Alone => false,
        }
    }

    pub(super) fn is_leaf(self, id: u32) -> bool {
        self == Self::Star && id != 0
    }

    pub(super) fn neighbours(self, rank: u32, world_size: u32) -> Vec<u32> {
        let candidates = if self == Self::Alone || self.is_leaf(rank) { 1 } else { world_size };
        (0..candidates).filter(|other| self.links(rank, *other)).collect()
    }

    pub(super) fn name(self) -> &'static str {
        ["MESH", "STAR", "ALONE"][self as usize]
    }
}

/// The discriminants are those of the C API and the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Transport {
    #[default]
    Auto,
    Local,
    Tcp,
}

impl Transport {
    pub fn allows(self, transport: Self) -> bool {
        self == Self::Auto || self == transport
    }
}

#[derive(Clone, Default)]
pub struct Options {
    /// Tells buses apart that share a job or a token.
    pub name: Vec<u8>,
    pub subscribe: Vec<Vec<u8>>,
    pub labels: Vec<Vec<u8>>,
    pub topology: Topology,
    pub transport: Transport,
    pub hear_self: bool,
    /// 0 is the default, for both.
    pub max_event: usize,
    pub max_queued_bytes: usize,
    /// How long a broken TCP link has to come back. `None` is the default.
    pub link_timeout: Option<Duration>,
}

/// Who and where a node with no job is.
#[derive(Clone, Default)]
pub struct Standalone {
    pub id: u32,
    pub listen: Option<String>,
    pub attach: Vec<String>,
    pub token: Option<Token>,
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        let Self { max_event, max_queued_bytes, .. } = *self;
        if max_event > LARGEST_EVENT {
            bail!(Limit, "max_event is {max_event}; the limit is {LARGEST_EVENT}");
        }
        if max_queued_bytes > LARGEST_QUEUE {
            bail!(Limit, "max_queued_bytes is {max_queued_bytes}; the limit is {LARGEST_QUEUE}");
        }
        if (1..SMALLEST_QUEUE).contains(&max_queued_bytes) {
            bail!(
                Invalid,
                "max_queued_bytes is {max_queued_bytes}; it must be at least {SMALLEST_QUEUE}"
            );
        }
        if self.labels.len() > MOST_LABELS {
            bail!(Limit, "there are {} labels; the limit is {MOST_LABELS}", self.labels.len());
        }
        check_length("the bus's name", &self.name)?;
        self.labels.iter().try_for_each(|label| check_length("label", label))?;
        self.subscribe.iter().try_for_each(|pattern| pattern::check(pattern))
    }

    pub(super) fn queue_size(&self, neighbours: usize) -> usize {
        let (least, most) = DEFAULT_QUEUE_RANGE;
        let wanted = match self.max_queued_bytes {
            0 => (DEFAULT_QUEUE_TOTAL / neighbours.max(1)).clamp(least, most),
            chosen => chosen,
        };
        1 << wanted.ilog2()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_queues_shrink_as_neighbours_grow() {
        let sizes = [0, 8, 31, 5000].map(|neighbours| Options::default().queue_size(neighbours));
        assert_eq!(sizes, [4 << 20, 4 << 20, 1 << 20, 256 << 10]);
        assert_eq!(
            Options { max_queued_bytes: 100_000, ..Options::default() }.queue_size(1),
            65536
        );
    }
}
