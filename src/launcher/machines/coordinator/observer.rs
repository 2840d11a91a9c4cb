//! Watches the live ranks through surveys: for their speed, for timeouts that the store cannot
//! see, and for their stacks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::hang::Stall;
use super::surveys::{Open, Surveys};
use crate::launcher::machines::Moment;
use crate::launcher::machines::message::Order;
use crate::launcher::machines::policy::{Accusation, Policy};
use crate::launcher::machines::settings::Settings;
use crate::launcher::status::Snapshot;
use crate::launcher::survey::speed::{Slow, Speed, Timed};
use crate::launcher::survey::{Findings, ProgressFrom, Reading, Survey, Wanted};
use crate::text::{numbered, quoted};
use crate::units::show_duration;

/// For each thousand ranks.
const BETWEEN_TIMINGS: Duration = Duration::from_secs(1);
/// For each hundred ranks. A young job is timed more often, so that `pcoord status` soon has
/// something to show.
const FIRST_TIMING: Duration = Duration::from_millis(200);
/// Only a rank that has been slow for this long is worth a line in the log.
const BEFORE_WARNING: Duration = Duration::from_secs(1);
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
const MOST_WARNINGS: usize = 16;

enum Purpose {
    Readings {
        with_timing: bool,
    },
    /// For these nodes.
    Stacks(Vec<u32>),
    Hang(Box<Stall>, Moment),
}

pub enum Outcome {
    Send(Vec<u32>, Order),
    Accuse(u32, Accusation),
    /// A rank is in a section that has a timeout of its own.
    Excuse,
}

pub struct Observer {
    is_command: bool,
    surveys: Surveys<Purpose>,
    /// `None` while one is open, or if none is needed.
    next_reading: Option<Moment>,
    next_timing: Option<Moment>,
    began_at: Moment,
    /// No timeout counts the time before this.
    excused_at: Moment,
    /// For a progress timeout without steps: the last change, exit or section with a timeout.
    progress_at: Moment,
    speed: Speed,
    slow_since: BTreeMap<u32, Moment>,
    /// The latest, by rank and without their timings.
    readings: BTreeMap<u32, Reading>,
    /// Slots, which unlike ranks last through a rejoin.
    warned_of: BTreeSet<u32>,
    warnings: usize,
    pub outcomes: VecDeque<Outcome>,
}

impl Observer {
    pub fn new(settings: &Settings, now: Moment) -> Self {
        Self {
            is_command: settings.is_command,
            surveys: Surveys::new(now),
            next_reading: None,
            next_timing: None,
            began_at: now,
            excused_at: now,
            progress_at: now,
            speed: Speed::default(),
            slow_since: BTreeMap::new(),
            readings: BTreeMap::new(),
            warned_of: BTreeSet::new(),
            warnings: 0,
            outcomes: VecDeque::new(),
        }
    }

    /// For a new generation, or a rank that is started again.
    pub fn begin(&mut self, policy: &Policy, now: Moment) {
        self.surveys.retain(|purpose| matches!(purpose, Purpose::Stacks(_)));
        (self.speed, self.slow_since, self.readings) = Default::default();
        (self.began_at, self.excused_at) = (now, now);
        self.plan_timing(policy, now);
        self.plan_reading(policy, now);
    }

    fn plan_timing(&mut self, policy: &Policy, now: Moment) {
        let first = FIRST_TIMING * policy.generation().slots.len().div_ceil(100).max(1) as u32;
        let interval = ((now - self.began_at) / 8).max(first).min(between_timings(policy));
        self.next_timing = self.is_command.then_some(now + interval);
    }

    fn plan_reading(&mut self, policy: &Policy, now: Moment) {
        let rules = policy.rules();
        let without_steps =
            rules.progress_timeout.filter(|_| rules.progress_from != ProgressFrom::Steps);
        // The watchdog must hear in time of a section that excuses the job.
        let excusable = rules.progress_timeout.filter(|_| !rules.section_timeouts.is_empty());
        let shortest =
            rules.section_timeouts.values().copied().chain(without_steps).chain(excusable).min();
        let for_timeouts =
            shortest.map(|it| now + (it / 8).clamp(LEAST_INTERVAL, between_timings(policy)));
        self.next_reading = for_timeouts.into_iter().chain(self.next_timing).min();
    }

    pub fn next_timer(&self) -> Option<Moment> {
        self.next_reading.into_iter().chain(self.surveys.next_timer()).min()
    }

    fn ask(&mut self, purpose: Purpose, wanted: Wanted, policy: &Policy, now: Moment) {
        let nodes: Vec<_> =
            policy.nodes_with_ranks().into_iter().filter(|it| policy.has_node(*it)).collect();
        let survey = Survey {
            id: self.surveys.begin(purpose, &nodes, now),
            wanted,
            restarts: policy.restarts(),
        };
        self.outcomes.push_back(Outcome::Send(nodes, Order::Survey(survey)));
    }

    pub fn take_stacks_for(&mut self, node: u32, policy: &Policy, now: Moment) {
        let open = self.surveys.purposes().find_map(|purpose| match purpose {
            Purpose::Stacks(nodes) => Some(nodes),
            _ => None,
        });
        match open {
            Some(nodes) => nodes.extend((!nodes.contains(&node)).then_some(node)),
            None => self.ask(Purpose::Stacks(vec![node]), Wanted::Stacks, policy, now),
        }
    }

    /// An accusation follows, unless something else happens to the job first.
    pub fn examine(&mut self, stall: Stall, policy: &Policy, now: Moment) {
        if !self.surveys.purposes().any(|purpose| matches!(purpose, Purpose::Hang(..))) {
            self.ask(Purpose::Hang(stall.into(), now), Wanted::Hang, policy, now);
        }
    }

    pub fn hear(&mut self, node: u32, id: u64, findings: Findings) {
        self.surveys.hear(node, id, findings);
    }

    /// False if nothing was due.
    pub fn advance(&mut self, policy: &Policy, has_overdue_node: bool, now: Moment) -> bool {
        if let Some(open) = self.surveys.take_finished(now) {
            self.conclude(open, policy, policy.is_undisturbed() && !has_overdue_node, now);
        } else if let Some(due) = self.next_reading.take_if(|due| *due <= now) {
            // This process was suspended, and the ranks perhaps with it.
            if now - due > LONGEST_DELAY {
                self.excused_at = now;
            }
            let with_timing = self.next_timing.is_some_and(|due| due <= now);
            if with_timing {
                self.plan_timing(policy, now);
            }
            let wanted =
                Wanted::Readings { with_timing, progress_from: policy.rules().progress_from };
            self.ask(Purpose::Readings { with_timing }, wanted, policy, now);
        } else {
            return false;
        }
        true
    }

    fn conclude(&mut self, open: Open<Purpose>, policy: &Policy, is_fair: bool, now: Moment) {
        let Open { purpose, silent, mut findings, .. } = open;
        if !silent.is_empty() {
            let nodes = numbered("node", silent.iter().copied());
            findings.stacks.add_problem(Vec::new(), format!("{nodes} gave no stacks in time"));
        }
        match purpose {
            Purpose::Stacks(nodes) => {
                let stacks = Some(Box::new(findings.stacks.ordered()));
                self.outcomes.push_back(Outcome::Send(nodes, Order::Stacks(stacks)));
            }
            Purpose::Hang(stall, found_at) if is_fair => {
                let (rank, accusation) = stall.accuse(findings, self.is_command, found_at);
                self.outcomes.push_back(Outcome::Accuse(rank, accusation));
            }
            Purpose::Hang(..) => {}
            Purpose::Readings { with_timing } => {
                if with_timing {
                    self.judge_speed(&findings.readings, policy, now);
                }
                let is_member = |it: &Reading| (it.rank as usize) < policy.generation().slots.len();
                if findings.readings.len() != self.readings.len() && !self.readings.is_empty() {
                    self.progress_at = now;
                }
                let readings = findings.readings.into_iter().filter(is_member);
                self.readings =
                    readings.map(|it| (it.rank, Reading { timing: None, ..it })).collect();
                match is_fair && silent.is_empty() {
                    true => self.apply_timeouts(policy, now),
                    false => self.excused_at = now,
                }
                self.plan_reading(policy, now);
            }
        }
    }

    fn judge_speed(&mut self, readings: &[Reading], policy: &Policy, now: Moment) {
        let (slots, layout) = (&policy.generation().slots, policy.layout());
        let mut ranks = Vec::new();
        for Reading { rank, timing, .. } in readings {
            if let Some((timing, slot)) = timing.as_ref().zip(slots.get(*rank as usize)) {
                let node = layout.node_of(*slot);
                ranks.push(Timed { rank: *rank, node, host: layout.host(node), timing });
            }
        }
        ranks.sort_by_key(|it| it.rank);
        self.speed = Speed::of(&ranks);
        let since = |slow: &Slow| (slow.rank, *self.slow_since.get(&slow.rank).unwrap_or(&now));
        self.slow_since = self.speed.slow.iter().map(since).collect();
        let has_lasted = |slow: &Slow| now - self.slow_since[&slow.rank] >= BEFORE_WARNING;
        let slot = |slow: &Slow| slots[slow.rank as usize];
        let lines =
            self.speed.sentences(|it| has_lasted(it) && !self.warned_of.contains(&slot(it)));
        self.warned_of.extend(self.speed.slow.iter().filter(|it| has_lasted(it)).map(slot));
        for line in lines.into_iter().take(MOST_WARNINGS - self.warnings) {
            self.warnings += 1;
            let nodes = policy.nodes_with_ranks().into_iter().collect();
            self.outcomes.push_back(Outcome::Send(nodes, Order::Announce(line)));
        }
    }

    fn apply_timeouts(&mut self, policy: &Policy, now: Moment) {
        let (rules, watched) = (policy.rules(), now.saturating_sub(self.excused_at));
        let time = |ms: u64| Duration::from_millis(ms).min(watched);
        let stall = |suspects: Vec<u32>, summary: String| Stall {
            suspects,
            summary,
            ranks: self.readings.len(),
            ..Stall::default()
        };
        let (mut found, mut is_excused) = (None, false);
        for (section, &timeout) in &rules.section_timeouts {
            let stay = |reading: &Reading| {
                let place = reading.places.iter().find(|place| place.section == *section)?;
                Some((time(place.for_ms), reading.rank))
            };
            let mut stays: Vec<_> = self.readings.values().filter_map(stay).collect();
            stays.sort_by(|a, b| b.cmp(a));
            is_excused |= !stays.is_empty();
            if stays.first().is_some_and(|(longest, _)| *longest > timeout) {
                // All enter it within a moment of each other, and any may be the first.
                let long: Vec<_> =
                    stays.iter().filter(|it| it.0 > timeout / 2).map(|it| it.1).collect();
                let (timeout, section) = (show_duration(timeout), quoted(section));
                let ranks = numbered("rank", long.iter().copied().collect::<BTreeSet<_>>());
                let summary_for_others =
                    Some(format!("kept {ranks} in {section} beyond its timeout of {timeout}"));
                let summary = format!("passed the timeout of {timeout} for {section}");
                found = Some(Stall { summary_for_others, ..stall(long, summary) });
            }
        }
        let still =
            self.readings.values().map(|it| time(it.still_ms)).min().filter(|_| !is_excused);
        self.progress_at = self.progress_at.max(now - still.unwrap_or_default());
        if let Some(timeout) = rules.progress_timeout
            && now - self.progress_at > timeout
            && self.readings.values().any(|it| time(it.asleep_ms) > timeout)
        {
            let what = if rules.progress_from == ProgressFrom::Output {
                "wrote nothing"
            } else {
                "stood still"
            };
            let summary = format!("{what} for {}", show_duration(timeout));
            found = Some(stall(self.readings.keys().copied().collect(), summary));
        }
        self.outcomes.extend(is_excused.then_some(Outcome::Excuse));
        found.into_iter().for_each(|stall| self.examine(stall, policy, now));
    }

    /// Adds what the latest survey has found.
    pub fn complete(&self, snapshot: &mut Snapshot) {
        snapshot.speed = self.speed.clone();
        for rank in snapshot.ranks.iter_mut().filter(|rank| rank.pid.is_some()) {
            if let Some(reading) = self.readings.get(&rank.rank) {
                rank.add_reading(reading);
            }
        }
    }
}

fn between_timings(policy: &Policy) -> Duration {
    BETWEEN_TIMINGS * policy.generation().slots.len().div_ceil(1000).max(1) as u32
}
