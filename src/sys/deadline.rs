//! A point on the [clock](crate::sys::clock) after which a call gives up.

use std::time::Duration;

use super::clock::Instant;

/// Ordered by expiry, so `a.min(b)` is the earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Deadline {
    At(Instant),
    #[default]
    Never,
}

impl Deadline {
    /// Long past, so extending it gains no time.
    pub const EXPIRED: Self = Self::At(Instant::ORIGIN);

    pub fn after(duration: Duration) -> Self {
        Instant::now().checked_add(duration).map_or(Self::Never, Self::At)
    }

    /// `None` has no limit.
    pub fn within(timeout: Option<Duration>) -> Self {
        timeout.map_or(Self::Never, Self::after)
    }

    pub fn instant(self) -> Option<Instant> {
        match self {
            Self::At(instant) => Some(instant),
            Self::Never => None,
        }
    }

    /// `None` if there is no limit; zero once expired.
    pub fn remaining(self) -> Option<Duration> {
        self.instant().map(|instant| instant - Instant::now())
    }

    pub fn expired(self) -> bool {
        self.instant().is_some_and(|instant| instant <= Instant::now())
    }

    /// This deadline, or `least` from now if that is later: room for one round trip.
    pub fn at_least(self, least: Duration) -> Self {
        self.max(Self::after(least))
    }

    pub fn extended(self, by: Duration) -> Self {
        self.instant().and_then(|instant| instant.checked_add(by)).map_or(Self::Never, Self::At)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_is_later_than_any_instant() {
        let soon = Deadline::after(Duration::from_secs(3600));
        assert_eq!(soon.min(Deadline::Never), soon);
        assert!(!soon.expired());
    }

    #[test]
    fn zero_has_expired_and_overflow_never_does() {
        assert!(Deadline::after(Duration::ZERO).expired());
        assert_eq!(Deadline::after(Duration::MAX), Deadline::Never);
    }
}
