//! How many restarts are left, and how long each waits.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::launcher::machines::Moment;
use crate::launcher::machines::settings::Rules;
use crate::units::show_duration;

const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// After this long without a failure, the back-off starts again from nothing.
const STABLE_AFTER: Duration = Duration::from_secs(600);

#[derive(Default, Serialize, Deserialize)]
pub struct Budget {
    pub spent: u32,
    most: u32,
    backoff: Duration,
    /// Restarts since the job was last stable, and the time of the latest.
    pub streak: (u32, Moment),
}

impl Budget {
    pub fn new(rules: &Rules) -> Self {
        Self { most: rules.max_restarts, backoff: rules.backoff, ..Self::default() }
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= self.most
    }

    /// Returns when the restart is due, and that in words. Failures that came together wait alike.
    pub fn spend(&mut self, is_with_the_last: bool, now: Moment) -> (Moment, String) {
        let (streak, latest) = self.streak;
        let streak = if now.saturating_sub(latest) < STABLE_AFTER { streak } else { 0 };
        let streak = streak.saturating_sub(is_with_the_last.into());
        let delay = streak.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            let doubled = self.backoff.saturating_mul(2u32.saturating_pow(doublings));
            doubled.min(LONGEST_BACKOFF.max(self.backoff))
        });
        self.streak = (streak + 1, now);
        self.spent += 1;
        let when =
            if delay.is_zero() { String::new() } else { format!(" in {}", show_duration(delay)) };
        (now.saturating_add(delay), format!("{when} {}", self.tally()))
    }

    pub fn tally(&self) -> String {
        format!("(restart {} of {})", self.spent, self.most)
    }
}
