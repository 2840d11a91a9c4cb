//! What ranks leave running, such as a `tee`. It gets a moment to finish, then SIGTERM and the grace.

use std::time::Duration;

use super::orphans;
use super::rank::next_look;
use crate::process::Child;
use crate::sys::clock::Instant;
use crate::sys::procfs::Table;

const MOMENT: Duration = Duration::from_secs(1);
/// A wait that takes longer than this is explained.
const SLOW: Duration = Duration::from_secs(3);

pub struct Leftovers {
    /// This process reaps the ranks' orphans, and so can find those that left their groups.
    is_subreaper: bool,
    groups: Vec<Group>,
    /// For those outside the groups, once no rank is running.
    orphans: Option<Schedule>,
    explained: bool,
}

struct Group {
    slot: u32,
    /// Dropping it kills the group.
    leader: Child,
    /// `None` while it may run on.
    schedule: Option<Schedule>,
}

#[derive(Clone, Copy)]
pub struct Schedule {
    start: Instant,
    /// `None` once SIGTERM has been sent.
    terminate_at: Option<Instant>,
    kill_at: Instant,
}

impl Schedule {
    /// `stopped_at` is when the ranks' own grace began, which is not given a second time.
    pub fn new(grace: Duration, stopped_at: Option<Instant>) -> Self {
        let start = Instant::now();
        let terminate_at = start + MOMENT.min(grace);
        let kill_at = (stopped_at.unwrap_or(terminate_at) + grace).max(terminate_at);
        Self { start, terminate_at: Some(terminate_at), kill_at }
    }

    /// True once, when it is time for SIGTERM.
    fn take_termination(&mut self, now: Instant) -> bool {
        self.terminate_at.take_if(|at| *at <= now).is_some()
    }
}

impl Leftovers {
    pub fn new(is_subreaper: bool) -> Self {
        Self { is_subreaper, groups: Vec::new(), orphans: None, explained: false }
    }

    /// The process group of a rank that has ended.
    pub fn add(&mut self, slot: u32, leader: Child, schedule: Option<Schedule>) {
        if leader.has_group() {
            self.groups.push(Group { slot, leader, schedule });
        }
    }

    /// Begins to end what one rank has left.
    pub fn end(&mut self, slot: u32, schedule: Schedule) {
        let groups = self.groups.iter_mut().filter(|group| group.slot == slot);
        groups.for_each(|group| _ = group.schedule.get_or_insert(schedule));
    }

    /// Begins to end them all. No rank may be running.
    pub fn end_all(&mut self, schedule: Schedule) {
        self.groups.iter_mut().for_each(|group| _ = group.schedule.get_or_insert(schedule));
        self.orphans = self.is_subreaper.then_some(schedule);
    }

    pub fn move_kills(&mut self, to: impl Fn(Instant) -> Instant) {
        let groups = self.groups.iter_mut().filter_map(|group| group.schedule.as_mut());
        for schedule in groups.chain(&mut self.orphans) {
            schedule.kill_at = to(schedule.kill_at);
        }
    }

    fn schedules(&self) -> impl Iterator<Item = &Schedule> {
        self.groups.iter().filter_map(|group| group.schedule.as_ref()).chain(&self.orphans)
    }

    /// Whether something that is being ended may still hold what a new process in this slot needs.
    pub fn hold_up(&self, slot: u32) -> bool {
        self.orphans.is_some() || self.groups.iter().any(|group| group.slot == slot)
    }

    pub fn are_gone(&self) -> bool {
        self.groups.is_empty() && self.orphans.is_none()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.schedules().map(|schedule| next_look(schedule.start)).min()
    }

    /// Returns what to tell the user, if the wait has become a long one.
    pub fn advance(&mut self) -> Option<String> {
        let (now, is_subreaper) = (Instant::now(), self.is_subreaper);
        self.groups.retain_mut(|Group { leader, schedule, .. }| {
            let Some(schedule) = schedule else { return true };
            if schedule.take_termination(now) {
                let _ = leader.signal_group(libc::SIGTERM);
                let _ = leader.signal_group(libc::SIGCONT);
            }
            // Zombies stay in their group unless we reap them.
            let lives = if is_subreaper { leader.has_group() } else { leader.group_is_alive() };
            lives && now < schedule.kill_at
        });
        self.advance_orphans(now);
        let is_slow = self.schedules().any(|schedule| now - schedule.start >= SLOW);
        let was_slow = std::mem::replace(&mut self.explained, is_slow);
        (is_slow && !was_slow)
            .then(|| "waiting for processes that a rank left running to stop".to_owned())
    }

    fn advance_orphans(&mut self, now: Instant) {
        let Some(schedule) = &mut self.orphans else { return };
        if schedule.take_termination(now) {
            let in_a_group = |id| self.groups.iter().any(|group| group.leader.pid() == id);
            let all = Table::default().descendants(std::process::id() as i32);
            for orphan in all.iter().filter(|process| !in_a_group(process.group)) {
                orphan.signal(libc::SIGTERM);
                orphan.signal(libc::SIGCONT);
            }
        }
        if now >= schedule.kill_at || !orphans::any() {
            self.kill();
        }
    }

    /// Leaves no process behind. No rank may be running.
    pub fn kill(&mut self) {
        self.groups.clear();
        self.orphans = None;
        if self.is_subreaper {
            orphans::kill_all_but(&[]);
        }
    }
}
